"""What the commands share: `--device`, `--dtype`, paths with `~`, and users' text in their output."""

import io
import os
import shlex
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import FORMATS, SMALL_RUN, TEXT, read_json, write_babi

from fastweights.cli import main
from fastweights.models.base import CausalLM

FINISHED = FORMATS / "v1/finished"
COMMANDS = [
    f"train a.txt --out new {shlex.join(SMALL_RUN)}",
    "generate run The --tokens 2",
    "eval perplexity run a.txt --max-tokens 50",
    "eval needle run --task passkey --lengths 200 --samples 1",
    "eval babilong run --babi babi --task qa1 --lengths 200 --samples 1",
    "eval surprise run a.txt --max-tokens 50",
    "demo --steps 1 --max-length 128 --samples 1",
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text(TEXT, "utf-8")
    shutil.copytree(FINISHED, "run")
    write_babi(Path("babi"))


@pytest.fixture
def products():
    """The types that a model's linear layers have given."""
    seen = set()

    def record(module, _, output):
        if isinstance(module, torch.nn.Linear):
            seen.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(record):
        yield seen


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.slow
def test_the_device_and_the_type_are_honoured(command, products, monkeypatch):
    # If any part of the command took the default device, it would get one that cannot compute.
    monkeypatch.setattr("fastweights.common.devices.default_device", lambda: torch.device("meta"))
    assert main([*shlex.split(command), "--device", "cpu", "--dtype", "bfloat16"]) == 0
    assert torch.bfloat16 in products


@pytest.mark.parametrize("command", [*COMMANDS, "bench", "generate The --memory memory"])
def test_a_device_or_a_type_that_is_not_there_is_refused(command, refused):
    refused([*shlex.split(command), "--device", "cuda:99"], "--device is 'cuda:99'")
    refused([*shlex.split(command), "--dtype", "int8"], "--dtype")


@pytest.mark.parametrize(("options", "halved"), [([], True), (["--dtype", "float32"], False)])
def test_a_resumed_run_keeps_its_type_unless_given_another(options, halved, products, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(CausalLM, "forward", Mock(side_effect=KeyboardInterrupt))
        assert main([*shlex.split(COMMANDS[0]), "--dtype", "bfloat16"]) == 130
    assert main(["train", "--out", "new", "--resume", "--device", "cpu", *options]) == 0
    assert (torch.bfloat16 in products) == halved


def test_a_tilde_is_the_home_folder_or_else_part_of_a_name(monkeypatch):
    Path("home").mkdir()
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(Path("home").absolute()))
    for name in ("home/b.txt", "~draft.txt"):
        shutil.copy("a.txt", name)
    Path("home/r.toml").write_text('held-out = ["~/b.txt"]')
    assert main(["train", "~draft.txt", "--out=~/new", "--recipe=~/r.toml", *SMALL_RUN]) == 0
    assert read_json(Path("home/new/run.json"))["held_out_bytes"] == len(TEXT.encode())
    assert main(["eval", "perplexity", "~/new", "~/b.txt", "--max-tokens", "9", "--out", "~results"]) == 0
    assert Path("~results/perplexity.json").exists()
    assert main(["generate", "~/new", "~", "--tokens", "1"]) == main(["levels", "~/new"]) == 0


@pytest.mark.parametrize(
    "command",
    ["train ~no-one --out new", "generate ~no-one a", "levels ~no-one", "eval perplexity ~no-one a.txt"],
)
def test_an_unknown_users_name_is_a_missing_file(command, refused):
    refused(command.split(), "~no-one")


@pytest.mark.skipif(os.name == "nt", reason="Its names are not bytes.")
def test_a_run_is_refused_a_name_that_is_not_utf_8(refused):
    refused(["train", "a.txt", "--out", os.fsdecode(b"caf\xe9")], r"caf\udce9 is not UTF-8")


def test_a_memory_generates_in_the_type_that_it_is_given_or_else_was_read_in(products):
    Path("b.txt").write_text(TEXT[:300], "utf-8")
    assert main(["read", "b.txt", "--memory", "memory", "--model", "run", "--dtype", "bfloat16"]) == 0
    for options in ([], ["--dtype", "bfloat16"]):
        products.clear()
        assert (
            main(["generate", "The", "--memory", "memory", "--tokens", "2", "--device", "cpu", *options]) == 0
        )
        assert torch.bfloat16 in products


def test_output_that_cannot_spell_a_word_gets_escapes(monkeypatch):
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["generate", "run", "Łódź ", "--tokens", "1"]) == 0
    assert main(["generate", "Łódź", "a"]) == 1
    for stream in (sys.stdout, sys.stderr):
        assert b"\\u0141\xf3d\\u017a" in stream.buffer.getvalue()


def test_a_terminal_gets_no_control_characters_from_a_model(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["generate", "run", "a\x1b[2J\n\tb ", "--tokens", "1"]) == 0
    assert capsys.readouterr().out.startswith("a\\x1b[2J\n\tb ")


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids such names.")
def test_a_name_stays_text_in_results_and_errors(capsys, refused):
    name, shown = "[red]:smile: \x1b[2J\nerror\u202e", r"[red]:smile: \x1b[2J\nerror\u202e"
    refused(["train", name, "--out", "new"], shown)
    assert main(["train", "a.txt", "--out", name, *SMALL_RUN]) == 0
    assert main(["eval", "surprise", name, "a.txt", "--max-tokens", "9", "--out", name]) == 0
    printed = "".join(capsys.readouterr())
    assert f"{shown}/loss.png" in printed and f"{shown}/surprise.html" in printed
    assert r"generate $'[red]:smile: \x1b[2J\x0aerror\xe2\x80\xae'" in printed
    assert printed.replace("\n", "").isprintable()
