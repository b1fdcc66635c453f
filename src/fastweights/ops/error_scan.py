"""The error memory's recurrence: a token at a time, which is its specification, and a chunk at a time.

Vectors are rows. E `[vocabulary, dim]` holds the embeddings, which are the output layer too. At token t:

    e_t = x_t − p_{t−1} E                  the token's embedding, less the one that was expected
    G  += θ_t k_{t−1}ᵀ (e_t P)
    y_t = g_t k_t W
    p_t = softmax((h_t + y_t) Eᵀ)

−e_t is the gradient of the last token's cross-entropy with respect to h + y. So when a chunk ends,

    W = (Π β_t) W + G,  and G = 0

is a step of gradient descent on the model's own loss, with P as its preconditioner.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastweights.ops.layout import Blocks, first_position, free_to_read, known, take, zero_padding
from fastweights.ops.matrices import product
from fastweights.ops.state import State, where_rows


@dataclass(frozen=True, eq=False)
class ErrorState(State):
    """Every field is zero at a document's start."""

    weights: Tensor  # W, `[batch, key size, dim]`
    step: Tensor  # G, the unfinished chunk's
    log_retention: Tensor  # `[batch]`, that chunk's Σ log β
    key: Tensor  # `[batch, key size]`, the last token's
    expected: Tensor  # `[batch, dim]`, its p E
    position: Tensor  # `[batch]`, the real tokens in the unfinished chunk

    @classmethod
    def empty(cls, batch: int, key_size: int, dim: int, like: Tensor) -> Self:
        shapes = (key_size, dim), (key_size, dim), (), (key_size,), (dim,)
        weights, step, log_retention, key, expected = (like.new_zeros(batch, *shape) for shape in shapes)
        return cls(weights, step, log_retention, key, expected, first_position(batch, like.device))


class ErrorTokens(NamedTuple):
    """Each is `[batch, time, ...]`."""

    hidden: Tensor  # h, `[..., dim]`
    embeddings: Tensor  # x, `[..., dim]`
    keys: Tensor  # k, `[..., key size]`
    gain: Tensor  # g, `[..., 1]`
    lr: Tensor  # θ, `[..., 1]`
    log_retention: Tensor  # log β


class Logits(NamedTuple):
    """Room for the logits that a scan computes on its way, so that the output layer need not do so again."""

    values: Tensor  # `[batch, the whole call's time, vocabulary]`
    places: Tensor  # `[batch, time]`, each of the scan's tokens, counted through the batch

    def predict(self, z: Tensor, table: Tensor) -> Tensor:
        """p E, for `z` `[tokens, dim]` at these places. Each place must be filled once."""
        return _Predict.apply(self.values, self.places.flatten(), z, table)[1]


class _Predict(torch.autograd.Function):
    """The logits' two gradients, from the loss and from p E, are summed, and share their products.

    p is as large as the logits, so it is computed again instead of being kept.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, places: Tensor, z: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        logits = product(z, table.T)
        values.flatten(0, 1).index_copy_(0, places, logits)
        ctx.mark_dirty(values)
        ctx.save_for_backward(places, z, table)
        return values, product(torch.softmax(logits, 1, out=logits), table)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dvalues: Tensor, dexpected: Tensor) -> tuple[Tensor | None, ...]:
        places, z, table = ctx.saved_tensors
        rows = dvalues.flatten(0, 1)  # If this has to copy, the next chunk gets the copy.
        with torch.autocast("cpu", enabled=False):
            # A chunk has few rows, so each pass over the table serves two products.
            both = product(torch.cat([z, dexpected]), table.T)
            p, dlogits = both.tensor_split(2)
            dlogits *= torch.softmax(p, 1, out=p)
            dlogits.addcmul_(p, dlogits.sum(1, keepdim=True), value=-1).add_(rows.index_select(0, places))
            dtable = product(torch.cat([dexpected, z]).T, both).T if ctx.needs_input_grad[3] else None
            return rows.view_as(dvalues), None, product(dlogits, table), dtable


def reference_scan(
    tokens: ErrorTokens,
    state: ErrorState,
    table: Tensor,
    preconditioner: Tensor,
    chunk_size: int,
    mask: Tensor | None,
    reset: Tensor | None,
) -> tuple[Tensor, ErrorState]:
    """The reads y `[batch, time, dim]`, and the state after the last token. `table` is E."""
    reads, ends = torch.zeros_like(tokens.hidden), []
    for row, carried in enumerate(zip(*vars(state).values(), strict=True)):
        W, G, log_kept, last_key, expected, position = carried
        for t, (h, x, k, g, lr, log_beta) in enumerate(zip(*(each[row] for each in tokens), strict=True)):
            if mask is not None and not mask[row, t]:
                continue
            if reset is not None and reset[row, t]:
                W, G, log_kept, last_key, expected, position = map(torch.zeros_like, carried)
            G = G + lr * torch.outer(last_key, (x - expected) @ preconditioner)
            reads[row, t] = y = g * k @ W
            last_key, expected = k, ((h + y) @ table.T).softmax(0) @ table
            log_kept, position = log_kept + log_beta, (position + 1) % chunk_size
            if position == 0:
                W, G, log_kept = log_kept.exp() * W + G, torch.zeros_like(G), torch.zeros_like(log_kept)
        ends.append((W, G, log_kept, last_key, expected, position))
    return reads, ErrorState(*map(torch.stack, zip(*ends, strict=True)))


def chunked_scan(
    tokens: ErrorTokens,
    state: ErrorState,
    table: Tensor,
    preconditioner: Tensor,
    chunk_size: int,
    mask: Tensor | None,
    reset: Tensor | None,
    logits: Logits | None = None,
) -> tuple[Tensor, ErrorState]:
    """As `reference_scan`. A chunk's tokens all read one W, so each line is a matrix product.

    On a CPU, it can also fill in the real tokens' `logits`.
    """
    chunks, reads = Blocks.deal(state.position, tokens.hidden.shape[1], chunk_size, mask, reset), []
    # An empty slot has θ = 0 and log β = 0, so it changes nothing.
    for filled, restarts, h, x, k, g, lr, log_beta, *places in chunks.each(*tokens, *(logits or ())[1:]):
        if restarts is not None:
            state = state._map(lambda each, kept=~restarts: zero_padding(each, kept))  # type: ignore[misc]
        reads.append(y := g * (k @ state.weights))
        keys = torch.cat([state.key[:, None], k], 1)
        expected = _expected(h + y, table, filled, logits and Logits(logits.values, *places))
        expected = torch.cat([state.expected[:, None], expected], 1)
        errors = product(lr * (x - expected[:, :-1]), preconditioner)
        step = torch.baddbmm(state.step, keys[:, :-1].mT, errors)

        count = torch.full_like(state.position, h.shape[1]) if filled is None else filled.sum(1)
        key, expectation = (take(each, count[:, None])[:, 0] for each in (keys, expected))
        log_retention = state.log_retention + log_beta.sum(1)
        state = ErrorState(state.weights, step, log_retention, key, expectation, state.position + count)
        state = stepped(state, state.position == chunk_size)
    return chunks.gather(reads), replace(state, position=chunks.end_position)


def _expected(z: Tensor, table: Tensor, filled: Tensor | None, logits: Logits | None) -> Tensor:
    """p E for a chunk's `z` `[batch, width, dim]`. Where rows differ, half of its slots may be empty."""
    if filled is not None and free_to_read(filled):
        real = logits and Logits(logits.values, logits.places[filled][None])
        return torch.zeros_like(z).index_put((filled,), _expected(z[filled][None], table, None, real)[0])
    if logits is None:
        return product(product(z, table.T).softmax(2), table)
    return logits.predict(z.flatten(0, 1), table).view_as(z)


def stepped(state: ErrorState, rows: Tensor) -> ErrorState:
    """`state` after the `rows` `[batch]`, whose chunk is whole, have taken their step."""
    if known(~rows.any()):
        return state
    weights = torch.addcmul(state.step, state.log_retention.exp()[:, None, None], state.weights)
    step, log_retention, position = map(torch.zeros_like, (state.step, state.log_retention, state.position))
    after = ErrorState(weights, step, log_retention, state.key, state.expected, position)
    return after if known(rows.all()) else where_rows(rows, after, state)
