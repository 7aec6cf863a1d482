"""A move that no single swap makes: merge two clusters to free a medoid for a far row.

If two medoids share a dense group, removing either leaves the other off center. The swap then
looks too expensive, although it pays once the remaining medoid has moved to the middle.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkkm.core.distances.measures import CentroidMeasure
from sparkkm.core.fit_context import LocalDataset
from sparkkm.core.kernels.arrays import Floats, Ints, group_by_label, is_sparse
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.pairwise import ReferencePoints


@dataclass(frozen=True)
class MedoidMergeTuning:
    """When `merge_for_far_rows` stops."""

    # A row is far if it alone costs this fraction of the average cluster's cost.
    far_row_cost_fraction: float = 0.25
    # The limit on the merges of one call.
    max_merges: int = 16


class _Merge(NamedTuple):
    """The increase in cost if the row at `medoid_row` became the only medoid of two `clusters`."""

    cost_increase: float
    medoid_row: int
    clusters: tuple[int, int]


def merge_for_far_rows(dataset: LocalDataset, medoids: Floats, fixed_count: int) -> Floats:
    """Repeatedly merge two neighboring clusters and make the costliest row a medoid.

    Returns the medoids after the last such move that lowers the cost. The first `fixed_count` of
    `medoids` do not move.
    """
    rows = dataset.rows
    measure = dataset.measure
    if not isinstance(measure, CentroidMeasure) or is_sparse(rows.values):
        return medoids
    tuning = dataset.tuning.get(MedoidMergeTuning)
    for _ in range(tuning.max_merges):
        nearest = dataset.create_assigner(medoids).find_nearest_two(rows.values)
        costs = rows.weights * measure.to_distances(nearest.reduced_distances)
        far_row = int(costs.argmax())
        if costs[far_row] <= tuning.far_row_cost_fraction * costs.sum() / len(medoids):
            break
        members = dict(group_by_label(nearest.labels))
        merges = [
            _evaluate_merge(rows, measure, costs, pair, members)
            for pair in _find_mutual_neighbors(measure, medoids, fixed_count)
            if members.keys() >= set(pair)
        ]
        if not merges:
            break
        merge = min(merges)
        trial = medoids.copy()
        trial[list(merge.clusters)] = rows.values[[merge.medoid_row, far_row]]
        _, reduced_distances = dataset.create_assigner(trial).assign_rows(rows.values)
        if rows.weights @ measure.to_distances(reduced_distances) >= costs.sum():
            break
        medoids = trial
    return medoids


def _find_mutual_neighbors(
    measure: CentroidMeasure, medoids: Floats, fixed_count: int
) -> list[tuple[int, int]]:
    """Return the index pairs of movable medoids in which each is the other's nearest."""
    movable = medoids[fixed_count:]
    if len(movable) < 2:
        return []
    nearest = measure.find_nearest_two(movable, ReferencePoints(movable))
    is_self = nearest.labels == np.arange(len(movable))
    neighbors = np.where(is_self, nearest.second_labels, nearest.labels).tolist()
    return [
        (fixed_count + index, fixed_count + neighbor)
        for index, neighbor in enumerate(neighbors)
        if index < neighbor and neighbors[neighbor] == index
    ]


def _evaluate_merge(
    rows: Block,
    measure: CentroidMeasure,
    costs: Floats,
    clusters: tuple[int, int],
    members: dict[int, Ints],
) -> _Merge:
    """Evaluate merging two `clusters` around the row nearest to their joint centroid.

    `costs` is each row's current weighted cost, and `members` has each cluster's row indices.
    """
    indices = np.concatenate([members[cluster] for cluster in clusters])
    merged = rows.take(indices)
    labels = np.zeros(len(indices), np.int64)

    def compute_reduced_distances(point: Floats) -> Floats:
        """Return the reduced distance of each merged row to `point`, of shape (1, features)."""
        reference = ReferencePoints(point)
        return measure.compute_paired_reduced_distances(merged.values, reference, labels)

    centroid = measure.compute_centers(merged, labels, merged.values[:1].astype(np.float64))
    medoid_index = int(compute_reduced_distances(centroid).argmin())
    medoid = merged.values[[medoid_index]].astype(np.float64)
    merged_cost = merged.weights @ measure.to_distances(compute_reduced_distances(medoid))
    return _Merge(float(merged_cost - costs[indices].sum()), int(indices[medoid_index]), clusters)
