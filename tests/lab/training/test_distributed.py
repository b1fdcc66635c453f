"""Two processes under `torchrun` train as one does."""

import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from distributed_worker import gradients
from helpers import SMALL_RUN, TEXT, read_json
from safetensors.torch import load_file
from tiny_models import save_tiny, tiny
from torch.distributed.run import parse_args
from typer import Typer
from typer.main import get_command

from fastweights.cli import main
from fastweights.cli.train import train as train_command
from fastweights.lab.training.folder import RunFolder
from fastweights.lab.training.prepared import prepare
from fastweights.lab.training.processes import Processes
from fastweights.lab.training.settings import TrainingSettings

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
TORCHRUN += ["--local-addr", "127.0.0.1"]
SIZES = dict(hidden_size=16, num_hidden_layers=2, chunk_size=8, intermediate_size=16)
CASES = {
    "mag": dict(tasks=["text", "text", "passkey", "number"], length=32, carry=4, accumulate=2),
    "mac": dict(variant="mac", length=80, gradient_checkpointing=True),
    "hope": dict(model="hope", length=40, carry=2),
    "parts": dict(memory="ttt-linear", length=24, carry=2, gradient_checkpointing=True),
}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("fastweights.common.devices.default_device", lambda: torch.device("cpu"))


def test_torchrun_passes_every_option_on():
    # It refuses any that could be an abbreviation of two of its own.
    (app := Typer(add_completion=False)).command()(train_command)
    options = [parameter.opts[0] for parameter in get_command(app).params]
    assert parse_args(["-m", "fastweights", "train", *options]).training_script_args == ["train", *options]


@pytest.mark.slow
def test_two_processes_get_the_gradients_of_one(tmp_path):
    # Short documents, so that the processes meet resets at different places.
    (text := tmp_path / "a.jsonl").write_text(
        "\n".join(f'{{"text": "{"whale " * (i % 29)}"}}' for i in range(99))
    )
    runs = {(name, way): tmp_path / f"run-{name}-{way}" for name in CASES for way in ("ddp", "fsdp")}
    cases = {run: dict(changes=SIZES, parallel=way, **CASES[name]) for (name, way), run in runs.items()}
    # One process gets a row of text and a row of recall, and the other only recall.
    cases[tmp_path / "run-base"] = dict(
        base=str(save_tiny(tmp_path / "base")),
        changes=dict(window=16, dim=16, heads=1, source="embeddings"),
        tasks=["text", "passkey", "passkey", "passkey"],
        length=100,
    )
    # Each process has its own dreams, but no weight moves here, so they add nothing to any gradient.
    tiny("mag").save_pretrained(origin := tmp_path / "origin")
    for way in ("ddp", "fsdp"):
        cases[tmp_path / f"run-dreams-{way}"] = dict(init_from=str(origin), dreams=1, length=8, parallel=way)
    for run, options in cases.items():
        settings = TrainingSettings(texts=[str(text)], **options)
        with (folder := RunFolder(run)).claim():
            prepare(settings, settings.split_texts(run), folder)
    subprocess.run(
        [*TORCHRUN, Path(__file__).with_name("distributed_worker.py"), tmp_path], check=True, timeout=300
    )
    for run, options in cases.items():
        alone = gradients(run, Processes())
        # A new branch's gate is zero, so only the guide reaches what is behind it.
        reached = "gates.features.weight", ".gate" if "base" in options else "qkv.weight"
        assert all(g.any() for name, g in alone.items() if name.endswith(reached))
        for rank in range(2):
            shared = load_file(run / f"gradients-{rank}.safetensors")
            torch.testing.assert_close(shared, alone, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
@pytest.mark.slow
def test_a_run_killed_in_a_step_resumes_to_the_same_loss(way, tmp_path):
    (tmp_path / "book.txt").write_text(TEXT, "utf-8")
    options = [str(tmp_path / "book.txt"), *SMALL_RUN, "--steps", "48", "--save-every", "8", "--carry", "3"]
    # At this width the default rate is so high that differences of rounding grow with each step.
    options += ["--validate-every", "6", "--learning-rate", "0.005"]
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    command = [
        *TORCHRUN,
        "-m",
        "fastweights",
        "train",
        *options,
        "--parallel",
        way,
        "--out",
        killed,
        "--resume",
    ]
    with psutil.Popen(command) as launcher:
        while not any(killed.glob("unfinished-run/checkpoint-*/optimizer.safetensors")):
            assert launcher.poll() is None
            time.sleep(0.005)
        time.sleep(0.02)
        for process in (*launcher.children(recursive=True), launcher):
            process.kill()
    assert not (killed / "metrics.json").exists()

    printed = subprocess.run(command, check=True, timeout=300, capture_output=True, text=True)
    assert printed.stdout.count("memory writing") == 1
    assert "step 5/48" not in printed.stderr and printed.stderr.count("step 48/48") == 1
    assert main(["train", *options, "--out", str(whole)]) == 0
    resumed, alone = (read_json(run / "metrics.json") for run in (killed, whole))
    assert len(resumed["validation_bits_per_byte"]) == 8
    for name in ("training_bits_per_byte", "validation_bits_per_byte", "bits_per_byte"):
        torch.testing.assert_close(torch.tensor(resumed[name]), torch.tensor(alone[name]), rtol=1e-3, atol=0)

    # What two processes have finished, one extends.
    for run in (killed, whole):
        assert main(["train", "--out", str(run), "--resume", "--steps", "54"]) == 0
    resumed, alone = (read_json(run / "metrics.json")["bits_per_byte"] for run in (killed, whole))
    assert resumed == pytest.approx(alone, rel=1e-3)


@pytest.mark.slow
def test_a_mistake_is_reported_once_and_no_process_is_left_waiting(tmp_path):
    command = [
        *TORCHRUN,
        "-m",
        "fastweights",
        "train",
        "a.txt",
        "--out",
        tmp_path / "new",
        "--batch-size",
        "3",
    ]
    result = subprocess.run(command, timeout=300, capture_output=True, text=True)
    assert result.returncode and result.stderr.count("error: --batch-size 3 does not divide among 2") == 1
    assert not (tmp_path / "new").exists()
