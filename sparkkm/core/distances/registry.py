"""The distance measures that `distanceMeasure` can name: built in, or registered by the user."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparkkm.core.distances.input_specs import InputSpec
from sparkkm.core.distances.measures import (
    COSINE,
    EUCLIDEAN,
    HAMMING,
    HAVERSINE,
    MANHATTAN,
    CentroidMeasure,
    DistanceMeasure,
    GowerMeasure,
)
from sparkkm.core.distances.metrics import CallableMetric
from sparkkm.core.distances.scales import DistanceScale
from sparkkm.core.kernels.arrays import Floats
from sparkkm.errors import InputError

# A placeholder without features. The feature pipeline replaces it once it knows their weights.
_UNFITTED_GOWER = GowerMeasure(np.zeros(0), np.zeros(0, bool))

BUILT_IN_MEASURES: dict[str, CentroidMeasure] = {
    measure.name: measure
    for measure in (EUCLIDEAN, COSINE, HAVERSINE, MANHATTAN, HAMMING, _UNFITTED_GOWER)
}
_registered_measures: dict[str, DistanceMeasure] = {}


def register_distance(name: str, function: Callable[[Floats, Floats], Any]) -> None:
    """Make a custom distance available to KMedoids as `distanceMeasure=name`.

    `function(rows, centers)` must return the matrix of distances, of shape (rows, centers). It is
    pickled and sent to the executors with each pass. A saved model stores only `name`, so register
    the function again before loading one.
    """
    if name in BUILT_IN_MEASURES:
        raise InputError(
            f"name='{name}' is a built-in distance. Register yours under another name."
        )
    if not callable(function):
        raise InputError(
            f"The distance '{name}' must be a function of (rows, centers), but "
            f"function={function!r} is not callable."
        )
    _registered_measures[name] = DistanceMeasure(
        name, CallableMetric(name, function), DistanceScale(), InputSpec(is_order_invariant=False)
    )


def register_measure(measure: DistanceMeasure) -> None:
    """Register a custom `measure` in this process, where fits and stored models name it."""
    if isinstance(measure.metric, CallableMetric):
        register_distance(measure.name, measure.metric.function)


def get_distance_measure(name: str) -> DistanceMeasure:
    """Return the built-in or registered measure called `name`, or raise InputError."""
    measures = {**BUILT_IN_MEASURES, **_registered_measures}
    if name not in measures:
        raise InputError(
            f"Unknown distanceMeasure '{name}'. Choose from {', '.join(measures)}, or, for "
            f"KMedoids, call register_distance('{name}', function) first."
        )
    return measures[name]
