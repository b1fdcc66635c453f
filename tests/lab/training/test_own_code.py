"""Training with a user's memory, rule, mixer or task, and with shipped memories and hybrids."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch
from helpers import FORMATS, make_model, read_json
from training_cases import book, metrics, resume, stop_before_checkpoint, train, weights  # noqa: F401

from fastweights.cli import main
from fastweights.lab.samples.haystack import Role
from fastweights.lab.training.batches import guide_loss

CODE = """
from functools import partial
from pathlib import Path

import torch
import fastweights as fw

Path("ran").touch()
memory = other = partial(fw.NeuralMemory, depth=1)


class Descent(fw.ops.Rule):
    def step(self, weight, gradient, gates):
        return weight.replace(value=weight.decayed(gates.retention) - gates.lr * gradient)


class Centred(torch.nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.linear = torch.nn.Linear(dim, dim)
        self.register_buffer("mean", torch.zeros(dim))

    def forward(self, x, state, mask, reset):
        if self.training:
            self.mean.lerp_(x.detach().mean((0, 1)), 0.5)
        return torch.dropout(self.linear(x - self.mean), 0.1, self.training), None


def bit(rng, depth):
    fact = fw.data.Fact.of("Bit {value}.", str(rng.integers(2)))
    return fw.data.Problem([fact], [depth], " Bit", fact.value)
"""
HYBRID = '--set num_hidden_layers=2 --set layer_pattern=["mag","Centred"]'


@pytest.fixture(autouse=True)
def code(book):  # noqa: F811
    Path("mine.py").write_text(CODE)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--memory mine.py:memory --mixer mine.py:Centred --task text --task mine.py:bit", HYBRID),
        ("--rule mine.py:Descent", ""),
    ],
    ids=["memory, mixer and task", "rule"],
)
@pytest.mark.slow
def test_a_run_resumes_only_when_given_its_code_again(flags, options, monkeypatch, capsys, refused):
    options = f"{flags} {options} --save-every 2 --validate-every 3"
    assert train("whole", options) == 0
    next_step = capsys.readouterr().out.split("Next: fastweights ")[1]
    short = ["--lengths", "40", "--samples", "1"] if "needle" in next_step else ["--tokens", "1"]
    assert main([*shlex.split(next_step), *short]) == 0
    with monkeypatch.context() as patch:
        stop_before_checkpoint(patch, 3)
        assert train("run", options) == 130
    assert capsys.readouterr().err.endswith(f"fastweights train --out run --resume {flags}\n")

    # In another working folder, mine.py is a file that this process has not yet run.
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for name in ("mine.py", "moved.py"):
        Path(name).write_text(CODE)
    refused(["train", "--out", "../run", "--resume"], f"add {flags}")
    refused(["train", "--out", "../whole", "--resume", "--steps", "9"], f"add {flags}")
    refused(["train", "--out", "../run", "--resume", flags.split()[0], "mine.py:other"], "began with")
    assert resume("../whole") == main(["plot", "../run", "../whole"]) == 0
    assert not Path("ran").exists()

    assert resume("../run", flags.replace("mine", "moved")) == 0
    assert Path("ran").exists()
    assert weights("../run") == weights("../whole") and metrics("../run") == metrics("../whole")
    assert read_json(Path("../run/config.json"))["custom_memory"]


def test_a_run_goes_on_with_edited_code_only_when_told_to(monkeypatch, refused, capsys):
    flags, again = (
        "--rule mine.py:Descent",
        ["train", "--out", "run", "--resume", "--rule", "mine.py:Descent"],
    )
    with monkeypatch.context() as patch:
        stop_before_checkpoint(patch, 3)
        assert train("run", f"{flags} --save-every 2") == 130
    capsys.readouterr()
    edited = CODE.replace("- gates.lr", "- 2 * gates.lr")
    Path("mine.py").write_text(edited)
    refused(again, "the code of --rule Descent is not what", "--accept-edits")
    assert resume("run", f"{flags} --accept-edits") == 0
    capsys.readouterr()

    Path("mine.py").write_text(CODE)
    refused([*again, "--steps", "4"], "the code of --rule Descent is not what")
    Path("mine.py").write_text(f'"""My rules."""\n# A comment\n{edited}', newline="\r\n")
    assert resume("run", f"{flags} --steps 4") == 0


def test_no_command_loads_a_run_with_edited_code_until_that_is_accepted(refused, capsys):
    rule = ["--rule", "mine.py:Descent"]
    assert train("run", " ".join(rule)) == resume("run", " ".join([*rule, "--steps", "4"])) == 0
    generate, trained = ["generate", "run", "Hi", "--tokens", "1", *rule], weights("run")
    Path("mine.py").write_text(f"{CODE}\nclass Another(Descent): ...")
    assert main(generate) == 0
    capsys.readouterr()

    Path("mine.py").write_text(CODE.replace("- gates.lr", "- 2 * gates.lr"))
    Path("a.txt").write_text("Some text")
    for command in (
        generate,
        ["eval", "perplexity", "run/step-3", "a.txt", *rule],
        ["read", "a.txt", "--memory", "memory", "--model", "run", *rule],
    ):
        refused(command, "the code of --rule Descent is not what", "--resume --accept-edits")
    assert resume("run", " ".join([*rule, "--accept-edits"])) == main(generate) == 0
    assert weights("run") == trained and not Path("run/unfinished-run").exists()


def test_a_stored_run_of_version_5_knows_its_code(refused):
    shutil.copytree(FORMATS / "v5" / "own-rule", "run")
    Path("ran").touch()
    refused(["train", "--out", "run", "--resume", "--rule", "mine.py:Descent"], "is not what the run")
    assert resume("run", "--rule run/descent.py:Descent") == 0
    assert metrics("run")["bits_per_byte"] == pytest.approx(6.4237, rel=1e-3)


@pytest.mark.slow
def test_a_recipe_names_a_task_that_the_model_then_learns(capsys):
    Path("a.toml").write_text('task = "mine.py:bit"\nmemory = "gated-deltanet"\nvalidate-every = 2')
    assert train("run", "--recipe a.toml --steps 60 --length 16 --batch-size 16 --validate-every 30") == 0
    assert metrics("run")["validation_recall"]["mine.py:bit"][-1] == [60, 1]
    assert metrics("run")["recall"] == {"mine.py:bit": 1}
    assert read_json(Path("run/config.json"))["memory_type"] == "gated-deltanet"
    assert "Score of mine.py:bit" in capsys.readouterr().out


@pytest.mark.slow
def test_a_model_without_any_memory_trains_on_the_listing_tasks(capsys):
    tasks = "--task multivalue --task variable-tracking --length 300 --set layer_pattern=window"
    assert train("run", tasks) == 0
    assert metrics("run")["recall"] == {"multivalue": 0, "variable-tracking": 0}
    assert "Values found for multivalue" in capsys.readouterr().out


@pytest.mark.parametrize("checkpointing", [False, True])
def test_in_a_hybrid_the_guide_takes_the_last_memory_for_the_long_term_one(checkpointing):
    model = make_model(layer_pattern="mag,window,lmm:ttt-linear,mag:lact,full", num_hidden_layers=5).train()
    if checkpointing:
        model.activation_checkpointing_enable()
    traces = model(torch.randint(32, (2, 9)), output_traces=True).traces
    guide_loss(traces, torch.full((2, 9), Role.FILLER)).backward()
    first, last = (model.layers[number].mixer.memory.gates for number in (0, 3))
    assert len(traces) == 3 and all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    assert (last.strength.bias.grad > 0).all() and (first.forgetting.bias.grad < 0).all()
