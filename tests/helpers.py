"""What several test files share."""

import json
import os
import random
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import fastweights as fw
from fastweights.models.presets import build

ROOT = Path(__file__).parents[1]
FORMATS = ROOT / "tests" / "formats"
VARIANTS = ["mac", "mag", "mal", "lmm", "window", "full"]
LONG_TESTS = bool(os.environ.get("FASTWEIGHTS_LONG_TESTS"))
HOPES = ["hope", "attention"]
SIZES = dict(
    vocab_size=32, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, window_size=8, chunk_size=4
)


@torch.no_grad()
def perturb(module, scale=0.15):
    for parameter in module.parameters():
        parameter += scale * torch.randn_like(parameter)
    return module


class MovingAverage(torch.nn.Module):
    """A user's mixer, with a dict for its state, its own first weights, and a buffer that is not saved."""

    state_is_bounded = True

    def __init__(self, dim, heads):
        super().__init__()
        self.output = torch.nn.Linear(dim, dim)
        self.output.bias.data.fill_(0.5)
        self.register_buffer("rate", torch.arange(1, dim + 1) / 32, persistent=False)

    def forward(self, x, state, mask, reset):
        mean, means = torch.zeros_like(x[:, 0]) if state is None else state["mean"].to(x.dtype), []
        for t in range(x.shape[1]):
            before = mean if reset is None else mean * ~reset[:, t, None]
            after = before + self.rate.to(x.dtype) * (x[:, t] - before)
            means.append(mean := after if mask is None else torch.where(mask[:, t, None], after, mean))
        return self.output(torch.stack(means, 1)), {"mean": mean}


def make_config(sizes=None, **changes):
    """A model takes those of `SIZES` and `sizes` that it has a use for."""
    kind = fw.HopeConfig if changes.get("variant") in HOPES else fw.TitansConfig
    return kind(**kind._in_use(SIZES | (sizes or {}), changes) | changes)


def make_model(memory=None, mixers=None, **changes):
    """A small model whose weights are away from their initial values."""
    torch.manual_seed(0)
    config = make_config(**changes)
    return perturb(build(config, memory, mixers)).eval()


def state_tensors(state):
    found = []
    state._map(lambda x: found.append(x) or x)
    return found


def count_elements(state):
    """Whole storages count, so a view cannot hide a growing tensor."""
    return sum(x.untyped_storage().nbytes() // x.element_size() for x in state_tensors(state))


_WORDS = ["The", "whale", "saw", "Zoë", "at", "the", "café", "and", "swam", "home.\n"]
TEXT = " ".join(random.Random(0).choices(_WORDS, k=2000))
SMALL_RUN = [
    *["--steps", "3", "--length", "32", "--set", "hidden_size=16", "--set", "num_hidden_layers=1"],
    *["--set", "chunk_size=8", "--set", "intermediate_size=16"],
]


def run_files(folder):
    """Everything under `folder`: a file's bytes, or None for a folder."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


BABI = """1 Ada went to the attic.
2 Bo ran to the shed.
3 Where is Ada? \tattic\t1
4 Ada moved to the yard.
5 Where is Ada? \tyard\t4
1 Cy walked to the attic.
2 Where is Cy?\tattic\t1
"""


def write_babi(folder, text=BABI):
    """A folder in bAbI's layout, with the same stories for every task and split."""
    (folder / "en").mkdir(parents=True)
    for number in range(1, 6):
        for split in ("train", "test"):
            (folder / "en" / f"qa{number}_made-up_{split}.txt").write_bytes(text.encode())
    return folder


@contextmanager
def room_for(size):
    """Writes past `size` bytes of a file fail inside each library, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def read_json(file):
    return json.loads(file.read_bytes())
