"""The share of LoCoMo's evidence turns that an `AgentMemory` recalls in its top 10."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fastweights.common.terminal import progress_bars, table_lines
from fastweights.evals.locomo_data import CATEGORIES, Conversation, read_conversations
from fastweights.evals.result_files import result_folder
from fastweights.evals.results import Z_95, save_results
from fastweights.pretrained.loading import quiet_loading
from fastweights.store import AgentMemory
from fastweights.store.checks import check_number
from fastweights.store.embedder import DEFAULT_EMBEDDER, Embed, Embedder
from fastweights.store.gate import Gate
from fastweights.store.ranking import Ranking

_TOP = 10
_RANKINGS = {
    "embeddings alone": Ranking(meaning=1, context=(), other_sources=1),
    "BM25 alone": Ranking(meaning=0, context=(), other_sources=1),
    "both": Ranking(context=(), other_sources=1),
    "both, with neighbours": Ranking(other_sources=1),
}
_SIGNALS = Gate().weights


def _without(signal: str) -> dict[str, float]:
    return {name: weight / (1 - _SIGNALS[signal]) for name, weight in _SIGNALS.items() if name != signal}


_GATES: dict[str, dict[str, Any]] = {
    "gate, no momentum": dict(momentum=0),
    **{f"gate, no {name}": dict(weights=_without(name)) for name in _SIGNALS},
    **{f"{name} alone": dict(weights={name: 1}, momentum=0) for name in _SIGNALS},
}


@dataclass
class _Tally:
    recalls: list[float] = field(default_factory=list)
    turns: int = 0
    bytes: int = 0


def _cached(embedder: Embedder, texts: list[str], query: bool) -> Embed:
    known = dict(zip(texts, embedder(texts, query), strict=True))
    return lambda batch: [known[text] if text in known else embedder([text], query)[0] for text in batch]


class _Trial:
    """One conversation. Each case writes it to a tenant of its own, turn by turn, at each turn's time."""

    def __init__(
        self, talk: Conversation, embedder: Embedder, file: Path, tallies: dict[str, _Tally]
    ) -> None:
        self.talk, self.tallies, self.now = talk, tallies, talk.turns[0].time
        self.sizes = [len(turn.text.encode()) for turn in talk.turns]
        for_items = _cached(embedder, [turn.text for turn in talk.turns], query=False)
        for_queries = _cached(embedder, [question.text for question in talk.questions], query=True)
        cached = Embedder(embedder.name, False, for_items, for_queries)
        self.store = AgentMemory(file, embedder=cached, clock=lambda: self.now)

    def run(self, name: str, places: Iterable[int], gate: Gate, rankings: dict[str, Ranking]) -> list[int]:
        """Offers the turns at `places`, scores each ranking, and returns the places that were stored."""
        memory, kept = self.store.tenant(name), {}
        memory._gate = gate
        for place in sorted(places):
            turn = self.talk.turns[place]
            self.now = turn.time
            if (result := memory.remember(turn.text, source=turn.speaker)).stored:
                kept[result.id] = place
        for label, ranking in (rankings | {name: Ranking()}).items():
            memory._ranking = ranking
            tally = self.tallies.setdefault(label, _Tally())
            tally.turns += len(kept)
            tally.bytes += sum(self.sizes[place] for place in kept.values())
            for question in self.talk.questions:
                found = {kept[hit.id] for hit in memory.recall(question.text, _TOP, strengthen=False)}
                tally.recalls.append(len(found & question.evidence) / len(question.evidence))
        return list(kept.values())

    def run_all(self, budget: float, ablate: bool, seed: int, done: Callable[[], None]) -> None:
        everything = range(len(self.sizes))
        self.run("everything kept", everything, Gate(), _RANKINGS if ablate else {})
        done()
        kept = self.run("gate", everything, Gate(budget), {})
        done()
        # These controls see the whole conversation before they choose, which the gate does not.
        longest, room = sorted(everything, key=lambda i: -self.sizes[i]), sum(self.sizes[i] for i in kept)
        fitting = sum(total <= room for total in accumulate(self.sizes[i] for i in longest))
        for name, places in {
            "longest, equal turns": longest[: len(kept)],
            "longest, equal bytes": longest[:fitting],
            "random, equal turns": random.Random(seed).sample(everything, len(kept)),
        }.items():
            self.run(name, places, Gate(), {})
            done()
        for name, changes in _GATES.items() if ablate else ():
            self.run(name, everything, Gate(budget, **changes), {})
            done()


def run_locomo(
    data: Path, names: list[str], model: str | None, budget: float, ablate: bool, seed: int, out: Path
) -> None:
    check_number("--budget", budget)
    talks, tallies = read_conversations(data, names), dict[str, _Tally]()
    with result_folder(out), TemporaryDirectory() as folder:
        quiet_loading()
        embedder = Embedder.of(model or DEFAULT_EMBEDDER)
        with progress_bars(transient=True) as bars:
            bar = bars.add_task("LoCoMo", total=len(talks) * (5 + ablate * len(_GATES)))
            for index, talk in enumerate(talks):
                trial = _Trial(talk, embedder, Path(folder) / f"{index}.db", tallies)
                with trial.store:
                    trial.run_all(budget, ablate, seed, lambda: bars.advance(bar))
        scores = {name: _score(tally, talks) for name, tally in tallies.items()}
        settings = dict(conversations=[talk.name for talk in talks], budget=budget, k=_TOP, seed=seed)
        questions = sum(len(talk.questions) for talk in talks)
        _print(scores)
        content = dict(embedder=embedder.name, settings=settings, questions=questions, scores=scores)
        save_results(out, "locomo", content, _plot(scores))


def _score(tally: _Tally, talks: list[Conversation]) -> dict[str, Any]:
    recalls = np.array(tally.recalls)
    categories = np.array([question.category for talk in talks for question in talk.questions])
    sizes = [len(turn.text.encode()) for talk in talks for turn in talk.turns]
    mean, margin = recalls.mean(), Z_95 * recalls.std() / len(recalls) ** 0.5
    return {
        "recall": mean,
        "interval": [max(0, mean - margin), min(1, mean + margin)],
        "by_category": {c: recalls[categories == c].mean() for c in CATEGORIES if c in categories},
        "turns_kept": tally.turns / len(sizes),
        "bytes_kept": tally.bytes / sum(sizes),
    }


def _print(scores: dict[str, dict[str, Any]]) -> None:
    rows = [
        [
            *(name, f"{s['recall']:.3f}", "{:.3f} to {:.3f}".format(*s["interval"])),
            *(f"{s['turns_kept']:.0%}", f"{s['bytes_kept']:.0%}"),
        ]
        for name, s in scores.items()
    ]
    print(*table_lines([["Case", "Recall", "95% interval", "Turns kept", "Bytes kept"], *rows]), sep="\n")


def _plot(scores: dict[str, dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(7, 1 + 0.3 * len(scores)), layout="constrained")
    axes = figure.subplots()
    errors = np.abs([np.subtract(s["interval"], s["recall"]) for s in scores.values()]).T
    axes.barh(list(scores), [s["recall"] for s in scores.values()], xerr=errors)
    axes.set(xlim=(0, 1), xlabel=f"Share of evidence turns in the top {_TOP}", title="LoCoMo")
    axes.invert_yaxis()
    return figure
