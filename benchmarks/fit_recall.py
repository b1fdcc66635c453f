"""Fits the logistic model of whether a hit answers a query (store/relevance.py), and prints its weights.

    python benchmarks/fit_recall.py DATA

It sees the note sets, the pairs and the LoCoMo conversations that are for tuning, and nothing held out.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from agent_notes import FOLDER, Filled, NoteSet

import fastweights as fw
from fastweights.evals.locomo import read_conversations
from fastweights.store import relevance
from fastweights.store.items import DAY
from fastweights.store.recall import Ranked, Search

RIDGE, HITS = 0.02, 5
# LoCoMo has many questions, and cites only some of the turns that bear on each.
CHAT_WEIGHT = 0.3


def fitted(examples: list[tuple[tuple[float, ...], bool, float]]) -> np.ndarray:
    """Weighted logistic regression, by Newton's method."""
    signs, truths, counts = (np.array(column, float) for column in zip(*examples, strict=True))
    weights = np.zeros(signs.shape[1])
    for _ in range(30):
        chances = 1 / (1 + np.exp(-signs @ weights))
        gradient = signs.T @ (counts * (chances - truths)) + RIDGE * weights
        curvature = (signs.T * counts * chances * (1 - chances)) @ signs + RIDGE * np.eye(len(weights))
        weights -= np.linalg.solve(curvature, gradient)
    return weights


def fitted_on_strongest(examples: list[tuple[list[relevance.Signs], bool, float]]) -> np.ndarray:
    """A question has several hits' signs. Which of them counts depends on the weights, so this iterates."""
    weights = fitted([(signs[0], *rest) for signs, *rest in examples])
    for _ in range(10):
        weights = fitted([(max(signs, key=weights.dot), *rest) for signs, *rest in examples])
    return weights


class Examples:
    """Stands in for `Search.hits`, and collects the signs that recall computes for each question."""

    def __init__(self) -> None:
        self.hits = []

    def collect(self, memory: fw.store.Tenant, ids: dict, question: dict, weight: float) -> None:
        versions = {*question.get("outdated", ()), *question["answers"]}

        def hits(search: Search, pool, query, ranking) -> list:
            def is_version(place: int) -> bool:
                return ids[pool.record(place).id] in versions

            ranked = Ranked(pool, query, ranking, search)
            answered = any(map(is_version, ranked.scores.best(HITS)))
            self.hits += [(signs, answered, weight)] if (signs := ranked.judged()) else []
            return []

        Search.hits = hits
        memory.recall(question["question"])


def questions(data: Path) -> Iterator[tuple[fw.store.Tenant, dict, dict, float]]:
    for name in ("assistant", "office"):
        store = Filled(NoteSet.read(name))
        yield from ((store.memory, store.ids, question, 1) for question in store.notes.questions)
    # Short changes and false alarms, each among a few other notes, as in a store that is still small.
    for index, pair in enumerate(json.loads((FOLDER / "pairs.json").read_bytes())):
        others = [note["text"] for note in store.notes.notes[index : index + 6]]
        texts = [pair["old"], *others[:3], pair["new"], *others[3:]]
        memory = fw.AgentMemory(":memory:").tenant("pair")
        results = memory.remember_many(
            dict(text=text, time=10**9 + DAY * day) for day, text in enumerate(texts)
        )
        ids = {result.id: text for result, text in zip(results, texts, strict=True)}
        answers = (
            dict(answers=[pair["new"]], outdated=[pair["old"]])
            if pair["changed"]
            else dict(answers=[pair["old"]])
        )
        yield memory, ids, dict(question=pair["question"], **answers), 1
    for talk in read_conversations(data / "locomo", ["conv-26", "conv-30"]):
        memory = fw.AgentMemory(":memory:", clock=lambda end=talk.turns[-1].time: end).tenant(
            "talk", zone="UTC"
        )
        results = memory.remember_many(dict(text=t.text, source=t.speaker, time=t.time) for t in talk.turns)
        ids = {result.id: index for index, result in enumerate(results)}
        for question in talk.questions:
            yield memory, ids, dict(question=question.text, answers=question.evidence), CHAT_WEIGHT


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("data", type=Path, metavar="DATA")
    examples = Examples()
    for arguments in questions(options.parse_args().data):
        examples.collect(*arguments)
    print(relevance.__name__, relevance.Signs(*fitted_on_strongest(examples.hits).round(1).tolist()))


if __name__ == "__main__":
    main()
