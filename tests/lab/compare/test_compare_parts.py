"""The search, the intervals, the tasks' samples and the models' sizes, without any training."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fastweights.common.plugins import load_object
from fastweights.common.sources import code_checksums, code_digest
from fastweights.lab.compare.learners import make_learner
from fastweights.lab.compare.report import summary, t_95
from fastweights.lab.compare.search import Search
from fastweights.lab.compare.settings import Entry, Settings, Training
from fastweights.lab.compare.tasks import Task, predictions
from fastweights.lab.compare.trial import Result, Scores, Trial
from fastweights.lab.samples.probes import IGNORED

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}


def searched(loss_at, rates, widen=0, **axes):
    """A finished search of two seeds. The test's loss prefers the rates that validation does not."""
    search = Search({"learning_rate": rates, **axes}, widen, 2)
    while missing := search.missing():
        for point, seed in missing:
            loss = loss_at(*dict(point).values())
            scores = [None if loss is None else Scores(loss=sign * loss, levels={}) for sign in (1, -1)]
            facts = dict(losses=[], seconds=0, processor_seconds=0, device="cpu", versions={})
            search.results[point, seed] = Result(validation=scores[0], test=scores[1], **facts)
    return search


def outcome(search, name="learning_rate"):
    return search.axes[name], dict(search.best)[name], search.edges.get(name)


@pytest.mark.parametrize(
    ("ideal", "widen", "rates", "best", "edge"),
    [
        (2, 5, [1, 2, 4], 2, None),
        (9, 0, [1, 2, 4], 4, "highest"),
        (9, 1, [1, 2, 4, 8], 8, "highest"),
        (9, 5, [1, 2, 4, 8, 16], 8, None),
        (0.1, 2, [0.25, 0.5, 1, 2, 4], 0.25, "lowest"),
    ],
)
def test_validation_chooses_the_rate_and_the_grid_widens_at_an_edge(ideal, widen, rates, best, edge):
    search = searched(lambda rate: abs(math.log(rate / ideal)), [4, 1, 2], widen)
    assert outcome(search) == (rates, best, edge)
    assert {(point[0][1], seed) for point, seed in search.results} == {(rate, 0) for rate in rates} | {
        (best, 1)
    }


def test_a_search_goes_below_rates_that_diverge():
    search = searched(lambda rate: None if rate >= 1 else 1 - rate, [1, 2], widen=3)
    assert outcome(search) == ([0.25, 0.5, 1, 2], 0.5, None)
    assert searched(lambda rate: 1, [1]).edges == {}


def test_each_setting_is_searched_with_the_rate_and_widens_by_itself():
    search = searched(lambda rate, x, y: abs(x - 100) + abs(rate - 4) + y, [1, 2, 4], 3, x=[1, 10], y=[0, 1])
    assert outcome(search) == ([1, 2, 4, 8], 4, None) and outcome(search, "x") == (
        [1, 10, 100, 1000],
        100,
        None,
    )
    assert outcome(search, "y") == ([0, 1], 0, "lowest") and len(search.results) == 4 * 4 * 2 + 1


def test_intervals_are_students():
    assert [t_95(n) for n in (1, 2, 9, 100)] == pytest.approx([12.706, 4.303, 2.262, 1.984], abs=1e-3)
    assert summary([1, 2, None, 3])["interval"] == pytest.approx([2 - 2.484, 2 + 2.484], abs=1e-3)
    assert summary([1, None]) == {"mean": 1, "interval": None, "seeds": [1, None]}
    assert summary([None])["mean"] is None


def task(kind, tmp_path, **settings):
    return Task(Entry(kind, kind, settings), Training(steps=40, batch_tokens=64), tmp_path / "out")


def model(kind, shared=SIZES, **settings):
    entry = Entry(kind, kind, settings)
    return make_learner(
        entry, Settings(models=[entry], tasks=[entry], changes=shared), task("parity", Path(), vocab_size=257)
    )


@pytest.mark.parametrize("kind", ["full", "window", "hope-attention"])
def test_a_shared_setting_passes_over_a_model_that_has_no_use_for_it(kind):
    shared = SIZES | dict(window_size=4, memory_rule="minibatch", continuum_gated=True)
    assert ("window_size=4" in repr(model(kind, shared).build())) == (kind == "window")


def test_trials_that_had_the_papers_defaults_are_not_taken_for_todays(tmp_path):
    for settings in ({}, {"continuum_gated": False}):
        stored = Trial(model("hope", **settings), task("parity", tmp_path), {}, 0, tmp_path).identity
        assert stored["model"]["settings"].get("continuum_gated") == (None if settings else True)
    for optimizer in ("adamw", "delta-gd"):
        trial = Trial(model("mag", optimizer=optimizer), task("parity", tmp_path), {}, 0, tmp_path)
        assert ("optimizer_defaults" in trial.identity) == (optimizer == "delta-gd")


def test_levels_join_one_by_one_with_equal_tokens(tmp_path):
    mqar = task("mqar", tmp_path, pairs=(2, 4, 8), vocab_size=20)
    shapes = [mqar.batch(0, step)[0].shape for step in range(40)]
    assert [set(shapes[:10]), set(shapes[10:20])] == [{(8, 8)}, {(8, 8), (4, 16)}]
    assert set(shapes[20:23]) == set(shapes) == {(8, 8), (4, 16), (2, 32)}
    first, again, *others = (mqar.batch(*key)[0].tolist() for key in ((0, 0), (0, 0), (1, 0), (0, 1)))
    assert first == again and first not in others


@pytest.mark.parametrize("named", [False, True])
def test_text_keeps_its_three_parts_apart(tmp_path, named):
    files = {"files": "a" * 1800, "validation": "é" * 50, "test": "c" * 100}
    files = files if named else {"files": "".join(files.values())}
    for name, text in files.items():
        (tmp_path / f"{name}.txt").write_text(text, "utf-8")
    (level,) = task(
        "text", tmp_path, length=8, **{x: str(tmp_path / f"{x}.txt") for x in files}
    ).levels.values()
    for part, letter in (("train", "a"), ("validation", "é"), ("test", "c")):
        _, targets = level.draw(np.random.default_rng(0), 5000, part)
        assert set(targets.flat) == set(letter.encode())
        assert part == "train" or targets.size == 96  # every whole window, once


def test_a_model_that_knows_nothing_needs_all_the_bits(tmp_path):
    (tmp_path / "a.txt").write_text("Call me Ishmael. " * 100)
    text, blank = task("text", tmp_path, files=str(tmp_path / "a.txt"), length=16), model("llama").build()
    torch.nn.init.zeros_(blank.lm_head.weight)
    assert text.levels[""].score(blank, "test", text.training) == pytest.approx(
        (math.log(257), math.log2(257))
    )


def test_a_needles_targets_are_its_answer(tmp_path):
    (tmp_path / "a.txt").write_text("Call me Ishmael. " * 200)
    for ids, targets in zip(
        *task("passkey", tmp_path, files=str(tmp_path / "a.txt"), length=128).batch(0, 0), strict=True
    ):
        answer = bytes(targets[targets != IGNORED].tolist())
        assert len(answer) == 8 and answer in bytes(ids[1:-7].tolist()) and targets[-1] != IGNORED


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("mamba2", {}),
        ("window", {"num_hidden_layers": 3}),
        ("hope", {}),
        ("ttt-mlp", {"variant": "lmm"}),
        ("hybrid", {"layer_pattern": "lmm:gated-deltanet,full"}),
    ],
)
def test_every_model_has_mags_parameters(kind, settings):
    assert model(kind, **settings).build().num_parameters() == pytest.approx(
        model("mag").identity["parameters"], rel=0.03
    )


@pytest.mark.parametrize("kind", ["llama", "mamba2", "window"])
def test_predictions_are_the_models_own_logits(kind):
    built, ids = model(kind).build(), np.arange(40).reshape(2, 20)
    logits, targets = predictions(built, ids, np.where(ids % 3, IGNORED, ids))
    assert targets.tolist() == list(range(0, 40, 3))
    torch.testing.assert_close(logits, built(torch.tensor(ids)).logits.flatten(0, 1)[::3])


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("RATE = 1", "RATE = 2", True),
        ("return RATE", "return -RATE", True),
        ("return 3", "return 4", True),
        ("math as lib", "cmath as lib", True),
        ("return 5", "return 6", False),
        ("RATE = 1", "import os\nRATE = 1\nclass Next(Mine): ...\nmemory = Next()", False),
    ],
)
def test_a_digest_covers_the_definitions_that_the_object_can_reach(tmp_path, old, new, counts):
    def digest(source):
        (tmp_path / "mine.py").write_text(source)
        return code_digest(f"{tmp_path}/mine.py:Mine")

    source = (
        "import math as lib\nRATE = 1\ndef rate(): return RATE\nclass Mine: step = rate, lib.e\n"
        "@register\ndef hook(): return 3\ndef other(): return 5\n"
    )
    assert (digest(source) != digest(source.replace(old, new))) == counts
    source += "Mine.pick = lambda name: globals()[name]"
    assert digest(source) != digest(source.replace(old, new))


@pytest.mark.parametrize("reference", ["summed.py:f", "summed:f"])
def test_a_checksum_covers_what_the_code_imports_and_nothing_else(tmp_path, monkeypatch, reference):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    sys.modules.pop("summed", None)
    (tmp_path / "parts").mkdir()
    files = {"summed.py": "import torch\ndef f():\n    from near import x", "near.py": "import parts.far"}
    for name, source in (files := files | {"parts/far.py": "", "unused.py": ""}).items():
        (tmp_path / name).write_text(source)
    load_object(reference)
    for name, source in files.items():
        for checksum, edit in ((code_checksums, "x = 0"), (code_digest, "print(1)")):
            before = checksum(reference)
            (tmp_path / name).write_text(f"{source}\n{edit}")
            assert (checksum(reference) == before) == (name == "unused.py")
