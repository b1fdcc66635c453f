"""`fastweights train --base`, and the commands that take its result."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, read_json
from safetensors.torch import load_file
from tiny_models import save_tiny, tiny
from training_cases import book, metrics, resume, stop_before_checkpoint  # noqa: F401

import fastweights as fw
from fastweights.cli import main
from fastweights.lab.training.batches import Batch
from fastweights.lab.training.folder import RunFolder
from fastweights.lab.training.loop import Loop
from fastweights.lab.training.prepared import Prepared
from fastweights.lab.training.processes import Processes

FILE = "memory_adapter.safetensors"
SMALL = "--base base --steps 4 --length 40 --batch-size 2 --set window=16 --set dim=16 --set heads=1"


@pytest.fixture(autouse=True)
def base(book):  # noqa: F811
    save_tiny("base")


def command(out, options=""):
    return ["train", "book.txt", "--out", out, *SMALL.split(), *options.split()]


def train(out, options=""):
    return main(command(out, options))


def weights(out):
    return load_file(Path(out, FILE))


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def test_a_run_saves_the_memory_alone_and_every_command_takes_it(capsys):
    assert train("run", "--set source=embeddings --learning-rate 0.1 --validate-every 2") == 0
    assert "memory not writing" in capsys.readouterr().out
    assert {file.name for file in Path("run").glob("*.safetensors")} == {FILE}
    model = fw.load_memory(tiny(), "run")
    assert metrics("run")["parameters"] == sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert len(metrics("run")["validation_bits_per_byte"]) == 2

    ids = torch.tensor([[256, *Path("book.txt").read_bytes()[:700]]])
    prompt, texts = bytes(ids[0, 1:].tolist()).decode(), []
    for flag, control in (("--writes", torch.no_grad()), ("--no-writes", fw.writes_disabled(model))):
        with control:
            loss, more = model(ids, labels=ids).loss.item(), model.generate(ids, max_new_tokens=20)
        assert main(["eval", "perplexity", "run", "book.txt", "--max-tokens", "700", flag]) == 0
        assert read_json(Path("runs/eval/perplexity.json"))["loss"] == pytest.approx(loss, rel=1e-5)
        capsys.readouterr()
        assert main(["generate", "run", prompt, "--tokens", "20", "--temperature", "0", flag]) == 0
        texts.append(capsys.readouterr().out)
        assert texts[-1] == bytes(n for n in more[0].tolist() if n < 256).decode(errors="replace") + "\n"
    assert texts[0] != texts[1]
    assert main(["levels", "run"]) == 0
    assert "2.memory.weights" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options", ["--carry 2 --optimizer muon", "--task passkey --length 120 --gradient-checkpointing"]
)
def test_by_default_the_heads_get_the_memories_and_a_stopped_run_equals_one_run(options, monkeypatch):
    default = "train book.txt --base base --steps 4 --length 40 --batch-size 2 --set window=16 --save-every 2"
    arguments = f"{default} --validation-tokens 256 {options} --out".split()
    assert main([*arguments, "whole"]) == 0
    with monkeypatch.context() as patch:
        stop_before_checkpoint(patch, 4)
        assert main([*arguments, "run"]) != 0
    assert resume("run") == 0
    same(weights("run"), weights("whole"))
    assert weights("run")["2.memories.0.mix"].any()  # It starts at zero.


@pytest.mark.slow
def test_the_other_evaluations_take_a_memory_that_python_saved():
    model = fw.attach_memory(type(tiny()).from_pretrained("base"), [0, 2], dim=16, heads=1, window=16)
    fw.save_memory(model, "saved")
    needle = ["eval", "needle", "saved", "--task", "multivalue", "--lengths", "300", "--samples", "2"]
    assert main(needle) == 0
    assert read_json(Path("runs/eval/needle.json"))["model"]["adapter"]["window"] == 16
    assert main(["eval", "surprise", "saved", "book.txt", "--max-tokens", "200", "--layer", "0"]) == 0
    assert len(read_json(Path("runs/eval/surprise.json"))["values"]["rate"]) == 200


@pytest.mark.slow
def test_the_recipe_teaches_a_base_to_recall_from_beyond_its_window():
    """A random base with bytes for tokens learns a short task; `benchmarks/adapter.py` runs the real one."""
    Path("task.py").write_text(
        "from fastweights.data import Fact, Problem\n"
        "def digit(rng, depth):\n"
        "    fact = Fact.of('# {value}.', str(rng.integers(10)))\n"
        "    return Problem([fact], [depth / 2], ' ?', fact.value)\n"
    )
    recipe = f"--recipe {ROOT / 'recipes' / 'adapter-passkey.toml'} --task task.py:digit --dtype float32"
    assert (
        train("run", f"{recipe} --curriculum 36 --steps 150 --batch-size 16 --validate-every 0 --set dim=32")
        == 0
    )
    for flag, least, most in (("--writes", 0.9, 1), ("--no-writes", 0, 0.3)):
        options = f"--task task.py:digit --lengths 1000 --samples 30 --haystack book.txt {flag}"
        assert main(["eval", "needle", "run", *options.split()]) == 0
        assert least <= read_json(Path("runs/eval/needle.json"))["scores"][0]["accuracy"] <= most


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--carry 2", "--gradient-checkpointing --optimizer delta-gd"])
def test_a_stopped_run_and_an_extension_equal_one_run_though_the_base_moves(options, monkeypatch):
    save_tiny("base", "gpt2")  # It has dropout.
    options += " --save-every 2 --schedule constant --warmup 1"
    assert train("whole", f"{options} --steps 6 --validate-every 1") == 0
    with monkeypatch.context() as patch:
        stop_before_checkpoint(patch, 4)
        assert train("run", options) != 0
    stored = load_file("run/unfinished-run/checkpoint-2/model.safetensors")
    assert stored.keys() == weights("whole").keys()
    assert main(["plot", "run", "whole"]) == 0

    shutil.move("base", "moved")
    save_tiny("other", "gpt2", seed=1)
    assert resume("run") == resume("run", "--base other") == 1
    assert resume("run", "--base moved") == 0
    shutil.move("moved", "again")
    assert resume("run", "--steps 6 --base again") == 0
    same(weights("run"), weights("whole"))
    assert main(["generate", "run", "The", "--tokens", "1"]) == 0


def test_splitting_text_from_recall_keeps_the_gradients(monkeypatch):
    with monkeypatch.context() as patch:
        stop_before_checkpoint(patch, 2)
        tasks = "--task text --task passkey --task passkey --batch-size 3 --length 100"
        assert train("run", f"{tasks} --set source=embeddings --save-every 1") != 0

    def gradients():
        loop = Loop(Prepared(RunFolder(Path("run")), Processes()), 1)
        return loop.accumulate_gradients(), [p.grad for p in loop.model.parameters()]

    apart = gradients()
    monkeypatch.setattr(Batch, "text_and_recall", lambda batch: [batch])
    torch.testing.assert_close(gradients(), apart, rtol=1e-3, atol=1e-5)


def test_a_base_that_was_rounded_for_training_is_still_the_same_base(refused, capsys):
    assert train("run", "--dtype bfloat16 --steps 1") == 0
    fw.load_memory(tiny(), "run")
    assert main(["generate", "run", "The", "--tokens", "1", "--dtype", "bfloat16"]) == 0

    shutil.move("base", "moved")
    save_tiny("other", seed=1)
    assert main(["generate", "run", "The", "--tokens", "1", "--model", "moved"]) == 0
    capsys.readouterr()
    evaluate = ["eval", "perplexity", "run", "book.txt"]
    refused(evaluate, "is not at", "--base")
    refused(["generate", "run", "The"], "is not at", "--model")
    refused([*evaluate, "--base", "other"], "not for the weights of other")
    refused([*evaluate, "--base", "moved", "--window", "128"], "its own window, of 16")
    refused([*evaluate, "--rule", "rule.py:Mine"], "made without --rule")
    refused(["eval", "perplexity", "other", "book.txt", "--base", "moved"], "leave out --base")
    refused(["generate", "other", "The", "--model", "moved"], "leave out --model")
    refused(["train", "--out", "run", "--resume", "--preset", "tiny"], "takes no --preset")
    refused(command("new", "--base run"), "is an adapter")
    Path("run", FILE).write_bytes(Path("run", FILE).read_bytes()[:-9])
    refused([*evaluate, "--base", "moved"], FILE, "damaged")
    refused(["train", "--out", "run", "--resume"], FILE, "damaged")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--preset tiny", "takes no --preset"),
        ("--tokenizer bytes --variant mac", "takes no --tokenizer or --variant"),
        ("--memory lact", "takes no --memory"),
        ("--parallel fsdp", "use --parallel ddp"),
        ("--carry 2 --gradient-checkpointing", "leave one out"),
        ("--set hidden_size=8", "choose from layers, window"),
        ("--set window=null", "needs a window"),
        ("--set window=129", "at most the 128"),
        ("--set layers=[7]", "blocks 0 to 2"),
        ("--set source=logits", "block, embeddings"),
        ("--set heads=two", "whole number"),
        ("--base book.txt", "cannot load"),
    ],
)
def test_what_does_not_apply_is_refused(refused, capsys, options, phrase):
    capsys.readouterr()
    refused(command("run", options), phrase)


@pytest.mark.parametrize("family", ["mag", "qwen3_5_text"])
def test_a_base_that_no_window_can_hold_is_refused(refused, capsys, family):
    save_tiny("recurrent", family)
    capsys.readouterr()
    refused(command("run", "--base recurrent"), "only attention")
