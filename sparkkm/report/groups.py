"""Rendering of report.html for a model of groups. Its size does not grow with their number."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sparkkm.report.formatting import format_number, format_percentage
from sparkkm.report.parameters import ALGORITHM_TITLES, select_listed_params
from sparkkm.report.templates import load_template

_MAX_LISTED_GROUPS = 200
_MAX_CHANGED_GROUPS = 20
_MAX_LISTED_K_VALUES = 30
_MAX_LISTED_ERRORS = 20
_MAX_LISTED_NAMES = 15
_MAX_EXAMPLE_GROUPS = 5
# The largest clusters of each listed group.
_MAX_GROUP_CLUSTERS = 4
_QUANTILES = (0, 0.1, 0.5, 0.9, 1)
# By column of the groups: the heading and the formatter of each measure across groups.
_MEASURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "valid_rows": ("Clustered rows", format_number),
    "invalid_share": ("Invalid rows", format_percentage),
    "smallest_share": ("Share of the smallest cluster", format_percentage),
    "largest_share": ("Share of the largest cluster", format_percentage),
    "mean_distance": ("Mean distance from the center", format_number),
    "drift": ("Largest drift", format_number),
    "population_shift": ("Population shift", format_number),
    "moved_share": ("Returning rows that moved", format_percentage),
}


class _Distribution(NamedTuple):
    """The formatted `_QUANTILES` of one measure, and the groups that have its extremes."""

    heading: str
    quantiles: list[str]
    lowest_group: str
    highest_group: str


def render_groups_report(
    summary: Mapping[str, Any],
    groups: pd.DataFrame,
    clusters: pd.DataFrame,
    format_label: Callable[[str], str],
    explicit_params: Mapping[str, Any],
) -> str:
    """Return the HTML of the report of a job with `--group-by`.

    Args:
        summary: The contents of the run's summary.json.
        groups: The columns of groups.csv besides the key, indexed by the text of the key.
        clusters: The "group" (a key's text), "id", "name" and "size" of every cluster.
        format_label: Gives the text of a key as it is shown.
        explicit_params: The Params that the user set, by name.
    """
    fitted = _add_measures(groups[groups["error"].isna()], clusters)
    changed = fitted[:0]
    if "drift" in fitted:
        changed = fitted[fitted["drift"] > 0].nlargest(_MAX_CHANGED_GROUPS, "drift")
    return load_template("groups.html").render(
        summary=summary,
        algorithm=ALGORITHM_TITLES[summary["algorithm"]],
        explicit_params=select_listed_params(explicit_params),
        format_label=format_label,
        fitted_count=len(fitted),
        failed_row_count=groups["rows"].sum() - fitted["rows"].sum(),
        distributions=_compute_distributions(fitted, format_label),
        k_counts=sorted(fitted["k"].value_counts()[:_MAX_LISTED_K_VALUES].items()),
        errors=_count_errors(groups[groups["error"].notna()]),
        common_names=_count_common_names(clusters),
        largest_groups=_list_groups(fitted.nlargest(_MAX_LISTED_GROUPS, "valid_rows"), clusters),
        changed_groups=_list_groups(changed, clusters),
    )


def _add_measures(fitted: pd.DataFrame, clusters: pd.DataFrame) -> pd.DataFrame:
    """Return the `fitted` groups with those of `_MEASURES` that groups.csv lacks."""
    sizes = clusters.groupby("group", sort=False)["size"].agg(["min", "max", "sum"])
    fitted = fitted.assign(
        smallest_share=sizes["min"] / sizes["sum"], largest_share=sizes["max"] / sizes["sum"]
    )
    fitted["valid_rows"] = fitted["rows"] - fitted["invalid_rows"]
    if fitted["invalid_rows"].any():
        fitted["invalid_share"] = fitted["invalid_rows"] / fitted["rows"]
    if "moved_rows" not in fitted:
        return fitted
    return fitted.assign(moved_share=fitted["moved_rows"] / fitted["returning_rows"])


def _compute_distributions(
    fitted: pd.DataFrame, format_label: Callable[[str], str]
) -> list[_Distribution]:
    """Return the distribution of each of `_MEASURES` that some of the `fitted` groups have."""
    distributions = []
    for name, (heading, format_value) in _MEASURES.items():
        values = fitted[name].dropna() if name in fitted else fitted[:0]
        if len(values):
            quantiles = np.quantile(values, _QUANTILES, method="nearest").tolist()
            extremes = (values.index[np.argmin(values)], values.index[np.argmax(values)])
            texts = list(map(format_value, quantiles))
            distributions.append(_Distribution(heading, texts, *map(format_label, extremes)))
    return distributions


def _count_errors(failed: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the most common errors of the `failed` groups. Their numbers may differ."""
    if failed.empty:
        return []
    kinds = failed["error"].str.replace(r"\d[\d,.]*", "", regex=True)
    errors = []
    for kind in kinds.value_counts().index[:_MAX_LISTED_ERRORS]:
        members = failed[kinds == kind]
        examples = members.nlargest(_MAX_EXAMPLE_GROUPS, "rows")
        errors.append(
            {
                "message": examples["error"].iloc[0],
                "group_count": len(members),
                "row_count": members["rows"].sum(),
                "examples": list(examples.index),
            }
        )
    return errors


def _count_common_names(clusters: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the descriptive cluster names that occur in the most groups, if in several."""
    named = clusters[clusters["name"] != "cluster " + clusters["id"].astype(str)]
    # Two groups may have the same phrases in another order.
    phrase_sets = [", ".join(sorted(name.split(", "))) for name in named["name"]]
    totals = named.groupby(np.array(phrase_sets, object)).agg(
        name=("name", "first"), group_count=("group", "nunique"), row_count=("size", "sum")
    )
    common = totals[totals["group_count"] > 1].nlargest(_MAX_LISTED_NAMES, "group_count")
    return list(common.to_dict("records"))


def _list_groups(groups: pd.DataFrame, clusters: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the values of each of `groups`, with its key's "text" and its largest "clusters"."""
    members = clusters[clusters["group"].isin(groups.index)]
    largest = members.sort_values("size", ascending=False, kind="stable").groupby("group")
    listed: dict[str, list[dict[str, Any]]] = {text: [] for text in groups.index}
    for cluster in largest.head(_MAX_GROUP_CLUSTERS).to_dict("records"):
        listed[cluster["group"]].append(cluster)
    return [
        {**values, "text": text, "clusters": listed[text]}
        for text, values in zip(groups.index, groups.to_dict("records"), strict=True)
    ]
