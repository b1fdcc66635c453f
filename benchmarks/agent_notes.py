"""How often a memory finds the right notes, and whether it says nothing when no note answers.

    python benchmarks/agent_notes.py assistant office    # the sets for tuning
    python benchmarks/agent_notes.py coding --ablate     # the held-out set

The sets in notes/ are model-written. Each has dated notes, and questions with the notes that answer them. A
question is answered if all of those are in the top 5. agent_peer.py scores mem0 in the same way.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
from ablations import without
from experiments import print_table

import fastweights as fw
from fastweights.store import USUAL_THRESHOLD

FOLDER, TOP = Path(__file__).with_name("notes"), 5
# "plain" questions are direct ones, which any search answers. They are scored, but are not in the mean.
HARD_KINDS = ("change", "time", "paraphrase", "two-step")
HEADER = [
    "Memory",
    "Right in the top 5",
    *HARD_KINDS,
    "plain",
    "Latest value first",
    "Silent",
    "Answers lost",
]

# A search gives the best notes for a question, as pairs of a note's id and the number that a threshold tests.
Search = Callable[[str], list[tuple[str, float]]]


@dataclass(frozen=True)
class NoteSet:
    """A note has an `id`, a `time` and a `text`. A question has a `kind`, `answers` and maybe `outdated`."""

    zone: ZoneInfo
    now: datetime
    notes: list[dict]
    questions: list[dict]

    @classmethod
    def read(cls, name: str) -> "NoteSet":
        header, *lines = map(json.loads, (FOLDER / f"{name}.jsonl").read_bytes().splitlines())
        zone = ZoneInfo(header["zone"])

        def when(text: str) -> datetime:
            return datetime.fromisoformat(text).replace(tzinfo=zone)

        notes = [line | {"time": when(line["time"])} for line in lines if "text" in line]
        return cls(zone, when(header["now"]), notes, [line for line in lines if "question" in line])


def row(name: str, searches: list[tuple[NoteSet, Search]], threshold: float) -> list[str]:
    """A row under `HEADER`. Only the last two columns apply the threshold."""
    right, first, silent, lost = {kind: [] for kind in (*HARD_KINDS, "plain")}, [], [], []
    for notes, search in searches:
        for question in notes.questions:
            hits, answers = search(question["question"])[:TOP], set(question["answers"])
            found, kept = [id for id, _ in hits], {id for id, value in hits if value >= threshold}
            if not answers:
                silent.append(not kept)
                continue
            right[question["kind"]].append(answered := answers <= set(found))
            lost += [not answers <= kept] * answered
            if question["kind"] == "change":
                versions = answers | set(question["outdated"])
                first.append(next((id for id in found if id in versions), None) in answers)
    hard = [outcome for kind in HARD_KINDS for outcome in right[kind]]
    counts = (f"{sum(each)}/{len(each)}" for each in (*right.values(), first, silent, lost))
    return [name, f"{np.mean(hard):.0%}", *counts]


class Filled:
    """A store that was given a set's notes, each at its own time and with default arguments."""

    def __init__(self, notes: NoteSet) -> None:
        self.notes, self.now = notes, notes.now
        self.memory = fw.AgentMemory(":memory:", clock=lambda: self.now).tenant("user", zone=notes.zone)
        self.ids, self.conflicts = {}, {}
        for note in notes.notes:
            self.now = note["time"]
            result = self.memory.remember(note["text"])
            self.ids[result.id] = note["id"]
            self.conflicts[note["id"]] = {self.ids[item.id] for item in result.conflicts}
        self.now = notes.now

    def search(self, question: str) -> list[tuple[str, float]]:
        return [
            (self.ids[hit.id], hit.relevance) for hit in self.memory.recall(question, TOP, strengthen=False)
        ]


def print_flags(stores: list[Filled]) -> None:
    """How well `conflicts` and `newer` tell changes from other notes."""
    flagged, others, marks = [], [], []
    for store in stores:
        chains = [{*q["outdated"], *q["answers"]} for q in store.notes.questions if q["kind"] == "change"]
        order = list(store.conflicts)
        for id, conflicts in store.conflicts.items():
            earlier = {
                old for chain in chains if id in chain for old in chain if order.index(old) < order.index(id)
            }
            flagged.append(bool(conflicts & earlier)) if earlier else others.append(bool(conflicts))
        for question in store.notes.questions:
            for hit in store.memory.recall(question["question"], TOP, strengthen=False):
                if hit.newer:
                    marks.append(any({store.ids[hit.id], store.ids[hit.newer]} <= chain for chain in chains))
    print(f"\nOn writing, {sum(flagged)}/{len(flagged)} changes had an earlier value among their conflicts,")
    print(f"and {sum(others)}/{len(others)} other notes had a conflict.")
    print(f"Of the hits marked as older, {sum(marks)}/{len(marks)} are listed as changed by that note.")


def print_calibration(stores: list[Filled]) -> None:
    """The best hit's relevance, beside how often the top 5 have an answer."""
    hits = []
    for store in stores:
        for question in store.notes.questions:
            found, answers = (
                store.search(question["question"]),
                {*question["answers"], *question.get("outdated", ())},
            )
            hits.append((found[0][1], any(id in answers for id, _ in found)))
    rows = []
    for low, high in ((0, 0.4), (0.4, 0.6), (0.6, 0.8), (0.8, 1)):
        band = [hit for hit in hits if low < hit[0] <= high]
        rows.append([f"{low} to {high}", len(band), *(f"{mean:.2f}" for mean in np.mean(band, 0))])
    print_table(["Relevance", "Questions", "Its mean", "Share with an answer"], rows)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("sets", nargs="+", choices=[file.stem for file in FOLDER.glob("*.jsonl")])
    options.add_argument("--thresholds", nargs="+", type=float, default=[USUAL_THRESHOLD])
    options.add_argument("--ablate", action="store_true")
    arguments = options.parse_args()
    stores = [Filled(NoteSet.read(name)) for name in arguments.sets]
    searches = [(store.notes, store.search) for store in stores]
    print_calibration(stores)
    print_flags(stores)
    rows = [row(f"fastweights, threshold {each}", searches, each) for each in arguments.thresholds]
    for rule in ("times", "the second step", "changes") if arguments.ablate else ():
        with without(rule):
            rows.append(row(f"without {rule}", searches, USUAL_THRESHOLD))
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
