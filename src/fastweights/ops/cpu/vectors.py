"""A Numba type for 16 numbers that the processor handles together.

LLVM lowers a vector to one AVX-512 register, two of AVX2 or four of NEON, so the kernels are written once.
Its own vectoriser does badly on rows as short as a head, and cannot vectorise `exp`.

Nothing here checks an index. Matrices are C-contiguous, and their width is a multiple of `LANES`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_jitable, register_model, type_callable

LANES = 16
Array = np.ndarray
Function = TypeVar("Function", bound=Callable[..., Any])
# Without reference counts, a view costs nothing. In return, a kernel cannot allocate.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

_INT32 = ir.IntType(32)
_FUSE = ("contract",)  # a × b + c may be one instruction; nothing else is reordered


def jit(function: Function) -> Function:
    """Lets kernels call `function`."""
    return register_jitable(**OPTIONS)(function)


def intrinsic(function: Callable[..., Any]) -> Any:
    """A function that writes its own instructions. Callers leave out its first argument."""
    return extending.intrinsic(function)


def inlined(function: Function) -> Function:
    """The same, and each call gets its own copy of the code."""
    return register_jitable(forceinline=True, **OPTIONS)(function)


def inlined_early(function: Function) -> Function:
    """The same, before Numba compiles it.

    Without reference counts, only such a function can return an array. It also shortens compilation, as LLVM
    optimises a function again for each caller above it.
    """
    return numba.njit(inline="always", **OPTIONS)(function)


class Vector(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES))


class Emitter:
    """Writes the instructions that work on vectors of one type."""

    def __init__(self, context: Any, builder: ir.IRBuilder, dtype: types.Float, lanes: int = LANES) -> None:
        self.context, self.builder, self.dtype = context, builder, dtype
        self.type = ir.VectorType(context.get_value_type(dtype), lanes)

    def address(self, kind: types.Array, matrix: ir.Value, row: ir.Value, column: ir.Value) -> ir.Value:
        array = self.context.make_array(kind)(self.context, self.builder, matrix)
        width = self.builder.extract_value(array.shape, 1)
        return self.builder.gep(array.data, [self.builder.add(self.builder.mul(row, width), column)])

    def load(self, address: ir.Value) -> ir.Value:
        return self.builder.load(self._whole(address), typ=self.type, align=self.dtype.bitwidth // 8)

    def store(self, address: ir.Value, vector: ir.Value) -> None:
        self.builder.store(vector, self._whole(address), align=self.dtype.bitwidth // 8)

    def constant(self, number: float) -> ir.Value:
        return self.type([float(number)] * LANES)

    def spread(self, number: ir.Value) -> ir.Value:
        first = self.builder.insert_element(self.type(ir.Undefined), number, _INT32(0))
        return self.shuffle(first, first, [0] * LANES)

    def shuffle(self, a: ir.Value, b: ir.Value, lanes: list[int]) -> ir.Value:
        return self.builder.shuffle_vector(a, b, ir.VectorType(_INT32, len(lanes))(lanes))

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.builder.fadd(self.builder.fmul(a, b, flags=_FUSE), c, flags=_FUSE)

    def call(self, name: str, result: ir.Type, *arguments: ir.Value, flags: tuple[str, ...] = ()) -> ir.Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        name = f"llvm.{name}.v{LANES}f{self.dtype.bitwidth}"
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments, fastmath=flags)

    def _whole(self, address: ir.Value) -> ir.Value:
        return self.builder.bitcast(address, self.type.as_pointer())


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + LANES]`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit = Emitter(context, builder, matrix.dtype)
        return emit.load(emit.address(matrix, *arguments))

    return Vector(matrix.dtype)(matrix, types.intp, types.intp), generate


@intrinsic
def spread(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column]` in every lane."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit = Emitter(context, builder, matrix.dtype)
        return emit.spread(builder.load(emit.address(matrix, *arguments)))

    return Vector(matrix.dtype)(matrix, types.intp, types.intp), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """`matrix[row, column : column + LANES] = vector`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        emit = Emitter(context, builder, matrix.dtype)
        emit.store(emit.address(matrix, *arguments[:3]), arguments[3])

    return types.none(matrix, types.intp, types.intp, Vector(matrix.dtype)), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Starts to bring a line into the second-level cache. Any address is safe."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, *[_INT32] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, level, of_data = _INT32(0), _INT32(2), _INT32(1)
        builder.call(function, [pointer, for_reading, level, of_data])

    return types.none(types.intp), generate


@intrinsic
def zeros(_: Any, like: Any) -> Any:
    """A vector of zeros, in the type of the array `like`."""
    return Vector(like.dtype)(like), lambda context, builder, *_: Emitter(
        context, builder, like.dtype
    ).constant(0)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit = Emitter(context, builder, vector.dtype)
        number = emit.type.element
        return emit.call("vector.reduce.fadd", number, number(-0.0), *arguments, flags=("reassoc",))

    return vector.dtype(vector), generate


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger in each lane."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return a(a, a), generate


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """eˣ. It is exactly 1 at 0, and 0 at −inf. In float32, it stops rising at 88."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit = Emitter(context, builder, vector.dtype)
        if vector.dtype == types.float64:
            return emit.call("exp", emit.type, *arguments)
        return _exp32(emit, *arguments)

    return vector(vector), generate


def _exp32(emit: Emitter, x: ir.Value) -> ir.Value:
    """2ⁿ times a Taylor series at x − n ln 2."""
    builder, constant = emit.builder, emit.constant
    x = builder.select(builder.fcmp_ordered(">", x, constant(88)), constant(88), x)
    # Adding 1.5 × 2²³ rounds to a whole number, and leaves it in the low bits. 127 is the exponent's bias.
    shift = constant(1.5 * 2**23 + 127)
    shifted = emit.multiply_add(x, constant(1 / math.log(2)), shift)
    n, rest = builder.fsub(shifted, shift), x
    high = 355 / 512  # ln 2 to few enough bits that n times it is exact
    for part in (high, math.log(2) - high):
        rest = emit.multiply_add(n, constant(-part), rest)
    series = constant(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = emit.multiply_add(series, rest, constant(1 / math.factorial(power)))
    bits = ir.VectorType(_INT32, LANES)
    scale = builder.bitcast(builder.shl(builder.bitcast(shifted, bits), bits([23] * LANES)), emit.type)
    return builder.select(
        builder.fcmp_ordered("<", x, constant(-87)), constant(0), builder.fmul(series, scale)
    )


def _define(operation: Callable[..., Any], instruction: str) -> None:
    """An arithmetic operator between two vectors, or a vector and a number."""

    @type_callable(operation)
    def _(_: Any) -> Any:
        return lambda a, b: next((kind for kind in (a, b) if isinstance(kind, Vector)), None)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit = Emitter(context, builder, signature.return_type.dtype)
        a, b = (
            x if isinstance(kind, Vector) else emit.spread(context.cast(builder, x, kind, emit.dtype))
            for x, kind in zip(arguments, signature.args, strict=True)
        )
        return getattr(builder, instruction)(a, b, flags=_FUSE)

    for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(operation, *kinds)(generate)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, "i" + _name), _instruction)


@jit
def round_up(size: int) -> int:
    """The next multiple of `LANES`."""
    return (size + LANES - 1) // LANES * LANES


@jit
def silu(z: Any) -> tuple[Any, Any, Any]:
    """SiLU, and its first two derivatives. The compiler drops those that go unused."""
    sigmoid = 1 / (1 + exp(0 - z))
    value = z * sigmoid
    slope = sigmoid + (1 - sigmoid) * value
    return value, slope, (1 - sigmoid) * (2 * slope - value)


# These three take single numbers.


@jit
def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


@jit
def softplus(x: float) -> float:
    return x if x > 20 else math.log1p(math.exp(x))  # as torch's does


@jit
def write_strength(logit: float, dead_zone: float) -> float:
    return np.maximum(sigmoid(logit) - dead_zone, 0) / (1 - dead_zone)  # NaN stays NaN
