"""What every model must do, whatever its blocks. Weights are random, so that no path is idle."""

import copy

import pytest
import torch
from helpers import VARIANTS, MovingAverage, count_elements, make_model
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

import fastweights as fw

# Chunks are 4 tokens, and windows and segments 8.
PROMPT_LENGTHS = [1, 3, 4, 5, 7, 8, 9, 16, 17]
UNBOUNDED = ["full", "attention"]
CASES = {
    **{variant: dict(variant=variant) for variant in VARIANTS},
    "mac-paper": dict(variant="mac", memory_rule="minibatch", memory_decay_to="zero", memory_depth=3),
    "mag-bare": dict(
        variant="mag",
        memory_depth=1,
        memory_momentum=False,
        memory_decay=False,
        convolution_size=0,
        persistent_tokens=0,
    ),
    "mac-wide": dict(variant="mac", memory_heads=1, memory_head_size=24, num_hidden_layers=1),
    "errors": dict(variant="window", error_memory_size=24),
    "hybrid": dict(layer_pattern="mine,hope,mag", num_hidden_layers=3, mixers={"mine": MovingAverage}),
    "hope": dict(variant="hope"),
    "hope-ungated": dict(variant="hope", continuum_gated=False, num_hidden_layers=1),
    "hope-attention": dict(variant="attention", continuum_form="independent", continuum_periods=[3, 8]),
    "hope-nested": dict(
        variant="hope",
        continuum_form="nested",
        continuum_periods=[2, 4, 8],
        projection_chunk_size=6,
        self_modifying_objective="squared_error",
    ),
}


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=pytest.mark.slow) if n == "hybrid" else n for n in CASES]
)
def model(request):
    return make_model(**CASES[request.param]).double()


def own_code(model):
    return {"mixers": CASES["hybrid"]["mixers"]} if model.config.variant == "hybrid" else {}


def tokens(*shape):
    return torch.randint(1, 32, shape)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def gradients(model, ids, **inputs):
    model.zero_grad()
    model(ids, labels=ids, **inputs).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@torch.no_grad()
def test_changing_a_token_changes_no_earlier_logit(model):
    ids = tokens(1, 21).repeat(22, 1)
    ids[1:].fill_diagonal_(0)
    logits = model(ids).logits
    for t, changed in enumerate(logits[1:]):
        close(changed[:t], logits[0, :t])
        assert (changed[t] - logits[0, t]).abs().max() > 1e-3


@torch.no_grad()
def test_every_two_piece_split_equals_one_pass(model):
    ids = tokens(2, 27)
    whole = model(ids).logits
    for at in range(1, 27):
        first = model(ids[:, :at])
        close(torch.cat([first.logits, model(ids[:, at:], cache=first.cache).logits], 1), whole)


@settings(max_examples=12)
@given(seed=st.integers(0, 2**16), sizes=st.lists(st.integers(1, 20), min_size=1, max_size=5))
def test_any_split_with_padding_and_documents_equals_each_document_alone(model, seed, sizes):
    torch.manual_seed(seed)
    ids = tokens(2, sum(sizes))
    mask, starts = torch.rand(ids.shape) < 0.75, torch.rand(ids.shape) < 0.08
    cache, pieces = None, []
    with torch.no_grad():
        for piece, real, first in zip(*(x.split(sizes, 1) for x in (ids, mask, starts)), strict=True):
            output = model(piece, real, cache, position_ids=(~first).long())
            cache = output.cache
            pieces.append(output.logits)
        logits, documents = torch.cat(pieces, 1), (starts & mask).cumsum(1)
        for row in range(2):
            for document in documents[row, mask[row]].unique():
                columns = mask[row] & (documents[row] == document)
                close(logits[row, columns], model(ids[row, columns][None]).logits[0])


@pytest.mark.slow_for_hope
def test_gradients_flow_through_the_cache(model):
    ids = tokens(2, 19)
    first = model(ids[:, :10])
    split = model(ids[:, 10:], cache=first.cache).logits
    parameters = list(model.parameters())
    close(*(torch.autograd.grad(y.sum(), parameters) for y in (split, model(ids).logits[:, 10:])))


@torch.no_grad()
def test_a_cache_can_be_forked(model):
    ids = tokens(2, 20)
    cache = model(ids[:, :10]).cache
    model(tokens(2, 7), cache=cache)
    close(model(ids[1:, 10:], cache=cache.select([1]).detach()).logits, model(ids[1:]).logits[:, 10:])


@pytest.mark.parametrize("time", [1, 9])
@torch.no_grad()
def test_a_cache_kept_in_bf16_can_be_resumed(model, time):
    model, ids = copy.deepcopy(model).float(), tokens(2, 10 + time)
    resumed = model(ids[:, 10:], cache=model(ids[:, :10]).cache.to(torch.bfloat16)).logits
    expected = model(ids).logits[:, 10:]
    assert (resumed - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    "search",
    [dict(do_sample=False), dict(do_sample=True), dict(num_beams=3)],
    ids=["greedy", "sampled", "beams"],
)
def test_cached_generation_equals_uncached(model, search):
    for length in PROMPT_LENGTHS:
        prompt, outputs = tokens(2, length), []
        for use_cache in (True, False):
            torch.manual_seed(length)
            outputs.append(
                model.generate(
                    prompt,
                    max_new_tokens=6,
                    use_cache=use_cache,
                    return_dict_in_generate=True,
                    output_logits=True,
                    **search,
                )
            )
        assert torch.equal(outputs[0].sequences, outputs[1].sequences)
        # generate reports logits in float32.
        torch.testing.assert_close(outputs[0].logits, outputs[1].logits)


@pytest.mark.parametrize("beams", [1, 2])
def test_left_padded_generation_equals_solo(model, beams):
    ids = tokens(3, 17)
    mask = torch.arange(17) >= torch.tensor([[0], [9], [16]])
    together = model.generate(ids * mask, attention_mask=mask.long(), max_new_tokens=10, num_beams=beams)
    for row in range(3):
        solo = model.generate(ids[row, mask[row]][None], max_new_tokens=10, num_beams=beams)
        assert torch.equal(together[row, -10:], solo[0, -10:])


def test_generation_resumes_from_a_cache_and_prefills_in_pieces(model):
    ids = tokens(2, 19)
    options = dict(
        attention_mask=torch.ones_like(ids),
        max_new_tokens=5,
        return_dict_in_generate=True,
        output_logits=True,
    )
    expected = model.generate(ids, **options).logits
    with torch.no_grad():
        cache = model(ids[:, :11]).cache
    torch.testing.assert_close(model.generate(ids, cache=cache, **options).logits, expected)
    pieces = model.generate(ids, cache=fw.models.MemoryCache(), prefill_chunk_size=5, **options)
    torch.testing.assert_close(pieces.logits, expected)


@torch.no_grad()
def test_padded_rows_equal_solo_rows(model):
    ids, steps = tokens(4, 23), torch.arange(23)
    mask = torch.stack([steps >= 6, steps < 13, steps % 3 > 0, steps < 0])
    logits = model(ids, attention_mask=mask.long()).logits
    assert logits.isfinite().all()
    for row in range(3):
        close(logits[row, mask[row]], model(ids[row, mask[row]][None]).logits[0])


@torch.no_grad()
def test_packed_documents_do_not_see_each_other(model):
    documents = [tokens(1, length) for length in (5, 8, 1, 19, 3)]
    positions = torch.cat([torch.arange(document.shape[1]) for document in documents])[None]
    packed = model(torch.cat(documents, 1), position_ids=positions).logits
    close(packed, torch.cat([model(document).logits for document in documents], 1))


@pytest.mark.slow_for_hope
def test_every_parameter_gets_a_gradient(model):
    idle = [
        name
        for name, grad in gradients(model, tokens(2, 21)).items()
        if grad is None or not grad.abs().max() > 0
    ]
    assert not idle


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.slow_for_hope
def test_activation_checkpointing_gives_the_same_gradients(model, reentrant):
    ids, checkpointed = tokens(2, 21), copy.deepcopy(model).train()
    checkpointed.activation_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    checkpointed.layers[0].mixer.register_forward_pre_hook(lambda *_: calls.append(None))
    close(gradients(checkpointed, ids), gradients(model, ids))
    assert len(calls) == 2


@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "bf16-weights"])
@pytest.mark.slow_for_hope
def test_bf16_is_close_to_float32(model, autocast):
    ids, exact = tokens(4, 21), copy.deepcopy(model).float()
    half = copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = half(ids, labels=ids)
        step = half(ids[:, -1:], cache=half(ids[:, :-1]).cache).logits
    output.loss.backward()
    assert output.logits.dtype == torch.bfloat16
    expected = exact(ids).logits
    assert (output.logits - expected).norm() < 0.1 * expected.norm()
    assert (step - expected[:, -1:]).norm() < 0.1 * expected[:, -1:].norm()
    ours = torch.cat([parameter.grad.flatten() for parameter in half.parameters()]).float()
    theirs = torch.cat([grad.flatten() for grad in gradients(exact, ids).values()])
    assert torch.cosine_similarity(ours, theirs, 0) > 0.95


@torch.no_grad()
def test_the_cache_stops_growing(model):
    sizes = [count_elements(model(tokens(1, length)).cache._content) for length in (9, 50, 203)]
    assert len(set(sizes)) == (3 if model.config.variant in UNBOUNDED else 1)


@torch.no_grad()
def test_only_writes_carry_a_token_past_the_window(model):
    ids = tokens(1, 41).repeat(2, 1)
    ids[1, 0] = 0

    def effect():
        first, second = model(ids).logits[:, -1]
        return (first - second).abs().max()

    assert (effect() > 1e-7) == (model.config.variant != "window" or model.error_memory is not None)
    with fw.writes_disabled(model):  # The hybrid's own mixer has no such switch.
        assert (effect() > 1e-12) == (model.config.variant in [*UNBOUNDED, "hybrid"])


@torch.no_grad()
def test_saving_and_loading_through_the_auto_classes(model, tmp_path):
    model.save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).variant == model.config.variant
    loaded, ids = AutoModelForCausalLM.from_pretrained(tmp_path, **own_code(model)), tokens(2, 21)
    assert type(loaded) is type(model)
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits, rtol=0, atol=1e-12)


def test_a_cache_from_another_model_is_refused(model):
    other = type(model)(type(model.config)(**{**model.config.to_dict(), "chunk_size": 2}), **own_code(model))
    with pytest.raises(ValueError, match=r"another model \(chunk_size 2, not 4\); pass a cache"):
        model(tokens(1, 3), cache=other(tokens(1, 3)).cache)
    with pytest.raises(ValueError, match="the cache has 2 rows but the input has 1"):
        model(tokens(1, 3), cache=model(tokens(2, 3)).cache)
