"""The layers that `bench` compares, all built to the same sizes, and one step of each.

They are our `NeuralMemory` at depths 1 and 2, full attention, and two peers: the memory of titans-pytorch
and the gated delta rule of fla-core. The peers are optional, so each is imported only when it is built.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.devices import Step, use_device
from fastweights.common.errors import InputError
from fastweights.layers import NeuralMemory
from fastweights.layers.convolution import CausalConvolution
from fastweights.layers.gates import Gates
from fastweights.layers.norm import RMSNorm, normalize
from fastweights.ops.backends import Backend

CHUNK_SIZE, EXPANSION = 64, 2
DEPTH_1, DEPTH_2 = "fastweights depth 1", "fastweights depth 2"
TITANS, FLA, ATTENTION = "titans-pytorch", "fla-core", "full attention"


def bench_device(name: str) -> str:
    """The device that `--device` names. It must be a CPU or a CUDA GPU, where peak memory can be measured."""
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if use_device(name).type not in ("cpu", "cuda"):
        raise InputError(f"bench cannot measure memory on {name}; use --device cpu or cuda")
    return name


def bench_dtype(name: str, device: str) -> str:
    """The type that `--dtype` names. "auto" is bfloat16 on a GPU that has it in hardware, or else float32."""
    if name != "auto":
        return name
    fast = device != "cpu" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if fast else "float32"


@dataclass(frozen=True, kw_only=True)
class LayerSetup:
    """What every layer in a comparison shares. `bench.json` stores these fields under their names."""

    batch_size: int
    width: int
    heads: int
    dtype: str
    backend: str
    forward_only: bool = False
    device: str


def absent_peers(device: str) -> dict[str, str]:
    """The peers that cannot run here, and why."""
    modules = {TITANS: "titans_pytorch", FLA: "fla"}
    absent = {name: "not installed" for name, module in modules.items() if find_spec(module) is None}
    return absent if device != "cpu" else {**absent, FLA: "needs a GPU"}


def layer_step(name: str, length: int, setup: LayerSetup) -> Step:
    """One pass of the named layer over random input. As in training, weights stay float32."""
    device = use_device(setup.device)
    layer, dtype = LAYERS[name](setup).to(device), getattr(torch, setup.dtype)
    x = torch.randn(setup.batch_size, length, setup.width, dtype=dtype, device=device)

    @torch.autocast(device.type, dtype=torch.bfloat16, enabled=dtype == torch.bfloat16)
    def forward() -> Tensor:
        return layer(x)[0]

    if setup.forward_only:
        return torch.no_grad()(forward)
    return with_backward(forward, [x.requires_grad_(), *layer.parameters()], torch.randn_like(x))


def with_backward(forward: Callable[[], Tensor], inputs: Sequence[Tensor], gradient: Tensor) -> Step:
    """A step that runs `forward` and takes the gradients of `inputs`.

    They are returned and not stored in `.grad`, so every step starts with the same memory in use.
    """
    return lambda: torch.autograd.grad(forward(), inputs, gradient, allow_unused=True)


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, lr: Tensor, log_retention: Tensor) -> Tensor:
    """fla-core's kernel. Like ours, it also computes the last state."""
    rule = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return rule(q, k, v, g=log_retention, beta=lr, scale=1.0, output_final_state=True)[0]


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """torch's fused attention, for `[batch, time, heads, dim]`."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def _ours(depth: int, setup: LayerSetup) -> nn.Module:
    backend = cast(Backend, setup.backend)
    return NeuralMemory(setup.width, setup.heads, depth, EXPANSION, CHUNK_SIZE, backend=backend)


def titans_memory(setup: LayerSetup) -> nn.Module:
    # Its batch_size is how many tokens take their gradients at the same weights. By default all do, whereas
    # ours moves on to newer weights at each chunk.
    return import_module("titans_pytorch").NeuralMemory(
        dim=setup.width,
        heads=setup.heads,
        dim_head=setup.width // setup.heads,
        chunk_size=CHUNK_SIZE,
        batch_size=CHUNK_SIZE,
        default_model_kwargs={"depth": 2, "expansion_factor": EXPANSION},
    )


class _GatedDelta(nn.Module):
    """`NeuralMemory`'s projections, convolution, gates and norm, around fla-core's kernel."""

    def __init__(self, setup: LayerSetup) -> None:
        super().__init__()
        dim, self.heads = setup.width, setup.heads
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.convolution = CausalConvolution(3 * dim, 4)
        self.gates = Gates(dim, self.heads, context=8, max_lr=1.0, momentum=False, decay=True)
        self.norm = RMSNorm(dim // self.heads)
        self.output_gate = nn.Linear(dim, dim)
        self.output = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor]:
        qkv = self.convolution(self.qkv(x), None, None, None)[0]
        q, k, v = normalize(F.silu(qkv).unflatten(-1, (3, self.heads, -1))).to(x.dtype).unbind(2)
        gates = self.gates(x, None, None, None)[0]
        read = gated_delta_rule(q, k, v, gates.lr, gates.log_retention)
        return (self.output(self.norm(read).flatten(2) * F.silu(self.output_gate(x))),)


class _Attention(nn.Module):
    """Causal attention with its projections, and nothing else."""

    def __init__(self, setup: LayerSetup) -> None:
        super().__init__()
        dim, self.heads = setup.width, setup.heads
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.output = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor]:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        return (self.output(causal_attention(q, k, v).flatten(2)),)


# Each layer returns a tuple that starts with its output.
LAYERS: dict[str, Callable[[LayerSetup], nn.Module]] = {
    DEPTH_1: partial(_ours, 1),
    DEPTH_2: partial(_ours, 2),
    TITANS: titans_memory,
    FLA: _GatedDelta,
    ATTENTION: _Attention,
}
