"""`memory_scan` on one thread, beside ONNX Runtime's and transformers' gated delta rules.

Neither rival has momentum or a second layer. Ours runs with momentum, unless a row says otherwise.
"""

import timeit
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numba
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from fastweights.lab.timing.layers import with_backward
from fastweights.ops import MemoryState, memory_scan
from speed.cases import Bench, Case, Job, Rivals, peer

CHUNK = 64
# Vectors of 16 numbers: enough to keep every unit busy, and few enough to stay in registers.
CHAINS = 12 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 6


def multiply_adds(sizes: tuple[int, ...], backward: bool) -> float:
    """The kernels' multiply-adds for one token and head. Recomputed and pointwise work is not counted."""
    weights = sizes[0] * sizes[1]  # in each layer
    # A write is three for each weight. A read, a prediction and each pass through the anchor are one.
    count = weights * (5 if len(sizes) == 2 else 2 * 3 + 2 + 1 + 2)
    if not backward:
        return count
    # Going back, a read or a prediction is four, and a write or a pass through the anchor is two. Momentum
    # adds two to a read and to a write, but here it fades within a quarter of a chunk.
    count += weights * (2 * 4.5 + 2.5 if len(sizes) == 2 else 3 * 4.5 + 2 * 2.5 + 2 * 2)
    # A read also meets the earlier half of its chunk, in five products.
    reads = [*pairwise(sizes), sizes[-2:]]
    return count + sum(CHUNK / 2 * (3 * inputs + 2 * outputs) for inputs, outputs in reads)


@intrinsic
def _independent_multiply_adds(_, numbers, repeats):
    def generate(context, builder, _, arguments):
        vector = ir.VectorType(ir.FloatType(), 16)
        start = context.make_array(numbers)(context, builder, arguments[0]).data
        start, half = builder.bitcast(start, vector.as_pointer()), vector([0.5] * 16)
        places = [builder.gep(start, [ir.IntType(32)(index)]) for index in range(CHAINS)]
        chains = [cgutils.alloca_once_value(builder, builder.load(place, align=4)) for place in places]
        with cgutils.for_range(builder, arguments[1]):
            for chain in chains:
                product = builder.fmul(builder.load(chain), half, flags=["contract"])
                builder.store(builder.fadd(product, half, flags=["contract"]), chain)
        for place, chain in zip(places, chains, strict=True):
            builder.store(builder.load(chain), place, align=4)

    return numba.types.none(numbers, numba.types.intp), generate


@numba.njit
def _keep_busy(numbers, repeats):
    _independent_multiply_adds(numbers, repeats)


def processor_limit(bench: Bench, repeats: int = 1_000_000) -> float:
    """Multiply-adds a second, where they touch no memory and never wait for each other."""
    job = partial(_keep_busy, torch.ones(CHAINS * 16).numpy(), repeats)
    return repeats * CHAINS * 16 / min(timeit.repeat(job, timer=bench.clock, number=1, repeat=20))


def onnx_rule(q, k, v, lr, log_retention) -> Job:
    onnx, runtime = peer("onnx", "onnx"), peer("onnxruntime", "onnxruntime")
    helper, (heads, size) = onnx.helper, q.shape[2:]
    inputs = dict(q=q.flatten(2), k=k.flatten(2), v=v.flatten(2), state=torch.zeros(1, heads, size, size))
    feed = {name: x.detach().numpy() for name, x in (inputs | dict(decay=log_retention, beta=lr)).items()}
    options = dict(update_rule="gated_delta", scale=1.0, q_num_heads=heads, kv_num_heads=heads)
    node = helper.make_node("LinearAttention", feed, ["y", "last"], domain="com.microsoft", **options)
    ends = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
        for names in (node.input, node.output)
    )
    opsets = helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)
    model = helper.make_model(helper.make_graph([node], "rule", *ends), opset_imports=opsets, ir_version=10)
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = runtime.InferenceSession(model.SerializeToString(), settings)
    return lambda: torch.from_numpy(session.run(None, feed)[0]).view_as(v)


def scans(
    bench: Bench, shape: tuple[int, int, int], depth: int, backward: bool, same_rule: bool = False
) -> Rivals:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    length, heads, size = shape
    sizes = (size, size) if depth == 1 else (size, 2 * size, size)
    vectors = F.normalize(torch.randn(3, 1, *shape), dim=-1)
    rate, momentum, forgetting = torch.rand(3, 1, length, heads)
    tokens = [*vectors, 0.2 * rate, torch.log(0.8 * momentum), -0.02 * forgetting]
    q, k, v, lr, log_momentum, log_retention = tokens = [x.clone().requires_grad_() for x in tokens]
    weights = [(0.1 * torch.randn(1, heads, *pair)).requires_grad_() for pair in pairwise(sizes)]

    def ours() -> torch.Tensor:
        gates = dict(lr=lr, log_retention=log_retention)
        gates |= dict(decay_to="zero") if same_rule else dict(log_momentum=log_momentum)
        return memory_scan(q, k, v, MemoryState.initial(weights), rule="delta", **gates)[0]

    def theirs() -> torch.Tensor:
        return torch_chunk_gated_delta_rule(q, k, v, log_retention, lr)[0]

    def share(seconds: float) -> str:
        limit, count = processor_limit(bench), length * heads * multiply_adds(sizes, backward)
        return f"{count / seconds / limit:.0%} of the core's {2 * limit / 1e9:.0f} GFLOPS"

    if backward:
        dy = torch.randn_like(v)
        return Rivals(with_backward(ours, tokens + weights, dy), with_backward(theirs, tokens, dy), share)
    onnx = onnx_rule(q, k, v, lr, log_retention)
    # The rivals agree with each other, so both are called rightly. transformers scales q.
    torch.testing.assert_close(onnx(), theirs() * size**0.5, atol=1e-4, rtol=0)
    return Rivals(torch.no_grad()(ours), onnx, None if same_rule else share)


def cases(bench: Bench) -> Iterator[Case]:
    for usual in (128, 2048):
        shape = bench.size(usual), bench.size(4), bench.size(64, 16)
        for depth, backward, speed in [(1, False, 1.5), (1, True, 4), (2, True, 1.2)]:
            yield Case(
                f"scan, depth {depth}, {'with backward' if backward else 'forward'}",
                "{} tokens, {} heads of {}".format(*shape),
                f"{'transformers' if backward else 'ONNX Runtime'}, depth 1",
                partial(scans, bench, shape, depth, backward),
                target=1 / speed if usual == 2048 else None,
                repeats=15,
                threads=1,
                count_tensors=True,
            )
        name, text = "scan, depth 1, forward, the rival's rule", "{} tokens, {} heads of {}".format(*shape)
        yield Case(
            name, text, "ONNX Runtime", partial(scans, bench, shape, 1, False, True), repeats=15, threads=1
        )
