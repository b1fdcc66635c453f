"""Giving a finished run more steps."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import FORMATS, SMALL_RUN, TEXT, read_json, run_files
from training_cases import book, metrics, resume, stop_before_checkpoint, train, weights  # noqa: F401

from fastweights.cli import main
from fastweights.lab.training.settings import TrainingSettings

MORE = ["train", "--out", "run", "--resume", "--steps", "8"]


@pytest.mark.parametrize(
    "source",
    [
        "book.txt",
        pytest.param("--dataset dataset --held-out book.txt --optimizer muon", marks=pytest.mark.slow),
    ],
)
def test_at_a_constant_rate_extensions_equal_one_longer_run(source, tmp_path, monkeypatch):
    if "dataset" in source:
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
        Path("dataset").mkdir()
        Path("dataset/train.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in TEXT.splitlines()))
    command = ["train", *source.split(), *SMALL_RUN, "--schedule", "constant", "--warmup", "2"]
    assert main([*command, "--out", "whole", "--steps", "7"]) == main([*command, "--out", "run"]) == 0
    assert resume("run", "--steps 5") == resume("run", "--steps 7") == 0
    assert weights("run") == weights("whole") and metrics("run") == metrics("whole")
    assert read_json(Path("run/run.json"))["settings"]["extended_at"] == [3, 5]
    assert not Path("run/unfinished-run").exists()


def test_each_extension_keeps_the_model_that_it_replaces(refused, capsys):
    assert train("run") == 0
    Path("run/model.safetensors").chmod(0o600)
    finished = {name: x for name, x in run_files(Path("run")).items() if not name.startswith("last-step")}
    assert resume("run", "--steps 5") == 0
    assert "kept in run/step-3" in capsys.readouterr().err
    second = weights("run")
    Path("run/step-5").mkdir()
    refused(MORE, "run/step-5, which exists")
    Path("run/step-5").rmdir()
    assert main(MORE) == 0
    assert run_files(Path("run/step-3")) == finished and weights("run/step-5") == second != weights("run")
    assert Path("run/step-3/model.safetensors").stat().st_mode & 0o777 == 0o600
    assert main(["generate", "run/step-3", "a", "--tokens", "1"]) == 0


def test_an_extension_begins_new_samples_at_the_curriculums_last_length():
    options = dict(length=10, curriculum=[4], carry=3, batch_size=1)
    first, longer = (
        TrainingSettings(steps=7, **options),
        TrainingSettings(steps=9, extended_at=[7], **options),
    )
    assert [longer.batch_after(step) for step in range(6, 10)] == [6, 9, 10, 11]
    assert longer.tokens_by_step() == [
        *first.tokens_by_step(),
        first.training_tokens + 10,
        first.training_tokens + 20,
    ]


@pytest.mark.parametrize(
    "where",
    [
        "checkpoint",
        *(f"fastweights.lab.training.folder.RunFolder.{name}" for name in ("write_plan", "finish")),
    ],
)
@pytest.mark.slow
def test_a_stopped_extension_loses_nothing(where, monkeypatch, capsys):
    assert train("run", "--carry 2 --save-every 2 --validate-every 2") == 0
    before = run_files(shutil.copytree("run", Path("whole")))
    with monkeypatch.context() as patch:
        if where == "checkpoint":
            stop_before_checkpoint(patch, 8)
        else:
            patch.setattr(where, Mock(side_effect=KeyboardInterrupt))
        assert main(MORE) == 130
    begun = not where.endswith("write_plan")
    assert ("--out run --resume" in capsys.readouterr().err) == begun
    assert where.endswith("finish") or before.items() <= run_files(Path("run")).items()
    assert main(["generate", "run", "a", "--tokens", "1"]) == 0

    assert resume("run", "" if begun else "--steps 8") == resume("whole", "--steps 8") == 0
    assert weights("run") == weights("whole") != before["model.safetensors"]
    assert weights("run/step-3") == before["model.safetensors"]
    assert metrics("run") == metrics("whole")
    assert [step for step, _ in metrics("run")["validation_bits_per_byte"]] == [2, 3, 4, 6, 8]


@pytest.mark.slow
def test_an_extension_that_cannot_begin_leaves_the_run_as_it_was(refused, monkeypatch, capsys):
    assert train("run") == 0
    capsys.readouterr()
    refused([*MORE[:-1], "2"], "give more once it has finished")
    refused([*MORE, "--seed", "1"], "began with --seed 0")
    Path("book.txt").rename("moved.txt")
    refused(MORE, "book.txt", "if it has moved, give TEXT")
    Path("book.txt").write_text(TEXT.replace("whale", "shark"), "utf-8")
    refused(MORE, "not what the run in run trained on")
    Path("run/last-step/optimizer.safetensors").write_bytes(b"")
    refused([*MORE, "moved.txt"], "optimizer.safetensors is damaged", "remove run/last-step")

    shutil.rmtree("run/last-step")
    before = run_files(Path("run"))
    with monkeypatch.context() as patch:
        patch.setattr("fastweights.lab.training.batches.F.cross_entropy", lambda x, *_, **__: x.sum(1) / 0)
        assert main([*MORE, "moved.txt"]) == 1
    assert run_files(Path("run")) == before
    assert main([*MORE, "moved.txt"]) == 0


def test_an_unfinished_run_is_not_extended(refused):
    shutil.copytree(FORMATS / "v2/unfinished", "run")
    refused([*MORE[:-1], "90"], "once it has finished")


def test_a_released_run_goes_on_from_its_weights(capsys):
    # Its text is gone, but a stored unfinished run has the same as tokens.
    tokens = (FORMATS / f"v1/unfinished/unfinished-run/{part}.tokens" for part in ("train", "held-out"))
    Path("whale.txt").write_bytes(b"".join(file.read_bytes()[2::2] for file in tokens))
    before = metrics(shutil.copytree(FORMATS / "v1/finished", "run"))
    assert resume("run", "whale.txt --steps 100") == 0
    assert "kept only its weights, so the optimizer starts anew" in capsys.readouterr().err
    curve = metrics("run")["training_bits_per_byte"]
    assert curve[:80] == [pytest.approx(point) for point in before["training_bits_per_byte"]]
    assert curve[80] == [81, pytest.approx(curve[79][1], abs=0.3)] and curve[-1][0] == 100
    assert metrics("run")["training_tokens"] == 100 * 4 * 32


@pytest.mark.slow
def test_a_run_that_read_html_with_its_markup_is_extended_on_the_same_text():
    page = f"<html><body><p>{Path('book.txt').read_text('utf-8')}</p></body></html>"
    Path("page.html").write_text(page, "utf-8")
    assert main(["train", "page.html", "--out", "run", "--plain", *SMALL_RUN]) == 0
    plan = read_json(file := Path("run/run.json"))
    assert plan["train_bytes"] + plan["held_out_bytes"] == len(page.encode())
    del plan["settings"]["plain"], plan["settings"]["base"]
    file.write_text(json.dumps(plan | {"format_version": 3}))
    assert resume("run", "--steps 5") == 0
