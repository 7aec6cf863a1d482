"""The contents of the report's tables, as the records that page.html renders."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sparkkm.core.description.distinctions import Distinction
from sparkkm.core.kernels.arrays import Ints
from sparkkm.core.model import FittedModel
from sparkkm.ids import format_id
from sparkkm.report.formatting import format_profile_value
from sparkkm.report.metrics import ReportMetrics
from sparkkm.report.plot_data import list_given_names
from sparkkm.report.summary_sentences import MIN_FAIR_JACCARD, MIN_STABLE_JACCARD

_MAX_LISTED_MOVES = 12


@dataclass(frozen=True)
class MeanComparison:
    """A cluster's mean of a column beside that of its neighbor and of all rows, as display text."""

    name: str
    cluster_mean: str
    neighbor_id: int
    neighbor_mean: str
    overall_mean: str
    is_higher: bool

    @staticmethod
    def from_distinction(
        distinction: Distinction, cluster: int, cluster_ids: Ints
    ) -> "MeanComparison":
        """Format one `distinction` of the cluster at index `cluster`."""
        profile = distinction.profile
        mean = profile.cluster_means[cluster]
        neighbor_mean = profile.cluster_means[distinction.neighbor]
        return MeanComparison(
            name=profile.name,
            cluster_mean=format_profile_value(profile, mean),
            neighbor_id=int(cluster_ids[distinction.neighbor]),
            neighbor_mean=format_profile_value(profile, neighbor_mean),
            overall_mean=format_profile_value(profile, profile.overall_mean),
            is_higher=bool(
                mean > (profile.overall_mean if np.isnan(neighbor_mean) else neighbor_mean)
            ),
        )


@dataclass(frozen=True)
class ClusterRow:
    """One row of the table of clusters. A number is NaN where it does not apply."""

    id: int
    name: str
    color: str
    size: int
    weight: float
    weight_fraction: float
    load: float
    capacity: float
    mean_distance: float
    max_distance: float
    outlier_count: float
    diverted_count: float
    stability: float
    is_fixed: bool
    comparisons: list[MeanComparison]

    @property
    def has_default_name(self) -> bool:
        """Whether the name only repeats the id."""
        return self.name == f"cluster {self.id}"

    @property
    def utilization(self) -> float:
        """The load as a fraction of the capacity."""
        return self.load / self.capacity if self.capacity else 0.0

    @property
    def stability_rating(self) -> str:
        """The word for `stability`, which is a mean Jaccard similarity."""
        if self.stability >= MIN_STABLE_JACCARD:
            return "stable"
        return "fair" if self.stability >= MIN_FAIR_JACCARD else "unstable"


@dataclass(frozen=True)
class MoveRow:
    """The rows that moved between two clusters. `fraction` is of the old cluster's rows."""

    from_id: int
    from_name: str
    to_id: int
    to_name: str
    row_count: int
    fraction: float


@dataclass(frozen=True)
class MoveTable:
    """Of the `returning_count` rows that the previous run also had, `moved_count` moved."""

    returning_count: int
    moved_count: int
    largest_moves: list[MoveRow]


def build_cluster_rows(
    model: FittedModel, metrics: ReportMetrics, clusters: Ints
) -> dict[int, ClusterRow]:
    """Return a table row for each cluster index in `clusters`, by that index."""
    state = model.state
    stats = metrics.cluster_stats
    distances = metrics.summarize_distances(state)
    names = model.cluster_names
    given_names = list_given_names(state)
    colors = metrics.plot_data.choose_colors()
    mean_distances = distances.costs / np.where(distances.weights > 0, distances.weights, np.nan)
    weight_fractions = stats.weights / (stats.weights.sum() or np.nan)
    capacities = np.full(len(state.cluster_ids), np.nan)
    if state.constraints:
        capacities = state.constraints.capacities[state.cluster_nodes]
    counts = metrics.row_counts
    fixed_nodes = _find_fixed_nodes(model)
    rows = {}
    for cluster in clusters.tolist():
        cluster_id = int(state.cluster_ids[cluster])
        rows[cluster] = ClusterRow(
            id=cluster_id,
            name=given_names[cluster] or names[cluster_id],
            color=colors[cluster],
            size=int(stats.sizes[cluster]),
            weight=float(stats.weights[cluster]),
            weight_fraction=float(weight_fractions[cluster]),
            load=float(counts.loads[cluster]) if counts else np.nan,
            capacity=float(capacities[cluster]) if capacities[cluster] < np.inf else np.nan,
            mean_distance=float(mean_distances[cluster]),
            max_distance=float(distances.max_distances[cluster]),
            outlier_count=float(counts.outlier_sizes[cluster]) if counts else np.nan,
            diverted_count=float(counts.diverted_sizes[cluster]) if counts else np.nan,
            stability=float(metrics.stability[cluster]),
            is_fixed=state.cluster_nodes[cluster] in fixed_nodes,
            comparisons=[
                MeanComparison.from_distinction(distinction, cluster, state.cluster_ids)
                for distinction in metrics.distinctions[cluster]
                if stats.sizes[cluster]
            ],
        )
    return rows


def _find_fixed_nodes(model: FittedModel) -> set[int]:
    """Return the nodes whose medoids `fixedIds` names."""
    fixed_ids = set(model.config.kmedoids.fixed_ids or ())
    if not fixed_ids or model.state.medoid_ids is None:
        return set()
    medoid_ids = model.state.medoid_ids.to_pylist()
    return {node for node, row_id in enumerate(medoid_ids) if format_id(row_id) in fixed_ids}


def build_move_table(moves: Sequence[Mapping[str, int]], names: Mapping[int, str]) -> MoveTable:
    """Return how many rows were in both runs and changed cluster, and the largest moves.

    `moves` is that entry of summary.json. `names` has the current clusters' names by id.
    """
    previous_sizes: Counter[int] = Counter()
    for move in moves:
        previous_sizes[move["from"]] += move["rows"]
    changes = [move for move in moves if move["from"] != move["to"]]
    changes.sort(key=lambda move: -move["rows"])
    largest_moves = [
        MoveRow(
            from_id=move["from"],
            from_name=names.get(move["from"], "(retired)"),
            to_id=move["to"],
            to_name=names[move["to"]],
            row_count=move["rows"],
            fraction=move["rows"] / previous_sizes[move["from"]],
        )
        for move in changes[:_MAX_LISTED_MOVES]
    ]
    return MoveTable(previous_sizes.total(), sum(move["rows"] for move in changes), largest_moves)
