"""Dealing tokens into chunks on a device whose values Python does not wait for."""

from contextlib import nullcontext

import pytest
import torch
from helpers import perturb, state_tensors
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from fastweights.layers import NeuralMemory, SelfModifyingMemory
from fastweights.ops import layout
from fastweights.ops.layout import Blocks, first_position

KINDS = [NeuralMemory, SelfModifyingMemory]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_device_does_no_more_arithmetic_than_the_cpu(kind, masked, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It refuses the meta device.

    def arithmetic(device):
        layer = kind(16, 2, chunk_size=8, backend="chunked").to(device)
        x = torch.zeros(2, 16, 16, device=device)
        with FlopCounterMode(display=False) as counter:
            state = layer(x)[1].detach()
            layer(x, state, torch.ones(2, 16, dtype=torch.bool, device=device) if masked else None)
        return counter.get_total_flops()

    assert arithmetic("meta") == arithmetic("cpu") > 0


@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**16),
    kind=st.sampled_from(KINDS),
    calls=st.lists(st.tuples(st.integers(1, 13), st.sampled_from(["", "", "mask", "reset"])), max_size=4),
)
def test_results_are_the_same_when_no_value_is_read(seed, kind, calls):
    torch.manual_seed(seed)
    layer = perturb(kind(8, 2, chunk_size=4, backend="chunked")).double()
    calls = [
        (torch.randn(2, time, 8, dtype=torch.float64), {flag: torch.rand(2, time) < 0.5} if flag else {})
        for time, flag in calls
    ]

    @torch.no_grad()
    def run():
        state, found = None, []
        for x, flags in calls:
            y, state = layer(x, state, **flags)
            found += [y, *state_tensors(state)]
        return found

    expected = run()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "free_to_read", lambda _: False)
        torch.testing.assert_close(run(), expected, rtol=1e-9, atol=1e-9)


def test_a_position_that_was_changed_in_place_is_no_longer_trusted():
    position = first_position(2, torch.device("meta"))
    assert Blocks.deal(position, 8, 4, None, None).filled.shape[1] == 2
    position += 1
    assert Blocks.deal(position, 8, 4, None, None).filled.shape[1] == 3
