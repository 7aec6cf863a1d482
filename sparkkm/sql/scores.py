"""A row's fuzzy membership and anomaly score in SQL."""

from sparkkm.core.data.prediction import Predictor
from sparkkm.core.distances.measures import DistanceMeasure
from sparkkm.sql.assigners import SqlAssignment
from sparkkm.sql.distances import convert_to_distance
from sparkkm.sql.expressions import Sql, build_case, build_sum
from sparkkm.sql.query import Query

# 1/d^2 relative to that of the nearest center, at distance m. It is 1 if both distances are 0.
_TERM_TEMPLATE = "COALESCE((m / NULLIF(d, 0)) * (m / NULLIF(d, 0)), 1e0)"


def build_membership(query: Query, measure: DistanceMeasure, assignment: SqlAssignment) -> Sql:
    """Return the SQL equivalent of `compute_memberships` for the row of `assignment`."""

    def define_distance(reduced_distance: Sql) -> Sql:
        return query.define_value("distance", convert_to_distance(query, measure, reduced_distance))

    distances = list(map(define_distance, assignment.all_reduced_distances))
    minimum = query.define_value("minimum", query.build_minimum(distances))
    terms = [query.fill_template(_TERM_TEMPLATE, m=minimum, d=distance) for distance in distances]
    assigned_distance = define_distance(assignment.reduced_distance)
    return query.fill_template(
        "term / NULLIF(total, 0)",
        term=query.fill_template(_TERM_TEMPLATE, m=minimum, d=assigned_distance),
        total=query.define_value("total", build_sum(terms)),
    )


def build_anomaly_score(query: Query, predictor: Predictor, cluster_id: Sql, distance: Sql) -> Sql:
    """Return `distance` divided by the value that `cluster_id` has in `anomaly_scales`."""
    assert predictor.anomaly_scales is not None
    scales = zip(predictor.cluster_ids.tolist(), predictor.anomaly_scales.tolist(), strict=True)
    return query.fill_template(
        "x / scale", x=distance, scale=build_case(scales, subject=cluster_id)
    )
