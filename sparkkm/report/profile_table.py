"""The report's profile: each column's mean by cluster, in tables that fit the page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkkm.core.description.profiles import FeatureProfile
from sparkkm.core.kernels.arrays import Ints
from sparkkm.report.colors import compute_effect_color
from sparkkm.report.formatting import format_profile_value

# A column's further categories have rows of their own only if they are frequent in some cluster.
_MAX_CATEGORIES_PER_COLUMN = 6
_MIN_FREQUENT_CATEGORY_FRACTION = 0.3
# In pixels: the width that a table has for its means, and an upper bound on that of a character.
_MEANS_WIDTH = 780
_CHARACTER_WIDTH = 8.0
# A cell needs this many characters' width for its padding, and its heading needs the minimum.
_CELL_PADDING_LENGTH = 1.5
_MIN_CELL_LENGTH = 5


class ProfileCell(NamedTuple):
    """A cluster's formatted mean, and the background color that compares it with all rows'."""

    text: str
    color: str


@dataclass(frozen=True)
class ProfileRow:
    """A column's or a category's overall mean, and its mean in each compared cluster."""

    name: str
    overall_mean: str
    cells: list[ProfileCell]

    @staticmethod
    def from_profile(profile: FeatureProfile, clusters: Ints) -> "ProfileRow":
        """Format `profile` for the cluster indices `clusters`."""
        pairs = zip(profile.cluster_means[clusters], profile.effect_sizes[clusters], strict=True)
        cells = [
            ProfileCell(format_profile_value(profile, mean), compute_effect_color(effect_size))
            for mean, effect_size in pairs
        ]
        return ProfileRow(profile.name, format_profile_value(profile, profile.overall_mean), cells)


@dataclass(frozen=True)
class ProfileTable:
    """The profile of several clusters.

    Attributes:
        described_rows: The rows of the described columns, which come first.
        feature_rows: The rows of the other columns.
        constant_columns: The columns that have no row, since they have at most one value.
        clusters_per_table: How many clusters fit side by side on the page.
    """

    described_rows: list[ProfileRow]
    feature_rows: list[ProfileRow]
    constant_columns: list[str]
    clusters_per_table: int

    @staticmethod
    def from_profiles(
        profiles: Sequence[FeatureProfile],
        described_columns: Sequence[str],
        feature_columns: Sequence[str],
        clusters: Ints,
    ) -> "ProfileTable":
        """Arrange `profiles` in the order of the columns, for the cluster indices `clusters`."""
        profiles_by_column = _group_by_column(profiles, [*described_columns, *feature_columns])
        described_rows: list[ProfileRow] = []
        feature_rows: list[ProfileRow] = []
        constant_columns = []
        for column, column_profiles in profiles_by_column.items():
            if not any(profile.min_value < profile.max_value for profile in column_profiles):
                constant_columns.append(column)
                continue
            rows = described_rows if column in described_columns else feature_rows
            shown_profiles = _merge_rare_categories(column, column_profiles, clusters)
            rows += [ProfileRow.from_profile(profile, clusters) for profile in shown_profiles]
        clusters_per_table = _count_fitting_clusters(described_rows + feature_rows, len(clusters))
        return ProfileTable(described_rows, feature_rows, constant_columns, clusters_per_table)


def _group_by_column(
    profiles: Sequence[FeatureProfile], columns: Sequence[str]
) -> Mapping[str, list[FeatureProfile]]:
    """Return the `profiles` of each of `columns`, in that order."""
    profiles_by_column: dict[str, list[FeatureProfile]] = {column: [] for column in columns}
    for profile in profiles:
        profiles_by_column[profile.column].append(profile)
    return profiles_by_column


def _merge_rare_categories(
    column: str, profiles: Sequence[FeatureProfile], clusters: Ints
) -> list[FeatureProfile]:
    """Return the `profiles` of one column, with a single one for all its rare categories."""
    shown = list(profiles[:_MAX_CATEGORIES_PER_COLUMN])
    rare: list[FeatureProfile] = []
    for profile in profiles[_MAX_CATEGORIES_PER_COLUMN:]:
        is_frequent = (profile.cluster_means[clusters] >= _MIN_FREQUENT_CATEGORY_FRACTION).any()
        (shown if is_frequent else rare).append(profile)
    if len(rare) < 2:
        return shown + rare
    frequency = sum(profile.overall_mean for profile in rare)
    merged = rare[0]._replace(
        name=f"{column}: {len(rare):,} other values",
        cluster_means=np.sum([profile.cluster_means for profile in rare], axis=0).clip(0, 1),
        overall_mean=frequency,
        overall_std=np.sqrt(frequency * (1 - frequency)),
    )
    return [*shown, merged]


def _count_fitting_clusters(rows: Sequence[ProfileRow], cluster_count: int) -> int:
    """Return the clusters per table that divide `cluster_count` evenly among the fewest tables."""
    lengths = [len(cell.text) for row in rows for cell in row.cells]
    cell_length = max([_MIN_CELL_LENGTH, *lengths]) + _CELL_PADDING_LENGTH
    # One column has the means of all rows.
    max_count = max(int(_MEANS_WIDTH / (cell_length * _CHARACTER_WIDTH)) - 1, 1)
    table_count = -(-cluster_count // max_count)
    return -(-cluster_count // table_count)
