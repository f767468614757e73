"""SIMD vectors of four floats, the lanes, with which a kernel processes four columns at once.

In compiled code the lanes are one vector register. `register_simd_intrinsics` emits the LLVM vector
instructions, because numba does not vectorize adjacent statements. On an AMD EPYC, a sweep of the
Schur complement over 1M cells takes 1.7 ms this way, and 4.3 ms as four scalar statements.

Vectors support addition, and multiplication by a vector or by a float on the right. A lane table
is a C-ordered array of shape (rows, LANE_COUNT).
"""

import operator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from llvmlite import ir
lazy from numba import types
lazy from numba.extending import lower_builtin, models, register_model, type_callable

from partialout.execution.blocks import FloatArray

LANE_COUNT = 4

type ComplexArray = NDArray[np.complex128]


def allocate_aligned_zeros(row_count: int) -> FloatArray:
    """Return a lane table of zeros, shape (`row_count`, LANE_COUNT).

    From 100 rows on, the table is aligned so that no row spans two cache lines.
    """
    if row_count < 100:  # Aligning a small table costs more than it saves.
        return np.zeros((row_count, LANE_COUNT))
    buffer = np.zeros((row_count + 1) * LANE_COUNT)
    start = -buffer.ctypes.data % (8 * LANE_COUNT) // 8
    return buffer[start : start + row_count * LANE_COUNT].reshape(row_count, LANE_COUNT)


def pack_lanes(lane_0: float, lane_1: float, lane_2: float, lane_3: float) -> FloatArray:
    """Return the SIMD vector with the values `lane_0` to `lane_3`."""
    return np.array([lane_0, lane_1, lane_2, lane_3])


def load_lanes(table: FloatArray, row_index: Any) -> FloatArray:
    """Return a copy of `table[row_index]` as a vector."""
    return np.array(table[row_index])


def add_lanes(table: FloatArray, row_index: Any, lanes: FloatArray) -> None:
    """Add the vector `lanes` to `table[row_index]` in place."""
    table[row_index] += lanes


def split_lane_pairs(table: FloatArray) -> ComplexArray:
    """Return a copy of the lane `table` as complex numbers, shape (LANE_COUNT / 2, rows).

    numpy's indexed operations are fast and release the GIL only in one dimension, where they
    process a complex number as fast as a real one.
    """
    return table.view(complex).T.copy()


@cache
def register_simd_intrinsics() -> None:
    """Register numba forms of `pack_lanes`, `load_lanes`, `add_lanes` and the vector operators."""
    vector_type, float_type = ir.VectorType(ir.DoubleType(), LANE_COUNT), types.float64
    lanes_class = type("LanesType", (types.Type,), {})
    lanes_type = lanes_class("Lanes")
    register_model(lanes_class)(
        lambda model_manager, numba_type: models.PrimitiveModel(
            model_manager, numba_type, vector_type
        )
    )
    row_types = (types.Array, types.Integer)

    def define_intrinsic(
        function: Any, argument_types: tuple[Any, ...], result_type: Any, emit_instructions: Any
    ) -> None:
        def infer_type(*actual_types: Any) -> Any:
            return (
                result_type
                if all(map(isinstance, actual_types, argument_types, strict=False))
                else None
            )

        typers_by_arity: dict[int, Any] = {
            2: lambda type_0, type_1: infer_type(type_0, type_1),
            3: lambda type_0, type_1, type_2: infer_type(type_0, type_1, type_2),
            4: lambda type_0, type_1, type_2, type_3: infer_type(type_0, type_1, type_2, type_3),
        }
        type_callable(function)(lambda _: typers_by_arity[len(argument_types)])
        lower_builtin(function, *argument_types)(emit_instructions)

    def emit_pack(builder: Any, arguments: Any) -> Any:
        packed_vector = ir.Constant(vector_type, None)
        for lane_index, value in enumerate(arguments):
            packed_vector = builder.insert_element(packed_vector, value, ir.IntType(32)(lane_index))
        return packed_vector

    def emit_row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table = context.make_array(signature.args[0])(context, builder, arguments[0])
        row_index = context.cast(builder, arguments[1], signature.args[1], types.intp)
        return builder.gep(builder.bitcast(table.data, vector_type.as_pointer()), [row_index])

    def emit_add_lanes(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = emit_row_pointer(context, builder, signature, arguments)
        builder.store(builder.fadd(builder.load(address, align=8), arguments[2]), address, align=8)
        return context.get_dummy_value()

    float_types = (type(float_type),) * LANE_COUNT
    define_intrinsic(
        pack_lanes,
        float_types,
        lanes_type,
        lambda context, builder, signature, arguments: emit_pack(builder, arguments),
    )
    define_intrinsic(
        load_lanes,
        row_types,
        lanes_type,
        lambda context, builder, signature, arguments: builder.load(
            emit_row_pointer(context, builder, signature, arguments), align=8
        ),
    )
    define_intrinsic(add_lanes, (*row_types, lanes_class), types.none, emit_add_lanes)
    define_intrinsic(
        operator.mul,
        (lanes_class,) * 2,
        lanes_type,
        lambda context, builder, signature, arguments: builder.fmul(*arguments),
    )
    define_intrinsic(
        operator.add,
        (lanes_class,) * 2,
        lanes_type,
        lambda context, builder, signature, arguments: builder.fadd(*arguments),
    )
    define_intrinsic(
        operator.mul,
        (lanes_class, float_types[0]),
        lanes_type,
        lambda context, builder, signature, arguments: builder.fmul(
            arguments[0], emit_pack(builder, [arguments[1]] * LANE_COUNT)
        ),
    )
    define_intrinsic(
        operator.getitem,
        (lanes_class, types.Integer),
        float_type,
        lambda context, builder, signature, arguments: builder.extract_element(*arguments),
    )
