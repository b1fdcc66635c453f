"""A NaN or an infinity reaches only the outputs that depend on it, on every backend."""

import pytest
import torch
from helpers import HOPES, VARIANTS, make_model

import fastweights as fw
from fastweights.memories import MEMORIES

TIME, BAD, NEXT_DOCUMENT = 30, 13, 22
RESET = (torch.arange(TIME) == NEXT_DOCUMENT).expand(2, -1)


def spoiled_times(y):
    return (~y.flatten(1).isfinite().all(1)).nonzero().flatten().tolist()


@pytest.mark.parametrize("name", ["q", "k", "v", "lr", "log_momentum", "log_retention"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(("rule", "depth"), [("delta", 1), ("minibatch", 2)])
def test_the_chunked_scan_spoils_what_the_reference_does(name, value, rule, depth):
    q, k, v = torch.randn(3, 2, TIME, 2, 4) / 2
    lr, momentum, retention = torch.rand(3, 2, TIME, 2)
    call = dict(q=q, k=k, v=v, lr=lr / 20, log_momentum=momentum.log(), log_retention=-retention / 9)
    call[name][0, BAD, 1] = value
    call |= dict(state=fw.ops.MemoryState.initial(list(torch.randn(depth, 2, 2, 4, 4) / 4)), rule=rule)
    for flags in ({}, dict(reset=RESET, mask=(torch.arange(TIME) % 5 > 0).expand(2, -1))):
        (y, state), (expected, end) = (
            fw.ops.memory_scan(**call, **flags, chunk_size=8, backend=backend)
            for backend in ("chunked", "reference")
        )
        assert spoiled_times(y[0]) == spoiled_times(expected[0]) and spoiled_times(y[0])[0] == BAD
        torch.testing.assert_close(y[expected.isfinite()], expected[expected.isfinite()])
        assert spoiled_times(state.weights[-1][0]) == spoiled_times(end.weights[-1][0])


def check_causal(run, width):
    x = torch.randn(2, TIME, width)
    with torch.no_grad():
        clean = run(x)
        x[0, BAD, 0] = torch.nan
        y = run(x)
    assert y[0, BAD].isnan().all()
    y[0, BAD:NEXT_DOCUMENT] = clean[0, BAD:NEXT_DOCUMENT]
    torch.testing.assert_close(y, clean)


@pytest.mark.parametrize("name", MEMORIES)
def test_a_shipped_memory_spoils_no_earlier_token_and_no_other_document(name):
    layer = MEMORIES[name](16, 2, chunk_size=8, backend="chunked")
    check_causal(lambda x: layer(x, reset=RESET)[0], 16)


@pytest.mark.parametrize("variant", VARIANTS + HOPES)
def test_nor_does_a_model(variant):
    model = make_model(variant=variant, chunk_size=8, error_memory_size=8, memory_backend="chunked")
    check_causal(lambda x: model(inputs_embeds=x, position_ids=(~RESET).long()).logits, 16)


@pytest.mark.parametrize("split", [0, BAD + 2])
def test_attention_recovers_once_the_token_has_left_its_window(split):
    layer, x = fw.layers.WindowAttention(8, 2, window_size=5), torch.randn(1, TIME, 8)
    x[0, BAD] = torch.nan
    first, state = layer(x[:, :split])
    assert spoiled_times(torch.cat([first, layer(x[:, split:], state)[0]], 1)[0]) == list(range(BAD, BAD + 5))
