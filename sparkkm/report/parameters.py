"""How the reports name the algorithm, and which Params they list."""

from collections.abc import Mapping
from typing import Any

from sparkkm.params import OUTPUT_FIELD_BY_PARAM

ALGORITHM_TITLES = {"kmeans": "k-means", "bisecting": "Bisecting k-means", "kmedoids": "k-medoids"}
# Params that identify rows, that a page shows elsewhere, or that do not affect the clusters.
_UNLISTED_PARAMS = {
    *("initialIds", "fixedIds", "initialCenters", "idCol", "featuresCol", "featuresCols"),
    *("categoryCols", "intermediateStorageLevel", *OUTPUT_FIELD_BY_PARAM),
}


def select_listed_params(explicit_params: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `explicit_params` that a report lists, in order of name."""
    names = sorted(explicit_params.keys() - _UNLISTED_PARAMS)
    return {name: explicit_params[name] for name in names}
