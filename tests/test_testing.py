"""`check_memory` passes our memory, and each of its checks catches a fault."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import fastweights as fw
from fastweights.ops import Minibatch, Rule, memory_scan


class Idle(Rule):
    def step(self, w, gradient, gates):
        return w


class WrongFastPath(Minibatch):
    def backends(self, depth, objective, decay_to):
        return ("chunked",)

    def scan(self, q, k, v, state, **options):
        return memory_scan(
            q, k, v, state, rule="delta", return_surprise=True, **options | {"backend": "chunked"}
        )


class Changed(Rule):
    uses_momentum = False

    def __init__(self, change):
        self.change = change

    def step(self, w, gradient, gates):
        return w.replace(value=w.decayed(gates.retention) - gates.lr * self.change(gradient))


class IgnoresMomentum(Changed):
    uses_momentum = True


class Faulty(fw.NeuralMemory):
    def __init__(self, fault, **options):
        super().__init__(**options, backend="chunked")
        self.fault = fault

    def forward(self, x, state=None, mask=None, reset=None):
        if self.fault == "splits" and state is not None:
            state = replace(state, memory=replace(state.memory, position=0 * state.memory.position))
        if self.fault == "padding" and mask is not None:
            x, mask = x.nan_to_num(), None
        return super().forward(x, state, mask, None if self.fault == "documents" else reset)


@pytest.mark.parametrize(
    ("check", "memory"),
    [
        ("writes", Idle()),
        ("writes: .* not finite", Changed(lambda g: g / (g.square().sqrt() + 1e-8))),
        ("writes: .* uses_momentum", IgnoresMomentum(lambda g: g)),
        ("causality: .* other rows", Changed(lambda g: g / (1 + g.norm()))),
        ("backends", WrongFastPath()),
        *[(fault, partial(Faulty, fault)) for fault in ("splits", "padding", "documents")],
        ("stability", partial(fw.NeuralMemory, depth=1, rate=30, backend="chunked")),
    ],
)
@pytest.mark.filterwarnings("ignore:this memory runs a token at a time")
def test_a_fault_is_named(check, memory):
    with pytest.raises(AssertionError, match=f"check of {check}"):
        fw.testing.check_memory(memory, long=256)


def test_a_look_ahead_is_named():
    layer = fw.NeuralMemory(16, heads=2, chunk_size=4, backend="chunked")
    layer.output.register_forward_hook(lambda _, __, y: y + 1e-3 * y.roll(-1, 1))
    with pytest.raises(AssertionError, match="check of causality"):
        fw.testing.check_memory(layer)


def test_our_memory_passes_and_nothing_is_changed():
    layer = fw.NeuralMemory(16, heads=2, chunk_size=4)
    before = [p.clone() for p in layer.parameters()], torch.get_rng_state()
    with torch.no_grad():
        fw.testing.check_memory(layer, long=256)
    torch.testing.assert_close((list(layer.parameters()), torch.get_rng_state()), before, rtol=0, atol=0)


def test_a_mixer_is_checked():
    class Ahead(torch.nn.Module):
        def __init__(self, width, heads):
            super().__init__()

        def forward(self, x, state, mask, reset):
            return x.roll(-1, 1), None

    fw.testing.check_memory(lambda dim, heads: fw.layers.WindowAttention(dim, heads, 4))
    with pytest.raises(AssertionError, match="check of causality"):
        fw.testing.check_memory(Ahead)


def test_something_else_is_refused():
    with pytest.raises(TypeError, match="must be a NeuralMemory"):
        fw.testing.check_memory(torch.nn.Linear(2, 2))
