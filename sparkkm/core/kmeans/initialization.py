"""The initial centers of k-means, from `initMode` or `initialCenters`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from sparkkm.core.bisecting.growth import grow_tree
from sparkkm.core.bisecting.splitting import LeafSplitter
from sparkkm.core.engine.coroutines import run_locally
from sparkkm.core.kernels.arrays import Floats, sum_by_label, to_dense
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.random_sampling import sample_indices
from sparkkm.core.kmeans.search_plan import SearchPlan
from sparkkm.core.local_search.descent import LocalSearch, derive_seed
from sparkkm.core.local_search.kmeans_plus_plus import select_kmeans_plus_plus
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.errors import InputError

# Returns initial centers for the rows of a search. It must be picklable, since it runs in tasks.
Initializer: TypeAlias = Callable[[SearchPlan], Floats]


@dataclass(frozen=True)
class FixedInitializer:
    """An `Initializer` that always returns `centers`."""

    centers: Floats

    def __call__(self, plan: SearchPlan) -> Floats:
        """Return `centers`, whatever the rows of `plan` are."""
        return self.centers


def initialize_centers(plan: SearchPlan, init_mode: str, init_steps: int) -> Floats:
    """Return up to k initial centers for the rows of `plan`, by the method `init_mode`.

    "auto" returns one center, whose cluster a search splits repeatedly. `init_steps` is the number
    of rounds of "k-means||". If there are at most k rows, each becomes a center.
    """
    k = plan.k
    rows = plan.dataset.rows
    if len(rows) <= k or init_mode == "auto":
        row_count = len(rows) if len(rows) <= k else 1
        return np.array(to_dense(rows.values[:row_count]), np.float64)
    local_search = LocalSearch(plan.dataset, derive_seed(plan.seed, 1))
    rng = local_search.rng
    if init_mode == "random":
        return local_search.get_points(sample_indices(rng, rows.weights, k))
    if init_mode == "bounding-box":
        return _initialize_in_bounding_box(local_search, k)
    if init_mode == "k-means||":
        return _initialize_kmeans_parallel(local_search, k, init_steps)
    if init_mode == "k-means++":
        return local_search.get_points(select_kmeans_plus_plus(rows, local_search.measure, k, rng))
    return _initialize_by_bisecting(local_search, k)


def transform_initial_centers(
    pipeline: FeaturePipeline, initial_centers: list[list[float]]
) -> Floats:
    """Convert the `initialCenters` Param from original to transformed features.

    Raises:
        InputError: If their feature count is wrong, or the distance is undefined for one of them.
    """
    centers = np.array(initial_centers)
    feature_count = pipeline.schema.feature_count
    if centers.shape[1] != feature_count:
        raise InputError(
            f"initialCenters have {centers.shape[1]} features, but the rows have {feature_count}."
        )
    input_spec = pipeline.measure.input_spec
    is_undefined = input_spec.find_undefined_rows(centers)
    if is_undefined is not None and is_undefined.any() and pipeline.scaler is None:
        raise InputError(
            f"Center {is_undefined.argmax()} of initialCenters {input_spec.undefined_reason}."
        )
    return pipeline.transform_points(centers)


def _initialize_kmeans_parallel(search: LocalSearch, k: int, round_count: int) -> Floats:
    """Run k-means|| (Bahmani et al., 2012): draw 2k candidates a round, then k-means++ on them."""
    rows = search.rows
    candidates = sample_indices(search.rng, rows.weights, 1)
    state = search.assign_rows(search.get_points(candidates))
    for _ in range(round_count):
        drawn = sample_indices(search.rng, rows.weights * state.reduced_distances, 2 * k)
        candidates = np.union1d(candidates, drawn)
        state = search.assign_rows(search.get_points(candidates))
    cluster_weights = sum_by_label(state.labels, rows.weights, len(candidates))
    weighted_candidates = Block.from_values(rows.values[candidates], cluster_weights)
    selected = select_kmeans_plus_plus(weighted_candidates, search.measure, k, search.rng)
    return search.get_points(candidates[selected])


def _initialize_in_bounding_box(search: LocalSearch, k: int) -> Floats:
    """Draw `k` points uniformly within the range of each feature."""
    minimums = to_dense(search.rows.values.min(axis=0)).ravel()
    maximums = to_dense(search.rows.values.max(axis=0)).ravel()
    points = search.rng.uniform(minimums, maximums, (k, len(minimums)))
    # The round trip projects the points onto the sphere, for a measure that has one.
    centers: Floats = search.measure.embed_rows(search.measure.restore_points(points))
    return centers


def _initialize_by_bisecting(search: LocalSearch, k: int) -> Floats:
    """Return the leaf centers of a bisecting k-means tree with up to `k` leaves."""
    splitter = LeafSplitter.from_dataset(search.dataset, "best-gain", min_divisible_size=0)
    tree = run_locally(grow_tree(splitter, k, int(search.rng.integers(2**63))))
    return tree.centers[tree.leaves]
