"""The fused CPU kernels at sizes that fill their vectors, and what only they can get wrong.

`test_ops.py` and `test_hope_layers.py` hold them to the references at small sizes, in float64.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from helpers import perturb, state_tensors
from hypothesis import given, settings
from hypothesis import strategies as st

from fastweights.lab.timing.measure import peak_bytes_of
from fastweights.layers import NeuralMemory, SelfModifyingMemory, neural_memory
from fastweights.layers.convolution import CausalConvolution
from fastweights.ops import MemoryState, memory_scan
from fastweights.ops.backends import resolve
from fastweights.ops.network import Tokens, Update
from fastweights.ops.rules import DELTA

RULES = ["minibatch", "delta"]


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected, share):
    """Each tensor's error is within a `share` of its norm."""
    for found, exact in zip(actual, expected, strict=True):
        assert (found - exact).double().norm() <= share * exact.double().norm()


def with_gradients(results, leaves):
    results, generator = list(results), torch.Generator().manual_seed(1)
    loss = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in results)
    return [*results, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def make_inputs(sizes, time=150, batch=2, heads=3):
    """q, k, v, three gates, and the weights of a memory whose layers have these `sizes`."""
    q, k, v = (F.normalize(torch.randn(batch, time, heads, sizes[i]), dim=-1) for i in (0, 0, -1))
    k = k * (0.5 + torch.rand(batch, time, heads, 1))  # At unit length, max(1, ‖k‖²) has no gradient.
    lr, momentum, forgetting = torch.rand(3, batch, time, heads)
    weights = [torch.randn(batch, heads, *shape) / shape[0] ** 0.5 for shape in pairwise(sizes)]
    return [q, k, v, 0.02 * lr, (0.8 * momentum).log(), -0.02 * forgetting, *weights]


def scan(inputs, backend="cpu", **options):
    """The reads and the last state."""
    q, k, v, lr, log_momentum, log_retention, *weights = inputs
    gates = dict(lr=lr, log_momentum=log_momentum, log_retention=log_retention)
    options = dict(rule="delta", backend=backend) | gates | options
    y, state = memory_scan(q, k, v, MemoryState.initial(weights), **options)
    return [y, *state_tensors(state)]


def train(inputs, dtype=torch.float32, **options):
    leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
    return with_gradients(scan(leaves, **options), leaves)


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("sizes", "chunk_size"),
    [((64, 64), 64), ((48, 80), 100), ((17, 33), 16), ((64, 128, 64), 64), ((48, 80, 48), 100)],
)
def test_float32_is_near_the_float64_reference(sizes, chunk_size, rule):
    inputs = make_inputs(sizes)
    flags = dict(mask=torch.rand(2, 150) < 0.9, reset=torch.rand(2, 150) < 0.005)
    options = dict(rule=rule, chunk_size=chunk_size, **flags)
    exact = train(inputs, torch.float64, backend="reference", **options)
    close(train(inputs, torch.float64, **options), exact)
    assert_near(train(inputs, **options), exact, 1e-5)


@pytest.mark.parametrize("decay_to", ["initial", "zero"])
@pytest.mark.parametrize("sizes", [(16, 32), (16, 32, 16)])
@pytest.mark.parametrize("momentum", [0, 1e-3, 0.1, 0.3, 0.55, 0.99])
def test_gradients_are_exact_however_soon_the_momentum_fades(momentum, sizes, decay_to):
    inputs = make_inputs(sizes, time=180, batch=1, heads=2)
    inputs[4] = (momentum * (1 - 0.1 * torch.rand_like(inputs[4]))).log()
    inputs[3][:, 50:60] = 0  # A closed gate still has a gradient.
    inputs[5][:, 70], inputs[5][:, 110] = -torch.inf, -torch.inf
    exact = train(inputs, torch.float64, backend="reference", decay_to=decay_to)
    close(train(inputs, torch.float64, decay_to=decay_to), exact)
    assert_near(train(inputs, decay_to=decay_to), exact, 1e-5)


@pytest.mark.parametrize("count", [2, 4])
def test_the_number_of_threads_changes_no_bit(threads, count, monkeypatch):
    monkeypatch.setattr("fastweights.ops.cpu.launch._WORK_FOR_A_THREAD", 1)
    inputs, x = make_inputs((32, 64, 32), batch=3), torch.randn(3, 200, 96, requires_grad=True)
    convolution = CausalConvolution(96, 4)

    def run():
        results = convolution.activated(x, None, None, None, "cpu", (3, 2))
        return train(inputs), with_gradients(results, [x, convolution.weight])

    alone = run()
    threads(count)
    identical(run(), alone)


def test_calls_from_several_python_threads_share_no_buffer():
    cases = [make_inputs((32, 64, 32), time=400) for _ in range(8)]
    expected = list(map(scan, cases))
    with ThreadPoolExecutor(4) as pool:
        identical(list(pool.map(scan, cases)), expected)


@pytest.mark.parametrize("sizes", [(20, 20), (20, 24, 20)])
def test_nan_reaches_no_other_row_no_earlier_token_and_no_later_call(sizes):
    inputs, short = make_inputs(sizes), make_inputs(sizes, time=5)
    clean, clean_short = train(inputs), train(short)
    for x in inputs[:6]:
        x[0, 70:] = torch.nan
    spoiled = train(inputs)
    assert spoiled[0][0, 70:].isnan().all()
    identical(spoiled[0][0, :70], clean[0][0, :70])
    identical([x[1] for x in spoiled], [x[1] for x in clean])
    train([x[:1] for x in inputs])  # It leaves NaN in the buffers.
    identical(train(short), clean_short)


@pytest.mark.slow
def test_nan_in_a_self_modifying_memory_reaches_no_later_call():
    layer, x = SelfModifyingMemory(24, 2, backend="cpu"), torch.randn(1, 5, 24, requires_grad=True)

    def run(x):
        return with_gradients([layer(x)[0]], [x, *layer.parameters()])

    clean = run(x)
    assert run(torch.full((1, 70, 24), torch.nan, requires_grad=True))[0].isnan().all()
    identical(run(x), clean)


def test_subnormal_numbers_work_again_after_a_call():
    train(make_inputs((16, 16)))
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_inputs_may_be_strided_or_expanded():
    inputs = make_inputs((16, 32, 16))
    inputs[3] = inputs[3][:, :1].expand_as(inputs[4])
    strided = [x.mT.contiguous().mT if x.ndim == 4 else x for x in inputs]
    identical(scan(strided), scan([x.contiguous() for x in inputs]))


@pytest.mark.parametrize("sizes", [(64, 64), (64, 128, 64)])
def test_it_needs_less_memory_than_the_chunked_form(sizes):
    inputs = make_inputs(sizes, time=512, batch=1)
    for run in (scan, train):
        assert peak_bytes_of(lambda f=run: f(inputs)) < peak_bytes_of(
            lambda f=run: f(inputs, backend="chunked")
        )


def backend_of(sizes, device="cpu", backend="auto"):
    inputs = [x.to(device) for x in make_inputs(sizes, time=3)]
    state = MemoryState.initial(inputs[6:])
    return resolve(backend, Tokens(*inputs[:6]), state, Update(DELTA, "initial", 64))


def test_auto_takes_the_kernels_where_they_fit():
    assert backend_of((8, 8)) == backend_of((8, 4, 8)) == "cpu"
    assert backend_of((8, 4, 4, 8)) == backend_of((8, 8), "meta") == "chunked"
    with pytest.raises(ValueError, match="depths 1 and 2, not 3"):
        backend_of((8, 4, 4, 8), backend="cpu")
    with pytest.raises(ValueError, match="on the CPU, not on meta"):
        backend_of((8, 8), "meta", "cpu")
    with pytest.raises(ValueError, match="depth 2, not 3"):
        SelfModifyingMemory(8, 2, depth=3, backend="cpu")(torch.randn(1, 3, 8))


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("sys.modules['numba'] = None", "cannot load Numba"),
        ("os.environ['NUMBA_DISABLE_JIT'] = '1'", "NUMBA_DISABLE_JIT"),
    ],
)
@pytest.mark.slow
def test_without_numbas_compiler_auto_runs_and_cpu_says_why_it_cannot(setup, reason):
    script = f"""
import os, sys, torch
{setup}
from fastweights.layers import NeuralMemory
x = torch.randn(1, 5, 32)
print(NeuralMemory(32, 2)(x)[0].shape)
NeuralMemory(32, 2, backend="cpu")(x)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ)
    assert "[1, 5, 32]" in done.stdout
    assert reason in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("field", ["momentum", "anchor", "initial_weights"])
def test_a_state_whose_shapes_disagree_is_refused_before_a_kernel_reads_past_it(field):
    q, k, v, lr, _, _, *weights = make_inputs((16, 32, 16), time=3)
    state = replace(MemoryState.initial(weights), **{field: tuple(w[:1] for w in weights)})
    with pytest.raises(ValueError, match="state"):
        memory_scan(q, k, v, state, lr=lr, rule="delta", backend="cpu")


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**16),
    time=st.integers(0, 12),
    taps=st.integers(2, 8),
    heads=st.sampled_from([None, (3, 2), (1, 3)]),
    ragged=st.booleans(),
)
def test_the_fused_convolution_equals_torchs(seed, time, taps, heads, ragged):
    torch.manual_seed(seed)
    layer = CausalConvolution(96, taps).double()
    x, history = (torch.randn(3, n, 96, dtype=torch.float64, requires_grad=True) for n in (time, taps - 1))
    mask = torch.rand(3, time) < 0.7 if ragged else None
    reset = mask & (torch.rand(3, time) < 0.2) if ragged else None

    def run(backend):
        y, tail = layer.activated(x, history, mask, reset, backend, heads)
        return with_gradients([y[mask] if ragged else y, tail], [x, history, layer.weight])

    close(run("cpu"), run("reference"))


@pytest.mark.parametrize("kind", [NeuralMemory, SelfModifyingMemory])
@pytest.mark.slow
def test_a_whole_layer_in_float32_is_near_its_float64_reference(kind):
    layer, x = perturb(kind(64, 2, chunk_size=32), 0.02), torch.randn(2, 80, 64)
    exact = deepcopy(layer).double()
    exact.backend = "reference"

    def run(layer, x):
        y, state = layer(x.requires_grad_(), reset=(torch.arange(80) == 9).expand(2, -1))
        return with_gradients([y, *state_tensors(state)], [x, *layer.parameters()])

    assert_near(run(layer, x.clone()), run(exact, x.double()), 2e-4)


@pytest.fixture
def fused_steps(monkeypatch):
    """For each call with one token, whether the step's kernel took it."""
    taken = []

    def watch(step):
        def spy(*arguments):
            result = step(*arguments)
            taken.append(result is not None)
            return result

        return spy

    for kind in (NeuralMemory, SelfModifyingMemory):
        monkeypatch.setattr(kind, "_step", watch(kind._step))
    return taken


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(depth=1),
        dict(rule="minibatch"),
        dict(depth=1, rule="minibatch", objective="dot_product"),
        dict(objective="dot_product", decay_to="zero"),
        dict(momentum=False, decay=False, convolution_size=2),
        dict(writes=False),
        dict(head_size=32),
        dict(projection_chunk_size=4),
        dict(projection_chunk_size=3, objective="squared_error", expansion=3),
        dict(projection_chunk_size=5, writes=False),
    ],
    ids=str,
)
@torch.no_grad()
def test_the_fused_step_equals_the_reference(fused_steps, options):
    kind = SelfModifyingMemory if "projection_chunk_size" in options else NeuralMemory
    layer = perturb(kind(32, 2, chunk_size=4, **options)).double()
    x, mask = torch.randn(2, 14, 32, dtype=torch.float64), torch.ones(2, 14, dtype=torch.bool)
    mask[0, :2] = False  # The rows end their chunks at different times.
    y, state = layer(x[:, :3], mask=mask[:, :3])
    outputs, traces = [y], []
    for token in x[:, 3:].split(1, 1):
        before = deepcopy(state_tensors(state))
        y, following, trace = layer(token, state, return_trace=True)
        identical(state_tensors(state), before)
        outputs, state, traces = [*outputs, y], following, [*traces, trace]
    assert fused_steps == [True] * 11
    layer.backend = "reference"
    expected, end, trace = layer(x, mask=mask, return_trace=True)
    close((torch.cat(outputs, 1), state_tensors(state)), (expected, state_tensors(end)))
    close(state_tensors(neural_memory.join_traces(traces)), [field[:, 3:] for field in state_tensors(trace)])


@pytest.mark.parametrize("name", ["qkv", "convolution", "gates", "gates.strength", "norm", "output"])
@torch.no_grad()
def test_a_hook_on_any_part_of_the_layer_sees_every_call(name):
    layer, calls = NeuralMemory(32, 2), []
    layer.get_submodule(name).register_forward_hook(lambda *_: calls.append(name))
    layer(torch.randn(1, 1, 32), layer(torch.randn(1, 3, 32))[1])
    assert len(calls) == 2
