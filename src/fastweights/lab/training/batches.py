"""What a step trains on, and its loss.

Samples are numbered, and take the run's tasks in turn. A sample depends only on the seed and its number,
unless it is from a streamed dataset. So a resumed run, or one on more processes, meets the same samples.

A sample fills one row of `carry` consecutive batches. Its loss is the mean cross-entropy of all its tokens if
it is text, and of its answer if it is a recall task. Runs with recall tasks add `guide_loss`,
and `silence_loss` too if they have a base and no text. `--write-cost` adds `write_loss`.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.lab.samples.corpus import DatasetStream, Windows, document_positions
from fastweights.lab.samples.haystack import Haystack, Role
from fastweights.lab.training.prepared import Prepared
from fastweights.lab.training.settings import TEXT, TrainingSettings
from fastweights.layers import MemoryTrace
from fastweights.layers.gates import CLOSED_LOGIT
from fastweights.models.base import Output
from fastweights.ops.losses import cross_entropies
from fastweights.pretrained.adapter.attention import HeadTrace
from fastweights.pretrained.adapter.calls import BranchTrace

# A write gate's logit is pushed this far below the point at which the gate closes. The margin is for
# long texts, which hold contexts that training never met.
_MARGIN = 4.0
# The share that a short-term memory must forget at each token, on average.
_LEAST_FORGETTING = 0.05


class Batch(NamedTuple):
    """Some rows of tokens. Each field is `[rows, time]`."""

    ids: Tensor
    position_ids: Tensor
    roles: Tensor  # the `Role` of each of `ids`
    targets: Tensor  # the token that follows each of `ids`
    target_roles: Tensor
    weights: Tensor  # A row's loss is Σ weights × the cross-entropy of its targets.

    def logits_needed(self) -> int:
        """How many tokens need logits, counted from the end: all from the first scored one, and 1 or more."""
        return max(1, int((self.weights.any(0).cumsum(0) > 0).sum()))

    def text_and_recall(self) -> list["Batch"]:
        """The rows of text and those of recall tasks apart, as the second need logits only at their end."""
        is_text = self.roles[:, 0] == Role.TEXT
        return [Batch(*(field[rows] for field in self)) for rows in (is_text, ~is_text) if rows.any()]


def batches_from(step: int, run: Prepared, text: Windows | DatasetStream) -> Iterator[Batch]:
    """This process's rows of every batch from `step` on. That step must begin new samples."""
    settings, processes = run.settings, run.processes
    haystack, tasks = Haystack(run.train.mapped(), run.tokenizer), run.tasks(held_out=False)

    def sample(number: int, length: int) -> np.ndarray:
        """The ids, positions and roles of one row, `[3, length]`."""
        if (name := settings.tasks[number % len(settings.tasks)]) == TEXT:
            ids = text(number, length)
            positions = document_positions(ids, run.train.separator)
            return np.array([ids.numpy(), positions.numpy(), np.full(length, Role.TEXT)], np.int64)
        rng = np.random.default_rng([settings.seed, number])
        tokens, roles = haystack.row(tasks[name], rng, length)
        return np.array([tokens, np.arange(length), roles], np.int64)

    rows = settings.batch_size // processes.count
    for turn in count(settings.batch_after(step) // settings.carry):
        length = settings.length_at(turn * settings.carry)
        # The processes swap blocks of rows at each turn. Otherwise one might never get a row of text, and
        # its share of a streamed dataset would go unread.
        first = turn * settings.batch_size + (processes.rank + turn) % processes.count * rows
        samples = [sample(number, length * settings.carry) for number in range(first, first + rows)]
        ids, positions, roles = torch.from_numpy(np.stack(samples, 1))
        is_text, target_roles = roles[:, :1] == Role.TEXT, F.pad(roles[:, 1:], (0, 1), value=Role.FILLER)
        scored = target_roles == torch.where(is_text, Role.TEXT, Role.ANSWER)
        # The weights of an answer sum to 1, and those of a text to 1 for each batch that it spans.
        weights = scored * torch.where(is_text, settings.carry, 1) / scored.sum(1, keepdim=True)
        whole = Batch(ids, positions, roles, ids.roll(-1, 1), target_roles, weights)
        for start in range(0, ids.shape[1], length):
            yield Batch(*(field[:, start : start + length].to(processes.device) for field in whole))


def batch_loss(output: Output, batch: Batch, settings: TrainingSettings, step: int) -> tuple[Tensor, Tensor]:
    """The loss to train on after `step` steps, as a mean over rows, and a tally to log.

    The tally is `[[text loss, text weight], [answer loss, answer weight]]`. These are sums without the guide,
    so tallies can be added over batches and processes before a loss is divided by its weight.
    """
    assert output.logits is not None
    scored = batch.targets, batch.target_roles, batch.weights
    targets, roles, weights = (x[:, -output.logits.shape[1] :].flatten() for x in scored)
    losses = cross_entropies(output.logits.flatten(0, 1), targets)
    terms = torch.stack([losses * weights, weights])
    loss = terms[0].sum()
    if settings.guide and settings.recall_tasks and output.traces:
        # A head's short-term memory is its window.
        all_long_term = settings.guide_all or isinstance(output.traces[0], HeadTrace)
        loss = loss + settings.guide * guide_loss(output.traces, batch.roles, all_long_term)
        if settings.base and TEXT not in settings.tasks:
            loss = loss + settings.guide * silence_loss(output.traces, batch.target_roles)
    if settings.write_cost:
        assert output.traces
        loss = loss + settings.write_cost_at(step) * write_loss(output.traces)
    tally = [(terms.detach() * (roles == role)).sum(1) for role in (Role.TEXT, Role.ANSWER)]
    return loss / len(batch.ids), torch.stack(tally)


def guide_loss(traces: Sequence[MemoryTrace], roles: Tensor, all_long_term: bool = False) -> Tensor:
    """A loss on the gates that makes the last memory long-term and the others short-term, or all long-term.

    A stray write costs nothing in a short text, so prediction alone leaves the write gates slightly open. In
    a long text, thousands of such writes then bury the value. So each token of `roles` `[rows, time]` adds,
    as a mean over heads:

        for a long-term memory, with write logit z
            softplus(−z)                      on a value, which opens the gate
            0                                 on an answer, which looks just like its value
            softplus(z − CLOSED_LOGIT + 4)    on anything else, which closes the gate
        for a short-term memory, with mean forgetting f over the row
            max(0, log(0.05 / f))             or recall would rely on a memory that stray writes reach
    """
    short_term, long_term = ((), traces) if all_long_term else (traces[:-1], traces[-1:])
    logits = torch.cat([trace.strength_logit for trace in long_term], 2)
    too_open, too_closed = F.softplus(logits - CLOSED_LOGIT + _MARGIN), F.softplus(-logits)
    errors = torch.where(roles == Role.VALUE, too_closed.mean(-1), too_open.mean(-1)) * (roles != Role.ANSWER)
    for trace in short_term:
        shortfall = -(trace.forgetting.mean(1) / _LEAST_FORGETTING + 1e-6).log()
        errors = errors + F.relu(shortfall).mean(-1, keepdim=True)
    return errors.sum()


def write_loss(traces: Sequence[MemoryTrace]) -> Tensor:
    """A cost on every write, whatever the token. So a gate stays open only where its write helps an answer.

    Each token adds log(1 + softplus(z − CLOSED_LOGIT + 4)), as a mean over the write logits z of all heads.
    With the logarithm a strong write costs little more than a weak one, so the writes that stay are strong.
    """
    logits = torch.cat([trace.strength_logit for trace in traces], 2)
    return F.softplus(logits - CLOSED_LOGIT + _MARGIN).log1p().mean(2).sum()


def silence_loss(traces: Sequence[MemoryTrace], target_roles: Tensor) -> Tensor:
    """The energy that the memories add to a base, over the tokens that predict no answer.

    Only answers are scored, so nothing else keeps a memory from spoiling the base's other predictions.
    """
    energy = torch.cat([trace.energy for trace in traces if isinstance(trace, BranchTrace)], -1)
    return energy[target_roles != Role.ANSWER].sum()
