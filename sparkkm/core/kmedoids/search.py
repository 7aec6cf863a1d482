"""The k-medoids search on the sample: k-means++ seeding, and then FasterPAM.

A sample too large for one distance matrix is searched on a subsample, as in CLARA (Kaufman and
Rousseeuw, 1990), and then on a shortlist of promising candidates from all of its rows.
"""

import math
from dataclasses import dataclass

import numpy as np

from sparkkm.core.cost_model import estimate_distance_matrix_ns, estimate_medoid_perturbation_ns
from sparkkm.core.data.sampling import Sensitivity
from sparkkm.core.fit_context import FitContext, LocalDataset
from sparkkm.core.kernels.arrays import (
    Float32Array,
    Floats,
    Matrix,
    compute_nnz_per_row,
    find_top_per_label,
    generate_slices,
    stack_rows,
    sum_by_label,
    to_dense,
)
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.hashing import hash_rows, to_unsigned_seed
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.random_sampling import draw_priority_sample, sample_indices
from sparkkm.core.kmedoids.fasterpam import FasterPam, PerturbationTuning
from sparkkm.core.kmedoids.merging import merge_for_far_rows
from sparkkm.core.kmedoids.relaxation import relax_to_medians
from sparkkm.core.kmedoids.swap_deltas import (
    accumulate_swap_sums,
    compute_swap_deltas,
    create_swap_sums,
)
from sparkkm.core.kmedoids.tuning import KMedoidsTuning
from sparkkm.core.local_search.center_domains import MAX_CANDIDATE_ELEMENTS
from sparkkm.core.local_search.kmeans_plus_plus import select_kmeans_plus_plus
from sparkkm.core.local_search.multistart import ScoredCenters

# The candidates whose swaps are evaluated at one time, for the shortlist.
_MAX_CHUNK_CANDIDATES = 1024
# The float64 distances that are held at one time while a matrix is built (16 MB).
_MAX_CHUNK_DISTANCES = 2**21
# A row of the shortlist's batch costs as much as this many values, besides its own.
_ROW_OVERHEAD_ELEMENTS = 4


@dataclass(frozen=True)
class MedoidSearch:
    """One initialization of the search. Medoids are arrays of the shape (k, features).

    Attributes:
        dataset: The rows whose cost is minimized.
        fixed_count: The first this many medoids are never swapped.
        rng: The source of all random choices.
        candidate_rows: The only rows that may become medoids, or None for any row of `dataset`.
    """

    dataset: LocalDataset
    fixed_count: int
    rng: np.random.Generator
    candidate_rows: Block | None = None

    @staticmethod
    def from_context(context: FitContext, fixed_count: int, stream: int = 0) -> "MedoidSearch":
        """Return a search on the sample of `context`, with the random stream number `stream`."""
        rng = np.random.default_rng([to_unsigned_seed(context.seed), stream])
        candidate_rows = context.candidates if context.has_restricted_candidates else None
        return MedoidSearch(context.local_dataset, fixed_count, rng, candidate_rows)

    @property
    def _tuning(self) -> KMedoidsTuning:
        return self.dataset.tuning.get(KMedoidsTuning)

    @property
    def _candidates(self) -> Block:
        return self.dataset.rows if self.candidate_rows is None else self.candidate_rows

    @property
    def _has_square_table(self) -> bool:
        """Whether the candidates are exactly the rows, and both come from `distanceTable`."""
        if self.dataset.measure.input_spec.has_coordinates:
            return False
        row_hashes = np.sort(self.dataset.rows.value_hashes)
        return np.array_equal(row_hashes, np.sort(self._candidates.value_hashes))

    def find_medoids(
        self, initial_medoids: Floats, k: int, budget_ns: float, is_thorough: bool
    ) -> ScoredCenters:
        """Extend `initial_medoids` to `k` medoids, improve them, and return them with their cost.

        `budget_ns` limits the perturbation trials. Unless `is_thorough`, a large sample gets a
        quicker search, which finds the clusters but not always their best rows.
        """
        medoids = self.seed_medoids(initial_medoids, k)
        fits_in_matrix = len(self.dataset.rows) <= self._tuning.max_matrix_rows
        if is_thorough or fits_in_matrix or self.candidate_rows is not None:
            medoids = self.run_swap_search(medoids, budget_ns)
        else:
            medoids = self._search_subsample(medoids, budget_ns)
            medoids = self._search_shortlist(medoids, budget_ns=0)
        return ScoredCenters(self._compute_cost(medoids), medoids)

    def estimate_ns(self, k: int, budget_ns: float) -> float:
        """Estimate the CPU time of `find_medoids`: building its matrix, and its trials."""
        rows = self.dataset.rows
        matrix_rows = min(len(rows), self._tuning.max_matrix_rows)
        matrix_ns = estimate_distance_matrix_ns(matrix_rows, compute_nnz_per_row(rows.values))
        trials_ns = self.dataset.tuning.effort * estimate_medoid_perturbation_ns(matrix_rows, k)
        return matrix_ns + min(budget_ns, trials_ns)

    def seed_medoids(self, medoids: Floats, k: int, at_random: bool = False) -> Floats:
        """Return `medoids` and further rows, up to `k` or until every row is at distance 0.

        The rows are chosen by k-means++, or `at_random` in proportion to their weights.
        """
        rows = self.dataset.rows
        count = k - len(medoids)
        reduced_distances = None
        if len(medoids):
            _, reduced_distances = self.dataset.create_assigner(medoids).assign_rows(rows.values)
        if at_random:
            is_uncovered = True if reduced_distances is None else reduced_distances > 0
            indices = sample_indices(self.rng, rows.weights * is_uncovered, count)
        else:
            measure = self.dataset.measure
            indices = select_kmeans_plus_plus(rows, measure, count, self.rng, reduced_distances)
        points = to_dense(rows.values[indices])
        if self.candidate_rows is not None:
            if not self.dataset.measure.input_spec.has_coordinates:
                # A chosen row's distance need not become 0, so further sites can still help.
                extra_points = self.candidate_rows.values[: count - len(points)]
                points = np.concatenate([points, extra_points])
            points = self.find_nearest_candidates(medoids, points)
        return np.concatenate([medoids, points])

    def find_nearest_candidates(self, medoids: Floats, points: Floats) -> Floats:
        """Return a different candidate near each of `points`, while any but `medoids` is left."""
        candidates = self._candidates
        is_used = np.isin(candidates.value_hashes, hash_rows(medoids))
        measure = self.dataset.measure.proximity_measure
        chosen = []
        for point in points[: np.count_nonzero(~is_used)]:
            reference = ReferencePoints(point[None])
            distances = measure.compute_reduced_distances(candidates.values, reference)
            nearest = int(np.where(is_used, np.inf, distances[:, 0]).argmin())
            is_used[nearest] = True
            chosen.append(nearest)
        return to_dense(candidates.values[chosen])

    def run_swap_search(self, medoids: Floats, budget_ns: float) -> Floats:
        """Return `medoids` after improving swaps, and perturbation trials for up to `budget_ns`."""
        tuning = self._tuning
        rows = self.dataset.rows
        if self.candidate_rows is None or self._has_square_table:
            if len(rows) <= tuning.max_matrix_rows:
                return self._run_fasterpam(medoids, rows, len(rows), budget_ns)
            medoids = self._search_subsample(medoids, budget_ns * tuning.subsample_budget_fraction)
        for _ in range(tuning.shortlist_rounds):
            medoids = self._search_shortlist(medoids, budget_ns * tuning.shortlist_budget_fraction)
        return medoids

    def _search_subsample(self, medoids: Floats, budget_ns: float) -> Floats:
        """Run FasterPAM on a subsample, and then the moves that single swaps cannot make."""
        tuning = self._tuning
        size = max(tuning.min_subsample_rows, tuning.subsample_rows_per_medoid * len(medoids))
        subsample = self._draw_subsample(medoids, min(size, tuning.max_matrix_rows))
        medoids = self._run_fasterpam(medoids, subsample, len(subsample), budget_ns)
        medoids = merge_for_far_rows(self.dataset, medoids, self.fixed_count)
        relaxed = relax_to_medians(self.dataset, medoids, self.fixed_count)
        return medoids if relaxed is medoids else min(medoids, relaxed, key=self._compute_cost)

    def _search_shortlist(self, medoids: Floats, budget_ns: float) -> Floats:
        """Run FasterPAM with a shortlist of candidates, evaluated on as many rows as fit in memory.

        In many dimensions the best medoids are rare rows, which a subsample would miss.
        """
        tuning = self._tuning
        k = len(medoids)
        size = max(tuning.min_shortlist_rows, tuning.shortlist_rows_per_medoid * k)
        max_size = max(tuning.max_matrix_candidates, size)
        is_exhaustive = self.candidate_rows is not None and len(self._candidates) <= max_size
        if is_exhaustive:
            size = len(self._candidates)
        subsample = self._draw_subsample(medoids, tuning.max_matrix_rows**2 // (size + k) - size)
        shortlist = self._candidates if is_exhaustive else self._select_shortlist(medoids, size)
        zero_weight_shortlist = Block.from_values(shortlist.values, np.zeros(len(shortlist)))
        rows = Block.concatenate([zero_weight_shortlist, subsample])
        return self._run_fasterpam(medoids, rows, len(shortlist), budget_ns)

    def _select_shortlist(self, medoids: Floats, size: int) -> Block:
        """Return about `size` candidates: for each medoid, those with the best swaps for it.

        As in OneBatchPAM, the swaps of all candidates are estimated on one small batch of rows.
        """
        tuning = self._tuning
        candidates = self._candidates
        row_elements = compute_nnz_per_row(self.dataset.rows.values) + _ROW_OVERHEAD_ELEMENTS
        batch_size = int(np.clip(tuning.batch_elements / row_elements, *tuning.batch_row_range))
        batch = self._draw_subsample(medoids, batch_size)
        assigner = self.dataset.create_assigner(medoids)
        best_medoids = np.empty(len(candidates), np.int64)
        best_deltas = np.empty(len(candidates))
        chunk_size = min(_MAX_CHUNK_CANDIDATES, MAX_CANDIDATE_ELEMENTS // medoids.shape[1])
        for chunk in generate_slices(0, len(candidates), chunk_size):
            points = ReferencePoints(to_dense(candidates.values[chunk]))
            sums = create_swap_sums(assigner, points)
            accumulate_swap_sums(sums, batch, assigner, points)
            deltas = compute_swap_deltas(sums)[self.fixed_count :]
            best_medoids[chunk] = deltas.argmin(axis=0)
            best_deltas[chunk] = deltas.min(axis=0)
        return candidates.take(find_top_per_label(best_medoids, -best_deltas, size // len(medoids)))

    def _draw_subsample(self, medoids: Floats, size: int) -> Block:
        """Draw a weighted subsample of up to `size` rows that favors small clusters and far rows.

        Without those rows, their medoids would seem to be useless.
        """
        rows = self.dataset.rows
        assigner = self.dataset.create_assigner(medoids)
        labels, reduced_distances = assigner.assign_rows(rows.values)
        cost = float(self.dataset.measure.to_distances(reduced_distances) @ rows.weights)
        cluster_weights = sum_by_label(labels, rows.weights, assigner.k)
        sensitivity = Sensitivity(assigner, cluster_weights, cost, cost_is_distance=True)
        importances = sensitivity.compute_importances(rows, labels, reduced_distances)
        return draw_priority_sample(rows, size, self.rng, importances * rows.sampling_weights)

    def _compute_cost(self, medoids: Floats) -> float:
        rows = self.dataset.rows
        _, reduced_distances = self.dataset.create_assigner(medoids).assign_rows(rows.values)
        return float(self.dataset.measure.to_distances(reduced_distances) @ rows.weights)

    def _run_fasterpam(
        self, medoids: Floats, rows: Block, candidate_count: int, budget_ns: float
    ) -> Floats:
        """Minimize the cost of `rows`, choosing among `medoids` and the first `candidate_count`."""
        k = len(medoids)
        # The medoids need not be among the rows, so they are prepended as rows without weight.
        values = stack_rows([rows.values, medoids])[np.roll(np.arange(len(rows) + k), k)]
        weights = np.concatenate([np.zeros(k), rows.weights])
        distances = self._build_distance_matrix(values, k + candidate_count)
        search = FasterPam(distances, weights, np.arange(k), self.fixed_count)
        search.run_swaps()
        search.run_iterated_search(
            self.rng,
            budget_ns,
            math.ceil(self.dataset.tuning.effort * self._tuning.trials_per_medoid * (k - 1)),
            self.dataset.tuning.get(PerturbationTuning),
        )
        return to_dense(values[search.medoids])

    def _build_distance_matrix(self, values: Matrix, candidate_count: int) -> Float32Array:
        """Return the distances from the first `candidate_count` rows of `values` to all of them.

        They are divided by a common scale, which keeps any unit within the range of float32.
        """
        measure = self.dataset.measure
        row_count, feature_count = values.shape
        matrix = np.empty((candidate_count, row_count), np.float32)
        chunk_size = min(_MAX_CHUNK_DISTANCES // row_count, MAX_CANDIDATE_ELEMENTS // feature_count)
        scale = 0.0
        for chunk in generate_slices(0, candidate_count, chunk_size):
            points = ReferencePoints(to_dense(values[chunk]))
            distances = measure.to_distances(measure.compute_reduced_distances(values, points))
            scale = scale or float(distances.max())
            np.divide(distances.T, scale or 1, out=matrix[chunk], casting="same_kind")
        return matrix
