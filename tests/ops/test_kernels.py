"""The Triton kernels against a float64 scan: on a GPU if there is one, and otherwise in the interpreter."""

from contextlib import contextmanager

import pytest
import torch
from helpers import LONG_TESTS, perturb, state_tensors
from kernel_cases import DEVICE, GATES, draw_call, relative_errors

import fastweights as fw
from fastweights.ops import memory_scan
from fastweights.ops.triton import fit
from fastweights.ops.triton.check import results

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("tuned_interpreter")

TOLERANCE = {torch.bfloat16: 1e-2, torch.float32: 1e-3}
LINEAR, DEEP = (32, 32), (32, 64, 32)
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
each_size = pytest.mark.parametrize("sizes", fit.KERNEL_SIZES, ids=str)
each_depth = pytest.mark.parametrize("sizes", [LINEAR, DEEP], ids=str)
heads_of_64 = pytest.mark.parametrize("sizes", [(64, 64), (64, 128, 64)], ids=str)
long = pytest.mark.skipif(
    DEVICE == "cpu" and not LONG_TESTS,
    reason="minutes each in the interpreter; set FASTWEIGHTS_LONG_TESTS=1",
)


def assert_accurate(call, **options):
    errors = relative_errors(call, **options)
    assert {name: error for name, error in errors.items() if not error <= TOLERANCE[call["q"].dtype]} == {}


@each_size
@each_dtype
@pytest.mark.slow
def test_padding_resets_and_a_carried_state(sizes, dtype):
    assert_accurate(draw_call(sizes, dtype, 150, "ragged", batch=2))


@each_depth
@each_dtype
@pytest.mark.parametrize("kind", ["random", "repeated token", "constant", "extreme gates"])
@pytest.mark.slow
def test_hard_streams(sizes, dtype, kind):
    assert_accurate(draw_call(sizes, dtype, 200, kind))


@pytest.mark.parametrize("seed", range(1, 5))
@pytest.mark.slow
def test_a_repeated_token_magnifies_no_rounding(seed):
    torch.manual_seed(seed)
    for kind in ("repeated token", "constant"):
        assert_accurate(draw_call(LINEAR, torch.bfloat16, 130, kind))


@pytest.mark.slow
def test_a_repeated_token_needs_the_hidden_layer_unrounded():
    torch.manual_seed(3)  # With x in bfloat16, the momentum is 2% off here.
    call = draw_call((64, 128, 64), torch.bfloat16, 260, "repeated token")
    assert_accurate(call, exact_backend="chunked")


@each_depth
@pytest.mark.parametrize(
    ("time", "options"),
    [
        (1, dict(kind="ragged", batch=4)),
        (64, dict(decay_to="zero")),
        (65, dict(heads=3)),
        (40, dict(chunk_size=12, kind="ragged", batch=2, heads=2, decay_to="zero")),
    ],
)
@pytest.mark.slow
def test_awkward_lengths_and_other_options(sizes, time, options):
    assert_accurate(draw_call(sizes, torch.float32, time, **options))


@pytest.mark.parametrize(("gate", "log"), [("log_momentum", -7), ("log_retention", -3)])
def test_small_gates_have_accurate_gradients(gate, log):
    call = draw_call(LINEAR, torch.float32, 100)
    assert_accurate(call | {gate: torch.full_like(call[gate], log)})


@long
@heads_of_64
def test_many_heads(sizes):
    assert_accurate(draw_call(sizes, torch.bfloat16, 1024, heads=16), exact_backend="chunked")


@long
@heads_of_64
@each_dtype
@pytest.mark.parametrize("kind", ["random", "repeated token"])
def test_64k_tokens(sizes, dtype, kind):
    # The reference would keep every token's weights. Other tests hold "chunked" to it at 1e-9.
    assert_accurate(draw_call(sizes, dtype, 65_536, kind), exact_backend="chunked")


@each_size
@each_dtype
@pytest.mark.parametrize("decay_to", ["initial", "zero"])
def test_the_decoding_step(sizes, dtype, decay_to):
    """The rows are: inside a chunk, closing one, starting a document, and padding."""
    call = draw_call(sizes, dtype, 1, batch=4, heads=2, chunk_size=4, decay_to=decay_to)
    state = draw_call(sizes, dtype, 1, "ragged", batch=4, heads=2)["state"]
    state.position.copy_(torch.tensor([1, 3, 2, 3]))
    mask, reset = torch.tensor([[1, 1, 1, 0], [0, 0, 1, 1]], device=DEVICE).bool()[..., None]
    call["k"][3] = torch.nan
    assert_accurate(call | dict(state=state, mask=mask, reset=reset), gradients=False)
    call["k"][3] = 0
    assert_accurate(call, gradients=False)


@each_depth
@pytest.mark.slow
def test_results_repeat_bit_for_bit(sizes):
    call = draw_call(sizes, torch.bfloat16, 100 if DEVICE == "cpu" else 4096, "ragged", heads=2)
    first, second = results(call, "triton"), results(call, "triton")
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


@each_depth
@pytest.mark.slow
def test_a_compiled_call_gives_the_same_results(sizes, monkeypatch):
    call = draw_call(sizes, torch.bfloat16, 20, chunk_size=16)
    expected = results(call, "triton")
    compiled = torch.compile(memory_scan, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr("fastweights.ops.triton.check.memory_scan", compiled)
    torch.testing.assert_close(results(call, "triton"), expected)


@each_depth
@pytest.mark.parametrize("time", [1, 70])
def test_closed_gates_leave_the_weights_exactly(sizes, time):
    call = draw_call(sizes, torch.bfloat16, time, "ragged")
    call = {name: x for name, x in call.items() if name not in [*GATES, "reset"]}
    _, end = memory_scan(**call, lr=torch.zeros(1, time, 1, device=DEVICE), backend="triton")
    assert all(map(torch.equal, end.weights, call["state"].weights))


@pytest.mark.parametrize("depth", [1, 2])
def test_a_layer_streams_on_the_kernels(depth):
    layer = perturb(fw.NeuralMemory(64, heads=2, depth=depth, chunk_size=16), 0.02).to(DEVICE)
    x, prefix = torch.randn(1, 34, 64, device=DEVICE), torch.randn(4, 64, device=DEVICE)
    with torch.no_grad():
        expected, expected_state = layer(x, prefix=prefix)
        layer.backend, state, pieces = "triton", None, []
        for piece in x.split([15, 1, 1, 17], 1):
            y, state = layer(piece, state, prefix=prefix)
            pieces.append(y)
    torch.testing.assert_close(torch.cat(pieces, 1), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(state_tensors(state), state_tensors(expected_state), atol=1e-3, rtol=0)


MISFITS = [
    ((32, 32), dict(rule="minibatch"), 'only the rule "delta"'),
    ((48, 48), {}, "not 48→48"),
    ((32, 64, 64, 32), {}, "not 32→64→64→32"),
    ((32, 32), dict(chunk_size=128), "at most 64, not 128"),
    ((32, 32), dict(dtype=torch.float64), "float64"),
]


@pytest.mark.parametrize(("sizes", "options", "reason"), MISFITS)
def test_a_call_that_does_not_fit_is_told_why_and_auto_takes_it(sizes, options, reason, monkeypatch):
    call = draw_call(sizes, **dict(dtype=torch.float32, time=5) | options)
    with pytest.raises(ValueError, match=reason):
        memory_scan(**call, backend="triton")
    monkeypatch.setenv("FASTWEIGHTS_GPU_KERNELS", "trust")
    monkeypatch.setattr("fastweights.ops.backends._is_on_gpu", lambda _: True)
    torch.testing.assert_close(memory_scan(**call)[0], memory_scan(**call, backend="chunked")[0])


def test_a_cpu_tensor_is_refused_outside_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    call = draw_call(LINEAR, torch.float32, 5)
    call = {name: x.to("cpu") if hasattr(x, "to") else x for name, x in call.items()}
    with pytest.raises(ValueError, match="CUDA device, not on cpu"):
        memory_scan(**call, backend="triton")


def test_a_state_on_another_device_is_refused():
    call = draw_call(LINEAR, torch.float32, 5)
    with pytest.raises(ValueError, match="on one device"):
        memory_scan(**call | dict(state=call["state"].to("meta")), backend="triton")


@pytest.mark.skipif(DEVICE != "cpu", reason="the next test has real devices")
@each_depth
def test_every_launch_is_on_its_tensors_device(sizes, monkeypatch):
    current, launched = [], []

    @contextmanager
    def device_of(x):
        current.append(x.device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    kernel = triton.runtime.interpreter.InterpretedFunction
    monkeypatch.setattr(kernel, "run", lambda *_, **__: launched.append(current.copy()))
    results(draw_call(sizes, torch.float32, 5), "triton")
    results(draw_call(sizes, torch.float32, 1), "triton", gradients=False)
    assert launched == [[torch.device("cpu")]] * 10


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    assert_accurate(draw_call(DEEP, torch.bfloat16, 150, "ragged", device="cuda:1"))
    assert_accurate(draw_call(DEEP, torch.bfloat16, 1, device="cuda:1"), gradients=False)


def test_the_narrow_programs_that_fit_tensor_memory(monkeypatch):
    monkeypatch.setattr("fastweights.ops.triton.passes._linear_plan", lambda *_: (16, 1))
    assert_accurate(draw_call(LINEAR, torch.float32, 20, "ragged", chunk_size=16))
