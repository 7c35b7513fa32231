"""Explicit vector operations and prefetching for numba. LLVM splits a vector into whatever registers the CPU has."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic
from numba.extending import models, register_model

intrinsic: Any = _intrinsic  # callers do not pass the first parameter

LANES = 64  # float32 numbers in a vector
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)
_FUSABLE = ("contract",)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("workbench_vector")


vector = VectorType()


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    """Of element `arguments[1]` of the contiguous array `arguments[0]`, counted flat."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointee.as_pointer())


def _lanes(numbers: Any) -> Any:
    return ir.Constant(ir.VectorType(_INT, len(numbers)), list(numbers))


def _prefetcher(to_write: bool) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT(int(to_write)), _INT(3), _INT(1)])

    return intrinsic(lambda typing, array, index: (types.void(array, types.intp), emit))


prefetch, prefetch_to_write = _prefetcher(False), _prefetcher(True)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, _VECTOR), align=4)

    return vector(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments, _VECTOR), align=4)

    return types.void(array, types.intp, vector), emit


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        one = builder.insert_element(ir.Constant(_VECTOR, ir.Undefined), arguments[0], _INT(0))
        return builder.shuffle_vector(one, one, _lanes([0] * LANES))

    return vector(types.float32), emit


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, total: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(builder.fmul(arguments[0], arguments[1], flags=_FUSABLE), arguments[2], flags=_FUSABLE)

    return vector(vector, vector, vector), emit


@intrinsic
def total_of(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        part, size = arguments[0], LANES
        while size > 1:
            size //= 2
            part = builder.fadd(*(builder.shuffle_vector(part, part, _lanes(range(s, s + size))) for s in (0, size)))
        return builder.extract_element(part, _INT(0))

    return types.float32(vector), emit
