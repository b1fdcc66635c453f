"""What each process trains on. A sample depends on its number alone, unless it is from a streamed dataset."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.data.corpus import document_positions
from fastweights.data.tasks.haystack import Haystack, Role, join
from fastweights.data.tasks.problem import Task
from fastweights.training.processes import Processes
from fastweights.training.settings import TEXT, Settings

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
            whole = self._samples(range(first, first + rows), length * settings.carry)
            fields = (field.split(length, 1) for field in whole)
            for batch in zip(*fields, strict=True):
                yield Batch(*(field.to(self.processes.device) for field in batch))

    def _samples(self, numbers: range, length: int) -> Batch:
        """A row for each of `numbers`."""
        names = [self.settings.tasks[number % len(self.settings.tasks)] for number in numbers]
        rows = [self._sample(name, number, length) for name, number in zip(names, numbers, strict=True)]
        ids, positions, roles = torch.from_numpy(np.stack(rows, 1))
        is_text = torch.tensor([[name == TEXT] for name in names])
        target_roles = F.pad(roles[:, 1:], (0, 1), value=Role.FILLER)
        counts = target_roles == torch.where(is_text, Role.TEXT, Role.ANSWER)
        # Each batch of text weighs as much as one answer.
        weights = counts * torch.where(is_text, self.settings.carry, 1) / counts.sum(1, keepdim=True)
        return Batch(ids, positions, roles, ids.roll(-1, 1), target_roles, weights)

    def _sample(self, name: str, number: int, length: int) -> np.ndarray:
        """The ids, positions and roles of one row, `[3, length]`."""
        if name == TEXT:
            text = self.text(number, length)
            return np.array(
                [text.numpy(), document_positions(text, self.separator).numpy(), np.full(length, Role.TEXT)],
                np.int64,
            )
        rng = np.random.default_rng([self.settings.seed, number])
        ids, roles = join(self.haystack.sample(self.tasks[name], rng, length, depth=rng.random()))
        return np.array([ids, np.arange(length), roles], np.int64)
