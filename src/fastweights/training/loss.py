"""The loss of a batch: prediction, and for recall tasks a guide for the memories' gates."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.data.tasks.haystack import Role
from fastweights.layers import MemoryTrace
from fastweights.layers.gates import CLOSED_LOGIT
from fastweights.models.base import Output
from fastweights.training.batches import Batch

# How far below closed the gate is pushed. A long text holds contexts that training never met.
_MARGIN = 4.0
_LEAST_FORGETTING = 0.05  # at each token, on average, in a memory that is not the last


def batch_loss(output: Output, batch: Batch, guide: float) -> tuple[Tensor, Tensor]:
    """The mean loss of a row, and a tally `[2, 2]`: the weighted loss and weight of text, then answers."""
    assert output.logits is not None
    last = slice(-output.logits.shape[1], None)
    targets, roles, weights = (
        x[:, last].flatten() for x in (batch.targets, batch.target_roles, batch.weights)
    )
    losses = F.cross_entropy(output.logits.flatten(0, 1).float(), targets, reduction="none")
    terms = torch.stack([losses * weights, weights])
    loss = terms[0].sum()
    if guide and output.traces:
        loss = loss + guide * guide_loss(output.traces, batch.roles)
    tally = [(terms.detach() * (roles == role)).sum(1) for role in (Role.TEXT, Role.ANSWER)]
    return loss / len(batch.ids), torch.stack(tally)


def guide_loss(traces: Sequence[MemoryTrace], roles: Tensor) -> Tensor:
    """Makes the last memory long-term and the others short-term. It is a sum over `roles` `[rows, time]`.

    A stray write costs nothing in a short text, so prediction alone leaves the gates ajar, and a long text
    then buries the value. So the last memory is to write values alone; an answer looks like its value, and
    may go either way. The others may write anything, but must forget it, or recall would lean on them.
    """
    *short_term, long_term = traces
    logits = long_term.strength_logit
    too_open, too_closed = F.softplus(logits - CLOSED_LOGIT + _MARGIN), F.softplus(-logits)
    errors = torch.where(roles == Role.VALUE, too_closed.mean(-1), too_open.mean(-1)) * (roles != Role.ANSWER)
    for trace in short_term:
        shortfall = -(trace.forgetting.mean(1) / _LEAST_FORGETTING + 1e-6).log()
        errors = errors + F.relu(shortfall).mean(-1, keepdim=True)
    return errors.sum()
