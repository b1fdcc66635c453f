"""Section 3.1 of Nested Learning: gradient descent, momentum and linear attention are all memories."""

import copy
import runpy

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT
from torch import nn
from torch.testing import assert_close

import fastweights as fw
from fastweights.ops import MemoryState, memory_scan

RATE = 0.1


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(ROOT / "examples" / "nested_levels.py")


def train_linear_layer(momentum):
    """The weights before and after each step, and each step's input and local surprise ∂L/∂y."""
    layer = nn.Linear(5, 3, bias=False).double()
    optimizer = torch.optim.SGD(layer.parameters(), lr=RATE, momentum=momentum)
    weights, inputs, surprises = [layer.weight.detach().clone()], torch.randn(6, 5).double(), []
    for x in inputs:
        (y := layer(x)).retain_grad()
        optimizer.zero_grad()
        F.cross_entropy(y, torch.randint(3, ())).backward()
        optimizer.step()
        weights.append(layer.weight.detach().clone())
        surprises.append(y.grad)
    return torch.stack(weights), inputs, torch.stack(surprises)


def write_pairs(start, keys, values, lr=RATE, momentum=0.0):
    """A matrix memory under the dot product. Here, as in the paper, matrices are `[out, in]`."""
    k, v, gate = keys[None, :, None], values[None, :, None], keys.new_ones(1, len(keys), 1)
    state = MemoryState.initial([start.T[None, None]])
    gates = dict(lr=lr * gate, log_momentum=(momentum * gate).log())
    _, state = memory_scan(k, k, v, state, rule="minibatch", objective="dot_product", **gates)
    return state.weights[0][0, 0].T, state.momentum[0][0, 0].T


def assert_solves_proximal_problem(solution, previous, key, value, rate):
    """argmin ⟨M key, value⟩ + ‖M − previous‖² / 2 rate. It is strictly convex, so a flat point solves it."""

    def objective(M):
        return M @ key @ value + (M - previous).square().sum() / (2 * rate)

    assert_close(torch.func.grad(objective)(solution), torch.zeros_like(solution))
    assert objective(solution) < objective(previous)


def test_a_gradient_step_writes_input_to_local_surprise():
    """Equations 8 and 9."""
    weights, inputs, surprises = train_linear_layer(momentum=0)
    assert_close(write_pairs(weights[0], inputs, -surprises)[0], weights[-1])
    for before, after, x, u in zip(weights, weights[1:], inputs, surprises, strict=False):
        assert_solves_proximal_problem(after, before, x, u, RATE)


def test_momentum_is_a_second_memory_of_the_same_pairs():
    """Equations 10 to 13."""
    weights, inputs, surprises = train_linear_layer(momentum=1)
    momenta = torch.cat([0 * weights[:1], -weights.diff(dim=0)])
    assert_close(write_pairs(momenta[0], inputs, surprises)[0], momenta[-1])
    assert_close(write_pairs(weights[0], inputs, -surprises, momentum=1), (weights[-1], -momenta[-1]))
    for before, after, x, u in zip(momenta, momenta[1:], inputs, surprises, strict=False):
        assert_solves_proximal_problem(after, before, x, -u, RATE)


def test_linear_attention_is_gradient_descent_on_the_dot_product(example):
    """Equations 14 to 18."""
    model, x = example["LinearAttention"](4).double(), torch.randn(1, 70, 4).double()
    before = copy.deepcopy(model.state_dict())
    q, k, v = model.projections(x[0]).detach().chunk(3, -1)
    assert_close(model(x)[0], (q @ k.T).tril() @ v)

    memory = nn.Linear(4, 4, bias=False).double()
    nn.init.zeros_(memory.weight)
    optimizer = torch.optim.SGD(memory.parameters(), lr=1)
    for key, value in zip(k, v, strict=True):
        previous = memory.weight.detach().clone()
        optimizer.zero_grad()
        (-memory(key) @ value).backward()
        optimizer.step()
        assert_solves_proximal_problem(memory.weight.detach(), previous, key, -value, 1)
    assert_close(model(x)[0, -1], memory(q[-1]))

    # The inner level has taken 140 steps, and the outer one none.
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.projections.weight.grad is None


def test_training_it_with_momentum_makes_three_levels(example):
    model, optimizer, losses = example["train"]()
    assert losses[-1] < 0.01 * losses[0]
    levels = [(level.name, level.unit) for level in fw.describe_levels(model, optimizer)]
    assert levels == [("memory", "token"), ("optimizer.momentum_buffer", "step"), ("weights", "step")]
    assert len(fw.describe_levels(model, torch.optim.SGD(model.parameters()))) == 2
