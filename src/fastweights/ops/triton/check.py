"""The check of the kernels on a GPU: it holds them to "chunked" in float64, and times them.

`trust.py` runs this file as a program. The tests draw their calls from it too.
"""

import faulthandler
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import pairwise, product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.common.devices import OUT_OF_MEMORY, Step, failure_of, seconds_of
from fastweights.ops import MemoryState, memory_scan
from fastweights.ops.backends import Backend
from fastweights.ops.state import Weights
from fastweights.ops.triton.fit import Sizes, chip_of, interpreting
from fastweights.ops.triton.verdict import RIVALS, Race, Setup, Verdict

Arguments = dict[str, Any]  # of `memory_scan`
# "ragged" has padding that holds NaN, resets, and a state from the middle of a chunk.
Kind = Literal["random", "ragged", "repeated token", "constant", "extreme gates"]
GATES = ["lr", "log_momentum", "log_retention"]
TOKENS = ["q", "k", "v", *GATES]
_PARTS = ["weights", "momentum", "anchor", "initial_weights"]


def draw_call(
    sizes: Sizes,
    dtype: torch.dtype,
    time: int,
    kind: Kind = "random",
    batch: int = 1,
    heads: int = 1,
    chunk_size: int = 64,
    *,
    device: torch.device | str,
    **options: Any,
) -> Arguments:
    """The arguments of a scan, with gates in the layer's ranges."""
    shape = batch, time, heads
    q, k, v = F.normalize(torch.randn(3, *shape, sizes[0]), dim=-1)
    strength, momentum, forgetting = 1 - torch.rand(3, *shape)
    # max(1, ‖k‖²) has a kink at unit length, where rounding would choose the gradient.
    k = k * torch.where(torch.rand(*shape, 1) < 0.5, 0.9, 1.1)
    if kind in ("repeated token", "constant"):
        # The gates' gradients are then multiples of the one q·k, so it must not be near zero.
        q, k, v = (x[:, :1].repeat(1, time, 1, 1) for x in (F.normalize(q + k, dim=-1), k, v))
    if kind == "constant":
        strength, momentum, forgetting = torch.ones(3, *shape)
    gates = [0.2 * strength, torch.log(0.8 * momentum), -0.02 * strength * forgetting]
    if kind == "extreme gates":
        dice = torch.rand(3, *shape)
        gates = [
            gate.masked_fill(die < 0.2, low).masked_fill(die > 0.8, high)
            for gate, die, low, high in zip(
                gates, dice, (0, -torch.inf, -torch.inf), (0.2, 0, 0), strict=True
            )
        ]
    call = dict(q=q.to(dtype), k=k.to(dtype), v=v.to(dtype), **dict(zip(GATES, gates, strict=True)))

    state = MemoryState.initial(_draw_weights(sizes, batch, heads))
    if kind == "ragged":
        call |= dict(mask=torch.rand(batch, time) < 0.8, reset=torch.rand(batch, time) < 1.5 / max(time, 3))
        for name in TOKENS:
            call[name][~call["mask"]] = torch.nan
        W, S, anchor, initial = (_draw_weights(sizes, batch, heads, scale) for scale in (1, 0.05, 1, 1))
        state = MemoryState(W, S, anchor, initial, torch.randint(1, max(2, chunk_size), (batch,)))
    call = {name: x.to(device) for name, x in call.items()}
    return dict(call, state=state.to(device), rule="delta", chunk_size=chunk_size) | options


def with_leaves(
    call: Arguments, dtype: torch.dtype | None = None, gradients: bool = True
) -> tuple[Arguments, dict[str, Tensor]]:
    """The call on new leaves of autograd's graph, and those by name. `dtype` converts them."""

    def leaf(x: Tensor) -> Tensor:
        return x.detach().to(dtype or x.dtype).requires_grad_(gradients) if x.is_floating_point() else x

    tokens, start = {name: leaf(call[name]) for name in TOKENS}, call["state"]._map(leaf)
    return call | tokens | dict(state=start), tokens | _named(start, _PARTS)


def results(
    call: Arguments,
    backend: Backend,
    dtype: torch.dtype | None = None,
    gradients: bool = True,
    first_row: int = 0,
) -> dict[str, Tensor]:
    """Outputs, last state and gradients, by name. `dtype` converts the inputs first.

    Each row's loss depends only on its number, so part of a batch, from `first_row` on, can be run alone.
    """
    call, leaves = with_leaves(call, dtype, gradients)
    y, end, surprise = memory_scan(**call, backend=backend, return_surprise=True)
    found = dict(y=y) | _named(end, _PARTS[:3])
    if gradients:
        rows = [torch.Generator().manual_seed(1 + first_row + i) for i in range(len(y))]
        weights = [
            torch.stack([torch.randn(x.shape[1:], generator=row) for row in rows]).bfloat16().to(x)
            for x in found.values()
        ]
        slopes = torch.autograd.grad(
            list(found.values()), list(leaves.values()), weights, materialize_grads=True
        )
        found |= {f"d {name}": slope for name, slope in zip(leaves, slopes, strict=True)}
    return {name: x.detach() for name, x in found.items()} | dict(surprise=surprise, position=end.position)


def _draw_weights(sizes: Sizes, batch: int, heads: int, scale: float = 1.0) -> Weights:
    return tuple(scale * size**-0.5 * torch.randn(batch, heads, rows, size) for rows, size in pairwise(sizes))


def _named(state: MemoryState, parts: Sequence[str]) -> dict[str, Tensor]:
    return {f"{part} {i}": w for part in parts for i, w in enumerate(getattr(state, part))}


class Plan(NamedTuple):
    batch: int
    time: int
    heads: int
    chunk_size: int
    repeats: int


def plan_for(device: torch.device) -> Plan:
    """A memory for every multiprocessor, as races show only when programs compete.

    The length is ragged, and more than one program of `sum_outer_products` takes.
    """
    if interpreting():  # It runs one program at a time, and slowly.
        return Plan(batch=1, time=12, heads=1, chunk_size=8, repeats=1)
    return Plan(math.ceil(chip_of(device).multiprocessors / 16), 1100, heads=16, chunk_size=64, repeats=10)


class Check:
    def __init__(self, device: torch.device, setup: Setup, plan: Plan) -> None:
        self.device, self.setup, self.plan = device, setup, plan

    def verdict(self) -> Verdict:
        torch.manual_seed(0)
        verdict = Verdict(self.setup, shape=self.plan[:3], errors=self._errors())
        if not verdict.right:
            return verdict
        if differing := self._unrepeatable():
            return replace(verdict, failure=f"two runs of one call differ in {', '.join(differing)}")
        return replace(verdict, seconds={use: self._race(use) for use in RIVALS})

    def _draw(self, kind: Kind, time: int, batch: int | None = None) -> Arguments:
        sizes, dtype, plan = self.setup.sizes, getattr(torch, self.setup.dtype), self.plan
        batch = batch or plan.batch
        return draw_call(sizes, dtype, time, kind, batch, plan.heads, plan.chunk_size, device=self.device)

    def _errors(self) -> dict[str, dict[str, float]]:
        time = self.plan.time
        steps = [row_errors(call, gradients=False) for call in self._steps()]
        return {
            "decay to zero": row_errors(self._draw("random", time) | dict(decay_to="zero")),
            "padding and resets": row_errors(self._ragged()),
            "a repeated token": row_errors(self._draw("repeated token", time)),
            "decoding": {name: max(errors[name] for errors in steps) for name in steps[0]},
        }

    def _ragged(self) -> Arguments:
        """Whatever is drawn, the last row starts a document, and the first of several carries its state."""
        call = self._draw("ragged", self.plan.time)
        real = call["mask"][-1].nonzero()
        call["reset"][0], call["reset"][-1, real[len(real) // 2]] = False, True
        return call

    def _steps(self) -> Iterator[Arguments]:
        """A call for each build of the decoding kernel.

        Rows take turns at being inside a chunk, closing one, starting a document, and padding.
        """
        batch, last = 4 * math.ceil(self.plan.batch / 4), self.plan.chunk_size - 1
        turn = torch.arange(batch, device=self.device) % 4
        state = replace(self._draw("ragged", 1, batch)["state"], position=torch.where(turn % 2 == 1, last, 1))
        masks, resets = (None, turn[:, None] != 3), (None, turn[:, None] == 2)
        for mask, reset, decay_to in product(masks, resets, ("initial", "zero")):
            yield self._draw("random", 1, batch) | dict(
                state=state, mask=mask, reset=reset, decay_to=decay_to
            )

    def _unrepeatable(self) -> list[str]:
        """No kernel uses atomics, so any difference is a race, even one that is within the tolerance."""
        call = self._ragged()
        first, second = results(call, "triton"), results(call, "triton")
        return [name for name in first if not torch.equal(first[name], second[name])]

    def _race(self, use: str) -> Race:
        call = self._draw("random", 1 if use == "decoding" else self.plan.time)
        backward = use == "forward and backward"
        steps = [_timed_step(call | dict(backend=backend), backward) for backend in ("triton", RIVALS[use])]
        # They take turns, and the least time counts: other work on the GPU can only add to it.
        rounds = [[seconds_of(step) for step in steps] for _ in range(self.plan.repeats)]
        return Race(*map(min, zip(*rounds, strict=True)))


def row_errors(call: Arguments, gradients: bool = True) -> dict[str, float]:
    """For each result, ‖ours − exact‖ / ‖exact‖ in the worst row. The whole batch would dilute a bad one.

    The exact results come a row at a time, as the user's model may have left little memory.
    """
    ours = results(call, "triton", gradients=gradients)
    norms = defaultdict(list)
    for i in range(len(call["q"])):
        row = {name: x[i : i + 1] if isinstance(x, Tensor) else x for name, x in call.items()}
        exact = results(row | dict(state=call["state"].select([i])), "chunked", torch.float64, gradients, i)
        for name, x in exact.items():
            # A count must be exact, so it has no size to measure its error by.
            size = x.norm() if x.is_floating_point() else 0.0
            norms[name].append((float((ours[name][i] - x[0]).double().norm()), float(size)))
    return {name: _worst(*torch.tensor(pairs, dtype=torch.float64).T) for name, pairs in norms.items()}


def _worst(errors: Tensor, sizes: Tensor) -> float:
    # A reset or padding can leave a row's result near zero. Its error then counts against a typical row's.
    scale = sizes.clamp(min=sizes.square().mean().sqrt())
    return float(torch.where(errors == 0, 0, errors / scale).nan_to_num(math.inf, math.inf).max())


def _timed_step(call: Arguments, backward: bool) -> Step:
    if not backward:
        return partial(memory_scan, **call)
    call, leaves = with_leaves(call)
    inputs, dy = list(leaves.values()), torch.randn_like(call["v"])
    return lambda: torch.autograd.grad(memory_scan(**call)[0], inputs, dy, allow_unused=True)


def open_device(uuid: str) -> torch.device:
    """The user's GPU, ready for a kernel. Its number could mean another GPU here, but its UUID cannot."""
    if interpreting():
        return torch.device("cpu")
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        if chip_of(device).uuid == uuid:
            torch.cuda.set_device(device)
            # A full or exclusive GPU and a missing C compiler fail here, where no kernel is to blame.
            torch.zeros(1, device=device)
            import_module("triton").runtime.driver.active.get_current_target()
            return device
    raise RuntimeError(
        f"the GPU {uuid} is not visible; do not change CUDA_VISIBLE_DEVICES once CUDA is in use"
    )


def main(answer: str, uuid: str, dtype: str, lifetime: str, *sizes: str) -> None:
    """Writes the verdict to the file `answer`, which is empty from just before the first kernel."""
    faulthandler.dump_traceback_later(float(lifetime), exit=True)  # in case a hang outlives the parent
    device = open_device(uuid)
    setup = Setup.of(device, tuple(map(int, sizes)), dtype)
    Path(answer).touch()
    try:
        verdict = Check(device, setup, plan_for(device)).verdict()
    except Exception as error:
        failure = failure_of(error)
        temporary = failure == OUT_OF_MEMORY or isinstance(error, OSError)
        verdict = Verdict(setup, failure=failure, temporary=temporary)
    Path(answer).write_bytes(verdict.to_json())


if __name__ == "__main__":
    main(*sys.argv[1:])
