"""A command takes the CPU kernels from its start or not at all, whatever its process did before."""

import shlex
from pathlib import Path

import pytest
from helpers import TEXT, make_model

from fastweights.cli import main
from fastweights.lab.samples.tokenizer import byte_tokenizer
from fastweights.ops import workload
from fastweights.pretrained import loading

COMMANDS = [
    "generate model The --tokens 3",
    "eval perplexity model a.txt",
    "eval needle model --task passkey --lengths 256 --samples 1",
    "eval surprise model a.txt",
    "compare --out out --model mag --task 'parity length=4' --set hidden_size=16 --set num_attention_heads=1 "
    "--set num_hidden_layers=1 --steps 2 --batch-tokens 8 --scored-tokens 8 --learning-rates 0.01 --seeds 1",
]


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: " ".join(command.split()[:2]))
def test_the_size_of_the_job_alone_decides(command, is_large, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_model(vocab_size=257, num_hidden_layers=1, chunk_size=64).save_pretrained("model")
    byte_tokenizer().save_pretrained("model")
    Path("a.txt").write_text(TEXT[:100], "utf-8")
    monkeypatch.setattr(workload, "_CHOICE", "auto")
    monkeypatch.setattr(
        loading, "_sees_ahead", lambda model: False
    )  # It runs before the job's size is known.
    monkeypatch.setattr(workload, "_lost", 0 if is_large else 1e12)
    if is_large:
        monkeypatch.setattr(workload, "_ALLOWANCE_IF_PLANNED", 1e6)
    choices = set()
    monkeypatch.setattr(workload, "takes_kernels", lambda work=0: bool(choices.add(workload._is_large())))
    assert main(shlex.split(command)) == 0
    assert choices == {is_large}
