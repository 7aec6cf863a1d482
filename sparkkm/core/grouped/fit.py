"""The steps of a grouped fit.

One pass counts the groups. A second shuffles the rows of the small groups to buckets, and a task
fits the groups of each bucket in turn. Each large group then gets the ordinary distributed fit.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkkm.core.config import FitConfig
from sparkkm.core.data.sampling import SamplingTuning
from sparkkm.core.data.table import Projection, TableAdapter
from sparkkm.core.engine.aggregator import ShuffleSize
from sparkkm.core.engine.batching import decompress_table
from sparkkm.core.engine.source import BatchSource
from sparkkm.core.feature_learning.validation import create_pipeline
from sparkkm.core.grouped.diagnostics import warning_hook
from sparkkm.core.grouped.fitter import EncodedOutcomes, GroupFitter, merge_warning_counts
from sparkkm.core.grouped.keys import add_key_columns, check_time_zones, list_key_aliases
from sparkkm.core.grouped.model import GroupedModel
from sparkkm.core.grouped.passes import (
    NO_BUCKET,
    BucketFitAggregator,
    GroupSizeAggregator,
    KeyReader,
)
from sparkkm.core.grouped.retention import retain_previous_models
from sparkkm.core.grouped.state import TABLE_COLUMNS, GroupedState, sort_keys, to_struct_array
from sparkkm.core.grouped.subset import FilteredSource
from sparkkm.core.kernels.arrays import Floats, Ints, group_by_label
from sparkkm.core.kernels.threads import use_driver_threads
from sparkkm.core.training import find_user_stack_level
from sparkkm.errors import InputError
from sparkkm.progress import log, show_fit_progress, start_phase

# The offsets of Arrow's strings and lists have 32 bits.
_MAX_MODEL_BYTES = 2**31


@dataclass(frozen=True)
class GroupingTuning:
    """Decides which groups share a task. None of this changes a model."""

    # A group with more bytes of projected rows gets the distributed fit.
    max_group_bytes: float = 2**27
    # A bucket has at most this many bytes besides its last group.
    bucket_bytes: float = 2**25
    # The fixed overhead of a group's fit takes about as long as this many rows.
    overhead_rows: int = 200
    # A bucket with this many rows, overhead included, outlasts the start of its task.
    bucket_rows: int = 100_000
    min_bucket_count: int = 8
    max_bucket_count: int = 1024
    # The passes of a large group scan at most this many times its rows.
    subset_count: int = 4
    # A refit sends this many bytes of compressed models with one pass. Spark Connect limits that.
    max_previous_bytes: float = 2**25


class KSelection(NamedTuple):
    """The numbers of clusters to try in each group, in increasing order, and the deciding score."""

    k_values: list[int] | None = None
    metric: str = "silhouette"


class PreviousGroups(NamedTuple):
    """The model whose cluster ids a refit keeps, and whether it also starts from its centers."""

    model: GroupedModel
    is_warm_start: bool = True


def fit_groups(
    table: TableAdapter,
    config: FitConfig,
    group_columns: Sequence[str],
    selection: KSelection,
    previous: PreviousGroups | None = None,
) -> GroupedState:
    """Fit a model to the rows of each key in `group_columns`, and warn of the groups that fail.

    Raises:
        InputError: If the columns do not suit the Params, or if no group can be fitted.
    """
    _check_group_columns(group_columns, previous)
    if config.kmedoids.distance_table is not None:
        raise InputError(
            "distanceTable (--distance-table) cannot be combined with groupCols (--group-by). Fit "
            "each group with its own table."
        )
    pipeline = create_pipeline(table, config)
    table.check_output_columns(config.output.columns_by_param)
    columns = pipeline.schema.columns
    projection = Projection(columns, config.input.numeric_columns, config.input.id_col)
    table.check_projection(projection)
    projection = add_key_columns(projection, table, group_columns)
    if previous:
        check_time_zones(table, previous.model.state.keys.schema)
    fields = {column.name: table.get_field(column.name) for column in columns}
    previous_scaling = None
    if previous and previous.is_warm_start:
        previous_scaling = previous.model.config.features.scaling
    fitter = GroupFitter(config, pipeline, fields, *selection, previous_scaling)
    with (
        show_fit_progress(),
        table.open_source(projection, config.input.storage_level) as source,
        use_driver_threads(),
    ):
        source.collect_if_small(config.tuning.get(SamplingTuning).default_rows)
        sizes = _count_groups(source, group_columns)
        log.info("read: %s rows, %s groups", f"{sizes.rows.sum():,}", f"{len(sizes.rows):,}")
        start_phase("fit")
        previous_state = previous.model.state if previous else None
        outcomes = _GroupedFit(source, fitter, sizes, previous_state).fit_all_groups()
    state = _report_outcomes(_assemble_state(sizes, outcomes), outcomes)
    return retain_previous_models(state, config, previous.model) if previous else state


def _check_group_columns(group_columns: Sequence[str], previous: PreviousGroups | None) -> None:
    """Raise InputError if `group_columns` is empty, repeats a name, or differs from `previous`."""
    names = [name.lower() for name in group_columns]
    if not names or len(set(names)) < len(names):
        raise InputError(
            "groupCols (--group-by) must name at least one column, and none twice, but is "
            f"{list(group_columns)}."
        )
    previous_columns = previous.model.state.group_columns if previous else group_columns
    if [name.lower() for name in previous_columns] != names:
        raise InputError(
            f"groupCols (--group-by) is {list(group_columns)}, but the previous model has "
            f"{previous_columns}. Use the same columns in the same order, or fit without it."
        )


class _GroupSizes(NamedTuple):
    """The groups of the input in order of key: the key, its text, and the size of the rows."""

    keys: pa.Table
    texts: pa.Array
    rows: Ints
    byte_counts: Floats


def _count_groups(source: BatchSource, group_columns: Sequence[str]) -> _GroupSizes:
    """Find the groups of `source` in one pass."""
    aggregator = GroupSizeAggregator(list_key_aliases(len(group_columns)))
    counts = aggregator.finish_result(source.run_pass(aggregator))
    if counts is None:
        raise InputError("The input has no rows. Check its path and any filter on it.")
    texts, row_counts, byte_counts, *key_arrays = counts.take(sort_keys(counts.columns[3:])).columns
    keys = pa.table(key_arrays, list(group_columns))
    return _GroupSizes(keys, texts, row_counts.to_numpy().astype(np.int64), byte_counts.to_numpy())


@dataclass(frozen=True)
class _GroupedFit:
    """Runs the fits of the groups in `sizes` on `source`."""

    source: BatchSource
    fitter: GroupFitter
    sizes: _GroupSizes
    previous: GroupedState | None

    def fit_all_groups(self) -> list[EncodedOutcomes]:
        """Return the outcomes of all groups, in no particular order."""
        buckets = _assign_buckets(self.sizes, self._tuning)
        outcomes = []
        for aggregator in self._create_bucket_passes(buckets):
            outcomes += aggregator.finish_result(self.source.run_pass(aggregator))
        large_groups = np.flatnonzero(buckets == NO_BUCKET)
        return [
            *outcomes,
            *self._fit_large_groups(self.source, self.sizes.rows.sum(), large_groups),
        ]

    @property
    def _tuning(self) -> GroupingTuning:
        return self.fitter.config.tuning.get(GroupingTuning)

    @property
    def _key_aliases(self) -> list[str]:
        return list_key_aliases(self.sizes.keys.num_columns)

    @cached_property
    def _previous_rows(self) -> Ints:
        """Each group's row in the table of `previous`, or -1 for a new group."""
        assert self.previous is not None
        return self.previous.find_table_rows(self.sizes.keys.columns)

    def _create_bucket_passes(self, buckets: Ints) -> Iterator[BucketFitAggregator]:
        """Yield one pass for all `buckets`, or several if the previous models are large."""
        small_groups = np.flatnonzero(buckets != NO_BUCKET)
        if not len(small_groups):
            return
        if self.previous is None:
            yield self._create_bucket_pass(buckets, {})
            return
        streams = [
            self.previous.select_groups(self._previous_rows[small_groups[indices]]).compressed_table
            for _, indices in group_by_label(buckets[small_groups])
        ]
        pass_numbers = _split_into_ranges(
            np.array([*map(len, streams)]) / self._tuning.max_previous_bytes
        )
        for _, selected in group_by_label(pass_numbers):
            pass_buckets = np.where(np.isin(buckets, selected), buckets, NO_BUCKET)
            pass_streams = {bucket: streams[bucket] for bucket in selected.tolist()}
            yield self._create_bucket_pass(pass_buckets, pass_streams)

    def _create_bucket_pass(self, buckets: Ints, streams: dict[int, bytes]) -> BucketFitAggregator:
        """Return the pass that fits `buckets`, whose previous models are in `streams`."""
        is_selected = buckets != NO_BUCKET
        # A reducer's limit counts float64 elements, and a bucket is copied twice.
        element_count = self.sizes.byte_counts[is_selected].sum() / 2
        shuffle = ShuffleSize(len(np.unique(buckets[is_selected])), element_count)
        key_reader = KeyReader(self._key_aliases, self.sizes.texts)
        return BucketFitAggregator(self.fitter, key_reader, buckets, streams, shuffle)

    def _fit_large_groups(
        self, source: BatchSource, source_row_count: int, groups: Ints
    ) -> Iterator[EncodedOutcomes]:
        """Fit `groups`, whose rows are among the `source_row_count` rows of `source`.

        A group with a small fraction of those rows would make each pass scan mostly others. Such
        groups are split recursively into cached subsets, which takes time n log n in total.
        """
        subset_count = self._tuning.subset_count
        has_large_fraction = self.sizes.rows[groups] * subset_count >= source_row_count
        for group in groups[has_large_fraction].tolist():
            yield self._fit_large_group(source, group)
        for subset in filter(len, np.array_split(groups[~has_large_fraction], subset_count)):
            key_reader = KeyReader(self._key_aliases, self.sizes.texts.take(subset))
            with source.cache_subset(key_reader.select_rows) as cached:
                yield from self._fit_large_groups(cached, self.sizes.rows[subset].sum(), subset)

    def _fit_large_group(self, source: BatchSource, group: int) -> EncodedOutcomes:
        """Fit the group with the index `group` by passes over `source`."""
        row_count = int(self.sizes.rows[group])
        key_reader = KeyReader(self._key_aliases, self.sizes.texts.take([group]))
        rows = FilteredSource(source, key_reader.select_features, row_count)
        previous_state = None
        if self.previous and self._previous_rows[group] >= 0:
            previous_state = self.previous.decode_latest_state(int(self._previous_rows[group]))
        with warning_hook:
            outcome = self.fitter.fit_group(group, rows, previous_state)
        return EncodedOutcomes.from_outcomes([outcome], row_count)


def _assign_buckets(sizes: _GroupSizes, tuning: GroupingTuning) -> Ints:
    """Return the bucket of each group, or `NO_BUCKET` if it is too large for one task."""
    buckets = np.full(len(sizes.rows), NO_BUCKET)
    is_small = sizes.byte_counts <= tuning.max_group_bytes
    if is_small.any():
        effective_rows = sizes.rows[is_small] + tuning.overhead_rows
        bucket_count = effective_rows.sum() // tuning.bucket_rows
        bucket_count -= bucket_count % tuning.min_bucket_count  # so that no core idles at the end
        bucket_count = np.clip(bucket_count, tuning.min_bucket_count, tuning.max_bucket_count)
        row_fractions = effective_rows * bucket_count / effective_rows.sum()
        byte_fractions = sizes.byte_counts[is_small] / tuning.bucket_bytes
        buckets[is_small] = _split_into_ranges(np.maximum(row_fractions, byte_fractions))
    return buckets


def _split_into_ranges(fractions: Floats) -> Ints:
    """Return a range number for each of `fractions`, so that each range adds up to about 1."""
    starts = np.cumsum(fractions) - fractions
    return np.unique(np.floor(starts), return_inverse=True)[1]


def _assemble_state(sizes: _GroupSizes, outcomes: Sequence[EncodedOutcomes]) -> GroupedState:
    """Return the state with the `outcomes` of the groups in `sizes`."""
    groups = [decompress_table(outcome.groups) for outcome in outcomes]
    row_count = sum(outcome.row_count for outcome in outcomes)
    if (sum(map(len, groups)), row_count) != (len(sizes.rows), sizes.rows.sum()):
        raise InputError(
            "The input had to be read twice, and its rows had changed. Save it, or checkpoint() "
            "it, and fit on that."
        )
    node_tables = [decompress_table(outcome.nodes) for outcome in outcomes if outcome.nodes]
    if sum(part.nbytes for part in groups + node_tables) > _MAX_MODEL_BYTES:
        raise InputError(
            f"The models of all groups take more than {_MAX_MODEL_BYTES / 2**30:g} GiB. Decrease "
            "k or the number of features, or fit parts of the input separately."
        )
    table = pa.concat_tables(groups)
    nodes = to_struct_array(pa.concat_tables(node_tables)) if node_tables else pa.nulls(0)
    offsets = np.concatenate([[0], np.cumsum(table["node_count"].to_numpy())]).astype(np.int32)
    table = table.append_column("nodes", pa.ListArray.from_arrays(offsets, nodes)).sort_by("group")
    table = table.append_column("key", to_struct_array(sizes.keys))
    table = table.append_column("key_text", sizes.texts)
    table = table.append_column("rows", pa.array(sizes.rows))
    alignments = dict(item for outcome in outcomes for item in outcome.alignments.items())
    return GroupedState(table.select(TABLE_COLUMNS).combine_chunks(), alignments=alignments)


def _report_outcomes(state: GroupedState, outcomes: Sequence[EncodedOutcomes]) -> GroupedState:
    """Issue one warning for the failed groups, and one for each class of warning in `outcomes`.

    Return `state` with the counts of the latter, or raise InputError if all groups failed.
    """
    warn = partial(warnings.warn, stacklevel=find_user_stack_level())
    failed_groups = np.flatnonzero(~state.is_fitted).tolist()
    if failed_groups:
        error = state.table["error"][failed_groups[0]].as_py()
        example = f"The first is {state.format_key(failed_groups[0])}: {error}"
        if len(failed_groups) == state.group_count:
            raise InputError(f"None of the {state.group_count:,} groups could be fitted. {example}")
        warn(
            f"{len(failed_groups):,} of {state.group_count:,} groups could not be fitted, and "
            f"groupSummary (groups.csv) has their errors. {example}"
        )
    counts = merge_warning_counts(outcomes)
    for category, count in counts.items():
        warn(
            f"{count.group_count:,} of {state.group_count:,} groups had a {category.__name__}. "
            f"The first is {state.format_key(count.first_group)}: {count.message}",
            category,
        )
    totals = {category.__name__: count.group_count for category, count in counts.items()}
    return replace(state, warning_counts=totals)
