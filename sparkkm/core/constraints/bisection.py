"""Initial centers whose loads are within the bounds, by recursive bisection of the rows.

If the centers of an unconstrained search have loads far out of bounds, the prices must move rows
across many clusters. That takes time quadratic in k, and leads to a poor local minimum. Here each
row instead gets a *quota*: the fraction of a cluster that it fills. Each cut leaves a whole number
of clusters on both sides, so the leaves are a feasible assignment in which no row moves far.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkkm.core.constraints.arcs import FlowSupport
from sparkkm.core.constraints.problem import ConstrainedProblem
from sparkkm.core.constraints.solvers.problem import ClusterBounds
from sparkkm.core.distances.measures import CentroidMeasure
from sparkkm.core.kernels.arrays import Floats, Ints, group_by_label, sum_by_label, to_dense
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.random_sampling import sample_indices
from sparkkm.core.tolerances import COMPARISON_TOLERANCE, MIN_DIVISOR

# The steps of the binary search in `compute_quotas`, which exhaust the precision of a float.
_BINARY_SEARCH_STEPS = 60


@dataclass(frozen=True)
class BisectionTuning:
    """How each cut is chosen."""

    # The steps of 2-means that orient a cut, and the rows that they use.
    step_count: int = 6
    sample_rows: int = 1000
    # Each side gets at least this fraction of the clusters, which limits the depth of the tree.
    min_side_fraction: float = 0.125
    # If the measure has no centroid, a center is the best of about this many rows.
    medoid_candidates: int = 16


class _Node(NamedTuple):
    """The rows of `cluster_count` clusters. Their `quotas` add up to that number."""

    row_indices: Ints
    quotas: Floats
    cluster_count: int


def compute_quotas(demands: Floats, labels: Ints, bounds: ClusterBounds) -> Floats:
    """Return the fraction of a cluster that each row fills. The fractions add up to k.

    Each cluster of the unconstrained `labels` is replaced by the same number of clusters, as far as
    `bounds` allow. So the centers keep their unconstrained density wherever no bound is active.
    """
    k = len(bounds.lower)
    loads = sum_by_label(labels, demands, k)
    min_counts = loads / max(bounds.upper.mean(), MIN_DIVISOR)
    max_counts = np.where(loads > 0, float(k), 0.0)
    if (min_load := bounds.lower.mean()) > 0:
        max_counts = loads / min_load
    low, high = 0.0, float(k)
    for _ in range(_BINARY_SEARCH_STEPS):
        count = (low + high) / 2
        is_sufficient = np.clip(count, min_counts, max_counts).sum() >= k
        low, high = (low, count) if is_sufficient else (count, high)
    counts = np.clip(high, min_counts, max_counts)
    quotas = counts[labels] * (demands / np.where(loads > 0, loads, 1)[labels])
    return np.asarray(quotas * (k / quotas.sum()))


@dataclass(frozen=True)
class Bisection:
    """Divides `rows` into the clusters of `problem`."""

    problem: ConstrainedProblem
    rows: Block
    rng: np.random.Generator

    @property
    def _tuning(self) -> BisectionTuning:
        return self.problem.tuning.get(BisectionTuning)

    def create_clusters(self, quotas: Floats) -> tuple[Floats, FlowSupport]:
        """Return the centers and the rows of k clusters, in each of which `quotas` add up to 1."""
        root = _Node(np.arange(len(quotas)), quotas, self.problem.bounds.k)
        stack = [root]
        leaves: list[Ints] = []
        while stack:
            node = stack.pop()
            if node.cluster_count == 1:
                leaves.append(node.row_indices)
            else:
                stack += self._split_node(node)
        row_indices = np.concatenate(leaves)
        clusters = np.arange(len(leaves)).repeat([len(leaf) for leaf in leaves])
        first_rows = to_dense(self.rows.values[[leaf[0] for leaf in leaves]])
        centers = self._compute_centers(self.rows.take(row_indices), clusters, first_rows)
        order = np.argsort(row_indices, kind="stable")
        return centers, FlowSupport(row_indices[order], clusters[order])

    def _split_node(self, node: _Node) -> list[_Node]:
        """Return the two sides of a cut through `node`. The row on the cut belongs to both."""
        rows = Block.from_values(
            self.rows.values[node.row_indices], self.rows.weights[node.row_indices]
        )
        centers = self._find_two_centers(rows, node)
        order, first_count = self._choose_cut(rows, node.quotas, node.cluster_count, centers)
        row_indices = node.row_indices[order]
        quotas = node.quotas[order]
        ends = np.cumsum(quotas)
        cut = min(int(np.searchsorted(ends, first_count)), len(ends) - 1)
        first_quotas = quotas[: cut + 1].copy()
        second_quotas = quotas[cut:].copy()
        second_quotas[0] = np.clip(ends[cut] - first_count, 0, quotas[cut])
        first_quotas[-1] -= second_quotas[0]
        return [
            _Node(row_indices[: cut + 1], first_quotas, first_count),
            _Node(row_indices[cut:], second_quotas, node.cluster_count - first_count),
        ]

    def _find_two_centers(self, rows: Block, node: _Node) -> Floats:
        """Return the centers of the two sides of `node`, by 2-means on a sample of its `rows`."""
        stride = -(-len(rows) // self._tuning.sample_rows)
        sample = rows.take(slice(None, None, stride))
        quotas = node.quotas[::stride] + COMPARISON_TOLERANCE
        quotas *= node.cluster_count / quotas.sum()
        centers = to_dense(sample.values[self.rng.integers(len(sample), size=2)])
        costs = self._compute_costs(sample, centers[:1])[:, 0]
        if len(far_row := sample_indices(self.rng, costs * sample.weights, 1)):
            centers[1:] = to_dense(sample.values[far_row])
        for _ in range(self._tuning.step_count):
            order, first_count = self._choose_cut(sample, quotas, node.cluster_count, centers)
            labels = np.empty(len(sample), np.int64)
            labels[order] = np.cumsum(quotas[order]) > first_count
            centers = self._compute_centers(sample, labels, centers)
        return centers

    def _choose_cut(
        self, rows: Block, quotas: Floats, cluster_count: int, centers: Floats
    ) -> tuple[Ints, int]:
        """Sort `rows` by their preference for the first of two `centers`, and choose a cut.

        Returns the order, and the number of clusters on the first side that costs least.
        """
        costs = self._compute_costs(rows, centers)
        differences = costs[:, 0] - costs[:, 1]
        order = np.argsort(differences, kind="stable")
        min_count = max(int(self._tuning.min_side_fraction * cluster_count), 1)
        counts = np.arange(min_count, cluster_count - min_count + 1)
        cut_costs = np.interp(
            counts, np.cumsum(quotas[order]), np.cumsum((differences * rows.weights)[order])
        )
        return order, int(counts[cut_costs.argmin()])

    def _compute_costs(self, rows: Block, centers: Floats) -> Floats:
        """Return the unweighted costs of shape (rows, centers), without any outlier penalty."""
        measure = self.problem.measure
        table = measure.compute_reduced_distances(rows.values, ReferencePoints(centers))
        is_distance = self.problem.assignment_cost.cost_is_distance
        return measure.to_distances(table) if is_distance else table

    def _compute_centers(self, rows: Block, labels: Ints, old_centers: Floats) -> Floats:
        """Return each cluster's centroid, or an approximate medoid if the measure has none."""
        measure = self.problem.measure
        if isinstance(measure, CentroidMeasure):
            return measure.compute_centers(rows, labels, old_centers)
        centers = old_centers.copy()
        for cluster, member_indices in group_by_label(labels):
            members = rows.take(member_indices)
            stride = -(-len(members) // self._tuning.medoid_candidates)
            candidates = to_dense(members.values[::stride])
            costs = members.weights @ self._compute_costs(members, candidates)
            centers[cluster] = candidates[costs.argmin()]
        return centers
