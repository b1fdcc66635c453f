"""The optimizers and the learning-rate schedules of `fastweights train`, by name.

A checkpoint numbers the parameters in the order of their groups. So the groups that are made here must stay
as they are, or stored runs will not resume.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import get_wsd_schedule
from transformers.trainer_pt_utils import get_parameter_names

from fastweights.layers import ContinuumMemory, Level
from fastweights.optim import M3, DeepMomentum, DeltaGD, DeltaMomentum
from fastweights.optim.levels import optimizer_levels
from fastweights.optim.muon import PortableMuon
from fastweights.pretrained.context import LanguageModel

# Each one's class, its settings, and its default rate. benchmarks/optimizers.py searches for those rates.
_OTHERS: dict[str, tuple[Any, dict[str, Any], float]] = {
    "sgd": (SGD, {"momentum": 0.9}, 0.1),
    "delta-gd": (DeltaGD, {}, 3.0),
    "delta-gd-paper": (DeltaGD, {"erasure": 1.0}, 0.3),
    "delta-momentum": (DeltaMomentum, {}, 0.3),
    "deep-momentum": (DeepMomentum, {}, 0.03),
    "deep-momentum-paper": (DeepMomentum, {"newton_schulz_steps": 0}, 0.1),
    "m3": (M3, {}, 3e-4),
}
# For AdamW and Muon. The rate is 4e-3 for tiny, and 5e-4 for 340m, where the paper has 4e-4.
_RATE_TIMES_WIDTH, _DECAY = 0.512, 0.1
# Patterns for the names of parameters without weight decay, as in transformers' `Trainer`.
_NEVER_DECAYED = ["bias", "layernorm", "rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]


def make_optimizer(
    name: str, model: LanguageModel, learning_rate: float | None, weight_decay: float | None = None
) -> Optimizer:
    """The optimizer `name` over the whole of `model`. It has its own default for a setting that is None."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if name in _OTHERS:
        kind, settings, rate = _OTHERS[name]
        groups = _decay_groups(model, parameters, weight_decay) if weight_decay else parameters
        arguments = (model, groups) if kind is DeltaGD else (groups,)
        return kind(*arguments, lr=rate if learning_rate is None else learning_rate, **settings)
    lr = _RATE_TIMES_WIDTH / model.config.hidden_size if learning_rate is None else learning_rate
    decay = _DECAY if weight_decay is None else weight_decay
    # The memories of a base's heads leave Muon nothing.
    if name == "muon" and any(isinstance(module, nn.Linear) for module in model.modules()):
        return _MuonWithAdamW(model, parameters, lr, decay)
    return _adamw(model, parameters, lr, decay)


def make_schedule(
    optimizer: Optimizer, shape: str, steps: int, warmup: int | None = None, start: int = 0, step: int = 0
) -> LRScheduler:
    """The schedule after `step` of its `steps`. An extension has one of its own, from its `start`."""
    span = steps - start
    warmup = span // 20 if warmup is None else warmup
    if start:
        warmup = 0 if shape == "constant" else min(warmup, span // 2)
    falling = {"wsd": min(span // 2, span - warmup), "constant": 0}.get(shape, span - warmup)
    return get_wsd_schedule(
        optimizer,
        num_warmup_steps=warmup,
        num_decay_steps=falling,
        num_training_steps=span,
        decay_type="cosine" if shape == "cosine" else "linear",
        last_epoch=step - start - 1,
    )


def _adamw(model: nn.Module, parameters: list[nn.Parameter], lr: float, decay: float) -> AdamW:
    return AdamW(_decay_groups(model, parameters, decay), lr=lr, betas=(0.9, 0.95), fused=True)


def _decay_groups(model: nn.Module, parameters: list[nn.Parameter], decay: float) -> list[dict[str, Any]]:
    names = set(get_parameter_names(model, [nn.LayerNorm], _NEVER_DECAYED))
    decayed = {parameter for name, parameter in model.named_parameters() if name in names}
    return [
        {"params": [p for p in parameters if p in decayed], "weight_decay": decay},
        {"params": [p for p in parameters if p not in decayed], "weight_decay": 0.0},
    ]


class _MuonWithAdamW(Optimizer):
    """Muon for hidden linear layers and continuum levels, in group 0, and AdamW for the rest."""

    def __init__(self, model: LanguageModel, parameters: list[nn.Parameter], lr: float, decay: float) -> None:
        head = model.get_output_embeddings()
        hidden: set[Tensor] = {m.weight for m in model.modules() if isinstance(m, nn.Linear) and m != head}
        for module in model.modules():
            if isinstance(module, ContinuumMemory):
                hidden |= {weight for mlp in module.levels for weight in (mlp.up, mlp.down)}
        # Muon's steps are scaled to the size of AdamW's, so one rate serves both.
        self.muon = PortableMuon([p for p in parameters if p in hidden], lr=lr, weight_decay=decay)
        self.adamw = _adamw(model, [p for p in parameters if p not in hidden], lr, decay)
        super().__init__([*self.muon.param_groups, *self.adamw.param_groups], {"lr": lr})

    def memory_levels(self) -> list[Level]:
        return [*optimizer_levels(self.muon), *optimizer_levels(self.adamw)]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # `load_state_dict` replaces `param_groups` and `state`, so both parts are handed them at each step.
        for part, groups in ((self.muon, self.param_groups[:1]), (self.adamw, self.param_groups[1:])):
            part.param_groups, part.state = groups, self.state
            part.step()
        return loss
