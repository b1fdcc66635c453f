"""A run that was damaged is refused by the file's name, and one that meets a full disk loses nothing."""

import json
import os
import shutil
import stat
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import FORMATS, SMALL_RUN, TEXT, read_json, room_for

from fastweights.cli import main
from fastweights.lab.samples.tokenizer import byte_tokenizer
from fastweights.lab.training.checkpoints import Checkpoints

RESUME = ["train", "--out", "run", "--resume"]
TRAIN = ["train", "a.txt", "--out", "run", *SMALL_RUN]
PARTS = [
    "run.json",
    *(
        f"unfinished-run/{name}"
        for name in (
            "train.tokens",
            "held-out.tokens",
            "tokenizer.json",
            "tokenizer_config.json",
            "config.json",
        )
    ),
    *(
        f"unfinished-run/checkpoint-70/{name}"
        for name in ("model.safetensors", "optimizer.safetensors", "trainer_state.json")
    ),
]
DAMAGE = {
    "halved": lambda data: data[: len(data) // 4 * 2],
    "cut short": lambda data: data[:-2],
    "emptied": lambda _: b"",
    "zeroed": lambda data: bytes(len(data)),
    "doubled": lambda data: data * 2,
    "an empty object": lambda _: b"{}",
    "a list": lambda _: b"[1]",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text(TEXT, "utf-8")


def unfinished(version):
    run = shutil.copytree(FORMATS / version / "unfinished", Path("run"))
    (run / "unfinished-run/lock").touch()
    return run


def stopped_before_scoring(monkeypatch, *options):
    with monkeypatch.context() as patch:
        patch.setattr("fastweights.lab.training.metrics.Scoring.final", Mock(side_effect=KeyboardInterrupt))
        assert main([*TRAIN, *options]) == 130
    return Path("run/unfinished-run")


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_damaged_part_is_named(refused, version, part):
    whole = (file := unfinished(version) / part).read_bytes()
    for damage in DAMAGE.values():
        file.write_bytes(damage(whole))
        refused(RESUME, file.name)
    # In version 1, a checkpoint without this file is one that a kill cut short.
    if (version, file.name) != ("v1", "optimizer.safetensors"):
        file.unlink()
        refused(RESUME, file.name)


@pytest.mark.parametrize("part", [*PARTS[1:], "unfinished-run/checkpoint-70/checksums.json"])
def test_one_changed_bit_is_found(refused, part):
    data = bytearray((file := unfinished("v2") / part).read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    refused(RESUME, file.name)


def test_a_changed_plan_is_refused_and_a_reformatted_one_is_not(refused):
    plan = read_json(file := unfinished("v2") / "run.json")
    file.write_text(json.dumps(plan | {"held_out_bytes": 2 * plan["held_out_bytes"]}))
    refused(RESUME, "run.json is damaged")
    file.write_text(json.dumps(plan, sort_keys=True))
    assert main(RESUME) == 0


def test_a_new_run_does_not_take_over_checkpoints_that_lost_their_plan(refused):
    (unfinished("v2") / "run.json").unlink()
    refused([*TRAIN, "--resume"], "run.json is missing")


def test_another_models_checkpoint_is_refused(capsys):
    work = unfinished("v1") / "unfinished-run"
    shutil.copy(FORMATS / "v1/models/mag/model.safetensors", work / "checkpoint-70")
    assert main(RESUME) == 1
    assert "checkpoint-70 is damaged (model.safetensors" in capsys.readouterr().err


def test_version_1_tokens_of_another_tokenizer_must_spell_the_text(monkeypatch, refused, capsys):
    byte_tokenizer().train_new_from_iterator([TEXT], 300, show_progress=False).save_pretrained("words")
    work = stopped_before_scoring(monkeypatch, "--tokenizer", "words")
    plan = read_json(Path("run/run.json"))
    old = {name: plan[name] for name in ("settings", "train_bytes", "held_out_bytes")}
    Path("run/run.json").write_text(json.dumps({"format_version": 1, **old}))
    (work / "lock").touch()
    capsys.readouterr()
    for file in (work / "train.tokens", work / "held-out.tokens"):
        file.write_bytes(DAMAGE["halved"](whole := file.read_bytes()))
        refused(RESUME, f"{file.name} is damaged")
        file.write_bytes(whole)
    assert main(RESUME) == 0
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["metrics.json", "model.safetensors", "tokenizer.json", "config.json"])
def test_a_damaged_finished_run_keeps_its_checkpoints_and_is_saved_again(refused, name):
    run = shutil.copytree(FORMATS / "v1/finished", unfinished("v1"), dirs_exist_ok=True)
    (run / name).write_bytes(b"")
    refused(RESUME, f"{name} is damaged", "remove metrics.json")
    (run / "metrics.json").unlink()
    assert main(RESUME) == 0
    assert main(["generate", "run", "a", "--tokens", "1"]) == 0


def test_a_full_disk_at_a_checkpoint_is_one_line_and_the_run_goes_on_later(monkeypatch, capsys):
    def save(self, progress, *arguments, original=Checkpoints.save, **options):
        with room_for(1000 if progress.global_step == 2 else 10**8):
            original(self, progress, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save)
        assert main([*TRAIN, "--save-every", "1"]) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("error: cannot write run/unfinished-run/checkpoint-2 (")
    assert message.endswith("fastweights train --out run --resume")
    assert [path.name for path in Path("run/unfinished-run").iterdir() if path.is_dir()] == ["checkpoint-1"]
    assert main(RESUME) == 0
    assert main([*TRAIN, "--save-every", "1", "--out", "whole"]) == 0
    assert Path("run/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


def test_a_full_disk_at_the_last_save_keeps_the_checkpoints(monkeypatch, capsys):
    work = stopped_before_scoring(monkeypatch)
    with room_for(10_000):
        assert main(RESUME) == 1
    assert "error: cannot write run (" in capsys.readouterr().err
    assert set(Path("run").iterdir()) == {work, Path("run/run.json")}
    assert main(RESUME) == 0


@pytest.mark.parametrize("size", [100, 3000, 10_000], ids=["config", "tokenizer", "tokens"])
def test_a_full_disk_before_the_first_step_leaves_nothing(refused, size):
    with room_for(size):
        refused(TRAIN, "disk space")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes.")
@pytest.mark.parametrize("mask", [0o022, 0o002, 0o077])
def test_every_file_of_a_run_has_the_umasks_mode(monkeypatch, mask):
    def modes():
        paths = (path for path in Path("run").rglob("*") if path.name != "lock")
        return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths}

    before = os.umask(mask)
    try:
        stopped_before_scoring(monkeypatch)
        assert modes() == {(False, 0o666 & ~mask), (True, 0o777 & ~mask)}
        assert main(RESUME) == 0
        assert modes() == {(False, 0o666 & ~mask), (True, 0o777 & ~mask)}
    finally:
        os.umask(before)
