"""The layers that `bench` compares, all built to the same sizes, and one step of each.

They are our `NeuralMemory` at depths 1 and 2, full attention, and two peers: the memory of titans-pytorch
and the gated delta rule of fla-core. The peers are optional, so each is imported only when it is built.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.devices import Step, is_fast_at_bfloat16, use_device
from fastweights.common.errors import InputError
from fastweights.lab.timing.settings import BenchSettings
from fastweights.layers import NeuralMemory
from fastweights.layers.convolution import CausalConvolution
from fastweights.layers.gates import Gates
from fastweights.layers.norm import RMSNorm, normalize

CHUNK_SIZE, EXPANSION = 64, 2
DEPTH_1, DEPTH_2 = "fastweights depth 1", "fastweights depth 2"
TITANS, FLA, ATTENTION = "titans-pytorch", "fla-core", "full attention"


def on_this_machine(settings: BenchSettings) -> BenchSettings:
    """`settings` with a device and a type in place of "auto". Only a CPU and CUDA report peak memory."""
    name, dtype = settings.device, settings.dtype
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = use_device(name)
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"bench cannot measure memory on {name}; use --device cpu or cuda")
    if dtype == "auto":
        dtype = "bfloat16" if device.type == "cuda" and is_fast_at_bfloat16(device) else "float32"
    return replace(settings, device=name, dtype=dtype)


def absent_peers(device: str) -> dict[str, str]:
    """The peers that cannot run here, and why."""
    modules = {TITANS: "titans_pytorch", FLA: "fla"}
    absent = {name: "not installed" for name, module in modules.items() if find_spec(module) is None}
    return absent if device != "cpu" else {**absent, FLA: "needs a GPU"}


def layer_step(name: str, length: int, setup: BenchSettings) -> Step:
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


def _ours(depth: int, setup: BenchSettings) -> nn.Module:
    return NeuralMemory(setup.width, setup.heads, depth, EXPANSION, CHUNK_SIZE, backend=setup.backend)


def titans_memory(setup: BenchSettings) -> nn.Module:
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

    def __init__(self, setup: BenchSettings) -> None:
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

    def __init__(self, setup: BenchSettings) -> None:
        super().__init__()
        dim, self.heads = setup.width, setup.heads
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.output = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor]:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        return (self.output(causal_attention(q, k, v).flatten(2)),)


# Each layer returns a tuple that starts with its output.
LAYERS: dict[str, Callable[[BenchSettings], nn.Module]] = {
    DEPTH_1: partial(_ours, 1),
    DEPTH_2: partial(_ours, 2),
    TITANS: titans_memory,
    FLA: _GatedDelta,
    ATTENTION: _Attention,
}
