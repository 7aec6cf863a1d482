"""Cluster-wise bootstrap stability (Hennig, 2007), as in `clusterboot` of R's fpc package.

A cluster's stability is its greatest Jaccard index with any cluster of a refit, averaged over
bootstrap resamples. A resample has a few thousand rows, however many the input has.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sparkkm.core.bisecting.fit import BisectingAlgorithm
from sparkkm.core.config import FitConfig
from sparkkm.core.constraints.api import cluster_bootstrap_sample
from sparkkm.core.cost_model import SECOND, estimate_bootstrap_fit_ns
from sparkkm.core.data.sampling import Sample
from sparkkm.core.engine.coroutines import Coroutine, run_concurrently, run_locally, submit_tasks
from sparkkm.core.fit_context import FitContext
from sparkkm.core.kernels.arrays import Floats, Ints, compute_nnz_per_row, sum_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.hashing import to_unsigned_seed
from sparkkm.core.kernels.threads import use_driver_threads
from sparkkm.core.model_state import ModelState
from sparkkm.core.training import ALGORITHMS


@dataclass(frozen=True)
class StabilityTuning:
    """Parameters of the bootstrap."""

    # The number of resamples, each of which is clustered once.
    resample_count: int = 20
    # A resample has this many rows, or half as many for k-medoids.
    resample_rows: int = 3000
    # A resample has at least this many rows for each cluster, if the input has them.
    min_rows_per_cluster: int = 20
    # Stability is not computed if one refit would take longer than this.
    max_refit_ns: float = 0.5 * SECOND
    # Each refit gets this fraction of the default budget of a search.
    search_budget_fraction: float = 0.04
    # Bisecting and k-medoids refit with this fraction of the fit's effort. Unlike k-means, they
    # would otherwise spend many times as long on the resamples as on a small input itself.
    effort_fraction: float = 0.25
    # The budget for enforcing size or capacity constraints on one resample.
    constraint_budget_ns: float = 0.125 * SECOND


def compute_stability(state: ModelState, config: FitConfig, sample: Sample) -> Floats:
    """Return the stability of each cluster of `state`, from 0 to 1, using resamples of `sample`.

    The result is NaN if refits cannot reproduce the model's Params, or would take too long.
    """
    tuning = config.tuning.get(StabilityTuning)
    k = len(state.cluster_ids)
    rows = sample.rows.take(state.objective.find_inliers(sample.rows))
    preferred_size = tuning.resample_rows / 2 if state.has_medoids else tuning.resample_rows
    preferred_size = max(preferred_size, tuning.min_rows_per_cluster * k)
    resample_size = int(min(rows.sampling_weights.sum(), preferred_size))
    refit_ns = estimate_bootstrap_fit_ns(resample_size, compute_nnz_per_row(rows.values), k)
    if refit_ns > tuning.max_refit_ns or not _can_refit(state, config, rows):
        return np.full(k, np.nan)

    refit_tuning = config.tuning
    if config.algorithm != "kmeans":
        refit_tuning = replace(refit_tuning, effort=tuning.effort_fraction * refit_tuning.effort)
    rng = np.random.default_rng(to_unsigned_seed(config.seed))
    refits = []
    for seed in range(tuning.resample_count):
        resample = _draw_resample(rows, resample_size, rng)
        if resample.weights.any():
            context = FitContext.from_rows(resample, sample, state.pipeline, k, seed, refit_tuning)
            refits.append(_score_resample(state, config.reset_initialization(), context))
    with use_driver_threads():
        scores = np.array(run_locally(run_concurrently(refits))).reshape(-1, k)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(scores, axis=0) / (~np.isnan(scores)).sum(axis=0))


def _can_refit(state: ModelState, config: FitConfig, rows: Block) -> bool:
    """Return whether resamples of `rows` can be clustered as the model was.

    They cannot under a distance table, with restricted medoids, or if `rows` lack constraint
    attributes.
    """
    if config.kmedoids.fixed_ids or config.input.candidate_col or config.kmedoids.max_distance:
        return False
    if state.locations is not None:
        return False
    if state.constraints and (state.has_medoids or rows.attributes is None):
        return False
    return bool(rows.weights.any())


def _draw_resample(rows: Block, size: int, rng: np.random.Generator) -> Block:
    """Draw `size` of `rows` with replacement, with their counts as sampling weights."""
    probabilities = rows.sampling_weights / rows.sampling_weights.sum()
    counts = rng.multinomial(size, probabilities).astype(np.float64)
    return replace(rows, sampling_weights=counts).take(counts > 0)


def _score_resample(state: ModelState, config: FitConfig, context: FitContext) -> Coroutine[Floats]:
    """Cluster `context.sample`, and return each model cluster's best Jaccard index with the result.

    It is NaN for a cluster that has no row in the resample.
    """
    rows = context.sample.rows
    k = context.k
    refit_labels = yield from _refit_resample(state, config, context)
    model_labels, _ = state.assigner.assign_block(rows)
    pair_labels = model_labels * k + refit_labels
    intersections = sum_by_label(pair_labels, rows.sampling_weights, k * k).reshape(k, k)
    sizes = intersections.sum(axis=1, keepdims=True)
    unions = sizes + intersections.sum(axis=0) - intersections
    jaccard_indices = intersections / np.maximum(unions, 1)
    return np.where(sizes[:, 0] > 0, jaccard_indices.max(axis=1), np.nan)


def _refit_resample(state: ModelState, config: FitConfig, context: FitContext) -> Coroutine[Ints]:
    """Cluster `context.sample` with a short search, and return the label of each of its rows."""
    tuning = config.tuning.get(StabilityTuning)
    algorithm = ALGORITHMS[config.algorithm].from_context(context, config)
    values = context.sample.rows.values
    if isinstance(algorithm, BisectingAlgorithm):
        tree = yield from algorithm.grow_sample_tree(context.k)
        return tree.assign_rows(values)[0]
    centers = yield from algorithm.search_centers(context.k, tuning.search_budget_fraction)
    if not state.constraints or len(centers) != context.k:
        return context.create_assigner(centers).predict_labels(values)
    budget_ns = tuning.constraint_budget_ns
    task = partial(
        cluster_bootstrap_sample,
        state.constraints,
        state.stats,
        config,
        context,
        centers,
        budget_ns,
    )
    [labels] = yield from submit_tasks([task], 0)
    return labels
