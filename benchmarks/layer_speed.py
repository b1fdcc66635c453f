"""One memory layer, forward and backward, beside titans-pytorch 0.5.5 in the same process.

pip install titans-pytorch==0.5.5
python benchmarks/layer_speed.py
"""

from functools import partial

import torch
from scaling import median_seconds

import fastweights as fw
from fastweights.bench.layers import CHUNK_SIZE, EXPANSION, LayerSetup, titans_memory
from fastweights.common.terminal import table_lines

DIM, HEADS, DEPTH = 256, 4, 2
REPEATS = 7


def step(layer: torch.nn.Module, x: torch.Tensor) -> None:
    layer.zero_grad()
    layer(x)[0].square().mean().backward()


def main() -> None:
    torch.manual_seed(0)
    setup = LayerSetup(batch_size=1, width=DIM, heads=HEADS, dtype="float32", backend="auto", device="cpu")
    layers = {
        "titans-pytorch": titans_memory(setup),
        "delta (default)": fw.NeuralMemory(DIM, HEADS, DEPTH, EXPANSION, CHUNK_SIZE),
        "minibatch": fw.NeuralMemory(DIM, HEADS, DEPTH, EXPANSION, CHUNK_SIZE, rule="minibatch"),
    }
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, median of {REPEATS}")
    rows = [["shape", "layer", "ms", "speed"]]
    for batch, length in [(2, 2048), (1, 8192)]:
        x = torch.randn(batch, length, DIM, requires_grad=True)
        seconds = median_seconds([partial(step, layer, x) for layer in layers.values()], REPEATS)
        for name, median in zip(layers, seconds, strict=True):
            rows.append([f"{batch}×{length}", name, f"{median * 1000:.0f}", f"{seconds[0] / median:.2f}×"])
    print(*table_lines(rows, right=[2, 3]), sep="\n")


if __name__ == "__main__":
    main()
