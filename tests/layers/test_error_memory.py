"""The error memory. test_model_contract.py holds a model that has one to the streaming contract."""

import pytest
import torch
import torch.nn.functional as F
from helpers import make_model, perturb, state_tensors
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModel

import fastweights as fw
from fastweights.layers import ErrorMemory
from fastweights.ops.error_scan import ErrorState, ErrorTokens, reference_scan


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@settings(max_examples=15)
@given(
    seed=st.integers(0, 2**16),
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    chunk_size=st.integers(1, 5),
    ragged=st.booleans(),
)
def test_chunks_equal_the_reference_in_reads_state_and_gradients(seed, sizes, chunk_size, ragged):
    torch.manual_seed(seed)
    layer, shape = perturb(ErrorMemory(6, 10, chunk_size)).double(), (3, sum(sizes))
    x, table = (torch.randn(size).double().requires_grad_() for size in ((*shape, 6), (11, 6)))
    ids, mask, reset = torch.randint(11, shape), torch.rand(shape) < 0.8, torch.rand(shape) < 0.1

    def results(backend, pieces):
        layer.backend, state, reads = backend, None, []
        for h, tokens, *flags in zip(*(each.split(pieces, 1) for each in (x, ids, mask, reset)), strict=True):
            y, state = layer(h, state, *flags * ragged, embeddings=table[tokens], table=table)
            reads.append(y)
        y = torch.cat(reads, 1)
        loss = y.sin().sum() + state.memory.step.sum() + 0 * x.sum()
        gradients = torch.autograd.grad(loss, [x, table, *layer.parameters()], materialize_grads=True)
        return y, state_tensors(state), gradients

    close(results("auto", sizes), results("reference", [sum(sizes)]))


def test_a_chunks_step_is_gradient_descent_on_the_cross_entropy():
    table, hidden, keys = (torch.randn(size).double() for size in ((11, 6), (1, 8, 6), (1, 8, 10)))
    ids, ones, W = torch.randint(11, (1, 8)), torch.ones(1, 8, 1).double(), torch.randn(1, 10, 6).double() / 9
    tokens = ErrorTokens(hidden, table[ids], keys, ones, 0.1 * ones, 0 * ones[..., 0])
    start = ErrorState.empty(1, 10, 6, table)
    start.weights.copy_(W)
    _, end = reference_scan(tokens, start, table, torch.eye(6).double(), 8, None, None)

    def loss(W):
        return F.cross_entropy(((hidden + keys @ W) @ table.T)[0, :-1], ids[0, 1:], reduction="sum")

    close(end.weights, W - 0.1 * torch.func.grad(loss)(W))


@torch.no_grad()
def test_untrained_it_learns_a_text_that_repeats_beyond_any_window():
    table, ids = torch.randn(200, 64), torch.randint(200, (1, 128)).repeat(1, 6)
    layer, hidden = ErrorMemory(64, 1024, 16), 0.01 * torch.randn(1, 768, 64)

    def last_loss():
        added, _ = layer(hidden, embeddings=table[ids], table=table)
        return F.cross_entropy(((hidden + added) @ table.T)[0, -129:-1], ids[0, -128:])

    with fw.writes_disabled(layer):
        unaided = last_loss()
    assert unaided > 5 and last_loss() < 1


@torch.no_grad()
def test_it_stays_finite_on_one_token_without_end():
    layer, table = perturb(ErrorMemory(8, 16), 3), torch.randn(5, 8)
    embeddings = table[0].expand(1, 20_000, 8)
    assert layer(-9 * embeddings, embeddings=embeddings, table=table)[0].isfinite().all()


@pytest.mark.parametrize("variant", ["window", "mag", "hope"])
@torch.no_grad()
def test_a_backbone_includes_it_and_it_is_a_level(variant, tmp_path):
    model, ids = make_model(variant=variant, error_memory_size=24), torch.randint(32, (2, 21))
    model.save_pretrained(tmp_path)
    for backbone in (model.base_model, AutoModel.from_pretrained(tmp_path)):
        torch.testing.assert_close(model.lm_head(backbone(ids).last_hidden_state), model(ids).logits)
    torch.testing.assert_close(model(inputs_embeds=model.embed_tokens(ids)).logits, model(ids).logits)
    (level,) = (level for level in fw.describe_levels(model) if level.name == "error_memory.weights")
    assert (level.parameters, level.period) == (24 * 16, 4)
    model.memory_backend = "reference"
    assert model.error_memory.backend == "reference"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(error_memory_size=0), "error_memory_size"),
        (dict(error_memory_size=True), "error_memory_size"),
        (dict(error_memory=512), "use error_memory_size"),
        (dict(error_memory_size=8, tie_word_embeddings=False), "set tie_word_embeddings=True"),
        (dict(memory_heads=3), "does not divide into 3 heads"),
        (dict(memory_head_size=0), "memory_head_size"),
        (dict(memory_heads=1, variant="window"), "leave out memory_heads"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fw.TitansConfig(**settings)
