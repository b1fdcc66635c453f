"""The continuum memory system, equations 70–74 of Nested Learning."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.checks import Size, check_arguments
from fastweights.layers.base import FastWeightLayer, Flags, Level, Writer, checked_call, without_autocast
from fastweights.layers.decoding.continuum import read_levels
from fastweights.layers.functional import normed, project
from fastweights.layers.norm import EPSILON, RMSNorm, normalize
from fastweights.ops import fusing
from fastweights.ops.chunked import continuum as chunked
from fastweights.ops.continuum import LevelState, Schedule, Waiting, reference_scan
from fastweights.ops.layout import zero_padding
from fastweights.ops.state import State, state_dtype

Form = Literal["sequential", "nested", "independent"]

# Each step is capped, and with a retention below 1 their sum is bounded too.
_MAX_RETENTION = 0.999
# A level's largest rate is this / (its width × √period).
_RATE = 4.0
# The projection that makes the levels' targets starts as this multiple of the identity.
_TARGET = 0.5
# With a matrix this large, PyTorch uses all threads well enough to beat a kernel that leaves one idle.
_LARGE_MATRIX = 2**19


@dataclass(frozen=True, eq=False)
class ContinuumState(State):
    """What `ContinuumMemory` carries between calls: the state of each of its `levels`, fastest first."""

    levels: tuple[LevelState, ...]
    _owner: str

    def _rows(self) -> int:
        return len(self.levels[0]._position)


@dataclass(frozen=True, eq=False)
class ContinuumTrace(State):
    """What each level did at each token, fastest first. Every field is zero at padding.

    Attributes:
        surprise: `[batch, time, levels]`, the loss of the level's prediction of this token's projected
            target, before it learns that. A frozen level has one too. No gradient.
        lr: `[batch, time, levels]`, θ. It is zero in a frozen level.
        output: `[batch, time, levels, dim]`, what the level added. The sum is the layer's output.
    """

    surprise: Tensor
    lr: Tensor
    output: Tensor


class ContinuumMemory(FastWeightLayer):
    """MLPs that go on learning as they read, each at its own period. It replaces a feed-forward network.

    Each level's output at one token predicts a projection of the next token's target. When a period
    ends, the level takes one step on the sum of those errors. Every row has its own weights.

    Args:
        dim: the size of the input and the output.
        hidden_size: the hidden width of each level. None is `dim`.
        periods: each level's tokens between steps, in rising order.
        target_size: the size of a target, such as the number of classes. None is `dim`.
        form: "sequential" chains the levels. "nested" also restarts each level whenever the next slower
            one steps, from weights that it learns at that slower rate. "independent" runs the levels
            side by side, and takes a learned sum.
        writes: False leaves the levels at their initial weights. See also `writes_disabled`.
        backend: "reference" goes token by token; the others a period at a time.
    """

    def __init__(
        self,
        dim: Size,
        hidden_size: Size | None = None,
        periods: Sequence[Size] = (64, 128, 256),
        *,
        target_size: Size | None = None,
        form: Form = "sequential",
        writes: bool = True,
        backend: Literal["auto", "chunked", "reference"] = "auto",
    ) -> None:
        check_arguments(ContinuumMemory.__init__, locals())
        check_periods("periods", periods, form)
        super().__init__()
        hidden_size, target_size, periods = hidden_size or dim, target_size or dim, tuple(periods)
        self.dim, self.target_size, self.form, self.backend = dim, target_size, form, backend
        self._description = f"{dim=}, {hidden_size=}, {periods=}, {form=}"
        cycles = (*periods[1:], periods[-1]) if form == "nested" else periods
        self.levels: Any = nn.ModuleList(map(partial(_MLP, dim, hidden_size), periods, cycles))
        self.writes = writes
        self.target = nn.Linear(target_size, dim, bias=False)
        # Each level keeps the same share from period to period, so its reach is in proportion to its period.
        self.retention_bias = nn.Parameter(torch.empty(1))  # FSDP takes no scalars.
        self.shares = nn.Parameter(torch.empty(len(periods))) if form == "independent" else None
        self.reset_parameters()

    @property
    def writes(self) -> bool:
        """Whether any level writes. Setting it sets them all."""
        return any(mlp.writes for mlp in self.levels)

    @writes.setter
    def writes(self, writes: bool) -> None:
        for mlp in self.levels:
            mlp.writes = writes

    def memory_levels(self) -> list[Level]:
        """Each level's weights, and a nested level's starting weights. See `describe_levels`."""
        return [level for mlp in self.levels for level in mlp.describe() if mlp.writes]

    def forward(
        self,
        x: Tensor,
        state: ContinuumState | None = None,
        mask: Flags = None,
        reset: Flags = None,
        *,
        target: Tensor | None = None,
        strength: Tensor | None = None,
        return_trace: bool = False,
    ) -> tuple[Any, ...]:
        """Runs each token through the levels, and teaches them the token.

        Args:
            x: `[batch, time, dim]`. Each level normalises its own input.
            state, mask, reset: as in `NeuralMemory`.
            target: `[batch, time, target_size]`, what the token before should have predicted, such as this
                one's embedding, or that one's one-hot label. Only its direction counts. None is `x`.
            strength: `[batch, time]`, from 0 to 1. It scales each token's rate, so 0 teaches nothing.
                A period that teaches a level nothing then makes it forget nothing either.
            return_trace: also return a `ContinuumTrace`.

        Returns:
            What the levels add to `x`, `[batch, time, dim]`, and the state after the last token.
        """
        mask, reset = checked_call(self, x, state, mask, reset)
        target = x if target is None else target
        if list(target.shape) != (shape := [*x.shape[:2], self.target_size]):
            raise ValueError(f"target must have the shape {shape}, got {list(target.shape)}")
        if strength is not None and strength.shape != x.shape[:2]:
            raise ValueError(f"strength must be {list(x.shape[:2])}, got {list(strength.shape)}")
        fresh, gated = state is None, strength is not None
        state = state or self._state(mlp.initial_state(len(x)) for mlp in self.levels)
        if not x.numel():
            none = x.new_zeros(*x.shape[:2], len(self.levels), self.dim)
            trace = ContinuumTrace(none[..., 0], none[..., 0], none)
            return (x, state, trace) if return_trace else (x, state)

        target = target if target.is_floating_point() else target.to(x.dtype)
        if state.levels[0].weights[0].dtype.itemsize < state_dtype(x.dtype).itemsize:
            state = state.to(state_dtype(x.dtype))
        dtype = state.levels[0].weights[0].dtype
        decoding = not (fresh or return_trace) and mask is None and reset is None and self._decodes(x)
        if decoding and (read := read_levels(self, x, state.levels, target, strength)):
            return read[0], self._state(map(partial(self._taught, gated), self.levels, state.levels, read[1]))

        x, target = zero_padding(x, mask), zero_padding(target, mask)
        strength = None if strength is None else _cast(zero_padding(strength[..., None], mask), dtype)
        if decoding and target.dtype.itemsize >= 4:  # the same function, in one call
            target = F.rms_norm(target, (self.target_size,), eps=EPSILON)
        else:
            target = normalize(target, self.target_size**0.5)
        value = _cast(project(self.target, _cast(target, x.dtype), self.backend), dtype)
        scan = reference_scan if self.backend == "reference" else partial(chunked.scan, fresh=fresh)
        shares, total, states, traces = self.shares, None, [], []
        for i, (mlp, level) in enumerate(zip(self.levels, state.levels, strict=True)):
            normal = normed(mlp.norm, x if total is None or shares is not None else x + total, self.backend)
            key, logit = _cast(normal, dtype), mlp.rate(normal)
            with without_autocast(x.device):
                lr = _cast(torch.sigmoid(logit) * mlp.max_lr, dtype)
                lr = lr if strength is None else lr * strength
                if decoding and mlp.writes and chunked.can_wait(level, mlp.period):
                    y, level = chunked.read_and_wait(Waiting(key, value, lr), level)
                else:
                    schedule = mlp.schedule(self.retention_bias, gated, return_trace)
                    run = fusing.kernels("level").scan if self._fits_kernel(key, level, schedule) else scan
                    y, level = run(key, value, lr, level, schedule, mask, reset)
            added = y[..., :-1] if return_trace else y  # A traced scan gives the surprise as a last channel.
            added = _cast(added if shares is None else added * shares[i], x.dtype)
            if return_trace:
                traces.append((y[..., -1].detach(), lr[..., 0] * mlp.writes, added))
            total = added if total is None else total + added
            states.append(level)
        if not return_trace:
            return total, self._state(states)
        fields = (zero_padding(torch.stack(field, 2), mask) for field in zip(*traces, strict=True))
        return total, self._state(states), ContinuumTrace(*fields)

    def _state(self, levels: Iterable[LevelState]) -> ContinuumState:
        return ContinuumState(tuple(levels), self._description)

    def _taught(self, gated: bool, mlp: "_MLP", level: LevelState, token: Waiting) -> LevelState:
        """`level` after a token that it has read already."""
        if mlp.writes and chunked.can_wait(level, mlp.period):
            return level._with_waiting(token)
        return chunked.learn_token(token, level, mlp.schedule(self.retention_bias, gated))

    def _fits_kernel(self, x: Tensor, level: LevelState, schedule: Schedule) -> bool:
        is_plain = schedule.write and not schedule.traced and schedule.transfer is None
        up = level.weights[0]
        return (
            is_plain
            and x.shape[1] > 1
            and fusing.may_fuse(self.backend, x, up, schedule.retention)
            and len(x) * max(1, _LARGE_MATRIX // up[0].numel()) >= torch.get_num_threads()  # one for a row
        )

    def _decodes(self, x: Tensor) -> bool:
        """Whether `x` is one token whose write may wait: neither autograd nor the compiler follows it."""
        followed = torch.is_grad_enabled() or torch.compiler.is_compiling()
        return x.shape[1] == 1 and self.backend != "reference" and not followed

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        weight = self.target.weight
        if self.target_size == self.dim:
            # Where the output layer shares the embeddings, a step then makes the tokens just seen likelier.
            yield weight, _TARGET * torch.eye(self.dim, device=weight.device)
        else:
            yield weight, _TARGET * self.target_size**-0.5 * torch.randn_like(weight)
        yield self.retention_bias, torch.full_like(self.retention_bias, 2.0)
        if self.shares is not None:
            yield self.shares, torch.ones_like(self.shares)


class _MLP(Writer):
    """One level's initial weights, and how it learns."""

    def __init__(self, dim: int, hidden_size: int, period: int, cycle: int) -> None:
        super().__init__()
        self.period, self.cycle = period, cycle
        # An input's squared length is its size, and a period's steps add up somewhat like noise.
        self.max_lr = _RATE / max(dim, hidden_size) / period**0.5
        self.norm = RMSNorm(dim)
        self.up = nn.Parameter(torch.empty(dim, hidden_size))
        self.down = nn.Parameter(torch.empty(hidden_size, dim))
        self.rate = nn.Linear(dim, 1)
        self.transfer_bias = nn.Parameter(torch.empty(1)) if cycle > period else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.up, self.down):
            nn.init.normal_(weight, std=0.5 * len(weight) ** -0.5)
        if self.transfer_bias is not None:
            nn.init.zeros_(self.transfer_bias)

    def initial_state(self, batch: int) -> LevelState:
        # A copy, or an optimizer's step would change the state. One serves every row.
        copies = (w.to(state_dtype(w.dtype), copy=True) for w in (self.up, self.down))
        return LevelState._starting_at(tuple(w.expand(batch, -1, -1) for w in copies))

    def schedule(self, retention_bias: Tensor, gated: bool, traced: bool = False) -> Schedule:
        retention = _MAX_RETENTION * torch.sigmoid(retention_bias)
        transfer = None if self.transfer_bias is None else torch.sigmoid(self.transfer_bias)
        return Schedule(self.period, self.cycle, self.writes, retention, transfer, gated, traced)

    def describe(self) -> Iterator[Level]:
        size, name = self.up.numel() + self.down.numel(), f"MLP of period {self.period}"
        yield Level(name, size, "inputs → the next token", "squared error", self.period)
        if self.transfer_bias is not None:
            yield Level(f"start of the {name}", size, "where its cycles ended", "squared error", self.cycle)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Even a call to `to` that changes nothing is a cost that shows in a decoded token."""
    return x if x.dtype == dtype else x.to(dtype)


def check_periods(name: str, periods: Sequence[int], form: Form) -> None:
    if not periods or any(a >= b for a, b in pairwise(periods)):
        raise ValueError(f"{name} must be a list of rising whole numbers, such as [16, 64], got {periods!r}")
    if form == "nested" and any(b % a for a, b in pairwise(periods)):
        raise ValueError(f"in the nested form, each of {name} must divide the next, got {periods!r}")
