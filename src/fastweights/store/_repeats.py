"""Whether a text says what another says, or nearly. Embeddings cannot tell: a negation hardly moves them."""

import hashlib
import unicodedata
from collections import Counter

from fastweights.store._words import TIMES, names_and_numbers, sentences, term_set, terms

_NEGATIONS = term_set("no not t never none nobody nothing neither nor without cannot")
_SHARED_WORDS = 0.6
# Longer texts come close by their topic alone.
_CLOSE_SENTENCES, _CLOSE_TEXTS = 0.75, 0.9


def fingerprint(text: str) -> bytes:
    """Equal for texts that differ only in spacing, "the", capitals that begin words, and stops and commas."""
    text = unicodedata.normalize("NFC", text).replace("’", "'")
    words = []
    for word in text.split():
        word = word.rstrip(".,!。！") or word
        # Other capitals can matter, as in a password or "US".
        words.append(word.lower() if word[1:] == word[1:].lower() else word)
    return hashlib.sha256(" ".join(word for word in words if word != "the").encode()).digest()[:16]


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
