"""Validation during a run, its logs, and `fastweights plot`."""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from helpers import FORMATS, TEXT
from training_cases import book, metrics, resume, stop_before_checkpoint, train, weights  # noqa: F401

from fastweights.cli import main
from fastweights.lab import plots

WATCHED = "--steps 7 --save-every 3 --validate-every 2"


@pytest.mark.parametrize(
    "options", ["--carry 2", pytest.param("--optimizer delta-gd", marks=pytest.mark.slow)]
)
def test_validation_changes_nothing_and_survives_a_stop(options, monkeypatch, capsys):
    assert train("unwatched", f"{WATCHED} {options} --validate-every 0") == 0
    assert "Validation" not in capsys.readouterr().err
    with monkeypatch.context() as patch:
        stop_before_checkpoint(patch, 6)
        assert train("run", f"{WATCHED} {options}") == 130
    assert resume("run") == 0
    curve = metrics("run")["validation_bits_per_byte"]
    assert [step for step, _ in curve] == [2, 4, 6, 7] and curve[-1][1] < curve[0][1]
    assert f"Validation at step 7: {curve[-1][1]:.3f} bits per byte\n" in capsys.readouterr().err
    assert weights("run") == weights("unwatched")
    assert metrics("run") == metrics("unwatched") | {"validation_bits_per_byte": curve}


def test_validation_scores_only_so_many_held_out_tokens():
    def last(out, tokens, ending):
        Path("held.txt").write_text(TEXT[:200].encode("ascii", "ignore").decode()[:64] + ending)
        assert (
            train(out, f"--held-out held.txt --carry 2 --validate-every 3 --validation-tokens {tokens}") == 0
        )
        return metrics(out)["validation_bits_per_byte"][-1][1]

    # One sample is then all of the text, which the final score reads in one piece.
    assert last("a", 64, "") == pytest.approx(metrics("a")["bits_per_byte"], rel=1e-5)
    assert last("b", 64, "#" * 64) == pytest.approx(metrics("a")["bits_per_byte"], rel=1e-5)
    assert last("c", 128, "#" * 64) > metrics("a")["bits_per_byte"] + 0.01


@pytest.mark.slow
def test_tensorboard_holds_each_step_once_after_a_stop_and_an_extension(monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with monkeypatch.context() as patch:
        stop_before_checkpoint(patch, 6)
        assert train("run", f"{WATCHED} --tracker tensorboard") == 130
    assert resume("run") == resume("run", "--steps 9") == 0
    result = metrics("run")
    assert resume("run", "--steps 10 --tracker none") == 0

    events = EventAccumulator("run/tensorboard").Reload()
    for part in ("training", "validation"):
        logged = [[event.step, event.value] for event in events.Scalars(f"{part}/bits_per_byte")]
        assert logged == [pytest.approx(point) for point in result[f"{part}_bits_per_byte"]]
    assert events.Scalars("held_out/bits_per_byte")[-1].value == pytest.approx(result["bits_per_byte"])
    assert events.Scalars("training/learning_rate")[0].value == pytest.approx(0.512 / 16)


class Wandb(MagicMock):
    """Stands in for the package and its server, which keeps each run's steps."""

    class Error(Exception):
        pass

    def install(self, monkeypatch):
        self.__spec__, self.steps, run = MagicMock(), [], self.init.return_value

        def log(figures, step, commit):
            self.steps.append(step)
            run.step = step + 1

        run.step, run.log, run.__exit__.return_value = 0, log, False
        monkeypatch.setitem(sys.modules, "wandb", self)
        return self


@pytest.mark.slow
def test_wandb_goes_on_with_the_same_run(monkeypatch):
    wandb = Wandb().install(monkeypatch)
    with monkeypatch.context() as patch:
        stop_before_checkpoint(patch, 6)
        assert train("run", f"{WATCHED} --tracker wandb") == 130
    assert resume("run") == 0
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == second["id"] and second["resume"] == "allow" and wandb.steps == [*range(1, 8)]
    summary = wandb.init.return_value.summary.update.call_args.args[0]
    assert summary["held_out/bits_per_byte"] == metrics("run")["bits_per_byte"]


def test_a_log_that_cannot_start_loses_nothing(monkeypatch, refused, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    refused(["train", "book.txt", "--out", "run", "--tracker", "wandb"], "fastweights[wandb]")
    Wandb().install(monkeypatch).init.side_effect = Wandb.Error("No API key.")
    assert train("run", "--tracker wandb") == 1
    assert "cannot start W&B (No API key); log in" in capsys.readouterr().err
    assert resume("run", "--tracker none") == 0


@pytest.mark.slow
def test_a_run_that_fails_at_once_leaves_no_log():
    assert train("run", "--tracker tensorboard --learning-rate 1e30") == 1
    assert not Path("run").exists()


@pytest.mark.slow
def test_wandb_itself_takes_a_run_offline(tmp_path, monkeypatch):
    places = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **places}.items():
        monkeypatch.setenv(name, value)
    import wandb

    try:
        assert train("run", f"{WATCHED} --tracker wandb") == resume("run", "--steps 8") == 0
    finally:
        wandb.teardown()
    files = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{Path('run/wandb/id').read_text()}.wandb"}
    assert any(b"validation/bits_per_byte" in file.read_bytes() for file in files)


@pytest.fixture
def figures(monkeypatch):
    saved, save = [], plots.save_figure

    def keep(figure, file):
        saved.append(figure)
        save(figure, file)

    for module in ("plots", "training.fit"):
        monkeypatch.setattr(f"fastweights.lab.{module}.save_figure", keep)
    return saved


def drawn(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


def test_a_plot_holds_the_curves_of_new_released_and_unfinished_runs(figures, capsys):
    assert train("_new$_$", WATCHED) == 0
    new = metrics("_new$_$")
    assert new["validation_bits_per_byte"] in drawn(figures[0].axes[0])

    runs = ["_new$_$", *(str(FORMATS / name) for name in ("v1/finished", "v2/unfinished", "v1/recall"))]
    assert main(["plot", *runs]) == 0
    assert Path("runs/plot.png").read_bytes().startswith(b"\x89PNG")
    lines, old = drawn(figures[1].axes[0]), metrics(runs[1])["training_bits_per_byte"]
    assert all(
        curve in lines for curve in (new["training_bits_per_byte"], new["validation_bits_per_byte"], old)
    )
    assert [pytest.approx(point, rel=1e-3) for point in old[:70]] in [x for x in lines if len(x) == 70]
    assert metrics(runs[3])["training_answer_loss"] in drawn(figures[1].axes[1])
    assert len(figures[1].legends[0].texts) == 4
    printed = capsys.readouterr().out
    assert "70 of 80" in printed and f"{new['bits_per_byte']:.4f}" in printed

    assert main(["plot", runs[0], "--by", "tokens", "--from-step", "3", "--out", "a.svg"]) == 0
    assert [x for x, _ in drawn(figures[2].axes[0])[0]] == [4 * 32 * step for step in range(3, 8)]


def test_what_cannot_be_plotted(refused):
    run = shutil.copytree(FORMATS / "v1/finished", Path("run"))
    refused(["plot", "run", "nowhere"], "nowhere holds no run")
    refused(["plot", "run", "--from-step", "81"], "use 80 or less")
    refused(["plot", "book.txt"], "holds no run")
    refused(["plot", "run", "--out", "book.txt"], "ends in .png")
    whole = metrics(run)
    for damage in ({"training_bits_per_byte": [1]}, {"bits_per_byte": "n/a"}, {"recall": [1]}):
        (run / "metrics.json").write_text(json.dumps(whole | damage))
        refused(["plot", "run"], "metrics.json is damaged")
    (run / "metrics.json").unlink()
    refused(["plot", "run"], "no checkpoint yet")
