"""A new run takes the settings that train well, and a stored one keeps its own."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import read_json
from safetensors import safe_open
from training_cases import book, resume, stop_before_checkpoint, train  # noqa: F401

from fastweights.lab.training.folder import checksum_of


def stored_group(run):
    with safe_open(Path(run, "last-step/optimizer.safetensors"), "pt") as file:
        return json.loads(file.metadata()["groups"])[0]


@pytest.mark.parametrize(
    ("name", "todays", "papers"),
    [
        ("delta-gd", dict(erasure=0.01, initial_lr=3), dict(erasure=1, initial_lr=0.3)),
        (
            "deep-momentum",
            dict(newton_schulz_steps=5, initial_lr=0.03),
            dict(newton_schulz_steps=0, initial_lr=0.1),
        ),
    ],
)
def test_a_run_of_version_4_keeps_the_papers_optimizer_even_without_a_checkpoint(
    name, todays, papers, monkeypatch
):
    assert train("new", f"--optimizer {name}") == 0
    with monkeypatch.context() as patch:
        stop_before_checkpoint(patch, 3)
        assert train("old", f"--optimizer {name}") == 130
    plan = read_json(file := Path("old/run.json"))
    plan = {key: x for key, x in plan.items() if key not in ("format_version", "checksum", "code")}
    file.write_text(json.dumps(plan | {"format_version": 4, "checksum": checksum_of(plan)}))
    assert resume("old", f"--optimizer {name}") == 0
    assert todays.items() <= stored_group("new").items() and papers.items() <= stored_group("old").items()


@pytest.mark.parametrize(("length", "periods"), [(32, [4, 8, 16]), (33, [8, 16, 32])])
def test_hopes_default_periods_end_inside_a_sample(length, periods, monkeypatch, capsys):
    monkeypatch.setattr("fastweights.lab.training.fit.fit", Mock(side_effect=KeyboardInterrupt))
    assert train("run", f"--model hope --length {length}") == 130
    assert read_json(Path("run/unfinished-run/config.json"))["continuum_periods"] == periods
    assert "cannot learn" not in capsys.readouterr().err
