"""Expressing the centers of one model in the features of another.

Between two fits, columns may be reordered, categories may appear and disappear, and several
variants of a category's text may have become one category.
"""

from dataclasses import replace

import numpy as np

from sparkkm.core.data.locations import TablePipeline
from sparkkm.core.kernels.arrays import Floats, is_sparse
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.columns import KIND_DESCRIPTIONS, ORDINAL, Column
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.preprocessing.schema import FeatureSchema
from sparkkm.errors import InputError


def project_previous_centers(previous: ModelState, pipeline: FeaturePipeline) -> Floats:
    """Return the center of each node of `previous` in the transformed features of `pipeline`.

    Raises:
        InputError: If the two have different columns, or vectors of different lengths.
    """
    if isinstance(pipeline, TablePipeline) and isinstance(previous.pipeline, TablePipeline):
        return pipeline.convert_points(previous.node_centers, previous.pipeline)
    if isinstance(pipeline, TablePipeline) or previous.locations:
        raise InputError(
            "Only one of this model and the previous one has a distanceTable, so their clusters "
            "cannot be matched. Fit without the previous model."
        )
    previous_schema = previous.pipeline.schema
    _check_same_columns(previous_schema, pipeline.schema)
    centers = previous_schema.expand_features(previous.node_original_centers)
    if not pipeline.schema.is_vector:
        centers = _map_features(centers, previous_schema, pipeline.schema)
    if not (is_sparse(centers) or pipeline.measure.input_spec.supports_missing):
        centers = np.nan_to_num(centers)
    with np.errstate(invalid="ignore"):  # a center at the origin has no direction for the cosine
        return np.nan_to_num(pipeline.transform_points(centers))


def include_previous_features(
    pipeline: FeaturePipeline, previous_schema: FeatureSchema
) -> FeaturePipeline:
    """Return `pipeline` extended by the categories and sparse features of `previous_schema`.

    Without them, two previous centers that differ in nothing else would coincide.
    """
    if isinstance(pipeline, TablePipeline):
        return pipeline
    schema = pipeline.schema
    if schema.is_vector:
        if schema.nonzero_features is None or previous_schema.feature_count != schema.feature_count:
            return pipeline
        previous_features = previous_schema.nonzero_features
        if previous_features is None:
            previous_features = np.arange(previous_schema.feature_count)
        features = np.union1d(schema.nonzero_features, previous_features)
        return pipeline.replace_nonzero_features(features)
    categories = {column.name.lower(): column.categories for column in previous_schema.columns}
    columns = tuple(
        _add_categories(column, categories.get(column.name.lower(), ()))
        for column in schema.columns
    )
    extended_schema = replace(schema, columns=columns)
    extended = FeaturePipeline.from_schema(extended_schema, pipeline.measure)
    if pipeline.scaler is None:
        return extended
    # An added category is scaled like the first category of its column.
    feature_counts = [span.stop - span.start for span in extended_schema.feature_slices]
    first_features = np.repeat([span.start for span in schema.feature_slices], feature_counts)
    return replace(extended, scaler=pipeline.scaler.select_features(first_features))


def _add_categories(column: Column, categories: tuple[str, ...]) -> Column:
    """Return `column` with those of `categories` that it lacks, if it is categorical."""
    if not column.categories:
        return column
    texts_by_key = {column.get_category_key(text): text for text in categories}
    added = [text for key, text in texts_by_key.items() if key not in column.category_to_index]
    return replace(column, categories=(*column.categories, *added))


def _check_same_columns(previous: FeatureSchema, current: FeatureSchema) -> None:
    """Raise InputError unless both have the same columns in any order, or equal vector lengths."""

    def get_signature(schema: FeatureSchema) -> int | list[tuple[str, str]]:
        """Return the vector length, or else the sorted names and kinds of the columns."""
        if schema.is_vector:
            return schema.feature_count
        return sorted((column.name.lower(), column.kind) for column in schema.columns)

    def format_features(schema: FeatureSchema) -> str:
        """List the columns and the feature count of `schema`, for the error message."""
        columns = [f"{column.name}: {KIND_DESCRIPTIONS[column.kind]}" for column in schema.columns]
        return f"{', '.join(columns)}; {schema.feature_count} in all"

    if get_signature(previous) != get_signature(current):
        raise InputError(
            f"The previous model has other features ({format_features(previous)}) than this one "
            f"({format_features(current)}), so their clusters cannot be matched. Fit without it."
        )


def _map_features(points: Floats, source: FeatureSchema, destination: FeatureSchema) -> Floats:
    """Convert one-hot encoded `points` from the schema `source` to the schema `destination`.

    A category that `destination` lacks is dropped, and merged categories are summed.
    """
    mapped = np.zeros((len(points), destination.feature_count))
    destinations = {
        column.name.lower(): (column, span.start)
        for column, span in zip(destination.columns, destination.feature_slices, strict=True)
    }
    for column, span in zip(source.columns, source.feature_slices, strict=True):
        new_column, start = destinations[column.name.lower()]
        if column.kind == ORDINAL:
            mapped[:, start] = _map_levels(points[:, span.start], column, new_column)
            continue
        offsets = [_find_category_index(new_column, text) for text in column.categories] or [0]
        for feature, offset in enumerate(offsets, span.start):
            if offset is not None:
                mapped[:, start + offset] += points[:, feature]
    return mapped


def _map_levels(indices: Floats, source: Column, destination: Column) -> Floats:
    """Return `indices` into the levels of `source` as indices into those of `destination`."""
    new_indices = [_find_category_index(destination, level) for level in source.levels]
    # As floats, a level that `destination` lacks is NaN.
    return np.asarray(np.interp(indices, np.arange(len(new_indices)), np.array(new_indices, float)))


def _find_category_index(column: Column, text: str) -> int | None:
    return column.category_to_index.get(column.get_category_key(text))
