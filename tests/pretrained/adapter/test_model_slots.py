"""`slots=` on a model whose attention slides."""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from tiny_models import IDS, TOKENIZER, offloaded, save_tiny, tiny
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, pipeline

import fastweights as fw
from fastweights.pretrained.adapter import attention
from fastweights.pretrained.slots.memory import new_slots
from fastweights.pretrained.slots.search import Queries, Search

WINDOW = 16
SECRET = ". The locker of Ysolde has the code QX-4821-ZK. "


def noise(count, seed=0):
    return random.Random(seed).choices(list(b"abcdefghij AB.\n"), k=count)


ROWS = torch.tensor([IDS[:70], noise(70)])


def with_slots(family="llama", slots=500, window=WINDOW):
    """In float64, as a key's rounding to 8 bits would make much of float32's last bit."""
    base = tiny(family).double() if isinstance(family, str) else family
    torch.manual_seed(0)
    return fw.attach_memory(base, window=window, slots=slots, tokenizer=slots and TOKENIZER)


def tables(cache):
    return [stream.slots for stream in cache.layers[0].states[-2].rows]


def close(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=1e-3)


@torch.no_grad()
def test_each_prediction_mixes_the_model_with_the_finished_chunks():
    model, ids = with_slots(), ROWS[0]
    own = with_slots(slots=None)(ids[None], output_hidden_states=True)
    logits, log_probs = model(ids[None]).logits[0], own.logits[0].float().log_softmax(1)
    assert torch.equal(logits[: WINDOW + 1], own.logits[0, : WINDOW + 1])
    memory, keys = model.memory_slots._memory, model.memory_slots.whitening.keys(own.hidden_states[-1][0])
    losses = torch.stack(
        [F.nll_loss(log_probs[:-1], ids[1:], reduction="none"), -(log_probs.exp() * log_probs).sum(1)[:-1]], 1
    )
    for place in (17, 23, 24, 25, 47, 69):
        held = place - place % (WINDOW // 2)
        table = new_slots(keys[:held], losses[:held], ids[: held + 1], held + 1, memory.vocabulary)
        queries = Queries(keys[place, None], log_probs[place, None], ids[: place + 1], WINDOW)
        search = Search(table, queries, memory.vocabulary)
        evidence, values = search.evidence(chosen := search.candidates()), table.values[chosen[0]].long()
        in_view = torch.isin(values, ids[place + 1 - WINDOW : place + 1])
        assert torch.equal(search._in_window(values[None])[0].bool(), in_view)
        shares = memory.networks.mixer(evidence)[0].exp()
        expected = (shares[-1] * log_probs[place].exp()).index_add(0, values, shares[:-1])
        close(logits[place].log_softmax(0).float(), expected.log())
        close(logits[place].logsumexp(0), own.logits[0, place].logsumexp(0))


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma3"])
@torch.no_grad()
def test_any_split_gives_the_same_logits_even_once_the_table_is_full(family):
    model, cache, start = with_slots(family, slots=20), None, 0
    whole = model(ROWS, use_cache=False).logits
    for size, keep in [(7, 0), (1, 1), (1, 0), (22, 1), (1, 1), (1, 0), (30, 9), (7, 0)]:
        output = model(ROWS[:, start : start + size], cache=cache, logits_to_keep=keep)
        cache, start = output.cache, start + size
        close(output.logits, whole[:, start - (keep or size) : start])
    assert [table.size for table in tables(cache)] == [20, 20]
    close(model(ROWS, logits_to_keep=torch.tensor([60, 3])).logits, whole[:, [60, 3]])


@torch.no_grad()
def test_padding_and_packed_documents_are_as_each_document_alone():
    model, documents = with_slots(), ROWS[:1].split([33, 1, 36], 1)
    alone = torch.cat([model(document).logits for document in documents], 1)
    positions = torch.cat([torch.arange(document.shape[1]) for document in documents])[None]
    close(model(ROWS[:1], position_ids=positions).logits, alone)
    cache = model(ROWS[:1, :33]).cache
    close(model(ROWS[:1, 33:], position_ids=positions[:, 33:], cache=cache).logits, alone[:, 33:])
    mask = torch.rand(2, 70, generator=torch.Generator().manual_seed(0)) > 0.3
    for row, logits in enumerate(model(ROWS, attention_mask=mask).logits):
        close(logits[mask[row]], model(ROWS[row, mask[row]][None]).logits[0])


@pytest.mark.parametrize("beams", [1, 3])
def test_generate_with_padding_equals_each_row_alone(beams, monkeypatch):
    monkeypatch.setattr(attention, "_PROMPT_PIECE", 11)
    model, mask = with_slots(), torch.ones(2, 36, dtype=torch.long)
    options = dict(max_new_tokens=7, min_new_tokens=7, num_beams=beams, pad_token_id=256)
    mask[1, :15] = 0
    together = model.generate(ROWS[:, :36], attention_mask=mask, **options)[:, 36:]
    for row, prompt in enumerate((ROWS[:1, :36], ROWS[1:, 15:36])):
        assert torch.equal(model.generate(prompt, use_cache=False, **options)[0, -7:], together[row])


@torch.no_grad()
def test_the_slots_follow_the_rows_of_the_cache():
    model = with_slots()
    cache = model(ROWS[:, :43]).cache
    cache.batch_repeat_interleave(2)
    cache.reorder_cache(torch.tensor([3, 0, 2]))
    close(model(ROWS[[1, 0, 1], 43:], cache=cache).logits, model(ROWS).logits[[1, 0, 1], 43:])


@pytest.mark.parametrize("distance", [0, 17, 40, 300])
def test_a_pipeline_recalls_a_fact_that_has_left_the_window(distance):
    text = bytes(noise(100)).decode() + SECRET + bytes(noise(distance, 1)).decode() + SECRET[:36]
    generator = pipeline("text-generation", with_slots(tiny(), window=32), tokenizer=TOKENIZER)
    options = dict(max_new_tokens=10, do_sample=False, return_full_text=False)
    assert generator(text, **options)[0]["generated_text"] == "QX-4821-ZK"
    with fw.writes_disabled(generator.model):
        assert "4821" not in generator(text, **options)[0]["generated_text"]


@torch.no_grad()
def test_without_writes_the_slots_are_read_and_stay_as_they_are():
    model = with_slots()
    cache = model(ROWS[:1, :44]).cache
    (before,) = tables(cache)
    with fw.writes_disabled(model):
        loss = model(ROWS[:1, 44:], labels=ROWS[:1, 44:], cache=cache).loss
        assert loss < model(ROWS[:1, 44:], labels=ROWS[:1, 44:]).loss / 2
    assert tables(cache)[0] is before


def test_the_loss_and_its_gradient_are_those_of_the_mixture():
    model = with_slots()
    shares, own = [], []
    model.lm_head.register_forward_hook(lambda *call: own.append(call[2]))
    model(ROWS[:1, :1])
    model.memory_slots._memory.networks.mixer.register_forward_hook(lambda *call: shares.append(call[2]))
    loss, logits, _ = model(ROWS[:1], labels=ROWS[:1], return_dict=False)
    close(loss.double(), F.cross_entropy(logits[0, :-1], ROWS[0, 1:]))
    log_probs = logits[0, -1].log_softmax(0)
    from_model = shares[-1][-1, -1].exp() * own[-1][0, -1].softmax(0)
    for token in (log_probs.argmax(), 0):
        outputs = log_probs[token].exp(), from_model[token]
        torch.testing.assert_close(
            *(torch.autograd.grad(x, own[-1], retain_graph=True)[0] for x in outputs), rtol=1e-2, atol=1e-7
        )


def test_trainer_steps_without_the_slots_and_evaluates_with_them(tmp_path):
    losses, weights = {}, {}
    for slots in (None, 500):
        model = with_slots(tiny(), slots)
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
        rows = [{"input_ids": ROWS[0], "labels": ROWS[0]}]
        arguments = TrainingArguments(
            tmp_path, max_steps=2, use_cpu=True, save_strategy="no", disable_tqdm=True
        )
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        losses[slots], weights[slots] = trainer.evaluate(rows)["eval_loss"], model.state_dict()
    torch.testing.assert_close(weights[None], weights[500])
    assert losses[500] < losses[None] - 0.5


@torch.no_grad()
def test_saving_whole_copying_and_offloading_keep_the_slots(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base"))
    model = fw.attach_memory(base, window=WINDOW, slots=30)
    expected = model(ROWS).logits
    model.save_pretrained(tmp_path / "whole")
    fw.save_memory(model, tmp_path / "memory")
    for other in (
        AutoModelForCausalLM.from_pretrained(tmp_path / "whole"),
        fw.load_memory(offloaded(tmp_path / "disk"), tmp_path / "memory", slots=30),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert torch.equal(other(ROWS).logits, expected)
    assert not torch.allclose(fw.load_memory(tiny(), tmp_path / "memory")(ROWS).logits, expected, atol=0.1)
    assert model.bfloat16()(ROWS).logits.dtype == torch.float32


def test_what_slots_cannot_do_is_refused_before_the_model_is_changed(tmp_path):
    tiny().save_pretrained(tmp_path)
    for model, options, phrase in [
        (tiny(), dict(slots=0, tokenizer=TOKENIZER), "slots is 0"),
        (tiny(), dict(slots=9), "give tokenizer="),
        (AutoModelForCausalLM.from_pretrained(tmp_path), dict(slots=9), "give tokenizer="),
        (tiny(), dict(tokenizer=TOKENIZER), "give slots="),
        (tiny("gpt2"), dict(slots=9, tokenizer=TOKENIZER), "attention that slides"),
    ]:
        with pytest.raises(ValueError, match=phrase):
            fw.attach_memory(model, **options)
        assert all(p.requires_grad and "memory" not in name for name, p in model.named_parameters())
    with pytest.raises(ValueError, match="need input_ids"):
        with_slots()(inputs_embeds=torch.zeros(1, 3, 32))
