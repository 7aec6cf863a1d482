"""The built-in distance measures in SQL, between a transformed row and constant centers."""

from sparkkm.core.distances.measures import (
    EUCLIDEAN,
    HAVERSINE,
    CentroidMeasure,
    DistanceMeasure,
    GowerMeasure,
)
from sparkkm.core.distances.scales import EARTH_RADIUS_KM
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.kernels.gower import MISSING_VALUE
from sparkkm.core.kernels.pairwise import ABSOLUTE, MISMATCH, SQUARED
from sparkkm.sql.expressions import Sql, build_sum
from sparkkm.sql.query import Query

# One feature's term of a reduced distance, for the row's value x and the center's value c.
_TERM_TEMPLATES = {
    SQUARED: "(x - c) * (x - c)",
    ABSOLUTE: "ABS(x - c)",
    MISMATCH: "CASE WHEN x = c THEN 0 ELSE 1 END",
}
_GOWER_TERM_TEMPLATE = "CASE WHEN x IS NULL THEN 0e0 ELSE LEAST(ABS(x - c), cap) END"
_GOWER_WEIGHT_TEMPLATE = "CASE WHEN x IS NULL THEN 0e0 ELSE weight END"


def define_reduced_distances(
    query: Query, measure: DistanceMeasure, features: list[Sql], centers: Floats
) -> list[Sql]:
    """Define the reduced distance from a row's `features` to each of `centers` in `query`."""
    assert isinstance(measure, CentroidMeasure)
    return [
        query.define_value("reduced", _build_reduced_distance(query, measure, features, center))
        for center in centers.tolist()
    ]


def convert_to_distance(query: Query, measure: DistanceMeasure, reduced_distance: Sql) -> Sql:
    """Return the SQL equivalent of `measure.to_distances(reduced_distance)`."""
    if measure == HAVERSINE:
        return query.fill_template(
            "d * ASIN(LEAST(SQRT(x) / d, 1))", x=reduced_distance, d=2 * EARTH_RADIUS_KM
        )
    if measure == EUCLIDEAN:
        return query.fill_template("SQRT(x)", x=reduced_distance)
    return query.fill_template(
        "CAST(x AS DOUBLE) * factor", x=reduced_distance, factor=measure.cost_factor
    )


def _build_reduced_distance(
    query: Query, measure: CentroidMeasure, features: list[Sql], center: list[float]
) -> Sql:
    """Return the reduced distance from a row's `features` to one `center`."""
    if isinstance(measure, GowerMeasure):
        return _build_gower_distance(query, measure, features, center)
    template = _TERM_TEMPLATES[measure.term_kind]
    terms = [
        query.fill_template(template, x=value, c=coordinate)
        for value, coordinate in zip(features, center, strict=True)
    ]
    return build_sum(terms)


def _build_gower_distance(
    query: Query, measure: GowerMeasure, features: list[Sql], center: list[float]
) -> Sql:
    """Return the weighted mean difference over the features that both have, or 1 if none."""
    feature_weights, caps = (array.tolist() for array in measure.terms)
    terms = []
    weights = []
    for value, coordinate, weight, cap in zip(features, center, feature_weights, caps, strict=True):
        if coordinate != MISSING_VALUE:
            terms.append(query.fill_template(_GOWER_TERM_TEMPLATE, x=value, c=coordinate, cap=cap))
            weights.append(query.fill_template(_GOWER_WEIGHT_TEMPLATE, x=value, weight=weight))
    return query.fill_template(
        "COALESCE(a / NULLIF(b, 0), 1e0)", a=build_sum(terms), b=build_sum(weights)
    )
