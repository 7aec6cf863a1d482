"""FasterPAM (Schubert and Rousseeuw, 2021) on a table of distances that fits in memory.

Each row caches its nearest and second-nearest medoid, and each medoid its removal loss. One scan of
the rows then finds the best medoid to swap for a candidate, and the first improving swap is made
eagerly. Beyond the paper, only candidates near a change are scanned again, and an iterated local
search escapes from local minima.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkkm.core.cost_model import estimate_swap_evaluation_ns, estimate_swap_ns
from sparkkm.core.kernels.arrays import Bools, Float32Array, Floats, Ints
from sparkkm.core.kernels.compiled import kernel
from sparkkm.core.local_search.iterated import run_iterated_local_search
from sparkkm.core.tolerances import COMPARISON_TOLERANCE, ROUNDING_TOLERANCE

# A trial must lower the cost by this fraction, which exceeds the rounding of float32 distances.
_TRIAL_TOLERANCE = 1e-6
# Keeps the distance to an absent medoid positive if all distances are 0.
_MIN_ABSENT_DISTANCE = 1e-30


@dataclass(frozen=True)
class PerturbationTuning:
    """How a trial of the iterated search perturbs the medoids."""

    # A perturbation forces up to this many neighboring swaps.
    max_forced_swaps: int = 3
    # The probability that a forced swap removes a distant medoid instead of a neighboring one.
    distant_removal_probability: float = 0.25
    # The distant medoid is the one with the least removal loss among this many random medoids.
    removal_tournament_size: int = 4


class _PamState(NamedTuple):
    """The arrays of a search. A medoid index counts from 0 to k; candidate i is also row i."""

    # Shape (candidates, rows).
    distances: Float32Array
    # Shape (rows,).
    weights: Floats
    # Shape (k,): the candidate that each medoid is.
    medoids: Ints
    # Shape (rows, k).
    medoid_distances: Float32Array
    # Shape (2, rows): the index of each row's nearest and second-nearest medoid.
    nearest_medoids: Ints
    # Shape (2, rows): the distances to those.
    nearest_distances: Float32Array
    # Shape (k,): the increase in cost if a medoid were removed without a replacement.
    removal_losses: Floats
    # Shape (candidates,): whether a nearby change may have made the candidate's swaps improving.
    is_pending: Bools
    # The first this many medoids are never swapped.
    fixed_count: int
    # Exceeds every distance. It is the distance to the second-nearest medoid if k is 1.
    absent_distance: float


class _Trial(NamedTuple):
    """The outcome of a trial. The medoids themselves stay in the `_PamState`."""

    cost: float


class FasterPam:
    """A swap search that modifies `medoids` in place.

    Attributes:
        cost: The total weighted distance of the rows to their nearest medoids.
        spent_ns: The estimated CPU time so far.
    """

    def __init__(
        self, distances: Float32Array, weights: Floats, medoids: Ints, fixed_count: int
    ) -> None:
        """Assign the rows to the initial `medoids`, which are candidate indices.

        `distances` has the shape (candidates, rows), and the candidates are the first rows. The
        first `fixed_count` medoids are never swapped.
        """
        candidate_count, row_count = distances.shape
        self._state = _PamState(
            distances=distances,
            weights=weights,
            medoids=medoids.copy(),
            medoid_distances=np.ascontiguousarray(distances[medoids].T),
            nearest_medoids=np.zeros((2, row_count), np.int64),
            nearest_distances=np.zeros((2, row_count), np.float32),
            removal_losses=np.zeros(len(medoids)),
            is_pending=np.ones(candidate_count, bool),
            fixed_count=fixed_count,
            absent_distance=2 * float(distances.max()) + _MIN_ABSENT_DISTANCE,
        )
        # The cost of each local minimum that a trial reached, with the hash of its medoids.
        self._known_minima: dict[float, int] = {}
        self.spent_ns = 0
        self.cost = _apply_swap(self._state, 0, medoids[0], True)

    @property
    def medoids(self) -> Ints:
        """The candidate index of each medoid."""
        return self._state.medoids

    def run_swaps(self) -> None:
        """Make improving swaps until no single swap lowers the cost."""
        previous_cost = np.inf
        while self.cost < previous_cost:
            previous_cost = self.cost
            self._state.is_pending[:] = True
            self._swap_pending_candidates(0)

    def run_iterated_search(
        self,
        rng: np.random.Generator,
        budget_ns: float,
        max_no_improvement: int,
        tuning: PerturbationTuning,
    ) -> None:
        """Run perturbation trials, and end at a local minimum that is no worse than the start.

        The search ends after `budget_ns`, or `max_no_improvement` consecutive failed trials.
        """
        deadline_ns = self.spent_ns + budget_ns
        if self._state.fixed_count < len(self.medoids):
            run_iterated_local_search(
                _Trial(self.cost),
                run_trial=lambda _best, _batch_size: self._run_trial(rng, tuning),
                has_budget=lambda: self.spent_ns < deadline_ns,
                max_no_improvement=max_no_improvement,
                tolerance=_TRIAL_TOLERANCE,
            )
        self.run_swaps()

    def _run_trial(self, rng: np.random.Generator, tuning: PerturbationTuning) -> _Trial:
        """Perturb the medoids, and make improving swaps. Undo it all if the cost has risen."""
        state = self._state
        previous_medoids = state.medoids.copy()
        previous_cost = self.cost
        self._known_minima[self.cost] = self._hash_medoids()
        self._perturb_medoids(rng, tuning)
        self._swap_pending_candidates(int(rng.integers(len(state.is_pending))))
        self._known_minima[self.cost] = self._hash_medoids()
        trial = _Trial(self.cost)
        if trial.cost > previous_cost:
            for medoid_index in np.flatnonzero(state.medoids != previous_medoids).tolist():
                self._swap_medoid(medoid_index, previous_medoids[medoid_index])
            state.is_pending[:] = False
        return trial

    def _perturb_medoids(self, rng: np.random.Generator, tuning: PerturbationTuning) -> None:
        """Force a few random swaps, each with a candidate near the preceding change."""
        state = self._state
        candidate = int(rng.integers(len(state.is_pending)))
        for _ in range(rng.integers(1, tuning.max_forced_swaps + 1)):
            medoid_index = state.nearest_medoids[rng.integers(2), candidate]
            if (
                medoid_index < state.fixed_count
                or rng.random() < tuning.distant_removal_probability
            ):
                drawn = rng.integers(
                    state.fixed_count, len(state.medoids), tuning.removal_tournament_size
                )
                medoid_index = int(drawn[state.removal_losses[drawn].argmin()])
            self._swap_medoid(medoid_index, candidate)
            pending = np.flatnonzero(state.is_pending)
            if len(pending):
                candidate = int(pending[rng.integers(len(pending))])

    def _swap_pending_candidates(self, candidate: int) -> None:
        """Make improving swaps eagerly, cycling from `candidate`, until none is left to try."""
        state = self._state
        row_count = len(state.weights)
        k = len(state.medoids)
        while True:
            min_gain = COMPARISON_TOLERANCE * self.cost
            medoid_index, candidate, scan_count = _find_best_swap(state, candidate, min_gain)
            self.spent_ns += estimate_swap_evaluation_ns(scan_count, row_count, k)
            if medoid_index < 0:
                return
            previous_cost = self.cost
            self._swap_medoid(medoid_index, candidate)
            # Without a gain, the swap was due to a rounding error, as the next would be.
            if self.cost >= previous_cost or self._is_at_known_minimum():
                state.is_pending[:] = False

    def _is_at_known_minimum(self) -> bool:
        """Return whether an earlier descent ended at these medoids, as most trials do."""
        known_hash = self._known_minima.get(self.cost)
        return known_hash is not None and known_hash == self._hash_medoids()

    def _hash_medoids(self) -> int:
        return hash(frozenset(self.medoids.tolist()))

    def _swap_medoid(self, medoid_index: int, candidate: int) -> None:
        self.cost = _apply_swap(self._state, medoid_index, candidate, False)
        self.spent_ns += estimate_swap_ns(len(self._state.weights))


@kernel
def _find_best_swap(
    state: _PamState, first_candidate: int, min_gain: float
) -> tuple[int, int, int]:
    """Find the first pending candidate whose best swap gains more than `min_gain`.

    The scan cycles from `first_candidate`. A swap's change in cost is the medoid's removal loss,
    corrected for the rows that the candidate takes over, plus a term that all medoids share.

    Returns:
        The medoid index (-1 if there is no such swap), the candidate, and the number of candidates
        that were scanned.
    """
    distances = state.distances
    weights = state.weights
    nearest_medoids = state.nearest_medoids
    nearest_distances = state.nearest_distances
    removal_losses = state.removal_losses
    is_pending = state.is_pending
    deltas = np.empty(len(removal_losses))
    scan_count = 0
    for offset in range(len(is_pending)):
        candidate = (first_candidate + offset) % len(is_pending)
        if not is_pending[candidate]:
            continue
        is_pending[candidate] = False
        scan_count += 1
        for index in range(len(deltas)):
            deltas[index] = removal_losses[index]
        shared_delta = 0.0
        for row in range(len(weights)):
            if distances[candidate, row] < nearest_distances[1, row]:
                distance = np.float64(distances[candidate, row])
                nearest = np.float64(nearest_distances[0, row])
                shared_delta += weights[row] * min(distance - nearest, 0.0)
                correction = max(distance, nearest) - nearest_distances[1, row]
                deltas[nearest_medoids[0, row]] += weights[row] * correction
        best_index = -1
        best_delta = -shared_delta - min_gain
        for index in range(state.fixed_count, len(deltas)):
            if deltas[index] + ROUNDING_TOLERANCE * removal_losses[index] < best_delta:
                best_index = index
                best_delta = deltas[index]
        if best_index >= 0:
            return best_index, candidate, scan_count
    return -1, 0, scan_count


@kernel
def _apply_swap(state: _PamState, medoid_index: int, candidate: int, reassign_all: bool) -> float:
    """Make `candidate` the medoid at `medoid_index`, and return the new cost.

    This updates the cost of removing each medoid. It also recomputes the two nearest medoids of
    each row for which the old or the new medoid is one of them (or of all rows, with
    `reassign_all`), and marks those rows to be evaluated as candidates again.
    """
    distances = state.distances
    weights = state.weights
    medoid_distances = state.medoid_distances
    nearest_medoids = state.nearest_medoids
    nearest_distances = state.nearest_distances
    removal_losses = state.removal_losses
    is_pending = state.is_pending
    state.medoids[medoid_index] = candidate
    for index in range(len(removal_losses)):
        removal_losses[index] = 0.0
    cost = 0.0
    for row in range(len(weights)):
        medoid_distances[row, medoid_index] = distances[candidate, row]
        if (
            reassign_all
            or medoid_index in (nearest_medoids[0, row], nearest_medoids[1, row])
            or medoid_distances[row, medoid_index] < nearest_distances[1, row]
        ):
            nearest = second = np.float32(state.absent_distance)
            nearest_index = second_index = 0
            for index in range(len(removal_losses)):
                distance = medoid_distances[row, index]
                if distance < nearest:
                    second = nearest
                    second_index = nearest_index
                    nearest = distance
                    nearest_index = index
                elif distance < second:
                    second = distance
                    second_index = index
            nearest_distances[0, row] = nearest
            nearest_distances[1, row] = second
            nearest_medoids[0, row] = nearest_index
            nearest_medoids[1, row] = second_index
            if row < len(is_pending):
                is_pending[row] = True
        cost += weights[row] * nearest_distances[0, row]
        margin = np.float64(nearest_distances[1, row]) - nearest_distances[0, row]
        removal_losses[nearest_medoids[0, row]] += weights[row] * margin
    return cost
