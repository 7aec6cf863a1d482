"""The precision and recall of each cluster's rule, counted on all rows in one pass.

The pass also records how the rows spell their categories and missing values, so that a short SQL
condition can match exactly the rows that were counted.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.assigners import Assigner
from sparkkm.core.data.sampling import Sample, draw_sample
from sparkkm.core.description.rule_search import find_rules
from sparkkm.core.description.rules import RangeCondition, Rule
from sparkkm.core.distances.measures import COSINE
from sparkkm.core.engine.accumulators import CompositeBuffer, Sum, merge_into
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, map_blocks, run_aggregator
from sparkkm.core.kernels.arrays import Floats, Ints, to_dense
from sparkkm.core.kernels.block import Block
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.columns import CATEGORY, MISSING, UNSEEN, Column
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.preprocessing.vectors import get_vector_lengths
from sparkkm.errors import InputError


@dataclass(frozen=True)
class ObservedValues:
    """The values of one column that a comparison with a threshold does not cover.

    Attributes:
        has_null: Whether a row is null.
        has_nan: Whether a row is NaN.
        has_unseen: Whether a row has a category that the fit lacked.
        column_values: The column value of each known category and of each placeholder for a
            missing value, by the Python value that a row has.
    """

    has_null: bool
    has_nan: bool
    has_unseen: bool
    column_values: Mapping[Any, float]

    def merge(self, other: "ObservedValues") -> "ObservedValues":
        """Return the values of the rows of both operands."""
        return ObservedValues(
            self.has_null or other.has_null,
            self.has_nan or other.has_nan,
            self.has_unseen or other.has_unseen,
            {**self.column_values, **other.column_values},
        )


class CountedRule(NamedTuple):
    """A cluster's rule, and how well it describes the cluster. Rows count without their weights.

    Attributes:
        conditions: None if no rule was found, which matches no row.
        precision: The fraction of the matching rows that are in the cluster, or NaN if none match.
        recall: The fraction of the cluster's rows that match, or NaN if it has none.
        columns: The model's input columns.
        observed_values: By column index, for at least the columns of `conditions`.
    """

    conditions: Rule | None
    precision: float
    recall: float
    columns: tuple[Column, ...]
    observed_values: Mapping[int, ObservedValues]


def check_explainable(state: ModelState) -> None:
    """Raise InputError unless the clusters of `state` depend on columns that SQL can compare."""
    if state.pipeline.schema.is_sparse:
        raise InputError(
            "explainClusters needs scalar columns or dense vectors, but the model was fitted on "
            "sparse vectors. Use featureImportances or exemplars."
        )
    if state.locations is not None:
        raise InputError(
            "explainClusters needs features, but the model was fitted on a distanceTable. Use "
            "describe to compare its clusters by any columns."
        )


def explain_clusters(
    state: ModelState, pipeline: FeaturePipeline, sample: Sample, clusters: Ints | None = None
) -> Coroutine[list[CountedRule]]:
    """Find a rule on `sample` for each index in `clusters`, or for all, and count it in one pass.

    `pipeline` is that of the rows. Under the cosine distance, a pass first draws another sample.
    """
    clusters = np.arange(state.assigner.k) if clusters is None else np.asarray(clusters)
    if pipeline.measure == COSINE:  # transformed rows have lost their lengths
        sampling = draw_sample(sample.size, 0, round(sample.rows.sampling_weights.sum() / 2))
        sample = yield from map_blocks(_select_encoded_values, sampling)
        features = to_dense(sample.rows.values)
        labels, _ = state.assigner.assign_rows(pipeline.transform_points(features))
    else:
        features = pipeline.inverse_transform_points(to_dense(sample.rows.values))
        labels = state.assigner.predict_block_labels(sample.rows)
    state = replace(state, pipeline=pipeline)
    rules = find_rules(state, features, labels, sample.rows.sampling_weights, clusters)
    return (yield from run_aggregator(_RuleAggregator(state.assigner, pipeline, rules, clusters)))


def _select_encoded_values(block: Block) -> Block:
    """Return `block` with its features in input units."""
    return Block.from_values(block.raw_batch.encoded_values)


@dataclass
class _RuleBuffer(CompositeBuffer):
    """The row counts of `_RuleAggregator`."""

    cluster_sizes: Sum[Ints]
    # By rule: the rows that match it, and those of them that are in its cluster.
    match_counts: Sum[Ints]
    member_counts: Sum[Ints]
    # By rule and column index: the matching rows that are invalid since that column is missing.
    missing_counts: dict[tuple[int, int], Sum[int]]
    observed_values: dict[int, ObservedValues]


@dataclass(frozen=True)
class _RuleAggregator(Aggregator[_RuleBuffer, list[CountedRule]]):
    """Counts the rows that match each of `rules`, which describe the indices `clusters`."""

    assigner: Assigner
    pipeline: FeaturePipeline
    rules: Sequence[Rule | None]
    clusters: Ints

    needs_raw_batch = True

    def create_buffer(self) -> _RuleBuffer:
        """Return zeroed counts."""
        sizes = (self.assigner.k, len(self.rules), len(self.rules))
        cluster_sizes, match_counts, member_counts = (Sum(np.zeros(n, np.int64)) for n in sizes)
        return _RuleBuffer(cluster_sizes, match_counts, member_counts, {}, {})

    def add_block(self, buffer: _RuleBuffer, block: Block) -> None:
        """Assign the rows of `block`, and count those that match each rule."""
        labels = self.assigner.predict_block_labels(block)
        buffer.cluster_sizes.add(np.bincount(labels, minlength=self.assigner.k))
        values = self._read_columns(buffer, block.raw_batch.batch, self._list_rule_columns())
        for index, rule in enumerate(self.rules):
            matches = _find_matches(rule, values, len(block))
            buffer.match_counts.value[index] += len(matches)
            buffer.member_counts.value[index] += (labels[matches] == self.clusters[index]).sum()

    def add_invalid_rows(self, buffer: _RuleBuffer, batch: pa.RecordBatch) -> None:
        """Count the rows of `batch` that match each rule, although they are in no cluster."""
        schema = self.pipeline.schema
        # A rule will require a value in each column that makes its matches invalid.
        can_exclude = self.pipeline.rejects_missing and not schema.is_vector
        indices = list(range(len(schema.columns))) if can_exclude else self._list_rule_columns()
        values = self._read_columns(buffer, batch, indices)
        missing_columns = np.full(len(batch), -1)
        for column_index in indices if can_exclude else ():
            missing_columns[np.isnan(values[column_index])] = column_index
        for index, rule in enumerate(self.rules):
            causes = missing_columns[_find_matches(rule, values, len(batch))]
            buffer.match_counts.value[index] += (causes < 0).sum()
            for column_index, count in enumerate(np.bincount(causes[causes >= 0]).tolist()):
                if count:
                    merge_into(buffer.missing_counts, (index, column_index), Sum(count))

    def finish_result(self, buffer: _RuleBuffer) -> list[CountedRule]:
        """Return each rule with its precision and recall, and the conditions for invalid rows."""
        rules = list(self.rules)
        for index, column_index in sorted(buffer.missing_counts):
            rules[index] = (*(rules[index] or ()), RangeCondition(column_index))
        member_counts = buffer.member_counts.value
        with np.errstate(invalid="ignore"):
            precisions = member_counts / buffer.match_counts.value
            recalls = member_counts / buffer.cluster_sizes.value[self.clusters]
        columns = self.pipeline.schema.columns
        return [
            CountedRule(rule, float(precision), float(recall), columns, buffer.observed_values)
            for rule, precision, recall in zip(rules, precisions, recalls, strict=True)
        ]

    def _list_rule_columns(self) -> list[int]:
        """Return the indices of the columns that any rule reads."""
        return sorted({condition.column_index for rule in self.rules for condition in rule or ()})

    def _read_columns(
        self, buffer: _RuleBuffer, batch: pa.RecordBatch, indices: Sequence[int]
    ) -> dict[int, Floats]:
        """Return the column values of `batch` by each of `indices`, and record them in `buffer`."""
        schema = self.pipeline.schema
        vectors = None
        if schema.is_vector:
            is_readable = get_vector_lengths(batch) == schema.feature_count
            vectors = self.pipeline.encoder.transform_vector_batch(batch, is_readable, False)
            vectors = np.where(is_readable[:, None], vectors, np.nan)
        values = {}
        for index in indices:
            if vectors is None:
                values[index], observed = _read_column(schema.columns[index], batch.column(index))
            else:
                values[index] = np.ascontiguousarray(vectors[:, index])
                has_missing = bool(np.isnan(values[index]).any())
                numbers = schema.columns[0].missing_numbers if has_missing else []
                placeholders = dict.fromkeys(numbers, math.nan)
                observed = ObservedValues(has_missing, has_missing, False, placeholders)
            merge_into(buffer.observed_values, index, observed)
        return values


def _read_column(column: Column, array: pa.Array) -> tuple[Floats, ObservedValues]:
    """Return the column values of `array`, and the spellings that it has."""
    values = _read_column_values(column, array)
    special = array if column.has_codes else array.take(np.flatnonzero(np.isnan(values)))
    distinct = pc.unique(special).drop_null()
    is_nan = pc.is_null(distinct, nan_is_null=True)
    distinct = distinct.filter(pc.invert(is_nan))
    is_known = np.ones(len(distinct), bool)
    if column.has_codes:
        is_known = column.read_codes(distinct) != UNSEEN
    known = distinct.take(np.flatnonzero(is_known))
    column_values = zip(known.to_pylist(), _read_column_values(column, known).tolist(), strict=True)
    has_nan = len(is_nan) > len(distinct)
    observed = ObservedValues(
        array.null_count > 0, has_nan, not is_known.all(), dict(column_values)
    )
    return values, observed


def _read_column_values(column: Column, array: pa.Array) -> Floats:
    """Return `array` as column values. An unseen level of an ordinal column is missing."""
    if column.kind != CATEGORY:
        return column.read_numbers(array)
    codes = column.read_codes(array)
    return np.where(codes == MISSING, np.nan, codes)


def _find_matches(rule: Rule | None, values: Mapping[int, Floats], row_count: int) -> Ints:
    """Return the indices of the rows that satisfy `rule`, given their `values` by column index."""
    if not rule:
        return np.arange(0 if rule is None else row_count)
    first, *others = rule
    matches = np.flatnonzero(first.match_values(values[first.column_index]))
    for condition in others:
        matches = matches[condition.match_values(values[condition.column_index][matches])]
    return matches
