"""Users' parts and the family beside the built-in memory: one layer, forward and backward.

python benchmarks/parts_speed.py
"""

from functools import partial

import torch
import torch.nn.functional as F
from scaling import median_seconds
from torch import Tensor, nn

import fastweights as fw
from fastweights.common.terminal import table_lines
from fastweights.memories import MEMORIES

DIM, HEADS, LENGTH, REPEATS = 256, 4, 4096, 7


class SwiGLU(nn.Module):
    """As wide as the built-in MLP, so it has three matrices for that one's two."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(size, 2 * size, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * size, size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def huber(prediction: Tensor, value: Tensor) -> Tensor:
    return F.huber_loss(prediction, value, reduction="none").sum(-1)


def step(layer: nn.Module, x: Tensor) -> None:
    layer.zero_grad()
    layer(x)[0].square().mean().backward()


def main() -> None:
    torch.manual_seed(0)
    minibatch = partial(fw.NeuralMemory, rule="minibatch", backend="chunked")
    makers = {
        "built in, chunked": minibatch,
        "Huber": partial(minibatch, objective=huber),
        "SwiGLU and Huber": partial(minibatch, structure=SwiGLU, objective=huber),
        "SwiGLU and Huber, chunks of 2,048": partial(
            minibatch, structure=SwiGLU, objective=huber, chunk_size=2048
        ),
        **MEMORIES,
        "lact, chunks of 2,048": partial(fw.memories.lact, chunk_size=2048),
    }
    x = torch.randn(1, LENGTH, DIM, requires_grad=True)
    seconds = median_seconds([partial(step, make(DIM, HEADS), x) for make in makers.values()], REPEATS)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, median of {REPEATS}")
    rows = [
        [name, f"{s * 1000:.0f}", f"{s / seconds[0]:.2f}×"] for name, s in zip(makers, seconds, strict=True)
    ]
    print(*table_lines([["memory", "ms", "time"], *rows], right=[1, 2]), sep="\n")


if __name__ == "__main__":
    main()
