"""Whether a model answers a task's samples. They are made as they are read, so memory stays flat."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from fastweights.data.tasks.haystack import Haystack, Role, Run, join
from fastweights.data.tasks.problem import Task
from fastweights.pretrained.context import CachedContext

# Keeps these samples apart from training's, whose seeds are two numbers long.
_FOR_SCORING = 1


@dataclass(frozen=True)
class Scorer:
    """Scores `rows` samples at once. `advance` is told of every token."""

    model: PreTrainedModel
    haystack: Haystack
    seed: int
    rows: int
    advance: Callable[[int], None]
    window: int | None = None

    def score(self, task: Task, length: int, count: int) -> list[bool]:
        """Whether each of `count` samples is answered exactly. Their depths rise evenly from 0 to 1."""
        results = []
        for first in range(0, count, self.rows):
            samples = []
            for number in range(first, min(first + self.rows, count)):
                rng = np.random.default_rng([self.seed, length, number, _FOR_SCORING])
                samples.append(self.haystack.sample(task, rng, length, number / max(count - 1, 1)))
            results += self._answered(samples, length)
        return results

    def _answered(self, samples: list[Iterator[Run]], length: int) -> list[bool]:
        """Greedy decoding is right exactly when each true token is the likeliest after those before it."""
        stream, right = CachedContext(self.model, self.window), torch.ones(len(samples), dtype=torch.bool)
        for rows in zip(*(_pieces(runs, length, stream.piece_tokens) for runs in samples), strict=True):
            ids, roles = torch.stack(rows, 1)
            asked = roles[:, 1:] == Role.ANSWER
            keep = int(asked.any(0).sum())
            if (logits := stream.read(ids[:, :-1], keep)) is not None:
                right &= ((logits.argmax(-1).cpu() == ids[:, -keep:]) | ~asked[:, -keep:]).all(1)
            self.advance(asked.numel())
        self.advance(len(samples))
        return right.tolist()


def _pieces(runs: Iterator[Run], length: int, size: int) -> Iterator[Tensor]:
    """Ids and roles, `[2, size + 1]`: a piece and the token after it. The short piece is the first."""
    unused, wanted = np.empty((2, 0), np.int64), (length - 2) % size + 1
    gathered, count = [], 0
    for run in runs:
        gathered.append(run)
        count += len(run.ids)
        if count > wanted:  # Runs are short, so they are joined a piece at a time.
            unused, gathered = np.concatenate([unused, join(gathered)], 1), []
            while unused.shape[1] > wanted:
                yield torch.from_numpy(unused[:, : wanted + 1])
                unused, wanted = unused[:, wanted:], size
            count = unused.shape[1]
