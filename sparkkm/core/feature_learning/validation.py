"""Creates the unfitted pipeline from the Params, and rejects features with no useful distance."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparkkm.core.config import FeatureConfig, FitConfig
from sparkkm.core.data.table import FieldInfo, TableAdapter, create_missing_column_error
from sparkkm.core.data.validation import find_shape_error
from sparkkm.core.distances.measures import DistanceMeasure
from sparkkm.core.distances.metrics import FeaturewiseMetric
from sparkkm.core.distances.registry import get_distance_measure
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.preprocessing.categories import normalize_category
from sparkkm.core.preprocessing.columns import (
    CATEGORY,
    KIND_DESCRIPTIONS,
    NUMBER,
    ORDINAL,
    VECTOR,
    Column,
)
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.preprocessing.schema import FeatureSchema
from sparkkm.errors import InputError

# An unscaled column with more than this fraction of the total variance decides the clusters alone.
_MAX_VARIANCE_FRACTION = 0.99
_SCALING_REMEDY = "Set scaling (--scaling) to 'auto', or to 'none' if you mean it."
_COORDINATE_WORDS = {
    "latitude": re.compile(r"lats?|lati|.*latitud.*"),
    "longitude": re.compile(r"(lon|lng|long)s?|longi|.*longitud.*"),
}


def create_pipeline(table: TableAdapter, config: FitConfig) -> FeaturePipeline:
    """Return the unfitted pipeline for the feature columns of `table`, without reading rows.

    Raises InputError if a column is absent, or if the column types do not suit the Params.
    """
    features = config.features
    _check_feature_names(table, features)
    names = features.features_cols or (features.features_col,)
    columns = tuple(_create_column(name, table.get_field(name), features) for name in names)
    measure = get_distance_measure(features.distance_measure)
    _check_column_kinds(columns, measure, features.is_scaling_explicit)
    check_coordinate_order(names, measure)
    impute = config.input.handle_invalid == "impute"
    pipeline = FeaturePipeline.from_schema(FeatureSchema(columns), measure, impute)
    # The length of a vector column is unknown until the first pass, which checks it.
    if not pipeline.schema.is_vector and (message := find_shape_error(pipeline)):
        raise InputError(message)
    return pipeline


def _check_feature_names(table: TableAdapter, features: FeatureConfig) -> None:
    """Raise InputError unless the features are named once, and other Params name only those."""
    names = features.features_cols
    lowercase_names = {name.lower() for name in names or ()}
    if names is not None and (not names or len(lowercase_names) < len(names)):
        raise InputError(
            "featuresCols (--features) must name at least one column, and none twice, but is "
            f"{list(names)}."
        )
    if names is None and not table.has_column(features.features_col):
        error = create_missing_column_error(table.column_names, features.features_col)
        raise InputError(f"{error} To cluster plain columns, name them in featuresCols.")
    for param, referenced_names in (
        ("categoryCols (--categories)", features.category_cols),
        ("categoryOrders (--category-order)", features.category_orders),
        ("featureWeights (--feature-weight)", features.feature_weights),
    ):
        for name in referenced_names:
            if name.lower() not in lowercase_names:
                raise InputError(
                    f"{param} names '{name}', which is not among featuresCols (--features)."
                )


def _check_feature_type(name: str, field: FieldInfo, features: FeatureConfig) -> None:
    """Raise InputError if the column `name`, of the type `field`, cannot be a feature."""
    names = features.features_cols
    if names is None and field.kind != VECTOR:
        raise InputError(
            f"featuresCol '{name}' is of type {field.type_name}, not a Vector or an "
            "array of numbers. To cluster plain columns, name them in featuresCols."
        )
    if field.kind is None or (field.kind == VECTOR and len(names or ()) > 1):
        raise InputError(
            f"The column '{name}' is of type {field.type_name}. Features are numbers, "
            "booleans, dates, timestamps, durations or text, or else a single Vector or array "
            "column."
        )


def _create_column(name: str, field: FieldInfo, features: FeatureConfig) -> Column:
    """Return the feature column `name`, whose kind follows from `field` and from the Params."""
    _check_feature_type(name, field, features)
    orders = {key.lower(): order for key, order in features.category_orders.items()}
    levels = orders.get(name.lower())
    is_forced_category = name.lower() in {key.lower() for key in features.category_cols}
    if field.kind == VECTOR and (levels or is_forced_category):
        param = "categoryOrders (--category-order)" if levels else "categoryCols (--categories)"
        raise InputError(f"{param} names '{name}', which holds vectors.")
    column = Column(
        name,
        str(field.kind),
        is_timezone_naive=field.is_timezone_naive,
        time_zone=field.time_zone,
        skip_normalization=features.exact_categories,
        missing_values=features.missing_values,
        matrix_width=field.matrix_width,
    )
    if levels is None and not is_forced_category and features.distance_measure == "gower":
        levels = field.levels
    if levels:
        # Levels such as "A" and "a" must stay distinct.
        has_colliding_levels = len(set(map(normalize_category, levels))) < len(levels)
        return replace(
            column,
            kind=ORDINAL,
            levels=tuple(levels),
            is_forced_category=True,
            skip_normalization=column.skip_normalization or has_colliding_levels,
        )
    if is_forced_category:
        return replace(column, kind=CATEGORY, is_forced_category=True)
    return column


def _check_column_kinds(
    columns: Sequence[Column], measure: DistanceMeasure, is_scaling_explicit: bool
) -> None:
    """Raise InputError if `measure` cannot use the kinds of `columns`, or if they need scaling."""
    first_name_by_kind = {column.kind: column.name for column in reversed(columns)}
    if measure.input_spec.is_geographic and set(first_name_by_kind) - {NUMBER, VECTOR}:
        raise InputError(
            "haversine needs two numeric features: latitude, then longitude, in degrees."
        )
    allows_mixed_kinds = is_scaling_explicit or measure.input_spec.uses_category_codes
    if len(first_name_by_kind) > 1 and not allows_mixed_kinds:
        kinds = " and ".join(
            f"{KIND_DESCRIPTIONS[kind]} ('{name}')"
            for kind, name in sorted(first_name_by_kind.items())
        )
        raise InputError(
            f"The features mix {kinds}, so one kind would dominate the distance. {_SCALING_REMEDY}"
        )


def check_coordinate_order(names: Sequence[str], measure: DistanceMeasure) -> None:
    """Raise InputError if `measure` is haversine and the column `names` put the longitude first."""
    if not measure.input_spec.is_geographic or len(names) != 2:
        return
    first, second = map(_get_coordinate_roles, names)
    is_swapped = first != second and (first == {"longitude"} or second == {"latitude"})
    # Names with no word boundary, such as gpslon and gpslat, count only as a pair.
    if is_swapped or re.sub("long?|lng", "lat", names[0].lower()) == names[1].lower():
        raise InputError(
            f"haversine takes the latitude and then the longitude, but featuresCols (--features) "
            f"is '{names[0]}', '{names[1]}'. Swap them, or rename them if the order is right."
        )


def _get_coordinate_roles(name: str) -> set[str]:
    """Return which of "latitude" and "longitude" the words of the column `name` refer to."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    return {role for role, regex in _COORDINATE_WORDS.items() if any(map(regex.fullmatch, words))}


def needs_variance_check(pipeline: FeaturePipeline) -> bool:
    """Return whether the distance sums over several numeric columns, whose units may differ."""
    input_spec = pipeline.measure.input_spec
    kinds = [column.kind for column in pipeline.schema.columns]
    is_additive = isinstance(pipeline.measure.metric, FeaturewiseMetric)
    depends_on_units = not (input_spec.is_geographic or input_spec.uses_category_codes)
    return is_additive and depends_on_units and len(kinds) > 1 and CATEGORY not in kinds


def check_variance_balance(columns: Sequence[Column], variances: Floats) -> None:
    """Raise InputError if several unscaled `columns` vary, and one has nearly all the variance."""
    if np.count_nonzero(variances) <= 1:
        return
    if variances.max() > _MAX_VARIANCE_FRACTION * variances.sum():
        name = columns[int(variances.argmax())].name
        raise InputError(
            f"'{name}' holds over {_MAX_VARIANCE_FRACTION:.0%} of the features' variance, so it "
            f"would dominate the distance. {_SCALING_REMEDY}"
        )


def create_empty_column_error(name: str) -> InputError:
    """Return the error for the feature `name`, which has no value to learn statistics from."""
    return InputError(
        f"'{name}' is missing in every row that has weight. Leave it out of the features."
    )
