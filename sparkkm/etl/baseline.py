"""What a run is compared with: the run before it in `fit`, and the model in `predict`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sparkkm.core.model_state import ModelState
from sparkkm.etl.config import JobConfig
from sparkkm.etl.run_order import is_same_run
from sparkkm.etl.writers.summary import get_setting

if TYPE_CHECKING:
    from sparkkm.etl.previous_run import PreviousRun
    from sparkkm.ml.model import ClusteringModel

# The share of a cluster without rows, for which the population stability index would be infinite.
_EMPTY_CLUSTER_SHARE = 1e-4


@dataclass(frozen=True)
class Baseline:
    """The model and the row counts with which a run is compared.

    Attributes:
        state: The previous model, or that of `predict`. None on the first run.
        input_row_count: The rows of the comparable input, valid or not. None if there is none.
        update_row_count: The input rows of the latest earlier run with `--update`, if known.
        is_first_input: Whether no earlier run read a comparable input.
    """

    state: ModelState | None = None
    input_row_count: int | None = None
    update_row_count: int | None = None
    is_first_input: bool = False

    @staticmethod
    def from_previous_run(
        job: JobConfig, previous: "PreviousRun[ClusteringModel] | None"
    ) -> "Baseline":
        """Return the baseline of a fit: an update's rows for an update, and else all the rows."""
        if not (previous and previous.is_earlier_run):
            return Baseline(is_first_input=True)
        state = previous.model.state
        summary = previous.summary
        was_update = bool(get_setting(summary, "update"))
        update_count = summary.get("update_input_rows")
        if is_same_run(job.run_id, summary):
            # This is the summary of the first attempt, which recorded its own baseline.
            row_count = summary.get("previous_input_rows")
            is_first_input = "previous_input_rows" in summary and row_count is None
            if job.update:
                return Baseline(state, row_count, row_count, is_first_input)
            return Baseline(state, row_count or _count_model_rows(state), update_count)
        summary_count = summary["rows"] + summary["invalid_rows"] if summary else None
        if was_update:
            update_count = summary_count
        if job.update:
            is_first_update = bool(summary) and update_count is None
            return Baseline(state, update_count, update_count, is_first_update)
        row_count = summary_count if summary and not was_update else _count_model_rows(state)
        return Baseline(state, row_count, update_count)

    @staticmethod
    def from_model(state: ModelState) -> "Baseline":
        """Return the baseline of `predict` with the model `state`."""
        return Baseline(state, _count_model_rows(state))

    @property
    def sizes_by_cluster_id(self) -> dict[int, int]:
        """The rows in each cluster of the model. It is empty without a model."""
        if self.state is None:
            return {}
        sizes = self.state.stats.sizes.tolist()
        return dict(zip(self.state.cluster_ids.tolist(), sizes, strict=True))

    def build_summary(self, job: JobConfig, input_row_count: int | None) -> dict[str, Any]:
        """Return the entries of summary.json from which a rerun or the next run gets its counts."""
        return {
            "previous_input_rows": self.input_row_count,
            "update_input_rows": input_row_count if job.update else self.update_row_count,
        }


def compute_population_shift(
    old_sizes: Mapping[int, int], new_sizes: Mapping[int, int]
) -> float | None:
    """Return the population stability index of sizes by cluster id; None if a side has no rows."""
    terms = compute_shift_terms(old_sizes, new_sizes)
    return math.fsum(terms.values()) if terms else None


def compute_shift_terms(
    old_sizes: Mapping[int, int], new_sizes: Mapping[int, int]
) -> dict[int, float]:
    """Return each cluster's term of the population stability index: (q - p) ln(q / p)."""
    old_shares = compute_shares(old_sizes)
    new_shares = compute_shares(new_sizes)
    terms = {}
    for cluster_id in sorted(old_shares | new_shares) if old_shares and new_shares else ():
        old_share = old_shares.get(cluster_id, _EMPTY_CLUSTER_SHARE)
        new_share = new_shares.get(cluster_id, _EMPTY_CLUSTER_SHARE)
        terms[cluster_id] = (new_share - old_share) * math.log(new_share / old_share)
    return terms


def compute_shares(sizes_by_cluster_id: Mapping[int, int]) -> dict[int, float]:
    """Return the fraction of the rows in each cluster that has any."""
    row_count = sum(sizes_by_cluster_id.values())
    return {
        cluster_id: size / row_count for cluster_id, size in sizes_by_cluster_id.items() if size
    }


def _count_model_rows(state: ModelState) -> int | None:
    """Return the number of rows that `state` holds, or None for MLlib's, which has no sizes."""
    return int(state.stats.sizes.sum()) or None
