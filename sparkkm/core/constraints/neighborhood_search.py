"""Large neighborhood search for capacitated medoids with few rows in each cluster.

With few rows, rounding the relaxation is costly and its prices are a poor guide. So a few nearby
clusters at a time are optimized as a subproblem, as in POPMUSIC (Taillard and Voss, 2002).
Without this search, the cost is 0.3% to 3% higher on five published instances.
"""

from dataclasses import dataclass

import numpy as np

from sparkkm.core.constraints.annealing import AnnealingTuning, MedoidProblem, run_annealing
from sparkkm.core.constraints.capacitated_centers import CapacitatedCenters
from sparkkm.core.constraints.solvers.problem import compute_load_tolerance
from sparkkm.core.cost_model import estimate_neighborhood_search_ns
from sparkkm.core.distances.scales import add_outlier_penalty
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, Matrix
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.pairwise import ReferencePoints

_DEFAULT_ANNEALING_TUNING = AnnealingTuning()


@dataclass(frozen=True)
class NeighborhoodTuning:
    """When the neighborhood search runs, and how it chooses neighborhoods."""

    # It runs if there are at most this many rows per cluster.
    max_rows_per_cluster: int = 100
    # Its budget is this multiple of the run's budget.
    budget_factor: int = 2
    # The budget is scaled down for fewer rows than about this many.
    full_budget_rows: int = 2000
    # The minimum fraction of the budget that remains after scaling.
    min_budget_fraction: float = 0.1
    # A neighborhood has about this many rows, within this range of cluster counts.
    neighborhood_rows: int = 80
    neighborhood_clusters: tuple[int, int] = (5, 14)
    # The probability that a neighborhood has a second, random seed, which lets a medoid jump.
    two_seed_probability: float = 0.35
    # The search ends once each cluster has seeded about this many neighborhoods without a change.
    max_no_improvement: int = 6
    # The optimization of one neighborhood.
    annealing: AnnealingTuning = _DEFAULT_ANNEALING_TUNING

    def scale_budget(self, budget_ns: float, row_count: int) -> float:
        """Return the budget of a neighborhood search on `row_count` rows, given that of its run."""
        fraction = min(row_count / self.full_budget_rows + self.min_budget_fraction, 1)
        return budget_ns * self.budget_factor * fraction


class NeighborhoodSearch:
    """Improves `medoids`, which are candidate indices, and the `labels` of `rows`.

    `rows` are all rows, one for each must-link group, in order of key.
    """

    def __init__(
        self,
        domain: CapacitatedCenters,
        rows: Block,
        medoids: Ints,
        labels: Ints,
        rng: np.random.Generator,
        tuning: NeighborhoodTuning,
    ) -> None:
        self.medoids = medoids.copy()
        self.labels = labels.copy()
        self._domain = domain
        self._rows = rows
        self._rng = rng
        self._tuning = tuning
        candidate_rows = np.searchsorted(rows.group_keys, domain.candidates.group_keys)
        self._candidate_rows = candidate_rows.clip(max=len(rows) - 1)
        # How often each cluster has been in a neighborhood since its medoid last changed.
        self._visit_counts = np.zeros(len(medoids))

    def run_search(self, budget_ns: float) -> None:
        """Optimize neighborhoods until they stop improving or `budget_ns` is used up."""
        tuning = self._tuning
        k = len(self.medoids)
        size = tuning.neighborhood_rows * k / len(self._rows)
        cluster_count = min(int(np.clip(size, *tuning.neighborhood_clusters)), k)
        max_visits = tuning.max_no_improvement * (cluster_count if cluster_count < k else 1)
        while budget_ns > 0 and self._visit_counts.min() < max_visits:
            budget_ns -= self._optimize_neighborhood(self._choose_neighborhood(cluster_count))

    def _choose_neighborhood(self, cluster_count: int) -> Ints:
        """Return the sorted indices of `cluster_count` clusters near the least visited one."""
        rng = self._rng
        k = len(self.medoids)
        least_visited = int((self._visit_counts + rng.random(k)).argmin())
        second_seed = int(rng.integers(k))
        has_two_seeds = rng.random() < self._tuning.two_seed_probability
        seeds = [least_visited, second_seed] if has_two_seeds else [least_visited]
        medoid_values = self._domain.candidates.values[self.medoids]
        table = self._compute_proximities(medoid_values, self.medoids[seeds])
        noisy_distances = table.min(axis=1) * rng.uniform(1, 2, k)
        return np.sort(np.argsort(noisy_distances, kind="stable")[:cluster_count])

    def _optimize_neighborhood(self, clusters: Ints) -> float:
        """Search for better medoids and labels among `clusters`. Return the estimated ns."""
        is_member = np.isin(self.labels, clusters)
        members = self._rows.take(is_member)
        unused = np.setdiff1d(self._find_nearby_candidates(clusters, is_member), self.medoids)
        candidates = np.append(self.medoids[clusters], unused)
        problem = self._create_subproblem(clusters, members, candidates)
        local_medoids = np.arange(len(clusters))
        local_labels = np.searchsorted(clusters, self.labels[is_member])
        seed = int(self._rng.integers(2**31))
        is_improved, step_count = run_annealing(
            problem, local_medoids, local_labels, self._tuning.annealing, seed
        )
        self._visit_counts[clusters] += 1
        if is_improved:
            new_medoids = candidates[local_medoids]
            self._visit_counts[clusters[new_medoids != self.medoids[clusters]]] = 0
            self.medoids[clusters] = new_medoids
            self.labels[is_member] = clusters[local_labels]
        feature_count = members.values.shape[1]
        return estimate_neighborhood_search_ns(step_count, problem.costs.size, feature_count)

    def _find_nearby_candidates(self, clusters: Ints, is_member: Bools) -> Ints:
        """Return the candidates that lie in `clusters`, whose rows are those with `is_member`."""
        is_nearby = is_member[self._candidate_rows]
        if not self._domain.measure.input_spec.has_coordinates:
            # In a distance table, the cluster of a site's own row need not be near that site.
            table = self._compute_proximities(self._domain.candidates.values, self.medoids)
            is_nearby |= np.isin(table.argmin(axis=1), clusters)
        return np.flatnonzero(is_nearby)

    def _create_subproblem(self, clusters: Ints, members: Block, candidates: Ints) -> MedoidProblem:
        """Return the problem of serving `members` from as many `candidates` as `clusters`."""
        domain = self._domain
        points = ReferencePoints(domain.get_center_set(candidates).centers)
        table = domain.measure.compute_reduced_distances(members.values, points)
        costs = add_outlier_penalty(domain.measure.to_distances(table), domain.outlier_threshold)
        return MedoidProblem(
            costs=costs * members.weights[:, None],
            demands=members.demands,
            min_load=float(domain.bounds.lower.load or -np.inf),
            max_loads=domain.max_loads[candidates],
            fixed_count=int((clusters < domain.fixed_count).sum()),
            tolerance=compute_load_tolerance(members.demands, len(clusters)),
        )

    def _compute_proximities(self, values: Matrix, candidates: Ints) -> Floats:
        points = ReferencePoints(self._domain.get_center_set(candidates).centers)
        return self._domain.measure.proximity_measure.compute_reduced_distances(values, points)
