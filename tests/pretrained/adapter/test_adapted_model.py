"""What the commands run equals the plain model with its memory, whatever it skims."""

import pytest
import torch
from adapter_cases import close, trained
from tiny_models import IDS

import fastweights as fw
from fastweights.pretrained.adapter.file import BaseIdentity
from fastweights.pretrained.adapter.model import AdaptedModel
from fastweights.pretrained.context import CachedContext

ROWS = torch.tensor([IDS[:45], IDS[50:95]])
SOURCES = pytest.mark.parametrize("source", ["block", "embeddings"])


def adapted(source, family="llama", window=8):
    return AdaptedModel(trained(family, window=window, source=source), BaseIdentity("", ""))


def tokens_through_the_blocks(model):
    counts = []
    model.base.model.layers[1].register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[1]))
    return counts


def gradients(model, logits):
    return torch.autograd.grad(logits.square().mean(), list(model.parameters()))


@pytest.mark.parametrize(("keep", "computed"), [(1, 5), (5, 5), (6, 13), (45, 45)])
def test_skimming_changes_neither_logits_nor_gradients_nor_traces(keep, computed):
    model = adapted("embeddings")
    whole = model(ROWS, output_traces=True)
    close(whole.logits, model.base(ROWS).logits)
    counts = tokens_through_the_blocks(model)
    skimmed = model(ROWS, logits_to_keep=keep, output_traces=True)
    assert counts == [computed]
    close(skimmed.logits, whole.logits[:, -keep:])
    close(gradients(model, skimmed.logits), gradients(model, whole.logits[:, -keep:]))
    close([vars(trace) for trace in skimmed.traces], [vars(trace) for trace in whole.traces])


@SOURCES
@pytest.mark.parametrize("starts", [(0, 0), (16, 32), (40, 40), (3, 20)])
@torch.no_grad()
def test_a_document_is_read_as_if_alone_in_any_pieces(source, starts):
    model, marks = adapted(source), torch.ones_like(ROWS)
    marks[[0, 1], starts] = 0
    alone = torch.cat(
        [model.base(ROWS[row, None, start:]).logits[:, -2:] for row, start in enumerate(starts)]
    )
    for size in (45, 16, 19):
        cache = None
        for ids, places in zip(ROWS.split(size, 1), marks.split(size, 1), strict=True):
            output = model(ids, cache, use_cache=True, position_ids=places, logits_to_keep=2)
            cache = output.cache.detach()
        close(output.logits, alone)


@pytest.mark.parametrize(
    ("source", "family", "window"),
    [
        ("embeddings", "gpt2", 8),
        ("embeddings", "gemma3", 8),
        ("block", "llama", 8),
        ("embeddings", "qwen3", None),
        ("block", "qwen3_5_text", None),
    ],
)
@torch.no_grad()
def test_a_context_gives_the_logits_of_one_pass(source, family, window):
    model = adapted(source, family, window)
    whole, context, end = model.base(ROWS).logits, CachedContext(model, model.position_limit), 0
    for size, keep in [(3, 0), (13, 0), (1, 1), (2, 1), (2, 0), (14, 2), (10, 10)]:
        logits, end = context.read(ROWS[:, end : end + size], keep), end + size
        if keep:
            close(logits, whole[:, end - keep : end])


def test_a_context_runs_the_base_on_the_last_segment_alone():
    model = adapted("embeddings")
    context, counts = CachedContext(model), tokens_through_the_blocks(model)
    for number, piece in enumerate(ROWS.split(9, 1)):
        context.read(piece, keep=int(number == 4))
    assert counts == [5]


@SOURCES
def test_checkpointing_keeps_the_gradients_and_dropout_stays_off(source):
    model = adapted(source, "gpt2").train()
    expected = gradients(model, model(ROWS, logits_to_keep=7).logits)
    model.activation_checkpointing_enable()
    close(gradients(model, model(ROWS, logits_to_keep=7).logits), expected)


@torch.no_grad()
def test_a_memory_of_embeddings_is_the_same_under_any_window():
    narrow, wide = (adapted("embeddings", window=n)(ROWS, use_cache=True).cache.states[2] for n in (4, 32))
    close(narrow.memory.weights, wide.memory.weights)
    model = adapted("embeddings").base
    close(model(inputs_embeds=model.get_input_embeddings()(ROWS)).logits, logits := model(ROWS).logits)
    with fw.writes_disabled(model):
        assert not torch.allclose(model(ROWS).logits, logits, atol=0.01)
