"""Assigns rows to the clusters of a fitted model, for `transform` and `predict`."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import pyarrow as pa

from sparkkm.core.assigners import Assigner, NearestCenterAssigner
from sparkkm.core.data.constraint_attributes import AttributeReader, AttributeValues
from sparkkm.core.data.input_stats import InputStats
from sparkkm.core.data.memberships import compute_memberships
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, Matrix, generate_slices
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.nearest_n import NearestN
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.products import estimate_product_operations
from sparkkm.core.kernels.threads import run_in_threads, use_driver_threads
from sparkkm.core.preprocessing.invalid_rows import InvalidRows
from sparkkm.core.preprocessing.pipeline import FeaturePipeline, TransformedRows
from sparkkm.core.preprocessing.vectors import to_list_array
from sparkkm.errors import InputError

INVALID_CLUSTER_ID = -1
# The output fields that list column indices. They are never null.
COLUMN_LIST_FIELDS = ("invalid_columns", "imputed_columns", "unseen")
# A chunk of this many elements stays in cache between its transformation and its assignment.
_CHUNK_ELEMENTS = 2**19
# Below this many multiply-adds, starting threads takes longer than they save.
_MIN_PARALLEL_OPERATIONS = 16_000_000
# The output fields that need a row's distance to its center.
_DISTANCE_FIELDS = frozenset(("distance", "outlier", "anomaly_score"))


@dataclass(frozen=True)
class Predictor:
    """Everything that is needed to score rows. It is sent to the executors.

    Attributes:
        pipeline: Transforms the input rows.
        assigner: Gives each transformed row a cluster index.
        cluster_ids: The public id of each cluster index.
        centers: The transformed center of each cluster index.
        raise_on_invalid: Whether an invalid row raises InputError, or else has no cluster.
        outlier_threshold: The distance beyond which a row is an outlier.
        attribute_reader: For a model with constraints, reads each row's id, weight and demand.
        top_n: The number of clusters in the output field "nearest".
        cluster_names: The name of each cluster index, if the output field "name" is requested.
        anomaly_scales: By cluster index, the divisor of the field "anomaly_score", if requested.
    """

    pipeline: FeaturePipeline
    assigner: Assigner
    cluster_ids: Ints
    centers: ReferencePoints
    raise_on_invalid: bool
    outlier_threshold: float
    attribute_reader: AttributeReader | None
    top_n: int = 1
    cluster_names: Sequence[str] = ()
    anomaly_scales: Floats | None = None

    @property
    def min_batch_bytes(self) -> int:
        """The size up to which a caller should concatenate batches for `predict`."""
        return 0

    def predict(self, batch: pa.RecordBatch, fields: Sequence[str]) -> list[pa.Array]:
        """Return one array for each of `fields`, with an element for each row of `batch`.

        The fields of `params.OUTPUT_FIELD_BY_PARAM` are null for an invalid row. Three more list
        column indices: "invalid_columns" those that make the row invalid, "imputed_columns" those
        imputed in a valid row, and "unseen" those with unseen categories.
        """
        chunks = list(self.pipeline.split_batch(batch, _CHUNK_ELEMENTS)) or [batch]
        outputs = run_in_threads([partial(self._predict_chunk, chunk, fields) for chunk in chunks])
        if len(outputs) == 1:
            return outputs[0]
        return [pa.concat_arrays(arrays) for arrays in zip(*outputs, strict=True)]

    def predict_batches(
        self, batches: Iterable[pa.RecordBatch], fields: Sequence[str]
    ) -> Iterator[list[pa.Array]]:
        """Yield what `predict` returns for each of `batches`."""
        return (self.predict(batch, fields) for batch in batches)

    def predict_in_threads(self, batch: pa.RecordBatch, fields: Sequence[str]) -> list[pa.Array]:
        """Run `predict` on all of the machine's cores. For use outside Spark tasks."""
        with self._enable_threads(batch.num_rows):
            return self.predict(batch, fields)

    def predict_ids(self, batch: pa.RecordBatch) -> Any:
        """Return the int32 cluster ids of `batch`, with `INVALID_CLUSTER_ID` for invalid rows."""
        [cluster_ids] = self.predict_in_threads(batch, ["cluster"])
        return np.array(cluster_ids.fill_null(INVALID_CLUSTER_ID))

    def predict_vectors(self, rows: Floats) -> Any:
        """Return what `predict_ids` does for the dense matrix `rows`, without an Arrow copy."""
        cluster_ids = np.full(len(rows), INVALID_CLUSTER_ID, np.int32)

        def predict_chunk(chunk: slice) -> None:
            transformed = self.pipeline.transform_vectors(rows[chunk])
            if transformed.invalid_rows and self.raise_on_invalid:
                batch = pa.RecordBatch.from_pydict({"values": to_list_array(rows[chunk])})
                raise create_batch_error(self.pipeline, batch, transformed)
            valid_rows = transformed.is_valid if transformed.invalid_rows else ...
            labels = self._predict_labels(transformed, {})
            cluster_ids[chunk][valid_rows] = self._int32_ids.take(labels)

        chunks = generate_slices(0, len(rows), _CHUNK_ELEMENTS // rows.shape[1])
        with self._enable_threads(len(rows)):
            run_in_threads([partial(predict_chunk, chunk) for chunk in chunks])
        return cluster_ids

    def predict_transformed_row(
        self, transformed: TransformedRows, attributes: AttributeValues
    ) -> int | None:
        """Return the cluster id of the single row in `transformed`.

        An invalid row gives None, or raises InputError under `raise_on_invalid`.
        """
        if not transformed.invalid_rows:
            return int(self.cluster_ids[self._predict_labels(transformed, attributes)[0]])
        if self.raise_on_invalid:
            raise self._create_row_error("The row", transformed.invalid_rows[0])
        return None

    def predict_list(
        self, rows: list[Any], transform_rows: Callable[[list[Any]], TransformedRows]
    ) -> Any:
        """Return what `predict_ids` does for Python `rows` that have no id, weight or demand."""
        cluster_ids = np.full(len(rows), INVALID_CLUSTER_ID, np.int32)
        chunk_size = _CHUNK_ELEMENTS // self.pipeline.encoder.feature_count
        for chunk in generate_slices(0, len(rows), chunk_size):
            transformed = transform_rows(rows[chunk])
            if transformed.invalid_rows and self.raise_on_invalid:
                invalid = transformed.invalid_rows[0]
                raise self._create_row_error(f"Row {chunk.start + invalid.mask.argmax()}", invalid)
            labels = self._predict_labels(transformed, {})
            cluster_ids[chunk][transformed.is_valid] = self._int32_ids.take(labels)
        return cluster_ids

    @cached_property
    def _int32_ids(self) -> Any:
        return self.cluster_ids.astype(np.int32)

    def _enable_threads(self, row_count: int) -> AbstractContextManager[Any]:
        """Return a context that enables threads, if `row_count` rows are enough to gain by them."""
        k, feature_count = self.centers.points.shape
        operation_count = estimate_product_operations(row_count, k, feature_count)
        if operation_count < _MIN_PARALLEL_OPERATIONS:
            return nullcontext()
        return use_driver_threads()

    def _predict_chunk(self, batch: pa.RecordBatch, fields: Sequence[str]) -> list[pa.Array]:
        """Return an array for each of `fields`, as `predict` does, for a cache-sized `batch`."""
        transformed = self.pipeline.transform_batch(batch)
        if transformed.invalid_rows and self.raise_on_invalid:
            raise create_batch_error(self.pipeline, batch, transformed)
        attributes = self.attribute_reader.extract_values(batch) if self.attribute_reader else {}
        nearest = self._find_nearest_clusters(transformed.values) if "nearest" in fields else None
        if nearest is not None and isinstance(self.assigner, NearestCenterAssigner):
            labels = nearest.labels[:, 0]
            reduced_distances = nearest.reduced_distances[:, 0]
        elif not _DISTANCE_FIELDS.isdisjoint(fields):
            block = self._create_block(transformed, attributes)
            labels, reduced_distances = self.assigner.assign_block(block)
        else:
            labels = self._predict_labels(transformed, attributes)

        measure = self.pipeline.measure
        to_distances = measure.to_reported_distances
        pad = partial(insert_nulls_for_invalid_rows, transformed)
        # The infinite distance of a pair that a distance table lacks exceeds any threshold.
        outlier_threshold = min(self.outlier_threshold, sys.float_info.max)
        builders = {
            "cluster": lambda: pad(self._int32_ids[labels]),
            "distance": lambda: pad(to_distances(reduced_distances)),
            "outlier": lambda: pad(to_distances(reduced_distances) > outlier_threshold),
            "name": lambda: pad(pa.array(self.cluster_names, pa.string()).take(labels)),
            "nearest": lambda: pad(self._build_nearest_lists(cast(NearestN, nearest))),
            "membership": lambda: pad(
                compute_memberships(measure, transformed.values, self.centers, labels)
            ),
            "anomaly_score": lambda: pad(
                to_distances(reduced_distances) / cast(Floats, self.anomaly_scales)[labels]
            ),
        }
        return [
            build_column_lists(transformed, field)
            if field in COLUMN_LIST_FIELDS
            else builders[field]()
            for field in fields
        ]

    def _predict_labels(self, transformed: TransformedRows, attributes: AttributeValues) -> Ints:
        """Return the cluster index of each valid row, without computing its distance."""
        if self.attribute_reader is None:
            return self.assigner.predict_labels(transformed.values)
        return self.assigner.predict_block_labels(self._create_block(transformed, attributes))

    def _create_block(self, transformed: TransformedRows, attributes: AttributeValues) -> Block:
        """Return the valid rows as a block. `attributes` covers the invalid rows too."""
        if self.attribute_reader is None:
            return Block.from_values(transformed.values)
        if transformed.invalid_rows:
            attributes = {role: values[transformed.is_valid] for role, values in attributes.items()}
        ones = np.ones(transformed.values.shape[0])
        weights = attributes.get("weight", ones)
        constraint_attributes = self.attribute_reader.read_attributes(
            self.pipeline, attributes, transformed.encoded_values, weights
        )
        return Block(transformed.values, weights, ones, attributes=constraint_attributes)

    def _find_nearest_clusters(self, rows: Matrix) -> NearestN:
        count = min(self.top_n, len(self.centers))
        return self.pipeline.measure.find_nearest_n(rows, self.centers, count)

    def _build_nearest_lists(self, nearest: NearestN) -> pa.Array:
        """Return `nearest` as an Arrow list of (cluster, distance) structs for each row."""
        row_count, list_length = nearest.labels.shape
        cluster_ids = self._int32_ids.take(nearest.labels.ravel())
        distances = self.pipeline.measure.to_reported_distances(nearest.reduced_distances).ravel()
        structs = pa.StructArray.from_arrays([cluster_ids, distances], ["cluster", "distance"])
        offsets = np.arange(row_count + 1, dtype=np.int32) * list_length
        return pa.ListArray.from_arrays(offsets, structs)

    def _create_row_error(self, subject: str, invalid: InvalidRows) -> InputError:
        """Return the error for one invalid row, which the message calls `subject`."""
        columns = self.pipeline.schema.columns
        names = ", ".join(columns[index].name for index in invalid.column_indices)
        return InputError(
            f"{subject} is invalid: '{names}' {invalid.reason}. Fix it, or set handleInvalid to "
            "'keep' or 'impute'."
        )


def create_batch_error(
    pipeline: FeaturePipeline, batch: pa.RecordBatch, transformed: TransformedRows
) -> InputError:
    """Return the error that counts the invalid rows of `batch` and gives examples."""
    stats = InputStats()
    stats.record_invalid(pipeline, batch, transformed.invalid_rows)
    return stats.create_invalid_rows_error(f"at least {stats.invalid_row_count:,} invalid rows")


def insert_nulls_for_invalid_rows(transformed: TransformedRows, values: Any) -> pa.Array:
    """Return `values`, one for each valid row, as an Arrow array over all rows of the input."""
    array = values if isinstance(values, pa.Array) else pa.array(values)
    if not transformed.invalid_rows:
        return array
    is_valid = transformed.is_valid
    return array.take(pa.array(np.cumsum(is_valid) - 1, mask=~is_valid))


def build_column_lists(transformed: TransformedRows, field: str) -> pa.Array:
    """Return the output `field`, which is one of `COLUMN_LIST_FIELDS`."""
    if field == "invalid_columns":
        return _list_invalid_columns(transformed)
    if field == "imputed_columns":
        return _list_imputed_columns(transformed)
    unseen_masks = transformed.imputation_flags.unseen_masks
    return _list_flagged_columns(unseen_masks, len(transformed.is_valid))


def _list_invalid_columns(transformed: TransformedRows) -> pa.Array:
    """Return, for each row, the indices of the columns of its first reason to be invalid."""
    masks: dict[int, Bools] = {}
    for invalid in transformed.invalid_rows:
        for index in invalid.column_indices:
            masks[index] = invalid.mask | masks.get(index, False)
    return _list_flagged_columns(masks, len(transformed.is_valid))


def _list_imputed_columns(transformed: TransformedRows) -> pa.Array:
    """Return, for each row, the indices of its imputed columns. An invalid row has none."""
    imputed_masks = transformed.imputation_flags.imputed_masks
    masks = {index: mask & transformed.is_valid for index, mask in imputed_masks.items()}
    return _list_flagged_columns(masks, len(transformed.is_valid))


def _list_flagged_columns(masks: dict[int, Bools], row_count: int) -> pa.Array:
    """Return, for each row, the list of the column indices whose entry in `masks` is true."""
    if not masks:
        return pa.ListArray.from_arrays(np.zeros(row_count + 1, np.int32), np.empty(0, np.int32))
    is_flagged = np.array(list(masks.values()), bool).reshape(len(masks), row_count).T
    offsets = np.concatenate([[0], np.cumsum(is_flagged.sum(axis=1))]).astype(np.int32)
    column_indices = np.array(list(masks), np.int32)
    return pa.ListArray.from_arrays(offsets, column_indices[is_flagged.nonzero()[1]])
