"""Whether a text says what another says, or nearly. Embeddings cannot tell: a negation hardly moves them."""

import hashlib
import unicodedata
from collections import Counter

import regex

from fastweights.store._words import TIMES, names_and_numbers, sentences, term_set, terms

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


def nearly_repeats(text: str, other: str, cosine: float) -> bool:
    """Whether the two have most words in common, or have one meaning but not the same details."""
    one, two = Counter(terms(text)), Counter(terms(other))
    shared = (one & two).total()
    if shared and (
        2 * shared >= _SHARED_WORDS * (one + two).total() or max(one.total(), two.total()) == shared + 1
    ):
        return True
    close = _CLOSE_SENTENCES if len(sentences(text)) == len(sentences(other)) == 1 else _CLOSE_TEXTS
    return cosine >= close and _details(text) != _details(other)


def _details(text: str) -> frozenset[str]:
    return names_and_numbers(text) | term_set(text) & (TIMES | _NEGATIONS)
