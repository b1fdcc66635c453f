"""What every kernel shares: where the data lies, and how tiles are multiplied.

Vectors stay in the caller's `[batch, time, heads, dim]` layout, and kernels gather a chunk's rows from
it. Whatever belongs to a chunk is at `memory × chunks + chunk`, an index that the kernels call `at`.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

# A tensor on the host; a pointer, a tile or a tuple of them in a kernel. The compiler rejects `Any`.
Data: TypeAlias = tl.tensor

SLOTS = tl.constexpr(64)  # rows in a tile; a shorter chunk leaves the last ones empty
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


# A kernel that the host launches. Left alone, Triton makes one build for a count of 1, one for a multiple
# of 16 and one for the rest. With a single build, what was checked on a GPU is what every call runs.
kernel = triton.jit(do_not_specialize=["chunks", "heads", "chunk_size"])


class Places(NamedTuple):
    tokens: Data  # [batch, chunks, SLOTS]: batch × time + t, or −1 in an empty slot
    restarts: Data  # [batch, chunks]: the chunk starts a document
    last: Data  # [batch]: the chunk of the row's last token


class Layout(NamedTuple):
    """Each kernel makes its own, as Triton specialises on any number that it is given inside a tuple."""

    places: Places
    chunks: int
    heads: int


class Layer(NamedTuple):
    """One layer of every memory. Its weights at a chunk's start are R + D.

    A kernel must not assign one to a variable: that turns its sizes from constants into tensors.
    """

    R: Data  # [memories, IN, OUT]; float32 for the forward `write`, and otherwise in the inputs' type
    D: Data  # [memories, chunks, IN, OUT]
    S: Data
    x: Data  # its input for each key
    delta: Data  # the error at its output
    IN: tl.constexpr
    OUT: tl.constexpr


@triton.jit
def rows_of(layout: Layout, at: Data) -> Data:
    """The chunk's rows in any `[batch × time × heads, dim]` tensor, `[SLOTS, 1]`; negative if empty."""
    memory, chunk = at // layout.chunks, at % layout.chunks
    slots = (memory // layout.heads * layout.chunks + chunk) * SLOTS + tl.arange(0, SLOTS)
    return (tl.load(layout.places.tokens + slots) * layout.heads + memory % layout.heads)[:, None]


@triton.jit
def program(axis: tl.constexpr) -> Data:
    return tl.program_id(axis).to(tl.int64)


@triton.jit
def columns(SIZE: tl.constexpr, PARTS: tl.constexpr) -> Data:
    """All columns; or, of several parts, the one that the grid's second axis gives this program."""
    first = 0 if PARTS == 1 else tl.program_id(1) * (SIZE // PARTS)
    return first + tl.arange(0, SIZE // PARTS)[None, :]


@triton.jit
def load_rows(vectors: Data, rows: Data, SIZE: tl.constexpr, PARTS: tl.constexpr = 1) -> Data:
    return tl.load(vectors + rows * SIZE + columns(SIZE, PARTS), rows >= 0, other=0.0)


@triton.jit
def store_rows(vectors: Data, rows: Data, tile: Data, PARTS: tl.constexpr = 1) -> None:
    SIZE: tl.constexpr = tile.shape[1] * PARTS
    tl.store(vectors + rows * SIZE + columns(SIZE, PARTS), tile, rows >= 0)


@triton.jit
def matrix(matrices: Data, index: Data, IN: tl.constexpr, OUT: tl.constexpr, PARTS: tl.constexpr = 1) -> Data:
    """Pointers to one of `[..., IN, OUT]`."""
    return matrices + index * (IN * OUT) + (tl.arange(0, IN)[:, None] * OUT + columns(OUT, PARTS))


@triton.jit
def weight_pointers(layer: Layer, layout: Layout, at: Data) -> Data:
    """To R, D and S at a chunk's start."""
    R = matrix(layer.R, at // layout.chunks, layer.IN, layer.OUT)
    return R, matrix(layer.D, at, layer.IN, layer.OUT), matrix(layer.S, at, layer.IN, layer.OUT)


@triton.jit
def load_weights(layer: Layer, layout: Layout, at: Data) -> Data:
    R, D, S = weight_pointers(layer, layout, at)
    return tl.load(R), tl.load(D), tl.load(S)


@triton.jit
def dot(a: Data, b: Data, total: Data = None) -> Data:
    """total + ab, summed in float32. If either is bfloat16, the other is rounded to that."""
    if a.dtype == tl.bfloat16 or b.dtype == tl.bfloat16:
        total = _dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    else:
        total = fine_dot(a, b, total)
    return total


@triton.jit
def fine_dot(a: Data, b: Data, total: Data = None) -> Data:
    """The same to 16 bits: a float32 tile goes in as two bfloat16 ones.

    TF32 has only 10 bits, and the interpreter cannot show what that loses.
    """
    a_high, a_low = _halves(a)
    b_high, b_low = _halves(b)
    if a.dtype == tl.float32:
        total = _dot(a_low, b_high, total)
    if b.dtype == tl.float32:
        total = _dot(a_high, b_low, total)
    return _dot(a_high, b_high, total)


@triton.jit
def _halves(tile: Data) -> Data:
    high = tile
    if tile.dtype == tl.float32:
        # Rounding the bits avoids a conversion to bfloat16 and back, which goes one number at a time.
        high = ((tile.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (tile.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _dot(a: Data, b: Data, total: Data) -> Data:
    if INTERPRETED:  # It multiplies the bits of a bfloat16 as an integer.
        a, b = a.to(tl.float32), b.to(tl.float32)
    # Triton shares out a chained product by rows, 16 to a warp. Eight warps would do 64 rows twice over.
    if a.shape[0] <= SLOTS and b.shape[1] > SLOTS:
        total = tl.dot(b.T, a.T, None if total is None else total.T).T
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def outer_products(
    x: Data, y: Data, rows: Data, IN: tl.constexpr, OUT: tl.constexpr, total: Data = None
) -> Data:
    """total + Σ x_tᵀy_t, from the chunk's rows of two stored tensors."""
    return dot(load_rows(x, rows, IN).T, load_rows(y, rows, OUT), total)


@triton.jit
def row_dots(a: Data, b: Data) -> Data:
    """a_t·b_t, `[SLOTS, 1]`."""
    return tl.sum(a.to(tl.float32) * b.to(tl.float32), 1, keep_dims=True)


@triton.jit
def silu(z: Data) -> Data:
    """SiLU, and its first two derivatives."""
    sigmoid = tl.sigmoid(z)
    value = z * sigmoid
    slope = sigmoid + (1 - sigmoid) * value
    return value, slope, (1 - sigmoid) * (2 * slope - value)
