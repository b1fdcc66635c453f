"""A small job stays on PyTorch, and what decides it is the same in every run."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastweights.layers import NeuralMemory
from fastweights.ops import MemoryState, workload
from fastweights.ops.backends import resolve
from fastweights.ops.network import Tokens, Update
from fastweights.ops.rules import DELTA


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(workload, "_CHOICE", "auto")
    monkeypatch.setattr(workload, "_lost", 0.0)


def chosen(time, backend="auto"):
    """The backend for a scan of four linear memories of 64 by 64."""
    x = torch.zeros(()).expand(1, time, 4, 64)
    tokens = Tokens(x, x, x, *[x[..., 0]] * 3)
    state = MemoryState.initial([torch.zeros(1, 4, 64, 64)])
    return resolve(backend, tokens, state, Update(DELTA, "initial", 64))


def test_a_process_takes_the_kernels_after_some_work_and_keeps_them():
    assert [chosen(32_768) for _ in range(4)] == ["chunked", "chunked", "cpu", "cpu"]
    assert chosen(2) == "cpu"


def test_many_tiny_calls_add_up():
    backends = [chosen(1) for _ in range(10_000)]
    assert backends[1000] == "reference" and backends[-1] == "cpu"


def test_one_huge_call_takes_the_kernels_at_once():
    assert chosen(1_000_000) == "cpu"


def test_a_call_that_begins_on_pytorch_ends_on_it_unless_it_is_huge():
    with workload.one_call():
        assert {chosen(32_768) for _ in range(10)} == {"chunked"}
        assert chosen(1_000_000) == "cpu"


def test_the_next_call_takes_the_kernels_that_the_last_one_earned(monkeypatch):
    monkeypatch.setattr(workload, "_ALLOWANCE", 1)
    layer, x = NeuralMemory(32, 2), torch.randn(1, 1100, 32)
    fused = NeuralMemory(32, 2, backend="cpu")
    fused.load_state_dict(layer.state_dict())
    first, second, expected = layer(x)[0], layer(x)[0], fused(x)[0]
    assert torch.equal(second, expected) and not torch.equal(first, expected)
    layer.backend = "chunked"
    assert torch.equal(first, layer(x)[0])


def test_the_variable_and_the_backend_overrule_the_work(monkeypatch):
    assert chosen(2, "cpu") == "cpu" and chosen(2) == "chunked"
    monkeypatch.setattr(workload, "_CHOICE", "always")
    assert chosen(2) == "cpu"
    monkeypatch.setattr(workload, "_CHOICE", "never")
    assert chosen(1_000_000) == "chunked"
    monkeypatch.setattr(workload, "_CHOICE", "yes")
    with pytest.raises(ValueError, match="FASTWEIGHTS_CPU_KERNELS is 'yes'; give one of auto, always, never"):
        chosen(2)


def test_a_planned_job_keeps_one_backend_whatever_came_before():
    with workload.planned(steps=1000, tokens=2_000_000, parameters=500_000):
        assert chosen(2) == "cpu"
    assert [chosen(2), chosen(1_000_000)] == ["chunked", "cpu"]
    with workload.planned(steps=10, tokens=20_000, parameters=500_000):
        assert {chosen(1_000_000) for _ in range(3)} == {"chunked"}


def test_one_threads_plan_does_not_reach_another():
    with workload.planned(steps=1e6), ThreadPoolExecutor(1) as pool:
        assert pool.submit(chosen, 2).result() == "chunked"
        workload.start_kernels()
        assert pool.submit(chosen, 2).result() == "cpu"


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_survives_the_change_of_backend(reentrant, monkeypatch):
    layer, x = NeuralMemory(32, 2), torch.randn(1, 20, 32, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x)[0].sum(), x)
    y = checkpoint(lambda x: layer(x)[0], x, use_reentrant=reentrant)
    monkeypatch.setattr(workload, "_lost", 1e12)
    y.sum().backward()
    torch.testing.assert_close(x.grad, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_a_new_users_first_calls_never_load_the_compiler():
    script = """
import sys, torch, fastweights as fw
fw.NeuralMemory(256)(torch.randn(2, 2048, 256))[0].sum().backward()
ids = torch.randint(256, (1, 100))
for changes in ({"variant": "mac"}, {"error_memory_size": 64}, {"model": "hope"}):
    model = fw.models.presets.build(fw.models.preset("tiny", **changes))
    model(ids, labels=ids).loss.backward()
    model.generate(ids, max_new_tokens=20)
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {workload.VARIABLE: ""})
