"""The quality gates under `--group-by`, which each group must pass as if it were the input."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from sparkkm.errors import SparkRequiredError
from sparkkm.etl import gate_measures as measures
from sparkkm.etl.baseline import Baseline, compute_population_shift
from sparkkm.etl.duplicates import IdCounts, count_group_duplicate_ids
from sparkkm.etl.gate_measures import Measurement
from sparkkm.etl.gates import (
    GateRecorder,
    describe_input_shift,
    format_gate_value,
    has_moved_share_gate,
)
from sparkkm.etl.grouped.counts import WrittenGroups, count_group_rows
from sparkkm.etl.grouped.keys import GroupKeys
from sparkkm.etl.grouped.models import GroupModels
from sparkkm.etl.rows_table import RowsTable
from sparkkm.etl.writers.metrics import WriteMetrics

# The failing groups of one gate that its message names, and that summary.json lists.
_MAX_NAMED_GROUPS = 10
_MAX_LISTED_GROUPS = 1000
# The fraction of all rows that may be in failed groups, unless a gate decides about those groups.
_MAX_FAILED_ROW_FRACTION = 0.5


class _GroupValue(NamedTuple):
    """A gate's value in the group `text`."""

    text: str
    value: float | None
    passed: bool


@dataclass
class GroupGateChecker(GateRecorder):
    """Checks the gates of a job in each group, each as soon as its values are known."""

    keys: GroupKeys
    # The previous model, or that of `predict`. None on the first run.
    baseline: GroupModels | None
    # The population stability index of each group that has one, by key text.
    population_shifts: dict[str, float] = field(default_factory=dict, init=False)
    # By gate, from the worst to the least bad.
    _failing_groups: dict[str, list[_GroupValue]] = field(default_factory=dict, init=False)

    def check_input(self, id_column: str | None) -> None:
        """Check the gates that need no model, and count the duplicates in `id_column`."""
        job = self.job
        row_counts: Mapping[str, int] = {}
        if self._has_input_gates:
            row_counts = count_group_rows(self.table.rows, self.keys)
            self.input_row_count = sum(row_counts.values())
        if (min_count := job.min_rows) is not None:
            if not row_counts:
                self._record_failure("min_rows", measures.measure_input_rows(min_count, 0))
            self._check_groups(
                "min_rows",
                row_counts,
                lambda text: measures.measure_input_rows(min_count, row_counts[text]),
                is_final=False,
            )
        if job.max_row_change is not None:
            self._check_row_change(job.max_row_change, row_counts)
        if id_column is not None:
            self._check_duplicates(id_column, row_counts)
        self._raise_failures()

    def check_model(self, models: GroupModels) -> None:
        """Check the gates that the newly fitted `models` decide."""
        job = self.job

        def get_row_counts(text: str) -> tuple[int, int, str]:
            info = models.infos[text]
            return info.valid_row_count, info.invalid_row_count, info.cause.removesuffix(".")

        if (min_count := job.min_rows) is not None:
            self._check_groups(
                "min_rows",
                models.infos,
                lambda text: measures.measure_valid_rows(min_count, *get_row_counts(text)),
            )
        if (max_share := job.max_invalid_share) is not None:
            self._check_groups(
                "max_invalid_share",
                models.infos,
                lambda text: measures.measure_invalid_rows(max_share, *get_row_counts(text)),
                is_final=False,
            )
        if job.min_rows is None and job.max_invalid_share is None:
            self._check_failed_groups(models)
        if (min_size := job.min_cluster_size) is not None:
            self._check_groups(
                "min_cluster_size",
                models.fitted_texts,
                lambda text: measures.measure_cluster_size(min_size, models.get_model(text)),
            )
        if (max_drift := job.max_drift) is not None:
            self._check_groups(
                "max_drift",
                models.fitted_texts,
                lambda text: measures.measure_drift(
                    max_drift, self._get_baseline(text).state, models.get_model(text)
                ),
            )
        self._check_population_shift(models, models.fitted_texts, models.get_sizes)
        self._raise_failures()

    def check_fit_assignments(
        self, models: GroupModels, metrics: WriteMetrics, written: WrittenGroups
    ) -> None:
        """Check the remaining gates of `fit`, on the counters of its write."""
        job = self.job
        self._check_input_unchanged(metrics)
        self._check_invalid_share(written)

        def measure_moves(text: str) -> Measurement:
            assert job.max_moved_share is not None
            previous_state = self._get_baseline(text).state
            state = models.get_model(text).state
            moves = written.get_metrics(text).moves
            return measures.measure_moved_share(
                job.max_moved_share, job.id, previous_state, state, moves
            )

        if has_moved_share_gate(job):
            self._check_groups("max_moved_share", models.fitted_texts, measure_moves)
        self._raise_failures()

    def check_predictions(self, metrics: WriteMetrics) -> None:
        """Check the remaining gates of `predict`, on the `metrics` of its write."""
        written = WrittenGroups().add_metrics(metrics)
        models = self.baseline
        assert models is not None
        self._check_input_unchanged(metrics)

        def measure_rows(min_count: int, text: str) -> Measurement:
            counts = written.get_metrics(text)
            reasons = "" if models.get_sizes(text) else "the group has no model"
            return measures.measure_valid_rows(
                min_count, counts.valid_row_count, counts.invalid_row_count, reasons
            )

        if self.job.min_rows is not None:
            self._check_groups("min_rows", written, partial(measure_rows, self.job.min_rows))
        self._check_invalid_share(written)
        sizes = {text: written.get_metrics(text).sizes_by_cluster_id for text in written}
        self._check_population_shift(models, filter(sizes.get, sizes), sizes.__getitem__)
        self._raise_failures()

    def build_summary(self) -> dict[str, Any]:
        """Return the summary.json entries of the gates, each with the groups that fail it."""
        summary = super().build_summary()
        for gate in summary["gates"]:
            groups = self._failing_groups.get(gate["name"], [])
            gate["failing_group_count"] = len(groups)
            gate["failing_groups"] = [
                {"key": self.keys.to_json(group.text), "value": group.value}
                for group in groups[:_MAX_LISTED_GROUPS]
            ]
        return summary

    def _get_baseline(self, text: str) -> Baseline:
        """Return what the group `text` is compared with. A new group is in its first run."""
        if self.baseline is None:
            return Baseline(is_first_input=True)
        return Baseline(self.baseline.get_state(text))

    def _check_failed_groups(self, models: GroupModels) -> None:
        """Fail `--max-invalid-share`, which is unset, if most rows are in failed groups."""
        infos = models.infos
        row_count = sum(info.row_count for info in infos.values())
        texts = [text for text, info in infos.items() if info.error]
        failed_row_count = sum(infos[text].row_count for text in texts)
        fraction = failed_row_count / row_count
        if fraction <= _MAX_FAILED_ROW_FRACTION:
            return
        texts.sort(key=lambda text: -infos[text].row_count)
        groups = [_GroupValue(text, infos[text].row_count / row_count, False) for text in texts]
        finding = (
            f"{failed_row_count:,} of {row_count:,} rows are in groups that could not be fitted. "
            f"{self._list_failing_groups(groups, len(infos), False)}; in "
            f"{self.keys.format_label(texts[0])}: {infos[texts[0]].cause.removesuffix('.')}. To "
            "publish the other groups regardless, set --max-invalid-share 1"
        )
        self._failing_groups["max_invalid_share"] = groups
        measurement = Measurement.from_finding(fraction, False, finding)
        self._record_result("max_invalid_share", measurement, _MAX_FAILED_ROW_FRACTION)

    def _check_row_change(self, max_change: float, row_counts: Mapping[str, int]) -> None:
        """Check `--max-row-change`, for which a group that is gone has a change of 1."""
        infos = self.baseline.infos if self.baseline else {}

        def measure_change(text: str) -> Measurement:
            previous_count = infos[text].row_count if text in infos else None
            baseline = Baseline(None, previous_count, is_first_input=text not in infos)
            return measures.measure_row_change(max_change, baseline, row_counts.get(text, 0))

        self._check_groups("max_row_change", infos.keys() | row_counts.keys(), measure_change)

    def _check_duplicates(self, id_column: str, row_counts: Mapping[str, int]) -> None:
        """Count the ids that repeat within a group, and check the gate if it is set."""
        rows, text_column = self.keys.add_text_column(self.table.rows)
        try:
            counts = count_group_duplicate_ids(rows, id_column, self.table.time_zone, text_column)
        except SparkRequiredError as error:
            self._skip_duplicates(error)
            return
        self.duplicate_id_count = sum(count.duplicate_count for count in counts.values())
        if (max_share := self.job.max_duplicate_share) is not None:
            self._check_groups(
                "max_duplicate_share",
                row_counts,
                lambda text: measures.measure_duplicate_share(
                    max_share, id_column, counts.get(text, IdCounts(0, 0)), row_counts[text]
                ),
            )

    def _check_invalid_share(self, written: WrittenGroups) -> None:
        if (max_share := self.job.max_invalid_share) is not None:
            self._check_groups(
                "max_invalid_share",
                written,
                lambda text: measures.measure_invalid_share(max_share, written.get_metrics(text)),
            )

    def _check_population_shift(
        self,
        models: GroupModels,
        texts: Iterable[str],
        get_sizes: Callable[[str], Mapping[int, int]],
    ) -> None:
        """Measure the shift of the input rows in the groups `texts`, and check it if it is set."""
        texts = list(texts)
        if self.baseline:
            for text in texts:
                shift = compute_population_shift(self.baseline.get_sizes(text), get_sizes(text))
                if shift is not None:
                    self.population_shifts[text] = shift
        self.population_shift = max(self.population_shifts.values(), default=None)

        def list_columns(baseline: Baseline, text: str) -> str:
            rows = self.keys.select_group(self.table.rows, text)
            table = RowsTable(rows, self.table.time_zone)
            return describe_input_shift(baseline, models.get_model(text), table)

        def measure_shift(max_shift: float, text: str) -> Measurement:
            baseline = self._get_baseline(text)
            return measures.measure_population_shift(
                max_shift, baseline, get_sizes(text), partial(list_columns, baseline, text)
            )

        if (max_shift := self.job.max_population_shift) is not None:
            self._check_groups("max_population_shift", texts, partial(measure_shift, max_shift))

    def _check_groups(
        self,
        name: str,
        texts: Iterable[str],
        measure_group: Callable[[str], Measurement],
        is_final: bool = True,
    ) -> None:
        """Measure the gate `name` in the groups `texts`, and record it with the worst value.

        Unless `is_final`, only a failure is recorded, and a later step decides the gate otherwise.
        """
        groups = [_GroupValue(text, *measure_group(text)[:2]) for text in texts]
        groups.sort(key=partial(_rank_group, name.startswith("min_")))
        failing_groups = [group for group in groups if not group.passed]
        max_count = self.job.max_failing_groups or 0
        allowed_count = max_count if max_count >= 1 else max_count * len(groups)
        # 0.29 * 100 is less than 29.
        has_passed = len(failing_groups) <= round(allowed_count, 6)
        if not groups or (has_passed and not is_final):
            return
        worst = groups[0]
        finding = measure_group(worst.text).describe()
        if worst.value is not None or not worst.passed:
            finding = (
                f"{self._list_failing_groups(failing_groups, len(groups), has_passed)}; in "
                f"{self.keys.format_label(worst.text)}, {finding}"
            )
        self._failing_groups[name] = failing_groups
        self._record_result(name, Measurement.from_finding(worst.value, has_passed, finding))

    def _list_failing_groups(
        self, failing_groups: list[_GroupValue], group_count: int, is_allowed: bool
    ) -> str:
        """Return a clause that names the first `failing_groups`, of `group_count` groups in all."""
        if not failing_groups:
            return f"all {group_count:,} groups pass"
        labels = [
            f"{self.keys.format_label(group.text)} ({format_gate_value(group.value)})"
            for group in failing_groups[:_MAX_NAMED_GROUPS]
        ]
        if len(failing_groups) > _MAX_NAMED_GROUPS:
            labels.append(f"and {len(failing_groups) - _MAX_NAMED_GROUPS:,} more")
        remark = ", which --max-failing-groups allows" if is_allowed else ""
        return (
            f"{len(failing_groups):,} of {group_count:,} groups fail{remark}: {', '.join(labels)}"
        )


def _rank_group(is_minimum: bool, group: _GroupValue) -> tuple[bool, float, str]:
    """Return a sort key that puts failing groups first, and then the worst values."""
    if group.value is None:
        return group.passed, math.inf, group.text
    return group.passed, group.value if is_minimum else -group.value, group.text
