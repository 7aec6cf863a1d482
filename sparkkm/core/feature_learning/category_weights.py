"""Learns the categories of each column, their modes, and the canonical order of the features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sparkkm.core.distances.measures import DistanceMeasure
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.feature_learning.validation import create_empty_column_error
from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.kernels.block import Block
from sparkkm.core.preprocessing.categories import (
    check_categories_are_nominal,
    check_category_count,
    encode_categories,
    merge_category_variants,
    sort_by_weight,
)
from sparkkm.core.preprocessing.columns import CATEGORY, ORDINAL, UNSEEN, Column
from sparkkm.core.preprocessing.schema import FeatureSchema
from sparkkm.errors import InputError

# By column index, the total row weight of each category.
CategoryWeights = dict[int, dict[str, float]]


@dataclass
class _WeightsByText:
    """Accumulates the row weight of each distinct text of one column, as one shuffle record."""

    weights: dict[str, float] = field(default_factory=dict)

    def add_weight(self, text: str, weight: float) -> None:
        """Add the row weight `weight` to the total of the category value `text`."""
        self.weights[text] = self.weights.get(text, 0) + weight

    def merge(self, other: "_WeightsByText") -> "_WeightsByText":
        """Merge two partitions' total row weights for each distinct text of one column."""
        merged = _WeightsByText(dict(self.weights))
        for text, weight in other.weights.items():
            merged.add_weight(text, weight)
        return merged


@dataclass(frozen=True)
class CategoryWeightAggregator(Aggregator[dict[int, _WeightsByText], CategoryWeights]):
    """Sums the row weights of each category in `columns`, which are keyed by column index.

    It raises InputError as soon as a column has too many categories.
    """

    columns: dict[int, Column]

    @staticmethod
    def from_columns(columns: Sequence[Column]) -> "CategoryWeightAggregator":
        """Return an aggregator that sums row weights by category, for the categorical `columns`.

        Ordinal columns are included.
        """
        return CategoryWeightAggregator(
            {index: column for index, column in enumerate(columns) if column.has_codes}
        )

    needs_raw_batch = True

    def create_buffer(self) -> dict[int, _WeightsByText]:
        """Return an empty total of row weights by text, for each categorical column's index."""
        return {index: _WeightsByText() for index in self.columns}

    def add_block(self, buffer: dict[int, _WeightsByText], block: Block) -> None:
        """Add each row's weight to the total of its text in each categorical column.

        Missing values are skipped. Raises InputError if a column has too many categories.
        """
        for index, column in self.columns.items():
            texts, text_indices = encode_categories(block.raw_batch.batch.column(index))
            weights = np.bincount(text_indices + 1, block.weights)[1:].tolist()  # null is -1
            for text, weight in zip(texts, weights, strict=True):
                if not column.is_missing(text):
                    buffer[index].add_weight(text, weight)
            check_category_count(column.name, buffer[index].weights, column.skip_normalization)

    def finish_result(self, buffer: dict[int, _WeightsByText]) -> CategoryWeights:
        """Return the total row weight of each category, by column index.

        Spellings that differ only in letter case, whitespace and the like are merged, unless the
        column has `skip_normalization`. Raises InputError if a column has too many categories.
        """
        result = {}
        for index, column in self.columns.items():
            weights = buffer[index].weights
            check_category_count(column.name, weights, column.skip_normalization)
            result[index] = (
                weights if column.skip_normalization else merge_category_variants(weights)
            )
        return result


def add_categories(
    schema: FeatureSchema, measure: DistanceMeasure, category_weights: CategoryWeights
) -> FeatureSchema:
    """Return `schema` with the sorted categories of `category_weights` in its columns.

    Raises InputError if an ordinal column has a category outside its levels, or if a categorical
    column is empty or holds numbers or dates as text.
    """
    columns = list(schema.columns)
    for index, column in enumerate(columns):
        if column.kind == ORDINAL:
            _check_levels(column, category_weights[index])
    for index, column in enumerate(columns):
        if column.kind != CATEGORY:
            continue
        weights = category_weights[index]
        if not weights:
            raise create_empty_column_error(column.name)
        if not (column.is_forced_category or measure.input_spec.is_nominal):
            check_categories_are_nominal(column.name, weights)
        columns[index] = replace(column, categories=tuple(sorted(weights)))
    return replace(schema, columns=tuple(columns))


def _check_levels(column: Column, weights: Mapping[str, float]) -> None:
    """Raise InputError if a category in `weights` is not a level of the ordinal `column`."""
    for category in sort_by_weight(weights):
        if column.get_category_code(category) == UNSEEN:
            raise InputError(
                f"The column '{column.name}' has the category '{category}', which categoryOrders "
                "(--category-order) does not list. Add it there, or to missingValues (--missing)."
            )


def encode_category_modes(schema: FeatureSchema, category_weights: CategoryWeights) -> Floats:
    """Return a one-hot encoded point with 1 at each column's most frequent category, else 0.

    Frequency is total row weight, and numeric features are 0.
    """
    point = np.zeros(schema.feature_count)
    for index, column in enumerate(schema.columns):
        if column.categories:
            point[_sort_column_features(schema, index, category_weights)[0]] = 1
    return point


def compute_feature_order(
    schema: FeatureSchema, measure: DistanceMeasure, category_weights: CategoryWeights
) -> Ints | None:
    """Return the permutation that puts the one-hot encoded features in canonical order.

    Columns are sorted by name, and each one's categories by descending total row weight. Searches
    and ties then depend neither on how the columns were listed nor on how the categories are
    spelled. Returns None if the order is unchanged, or if `measure` depends on it.
    """
    if schema.is_vector or not measure.input_spec.is_order_invariant:
        return None
    names = [column.name.lower() for column in schema.columns]
    column_indices = sorted(range(len(names)), key=names.__getitem__)
    order = [
        feature
        for index in column_indices
        for feature in _sort_column_features(schema, index, category_weights)
    ]
    return None if order == sorted(order) else np.array(order)


def _sort_column_features(
    schema: FeatureSchema, column_index: int, category_weights: CategoryWeights
) -> list[int]:
    """Return the indices of one column's one-hot features, by descending total row weight.

    A column without categories has a single feature.
    """
    start = schema.feature_slices[column_index].start
    categories = schema.columns[column_index].categories
    if not categories:
        return [start]
    features = {category: feature for feature, category in enumerate(categories, start)}
    return [features[category] for category in sort_by_weight(category_weights[column_index])]
