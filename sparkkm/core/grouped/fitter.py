"""The fit of one group, and of many small groups in one task."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from sparkkm.core.config import FitConfig
from sparkkm.core.data.table import FieldInfo, Projection, TableAdapter
from sparkkm.core.distances.registry import register_measure
from sparkkm.core.engine.batching import compress_table
from sparkkm.core.engine.source import BatchSource, InMemorySource
from sparkkm.core.grouped.diagnostics import WarningMessages, collect_warnings, warning_hook
from sparkkm.core.grouped.state import GroupedState, format_description
from sparkkm.core.kernels.arrays import Ints, find_run_starts, generate_slices
from sparkkm.core.model_selection import select_model
from sparkkm.core.model_state import ModelState
from sparkkm.core.persistence import codec
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.refit.alignment import ClusterMatch, align_clusters
from sparkkm.core.training import PreviousModel, train_model
from sparkkm.errors import InputError, escape_control_characters
from sparkkm.progress import track_progress

_BATCH_ROWS = 32_768
_RESULT_SCHEMA = pa.schema(
    {
        "group": pa.int64(),
        "k": pa.int64(),
        "cost": pa.float64(),
        "error": pa.string(),
        "invalid_rows": pa.int64(),
        "model": pa.string(),
        "node_count": pa.int64(),
    }
)


class GroupFit(NamedTuple):
    """A group's model and its JSON, the number of invalid rows, and the matches of a refit."""

    state: ModelState
    description: str
    invalid_row_count: int
    alignment: list[ClusterMatch] | None


class GroupOutcome(NamedTuple):
    """The fit, or else the error message, of the group with the index `group`."""

    group: int
    result: GroupFit | str
    warnings: WarningMessages


class WarningCount(NamedTuple):
    """How many groups had one class of warning, and the message of the first of them."""

    group_count: int
    first_group: int
    message: str


@dataclass
class EncodedOutcomes:
    """The outcomes of some groups, as they are returned to the driver.

    Attributes:
        groups: A compressed table of `_RESULT_SCHEMA`.
        nodes: A compressed table of the nodes of those groups, or None if all failed.
        row_count: The number of input rows that were read for them.
        warnings: By class of warning.
        alignments: In a refit, the matches of each group's clusters, by group index.
    """

    groups: bytes
    nodes: bytes | None
    row_count: int
    warnings: dict[type[Warning], WarningCount]
    alignments: dict[int, list[ClusterMatch]]

    @staticmethod
    def from_outcomes(outcomes: Iterable[GroupOutcome], row_count: int) -> "EncodedOutcomes":
        """Encode `outcomes`, which are in order of group."""
        rows: list[tuple[Any, ...]] = []
        states = []
        warning_counts: dict[type[Warning], WarningCount] = {}
        alignments = {}
        for group, result, messages in outcomes:
            for category, message in messages.items():
                count = warning_counts.get(category, WarningCount(0, group, message))
                warning_counts[category] = count._replace(group_count=count.group_count + 1)
            if isinstance(result, str):
                rows.append((group, None, None, result, None, None, 0))
                continue
            state, description, invalid_count, alignment = result
            if alignment:
                alignments[group] = alignment
            k = len(state.cluster_ids)
            cost = state.stats.total_cost
            rows.append((group, k, cost, None, invalid_count, description, len(state.node_centers)))
            states.append(state)
        groups = pa.table(list(map(list, zip(*rows, strict=True))), _RESULT_SCHEMA)
        nodes = compress_table(codec.concatenate_nodes(states)) if states else None
        return EncodedOutcomes(compress_table(groups), nodes, row_count, warning_counts, alignments)


@dataclass(frozen=True)
class GroupFitter:
    """All that the fit of a group needs besides its rows. It is sent to the executors.

    Attributes:
        config: The validated Params. With `k_values`, k is the last of them.
        pipeline: The unfitted pipeline, which is the same for all groups.
        fields: The type of each feature column, by name.
        k_values: The numbers of clusters to choose from, or None for `config.k`.
        metric: The score by which k is chosen.
        previous_scaling: The Param `scaling` of the previous models. None if those only give their
            cluster ids, and no warm start.
    """

    config: FitConfig
    pipeline: FeaturePipeline
    fields: Mapping[str, FieldInfo]
    k_values: list[int] | None
    metric: str
    previous_scaling: str | None

    def fit_small_groups(
        self, rows: pa.RecordBatch, groups: Ints, previous: GroupedState | None
    ) -> EncodedOutcomes:
        """Fit each group of `rows`. `groups` has their group indices, which must be sorted.

        `previous` has a row for each distinct group, in that order.
        """
        register_measure(self.pipeline.measure)
        starts = find_run_starts(groups).tolist()
        bounds = zip(starts, [*starts[1:], len(groups)], strict=True)

        def fit_range(position: int, start: int, stop: int) -> GroupOutcome:
            chunks = generate_slices(start, stop, _BATCH_ROWS)
            source = InMemorySource([rows[chunk] for chunk in chunks])
            previous_state = previous.decode_latest_state(position) if previous else None
            # Any failure here is the group's own, since no cluster or file is involved.
            return self.fit_group(int(groups[start]), source, previous_state, Exception)

        # Nothing reports this progress, and it keeps each fit from reporting its own.
        with track_progress("fit"), warning_hook:
            outcomes = (fit_range(position, *bound) for position, bound in enumerate(bounds))
            return EncodedOutcomes.from_outcomes(outcomes, len(rows))

    def fit_group(
        self,
        group: int,
        source: BatchSource,
        previous: ModelState | None,
        group_error_type: type[Exception] = InputError,
    ) -> GroupOutcome:
        """Fit the rows of `source`. An exception of `group_error_type` is the group's error."""
        with collect_warnings() as messages:
            try:
                result = self._train_model(_GroupTable(self.fields, source), previous)
            except MemoryError:
                raise
            except group_error_type as error:
                return GroupOutcome(group, _format_error(error), messages)
        return GroupOutcome(group, result, messages)

    def _train_model(self, table: TableAdapter, previous: ModelState | None) -> GroupFit:
        """Return the model of `table`, with the cluster ids of `previous` if it is given."""
        start_model = None
        if previous is not None and self.previous_scaling is not None:
            start_model = PreviousModel(previous, self.previous_scaling)
        if self.k_values is None:
            state, training = train_model(table, self.config, start_model, self.pipeline)
        else:
            selection = select_model(
                table, self.config, self.k_values, self.metric, start_model, with_details=False
            )
            state = selection.model_state
            training = selection.training_info
        alignment = None
        if previous is not None:
            state, alignment = align_clusters(state, previous)
        # This may still measure the rows, so it is part of the fit.
        description = format_description(codec.encode_description(state))
        return GroupFit(state, description, training.invalid_row_count, alignment)


class _GroupTable(TableAdapter):
    """The projected rows of one group. The whole table's columns have passed all checks."""

    def __init__(self, fields: Mapping[str, FieldInfo], source: BatchSource) -> None:
        self.column_names = list(fields)
        self._fields = fields
        self._source = source

    def get_field(self, name: str) -> FieldInfo:
        """Return the type that the feature `name` has in the whole table."""
        return self._fields[name]

    def open_source(
        self, projection: Projection, storage_level: str
    ) -> AbstractContextManager[BatchSource]:
        """Return a context with the group's rows, which already have the layout of `projection`."""
        return nullcontext(self._source)

    def append_predictions(self, *arguments: Any, **keywords: Any) -> Any:
        """Raise TypeError, since a fit only reads its table."""
        raise TypeError("The table of a group's fit cannot be scored.")

    def check_projection(self, projection: Projection) -> None:
        """Do nothing."""

    def check_output_columns(self, columns_by_param: Mapping[str, str | None]) -> None:
        """Do nothing."""


def merge_warning_counts(
    outcomes: Sequence[EncodedOutcomes],
) -> dict[type[Warning], WarningCount]:
    """Return the total of each class of warning, with the message of its lowest group index."""
    totals: dict[type[Warning], WarningCount] = {}
    counts = [item for outcome in outcomes for item in outcome.warnings.items()]
    for category, count in sorted(counts, key=lambda item: item[1].first_group):
        total = totals.get(category, count._replace(group_count=0))
        totals[category] = total._replace(group_count=total.group_count + count.group_count)
    return totals


def _format_error(error: Exception) -> str:
    """Return the message of an InputError, or else the class and the message of `error`."""
    if isinstance(error, InputError):
        return str(error)
    return escape_control_characters(f"{type(error).__name__}: {error}")
