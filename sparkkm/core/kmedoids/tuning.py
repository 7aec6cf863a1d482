"""Tuning parameters and memory limits of k-medoids."""

from dataclasses import dataclass

from sparkkm.core.config import FitConfig
from sparkkm.core.cost_model import SECOND

# One task holds at most this many swap deltas, medoids x candidates (256 MB).
MAX_SWAP_DELTA_ELEMENTS = 2**24


@dataclass(frozen=True)
class KMedoidsTuning:
    """Parameters of k-medoids, on the sample and on all rows."""

    # Up to this many distinct rows, all are candidates, in one distance matrix (150 MB).
    max_matrix_rows: int = 6144
    # Up to this many rows of `candidateCol` all enter that matrix.
    max_matrix_candidates: int = 2500
    # For perturbing the medoids, if the sample holds all rows.
    search_budget_ns: float = 3 * SECOND
    # Otherwise the budget is this many times smaller, since the passes find better candidates.
    sampled_budget_divisor: int = 10
    # The fraction of the budget for each k of a sweep, which only has to rank them.
    sweep_budget_fraction: float = 0.25
    # The iterated search stops after this many failed trials for each medoid but one.
    trials_per_medoid: int = 10

    # A larger sample is searched on a subsample, which gets this fraction of the budget.
    subsample_budget_fraction: float = 1 / 4
    # The number of rounds on a shortlist that follow the search on the subsample.
    shortlist_rounds: int = 2
    # The fraction of the budget for each of those rounds.
    shortlist_budget_fraction: float = 3 / 8
    # The subsample has at least this many rows, in total and for each medoid.
    min_subsample_rows: int = 2048
    subsample_rows_per_medoid: int = 8
    # The shortlist has at least this many rows, in total and for each medoid.
    min_shortlist_rows: int = 800
    shortlist_rows_per_medoid: int = 2
    # It is chosen on a batch of about this many values, within these numbers of rows.
    batch_elements: int = 40_000
    batch_row_range: tuple[int, int] = (256, 2048)

    # Up to this many features some row is close to any point, so medoids are relaxed to medians.
    max_relaxation_features: int = 8
    # That relaxation ends after this time, or this many steps.
    relaxation_budget_ns: float = 0.6 * SECOND
    max_relaxation_steps: int = 200

    # For evaluating swaps in one pass: about as long as reading the rows takes.
    swap_pass_budget_ns: float = 8 * SECOND
    # The number of candidates that follows from that budget is clipped to this range.
    pass_candidate_range: tuple[int, int] = (128, 2048)
    # The minimum number of candidates for each medoid, which takes priority over that range.
    pass_candidates_per_medoid: int = 8
    # After two rounds, swaps must promise this fraction of the cost to be worth two more passes.
    swap_cost_tolerance: float = 5e-4


def scale_tolerance(tolerance: float, effort: float) -> float:
    """Return `tolerance` / `effort`, but at most 1: a fraction of the cost that no gain exceeds."""
    return tolerance / max(effort, tolerance) if tolerance else 0.0


def get_update_cost_tol(config: FitConfig) -> float:
    """Return the costTol of an update that takes two passes: the Param, or that of a swap round.

    Trimmed and constrained fits use it, whether their centers are means or medoids.
    """
    return config.get_cost_tol(default=config.tuning.get(KMedoidsTuning).swap_cost_tolerance)
