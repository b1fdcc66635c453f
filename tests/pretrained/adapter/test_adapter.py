"""`attach_memory`: a trainable memory beside a pretrained model's attention."""

import copy
import json
import pickle

import pytest
import torch
from accelerate import disk_offload
from adapter_cases import BOUNDS, DOCUMENTS, FILE, POSITIONS, ROWS, close, trained
from helpers import perturb
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import FAMILIES, IDS, offloaded, tiny
from transformers import DataCollatorWithFlattening, DynamicCache, Trainer, TrainingArguments

import fastweights as fw


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_attaching_leaves_the_logits_unchanged_and_freezes_the_base(family, dtype):
    model = tiny(family).to(dtype)
    before = model(ROWS).logits
    assert fw.attach_memory(model) is model
    assert torch.equal(model(ROWS).logits, before)
    assert all(p.requires_grad == ("memory_branch" in name) for name, p in model.named_parameters())


def test_a_new_memory_fits_the_models_activations_and_leaves_its_mode_alone():
    small, large = tiny().train(), tiny()
    small.model.norm.eval()
    large.get_input_embeddings().weight.data.mul_(20).add_(20 * torch.randn(32))
    first, second = (
        fw.attach_memory(m, [0], source="block").model.layers[0].self_attn.memory_branch
        for m in (small, large)
    )
    assert second.scale.item() == pytest.approx(20 * first.scale.item(), rel=1e-3)
    x = second.norm(large.model.layers[0].input_layernorm(large.get_input_embeddings().weight))
    assert x.mean(0).abs().max() < 0.3 and (x.std(0) - 1).abs().max() < 0.3
    assert small.model.layers[0].training and not small.model.norm.training and not large.training


@pytest.mark.parametrize("family", FAMILIES)
def test_a_window_is_the_base_model_on_each_segment(family):
    expected = torch.cat([tiny(family)(segment).logits for segment in ROWS.split(8, 1)], 1)
    close(fw.attach_memory(tiny(family), window=8, source="block")(ROWS).logits, expected)


@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_pieces_with_a_cache_equal_one_pass(family, window):
    model, cache, logits = trained(family, window=window), None, []
    for piece in ROWS.split([5, 1, 11, 1, 8], 1):
        output = model(piece, cache=cache, use_cache=True)
        cache = output.cache
        logits.append(output.logits)
    close(torch.cat(logits, 1), model(ROWS, use_cache=False).logits)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(("family", "window"), [("llama", None), ("qwen2", 8), ("gpt2", 8)])
def test_generate_with_padding_and_a_cache_equals_each_row_without(family, window, beams):
    model = trained(family, window=window)
    options = dict(max_new_tokens=7, min_new_tokens=7, num_beams=beams, pad_token_id=256)
    prompts, mask = ROWS[:, :12].clone(), torch.ones(2, 12, dtype=torch.long)
    prompts[1, :3], mask[1, :3] = 256, 0
    together = model.generate(prompts, attention_mask=mask, **options)[:, 12:]
    for row, prompt in enumerate((prompts[:1], prompts[1:, 3:])):
        assert torch.equal(model.generate(prompt, use_cache=False, **options)[0, -7:], together[row])
    assert not torch.equal(tiny(family).generate(prompts, attention_mask=mask, **options)[:, 12:], together)


MARKS = [
    dict(position_ids=POSITIONS),
    dict(position_ids=POSITIONS, attention_mask=torch.ones(1, 26), use_cache=False),
    dict(cu_seqlens=BOUNDS),
    dict(cu_seq_lens_q=BOUNDS.int(), cu_seq_lens_k=BOUNDS.int()),
    dict(seq_idx=DOCUMENTS),
    dict(attention_mask=DOCUMENTS),
    dict(seq_idx=DOCUMENTS, position_ids=torch.arange(26)[None]),
]


@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_packed_documents_are_as_each_alone(family, window):
    model, documents = trained(family, window=window), ROWS[:1].split([11, 1, 14], 1)
    alone = torch.cat([model(document).logits for document in documents], 1)
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    for marks in MARKS:
        close(model(ROWS[:1], **marks).logits, alone)
    close(model(**collator([{"input_ids": document[0]} for document in documents])).logits, alone)
    close(model(ROWS[:1], position_ids=POSITIONS + 2).logits[:, 11:], alone[:, 11:])


@pytest.mark.parametrize("window", [None, 8])
@torch.no_grad()
def test_packed_rows_may_have_padding(window):
    model, mask = trained(window=window), torch.ones(2, 26, dtype=torch.bool)
    mask[0, :3], mask[1, 20:] = False, False
    alone = torch.cat([model(document[None]).logits[0] for document in ROWS[mask].split([8, 15, 5, 15])])
    documents = (torch.arange(26) >= torch.tensor([[11], [5]])).where(mask, -1)
    for marks in (
        dict(seq_idx=documents),
        dict(cu_seqlens=torch.tensor([0, 3, 11, 26, 31, 46, 52])),
        dict(cu_seqlens=torch.tensor([0, 11, 26, 31, 52])),
    ):
        close(model(ROWS, attention_mask=mask, **marks).logits[mask], alone)


@torch.no_grad()
def test_a_document_may_start_with_padding():
    model, mask = trained(), torch.arange(26)[None] // 2 != 5
    packed = model(ROWS[:1], attention_mask=mask, cu_seqlens=torch.tensor([0, 10, 26])).logits
    close(packed[:, 12:], model(ROWS[:1, 12:]).logits)


def test_packing_that_cannot_be_kept_apart_is_refused():
    model = trained()
    for marks, phrase in [
        (dict(seq_idx=DOCUMENTS, use_cache=True), "use_cache=False"),
        (dict(position_ids=POSITIONS, cache=DynamicCache()), "use_cache=False"),
        (dict(position_ids=torch.arange(26)[None], cache=model(ROWS[:1]).cache), "use_cache=False"),
        (dict(seq_idx=DOCUMENTS, attention_mask=torch.arange(26)[None] != 4), "padding inside"),
        (dict(seq_idx=DOCUMENTS[:, 1:]), "seq_idx must be"),
        (dict(cu_seqlens=BOUNDS[:-1]), "cu_seqlens must be"),
        (dict(cu_seq_lens_q=BOUNDS[1:]), "cu_seq_lens_q must be"),
    ]:
        with pytest.raises(ValueError, match=phrase):
            model(ROWS[:1], **marks)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_model_with_a_memory_can_be_pickled(family):
    model = trained(family, window=8)
    expected = model(ROWS).logits
    copied = pickle.loads(pickle.dumps(model))
    perturb(model)
    assert torch.equal(copied(ROWS).logits, expected)


def test_a_memory_that_is_offloaded_with_its_base_runs_and_saves_but_does_not_train(tmp_path):
    model, expected = disk_offload(trained(), tmp_path / "offload", "cpu"), trained()(ROWS).logits
    close(model(ROWS).logits, expected)
    assert torch.equal(model.generate(ROWS, max_new_tokens=3), trained().generate(ROWS, max_new_tokens=3))
    fw.save_memory(model, tmp_path)
    close(fw.load_memory(tiny(), tmp_path)(ROWS).logits, expected)
    with pytest.raises(ValueError, match="an offloaded memory cannot train"):
        model.train()(ROWS)


@pytest.mark.parametrize("parts", [("layers.0", "layers.2"), ("embed_tokens", "layers.1")])
def test_a_base_with_parts_on_the_disk_trains_saves_and_loads(tmp_path, parts):
    reference = trained(window=8)
    fw.save_memory(reference, tmp_path / "first")
    model = fw.load_memory(offloaded(tmp_path / "base", parts=parts), tmp_path / "first")
    assert torch.equal(model.generate(ROWS, max_new_tokens=3), reference.generate(ROWS, max_new_tokens=3))
    for each in (model, reference):
        each(ROWS, labels=ROWS).loss.backward()
    close(*([p.grad for p in each.parameters() if p.requires_grad] for each in (model, reference)))
    fw.save_memory(fw.attach_memory(offloaded(tmp_path / "other", parts=parts)), tmp_path / "second")
    assert torch.equal(fw.load_memory(tiny(), tmp_path / "second")(ROWS).logits, tiny()(ROWS).logits)


@torch.no_grad()
def test_with_a_window_only_writes_carry_a_token_far_and_the_cache_is_bounded():
    model = trained("gpt2", window=8)
    ids = torch.tensor([IDS + IDS]).repeat(2, 1)  # Past the model's 128 positions.
    ids[1, 0] += 1
    output = model(ids)
    assert (output.logits[0, 30] - output.logits[1, 30]).abs().max() > 1e-3
    assert output.cache.layers[0].keys.shape[-2] < 8
    with fw.writes_disabled(model):
        first, second = model(ids[:, :40]).logits[:, 30]
    torch.testing.assert_close(first, second, rtol=0, atol=1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_checkpointing_gives_the_same_gradients(family, reentrant):
    plain = trained(family, window=8).train()
    checkpointed = copy.deepcopy(plain)
    checkpointed.activation_checkpointing_enable({"use_reentrant": reentrant})
    gradients = []
    for model in (plain, checkpointed):
        torch.manual_seed(0)
        model(ROWS, labels=ROWS).loss.backward()
        gradients.append([p.grad for p in model.parameters() if p.requires_grad])
    assert all(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
def test_trainer_teaches_a_frozen_model_to_recall_from_beyond_its_window(tmp_path):
    def problems(count):
        """A mark and a value, filler, and in the next window the mark and the value again."""
        ids = torch.randint(10, 14, (count, 16))
        ids[:, [1, 14]], ids[:, [2, 15]] = 1, torch.randint(20, 28, (count, 1))
        return ids

    def accuracy(ids):
        return (model(ids).logits[:, -2].argmax(-1) == ids[:, -1]).float().mean()

    model = fw.attach_memory(tiny(num_hidden_layers=1), window=8, dim=32, heads=1, depth=1, chunk_size=8)
    base = {name: p.clone() for name, p in model.named_parameters() if not p.requires_grad}
    rows = [{"input_ids": ids, "labels": ids.where(torch.arange(16) == 15, -100)} for ids in problems(960)]
    arguments = TrainingArguments(
        tmp_path,
        num_train_epochs=1,
        per_device_train_batch_size=16,
        learning_rate=0.03,
        activation_checkpointing=True,
        use_cpu=True,
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=rows).train()
    assert all(torch.equal(p, model.get_parameter(name)) for name, p in base.items())
    fresh = problems(200)
    assert accuracy(fresh) > 0.9
    with fw.writes_disabled(model):
        assert accuracy(fresh) < 0.25  # Chance is 1 in 8.


@pytest.mark.parametrize("family", FAMILIES)
def test_a_memory_saves_and_loads_apart_from_its_base(tmp_path, family):
    model = trained(family, window=8)
    fw.save_memory(model, tmp_path / "adapter")
    assert torch.equal(fw.load_memory(tiny(family), tmp_path / "adapter")(ROWS).logits, model(ROWS).logits)
    stored = sum(x.numel() for x in load_file(tmp_path / "adapter" / FILE).values() if x.ndim)
    assert stored == sum(p.numel() for p in model.parameters() if p.requires_grad)


def test_a_base_that_was_trained_too_is_saved_beside_its_memory(tmp_path):
    model = trained("llama", freeze=False)
    with pytest.warns(UserWarning, match="save it too"):
        fw.save_memory(model, tmp_path)
    model.save_pretrained(tmp_path)
    loaded = fw.load_memory(type(model).from_pretrained(tmp_path), tmp_path)
    assert torch.equal(loaded(ROWS).logits, model(ROWS).logits)


def test_a_bad_file_or_another_base_is_refused_and_the_model_is_left_alone(tmp_path):
    def refused(model, phrase):
        with pytest.raises(ValueError, match=phrase):
            fw.load_memory(model, tmp_path)
        assert all(p.requires_grad and "memory" not in name for name, p in model.named_parameters())

    refused(tiny(), "holds no")
    fw.save_memory(trained(), tmp_path)
    refused(tiny(seed=1), "another base model")
    file, whole = tmp_path / FILE, (tmp_path / FILE).read_bytes()
    with safe_open(file, "pt") as stored:
        about = json.loads(stored.metadata()["fastweights"])
    for damaged in (whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1]), b""):
        file.write_bytes(damaged)
        refused(tiny(), "is damaged")
    save_file({}, file, {"fastweights": json.dumps(about | {"format_version": 99})})
    refused(tiny(), "newer format")


def test_misuse_is_explained(tmp_path):
    for call, phrase in [
        (lambda: fw.attach_memory(trained()), "already has"),
        (lambda: fw.attach_memory(tiny(), [3]), "blocks 0 to 2"),
        (lambda: fw.attach_memory(tiny(), window=129), "at most the 128"),
        (lambda: fw.save_memory(tiny(), tmp_path), "no attached memory"),
        (lambda: trained()(ROWS, cache=tiny()(ROWS).cache), "without the memory"),
        (lambda: trained()(ROWS).cache.crop(-1), "cannot unlearn"),
        (lambda: trained()(ROWS[:0]), r"shape \[0, 26\]"),
        (lambda: trained(window=8)(ROWS[:, :0]), r"shape \[2, 0\]"),
        (lambda: fw.attach_memory(tiny().to("meta")), "meta device"),
    ]:
        with pytest.raises(ValueError, match=phrase):
            call()


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("opt", dict(ffn_dim=48, word_embed_proj_dim=32)),
        ("gpt_neo", dict(attention_types=[[["global"], 3]], num_layers=3)),
    ],
)
def test_a_model_that_drops_keywords_is_refused_at_once_and_left_alone(family, sizes):
    model = tiny(family, **sizes).train()
    with pytest.raises(ValueError, match=f"{family} model does not pass keywords"):
        fw.attach_memory(model)
    assert all(p.requires_grad and "memory" not in name for name, p in model.named_parameters())
    assert all(module.training for module in model.modules())
    assert torch.equal(
        pickle.loads(pickle.dumps(model)).eval()(ROWS).logits, tiny(family, **sizes)(ROWS).logits
    )
