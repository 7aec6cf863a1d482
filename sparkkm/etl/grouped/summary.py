"""The summary.json entries of a job with `--group-by`, whose lists of groups are truncated."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

from sparkkm.etl.grouped.counts import WrittenGroups
from sparkkm.etl.grouped.keys import GroupKeys
from sparkkm.etl.grouped.models import GroupModels
from sparkkm.etl.writers.metrics import WriteMetrics

_MAX_LISTED_GROUPS = 100


def build_model_summary(keys: GroupKeys, models: GroupModels) -> dict[str, Any]:
    """Return the entries that describe `models` in both `fit` and `predict`."""
    k_values = [info.k for info in models.infos.values() if info.k]
    return {
        "algorithm": models.model.config.algorithm,
        "group_by": list(keys.columns),
        "k": max(k_values),
        "k_counts": {str(k): count for k, count in sorted(Counter(k_values).items())},
        "cluster_count": sum(k_values),
    }


def build_fit_summary(
    keys: GroupKeys, models: GroupModels, baseline: GroupModels | None
) -> dict[str, Any]:
    """Return the entries of the newly fitted `models`. `baseline` has the previous ones."""
    state = models.model.state
    infos = models.infos
    errors = {text: info.cause for text, info in infos.items() if info.error}
    next_cluster_ids = (max(models.get_sizes(text)) + 1 for text in models.fitted_texts)
    summary = build_model_summary(keys, models) | {
        "group_count": len(infos),
        "failed_group_count": len(errors),
        "failed_groups": [
            {"key": keys.to_json(text), "rows": infos[text].row_count, "error": error}
            for text, error in islice(errors.items(), _MAX_LISTED_GROUPS)
        ],
        "warning_counts": dict(state.warning_counts),
        "features": [column.name for column in models.model.template.pipeline.schema.columns],
        "cost": math.fsum(info.cost or 0 for info in infos.values()),
        "next_cluster_id": max(next_cluster_ids),
        "seed": models.model.config.seed,
    }
    if state.run_ids:
        summary["run_ids"] = list(state.run_ids)
    if baseline:
        matches = [match for group_matches in state.alignments.values() for match in group_matches]
        summary["new_cluster_count"] = sum(match.is_new for match in matches)
        summary["retired_cluster_count"] = sum(
            len(baseline.get_sizes(text).keys() - models.get_sizes(text).keys())
            for text in models.fitted_texts
        )
        summary |= _list_groups(keys, "new", (text for text in infos if text not in baseline.infos))
        summary |= _list_groups(
            keys, "absent", (text for text in baseline.infos if text not in infos)
        )
    return summary


def build_predict_summary(
    keys: GroupKeys, models: GroupModels, metrics: WriteMetrics | None
) -> dict[str, Any]:
    """Return the entries of `predict`. Those that the write counts are absent without `metrics`."""
    summary = build_model_summary(keys, models)
    if metrics is None:
        return summary
    texts = list(WrittenGroups().add_metrics(metrics))
    summary["group_count"] = len(texts)
    summary["mean_distance"] = metrics.mean_distance
    return summary | _list_groups(
        keys, "unscored", (text for text in texts if not models.get_sizes(text))
    )


def _list_groups(keys: GroupKeys, adjective: str, texts: Iterable[str]) -> dict[str, Any]:
    """Return the entries ADJECTIVE_group_count, and ADJECTIVE_groups with the first of `texts`."""
    texts = list(texts)
    return {
        f"{adjective}_group_count": len(texts),
        f"{adjective}_groups": [keys.to_json(text) for text in texts[:_MAX_LISTED_GROUPS]],
    }
