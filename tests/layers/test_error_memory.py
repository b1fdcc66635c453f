"""The error memory. test_model_contract.py holds a model that has one to the streaming contract."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from helpers import make_model, perturb, state_tensors
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModel

import fastweights as fw
from fastweights.layers import ErrorMemory
from fastweights.layers.error_memory import Inputs
from fastweights.ops.error_scan import ErrorState, ErrorTokens, reference_scan
from fastweights.ops.fusing import kernels


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@settings(max_examples=15)
@given(
    seed=st.integers(0, 2**16),
    sizes=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    chunk_size=st.integers(1, 5),
    ragged=st.booleans(),
    shared=st.booleans(),
)
def test_chunks_equal_the_reference_in_reads_state_and_gradients(seed, sizes, chunk_size, ragged, shared):
    torch.manual_seed(seed)
    layer, shape = perturb(ErrorMemory(6, 10, chunk_size)).double(), (3, sum(sizes))
    x, table = (torch.randn(size).double().requires_grad_() for size in ((*shape, 6), (11, 6)))
    ids, mask, reset = torch.randint(11, shape), torch.rand(shape) < 0.8, torch.rand(shape) < 0.1

    head = torch.nn.Linear(6, 11, bias=False)
    head.weight = table = torch.nn.Parameter(table)

    def results(backend, pieces):
        layer.backend, state, reads = backend, None, []
        for h, tokens, *flags in zip(*(each.split(pieces, 1) for each in (x, ids, mask, reset)), strict=True):
            flags = flags if ragged else (None, None)
            inputs = Inputs(h, table[tokens], *flags)
            y, state, logits = layer._before(head if shared else None, inputs, state, table)
            assert (logits is not None) == (shared and backend == "auto")
            reads.append(torch.cat([y, head(h + y) if logits is None else logits.div_(1)], 2))
        y = torch.cat(reads, 1)
        loss = y.sin().sum() + state.memory.step.sum() + 0 * x.sum()
        gradients = torch.autograd.grad(loss, [x, table, *layer.parameters()], materialize_grads=True)
        return y, state_tensors(state), gradients

    close(results("auto", sizes), results("reference", [sum(sizes)]))


@pytest.fixture
def passes(monkeypatch):
    """Has an entry for each of the decoding kernel's passes over the table."""
    calls, real = [], kernels("errors").predict
    monkeypatch.setattr(kernels("errors"), "predict", lambda *x: calls.append(1) or real(*x))
    return calls


@pytest.mark.parametrize(
    ("dim", "key_size", "vocabulary", "threads"), [(16, 1, 1, 3), (16, 10, 37, 1), (48, 33, 100, 3)]
)
@torch.no_grad()
def test_decoding_equals_the_reference(dim, key_size, vocabulary, threads, passes, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    layer, table = perturb(ErrorMemory(dim, key_size, 3)), torch.randn(vocabulary, dim) / 4
    x, embeddings = torch.randn(2, 3, 16, dim)
    start = layer(x, mask=torch.rand(3, 16) < 0.7, embeddings=embeddings, table=table)[1]
    before = [each.clone() for each in state_tensors(start)]

    def results(backend):
        layer.backend, state, own, steps = backend, start, table.clone(), []
        for t in range(16):
            own.data.mul_(1.5 if t == 5 else 1)  # No version counter sees this.
            with fw.writes_disabled(layer) if 8 <= t < 12 else nullcontext():
                y, state = layer(x[:, t, None], state, embeddings=embeddings[:, t, None], table=own)
            steps.append((y, state_tensors(state)))
        return steps

    decoded = results("auto")
    assert len(passes) == 16 + 2
    torch.testing.assert_close(decoded, results("reference"), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(decoded, results("auto"), rtol=0, atol=0)
    torch.testing.assert_close(state_tensors(start), type(state_tensors(start))(before), rtol=0, atol=0)


def test_generate_passes_over_the_table_once_for_a_token(passes, monkeypatch):
    model, ids = make_model(variant="window", error_memory_size=24), torch.randint(32, (2, 6))
    options = dict(max_new_tokens=7, min_new_tokens=7, output_logits=True, return_dict_in_generate=True)
    projected, real = [], fw.models.base.project
    monkeypatch.setattr(fw.models.base, "project", lambda *x: projected.append(x[0]) or real(*x))
    with torch.inference_mode():
        made = model.generate(ids, **options)
    assert (len(passes), projected.count(model.lm_head)) == (6 + 1, 1)
    expected = model(made.sequences.clone()).logits[:, 5:-1]
    torch.testing.assert_close(torch.stack(made.logits, 1), expected, rtol=1e-4, atol=1e-4)


def test_training_keeps_nothing_of_the_vocabularys_size_and_a_hook_still_sees_the_head():
    model = make_model(variant="window", error_memory_size=24, vocab_size=101)
    ids, mask = torch.randint(101, (2, 13)), torch.arange(13) < torch.tensor([[13], [9]])

    def results():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            logits = model(ids, attention_mask=mask).logits
        gradients = torch.autograd.grad(logits.sin().sum(), list(model.parameters()))
        return logits, gradients, any(x.shape[1:][-1:] == (101,) for x in kept)

    shared, calls = results(), []
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    apart = results()
    torch.testing.assert_close(shared[:2], apart[:2], rtol=1e-3, atol=1e-3)
    assert (shared[2], apart[2], calls) == (False, True, [1])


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
        (dict(memory_heads=1, variant="window"), "memory_heads=1 would have no effect"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fw.TitansConfig(**settings)
