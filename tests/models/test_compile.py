"""The layers compile to one graph, and a decoding step never waits for the device."""

from contextlib import nullcontext

import pytest
import torch
from helpers import HOPES, VARIANTS, make_model, perturb, state_tensors

import fastweights as fw
from fastweights.models.blocks import Call

LAYERS = {
    "memory": lambda: fw.NeuralMemory(16, heads=2, chunk_size=4),
    "linear memory": lambda: fw.NeuralMemory(16, heads=2, depth=1, chunk_size=4, rule="minibatch"),
    "self-modifying": lambda: fw.layers.SelfModifyingMemory(16, heads=2, chunk_size=16),
    "continuum": lambda: fw.layers.ContinuumMemory(16, periods=[8, 16], form="nested"),
    "attention": lambda: fw.layers.WindowAttention(16, heads=2, window_size=8),
}


def stream(layer, x, prefix, mask, reset):
    """A prompt, a piece with padding and resets, and one token."""
    first, state = layer(x[:, :9], **prefix)
    second, state = layer(x[:, 9:-1], state, mask, reset, **prefix)
    last, state = layer(x[:, -1:], state, **prefix)
    return torch.cat([first, second, last], 1), state_tensors(state)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_a_layer_compiles_without_a_graph_break(name):
    torch.compiler.reset()
    layer = perturb(LAYERS[name]()).double()
    x, tokens = (torch.randn(*shape, 16).double().requires_grad_() for shape in [(2, 23), (3,)])
    prefix = {} if name == "continuum" else dict(prefix=tokens)
    # Hope's layers loop over chunks, and with resets the number of those depends on the data.
    resets = None if name in ("self-modifying", "continuum") else torch.rand(2, 13) < 0.15
    flags = torch.rand(2, 13) < 0.8, resets
    # This backend traces both passes as the default does, and needs no C++ compiler.
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    results = []
    for module in (compiled, layer):
        y, state = stream(module, x, prefix, *flags)
        results.append(
            [y, state, torch.autograd.grad(y.square().sum(), [x, *prefix.values(), *layer.parameters()])]
        )
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("variant", VARIANTS + HOPES)
@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_no_block_reads_a_value_while_decoding(variant, padded, monkeypatch):
    """A tensor on the meta device has no values, so whatever would wait for a GPU raises."""
    model = make_model(variant=variant)
    cache = model(torch.zeros(2, 11, dtype=torch.long)).cache.to("meta")
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It refuses that device.
    x = torch.empty(2, 1, 16, device="meta")
    mask = torch.empty(2, 1, dtype=torch.bool, device="meta") if padded else None
    for block, state in zip(model.to("meta").layers, cache._content.blocks, strict=True):
        x = block(x, state, x, Call(mask, None, False, "auto"))[0]
    assert x.shape == (2, 1, 16)
    with pytest.raises(RuntimeError, match="meta"):
        bool(x.any())
