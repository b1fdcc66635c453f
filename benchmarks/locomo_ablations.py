"""What each part of the ranking, and each of the write gate's signals, is worth on LoCoMo.

    python benchmarks/locomo_ablations.py DATA/locomo --conversation conv-41

The table is that of `fastweights eval locomo`, which has the controls for the gate.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

from ablations import without

from fastweights.lab.evals.locomo import Tally, Trial, print_scores, read_conversations
from fastweights.store.embedding import DEFAULT_EMBEDDER, Embedder
from fastweights.store.writing.surprise import WEIGHTS

NEIGHBOURS = ("context", "replies")
THE_REST = ("speakers", "answers first", "times", "the second step", "changes")
# By case, the rules that it lacks.
RANKINGS = {
    "embeddings alone": ("words", *NEIGHBOURS, *THE_REST),
    "BM25 alone": ("meaning", *NEIGHBOURS, *THE_REST),
    "both": (*NEIGHBOURS, *THE_REST),
    "both, with neighbours": THE_REST,
    "everything kept": (),
}
# By case, the signals that count.
GATES = {
    "gate": set(WEIGHTS),
    **{f"gate, no {name}": set(WEIGHTS) - {name} for name in WEIGHTS},
    **{f"{name} alone": {name} for name in WEIGHTS},
}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("data", type=Path, metavar="DATA")
    options.add_argument("--conversation", action="append", default=[], metavar="ID")
    options.add_argument("--budget", type=float, default=0.5)
    options.add_argument("--embedder", default=DEFAULT_EMBEDDER)
    given = options.parse_args()
    talks, embedder = read_conversations(given.data, given.conversation), Embedder.of(given.embedder)
    tallies = defaultdict[str, Tally](Tally)
    for talk in talks:
        trial = Trial(talk, embedder)
        for name, rules in RANKINGS.items():
            with without(*rules):
                trial.run(tallies[name])
        for name, signals in GATES.items():
            total = sum(WEIGHTS[signal] for signal in signals)
            with patch.dict(WEIGHTS, {key: (key in signals) * WEIGHTS[key] / total for key in WEIGHTS}):
                trial.run(tallies[name], budget=given.budget)
    print_scores({name: tally.score(talks) for name, tally in tallies.items()})


if __name__ == "__main__":
    main()
