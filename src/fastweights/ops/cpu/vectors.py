"""A Numba type for 16 numbers that the processor handles together.

LLVM lowers a vector to one AVX-512 register, two of AVX2 or four of NEON, so the kernels are written once.
Its own vectoriser does badly on rows as short as a head, and cannot vectorise `exp`.

Nothing here checks an index. Arrays are C-contiguous, and an entry is named by an index for each dimension,
or by one number that counts through the whole array.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_jitable, register_model, type_callable
from numba.np.arrayobj import populate_array

LANES = 16
Array = Any  # a NumPy array inside a kernel. On its way there, it may be a tensor.
Function = TypeVar("Function", bound=Callable[..., Any])
# Without reference counts, a view costs nothing. In return, a kernel can allocate only a `local`.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

_INT32 = ir.IntType(32)
_FUSE = ("contract",)  # a × b + c may be one instruction; nothing else is reordered
# For a function that writes its own instructions. Callers leave out its first argument.
intrinsic: Callable[..., Any] = extending.intrinsic


def jit(function: Function) -> Function:
    """Lets kernels call `function`."""
    return register_jitable(**OPTIONS)(function)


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

    def address(self, kind: types.Array, array: ir.Value, *index: ir.Value) -> ir.Value:
        parts, offset = self.context.make_array(kind)(self.context, self.builder, array), index[0]
        for dimension, i in enumerate(index[1:], 1):
            size = self.builder.extract_value(parts.shape, dimension)
            offset = self.builder.add(self.builder.mul(offset, size), i)
        return self.builder.gep(parts.data, [offset])

    def array(self, data: ir.Value, shape: list[ir.Value]) -> ir.Value:
        """The array of this shape that starts at `data`."""
        parts = self.context.make_array(types.Array(self.dtype, len(shape), "C"))(self.context, self.builder)
        itemsize = shape[0].type(self.dtype.bitwidth // 8)
        strides = [reduce(self.builder.mul, shape[i + 1 :], itemsize) for i in range(len(shape))]
        populate_array(parts, data, shape, strides, itemsize, None)
        return parts._getvalue()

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


def _integers(count: int) -> types.Type:
    return types.StarArgUniTuple(types.intp, count)


@intrinsic
def load(_: Any, array: Any, *index: Any) -> Any:
    """`LANES` numbers from this entry on. int16 stands for bfloat16, which NumPy lacks, and is widened."""
    is_bfloat16 = array.dtype == types.int16
    dtype = types.float32 if is_bfloat16 else array.dtype

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit = Emitter(context, builder, dtype)
        address = emit.address(array, arguments[0], *cgutils.unpack_tuple(builder, arguments[1]))
        if not is_bfloat16:
            return emit.load(address)
        narrow, wide = (ir.VectorType(ir.IntType(size), LANES) for size in (16, 32))
        halves = builder.load(builder.bitcast(address, narrow.as_pointer()), typ=narrow, align=2)
        return builder.bitcast(builder.shl(builder.zext(halves, wide), wide([16] * LANES)), emit.type)

    return Vector(dtype)(array, _integers(len(index))), generate


@intrinsic
def spread(_: Any, array: Any, *index: Any) -> Any:
    """This entry in every lane."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit = Emitter(context, builder, array.dtype)
        address = emit.address(array, arguments[0], *cgutils.unpack_tuple(builder, arguments[1]))
        return emit.spread(builder.load(address))

    return Vector(array.dtype)(array, _integers(len(index))), generate


@intrinsic
def store(_: Any, array: Any, *index_and_vector: Any) -> Any:
    """The inverse of `load`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        emit, (*index, vector) = (
            Emitter(context, builder, array.dtype),
            cgutils.unpack_tuple(builder, arguments[1]),
        )
        emit.store(emit.address(array, arguments[0], *index), vector)

    kinds = [types.intp] * (len(index_and_vector) - 1) + [Vector(array.dtype)]
    return types.none(array, types.StarArgTuple(kinds)), generate


@intrinsic
def local(_: Any, like: Any, *shape: Any) -> Any:
    """Zeros on the stack, in the type of the array `like`. They must be few.

    They last until the function that made them returns, so a long loop must not make any.
    """

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit, sizes = Emitter(context, builder, like.dtype), cgutils.unpack_tuple(builder, arguments[1])
        count = reduce(builder.mul, sizes)
        data = builder.alloca(emit.type.element, count)
        data.align = 64  # a cache line
        cgutils.memset(builder, data, builder.mul(count, count.type(like.dtype.bitwidth // 8)), 0)
        return emit.array(data, sizes)

    return types.Array(like.dtype, len(shape), "C")(like, _integers(len(shape))), generate


@intrinsic
def array_at(_: Any, address: Any, like: Any, *shape: Any) -> Any:
    """The array that starts at a `layers.decoding.address`, in the type of the array `like`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        emit = Emitter(context, builder, like.dtype)
        data = builder.inttoptr(arguments[0], emit.type.element.as_pointer())
        return emit.array(data, cgutils.unpack_tuple(builder, arguments[2]))

    return types.Array(like.dtype, len(shape), "C")(types.intp, like, _integers(len(shape))), generate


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
    kind = Vector(like.dtype)
    return kind(like), lambda context, builder, *_: Emitter(context, builder, like.dtype).constant(0)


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
    underflows = builder.fcmp_ordered("<", x, constant(-87))
    return builder.select(underflows, constant(0), builder.fmul(series, scale))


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


@inlined
def every(array: Array) -> range:
    """The first entry of each of its vectors."""
    return range(0, array.size, LANES)
