"""The matrix product of bytes, for processors with AVX2.

One instruction multiplies 32 pairs of bytes, four times as many as in float32. The compiler does
not derive it from a Python loop, so a Numba intrinsic generates the innermost loop.

A vector is divided into *chunks*, and those into *steps* of four features. Within a chunk, a
product has two 16-bit accumulators: one for the first two features of every step, and one for the
last two. They may wrap around, but their final values must be in range.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.typing import NDArray

from sparkkm.core.kernels.compiled import kernel

STEP_FEATURES = 4
# The instruction needs one unsigned operand, so this is added to the rows. With codes of at most
# this magnitude, its sum of two products stays below 2**15, where it would saturate.
MAX_CODE = 90
# The shape of one block of a product. Its accumulators take half of the 16 vector registers.
BLOCK_POINTS = 4
BLOCK_ROWS = 16

_VECTOR_ROWS = 8
_INT32 = ir.IntType(32)
_INT8_VECTOR = ir.VectorType(ir.IntType(8), 4 * _VECTOR_ROWS)
_INT16_VECTOR = ir.VectorType(ir.IntType(16), 2 * _VECTOR_ROWS)
_INT32_VECTOR = ir.VectorType(_INT32, _VECTOR_ROWS)


@cache
def has_byte_instructions() -> bool:
    """Return whether Numba compiles for a processor that can run `add_block_products`."""
    _, cpu_name, cpu_features = cpu_target.target_context.codegen().magic_tuple()
    has_avx2 = cpu_name == "x86-64-v3" or "+avx2" in cpu_features.split(",")
    return has_avx2 and not numba.config.DISABLE_JIT


@kernel
def pack_rows(codes: NDArray[np.int8]) -> NDArray[np.uint32]:
    """Return `codes + MAX_CODE` with shape (blocks, chunks, steps, `BLOCK_ROWS`), a step per item.

    `codes` has shape (rows, chunks, features of a chunk). The last block is padded with zeros.
    """
    row_count, chunk_count, chunk_features = codes.shape
    step_count = chunk_features // STEP_FEATURES
    block_count = (row_count + BLOCK_ROWS - 1) // BLOCK_ROWS
    packed = np.zeros((block_count, chunk_count, step_count, BLOCK_ROWS), np.uint32)
    unsigned_codes = np.empty(chunk_features, np.uint8)
    steps = unsigned_codes.view(np.uint32)
    for row in range(row_count):
        block = np.uint64(row // BLOCK_ROWS)
        offset = np.uint64(row % BLOCK_ROWS)
        for chunk in range(chunk_count):
            for feature in range(chunk_features):
                unsigned_codes[feature] = codes[row, chunk, feature] + MAX_CODE
            for step in range(step_count):
                packed[block, chunk, step, offset] = steps[step]
    return packed


@kernel
def add_block_products(
    packed_rows: NDArray[np.uint32],
    codes: NDArray[np.int8],
    corrections: NDArray[np.int16],
    first_point: int,
    products: NDArray[np.int32],
) -> None:
    """Add to `products[i, j]` the product of `codes[first_point + i]` and the packed row j.

    `products` has `BLOCK_POINTS` rows. `corrections` has shape (points, chunks, 2): the initial
    values of the accumulators, which cancel the `MAX_CODE` that `pack_rows` has added.
    """
    for block in range(len(packed_rows)):
        for chunk in range(packed_rows.shape[1]):
            _multiply_chunk(packed_rows, codes, corrections, products, block, first_point, chunk)


class _ArrayArgument:
    """Generates the loads and stores on one array argument of an intrinsic."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        self._context = context
        self._builder = builder
        self._array_type = array_type
        self._array = context.make_array(array_type)(context, builder, value)
        self.shape = cgutils.unpack_tuple(builder, self._array.shape)

    def load_value(self, value_type: Any, *indices: Any) -> Any:
        """Return the value of `value_type` whose first byte is at `indices`."""
        return self._builder.load(self._get_pointer(value_type, indices), align=1)

    def broadcast_word(self, vector_type: Any, *indices: Any) -> Any:
        """Return a vector of `vector_type` that repeats the four bytes at `indices`."""
        builder = self._builder
        zeros = _INT32_VECTOR(None)
        vector = builder.insert_element(zeros, self.load_value(_INT32, *indices), _INT32(0))
        return builder.bitcast(builder.shuffle_vector(vector, zeros, zeros), vector_type)

    def add_vector(self, vector: Any, *indices: Any) -> None:
        """Add the integer `vector` to the items from `indices` on."""
        total = self._builder.add(self.load_value(vector.type, *indices), vector)
        self._builder.store(total, self._get_pointer(vector.type, indices), align=1)

    def _get_pointer(self, value_type: Any, indices: tuple[Any, ...]) -> Any:
        values = [cgutils.intp_t(index) if isinstance(index, int) else index for index in indices]
        pointer = cgutils.get_item_pointer(
            self._context, self._builder, self._array_type, self._array, values
        )
        return self._builder.bitcast(pointer, value_type.as_pointer())


def _call_instruction(builder: Any, name: str, result_type: Any, *operands: Any) -> Any:
    """Generate a call of the AVX2 instruction `name`, and return its result."""
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(
        builder.module, function_type, f"llvm.x86.avx2.{name}"
    )
    return builder.call(function, operands)


def _generate_chunk_product(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Generate `_multiply_chunk`. The Python loops here are unrolled in the generated code."""
    rows, codes, corrections, products = (
        _ArrayArgument(context, builder, array_type, value)
        for array_type, value in zip(signature.args[:4], arguments[:4], strict=True)
    )
    block, first_point, chunk = arguments[4:]
    index_type = cgutils.intp_t
    points = [builder.add(first_point, index_type(offset)) for offset in range(BLOCK_POINTS)]
    row_offsets = range(0, BLOCK_ROWS, _VECTOR_ROWS)
    accumulators = []
    for point in points:
        initial = corrections.broadcast_word(_INT16_VECTOR, point, chunk, 0)
        accumulators.append([cgutils.alloca_once_value(builder, initial) for _ in row_offsets])

    with cgutils.for_range(builder, rows.shape[2]) as loop:
        step = loop.index
        feature = builder.mul(step, index_type(STEP_FEATURES))
        vectors = [rows.load_value(_INT8_VECTOR, block, chunk, step, row) for row in row_offsets]
        for point, point_accumulators in zip(points, accumulators, strict=True):
            word = codes.broadcast_word(_INT8_VECTOR, point, chunk, feature)
            for vector, accumulator in zip(vectors, point_accumulators, strict=True):
                pair_sums = _call_instruction(builder, "pmadd.ub.sw", _INT16_VECTOR, vector, word)
                builder.store(builder.add(builder.load(accumulator), pair_sums), accumulator)

    first_row = builder.mul(block, index_type(BLOCK_ROWS))
    ones = _INT16_VECTOR([1] * _INT16_VECTOR.count)
    for point_offset, point_accumulators in enumerate(accumulators):
        for row, accumulator in zip(row_offsets, point_accumulators, strict=True):
            halves = builder.load(accumulator)
            totals = _call_instruction(builder, "pmadd.wd", _INT32_VECTOR, halves, ones)
            products.add_vector(totals, point_offset, builder.add(first_row, index_type(row)))
    return context.get_dummy_value()


@intrinsic  # type: ignore[untyped-decorator]
def _multiply_chunk(
    _: Any,
    packed_rows: Any,
    codes: Any,
    corrections: Any,
    products: Any,
    block: Any,
    first_point: Any,
    chunk: Any,
) -> tuple[Any, Any]:
    """Add one `chunk` of one `block` of rows to the `products` of `add_block_products`."""
    arrays = (packed_rows, codes, corrections, products)
    return numba.void(*arrays, numba.intp, numba.intp, numba.intp), _generate_chunk_product
