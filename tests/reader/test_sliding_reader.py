"""A reader whose attention slides: against one pass of the model, on a converted model, and as stored."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import FORMATS, perturb
from safetensors.torch import load_file
from tiny_models import IDS, STORY, TOKENIZER, memory_hash, open_reader, open_slots, save_tiny, tiny
from transformers import AutoModelForCausalLM

import fastweights as fw
from fastweights.cli import main
from fastweights.layers.head_memory import HeadMemory
from fastweights.ops import workload
from fastweights.pretrained.adapter.attach import attach, head_settings, make_branches
from fastweights.pretrained.adapter.attention import slide
from fastweights.reader import sliding
from fastweights.reader.frozen_model import FrozenModel


def converted(base=None, **options):
    model = fw.attach_memory(tiny() if base is None else base, [1, 2], window=24, **options)
    for module in model.modules():
        if isinstance(module, HeadMemory):
            perturb(module, 0.1)
    return model


def keeping_pairs():
    """As from `convert`: one block has only kept pairs, and one has memories too."""
    model, settings = tiny(), head_settings((2, 1, 16), {1: [0, 0], 2: [16, 16]}, 24, {})
    settings |= {"capacities": [[10], [20]], "reach": 40}
    for branch in (branches := make_branches(model, settings)):
        branch.kept[0].gate.normal_(std=0.3)
    return attach(model, settings, branches, freeze=True)


@torch.no_grad()
def one_pass(model, ids):
    return F.cross_entropy(
        model(torch.tensor([[256, *ids]])).logits[0, :-1], torch.tensor(ids), reduction="none"
    )


def own_losses(reader):
    """The model's, without the slots, on each token that has one."""
    return reader._state().learned["slots.losses"][:, 0]


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma3"])
def test_each_token_is_computed_once_and_as_in_one_sliding_pass(tmp_path, family):
    slide(reference := tiny(family), 24)
    with open_slots(tmp_path, family) as reader:
        reader.read(IDS[:24])
        widths = []
        reader._model.memory.model.get_input_embeddings().register_forward_hook(
            lambda *call: widths.append(call[2].shape[1])
        )
        reader.read(IDS[24:120])
        assert sum(widths) == 96
        # The kept keys and values are rounded to 16 bits.
        torch.testing.assert_close(own_losses(reader), one_pass(reference, IDS[:120]), rtol=0, atol=0.05)


@pytest.mark.parametrize("options", [{}, dict(depth=2, momentum=True, chunk_size=5)])
def test_a_converted_models_memories_write_as_it_reads(tmp_path, monkeypatch, options):
    monkeypatch.setattr(sliding, "_as_stored", lambda name, x: x)
    model = converted(slots=9, tokenizer=TOKENIZER, **options)
    with fw.Reader.open(tmp_path, model, tokenizer=TOKENIZER, probe_margin=float("inf")) as reader:
        del model.memory_slots  # The reader must have left them out.
        with fw.writes_disabled(model):
            control = one_pass(model, IDS[:120])
        torch.testing.assert_close(reader.score(IDS[:120], memory=False).losses, control, rtol=0, atol=1e-3)
        reader.read(IDS[:120])
        torch.testing.assert_close(own_losses(reader), one_pass(model, IDS[:120]), rtol=0, atol=1e-3)
        assert (own_losses(reader) - control).abs().max() > 0.01
        # The control has no use of what the heads have learned.
        before = reader.score(IDS[:20], memory=False).losses
        for name, x in reader._state().context.items():
            x.mul_(1 + (".weights." in name))
        assert torch.equal(reader.score(IDS[:20], memory=False).losses, before)


@pytest.mark.parametrize("make", [converted, keeping_pairs])
def test_a_reopened_folder_goes_on_bit_for_bit_and_generates_what_it_scores(tmp_path, monkeypatch, make):
    monkeypatch.setattr(FrozenModel, "continuation", lambda self, prompt, made: made)
    model = make()
    for piece in torch.tensor(IDS).tensor_split([5, 12, 41, 100]):
        with open_slots(tmp_path / "pieces", model) as reader:
            reader.read(piece)
    with open_slots(tmp_path / "whole", model) as whole:
        whole.read(IDS)
        assert memory_hash(whole) == memory_hash(reader)
        made = whole.generate("The", max_new_tokens=20)
        assert made == [whole.generate([*b"The", *made[:n]], max_new_tokens=1)[0] for n in range(20)]


@pytest.mark.parametrize("order", [["secret", "other"], ["other", "secret"]])
@pytest.mark.parametrize("make", [converted, keeping_pairs])
def test_a_forgotten_text_leaves_nothing_in_the_window_or_the_heads(tmp_path, order, make):
    model, left = make(), []
    for name, secret in dict(a="0123456789" * 7, b="9753186420" * 7).items():
        with open_slots(tmp_path / name, model) as reader:
            for source in order:
                reader.read(secret if source == "secret" else STORY, source=source)
            assert any(".memories." in name for name in reader._state().context)
            reader.forget("secret")
            assert reader.verify([STORY]) == 1
            left.append(load_file(tmp_path / name / "revision-000003.safetensors"))
            del left[-1]["learned.slots.worth"]
    torch.testing.assert_close(*left, rtol=0, atol=0)


def test_a_read_replays_in_a_process_that_has_taken_the_kernels_since(tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "_CHOICE", "auto")
    monkeypatch.setattr(workload, "_lost", 0.0)
    with open_slots(tmp_path, converted()) as reader:
        reader.read(STORY)
        monkeypatch.setattr(workload, "_lost", 1e12)
        assert reader.verify([STORY]) == 1


def test_a_converted_model_is_found_again_by_its_folder(tmp_path):
    model = converted(AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base")))
    fw.save_memory(model, adapter := tmp_path / "adapter")
    model.save_pretrained(tmp_path / "whole")
    TOKENIZER.save_pretrained(tmp_path / "whole")
    (text := tmp_path / "story.txt").write_text(STORY, "utf-8")
    command = ["read", str(text), "--memory", str(tmp_path / "0"), "--model", str(adapter), "--no-plot"]
    assert main([*command, "--probe-margin", "inf"]) == 0
    loaded = fw.load_memory(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), adapter)
    for name, source in [("1", loaded), ("2", tmp_path / "whole"), ("3", model)]:
        with open_slots(tmp_path / name, source) as reader:
            reader.read(STORY)
    for name in "012":
        with fw.Reader.open(tmp_path / name) as again:
            assert again.verify([STORY]) == 1 and memory_hash(again) == memory_hash(reader)
    with pytest.raises(ValueError, match="has no name; give that model"):
        fw.Reader.open(tmp_path / "3")
    with pytest.raises(ValueError, match="another base model"):
        fw.Reader.open(tmp_path / "0", tmp_path / "base")


def test_other_models_and_mlps_keep_no_keys(tmp_path):
    for name, model, kind in [("a", "gpt2", "slots"), ("b", "llama", "both")]:
        with open_reader(tmp_path / name, model, kind=kind) as reader:
            assert reader.read(IDS[:40]).accepted and not reader._state().context
    with pytest.raises(ValueError, match="would switch off the memories in this model's heads"):
        open_slots(tmp_path / "c", converted(), rate=0.01)


@pytest.mark.parametrize("name", ["sliding", "converted"])
def test_a_stored_folder_of_version_3_goes_on_as_it_would_have(tmp_path, name):
    stored = FORMATS / "v3" / "readers"
    model = AutoModelForCausalLM.from_pretrained(FORMATS / "v1" / "models" / "llama")
    if name == "converted":
        fw.load_memory(model, stored / "adapter")
    folder = shutil.copytree(stored / name, tmp_path / "memory")
    assert json.loads((folder / "log.jsonl").read_text().split("\n")[0])["format_version"] == 3
    with fw.Reader.open(folder, model, tokenizer=TOKENIZER) as reader:
        reader.read(IDS[:30], source="second")
        expected = load_file(stored / "losses.safetensors")[name]
        torch.testing.assert_close(own_losses(reader), expected, rtol=0, atol=0.01)
        assert reader.forget("second") == 2 and not reader._state().context
