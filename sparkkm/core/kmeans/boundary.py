"""Several Lloyd steps for each pass, computed on the rows near cluster boundaries.

Only those rows can change cluster, so the driver iterates on them and keeps the labels of the rest.
That is exactly Lloyd's algorithm while the centers have moved less than the margin of any other
row. Beyond that point it still lowers the cost.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sparkkm.core.cost_model import SECOND, estimate_boundary_step_ns
from sparkkm.core.distances.measures import CentroidMeasure
from sparkkm.core.engine.coroutines import Coroutine, submit_tasks
from sparkkm.core.fit_context import FitContext, LocalDataset
from sparkkm.core.kernels.arrays import Floats, compute_nnz_per_row, sum_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.center_updaters import MeanUpdater
from sparkkm.core.kmeans.aggregator import BoundaryRequest
from sparkkm.core.kmeans.update import CenterUpdate, LloydPass, compute_center_shifts
from sparkkm.core.tolerances import COMPARISON_TOLERANCE


@dataclass(frozen=True)
class BoundaryTuning:
    """How many boundary rows a pass collects, and how many steps are run on them."""

    # The values that the driver takes from one pass: 32 MB.
    max_elements: int = 2**22
    # Each row counts for this many values besides its features.
    overhead_elements_per_row: int = 16
    # The sampled rows from which the distribution of margins is estimated.
    margin_sample_rows: int = 4096
    # The margin aims at this fraction of the allowed rows, since it is only an estimate.
    fill_fraction: float = 0.9
    # Boundary rows are not collected if fewer than about this many fit for each center.
    min_rows_per_center: int = 8
    # Exact steps need a margin of this many times the last shift of a center.
    min_margin_per_shift: float = 4
    # Approximate steps gain little after the maximum, and should take less time than the pass did.
    min_steps: int = 3
    max_steps: int = 30
    budget_ns: float = 0.5 * SECOND
    # An approximate step moves this many times as far as to the mean. From 2 on it would diverge.
    relaxation_factor: float = 1.8


def create_boundary_request(
    context: FitContext, centers: Floats, concurrent_run_count: int
) -> BoundaryRequest:
    """Request as many rows near the cluster boundaries of `centers` as should fit on the driver.

    Rows are selected by margin: the distance to the second-nearest center minus that to the
    nearest. The sample gives the estimate. `concurrent_run_count` fits share the driver's memory.
    """
    tuning = context.tuning.get(BoundaryTuning)
    values = context.distinct_rows.values
    elements_per_row = compute_nnz_per_row(values) + tuning.overhead_elements_per_row
    max_rows = int(tuning.max_elements / concurrent_run_count**0.5 / elements_per_row)
    nearest = context.create_assigner(centers).find_nearest_two(values[: tuning.margin_sample_rows])
    distances = context.measure.to_metric_distances(nearest.reduced_distances)
    second_distances = context.measure.to_metric_distances(nearest.second_reduced_distances)
    row_fraction = min(tuning.fill_fraction * max_rows / context.dataset.row_count, 1)
    return BoundaryRequest(max_rows, float(np.quantile(second_distances - distances, row_fraction)))


def compute_step_limit(context: FitContext, last_pass: LloydPass) -> float:
    """Return how many approximate steps on the boundary rows of `last_pass` the budget allows."""
    tuning = context.tuning.get(BoundaryTuning)
    affordable_steps = tuning.budget_ns / _estimate_step_ns(last_pass)
    return min(tuning.max_steps, max(affordable_steps, tuning.min_steps))


def submit_boundary_steps(
    context: FitContext, last_pass: LloydPass, max_steps: float, is_exact: bool
) -> Coroutine[CenterUpdate]:
    """Run up to `max_steps` Lloyd steps on the boundary rows of `last_pass`, in one task.

    If `is_exact`, the steps end before any other row could have changed cluster. Otherwise they
    continue, and are over-relaxed if the centers are means.
    """
    boundary = replace(context.local_dataset, rows=_get_boundary_rows(last_pass))
    task = partial(_run_steps, boundary, last_pass, max_steps, is_exact)
    [update] = yield from submit_tasks([task], max_steps * _estimate_step_ns(last_pass))
    return update


def _get_boundary_rows(last_pass: LloydPass) -> Block:
    assert last_pass.assignment.boundary_rows is not None
    return last_pass.assignment.boundary_rows.get_sorted_rows()[0]


def _estimate_step_ns(last_pass: LloydPass) -> float:
    """Estimate the time of one step on the boundary rows of `last_pass`."""
    rows = _get_boundary_rows(last_pass)
    centers = last_pass.assigner.centers
    nnz_per_row = compute_nnz_per_row(rows.values)
    return estimate_boundary_step_ns(len(rows), nnz_per_row, len(centers), centers.size)


def _run_steps(
    boundary: LocalDataset, last_pass: LloydPass, max_steps: float, is_exact: bool
) -> CenterUpdate:
    """Alternate reassigning the `boundary` rows and updating the sums of all rows."""
    initial_assigner, updater, _, assignment = last_pass
    measure = boundary.measure
    assert isinstance(measure, CentroidMeasure)
    rows = boundary.rows
    # Means move in the same direction for many steps, so over-relaxation converges sooner.
    is_relaxed = not is_exact and isinstance(updater, MeanUpdater)
    relaxation_factor = boundary.tuning.get(BoundaryTuning).relaxation_factor

    assigner = initial_assigner
    labels, initial_distances = assigner.assign_rows(rows.values)
    sums = assignment.sums.copy()
    weights = assignment.stats.weights
    centers, gain = updater.compute_centers(sums, weights)
    step_count = 1
    while step_count < max_steps:
        if is_exact and _exceeds_margin(measure, last_pass, centers):
            break
        next_centers = centers
        if is_relaxed:
            next_centers = assigner.centers + relaxation_factor * (centers - assigner.centers)
        assigner = boundary.create_assigner(next_centers)
        new_labels = assigner.predict_labels(rows.values)
        changed = np.flatnonzero(new_labels != labels)
        moved_rows = rows.take(changed)
        inflow = sum_by_label(new_labels[changed], moved_rows.weights, assigner.k)
        outflow = sum_by_label(labels[changed], moved_rows.weights, assigner.k)
        new_weights = weights + (inflow - outflow)
        if len(changed) == 0 or (new_weights <= COMPARISON_TOLERANCE * weights).any():
            break
        updater.add_rows(sums, labels[changed], moved_rows.values, -moved_rows.weights)
        updater.add_rows(sums, new_labels[changed], moved_rows.values, moved_rows.weights)
        labels = new_labels
        weights = new_weights
        centers, gain = updater.compute_centers(sums, weights)
        step_count += 1

    # `gain` is relative to the initial centers with the new labels, which cost more than the old.
    relabeled_distances = measure.compute_paired_reduced_distances(
        rows.values, initial_assigner.reference_points, labels
    )
    relabeling_cost = float((relabeled_distances - initial_distances) @ rows.weights)
    return CenterUpdate(centers, gain - relabeling_cost, step_count)


def _exceeds_margin(measure: CentroidMeasure, last_pass: LloydPass, centers: Floats) -> bool:
    """Return whether moving to `centers` could reassign a row that is not a boundary row."""
    boundary_rows = last_pass.assignment.boundary_rows
    assert boundary_rows is not None
    reduced_shifts = compute_center_shifts(measure, last_pass.assigner.centers, centers)
    # By the triangle inequality, a margin shrinks by at most the shifts of two centers.
    two_largest_shifts = np.sort(measure.to_metric_distances(reduced_shifts))[-2:]
    return bool(two_largest_shifts.sum() >= -boundary_rows.threshold)
