"""The continuum's shortcuts, each against the reference: rows in step, decoding, and unread positions."""

import pytest
import torch
from helpers import perturb, state_tensors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from fastweights.layers import ContinuumMemory
from fastweights.layers import continuum as layer_module
from fastweights.ops import layout, matrices
from fastweights.ops.chunked import continuum as chunked

DIM, ROWS = 8, 3
FORMS = ["sequential", "nested", "independent"]
# Pieces that end inside a period and on its edge, that span several, and single tokens across a cycle's end.
SIZES = [3, 1, 1, 13, 4, 1, 1, 1, 1, 1, 5]


def continuum(**options):
    return perturb(ContinuumMemory(DIM, 6, (2, 4, 12), **options)).double()


def noise(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def stream(layer, x, target, flags):
    """Each piece's output, and the tensors of the state after each."""
    state, outputs, states = None, [], []
    for piece, taught, *their_flags in zip(*(t.split(SIZES, 1) for t in (x, target, *flags)), strict=True):
        y, state = layer(piece, state, *their_flags, target=taught)
        outputs.append(y)
        states += state_tensors(state)
    return outputs, states


def make_flags(flagged):
    shape = ROWS, sum(SIZES)
    return (torch.rand(shape) < 0.75, torch.rand(shape) < 0.1) if flagged else ()


@pytest.mark.slow
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("flagged", [False, True])
@pytest.mark.parametrize(("dim", "hidden", "periods"), [(8, 6, (1, 4, 15)), (32, 40, (16, 64, 100))])
def test_the_cpu_kernel_equals_the_reference(dim, hidden, periods, flagged, gated, monkeypatch):
    layer, time = perturb(ContinuumMemory(dim, hidden, periods)).double(), 230
    x, target, strength = inputs = noise(2, time, dim), noise(2, time, dim), torch.rand(2, time).double()
    strength[0, 60:135] = 0  # whole periods that teach nothing
    flags = (torch.rand(2, time) < 0.85, torch.rand(2, time) < 0.01) if flagged else (None, None)
    leaves = [*(each.requires_grad_() for each in inputs), *layer.parameters()]

    def results(backend):
        layer.backend, state, found = backend, None, []
        for part in (slice(0, 7), slice(7, 200), slice(200, None)):
            theirs = [None if each is None else each[:, part] for each in flags]
            given = dict(target=target[:, part], strength=strength[:, part] if gated else None)
            y, state = layer(x[:, part], state, *theirs, **given)
            found += [y, *state_tensors(state)]
        generator = torch.Generator().manual_seed(1)
        loss = sum((t * torch.randn(t.shape, generator=generator)).sum() for t in found)
        return found, torch.autograd.grad(loss, leaves, materialize_grads=True)

    expected = results("reference")
    monkeypatch.delattr(chunked, "learn")
    close(results("auto"), expected)


def hide_values(monkeypatch):
    """As on a GPU, or under the compiler, where Python does not look at a position."""
    for module in (chunked, layout):
        monkeypatch.setattr(module, "free_to_read", lambda x: False)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("flagged", [False, True])
@pytest.mark.parametrize("hidden", [False, True])
def test_every_path_equals_the_reference(form, flagged, hidden, monkeypatch):
    layer, flags = continuum(form=form), make_flags(flagged)
    x, target = (noise(ROWS, sum(SIZES), DIM).requires_grad_() for _ in range(2))
    if hidden:
        hide_values(monkeypatch)

    def gradients(tensors):
        generator = torch.Generator().manual_seed(1)
        loss = sum((t * torch.randn(t.shape, generator=generator)).sum() for t in tensors)
        inputs = [x, target, *layer.parameters()]
        return torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True)

    results = []
    for layer.backend in ("reference", "chunked"):
        outputs, states = stream(layer, x, target, flags)
        # The backward pass skips what has no gradient, so the outputs and the states go separately.
        results.append((outputs, states, gradients(outputs), gradients(states)))
    close(results[1], results[0])
    with torch.no_grad():
        close(stream(layer, x, target, flags), results[0][:2])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("flagged", [False, True])
def test_products_taken_a_row_at_a_time_equal_the_reference(form, flagged, monkeypatch):
    """As where oneDNN multiplies. Stretches of zero strength make some rows skip a step."""
    monkeypatch.setattr(matrices, "suits_onednn", lambda *_: True)
    monkeypatch.setattr(matrices, "_onednn_product", torch.mm)
    layer, x, results = continuum(form=form), noise(ROWS, 30, DIM).requires_grad_(), []
    strength = (torch.rand(ROWS, 30) * (torch.rand(ROWS, 6) < 0.6).repeat_interleave(5, 1)).double()
    mask, reset = torch.rand(ROWS, 30) < 0.75, torch.rand(ROWS, 30) < 0.1
    mask[0], reset[:2] = True, False
    inputs = [x, strength.requires_grad_(), *layer.parameters()]
    for layer.backend in ("reference", "chunked"):
        state, outputs = None, []
        for span in (slice(13), slice(13, 30)):
            flags = (mask[:, span], reset[:, span]) if flagged else ()
            y, state = layer(x[:, span], state, *flags, strength=strength[:, span])
            outputs += [y, *state_tensors(state)]
        loss = sum(output.sin().sum() for output in outputs if output.is_floating_point())
        results.append((outputs, torch.autograd.grad(loss, inputs, materialize_grads=True)))
    close(results[1], results[0])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dim", "hidden"), [(16, 32), (21, 37)])
@torch.no_grad()
def test_the_decoding_kernel_equals_the_reference_under_a_gate(form, dim, hidden, monkeypatch):
    taken, read_levels = [], layer_module.read_levels
    monkeypatch.setattr(
        layer_module, "read_levels", lambda *given: taken.append(read_levels(*given)) or taken[-1]
    )
    layer = perturb(ContinuumMemory(dim, hidden, (2, 4, 12), form=form)).double()
    x, target = noise(2, ROWS, 30, dim)
    strength = (torch.rand(ROWS, 30) * (torch.rand(ROWS, 6) < 0.6).repeat_interleave(5, 1)).double()
    mask = torch.arange(30) >= torch.tensor([[0], [1], [2]])
    y, state = layer(x[:, :3], None, mask[:, :3], target=target[:, :3], strength=strength[:, :3])
    for t in range(3, 30):
        step, state = layer(x[:, t, None], state, target=target[:, t, None], strength=strength[:, t, None])
        y = torch.cat([y, step], 1)
    assert len(taken) == 27 and all(taken)
    layer.backend = "reference"
    expected, end = layer(x, None, mask, target=target, strength=strength)
    close((y, state_tensors(state)), (expected, state_tensors(end)))


@pytest.mark.parametrize("name", ["target", "levels.1.norm", "levels.2.rate"])
@torch.no_grad()
def test_a_hook_on_any_part_sees_a_decoded_token_once(name):
    layer, calls = continuum(), []
    state = layer(noise(1, 3, DIM))[1]
    layer.get_submodule(name).register_forward_hook(lambda *_: calls.append(name))
    layer(noise(1, 1, DIM), state)
    assert len(calls) == 1


def test_a_state_does_not_follow_the_parameters():
    layer = continuum()
    with torch.no_grad():
        state = layer(noise(1, 1, DIM))[1]
    before = [t.clone() for t in state_tensors(state)]
    perturb(layer)
    close(state_tensors(state), before)


@pytest.mark.parametrize("form", ["sequential", "nested"])
@torch.no_grad()
@pytest.mark.slow
def test_a_decoding_step_compiles_once(form):
    torch.compiler.reset()
    layer, x, graphs = continuum(form=form), noise(ROWS, 14, DIM), []
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph
    )
    outputs, state = [], layer(x[:, :1])[1]
    for token in x[:, 1:].split(1, 1):
        y, state = compiled(token.contiguous(), state)
        outputs.append(y)
    assert len(graphs) == 1
    close(torch.cat(outputs, 1), layer(x)[0][:, 1:])


@pytest.mark.parametrize("masked", [False, True])
def test_a_stream_has_no_empty_period_where_positions_are_not_read(masked, monkeypatch):
    def arithmetic():
        layer, x = continuum(), noise(ROWS, 12, DIM)
        with FlopCounterMode(display=False) as counter:
            layer(x, layer(x)[1].detach(), torch.ones(ROWS, 12) if masked else None)
        return counter.get_total_flops()

    seen = arithmetic()
    hide_values(monkeypatch)
    assert arithmetic() == seen > 0


@pytest.mark.parametrize("hidden", [False, True])
@torch.no_grad()
def test_a_token_inside_a_period_reads_each_matrix_once_and_copies_none(hidden, monkeypatch):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            uses.extend(x for x in args if torch.is_tensor(x) and x.shape[1:] in ((DIM, 6), (6, DIM)))
            return function(*args, **kwargs or {})

    if hidden:
        hide_values(monkeypatch)
    layer, uses = ContinuumMemory(DIM, 6, (4, 8), backend="chunked").double(), []
    state = layer(noise(1, 3, DIM))[1]
    for _ in range(3):  # across the end of a period
        state = layer(noise(1, 1, DIM), state)[1].detach()
    with Recorder():
        layer(noise(1, 1, DIM), state)
    weights = {id(W) for level in state.levels for W in level.weights}
    assert {id(x) for x in uses} <= weights and len(uses) <= len(weights)


@pytest.mark.parametrize("padded", [False, True], ids=["rows in step", "rows apart"])
@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_decoded_tokens_that_wait_are_learned_all_the_same(form, padded, monkeypatch):
    monkeypatch.setattr(chunked, "_MOST_WAITING", 4)
    layer, x, results = continuum(form=form), noise(ROWS, 30, DIM), []
    mask = torch.arange(3) >= torch.tensor([[0], [1], [1]]) if padded else None
    for layer.backend in ("reference", "auto"):
        state, outputs, waiting = layer(x[:, :3], None, mask)[1], [], []
        for t in range(3, 30):
            layer(noise(ROWS, 1, DIM), state)  # a fork, which must leave no mark
            layer.writes = t != 17
            y, state = layer(x[:, t, None], state)
            outputs.append(y)
            waiting.append(len(state.levels[-1]._waiting))
        results.append(
            (outputs, state_tensors(state.select([2, 0])), [level.weights for level in state.levels])
        )
    close(results[1], results[0])
    assert max(waiting) == 4 and waiting[-1]
    layer.backend = "reference"
    close(layer(x, state)[0], layer(x, state.detach())[0])


@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "bf16 weights"])
@torch.no_grad()
def test_waiting_tokens_are_learned_in_float32(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    layer, x, states = continuum().to(dtype), noise(ROWS, 7, DIM).to(dtype), []
    for layer.backend in ("reference", "auto"):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            state = None
            for token in x.split(1, 1):
                y, state = layer(token, state)
            states.append(state_tensors(state.levels[0]))
        assert y.dtype == dtype
    assert state.levels[0]._waiting
    torch.testing.assert_close(states[1], states[0])


def test_tokens_decoded_without_gradient_get_none_later():
    layer = continuum()
    state = layer(noise(1, 4, DIM))[1]
    with torch.no_grad():
        state = layer(noise(1, 1, DIM), state)[1]
    assert not any(total.requires_grad for level in state.select([0]).levels for total in level._pending)


def test_a_second_derivative_is_refused():
    layer = continuum()
    layer.backend = "chunked"
    loss = layer(noise(ROWS, 29, DIM))[0].square().sum()
    (gradient,) = torch.autograd.grad(loss, layer.levels[-1].up, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.square().sum().backward()
