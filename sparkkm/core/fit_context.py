"""The input of a clustering algorithm: all rows, a sample of them in memory, k and the seed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Protocol

import numpy as np

from sparkkm.core.assigners import Assigner, NearestCenterAssigner, TreeAssigner
from sparkkm.core.assignment import AssignmentResult
from sparkkm.core.cluster_stats import ClusterStats
from sparkkm.core.data.dataset import EncodedDataset, ReadOptions
from sparkkm.core.data.input_stats import InputStats
from sparkkm.core.data.sampling import Sample, Sensitivity, draw_sample
from sparkkm.core.distances.measures import CentroidMeasure, DistanceMeasure, PenalizedMeasure
from sparkkm.core.engine.aggregator import Result
from sparkkm.core.engine.coroutines import (
    Coroutine,
    Request,
    TaskBatch,
    run_aggregator,
    run_coroutine,
)
from sparkkm.core.engine.source import InMemorySource
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, is_sparse, sum_by_label
from sparkkm.core.kernels.block import Block
from sparkkm.core.kernels.center_updaters import CenterUpdater, MeanUpdater
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.tuning import Tuning

log = logging.getLogger("sparkkm")

_FIXED_SEED = np.random.SeedSequence(0)


@dataclass(frozen=True)
class ImportanceSamplingTuning:
    """When a sample is too poor for a clustering, so that another one is drawn."""

    # This many sampled rows suffice to locate a cluster's center, or to split the cluster.
    sufficient_rows_per_cluster: int = 100
    # A cluster is undersampled below this fraction of the mean number of sampled rows.
    undersampled_fraction: float = 1 / 8
    # Each further sample costs a pass, and two are nearly always enough.
    max_resample_count: int = 4
    # A row is in the tail if it costs this many times the mean.
    tail_cost_factor: float = 25
    # The error in the tail's cost, as a fraction of the total, that a fit would lose anyway.
    max_tail_error: float = 5e-4
    # By chance alone, an importance sample can be off by the cost that this many of its rows carry.
    chance_error_rows: int = 200


class CandidateFilter(Protocol):
    """Decides which rows may become medoids."""

    def find_eligible(self, values: Floats, min_count: int = 0) -> Bools:
        """Return a mask of the rows of `values` that may become medoids.

        If fewer than `min_count` qualify, further rows are included to reach that count.
        """


@dataclass(frozen=True)
class LocalDataset:
    """Distinct rows in memory and their distance measure: all that a search needs in a task."""

    rows: Block
    measure: DistanceMeasure
    tuning: Tuning

    def create_assigner(self, centers: Floats) -> NearestCenterAssigner:
        """Return the assigner to the nearest of `centers`, which every flat clustering uses."""
        return NearestCenterAssigner(self.measure, centers)


@dataclass(frozen=True)
class RowFilter:
    """Maps a block to its rows that satisfy all `predicates`."""

    predicates: tuple[Callable[[Block], Bools], ...]

    def __call__(self, block: Block) -> Block:
        """Return the rows of `block` that satisfy all predicates."""
        for predicate in self.predicates:
            block = block.take(predicate(block))
        return block


@dataclass(frozen=True)
class FitContext:
    """The rows of one fit. It runs the passes and tasks that an algorithm requests.

    Attributes:
        dataset: All rows, in transformed features.
        sample: The rows that the driver holds, weighted to represent `dataset`.
        k: The requested number of clusters, or the largest if several are tried.
        seed: The seed of all random choices.
        tuning: Overrides of the tuning parameters.
        resample_count: The number of importance samples drawn after the first sample.
        row_filter: If set, passes without `needs_raw_batch` see only the rows that it keeps.
        outlier_threshold: The `maxDistance` of k-medoids.
        candidate_rows: The rows that `candidateCol` allows to be medoids.
        candidate_filter: Under Gower's distance, excludes medoids with too many missing values.
    """

    dataset: EncodedDataset
    sample: Sample
    k: int
    seed: int
    tuning: Tuning
    resample_count: int = 0
    row_filter: RowFilter | None = None
    outlier_threshold: float | None = None
    candidate_rows: Block | None = None
    candidate_filter: CandidateFilter | None = None

    @staticmethod
    def from_rows(
        rows: Block, sample: Sample, pipeline: FeaturePipeline, k: int, seed: int, tuning: Tuning
    ) -> "FitContext":
        """Return the context whose whole input is the distinct `rows`, which replace `sample`'s.

        The sampling weights of `rows` are their duplicate counts.
        """
        counts = rows.sampling_weights
        sample = replace(sample, rows=rows, duplicate_counts=counts, is_complete=True)
        # The sample is complete, so no pass ever reads this dataset.
        options = ReadOptions("error", {}, tuning=tuning)
        input_stats = InputStats(row_count=round(counts.sum()))
        dataset = EncodedDataset(InMemorySource([]), pipeline, options, input_stats)
        return FitContext(dataset, sample, k, seed, tuning)

    @property
    def feature_count(self) -> int:
        """The number of transformed features."""
        return int(self.sample.rows.values.shape[1])

    @cached_property
    def measure(self) -> DistanceMeasure:
        """The distance measure to minimize, with a penalty beyond any `outlier_threshold`."""
        measure = self.dataset.pipeline.measure
        if self.outlier_threshold is None:
            return measure
        return PenalizedMeasure(measure, self.outlier_threshold)

    @property
    def centroid_measure(self) -> CentroidMeasure:
        """`measure`, for the algorithms that compute centers."""
        assert isinstance(self.measure, CentroidMeasure)
        return self.measure

    @cached_property
    def distinct_rows(self) -> Block:
        """The sample with equal rows merged, in a reproducible pseudorandom order."""
        rows = self.sample.rows.merge_equal_values()
        if not self.sample.is_complete:
            return rows
        # Hashes change with the features' unit. The order along a fixed direction does not.
        direction = _draw_direction(self.feature_count)
        if is_sparse(rows.values):
            positions = rows.values @ direction
        else:  # a product would first copy float32 rows as float64
            positions = np.einsum("ij,j->i", rows.values, direction)
        sorted_indices = positions.argsort(kind="stable")
        np.random.default_rng(_FIXED_SEED).shuffle(sorted_indices)
        return rows.take(sorted_indices)

    @property
    def local_dataset(self) -> LocalDataset:
        """The distinct sampled rows with the distance measure and tuning, for a local search."""
        return LocalDataset(self.distinct_rows, self.measure, self.tuning)

    @cached_property
    def candidates(self) -> Block:
        """The distinct rows in memory that may become medoids."""
        if self.candidate_rows is None:
            rows = self.distinct_rows
        else:
            rows = Block.from_values(self.candidate_rows.values).merge_equal_values()
        if self.candidate_filter is None:
            return rows
        is_eligible = self.candidate_filter.find_eligible(rows.values, self.k)
        return rows if is_eligible.all() else rows.take(is_eligible)

    @property
    def has_restricted_candidates(self) -> bool:
        """Whether the rows that may become medoids are not simply all distinct sampled rows."""
        return self.candidates is not self.distinct_rows

    def create_assigner(self, centers: Floats) -> NearestCenterAssigner:
        """Return the assigner to the nearest of `centers` under `measure`."""
        return self.local_dataset.create_assigner(centers)

    def filter_rows(self, predicate: Callable[[Block], Bools]) -> "FitContext":
        """Return a context whose sample and passes have only the rows that satisfy `predicate`."""
        predicates = self.row_filter.predicates if self.row_filter else ()
        sample = self.sample.select_rows(predicate(self.sample.rows))
        return replace(self, sample=sample, row_filter=RowFilter((*predicates, predicate)))

    def run_coroutine(self, coroutine: Coroutine[Result]) -> Result:
        """Run all passes and tasks that `coroutine` requests, and return its result."""
        return run_coroutine(coroutine, self._execute_request)

    def _execute_request(self, request: Request) -> Any:
        """Run a task batch or a pass. A pass runs on the sample if that holds every row."""
        if isinstance(request, TaskBatch):
            return self.dataset.run_tasks(request)
        if self.sample.is_complete and not (request.needs_raw_batch or request.shuffle):
            return request.finish_result(request.aggregate_blocks([self.sample.rows]))
        if self.row_filter:
            request = request.filter_rows(self.row_filter)
        return self.dataset.run_coroutine(run_aggregator(request))

    def find_undersampled_clusters(self, assigner: Assigner, sizes: Ints) -> Bools:
        """Return a mask of the clusters that have too few rows in the sample, and more outside.

        `sizes` are the row counts in the whole input. For a tree, both arrays are indexed by node.
        """
        if self.sample.is_complete:
            return np.zeros(len(sizes), bool)
        values = self.sample.rows.values
        if isinstance(assigner, TreeAssigner):
            levels = [(indices, nodes) for indices, nodes, _ in assigner.iterate_levels(values)]
        else:
            levels = [(np.arange(values.shape[0]), assigner.assign_rows(values)[0])]
        sampled_sizes = sum(
            sum_by_label(labels, self.sample.duplicate_counts[indices], len(sizes))
            for indices, labels in levels
        )
        tuning = self.tuning.get(ImportanceSamplingTuning)
        mean_size = len(self.distinct_rows) / assigner.k
        min_size = min(tuning.sufficient_rows_per_cluster, mean_size * tuning.undersampled_fraction)
        return np.asarray(sampled_sizes < np.minimum(min_size, sizes))

    def is_undersampled(
        self, updater: CenterUpdater, assigner: Assigner, stats: ClusterStats
    ) -> bool:
        """Return whether `updater` needs a new sample, and one may still be drawn.

        Medians and modes are chosen among sampled values, so every cluster needs enough of those.
        """
        max_resample_count = self.tuning.get(ImportanceSamplingTuning).max_resample_count
        if isinstance(updater, MeanUpdater) or self.resample_count >= max_resample_count:
            return False
        is_undersampled = self.find_undersampled_clusters(assigner, stats.sizes)
        return bool((is_undersampled & (stats.costs > 0)).any())

    def has_misestimated_tail_cost(self, assignment: AssignmentResult, total_cost: float) -> bool:
        """Return whether the sample significantly misestimates the cost of the farthest rows.

        `assignment` is from a pass over all rows, and `total_cost` is its sum of reduced distances.
        """
        if self.sample.is_complete:
            return False
        tuning = self.tuning.get(ImportanceSamplingTuning)
        sampled = self.distinct_rows
        farthest = assignment.farthest_rows
        reduced_distances = assignment.farthest_reduced_distances
        in_tail = reduced_distances > tuning.tail_cost_factor * total_cost / sampled.weights.sum()

        # The distinct rows of an incomplete sample are sorted by value hash.
        indices = np.searchsorted(sampled.value_hashes, farthest.value_hashes)
        indices = np.minimum(indices, len(sampled) - 1)
        is_sampled = sampled.value_hashes[indices] == farthest.value_hashes
        estimated_weights = np.where(is_sampled, sampled.weights[indices], 0)
        error = reduced_distances[in_tail] @ (farthest.weights - estimated_weights)[in_tail]

        # An importance sample is off by chance, and the next one would be too.
        chance_error = tuning.chance_error_rows / len(sampled) if self.resample_count else 0
        return bool(abs(error) > max(tuning.max_tail_error, chance_error) * total_cost)

    def draw_importance_sample(
        self, assigner: Assigner, stats: ClusterStats, cost_is_distance: bool = False
    ) -> Coroutine["FitContext"]:
        """Return this context with a new sample that favors far rows and small clusters.

        `assigner` and `stats` describe the clustering that defines both. Its costs are distances
        if `cost_is_distance`, and otherwise reduced distances.
        """
        sensitivity = Sensitivity(assigner, stats.weights, stats.total_cost, cost_is_distance)
        sample = yield from draw_sample(
            self.sample.size,
            self.seed + 1,
            self.dataset.row_count,
            sensitivity,
            self.sample.bucket_duplicate_counts,
        )
        return replace(self, sample=sample, resample_count=self.resample_count + 1)


@lru_cache(maxsize=1)
def _draw_direction(feature_count: int) -> Floats:
    """Return a fixed vector along which distinct rows almost never tie."""
    return np.random.default_rng(_FIXED_SEED).uniform(1, 2, feature_count)
