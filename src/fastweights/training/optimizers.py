"""The optimizers of `fastweights train`, by name.

A checkpoint numbers the parameters in the order of their groups. So the groups that are made here must stay
as they are, or stored runs will not resume.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from transformers import PreTrainedModel
from transformers.trainer_pt_utils import get_parameter_names

from fastweights.layers import ContinuumMemory, Level
from fastweights.optim import M3, DeepMomentum, DeltaGD, DeltaMomentum
from fastweights.optim.levels import optimizer_levels
from fastweights.optim.muon import PortableMuon

# Each is (rate, power), for a default of `rate * width**power`. benchmarks/optimizers.py searches for them.
_DEFAULT_RATES = {
    "adamw": (0.512, -1),  # 4e-3 for tiny, and 5e-4 for 340m (the paper has 4e-4)
    "sgd": (0.1, 0),
    "muon": (0.512, -1),
    "delta-gd": (0.3, 0),
    "delta-momentum": (0.3, 0),
    "deep-momentum": (0.1, 0),
    "m3": (3e-4, 0),
}
_WEIGHT_DECAY = 0.1
# Patterns for the names of parameters without weight decay, as in transformers' `Trainer`.
_NEVER_DECAYED = ["bias", "layernorm", "rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]


def make_optimizer(name: str, model: PreTrainedModel, learning_rate: float | None) -> Optimizer:
    """The optimizer `name` over the whole of `model`, at its default rate if `learning_rate` is None."""
    rate, power = _DEFAULT_RATES[name]
    lr = rate / model.config.hidden_size**-power if learning_rate is None else learning_rate
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    match name:
        case "adamw":
            return _adamw(model, parameters, lr)
        case "muon":
            return _MuonWithAdamW(model, parameters, lr)
        case "sgd":
            return SGD(parameters, lr=lr, momentum=0.9)
        case "delta-gd":
            return DeltaGD(model, parameters, lr=lr)
        case "delta-momentum":
            return DeltaMomentum(parameters, lr=lr)
        case "deep-momentum":
            return DeepMomentum(parameters, lr=lr)
        case _:
            return M3(parameters, lr=lr)


def _adamw(model: nn.Module, parameters: list[nn.Parameter], lr: float) -> AdamW:
    names = set(get_parameter_names(model, [nn.LayerNorm], _NEVER_DECAYED))
    decayed = {parameter for name, parameter in model.named_parameters() if name in names}
    groups = [
        {"params": [p for p in parameters if p in decayed], "weight_decay": _WEIGHT_DECAY},
        {"params": [p for p in parameters if p not in decayed], "weight_decay": 0.0},
    ]
    return AdamW(groups, lr=lr, betas=(0.9, 0.95), fused=True)


class _MuonWithAdamW(Optimizer):
    """Muon for hidden linear layers and continuum levels, in group 0, and AdamW for the rest."""

    def __init__(self, model: PreTrainedModel, parameters: list[nn.Parameter], lr: float) -> None:
        head = model.get_output_embeddings()
        hidden: set[Tensor] = {
            m.weight for m in model.modules() if isinstance(m, nn.Linear) and m is not head
        }
        for module in model.modules():
            if isinstance(module, ContinuumMemory):
                hidden |= {weight for mlp in module._mlps() for weight in (mlp.up, mlp.down)}
        # Muon's steps are scaled to the size of AdamW's, so one rate serves both.
        self.muon = PortableMuon([p for p in parameters if p in hidden], lr=lr, weight_decay=_WEIGHT_DECAY)
        self.adamw = _adamw(model, [p for p in parameters if p not in hidden], lr)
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
