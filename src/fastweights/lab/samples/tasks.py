"""Recall tasks, for training and for evaluation alike.

A `Task` draws a random `Problem`: some facts, a question and its answer, all as text. For example:

    fact       " The pass key is 4410382."
    question   "\\nWhat is the pass key? The pass key is"
    answer     " 4410382"

The `NEEDLES` are the tasks of RULER (arXiv 2404.06654), in several wordings of our own. `Stories` are
questions on bAbI's stories, as in BABILong (arXiv 2406.10149).
"""

import re
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import ascii_letters, ascii_uppercase
from typing import Literal
from uuid import UUID

from numpy.random import Generator

from fastweights.common.errors import InputError, first_line
from fastweights.common.plugins import load_object, names_code
from fastweights.data.documents import read_text
from fastweights.data.problems import Fact, Problem, Task

BABI_TASKS = ("qa1", "qa2", "qa3", "qa4", "qa5")


def _pick(rng: Generator, choices: Sequence[str]) -> str:
    return choices[int(rng.integers(len(choices)))]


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
_KEYED_QUESTIONS = "\nAs stated above, the magic {kind} for {key} is", "\nGive the magic {kind} of {key}:"
_VALUES_QUESTIONS = (
    "\nAs stated above, the magic numbers for {key} are",
    "\nGive every magic number of {key}:",
)
_ASSIGNMENTS = ("Let {value}.", "Set {value}.", "Now {value}.")
_VARIABLES_QUESTIONS = (
    "\nThe {count} variables that equal {number} are",
    "\nName all {count} variables that hold {number}:",
)
_KEYS, _VALUES, _HOPS = 4, 4, 4  # as in RULER
_JUNK = ascii_letters + "      ,.;:/'-\n"
_NEAR_MISS_SPACING = 15


def _pass_key(rng: Generator, depth: float, in_noise: bool) -> Problem:
    fact, question = Fact.of(_pick(rng, _PASS_KEY_FACTS), _number(rng)), _pick(rng, _PASS_KEY_QUESTIONS)
    return Problem([fact], [depth], question, fact.value, in_noise, None if in_noise else _distractor)


def _pass_key_among_near_misses(rng: Generator, depth: float) -> Problem:
    """A long text holds a few look-alikes by chance. A short one must have them planted, to learn from."""
    return _pass_key(rng, depth, in_noise=False)._replace(distractor=_near_miss, spacing=_NEAR_MISS_SPACING)


def _keyed(rng: Generator, depth: float, kind: str) -> Problem:
    key = _word(rng)
    fact = _keyed_fact(rng, key, kind)
    return Problem([fact], [depth], _pick(rng, _KEYED_QUESTIONS).format(kind=kind, key=key), fact.value)


def _several_keys(rng: Generator, depth: float) -> Problem:
    keys = _distinct(rng, _word, _KEYS)
    facts = [_keyed_fact(rng, key, "number") for key in keys]
    question = _pick(rng, _KEYED_QUESTIONS).format(kind="number", key=keys[0])
    placed = sorted(zip([depth, *rng.random(_KEYS - 1)], facts, strict=True))
    return Problem([fact for _, fact in placed], [place for place, _ in placed], question, facts[0].value)


def _overwritten_key(rng: Generator, depth: float) -> Problem:
    key = _word(rng)
    old, new = (_keyed_fact(rng, key, "number") for _ in range(2))
    question = f"\nAs last stated, the magic number for {key} is"
    return Problem([old, new], [depth * rng.random(), depth], question, new.value)


def _several_values(rng: Generator, depth: float) -> Problem:
    """RULER's multi-value needle: one key has four numbers, and all are asked for."""
    key, values = _word(rng), _distinct(rng, _number, _VALUES)
    facts = [Fact.of(_pick(rng, _KEYED_FACTS), value, kind="number", key=key) for value in values]
    return _listing(rng, depth, facts, _pick(rng, _VALUES_QUESTIONS).format(key=key), values)


def _variable_tracking(rng: Generator, depth: float) -> Problem:
    """RULER's variable tracking: a number passes down a chain of variables, and all of them are asked for."""
    number, names = str(rng.integers(10**4, 10**5)), _distinct(rng, _variable, _HOPS + 1)
    wording, sources = _pick(rng, _ASSIGNMENTS), [number, *names[:-1]]
    facts = [Fact.of(wording, f"{name} = {source}") for name, source in zip(names, sources, strict=True)]
    question = _pick(rng, _VARIABLES_QUESTIONS).format(count=len(names), number=number)
    return _listing(rng, depth, facts, question, names)._replace(in_noise=True)


def _listing(rng: Generator, depth: float, facts: list[Fact], question: str, values: list[str]) -> Problem:
    """Asks for all of `values`. One fact is at `depth` and the others anywhere, as RULER's are uniform."""
    depths = sorted([depth, *rng.random(len(facts) - 1)])
    return Problem(facts, depths, question, f" {', '.join(values)}.", expected=values)


def _distinct(rng: Generator, draw: Callable[[Generator], str], count: int) -> list[str]:
    drawn: dict[str, None] = {}
    while len(drawn) < count:
        drawn[draw(rng)] = None
    return list(drawn)


def _keyed_fact(rng: Generator, key: str, kind: str) -> Fact:
    value = _number(rng) if kind == "number" else str(UUID(bytes=rng.bytes(16), version=4))
    return Fact.of(_pick(rng, _KEYED_FACTS), value, kind=kind, key=key)


def _distractor(rng: Generator) -> str:
    return _pick(rng, _DISTRACTORS).format(_number(rng))


def _near_miss(rng: Generator) -> str:
    """A sentence with digits that are not the pass key.

    A quarter are like "Nobody here knows the pass key.x, 4410", a quarter are like "The pbaki key is 4410.",
    and half are ordinary distractors.
    """
    junk = "".join(_pick(rng, _JUNK) for _ in range(rng.integers(9)))
    digits = _number(rng)[: rng.integers(1, 8)] if rng.random() < 0.5 else _number(rng)
    if (kind := rng.integers(4)) == 0:
        return f"{_DISTRACTORS[-1]}{junk}{_pick(rng, ['', ' '])}{digits}"
    if kind == 1:
        fact = Fact.of(_pick(rng, _PASS_KEY_FACTS), digits)
        return "".join(fact).replace(_pick(rng, ["ass", "key"]), _word(rng)[: rng.integers(2, 7)], 1)
    return _distractor(rng)


def _number(rng: Generator) -> str:
    return str(rng.integers(10**6, 10**7))


def _word(rng: Generator) -> str:
    return "".join(_pick(rng, "bdfgklmnprstvz") + _pick(rng, "aeiou") for _ in range(3))


def _variable(rng: Generator) -> str:
    return "".join(_pick(rng, ascii_uppercase) for _ in range(5))


# These are scored by the share of their values that a reply holds.
LISTINGS: dict[str, Task] = {"multivalue": _several_values, "variable-tracking": _variable_tracking}
NEEDLES: dict[str, Task] = {
    "passkey": partial(_pass_key, in_noise=True),
    "passkey-text": partial(_pass_key, in_noise=False),
    "passkey-near-miss": _pass_key_among_near_misses,
    "number": partial(_keyed, kind="number"),
    "uuid": partial(_keyed, kind="uuid"),
    "multikey": _several_keys,
    "overwrite": _overwritten_key,
    **LISTINGS,
}


def needle_task(name: str) -> Task:
    """The task of a `--task` option. This runs the code that `name` names, so never pass it a stored name."""
    if names_code(name):
        return partial(_checked, name, load_object(name))
    if name not in NEEDLES:
        raise InputError(f"--task is {name!r}; choose from {', '.join(NEEDLES)}, or give FILE.py:NAME")
    return NEEDLES[name]


def _checked(name: str, task: Task, rng: Generator, depth: float) -> Problem:
    """A problem from a user's `task`. A faulty one would be laid out or scored wrongly."""
    try:
        if not (fault := _fault(problem := task(rng, depth))):
            return problem
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        place = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        fault = f"raised {type(error).__name__}{place} ({first_line(error)})"
    raise InputError(f"the task {name} {fault}; it must map (rng, depth) to a fastweights.data.Problem")


def _fault(problem: object) -> str | None:
    if not isinstance(problem, Problem):
        return f"returned {type(problem).__name__}"
    if not all(isinstance(fact, Fact) and all(isinstance(x, str) for x in fact) for fact in problem.facts):
        return "gave a fact that is not a Fact of three strings"
    if len(problem.depths) != len(problem.facts) or (edges := [0, *problem.depths, 1]) != sorted(edges):
        return "needs a depth for each fact, rising from 0 to 1"
    if not all(isinstance(x, str) and x for x in (problem.question, problem.answer)):
        return "needs a question and an answer that are text, and not empty"
    values = problem.expected
    if isinstance(values, str) or not all(isinstance(x, str) and x.strip() for x in values):
        return "needs its expected values as a list of strings that are not empty"
    if not (isinstance(problem.spacing, int) and problem.spacing > 0):
        return "needs a spacing of 1 or more"
    return None


_HELD_OUT_SHARE = 0.05
_SOURCE = (
    "a public copy of bAbI v1.2 is at https://github.com/booydar/recurrent-memory-transformer, "
    "under data/tasks_1-20_v1-2"
)
# A fact is "2 Bo ran to the shed.", and a question is "3 Where is Bo?<tab>shed<tab>2".
_LINE = re.compile(r"(\d+) +([^\t]*\S) +(\S+?)(?:\.|\? *\t(\S+)(?:\t[\d ]*)?)")


@dataclass(frozen=True)
class Stories:
    """A `Task` that draws one of the questions of a bAbI file."""

    questions: list[tuple[list[Fact], str, str]]  # the story's facts so far, the question and its answer

    @classmethod
    def read(cls, folder: Path | str | None, task: str, split: Literal["train", "test"]) -> "Stories":
        file, questions = find_babi_file(folder, task, split), []
        story: list[Fact] = []
        for number, line in enumerate(read_text(file).splitlines(), 1):
            if not line.strip():
                continue
            if not (match := _LINE.fullmatch(line.strip())):
                raise InputError(f"{file}, line {number}: neither a numbered fact nor a question; {_SOURCE}")
            index, start, last_word, answer = match.groups()
            story = [] if index == "1" else story
            if answer:
                questions.append((story.copy(), f"\nQuestion: {start} {last_word}? Answer:", f" {answer}"))
            else:
                # The last word is the value: only there has a model seen all of the fact.
                story.append(Fact(f" {start}", f" {last_word}.", ""))
        if not questions:
            raise InputError(f"{file} holds no question; {_SOURCE}")
        return cls(questions)

    def chance(self) -> float:
        """The score of always giving the commonest answer."""
        return max(Counter(answer for _, _, answer in self.questions).values()) / len(self.questions)

    def __call__(self, rng: Generator, depth: float) -> Problem:
        facts, question, answer = self.questions[rng.integers(len(self.questions))]
        return Problem(facts, sorted(rng.random(len(facts))), question, answer)


def training_task(name: str, babi: Path | str | None, held_out: bool) -> Task:
    """A shipped task. The last 5% of the questions in a bAbI training file are `held_out` for scoring."""
    if name in NEEDLES:
        return NEEDLES[name]
    questions = Stories.read(babi, name, "train").questions
    if not (cut := int((1 - _HELD_OUT_SHARE) * len(questions))):
        raise InputError(f"{name} has one question, and none is left to hold out; {_SOURCE}")
    return Stories(questions[cut:] if held_out else questions[:cut])


def find_babi_file(folder: Path | str | None, task: str, split: str) -> Path:
    """The task's file: from bAbI's larger set where `folder` has it, and else from the smaller one."""
    if folder is None:
        raise InputError(f"{task} needs bAbI's folder; give it with --babi ({_SOURCE})")
    for part in ("en-10k", "en", ""):
        if file := next(Path(folder, part).glob(f"{task}_*_{split}.txt"), None):
            return file
    raise InputError(f"{folder} has no file {task}_*_{split}.txt; check --babi ({_SOURCE})")
