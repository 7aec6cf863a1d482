"""Weighted statistics of distances and of any columns by cluster, over all rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkkm.core.assigners import Assigner
from sparkkm.core.cluster_stats import ClusterStats, ClusterStatsBuffer
from sparkkm.core.data.table import Projection, TableAdapter, resolve_column_name
from sparkkm.core.description.effect_sizes import compute_effect_sizes
from sparkkm.core.description.medians import Histogram, MedianBounds
from sparkkm.core.engine.accumulators import CompositeBuffer, Maximum, Minimum, Sum, merge_into
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.kernels.arrays import Floats, Ints, sum_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.moments import ClusterMoments
from sparkkm.core.preprocessing.categories import (
    MAX_CATEGORY_COUNT,
    encode_categories,
    sort_by_weight,
)
from sparkkm.core.preprocessing.columns import CATEGORY, VECTOR, Column
from sparkkm.errors import InputError

# The limit on k x numeric columns. Each pair needs a histogram of 12 kB.
MAX_HISTOGRAMS = 20_000


class FeatureProfile(NamedTuple):
    """Statistics of a numeric or time column, or of the 0/1 indicator of one category.

    Attributes:
        name: The column name, or "column=category".
        column: The column name.
        kind: The `Column.kind`.
        cluster_means: Shape (k,). For a category, its frequency among the non-missing values.
        cluster_medians: Shape (k,). None for a category, or if medians were not requested.
        overall_mean: The mean over all rows.
        overall_std: The standard deviation over all rows.
        min_value: The minimum over all rows.
        max_value: The maximum over all rows.
        is_integral: Whether all values are integers.
    """

    name: str
    column: str
    kind: str
    cluster_means: Floats
    cluster_medians: Floats | None
    overall_mean: float
    overall_std: float
    min_value: float
    max_value: float
    is_integral: bool

    @property
    def effect_sizes(self) -> Floats:
        """Each cluster's mean minus the overall mean, in standard deviations; 0 if undefined."""
        # The standard deviation of a constant column may be a rounding error.
        std = self.overall_std if self.min_value < self.max_value else 0.0
        return compute_effect_sizes(self.cluster_means, self.overall_mean, std)


class ClusterDescription(NamedTuple):
    """The result of `describe_clusters`.

    Attributes:
        cluster_stats: Its costs are sums of plain distances, whatever the algorithm minimizes.
        max_distances: Shape (k,); the greatest distance of a row from its center, or NaN.
        profiles: One for each numeric or time column, and one for each category of the others.
    """

    cluster_stats: ClusterStats
    max_distances: Floats
    profiles: list[FeatureProfile]

    @property
    def mean_distances(self) -> Floats:
        """The weighted mean distance of each cluster's rows from its center."""
        with np.errstate(invalid="ignore"):
            return self.cluster_stats.costs / self.cluster_stats.weights


def resolve_described_columns(
    table: TableAdapter,
    feature_columns: tuple[Column, ...],
    names: Sequence[str],
    category_names: Sequence[str],
) -> tuple[tuple[Column, ...], dict[str, Column]]:
    """Look up the columns `names` of `table`, treating `category_names` as categorical.

    Returns:
        The columns that must be read in addition to `feature_columns`, and all described columns
        by their alias in a batch.
    """
    table_names = table.column_names

    def get_key(name: str) -> str:
        """Return the table's name for `name`, since two columns may differ only in letter case."""
        return resolve_column_name(table_names, name) or name.lower()

    columns_by_key = {get_key(column.name): column for column in feature_columns}
    extra_columns = []
    for name in names:
        feature = columns_by_key.get(get_key(name))
        if feature and feature.kind != VECTOR:  # a matrix has its features only by position
            continue
        field = table.get_field(name)
        if field.kind in (None, VECTOR):
            raise InputError(
                f"The column '{name}' is of type {field.type_name}. Only numbers, booleans, dates, "
                "timestamps and text can be described."
            )
        kind = CATEGORY if name in category_names else str(field.kind)
        column = Column(name, kind, is_timezone_naive=field.is_timezone_naive)
        columns_by_key[get_key(name)] = column
        extra_columns.append(column)
    projection = Projection(feature_columns, extra_columns=tuple(extra_columns))
    aliases = {id(column): alias for alias, column in projection.get_columns_by_alias().items()}
    described = [columns_by_key[get_key(name)] for name in names]
    return tuple(extra_columns), {aliases[id(column)]: column.to_nominal() for column in described}


def check_describable_count(column: Column, distinct_count: int) -> None:
    """Raise InputError if `distinct_count` values are too many to describe as categories.

    A feature column is exempt, since its categories were checked when they were learned.
    """
    if distinct_count > MAX_CATEGORY_COUNT and not column.categories:
        raise InputError(
            f"The column '{column.name}' has more than {MAX_CATEGORY_COUNT:,} different values, "
            "too many to describe as categories."
        )


def describe_clusters(
    assigner: Assigner, columns: Mapping[str, Column], with_medians: bool
) -> Coroutine[ClusterDescription]:
    """Compute each cluster's distances and a profile of `columns`, which are keyed by alias.

    This takes one pass, and `with_medians` may need a second.
    """
    numeric_count = sum(column.kind != CATEGORY for column in columns.values())
    if with_medians and assigner.k * numeric_count > MAX_HISTOGRAMS:
        raise InputError(
            f"k x columns is {assigner.k:,} x {numeric_count:,}, and the limit for describing is "
            f"{MAX_HISTOGRAMS:,}. Describe fewer columns at a time."
        )
    buffer = yield from run_aggregator(_DescriptionAggregator(assigner, columns, with_medians))
    medians = yield from _compute_medians(assigner, columns, buffer.numeric)
    profiles = []
    for alias, column in columns.items():
        if column.kind == CATEGORY:
            profiles += _create_category_profiles(column, buffer.category_weights.get(alias, {}))
        else:
            profiles.append(buffer.numeric[alias].to_profile(column, medians.get(alias)))
    return ClusterDescription(buffer.stats.to_stats(), buffer.max_distances.value, profiles)


@dataclass
class _NumericBuffer(CompositeBuffer):
    """Accumulates the profile of one numeric or time column."""

    moments: ClusterMoments
    minimum: Minimum[float]
    maximum: Maximum[float]
    non_integer_count: Sum[int]
    histogram: Histogram | None

    @staticmethod
    def create_empty(k: int, with_histogram: bool) -> "_NumericBuffer":
        """Return the buffer of `k` clusters without rows."""
        histogram = Histogram.create_empty(k) if with_histogram else None
        moments = ClusterMoments.zeros(k, feature_count=1)
        return _NumericBuffer(moments, Minimum(np.nan), Maximum(np.nan), Sum(0), histogram)

    def add_values(self, labels: Ints, values: Floats, weights: Floats) -> None:
        """Add weighted `values` to the clusters in `labels`. NaN is ignored."""
        self.moments.add_rows(labels, values[:, None], weights)
        self.minimum.add(np.fmin.reduce(values))
        self.maximum.add(np.fmax.reduce(values))
        self.non_integer_count.add(int(np.count_nonzero(values > np.floor(values))))
        if self.histogram is not None:
            self.histogram.add_values(labels, values, weights)

    def to_profile(self, column: Column, medians: Floats | None) -> FeatureProfile:
        """Return the profile of `column`, with `medians` by cluster."""
        [mean], [std] = self.moments.compute_overall_moments()
        return FeatureProfile(
            name=column.name,
            column=column.name,
            kind=column.kind,
            cluster_means=self.moments.compute_cluster_means()[:, 0],
            cluster_medians=medians,
            overall_mean=mean,
            overall_std=std,
            min_value=self.minimum.value,
            max_value=self.maximum.value,
            is_integral=self.non_integer_count.value == 0,
        )


@dataclass
class _DescriptionBuffer(CompositeBuffer):
    """The partial results of `_DescriptionAggregator`. The dicts are keyed by column alias."""

    stats: ClusterStatsBuffer
    max_distances: Maximum[Floats]
    numeric: dict[str, _NumericBuffer]
    # For each distinct text of a categorical column, its weight in each cluster.
    category_weights: dict[str, dict[str, Sum[Floats]]]


@dataclass(frozen=True)
class _DescriptionAggregator(Aggregator[_DescriptionBuffer, _DescriptionBuffer]):
    """The first pass of `describe_clusters`."""

    assigner: Assigner
    columns: Mapping[str, Column]
    with_medians: bool

    needs_raw_batch = True

    def create_buffer(self) -> _DescriptionBuffer:
        """Return zeroed distance statistics by cluster, and an empty accumulator per column."""
        k = self.assigner.k
        buffer = _DescriptionBuffer(
            ClusterStatsBuffer.zeros(k), Maximum(np.full(k, np.nan)), {}, {}
        )
        for alias, column in self.columns.items():
            if column.kind == CATEGORY:
                buffer.category_weights[alias] = {}
            else:
                buffer.numeric[alias] = _NumericBuffer.create_empty(k, self.with_medians)
        return buffer

    def add_block(self, buffer: _DescriptionBuffer, block: Block) -> None:
        """Assign the rows of `block`, and add their distances and column values."""
        labels, reduced_distances = self.assigner.assign_block(block)
        distances = self.assigner.measure.to_distances(reduced_distances)
        buffer.stats.add_block(block, labels, distances)
        # A table need not give any distance from a site without demand to its medoid.
        is_counted = (block.row_weights > 0) | self.assigner.measure.input_spec.has_coordinates
        np.fmax.at(buffer.max_distances.value, labels, np.where(is_counted, distances, np.nan))
        for alias, column in self.columns.items():
            array = block.raw_batch.batch[alias]
            if column.kind == CATEGORY:
                weights_by_text = buffer.category_weights[alias]
                self._add_categories(weights_by_text, column, array, labels, block.weights)
            else:
                values = _read_finite_numbers(column, array)
                buffer.numeric[alias].add_values(labels, values, block.weights)

    def finish_result(self, buffer: _DescriptionBuffer) -> _DescriptionBuffer:
        """Return the distance and column statistics as they are. Medians may need another pass."""
        return buffer

    def _add_categories(
        self,
        weights_by_text: dict[str, Sum[Floats]],
        column: Column,
        array: pa.Array,
        labels: Ints,
        weights: Floats,
    ) -> None:
        """Add the weight that each distinct text of `array` has in each cluster."""
        k = self.assigner.k
        texts, codes = encode_categories(array)
        check_describable_count(column, len(weights_by_text.keys() | set(texts)))
        # The code of null is -1, so the first row of the table is dropped.
        table = sum_by_label((codes + 1) * k + labels, weights, (len(texts) + 1) * k)
        for text, cluster_weights in zip(texts, table.reshape(-1, k)[1:], strict=True):
            merge_into(weights_by_text, text, Sum(cluster_weights))


@dataclass(frozen=True)
class _MedianAggregator(Aggregator[dict[str, Histogram], dict[str, Floats]]):
    """The second pass of `describe_clusters`: finds each median within its `bounds`, by alias."""

    assigner: Assigner
    columns: Mapping[str, Column]
    bounds: Mapping[str, MedianBounds]

    needs_raw_batch = True

    def create_buffer(self) -> dict[str, Histogram]:
        """Return an empty histogram for each column of `bounds`."""
        return {alias: Histogram.create_empty(self.assigner.k) for alias in self.bounds}

    def add_block(self, buffer: dict[str, Histogram], block: Block) -> None:
        """Add the values of `block` that lie within their cluster's bounds."""
        labels, _ = self.assigner.assign_block(block)
        for alias, bounds in self.bounds.items():
            values = _read_finite_numbers(self.columns[alias], block.raw_batch.batch[alias])
            buffer[alias].add_values(labels, values, block.weights, bounds)

    def finish_result(self, buffer: dict[str, Histogram]) -> dict[str, Floats]:
        """Return each column's medians by cluster."""
        return {
            alias: bounds.refine_estimates(buffer[alias]) for alias, bounds in self.bounds.items()
        }


def _compute_medians(
    assigner: Assigner, columns: Mapping[str, Column], buffers: Mapping[str, _NumericBuffer]
) -> Coroutine[dict[str, Floats]]:
    """Return the medians by cluster of each column whose buffer has a histogram, by alias."""
    medians = {}
    inexact_bounds = {}
    for alias, buffer in buffers.items():
        if buffer.histogram is None:
            continue
        bounds = buffer.histogram.locate_medians()
        medians[alias] = bounds.estimates
        if not bounds.is_exact:
            inexact_bounds[alias] = bounds
    if inexact_bounds:
        medians |= yield from run_aggregator(_MedianAggregator(assigner, columns, inexact_bounds))
    return medians


def _read_finite_numbers(column: Column, array: pa.Array) -> Floats:
    """Return `array` as floats, with NaN for missing and infinite values."""
    values = column.read_numbers(array)
    values[np.isinf(values)] = np.nan
    return values


def _create_category_profiles(
    column: Column, weights_by_text: Mapping[str, Sum[Floats]]
) -> list[FeatureProfile]:
    """Return a profile for each category of `column`, in decreasing order of weight.

    Texts that normalize to the same category are merged, and missing values are excluded.
    """
    check_describable_count(column, len(weights_by_text))
    names_by_key = {column.get_category_key(text): text for text in column.categories}
    total_weights = {text: float(weights.value.sum()) for text, weights in weights_by_text.items()}
    weights_by_name: dict[str, Floats] = {}
    for text in sort_by_weight(total_weights):
        if not column.is_missing(text):
            name = names_by_key.setdefault(column.get_category_key(text), text.strip())
            weights_by_name[name] = weights_by_name.get(name, 0) + weights_by_text[text].value
    present_weights = sum(weights_by_name.values(), np.zeros(1))
    profiles = []
    for name, weights in weights_by_name.items():
        with np.errstate(invalid="ignore"):
            cluster_frequencies = weights / present_weights
            frequency = weights.sum() / present_weights.sum()
        profile = FeatureProfile(
            name=f"{column.name}={name}",
            column=column.name,
            kind=CATEGORY,
            cluster_means=cluster_frequencies,
            cluster_medians=None,
            overall_mean=frequency,
            overall_std=np.sqrt(frequency * (1 - frequency)),
            min_value=0,
            max_value=1,
            is_integral=True,
        )
        profiles.append(profile)
    return profiles
