"""A memory of a language model's own mistakes. It is this library's addition to the papers.

Nested Learning (section 3.1) reads backpropagation as a memory that maps a layer's input to its local
surprise, the gradient at its output. This layer keeps such a memory while the model reads: it maps a
context to the error that the model made there. `ops/error_scan.py` has the recurrence.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.checks import Size, check_arguments
from fastweights.layers.base import FastWeightLayer, Flags, Level, checked_call, without_autocast
from fastweights.layers.decoding import Array, array, can_fuse, is_plain, is_sharded, parts, rows
from fastweights.layers.functional import project
from fastweights.layers.norm import EPSILON, normalize
from fastweights.ops.error_scan import ErrorState, ErrorTokens, Logits, chunked_scan, reference_scan, stepped
from fastweights.ops.fusing import has_hooks, kernels, wrapper_misfit
from fastweights.ops.layout import Lookback, free_to_read, join_time, span_size, split_time, zero_padding
from fastweights.ops.state import State, state_dtype

# A key is made from the latest token, the latest two, and so on up to this many.
_LONGEST_GRAM = 3
# An untrained layer's write raises its token's logit by about 2, and has a half-life of 25,000 tokens.
_MAX_GAIN, _FORGETTING_LOGIT = 8.0, -10.5
# At this size the sine wraps around, so tokens with like embeddings still get codes that differ.
_PHASE = 2.0
# With more rows, torch's matrix products are faster than the decoding kernel.
_MOST_ROWS = 16


@dataclass(frozen=True, eq=False)
class ErrorMemoryState(State):
    """What `ErrorMemory` carries between calls: its `memory`, and the last tokens' codes."""

    memory: ErrorState
    _codes: Tensor
    _owner: str

    def _rows(self) -> int:
        return len(self._codes)


class Inputs(NamedTuple):
    x: Tensor
    embeddings: Tensor
    mask: Flags
    reset: Flags


# What to add to x, the state after it, and the output layer's logits if they were computed on the way.
Corrected = tuple[Tensor, ErrorMemoryState, Tensor | None]


class ErrorMemory(FastWeightLayer):
    """One matrix that learns, as a language model reads, to correct that model's predictions.

    It stands between the last hidden states and an output layer that shares the embeddings.

    Args:
        dim: the size of the hidden states and the embeddings.
        key_size: the matrix is `[key_size, dim]`. A larger one tells more contexts apart.
        chunk_size: tokens between its steps. A token cannot recall its own chunk, so let attention cover one.
        writes: False leaves the matrix empty. See also `writes_disabled`.
        backend: "reference" goes token by token; the others a chunk at a time. "auto" decodes with a kernel.

    Example:
        >>> table, ids = torch.randn(100, 32), torch.randint(100, (1, 200))
        >>> layer, hidden = fw.layers.ErrorMemory(dim=32, key_size=256), torch.randn(1, 200, 32)
        >>> added, state = layer(hidden, embeddings=table[ids], table=table)
        >>> ((hidden + added) @ table.T).shape, state.memory.weights.shape
        (torch.Size([1, 200, 100]), torch.Size([1, 256, 32]))
    """

    def __init__(
        self,
        dim: Size,
        key_size: Size = 512,
        chunk_size: Size = 64,
        *,
        writes: bool = True,
        backend: Literal["auto", "chunked", "reference"] = "auto",
    ) -> None:
        check_arguments(ErrorMemory.__init__, locals())
        super().__init__()
        self.dim, self.key_size, self.chunk_size = dim, key_size, chunk_size
        self.writes, self.backend = writes, backend
        self._description = f"{dim=}, {key_size=}, {chunk_size=}"
        self._squared_length = 1.0  # `_decode`'s guess, on which no result depends
        self.code = nn.Linear(dim, key_size, bias=False)
        self.context = nn.Linear(dim, key_size, bias=False)
        # The gain, the rate and the forgetting, and then the weight of each of a key's parts.
        self.gates = nn.Linear(dim, 3 + _LONGEST_GRAM + 1)
        self.whitening = nn.Parameter(torch.empty(dim, dim))  # P − I, so that weight decay leads to I
        self.reset_parameters()

    def memory_levels(self) -> list[Level]:
        """The matrix. See `describe_levels`."""
        about = "contexts → the model's errors", "cross-entropy"
        return [Level("weights", self.key_size * self.dim, *about, self.chunk_size)] if self.writes else []

    def forward(
        self,
        x: Tensor,
        state: ErrorMemoryState | None = None,
        mask: Flags = None,
        reset: Flags = None,
        *,
        embeddings: Tensor,
        table: Tensor,
    ) -> tuple[Tensor, ErrorMemoryState]:
        """Corrects each prediction, and writes the error that is left once the next token is known.

        Args:
            x: `[batch, time, dim]`, the hidden states from which `table` predicts each next token.
            state, mask, reset: as in `NeuralMemory`.
            embeddings: `[batch, time, dim]`, those of the tokens themselves.
            table: `[vocabulary, dim]`, every token's embedding.

        Returns:
            What to add to `x`, `[batch, time, dim]`, and the state after the last token.
        """
        return self._run(Inputs(x, embeddings, mask, reset), state, table, with_logits=False)[:2]

    def _before(self, head: Any, inputs: Inputs, state: Any, table: Tensor) -> Corrected:
        """Calls this layer. Also gives `head(x + added)`, if no hook or wrapper would miss that call."""
        x, embeddings, mask, reset = inputs
        if (
            head is not None
            and free_to_read(x)
            and is_plain(head, nn.Linear)
            and is_plain(self, ErrorMemory)
            and head.weight is table
            and head.bias is None
            and x.dtype == table.dtype == state_dtype(x.dtype)
            and not (has_hooks(head, self) or is_sharded(head) or is_sharded(self))
            and not (wrapper_misfit(x, table) or torch.is_autocast_enabled("cpu") or torch.jit.is_tracing())
        ):
            return self._run(inputs, state, table, with_logits=self.backend != "reference")
        added, state = self(x, state, mask, reset, embeddings=embeddings, table=table)
        return added, state, None

    def _run(self, inputs: Inputs, state: Any, table: Tensor, with_logits: bool) -> Corrected:
        x, embeddings, mask, reset = inputs
        mask, reset = checked_call(self, x, state, mask, reset)
        if embeddings.shape != x.shape or table.shape[1:] != (self.dim,):
            raise ValueError(
                f"embeddings must be {list(x.shape)} and table [vocabulary, {self.dim}], "
                f"got {list(embeddings.shape)} and {list(table.shape)}"
            )
        table = table.to(state_dtype(x.dtype))
        if state is None:
            memory = ErrorState.empty(len(x), self.key_size, self.dim, table)
            codes = table.new_zeros(len(x), _LONGEST_GRAM - 1, self.key_size)
            state = ErrorMemoryState(memory, codes, self._description)
        if not x.numel():
            return x, state, None
        if mask is None and reset is None and self._decodes(x, state, embeddings, table):
            return self._decode(x, state, embeddings, table)

        # A write moves a logit in proportion to the squared length of the embeddings.
        squared_length = torch.linalg.vector_norm(table, dim=1).square().mean()
        logits, places, state, reads = None, None, state.to(table.dtype), []
        if with_logits:
            places = torch.arange(x.shape[:2].numel(), device=x.device).view(x.shape[:2])
            logits = Logits(x.new_empty(*places.shape, len(table)), places)
            if mask is not None:  # The scan leaves out padding.
                logits._replace(places=places[~mask]).predict(x[~mask], table)
        for *span, own in split_time(span_size(x, self.chunk_size), x, embeddings, mask, reset, places):
            own_logits = logits and logits._replace(places=own)
            y, state = self._scan(Inputs(*span), state, table, squared_length, own_logits)
            reads.append(y)
        return join_time(reads), state, logits and logits.values

    def _scan(
        self, inputs: Inputs, state: Any, table: Tensor, squared_length: Tensor, logits: Logits | None
    ) -> tuple[Tensor, ErrorMemoryState]:
        x, embeddings, mask, reset = inputs
        x, embeddings = zero_padding(x, mask), zero_padding(embeddings, mask)
        normal = normalize(x, self.dim**0.5).to(x.dtype)
        gain, rate, forgetting, shares = self.gates(normal).to(table.dtype).tensor_split([1, 2, 3], 2)
        gram_shares, context_share = shares.sigmoid().tensor_split([_LONGEST_GRAM], 2)
        grams, codes = self._grams(embeddings, gram_shares, state._codes, mask, reset)
        tokens = ErrorTokens(
            x.to(table.dtype),
            embeddings.to(table.dtype),
            normalize(torch.addcmul(grams, context_share, project(self.context, normal, self.backend))),
            gain.sigmoid() * (_MAX_GAIN / (squared_length + EPSILON)),
            rate.sigmoid() * self.writes,
            -F.softplus(forgetting[..., 0] + _FORGETTING_LOGIT) * self.writes,
        )
        preconditioner = self.whitening + torch.eye(self.dim, dtype=table.dtype, device=table.device)
        scan = reference_scan if self.backend == "reference" else partial(chunked_scan, logits=logits)
        memory = state.memory
        # Without writes, the unfinished chunk's step must not be taken either. It waits for them.
        held = {} if self.writes else {"step": memory.step, "log_retention": memory.log_retention}
        memory = replace(memory, **{name: torch.zeros_like(each) for name, each in held.items()})
        with without_autocast(x.device):
            y, memory = scan(tokens, memory, table, preconditioner, self.chunk_size, mask, reset)
        goes_on = None if reset is None else ~reset.any(1)
        memory = replace(memory, **{name: zero_padding(each, goes_on) for name, each in held.items()})
        return y.to(x.dtype), ErrorMemoryState(memory, codes, self._description)

    def _grams(
        self, embeddings: Tensor, shares: Tensor, history: Tensor, mask: Flags, reset: Flags
    ) -> tuple[Tensor, Tensor]:
        """The sum `[batch, time, key_size]` of the last n tokens' codes, by `shares`; and the new history.

        An n-gram's code is the product of its tokens' codes, each rotated by its place. So it is nearly
        orthogonal to that of any other n-gram. It is zero where the document is shorter than n.
        """
        (batch, time, _), reach = embeddings.shape, _LONGEST_GRAM - 1
        scaled = normalize(embeddings, _PHASE * self.dim**0.5).to(embeddings.dtype)
        phases = project(self.code, scaled, self.backend)
        # History is zero before its document's start, so all of it is safe to look at.
        lookback = Lookback(torch.full((batch,), reach, device=history.device), time, mask, reset)
        stream = torch.cat([history, lookback.compact(2**0.5 * phases.to(history.dtype).sin())], 1)
        # Horner's rule, from the earliest token on.
        *shorter, grams = lookback.compact(shares).split(1, 2)
        for lag in range(reach, 0, -1):
            earlier = stream[:, reach - lag : -lag].roll(lag, 2)
            earlier = zero_padding(earlier, None if reset is None else lookback.ages >= lag)
            grams = torch.addcmul(shorter.pop(), earlier, grams)
        return lookback.restore(grams * stream[:, reach:]), lookback.tail(stream, reach)

    def _decodes(self, x: Tensor, state: ErrorMemoryState, embeddings: Tensor, table: Tensor) -> bool:
        """Whether the CPU's kernels take this call. They check no index."""
        *memory, position = vars(state.memory).values()
        given, (size, dim) = (*memory, state._codes), (self.key_size, self.dim)
        if is_sharded(self) or not can_fuse(self.backend, x, embeddings, table, self.whitening, *given):
            return False
        shapes = (size, dim), (size, dim), (), (size,), (dim,), (_LONGEST_GRAM - 1, size)
        return (
            len(x) <= _MOST_ROWS
            and len(table) > 0
            and dim % kernels("vectors").LANES == 0
            and [each.shape for each in given] == [(len(x), *shape) for shape in shapes]
            and (position.shape, self.whitening.shape) == ((len(x),), (dim, dim))
        )

    def _decode(self, x: Tensor, state: ErrorMemoryState, embeddings: Tensor, table: Tensor) -> Corrected:
        """`_run` for one token."""
        kernel, part, memory = kernels("errors"), parts(self), state.memory
        h, embedding = array(x), array(embeddings)
        normal = _scaled(h, 1.0)
        gates = rows.project(part["gates"], normal).reshape(len(h), 3 + _LONGEST_GRAM + 1)
        code = rows.project(part["code"], _scaled(embedding, _PHASE)).reshape(len(h), self.key_size)
        context = rows.project(part["context"], normal).reshape(len(h), self.key_size)
        token = kernel.Token(embedding[:, 0], gates, code, context)
        old = kernel.Written(*map(array, (state._codes, memory.key, memory.step, memory.log_retention)))
        fixed = map(array, (memory.weights, memory.expected, self.whitening))
        read, new = kernel.run_step(token, old, *fixed, _FORGETTING_LOGIT, EPSILON)

        # The gain needs the table's squared length, which only the pass after it finds. So the last one is
        # tried, and the pass is repeated if the table has changed.
        found = self._squared_length
        for _ in range(2):
            guess, y = found, read * (_MAX_GAIN / (found + EPSILON))
            logits, expected, found = kernel.predict(h[:, 0] + y, table)
            if found == guess:
                break
            self._squared_length = found

        codes, key, step, log_retention = map(torch.from_numpy, new)
        if not self.writes:
            step, log_retention = memory.step, memory.log_retention
        position = array(memory.position) + 1
        ends, positions = position == self.chunk_size, torch.from_numpy(position % self.chunk_size)
        memory = ErrorState(memory.weights, step, log_retention, key, torch.from_numpy(expected), positions)
        if self.writes and ends.any():
            memory = stepped(memory, torch.from_numpy(ends))
        state = ErrorMemoryState(memory, codes, self._description)
        return torch.from_numpy(y[:, None]), state, torch.from_numpy(logits[:, None])

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        for weight in (self.code.weight, self.context.weight):
            yield weight, torch.randn_like(weight) * self.dim**-0.5
        for parameter in (self.gates.weight, self.gates.bias, self.whitening):
            yield parameter, torch.zeros_like(parameter)


def _scaled(x: Array, root_mean_square: float) -> Array:
    """`normalize` for a decoded token."""
    with np.errstate(all="ignore"):  # As in torch, a NaN passes in silence.
        return x / np.sqrt((x * x).sum(-1, keepdims=True) / (x.shape[-1] * root_mean_square**2) + EPSILON)
