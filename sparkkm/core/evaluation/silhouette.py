"""The silhouette (Rousseeuw, 1987), as scikit-learn defines it.

It needs all pairwise distances, so it is exact only for a small input. Otherwise a sample of
scored rows is compared with a sample of reference rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from sparkkm.core.assigners import Assigner
from sparkkm.core.cluster_stats import ClusterStats
from sparkkm.core.cost_model import SECOND, estimate_silhouette_ns
from sparkkm.core.data.sampling import Sample, SampleSize, draw_sample
from sparkkm.core.distances.measures import DistanceMeasure
from sparkkm.core.engine.coroutines import Coroutine, submit_tasks
from sparkkm.core.kernels.arrays import (
    Floats,
    Ints,
    Matrix,
    compute_nnz_per_row,
    compute_squared_norms,
    generate_slices,
    is_sparse,
    sum_by_label,
    to_dense,
)
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.kernels.random_sampling import draw_priority_sample
from sparkkm.core.kernels.threads import parallel_for
from sparkkm.core.tolerances import COMPARISON_TOLERANCE, ROUNDING_TOLERANCE
from sparkkm.core.tuning import Tuning

# Rows are scored in chunks of at most this many rows, and this many dense values (32 MB).
_MAX_CHUNK_ROWS = 64
_MAX_CHUNK_ELEMENTS = 2**22
# The fixed cost of one distance, in addition to about 1 ns for each stored value of a row.
_DISTANCE_OVERHEAD_NS = 16
# From this many features on, a matrix product is faster than a sum of squared differences.
_MIN_PRODUCT_FEATURES = 64


@dataclass(frozen=True)
class SilhouetteTuning:
    """Parameters of the estimate of the silhouette."""

    # Up to this many distinct rows the silhouette is exact, which takes about a second.
    max_exact_rows: int = 10_000
    # Otherwise this many rows are scored, for a standard error below 0.005.
    scored_row_count: int = 4000
    # They are compared with as many reference rows as this budget allows.
    budget_ns: float = 0.5 * SECOND
    # The minimum number of reference rows, in total and for each cluster, whatever the budget.
    min_reference_rows: int = 4000
    min_reference_rows_per_cluster: int = 50
    # Another sample is drawn if a cluster has fewer sampled rows than this, and more outside.
    min_sampled_rows_per_cluster: int = 20
    # That limit is at most this fraction of the sampled rows of an average cluster.
    min_relative_sampled_rows: float = 1 / 8
    # The scored rows are divided among tasks of about this much work, since a Spark job costs as
    # much, and among at most this many, since each task has to load the sample.
    task_ns: float = 0.15 * SECOND
    max_task_count: int = 8


class Silhouette(NamedTuple):
    """The mean silhouette of the rows, and its standard error, which is 0 if it is exact.

    Both are None if there is only one cluster, or one for each row, or a distance table.
    """

    value: float | None
    standard_error: float | None


def estimate_silhouettes(
    sample: Sample,
    assigners: Sequence[Assigner],
    stats_by_fit: Sequence[ClusterStats],
    seed: int,
    tuning: Tuning,
) -> Coroutine[list[Silhouette]]:
    """Estimate the silhouette of each clustering in `assigners`, given its exact statistics.

    If `sample` has too few rows of any cluster, one more pass draws a stratified sample.
    """
    measure = assigners[0].measure
    if not measure.input_spec.has_coordinates:  # a distance table has no distances between rows
        return [Silhouette(None, None)] * len(assigners)
    parameters = tuning.get(SilhouetteTuning)
    stratifier = _ClusterStratifier(assigners, [stats.sizes for stats in stats_by_fit])
    labelings = stratifier.predict_labelings(sample.rows)
    max_k = max(assigner.k for assigner in assigners)
    min_rows = min(
        parameters.min_sampled_rows_per_cluster,
        len(sample.rows) / max_k * parameters.min_relative_sampled_rows,
    )
    is_undersampled = any(
        (sum_by_label(labels, sample.duplicate_counts, len(sizes)) < sizes.clip(max=min_rows)).any()
        for labels, sizes in zip(labelings, stratifier.cluster_sizes, strict=True)
    )
    if is_undersampled:
        row_count = int(stats_by_fit[0].sizes.sum())
        size = SampleSize(max_k, tuning)
        sample = yield from draw_sample(
            size, seed + 1, row_count, stratifier, sample.bucket_duplicate_counts
        )
        labelings = stratifier.predict_labelings(sample.rows)
    return (
        yield from compute_silhouettes(
            sample.rows, sample.duplicate_counts, measure, labelings, tuning
        )
    )


def compute_silhouettes(
    rows: Block,
    duplicate_counts: Floats,
    measure: DistanceMeasure,
    labelings: Sequence[Ints],
    tuning: Tuning | None = None,
) -> Coroutine[list[Silhouette]]:
    """Compute the silhouette of each of `labelings` of the sampled `rows`, sharing the distances.

    `duplicate_counts` is how often each row occurs in the input. The result is exact if `rows`
    are few and are the whole input. This requests tasks, but no pass.
    """
    parameters = (tuning or Tuning()).get(SilhouetteTuning)
    nnz_per_row = compute_nnz_per_row(rows.values)
    is_whole_input = np.array_equal(rows.sampling_weights, duplicate_counts)
    is_exact = is_whole_input and len(rows) <= parameters.max_exact_rows
    cluster_sizes = [np.bincount(labels, rows.sampling_weights) for labels in labelings]
    importances = _compute_sampling_importances(labelings, cluster_sizes)
    # The only feature of this block is the index into `rows`, so sampling it copies no values.
    index_block = Block(np.arange(len(rows))[:, None], importances, rows.sampling_weights)
    scored = index_block
    references = index_block
    if not is_exact:
        rng = np.random.default_rng(0)
        scored = draw_priority_sample(index_block, parameters.scored_row_count, rng)
        reference_count = _compute_reference_count(labelings, nnz_per_row, parameters)
        references = draw_priority_sample(index_block, reference_count, rng)
    total_ns = estimate_silhouette_ns(len(scored) * len(references), nnz_per_row, len(labelings))
    task_count = int(np.clip(total_ns / parameters.task_ns, 1, parameters.max_task_count))
    tasks = [
        partial(_score_rows, rows, duplicate_counts, measure, labelings, indices, references)
        for indices in np.array_split(scored.values[:, 0], task_count)
    ]
    scores_by_task = yield from submit_tasks(tasks, total_ns / task_count)
    fractions = scored.sampling_weights / scored.sampling_weights.sum()
    silhouettes = []
    for labels, row_scores in zip(labelings, np.hstack(scores_by_task), strict=True):
        if not 1 < len(np.unique(labels)) < rows.sampling_weights.sum():
            silhouettes.append(Silhouette(None, None))
            continue
        mean = float(fractions @ row_scores)
        error = 0.0 if is_exact else float(np.linalg.norm(fractions * (row_scores - mean)))
        silhouettes.append(Silhouette(mean, error))
    return silhouettes


def _compute_sampling_importances(
    labelings: Sequence[Ints], cluster_sizes: Sequence[Ints | Floats]
) -> Floats:
    """Return each row's sampling importance: half uniform over rows, half uniform over clusters.

    A row's score depends on the nearest other cluster, however small, so none may be missed.
    `cluster_sizes` has the sizes of the clusters of each of `labelings`.
    """
    per_cluster_importances = [
        1 / (np.count_nonzero(sizes) * sizes[labels])
        for labels, sizes in zip(labelings, cluster_sizes, strict=True)
    ]
    return np.asarray(1 / cluster_sizes[0].sum() + np.max(per_cluster_importances, axis=0))


@dataclass(frozen=True)
class _ClusterStratifier:
    """The importance function of a sample that covers every cluster of all `assigners`."""

    assigners: Sequence[Assigner]
    cluster_sizes: Sequence[Ints]

    def predict_labelings(self, block: Block) -> list[Ints]:
        """Return the labels of the rows of `block` under each assigner."""
        return [assigner.assign_block(block)[0] for assigner in self.assigners]

    def __call__(self, block: Block) -> Floats:
        return _compute_sampling_importances(self.predict_labelings(block), self.cluster_sizes)


def _compute_reference_count(
    labelings: Sequence[Ints], nnz_per_row: float, parameters: SilhouetteTuning
) -> int:
    """Return the number of reference rows that each scored row is compared with."""
    ns_per_scored_row = parameters.budget_ns / parameters.scored_row_count
    affordable_count = ns_per_scored_row / (nnz_per_row + _DISTANCE_OVERHEAD_NS)
    max_k = max(int(labels.max()) + 1 for labels in labelings)
    min_count = max(
        parameters.min_reference_rows, parameters.min_reference_rows_per_cluster * max_k
    )
    return int(max(affordable_count, min_count))


def _score_rows(
    rows: Block,
    duplicate_counts: Floats,
    measure: DistanceMeasure,
    labelings: Sequence[Ints],
    scored_indices: Ints,
    references: Block,
) -> Floats:
    """Return the silhouettes of the `rows` at `scored_indices`, of shape (labelings, scored rows).

    The only feature of `references` is the index into `rows` of each reference row.
    """
    reference_indices = references.values[:, 0]
    reference_values = rows.values[reference_indices]
    measure_references = _create_distance_function(measure, reference_values)
    weights = references.sampling_weights
    memberships = []
    cluster_sizes = []
    for labels in labelings:
        k = int(labels.max()) + 1
        coordinates = (labels[reference_indices], np.arange(len(weights)))
        memberships.append(scipy.sparse.csc_array((weights, coordinates), (k, len(weights))))
        cluster_sizes.append(sum_by_label(labels[reference_indices], weights, k))
    # A row is not compared with itself, nor with the unsampled rows that it represents, but it is
    # compared with its duplicates.
    self_weights = np.zeros(len(rows))
    self_weights[reference_indices] = weights / duplicate_counts[reference_indices]
    scores = np.zeros((len(labelings), len(scored_indices)))
    chunk_size = min(_MAX_CHUNK_ROWS, _MAX_CHUNK_ELEMENTS // rows.values.shape[1])

    def score_range(start: int, stop: int) -> None:
        """Fill the columns of `scores` from `start` to `stop`."""
        for chunk in generate_slices(start, stop, chunk_size):
            indices = scored_indices[chunk]
            distances = measure.to_distances(measure_references(to_dense(rows.values[indices])))
            for fit, labels in enumerate(labelings):
                distance_sums = memberships[fit] @ distances
                scores[fit, chunk] = _compute_coefficients(
                    distance_sums, cluster_sizes[fit], labels[indices], self_weights[indices]
                )

    parallel_for(score_range, len(scored_indices), len(scored_indices) * reference_values.size)
    return scores


def _create_distance_function(
    measure: DistanceMeasure, references: Matrix
) -> Callable[[Floats], Floats]:
    """Return a function of points that gives the reduced distances, shape (references, points)."""
    is_high_dimensional = not is_sparse(references) and references.shape[1] >= _MIN_PRODUCT_FEATURES
    if not (measure.is_squared_euclidean and is_high_dimensional):
        return lambda points: measure.compute_reduced_distances(references, ReferencePoints(points))
    # The products lose less precision near the origin. A median ignores distant outliers.
    origin = np.median(references[:_MAX_CHUNK_ROWS].astype(np.float64), axis=0)
    centered_references = references - origin
    reference_norms = compute_squared_norms(centered_references)[:, None]

    def compute_by_products(points: Floats) -> Floats:
        """Return squared Euclidean distances from a matrix product, as scikit-learn does."""
        centered_points = points - origin
        squared_distances: Floats = centered_references @ (-2 * centered_points.T)
        squared_distances += reference_norms
        squared_distances += compute_squared_norms(centered_points)
        squared_distances[squared_distances <= ROUNDING_TOLERANCE * reference_norms] = 0
        return squared_distances

    return compute_by_products


def _compute_coefficients(
    distance_sums: Floats, cluster_sizes: Floats, labels: Ints, self_weights: Floats
) -> Floats:
    """Return each row's silhouette coefficient, which is 0 if it is alone in its cluster.

    `distance_sums` has the shape (k, rows): a row's total distance to the rows of each cluster.
    `self_weights` is the part of its cluster's size that each row itself accounts for.
    """
    assigned = (labels, np.arange(len(labels)))
    other_member_counts = cluster_sizes[labels] - self_weights
    sizes = cluster_sizes[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        intra_cluster = distance_sums[assigned] / other_member_counts
        mean_distances = np.where(sizes > 0, distance_sums / sizes, np.inf)
        mean_distances[assigned] = np.inf
        inter_cluster = mean_distances.min(axis=0)
        coefficients = (inter_cluster - intra_cluster) / np.maximum(intra_cluster, inter_cluster)
    is_defined = (other_member_counts > COMPARISON_TOLERANCE) & np.isfinite(coefficients)
    return np.where(is_defined, coefficients, 0.0)
