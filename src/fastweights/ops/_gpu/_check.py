"""The check itself: it holds the kernels to "chunked" in float64, and times them.

`_child.py` runs this as a program. It uses `memory_scan`, so nothing that `memory_scan` uses imports it.
"""

import faulthandler
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fastweights._measure import OUT_OF_MEMORY, Step, failure_of, seconds_of
from fastweights.ops import memory_scan
from fastweights.ops._gpu._cases import Call, Kind, draw_call, results, with_leaves
from fastweights.ops._gpu._fit import chip_of, interpreting
from fastweights.ops._gpu._verdict import RIVALS, Race, Subject, Verdict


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
    def __init__(self, device: torch.device, subject: Subject, plan: Plan) -> None:
        self.device, self.subject, self.plan = device, subject, plan

    def verdict(self) -> Verdict:
        torch.manual_seed(0)
        verdict = Verdict(self.subject, shape=self.plan[:3], errors=self._errors())
        if not verdict.right:
            return verdict
        if differing := self._unrepeatable():
            return replace(verdict, failure=f"two runs of one call differ in {', '.join(differing)}")
        return replace(verdict, seconds={use: self._race(use) for use in RIVALS})

    def _draw(self, kind: Kind, time: int, batch: int | None = None) -> Call:
        sizes, dtype, plan = self.subject.sizes, getattr(torch, self.subject.dtype), self.plan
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

    def _ragged(self) -> Call:
        """Whatever is drawn, the last row starts a document, and the first of several carries its state."""
        call = self._draw("ragged", self.plan.time)
        real = call["mask"][-1].nonzero()
        call["reset"][0], call["reset"][-1, real[len(real) // 2]] = False, True
        return call

    def _steps(self) -> Iterator[Call]:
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
        make = _training_step if use == "forward and backward" else _reading_step
        steps = [make(call | dict(backend=backend)) for backend in ("triton", RIVALS[use])]
        # They take turns, and the least time counts: other work on the GPU can only add to it.
        rounds = [[seconds_of(step) for step in steps] for _ in range(self.plan.repeats)]
        return Race(*map(min, zip(*rounds, strict=True)))


def row_errors(call: Call, gradients: bool = True) -> dict[str, float]:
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


def _reading_step(call: Call) -> Step:
    return partial(memory_scan, **call)


def _training_step(call: Call) -> Step:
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
    subject = Subject.of(device, tuple(map(int, sizes)), dtype)
    Path(answer).touch()
    try:
        verdict = Check(device, subject, plan_for(device)).verdict()
    except Exception as error:
        failure = failure_of(error)
        temporary = failure == OUT_OF_MEMORY or isinstance(error, OSError)
        verdict = Verdict(subject, failure=failure, temporary=temporary)
    Path(answer).write_text(verdict.to_json(), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
