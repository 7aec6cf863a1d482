"""Quality gates: limits on a job's input and result. A run that fails one is not published."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from sparkkm.core.model import FittedModel
from sparkkm.errors import GateError, InputError, SparkRequiredError, escape_control_characters
from sparkkm.etl import gate_measures as measures
from sparkkm.etl.baseline import Baseline, compute_population_shift
from sparkkm.etl.column_shifts import compute_input_mean, compute_model_mean, describe_shift
from sparkkm.etl.config import JobConfig
from sparkkm.etl.duplicates import count_duplicate_ids
from sparkkm.etl.gate_measures import Measurement
from sparkkm.etl.options import format_flag
from sparkkm.etl.rows import INPUT_CHANGED_MESSAGE
from sparkkm.etl.rows_table import RowsTable
from sparkkm.etl.writers.metrics import WriteMetrics

log = logging.getLogger("sparkkm")


class GateResult(NamedTuple):
    """The outcome of one gate. `gates` in summary.json stores these field names."""

    # The option, as a key of the job file.
    name: str
    # In the unit of `limit`. None if there was nothing to measure.
    value: float | None
    limit: float
    passed: bool
    # A sentence with all the other fields, as it is logged.
    message: str
    # What was measured, such as the columns or the clusters that caused a failure.
    details: str


def has_moved_share_gate(job: JobConfig) -> bool:
    """Whether `--max-moved-share` is in force. The value 1 turns it off."""
    return job.max_moved_share not in (None, 1)


def check_scorable(job: JobConfig, metrics: WriteMetrics) -> None:
    """Raise InputError if no row is valid, or if most rows have an unseen category in one column.

    This applies to an existing model even if no gate is set. `--max-invalid-share 1` accepts
    unseen categories.
    """
    if metrics.invalid_row_count and not metrics.valid_row_count:
        raise InputError(
            f"All {metrics.invalid_row_count:,} rows are invalid for this model. Run with "
            "--invalid error to see why."
        )
    if not metrics.valid_row_count:
        raise InputError("The input has no rows. Check its path and any filter on it.")
    for name, unseen_count in metrics.unseen_counts_by_column.items():
        if 2 * unseen_count > metrics.total_row_count and job.max_invalid_share != 1:
            raise InputError(
                f"'{name}' has a category that the model never saw in {unseen_count:,} of "
                f"{metrics.total_row_count:,} rows. Spell them as at the fit, fit again, or accept "
                "them with --max-invalid-share 1."
            )


@dataclass
class GateRecorder:
    """The results of the gates of `job` on the rows of `table`, so far.

    Each public method of a subclass logs and records the gates that it decides. If any of them
    fails, it then raises a GateError that lists those.
    """

    job: JobConfig
    table: RowsTable
    results: list[GateResult] = field(default_factory=list, init=False)
    # Each of these is None until it is measured.
    input_row_count: int | None = field(default=None, init=False)
    duplicate_id_count: int | None = field(default=None, init=False)
    population_shift: float | None = field(default=None, init=False)

    def build_summary(self) -> dict[str, Any]:
        """Return the summary.json entries of the gates that were decided, and of their measures."""
        return {
            "gates": [result._asdict() for result in self.results],
            "duplicate_ids": self.duplicate_id_count,
            "population_shift": self.population_shift,
        }

    @property
    def _has_input_gates(self) -> bool:
        """Whether a gate needs the number of input rows before the model."""
        job = self.job
        limits = (job.min_rows, job.max_row_change, job.max_duplicate_share)
        return any(limit is not None for limit in limits)

    def _check_input_unchanged(self, metrics: WriteMetrics) -> None:
        """Raise InputError if the written rows are not those that `check_input` counted."""
        if self.input_row_count not in (None, metrics.total_row_count):
            raise InputError(INPUT_CHANGED_MESSAGE)

    def _skip_duplicates(self, error: SparkRequiredError) -> None:
        """Log that the local engine cannot hold the ids, or raise `error` if a gate needs them."""
        if self.job.max_duplicate_share is not None:
            raise error
        log.info("duplicate ids are not counted, because %s", error.reason)

    def _record_result(
        self, name: str, measurement: Measurement, limit: float | None = None
    ) -> None:
        """Log and keep the result of the gate `name`. The default `limit` is that of the job."""
        value, has_passed, describe = measurement
        limit = getattr(self.job, name) if limit is None else limit
        value_text = "no value" if value is None else f"value {format_gate_value(value)}"
        outcome = "passed" if has_passed else "failed"
        details = escape_control_characters(describe())
        message = f"{format_flag(name)} {outcome} ({value_text}, limit {limit:.15g}): {details}"
        log.log(logging.INFO if has_passed else logging.WARNING, "gate: %s", message)
        self.results.append(GateResult(name, value, limit, has_passed, message, details))

    def _record_failure(self, name: str, measurement: Measurement) -> None:
        """Record `measurement` if it failed. If it passed, a later step decides the gate."""
        if not measurement.passed:
            self._record_result(name, measurement)

    def _raise_failures(self) -> None:
        messages = [result.message for result in self.results if not result.passed]
        if messages:
            raise GateError(f"Nothing was published: {'. '.join(messages)}.")


@dataclass
class GateChecker(GateRecorder):
    """Checks the gates of a job with one model, each as soon as its value is known."""

    baseline: Baseline

    def check_input(self, id_column: str | None) -> None:
        """Check the gates that need no model, and count the duplicates in `id_column`."""
        job = self.job
        if self._has_input_gates:
            self.input_row_count = row_count = self.table.rows.count_rows()
            if job.min_rows is not None:
                self._record_failure(
                    "min_rows", measures.measure_input_rows(job.min_rows, row_count)
                )
            if job.max_row_change is not None:
                change = measures.measure_row_change(job.max_row_change, self.baseline, row_count)
                self._record_result("max_row_change", change)
        if id_column is not None:
            self._check_duplicates(id_column)
        self._raise_failures()

    def check_model(self, model: FittedModel, input_sizes: Mapping[int, int]) -> None:
        """Check the gates that a newly trained `model` decides.

        `input_sizes` has the number of input rows by cluster id, without those of earlier updates.
        """
        assert model.training is not None
        job = self.job
        valid_count = sum(input_sizes.values())
        invalid_count = model.training.invalid_row_count
        reasons = model.training.invalid_reasons
        self._check_min_rows(valid_count, invalid_count, reasons)
        if (max_share := job.max_invalid_share) is not None:
            share = measures.measure_invalid_rows(max_share, valid_count, invalid_count, reasons)
            self._record_failure("max_invalid_share", share)
        if job.min_cluster_size is not None:
            size = measures.measure_cluster_size(job.min_cluster_size, model)
            self._record_result("min_cluster_size", size)
        if job.max_drift is not None:
            drift = measures.measure_drift(job.max_drift, self.baseline.state, model)
            self._record_result("max_drift", drift)
        self._check_population_shift(model, input_sizes)
        self._raise_failures()

    def check_fit_assignments(self, model: FittedModel, metrics: WriteMetrics) -> None:
        """Check the remaining gates of `fit`, on the `metrics` of its write."""
        job = self.job
        self._check_input_unchanged(metrics)
        self._check_invalid_share(metrics)
        if has_moved_share_gate(job):
            assert job.max_moved_share is not None
            share = measures.measure_moved_share(
                job.max_moved_share, job.id, self.baseline.state, model.state, metrics.moves
            )
            self._record_result("max_moved_share", share)
        self._raise_failures()

    def check_predictions(self, model: FittedModel, metrics: WriteMetrics) -> None:
        """Check the remaining gates of `predict`, on the `metrics` of its write."""
        self._check_input_unchanged(metrics)
        reasons = measures.list_column_counts("invalid", metrics.invalid_counts_by_column)
        self._check_min_rows(metrics.valid_row_count, metrics.invalid_row_count, reasons)
        self._check_invalid_share(metrics)
        self._check_population_shift(model, metrics.sizes_by_cluster_id)
        self._raise_failures()

    def _check_duplicates(self, id_column: str) -> None:
        """Count the duplicates in `id_column`, and check `--max-duplicate-share` if it is set."""
        max_share = self.job.max_duplicate_share
        try:
            counts = count_duplicate_ids(self.table.rows, id_column, self.table.time_zone)
        except SparkRequiredError as error:
            self._skip_duplicates(error)
            return
        self.duplicate_id_count = counts.duplicate_count
        if max_share is not None and (row_count := self.input_row_count):
            share = measures.measure_duplicate_share(max_share, id_column, counts, row_count)
            self._record_result("max_duplicate_share", share)

    def _check_min_rows(self, valid_count: int, invalid_count: int, reasons: str) -> None:
        """Check `--min-rows`. `reasons` names the columns of the invalid rows."""
        if (min_count := self.job.min_rows) is not None:
            count = measures.measure_valid_rows(min_count, valid_count, invalid_count, reasons)
            self._record_result("min_rows", count)

    def _check_invalid_share(self, metrics: WriteMetrics) -> None:
        if self.job.max_invalid_share is not None:
            share = measures.measure_invalid_share(self.job.max_invalid_share, metrics)
            self._record_result("max_invalid_share", share)

    def _check_population_shift(self, model: FittedModel, sizes: Mapping[int, int]) -> None:
        """Measure the shift of the input rows' `sizes`, and check it if the gate is set."""
        baseline = self.baseline
        self.population_shift = compute_population_shift(baseline.sizes_by_cluster_id, sizes)
        list_columns = partial(describe_input_shift, baseline, model, self.table)
        if (max_shift := self.job.max_population_shift) is not None:
            shift = measures.measure_population_shift(max_shift, baseline, sizes, list_columns)
            self._record_result("max_population_shift", shift)


def describe_input_shift(baseline: Baseline, model: FittedModel, table: RowsTable) -> str:
    """Return a clause on the columns of `table` that moved most since `baseline`, by one scan."""
    assert baseline.state is not None
    input_mean = compute_input_mean(model, table)
    return describe_shift(baseline.state, compute_model_mean(baseline.state), input_mean)


def format_gate_value(value: float | None) -> str:
    """Return a count in full, a fraction with four digits, and "no value" for None."""
    if value is None:
        return "no value"
    return str(value) if isinstance(value, int) else f"{value:.4g}"
