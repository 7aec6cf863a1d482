"""The pass of a constrained fit: it sums each cluster's load, and samples rows near boundaries.

The driver must predict how the loads respond to both large and tiny changes of the prices. So each
cluster's rows are stratified by their margin, with each stratum four times as wide as the previous
one, and about equally many rows are sampled from each. Narrow strata are sampled completely.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparkkm.core.cluster_stats import ClusterStats, ClusterStatsBuffer
from sparkkm.core.constraints.arcs import MAX_TIE_BREAK_EFFECT
from sparkkm.core.constraints.assigner import ConstrainedAssigner
from sparkkm.core.data.sampling import estimate_duplicate_counts
from sparkkm.core.engine.accumulators import CompositeBuffer, Sum
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, sum_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.center_updaters import CenterUpdater
from sparkkm.core.kernels.hashing import hash_to_uniforms
from sparkkm.core.kernels.sums import CompensatedSum
from sparkkm.core.kernels.top_rows import TopKRows

# The last stratum of a cluster has no upper end.
STRATA_PER_CLUSTER = 36
# The stratum that begins at a margin of one tie-break scale.
_UNIT_STRATUM = 14
# A stratum's expected sample size is at least this.
_MIN_ROWS_PER_STRATUM = 8
# A sampled row's features are replaced by these two columns, its arcs' clusters, and their costs.
_STRATUM_COLUMN, _PROBABILITY_COLUMN, _FIRST_ARC_COLUMN = range(3)


def compute_strata(assigner: ConstrainedAssigner, labels: Ints, margins: Floats) -> Ints:
    """Return each row's sampling stratum, by its cluster and the magnitude of its margin.

    A margin is how much more the row would pay in its second-best cluster. The indices are below k
    x STRATA_PER_CLUSTER.
    """
    relative_margins = np.abs(margins / assigner.assignment_cost.tie_break_scale)
    # Half of the float's exponent, read from its bits, is the base-4 logarithm rounded down.
    logarithms = (relative_margins.view(np.int64) >> 53) - 511
    offsets = np.clip(logarithms + _UNIT_STRATUM, 0, STRATA_PER_CLUSTER - 1)
    return np.asarray(STRATA_PER_CLUSTER * labels + offsets)


def compute_sampling_probabilities(stratum_sizes: Floats, sample_size: int) -> Floats:
    """Return the probabilities that sample equally many rows of each stratum, `sample_size` in all.

    A stratum with fewer rows than that gets a value above 1, and is sampled completely.
    """
    sorted_sizes = np.sort(stratum_sizes)
    larger_stratum_counts = np.arange(len(sorted_sizes))[::-1]
    # The total sample size if each stratum is capped at the respective size.
    sample_sizes = np.cumsum(sorted_sizes) + sorted_sizes * larger_stratum_counts
    cap = float(np.interp(sample_size, sample_sizes, sorted_sizes, right=4 * sample_size))
    return max(cap, _MIN_ROWS_PER_STRATUM) / np.maximum(stratum_sizes, 1)


class StratifiedSampleRequest(NamedTuple):
    """Asks a pass for a `BoundarySample`.

    Attributes:
        sample_size: The expected number of sampled rows.
        probabilities: The sampling probability of each stratum.
        mean_demand: A row's probability grows with its demand above this, duplicates included.
        bucket_duplicate_counts: As in `Sample`.
        seed: Seeds the hashes that select rows.
        is_demand_fixed_per_key: Whether rows with one key have one demand, and so are sampled
            together.
        arcs_per_row: The number of arcs to list for each sampled row.
    """

    sample_size: int
    probabilities: Floats
    mean_demand: float
    bucket_duplicate_counts: Floats | None
    seed: int
    is_demand_fixed_per_key: bool
    arcs_per_row: int


class BoundarySample(NamedTuple):
    """A stratified sample of must-link groups. The first arc of each is its current cluster.

    Attributes:
        groups: One row for each key, weighted to represent all rows. It has no features.
        clusters: The cluster of each arc, shape (groups, arcs).
        unit_costs: The cost of each arc, shape (groups, arcs).
        true_demands: The demand that an override of the group would move. It is NaN if only some
            of the group's rows were sampled.
        is_exact: Whether the true demand is known and the group represents no other rows.
        stratum_sizes: The estimated number of distinct rows in each stratum.
    """

    groups: Block
    clusters: Ints
    unit_costs: Floats
    true_demands: Floats
    is_exact: Bools
    stratum_sizes: Floats

    @property
    def can_override(self) -> Bools:
        """Whether each group of rows may be forced into a cluster: its exact demand is known."""
        return ~np.isnan(self.true_demands)


class LoadStats(NamedTuple):
    """The result of a `LoadAggregator`.

    Attributes:
        stats: The cluster statistics, with costs as `AssignmentCost` defines them.
        loads: The total demand of each cluster.
        overridden_row_count: The number of rows that an override or a tie-break assigned.
        updater: The center updater of the pass, if it had one.
        center_sums: The sums of `updater`.
        boundary: The boundary sample, if one was requested.
    """

    stats: ClusterStats
    loads: Floats
    overridden_row_count: int
    updater: CenterUpdater | None
    center_sums: CompensatedSum | None
    boundary: BoundarySample | None


@dataclass
class _BoundaryBuffer(CompositeBuffer):
    """The sampled rows, and the number of all rows in each stratum."""

    rows: TopKRows
    stratum_row_counts: Sum[Floats]


@dataclass
class _LoadBuffer(CompositeBuffer):
    """The partial results of a `LoadAggregator`."""

    stats: ClusterStatsBuffer
    loads: CompensatedSum
    overridden_row_count: Sum[int]
    center_sums: CompensatedSum | None
    boundary: _BoundaryBuffer | None


@dataclass(frozen=True)
class LoadAggregator(Aggregator[_LoadBuffer, LoadStats]):
    """Computes the loads under `assigner`, and optionally center sums and a boundary sample."""

    assigner: ConstrainedAssigner
    updater: CenterUpdater | None = None
    request: StratifiedSampleRequest | None = None

    def create_buffer(self) -> _LoadBuffer:
        """Return zeroed cluster statistics and loads, and any requested center sums and sample."""
        k = self.assigner.k
        boundary = None
        if self.request:
            rows = TopKRows(2 * self.request.sample_size, threshold=1.0)
            boundary = _BoundaryBuffer(rows, Sum(np.zeros(k * STRATA_PER_CLUSTER)))
        return _LoadBuffer(
            stats=ClusterStatsBuffer.zeros(k),
            loads=CompensatedSum.zeros(k, 1),
            overridden_row_count=Sum(0),
            center_sums=self.updater.create_sums() if self.updater else None,
            boundary=boundary,
        )

    def add_block(self, buffer: _LoadBuffer, block: Block) -> None:
        """Assign the rows of `block`, and add them to their clusters' statistics and loads.

        If requested, this also adds to the center sums, and samples rows near cluster boundaries.
        """
        assert block.attributes is not None
        assigner = self.assigner
        cost = assigner.assignment_cost
        labels, reduced_distances, margins = assigner.assign_with_margins(block)
        buffer.stats.add_block(
            block, labels, cost.compute_costs(assigner.measure, reduced_distances)
        )
        buffer.loads.add_rows(labels, block.attributes.row_demands[:, None], block.sampling_weights)
        is_overridden = (margins == np.inf) & (assigner.k > 1)
        is_tied = margins <= MAX_TIE_BREAK_EFFECT * cost.tie_break_scale
        buffer.overridden_row_count.add(
            round(block.sampling_weights[is_overridden | is_tied].sum())
        )
        if self.updater and buffer.center_sums is not None:
            self.updater.add_rows(buffer.center_sums, labels, block.values, block.weights)
        if buffer.boundary:
            self._sample_boundary(buffer.boundary, block, labels, margins)

    def finish_result(self, buffer: _LoadBuffer) -> LoadStats:
        """Return each cluster's statistics and load (total demand), and any requested extras.

        Those are the center sums, and the sample of rows near cluster boundaries.
        """
        boundary = None
        if self.request and buffer.boundary:
            boundary = _create_boundary_sample(buffer.boundary, self.request)
        return LoadStats(
            stats=buffer.stats.to_stats(),
            loads=buffer.loads.to_array()[:, 0],
            overridden_row_count=buffer.overridden_row_count.value,
            updater=self.updater,
            center_sums=buffer.center_sums,
            boundary=boundary,
        )

    def _sample_boundary(
        self, buffer: _BoundaryBuffer, block: Block, labels: Ints, margins: Floats
    ) -> None:
        """Sample rows of `block` into `buffer`, favoring those nearest to a cluster boundary.

        Rows that an override forces into a cluster are skipped.
        """
        request = self.request
        assert request is not None
        assert block.attributes is not None
        strata = compute_strata(self.assigner, labels, margins)
        row_counts = block.sampling_weights * (margins < np.inf)
        buffer.stratum_row_counts.add(sum_by_label(strata, row_counts, len(request.probabilities)))
        duplicate_counts = estimate_duplicate_counts(block, request.bucket_duplicate_counts)
        relative_demands = block.attributes.row_demands * duplicate_counts / request.mean_demand
        probabilities = request.probabilities[strata] * np.maximum(relative_demands, 1)
        uniforms = hash_to_uniforms(block.group_keys, request.seed)
        priorities = probabilities / uniforms * (row_counts > 0)
        sampled = np.flatnonzero(priorities >= buffer.rows.threshold)
        rows = block.take(sampled)
        clusters, unit_costs, _ = self.assigner.find_cheapest_arcs(rows, request.arcs_per_row)
        table = np.column_stack([strata[sampled], probabilities[sampled], clusters, unit_costs])
        buffer.rows.push_rows(replace(rows, values=table), priorities[sampled])


def _create_boundary_sample(
    buffer: _BoundaryBuffer, request: StratifiedSampleRequest
) -> BoundarySample:
    """Weight the sampled rows by their inverse probabilities, and merge them by key."""
    rows, _ = buffer.rows.get_sorted_rows()
    threshold = buffer.rows.threshold
    row_counts = buffer.stratum_row_counts.value
    row_strata = rows.values[:, _STRATUM_COLUMN].astype(np.int64)
    sampled_counts = sum_by_label(row_strata, rows.sampling_weights, len(row_counts))
    is_stratum_complete = sampled_counts == row_counts
    probabilities = np.minimum(rows.values[:, _PROBABILITY_COLUMN] / threshold, 1)
    probabilities[is_stratum_complete[row_strata]] = 1
    weighted_rows = replace(rows, sampling_weights=rows.sampling_weights / probabilities)
    groups = weighted_rows.merge_must_link_groups()
    unweighted_groups = rows.merge_must_link_groups()

    strata = groups.values[:, _STRATUM_COLUMN].astype(np.int64)
    # No row of a group has a lower priority than this, whatever its demand.
    uniforms = hash_to_uniforms(groups.group_keys, request.seed)
    min_priorities = request.probabilities[strata] / uniforms
    has_all_rows = is_stratum_complete[strata] | (min_priorities > threshold)
    has_all_rows |= request.is_demand_fixed_per_key
    group_counts = np.where(sampled_counts, np.bincount(strata, minlength=len(row_counts)), 1)
    distinct_fractions = group_counts / np.maximum(sampled_counts, 1)
    clusters, unit_costs = np.split(groups.values[:, _FIRST_ARC_COLUMN:], 2, axis=1)
    return BoundarySample(
        groups=groups,
        clusters=clusters.astype(np.int64),
        unit_costs=np.ascontiguousarray(unit_costs),
        true_demands=np.where(has_all_rows, unweighted_groups.demands, np.nan),
        is_exact=has_all_rows & (groups.sampling_weights == unweighted_groups.sampling_weights),
        stratum_sizes=row_counts * distinct_fractions,
    )
