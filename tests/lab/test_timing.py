"""`bench` measures what it says, and outlives a case that fails. Nothing here asserts a speed."""

import json
import os
import re
import signal
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fastweights.cli import main
from fastweights.common.devices import OUT_OF_MEMORY
from fastweights.lab.timing import run
from fastweights.lab.timing.layers import ATTENTION, DEPTH_1, DEPTH_2, FLA, TITANS, layer_step
from fastweights.lab.timing.measure import Measurement, measure
from fastweights.lab.timing.settings import BenchSettings

MB = 2**20


def bench(out, *options):
    small = ["--lengths", "64", "--width", "16", "--heads", "2", "--repeats", "1"]
    assert main(["bench", "--out", str(out), *small, *options]) == 0
    assert (out / "bench.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((out / "bench.json").read_bytes())


@pytest.fixture(autouse=True)
def without_peers(monkeypatch):
    monkeypatch.setattr(run, "absent_peers", lambda _: {TITANS: "not installed", FLA: "needs a GPU"})


@pytest.mark.slow
def test_a_run_outlives_a_length_that_no_machine_can_hold(tmp_path, capsys):
    results = bench(tmp_path, "--lengths", f"{2**50}, 70")
    table = capsys.readouterr().out
    assert results["format_version"] == 1 and results["settings"]["lengths"] == [70, 2**50]
    assert results["device"] in table and results["versions"]["torch"]
    assert list(results["cases"]) == [DEPTH_1, DEPTH_2, ATTENTION]
    for short, long in results["cases"].values():
        assert re.search(f" {short['tokens_per_second']:,.0f} +out of memory\n", table)
        assert short["peak_bytes"] > 0
        assert long == {"tokens_per_second": None, "peak_bytes": None, "failure": OUT_OF_MEMORY}
    assert "Left out: titans-pytorch (not installed), fla-core (needs a GPU)\n" in table


def test_speed_counts_every_row(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "measure", lambda *_: Measurement(0.5, MB))
    assert bench(tmp_path, "--batch-size", "3")["cases"][DEPTH_2][0]["tokens_per_second"] == 3 * 64 / 0.5


def test_a_run_without_one_figure_says_why_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "measure", lambda *_: Measurement(failure="RuntimeError: no kernel"))
    bench(tmp_path, "--lengths", "64,128")
    assert capsys.readouterr().out.count("full attention failed: RuntimeError: no kernel") == 1


def test_a_backend_that_does_not_fit_ends_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "measure", lambda *_: Measurement(failure="ValueError: it needs a GPU"))
    assert main(["bench", "--out", str(tmp_path)]) == 1
    assert capsys.readouterr().err == "error: it needs a GPU\n"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [DEPTH_1, DEPTH_2, ATTENTION, FLA])
def test_a_step_computes_every_gradient_or_none(name, dtype, monkeypatch):
    def kernel(q, k, v, *, g, beta, **_):
        assert q.dtype == k.dtype == v.dtype == getattr(torch, dtype)
        return (q * k * v * (g * beta)[..., None]).to(v.dtype), None

    monkeypatch.setitem(
        sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=kernel)
    )
    setup = partial(BenchSettings, batch_size=2, width=16, heads=2, dtype=dtype, backend="auto", device="cpu")
    assert all(gradient.isfinite().all() for gradient in layer_step(name, 70, setup())())
    y = layer_step(name, 70, setup(forward_only=True))()
    assert y.shape == (2, 70, 16) and y.dtype == getattr(torch, dtype) and not y.requires_grad


def allocating():
    held = torch.empty(16 * MB, dtype=torch.uint8)

    def step():
        pair = [held.new_empty(2 * MB), held.new_empty(3 * MB)]
        pair.clear()
        held.new_empty(4 * MB)

    return step


@pytest.mark.slow
def test_the_peak_is_the_most_that_a_step_holds_at_once():
    assert measure(allocating, 1).peak_bytes == 5 * MB


@pytest.mark.parametrize(
    ("build", "timeout", "failure"),
    [
        (partial(signal.raise_signal, signal.SIGKILL), None, OUT_OF_MEMORY),
        (partial(os._exit, 3), None, "crashed with status 3"),
        (partial(divmod, 1, 0), None, "ZeroDivisionError: "),
        (partial(time.sleep, 60), 0.1, "out of time"),
    ],
)
def test_a_failure_is_a_result(build, timeout, failure):
    assert measure(build, 1, timeout).failure.startswith(failure)


@pytest.mark.parametrize(
    "options",
    [
        *(["--lengths", text] for text in ("", "0", "-5", "4x", "4,096", "64,,128")),
        ["--heads", "3"],
        ["--dtype", "int8"],
        ["--backend", "fast"],
        ["--repeats", "0"],
    ],
)
def test_a_bad_option_gets_one_line_before_any_work(options, tmp_path, capsys):
    assert main(["bench", "--out", str(tmp_path / "out"), *options]) != 0
    printed = capsys.readouterr()
    assert not printed.out and printed.err.startswith("error: ") and printed.err.count("\n") == 1
    assert not (tmp_path / "out").exists()
