"""`describe_levels` reads the levels from the objects."""

import copy
import json
import shutil
from inspect import signature

import pytest
import torch
from accelerate import Accelerator
from helpers import FORMATS, make_model
from torch import nn
from torch.testing import assert_close

from fastweights.cli import main
from fastweights.lab.training.optimizers import make_optimizer
from fastweights.layers.base import Level
from fastweights.optim import M3, DeepMomentum, DeltaGD, DeltaMomentum, describe_levels
from fastweights.optim.levels import _TORCH_SLOTS, optimizer_levels

GRADIENTS, SQUARES = "gradients", "squared gradients"


class Memory(nn.Module):
    def __init__(self, period):
        super().__init__()
        self.period = period

    def memory_levels(self):
        facts = dict(compresses="text", objective="fit", period=self.period, unit="token")
        return [Level(name="cells", parameters=600, **facts)]


def found(model, optimizer):
    return {
        level.name.removeprefix("optimizer."): (level.parameters, level.compresses, level.period)
        for level in describe_levels(model, optimizer)
        if level.name.startswith("optimizer.")
    }


def test_levels_are_merged_ordered_and_printed():
    model = nn.ModuleDict({"head": nn.Linear(3, 2)})
    model["blocks"] = nn.Sequential(*(nn.Sequential(Memory(64), Memory(1)) for _ in range(2)))
    assert str(describe_levels(model, M3(model.parameters(), period=4))).splitlines() == [
        "level                    parameters  updated          compresses         objective",
        "blocks.*.1.cells              1,200  every token      text               fit",
        "blocks.*.0.cells              1,200  every 64 tokens  text               fit",
        "optimizer.momentum                8  every step       gradients          dot product",
        "optimizer.squares                 8  every step       squared gradients  squared error",
        "weights                           8  every step       the training data  the training loss",
        "optimizer.slow_momentum           8  every 4 steps    sums of gradients  dot product",
    ]


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (torch.optim.SGD, {}, {}),
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.5}, {"momentum_buffer": (120, GRADIENTS, 1)}),
        (torch.optim.NAdam, {}, {"exp_avg": (120, GRADIENTS, 1), "exp_avg_sq": (120, SQUARES, 1)}),
    ],
)
def test_torchs_optimizers_are_known(kind, options, expected):
    model = nn.Linear(11, 10)
    optimizer = kind(model.parameters(), **options)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)  # The rate is now 0.
    assert found(model, optimizer) == expected


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"amsgrad": True}])
def test_the_declared_levels_of_torchs_optimizers_are_what_stepping_them_shows(options):
    kinds = [kind for kind in _TORCH_SLOTS if options.keys() <= signature(kind).parameters.keys()]
    assert kinds
    for kind in kinds:
        states = []
        for gradient in torch.randn(2, 3, 4):
            optimizer = kind(
                [weight := torch.ones(3, 4, requires_grad=True)], lr=0.1, weight_decay=0, **options
            )
            weight.grad = gradient
            optimizer.step()
            states.append(optimizer.state[weight])
        memories = {name for name, slot in states[0].items() if not slot.equal(states[1][name])}
        assert {level.name for level in optimizer_levels(optimizer)} == memories, kind
        for level in optimizer_levels(optimizer):
            expected = gradient.square() if level.compresses == SQUARES else gradient
            assert_close((slot := states[1][level.name]) / slot.norm(), expected / expected.norm())


def test_nothing_is_changed():
    model, calls = nn.Linear(3, 2), []
    optimizer = torch.optim.AdamW(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model(torch.randn(3)).sum().backward()
    optimizer.step()
    optimizer.register_step_post_hook(lambda *_: calls.append(1))

    def snapshot():
        values = model.state_dict(), model.weight.grad, optimizer.state_dict(), torch.get_rng_state()
        return copy.deepcopy(values)

    before = snapshot()
    assert len(describe_levels(model, optimizer)) == 3
    assert_close(snapshot(), before, rtol=0, atol=0)
    assert not calls


@pytest.mark.parametrize(
    ("kind", "options", "working"),
    [
        (DeltaMomentum, {"precondition": True}, []),
        (DeepMomentum, {"hidden": 4}, ["first_start"]),
        (M3, {}, ["pending", "slow_direction"]),
    ],
)
def test_our_optimizers_count_what_they_hold(kind, options, working):
    model = nn.ParameterList(torch.ones(shape) for shape in [(5,), (2, 3), (2, 3, 4)])
    optimizer = kind(model.parameters(), **options)
    sum(p.sum() for p in model).backward()
    optimizer.step()
    slots = [
        x for state in optimizer.state.values() for key, x in state.items() if key not in ("step", *working)
    ]
    assert sum(size for size, *_ in found(model, optimizer).values()) == sum(x.numel() for x in slots)


def test_a_wrapper_is_seen_through():
    model = nn.Linear(3, 2)
    optimizer = M3(model.parameters())
    assert found(model, Accelerator(cpu=True).prepare(optimizer)) == found(model, optimizer)


def test_a_whole_model():
    model = make_model(variant="mag")
    levels = {level.name: level for level in describe_levels(model, make_optimizer("muon", model, None))}
    assert levels["weights"].parameters == model.num_parameters()
    shares = [levels[f"optimizer.{slot}"].parameters for slot in ("momentum_buffer", "exp_avg")]
    assert sum(shares) == model.num_parameters()
    assert levels["layers.*.mixer.memory.weights"].unit == "token"
    assert describe_levels(model, DeltaGD(model)) == describe_levels(model)


def test_only_trained_weights_count():
    model = nn.Linear(3, 2)
    assert describe_levels(model, torch.optim.SGD([model.bias]))[0].parameters == 2
    model.bias.requires_grad_(False)
    assert describe_levels(model)[0].parameters == 6
    assert not describe_levels(model.requires_grad_(False))


def test_mistakes_are_named():
    model = nn.Linear(3, 2)
    with pytest.raises(ValueError, match="none of this model's"):
        describe_levels(model, torch.optim.SGD(nn.Linear(3, 2).parameters()))
    with pytest.raises(ValueError, match=r"LBFGS.*memory_levels"):
        describe_levels(model, torch.optim.LBFGS(model.parameters()))
    with pytest.raises(TypeError, match="optimizer must be"):
        describe_levels(model, "adamw")


def test_the_command_takes_the_optimizer_from_the_run(tmp_path, capsys):
    folder = shutil.copytree(FORMATS / "v1/finished", tmp_path / "run")

    def table():
        assert main(["levels", str(folder)]) == 0
        return capsys.readouterr().out

    adamw = table()
    assert "optimizer.exp_avg_sq" in adamw
    plan = json.loads((folder / "run.json").read_bytes())
    plan["settings"]["optimizer"] = "m3"
    (folder / "run.json").write_text(json.dumps(plan))
    assert "optimizer.slow_momentum" in table()
    (folder / "run.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    assert "memory.weights" in table() and "optimizer" not in table()
