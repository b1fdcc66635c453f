"""An attached memory together with peft's adapters."""

import json
import pickle

import pytest
import torch
from adapter_cases import FILE, ROWS, SMALL, close, trained
from peft import LoraConfig, PeftModel, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import shared, tiny
from transformers import Trainer, TrainingArguments

import fastweights as fw
from fastweights.pretrained.identity import weights_digest

pytestmark = pytest.mark.filterwarnings("ignore:Could not find a config file")


def lora(**options):
    return LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **options)


def prompt():
    return PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")


def attach(model):
    return fw.attach_memory(model, [0, 2], **SMALL)


def add_adapter(model):
    model.add_adapter(lora())
    return model


def attach_inside(model):
    attach(model.get_base_model())
    return model


def with_another(model, config):
    model.add_adapter("another", config)
    model.set_adapter("another")
    return model


ORDERS = {
    "memory, lora": lambda: get_peft_model(attach(tiny()), lora()),
    "lora, memory": lambda: attach(get_peft_model(tiny(), lora())),
    "memory, add_adapter": lambda: add_adapter(attach(tiny())),
    "add_adapter, memory": lambda: attach(add_adapter(tiny())),
    "memory, prompt": lambda: get_peft_model(attach(tiny()), prompt()),
    "prompt, memory": lambda: attach(get_peft_model(tiny(), prompt())),
    "lora, memory inside": lambda: attach_inside(get_peft_model(tiny(), lora())),
    "memory, lora, lora": lambda: with_another(get_peft_model(attach(tiny()), lora()), lora()),
    "lora, memory, lora": lambda: with_another(attach(get_peft_model(tiny(), lora())), lora()),
    "lora, lora, memory": lambda: attach(with_another(get_peft_model(tiny(), lora()), lora())),
}


def train(model):
    """The names of the parameters that moved."""
    before = {name: p.clone() for name, p in model.named_parameters()}
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    for _ in range(2):
        model(ROWS, labels=ROWS).loss.backward()
        optimizer.step()
    return {name for name, p in model.named_parameters() if not torch.equal(p, before[name])}


@pytest.mark.parametrize("order", ORDERS)
def test_both_train_and_the_base_does_not(order):
    moved = train(ORDERS[order]())
    memory = {name for name in moved if "memory_branch" in name}
    adapters = {name for name in moved if "lora_" in name or "prompt_encoder" in name}
    assert len(memory) == sum(p.requires_grad for p in trained().parameters())
    assert adapters and moved == memory ^ adapters


@pytest.mark.filterwarnings("error:the base is not frozen", "ignore:Found unexpected adapter keys")
@pytest.mark.parametrize("order", ["memory, lora", "lora, memory"])
def test_both_save_load_merge_and_switch_off(tmp_path, order):
    train(model := ORDERS[order]())
    expected = model(ROWS).logits
    with model.disable_adapter():
        close(model(ROWS).logits, shared()(ROWS).logits)
    with fw.writes_disabled(model):
        assert not torch.allclose(model(ROWS).logits, expected, atol=1e-3)
    assert torch.equal(model.generate(input_ids=ROWS, max_new_tokens=1)[:, -1], expected[:, -1].argmax(-1))
    model.save_pretrained(tmp_path)
    fw.save_memory(model, tmp_path)
    for loaded in (
        PeftModel.from_pretrained(fw.load_memory(tiny(), tmp_path), tmp_path),
        fw.load_memory(PeftModel.from_pretrained(tiny(), tmp_path), tmp_path),
        PeftModel.from_pretrained(attach(tiny()), tmp_path, is_trainable=True),
        pickle.loads(pickle.dumps(model)),
        model.merge_and_unload(),
    ):
        close(loaded(ROWS).logits, expected)


@pytest.mark.parametrize("order", ["memory, lora", "lora, memory"])
@pytest.mark.slow
def test_trainer_resumes_the_memory_with_the_adapter(tmp_path, order):
    def run(checkpoint):
        model, rows = ORDERS[order](), [{"input_ids": ids, "labels": ids} for ids in ROWS]
        options = dict(max_steps=3, save_steps=2, learning_rate=0.01, activation_checkpointing=True)
        arguments = TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **options)
        Trainer(model, arguments, train_dataset=rows).train(checkpoint)
        return model.eval()(ROWS).logits

    close(run(None), run(str(tmp_path / "checkpoint-2")))


def test_an_adapter_that_was_saved_without_a_memory_loads_beside_one(tmp_path):
    train(plain := get_peft_model(tiny(), lora()))
    plain.save_pretrained(tmp_path)
    close(PeftModel.from_pretrained(attach(tiny()), tmp_path)(ROWS).logits, plain(ROWS).logits)
    moved = train(attach(PeftModel.from_pretrained(tiny(), tmp_path)))
    assert moved and all("memory_branch" in name for name in moved)


def test_prefix_tuning_is_refused():
    model = get_peft_model(attach(tiny()), PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    with pytest.raises(ValueError, match="prefix tuning"):
        model(ROWS)


def test_a_file_whose_hash_covers_the_adapters_still_loads(tmp_path):
    fw.save_memory(trained(), tmp_path)
    model = get_peft_model(tiny(), lora())
    with safe_open(tmp_path / FILE, "pt") as stored:
        about = json.loads(stored.metadata()["fastweights"])
    about["model"]["weights"] = weights_digest(model.parameters())
    save_file(load_file(tmp_path / FILE), tmp_path / FILE, {"fastweights": json.dumps(about)})
    close(fw.load_memory(model, tmp_path)(ROWS).logits, trained()(ROWS).logits)
