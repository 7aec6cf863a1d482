"""Selecting, among all rows, the candidates whose swaps the next pass evaluates."""

from dataclasses import dataclass

import numpy as np

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.cost_model import estimate_swap_pass_ns_per_candidate
from sparkkm.core.distances.measures import CentroidMeasure
from sparkkm.core.engine.accumulators import merge_into
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.fit_context import CandidateFilter, FitContext
from sparkkm.core.kernels.arrays import (
    Bools,
    Floats,
    Ints,
    compute_nnz_per_row,
    find_top_per_label,
    to_dense,
)
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.hashing import hash_to_uniforms, to_unsigned_seed
from sparkkm.core.kmedoids.tuning import MAX_SWAP_DELTA_ELEMENTS, KMedoidsTuning
from sparkkm.core.local_search.center_domains import MAX_CANDIDATE_ELEMENTS


@dataclass(frozen=True)
class CandidateQuotaTuning:
    """The quota of each criterion: its fraction of a medoid's candidates, and their minimum."""

    # The rows nearest to the cluster's centroid.
    near_centroid: tuple[float, int] = (0.5, 1)
    # The rows nearest to the medoid, one of which is the medoid itself.
    near_medoid: tuple[float, int] = (0.2, 2)
    # Rows at a random distance.
    random_distance: tuple[float, int] = (0.15, 1)
    # Rows with a high cost.
    costly: tuple[float, int] = (0.1, 1)
    # The rows farthest from the medoid.
    farthest: tuple[float, int] = (0.0, 1)


def has_exhaustive_candidates(context: FitContext) -> bool:
    """Return whether the input is small enough to evaluate every allowed row as a candidate."""
    max_matrix_rows = context.tuning.get(KMedoidsTuning).max_matrix_rows
    candidate_count = len(context.candidates)
    return (
        context.sample.is_complete
        and candidate_count <= max_matrix_rows
        and candidate_count * context.feature_count <= MAX_CANDIDATE_ELEMENTS
        and candidate_count * len(context.distinct_rows) <= max_matrix_rows**2
    )


def compute_centroids(context: FitContext, medoids: Floats) -> Floats:
    """Return the centroid of each medoid's cluster in the sample, to select candidates near it.

    Returns `medoids` if the distance has no centroids, or if all rows are candidates anyway.
    """
    if not isinstance(context.measure, CentroidMeasure) or has_exhaustive_candidates(context):
        return medoids
    rows = context.distinct_rows
    labels = context.create_assigner(medoids).predict_labels(rows.values)
    return context.measure.compute_centers(rows, labels, medoids)


def select_candidates(
    context: FitContext,
    medoids: Floats,
    centroids: Floats,
    round_number: int,
    concurrent_run_count: int,
) -> Coroutine[Floats]:
    """Return as many candidate rows as one pass can evaluate. This takes at most one pass.

    Args:
        context: The rows, and any restrictions on which of them may be medoids.
        medoids: The current medoids.
        centroids: For each medoid, the point near which most of its candidates are selected.
        round_number: Varies the random choices from one iteration to the next.
        concurrent_run_count: The number of fits that share the memory of that pass.
    """
    # A distance table has few sites, and no coordinates by which to select among them.
    if has_exhaustive_candidates(context) or not context.measure.input_spec.has_coordinates:
        return to_dense(context.candidates.values)
    k = len(medoids)
    max_count = MAX_SWAP_DELTA_ELEMENTS // (k * concurrent_run_count)
    count = min(
        _compute_preferred_count(context, k),
        max_count,
        MAX_CANDIDATE_ELEMENTS // context.feature_count,
    )
    has_candidate_column = context.candidate_rows is not None
    if has_candidate_column and len(context.candidates) <= count:
        return to_dense(context.candidates.values)
    seed = context.seed + round_number + 1
    aggregator = CandidateSelectionAggregator(
        medoid_assigner=context.create_assigner(medoids),
        centroid_assigner=context.create_assigner(centroids),
        count_per_medoid=int(count // k),
        seed=seed,
        has_candidate_column=has_candidate_column,
        candidate_filter=context.candidate_filter,
        quotas=context.tuning.get(CandidateQuotaTuning),
    )
    candidates = yield from run_aggregator(aggregator)
    if context.candidate_filter and len(candidates) < k:  # fewer than k rows may be eligible
        candidates = to_dense(context.candidates.values[:max_count])
    # The minimum quotas can exceed the limit. Each round then keeps another random subset.
    order = np.random.default_rng(to_unsigned_seed(seed)).permutation(len(candidates))
    return candidates[np.sort(order[: max(max_count, k)])]


def _compute_preferred_count(context: FitContext, k: int) -> float:
    """Return how many medoid candidates one swap pass has time to evaluate, ignoring memory."""
    tuning = context.tuning.get(KMedoidsTuning)
    nnz_per_row = compute_nnz_per_row(context.distinct_rows.values)
    candidate_ns = estimate_swap_pass_ns_per_candidate(context.dataset.row_count, nnz_per_row)
    budget_ns = context.tuning.effort * tuning.swap_pass_budget_ns
    count = np.clip(budget_ns / candidate_ns, *tuning.pass_candidate_range)
    return max(float(count), tuning.pass_candidates_per_medoid * k)


@dataclass(frozen=True)
class _CandidateSet:
    """Accumulates the `max_per_cluster` distinct rows with the highest scores in each cluster."""

    max_per_cluster: int
    rows: Block
    labels: Ints
    scores: Floats

    def merge(self, other: "_CandidateSet") -> "_CandidateSet":
        """Merge two sets of medoid candidates, keeping each cluster's highest-scoring rows."""
        rows = Block.concatenate([self.rows, other.rows])
        labels = np.concatenate([self.labels, other.labels])
        scores = np.concatenate([self.scores, other.scores])
        return _CandidateSet(self.max_per_cluster, rows, labels, scores).truncate_rows()

    def truncate_rows(self) -> "_CandidateSet":
        """Return the set without duplicates, and with at most `max_per_cluster` in each cluster."""
        _, distinct = np.unique(self.rows.row_hashes, return_index=True)
        top = find_top_per_label(self.labels[distinct], self.scores[distinct], self.max_per_cluster)
        return self.select_rows(distinct[top])

    def select_rows(self, indices: Ints) -> "_CandidateSet":
        """Return the set of the rows at `indices`."""
        rows = self.rows.take(indices)
        return _CandidateSet(self.max_per_cluster, rows, self.labels[indices], self.scores[indices])

    def compute_thresholds(self, k: int) -> Floats:
        """Return the score that a row needs to enter the set, for each of `k` clusters."""
        min_scores = np.full(k, np.inf)
        np.minimum.at(min_scores, self.labels, self.scores)
        is_full = np.bincount(self.labels, minlength=k) >= self.max_per_cluster
        return np.where(is_full, min_scores, -np.inf)


def _push_candidates(
    buffer: dict[str, _CandidateSet], criterion: str, added: _CandidateSet, k: int
) -> None:
    """Merge `added` into `buffer[criterion]`, skipping the rows that score too low to enter it."""
    if criterion in buffer:
        thresholds = buffer[criterion].compute_thresholds(k)[added.labels]
        added = added.select_rows(np.flatnonzero(added.scores >= thresholds))
    merge_into(buffer, criterion, added.truncate_rows())


@dataclass(frozen=True)
class CentralRowAggregator(Aggregator[dict[str, _CandidateSet], tuple[Floats, Floats]]):
    """Selects in each cluster of `assigner` the `count_per_cluster` rows nearest to its center."""

    assigner: NearestCenterAssigner
    count_per_cluster: int

    def create_buffer(self) -> dict[str, _CandidateSet]:
        """Return an empty dict, which will hold the one set of candidates."""
        return {}

    def add_block(self, buffer: dict[str, _CandidateSet], block: Block) -> None:
        """Keep each cluster's most central rows, among those of `block` with a positive weight."""
        labels, reduced_distances = self.assigner.assign_rows(block.values)
        added = _CandidateSet(self.count_per_cluster, block, labels, -reduced_distances)
        if not block.weights.all():
            added = added.select_rows(np.flatnonzero(block.weights))
        _push_candidates(buffer, "near_centroid", added, self.assigner.k)

    def finish_result(self, buffer: dict[str, _CandidateSet]) -> tuple[Floats, Floats]:
        """Return the most central row of each cluster that has one, and all selected rows."""
        [selected] = buffer.values()
        values = to_dense(selected.rows.values)
        return values[find_top_per_label(selected.labels, selected.scores)], values


@dataclass(frozen=True)
class CandidateSelectionAggregator(Aggregator[dict[str, _CandidateSet], Floats]):
    """Selects about `count_per_medoid` rows for each medoid, by the criteria of `quotas`.

    With `has_candidate_column` the rows that it marks are eligible, and otherwise those with a
    positive weight. `candidate_filter` can exclude more.
    """

    medoid_assigner: NearestCenterAssigner
    centroid_assigner: NearestCenterAssigner
    count_per_medoid: int
    seed: int
    has_candidate_column: bool
    candidate_filter: CandidateFilter | None
    quotas: CandidateQuotaTuning

    def create_buffer(self) -> dict[str, _CandidateSet]:
        """Return an empty dict, which will hold the best medoid candidates by each criterion."""
        return {}

    def add_block(self, buffer: dict[str, _CandidateSet], block: Block) -> None:
        """Score the rows of `block` that may become medoids, and keep each cluster's best.

        Each criterion of `_score_rows`, such as nearness to the centroid, has its own quota.
        """
        is_eligible = self._find_eligible(block)
        if not is_eligible.all():
            block = block.take(is_eligible)
        for criterion, (labels, scores) in self._score_rows(block).items():
            fraction, min_count = getattr(self.quotas, criterion)
            quota = max(int(fraction * self.count_per_medoid), min_count)
            added = _CandidateSet(quota, block, labels, scores)
            _push_candidates(buffer, criterion, added, self.medoid_assigner.k)

    def finish_result(self, buffer: dict[str, _CandidateSet]) -> Floats:
        """Return the distinct feature values of the medoid candidates, shape (rows, features)."""
        rows = Block.concatenate([candidates.rows for candidates in buffer.values()])
        return to_dense(Block.from_values(rows.values).merge_equal_values().values)

    def _find_eligible(self, block: Block) -> Bools:
        """Return a mask of the rows of `block` that may become medoids."""
        if block.attributes and self.has_candidate_column:
            is_eligible = block.attributes.is_candidate
        else:
            is_eligible = block.weights > 0
        if self.candidate_filter:
            return is_eligible & self.candidate_filter.find_eligible(block.values)
        return is_eligible

    def _score_rows(self, block: Block) -> dict[str, tuple[Ints, Floats]]:
        """Return each row's cluster and score, by criterion. Higher scores are better.

        The criteria are the field names of `CandidateQuotaTuning`.
        """
        labels, reduced_distances = self.medoid_assigner.assign_rows(block.values)
        centroid_labels, centroid_distances = self.centroid_assigner.assign_rows(block.values)
        distances = self.medoid_assigner.measure.to_distances(reduced_distances)
        random_keys = hash_to_uniforms(block.row_hashes, self.seed)
        return {
            "near_centroid": (centroid_labels, -centroid_distances),
            "near_medoid": (labels, -distances),
            "random_distance": (labels, -distances * random_keys),
            "costly": (labels, distances * block.row_weights / random_keys),
            "farthest": (labels, distances),
        }
