"""The value of each quality gate, for the whole input or for one group of `--group-by`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from sparkkm.core.description.names import generate_cluster_names
from sparkkm.core.model import FittedModel
from sparkkm.core.model_state import ModelState
from sparkkm.etl.baseline import (
    Baseline,
    compute_population_shift,
    compute_shares,
    compute_shift_terms,
)
from sparkkm.etl.column_shifts import describe_shift, get_center
from sparkkm.etl.duplicates import IdCounts
from sparkkm.etl.writers.metrics import ClusterMove, WriteMetrics, count_moved_rows
from sparkkm.params import resolve_row_count

_MAX_NAMED_COLUMNS = 5


class Measurement(NamedTuple):
    """The value of a gate, and whether it is within the limit."""

    # In the unit of the limit. None if there was nothing to measure.
    value: float | None
    passed: bool
    # Returns a clause on `value`. It is lazy, since only a few of many groups are described.
    describe: Callable[[], str]

    @staticmethod
    def from_finding(value: float | None, has_passed: bool, finding: str) -> "Measurement":
        """Return a measurement whose clause is `finding`."""
        return Measurement(value, has_passed, lambda: finding)


FIRST_RUN_MEASUREMENT = Measurement.from_finding(
    None, True, "no earlier run is comparable, since this is the first"
)


def measure_input_rows(min_count: int, row_count: int) -> Measurement:
    """Measure `--min-rows` on all `row_count` input rows, so that only a failure is final."""
    finding = f"the input has {row_count:,} rows"
    return Measurement.from_finding(row_count, row_count >= min_count, finding)


def measure_valid_rows(
    min_count: int, valid_count: int, invalid_count: int, reasons: str
) -> Measurement:
    """Measure `--min-rows`. `reasons` says why the invalid rows are invalid, if that is known."""
    finding = f"there are {valid_count:,} valid rows"
    if invalid_count:
        finding += f" and {invalid_count:,} invalid ones{_format_reasons(reasons)}"
    return Measurement.from_finding(valid_count, valid_count >= min_count, finding)


def measure_row_change(max_change: float, baseline: Baseline, row_count: int) -> Measurement:
    """Measure `--max-row-change` on `row_count` input rows."""
    previous_count = baseline.input_row_count
    if baseline.is_first_input:
        return FIRST_RUN_MEASUREMENT
    if not previous_count:
        finding = (
            "the model has no record of a comparable number of rows. Give the OUTPUT of its "
            "run as --previous, or omit the gate for this run"
        )
        return Measurement.from_finding(None, False, finding)
    finding = f"the input went from {previous_count:,} to {row_count:,} rows"
    change = abs(row_count - previous_count) / previous_count
    return Measurement.from_finding(change, change <= max_change, finding)


def measure_duplicate_share(
    max_share: float, id_column: str, counts: IdCounts, row_count: int
) -> Measurement:
    """Measure `--max-duplicate-share`. `counts` are those of `id_column` in `row_count` rows."""
    if not counts.row_count:
        finding = f"the id column '{id_column}' is null in every row"
        return Measurement.from_finding(None, False, finding)
    share = counts.duplicate_count / row_count
    finding = f"{counts.duplicate_count:,} of {row_count:,} rows repeat an id in '{id_column}'"
    return Measurement.from_finding(share, share <= max_share, finding)


def measure_invalid_rows(
    max_share: float, valid_count: int, invalid_count: int, reasons: str
) -> Measurement:
    """Measure `--max-invalid-share` without imputed and unseen values; only a failure is final."""
    total_count = valid_count + invalid_count
    share = invalid_count / max(total_count, 1)
    finding = f"{invalid_count:,} of {total_count:,} rows are invalid{_format_reasons(reasons)}"
    return Measurement.from_finding(share, share <= max_share, finding)


def measure_invalid_share(max_share: float, metrics: WriteMetrics) -> Measurement:
    """Measure `--max-invalid-share` on the `metrics` of a write."""
    affected_count = metrics.invalid_row_count + metrics.imputed_or_unseen_row_count
    clauses = [
        f"{affected_count:,} of {metrics.total_row_count:,} rows are invalid, imputed or of "
        "an unseen category",
        list_column_counts("invalid", metrics.invalid_counts_by_column),
        list_column_counts("imputed", metrics.imputed_counts_by_column),
        list_column_counts("unseen", metrics.unseen_counts_by_column),
    ]
    share = affected_count / max(metrics.total_row_count, 1)
    return Measurement.from_finding(share, share <= max_share, "; ".join(filter(None, clauses)))


def measure_cluster_size(min_size: float, model: FittedModel) -> Measurement:
    """Measure `--min-cluster-size`, for which a `min_size` below 1 is a fraction of the rows."""
    sizes = model.state.stats.sizes
    size = int(sizes.min())
    row_count = int(sizes.sum())
    cluster_id = int(model.state.cluster_ids[sizes.argmin()])

    def describe() -> str:
        return (
            f"the smallest cluster, {cluster_id} ({model.cluster_names[cluster_id]}), has "
            f"{size:,} of {row_count:,} rows"
        )

    value = size if min_size >= 1 else size / row_count
    return Measurement(value, size >= resolve_row_count(min_size, row_count), describe)


def measure_drift(max_drift: float, previous: ModelState | None, model: FittedModel) -> Measurement:
    """Measure `--max-drift`, which also fails if a cluster of `previous` is gone."""
    if previous is None:
        return FIRST_RUN_MEASUREMENT
    assert model.alignment
    match = max(model.alignment, key=lambda match: match.drift)
    previous_ids = previous.cluster_ids.tolist()
    retired_ids = set(previous_ids) - set(model.state.cluster_ids.tolist())

    def describe() -> str:
        finding = f"cluster {match.id} has the largest drift"
        if match.drift > max_drift:
            old_center = get_center(previous, match.previous_id)
            new_center = get_center(model.state, match.id)
            finding += f"; {describe_shift(previous, old_center, new_center)}"
        if retired_ids:
            retired_id = min(retired_ids)
            name = generate_cluster_names(previous)[previous_ids.index(retired_id)]
            finding += f"; cluster {retired_id} no longer exists ({name}), which no limit allows"
        return finding

    return Measurement(match.drift, match.drift <= max_drift and not retired_ids, describe)


def measure_population_shift(
    max_shift: float, baseline: Baseline, sizes: Mapping[int, int], list_columns: Callable[[], str]
) -> Measurement:
    """Measure `--max-population-shift` on the input rows' `sizes`, by cluster id.

    `list_columns` returns a clause on the columns that moved most. Only a failure calls it.
    """
    if baseline.state is None:
        return FIRST_RUN_MEASUREMENT
    old_sizes = baseline.sizes_by_cluster_id
    shift = compute_population_shift(old_sizes, sizes)
    if shift is None:
        finding = "the earlier model has no cluster sizes. Omit the gate for this run"
        return Measurement.from_finding(None, False, finding)
    has_passed = shift <= max_shift

    def describe() -> str:
        terms = compute_shift_terms(old_sizes, sizes)
        cluster_id = max(terms, key=terms.__getitem__)
        old_share = compute_shares(old_sizes).get(cluster_id, 0)
        new_share = compute_shares(sizes).get(cluster_id, 0)
        finding = f"cluster {cluster_id} went from {old_share:.1%} to {new_share:.1%} of the rows"
        return finding if has_passed else f"{finding}; {list_columns()}"

    return Measurement(shift, has_passed, describe)


def measure_moved_share(
    max_share: float,
    id_column: str | None,
    previous: ModelState | None,
    state: ModelState,
    moves: Sequence[ClusterMove] | None,
) -> Measurement:
    """Measure `--max-moved-share`, which also fails if no row is in both runs."""
    if previous is None:
        return FIRST_RUN_MEASUREMENT
    if not moves:
        finding = (
            f"no value of the id column '{id_column}' has a cluster in both runs, so moves "
            "cannot be checked. If the ids changed on purpose, pass --max-moved-share 1 for "
            "this run"
        )
        return Measurement.from_finding(None, False, finding)
    returning_count, moved_count = count_moved_rows(moves)
    share = moved_count / returning_count
    has_passed = share <= max_share

    def describe() -> str:
        finding = (
            f"{moved_count:,} of {returning_count:,} returning rows ({share:.1%}) changed cluster"
        )
        if has_passed:
            return finding
        changes = (move for move in moves if move.previous_id != move.current_id)
        move = max(changes, key=lambda move: move.row_count)
        old_center = get_center(previous, move.previous_id)
        new_center = get_center(state, move.current_id)
        return (
            f"{finding}; for the {move.row_count:,} that went from cluster {move.previous_id} to "
            f"{move.current_id}, {describe_shift(previous, old_center, new_center)}"
        )

    return Measurement(share, has_passed, describe)


def list_column_counts(adjective: str, counts_by_column: Counter[str]) -> str:
    """Return a clause with the largest of `counts_by_column`, or "" if there are none."""
    names = sorted(counts_by_column, key=lambda name: (-counts_by_column[name], name))
    texts = [f"'{name}' ({counts_by_column[name]:,})" for name in names[:_MAX_NAMED_COLUMNS]]
    if len(names) > _MAX_NAMED_COLUMNS:
        texts.append("and more")
    return f"{adjective} values in {', '.join(texts)}" if texts else ""


def _format_reasons(reasons: str) -> str:
    return f": {reasons}" if reasons else ""
