"""The recall task is fair, its scorer can fail, and the demo's recipe learns."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import make_model
from hypothesis import given
from hypothesis import strategies as st

from fastweights.cli import main
from fastweights.evals._demo import GAP, SIZES
from fastweights.evals._recall import answers_correctly
from fastweights.training._recall_task import RecallTask, filler_text
from fastweights.training._recall_training import _stray_writes

FILLER = filler_text("train")


@given(st.integers(0, 2**32), st.integers(100, 2000), st.floats(0, 1), st.booleans())
def test_a_sample_states_its_key_once_and_far_from_the_question(seed, length, depth, near_misses):
    text = bytes(
        RecallTask(FILLER, GAP, near_misses).sample(np.random.default_rng(seed), length, depth).tolist()
    )
    statement, question = re.finditer(rb"The secret key: (\d{5})", text)
    assert len(text) == length == question.end()
    assert statement[1] == question[1]
    assert question.start() - statement.end() >= GAP


def test_depth_moves_the_key_among_many_other_numbers():
    for depth in (0, 0.5, 1):
        text = bytes(RecallTask(FILLER, GAP).sample(np.random.default_rng(0), 20_000, depth).tolist())
        assert text.index(b"secret key") / len(text) == pytest.approx(depth, abs=0.01)
        assert len(re.findall(rb"\d{5}", text)) > 100


def test_the_test_filler_is_not_the_training_filler():
    test = filler_text("test")
    assert len(test) > 20_000
    assert not any(test[start : start + 200] in FILLER for start in range(0, len(test) - 200, 200))


def test_the_penalty_spares_the_writes_that_a_key_and_its_answer_need():
    strength = torch.full((1, 20, 2), 0.1)
    strength[:, 3:8] = strength[:, -4:] = 0.2
    pushed = torch.func.grad(_stray_writes)(strength) > 0
    assert torch.equal(pushed, strength < 0.15)


@pytest.mark.parametrize(("variant", "reaches"), [("window", False), ("mag", True)])
def test_only_a_memory_reaches_across_the_gap(variant, reaches):
    model, task = make_model(variant=variant, **SIZES), RecallTask(FILLER, GAP)
    ids = task.sample(np.random.default_rng(0), 128, depth=1)[None, :-5]
    changed = ids.clone()
    changed[0, bytes(ids[0].tolist()).index(b"secret key: ") + 16] = ord("x")
    assert torch.equal(model(ids).logits[0, -1], model(changed).logits[0, -1]) != reaches


def test_the_scorer_needs_every_digit():
    class CountsUp:
        device = "cpu"

        def __call__(self, ids, **options):
            return SimpleNamespace(logits=F.one_hot(ids + 1, 256), cache=None)

    rows = torch.tensor([list(text) for text in (b"ab012345", b"ab012346", b"ab912345", b"ab012445")])
    assert answers_correctly(CountsUp(), rows).tolist() == [True, False, False, False]


def test_a_short_demo_recalls_past_its_training_length_and_the_control_does_not(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path), "--steps", "400", "--max-length", "1024"]) == 0
    results = json.loads((tmp_path / "recall.json").read_bytes())
    titans, control = (np.mean(rows, 1) / results["samples"] for rows in results["correct"].values())
    assert results["lengths"] == [128, 1024]
    assert min(titans) >= 0.8 and max(control) <= 0.01
    assert f"{titans[-1]:.0%}" in capsys.readouterr().out
    assert (tmp_path / "recall.png").read_bytes().startswith(b"\x89PNG")
