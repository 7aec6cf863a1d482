"""Encoding of column values as a matrix, with categories as indicators or as codes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy

from sparkkm.core.kernels.arrays import (
    Bools,
    Floats,
    Ints,
    Matrix,
    find_run_starts,
    is_sparse,
    to_dense,
)
from sparkkm.core.kernels.encoding import EncodingLayout, encode_columns, permute_features
from sparkkm.core.preprocessing.columns import (
    CATEGORY,
    MISSING,
    ORDINAL,
    UNSEEN,
    convert_level_codes,
)
from sparkkm.core.preprocessing.json_arrays import decode_indices, encode_array
from sparkkm.core.preprocessing.schema import FeatureSchema
from sparkkm.core.preprocessing.vectors import read_vector_matrix, select_sparse_features


class EncodedColumns(NamedTuple):
    """The result of `Encoder.transform_columns`.

    Attributes:
        values: The encoded features, of shape (rows, features).
        missing_masks: By column index, the rows whose unordered category is missing.
        unseen_masks: By column index, the rows whose category did not occur in the fit.
    """

    values: Floats
    missing_masks: dict[int, Bools]
    unseen_masks: dict[int, Bools]


@dataclass(frozen=True)
class Encoder:
    """Converts input columns and original features to encoded features, and back.

    One-hot encoded rows have the original feature order, and `reorder_features` permutes them
    later. Rows with category codes have one feature for each column, and are already ordered.

    Attributes:
        schema: The columns to encode.
        prefers_category_codes: Whether the distance measure compares codes. With one-hot
            encoding, such a measure would count a differing category twice.
        feature_order: The index of the original feature at each position of the canonical order,
            which does not depend on how the columns were listed. None for the original order.
        rejects_unseen: Whether a category that did not occur in the fit makes its row invalid.
    """

    schema: FeatureSchema
    prefers_category_codes: bool = False
    feature_order: Ints | None = None
    rejects_unseen: bool = False

    @cached_property
    def uses_category_codes(self) -> bool:
        """Whether the schema has categories, and they are encoded as codes instead of one-hot."""
        has_categories = any(column.categories for column in self.schema.columns)
        return self.prefers_category_codes and has_categories

    @cached_property
    def feature_count(self) -> int:
        """The number of encoded features: one per column with category codes, else one-hot."""
        return len(self.schema.columns) if self.uses_category_codes else self.schema.feature_count

    @cached_property
    def feature_slices(self) -> list[slice]:
        """The range of encoded features of each scalar column."""
        if not self.uses_category_codes:
            return self.schema.feature_slices
        positions = np.argsort(list(self._features_by_column)).tolist()
        return [slice(position, position + 1) for position in positions]

    @cached_property
    def first_original_features(self) -> Ints:
        """For each input column in canonical order, the index of its first one-hot encoded feature.

        A numeric column has one feature, and each element of a vector counts as a column.
        """
        if self.schema.is_vector:
            return np.arange(self.schema.feature_count)
        return np.array([features[0] for features in self._features_by_column.values()])

    @cached_property
    def is_category_code(self) -> Bools:
        """For each input column in canonical order, whether it is an unordered category."""
        is_category = np.array([kind == CATEGORY for kind in self.schema.get_used_feature_kinds()])
        return is_category[self.first_original_features]

    @cached_property
    def layout(self) -> EncodingLayout:
        """The lookup tables with which the `encode_columns` kernel encodes scalar columns."""
        rank_starts = []
        ranks: list[int] = []
        for index, column in enumerate(self.schema.columns):
            rank_starts.append(len(ranks) if column.kind == CATEGORY else -1)
            if column.categories and self.uses_category_codes:
                ranks += np.argsort(self._features_by_column[index]).tolist()
            else:
                ranks += range(len(column.categories))
        return EncodingLayout(
            feature_starts=np.array([features.start for features in self.feature_slices]),
            rank_starts=np.array(rank_starts),
            category_ranks=np.array(ranks, np.int64),
            uses_category_codes=self.uses_category_codes,
        )

    def transform_columns(self, column_values: Floats) -> EncodedColumns:
        """Encode scalar columns.

        Args:
            column_values: Shape (columns, rows), from `Column.read_values`. It is overwritten.

        A missing or unseen category has all indicators 0, or else the code NaN or `UNSEEN`.
        """
        missing_masks = {}
        unseen_masks = {}
        for index in self._ordinal_indices:
            unseen_masks[index] = column_values[index] == UNSEEN
            column_values[index] = convert_level_codes(column_values[index])
        encoded = np.zeros((column_values.shape[1], self.feature_count))
        has_negative_code = encode_columns(column_values, *self.layout, encoded)
        for index in has_negative_code.nonzero()[0].tolist():
            missing_masks[index] = column_values[index] == MISSING
            unseen_masks[index] = column_values[index] == UNSEEN
            if self.uses_category_codes:
                encoded[missing_masks[index], self.feature_slices[index]] = np.nan
                encoded[unseen_masks[index], self.feature_slices[index]] = UNSEEN
        return EncodedColumns(encoded, missing_masks, unseen_masks)

    def transform_vector_batch(
        self, batch: pa.RecordBatch, is_readable: Bools, keep_float32: bool
    ) -> Matrix:
        """Return the used features of the vector column in `batch`, with NaN for missing values.

        Rows that are not `is_readable` are all zeros. With `keep_float32`, float32 stays float32.
        As with `read_vector_matrix`, the result must be copied before it is changed.
        """
        schema = self.schema
        assert schema.shape is not None
        rows = read_vector_matrix(batch, is_readable, schema.shape, keep_float32)
        if schema.columns[0].missing_values:
            rows = rows.copy()
            schema.columns[0].mask_missing(rows.data if is_sparse(rows) else rows)
        if schema.nonzero_features is None:
            return rows
        return select_sparse_features(rows, schema.nonzero_features)

    def transform_points(self, points: Floats) -> Floats:
        """Convert `points` from original features (unscaled, one-hot) to encoded features.

        A category's code is the canonical position of its largest indicator, or `UNSEEN` if all
        indicators are 0.
        """
        if not self.uses_category_codes:
            return points
        encoded_columns = []
        for index, features in self._features_by_column.items():
            values = points[:, features]
            if self.schema.columns[index].categories:
                codes = np.where(values.any(axis=1), values.argmax(axis=1), UNSEEN)
                encoded_columns.append(codes + 0 * values[:, 0])  # the product propagates NaN
            else:
                encoded_columns.append(values[:, 0])
        return np.column_stack(encoded_columns)

    def inverse_transform_points(self, points: Floats) -> Floats:
        """Convert encoded `points` to original features (unscaled, one-hot). NaN stays NaN."""
        if not self.uses_category_codes:
            return points
        rounded = np.where(self.is_category_code, np.rint(points), points)
        original = to_dense(self.expand_category_codes(rounded))
        for position, features in enumerate(self._features_by_column.values()):
            original[np.ix_(np.isnan(points[:, position]), features)] = np.nan
        return original

    def expand_category_codes(self, rows: Floats) -> Matrix:
        """Return `rows`, which have integer category codes, as a CSR matrix with 0/1 indicators."""
        values = rows.copy()
        feature_indices = np.empty(rows.shape, np.int64)
        for position, (index, features) in enumerate(self._features_by_column.items()):
            feature_indices[:, position] = features[0]
            if self.schema.columns[index].categories:
                is_known = rows[:, position] >= 0
                codes = rows[is_known, position].astype(np.int64)
                values[:, position] = is_known
                feature_indices[is_known, position] = features[codes]
        row_starts = np.arange(0, rows.size + 1, rows.shape[1])
        matrix = scipy.sparse.csr_array(
            (values.ravel(), feature_indices.ravel(), row_starts),
            (len(rows), self.schema.feature_count),
        )
        matrix.sort_indices()
        return matrix

    def reorder_features(self, rows: Matrix) -> Matrix:
        """Return encoded `rows` in canonical order: columns by name, categories by row weight."""
        if self.feature_order is None or self.uses_category_codes:
            return rows
        return permute_features(rows, self.feature_order)

    def restore_feature_order(self, points: Floats) -> Floats:
        """Invert `reorder_features`."""
        if self.feature_order is None or self.uses_category_codes:
            return points
        return points.take(np.argsort(self.feature_order), axis=1)

    def to_dict(self) -> dict[str, Any]:
        """Return the schema and the feature order as JSON values, for a saved model."""
        return {**self.schema.to_dict(), "order": encode_array(self.feature_order)}

    @staticmethod
    def from_dict(stored: Mapping[str, Any], prefers_category_codes: bool) -> "Encoder":
        """Return the encoder that `to_dict` stored. Other keys of `stored` are ignored."""
        schema = FeatureSchema.from_dict(stored)
        return Encoder(schema, prefers_category_codes, decode_indices(stored["order"]))

    @cached_property
    def _ordinal_indices(self) -> list[int]:
        return [index for index, column in enumerate(self.schema.columns) if column.kind == ORDINAL]

    @cached_property
    def _features_by_column(self) -> dict[int, Ints]:
        """The indices of each column's one-hot encoded features, by column index.

        Keys and values are in canonical order: columns by name, categories by total row weight.
        """
        order = self.feature_order
        if order is None:
            order = np.arange(self.schema.feature_count)
        stops = [features.stop for features in self.schema.feature_slices]
        column_indices = np.searchsorted(stops, order, side="right")
        starts = find_run_starts(column_indices)
        return dict(zip(column_indices[starts].tolist(), np.split(order, starts[1:]), strict=True))
