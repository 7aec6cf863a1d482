"""The tuning parameters of the partitioned search."""

from dataclasses import dataclass

from sparkkm.core.cost_model import SECOND


@dataclass(frozen=True)
class PartitionedSearchTuning:
    """When the search is partitioned, and how much each partition and each round may take."""

    # The search is partitioned if one assignment of a sufficient sample would take longer.
    min_assignment_ns: float = 0.1 * SECOND
    # There are about sqrt(k) partitions, but with fewer centers in each, more lie on a boundary.
    min_centers_per_partition: int = 32

    # High-dimensional clusters border on most others, so such rows get as few partitions as
    # have at most this fraction of the allowed memory, and this many multiply-adds.
    partition_fill_fraction: float = 0.8
    max_partition_operations: float = 1.5e11

    # The coarse clustering need only be approximate: 32 MB of rows, and a few steps.
    coarse_sample_elements: int = 2**22
    min_coarse_rows_per_partition: int = 32
    coarse_steps: int = 6

    # The rows that a partition is searched on, for each of its centers.
    min_rows_per_center: int = 8
    max_rows_per_center: int = 512
    # Within those bounds, a partition's values take at most this much memory. A task holds several
    # copies, and serverless platforms give it 1 GB.
    max_partition_bytes: int = 2**27
    # A cluster that fits in full is oversampled by this factor, which takes all rows but those of
    # negligible weight.
    small_cluster_oversampling: float = 64
    # A cluster counts as costing at least this fraction of the mean for its weight. Otherwise one
    # that seemed to cost nothing would draw every row that its sample missed.
    min_relative_cost: float = 1e-3

    # Trials in a partition start until they have taken as long as this many assignments of its
    # rows, and this time for each row. That is one trial for many features, and several for few.
    trial_assignments: float = 0.3
    trial_ns_per_row: float = 600
    # The cost tolerance of the coarse clustering, and of the search in a partition.
    step_tolerance: float = 1e-3

    # A round that gains less than this fraction of the cost is the last.
    round_tolerance: float = 0.005
    max_rounds: int = 8
    # Rounds and exact passes are expensive for high-dimensional rows, so these tolerances apply to
    # them unless costTol is set. They are divided by `effort`, if that is above 1.
    expensive_round_tolerance: float = 0.02
    expensive_cost_tolerance: float = 0.002


@dataclass(frozen=True)
class InvertedListTuning:
    """When and how early passes compare each row with only some of the centers."""

    # Inverted lists are used from this k on, if an exact pass would take longer than this.
    min_k: int = 1024
    min_pass_ns: float = 6 * SECOND
    # This replaces `min_k` where `is_worth_quantizing`, since the lists use float32 products.
    # It applies on every processor, so that they all run the same search.
    min_quantized_k: int = 16384
    # Each center is in the lists of this many coarse clusters, or for long lists in this fraction.
    lists_per_center: int = 8
    long_list_fraction: float = 0.25
    # Long lists are used if short ones raise the cost of this many sampled rows by this fraction.
    validation_rows: int = 1024
    max_cost_increase: float = 0.02
    # Where lists are used, an exact pass must gain this fraction unless costTol is set.
    cost_tolerance: float = 0.01
