"""Texts as search terms, and comparing the wording of two texts. Nothing here needs a model.

`terms` gives the stems that the word index and the gate count. `wording` is a normal form, which is equal for
a text and its repeat. Embeddings cannot decide that, as a negation or another number hardly moves them.
"""

import hashlib
import re
import unicodedata
from collections import Counter
from functools import lru_cache

import regex
from Stemmer import Stemmer

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_PIECE = regex.compile(
    rf"(?V1)([{_UNSPACED}]+)|([[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+|[\p{{So}}\p{{Sc}}])"
)
# Marks that writers may leave out. Other marks, such as Devanagari's vowels, are parts of their letters.
_DECORATION = regex.compile(
    r"[\u0300-\u036f"  # accents and stress marks
    r"\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7"  # Hebrew's points
    r"\u0610-\u061a\u0640\u064b-\u065f\u0670\u06d6-\u06dc\u06df-\u06ed"  # Arabic's vowels and tatweel
    r"\u0730-\u074a\u093c"  # Syriac's vowels, and the nukta
    r"\u00ad\u200c\u200d\u2060\ufe00-\ufe0f]"  # soft hyphens, joiners and an emoji's style
)
# Symbols are set apart first, or normalising would turn "Acme™" into the one word "AcmeTM".
_SYMBOL = regex.compile(r"[\p{So}\p{No}]")
# Unicode does not count these as a letter with an accent. The last four differ between Arabic keyboards.
_PLAIN_LETTERS = str.maketrans("łøđðħıٱىیک", "loddhiاييك") | str.maketrans({"æ": "ae", "œ": "oe"})
_CAMEL_HUMP = regex.compile(r"(?<=[\p{Ll}\d])(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll}{2})")
_INNER_CAPITAL = regex.compile(r"\p{Lu}(?<=\w.)")
_WORD = regex.compile(r"\w+")
_TYPOGRAPHIC = re.compile("[‘’“”–—…]")
_LONGEST_WORD = 100
_ASCII_PIECE = re.compile(rf"([a-z0-9]{{1,{_LONGEST_WORD}}}|\$)(?:(?<!\$)[a-z0-9]+|)")
# One search or write compares the same few dozen texts in many ways.
_remembered = lru_cache(256)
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
    # The same result, several times as fast.
    if (text := _TYPOGRAPHIC.sub(" ", text)).isascii():
        return list(map(_stem, _ASCII_PIECE.findall(text.lower())))
    return list(_unicode_terms(text))


@_remembered
def _unicode_terms(text: str) -> list[str]:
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


@_remembered
def search_terms(text: str) -> tuple[str, ...]:
    """The terms by which a text is indexed and sought: "getURLPath" also gives get, url and path."""
    if not _INNER_CAPITAL.search(text):
        return tuple(terms(text))
    mixed = (word for word in _WORD.findall(text) if not (word[1:].islower() or word.isupper()))
    parts = (part for word in mixed for part in _CAMEL_HUMP.split(word) if 1 < len(part) < len(word))
    return (*terms(text), *terms(" ".join(parts)))


@_remembered
def term_counts(text: str) -> Counter[str]:
    """Callers share the result, so must not change it."""
    return Counter(terms(text))


@_remembered
def term_set(text: str) -> frozenset[str]:
    return frozenset(terms(text))


SPEAKER, LISTENER = term_set("i me my mine we our"), term_set("you your")
TIMES = term_set(
    "yesterday today tomorrow tonight ago last next recently week weekend month year monday tuesday "
    "wednesday thursday friday saturday sunday january february march april june july august september "
    "october november december"
)
_NAME_OR_NUMBER = regex.compile(r"(?<=\p{Ll} )\p{Lu}\w+|\d+")
_MAYBE_NAME = regex.compile(r"\b(?=\w{0,50}?(?:\p{Lu}|_|-\p{L}))[\w-]{2,100}")
_SENTENCE_END = regex.compile(r"(?<=[.!?])\s+|(?<=[。！？])")


def sentences(text: str) -> list[str]:
    return [part for part in _SENTENCE_END.split(text) if part]


def name_terms(text: str) -> frozenset[str]:
    """The terms of the words that may be names: those with a capital, and identifiers such as `order_id`."""
    return term_set(" ".join(_MAYBE_NAME.findall(text)))


@_remembered
def names_and_numbers(text: str) -> frozenset[str]:
    """The terms of its numbers and names. A name is a capitalised word that follows a lower-case letter."""
    return term_set(" ".join(_NAME_OR_NUMBER.findall(text)))


# The capitals and end marks that a repeat may differ in. Others matter: "US", "Main.py", "cd ..", "5!".
_CAPITALISED = regex.compile(r"(?<!\S)(\p{Lu}\p{Ll}+|I|^A)(?=('\p{Ll}+)?[.,!?:;]*(\s|$))")
_IDLE_ENDS = regex.compile(r"^the |(?<=[^. ])[.。]$|(?<=\p{L})[!！]+$")
_CODE = regex.compile(
    r"\b(?:[\da-fA-F]{8}(?:-[\da-fA-F]{4}){3}-[\da-fA-F]{12}|(?=[a-f]{0,40}\d)(?=\d{0,40}[a-f])[\da-f]{7,}+"
    r"|(?=(?:[A-Za-z_]{0,40}\d){2})\w{16,}+)\b"
)
# In code, tables and quotations, every space and capital can matter.
_NOT_PROSE = regex.compile(r"""^  |[\n\r\t=(){}\[\]<>`"\\_|#*]|(?<!\w)'""")


@_remembered
def wording(text: str) -> str:
    """A normal form that is equal for a text and its repeats.

    One line of prose is normalised, so "The cat sat." equals "cat sat". Code, quotations and texts of several
    lines must match to the letter.
    """
    text = unicodedata.normalize("NFC", text).replace("\r\n", "\n").lstrip("\n").rstrip()
    return text if _NOT_PROSE.search(text) else _loosely(text)


def fingerprint(text: str) -> int:
    """A hash by which copies are looked up. Equal wordings give equal hashes."""
    return short_hash(_loosely(text))


def short_hash(text: str) -> int:
    """64 bits."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


@_remembered
def _loosely(text: str) -> str:
    """Equal for texts that differ only in spacing, initial capitals, a leading "the" and a final stop."""
    text = " ".join(unicodedata.normalize("NFC", text).replace("’", "'").split())
    return _IDLE_ENDS.sub("", _CAPITALISED.sub(lambda word: word[0].lower(), text))


def without_codes(text: str) -> str:
    """`text` without its UUIDs, hashes and the like, which are always new and so say nothing of surprise."""
    return _CODE.sub("", text)


def template(text: str) -> str:
    """What the lines of a log have in common: the wording, without codes or digits."""
    return _loosely(regex.sub(r"\d+", "0", without_codes(text)))
