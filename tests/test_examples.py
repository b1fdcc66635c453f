"""The forecasting example on a made-up series, and the converted model's on a tiny base."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tiny_models import STORY, save_tiny, tiny

import fastweights as fw

forecast = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples/forecast.py")))


def test_the_split_is_the_standard_one_and_its_futures_do_not_meet():
    hours = torch.arange(17420)[None]
    futures = [forecast.windows(hours, part, 96)[1] for part in ("train", "validation", "test")]
    assert [len(future) for future in futures] == [8449, 2785, 2785]
    assert [(future.min(), future.max()) for future in futures] == [(96, 8639), (8640, 11519), (11520, 14399)]


def test_each_window_knows_its_channel_and_hour():
    found = forecast.windows(torch.arange(2 * 24_000).view(2, -1), "validation", 96)
    assert torch.equal(found.channel, found.past[:, 0] // 24_000)
    assert torch.equal(found.hour, found.past[:, 0] % 24)


def test_every_model_learns_a_daily_cycle(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(forecast.PARTS, "validation", (8640, 8800))
    monkeypatch.setitem(forecast.PARTS, "test", (8800, 9000))
    readings = np.sin(np.arange(9000)[:, None] * np.pi / 12 + np.arange(8))
    readings += 0.1 * np.random.default_rng(0).normal(size=readings.shape)
    np.savetxt(tmp_path / "a.csv", readings, delimiter=",", header="date")
    forecast.main([str(tmp_path / "a.csv"), "--horizons", "96", "--steps", "21"])
    linear, *networks = map(float, capsys.readouterr().out.splitlines()[2].split()[1:])
    assert linear == pytest.approx(0.02, abs=0.003) and max(networks) < 0.2


def test_a_missing_file_is_named_with_its_public_copy(tmp_path):
    with pytest.raises(SystemExit, match="a public copy is at https://"):
        forecast.main([str(tmp_path / "ETTh1.csv")])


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
