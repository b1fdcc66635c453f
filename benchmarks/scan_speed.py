"""`memory_scan` on one thread, beside ONNX Runtime's and transformers' gated delta rules.

pip install onnx onnxruntime
python benchmarks/scan_speed.py

Neither rival has momentum or a second layer. Ours runs with momentum.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numba
import onnxruntime
import torch
import torch.nn.functional as F
from numba.core import cgutils
from onnx import TensorProto, helper
from scaling import median_seconds
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from fastweights.bench.layers import with_backward
from fastweights.bench.measure import peak_bytes_of
from fastweights.ops import MemoryState, memory_scan
from fastweights.ops.cpu.vectors import LANES, Emitter, intrinsic

TIME, HEADS, SIZE, CHUNK, REPEATS = 2048, 4, 64, 64, 31
LINEAR, DEEP = (SIZE, SIZE), (SIZE, 2 * SIZE, SIZE)
# Enough vectors to keep every unit busy, and few enough to stay in registers.
CHAINS = 12 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 6


def multiply_adds(sizes: tuple[int, ...], backward: bool, chunk: int = CHUNK) -> float:
    """The kernels' multiply-adds for one token and head. Recomputed and pointwise work is not counted."""
    weights = sizes[0] * sizes[1]  # in each layer
    # A write is four for each weight. A read, a prediction and each pass through the anchor are one.
    count = weights * (6 if len(sizes) == 2 else 2 * 4 + 2 + 1 + 2)
    if not backward:
        return count
    # Going back, a read or a prediction is six, a write is four, and a pass through the anchor is two.
    count += weights * (2 * 6 + 4 if len(sizes) == 2 else 3 * 6 + 2 * 4 + 2 * 2)
    # A read also meets the earlier half of its chunk, in five products.
    reads = [*pairwise(sizes), sizes[-2:]]
    return count + sum(chunk / 2 * (3 * inputs + 2 * outputs) for inputs, outputs in reads)


@intrinsic
def _independent_multiply_adds(_, matrix, repeats):
    def generate(context, builder, _, arguments):
        emit, zero = Emitter(context, builder, matrix.dtype), arguments[1].type(0)
        places = [emit.address(matrix, arguments[0], zero.type(i), zero) for i in range(CHAINS + 1)]
        factor = emit.load(places.pop())
        chains = [cgutils.alloca_once_value(builder, emit.load(place)) for place in places]
        with cgutils.for_range(builder, arguments[1]):
            for chain in chains:
                builder.store(emit.multiply_add(builder.load(chain), factor, factor), chain)
        for place, chain in zip(places, chains, strict=True):
            emit.store(place, builder.load(chain))

    return numba.types.none(matrix, numba.types.intp), generate


def processor_limit(repeats: int = 1_000_000) -> tuple[Callable[[], object], int]:
    """A job of multiply-adds that touch no memory and never wait for each other, and their number."""
    job = numba.njit(lambda matrix: _independent_multiply_adds(matrix, repeats))
    return partial(job, torch.full((CHAINS + 1, LANES), 0.5).numpy()), repeats * CHAINS * LANES


def onnx_rule(q, k, v, lr, log_retention) -> Callable[[], torch.Tensor]:
    inputs = dict(q=q.flatten(2), k=k.flatten(2), v=v.flatten(2), state=torch.zeros(1, HEADS, SIZE, SIZE))
    feed = {name: x.detach().numpy() for name, x in (inputs | dict(decay=log_retention, beta=lr)).items()}
    options = dict(update_rule="gated_delta", scale=1.0, q_num_heads=HEADS, kv_num_heads=HEADS)
    node = helper.make_node("LinearAttention", feed, ["y", "last"], domain="com.microsoft", **options)
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        for names in (node.input, node.output)
    )
    opsets = helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)
    model = helper.make_model(helper.make_graph([node], "rule", *ends), opset_imports=opsets, ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return lambda: torch.from_numpy(session.run(None, feed)[0]).view_as(v)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    vectors = F.normalize(torch.randn(3, 1, TIME, HEADS, SIZE), dim=-1)
    rate, momentum, forgetting = torch.rand(3, 1, TIME, HEADS)
    gates = 0.2 * rate, torch.log(0.8 * momentum), -0.02 * forgetting
    q, k, v, lr, log_momentum, log_retention = tokens = [
        x.clone().requires_grad_() for x in (*vectors, *gates)
    ]
    dy = torch.randn_like(v)

    def ours(sizes: tuple[int, ...], backward: bool, backend: str) -> Callable[[], object]:
        weights = [(0.1 * torch.randn(1, HEADS, *shape)).requires_grad_() for shape in pairwise(sizes)]
        options = dict(lr=lr, log_momentum=log_momentum, log_retention=log_retention, backend=backend)

        def forward() -> torch.Tensor:
            return memory_scan(q, k, v, MemoryState.initial(weights), rule="delta", **options)[0]

        return with_backward(forward, tokens + weights, dy) if backward else torch.no_grad()(forward)

    def theirs() -> torch.Tensor:
        return torch_chunk_gated_delta_rule(q, k, v, log_retention, lr)[0]

    onnx = onnx_rule(q, k, v, lr, log_retention)
    # The rivals agree with each other, so both are called rightly. transformers scales q.
    torch.testing.assert_close(onnx(), theirs() * SIZE**0.5, atol=1e-4, rtol=0)
    trained = with_backward(theirs, tokens, dy)
    cases = [
        ("depth 1, forward", LINEAR, False, "ONNX Runtime", onnx),
        ("depth 1, with backward", LINEAR, True, "transformers", trained),
        ("depth 2, with backward", DEEP, True, "transformers", trained),
    ]
    peak, peak_count = processor_limit()
    print(f"{torch.backends.cpu.get_cpu_capability()}, 1 thread, median of {REPEATS}")
    for name, sizes, backward, rival, rival_job in cases:
        jobs = [ours(sizes, backward, backend) for backend in ("auto", "chunked")]
        fused, chunked, other, best = median_seconds([*jobs, rival_job, peak], REPEATS)
        limit = peak_count / best
        share = TIME * HEADS * multiply_adds(sizes, backward) / fused / limit
        peaks = [peak_bytes_of(job) / 2**20 for job in jobs]
        print(
            f"{name}: {1000 * fused:.1f} ms, {share:.0%} of {2 * limit / 1e9:.0f} GFLOPS, {peaks[0]:.0f} MB; "
            f"chunked {1000 * chunked:.0f} ms, {peaks[1]:.0f} MB; "
            f"{rival} {1000 * other:.1f} ms: {other / fused:.2f}×"
        )


if __name__ == "__main__":
    main()
