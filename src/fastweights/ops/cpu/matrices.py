"""Products and sums of matrices that are already in the cache, where a BLAS would first copy them.

`rows` says how many of a buffer's rows are in use. In a product or a transposition it is a multiple of
`LANES`, and the caller has put zeros in the rows that it added.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from fastweights.ops.cpu.vectors import (
    LANES,
    Array,
    Emitter,
    intrinsic,
    jit,
    load,
    round_up,
    store,
    total,
    zeros,
)

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]  # those that Numba compiles for
# A tile of the result stays in registers, and takes half of them.
_TILE_ROWS, _TILE_VECTORS = (8, 2) if "+avx512f" in _FEATURES else (4, 1)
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
        for row in range(column if shape == _LOWER_RESULT else 0, rows, _TILE_ROWS):
            first = row if shape == _UPPER_LEFT else 0
            stop = row + _TILE_ROWS if shape == _LOWER_LEFT else depth
            end = round_up(row + 1) if shape == _LOWER_RESULT else width
            if column + _TILE_VECTORS * LANES <= end:
                _wide_tile(C, A, B, (row, column, first, stop, down, across), add)
            elif _TILE_VECTORS > 1:
                _narrow_tile(C, A, B, (row, column, first, stop, down, across), add)


def _tile(vectors: int) -> Any:
    """Makes the instructions for `_TILE_ROWS` rows of C by `vectors` vectors.

    The tile starts at (row, column), and sums over k from `first` to `stop`. The left operand's entry
    (i, k) is `i × down + k × across` numbers into A.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        C, A, B, place, add = arguments
        kind = signature.args[0]
        row, column, first, stop, down, across = cgutils.unpack_tuple(builder, place)
        emit, index = Emitter(context, builder, kind.dtype), row.type
        rows = [builder.add(row, index(i)) for i in range(_TILE_ROWS)]
        columns = [builder.add(column, index(j * LANES)) for j in range(vectors)]
        lefts = [emit.address(kind, A, index(0), builder.mul(i, down)) for i in rows]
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
    def tile(_: Any, C: Any, A: Any, B: Any, place: Any, add: Any) -> Any:
        return types.none(C, C, C, types.UniTuple(types.intp, 6), types.boolean), generate

    return tile


_wide_tile, _narrow_tile = _tile(_TILE_VECTORS), _tile(1)


@jit
def transpose(target: Array, source: Array, rows: int) -> None:
    """target = sourceᵀ."""
    for row in range(0, rows, LANES):
        for column in range(0, source.shape[1], LANES):
            _transpose_square(target, source, row, column)


@intrinsic
def _transpose_square(_: Any, target: Any, source: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> None:
        to, of, i, j = arguments
        emit, half = Emitter(context, builder, source.dtype), LANES // 2
        lines = [emit.load(emit.address(source, of, builder.add(i, i.type(n)), j)) for n in range(LANES)]
        # Interleaving the two halves moves one bit from a number's row index to its column index.
        halves = [[start + n // 2 + n % 2 * LANES for n in range(LANES)] for start in (0, half)]
        for _ in range(LANES.bit_length() - 1):
            lines = [emit.shuffle(lines[n], lines[n + half], lanes) for n in range(half) for lanes in halves]
        for n, line in enumerate(lines):
            emit.store(emit.address(target, to, builder.add(j, j.type(n)), i), line)

    return types.none(target, source, types.intp, types.intp), generate


@jit
def copy(target: Array, source: Array, rows: int) -> None:
    for i in range(rows):
        for j in range(0, source.shape[1], LANES):
            store(target, i, j, load(source, i, j))


@jit
def clear(matrix: Array, first: int, stop: int) -> None:
    """Zeros in the rows from `first` up to `stop`."""
    for i in range(first, stop):
        for j in range(0, matrix.shape[1], LANES):
            store(matrix, i, j, zeros(matrix))


@jit
def add(target: Array, source: Array, factor: float, rows: int) -> None:
    """target += factor × source."""
    for i in range(rows):
        for j in range(0, source.shape[1], LANES):
            store(target, i, j, load(target, i, j) + factor * load(source, i, j))


@jit
def scale(target: Array, source: Array, factor: float, rows: int) -> None:
    """target = factor × source."""
    for i in range(rows):
        for j in range(0, source.shape[1], LANES):
            store(target, i, j, factor * load(source, i, j))


@jit
def normalize_rows(matrix: Array, scales: Array, epsilon: float, rows: int) -> None:
    """Scales each row to unit length, and keeps its factor in `scales`."""
    for i in range(rows):
        scales[i] = 1 / math.sqrt(row_dot(matrix, matrix, i) + epsilon)
        for j in range(0, matrix.shape[1], LANES):
            store(matrix, i, j, scales[i] * load(matrix, i, j))


@jit
def normalize_rows_backward(d: Array, normalized: Array, scales: Array, rows: int) -> None:
    """Turns the result's gradient into the input's, in place."""
    for i in range(rows):
        along = row_dot(d, normalized, i)
        for j in range(0, d.shape[1], LANES):
            store(d, i, j, scales[i] * (load(d, i, j) - along * load(normalized, i, j)))


@jit
def row_dot(A: Array, B: Array, row: int) -> float:
    sums = zeros(A)
    for j in range(0, A.shape[1], LANES):
        sums += load(A, row, j) * load(B, row, j)
    return total(sums)
