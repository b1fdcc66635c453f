"""A memory of a language model's own mistakes. It is this library's addition to the papers.

Nested Learning (section 3.1) reads backpropagation as a memory that maps a layer's input to its local
surprise, the gradient at its output. This layer keeps such a memory while the model reads: it maps a
context to the error that the model made there. `ops/error_scan.py` has the recurrence.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.checks import check_choice, check_sizes
from fastweights.layers.base import (
    FastWeightLayer,
    Level,
    PlainBackend,
    check_input,
    check_state,
    without_autocast,
)
from fastweights.layers.norm import EPSILON, normalize
from fastweights.ops.error_scan import ErrorState, ErrorTokens, chunked_scan, reference_scan
from fastweights.ops.layout import Lookback, checked_flags, zero_padding
from fastweights.ops.state import State, state_dtype

# A key is made from the latest token, the latest two, and so on up to this many.
_LONGEST_GRAM = 3
# An untrained layer's write raises its token's logit by about 2, and has a half-life of 25,000 tokens.
_MAX_GAIN, _FORGETTING_LOGIT = 8.0, -10.5
# At this size the sine wraps around, so tokens with like embeddings still get codes that differ.
_PHASE = 2.0


@dataclass(frozen=True, eq=False)
class ErrorMemoryState(State):
    """What `ErrorMemory` carries between calls: its `memory`, and the last tokens' codes."""

    memory: ErrorState
    _codes: Tensor
    _owner: str

    def _rows(self) -> int:
        return len(self._codes)


class ErrorMemory(FastWeightLayer):
    """One matrix that learns, as a language model reads, to correct that model's predictions.

    It stands between the last hidden states and an output layer that shares the embeddings.

    Args:
        dim: the size of the hidden states and the embeddings.
        key_size: the matrix is `[key_size, dim]`. A larger one tells more contexts apart.
        chunk_size: tokens between its steps. A token cannot recall its own chunk, so let attention cover one.
        writes: False leaves the matrix empty. See also `writes_disabled`.
        backend: "reference" goes token by token; the others a chunk at a time.

    Example:
        >>> table, ids = torch.randn(100, 32), torch.randint(100, (1, 200))
        >>> layer, hidden = fw.layers.ErrorMemory(dim=32, key_size=256), torch.randn(1, 200, 32)
        >>> added, state = layer(hidden, embeddings=table[ids], table=table)
        >>> ((hidden + added) @ table.T).shape, state.memory.weights.shape
        (torch.Size([1, 200, 100]), torch.Size([1, 256, 32]))
    """

    def __init__(
        self,
        dim: int,
        key_size: int = 512,
        chunk_size: int = 64,
        *,
        writes: bool = True,
        backend: PlainBackend = "auto",
    ) -> None:
        super().__init__()
        check_sizes(dim=dim, key_size=key_size, chunk_size=chunk_size)
        check_choice("backend", backend, PlainBackend)
        self.dim, self.key_size, self.chunk_size = dim, key_size, chunk_size
        self.writes, self.backend = writes, backend
        self._description = f"{dim=}, {key_size=}, {chunk_size=}"
        self.code = nn.Linear(dim, key_size, bias=False)
        self.context = nn.Linear(dim, key_size, bias=False)
        # The gain, the rate and the forgetting, and then the weight of each of a key's parts.
        self.gates = nn.Linear(dim, 3 + _LONGEST_GRAM + 1)
        self.whitening = nn.Parameter(torch.empty(dim, dim))  # P − I, so that weight decay leads to I
        self.reset_parameters()

    def memory_levels(self) -> list[Level]:
        """The matrix. See `describe_levels`."""
        level = Level(
            name="weights",
            parameters=self.key_size * self.dim,
            compresses="contexts → the model's errors",
            objective="cross-entropy",
            period=self.chunk_size,
            unit="token",
        )
        return [level] if self.writes else []

    def forward(
        self,
        x: Tensor,
        state: ErrorMemoryState | None = None,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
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
        check_input(x, self.dim)
        if embeddings.shape != x.shape or table.shape[1:] != (self.dim,):
            raise ValueError(
                f"embeddings must be {list(x.shape)} and table [vocabulary, {self.dim}], "
                f"got {list(embeddings.shape)} and {list(table.shape)}"
            )
        mask, reset = checked_flags(x, mask, reset)
        table = table.to(state_dtype(x.dtype))
        if state is None:
            memory = ErrorState.empty(len(x), self.key_size, self.dim, table)
            codes = table.new_zeros(len(x), _LONGEST_GRAM - 1, self.key_size)
            state = ErrorMemoryState(memory, codes, self._description)
        check_state(state, self._description, len(x))
        if not x.numel():
            return x, state

        state = state.to(table.dtype)
        x, embeddings = zero_padding(x, mask), zero_padding(embeddings, mask)
        normal = normalize(x, self.dim**0.5).to(x.dtype)
        gain, rate, forgetting, shares = self.gates(normal).to(table.dtype).tensor_split([1, 2, 3], 2)
        grams, codes = self._grams(embeddings, state._codes, mask, reset)
        *gram_shares, context_share = shares.sigmoid().split(1, 2)
        keys = self.context(normal) * context_share
        for gram, share in zip(grams, gram_shares, strict=True):
            keys = torch.addcmul(keys, share, gram)

        # A write moves a logit in proportion to the squared length of the embeddings.
        squared_length = torch.linalg.vector_norm(table).square() / len(table) + EPSILON
        tokens = ErrorTokens(
            x.to(table.dtype),
            embeddings.to(table.dtype),
            normalize(keys),
            gain.sigmoid() * (_MAX_GAIN / squared_length),
            rate.sigmoid() * self.writes,
            -F.softplus(forgetting[..., 0] + _FORGETTING_LOGIT) * self.writes,
        )
        preconditioner = self.whitening + torch.eye(self.dim, dtype=table.dtype, device=table.device)
        scan = reference_scan if self.backend == "reference" else chunked_scan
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
        self, embeddings: Tensor, history: Tensor, mask: Tensor | None, reset: Tensor | None
    ) -> tuple[list[Tensor], Tensor]:
        """For each n, the code `[batch, time, key_size]` of the last n tokens; and the new history.

        An n-gram's code is the product of its tokens' codes, each rotated by its place. So it is nearly
        orthogonal to that of any other n-gram. It is zero where the document is shorter than n.
        """
        (batch, time, _), reach = embeddings.shape, _LONGEST_GRAM - 1
        phases = self.code(normalize(embeddings, _PHASE * self.dim**0.5).to(embeddings.dtype))
        # History is zero before its document's start, so all of it is safe to look at.
        lookback = Lookback(torch.full((batch,), reach, device=history.device), time, mask, reset)
        stream = torch.cat([history, lookback.compact(2**0.5 * phases.to(history.dtype).sin())], 1)
        grams = [stream[:, reach:]]
        for lag in range(1, _LONGEST_GRAM):
            earlier = stream[:, reach - lag : -lag].roll(lag, 2)
            grams.append(grams[-1] * zero_padding(earlier, None if reset is None else lookback.ages >= lag))
        return [lookback.restore(gram) for gram in grams], lookback.tail(stream, reach)

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        for weight in (self.code.weight, self.context.weight):
            yield weight, torch.randn_like(weight) * self.dim**-0.5
        for parameter in (self.gates.weight, self.gates.bias, self.whitening):
            yield parameter, torch.zeros_like(parameter)
