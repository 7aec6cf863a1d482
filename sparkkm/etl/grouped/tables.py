"""The tables of a grouped fit: groups.csv, clusters.csv, and what the report and terminal show."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pandas as pd

from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.grouped.clusters import GroupClusters, describe_group_clusters
from sparkkm.etl.grouped.counts import WrittenGroups
from sparkkm.etl.grouped.keys import GroupKeys
from sparkkm.etl.grouped.models import GroupModels
from sparkkm.etl.writers.cluster_table import (
    MAX_TERMINAL_ROWS,
    format_aligned_lines,
    format_csv,
    rename_conflicts,
)
from sparkkm.etl.writers.csv import format_csv_values
from sparkkm.etl.writers.metrics import count_moved_rows

# clusters.csv has at most this many features besides those of the group that has the most.
# Otherwise its size would be quadratic in the groups, if each has categories of its own.
_MAX_EXTRA_FEATURES = 1000
_TERMINAL_COLUMNS = ["rows", "k", "cost", "error"]
_PREVIOUS_RUN_COLUMNS = ["is_new", "drift", "population_shift", "returning_rows", "moved_rows"]

log = logging.getLogger("sparkkm")


@dataclass(frozen=True)
class GroupTables:
    """The groups and the clusters of a fit.

    Attributes:
        engine: Runs the tasks that describe the clusters.
        keys: The key's columns.
        models: The fitted models.
        baseline: The previous models, or None on the first run.
        written: The counters of the write, which are empty before it.
        population_shifts: By key text, for the groups that have a model in both runs.
    """

    engine: Engine
    keys: GroupKeys
    models: GroupModels
    baseline: GroupModels | None
    written: WrittenGroups
    population_shifts: Mapping[str, float]

    @cached_property
    def groups(self) -> pd.DataFrame:
        """The columns of groups.csv besides the key, indexed by key text."""
        rows = [self._describe_group(text) for text in self.models.infos]
        groups = pd.DataFrame(rows, list(self.models.infos))
        return groups.astype({"k": "Int64"})

    def format_groups_csv(self) -> str:
        """Return the content of groups.csv."""
        groups = self.groups.astype(object).where(self.groups.notna(), None)
        header = [*rename_conflicts(self.keys.columns, groups.columns, "group"), *groups.columns]
        rows = zip(self._key_fields, groups.to_numpy().tolist(), strict=True)
        return format_csv(header, ([*key_fields, *values] for key_fields, values in rows))

    def format_clusters_csv(self) -> str:
        """Return the content of clusters.csv. A feature that a group lacks is 0 in its centers."""
        feature_names = self._select_feature_names()
        attribute_names = list(next(iter(self._clusters_by_group.values())).attributes)
        key_names = rename_conflicts(self.keys.columns, attribute_names, "group")
        header = [*key_names, *attribute_names]
        header += rename_conflicts(feature_names, header, "feature")

        def generate_rows() -> Iterator[list[Any]]:
            for text, (attributes, names, centers) in self._clusters_by_group.items():
                key_fields = self._key_fields[self.models.infos[text].group_index]
                for *values, center in zip(*attributes.values(), centers, strict=True):
                    if names != feature_names:
                        coordinates = dict(zip(names, center, strict=True))
                        center = [coordinates.get(name, 0.0) for name in feature_names]
                    yield [*key_fields, *values, *center]

        return format_csv(header, generate_rows())

    def create_cluster_frame(self) -> pd.DataFrame:
        """Return the "group" (its key text), "id", "name" and "size" of every cluster."""
        names = ["id", "name", "size"]
        rows = [
            (text, *values)
            for text, clusters in self._clusters_by_group.items()
            for values in zip(*map(clusters.attributes.__getitem__, names), strict=True)
        ]
        return pd.DataFrame(rows, columns=["group", *names])

    def format_terminal_table(self) -> str:
        """Return the first groups as aligned text."""
        groups = self.groups[_TERMINAL_COLUMNS][:MAX_TERMINAL_ROWS]
        groups = groups.astype(object).where(groups.notna(), "")
        rows = [[self.keys.format_label(text), *values] for text, *values in groups.itertuples()]
        lines = format_aligned_lines([["group", *_TERMINAL_COLUMNS], *rows])
        if len(self.groups) > MAX_TERMINAL_ROWS:
            lines.append(
                f"(This table is truncated. groups.csv has all {len(self.groups):,} groups.)"
            )
        return "\n".join(lines)

    @cached_property
    def _key_fields(self) -> list[tuple[str | None, ...]]:
        """The key of each group, as CSV assignments have it."""
        columns = (
            format_csv_values(column.combine_chunks(), self.keys.time_zone).to_pylist()
            for column in self.models.model.state.keys.columns
        )
        return list(zip(*columns, strict=True))

    @cached_property
    def _clusters_by_group(self) -> dict[str, GroupClusters]:
        """By key text, with the distances that the write measured."""
        descriptions = describe_group_clusters(self.engine, self.models.model)
        clusters_by_group = dict(zip(self.models.fitted_texts, descriptions, strict=True))
        for text, clusters in clusters_by_group.items():
            columns = clusters.attributes
            distances = map(partial(self.written.compute_distances, text), columns["id"])
            columns["mean_distance"], columns["max_distance"] = zip(*distances, strict=True)
        return clusters_by_group

    def _describe_group(self, text: str) -> dict[str, Any]:
        """Return the values of the group `text` in groups.csv, by heading."""
        info = self.models.infos[text]
        values: dict[str, Any] = {
            "rows": info.row_count,
            "invalid_rows": info.invalid_row_count,
            "k": info.k,
            "cost": info.cost,
            "mean_distance": self.written.compute_distances(text).mean,
        }
        if self.baseline:
            matches = self.models.model.state.alignments.get(info.group_index, ())
            changes = (
                text not in self.baseline.infos,
                max((match.drift for match in matches), default=math.nan),
                self.population_shifts.get(text, math.nan),
                *count_moved_rows(self.written.get_metrics(text).moves or ()),
            )
            values.update(zip(_PREVIOUS_RUN_COLUMNS, changes, strict=True))
        return values | {"error": info.error}

    def _select_feature_names(self) -> list[str]:
        """Return the features of all groups, or the most common of them, by input column."""
        name_lists = [clusters.feature_names for clusters in self._clusters_by_group.values()]
        group_counts = Counter(name for names in name_lists for name in names)
        max_count = max(map(len, name_lists)) + _MAX_EXTRA_FEATURES
        if len(group_counts) > max_count:
            log.warning(
                "the groups have %s distinct features, so clusters.csv has only the %s "
                "most common. The model has all of them",
                f"{len(group_counts):,}",
                f"{max_count:,}",
            )
        selected_names = {name for name, _ in group_counts.most_common(max_count)}
        columns = self.models.model.template.pipeline.schema.columns
        column_indices = {column.name: index for index, column in enumerate(columns)}

        def find_column_index(name: str) -> int:
            return column_indices.get(name, column_indices.get(name.partition("=")[0], 0))

        return sorted(filter(selected_names.__contains__, group_counts), key=find_column_index)
