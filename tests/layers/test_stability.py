"""The default memory stays finite on the inputs that break the paper's rule, and never stops learning."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import HOPES, LONG_TESTS, make_config, state_tensors
from torch import nn

import fastweights as fw
from fastweights.layers.gates import MAX_MOMENTUM
from fastweights.models.presets import build
from fastweights.ops import MemoryState, memory_read, memory_scan

LONG, DIM = 65_536, 32
DTYPES = [torch.float32, torch.bfloat16]


def hard_inputs(time):
    """One row each: one token, a repeated phrase, zeros, noise times 1000, and two opposed tokens in turn."""
    token, phrase, steps = torch.randn(DIM), torch.randn(7, DIM), torch.arange(time)
    swinging = 30 * token * (-1.0) ** steps[:, None]
    return torch.stack(
        [
            token.expand(time, -1),
            phrase[steps % 7],
            torch.zeros(time, DIM),
            1000 * torch.randn(time, DIM),
            swinging,
        ]
    )


def assert_bounded(y, state):
    assert y.isfinite().all()
    # Slow divergence is still finite at 64K tokens, so the weights must also stay small.
    assert all(w.abs().max() < 50 for w in (*state.weights, *state.momentum))


def train(module, loss, steps):
    optimizer, losses = torch.optim.AdamW(module.parameters(), 1e-2), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]


@pytest.fixture(scope="module", params=["untrained", "trained"])
def layer(request):
    torch.manual_seed(0)
    layer = fw.NeuralMemory(DIM, heads=2)

    def copying_loss():
        x = torch.randn(8, 8, DIM).repeat(1, 6, 1)
        return F.mse_loss(layer(x[:, :-1])[0], x[:, 1:])

    if request.param == "trained":
        train(layer, copying_loss, 150)
    return layer


@pytest.mark.parametrize("dtype", DTYPES)
def test_layer_stays_bounded(layer, dtype):
    with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        y, state = layer(hard_inputs(LONG))
    assert_bounded(y, state.memory)


@pytest.mark.parametrize("dtype", DTYPES)
def test_layer_stays_bounded_when_its_gates_swing(layer, dtype):
    layer = copy.deepcopy(layer)
    for gate in (layer.gates.strength, layer.gates.momentum):
        gate.register_forward_hook(lambda gate, inputs, logits: 20 * torch.randn_like(logits).sign())
    with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        y, state, trace = layer(hard_inputs(LONG)[:2], return_trace=True)
    assert_bounded(y, state.memory)
    assert trace.strength.diff(dim=1).abs().mean() > 0.4 and trace.momentum.diff(dim=1).abs().mean() > 0.3


def test_gradients_stay_finite(layer):
    x = hard_inputs(2048).requires_grad_()
    gradients = torch.autograd.grad(layer(x)[0].square().mean(), [x, *layer.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("variant", ["mac", "mag", "mal", "lmm", *HOPES])
@pytest.mark.parametrize("trained", [False, True], ids=["untrained", "trained"])
@pytest.mark.slow
def test_models_stay_finite(variant, trained):
    sizes = dict(vocab_size=32, hidden_size=DIM, num_hidden_layers=1, num_attention_heads=1, window_size=64)
    model = build(make_config(sizes | dict(chunk_size=64), variant=variant))
    # Over 64K tokens, full attention takes minutes, and MAC and Hope a minute and a half between them.
    time = LONG if LONG_TESTS else {"attention": 4096, "mac": 8192, "hope": 8192}.get(variant, LONG)

    def copying_loss():
        ids = torch.randint(32, (4, 8)).repeat(1, 10)
        return model(ids, labels=ids).loss

    if trained:
        train(model, copying_loss, 250 if variant == "attention" else 60)
    for dtype in DTYPES:
        cache = None
        with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            for piece in hard_inputs(time).split(2048, 1):
                output = model(inputs_embeds=piece, cache=cache)
                cache = output.cache
                assert output.logits.isfinite().all()
        assert all(x.isfinite().all() for x in state_tensors(cache._content))


def worst_gates(rule, bounded):
    """Similar keys at the layer's largest rate, under momentum that is steady, alternating or random."""
    time, layer = LONG if bounded else 2048, fw.NeuralMemory(16, heads=1, rule=rule)
    steps = torch.arange(time)
    keys = torch.stack([torch.randn(period, 16)[steps % period] for period in (1, 2, 7)], 1)
    k = F.normalize(keys + torch.randn(16), dim=-1).expand(4, -1, -1, -1)
    v = F.normalize(torch.randn(time, 3, 16), dim=-1).expand_as(k)
    high = torch.stack([steps >= 0, steps % 2 == 0, steps % 8 > 0, torch.rand(time) < 0.5])
    momentum = (MAX_MOMENTUM * high)[..., None].expand(-1, -1, 3)
    lr = torch.full_like(momentum, layer.gates.max_lr if bounded else 1.0)
    state = MemoryState.initial([w.detach().expand(4, 3, -1, -1) for w in layer.initial_weights])
    return memory_scan(k, k, v, state, lr=lr, log_momentum=momentum.log(), rule=rule)


@pytest.mark.parametrize("rule", ["delta", "minibatch"])
def test_the_largest_gates_that_the_layer_allows_are_stable(rule):
    assert_bounded(*worst_gates(rule, bounded=True))


def test_the_papers_unbounded_rule_is_not():
    assert not worst_gates("minibatch", bounded=False)[0].isfinite().all()


def error_on_new_pairs(state, decay_to):
    k, v = F.normalize(torch.randn(2, 1, 4, 1, 16), dim=-1)
    repeated_k, repeated_v = k.repeat(1, 32, 1, 1), v.repeat(1, 32, 1, 1)
    lr = torch.full((1, 128, 1), 0.5)
    _, state = memory_scan(repeated_k, repeated_k, repeated_v, state, lr=lr, rule="delta", decay_to=decay_to)
    return F.mse_loss(memory_read(k, state), v) / F.mse_loss(k, v)


@pytest.mark.parametrize(("time", "retention"), [(1_000_000, 0.999), (64, 0.0)], ids=["idle", "wiped"])
@pytest.mark.parametrize("decay_to", ["initial", "zero"])
def test_only_a_memory_that_decays_to_its_initial_weights_still_learns(time, retention, decay_to):
    state = MemoryState.initial([w.detach()[None] for w in fw.NeuralMemory(16, heads=1).initial_weights])
    # The paper's memory is dead long before a million tokens.
    time = time if decay_to == "initial" else min(time, 16_384)
    x, gate = F.normalize(torch.randn(1, time, 1, 16), dim=-1), torch.ones(1, time, 1)
    _, state = memory_scan(
        x, x, x, state, lr=0 * gate, log_retention=(retention * gate).log(), rule="delta", decay_to=decay_to
    )
    error = error_on_new_pairs(state, decay_to)
    assert error < 0.01 if decay_to == "initial" else error > 0.99


def test_closed_gates_leave_the_weights_bit_for_bit():
    layer = fw.NeuralMemory(DIM, heads=2)
    with torch.no_grad():
        _, state = layer(torch.randn(1, 100, DIM))
        layer.gates.strength.bias.fill_(-10)
        _, settled = layer(torch.randn(1, 100, DIM), state)
        _, later = layer(torch.randn(1, 10_000, DIM), settled)
    torch.testing.assert_close(later.memory.weights, settled.memory.weights, rtol=0, atol=0)


HOPE_LAYERS = {
    "self-modifying": lambda: fw.layers.SelfModifyingMemory(DIM, heads=1),
    "continuum": lambda: fw.layers.ContinuumMemory(DIM, 2 * DIM),
}


@pytest.mark.parametrize("kind", HOPE_LAYERS)
def test_hopes_layers_stay_bounded_when_their_gates_swing(kind):
    layer = HOPE_LAYERS[kind]()
    if kind == "continuum":
        nn.init.constant_(layer.retention_bias, 20)
        for level in layer.levels:
            level.rate.register_forward_hook(lambda _, __, logits: 20 * torch.randn_like(logits).sign())
    else:
        layer.gates.register_forward_hook(lambda _, __, out: (100 * torch.randn_like(out[0]), out[1]))
    with torch.no_grad():
        y, state = layer(hard_inputs(LONG)[:2])
    assert y.isfinite().all()
    assert all(x.abs().max() < 50 for x in state_tensors(state) if x.is_floating_point())


@pytest.mark.parametrize("wiped", [False, True], ids=["idle", "wiped"])
@pytest.mark.parametrize("kind", HOPE_LAYERS)
@torch.no_grad()
def test_hopes_layers_learn_as_well_as_new_ones_after_forgetting_everything(kind, wiped):
    layer, phrase = HOPE_LAYERS[kind](), torch.randn(1, 8, DIM).repeat(1, 128, 1)
    before = copy.deepcopy(layer)
    if wiped and kind == "continuum":
        before.retention_bias.fill_(-torch.inf)
    elif wiped:
        before.gate_bias[:, 1] = 1e4
    _, state = before(torch.randn(1, 512, DIM))
    for _ in range(0 if wiped else 256 if LONG_TESTS else 4):
        _, state = before(torch.zeros(1, 4096, DIM), state)

    def progress(state):
        if kind == "continuum":
            return F.cosine_similarity(layer(phrase, state)[0][0, -9:-1], phrase[0, -8:]).mean()
        surprise = layer(phrase, state, return_trace=True)[2].surprise
        return 1 - surprise[0, -8:].mean() / surprise[0, :8].mean()

    assert progress(state) > 0.9 * progress(None) > 0.45
