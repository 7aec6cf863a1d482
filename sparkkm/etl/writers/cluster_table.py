"""The table with one row for each cluster, as clusters.csv and as text for the terminal."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from sparkkm.core.description.profiles import ClusterDescription
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.model import FittedModel
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.columns import ORDINAL, TIME, Column
from sparkkm.errors import escape_control_characters
from sparkkm.etl.writers.csv import escape_formula
from sparkkm.report.formatting import format_number, format_timestamp, truncate_text

MAX_TERMINAL_ROWS = 20
_MAX_TERMINAL_FEATURES = 4
_MAX_TERMINAL_FIELD_LENGTH = 44
# A smaller number gets no thousands separator, because it may be a year.
_MIN_GROUPED_NUMBER = 1e4


def format_clusters_csv(model: FittedModel, description: ClusterDescription) -> str:
    """Return the content of clusters.csv. `description` has the distances of the job's rows."""
    extra_columns = {
        "weight": model.state.stats.weights.tolist(),
        "mean_distance": description.mean_distances.tolist(),
        "max_distance": description.max_distances.tolist(),
    }
    header, *rows = _build_table(model, None, extra_columns)
    return format_csv(header, rows)


def format_terminal_table(model: FittedModel) -> str:
    """Return the first clusters and features of `model` as aligned text, with any footnotes."""
    state = model.state
    pipeline = state.pipeline
    all_count = len(state.feature_names) if state.locations else pipeline.schema.feature_count
    has_more_features = all_count > _MAX_TERMINAL_FEATURES
    # The first few coordinates of an embedding are not informative.
    feature_count = 0 if pipeline.schema.is_vector and has_more_features else _MAX_TERMINAL_FEATURES
    header, *rows = _build_table(model, feature_count, {})
    lines = format_aligned_lines([header, *rows[:MAX_TERMINAL_ROWS]])
    if "log" in pipeline.get_scaling_methods().values():
        lines.append(
            "(These are centers. That of a log-scaled column is a typical value, not the mean.)"
        )
    if len(rows) > MAX_TERMINAL_ROWS or has_more_features:
        lines.append("(This table is truncated. clusters.csv has all of it.)")
    return "\n".join(lines)


def format_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Return `header` and `rows` as CSV text without formulas. None and NaN are empty fields."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(
        [_format_csv_value(value) for value in row] for row in chain([header], rows)
    )
    return buffer.getvalue()


def format_aligned_lines(rows: Sequence[Sequence[Any]]) -> list[str]:
    """Return `rows` as lines for a terminal, with each column aligned to the right."""
    texts = [list(map(_format_terminal_value, row)) for row in rows]
    column_widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return ["  ".join(map(str.rjust, row, column_widths)).rstrip() for row in texts]


def rename_conflicts(names: Iterable[str], other_names: Iterable[str], prefix: str) -> list[str]:
    """Return `names`, with `prefix` before each that is among `other_names` in any letter case."""
    reserved_names = {name.lower() for name in other_names}
    return [f"{prefix}:{name}" if name.lower() in reserved_names else name for name in names]


def collect_attribute_columns(
    model: FittedModel, extra_columns: Mapping[str, Sequence[Any]]
) -> dict[str, Sequence[Any]]:
    """Return the columns that precede the centers, by name, in the order of the cluster ids."""
    state = model.state
    stats = state.stats
    columns: dict[str, Sequence[Any]] = {
        "id": state.cluster_ids.tolist(),
        "name": list(model.cluster_names.values()),
        "size": stats.sizes.tolist(),
        "cost": stats.costs.tolist(),
        **extra_columns,
    }
    if state.medoid_ids is not None and model.config.input.id_col:
        columns["medoid_id"] = state.medoid_ids.take(state.cluster_nodes).to_pylist()
    if state.constraints:
        capacities = state.constraints.capacities[state.cluster_nodes].tolist()
        columns["load"] = state.constraints.loads[state.cluster_nodes].tolist()
        columns["capacity"] = ["" if capacity == math.inf else capacity for capacity in capacities]
    return columns


def get_named_centers(state: ModelState) -> tuple[list[str], Floats]:
    """Return the features' names and the centers in input units, as a job's outputs have them.

    For sparse input, only features that some row uses count. A distance table gives the map's.
    """
    if state.locations:
        return state.feature_names, state.original_centers
    return state.pipeline.schema.get_used_feature_names(), state.compact_original_centers


def format_centers(
    state: ModelState, max_features: int | None = None
) -> tuple[list[str], list[list[Any]]]:
    """Return the first `max_features` of `get_named_centers`, with times and ordinals as text."""
    all_names, all_centers = get_named_centers(state)
    names = all_names[:max_features]
    centers: list[list[Any]] = all_centers[:, :max_features].tolist()
    schema = state.pipeline.schema
    for column, features in zip(schema.columns, schema.feature_slices, strict=True):
        if column.kind in (TIME, ORDINAL) and features.start < len(names) and not state.locations:
            for center in centers:
                center[features.start] = _format_coordinate(column, center[features.start])
    return names, centers


def _build_table(
    model: FittedModel, max_features: int | None, extra_columns: Mapping[str, Sequence[Any]]
) -> list[list[Any]]:
    """Return the header and a row for each cluster: its attributes, then its center."""
    attributes = collect_attribute_columns(model, extra_columns)
    feature_names, centers = format_centers(model.state, max_features)
    header = [*attributes, *rename_conflicts(feature_names, attributes, "feature")]
    rows = zip(*attributes.values(), centers, strict=True)
    return [header, *([*values, *center] for *values, center in rows)]


def _format_csv_value(value: Any) -> Any:
    if isinstance(value, str):
        return escape_formula(value)
    return "" if value != value else value


def _format_coordinate(column: Column, value: float) -> str:
    """Return a center's `value` in a time or ordinal `column` as text."""
    if math.isnan(value):
        return ""
    return format_timestamp(value) if column.kind == TIME else column.levels[round(value)]


def _format_terminal_value(value: Any) -> str:
    if not isinstance(value, float):
        return truncate_text(escape_control_characters(str(value)), _MAX_TERMINAL_FIELD_LENGTH)
    text = "" if math.isnan(value) else format_number(value)
    return text.replace(",", "") if abs(value) < _MIN_GROUPED_NUMBER else text
