"""Which rows have enough values to be medoids under Gower's distance.

That distance ignores the columns that either row lacks, so a nearly empty row is close to most
rows and minimizes the cost without representing any cluster. The *coverage* of a row is the total
weight of the columns that it has. A medoid needs a coverage that is high among the rows near it.
The threshold is local, since a whole cluster may lack some columns.
"""

from dataclasses import dataclass, replace

import numpy as np

from sparkkm.core.assigners import NearestCenterAssigner
from sparkkm.core.distances.measures import GowerMeasure
from sparkkm.core.fit_context import FitContext
from sparkkm.core.kernels.arrays import Bools, Floats, group_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.gower import MISSING_VALUE
from sparkkm.core.kernels.hashing import to_unsigned_seed
from sparkkm.core.kernels.random_sampling import draw_priority_sample
from sparkkm.core.local_search.kmeans_plus_plus import select_kmeans_plus_plus

# The reference coverage of some rows is this quantile, which ignores a few misassigned rows.
_REFERENCE_QUANTILE = 0.98
# Rows below this fraction of the reference are incomplete.
_MIN_REFERENCE_FRACTION = 0.75
# A medoid must reach this quantile of the coverage of the rows that are not incomplete.
_MEDOID_QUANTILE = 0.75


@dataclass(frozen=True)
class CoverageTuning:
    """How the anchor rows of a `CoverageFilter` are chosen."""

    # At most this many among the complete rows, and as many among the others.
    max_anchors: int = 64
    # Each of those two sets is first subsampled to this many rows.
    subsample_rows: int = 4096


@dataclass(frozen=True)
class CoverageFilter:
    """A row is eligible as a medoid if it has the minimum coverage of its nearest anchor row.

    Attributes:
        measure: Defines the weight of each column, and the nearest anchor.
        anchors: Shape (anchors, features).
        min_coverages: Shape (anchors,).
    """

    measure: GowerMeasure
    anchors: Floats
    min_coverages: Floats

    @staticmethod
    def from_rows(
        rows: Block, measure: GowerMeasure, k: int, seed: int, tuning: CoverageTuning
    ) -> "CoverageFilter":
        """Create a filter that bars rows with too many missing values from being medoids.

        Each row is judged by the threshold of its nearest reference row, or anchor. Up to `k`
        anchors are chosen among the most complete of `rows`, and up to `k` among the rest. An
        anchor of the latter kind is dropped if it is incomplete relative to its nearest rows.
        """
        coverages = _compute_coverages(rows.values, measure)
        if coverages.min() == coverages.max():
            return CoverageFilter(measure, rows.values[:1], coverages[:1])
        rng = np.random.default_rng(to_unsigned_seed(seed))
        anchor_count = min(k, tuning.max_anchors)
        is_complete = coverages >= _compute_min_coverage(coverages)
        complete_rows = draw_priority_sample(rows.take(is_complete), tuning.subsample_rows, rng)
        other_rows = draw_priority_sample(rows.take(~is_complete), tuning.subsample_rows, rng)
        indices = select_kmeans_plus_plus(complete_rows, measure, anchor_count, rng)
        anchors = complete_rows.values[indices]
        complete_count = len(anchors)
        if len(other_rows):
            _, distances = NearestCenterAssigner(measure, anchors).assign_rows(other_rows.values)
            indices = select_kmeans_plus_plus(other_rows, measure, anchor_count, rng, distances)
            anchors = np.concatenate([anchors, other_rows.values[indices]])
        while True:
            anchor_coverages = _compute_coverages(anchors, measure)
            min_coverages = anchor_coverages.copy()
            labels = NearestCenterAssigner(measure, anchors).predict_labels(rows.values)
            for anchor, members in group_by_label(labels):
                min_coverages[anchor] = _compute_min_coverage(coverages[members])
            is_kept = anchor_coverages >= min_coverages
            is_kept[:complete_count] = True
            if is_kept.all():
                # A complete anchor may attract only incomplete rows, which it represents better.
                lower_bounds = _MIN_REFERENCE_FRACTION * anchor_coverages
                return CoverageFilter(measure, anchors, np.maximum(min_coverages, lower_bounds))
            anchors = anchors[is_kept]

    def find_eligible(self, values: Floats, min_count: int = 0) -> Bools:
        """Return a mask of the rows with enough non-missing values to become medoids.

        If fewer than `min_count` qualify, the most complete other rows are added.
        """
        coverages = _compute_coverages(values, self.measure)
        is_eligible: Bools = coverages >= self.min_coverages.max()
        undecided = np.flatnonzero(~is_eligible & (coverages >= self.min_coverages.min()))
        if len(undecided):
            assigner = NearestCenterAssigner(self.measure, self.anchors)
            labels = assigner.predict_labels(values[undecided])
            is_eligible[undecided] = coverages[undecided] >= self.min_coverages[labels]
        if is_eligible.sum() < min_count:
            is_eligible[np.lexsort((-coverages, ~is_eligible))[:min_count]] = True
        return is_eligible


def add_coverage_filter(context: FitContext) -> FitContext:
    """Return `context` with a filter that bars rows with too many missing values as medoids.

    It is unchanged unless it uses Gower's distance, and has candidates but no filter.
    """
    measure = context.dataset.pipeline.measure
    if not isinstance(measure, GowerMeasure) or context.candidate_filter:
        return context
    if not len(context.candidates):
        return context
    tuning = context.tuning.get(CoverageTuning)
    coverage = CoverageFilter.from_rows(
        context.candidates, measure, context.k, context.seed, tuning
    )
    return replace(context, candidate_filter=coverage)


def _compute_coverages(values: Floats, measure: GowerMeasure) -> Floats:
    """Return the total weight of the non-missing columns of each row of `values`."""
    coverages = np.zeros(len(values))
    # Column by column, so that the rounding does not depend on the shape of `values`.
    for column, weight in zip(values.T, measure.terms.weights, strict=True):
        coverages += weight * (column != MISSING_VALUE)
    return coverages


def _compute_min_coverage(coverages: Floats) -> float:
    """Return the coverage (weight of non-missing columns) that a medoid needs among these rows.

    `coverages` has that of each row.
    """
    reference = np.quantile(coverages, _REFERENCE_QUANTILE, method="higher")
    complete = coverages[coverages >= _MIN_REFERENCE_FRACTION * reference]
    return float(np.quantile(complete, _MEDOID_QUANTILE, method="lower"))
