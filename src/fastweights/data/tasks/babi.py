"""BABILong (arXiv 2406.10149): the facts of a bAbI story, spread through a haystack."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from numpy.random import Generator

from fastweights.common.errors import InputError
from fastweights.data.documents import read_text
from fastweights.data.tasks.needles import NEEDLES
from fastweights.data.tasks.problem import Fact, Problem, Task

_HELD_OUT_SHARE = 0.05
_SOURCE = (
    "a public copy of bAbI v1.2 is at https://github.com/booydar/recurrent-memory-transformer, "
    "under data/tasks_1-20_v1-2"
)
_LINE = re.compile(r"(\d+) +([^\t]*\S) +(\S+?)(?:\.|\? *\t(\S+)(?:\t[\d ]*)?)")


@dataclass(frozen=True)
class Stories:
    """A `Task` that draws one question of a bAbI file, with every fact that its story has told so far."""

    questions: list[tuple[list[Fact], str, str]]

    @classmethod
    def read(cls, folder: Path | str | None, task: str, split: Literal["train", "test"]) -> "Stories":
        file, questions = find_babi_file(folder, task, split), []
        story: list[Fact] = []
        for number, line in enumerate(read_text(file).splitlines(), 1):
            if not line.strip():
                continue
            if not (match := _LINE.fullmatch(line.strip())):
                raise InputError(
                    f"{file}, line {number}: neither a numbered fact nor a question, a tab and an answer; "
                    f"{_SOURCE}"
                )
            index, start, last_word, answer = match.groups()
            story = [] if index == "1" else story
            if answer:
                questions.append((story.copy(), f"\nQuestion: {start} {last_word}? Answer:", f" {answer}"))
            else:
                # Only at its last word is all of a fact known.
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


def training_tasks(names: list[str], babi: Path | str | None, held_out: bool = False) -> dict[str, Task]:
    """The recall tasks of a run. The last questions of a bAbI training file are `held_out`."""

    def stories(name: str) -> Stories:
        questions = Stories.read(babi, name, "train").questions
        cut = int((1 - _HELD_OUT_SHARE) * len(questions))
        if not cut:
            raise InputError(f"{name} has one question, and none is left to hold out; {_SOURCE}")
        return Stories(questions[cut:] if held_out else questions[:cut])

    return {name: NEEDLES.get(name) or stories(name) for name in names}


def find_babi_file(folder: Path | str | None, task: str, split: str) -> Path:
    """The task's file: from bAbI's larger set where `folder` has it, and else from the smaller one."""
    if folder is None:
        raise InputError(f"{task} needs bAbI's folder; give it with --babi ({_SOURCE})")
    for part in ("en-10k", "en", ""):
        if file := next(Path(folder, part).glob(f"{task}_*_{split}.txt"), None):
            return file
    raise InputError(f"{folder} has no file {task}_*_{split}.txt; check --babi ({_SOURCE})")
