"""Hope's two layers: the chunked forms against their references, and the references against the paper."""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import perturb, state_tensors
from hypothesis import given, settings
from hypothesis import strategies as st

import fastweights as fw
from fastweights.layers import ContinuumMemory, SelfModifyingMemory
from fastweights.layers.gates import write_strength
from fastweights.layers.neural_memory import join_traces
from fastweights.layers.norm import normalize
from fastweights.layers.self_modifying import main_write, write_token
from fastweights.ops import MemoryState, memory_read

DIM = 8
OBJECTIVES = ["dot_product", "squared_error"]  # equations 92 and 93
FORMS = ["sequential", "nested", "independent"]


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def noise(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def continuum(periods=(2, 4, 8), **options):
    return perturb(ContinuumMemory(DIM, 6, periods, **options)).double()


def self_modifying(**options):
    return perturb(SelfModifyingMemory(DIM, heads=2, **{"chunk_size": 4, **options})).double()


def gate(x):
    """Closed for most tokens, and so for some whole periods."""
    return (x[..., 0] - 0.5).relu().tanh()


def assert_backends_agree(layer, sizes, backend="chunked", gated=False):
    """Outputs, last state and gradients, on a stream in pieces with padding and documents."""
    x = noise(3, sum(sizes), DIM).requires_grad_()
    mask, reset = torch.rand(x.shape[:2]) < 0.8, torch.rand(x.shape[:2]) < 0.06
    results = []
    for layer.backend in ("reference", backend):
        state, outputs = None, []
        for piece, real, first in zip(*(t.split(sizes, 1) for t in (x, mask, reset)), strict=True):
            y, state = layer(piece, state, real, first, **{"strength": gate(piece)} if gated else {})
            outputs.append(y)
        found, generator = [*outputs, *state_tensors(state)], torch.Generator().manual_seed(1)
        loss = sum((t * torch.randn(t.shape, generator=generator)).sum() for t in found)
        results.append((found, torch.autograd.grad(loss, [x, *layer.parameters()], materialize_grads=True)))
    close(results[1], results[0])


STREAMS = dict(seed=st.integers(0, 2**16), sizes=st.lists(st.integers(1, 14), min_size=1, max_size=3))


@settings(max_examples=30)
@given(
    **STREAMS,
    form=st.sampled_from(FORMS),
    periods=st.sampled_from([(1,), (5,), (1, 3), (2, 4, 12)]),
    writes=st.sampled_from([True, True, False]),
)
@pytest.mark.parametrize("gated", [False, True])
def test_the_chunked_continuum_equals_its_reference(gated, seed, sizes, **options):
    torch.manual_seed(seed)
    assert_backends_agree(continuum(**options), sizes, gated=gated)


@settings(max_examples=12)
@given(**STREAMS, form=st.sampled_from(FORMS), frozen=st.booleans())
@torch.no_grad()
def test_the_levels_trace_is_the_references_however_the_stream_is_cut(seed, sizes, form, frozen):
    torch.manual_seed(seed)
    layer, sizes = continuum(form=form, target_size=3, backend="reference"), [*sizes, 1, 0]
    layer.levels[1].writes = not frozen
    x, labels = noise(3, sum(sizes), DIM), F.one_hot(torch.randint(3, (3, sum(sizes))), 3)
    mask, reset = torch.rand(x.shape[:2]) < 0.8, torch.rand(x.shape[:2]) < 0.06
    y, _, whole = layer(x, None, mask, reset, target=labels, return_trace=True)
    layer.backend, state, traces = "chunked", None, []
    for piece, real, first, target in zip(
        *(t.split(sizes, 1) for t in (x, mask, reset, labels)), strict=True
    ):
        _, state, trace = layer(piece, state, real, first, target=target, return_trace=True)
        traces.append(trace)
    close(vars(join_traces(traces)), vars(whole))
    close([whole.output.sum(2), layer(x, None, mask, reset, target=labels)[0]], [y, y])
    assert not any(field[~mask].any() for field in vars(whole).values())
    assert whole.surprise[mask].all() and (whole.lr[..., 1] == 0)[mask].sum() == frozen * mask.sum()


def test_a_levels_surprise_is_its_loss_under_the_weights_of_the_tokens_period():
    layer, x, target = continuum((3,), target_size=5, backend="chunked"), noise(1, 8, DIM), noise(1, 8, 5)
    keys, values = layer.levels[0].norm(x[0]), layer.target(normalize(target[0], 5**0.5))
    surprise = layer(x, target=target, return_trace=True)[2].surprise
    for t in range(1, 8):
        up, down = layer(x[:, :t], target=target[:, :t])[1].levels[0].weights
        close(surprise[0, t, 0], (F.silu(keys[t - 1] @ up) @ down - values[t]).square().sum() / 2)


@torch.no_grad()
def test_an_untrained_continuum_learns_labels_as_it_reads_whole_or_token_by_token():
    layer, labels = ContinuumMemory(32, periods=(4, 16), target_size=3), torch.randint(3, (1, 200))
    x, target = torch.randn(3, 32)[labels] + 0.5 * torch.randn(1, 200, 32), F.one_hot(labels.roll(1, 1))
    whole, (first, state) = layer(x, target=target)[0], layer(x[:, :180], target=target[:, :180])
    for t in range(180, 200):
        y, state = layer(x[:, t, None], state, target=target[:, t, None])
        first = torch.cat([first, y], 1)
    torch.testing.assert_close(first, whole, rtol=1e-4, atol=1e-4)
    with fw.writes_disabled(layer):
        frozen = layer(x, target=target)[0]
    on, off = (((y @ layer.target.weight).argmax(-1) == labels)[:, 100:].sum() for y in (whole, frozen))
    assert on > 95 and off < 75
    with pytest.raises(ValueError, match=r"target must have the shape \[1, 200, 3\]"):
        layer(x)


@torch.no_grad()
def test_a_model_gives_the_trace_of_each_continuum():
    sizes = dict(hidden_size=16, num_hidden_layers=3, num_attention_heads=1, chunk_size=2)
    model = fw.TitansForCausalLM(fw.TitansConfig(layer_pattern="lmm,hope,hope-attention", **sizes))
    model.memory_backend, ids = "chunked", torch.randint(257, (2, 9))
    output = model(ids, output_traces="levels")
    assert [trace.output.shape for trace in output.traces] == [(2, 9, 3, 16)] * 2
    torch.testing.assert_close(output.logits, model(ids).logits)
    with pytest.raises(ValueError, match="output_traces must be"):
        model(ids, output_traces="level")


@pytest.mark.parametrize("backend", ["reference", "chunked"])
@torch.no_grad()
def test_a_closed_gate_makes_the_continuum_neither_learn_nor_forget(backend):
    layer, x, filler = continuum(backend=backend), noise(2, 8, DIM), noise(2, 40, DIM)
    _, taught = layer(x, strength=torch.ones(2, 8))
    close(state_tensors(taught), state_tensors(layer(x)[1]))
    _, later = layer(filler, taught, strength=torch.tensor([[0.0], [0.5]]).expand(2, 40))
    for mlp, before, after in zip(layer.levels, taught.levels, later.levels, strict=True):
        assert not torch.equal(before.weights[0][0], mlp.up)
        close(after.weights[0][0], before.weights[0][0])
        assert not torch.allclose(after.weights[0][1], before.weights[0][1])
    with pytest.raises(ValueError, match=r"strength must be \[2, 8\]"):
        layer(x, strength=torch.ones(8))


@settings(max_examples=30)
@given(
    **STREAMS,
    depth=st.integers(2, 3),
    chunk_size=st.sampled_from([1, 4, 7]),
    projection_chunk_size=st.sampled_from([None, 3, 8]),
    objective=st.sampled_from(OBJECTIVES),
    rate=st.sampled_from([1, 2]),
)
def test_chunked_self_modification_equals_its_reference(seed, sizes, **options):
    torch.manual_seed(seed)
    assert_backends_agree(self_modifying(**options), sizes)


@settings(max_examples=30)
@given(
    **STREAMS,
    chunk_size=st.sampled_from([1, 4, 7]),
    projection_chunk_size=st.sampled_from([None, 3, 8]),
    objective=st.sampled_from(OBJECTIVES),
    rate=st.sampled_from([1, 2]),
    writes=st.sampled_from([True, True, True, False]),
)
@pytest.mark.slow
def test_fused_self_modification_equals_its_reference(seed, sizes, **options):
    torch.manual_seed(seed)
    assert_backends_agree(self_modifying(**options), sizes, "cpu")


@torch.no_grad()
def states_by_token(layer, time):
    states = [layer(noise(1, 0, DIM))[1]]
    for _ in range(time):
        states.append(layer(noise(1, 1, DIM), states[-1])[1])
    return states


def moves(history):
    """The tokens, counted from 1, after which any of the weights differ at all."""
    return [t for t, (a, b) in enumerate(pairwise(history), 1) if not all(map(torch.equal, a, b))]


@pytest.mark.parametrize("backend", ["reference", "chunked"])
@pytest.mark.parametrize("form", FORMS)
def test_each_level_moves_on_its_schedule_and_at_no_other_time(form, backend):
    states = states_by_token(continuum((2, 6, 12), form=form, backend=backend), 25)
    for i, period in enumerate((2, 6, 12)):
        assert moves([state.levels[i].weights for state in states]) == list(range(period, 26, period))
    restarts = moves([state.levels[0]._restart for state in states])
    assert restarts == ([6, 12, 18, 24] if form == "nested" else [])


def test_what_makes_keys_values_and_gates_moves_once_a_chunk():
    states = states_by_token(self_modifying(chunk_size=3, projection_chunk_size=5), 11)
    assert moves([state.memory.weights for state in states]) == list(range(1, 12))
    assert moves([state.memory.anchor for state in states]) == [3, 6, 9]
    for i in range(2):
        assert moves([state._feeders[i].anchor for state in states]) == [5, 10]


@pytest.mark.parametrize("form", ["independent", "nested"])
def test_a_level_follows_equations_71_and_72(form):
    layer, x, target = continuum((3, 6), form=form), noise(1, 15, DIM), noise(1, 15, DIM)
    mlp, values = layer.levels[0], layer.target(normalize(target[0], DIM**0.5))
    keys, retention = mlp.norm(x[0]), 0.999 * layer.retention_bias.sigmoid()
    weights = initial = start = [mlp.up, mlp.down]
    for end in range(3, 16, 3):
        t, (up, down) = torch.arange(max(1, end - 3), end), weights
        lr = mlp.max_lr * mlp.rate(keys[t]).sigmoid()
        loss = (lr * (F.silu(keys[t - 1] @ up) @ down - values[t]).square()).sum() / 2
        gradients = torch.autograd.grad(loss, weights, retain_graph=True)
        steps = [g / (1 + g.square().sum() / (0.1**2 * g.shape[1])).sqrt() for g in gradients]
        weights = [R + retention * (W - R) - step for R, W, step in zip(initial, weights, steps, strict=True)]
        if form == "nested" and end % 6 == 0:
            share = mlp.transfer_bias.sigmoid()
            weights = start = [S + share * (W - S) for S, W in zip(start, weights, strict=True)]
    close([w[0] for w in layer(x, target=target)[1].levels[0].weights], weights)


@torch.no_grad()
def test_self_modification_follows_equations_86_to_88():
    layer, x = perturb(SelfModifyingMemory(DIM, heads=1, chunk_size=3)).double(), noise(1, 9, DIM)
    qkv, _ = layer.convolution(layer.qkv(x), None, None, None)
    _, for_k, for_v = normalize(F.silu(qkv[0]).unflatten(-1, (3, DIM))).unbind(1)
    context = layer.gates(x, None, None, None)[0][0]
    initial = {
        "main": [w[0] for w in layer.initial_weights],
        "k": [w[0] for w in layer.key_value_weights],
        "v": [w[1] for w in layer.key_value_weights],
        "gates": [layer.gate_weights[0]],
    }
    shares = dict(zip(initial, [1, *layer.share_bias.sigmoid()], strict=True))

    def M(weights, x):
        return x @ weights[0] if len(weights) == 1 else x + F.silu(x @ weights[0]) @ weights[1]

    now = {name: list(weights) for name, weights in initial.items()}
    for t in range(9):
        if t % 3 == 0:
            anchor = dict(now)
        k, v = normalize(M(anchor["k"], for_k[t])), normalize(M(anchor["v"], for_v[t]))
        rate, forgetting = M(anchor["gates"], context[t]) + layer.gate_bias[0]
        eta = write_strength(rate)
        alpha = (-eta * F.softplus(forgetting)).exp()
        for name, A in anchor.items():
            own = 4 * torch.tanh(M(A, v) / 4) if name == "gates" else normalize(M(A, v))
            h = k if name == "gates" else F.silu(k @ A[0])
            error = (M([*A[:-1], now[name][-1]], k) - own) / (h @ h).clamp(min=1)
            *hidden, last = torch.func.vjp(partial(M, x=k), A)[1](error)[0]
            steps = zip(initial[name], now[name], [*(g / 3 for g in hidden), last], strict=True)
            now[name] = [R + alpha * (W - R) - shares[name] * eta * g for R, W, g in steps]

    _, state = layer(x)
    key_value, gates = state._feeders
    found = zip(now, (state.memory, key_value, key_value, gates), (0, 0, 1, 0), strict=True)
    close({name: [w[0, head] for w in memory.weights] for name, memory, head in found}, now)


@torch.no_grad()
def test_the_forms_join_their_levels_as_equations_70_and_74_say():
    x = noise(2, 5, DIM)

    def run(mlp, x):
        return F.silu(mlp.norm(x) @ mlp.up) @ mlp.down

    chain, side_by_side = (continuum((2, 4), form=form, writes=False) for form in FORMS[::2])
    first = run(chain.levels[0], x)
    close(chain(x)[0], first + run(chain.levels[1], x + first))
    shares = zip(side_by_side.shares, side_by_side.levels, strict=True)
    close(side_by_side(x)[0], sum(share * run(mlp, x) for share, mlp in shares))


@pytest.mark.parametrize("form", FORMS)
def test_an_untrained_continuum_learns_a_repeated_phrase_in_each_row(form):
    layer, x = ContinuumMemory(32, 64, (8, 32), form=form), torch.randn(2, 8, 32).repeat(1, 32, 1)

    @torch.inference_mode()
    def likeness_to_the_next_token():
        return F.cosine_similarity(layer(x)[0][:, -33:-1], x[:, -32:], dim=-1).mean(1)

    assert (likeness_to_the_next_token() > 0.5).all()
    with fw.writes_disabled(layer):
        assert (likeness_to_the_next_token() < 0.2).all()


def write_own_value(k, v, state, eta, alpha, objective, chunk_size):
    eta, alpha = (torch.full(k.shape[:3], gate, dtype=k.dtype) for gate in (eta, alpha))
    token = main_write(SimpleNamespace(objective=objective, rate=1), k, k, v, (None, eta, alpha.log()), state)
    return write_token(token, state, chunk_size)[0]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_write_is_the_papers_equation(objective):
    """For a matrix that starts at zero, so that decay leads there as in the paper."""
    start, eta, alpha = noise(4, 4), 0.3, 0.9
    zero, W = (torch.zeros(1, 1, 4, 4, dtype=start.dtype),), (start[None, None],)
    state, M = MemoryState(W, zero, W, zero, torch.zeros(1, dtype=torch.long)), start.T
    for k, v in F.normalize(noise(3, 2, 4), dim=-1):
        own = F.normalize(start.T @ v, dim=0)
        gradient = torch.outer(-own if objective == "dot_product" else start.T @ k - own, k)
        M = M @ (alpha * torch.eye(4, dtype=M.dtype) - eta * torch.outer(k, k)) - eta * gradient
        state = write_own_value(k.view(1, 1, 1, 4), v.view(1, 1, 1, 4), state, eta, alpha, objective, 8)
    torch.testing.assert_close(state.weights[0][0, 0], M.T)


@pytest.mark.parametrize(("objective", "settles"), [("dot_product", True), ("squared_error", False)])
def test_a_repeated_pair_settles_only_under_equation_92(objective, settles):
    k, v = torch.eye(4, dtype=torch.float64)[:2].view(2, 1, 1, 1, 4)
    state, reads = MemoryState.initial([noise(1, 1, 4, 4)]), []
    for _ in range(6 * 16):
        state = write_own_value(k, v, state, 0.9, 1.0, objective, 16)
        reads.append(memory_read(k, state))
    swing = (reads[-1] - reads[-17]).norm()
    assert swing < 1e-6 if settles else swing > 0.5


@pytest.mark.parametrize("make", [continuum, self_modifying])
def test_inference_mode_learns_as_training_does(make):
    layer, x = make(), noise(2, 19, DIM)
    expected, _ = layer.train()(x)
    with torch.inference_mode():
        close(layer.eval()(x)[0], expected)
        with fw.writes_disabled(layer):
            assert (layer(x)[0] - expected).abs().max() > 1e-2


@pytest.mark.parametrize("make", [continuum, self_modifying])
def test_a_state_from_another_layer_is_refused(make):
    other = make(periods=(2, 4)) if make is continuum else make(objective="squared_error")
    with pytest.raises(ValueError, match="another"):
        make()(noise(1, 3, DIM), other(noise(1, 3, DIM))[1])


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        *((ContinuumMemory, dict(periods=p), "rising whole") for p in ([], [4, 4], [8, 4])),
        *((ContinuumMemory, dict(periods=p), "a list, each a whole number") for p in ([0], [2.0], 4)),
        (ContinuumMemory, dict(periods=[2, 5], form="nested"), "must divide the next"),
        (ContinuumMemory, dict(form="parallel"), "sequential, nested, independent"),
        (ContinuumMemory, dict(hidden_size=0), "hidden_size is 0"),
        (SelfModifyingMemory, dict(heads=3), "heads"),
        (SelfModifyingMemory, dict(depth=1), "depth is 1; give a whole number from 2"),
        (SelfModifyingMemory, dict(projection_chunk_size=0), "projection_chunk_size is 0"),
        (SelfModifyingMemory, dict(objective="cosine"), "squared_error, dot_product"),
        (SelfModifyingMemory, dict(backend="triton"), "backend is 'triton'"),
    ],
)
def test_invalid_settings_are_refused_when_the_layer_is_built(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(DIM, **options)


@pytest.mark.parametrize("rate", [1, 2])
@torch.no_grad()
def test_only_a_rate_above_one_flips_what_a_key_holds(rate):
    layer = SelfModifyingMemory(16, heads=1, convolution_size=0, rate=rate)
    layer.gate_bias.copy_(torch.tensor([30, -30]))
    layer.initial_weights[0].mul_(4)  # A hidden layer shorter than 1 would shorten the step.
    x, state, surprises = torch.randn(1, 1, 16), None, []
    for _ in range(4):
        _, state, trace = layer(x, state, return_trace=True)
        surprises.append(trace.surprise.item())
    # At 1 the error is gone after one write. At 2 it is reflected, and keeps its size.
    assert surprises[1:] == pytest.approx([(rate - 1) * surprises[0]] * 3, abs=1e-4) and surprises[0] > 0.1
    assert trace.lr.item() == rate
