"""Conversion of cluster profiles to the pandas DataFrame that `describe` returns."""

from typing import Any

import pandas as pd

from sparkkm.core.description.profiles import ClusterDescription
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.preprocessing.columns import CATEGORY, TIME


def create_description_dataframe(
    cluster_names: dict[int, str], description: ClusterDescription, stability: Floats
) -> pd.DataFrame:
    """Return a DataFrame with one row for each cluster, indexed by the ids in `cluster_names`."""
    columns = {
        "name": list(cluster_names.values()),
        "rows": description.cluster_stats.sizes,
        "weight": description.cluster_stats.weights,
        "mean_distance": description.mean_distances,
        "max_distance": description.max_distances,
        "stability": stability,
    }
    for profile in description.profiles:
        if profile.kind == CATEGORY:
            columns[profile.name] = profile.cluster_means
        else:
            columns[f"{profile.name}_mean"] = _restore_type(profile.cluster_means, profile.kind)
            columns[f"{profile.name}_median"] = _restore_type(profile.cluster_medians, profile.kind)
    return pd.DataFrame(columns, pd.Index(list(cluster_names), name="cluster"))


def _restore_type(values: Floats | None, column_kind: str) -> Any:
    """Convert the epoch seconds of a time column to datetimes. Other values are unchanged."""
    if column_kind != TIME or values is None:
        return values
    milliseconds = (pd.Series(values) * 1e3).round()
    return milliseconds.astype("datetime64[ms]").array
