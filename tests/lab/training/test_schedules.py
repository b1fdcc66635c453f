"""The learning rate's schedule, and weight decay."""

import math

import pytest
import torch
from helpers import make_model
from training_cases import book, train, weights  # noqa: F401

from fastweights.lab.training.optimizers import make_optimizer, make_schedule
from fastweights.lab.training.settings import OPTIMIZERS, TrainingSettings


def rates(**options):
    settings = TrainingSettings(**options)
    optimizer, start = torch.optim.SGD([torch.zeros(1)], lr=1), settings.first_step
    schedule, found = (
        make_schedule(optimizer, settings.schedule, settings.steps, settings.warmup, start, start),
        [],
    )
    for _ in range(settings.first_step, settings.steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return found


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(steps=40), [0, 0.5] + [1] * 18 + [1 - n / 20 for n in range(20)]),
        (dict(steps=6, warmup=4), [0, 0.25, 0.5, 0.75, 1, 0.5]),
        (dict(steps=6, warmup=2, schedule="linear"), [0, 0.5, 1, 0.75, 0.5, 0.25]),
        (dict(steps=4, warmup=0, schedule="cosine"), [math.cos(math.pi * n / 8) ** 2 for n in range(4)]),
        (dict(steps=4, warmup=2, schedule="constant"), [0, 0.5, 1, 1]),
        (dict(steps=14, warmup=8, extended_at=[10]), [0, 0.5, 1, 0.5]),
        (dict(steps=14, warmup=8, extended_at=[10], schedule="constant"), [1, 1, 1, 1]),
    ],
)
def test_the_rate_at_each_step(options, expected):
    assert rates(**options) == pytest.approx(expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_decays_matrices_and_spares_norms(name):
    for decay, expected in ((None, 0.99 if name in ("adamw", "muon") else 1), (0, 1), (0.5, 0.95)):
        model = make_model(num_hidden_layers=1)
        matrix, norm = model.layers[0].up.weight, model.norm.weight
        before = matrix.clone(), norm.clone()
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        make_optimizer(name, model, 0.1, decay).step()
        torch.testing.assert_close((matrix, norm), (expected * before[0], before[1]))


@pytest.mark.slow
def test_the_options_reach_the_run_and_their_defaults_change_nothing():
    options = ["", "--schedule wsd --warmup 0 --weight-decay 0.1", "--schedule cosine", "--warmup 1"]
    for number, each in enumerate([*options, "--weight-decay 0"]):
        assert train(str(number), each) == 0
    assert weights("0") == weights("1") and len({weights(str(number)) for number in range(5)}) == 4
