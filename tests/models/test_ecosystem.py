"""What works for Llama works for our models: the backbone, trainers, packing, offloading and export."""

import os
import stat
from copy import deepcopy

import accelerate
import pytest
import torch
from helpers import SIZES, make_model
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, DataCollatorWithFlattening

import fastweights as fw
from fastweights.lab.samples.tokenizer import byte_tokenizer
from fastweights.layers import ContinuumMemory, NeuralMemory, SelfModifyingMemory, WindowAttention
from fastweights.models import HopeModel, MemoryCache, TitansModel, preset
from fastweights.ops import MemoryState, memory_scan

FAMILIES = ["mag", "hope"]


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def some_ids(batch=2, time=12):
    return torch.randint(32, (batch, time))


@pytest.mark.parametrize(("variant", "kind"), [("mag", TitansModel), ("hope", HopeModel)])
def test_the_backbone_is_the_model_without_its_head(variant, kind, tmp_path):
    model, ids = make_model(variant=variant, tie_word_embeddings=False), some_ids()
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    for backbone in (loaded, model.base_model, model.model, model.get_decoder()):
        assert type(backbone) is kind
        assert set(backbone.state_dict()) == set(model.state_dict()) - {"lm_head.weight"}
        first = backbone(ids[:, :5])
        rest = backbone(ids[:, 5:], cache=first.cache)
        close(model.lm_head(rest.last_hidden_state), model(ids).logits[:, 5:])
    with pytest.raises(ValueError, match="takes no labels"):
        loaded(ids, labels=ids)


def test_a_change_to_the_backbone_is_a_change_to_the_model():
    model = make_model(tie_word_embeddings=False)
    model.base_model.requires_grad_(False)
    assert [name for name, p in model.named_parameters() if p.requires_grad] == ["lm_head.weight"]
    model.model.layers = model.model.layers[:1]
    assert len(model.layers) == len(deepcopy(model).model.layers) == 1


@pytest.mark.parametrize(
    ("method", "variant"), [("SFT", "mag"), ("SFT", "hope"), ("DPO", "mac"), ("GRPO", "mag")]
)
@pytest.mark.slow
def test_trl_trains_every_parameter_of_a_memory(method, variant, tmp_path):
    import datasets
    import trl

    tokenizer = byte_tokenizer()
    make_model(variant=variant, vocab_size=257, num_hidden_layers=1).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    prompts = ["The whale saw", "Zoë swam to the", "At the café", "Home"]
    columns, settings, arguments = {
        "SFT": (dict(text=prompts), {}, {}),
        "DPO": (dict(prompt=prompts, chosen=[" the sea"] * 4, rejected=[" a cart"] * 4), {}, {}),
        "GRPO": (
            dict(prompt=prompts),
            dict(num_generations=2, max_completion_length=6),
            dict(reward_funcs=lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]),
        ),
    }[method]
    shared = dict(max_steps=2, per_device_train_batch_size=4, learning_rate=0.01, save_strategy="no")
    config = getattr(trl, f"{method}Config")(tmp_path, use_cpu=True, bf16=False, **shared, **settings)
    before = deepcopy(dict(model.layers.named_parameters()))
    data = datasets.Dataset.from_dict(columns)
    trainer = getattr(trl, f"{method}Trainer")
    trainer(model, args=config, train_dataset=data, processing_class=tokenizer, **arguments).train()
    for name, parameter in model.layers.named_parameters():
        assert parameter.isfinite().all() and not parameter.equal(before[name]), name


@pytest.mark.parametrize("variant", ["mag", "mac", "full", "hope"])
@torch.no_grad()
def test_packed_documents_are_read_as_if_alone(variant):
    model, documents = make_model(variant=variant), [some_ids(1, time) for time in (5, 1, 9)]
    alone = torch.cat([model(ids).logits for ids in documents], 1)
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": ids[0].tolist()} for ids in documents])
    for marks in (
        batch,
        {"cu_seqlens": batch["cu_seq_lens_q"]},
        {name: batch[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k")},
        {"seq_idx": batch["seq_idx"]},
        {"attention_mask": 3 - batch["seq_idx"]},
    ):
        close(model(**{"input_ids": batch["input_ids"], **marks}).logits, alone)
    twice = model(batch["input_ids"].repeat(2, 1), cu_seqlens=[0, 5, 6, 15, 20, 20, 21, 30])
    close(twice.logits, alone.repeat(2, 1, 1))


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        (dict(cu_seqlens=[0, 5, 12]), "rise from 0 to the input's 24 tokens"),
        (dict(cu_seqlens=[0, 12, 5, 24]), "rise from 0"),
        (dict(cu_seq_lens_q=[0, 5, 24]), "from one row into the next"),
        (dict(seq_idx=torch.zeros(12)), r"seq_idx must be \[batch, time\]"),
    ],
)
def test_marks_that_do_not_fit_are_refused(marks, message):
    model = make_model()
    with pytest.raises(ValueError, match=message):
        model(some_ids(), **marks)
    with pytest.raises(ValueError, match="goes on from the cache"):
        model(some_ids(), cache=model(some_ids()).cache, **marks)


@pytest.mark.parametrize("variant", ["mag", "mac", "hope"])
@torch.no_grad()
def test_offloaded_weights_give_the_same_text(variant, tmp_path):
    model, ids = make_model(variant=variant, hidden_size=32), some_ids()
    model.save_pretrained(tmp_path)
    places = {"embed_tokens": "cpu", "layers.0": "disk", "layers.1": "cpu", "norm": "disk", "lm_head": "cpu"}
    on_disk = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "x")
    for offloaded in (on_disk, accelerate.cpu_offload(deepcopy(model), torch.device("cpu"))):
        close(offloaded(ids).logits, model(ids).logits)
        assert all(parameter.is_meta for parameter in offloaded.layers[0].parameters())
    assert on_disk.generate(ids, max_new_tokens=6).equal(model.generate(ids, max_new_tokens=6))


@torch.no_grad()
def test_an_error_memory_may_be_offloaded_and_exported():
    model, ids = make_model(variant="window", num_hidden_layers=1, error_memory_size=8), some_ids(time=6)
    close(accelerate.cpu_offload(deepcopy(model), torch.device("cpu"))(ids).logits, model(ids).logits)
    exported = torch.export.export(model, (ids,), dict(use_cache=False))
    close(exported.module()(ids, use_cache=False).logits, model(ids).logits)


@pytest.mark.parametrize("variant", ["mag", "mac", "full", "hope"])
@pytest.mark.slow
def test_an_exported_model_follows_its_mask(variant):
    model, ids = make_model(variant=variant, num_hidden_layers=1), some_ids(time=6)
    exported = torch.export.export(model, (ids,), dict(attention_mask=torch.ones_like(ids), use_cache=False))
    padded = dict(attention_mask=(torch.arange(6) > torch.tensor([[1], [-1]])).long(), use_cache=False)
    close(exported.module()(ids, **padded).logits, model(ids, **padded).logits)


def test_logits_to_keep_may_list_times():
    model, ids, times = make_model(), some_ids(), torch.tensor([7, 0, 3])
    close(model(ids, logits_to_keep=times).logits, model(ids).logits[:, times])
    with pytest.raises(ValueError, match="0 or more"):
        model(ids, logits_to_keep=-2)


@pytest.mark.parametrize("variant", FAMILIES)
@torch.no_grad()
def test_transformers_cache_methods_change_the_cache_in_place(variant):
    model, ids = make_model(variant=variant), some_ids()
    cache = model(ids[:, :7]).cache
    cache.batch_repeat_interleave(2)
    assert cache.batch_size == 4 and cache.is_initialized
    cache.batch_select_indices(torch.tensor([2, 1]))
    close(model(ids.flip(0)[:, 7:], cache=cache).logits, model(ids.flip(0)).logits[:, 7:])
    cache.reset()
    assert cache.get_seq_length() == 0 and not cache.is_initialized
    close(model(ids[:1], cache=cache).logits, model(ids[:1]).logits)
    MemoryCache().batch_select_indices(torch.tensor([0]))


@pytest.mark.parametrize("name", ["layer_types", "num_key_value_heads", "colour"])
def test_a_preset_refuses_a_setting_that_it_would_ignore(name):
    with pytest.raises(ValueError, match=f"no setting '{name}'"):
        preset("tiny", **{name: 2})


def test_a_config_refuses_other_architectures_settings_unless_they_were_saved(tmp_path):
    with pytest.raises(ValueError, match="no setting 'sliding_window'"):
        fw.TitansConfig(sliding_window=8)
    config = fw.TitansConfig(**SIZES, note="mine")
    config.num_key_value_heads = 2
    config.save_pretrained(tmp_path)
    loaded = AutoConfig.from_pretrained(tmp_path)
    assert (loaded.note, loaded.num_key_value_heads) == ("mine", 2)


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.parametrize("shard", ["1GB", "20KB"])
def test_every_saved_file_has_the_same_mode(tmp_path, shard):
    before = os.umask(0o027)
    try:
        make_model().save_pretrained(tmp_path, max_shard_size=shard)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o640}


@pytest.mark.parametrize("shape", [(0, 3), (0, 1), (2, 0), (0, 0)])
@pytest.mark.parametrize("backend", ["auto", "chunked", "reference"])
def test_an_empty_input_gives_an_empty_output(shape, backend):
    x = torch.randn(*shape, 32)
    for layer in (
        NeuralMemory(32, 2, backend=backend),
        SelfModifyingMemory(32, 2, backend=backend),
        ContinuumMemory(32, 8, (2, 4), backend=backend),
        WindowAttention(32, 2, 4),
        WindowAttention(32, 2, None),
    ):
        y, state = layer(x)
        with torch.no_grad():
            assert (
                y.shape == layer(x, state, torch.ones(shape))[0].shape == layer(x, state)[0].shape == x.shape
            )
    k, start = x.unflatten(2, (2, 16)), MemoryState.initial([torch.zeros(len(x), 2, 16, 16)])
    assert memory_scan(k, k, k, start, lr=k[..., 0], rule="delta", backend=backend)[0].shape == k.shape
    with pytest.raises(ValueError, match="at least one token"):
        make_model()(torch.zeros(shape, dtype=torch.long))


def test_attention_goes_on_from_no_tokens_as_from_the_start():
    layer, x = WindowAttention(16, 2, 4), torch.randn(2, 6, 16)
    close(layer(x, layer(x[:, :0])[1])[0], layer(x)[0])
