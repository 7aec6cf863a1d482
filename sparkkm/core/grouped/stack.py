"""Scores the rows of many groups at once, with their models stacked into shared arrays.

Unsorted rows have a different group in nearly every row, and one call of a `Predictor` takes as
long as thousands of rows. So each row looks up its own parameters, and the ordinary pipeline and
distance kernels then run once. `stacking.py` builds the arrays.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from sparkkm.core.data.memberships import convert_to_memberships
from sparkkm.core.data.prediction import (
    COLUMN_LIST_FIELDS,
    Predictor,
    build_column_lists,
    create_batch_error,
    insert_nulls_for_invalid_rows,
)
from sparkkm.core.distances.measures import CentroidMeasure
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, Matrix, generate_slices
from sparkkm.core.kernels.nearest_two import TIE_FACTOR
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.threads import run_in_threads
from sparkkm.core.preprocessing.columns import UNSEEN, Column
from sparkkm.core.preprocessing.encoder import Encoder
from sparkkm.core.preprocessing.imputer import Imputer
from sparkkm.core.preprocessing.pipeline import FeaturePipeline, TransformedRows
from sparkkm.core.preprocessing.scaling import Scaler

# For rows x (features + clusters), so that a chunk's parameters and distances stay in cache.
_CHUNK_ELEMENTS = 2**16


class CategoryLookup(NamedTuple):
    """Maps the values of a category column to their rank in each model.

    Attributes:
        column: Has the categories of all models.
        pairs: `model * len(column.categories) + code` for each category of each model, sorted.
        ranks: The position of each of `pairs` in its model's canonical order.
    """

    column: Column
    pairs: Ints
    ranks: Ints

    def read_ranks(self, values: pa.Array, models: Ints) -> Ints:
        """Return the rank of each of `values` in its row's model, or `UNSEEN` or `MISSING`."""
        codes = self.column.read_codes(values)
        pairs = models * len(self.column.categories) + codes
        positions = np.searchsorted(self.pairs, pairs).clip(max=len(self.pairs) - 1)
        ranks = np.where(self.pairs[positions] == pairs, self.ranks[positions], UNSEEN)
        return np.where(codes < 0, codes, ranks)


@dataclass(frozen=True, eq=False)
class StackedEncoding:
    """The feature pipelines of all models.

    Attributes:
        encoder: Gives each category column as many categories as any model has, which stand for
            the ranks of a model's own. The features of the surplus ranks are always 0.
        lookups: By the index of each category column.
        scalers: Shape (5, models, encoded features): `Scaler.to_matrix` of each, or None.
        impute_values: Shape (models, encoded features), or None.
    """

    encoder: Encoder
    lookups: Mapping[int, CategoryLookup]
    scalers: Floats | None
    impute_values: Floats | None

    def transform_batch(
        self, template: FeaturePipeline, batch: pa.RecordBatch, models: Ints
    ) -> TransformedRows:
        """Transform each row of `batch` by its entry of `models`, with the Params of `template`."""
        imputer = _RowImputer(template.imputer.is_enabled)
        if imputer.is_enabled and self.impute_values is not None:
            imputer = replace(imputer, values=self.impute_values.take(models, axis=0))
        scaler = None
        if self.scalers is not None:
            scaler = Scaler(*self.scalers.take(models, axis=1).reshape(len(self.scalers), -1))
        pipeline = _RowPipeline(self.encoder, template.measure, imputer, row_scaler=scaler)
        if not self.lookups:
            return pipeline.transform_batch(batch)
        column_values = np.empty((len(pipeline.schema.columns), len(batch)))
        for index, column in enumerate(pipeline.schema.columns):
            if lookup := self.lookups.get(index):
                column_values[index] = lookup.read_ranks(batch.column(index), models)
            else:
                column_values[index] = column.read_values(batch.column(index))
        return pipeline.transform_columns(column_values)


class _RowImputer(Imputer):
    """An imputer whose `values` have a row for each input row."""

    def impute_column(self, rows: Floats, is_missing: Bools, features: slice) -> None:
        """Impute the `features` of one input column in place, in the rows that `is_missing`."""
        assert self.values is not None
        rows[is_missing, features] = self.values[is_missing, features]


@dataclass(frozen=True)
class _RowPipeline(FeaturePipeline):
    """The pipeline of one batch. `row_scaler` has parameters for each element of its matrix."""

    row_scaler: Scaler | None = None

    @cached_property
    def encoded_imputer(self) -> Imputer:
        """The imputer, whose values are already in encoded features."""
        return self.imputer

    @cached_property
    def _keeps_float32(self) -> bool:
        return False

    def _scale_rows(self, encoded: Matrix) -> Matrix:
        if self.row_scaler is None:
            return encoded
        return self.row_scaler.transform(encoded.reshape(1, -1)).reshape(encoded.shape)


class StackedTrees(NamedTuple):
    """The trees of bisecting models: each model's root, and each node's first child or -1."""

    roots: Ints
    left_children: Ints


@dataclass(frozen=True, eq=False)
class ModelStack:
    """Models with the same Params, which are numbered by their position here.

    Attributes:
        encoding: Transforms the rows.
        centers: The nodes of all models, in the transformed features of `encoding`.
        cluster_nodes: Shape (models, largest k). Each model's clusters in the lexicographic order
            of their centers, which breaks ties, and then -1.
        trees: None for flat clusterings.
        outlier_thresholds: By model.
        node_outputs: By node, for "cluster" its id, and if requested for "name" its name and for
            "anomaly_score" its divisor.
    """

    encoding: StackedEncoding
    centers: ReferencePoints
    cluster_nodes: Ints
    trees: StackedTrees | None
    outlier_thresholds: Floats
    node_outputs: Mapping[str, pa.Array]

    @property
    def byte_count(self) -> int:
        """The size of the arrays that grow with the number of models."""
        arrays: list[Any] = [self.centers.points, self.cluster_nodes, *self.node_outputs.values()]
        arrays += [self.encoding.scalers, self.encoding.impute_values, *(self.trees or ())]
        arrays += [array for lookup in self.encoding.lookups.values() for array in lookup[1:]]
        return sum(array.nbytes for array in arrays if array is not None)

    def predict(
        self, template: Predictor, batch: pa.RecordBatch, models: Ints, fields: Sequence[str]
    ) -> list[pa.Array]:
        """Return what `template.predict` would, with row i scored by the model `models[i]`."""
        row_elements = self.encoding.encoder.feature_count + self.cluster_nodes.shape[1]
        chunks = generate_slices(0, len(batch), _CHUNK_ELEMENTS // row_elements)
        predict_chunk = partial(self._predict_chunk, template, fields)
        outputs = run_in_threads(
            [partial(predict_chunk, batch[chunk], models[chunk]) for chunk in chunks]
        )
        return [pa.concat_arrays(arrays) for arrays in zip(*outputs, strict=True)]

    def _predict_chunk(
        self, template: Predictor, fields: Sequence[str], batch: pa.RecordBatch, models: Ints
    ) -> list[pa.Array]:
        """Return an array for each of `fields`, for a cache-sized `batch`."""
        transformed = self.encoding.transform_batch(template.pipeline, batch, models)
        if transformed.invalid_rows and template.raise_on_invalid:
            raise create_batch_error(template.pipeline, batch, transformed)
        measure = cast(CentroidMeasure, template.pipeline.measure)
        scores = _ChunkScores(self, measure, transformed.values, models[transformed.is_valid])
        return [
            build_column_lists(transformed, field)
            if field in COLUMN_LIST_FIELDS
            else insert_nulls_for_invalid_rows(
                transformed, scores.compute_field(field, template.top_n)
            )
            for field in fields
        ]


@dataclass(frozen=True)
class _ChunkScores:
    """The outputs for the transformed `rows`, each of which has its entry of `models`."""

    stack: ModelStack
    measure: CentroidMeasure
    rows: Floats
    models: Ints

    def compute_field(self, field: str, top_n: int) -> Any:
        """Return the values of the output `field`."""
        if field == "nearest":
            return self._build_nearest_lists(top_n)
        if field == "membership":
            distances = np.where(self._candidates < 0, np.inf, self._convert_to_distances())
            labels = (self._candidates == self._nodes[:, None]).argmax(axis=1)
            return convert_to_memberships(distances, labels)
        if field == "distance":
            return self._distances
        if field == "outlier":
            return self._distances > self.stack.outlier_thresholds[self.models]
        values = self.stack.node_outputs[field].take(self._nodes)
        return self._distances / values.to_numpy() if field == "anomaly_score" else values

    @cached_property
    def _candidates(self) -> Ints:
        return self.stack.cluster_nodes.take(self.models, axis=0)

    @cached_property
    def _reduced_distances(self) -> Floats:
        """From each row to each of its `_candidates`. It is infinite where that is -1."""
        row_indices = np.repeat(np.arange(len(self.rows)), self._candidates.shape[1])
        nodes = self._candidates.ravel()
        reduced_distances = self.measure.compute_paired_reduced_distances(
            self.rows, self.stack.centers, nodes.clip(min=0), row_indices
        )
        reduced_distances[nodes < 0] = np.inf
        return reduced_distances.reshape(self._candidates.shape)

    @cached_property
    def _nodes(self) -> Ints:
        """The node of each row's cluster."""
        if self.stack.trees:
            return self._descend_trees(self.stack.trees)
        return self._candidates[np.arange(len(self.rows)), _find_nearest(self._reduced_distances)]

    @cached_property
    def _distances(self) -> Floats:
        """From each row to the center of its cluster."""
        centers = self.stack.centers
        reduced = self.measure.compute_paired_reduced_distances(self.rows, centers, self._nodes)
        return self.measure.to_distances(reduced)

    def _convert_to_distances(self) -> Floats:
        """Return `_reduced_distances` as distances, with 0 in place of the infinite ones."""
        return self.measure.to_distances(np.where(self._candidates < 0, 0, self._reduced_distances))

    def _descend_trees(self, trees: StackedTrees) -> Ints:
        """Return the leaf that each row reaches in its model's tree."""
        nodes = trees.roots[self.models]
        row_indices = np.flatnonzero(trees.left_children[nodes] >= 0)
        while len(row_indices):
            children, _ = self.measure.find_closer_sibling(
                self.rows, self.stack.centers, trees.left_children[nodes[row_indices]], row_indices
            )
            nodes[row_indices] = children
            row_indices = row_indices[trees.left_children[children] >= 0]
        return nodes

    def _build_nearest_lists(self, top_n: int) -> pa.Array:
        """Return a list of up to `top_n` (cluster, distance) structs for each row."""
        remaining = self._reduced_distances.copy()
        row_indices = np.arange(len(remaining))
        columns = np.empty((len(remaining), min(top_n, remaining.shape[1])), np.int64)
        for rank in range(columns.shape[1]):
            columns[:, rank] = _find_nearest(remaining)
            remaining[row_indices, columns[:, rank]] = np.inf
        lengths = np.minimum((self._candidates >= 0).sum(axis=1), top_n)
        is_listed = np.arange(columns.shape[1]) < lengths[:, None]
        nodes = np.take_along_axis(self._candidates, columns, axis=1)[is_listed]
        distances = np.take_along_axis(self._convert_to_distances(), columns, axis=1)[is_listed]
        cluster_ids = self.stack.node_outputs["cluster"].take(nodes)
        structs = pa.StructArray.from_arrays([cluster_ids, distances], ["cluster", "distance"])
        offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, structs)


def _find_nearest(reduced_distances: Floats) -> Ints:
    """Return for each row the first column that is tied with its minimum, as `is_closer` does."""
    minimums = reduced_distances[
        np.arange(len(reduced_distances)), reduced_distances.argmin(axis=1)
    ]
    return np.asarray((reduced_distances <= minimums[:, None] * TIE_FACTOR).argmax(axis=1))
