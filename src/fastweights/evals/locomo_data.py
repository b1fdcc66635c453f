"""LoCoMo's file (Maharana et al., arXiv 2402.17753) as turns, and questions with their evidence."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from fastweights.common.errors import InputError, first_line
from fastweights.common.terminal import printable

_SOURCE = "a public copy is data/locomo10.json at https://github.com/snap-research/locomo"
# The fifth asks about what was never said.
CATEGORIES = (1, 2, 3, 4)


@dataclass(frozen=True)
class Turn:
    text: str
    speaker: str
    time: datetime


@dataclass(frozen=True)
class Question:
    text: str
    category: int
    evidence: frozenset[int]  # places in the conversation


@dataclass(frozen=True)
class Conversation:
    name: str
    turns: list[Turn]
    questions: list[Question]


def read_conversations(path: Path, names: list[str]) -> list[Conversation]:
    """From the file, or a folder that holds it. No `names` is all."""
    file = next(iter(sorted(path.glob("locomo*.json"))), path / "locomo10.json") if path.is_dir() else path
    shown = printable(str(file))
    if not file.is_file():
        raise InputError(f"{shown} is missing; {_SOURCE}")
    try:
        found = {each.name: each for each in map(_conversation, json.loads(file.read_bytes()))}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else printable(first_line(error))
        raise InputError(f"{shown} is not LoCoMo's JSON in UTF-8 ({cause}); {_SOURCE}") from None
    if unknown := [name for name in names if name not in found]:
        raise InputError(
            f"{shown} has no conversation {unknown[0]!r}; choose from {printable(', '.join(found))}"
        )
    if chosen := [found[name] for name in dict.fromkeys(names or found) if found[name].questions]:
        return chosen
    raise InputError(f"{shown} has no question with evidence; {_SOURCE}")


def _conversation(sample: dict[str, Any]) -> Conversation:
    talk, turns, places = sample["conversation"], list[Turn](), {}
    for number in sorted(int(match[1]) for key in talk if (match := re.fullmatch(r"session_(\d+)", key))):
        start = datetime.strptime(talk[f"session_{number}_date_time"], "%I:%M %p on %d %B, %Y")
        for index, turn in enumerate(talk[f"session_{number}"]):
            places[turn["dia_id"]] = len(turns)
            photo = f" [{turn['blip_caption']}]" if turn.get("blip_caption") else ""
            time = start.replace(tzinfo=UTC) + timedelta(seconds=index)
            turns.append(Turn(turn["speaker"] + ": " + turn["text"] + photo, turn["speaker"], time))
    questions = []
    for asked in sample["qa"]:
        # Some entries hold several ids, and some ids match no turn.
        cited = re.findall(r"D\d+:\d+", " ".join(asked.get("evidence", ())))
        evidence = frozenset(places[id] for id in cited if id in places)
        if (category := asked["category"]) not in (*CATEGORIES, 5):
            raise ValueError(f"the category {category!r:.40} is not a number from 1 to 5")
        if evidence and category in CATEGORIES:
            questions.append(Question(asked["question"], category, evidence))
    return Conversation(str(sample["sample_id"]), turns, questions)
