"""`fastweights eval locomo`: how much of the evidence for a question an `AgentMemory` recalls.

LoCoMo (Maharana et al., arXiv 2402.17753) has long conversations, and questions that cite the turns which
answer them. Each conversation is written to a store turn by turn, and each question is then a query. A
question's recall is the share of its cited turns that are among the 10 results.

A case is one way to choose the stored turns: all of them, the store's gate, or a control that keeps as much
as the gate did.
"""

import json
import random
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fastweights.common.checks import Share, check
from fastweights.common.errors import InputError, first_line
from fastweights.common.terminal import printable, progress_bars, table_lines
from fastweights.lab.result_files import Z_95, result_folder, write_results
from fastweights.store import AgentMemory
from fastweights.store.embedding.embedder import DEFAULT_EMBEDDER, Embed, Embedder

_SOURCE = "a public copy is data/locomo10.json at https://github.com/snap-research/locomo"
# The kinds of question that are scored. Category 5 asks about things that were never said.
CATEGORIES = {1: "Multi-hop", 2: "Temporal", 3: "Open-domain", 4: "Single-hop"}
_TOP = 10


@dataclass(frozen=True)
class Turn:
    text: str
    speaker: str
    time: datetime


@dataclass(frozen=True)
class Question:
    text: str
    category: int
    evidence: frozenset[int]  # indices into the conversation's turns


@dataclass(frozen=True)
class Conversation:
    name: str
    turns: list[Turn]
    questions: list[Question]


def read_conversations(path: Path, names: list[str]) -> list[Conversation]:
    """The conversations of these `names`, or all if there are none. `path` is LoCoMo's file or its folder."""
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
    talk, turns, indices = sample["conversation"], list[Turn](), {}
    for number in sorted(int(match[1]) for key in talk if (match := re.fullmatch(r"session_(\d+)", key))):
        start = datetime.strptime(talk[f"session_{number}_date_time"], "%I:%M %p on %d %B, %Y")
        for index, turn in enumerate(talk[f"session_{number}"]):
            indices[turn["dia_id"]] = len(turns)
            photo = f" [{turn['blip_caption']}]" if turn.get("blip_caption") else ""
            time = start.replace(tzinfo=UTC) + timedelta(seconds=index)
            turns.append(Turn(turn["speaker"] + ": " + turn["text"] + photo, turn["speaker"], time))
    questions = []
    for asked in sample["qa"]:
        # Some entries hold several ids, and some ids match no turn.
        cited = re.findall(r"D\d+:\d+", " ".join(asked.get("evidence", ())))
        evidence = frozenset(indices[id] for id in cited if id in indices)
        if (category := asked["category"]) not in (*CATEGORIES, 5):
            raise ValueError(f"the category {category!r:.40} is not a number from 1 to 5")
        if evidence and category in CATEGORIES:
            questions.append(Question(asked["question"], category, evidence))
    return Conversation(str(sample["sample_id"]), turns, questions)


@dataclass
class Tally:
    """One case over all conversations: each question's recall, and how much was stored."""

    recalls: list[float] = field(default_factory=list)
    turns: int = 0
    bytes: int = 0

    def score(self, talks: list[Conversation]) -> dict[str, Any]:
        recalls = np.array(self.recalls)
        categories = np.array([question.category for talk in talks for question in talk.questions])
        sizes = [len(turn.text.encode()) for talk in talks for turn in talk.turns]
        mean, margin = recalls.mean(), Z_95 * recalls.std() / len(recalls) ** 0.5
        return {
            "recall": mean,
            "interval": [max(0, mean - margin), min(1, mean + margin)],
            "by_category": {c: recalls[categories == c].mean() for c in CATEGORIES if c in categories},
            "turns_kept": self.turns / len(sizes),
            "bytes_kept": self.bytes / sum(sizes),
        }


def _cached(embedder: Embedder, texts: list[str], query: bool) -> Embed:
    """Embeds each text once, and `texts` in advance, as every case needs the same vectors."""
    known: dict[str, np.ndarray] = {}

    def embed(batch: list[str]) -> list[np.ndarray]:
        if new := [text for text in batch if text not in known]:
            known.update(zip(new, embedder(new, query), strict=True))
        return [known[text] for text in batch]

    embed(texts)
    return embed


class Trial:
    """Runs cases on one conversation, each in a new store whose clock shows the time of the latest turn."""

    def __init__(self, talk: Conversation, embedder: Embedder) -> None:
        self.talk, self.sizes = talk, [len(turn.text.encode()) for turn in talk.turns]
        for_items = _cached(embedder, [turn.text for turn in talk.turns], query=False)
        self._embedder = Embedder(embedder.name, False, for_items, _cached(embedder, [], query=True))

    def run(
        self, tally: Tally, indices: Iterable[int] | None = None, budget: float | None = None
    ) -> list[int]:
        """Offers these turns, or all, and asks the questions. Returns those that were stored."""
        kept, turn = {}, self.talk.turns[0]
        with AgentMemory(":memory:", embedder=self._embedder, clock=lambda: turn.time) as store:
            memory = store.tenant("talk", budget=budget, zone=UTC)
            for index in range(len(self.sizes)) if indices is None else sorted(indices):
                turn = self.talk.turns[index]
                if (result := memory.remember(turn.text, source=turn.speaker)).stored:
                    kept[result.id] = index
            for question in self.talk.questions:
                found = {kept[hit.id] for hit in memory.recall(question.text, _TOP, strengthen=False)}
                tally.recalls.append(len(found & question.evidence) / len(question.evidence))
        tally.turns += len(kept)
        tally.bytes += sum(self.sizes[index] for index in kept.values())
        return list(kept.values())

    def run_all(self, tallies: dict[str, Tally], budget: float, seed: int) -> None:
        self.run(tallies["everything kept"])
        kept, everything = self.run(tallies["gate"], budget=budget), range(len(self.sizes))
        # These controls see the whole conversation before they choose, which the gate does not.
        longest, room = sorted(everything, key=lambda i: -self.sizes[i]), sum(self.sizes[i] for i in kept)
        fitting = sum(total <= room for total in accumulate(self.sizes[i] for i in longest))
        self.run(tallies["longest, equal turns"], longest[: len(kept)])
        self.run(tallies["longest, equal bytes"], longest[:fitting])
        self.run(tallies["random, equal turns"], random.Random(seed).sample(everything, len(kept)))


def run_locomo(
    data: Path, out: Path, *, names: list[str], embedder_name: str | None, budget: float, seed: int
) -> None:
    """Prints each case's recall, and writes `locomo.json` and `locomo.png` to `out`."""
    check(Share, **{"--budget": budget})
    talks, tallies = read_conversations(data, names), defaultdict[str, Tally](Tally)
    with result_folder(out):
        embedder = Embedder.of(embedder_name or DEFAULT_EMBEDDER)
        with progress_bars(transient=True) as bars:
            for talk in bars.track(talks, description="LoCoMo"):
                Trial(talk, embedder).run_all(tallies, budget, seed)
        print_scores(scores := {name: tally.score(talks) for name, tally in tallies.items()})
        settings = dict(conversations=[talk.name for talk in talks], budget=budget, k=_TOP, seed=seed)
        questions = sum(len(talk.questions) for talk in talks)
        content = dict(embedder=embedder.name, settings=settings, questions=questions, scores=scores)
        write_results(out, "locomo", content, _plot(scores))


def print_scores(scores: dict[str, dict[str, Any]]) -> None:
    rows = [["Case", "Recall", "95% interval", *CATEGORIES.values(), "Turns kept", "Bytes kept"]]
    for name, score in scores.items():
        interval = "{:.3f} to {:.3f}".format(*score["interval"])
        kept = f"{score['turns_kept']:.0%}", f"{score['bytes_kept']:.0%}"
        kinds = (f"{score['by_category'][c]:.3f}" if c in score["by_category"] else "" for c in CATEGORIES)
        rows.append([name, f"{score['recall']:.3f}", interval, *kinds, *kept])
    print(*table_lines(rows), sep="\n")


def _plot(scores: dict[str, dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(7, 1 + 0.3 * len(scores)), layout="constrained")
    axes = figure.subplots()
    errors = np.abs([np.subtract(s["interval"], s["recall"]) for s in scores.values()]).T
    axes.barh(list(scores), [s["recall"] for s in scores.values()], xerr=errors)
    axes.set(xlim=(0, 1), xlabel=f"Share of evidence turns in the top {_TOP}", title="LoCoMo")
    axes.invert_yaxis()
    return figure
