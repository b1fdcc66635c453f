"""The runner of benchmarks/speed, on rows that report made-up times."""

import re
from argparse import Namespace
from contextlib import contextmanager
from importlib import import_module

import pytest
from helpers import ROOT


@pytest.fixture
def speed(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import_module("speed.runner")
    return import_module("speed")


@pytest.fixture
def run(speed, monkeypatch, tmp_path, capsys):
    def output(cases, **changes):
        monkeypatch.setattr(speed.runner, "all_cases", lambda bench: cases)
        options = dict(data=None, only=re.compile(""), targets=False, seed=0, out=tmp_path, repeats=None)
        status = speed.runner.run(Namespace(avx2=False, cpu_time=False, **options | changes))
        return status, capsys.readouterr().out

    return output


def row(speed, name, seconds, calls, **options):
    """Our job takes `seconds`, and the rival's takes two."""

    def job(side, seconds):
        return lambda: calls.append(side) or speed.cases.Timing(seconds)

    @contextmanager
    def prepare():
        yield speed.cases.Rivals(job(name, seconds), job("rival", 2))
        calls.append("closed")

    return speed.cases.Case(name, "input", "rival", prepare, repeats=1, **options)


def test_rivals_take_turns_and_the_row_furthest_from_its_target_is_first(speed, run):
    calls = []
    status, out = run(
        [row(speed, "a", 3, calls), row(speed, "b", 1, [], target=0.25), row(speed, "c", 1, [])]
    )
    assert (status, calls) == (0, ["a", "rival", "a", "rival", "closed"])
    rows = [line.split("input")[0].split() for line in out.splitlines() if "input" in line]
    assert rows == [["0.50", "missed", "0.25", "b"], ["1.50", "a"], ["0.50", "c"]]


def test_a_run_resumes_unless_its_options_changed(speed, run, tmp_path):
    cases = [row(speed, "a", 3, first := []), row(speed, "b", 3, second := [])]
    run(cases, only=re.compile("^a"))
    with next(tmp_path.glob("*.jsonl")).open("a") as file:
        file.write('\n{"b, inp')
    assert run(cases) == run(cases)
    assert (first.count("closed"), second.count("closed")) == (1, 1)
    run(cases, seed=1)
    assert first.count("closed") == 2


def test_a_missing_peer_or_a_failure_stops_no_other_row(speed, run):
    absent = speed.cases.Case("a", "input", "rival", lambda: speed.cases.peer("no_such_peer", "such-peer"))
    status, out = run([absent, row(speed, "b", 3, [])])
    assert status == 0 and "Skipped a: pip install such-peer" in out and "1.50" in out
    status, out = run([speed.cases.Case("c", "input", "rival", lambda: 1 / 0), row(speed, "d", 5, [])])
    assert status == 1 and "Failed: c, input: ZeroDivisionError" in out and "2.50" in out


def test_a_seed_changes_the_sizes_and_every_row_has_its_own_name(speed, tmp_path):
    benches = [speed.cases.Bench(None, tmp_path, seed) for seed in range(4)]
    names = [[(case.name, case.input) for case in speed.runner.all_cases(bench)] for bench in benches]
    assert all(len(set(each)) == len(names[0]) for each in names)
    assert len(set(map(tuple, names))) == len(benches)
    assert benches[0].size(2048) == 2048 and not any(bench.size(64, 16) % 16 for bench in benches)
