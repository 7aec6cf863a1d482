"""Moving centers between regions: merging a cheap pair of clusters frees one for a split."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from sparkkm.core.kernels.arrays import Bools, Floats, Ints, generate_slices
from sparkkm.core.kernels.compiled import kernel
from sparkkm.core.kmeans.hartigan.descent import Descent, Solution
from sparkkm.core.kmeans.hartigan.moves import NO_CANDIDATE, apply_swaps
from sparkkm.core.local_search.two_means import sample_row_per_group
from sparkkm.core.tolerances import COMPARISON_TOLERANCE, MIN_DIVISOR

# The size of one tile of the k x k table of merge scores.
_MERGE_TILE_ELEMENTS = 2**19
# A cluster accepts merges in one batch until they have added this fraction to its weight.
_MAX_ABSORBED_FRACTION = 0.3


class Merges(NamedTuple):
    """Each cluster's best partner, its score under `mergeRule`, and the cost of that merge."""

    partners: Ints
    scores: Floats
    costs: Floats


class Relocator:
    """Creates perturbed copies of `solution`, with a mask of the clusters that changed."""

    def __init__(
        self, descent: Descent, solution: Solution, merge_rule: str, rng: np.random.Generator
    ) -> None:
        self.solution = solution
        self._descent = descent
        self._merge_rule = merge_rule
        self._rng = rng
        self._row_costs = descent.rows.weights * solution.squared_distances

    def bisect_clusters(self) -> tuple[Ints, Floats]:
        """Return `Descent.bisect_clusters` from seeds that are drawn as in k-means++."""
        solution = self.solution
        seed_rows = sample_row_per_group(self._rng, solution.labels, solution.k, self._row_costs)
        return self._descent.bisect_clusters(solution, seed_rows)

    def relocate_greedily(
        self, min_merges: int, max_merges: int, max_cost_ratio: float
    ) -> tuple[Solution, Bools]:
        """Split the clusters that gain most, into the empty clusters and then into merged ones.

        Beyond `min_merges`, a merge may cost at most `max_cost_ratio` times what its split gains.
        If `min_merges` is 0 and no move pays, the result is `solution` itself.
        """
        half_labels, gains = self.bisect_clusters()
        _, weights, _, sizes = self.solution.clusters
        new_labels, is_changed, to_split = _plan_splits(gains, _rank_scores(-gains), sizes)
        if max_merges and len(to_split):
            limits = (min_merges, max_merges, float(max_cost_ratio))
            merges = self._merges
            to_merge = _rank_scores(merges.scores)
            _plan_merges(merges, to_merge, weights, gains, to_split, limits, new_labels, is_changed)
        if not (min_merges or np.count_nonzero(is_changed)):
            return self.solution, is_changed
        return self._create_solution(new_labels.take(half_labels), is_changed)

    def draw_swaps(self, count: int, noise: float, double_probability: float) -> Ints:
        """Return `count` random perturbations of one or two swaps each, with shape (count, 2, 3).

        A swap's row is drawn by its cost. Its merge is the best after the scores are multiplied by
        log-normal factors, whose logs have the standard deviation `noise`.
        """
        rng = self._rng
        swaps = np.empty((count, 2, 3), np.int64)
        factors = rng.lognormal(0, noise, (count, 2, self.solution.k))
        swaps[:, :, 0] = (self._merges.scores * factors).argmin(axis=2)
        swaps[:, :, 1] = self._merges.partners[swaps[:, :, 0]]
        total_costs = self._cumulative_row_costs
        swaps[:, :, 2] = total_costs.searchsorted(total_costs[-1] * (1 - rng.random((count, 2))))
        swaps[rng.random(count) >= double_probability, 1, 0] = NO_CANDIDATE
        return swaps

    def relocate_by_swaps(self, swaps: Ints) -> tuple[Solution, Bools]:
        """Apply one perturbation of `draw_swaps`."""
        labels = self.solution.labels.copy()
        is_changed = np.zeros(self.solution.k, bool)
        apply_swaps(labels, swaps, is_changed)
        return self._create_solution(labels, is_changed)

    def _create_solution(self, labels: Ints, is_changed: Bools) -> tuple[Solution, Bools]:
        solution = self.solution.with_labels(labels)
        self._descent.recompute_clusters(solution, is_changed)
        return solution, is_changed

    @cached_property
    def _cumulative_row_costs(self) -> Floats:
        return np.cumsum(self._row_costs)

    @cached_property
    def _merges(self) -> Merges:
        """The best merge of each cluster into a heavier one, or else an infinite score and cost."""
        means, weights, _, sizes = self.solution.clusters
        k = len(weights)
        merges = Merges(np.empty(k, np.int64), np.empty(k), np.empty(k))
        is_scored_by_distance = self._merge_rule == "nearest"
        order = _rank_scores(weights)
        for tile in generate_slices(0, k, _MERGE_TILE_ELEMENTS // k):
            distances = self._descent.compute_mean_distances(means, tile)
            _fill_merges(
                distances, tile.start, order, weights, sizes, is_scored_by_distance, merges
            )
        return merges


def _rank_scores(scores: Floats) -> Ints:
    """Return the indices that sort `scores`. Ties within rounding go to the lower index."""
    return _compute_sort_keys(scores).argsort(kind="stable")  # a sort in a kernel compiles slowly


@kernel
def _fill_merges(
    distances: Floats,
    first_cluster: int,
    order: Ints,
    weights: Floats,
    sizes: Ints,
    is_scored_by_distance: bool,
    merges: Merges,
) -> None:
    """Fill `merges` for the clusters from `first_cluster` on, given their squared `distances`.

    `order` lists all clusters by ascending weight.
    """
    for rank, cluster in enumerate(order):
        if not 0 <= cluster - first_cluster < len(distances):
            continue
        merges.partners[cluster] = 0
        merges.scores[cluster] = merges.costs[cluster] = np.inf
        if sizes[cluster] == 0:
            continue
        for partner in order[rank + 1 :]:
            distance = distances[cluster - first_cluster, partner]
            total_weight = max(weights[cluster] + weights[partner], MIN_DIVISOR)
            cost = distance * (weights[cluster] / total_weight * weights[partner])
            score = distance if is_scored_by_distance else cost
            if score * (1 + COMPARISON_TOLERANCE) < merges.scores[cluster]:
                merges.partners[cluster] = partner
                merges.scores[cluster] = score
                merges.costs[cluster] = cost


@kernel
def _plan_splits(gains: Floats, to_split: Ints, sizes: Ints) -> tuple[Ints, Bools, Ints]:
    """Give the empty clusters to the first of `to_split`, which is sorted by descending `gains`.

    Returns the new label of the rows in each cluster's two parts with shape (k, 2), a mask of the
    changed clusters, and the other clusters whose split would gain, best first.
    """
    k = len(gains)
    gaining_count = 0
    for gain in gains:
        gaining_count += gain > 0
    new_labels = np.empty((k, 2), np.int64)
    for cluster in range(k):
        new_labels[cluster, 0] = new_labels[cluster, 1] = cluster
    is_changed = np.zeros(k, np.bool_)
    split_count = 0
    for cluster in range(k):
        if sizes[cluster] == 0 and split_count < gaining_count:
            new_labels[to_split[split_count], 1] = cluster
            is_changed[cluster] = is_changed[to_split[split_count]] = True
            split_count += 1
    return new_labels, is_changed, to_split[split_count:gaining_count]


@kernel
def _plan_merges(
    merges: Merges,
    to_merge: Ints,
    weights: Floats,
    gains: Floats,
    to_split: Ints,
    limits: tuple[int, int, float],
    new_labels: Ints,
    is_changed: Bools,
) -> None:
    """Add to the results of `_plan_splits` the best merges, each of which frees a center.

    `to_merge` lists the clusters by ascending score in `merges`. `limits` are the last three
    arguments of `Relocator.relocate_greedily`.
    """
    min_merges, max_merges, max_cost_ratio = limits
    # The cost of a merge holds only while its partner's mean has hardly moved.
    absorbed_weights = np.zeros(len(weights))
    merge_count = 0
    position = 0
    for cluster in to_merge:
        partner = merges.partners[cluster]
        is_partner_full = absorbed_weights[partner] > _MAX_ABSORBED_FRACTION * weights[partner]
        if is_changed[cluster] or new_labels[partner, 1] != partner or is_partner_full:
            continue
        while position < len(to_split) and (
            is_changed[to_split[position]] or to_split[position] in (cluster, partner)
        ):
            position += 1
        cost = merges.costs[cluster]
        if position == len(to_split) or merge_count == max_merges or cost == np.inf:
            break
        split_cluster = to_split[position]
        if cost > max_cost_ratio * gains[split_cluster] and merge_count >= min_merges:
            break
        new_labels[cluster, 0] = new_labels[cluster, 1] = partner
        new_labels[split_cluster, 1] = cluster
        is_changed[cluster] = is_changed[partner] = is_changed[split_cluster] = True
        absorbed_weights[partner] += weights[cluster]
        merge_count += 1


@kernel
def _compute_sort_keys(scores: Floats) -> Floats:
    """Return `scores`, each increased by a relative tolerance that grows with its index."""
    keys = np.empty(len(scores))
    for index, score in enumerate(scores):
        keys[index] = score + abs(score) * COMPARISON_TOLERANCE * index if index else score
    return keys
