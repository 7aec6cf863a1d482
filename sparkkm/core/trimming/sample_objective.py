"""The trimmed objective on the sample: thresholds, costs and concentration steps."""

from dataclasses import dataclass

import numpy as np

from sparkkm.core.cluster_stats import Objective
from sparkkm.core.fit_context import FitContext
from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.local_search.center_domains import CenterDomain, LabeledRows
from sparkkm.core.tolerances import COMPARISON_TOLERANCE, MIN_SCALE
from sparkkm.core.trimming.threshold import compute_trim_threshold
from sparkkm.core.trimming.tuning import TrimmingTuning

# The threshold of all rows lies within this many standard errors of that of the sample.
_THRESHOLD_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class SampleObjective:
    """Evaluates centers on the sample of `context`, with `trim_fraction` of its weight trimmed.

    A row costs its distance if `cost_is_distance`, as in k-medoids, and otherwise as in k-means.
    """

    context: FitContext
    trim_fraction: float
    cost_is_distance: bool

    def create_objective(self, centers: Floats, trim_fraction: float | None = None) -> Objective:
        """Return the objective of `centers`, with the threshold that trims the sample.

        `trim_fraction` overrides the attribute of that name.
        """
        fraction = self.trim_fraction if trim_fraction is None else trim_fraction
        _, distances = self._assign_sample(centers)
        threshold = compute_trim_threshold(distances, self.context.distinct_rows.weights, fraction)
        return Objective(self.context.create_assigner(centers), self.cost_is_distance, threshold)

    def compute_cost(self, centers: Floats) -> float:
        """Return the cost of exactly the kept fraction of the weight, for comparing centers.

        Rows at the threshold count only in part, so that ties there do not raise the cost.
        """
        rows = self.context.distinct_rows
        assigner = self.context.create_assigner(centers)
        _, reduced_distances = assigner.assign_rows(rows.values)
        costs = Objective(assigner, self.cost_is_distance).compute_costs(reduced_distances)
        max_cost = compute_trim_threshold(costs, rows.weights, self.trim_fraction)
        return float(rows.weights @ (np.minimum(costs, max_cost) - self.trim_fraction * max_cost))

    def select_inliers(self, centers: Floats) -> LabeledRows:
        """Return the sampled rows that `centers` do not trim, with their labels."""
        rows = self.context.distinct_rows
        labels, distances = self._assign_sample(centers)
        is_kept = distances <= compute_trim_threshold(distances, rows.weights, self.trim_fraction)
        return LabeledRows(rows.take(is_kept), labels[is_kept])

    def run_concentration_steps(self, domain: CenterDomain, centers: Floats) -> Floats:
        """Alternately trim and update `centers` a few times (Rousseeuw and Van Driessen, 1999)."""
        center_set = domain.project_points(centers)
        for _ in range(self.context.tuning.get(TrimmingTuning).concentration_steps):
            center_set = domain.update_centers(center_set, self.select_inliers(center_set.centers))
        return center_set.centers

    def estimate_threshold_error(self, centers: Floats, threshold: float) -> float:
        """Return a generous bound on how far the exact threshold lies from `threshold`.

        It is infinite for a complete sample, where a pass can afford to collect every row.
        """
        if self.context.sample.is_complete:
            return np.inf
        rows = self.context.distinct_rows
        _, distances = self._assign_sample(centers)
        standard_error = ((self.trim_fraction + 1 / len(rows)) / len(rows)) ** 0.5
        fraction_error = _THRESHOLD_STANDARD_ERRORS * standard_error
        max_offset = max(
            abs(compute_trim_threshold(distances, rows.weights, fraction) - threshold)
            for fraction in (
                self.trim_fraction - fraction_error,
                self.trim_fraction + fraction_error,
            )
        )
        return float(max_offset + COMPARISON_TOLERANCE * threshold + MIN_SCALE)

    def _assign_sample(self, centers: Floats) -> tuple[Ints, Floats]:
        """Return the label of each sampled row, and its distance to that center."""
        assigner = self.context.create_assigner(centers)
        labels, reduced_distances = assigner.assign_rows(self.context.distinct_rows.values)
        return labels, self.context.measure.to_distances(reduced_distances)
