"""The examples, on tiny models."""

import io
import runpy
from functools import partial
from pathlib import Path

from stores import save_embedder
from tiny_models import STORY, save_tiny, tiny

import fastweights as fw


def test_the_router_learns_a_correction_and_keeps_it_for_the_next_run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/intents.py"))
    save_embedder(example["ENCODER"])
    monkeypatch.setattr(fw.layers, "LeastSquaresMemory", partial(fw.layers.LeastSquaresMemory, features=64))

    def guesses(*lines):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines) + "\n"))
        example["main"]()
        return [part.partition("]")[0] for part in capsys.readouterr().out.split("[")[1:]]

    assert guesses("I lost my card", "lost", "2 + 2 = ?", "sums") == ["", "lost"]
    assert guesses("2 + 2 = ?", "", "I lost my card") == ["sums", "lost"]


def test_the_long_text_example_plots_each_model_as_far_as_it_reads(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/long_text.py"))
    save_tiny(example["BASE"])
    fw.save_memory(fw.attach_memory(tiny(), window=16), "memory")
    Path("story.txt").write_text(STORY * 3, "utf-8")
    example["main"](["story.txt", "--memory", "memory", "--tokens", "256"])
    out = capsys.readouterr().out
    assert (out.count("on 256 tokens"), out.count("on 128 tokens")) == (3, 1) and Path(
        "runs/long-text.png"
    ).exists()
