"""The trained models in checkpoints/ open as a user would open them, and are what their cards say."""

import json
import re
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastweights as fw
import fastweights.models

ROOT = Path(__file__).parents[1]
CHECKPOINT = ROOT / "checkpoints" / "titans-novels"
CONVERTED, BASE = ROOT / "checkpoints" / "smollm2-135m-titans", "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(CHECKPOINT).requires_grad_(False)


def test_it_is_its_recipes_model_and_is_small(model):
    recipe = tomllib.loads((ROOT / "recipes" / "titans-novels.toml").read_text("utf-8"))
    assert {name: getattr(model.config, name) for name in recipe["set"]} == recipe["set"]
    assert f"{model.num_parameters():,} parameters" in (CHECKPOINT / "README.md").read_text("utf-8")
    assert sum(file.stat().st_size for file in CHECKPOINT.iterdir()) < 10e6


def test_its_cards_example_runs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (example,) = re.findall(r"```python\n(.*?)```", (CHECKPOINT / "README.md").read_text("utf-8"), re.DOTALL)
    exec(example, {})
    assert re.match(r"The old man looked at the sea, and\s*\S", capsys.readouterr().out)


def test_it_recalls_names_from_beyond_its_attention(model):
    """The story's first paragraph invents three names, and only its last one repeats them."""
    story = (ROOT / "examples" / "lighthouse.txt").read_text("utf-8")
    tokens = AutoTokenizer.from_pretrained(CHECKPOINT)(story)
    ids = torch.tensor([model.config.bos_token_id, *tokens.input_ids])
    names = "Skerrowmouth", "Ezekiel Thrupwhistle", "Quillibet"
    first, last = (
        sorted({tokens.char_to_token(find(name) + i) for name in names for i in range(len(name))})
        for find in (story.index, story.rindex)
    )
    assert last[0] - first[-1] > model.config.num_hidden_layers * model.config.window_size

    def losses():
        return F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")

    writing = losses()
    with fw.writes_disabled(model):
        not_writing = losses()
    # These are the figures of docs/results.md. Any change to what the stored weights compute moves them.
    nats = [each.sum().item() for each in (writing[first], writing[last], not_writing[last])]
    assert nats == pytest.approx([149.2, 52.6, 145.1], abs=0.1)


@pytest.fixture(scope="module")
def converted():
    try:
        base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{BASE} cannot be downloaded")
    return fw.load_memory(base, CONVERTED)


@pytest.mark.slow
def test_the_converted_model_is_what_its_card_says_and_its_example_recalls(converted, monkeypatch, capsys):
    card = (CONVERTED / "README.md").read_text("utf-8")
    assert f"{converted.num_parameters(only_trainable=True):,} parameters" in card
    plan = json.loads((CONVERTED / "conversion.json").read_bytes())
    assert "--tokens {tokens} --steps {steps} --joint-steps {joint_steps} ".format(**plan) in card
    assert sum(file.stat().st_size for file in CONVERTED.rglob("*")) < 15e6
    monkeypatch.chdir(ROOT)
    exec(re.findall(r"```python\n(.*?)```", card, re.DOTALL)[0], {})
    assert "week. The safe's code is 4821" in capsys.readouterr().out


@pytest.mark.slow
@torch.no_grad()
def test_the_converted_model_recalls_names_from_beyond_its_window(converted):
    story = (ROOT / "examples" / "lighthouse.txt").read_text("utf-8")
    ids = AutoTokenizer.from_pretrained(BASE)(story, return_tensors="pt").input_ids
    writing = converted(ids, labels=ids).loss.item()
    with fw.writes_disabled(converted):
        not_writing = converted(ids, labels=ids).loss.item()
    # Any change to what the stored weights compute moves these.
    assert [writing, not_writing] == pytest.approx([2.411, 2.652], abs=0.002)
