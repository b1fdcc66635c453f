"""What each process trains on. A sample depends on its number alone, unless it is from a streamed dataset."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastweights.training._corpus import document_positions
from fastweights.training._processes import Processes
from fastweights.training._settings import TEXT, Settings
from fastweights.training._tasks._haystack import Haystack, Role
from fastweights.training._tasks._problem import Task

# Gives the tokens of a sample of text, from its number and its length.
TextSource = Callable[[int, int], Tensor]


class Batch(NamedTuple):
    """Each is `[rows, time]`. The loss of a row is the sum of `weights` times the losses on `targets`."""

    ids: Tensor
    position_ids: Tensor
    roles: Tensor
    targets: Tensor
    target_roles: Tensor
    weights: Tensor

    def logits_needed(self) -> int:
        """How many last tokens hold all that are scored; at least one."""
        return max(1, int((self.weights.any(0).cumsum(0) > 0).sum()))


class Batches:
    """Samples of the run's tasks in turn. A sample is `carry` batches long, and keeps to one row."""

    def __init__(
        self,
        settings: Settings,
        text: TextSource,
        separator: int,
        haystack: Haystack,
        tasks: dict[str, Task],
        processes: Processes,
    ) -> None:
        self.settings, self.text, self.separator = settings, text, separator
        self.haystack, self.tasks, self.processes = haystack, tasks, processes

    def from_step(self, step: int) -> Iterator[Batch]:
        """This process's rows of every batch from `step` on. Samples must start at that step."""
        settings, rows = self.settings, self.settings.batch_size // self.processes.count
        for number in count(step * settings.accumulate // settings.carry):
            length = settings.length_at(number * settings.carry)
            # Rows go round the processes, so that each meets every task and reads its share of a dataset.
            first = (
                number * settings.batch_size + (self.processes.rank + number) % self.processes.count * rows
            )
            samples = [self._sample(first + row, length * settings.carry) for row in range(rows)]
            fields = (torch.stack(field).split(length, 1) for field in zip(*samples, strict=True))
            for batch in zip(*fields, strict=True):
                yield Batch(*(field.to(self.processes.device) for field in batch))

    def _sample(self, number: int, length: int) -> Batch:
        """One row, without its batch dimension."""
        name = self.settings.tasks[number % len(self.settings.tasks)]
        if name == TEXT:
            ids, scored, batches = self.text(number, length), Role.TEXT, self.settings.carry
            positions, roles = document_positions(ids, self.separator), torch.full((length,), Role.TEXT)
        else:
            rng = np.random.default_rng([self.settings.seed, number])
            runs = list(self.haystack.sample(self.tasks[name], rng, length, depth=rng.random()))
            ids, roles = torch.from_numpy(np.concatenate([run.with_roles() for run in runs], 1))
            positions, scored, batches = torch.arange(length), Role.ANSWER, 1
        target_roles = torch.cat([roles[1:], torch.tensor([Role.FILLER])])
        counts = target_roles == scored
        # Each batch of text weighs as much as one answer.
        return Batch(ids, positions, roles, ids.roll(-1), target_roles, counts * batches / counts.sum())
