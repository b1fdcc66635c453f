"""Loading a model for a command: its device, its type and its tokenizer."""

import json
from pathlib import Path

import pytest
import torch
from tiny_models import save_tiny, tiny
from transformers import AutoTokenizer

import fastweights as fw
from fastweights.common.devices import find_device
from fastweights.common.errors import InputError
from fastweights.lab.samples.tokenizer import byte_tokenizer
from fastweights.pretrained.loading import check_tokenizer, encode, load_named


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)


@pytest.mark.parametrize("name", ["auto", "cpu", "cuda", "cuda:1"])
def test_a_device_that_is_there_is_taken(two_gpus, name):
    assert find_device(name) == torch.device(name.replace("auto", "cuda"))


@pytest.mark.parametrize("name", ["cuda:2", "mps", "meta", "gpu", "", "0"])
def test_any_other_device_is_refused_with_the_choices(two_gpus, name):
    with pytest.raises(InputError, match=r"--device .* choose from auto, cpu, cuda, cuda:0, cuda:1$"):
        find_device(name)


@pytest.mark.parametrize("family", ["llama", "mag", "hope"])
@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float16"])
def test_a_model_loads_in_the_type_asked_for(tmp_path, family, dtype):
    model, _ = load_named(str(save_tiny(tmp_path, family)), "cpu", dtype)
    assert model.dtype == getattr(torch, dtype.replace("auto", "float32"))
    ids = torch.arange(40)[None]
    expected = tiny(family)(ids).logits
    assert (model(ids).logits - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("special", [True, False])
def test_an_added_token_without_an_embedding_stays_text(tmp_path, special):
    """As in Gemma 3, whose tokenizer has one token more than its embedding."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=special)
    tiny("gemma3_text").save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    _, loaded = load_named(str(tmp_path))
    assert len(loaded) == 258
    assert encode(loaded, "a <image_soft_token>") == list(b"a <image_soft_token>")


@pytest.mark.parametrize("size", [200, 256])
def test_a_tokenizer_whose_text_or_separator_has_no_embedding_is_refused(size):
    with pytest.raises(InputError, match="another model's"):
        check_tokenizer(byte_tokenizer(), tiny(vocab_size=size, bos_token_id=0, eos_token_id=0))


def test_mistrals_tokenizer_works_with_mistral_common_installed(tmp_path):
    data = Path(pytest.importorskip("mistral_common").__file__).with_name("data")
    tekken = json.loads((data / "tekken_240911.json").read_bytes())
    tekken["vocab"], tekken["config"]["default_vocab_size"] = tekken["vocab"][:500], 1500
    tiny("mistral", vocab_size=1500).save_pretrained(folder := tmp_path / "model")
    (folder / "tekken.json").write_text(json.dumps(tekken))
    theirs, text = AutoTokenizer.from_pretrained(folder), "The <s> in Zoë's 123"
    assert type(theirs).__name__ == "MistralCommonBackend"
    model, loaded = load_named(str(folder))
    assert encode(loaded, text) == (ids := theirs.encode(text, add_special_tokens=False))
    for tokenizer in (None, theirs):
        with fw.Reader.open(tmp_path / "memory", model, tokenizer=tokenizer, probe_margin=99) as reader:
            assert reader.read(text).tokens == len(ids)
