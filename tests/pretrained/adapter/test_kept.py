"""Kept pairs: the keys and values that stay beyond the window."""

import pytest
import torch
from adapter_cases import ROWS
from helpers import perturb
from hypothesis import given
from hypothesis import strategies as st
from test_sliding import FAMILIES, cache_bytes, scoring_of
from tiny_models import IDS, tiny
from transformers import AutoModelForCausalLM

import fastweights as fw
from fastweights.layers.head_memory import HeadInputs
from fastweights.ops.fusing import kernels
from fastweights.pretrained import kept, sliding
from fastweights.pretrained.adapter.attach import attach, head_settings, make_branches


def attend_by_the_equations(layer, q, pairs, rotate, window):
    """Key head 1 of one document, `[time, heads, size]`, for each token beyond the first window."""
    worth, outputs, shares = pairs.flatten(1) @ layer.gate[:, 0], [], []
    for t in range(window + 1, len(q)):
        left = sorted(range(1, t - window + 1), key=lambda j: (t - j) / (8 * layer.capacity) - worth[j])
        far = left[: layer.capacity]
        keys = torch.tensor([0, *range(t - window + 1, t + 1), *far])
        distance = (t - keys).clamp(max=max(layer.reach, window)).index_fill(0, keys[:1], window)
        queries = rotate(q[None, t : t + 1, 2:].expand(1, len(keys), -1, -1), distance)[0]
        scores = 0.3 * torch.einsum("khd,kd->kh", queries, pairs[keys, 1])
        weights = (scores + layer.bias * (torch.arange(len(keys)) > window)[:, None]).softmax(0)
        outputs.append(weights.T @ pairs[keys, 3])
        shares.append(weights[0].log())
    return torch.stack(outputs), torch.stack(shares)


@given(
    st.integers(0, 2**16), st.integers(2, 4), st.lists(st.integers(1, 14), min_size=1, max_size=4), st.data()
)
def test_any_split_padding_and_packing_equal_the_equations(seed, window, pieces, data):
    torch.manual_seed(seed)
    capacity, reach, is_plain = (data.draw(x) for x in (st.integers(1, 8), st.integers(1, 20), st.booleans()))
    layer, time = kept.KeptPairs([1], (4, 2, 8), capacity, reach).double(), sum(pieces)
    perturb(layer, 0.5)
    layer.gate.normal_(std=0.05)
    q, pairs = torch.randn(2, 2, time, 4, 8).double()
    mask = torch.rand(2, time) > (0 if is_plain else 0.2)
    reset = mask & (torch.rand(2, time) < (0 if is_plain else 0.05))
    ages, state, table, results = torch.zeros(2, dtype=torch.long), None, None, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kept, "_QUERIES", 5)
        for x, y, real, first in zip(*(x.split(pieces, 1) for x in (q, pairs, mask, reset)), strict=True):
            places = sliding.Places(ages, x.shape[1], *((None, None) if is_plain else (real, first)))
            order, scoring = places.lookback(x.device), scoring_of(max(reach, window) + x.shape[1], 8, window)
            near, state = sliding.attend(order.compact(x), order.compact(y), state, places, scoring)
            x, table = layer(places.marked(near, window), scoring, table)
            ages = places.after.tokens
            results.append([order.restore(z) for z in (x.output, x.sink_share, near.output)])
    output, share, alone = (torch.cat(parts, 1) for parts in zip(*results, strict=True))
    assert torch.equal(output[mask][:, :2], alone[mask][:, :2]) and table.worth.shape[2] <= capacity
    scoring = scoring_of(30, 8, window)
    for row in range(2):
        documents = reset[row].cumsum(0)
        for number in documents[mask[row]].unique():
            inside, beyond = (mask[row] & (documents == number)).nonzero()[:, 0].tensor_split([window + 1])
            torch.testing.assert_close(output[row, inside], alone[row, inside])
            if len(beyond):
                own = torch.cat([inside, beyond])
                expected = attend_by_the_equations(
                    layer, q[row, own], pairs[row, own], scoring.rotate, window
                )
                torch.testing.assert_close((output[row, beyond, 2:], share[row, beyond, 2:]), expected)


@pytest.mark.parametrize(("capacity", "reach"), [(1, 2), (5, 9), (18, 12), (40, 40)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_decoding_step_equals_torchs(capacity, reach, dtype, monkeypatch):
    calls, real = [], kernels("heads").run_kept
    monkeypatch.setattr(kernels("heads"), "run_kept", lambda *x: calls.append(1) or real(*x))
    layer, table, turns = (
        perturb(kept.KeptPairs([2, 0], (6, 3, 32), capacity, reach)),
        None,
        scoring_of(50, 32, 3),
    )
    layer.gate.normal_(std=0.01)
    scoring = sliding.Scoring(*(1.1 * x.to(dtype) for x in (turns.cos, turns.sin)), 0.1, 3)
    sinks = torch.randn(2, 1, 6, 32).to(dtype)
    for t in range(30):
        reset = torch.tensor([[False], [True]]) if t == 20 else None
        x = HeadInputs(*torch.randn(3, 2, 1, 6, 32).to(dtype), -torch.rand(2, 1, 6), sinks, None, reset)
        with torch.no_grad():
            fused, after = layer(x, scoring, table)
        expected, table = layer(x, scoring, table)  # With gradients, and from a table that nothing changed.
        torch.testing.assert_close(fused, expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 0.05)
        torch.testing.assert_close(vars(after), vars(table), rtol=0, atol=0)
    assert len(calls) == 28


def with_pairs(base, capacities, key_sizes=(0, 0, 0, 0), reach=40):
    settings = head_settings((4, 2, 16), dict.fromkeys(range(3), key_sizes), 6, {})
    settings |= {"capacities": [capacities] * 3, "reach": reach}
    model = attach(base, settings, make_branches(base, settings), freeze=True)
    for module in model.modules():
        if isinstance(module, kept.KeptPairs):
            module.gate.normal_(std=0.3)
    return model


def grouped(family="llama"):
    return tiny(family, num_attention_heads=4, num_key_value_heads=2, head_dim=16)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_with_room_for_every_pair_attention_is_full(dtype):
    base = grouped().to(dtype)
    # The sink is seen from the window's edge, so it must score the same from anywhere.
    base.model.embed_tokens.weight.data[256] = 0
    ids = ROWS.index_fill(1, torch.tensor(0), 256)
    expected = base(ids).logits
    tolerance = {torch.float64: 1e-5, torch.float32: 0.05}.get(dtype, 0.2)
    torch.testing.assert_close(with_pairs(base, [20, 30])(ids).logits, expected, rtol=0, atol=tolerance)
    with fw.writes_disabled(base):
        assert (base(ids).logits - expected).abs().max() > 0.5


@pytest.mark.parametrize("family", FAMILIES)
def test_beams_with_padding_equal_each_row_alone_and_the_model_saves_whole(family, tmp_path):
    model = with_pairs(grouped(family), [3, 5], [0, 16, 16, 0], reach=10)
    model(ROWS, labels=ROWS).loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if ".kept." in name)
    options = dict(max_new_tokens=7, min_new_tokens=7, num_beams=2, pad_token_id=256)
    ids, mask = ROWS[:, :20].clone(), torch.ones(2, 20, dtype=torch.long)
    ids[1, :15], mask[1, :15] = 256, 0
    together = model.generate(ids, attention_mask=mask, **options)[:, 20:]
    model.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    for row, prompt in enumerate((ids[:1], ids[1:, 15:])):
        assert torch.equal(model.generate(prompt, use_cache=False, **options)[0, -7:], together[row])


@torch.no_grad()
def test_the_cache_stops_growing():
    model, ids = with_pairs(grouped(), [3, 5]), torch.tensor([IDS * 3])
    assert cache_bytes(model(ids).cache) == cache_bytes(model(ids[:, :20]).cache)
