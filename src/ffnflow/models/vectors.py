"""SIMD vectors for Numba, whose own loops keep no sums in registers and use half of AVX-512.

A vector is LANES float32 that follow each other in memory, and has +, − and ×. These are LLVM's
own vectors, so they compile for any CPU.
"""

import operator
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 32 if binding.get_host_cpu_features().get("avx512f") else 16  # two registers

_LLVM = ir.VectorType(ir.FloatType(), LANES)
_FIRST_LANE = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)

# Without reference counts, a view costs nothing. Such a function cannot allocate.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}
compiled = numba.njit(cache=True, **_OPTIONS)
inlined = numba.njit(forceinline=True, **_OPTIONS)


class _Vector(numba.types.Type):
    pass


_VECTOR = _Vector("vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _LLVM))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, arguments[0])
    element = cgutils.get_item_pointer(context, builder, kind, array, [arguments[1]])
    return builder.bitcast(element, _LLVM.as_pointer())


@intrinsic
def load(typing: Any, starts: Any, index: Any) -> Any:
    """The vector that begins at `starts[index]`, whatever the stride of that 1-D view."""

    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load(_address(context, builder, *call), align=4)

    return _VECTOR(starts, numba.intp), emit


@intrinsic
def store(typing: Any, starts: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return numba.void(starts, numba.intp, _VECTOR), emit


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    """The number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lane = builder.insert_element(_LLVM(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(lane, lane, _FIRST_LANE)

    return _VECTOR(numba.float32), emit


@intrinsic
def where_positive(typing: Any, test: Any, then: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", arguments[0], _LLVM(None)), *arguments[1:])

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit


def _define(symbol: Any, instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=["contract"])

        return _VECTOR(_VECTOR, _VECTOR), emit

    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
