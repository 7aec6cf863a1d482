"""Building, writing and reading summary.json. docs/etl.md lists its keys."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from typing import Any

import numpy as np

from sparkkm import __version__
from sparkkm.core.kernels.arrays import Floats
from sparkkm.errors import InputError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.readers.text.parsing import ParsedInput
from sparkkm.etl.storage.path import StoragePath
from sparkkm.etl.writers.cluster_table import get_named_centers
from sparkkm.etl.writers.metrics import WriteMetrics
from sparkkm.etl.writers.ownership import SUMMARY_FILE
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.params import ClusteringParams
from sparkkm.ml.selection import Choice
from sparkkm.progress import get_phase_seconds


def build_fit_summary(
    model: ClusteringModel,
    retired_ids: Sequence[int],
    k_choice: Choice[Any] | None,
    stability: Floats,
    silhouette: float | None,
) -> dict[str, Any]:
    """Return the summary.json entries of a newly trained `model`: centers, sizes, cost etc.

    `retired_ids` are the previous model's cluster ids that it lacks, `k_choice` is the result of a
    search over k, and `stability` has one score for each cluster.
    """
    training = model.summary
    feature_names, centers = get_named_centers(model.state)
    summary = {
        "algorithm": model.core.config.algorithm,
        "k": training.k,
        "features": feature_names,
        "cost": training.trainingCost,
        "ids": model.clusterIds,
        "next_cluster_id": model.state.next_cluster_id,
        "sizes": training.clusterSizes,
        "weights": training.clusterWeights,
        "outliers": {"rows": training.outlierRows, "weight": training.outlierWeight},
        "centers": _convert_to_json_list(centers),
        "names": list(model.clusterNames.values()),
        "stability": _convert_to_json_list(stability),
        "silhouette": silhouette if silhouette is not None and math.isfinite(silhouette) else None,
        "converged": training.converged,
        "passes": training.passes,
        "cost_history": training.costHistory,
        "seed": model.getSeed(),
        "params": collect_param_values(model),
    }
    if model.runIds:
        summary["run_ids"] = model.runIds
    if training.clusterCapacities:
        summary["loads"] = training.clusterLoads
        summary["capacities"] = _convert_to_json_list(training.clusterCapacities)
    if training.scalings:
        summary["scalings"] = training.scalings
    if k_choice:
        summary["k_sweep"] = k_choice.table
        summary["k_notes"] = k_choice.notes
    if model.alignment:
        summary["alignment"] = [asdict(match) for match in model.alignment]
        summary["retired_ids"] = list(retired_ids)
    return summary


def collect_param_values(instance: ClusteringParams) -> dict[str, Any]:
    """Return the Params of `instance` that have a value, by name. A table becomes a description."""
    values = {
        param.name: str(value) if param.name == "distanceTable" else value
        for param, value in instance.extractParamMap().items()
    }
    return values | {"distanceMeasure": instance.getDistanceMeasure()}


def build_predict_summary(model: ClusteringModel, metrics: WriteMetrics | None) -> dict[str, Any]:
    """Return the summary.json entries of `predict`. `metrics` is None before the write."""
    summary: dict[str, Any] = {
        "algorithm": model.core.config.algorithm,
        "k": len(model.clusterIds),
        "ids": model.clusterIds,
        "sizes": None,
        "mean_distance": None,
    }
    if metrics:
        summary["sizes"] = [
            metrics.sizes_by_cluster_id[cluster_id] for cluster_id in summary["ids"]
        ]
        summary["mean_distance"] = metrics.mean_distance
    return summary


def build_row_summary(metrics: WriteMetrics | None) -> dict[str, Any]:
    """Return the summary.json entries that the write counts. All are None without `metrics`."""
    counts = metrics or WriteMetrics()
    summary = {
        "rows": counts.valid_row_count,
        "invalid_rows": counts.invalid_row_count,
        "imputed_rows": counts.imputed_row_count,
        "unseen_rows": counts.unseen_row_count,
        "invalid_values": dict(sorted(counts.invalid_counts_by_column.items())),
        "imputed_values": dict(sorted(counts.imputed_counts_by_column.items())),
        "unseen_values": dict(sorted(counts.unseen_counts_by_column.items())),
    }
    return summary if metrics else dict.fromkeys(summary)


def build_run_summary(
    job: JobConfig, engine: Engine, parsed_input: ParsedInput, start_time: float
) -> dict[str, Any]:
    """Return the summary.json entries on the run itself: its id, times, settings etc.

    `start_time` is the `time.monotonic()` at which the job started.
    """
    now = datetime.now(timezone.utc)
    return {
        "run_id": job.effective_run_id,
        "finished_at": now.isoformat(timespec="seconds"),
        "engine": engine.name,
        "seconds": round(time.monotonic() - start_time, 2),
        "phase_seconds": get_phase_seconds(),
        "application_id": engine.application_id,
        "unreadable_values": {
            name: stats.value_count for name, stats in parsed_input.unreadable.items()
        },
        "text_formats": parsed_input.formats,
        "settings": job.redactor.redact_options(),
        "sparkkm_version": __version__,
    }


def write_summary(directory: StoragePath, summary: Mapping[str, Any]) -> None:
    """Write `summary` to summary.json in `directory`."""
    (directory / SUMMARY_FILE).write_text(format_summary(summary))


def format_summary(summary: Mapping[str, Any]) -> str:
    """Return `summary` as the text of summary.json."""
    return json.dumps(summary, indent=2, ensure_ascii=False) + "\n"


def read_summary(directory: StoragePath) -> dict[str, Any]:
    """Return the content of summary.json in `directory`, or an empty dict if there is none."""
    path = directory / SUMMARY_FILE
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a JSON object ({error}). Restore it, or delete it to continue "
            "without the record of earlier runs."
        ) from None


def get_setting(summary: Mapping[str, Any], name: str) -> Any:
    """Return the option `name` of the run that wrote `summary`, or None if it was not set."""
    return summary.get("settings", {}).get(name)


def _convert_to_json_list(values: Floats | Sequence[float]) -> Any:
    """Return `values` as nested lists, with None for NaN and infinity, which JSON lacks."""
    elements = np.array(values, object)
    elements[~np.isfinite(values)] = None
    return elements.tolist()
