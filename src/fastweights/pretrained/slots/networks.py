"""The slot memory's two small networks: the mixer, which reads, and the gate, which writes.

Neither sees a token's identity or a hidden state, so the same weights serve every base model. They were
fitted once, by benchmarks/fit_slots.py. A folder replays bit for bit only with the weights that wrote it, so
the shipped file is part of the folder's format: new weights need a new file and a new version.
"""

from importlib.resources import files
from typing import Self

import torch
import torch.nn.functional as F
from safetensors.torch import load
from torch import Tensor, nn

WEIGHTS = "networks.safetensors"


class Mixer(nn.Module):
    """Shares the next token's probability between the candidate slots and the model."""

    def __init__(self, features: int = 49, compared: int = 23, width: int = 48) -> None:
        super().__init__()
        self.compared = compared
        self.each = nn.Linear(features + compared, width)
        self.own, self.rivals = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.slot = nn.Linear(width, 1)
        self.model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, evidence: Tensor) -> Tensor:
        """Log shares `[time, candidates + 1]`, the model's last, from `Search.evidence`."""
        # The first features measure a match, and it matters how far each is below the best candidate's.
        matches = evidence[..., : self.compared]
        each = F.relu(self.each(torch.cat([evidence, matches - matches.amax(1, keepdim=True)], 2)))
        field = each.amax(1)
        slots = self.slot(F.relu(self.own(each) + self.rivals(field)[:, None]))[..., 0]
        return torch.cat([slots, self.model(field)], 1).log_softmax(1)


class Gate(nn.Module):
    """Judges what each token of a chunk is worth keeping, from its surprise and that of its neighbours."""

    def __init__(self, features: int = 10, width: int = 16) -> None:
        super().__init__()
        self.near = nn.Conv1d(features, width, 7, padding="same")
        self.far = nn.Conv1d(width, width, 5, padding="same", dilation=4)
        self.worth = nn.Conv1d(2 * width, 1, 1)

    def forward(self, signals: Tensor) -> Tensor:
        """Logits `[..., time]` of being needed later, from `signals` `[..., time, features]`."""
        near = F.relu(self.near(signals.mT))
        return self.worth(torch.cat([near, F.relu(self.far(near))], -2))[..., 0, :]


class SlotNetworks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mixer, self.gate = Mixer(), Gate()

    @classmethod
    def shipped(cls) -> Self:
        with torch.device("meta"):  # Initial weights would draw on the caller's random numbers.
            networks = cls()
        networks.load_state_dict(
            load((files("fastweights.pretrained.slots") / WEIGHTS).read_bytes()), assign=True
        )
        return networks.requires_grad_(False)
