"""`--memory`, `--rule` and `--mixer` on the commands that load a model."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch
from helpers import FORMATS, TEXT, make_model, read_json, write_babi

from fastweights.cli import main
from fastweights.models.user_code import UserCode

CODE = """
from functools import partial

from helpers import MovingAverage
from torch import nn

import fastweights as fw


class Descent(fw.ops.Rule):
    def __init__(self, scale=1.0):
        self.scale = scale

    def step(self, w, gradient, gates):
        return w.replace(value=w.decayed(gates.retention) - self.scale * gates.lr * gradient)


class Tuned(Descent):
    def __init__(self, scale):
        super().__init__(scale)


def net(size, bias=True):
    return nn.Linear(size, size, bias=bias)


slower, built = Descent(0.5), MovingAverage(16, 2)
memory = partial(fw.NeuralMemory, structure=net, rule="minibatch")
unbiased = partial(memory, structure=partial(net, bias=False))
"""
MIXER = "--mixer mine=my_parts.py:MovingAverage"
# Each model's settings and code.
MODELS = {
    "memory": ({}, dict(memory="my_parts.py:memory")),
    "rule": ({}, dict(rule="my_parts.py:Descent")),
    "hybrid": (
        dict(layer_pattern="mine,lmm:gated-deltanet,mag,window", num_hidden_layers=4),
        dict(mixers=["mine=my_parts.py:MovingAverage"]),
    ),
    "plain": ({}, {}),
}
COMMANDS = [
    "generate {} The --tokens 2",
    "levels {}",
    "eval perplexity {} a.txt --max-tokens 30",
    "eval needle {} --task passkey --lengths 200 --samples 1",
    "eval babilong {} --babi babi --task qa1 --lengths 200 --samples 1",
    "eval surprise {} a.txt --max-tokens 30",
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("code"), {}
    (folder / "my_parts.py").write_text(CODE, "utf-8")
    (folder / "a.txt").write_text(TEXT[:100], "utf-8")
    write_babi(folder / "babi")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, (settings, code) in MODELS.items():
            models[name] = make_model(**UserCode(**code).arguments(), **settings, vocab_size=257)
            models[name].save_pretrained(name)
            for file in (FORMATS / "v1/finished").glob("tokenizer*"):
                shutil.copy(file, name)
    return folder, models


@pytest.fixture(autouse=True)
def models(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True))
    # Otherwise loading the code would count as a change to the folder.
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    return saved[1]


@pytest.fixture
def run(capsys):
    def run(command):
        assert main(shlex.split(command)) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


def memory_flag(command):
    return "--model-memory" if command.startswith("generate") else "--memory"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_asks_for_the_code_by_its_flag(command, refused):
    refused(command.format("memory").split(), "structure Linear", f"with {memory_flag(command)} FILE.py:NAME")
    refused(command.format("rule").split(), "rule Descent(scale=1.0)", "with --rule FILE.py:NAME")
    refused(command.format("hybrid").split(), "class MovingAverage", "with --mixer mine=FILE.py:NAME")


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_runs_with_the_code(command, run):
    run(command.format("memory") + f" {memory_flag(command)} my_parts.py:memory")
    run(command.format("rule") + " --rule my_parts.py:Descent")
    run(command.format("hybrid") + " " + MIXER)


@pytest.mark.parametrize(("name", "flag"), [("memory", "--memory my_parts.py:memory"), ("hybrid", MIXER)])
def test_the_loaded_model_is_the_one_that_was_saved(name, flag, models, run):
    run(f"eval perplexity {name} a.txt {flag}")
    ids = torch.tensor([[256, *TEXT[:100].encode()]])
    with torch.no_grad():
        expected = models[name](ids, labels=ids).loss.item()
    assert read_json(Path("runs/eval/perplexity.json"))["loss"] == pytest.approx(expected, rel=1e-4)


def test_surprise_counts_a_hybrids_layers_and_not_its_memories(models, run, refused):
    command = f"eval surprise hybrid a.txt {MIXER}"
    assert "layer 2," in run(command)
    run(f"{command} --layer 1")
    with torch.no_grad():
        first = models["hybrid"](torch.tensor([[256, *TEXT[:100].encode()]]), output_traces=True).traces[0]
    rates = read_json(Path("runs/eval/surprise.json"))["values"]["rate"]
    assert rates == pytest.approx(first.lr[0, 1:].mean(-1).tolist(), abs=1e-5)
    refused(f"{command} --layer 3".split(), "no memory in layer 3; choose --layer from 1, 2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flag"), [("memory", "--model-memory my_parts.py:memory"), ("hybrid", MIXER)]
)
def test_a_reader_takes_the_code_and_never_runs_it_unasked(name, flag, run, refused):
    new = f"read a.txt --memory notes --model {name} --periods 16 --probe-margin inf --no-plot"
    refused(new.split(), flag.split()[0])
    assert "revision 1" in run(f"{new} {flag}")
    assert "revision 2" in run(f"read a.txt --memory notes --again --no-plot {flag}")
    for command in ("generate The --memory notes --tokens 2", "revisions verify a.txt a.txt --memory notes"):
        refused(command.split(), flag.split()[0])
        run(f"{command} {flag}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plain --rule my_parts.py:Descent", "made without --rule"),
        (f"memory --memory my_parts.py:memory {MIXER}", "made without --mixer"),
        ("rule --rule my_parts.py:slower", "has rule 'Descent(scale=1.0)', not 'Descent(scale=0.5)'; name"),
        ("rule --rule my_parts.py:Tuned", "must take no arguments; name an instance"),
        ("rule --rule my_parts.py:memory", "is no rule"),
        ("rule --rule my_parts.py:Descent --memory my_parts.py:memory", "both --memory and --rule"),
        ("memory --memory my_parts.py:net", "must take (dim, heads, **settings)"),
        ("memory --memory my_parts.py:unbiased", "do not fit this code"),
        ("memory --memory my_parts.py:other", "has no 'other'; choose from Descent"),
        ("memory --memory lact", "write FILE.py:NAME"),
        ("hybrid --mixer my_parts.py:MovingAverage", "--mixer mine=FILE.py:NAME"),
        ("hybrid --mixer mine=my_parts.py:built", "each block makes its own"),
        ("hybrid --mixer mine=fastweights:NeuralMemory", "is a MovingAverage, not a NeuralMemory"),
        (f"hybrid {MIXER} {MIXER}", "two mixers are called mine"),
    ],
)
def test_code_that_does_not_fit_the_model_is_refused(arguments, message, refused):
    refused(["levels", *arguments.split()], message)
