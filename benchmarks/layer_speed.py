"""One memory layer, forward and backward, beside titans-pytorch 0.5.5 in the same process.

pip install titans-pytorch==0.5.5
python benchmarks/layer_speed.py
"""

import statistics
import time

import torch
from titans_pytorch import NeuralMemory as PeerMemory

import fastweights as fw

DIM, HEADS, DEPTH, EXPANSION, CHUNK = 256, 4, 2, 2, 64
REPEATS = 7


def peer() -> torch.nn.Module:
    # batch_size is how often the peer refreshes its gradients; by default it never does.
    return PeerMemory(
        dim=DIM,
        heads=HEADS,
        dim_head=DIM // HEADS,
        chunk_size=CHUNK,
        batch_size=CHUNK,
        default_model_kwargs={"depth": DEPTH, "expansion_factor": EXPANSION},
    )


def step_seconds(layer: torch.nn.Module, x: torch.Tensor) -> float:
    layer.zero_grad()
    start = time.perf_counter()
    layer(x)[0].square().mean().backward()
    return time.perf_counter() - start


def main() -> None:
    torch.manual_seed(0)
    layers = {
        "titans-pytorch": peer(),
        "delta (default)": fw.NeuralMemory(DIM, HEADS, DEPTH, EXPANSION, CHUNK),
        "minibatch": fw.NeuralMemory(DIM, HEADS, DEPTH, EXPANSION, CHUNK, rule="minibatch"),
    }
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, median of {REPEATS}")
    for batch, length in [(2, 2048), (1, 8192)]:
        x = torch.randn(batch, length, DIM, requires_grad=True)
        # The layers take turns, so that a busy moment slows them alike. The first round warms up.
        rounds = [[step_seconds(layer, x) for layer in layers.values()] for _ in range(REPEATS + 1)][1:]
        seconds = [statistics.median(column) for column in zip(*rounds, strict=True)]
        for name, median in zip(layers, seconds, strict=True):
            print(f"{batch}×{length:<5} {name:16} {median * 1000:6.0f} ms {seconds[0] / median:5.2f}×")


if __name__ == "__main__":
    main()
