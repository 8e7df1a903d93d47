"""How a kernel is compiled, and the few operations that Numba lacks.

A tile is a block of ROWS × COLUMNS float32 numbers that lives in the processor's vector registers.
No compiler keeps such a block there by itself, so its operations are written in LLVM's terms.
Nothing here checks an index.
"""

import hashlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
_HAS = set(_FEATURES.split(","))
# A tile, a row of its factor and one number of the other fill the registers: 32 of them, or 16.
LANES = 16 if "+avx512f" in _HAS else 8 if "+avx" in _HAS else 4
ROWS = 4 if "+sse2" in _HAS and LANES < 16 else 8
_ACROSS = 3
COLUMNS = _ACROSS * LANES
TILE = ROWS * COLUMNS
# The numbers in a cache line, and how many rows of a factor are fetched ahead.
LINE, _AHEAD = 16, 8

# Numba renews its cache when a kernel's own file changes, but would not notice this one.
_EDITION = hashlib.sha256(inspect.getsource(sys.modules[__name__]).encode()).hexdigest()[:8]


def kernel(function: Callable[..., Any]) -> Any:
    """Compiled at its first call, and kept on disk where a folder can be written."""
    function.__qualname__ += f"_{_EDITION}"
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        return numba.njit(**options)(function)


# Parts of the kernels in their own file; the second kind may add up in any order.
_INLINED = {"error_model": "numpy", "forceinline": True, "no_cpython_wrapper": True}
helper = numba.njit(fastmath={"contract"}, **_INLINED)
summing = numba.njit(fastmath={"contract", "reassoc"}, **_INLINED)


class _TileType(types.Type):
    def __init__(self) -> None:
        super().__init__("Tile")


_TILE = _TileType()
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_VECTORS = ir.ArrayType(_VECTOR, ROWS * _ACROSS)
_INDEX = types.intp


@register_model(_TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTORS)


def _operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes an intrinsic of `emit(builder, *arguments)`, which gets an array as its address."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            def lowered(kind: Any, value: Any) -> Any:
                if isinstance(kind, types.Array):
                    return context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Integer):
                    return context.cast(builder, value, kind, _INDEX)
                return value

            values = cgutils.unpack_tuple(builder, packed[0])
            made = emit(builder, *map(lowered, signature.args[0], values))
            return context.get_dummy_value() if made is None else made

        def typer(_: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def _place(builder: Any, array: Any, start: Any, offset: int = 0) -> Any:
    address = builder.gep(array, [builder.add(start, start.type(offset))])
    return builder.bitcast(address, _VECTOR.as_pointer())


def _places(builder: Any, array: Any, start: Any, stride: Any) -> list[Any]:
    starts = [builder.add(start, builder.mul(stride, stride.type(row))) for row in range(ROWS)]
    return [_place(builder, array, at, k * LANES) for at in starts for k in range(_ACROSS)]


def _parts(builder: Any, tile: Any) -> list[Any]:
    return cgutils.unpack_tuple(builder, tile, _VECTORS.count)


def _spread(builder: Any, number: Any, count: int = LANES) -> Any:
    empty = ir.VectorType(ir.FloatType(), count)(None)
    first = builder.insert_element(empty, number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), count)(None))


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


def _prefetch(builder: Any, array: Any, at: Any, nearness: int) -> None:
    word, address = ir.IntType(32), builder.bitcast(builder.gep(array, [at]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, word(0), word(nearness), word(1)])


@_operation(_TILE)
def zero_tile(builder: Any) -> Any:
    return _VECTORS(None)


@_operation(_TILE)
def load_tile(builder: Any, array: Any, start: Any, stride: Any) -> Any:
    """From rows that begin `stride` numbers apart."""
    places = _places(builder, array, start, stride)
    return cgutils.pack_array(builder, [builder.load(place, align=4) for place in places])


@_operation(types.void)
def store_tile(builder: Any, tile: Any, array: Any, start: Any, stride: Any) -> None:
    places = _places(builder, array, start, stride)
    for part, place in zip(_parts(builder, tile), places, strict=True):
        builder.store(part, place, align=4)


@_operation(_TILE)
def add_scaled(builder: Any, tile: Any, factor: Any, other: Any) -> Any:
    """tile + factor·other, for a float32 factor."""
    spread, pairs = _spread(builder, factor), (_parts(builder, other), _parts(builder, tile))
    parts = [_multiply_add(builder, spread, *pair) for pair in zip(*pairs, strict=True)]
    return cgutils.pack_array(builder, parts)


@_operation(_TILE)
def add_outer(builder: Any, tile: Any, left: Any, at: Any, right: Any, start: Any) -> Any:
    """tile + left[at : at + ROWS] ⊗ right[start : start + COLUMNS]."""
    across = [
        builder.load(_place(builder, right, start, k * LANES), align=4) for k in range(_ACROSS)
    ]
    for k in range(0, COLUMNS, LINE):
        _prefetch(builder, right, builder.add(start, start.type(_AHEAD * COLUMNS + k)), 3)
    before, parts = iter(_parts(builder, tile)), []
    for row in range(ROWS):
        spread = _spread(builder, builder.load(builder.gep(left, [builder.add(at, at.type(row))])))
        parts += [_multiply_add(builder, spread, part, next(before)) for part in across]
    return cgutils.pack_array(builder, parts)


@_operation(types.void)
def add_inner(builder: Any, sums: Any, at: Any, tile: Any, array: Any, start: Any) -> None:
    """Add ⟨tile, array[start : start + TILE]⟩ to the LANES partial sums from `at` on."""
    target = _place(builder, sums, at)
    chains = [builder.load(target, align=4), *[_VECTOR(None)] * 3]
    for number, part in enumerate(_parts(builder, tile)):
        other = builder.load(_place(builder, array, start, number * LANES), align=4)
        chains[number % 4] = _multiply_add(builder, part, other, chains[number % 4])
    total = builder.fadd(builder.fadd(*chains[:2]), builder.fadd(*chains[2:]))
    builder.store(total, target, align=4)


def _scaled_copy(count: int) -> Any:
    def copy(builder: Any, source: Any, at: Any, target: Any, to: Any, factor: Any) -> None:
        kind = ir.VectorType(ir.FloatType(), count).as_pointer()
        values = builder.load(builder.bitcast(builder.gep(source, [at]), kind), align=4)
        scaled = builder.fmul(values, _spread(builder, factor, count))
        builder.store(scaled, builder.bitcast(builder.gep(target, [to]), kind), align=4)

    return _operation(types.void)(copy)


# As many numbers as a tile's column, or its row, has.
copy_column, copy_row = _scaled_copy(ROWS), _scaled_copy(COLUMNS)


@_operation(types.void)
def prefetch(builder: Any, array: Any, at: Any) -> None:
    """Ask for a place's line, for the second cache. It may lie outside the array."""
    _prefetch(builder, array, at, 2)


@_operation(types.void)
def use_widest_vectors(builder: Any) -> None:
    """For this kernel's loops. LLVM otherwise leaves half of a 512-bit register idle."""
    set.add(builder.function.attributes, '"prefer-vector-width"="512"')


@_operation(types.voidptr)
def pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, cgutils.voidptr_t)
