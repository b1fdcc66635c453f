"""Whether a text says what another says, or nearly. Embeddings cannot tell: a negation hardly moves them."""

import hashlib
import unicodedata
from collections import Counter

import regex

from fastweights.store.words import TIMES, names_and_numbers, sentences, term_set

_NEGATIONS = term_set("no not t never none nobody nothing neither nor without cannot")
_SHARED_WORDS = 0.6
# Longer texts come close by their topic alone.
_CLOSE_SENTENCES, _CLOSE_TEXTS = 0.75, 0.9
# Other capitals and signs can matter, as in "US", "Main.py", "cd .." and "5!".
_CAPITALISED = regex.compile(r"(?<!\S)(\p{Lu}\p{Ll}+|I|^A)(?=('\p{Ll}+)?[.,!?:;]*(\s|$))")
_IDLE_ENDS = regex.compile(r"^the |(?<=[^. ])[.。]$|(?<=\p{L})[!！]+$")
# In code, tables and quotations, every space and capital can matter.
_NOT_PROSE = regex.compile(r"""^  |[\n\r\t=(){}\[\]<>`"\\_|#*]|(?<!\w)'""")


def wording(text: str) -> str:
    """Equal for texts that say the same: a line of prose loosely, and anything else to the letter."""
    text = unicodedata.normalize("NFC", text).replace("\r\n", "\n").lstrip("\n").rstrip()
    return text if _NOT_PROSE.search(text) else _loosely(text)


def fingerprint(text: str) -> bytes:
    """The stored key by which copies are looked up. Texts of one wording share it, and so may others."""
    return hashlib.sha256(_loosely(text).encode()).digest()[:16]


def _loosely(text: str) -> str:
    """Equal for texts that differ only in spacing, capitalised words, a first "the" and a last stop."""
    text = " ".join(unicodedata.normalize("NFC", text).replace("’", "'").split())
    return _IDLE_ENDS.sub("", _CAPITALISED.sub(lambda word: word[0].lower(), text))


def share_most_words(one: Counter[str], two: Counter[str]) -> bool:
    """Of two texts' terms."""
    shared, totals = (one & two).total(), (one.total(), two.total())
    return shared > 0 and (2 * shared >= _SHARED_WORDS * sum(totals) or max(totals) == shared + 1)


def differ_in_details(text: str, other: str, similarity: float) -> bool:
    """Whether the two have one meaning, but not the same names, numbers, times and negations."""
    close = similarity >= _CLOSE_TEXTS or (
        similarity >= _CLOSE_SENTENCES and len(sentences(text)) == len(sentences(other)) == 1
    )
    return close and _details(text) != _details(other)


def _details(text: str) -> frozenset[str]:
    return names_and_numbers(text) | term_set(text) & (TIMES | _NEGATIONS)
