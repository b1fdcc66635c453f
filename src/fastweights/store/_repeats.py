"""Whether a text says what another says, or nearly. Embeddings cannot tell: a negation hardly moves them."""

import hashlib
import unicodedata
from collections import Counter

import regex

from fastweights.store._words import TIMES, names_and_numbers, sentences, term_set

_NEGATIONS = term_set("no not t never none nobody nothing neither nor without cannot")
_SHARED_WORDS = 0.6
# Longer texts come close by their topic alone.
_CLOSE_SENTENCES, _CLOSE_TEXTS = 0.75, 0.9
# Other capitals and signs can matter, as in "US", "Main.py", "cd .." and "5!".
_CAPITALISED = regex.compile(r"(?<!\S)(\p{Lu}\p{Ll}+|I|^A)(?=('\p{Ll}+)?[.,!?:;]*(\s|$))")
_IDLE_ENDS = regex.compile(r"^the |(?<=[^. ])[.。]$|(?<=\p{L})[!！]+$")


def fingerprint(text: str) -> bytes:
    """Equal for texts that differ only in spacing, capitalised words, a first "the" and a last stop."""
    text = " ".join(unicodedata.normalize("NFC", text).replace("’", "'").split())
    text = _IDLE_ENDS.sub("", _CAPITALISED.sub(lambda word: word[0].lower(), text))
    return hashlib.sha256(text.encode()).digest()[:16]


def share_most_words(one: Counter[str], two: Counter[str]) -> bool:
    """Of two texts' terms."""
    shared, totals = (one & two).total(), (one.total(), two.total())
    return shared > 0 and (2 * shared >= _SHARED_WORDS * sum(totals) or max(totals) == shared + 1)


def differ_in_details(text: str, other: str, cosine: float) -> bool:
    """Whether the two have one meaning, but not the same names, numbers, times and negations."""
    close = cosine >= _CLOSE_TEXTS or (
        cosine >= _CLOSE_SENTENCES and len(sentences(text)) == len(sentences(other)) == 1
    )
    return close and _details(text) != _details(other)


def _details(text: str) -> frozenset[str]:
    return names_and_numbers(text) | term_set(text) & (TIMES | _NEGATIONS)
