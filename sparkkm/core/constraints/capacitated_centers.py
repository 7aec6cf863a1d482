"""Medoids whose candidates have individual capacities."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparkkm.core.constraints.bounds import LoadBounds
from sparkkm.core.distances.scales import add_outlier_penalty
from sparkkm.core.kernels.arrays import Floats, Ints, group_by_label, sum_by_label
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.local_search.center_domains import CenterSet, DiscreteCenters, LabeledRows

# Spare capacity is valued at the cluster's price up to this fraction of its load.
_MAX_VALUED_SPARE_FRACTION = 0.2
# A distance table has no centroids. The best candidate of a pool near the medoid replaces one. The
# pool has this many times the mean number of candidates per cluster, and at least this many.
_POOL_SIZE_FACTOR = 2
_MIN_POOL_SIZE = 64
# At most this many rows of the cluster evaluate the pool.
_POOL_EVALUATION_ROWS = 96


@dataclass(frozen=True)
class CapacitatedCenters(DiscreteCenters):
    """Discrete centers that are chosen so that their capacities can satisfy `bounds`."""

    bounds: LoadBounds

    @cached_property
    def capacities(self) -> Floats:
        """The value of capacityCol for each candidate, or NaN."""
        assert self.candidates.attributes is not None
        return self.candidates.attributes.capacities

    @cached_property
    def max_loads(self) -> Floats:
        """The maximum total demand that each candidate's cluster may have."""
        return self.bounds.get_cluster_bounds(self.capacities).upper

    @property
    def max_capacities(self) -> Floats:
        """The values of capacityCol for the k candidates that can hold the most."""
        return self.capacities[self.find_largest_candidates()]

    def find_largest_candidates(self) -> Ints:
        """Return k candidate indices: the fixed ones, then those with the largest capacities."""
        fixed_count = self.fixed_count
        others = fixed_count + np.argsort(-self.max_loads[fixed_count:], kind="stable")
        return np.append(np.arange(fixed_count), others)[: self.bounds.k]

    def project_points(self, points: Floats) -> CenterSet:
        """Return candidates near `points`, exchanging small for large until the demand fits."""
        indices = super().project_points(points).candidate_indices
        assert indices is not None
        for candidate in np.setdiff1d(self.find_largest_candidates(), indices).tolist():
            if self.bounds.has_sufficient_capacity(self.capacities[indices]):
                break
            smallest = self.fixed_count + self.max_loads[indices[self.fixed_count :]].argmin()
            indices[smallest] = candidate
        return self.get_center_set(indices)

    def compute_opening_costs(self, shortlists: Ints, sample: LabeledRows) -> Floats:
        """Return the cost of choosing each candidate in `shortlists`, due to its capacity.

        Spare capacity beyond that of the current medoid (column 0) is credited at the cluster's
        price. The cost is infinite if the capacity is below both the load and the current one.
        """
        rows, labels, prices = sample
        assert prices is not None
        loads = sum_by_label(labels, rows.demands, len(shortlists))[:, None]
        max_loads = self.max_loads[shortlists]
        spare_capacities = np.minimum(max_loads - loads, _MAX_VALUED_SPARE_FRACTION * loads)
        extra_capacities = spare_capacities - spare_capacities[:, :1]
        opening_costs = -np.maximum(prices, 0)[:, None] * extra_capacities
        opening_costs[max_loads < np.minimum(loads, max_loads[:, :1])] = np.inf
        return np.asarray(opening_costs)

    def _compute_centroids(self, centers: Floats, members: LabeledRows) -> Floats:
        """Return the points around which to shortlist candidates: centroids, or the best sites."""
        measure = self.measure
        if measure.input_spec.has_coordinates:
            return super()._compute_centroids(centers, members)
        values = self.candidates.values
        pool_size = max(_POOL_SIZE_FACTOR * len(values) // len(centers), _MIN_POOL_SIZE)
        pools = self._find_nearest_candidates(centers, pool_size)
        is_unused = ~np.isin(values[:, 0], centers)
        centroids = centers.copy()
        for cluster, indices in group_by_label(members.labels):
            pool = pools[cluster][is_unused[pools[cluster]]]
            if not len(pool):
                continue
            indices = indices[members.rows.weights[indices] > 0]
            indices = indices[:: len(indices) // _POOL_EVALUATION_ROWS + 1]
            points = ReferencePoints(values[pool])
            distances = measure.compute_reduced_distances(members.rows.values[indices], points)
            costs = add_outlier_penalty(distances, self.outlier_threshold)
            centroids[cluster] = points.points[(members.rows.weights[indices] @ costs).argmin()]
        return centroids
