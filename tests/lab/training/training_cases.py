"""What the tests of whole training runs share."""

from pathlib import Path

import pytest
from helpers import SMALL_RUN, TEXT, read_json

from fastweights.cli import main
from fastweights.lab.training.checkpoints import Checkpoints


@pytest.fixture(autouse=True)
def book(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text(TEXT, "utf-8")


def train(out, options=""):
    return main(["train", "book.txt", "--out", out, *SMALL_RUN, *options.split()])


def resume(out, options=""):
    return main(["train", "--out", out, "--resume", *options.split()])


def metrics(out):
    return read_json(Path(out, "metrics.json"))


def weights(out):
    return Path(out, "model.safetensors").read_bytes()


def stop_before_checkpoint(patch, step):
    """As if Ctrl-C were pressed when `step` has been logged, and not yet saved."""

    def save(self, progress, *arguments, original=Checkpoints.save, **options):
        if progress.global_step == step:
            raise KeyboardInterrupt
        original(self, progress, *arguments, **options)

    patch.setattr(Checkpoints, "save", save)
