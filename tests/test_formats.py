"""What a release stored must open, whole, in every later one. The files in `formats/` never change."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fastweights.cli import main

V1 = Path(__file__).parent / "formats" / "v1"
PROMPT = torch.tensor([list(b"The whale saw the whale and swam home.")])


@pytest.mark.parametrize("variant", ["mac", "mag", "mal", "lmm", "window", "full"])
def test_a_saved_model_gives_the_logits_that_it_gave(variant):
    model = AutoModelForCausalLM.from_pretrained(V1 / "models" / variant)
    expected = load_file(V1 / "models" / "logits.safetensors")[variant]
    torch.testing.assert_close(model(PROMPT % 32).logits[0, -3:], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["hope", "hope-nested", "hope-attention"])
def test_a_saved_hope_gives_the_logits_that_it_gave(name):
    model = AutoModelForCausalLM.from_pretrained(V1 / "models" / name)
    expected = load_file(V1 / "models" / "hope-logits.safetensors")[name]
    torch.testing.assert_close(model(PROMPT % 32).logits[0, -3:], expected, rtol=1e-4, atol=1e-4)


def test_a_finished_run_reports_and_generates(tmp_path, capsys):
    run = shutil.copytree(V1 / "finished", tmp_path / "run")
    assert main(["train", "--out", str(run), "--resume"]) == 0
    assert "memory writing      0.916" in capsys.readouterr().out
    assert main(["generate", str(run), "The wh", "--tokens", "4", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "The whale \n"


def test_an_unfinished_run_resumes_to_where_it_would_have_ended(tmp_path):
    run = shutil.copytree(V1 / "unfinished", tmp_path / "run")
    assert main(["train", "--out", str(run), "--resume"]) == 0
    resumed, whole = (json.loads((folder / "metrics.json").read_bytes()) for folder in (run, V1 / "finished"))
    assert resumed["bits_per_byte"] == pytest.approx(whole["bits_per_byte"], rel=1e-3)
    assert len(resumed["training_bits_per_byte"]) == len(whole["training_bits_per_byte"])


def test_a_run_from_a_later_release_is_refused(tmp_path, capsys):
    plan = shutil.copytree(V1 / "unfinished", tmp_path / "run") / "run.json"
    plan.write_text(json.dumps({**json.loads(plan.read_bytes()), "format_version": 99}))
    assert main(["train", "--out", str(plan.parent), "--resume"]) == 1
    assert "upgrade fastweights" in capsys.readouterr().err
