"""The pipeline that composes a schema, an encoder, an imputer, a scaler and a distance measure.

The package docstring defines original, encoded and transformed features.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkkm.core.distances.input_specs import EMPTY_ROW_REASON
from sparkkm.core.distances.measures import DistanceMeasure, GowerMeasure
from sparkkm.core.distances.registry import get_distance_measure
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, Matrix, generate_slices, is_sparse
from sparkkm.core.preprocessing.columns import CATEGORY, Column
from sparkkm.core.preprocessing.encoder import Encoder
from sparkkm.core.preprocessing.imputer import ImputationFlags, Imputer
from sparkkm.core.preprocessing.invalid_rows import (
    MAX_ABS_VALUE,
    MISSING_NUMBER_REASON,
    NULL_REASON,
    OUT_OF_RANGE_REASON,
    UNSEEN_REASON,
    InvalidRows,
    deduplicate_invalid_rows,
    find_empty_rows,
    group_invalid_values,
    is_within_range,
)
from sparkkm.core.preprocessing.scaling import SCALER_KEYS, Scaler
from sparkkm.core.preprocessing.schema import FeatureSchema
from sparkkm.core.preprocessing.vectors import VectorShape, get_vector_lengths

# 8 MB as float64.
_MAX_BLOCK_ELEMENTS = 2**20
# More rows at a time save no overhead, and their temporary arrays no longer stay in cache.
_MAX_BLOCK_ROWS = 2**15


class TransformedRows(NamedTuple):
    """The result of transforming a batch.

    Attributes:
        encoded_values: The valid rows in encoded features, after imputation.
        values: The valid rows in transformed features.
        is_valid: A mask over all input rows.
        invalid_rows: The other rows, grouped by reason. Each is in exactly one entry.
        imputation_flags: Masks over all input rows.
    """

    encoded_values: Matrix
    values: Matrix
    is_valid: Bools
    invalid_rows: list[InvalidRows]
    imputation_flags: ImputationFlags


@dataclass(frozen=True)
class FeaturePipeline:
    """Transforms input rows for clustering, and transforms centers back to original features.

    It is immutable. `feature_learning.fit_pipeline` fits it, and a model stores it.

    Attributes:
        encoder: Converts the columns of its schema to a matrix.
        measure: Embeds the scaled rows, and defines the distance between transformed rows.
        imputer: Has one value for each original feature.
        scaler: Has parameters for each original feature. None if nothing is scaled.
    """

    encoder: Encoder
    measure: DistanceMeasure
    imputer: Imputer = field(default_factory=Imputer)
    scaler: Scaler | None = None

    def __post_init__(self) -> None:
        """Give Gower's distance the weight and the kind of each transformed feature."""
        if isinstance(self.measure, GowerMeasure) and self.scaler is not None:
            weights = self.scaler.feature_weights[self.encoder.first_original_features]
            measure = GowerMeasure(weights, self.encoder.is_category_code)
            object.__setattr__(self, "measure", measure)

    @classmethod
    def from_schema(
        cls, schema: FeatureSchema, measure: DistanceMeasure, impute: bool = False
    ) -> "FeaturePipeline":
        """Return an unfitted pipeline for `schema`: no imputation values, scaler or reordering."""
        encoder = Encoder(schema, measure.input_spec.uses_category_codes)
        return cls(encoder, measure, Imputer(impute))

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "FeaturePipeline":
        """Return the pipeline that `to_dict` stored.

        The caller must validate array lengths and indices first, since kernels do not check bounds.
        """
        measure = get_distance_measure(stored["distance"])
        encoder = Encoder.from_dict(stored, measure.input_spec.uses_category_codes)
        return FeaturePipeline(
            encoder, measure, Imputer.from_dict(stored), Scaler.from_dict(stored)
        )

    @cached_property
    def schema(self) -> FeatureSchema:
        """The input columns, and their features: one for each number and for each category."""
        return self.encoder.schema

    def replace_schema(self, schema: FeatureSchema) -> "FeaturePipeline":
        """Return a copy that reads `schema`. Any fitted parameters must suit its features."""
        return replace(self, encoder=replace(self.encoder, schema=schema))

    def replace_invalid_handling(self, impute: bool, rejects_unseen: bool) -> "FeaturePipeline":
        """Return a copy with these values of `Imputer.is_enabled` and `Encoder.rejects_unseen`."""
        encoder = replace(self.encoder, rejects_unseen=rejects_unseen)
        return replace(self, encoder=encoder, imputer=replace(self.imputer, is_enabled=impute))

    def replace_columns(self, columns: tuple[Column, ...]) -> "FeaturePipeline":
        """Return a copy whose schema has `columns`."""
        return self.replace_schema(replace(self.schema, columns=columns))

    def replace_shape(self, shape: VectorShape) -> "FeaturePipeline":
        """Return a copy whose vector column has `shape`."""
        return self.replace_schema(replace(self.schema, shape=shape))

    def replace_nonzero_features(self, nonzero_features: Ints | None) -> "FeaturePipeline":
        """Return a copy that restricts sparse vectors to the sorted indices `nonzero_features`."""
        return self.replace_schema(replace(self.schema, nonzero_features=nonzero_features))

    def to_dict(self) -> dict[str, Any]:
        """Return the distance name, encoder, imputer and scaler as JSON values, for saving."""
        return {
            "distance": self.measure.name,
            **self.encoder.to_dict(),
            **self.imputer.to_dict(),
            **(self.scaler.to_dict() if self.scaler else dict.fromkeys(SCALER_KEYS)),
            "isScalerImported": self.scaler is not None and self.scaler.is_imported,
        }

    @cached_property
    def encoded_scaler(self) -> Scaler | None:
        """The scaler, with parameters for each encoded feature."""
        if self.scaler is None or not self.encoder.uses_category_codes:
            return self.scaler
        return self.scaler.select_features(self.encoder.first_original_features)

    @cached_property
    def encoded_imputer(self) -> Imputer:
        """The imputer, with one value for each encoded feature."""
        if self.imputer.values is None:
            return self.imputer
        [values] = self.encoder.transform_points(self.imputer.values[None])
        return replace(self.imputer, values=values)

    @cached_property
    def rejects_missing(self) -> bool:
        """Whether a missing value makes its row invalid."""
        return not (self.imputer.is_enabled or self.measure.input_spec.supports_missing)

    def get_scaling_methods(self) -> dict[str, str]:
        """Return the method that scaling="auto" chose, by feature name. Categories have none."""
        methods = self.scaler.get_scaling_methods() if self.scaler else []
        names = self.schema.get_feature_names()
        kinds = self.schema.get_used_feature_kinds()
        features = zip(names, kinds, methods, strict=False)
        return {name: method for name, kind, method in features if kind != CATEGORY}

    def split_batch(
        self, batch: pa.RecordBatch, max_elements: int = _MAX_BLOCK_ELEMENTS
    ) -> Iterator[pa.RecordBatch]:
        """Return slices of `batch` whose dense encoded matrices have at most `max_elements`."""
        chunk_size = batch.num_rows
        if not self.schema.is_sparse:
            chunk_size = min(max_elements // max(self.encoder.feature_count, 1), _MAX_BLOCK_ROWS)
        return (batch[chunk] for chunk in generate_slices(0, batch.num_rows, chunk_size))

    def transform_batch(self, batch: pa.RecordBatch) -> TransformedRows:
        """Transform the rows of `batch`, which has the layout that `Projection` describes."""
        if self.schema.is_vector:
            return self._transform_vector_batch(batch)
        column_values = np.empty((len(self.schema.columns), batch.num_rows))
        for index, column in enumerate(self.schema.columns):
            column_values[index] = column.read_values(batch.column(index))
        return self.transform_columns(column_values)

    def transform_columns(self, column_values: Floats) -> TransformedRows:
        """Transform rows of scalar columns.

        Args:
            column_values: Shape (columns, rows), from `Column.read_values`. It is overwritten.
        """
        imputer = self.encoded_imputer
        invalid_rows = []
        if imputer.is_enabled:
            invalid_rows += find_empty_rows(self.schema.columns, column_values)
        encoded, missing_masks, unseen_masks = self.encoder.transform_columns(column_values)
        flags = ImputationFlags({}, unseen_masks)
        for index, is_missing in missing_masks.items():
            if imputer.can_impute:
                imputer.impute_column(encoded, is_missing, self.encoder.feature_slices[index])
                flags.imputed_masks[index] = is_missing
            elif self.rejects_missing:
                invalid_rows.append(InvalidRows((index,), NULL_REASON, is_missing))
        if self.encoder.rejects_unseen:
            for index, is_unseen in unseen_masks.items():
                invalid_rows.append(InvalidRows((index,), UNSEEN_REASON, is_unseen))
        invalid_rows += self._impute_and_validate(encoded, flags)
        return self._transform_encoded(encoded, invalid_rows, flags)

    def transform_vectors(self, rows: Floats) -> TransformedRows:
        """Transform `rows`, of shape (n, feature_count), for a schema of dense vectors."""
        dtype = np.float32 if rows.dtype == np.float32 and self._keeps_float32 else np.float64
        rows = np.ascontiguousarray(rows, dtype)
        flags = ImputationFlags({}, {})
        column = self.schema.columns[0]
        if not column.missing_values and is_within_range(rows):
            return self._transform_encoded(rows, [], flags)
        rows = column.mask_missing(rows.copy())  # the caller's array must not change
        return self._transform_encoded(rows, self._impute_and_validate(rows, flags), flags)

    def transform_points(self, points: Matrix) -> Floats:
        """Encode, scale and embed `points`, without validation.

        `points` are in original features: input units, with one-hot categories.
        """
        encoded = self.encoder.transform_points(self.schema.select_features(points))
        transformed: Floats = self._embed_rows(self._scale_rows(encoded))
        return transformed

    def inverse_transform_points(self, points: Floats) -> Floats:
        """Convert transformed `points` back to input units, with one-hot categories.

        For sparse vectors the result has the layout of `FeatureSchema.select_features`.
        """
        points = self.encoder.restore_feature_order(self.measure.restore_points(points))
        if self.encoded_scaler:
            points = self.encoded_scaler.inverse_transform(points)
        return self.encoder.inverse_transform_points(points)

    def inverse_transform_used_features(self, rows: Matrix) -> Matrix:
        """Return transformed `rows` in original units, with one column for each used feature."""
        return self.inverse_transform_points(rows)[:, : self.schema.used_feature_count]

    def convert_to_euclidean(self, rows: Matrix) -> Matrix:
        """Return transformed `rows` in a form for which the Euclidean distance is meaningful.

        Category codes become 0/1 indicators, and missing numbers become their column's mean.
        """
        if isinstance(self.measure, GowerMeasure):
            assert self.encoded_imputer.values is not None
            rows = self.measure.restore_points(rows)
            scaled_means = self._scale_rows(self.encoded_imputer.values[None])
            means = self.encoder.reorder_features(scaled_means)
            numbers = np.where(np.isnan(rows), means, rows)
            codes = np.rint(rows / self.measure.terms.weights)
            rows = np.where(self.encoder.is_category_code, codes, numbers)
        if self.encoder.uses_category_codes:
            return self.encoder.expand_category_codes(rows)
        return rows

    @cached_property
    def _keeps_float32(self) -> bool:
        """Whether float32 vectors are clustered as they are, without a float64 copy."""
        is_modified = self.scaler is not None or self.imputer.is_enabled or self.schema.is_sparse
        return not is_modified and self.measure.input_spec.supports_float32

    def _transform_vector_batch(self, batch: pa.RecordBatch) -> TransformedRows:
        """Transform a vector column. A null vector, or one of another length, is invalid."""
        feature_count = self.schema.feature_count
        vector_lengths = get_vector_lengths(batch)
        is_readable = vector_lengths == feature_count
        encoded = self.encoder.transform_vector_batch(batch, is_readable, self._keeps_float32)
        invalid_rows = [
            InvalidRows((0,), NULL_REASON, vector_lengths < 0),
            InvalidRows((0,), f"does not have the expected length, {feature_count}", ~is_readable),
        ]
        flags = ImputationFlags({}, {})
        if not is_within_range(encoded.data if is_sparse(encoded) else encoded):
            encoded = encoded.copy()  # it may be a view of the user's array
            invalid_rows += self._impute_and_validate(encoded, flags)
        return self._transform_encoded(encoded, invalid_rows, flags)

    def _impute_and_validate(self, encoded: Matrix, flags: ImputationFlags) -> list[InvalidRows]:
        """Impute NaN in `encoded` in place if enabled, and return the rows that remain invalid.

        Imputed rows are marked in `flags`. Invalid values become 0, so later steps do not overflow.
        """
        values = encoded.data if is_sparse(encoded) else encoded
        if is_within_range(values):
            return []
        is_missing = np.isnan(values)
        is_too_large = np.abs(values) > np.float64(MAX_ABS_VALUE)
        values[is_too_large] = 0
        invalid_rows = []
        if self.imputer.is_enabled and self.schema.is_vector:
            invalid_rows.append(InvalidRows((0,), EMPTY_ROW_REASON, is_missing.all(axis=1)))
        encoder = self.encoder
        invalid_rows += group_invalid_values(encoder, encoded, is_too_large, OUT_OF_RANGE_REASON)
        if self.encoded_imputer.can_impute:
            self.encoded_imputer.impute_elements(values, is_missing)
            slices = [slice(None)] if self.schema.is_vector else encoder.feature_slices
            for index, features in enumerate(slices):
                is_imputed = is_missing[:, features].any(axis=1)
                flags.imputed_masks[index] = is_imputed | flags.imputed_masks.get(index, False)
        elif self.rejects_missing:
            values[is_missing] = 0
            invalid_rows += group_invalid_values(
                encoder, encoded, is_missing, MISSING_NUMBER_REASON
            )
        return invalid_rows

    def _transform_encoded(
        self, encoded: Matrix, invalid_rows: list[InvalidRows], flags: ImputationFlags
    ) -> TransformedRows:
        """Scale and embed `encoded`, without `invalid_rows` and the rows that have no distance."""
        scaled = self._scale_rows(encoded)
        is_undefined = self._find_undefined_rows(scaled)
        if is_undefined is not None:
            all_columns = tuple(range(len(self.schema.columns)))
            undefined_rows = InvalidRows(
                all_columns, self.measure.input_spec.undefined_reason, is_undefined
            )
            invalid_rows = [*invalid_rows, undefined_rows]
        invalid_rows, is_valid = deduplicate_invalid_rows(invalid_rows, encoded.shape[0])
        if invalid_rows:
            encoded = encoded[is_valid]
            scaled = scaled[is_valid]
        return TransformedRows(encoded, self._embed_rows(scaled), is_valid, invalid_rows, flags)

    def _scale_rows(self, encoded: Matrix) -> Matrix:
        return self.encoded_scaler.transform(encoded) if self.encoded_scaler else encoded

    def _find_undefined_rows(self, scaled: Matrix) -> Bools | None:
        return self.measure.input_spec.find_undefined_rows(scaled)

    def _embed_rows(self, scaled: Matrix) -> Matrix:
        return self.measure.embed_rows(self.encoder.reorder_features(scaled))


class PassthroughPipeline(FeaturePipeline):
    """An unfitted pipeline that validates rows, and returns their numbers as float64, unembedded.

    The passes that learn categories, scales and imputation values read rows through it. Missing
    values stay NaN, and a categorical column has no features, since it has no categories yet.
    """

    @cached_property
    def _keeps_float32(self) -> bool:
        return False

    def _find_undefined_rows(self, scaled: Matrix) -> Bools | None:
        # A row of zeros may still get a direction from scaling or from its categories.
        input_spec = self.measure.input_spec
        return input_spec.find_undefined_rows(scaled) if input_spec.is_geographic else None

    def _embed_rows(self, scaled: Matrix) -> Matrix:
        return scaled
