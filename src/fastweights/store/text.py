"""Texts as search terms, and comparing the wording of two texts. Nothing here needs a model.

`terms` gives the stems that the word index and the gate count. `wording` is a normal form, which is equal for
a text and its repeat. Embeddings cannot decide that, as a negation or another number hardly moves them.
"""

import hashlib
import unicodedata
from collections import Counter
from functools import lru_cache

import regex
from Stemmer import Stemmer

from fastweights.store.inputs import as_datetime

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_PIECE = regex.compile(
    rf"(?V1)([{_UNSPACED}]+)|([[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+|[\p{{So}}\p{{Sc}}])"
)
# Accents, and the marks that choose an emoji's style. Other scripts' marks are parts of their letters.
_DECORATION = regex.compile(r"[\u0300-\u036f\ufe00-\ufe0f]")
# Symbols are set apart first, or normalising would turn "Acme™" into the one word "AcmeTM".
_SYMBOL = regex.compile(r"[\p{So}\p{No}]")
# Unicode does not count these as a letter with an accent.
_PLAIN_LETTERS = str.maketrans(dict(zip("łøđðħı", "loddhi", strict=True)) | {"æ": "ae", "œ": "oe"})
_LONGEST_WORD = 100
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
# Stop words.
COMMON = frozenset(
    "a an the of to in on at for with and or as by from about that this is are was were "  # noqa: SIM905
    "be been do does did has have had would will what when where who whom which why how "
    "it its s he she they his her their".split()
)


def terms(text: str) -> list[str]:
    """The words of `text` as English stems, without case or accents: "Cafés opened" gives cafe, open.

    A script that is written without spaces, such as Chinese, gives each character and each adjacent pair.
    """
    plain = unicodedata.normalize("NFKD", _SYMBOL.sub(r" \g<0> ", text)).casefold()
    plain = _DECORATION.sub("", plain).translate(_PLAIN_LETTERS)
    found: list[str] = []
    for run, word in _PIECE.findall(unicodedata.normalize("NFC", plain)):
        found += [_stem(word[:_LONGEST_WORD])] if word else [*run, *map(str.__add__, run, run[1:])]
    return found


@lru_cache(1 << 16)
def _stem(word: str) -> str:
    if len(word) <= 2 or word in COMMON:
        return word
    # Porter's original algorithm is frozen, so an old index stays valid. A stemmer is not thread-safe, so
    # each call makes its own.
    stem = str(Stemmer("porter", maxCacheSize=0).stemWord(word))
    return word if stem in COMMON else stem  # Or "ate" would become the stop word "at".


def item_terms(text: str, created: float) -> list[str]:
    """An item's terms in the index. Its month and year let "what happened in May?" find it."""
    date = as_datetime(created)
    return terms(f"{text} {_MONTHS[date.month - 1]} {date.year}")


def term_set(text: str) -> frozenset[str]:
    return frozenset(terms(text))


SPEAKER, LISTENER = term_set("i me my mine we our"), term_set("you your")
TIMES = term_set(
    "yesterday today tomorrow tonight ago last next recently week weekend month year monday tuesday "
    "wednesday thursday friday saturday sunday january february march april june july august september "
    "october november december"
)
_NAME_OR_NUMBER = regex.compile(r"(?<=\p{Ll} )\p{Lu}\w+|\d+")
_SENTENCE_END = regex.compile(r"(?<=[.!?])\s+|(?<=[。！？])")


def sentences(text: str) -> list[str]:
    return [part for part in _SENTENCE_END.split(text) if part]


def names_and_numbers(text: str) -> frozenset[str]:
    """The terms of its numbers and names. A name is a capitalised word that follows a lower-case letter."""
    return term_set(" ".join(_NAME_OR_NUMBER.findall(text)))


# Repeats and near-repeats


_NEGATIONS = term_set("no not t never none nobody nothing neither nor without cannot")
_SHARED_WORDS = 0.6
# The similarity from which two texts mean the same. Longer texts need more, as a shared topic is enough to
# bring them close.
_CLOSE_SENTENCES, _CLOSE_TEXTS = 0.75, 0.9
# The capitals and end marks that a repeat may differ in. Others matter: "US", "Main.py", "cd ..", "5!".
_CAPITALISED = regex.compile(r"(?<!\S)(\p{Lu}\p{Ll}+|I|^A)(?=('\p{Ll}+)?[.,!?:;]*(\s|$))")
_IDLE_ENDS = regex.compile(r"^the |(?<=[^. ])[.。]$|(?<=\p{L})[!！]+$")
# In code, tables and quotations, every space and capital can matter.
_NOT_PROSE = regex.compile(r"""^  |[\n\r\t=(){}\[\]<>`"\\_|#*]|(?<!\w)'""")


def wording(text: str) -> str:
    """A normal form that is equal for a text and its repeats.

    One line of prose is normalised, so "The cat sat." equals "cat sat". Code, quotations and texts of several
    lines must match to the letter.
    """
    text = unicodedata.normalize("NFC", text).replace("\r\n", "\n").lstrip("\n").rstrip()
    return text if _NOT_PROSE.search(text) else _loosely(text)


def fingerprint(text: str) -> bytes:
    """A hash by which copies are looked up. Equal wordings give equal hashes, but not the reverse."""
    return hashlib.sha256(_loosely(text).encode()).digest()[:16]


def _loosely(text: str) -> str:
    """Equal for texts that differ only in spacing, initial capitals, a leading "the" and a final stop."""
    text = " ".join(unicodedata.normalize("NFC", text).replace("’", "'").split())
    return _IDLE_ENDS.sub("", _CAPITALISED.sub(lambda word: word[0].lower(), text))


def share_most_words(one: Counter[str], two: Counter[str]) -> bool:
    """Whether two texts' counts of terms have a Dice overlap of 0.6 or more, or differ in one term."""
    shared, totals = (one & two).total(), (one.total(), two.total())
    return shared > 0 and (2 * shared >= _SHARED_WORDS * sum(totals) or max(totals) == shared + 1)


def differ_in_details(text: str, other: str, similarity: float) -> bool:
    """Whether the two are close in meaning, but differ in their names, numbers, times or negations."""
    close = similarity >= _CLOSE_TEXTS or (
        similarity >= _CLOSE_SENTENCES and len(sentences(text)) == len(sentences(other)) == 1
    )
    return close and _details(text) != _details(other)


def _details(text: str) -> frozenset[str]:
    return names_and_numbers(text) | term_set(text) & (TIMES | _NEGATIONS)
