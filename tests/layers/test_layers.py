"""The layers against plain statements of what they compute, and their switches."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import perturb, state_tensors
from hypothesis import given
from hypothesis import strategies as st

import fastweights as fw
from fastweights.layers import WindowAttention
from fastweights.layers.convolution import CausalConvolution
from fastweights.layers.norm import normalize
from fastweights.layers.rotary import rotate


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def make_memory(**options):
    torch.manual_seed(0)
    return perturb(fw.NeuralMemory(8, heads=2, chunk_size=4, **options)).double()


def inputs(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def visible_tokens(mask, reset, t):
    """The real tokens of t's document up to t, latest first."""
    seen = []
    for j in range(t, -1, -1):
        if mask[j]:
            seen.append(j)
            if reset[j]:
                break
    return seen


def attention_by_token(layer, x, context, prefix, mask, reset):
    def heads(vectors):
        return vectors.view(-1, layer.heads, layer.dim // layer.heads)

    y = torch.zeros_like(x)
    for t in mask.nonzero()[:, 0].tolist():
        seen = visible_tokens(mask, reset, t)[: layer.window_size]
        sources = [x[seen]] if context is None else [x[seen], context[seen]]
        k, v = map(heads, layer.key_value(torch.cat([*sources, prefix])).chunk(2, -1))
        lags = torch.arange(len(seen)).repeat(len(sources))
        rotated, persistent = rotate(k[None, : len(lags)], -lags)[0], k[len(lags) :].clone()
        persistent[..., : k.shape[-1] // 2] = 0
        scores = (heads(layer.query(x[t])) * torch.cat([rotated, persistent])).sum(-1) / k.shape[-1] ** 0.5
        y[t] = layer.output((scores.softmax(0)[..., None] * v).sum(0).flatten())
    return y


@given(
    seed=st.integers(0, 2**16),
    sizes=st.lists(st.integers(1, 14), min_size=1, max_size=3),
    window=st.sampled_from([1, 2, 5, 16, None]),
    persistent=st.integers(0, 2),
    ragged=st.booleans(),
    with_context=st.booleans(),
)
def test_attention_equals_a_loop_over_tokens(seed, sizes, window, persistent, ragged, with_context):
    torch.manual_seed(seed)
    layer, time = WindowAttention(16, 2, window).double(), sum(sizes)
    x, context, prefix = inputs(2, time, 16), inputs(2, time, 16), inputs(persistent, 16)
    mask, reset = torch.rand(2, time) >= 0.3 * ragged, torch.rand(2, time) < 0.1 * ragged
    state, pieces = None, []
    for piece, companions, *flags in zip(
        *(t.split(sizes, 1) for t in (x, context, mask, reset)), strict=True
    ):
        y, state = layer(
            piece, state, *flags * ragged, prefix=prefix, context=companions if with_context else None
        )
        pieces.append(y)
    for row, y in enumerate(torch.cat(pieces, 1)):
        close(
            y,
            attention_by_token(
                layer, x[row], context[row] if with_context else None, prefix, mask[row], reset[row]
            ),
        )


def test_rotary_positions_turn_each_pair_at_its_own_frequency():
    x = torch.tensor([1.0, 1, 0, 0, 5, 6, 7, 8]).view(1, 1, 1, 8)
    angles = torch.tensor([3.0, 0.03])
    torch.testing.assert_close(
        rotate(x, torch.tensor([3]))[0, 0, 0], torch.cat([angles.cos(), angles.sin(), x[0, 0, 0, 4:]])
    )


def test_window_attention_builds_nothing_quadratic(monkeypatch):
    attend, scores = F.scaled_dot_product_attention, []

    def counting(q, k, *args, **kwargs):
        scores.append(len(q) * q.shape[2] * k.shape[2])
        return attend(q, k, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", counting)
    WindowAttention(8, 2, 16)(torch.randn(1, 4096, 8))
    assert scores == [4096 * 2 * 16]


@given(seed=st.integers(0, 2**16), size=st.integers(2, 8), time=st.integers(1, 12))
def test_convolution_and_its_gradients_equal_a_loop_over_tokens(seed, size, time):
    torch.manual_seed(seed)
    layer, x = CausalConvolution(3, size).double(), inputs(1, time, 3).requires_grad_()
    mask, reset = torch.rand(time) < 0.8, torch.rand(time) < 0.2
    mask[0] = True
    y = layer(x, None, mask[None], (reset & mask)[None])[0][0, mask]
    seen = [visible_tokens(mask, reset, t)[:size] for t in range(time) if mask[t]]
    expected = torch.stack([(x[0, tokens] * layer.weight[: len(tokens)]).sum(0) for tokens in seen])
    close(y, expected)
    close(*(torch.autograd.grad(out.square().sum(), [x, layer.weight]) for out in (y, expected)))


def test_normalize_and_its_gradient():
    x = inputs(3, 5).requires_grad_()
    torch.testing.assert_close(normalize(x, 5**0.5), F.rms_norm(x, [5], eps=1e-6))
    assert torch.autograd.gradcheck(lambda x: normalize(x, 2.0), x)


@pytest.mark.parametrize("rule", ["minibatch", "delta"])
def test_memory_layer_is_the_same_on_both_backends_and_across_its_pieces(rule):
    x, mask, reset = inputs(2, 150, 8), torch.rand(2, 150) < 0.8, torch.rand(2, 150) < 0.02
    x[~mask] = torch.nan
    results = []
    for backend in ("reference", "chunked"):
        layer = make_memory(rule=rule, backend=backend)
        y, state, trace = layer(x, None, mask, reset, prefix=x[mask][:3], return_trace=True)
        gradients = torch.autograd.grad(y.square().sum(), list(layer.parameters()))
        results.append((y, state_tensors(state), state_tensors(trace), gradients))
    close(*results)
    assert not y[~mask].any()

    state, steps = None, []
    for t in range(150):
        step, state = layer(x[:, t, None], state, mask[:, t, None], reset[:, t, None], prefix=x[mask][:3])
        steps.append(step)
    close(torch.cat(steps, 1), y)


def test_an_empty_piece_changes_nothing():
    for layer in (make_memory(), WindowAttention(8, 2, 4).double()):
        _, state = layer(inputs(2, 5, 8))
        y, after = layer(inputs(2, 0, 8), state)
        assert y.shape == (2, 0, 8)
        close(state_tensors(after), state_tensors(state))


def test_switching_momentum_and_decay_off():
    x = inputs(1, 20, 8)
    for momentum, decay in [(True, True), (False, True), (True, False)]:
        trace = make_memory(momentum=momentum, decay=decay)(x, return_trace=True)[2]
        assert (trace.momentum.any(), trace.forgetting.any()) == (momentum, decay)


@pytest.mark.parametrize(("convolution_size", "reach"), [(0, 1), (2, 2), (4, 4)])
def test_without_writes_a_token_reaches_only_as_far_as_the_convolution(convolution_size, reach):
    layer, x = make_memory(writes=False, convolution_size=convolution_size), inputs(1, 12, 8).repeat(2, 1, 1)
    x[1, 0] += 1
    y, state = layer(x)
    assert ((y[0] - y[1]).abs().amax(-1) > 1e-12).tolist() == [t < reach for t in range(12)]
    close(state.memory.weights, state.memory.initial_weights)


def test_writes_disabled_freezes_a_running_memory_and_then_lets_go():
    layer, x = make_memory(), inputs(1, 9, 8)
    _, before = layer(x)
    with pytest.raises(KeyError), fw.writes_disabled(layer):
        close(layer(x, before)[1].memory.weights, before.memory.weights)
        raise KeyError
    assert not torch.allclose(layer(x, before)[1].memory.weights[-1], before.memory.weights[-1])


def test_every_document_starts_from_the_written_prefix():
    layer, prefix = make_memory(), inputs(3, 8)
    written = layer(prefix[None])[1].memory.weights
    close(layer(inputs(1, 5, 8), prefix=prefix)[1].memory.initial_weights, written)


def test_surprise_falls_on_a_repeat_and_rises_on_news():
    phrase = torch.randn(1, 8, 64)
    x = torch.cat([phrase.repeat(1, 30, 1), torch.randn(1, 8, 64)], 1)
    surprise = fw.NeuralMemory(64, heads=2)(x, return_trace=True)[2].surprise.view(31, -1).mean(1)
    assert surprise[29] < 0.25 * min(surprise[0], surprise[30])


def test_mistakes_name_their_cause():
    with pytest.raises(ValueError, match="width 10 does not divide into 4 heads; use a multiple of 4"):
        fw.NeuralMemory(10, heads=4)
    layer, x = make_memory(), inputs(2, 5, 8)
    with pytest.raises(ValueError, match=r"must be \[batch, time, 8\]"):
        layer(x[0])
    for other in (make_memory(depth=3), make_memory(rule="minibatch"), WindowAttention(8, 2, 4).double()):
        with pytest.raises(ValueError, match="the state is from another model"):
            layer(x, other(x)[1])
    for each in (layer, other):
        with pytest.raises(ValueError, match="the state has 1 rows but the input has 2"):
            each(x, each(x[:1])[1])


def test_layers_do_not_import_transformers():
    program = "import sys, fastweights as fw; fw.NeuralMemory(8); sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("kind", [fw.NeuralMemory, fw.layers.SelfModifyingMemory])
@torch.no_grad()
def test_separate_keys_and_values_are_projected_in_the_inputs_place(kind):
    layer = perturb(kind(8, heads=2, chunk_size=4, backend="chunked")).double()
    (x, keys, values), mask = inputs(3, 2, 9, 8), torch.rand(2, 9) < 0.8
    projections = zip((x, keys, values), layer.qkv.weight.chunk(3), strict=True)
    by_hand = torch.cat([part @ weight.T for part, weight in projections], -1)
    with layer.qkv.register_forward_hook(lambda *_: by_hand * mask[..., None]):
        expected = layer(x, mask=mask)[0]
    assert torch.equal(layer(x, values=(x > 0).long())[0], layer(x, values=(x > 0).double())[0])

    keys[~mask] = values[~mask] = torch.nan
    state, outputs = None, []
    for piece, real, k, v in zip(*(t.split([5, 1, 3], 1) for t in (x, mask, keys, values)), strict=True):
        y, state = layer(piece, state, real, keys=k, values=v)
        outputs.append(y)
    close(torch.cat(outputs, 1), expected)
    with pytest.raises(ValueError, match="values must have the input's shape"):
        layer(x, values=values[..., :3])


@torch.no_grad()
def test_a_decoded_token_takes_a_separate_value():
    layer, (x, values) = fw.NeuralMemory(32, heads=2), torch.randn(2, 1, 6, 32)
    state = layer(x[:, :5], values=values[:, :5])[1]
    last = layer(x[:, 5:], state, values=values[:, 5:])[0]
    torch.testing.assert_close(last, layer(x, values=values)[0][:, 5:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("size", "depth", "expansion"), [(16, 2, 2), (5, 3, 3), (8, 4, 4)])
@torch.no_grad()
def test_a_memory_that_starts_empty_recalls_nothing_once_its_parameters_have_decayed(size, depth, expansion):
    layer = fw.NeuralMemory(size, 1, depth, expansion, starts_empty=True).double()
    for weight in layer.initial_weights:
        weight.zero_()
    queries = inputs(1, 7, 1, size)
    close(fw.ops.memory_read(queries, layer(inputs(1, 0, size))[1].memory), 0 * queries)


@torch.no_grad()
def test_a_memory_that_starts_empty_holds_more_pairs():
    keys, values = normalize(torch.randn(2, 8, 16, 1, 16))
    recalled = []
    for starts_empty in (False, True):
        state = fw.NeuralMemory(16, 1, starts_empty=starts_empty)(torch.randn(8, 0, 16))[1].memory
        _, state = fw.ops.memory_scan(keys, keys, values, state, lr=torch.full((8, 16, 1), 0.2), rule="delta")
        scores = fw.ops.memory_read(keys, state)[:, :, 0] @ values[:, :, 0].mT
        recalled.append((scores.argmax(2) == torch.arange(16)).float().mean())
    assert recalled[0] < 0.3 and recalled[1] > 0.8


@pytest.mark.parametrize("other", [dict(depth=1), dict(expansion=1), dict(rule="minibatch")], ids=str)
def test_a_memory_that_cannot_start_empty_says_so(other):
    with pytest.raises(ValueError, match="can start empty"):
        fw.NeuralMemory(8, starts_empty=True, **other)
