"""`fastweights compare`, as a user runs it."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from fastweights.cli import main
from fastweights.lab.compare.trial import Trial

ROOT = Path(__file__).parents[3]
SMALL = shlex.split(
    "compare --out out --set hidden_size=16 --set num_attention_heads=1 --set num_hidden_layers=1 "
    "--steps 2 --batch-tokens 64 --scored-tokens 64 --learning-rates 0.01 --seeds 1"
)
PARITY = "--task 'parity length=4'"
CODE = """
import fastweights as fw

def echo(rng, rows, training, vocab_size=5, shift=0):
    ids = rng.integers(vocab_size, size=(rows, 8))
    return ids, ids + shift

def locker(rng, depth):
    fact = fw.data.Fact.of("Locker {value}.", str(rng.integers(10)))
    return fw.data.Problem([fact], [depth], " Locker", fact.value)

class Descent(fw.ops.Rule):
    def step(self, w, gradient, gates):
        return w.replace(value=w.value - gates.lr * gradient)
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(CODE)
    Path("book.txt").write_text("Call me Ishmael. " * 100)


@pytest.fixture
def trained(monkeypatch):
    """Runs a comparison, and returns the model's kind, the rate and the seed of each trial that it ran."""
    trials, run = [], Trial.run

    def recording(trial, device):
        trials.append((trial.model.identity["kind"], trial.point["learning_rate"], trial.seed))
        return run(trial, device)

    def compare(options):
        trials.clear()
        assert main([*SMALL, *shlex.split(options)]) == 0
        return trials.copy()

    monkeypatch.setattr(Trial, "run", recording)
    return compare


def rows(task=0, out="out"):
    return json.loads(Path(out, "compare.json").read_bytes())["tasks"][task]["models"]


def test_a_model_learns_a_users_task_at_the_rate_that_works(trained, capsys):
    trials = trained(
        "--model 'window name=A|B' --task mine.py:echo --steps 20 --seeds 2 --learning-rates 1e-9,0.03,1e30"
    )
    assert trials == [("window", 1e-9, 0), ("window", 0.03, 0), ("window", 1e30, 0), ("window", 0.03, 1)]
    (row,) = rows()
    assert row["levels"][""] == {"mean": 1, "interval": [1, 1], "seeds": [1, 1]} and row["edge"] is None
    assert row["search"][0]["validation_loss"] > 1 and row["search"][2]["validation_loss"] is None
    assert "100.0 ± 0.0" in capsys.readouterr().out and Path("out/compare.png").exists()
    assert r"| A\|B | 100.0 ± 0.0 | 0.03 |" in Path("out/compare.md").read_text("utf-8")


def test_divergence_and_unequal_sizes_are_reported(trained, capsys):
    trained(f"--model 'window intermediate_size=8' {PARITY} --steps 4 --learning-rates 1e30,1e31")
    out = capsys.readouterr().out
    assert all(text in out for text in ("diverged  1e+30 (low)", "% off the"))
    assert "which its scores leave out" not in out  # It has no scores.


@pytest.mark.slow
def test_only_what_is_new_or_changed_is_trained(trained):
    assert trained(f"--model window {PARITY}") == [("window", 0.01, 0)]
    assert trained(f"--model 'window name=Renamed' --model llama {PARITY} --seeds 2") == [
        ("llama", 0.01, 0),
        ("window", 0.01, 1),
        ("llama", 0.01, 1),
    ]
    for change in (
        "--steps 3",
        "--set window_size=2",
        "--optimizer sgd",
        "--scored-tokens 32",
        "--schedule cosine",
    ):
        assert len(trained(f"--model window {PARITY} {change}")) == 1
    assert len(trained("--model window --task 'parity length=5'")) == 1

    trained(f"--model 'window optimizer=sgd' --model window {PARITY} --optimizer adamw")
    own, shared = (row["search"] for row in rows())
    trained(f"--model window {PARITY} --optimizer sgd")
    assert rows()[0]["search"] == own != shared


@pytest.mark.slow
def test_changed_code_or_text_is_trained_again_and_moved_files_are_not(trained):
    def options(code, book):
        tasks = f"--task 'text files={book} length=16' --task '{code}:locker files={book} length=32'"
        return f"--model 'lmm rule={code}:Descent' --model llama {tasks}"

    assert len(trained(options("mine.py", "book.txt"))) == 4
    assert 4 < rows(0)[0]["levels"][""]["mean"] < 9 and rows(1)[0]["levels"][""]["mean"] == 0
    assert not trained(options(shutil.copy("mine.py", "moved.py"), shutil.copy("book.txt", "moved.txt")))
    Path("mine.py").write_text(f"{CODE}\nchanged = True\n")
    assert [kind for kind, *_ in trained(options("mine.py", "book.txt"))] == ["lmm", "lmm", "llama"]
    Path("book.txt").write_text("Call me Ahab. " * 100)
    assert len(trained(options("mine.py", "book.txt"))) == 4


@pytest.mark.slow
def test_killed_jobs_end_and_resume_to_the_results_of_one_process(trained):
    options = "--model llama --task mine.py:echo --steps 30 --seeds 6"
    command = [sys.executable, "-m", "fastweights", *SMALL, *shlex.split(options), "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while len(list(Path().glob("out/trials/*.json"))) < 2:
            assert process.poll() is None
            time.sleep(0.01)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    deadline = time.monotonic() + 20
    while any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    written = {file: file.stat().st_mtime_ns for file in Path().glob("out/trials/*.json")}
    assert len(workers) >= 2 and not trained(f"{options} --jobs 2")  # Other processes train.
    assert all(file.stat().st_mtime_ns == when for file, when in written.items())
    trained(f"{options} --out alone")
    resumed, alone = (
        {
            file.name: json.loads(file.read_bytes())["result"]["test"]
            for file in Path(out).glob("trials/*.json")
        }
        for out in ("out", "alone")
    )
    assert resumed == alone and len({test["loss"] for test in alone.values()}) == 6


@pytest.mark.slow
def test_the_published_recipe_runs(trained):
    recipe = ROOT / "recipes" / "compare-family.toml"
    trained(
        f"--recipe {shlex.quote(str(recipe))} --widen 0 --set hidden_size=64 --set num_attention_heads=4 "
        "--task 'mqar pairs=2,5 vocab_size=12'"
    )
    assert len(rows()) == 14 and not any(row["diverged"] for row in rows())
    assert all(row["parameters"] == pytest.approx(row["budget"], rel=0.05) for row in rows())


def test_stored_trials_are_reused_or_refused(trained, capsys):
    shutil.copytree(ROOT / "tests" / "formats" / "v1" / "comparison", "out")
    options = "--model llama --model 'mag memory_starts_empty=false'"
    options += " --task 'mqar pairs=1,2 vocab_size=8' --steps 30"
    assert not trained(options)
    assert [row["levels"]["pairs=2"]["mean"] for row in rows()] == [0.3125, 0.1875]
    file = next(Path().glob("out/trials/*.json"))
    later = json.dumps(json.loads(file.read_bytes()) | {"format_version": 99})
    for content, remedy in ((later, "upgrade fastweights"), (later[:50], "delete it")):
        file.write_text(content)
        assert main([*SMALL, *shlex.split(options)]) == 1 and remedy in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (PARITY, "no --model"),
        (f"--model mag --model mag {PARITY}", "twice"),
        (f"--model gpt {PARITY}", "choose from llama"),
        (f"--model 'mag depth' {PARITY}", "no value"),
        (f"--model '' {PARITY}", "empty"),
        (f"--model 'mag windw_size=3' {PARITY}", "window_size"),
        (f"--model 'mag vocab_size=3' {PARITY}", "follows from the task"),
        (f"--model 'mag rule=mine.py:echo' {PARITY}", "no rule"),
        (f"--model 'llama window_size=3' {PARITY}", "no setting 'window_size'"),
        (f"--model 'llama hidden_act=3' {PARITY}", "hidden_act"),
        (f"--model 'llama optimizer=lion' {PARITY}", "one of adamw"),
        (f"--model mag {PARITY} --set width=3", "cannot change 'width'"),
        (f"--model mag {PARITY} --learning-rates 1,fast", "give numbers"),
        (f"--model mag {PARITY} --learning-rates 0,1", "above 0"),
        (f"--model mag {PARITY} --widen 1", "more --learning-rates"),
        (f"--model mag {PARITY} --seeds 0", "from 1"),
        ("--model mag --task sudoku", "choose from mqar"),
        ("--model mag --task 'mqar keys=3'", "choose from pairs"),
        ("--model mag --task 'mqar pairs=8 length=16'", "from 32"),
        ("--model mag --task 'mqar pairs=2,4 length=16,32,64'", "different numbers"),
        ("--model mag --task 'mqar steps=1.5'", "whole number"),
        ("--model mag --task text", "files=PATH"),
        ("--model mag --task 'text files=book.txt'", "lower length"),
        ("--model mag --task 'text files=book.txt test=mine.py'", "give both"),
        (
            "--model mag --task 'text files=book.txt validation=mine.py test=mine.py'",
            "both validation and test",
        ),
        ("--model mag --task 'passkey files=book.txt length=20'", "too short"),
        ("--model mag --task mine.py:locker", "files="),
        ("--model mag --task 'mine.py:echo shift=5'", "outside 0 to 4"),
        ("--model mag --task 'mine.py:echo shift=0.5'", "whole numbers"),
    ],
)
def test_bad_input_is_refused_before_any_training(refused, monkeypatch, options, phrase):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    refused([*SMALL, *shlex.split(options)], phrase)


def test_a_mixer_that_looks_ahead_is_refused_before_any_training(refused):
    Path("ahead.py").write_text(
        "import torch\n"
        "class Ahead(torch.nn.Module):\n"
        "    def __init__(self, dim, heads): super().__init__()\n"
        "    def forward(self, x, state, mask, reset): return x.roll(-1, 1), None\n"
    )
    models = "--model llama --model 'hybrid layer_pattern=Ahead mixer=ahead.py:Ahead'"
    refused([*SMALL, *shlex.split(f"{models} {PARITY}")], "depend on later tokens")


def test_a_block_rule_whose_chunk_holds_the_whole_sample_is_pointed_out(trained, capsys):
    for chunk_size, said in (4, True), (2, False):
        trained(f"--model 'lact chunk_size={chunk_size}' {PARITY}")
        assert ("its memory does nothing" in capsys.readouterr().err) == said
