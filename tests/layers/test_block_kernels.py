"""The CPU kernels for a block's attention, norms and feed-forward network, against plain PyTorch."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fastweights.layers import WindowAttention, functional
from fastweights.layers.norm import RMSNorm
from fastweights.ops import matrices


def with_gradients(y, leaves):
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1), dtype=y.dtype)
    return y, torch.autograd.grad(y, leaves, dy, materialize_grads=True)


def attend(layer, backend, x, cut, prefix, context, mask, reset):
    layer._backend, state, outputs = backend, None, []
    for part in (slice(None, cut), slice(cut, None)):
        given = [None if each is None else each[:, part] for each in (x, mask, reset, context)]
        y, state = layer(given[0], state, *given[1:3], prefix=prefix, context=given[3])
        outputs.append(y)
    leaves = [each for each in (x, prefix, context) if each is not None]
    return with_gradients(torch.cat(outputs, 1), [*leaves, *layer.parameters()])


@settings(max_examples=40)
@given(
    window=st.sampled_from([None, 1, 5, 32, 150]),
    time=st.integers(2, 200),
    cut=st.integers(0, 200),
    persistent=st.sampled_from([0, 3, 16, 17]),
    size=st.sampled_from([16, 48]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_attention_and_its_gradients_equal_pytorchs(window, time, cut, persistent, size, flags):
    torch.manual_seed(time)
    layer, (x, context) = WindowAttention(2 * size, 2, window), 3 * torch.randn(2, 2, time, 2 * size)
    prefix = torch.randn(persistent, 2 * size, requires_grad=True) if persistent else None
    optional = context.requires_grad_(), torch.rand(2, time) < 0.8, torch.rand(2, time) < 0.03
    inputs = (
        x.requires_grad_(),
        cut,
        prefix,
        *(each if on else None for each, on in zip(optional, flags, strict=True)),
    )
    torch.testing.assert_close(
        attend(layer, "cpu", *inputs), attend(layer, "chunked", *inputs), atol=3e-4, rtol=1e-4
    )


def test_attention_takes_the_kernel_and_stays_exact_late_in_a_long_call(monkeypatch):
    layer, x = WindowAttention(16, 1, 8), 3 * torch.randn(1, 50_000, 16)
    exact = deepcopy(layer).double()
    exact._backend = "reference"
    expected = exact(x[:, -100:].double())[0][:, -50:]
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    torch.testing.assert_close(layer(x)[0][:, -50:], expected.float(), atol=2e-5, rtol=0)


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr(functional, "_FEWEST_NUMBERS", 0)
    monkeypatch.setattr(matrices, "_ONEDNN_IS_FASTER", torch.backends.mkldnn.is_available())
    monkeypatch.setattr(matrices, "_FEWEST_MULTIPLICATIONS", 0)
    modules = nn.ModuleList([RMSNorm(48), nn.Linear(48, 64), nn.Linear(32, 48, bias=False)])
    nn.init.normal_(modules[0].weight)
    return modules


def test_the_feed_forward_network_and_its_gradients_equal_pytorchs(network):
    x = torch.randn(3, 50, 96)[..., ::2].requires_grad_()
    x.data[0, 0] = 0

    def run(backend):
        return with_gradients(functional.swiglu_network(*network, x, backend), [x, *network.parameters()])

    torch.testing.assert_close(run("cpu"), run("reference"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("register", ["register_forward_hook", "register_full_backward_hook"])
def test_a_hook_still_sees_its_module(network, register):
    seen = []
    for module in network:
        getattr(module, register)(lambda module, *_: seen.append(module))
    functional.swiglu_network(*network, torch.randn(2, 50, 48, requires_grad=True), "cpu").sum().backward()
    assert set(seen) == set(network)
