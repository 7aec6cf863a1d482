"""The rules of `--update`: the model's settings stay, and no run's rows are lost or repeated."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from sparkkm.errors import InputError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.options import PARAM_TO_OPTION, format_flag
from sparkkm.etl.run_order import is_same_run
from sparkkm.etl.storage.models import AnyModel
from sparkkm.etl.storage.path import StoragePath
from sparkkm.etl.writers.ownership import EARLIER_MODEL_PATH
from sparkkm.etl.writers.summary import get_setting
from sparkkm.ml.model import ClusteringModel
from sparkkm.params import OUTPUT_FIELD_BY_PARAM

# The Params that an update may set differently from the first fit.
_CHANGEABLE_PARAMS = {
    *OUTPUT_FIELD_BY_PARAM,
    "topN",
    "idCol",
    "weightCol",
    "handleInvalid",
    "effort",
    "maxIter",
    "costTol",
    "seed",
}
# A full fit may lack some rows that were deleted at the source after an update added them.
_MIN_KEPT_FRACTION = 0.9
# Relative. Another partitioning of the same rows adds their costs in another order.
_COST_TOLERANCE = 1e-6


def prepare_model_for_update(
    previous_model: ClusteringModel,
    job: JobConfig,
    params: Mapping[str, Any],
    features: Sequence[str] | None,
) -> ClusteringModel:
    """Return a copy of `previous_model` with those of the job's `params` that an update may change.

    The other `params`, `--k` and `features` may repeat the model's values. Any that differs, like
    a model that cannot be updated, raises InputError.
    """
    previous_model.core.check_updatable()
    saved_params = previous_model.get_param_values()
    conflicts = [
        PARAM_TO_OPTION[name]
        for name, value in params.items()
        if name not in _CHANGEABLE_PARAMS and (value or None) != (saved_params[name] or None)
    ]
    if job.k and previous_model.getK() not in job.k:
        conflicts.append("k")
    saved_features = {
        column.name.lower() for column in previous_model.state.pipeline.schema.columns
    }
    if features is not None and {name.lower() for name in features} != saved_features:
        conflicts.append("features")
    if conflicts:
        raise InputError(
            "An update keeps the previous model's settings, and the job gives other values for "
            f"{', '.join(map(format_flag, conflicts))}. Omit those; or omit --update, and give all "
            "the rows."
        )
    model = previous_model.copy()
    model.setParams(**{name: params[name] for name in params if name in _CHANGEABLE_PARAMS})
    return model


def check_run_id(
    job: JobConfig, model: AnyModel, summary: Mapping[str, Any], directory: StoragePath
) -> None:
    """Raise InputError if the job's run id would add rows twice, or replace an update by a fit.

    `model` and `summary` are from `directory`. A rerun must be of the same kind as the original
    run, because a full fit reads all the rows and an update only the new ones.
    """
    is_rerun = is_same_run(job.run_id, summary)
    is_rerun_of_update = is_rerun and get_setting(summary, "update")
    if job.update and not is_rerun_of_update and (is_rerun or job.run_id in model.runIds):
        message = (
            f"The model in {directory} has the rows of run '{job.run_id}' already, so nothing was "
            "changed. Only the latest update can be run again. Give new rows a new --run-id."
        )
        earlier_model = directory / EARLIER_MODEL_PATH
        if is_rerun and earlier_model.exists():
            message += f" If that run was meant to be an update, give --previous {earlier_model}."
        raise InputError(message)
    if is_rerun_of_update and not job.update:
        raise InputError(
            f"The run '{job.run_id}' was an update. Add --update to run it again, or give a fit "
            "of all the rows a new --run-id."
        )


def check_reproduces_update(
    summary: Mapping[str, Any], kept_summary: Mapping[str, Any], live_summary: Mapping[str, Any]
) -> None:
    """Raise InputError if a late rerun of an update that the live model includes has changed.

    `summary` is that of the rerun, and `kept_summary` that of the attempt which it would replace.
    """
    run_id = summary["run_id"]
    # The first run of a series is a full fit, whose rerun continues from its own centers.
    is_first_run = summary.get("run_ids") == [run_id]
    is_unchanged = summary["rows"] == kept_summary["rows"] and (
        is_first_run or math.isclose(summary["cost"], kept_summary["cost"], rel_tol=_COST_TOLERANCE)
    )
    if not is_unchanged and run_id in live_summary.get("run_ids", []):
        raise InputError(
            f"Nothing was changed: this rerun of update '{run_id}' has another result than the one "
            "that the live model includes. To correct its rows, roll back to that run with "
            "`sparkkm rollback`, and run it and the later updates again."
        )


def count_accumulated_rows(job: JobConfig, summary: Mapping[str, Any]) -> int:
    """Return how many rows a full fit would discard from the updated model that has `summary`.

    It is 0 if that run had no `--update`, if the job repeats the first fit of the series, and
    under `--allow-shrink`.
    """
    if job.allow_shrink or not get_setting(summary, "update"):
        return 0
    return 0 if summary.get("run_ids") == [job.run_id] else sum(summary["sizes"])


def check_keeps_accumulated_rows(
    job: JobConfig, row_count: int, summary: Mapping[str, Any], directory: StoragePath
) -> None:
    """Raise InputError if a full fit of `row_count` rows is too small to follow an update.

    The update is the run in `directory`, whose summary.json is `summary`.
    """
    accumulated_count = count_accumulated_rows(job, summary)
    if row_count < _MIN_KEPT_FRACTION * accumulated_count:
        raise InputError(
            f"Nothing was changed: the model in {directory} has accumulated {accumulated_count:,} "
            f"rows, and this fit would have only the {row_count:,} of INPUT. To add them to that "
            "model, give it as --previous with --update. To drop the earlier rows, add "
            "--allow-shrink."
        )
