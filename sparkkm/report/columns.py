"""The columns that the report profiles, and the order in which it shows them."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from sparkkm.core.data.table import TableAdapter
from sparkkm.core.description.profiles import resolve_described_columns
from sparkkm.core.model import FittedModel
from sparkkm.core.preprocessing.columns import Column
from sparkkm.report.plot_data import has_map

# Each profiled column adds to the time of a pass over all rows.
_MAX_PROFILED_FEATURE_COLUMNS = 200
# The elements of a longer vector, such as an embedding, mean nothing one by one.
_MAX_RANKED_VECTOR_LENGTH = 30


@dataclass(frozen=True)
class ProfiledColumns:
    """The columns of the report's profile.

    Attributes:
        described: Those that the user asked for, in that order. They may be features too.
        profiled_features: The other feature columns, the most important first.
        unprofiled_features: The feature columns that rank too low for a profile.
        importances: `FittedModel.feature_importances`, in descending order. It may be empty.
        extra_columns: Those of `described` that must be read in addition to the features.
        by_alias: All profiled columns, by their name in a batch.
    """

    described: list[str]
    profiled_features: list[str]
    unprofiled_features: list[str]
    importances: pd.Series
    extra_columns: tuple[Column, ...]
    by_alias: dict[str, Column]

    @staticmethod
    def from_model(
        model: FittedModel,
        table: TableAdapter,
        described_names: Sequence[str],
        category_names: Sequence[str] = (),
    ) -> "ProfiledColumns":
        """Choose the columns of `table` to profile, or raise InputError for a described one.

        Those of `described_names` that are in `category_names` are treated as categorical.
        """
        schema = model.pipeline.schema
        is_map = has_map(model.state)
        is_long_vector = schema.is_vector and schema.feature_count > _MAX_RANKED_VECTOR_LENGTH
        has_weights = model.state.stats.weights.any()  # an imported model may lack them
        importances = pd.Series(dtype=float)
        if has_weights and not (is_map or is_long_vector):
            importances = model.feature_importances.sort_values(ascending=False, kind="stable")
        feature_names = []
        if not (schema.is_vector or is_map):
            feature_names = [column.name for column in schema.columns]
            feature_names.sort(key=lambda name: -importances.get(name, 0.0))
        _, described = resolve_described_columns(
            table, schema.columns, described_names, category_names
        )
        resolved_names = [column.name for column in described.values()]
        feature_names = [name for name in feature_names if name not in resolved_names]
        profiled_features = feature_names[:_MAX_PROFILED_FEATURE_COLUMNS]
        extra_columns, by_alias = resolve_described_columns(
            table, schema.columns, [*described_names, *profiled_features], category_names
        )
        unprofiled_features = feature_names[_MAX_PROFILED_FEATURE_COLUMNS:]
        return ProfiledColumns(
            resolved_names,
            profiled_features,
            unprofiled_features,
            importances,
            extra_columns,
            by_alias,
        )
