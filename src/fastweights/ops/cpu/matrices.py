"""Products of matrices that are already in the cache, where a BLAS would first copy them.

`rows` says how many of a buffer's rows are in use. It is a multiple of `LANES`, like every width, and the
caller has put zeros in the rows that it added.
"""

from itertools import islice
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from fastweights.ops.cpu.vectors import LANES, Array, Emitter, intrinsic, jit

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]  # those that Numba compiles for
_HAS_AVX512 = "+avx512f" in _FEATURES
# A tile of the result stays in registers: 16 of AVX-512's 32, or up to 12 of AVX2's 16. The heights of a
# band's tiles add up to `LANES`.
_TILE_HEIGHTS, _TILE_VECTORS = ((8, 8), 2) if _HAS_AVX512 else ((6, 5, 5), 1)
_SQUARE = LANES if _HAS_AVX512 else LANES // 2  # the side of a square that is transposed in registers
_FULL, _LOWER_RESULT, _LOWER_LEFT, _UPPER_LEFT = range(4)


@jit
def multiply(C: Array, A: Array, B: Array, rows: int) -> None:
    """C = AB."""
    _product(C, A, B, rows, len(B), False, False, _FULL)


@jit
def add_product(C: Array, A: Array, B: Array, rows: int) -> None:
    """C += AB."""
    _product(C, A, B, rows, len(B), False, True, _FULL)


@jit
def add_outer_products(C: Array, A: Array, B: Array, rows: int) -> None:
    """C += AᵀB."""
    _product(C, A, B, len(C), rows, True, True, _FULL)


@jit
def multiply_to_diagonal(C: Array, A: Array, B: Array, rows: int) -> None:
    """C = AB, in each row as far as the vector that holds the diagonal."""
    _product(C, A, B, rows, len(B), False, False, _LOWER_RESULT)


@jit
def add_triangular_product(C: Array, L: Array, B: Array, rows: int) -> None:
    """C += LB. L is lower triangular, and filled as far as `multiply_to_diagonal` goes."""
    _product(C, L, B, rows, rows, False, True, _LOWER_LEFT)


@jit
def add_transposed_triangular_product(C: Array, L: Array, B: Array, rows: int) -> None:
    """C += LᵀB, for the same kind of L."""
    _product(C, L, B, rows, rows, True, True, _UPPER_LEFT)


@jit
def _product(
    C: Array, A: Array, B: Array, rows: int, depth: int, transposed: bool, add: bool, shape: int
) -> None:
    down, across = (1, A.shape[1]) if transposed else (A.shape[1], 1)
    width = rows if shape == _LOWER_RESULT else B.shape[1]
    for column in range(0, width, _TILE_VECTORS * LANES):
        for row in range(column if shape == _LOWER_RESULT else 0, rows, LANES):
            end = row + LANES if shape == _LOWER_RESULT else width
            if column + _TILE_VECTORS * LANES <= end:
                _wide_band(C, A, B, (row, column, depth, down, across, shape), add)
            elif _TILE_VECTORS > 1:
                _narrow_band(C, A, B, (row, column, depth, down, across, shape), add)


def _band(vectors: int) -> Any:
    """Makes the instructions for `LANES` rows of C by `vectors` vectors, from (row, column).

    The left operand's entry (i, k) is `i × down + k × across` numbers into A.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.function.attributes.add("noinline")  # A copy for each caller is no faster.
        row, column, *rest = cgutils.unpack_tuple(builder, arguments[3])
        columns = [builder.add(column, row.type(j * LANES)) for j in range(vectors)]
        rows = (builder.add(row, row.type(i)) for i in range(LANES))
        for height in _TILE_HEIGHTS:
            tile(context, builder, signature.args[0], arguments, list(islice(rows, height)), columns, *rest)

    def tile(
        context: Any, builder: Any, kind: Any, arguments: Any, rows: Any, columns: Any, *rest: Any
    ) -> None:
        (C, A, B, _, add), (depth, down, across, shape) = arguments, rest
        emit, index = Emitter(context, builder, kind.dtype), depth.type
        lower, upper = (builder.icmp_signed("==", shape, index(each)) for each in (_LOWER_LEFT, _UPPER_LEFT))
        first = builder.select(upper, rows[0], index(0))
        stop = builder.select(lower, builder.add(rows[-1], index(1)), depth)
        lefts = [emit.address(kind, A, builder.mul(i, down)) for i in rows]
        sums = [[cgutils.alloca_once_value(builder, emit.constant(0)) for _ in columns] for _ in rows]

        with cgutils.for_range(builder, stop, start=first) as loop:
            rights = [emit.load(emit.address(kind, B, loop.index, j)) for j in columns]
            for left, row_sums in zip(lefts, sums, strict=True):
                a = emit.spread(builder.load(builder.gep(left, [builder.mul(loop.index, across)])))
                for b, running in zip(rights, row_sums, strict=True):
                    builder.store(emit.multiply_add(a, b, builder.load(running)), running)

        results = [
            (emit.address(kind, C, i, j), running)
            for i, row_sums in zip(rows, sums, strict=True)
            for j, running in zip(columns, row_sums, strict=True)
        ]
        with builder.if_then(add):
            for address, running in results:
                builder.store(builder.fadd(builder.load(running), emit.load(address)), running)
        for address, running in results:
            emit.store(address, builder.load(running))

    @intrinsic
    def band(_: Any, C: Any, A: Any, B: Any, place: Any, add: Any) -> Any:
        return types.none(C, C, C, types.UniTuple(types.intp, 6), types.boolean), generate

    return band


_wide_band, _narrow_band = _band(_TILE_VECTORS), _band(1)


@jit
def transpose(target: Array, source: Array, rows: int) -> None:
    """target = sourceᵀ."""
    for column in range(0, source.shape[1], LANES):
        for row in range(0, rows, _SQUARE):
            for within in range(0, LANES, _SQUARE):
                _transpose_square(target, source, row, column + within)


@intrinsic
def _transpose_square(_: Any, target: Any, source: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> None:
        builder.function.attributes.add("noinline")
        to, of, i, j = arguments
        emit, side = Emitter(context, builder, source.dtype, _SQUARE), range(_SQUARE)
        lines = [emit.load(emit.address(source, of, builder.add(i, i.type(n)), j)) for n in side]
        # Each round swaps one bit of a number's row index with that bit of its column index.
        for bit in (1 << power for power in range(_SQUARE.bit_length() - 1)):
            low = [_SQUARE + n - bit if n & bit else n for n in side]
            high = [lane + bit for lane in low]
            lines = [emit.shuffle(lines[n & ~bit], lines[n | bit], high if n & bit else low) for n in side]
        for n, line in enumerate(lines):
            emit.store(emit.address(target, to, builder.add(j, j.type(n)), i), line)

    return types.none(target, source, types.intp, types.intp), generate
