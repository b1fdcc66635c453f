"""Text as the terms that the index and the gate count."""

import unicodedata
from functools import lru_cache

import regex
from Stemmer import Stemmer

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_PIECE = regex.compile(
    rf"(?V1)([{_UNSPACED}]+)|([[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+|[\p{{So}}\p{{Sc}}])"
)
# Accents, and the marks that choose an emoji's style. Other scripts' marks are parts of their letters.
_DECORATION = regex.compile(r"[\u0300-\u036f\ufe00-\ufe0f]")
# These would become letters or digits of the word beside them, as in "Acme™".
_SYMBOL = regex.compile(r"[\p{So}\p{No}]")
# Unicode does not count these as a letter with an accent.
_PLAIN_LETTERS = str.maketrans(dict(zip("łøđðħı", "loddhi", strict=True)) | {"æ": "ae", "œ": "oe"})
_LONGEST_WORD = 100
COMMON = frozenset(
    "a an the of to in on at for with and or as by from about that this is are was were "  # noqa: SIM905
    "be been do does did has have had would will what when where who whom which why how "
    "it its s he she they his her their".split()
)


def terms(text: str) -> list[str]:
    """Stems, without case or accents. A script without spaces gives each character and each pair of them."""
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
    # Porter's first algorithm never changes, so an old index stays right. A stemmer is for one thread.
    stem = str(Stemmer("porter", maxCacheSize=0).stemWord(word))
    return word if stem in COMMON else stem  # "ate" is not "at".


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
    """As terms. A name is a capital inside a sentence."""
    return term_set(" ".join(_NAME_OR_NUMBER.findall(text)))
