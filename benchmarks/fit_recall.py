"""Fits the model of whether a hit answers a query (store/search/relevance.py), and prints its weights.

    python benchmarks/fit_recall.py DATA --out runs/recall

It sees the sets of agent_recall.py that are for tuning. Each kind of memory counts equally. A further line
for each sign gives the loss of a model without it, when each kind in turn is left out of the fit.
"""

from collections import Counter
from unittest.mock import patch

import numpy as np
from agent_recall import Case, Question, cases
from experiments import parser

from fastweights.store.search.recall import Ranked
from fastweights.store.search.relevance import Signs

RIDGE, HITS, EACH_KIND = 0.02, 5, 200
KINDS = {"LoCoMo": "chats", "Assistant": "chats", "Friends": "chats", "Notes": "notes"}
# The signs of a question's best hits `[hits, signs]`, whether they hold an answer, and the example's weight.
Example = tuple[np.ndarray, bool, float]


def fitted(examples: list[Example]) -> np.ndarray:
    """Weighted logistic regression by Newton's method, on the hit that is the strongest at each step."""
    hits, truths, counts = zip(*examples, strict=True)
    weights, truths, counts = np.zeros(hits[0].shape[1]), np.array(truths), np.array(counts)
    for _ in range(30):
        signs = np.array([each[(each @ weights).argmax()] for each in hits])
        chances = 1 / (1 + np.exp(-signs @ weights))
        gradient = signs.T @ (counts * (chances - truths)) + RIDGE * weights
        curvature = (signs.T * counts * chances * (1 - chances)) @ signs + RIDGE * np.eye(len(weights))
        weights -= np.linalg.solve(curvature, gradient)
    return weights


def loss(examples: list[Example], weights: np.ndarray) -> float:
    logits = [(signs @ weights).max() * (-1 if truth else 1) for signs, truth, _ in examples]
    return float(np.average(np.logaddexp(0, logits), weights=[count for *_, count in examples]))


def judged(case: Case, question: Question) -> tuple[list[Signs], bool]:
    def hits(ranked: Ranked) -> list:
        ids = {ranked._pool.record(slot).id for slot in ranked.scores.best(HITS)}
        found.extend([ranked.judged(), any(ids & part for part in question.evidence)])
        return []

    found = []
    with patch.object(Ranked, "hits", hits):
        case.recall(question)
    return tuple(found)


def examples_by_kind(every: list[Case]) -> dict[str, list[Example]]:
    """Within a kind each set counts equally, and half of its weight is for questions that have an answer.

    Of the others, some are on the set's own subjects. The rest are off its topic, as XQuAD's are.
    Each answerable question with a time gets an unanswerable twin, or a time alone would pass for an answer.
    """
    trivia = [
        Question(each.text, []) for case in every if case.name == "xquad" for each in case.questions[::30]
    ]
    found = []
    for case in every:
        for each in case.questions + trivia * (case.name != "xquad"):
            share = 2 if each.evidence else 1
            found.append(((case.name, share, each in trivia), *judged(case, each)))
        twins = case.dated((case.unanswerable + trivia)[: len(case.timed)])
        found += [((case.name, 2, False), *judged(case, each)) for each in twins]
    sizes, kinds = Counter(group for group, *_ in found), {}
    for (name, share, off_topic), signs, answered in found:
        if signs:
            example = np.array(signs), answered, share / sizes[name, share, off_topic]
            kinds.setdefault(KINDS.get(name.split(",")[0], "documents"), []).append(example)
    totals = {kind: sum(count for *_, count in own) for kind, own in kinds.items()}
    return {kind: [(*x, EACH_KIND * n / totals[kind]) for *x, n in own] for kind, own in kinds.items()}


def main() -> None:
    given = parser(__doc__).parse_args()
    kinds = examples_by_kind(
        [case for case in cases(given.data, given.out, True) if case.name != "long-tables"]
    )
    print(Signs(*fitted([each for own in kinds.values() for each in own]).round(1).tolist()))
    for without in (None, *Signs._fields[:-1]):
        kept, losses = np.array([name != without for name in Signs._fields]), {}
        for kind, own in kinds.items():
            rest = [(x * kept, *y) for other in kinds.values() if other is not own for x, *y in other]
            losses[kind] = round(loss(own, fitted(rest)), 3)
        print(f"without {without}:", losses)


if __name__ == "__main__":
    main()
