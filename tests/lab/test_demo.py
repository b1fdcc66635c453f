"""The demo is fair, and its recipe learns."""

import json

import numpy as np
import pytest
import torch
from helpers import make_model

from fastweights.cli import main
from fastweights.lab.demo import SIZES, TASK
from fastweights.lab.evals.recall import help_text
from fastweights.lab.samples.haystack import Haystack, Role, join
from fastweights.lab.samples.tasks import NEEDLES
from fastweights.lab.samples.tokenizer import byte_tokenizer


def test_the_test_filler_is_not_the_training_filler():
    train, test = help_text("train"), help_text("test")
    assert len(test) > 20_000
    assert not any(test[start : start + 200] in train for start in range(0, len(test) - 200, 200))


@pytest.mark.parametrize(("variant", "reaches"), [("window", False), ("mag", True)])
def test_only_a_memory_reaches_the_key_even_at_full_depth(variant, reaches):
    model = make_model(variant=variant, vocab_size=257, **SIZES)
    haystack = Haystack(np.array(list(help_text("test").encode())), byte_tokenizer())
    for seed in range(10):
        runs = haystack.sample(NEEDLES[TASK], np.random.default_rng(seed), 128, depth=1)
        ids, roles = torch.from_numpy(join(runs.spans))
        logits = model(torch.stack([ids, ids.masked_fill(roles == Role.VALUE, ord("x"))])).logits[:, -9:]
        assert torch.allclose(*logits, rtol=0, atol=1e-6) != reaches


@pytest.mark.slow
def test_a_short_demo_recalls_past_its_training_length_and_the_control_does_not(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path), "--steps", "300", "--max-length", "1024"]) == 0
    titans, control = json.loads((tmp_path / "recall.json").read_bytes())["scores"].values()
    assert [score["length"] for score in titans] == [128, 1024]
    assert all(score["accuracy"] >= 0.8 for score in titans)
    assert all(score["accuracy"] == 0 for score in control)
    assert f"{titans[-1]['accuracy']:.0%}" in capsys.readouterr().out
    assert (tmp_path / "recall.png").read_bytes().startswith(b"\x89PNG")
