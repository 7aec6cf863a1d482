"""The aggregator that turns Arrow batches into validated blocks for every pass."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkkm.core.data.constraint_attributes import AttributeReader
from sparkkm.core.data.input_stats import InputStats
from sparkkm.core.engine.accumulators import AggregationBuffer, CompositeBuffer
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.kernels.arrays import Floats, Matrix
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.hashing import compute_checksum
from sparkkm.core.preprocessing.invalid_rows import MAX_ABS_VALUE
from sparkkm.core.preprocessing.pipeline import FeaturePipeline, TransformedRows
from sparkkm.core.preprocessing.vectors import (
    VectorShape,
    count_sparse_rows,
    get_vector_lengths,
    to_float_array,
)

# A block of a thousand such rows is 0.5 GB.
MAX_DENSE_FEATURES = 2**16


class RawBatch(NamedTuple):
    """The rows of a block as they were read, and as features before scaling."""

    batch: pa.RecordBatch
    encoded_values: Matrix


def find_shape_error(pipeline: FeaturePipeline) -> str | None:
    """Return an error message if the feature count of `pipeline` is unsupported, or else None."""
    schema = pipeline.schema
    feature_count = schema.feature_count
    if pipeline.measure.input_spec.is_geographic and feature_count != 2:
        return f"haversine needs 2 features, latitude then longitude, not {feature_count}."
    if feature_count > MAX_DENSE_FEATURES and not (schema.shape and schema.shape.is_sparse):
        return (
            f"'{schema.columns[0].name}' has {feature_count:,} features, and the limit for dense "
            f"rows is {MAX_DENSE_FEATURES:,}. Only sparse vectors, under the euclidean or cosine "
            "distance with no scaling or imputing, may have more."
        )
    return None


@dataclass
class ValidationBuffer(CompositeBuffer):
    """The statistics of the input, and the inner aggregator's buffer for each vector shape."""

    stats: InputStats = field(default_factory=InputStats)
    inner_buffers: dict[VectorShape | None, AggregationBuffer] = field(default_factory=dict)


class ValidatingAggregator(Aggregator[ValidationBuffer, ValidationBuffer]):
    """Transforms Arrow batches, records `InputStats`, and passes the valid rows to `inner`.

    While the shape of a vector column is unknown, each batch is read with its own most frequent
    shape, and each shape has its own inner buffer. That buffer is usable if all batches agree.
    """

    def __init__(
        self,
        inner: Aggregator[Any, Any],
        pipeline: FeaturePipeline,
        allow_sparse: bool,
        attribute_reader: AttributeReader | None,
    ) -> None:
        self._inner = inner
        self._pipeline = pipeline
        self._allow_sparse = allow_sparse
        self._attribute_reader = attribute_reader
        self.shuffle = inner.shuffle

    def create_buffer(self) -> ValidationBuffer:
        """Return empty input statistics. `add_block` creates the wrapped aggregator's buffers."""
        return ValidationBuffer()

    def add_block(self, buffer: ValidationBuffer, batch: pa.RecordBatch) -> None:
        """Transform `batch`, record its statistics, and give its valid rows to the aggregator.

        The wrapped aggregator has a separate buffer for each vector shape that the batches have.
        """
        pipeline = self._pipeline
        if pipeline.schema.is_vector and pipeline.schema.shape is None:
            vector_stats = _count_vector_shapes(batch)
            buffer.stats = buffer.stats.merge(vector_stats)
            pipeline = pipeline.replace_shape(vector_stats.infer_vector_shape(self._allow_sparse))
        if pipeline.schema.shape not in buffer.inner_buffers:
            buffer.inner_buffers[pipeline.schema.shape] = self._inner.create_buffer()
        if find_shape_error(pipeline):  # the driver raises it, if this is the shape of most rows
            return
        inner_buffer = buffer.inner_buffers[pipeline.schema.shape]
        for chunk in pipeline.split_batch(batch):
            transformed = pipeline.transform_batch(chunk)
            if transformed.invalid_rows:
                invalid_batch = chunk.take(np.flatnonzero(~transformed.is_valid))
                self._inner.add_invalid_rows(inner_buffer, invalid_batch)
            block = _read_valid_rows(buffer.stats, pipeline, chunk, transformed)
            if self._attribute_reader:
                block = _attach_attributes(buffer.stats, pipeline, block, self._attribute_reader)
            if len(block):
                self._inner.add_block(inner_buffer, block)

    def finish_partition(self, buffer: ValidationBuffer) -> ValidationBuffer:
        """Apply the wrapped aggregator's `finish_partition` to its buffer of each vector shape."""
        for shape, inner_buffer in buffer.inner_buffers.items():
            buffer.inner_buffers[shape] = self._inner.finish_partition(inner_buffer)
        return buffer

    def reduce_rows(self, key: int, rows: Block) -> Any:
        """Return the wrapped aggregator's result for the `rows` that were shuffled to `key`."""
        return self._inner.reduce_rows(key, rows)

    def finish_result(self, buffer: ValidationBuffer) -> ValidationBuffer:
        """Return `buffer` unchanged: the input statistics and the wrapped aggregator's buffers.

        The caller checks the statistics before it finishes one of those buffers.
        """
        return buffer


def _count_vector_shapes(batch: pa.RecordBatch) -> InputStats:
    """Return statistics with only the lengths and the sparsity of the vectors in `batch`."""
    sizes = get_vector_lengths(batch)
    sizes = sizes[sizes > 0]
    if len(sizes) and (sizes == sizes[0]).all():  # the common case needs no sort
        counts = {int(sizes[0]): len(sizes)}
    else:
        distinct_sizes, row_counts = np.unique(sizes, return_counts=True)
        counts = dict(zip(distinct_sizes.tolist(), row_counts.tolist(), strict=True))
    return InputStats(
        sparse_row_count=count_sparse_rows(batch), vector_length_counts=Counter(counts)
    )


def _read_valid_rows(
    stats: InputStats,
    pipeline: FeaturePipeline,
    batch: pa.RecordBatch,
    transformed: TransformedRows,
) -> Block:
    """Return the valid rows of `batch`, `transformed` and weighted, and record all in `stats`."""
    if transformed.invalid_rows:
        stats.record_invalid(pipeline, batch, transformed.invalid_rows)
        batch = batch.filter(pa.array(transformed.is_valid))
    raw_batch = RawBatch(batch, transformed.encoded_values)
    block = Block.from_values(transformed.values, raw_batch=raw_batch)
    stats.row_count += len(block)
    stats.add_checksum(compute_checksum(block.values, pipeline.schema.nonzero_features))
    if "weight" not in batch.schema.names:
        return block
    row_weights = _sanitize_values(stats, "weight", to_float_array(batch["weight"]))
    stats.add_checksum(compute_checksum(row_weights[:, None]))
    return replace(block, row_weights=row_weights)


def _attach_attributes(
    stats: InputStats, pipeline: FeaturePipeline, block: Block, reader: AttributeReader
) -> Block:
    """Return `block` with its rows' constraint attributes, and record those in `stats`."""
    batch, encoded_values = block.raw_batch
    attributes = reader.read_attributes(
        pipeline, reader.extract_values(batch), encoded_values, block.row_weights
    )
    demands = _sanitize_values(stats, "demand", attributes.row_demands)
    stats.invalid_counts_by_role["capacity"] += int((attributes.capacities < 0).sum())
    stats.add_checksum(int(attributes.group_keys.sum()))
    stats.add_checksum(compute_checksum(demands[:, None]))
    stats.add_checksum(int(attributes.is_candidate.sum()))
    return replace(block, attributes=attributes._replace(row_demands=demands))


def _sanitize_values(stats: InputStats, role: str, values: Floats) -> Floats:
    """Replace negative, NaN and huge `values` with 0, and count them under `role` in `stats`."""
    is_invalid = ~((values >= 0) & (values <= MAX_ABS_VALUE))
    stats.invalid_counts_by_role[role] += int(is_invalid.sum())
    return np.where(is_invalid, 0, values)
