"""The check of the kernels on a GPU: it holds them to "chunked" in float64, and times them.

`trust.py` runs this file as a program. The tests draw their calls from it too.
"""

import faulthandler
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import pairwise, product
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fastweights.common.devices import OUT_OF_MEMORY, Step, failure_of, seconds_of
from fastweights.ops import MemoryState, memory_scan
from fastweights.ops.backends import Backend
from fastweights.ops.network import Tokens
from fastweights.ops.state import Weights
from fastweights.ops.triton.fit import Sizes, chip_of, interpreting
from fastweights.ops.triton.trust import RIVALS, TIMEOUT_SECONDS, Race, Setup, Verdict, setup_of

Arguments = dict[str, Any]  # of `memory_scan`
# "ragged" has padding that holds NaN, resets, and a state from the middle of a chunk.
Kind = Literal["random", "ragged", "repeated token"]
_PARTS = ["weights", "momentum", "anchor", "initial_weights"]


def draw_call(
    sizes: Sizes,
    dtype: torch.dtype,
    time: int,
    kind: Kind = "random",
    batch: int = 1,
    heads: int = 1,
    chunk_size: int = 64,
    device: torch.device | str = "cpu",
) -> Arguments:
    """The arguments of a scan, with gates in the layer's ranges."""

    def weights(scale: float = 1.0) -> Weights:
        return tuple(scale * b**-0.5 * torch.randn(batch, heads, a, b) for a, b in pairwise(sizes))

    q, k, v = F.normalize(torch.randn(3, batch, time, heads, sizes[0]), dim=-1)
    strength, momentum, forgetting = 1 - torch.rand(3, batch, time, heads)
    # max(1, ‖k‖²) has a kink at unit length, where rounding would choose the gradient.
    k = k * torch.where(torch.rand(batch, time, heads, 1) < 0.5, 0.9, 1.1)
    if kind == "repeated token":
        # The gates' gradients are then multiples of the one q·k, so it must not be near zero.
        q, k, v = (x[:, :1].repeat(1, time, 1, 1) for x in (F.normalize(q + k, dim=-1), k, v))
    gates = 0.2 * strength, torch.log(0.8 * momentum), -0.02 * strength * forgetting
    call = Tokens(q.to(dtype), k.to(dtype), v.to(dtype), *gates)._asdict()

    state = MemoryState.initial(weights())
    if kind == "ragged":
        mask, reset = torch.rand(batch, time) < 0.8, torch.rand(batch, time) < 1.5 / max(time, 3)
        for x in call.values():
            x[~mask] = torch.nan
        call |= dict(mask=mask, reset=reset)
        matrices = weights(), weights(0.05), weights(), weights()
        state = MemoryState(*matrices, torch.randint(1, max(2, chunk_size), (batch,)))
    call = {name: x.to(device) for name, x in call.items()}
    return dict(call, state=state.to(device), rule="delta", chunk_size=chunk_size)


def results(
    call: Arguments, backend: Backend, dtype: torch.dtype | None = None, gradients: bool = True, row: int = 0
) -> dict[str, Tensor]:
    """Outputs, last state and gradients, by name. `dtype` converts the inputs first.

    Each row's loss depends only on its number, so part of a batch, from `row` on, can be run alone.
    """
    call, leaves = _with_leaves(call, dtype, gradients)
    y, end, surprise = memory_scan(**call, backend=backend, return_surprise=True)
    found = dict(y=y) | _named(end, _PARTS[:3])
    if gradients:
        outputs = list(found.values())
        seeds = [torch.Generator().manual_seed(1 + row + i) for i in range(len(y))]
        drawn = (torch.stack([torch.randn(x.shape[1:], generator=seed) for seed in seeds]) for x in outputs)
        doutputs = [d.bfloat16().to(x) for d, x in zip(drawn, outputs, strict=True)]  # exact in every type
        slopes = torch.autograd.grad(outputs, [*leaves.values()], doutputs, materialize_grads=True)
        found |= {f"d {name}": slope for name, slope in zip(leaves, slopes, strict=True)}
    return {name: x.detach() for name, x in found.items()} | dict(surprise=surprise, position=end.position)


def row_errors(call: Arguments, gradients: bool = True) -> dict[str, float]:
    """For each result, ‖ours − exact‖ / ‖exact‖ in the worst row. The whole batch would dilute a bad one.

    The exact results come a row at a time, as the user's model may have left little memory.
    """
    ours, norms = results(call, "triton", gradients=gradients), defaultdict(list)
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


def scan_step(call: Arguments, backend: Backend, backward: bool) -> Step:
    """The scan, to be timed."""
    call, leaves = _with_leaves(call, None, backward)
    forward, dy = partial(memory_scan, **call, backend=backend), torch.randn_like(call["v"])
    if not backward:
        return forward
    return lambda: torch.autograd.grad(forward()[0], [*leaves.values()], dy, allow_unused=True)


def _with_leaves(call: Arguments, dtype: torch.dtype | None, gradients: bool) -> tuple[Arguments, Arguments]:
    """The call on new leaves of autograd's graph, and those by name."""

    def leaf(x: Tensor) -> Tensor:
        return x.detach().to(dtype or x.dtype).requires_grad_(gradients) if x.is_floating_point() else x

    tokens, start = {name: leaf(call[name]) for name in Tokens._fields}, call["state"]._map(leaf)
    return call | tokens | dict(state=start), tokens | _named(start, _PARTS)


def _named(state: MemoryState, parts: Sequence[str]) -> dict[str, Tensor]:
    return {f"{part} {i}": w for part in parts for i, w in enumerate(getattr(state, part))}


@dataclass(frozen=True)
class Check:
    device: torch.device
    setup: Setup
    batch: int
    time: int = 1100  # ragged, and more than one program of `sum_outer_products` takes
    heads: int = 16
    chunk_size: int = 64
    repeats: int = 10

    @staticmethod
    def on(device: torch.device, setup: Setup) -> "Check":
        """With a memory for every multiprocessor, as races show only when programs compete."""
        if interpreting():  # It runs one program at a time, and slowly.
            return Check(device, setup, batch=1, time=12, heads=1, chunk_size=8, repeats=1)
        return Check(device, setup, batch=math.ceil(chip_of(device).multiprocessors / Check.heads))

    def verdict(self) -> Verdict:
        torch.manual_seed(0)
        verdict = Verdict(subject=self.setup, shape=(self.batch, self.time, self.heads), errors=self.errors())
        if not verdict.right:
            return verdict
        # No kernel uses atomics, so any difference is a race, even one that is within the tolerance.
        call = self._ragged()
        first, second = results(call, "triton"), results(call, "triton")
        if differing := [name for name in first if not torch.equal(first[name], second[name])]:
            verdict.failure = f"two runs of one call differ in {', '.join(differing)}"
            return verdict
        del call, first, second  # The user's model may have left little memory.
        verdict.seconds = {use: self.race(use) for use in RIVALS}
        return verdict

    def errors(self) -> dict[str, dict[str, float]]:
        steps = [row_errors(call, gradients=False) for call in self._steps()]
        return {
            "decay to zero": row_errors(self._draw("random", self.time) | dict(decay_to="zero")),
            "padding and resets": row_errors(self._ragged()),
            "a repeated token": row_errors(self._draw("repeated token", self.time)),
            "decoding": {name: max(errors[name] for errors in steps) for name in steps[0]},
        }

    def race(self, use: str) -> Race:
        call = self._draw("random", 1 if use == "decoding" else self.time)
        steps = [scan_step(call, backend, "backward" in use) for backend in ("triton", RIVALS[use])]
        # They take turns, and the least time counts: other work on the GPU can only add to it.
        kernels, rival = zip(*([*map(seconds_of, steps)] for _ in range(self.repeats)), strict=True)
        return Race(kernels=min(kernels), rival=min(rival))

    def _draw(self, kind: Kind, time: int) -> Arguments:
        sizes, dtype = self.setup.sizes, getattr(torch, self.setup.dtype)
        return draw_call(sizes, dtype, time, kind, self.batch, self.heads, self.chunk_size, self.device)

    def _ragged(self) -> Arguments:
        """Whatever is drawn, the last row starts a document, and the first of several carries its state."""
        call = self._draw("ragged", self.time)
        real = call["mask"][-1].nonzero()
        call["reset"][0], call["reset"][-1, real[len(real) // 2]] = False, True
        return call

    def _steps(self) -> Iterator[Arguments]:
        """A call for each build of the decoding kernel.

        Rows take turns at being inside a chunk, closing one, starting a document, and padding.
        """
        fours = replace(self, batch=4 * math.ceil(self.batch / 4))
        turn = torch.arange(fours.batch, device=self.device) % 4
        position = torch.where(turn % 2 == 1, self.chunk_size - 1, 1)
        state = replace(fours._draw("ragged", 1)["state"], position=position)
        masks, resets = (None, turn[:, None] != 3), (None, turn[:, None] == 2)
        for mask, reset, decay_to in product(masks, resets, ("initial", "zero")):
            yield fours._draw("random", 1) | dict(state=state, mask=mask, reset=reset, decay_to=decay_to)


def main(answer: str, device_name: str, subject: str) -> None:
    """Writes the verdict to the file `answer`, which is empty from just before the first kernel."""
    faulthandler.dump_traceback_later(2 * TIMEOUT_SECONDS, exit=True)  # in case a hang outlives the parent
    device, setup = torch.device("cpu" if interpreting() else device_name), Setup.model_validate_json(subject)
    if not interpreting():
        # A full or exclusive GPU and a missing C compiler fail here, where no kernel is to blame.
        torch.cuda.set_device(device)
        torch.zeros(1, device=device)
        import_module("triton").runtime.driver.active.get_current_target()
    if setup_of(device, setup.sizes, setup.dtype) != setup:
        sys.exit("it found other code or another GPU")
    Path(answer).touch()
    try:
        verdict = Check.on(device, setup).verdict()
    except Exception as error:
        failure = failure_of(error)
        temporary = failure == OUT_OF_MEMORY or isinstance(error, OSError)
        verdict = Verdict(subject=setup, failure=failure, temporary=temporary)
    Path(answer).write_text(verdict.model_dump_json(), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
