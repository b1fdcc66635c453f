"""One memory layer, forward and backward: the built-in one, the family, users' parts, and a first call."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastweights as fw
from fastweights.lab.timing.layers import titans_memory, with_backward
from fastweights.lab.timing.settings import BenchSettings
from fastweights.memories import MEMORIES
from speed.cases import Bench, Case, Job, Rivals, Timing, peer

HEADS = 4
FIRST_CALL = """
import torch, fastweights as fw
fw.NeuralMemory({2}, backend={3!r})(torch.randn({0}, {1}, {2}))[0].square().mean().backward()
"""
LONG_READ = """
import torch, fastweights as fw
layer, state = fw.NeuralMemory({0}).requires_grad_(False), None
for _ in range({1}):
    state = layer(torch.randn(1, 4096, {0}), state)[1]
"""
MakeLayer = Callable[[int, int], nn.Module]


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


plain = partial(fw.NeuralMemory, rule="minibatch", backend="chunked")
OTHERS: dict[str, MakeLayer] = {
    **MEMORIES,
    "lact in chunks of 2048": partial(fw.memories.lact, chunk_size=2048),
    "a user's objective": partial(fw.NeuralMemory, rule="minibatch", objective=huber),
    "a user's structure, minibatch": partial(fw.NeuralMemory, rule="minibatch", structure=SwiGLU),
    "a user's structure, delta": partial(fw.NeuralMemory, structure=SwiGLU),
}


def titans_pytorch(width: int, heads: int) -> nn.Module:
    peer("titans_pytorch", "titans-pytorch==0.5.5")
    return titans_memory(
        BenchSettings(batch_size=1, width=width, heads=heads, dtype="float32", backend="auto", device="cpu")
    )


def step(make: MakeLayer, shape: tuple[int, int, int]) -> Job:
    layer, x = make(shape[2], HEADS), torch.randn(shape, requires_grad=True)
    return with_backward(lambda: layer(x)[0], [x, *layer.parameters()], torch.randn(shape) / x.numel())


def layers(ours: MakeLayer, theirs: MakeLayer, shape: tuple[int, int, int]) -> Rivals:
    return Rivals(step(ours, shape), step(theirs, shape))


def first_calls(bench: Bench, shape: tuple[int, int, int]) -> Rivals:
    def call(backend: str) -> Timing:
        with tempfile.TemporaryDirectory() as empty:
            return bench.python("-c", FIRST_CALL.format(*shape, backend), NUMBA_CACHE_DIR=empty)

    return Rivals(partial(call, "auto"), partial(call, "chunked"))


def long_and_short(shape: tuple[int, int, int]) -> Rivals:
    long, short = step(fw.NeuralMemory, (1, 10 * shape[1], shape[2])), step(fw.NeuralMemory, shape)
    return Rivals(long, lambda: deque((short() for _ in range(10)), maxlen=0))


def long_reads(bench: Bench, width: int, calls: int) -> Rivals:
    def read(count: int) -> Timing:
        whole = bench.python("-c", LONG_READ.format(width, count), FASTWEIGHTS_CPU_KERNELS="always")
        return whole._replace(seconds=whole.seconds / count)

    return Rivals(partial(read, calls), partial(read, 4))


def cases(bench: Bench) -> Iterator[Case]:
    width = bench.size(256, 16 * HEADS)

    def sized(batch: int, length: int) -> tuple[tuple[int, int, int], str]:
        shape = batch, bench.size(length), width
        return shape, "{}×{} tokens, width {}".format(*shape)

    for batch, length in [(1, 128), (2, 2048)]:
        shape, text = sized(batch, length)
        prepare = partial(first_calls, bench, shape)
        yield Case("first call of a layer", text, 'backend="chunked"', prepare, 1.5, repeats=3, warm_up=False)
    for batch, length, target in [(1, 128, None), (2, 2048, 1 / 4), (1, 8192, 1 / 6)]:
        shape, text = sized(batch, length)
        prepare = partial(layers, fw.NeuralMemory, titans_pytorch, shape)
        yield Case("layer", text, "titans-pytorch", prepare, target, count_tensors=length < 8192)
    for length in (128, 2048):
        shape, text = sized(1, length)
        for name, make in OTHERS.items():
            prepare = partial(layers, make, plain, shape)
            yield Case(f"memory, {name}", text, "built-in minibatch, chunked", prepare, repeats=3)

    shape, _ = sized(1, 4096)
    text, prepare = f"{10 * shape[1]} tokens", partial(long_and_short, shape)
    yield Case("scaling, layer", text, "ten calls of a tenth", prepare, repeats=3, count_tensors=True)
    calls = bench.size(256)
    text, prepare = f"{calls} calls of 4096 tokens", partial(long_reads, bench, width, calls)
    yield Case("scaling, a call of a long read", text, "one of 4 calls", prepare, repeats=1, warm_up=False)
