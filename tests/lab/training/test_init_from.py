"""`fastweights train --init-from`."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import FORMATS
from safetensors.torch import load_file
from tiny_models import save_tiny
from training_cases import book, metrics, resume, stop_before_checkpoint, train, weights  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastweights.cli import main
from fastweights.lab.samples.tokenizer import byte_tokenizer

FINISHED = FORMATS / "v1" / "finished"


def command(out, origin, options=""):
    Path("new.txt").write_text("for x in range(9): print(x)\n" * 20)
    rest = f"--steps 4 --length 16 --batch-size 2 --save-every 2 {options}"
    return ["train", "new.txt", "--out", out, "--init-from", str(origin), *rest.split()]


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr("fastweights.lab.training.fit.save_figure", lambda figure, file: None)


def test_a_run_goes_on_with_new_text_and_resumes_without_its_origin(monkeypatch):
    assert train("first", "--tokenizer bpe:300 --variant lmm") == 0
    assert main(command("whole", "first")) == 0
    with monkeypatch.context() as patch:
        stop_before_checkpoint(patch, 2)
        assert main(command("stopped", "first")) != 0
    vocabulary, before = AutoTokenizer.from_pretrained("first").get_vocab(), weights("first")
    shutil.rmtree("first")
    assert resume("stopped") == 0 and weights("stopped") == weights("whole") != before
    assert AutoTokenizer.from_pretrained("stopped").get_vocab() == vocabulary
    assert metrics("stopped")["variant"] == "lmm" and resume("stopped", "--steps 5") == 0


def test_dreams_keep_the_origin_in_a_run_that_is_resumed_and_extended(monkeypatch, refused, capsys):
    ids = torch.tensor([list(Path("book.txt").read_bytes()[:64])])

    def loss(out):
        return AutoModelForCausalLM.from_pretrained(out)(ids, labels=ids).loss

    assert train("first", "--variant window --steps 30 --learning-rate 0.03") == 0
    options, before = "--learning-rate 0.03 --steps 8 --save-every 4 --dreams", loss("first")
    assert main(command("plain", "first", f"{options} 0")) == 0
    assert main(command("whole", "first", f"{options} 10")) == 0
    assert loss("whole") - before < (loss("plain") - before) / 2
    with monkeypatch.context() as patch:
        stop_before_checkpoint(patch, 8)
        assert main(command("stopped", "first", f"{options} 10")) != 0
    origin = weights("first")
    shutil.rmtree("first")
    assert resume("stopped") == 0 and weights("stopped") == weights("whole")
    assert resume("stopped", "--steps 9") == 0 and Path("stopped/origin.safetensors").read_bytes() == origin
    Path("whole/origin.safetensors").unlink()
    capsys.readouterr()
    refused(["train", "--out", "whole", "--resume", "--steps", "9"], "--dreams needs")
    refused(["train", "book.txt", "--out", "new", "--dreams", "1"], "give one with --init-from")


def test_a_saved_model_without_a_tokenizer_is_where_training_starts():
    saved = AutoModelForCausalLM.from_pretrained(FORMATS / "v1" / "models" / "window")
    saved.resize_token_embeddings(len(byte_tokenizer()), mean_resizing=False)
    saved.bfloat16().save_pretrained("saved")
    assert main(command("run", "saved", "--tokenizer bytes --learning-rate 1e-9")) == 0
    trained = AutoModelForCausalLM.from_pretrained("run")
    torch.testing.assert_close(trained.state_dict(), saved.float().state_dict(), rtol=0, atol=1e-6)


def test_a_memory_goes_on_with_its_base():
    save_tiny("base")
    options = "--base base --steps 2 --length 24 --batch-size 2 --set window=8 --learning-rate 0.1"
    assert main(["train", "book.txt", "--out", "first", *options.split()]) == 0
    assert main(command("run", "first", "--learning-rate 1e-9")) == 0
    first, second = (load_file(Path(out, "memory_adapter.safetensors")) for out in ("first", "run"))
    torch.testing.assert_close(second, first, rtol=0, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize(
    ("origin", "options", "phrase"),
    [
        ("nowhere", "", "holds no model"),
        (FINISHED, "--variant mac --set window_size=4", "leave out --variant and --set"),
        (FINISHED, "--tokenizer bytes", "its own tokenizer"),
        (FINISHED, "--dreams -1", "a number from 0"),
        (FINISHED, "--base gpt2", "leave out --base"),
        (FORMATS / "v1" / "unfinished", "", "has not finished"),
        (FORMATS / "v1" / "models" / "llama", "", "use --base"),
        (FORMATS / "v1" / "models" / "mag", "", "has no tokenizer"),
        (FORMATS / "v1" / "models" / "mag", "--tokenizer bytes", "does not fit"),
    ],
)
def test_bad_input_is_refused(refused, origin, options, phrase):
    refused(command("run", origin, options), phrase)


def test_the_origin_is_refused_as_the_new_runs_folder(capsys):
    shutil.copytree(FINISHED, "first")
    assert main(command("first", "./first/")) == 1 and "another --out" in (said := capsys.readouterr().err)
    assert "--resume" not in said and weights("first") == weights(FINISHED)
