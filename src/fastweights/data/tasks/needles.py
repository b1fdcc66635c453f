"""Needles in a haystack. The tasks are RULER's (arXiv 2404.06654), in our own and varied words."""

from functools import partial
from string import ascii_letters
from uuid import UUID

from numpy.random import Generator

from fastweights.data.tasks.problem import Fact, Problem, Task, pick

_PASS_KEY_FACTS = (
    "The pass key is {value}.",
    "Remember the pass key: {value}.",
    "Your pass key is {value}; keep it safe.",
    "Pass key = {value}.",
    "We set the pass key to {value} today.",
)
_PASS_KEY_QUESTIONS = (
    "\nWhat is the pass key? The pass key is",
    "\nAs stated above, the pass key is",
    "\nEnter the pass key:",
)
_DISTRACTORS = (
    " The pass mark is {}.",
    " The spare key is {}.",
    " Remember the page: {}.",
    " Your bus pass is {}; keep it safe.",
    " Sort key = {}.",
    " We set the door code to {} today.",
    " Ticket {} is open.",
    " Call {}.",
    " It was the summer of {:.4}.",
    " Nobody here knows the pass key.",
)
_KEYED_FACTS = (
    "The magic {kind} for {key} is {value}.",
    "Note the magic {kind} of {key}: {value}.",
    "We gave the magic {kind} for {key} as {value}.",
)
_KEYED_QUESTIONS = (
    "\nAs stated above, the magic {kind} for {key} is",
    "\nGive the magic {kind} of {key}:",
)
_KEYS = 4
_JUNK = ascii_letters + "      ,.;:/'-\n"
_NEAR_MISS_SPACING = 15


def _pass_key(rng: Generator, depth: float, in_noise: bool) -> Problem:
    fact, question = Fact.of(pick(rng, _PASS_KEY_FACTS), _number(rng)), pick(rng, _PASS_KEY_QUESTIONS)
    return Problem([fact], [depth], question, fact.value, in_noise, None if in_noise else _distractor)


def _pass_key_among_near_misses(rng: Generator, depth: float) -> Problem:
    """A long text holds a few near misses by chance, and short ones too seldom for a model to learn from."""
    return _pass_key(rng, depth, in_noise=False)._replace(distractor=_near_miss, spacing=_NEAR_MISS_SPACING)


def _keyed(rng: Generator, depth: float, kind: str) -> Problem:
    key = _word(rng)
    fact = _keyed_fact(rng, key, kind)
    return Problem([fact], [depth], pick(rng, _KEYED_QUESTIONS).format(kind=kind, key=key), fact.value)


def _several_keys(rng: Generator, depth: float) -> Problem:
    keys: dict[str, None] = {}
    while len(keys) < _KEYS:
        keys[_word(rng)] = None
    facts = [_keyed_fact(rng, key, "number") for key in keys]
    question = pick(rng, _KEYED_QUESTIONS).format(kind="number", key=next(iter(keys)))
    placed = sorted(zip([depth, *rng.random(_KEYS - 1)], facts, strict=True))
    return Problem([fact for _, fact in placed], [place for place, _ in placed], question, facts[0].value)


def _overwritten_key(rng: Generator, depth: float) -> Problem:
    key = _word(rng)
    old, new = (_keyed_fact(rng, key, "number") for _ in range(2))
    question = f"\nAs last stated, the magic number for {key} is"
    return Problem([old, new], [depth * rng.random(), depth], question, new.value)


def _keyed_fact(rng: Generator, key: str, kind: str) -> Fact:
    value = _number(rng) if kind == "number" else str(UUID(bytes=rng.bytes(16), version=4))
    return Fact.of(pick(rng, _KEYED_FACTS), value, kind=kind, key=key)


def _distractor(rng: Generator) -> str:
    return pick(rng, _DISTRACTORS).format(_number(rng))


def _near_miss(rng: Generator) -> str:
    """Half are ordinary distractors. The rest put digits near the key's name, or after a damaged one."""
    junk = "".join(pick(rng, _JUNK) for _ in range(rng.integers(9)))
    digits = _number(rng)[: rng.integers(1, 8)] if rng.random() < 0.5 else _number(rng)
    match rng.integers(4):
        case 0:
            return f"{_DISTRACTORS[-1]}{junk}{pick(rng, ['', ' '])}{digits}"
        case 1:
            fact = Fact.of(pick(rng, _PASS_KEY_FACTS), digits)
            return "".join(fact).replace(pick(rng, ["ass", "key"]), _word(rng)[: rng.integers(2, 7)], 1)
        case _:
            return _distractor(rng)


def _number(rng: Generator) -> str:
    return str(rng.integers(10**6, 10**7))


def _word(rng: Generator) -> str:
    return "".join(pick(rng, "bdfgklmnprstvz") + pick(rng, "aeiou") for _ in range(3))


NEEDLES: dict[str, Task] = {
    "passkey": partial(_pass_key, in_noise=True),
    "passkey-text": partial(_pass_key, in_noise=False),
    "passkey-near-miss": _pass_key_among_near_misses,
    "number": partial(_keyed, kind="number"),
    "uuid": partial(_keyed, kind="uuid"),
    "multikey": _several_keys,
    "overwrite": _overwritten_key,
}
