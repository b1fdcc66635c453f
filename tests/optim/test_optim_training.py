"""Every optimizer trains a whole model, and resumes from our checkpoints bit for bit."""

import pytest
import torch
from helpers import SIZES, make_config, make_model
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

import fastweights as fw
from fastweights.lab.training.checkpoints import Checkpoints, Progress
from fastweights.lab.training.optimizers import make_optimizer
from fastweights.lab.training.settings import OPTIMIZERS
from fastweights.models.presets import build
from fastweights.optim import DeepMomentum, DeltaMomentum, muon

OPTIONS = {
    "preconditioned": lambda model: DeltaMomentum(model.parameters(), precondition=True),
    "orthogonalised": lambda model: DeepMomentum(model.parameters(), lr=0.05, newton_schulz_steps=5),
}
IDS = torch.arange(24).remainder(5).view(2, 12)


def small_model():
    torch.manual_seed(0)
    return fw.TitansForCausalLM(fw.TitansConfig(**{**SIZES, "num_hidden_layers": 1}))


def start(name):
    model = small_model()
    optimizer = OPTIONS[name](model) if name in OPTIONS else make_optimizer(name, model, None)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.97**step)


def train(model, optimizer, schedule, steps):
    losses = []
    for _ in range(steps):
        loss = model(IDS, labels=IDS).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        model.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("name", [*OPTIMIZERS, *OPTIONS])
def test_trains_and_resumes(name, tmp_path):
    model, optimizer, schedule = start(name)
    first = train(model, optimizer, schedule, 11)[0]  # M3 is then in the middle of its second period.
    Checkpoints(tmp_path).save(Progress(11), model, optimizer, writing=True)

    resumed = start(name)
    for key, parameter in resumed[0].named_parameters():
        assert not torch.equal(parameter, model.get_parameter(key)), f"{key} was not trained"
    Checkpoints(tmp_path).restore(11, *resumed[:2])
    resumed[2].load_state_dict(schedule.state_dict())

    losses = train(model, optimizer, schedule, 7)
    assert train(*resumed, 7) == losses
    assert_close(resumed[0].state_dict(), model.state_dict(), rtol=0, atol=0)
    assert losses[-1] < 0.7 * first


@pytest.mark.parametrize("variant", ["mag", "hope"])
@pytest.mark.slow
def test_transformers_trainer_accumulates_like_one_large_batch(variant, tmp_path):
    samples, losses = [{"input_ids": row, "labels": row} for row in torch.randint(32, (12, 12))], []
    for rows in (4, 1):
        arguments = TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=4 // rows,
            train_sampling_strategy="sequential",
            save_strategy="no",
            use_cpu=True,
        )
        losses.append(
            Trainer(make_model(variant=variant), arguments, train_dataset=samples).train().training_loss
        )
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_adamw_is_the_trainers(tmp_path):
    model = small_model()
    arguments = TrainingArguments(tmp_path, adam_beta2=0.95, learning_rate=0.512 / 16, weight_decay=0.1)
    theirs, ours = Trainer(model, arguments).create_optimizer(), make_optimizer("adamw", model, None)
    for expected, group in zip(theirs.param_groups, ours.param_groups, strict=True):
        assert list(map(id, group.pop("params"))) == list(map(id, expected.pop("params")))
        assert group == expected


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("variant", ["mag", "hope"])
@pytest.mark.slow
def test_no_weight_jumps_where_its_gradient_is_near_zero(name, variant):
    model = build(make_config(variant=variant))
    before, optimizer = parameters_to_vector(model.parameters()), make_optimizer(name, model, None)
    train(model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1), 1)
    assert 0 < (parameters_to_vector(model.parameters()) - before).abs().max() < 1


def test_muon_takes_the_continuums_matrices():
    model = build(make_config(variant="hope"))
    level, taken = model.layers[0].continuum.levels[0], make_optimizer("muon", model, None).param_groups[0]
    assert {level.up, level.down} < set(taken["params"])


def test_muon_is_torchs_on_hidden_layers_and_adamw_elsewhere(monkeypatch):
    monkeypatch.setattr(muon, "_CPU_HAS_BF16", True)
    model, reference = small_model(), small_model()
    optimizer = make_optimizer("muon", model, 0.01)
    parts = {
        "layers.0.up.weight": lambda p: torch.optim.Muon([p], 0.01, adjust_lr_fn="match_rms_adamw"),
        "lm_head.weight": lambda p: torch.optim.AdamW([p], 0.01, (0.9, 0.95), weight_decay=0.1),
    }
    parts = {name: make(reference.get_parameter(name)) for name, make in parts.items()}
    for _ in range(3):
        for name, part in parts.items():
            ours, theirs = model.get_parameter(name), reference.get_parameter(name)
            ours.grad = theirs.grad = torch.randn_like(ours)
            part.step()
        optimizer.step()
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("shape", [(24, 8), (8, 24), (1, 8)])
@pytest.mark.parametrize("rounds", [True, False])
def test_muon_without_bfloat16_instructions_takes_torchs_steps(shape, rounds, monkeypatch):
    monkeypatch.setattr(muon, "_CPU_HAS_BF16", False)
    if not rounds:  # With its one cast taken out, torch's is exact.
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    start = torch.randn(shape, dtype=torch.float64)
    ours, theirs, unused = (torch.nn.Parameter(start.clone()) for _ in range(3))
    optimizer = muon.PortableMuon([ours, unused], lr=0.02, weight_decay=0.3)
    reference = torch.optim.Muon([theirs], 0.02, weight_decay=0.3, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        ours.grad = theirs.grad = torch.randn_like(ours)
        optimizer.step()
        reference.step()
    miss = (ours - theirs).norm() / (theirs - start).norm()
    assert 1e-5 < miss < 0.03 if rounds else miss < 1e-9
    assert torch.equal(unused, start)
    assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])
    assert optimizer.defaults == reference.defaults
