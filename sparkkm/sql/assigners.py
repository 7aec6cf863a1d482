"""The assigners in SQL: from a row's transformed features to its cluster."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sparkkm.core.assigners import NearestCenterAssigner, TreeAssigner
from sparkkm.core.constraints.api import WEIGHT_PER_DEMAND_RANGE, ConstrainedAssigner
from sparkkm.core.data.constraint_attributes import AttributeReader
from sparkkm.core.data.prediction import Predictor
from sparkkm.core.distances.scales import OUTLIER_PENALTY_FACTOR
from sparkkm.core.kernels.arrays import Ints, rank_lexicographically
from sparkkm.core.kernels.nearest_two import TIE_FACTOR
from sparkkm.sql.distances import convert_to_distance, define_reduced_distances
from sparkkm.sql.expressions import Sql, Value, build_case
from sparkkm.sql.query import Query

_WEIGHT_PER_DEMAND_TEMPLATE = """
    CASE WHEN NOT COALESCE(w <= infinity AND d <= infinity, FALSE) OR (w = 0 AND d = 0) THEN mean
    WHEN d = 0 THEN high ELSE LEAST(GREATEST(w / NULLIF(d, 0), low), high) END"""


class SqlAssignment(NamedTuple):
    """Expressions for a row's cluster and its distances.

    Attributes:
        cluster_id: The id of the row's cluster.
        reduced_distance: To the center of that cluster.
        all_reduced_distances: To the center of each cluster.
    """

    cluster_id: Sql
    reduced_distance: Sql
    all_reduced_distances: list[Sql]


def build_assignment(
    query: Query, predictor: Predictor, features: list[Sql], role_columns: Mapping[str, str]
) -> SqlAssignment:
    """Return SQL for a row's cluster id and reduced distance, as `predictor.assigner` finds them.

    `role_columns` names the table's "weight" and "demand" columns, if there are any.
    """
    assigner = predictor.assigner
    cluster_ids = predictor.cluster_ids
    if isinstance(assigner, TreeAssigner):
        return _assign_by_tree(query, features, assigner, cluster_ids)
    if isinstance(assigner, NearestCenterAssigner):
        return _assign_to_nearest(query, features, assigner, cluster_ids)
    assert isinstance(assigner, ConstrainedAssigner)
    weight_per_demand = _build_weight_per_demand(
        query, assigner, predictor.attribute_reader, role_columns
    )
    return _assign_by_prices(query, features, assigner, cluster_ids, weight_per_demand)


def _assign_to_nearest(
    query: Query, features: list[Sql], assigner: NearestCenterAssigner, cluster_ids: Ints
) -> SqlAssignment:
    """Choose the nearest center. Of tied centers, the lexicographically first is chosen."""
    reduced_distances = define_reduced_distances(
        query, assigner.measure, features, assigner.centers
    )
    minimum = query.define_value("minimum", query.build_minimum(reduced_distances))
    tie_bound = query.fill_template("x * factor", x=minimum, factor=TIE_FACTOR)
    tie_bound = query.define_value("tie_bound", tie_bound)
    tie_order = np.argsort(assigner.reference_points.ranks)
    cluster_id = _select_first_cluster(query, reduced_distances, tie_bound, cluster_ids, tie_order)
    return SqlAssignment(cluster_id, minimum, reduced_distances)


def _assign_by_tree(
    query: Query, features: list[Sql], tree: TreeAssigner, cluster_ids: Ints
) -> SqlAssignment:
    """Descend from the root of `tree` to a leaf, choosing the nearer child at each node."""
    reduced_distances = define_reduced_distances(query, tree.measure, features, tree.centers)
    tie_ranks = rank_lexicographically(tree.centers)
    leaf_ids = dict(zip(tree.leaves.tolist(), cluster_ids.tolist(), strict=True))
    leaf_counts = np.ones(len(reduced_distances), np.int64)
    for parent in tree.parents[::-1]:
        leaf_counts[parent] = leaf_counts[tree.left_children[parent] :][:2].sum()

    def build_subtree(node: int) -> Sql:
        """Only the smaller child gets a nested CASE, so the nesting depth is logarithmic."""
        branches = []
        while node not in leaf_ids:
            left = int(tree.left_children[node])
            smaller, larger = sorted((left, left + 1), key=leaf_counts.__getitem__)
            wins_ties = tie_ranks[smaller] < tie_ranks[larger]
            is_nearer = query.fill_template(
                "a <= b * factor" if wins_ties else "a * factor < b",
                a=reduced_distances[smaller],
                b=reduced_distances[larger],
                factor=TIE_FACTOR,
            )
            branches.append((is_nearer, build_subtree(smaller)))
            node = larger
        return build_case(branches, leaf_ids[node])

    cluster_id = query.define_value("cluster", build_subtree(0))
    leaf_distances = [reduced_distances[node] for node in leaf_ids]
    by_id = zip(leaf_ids.values(), leaf_distances, strict=True)
    return SqlAssignment(cluster_id, build_case(by_id, subject=cluster_id), leaf_distances)


def _assign_by_prices(
    query: Query,
    features: list[Sql],
    assigner: ConstrainedAssigner,
    cluster_ids: Ints,
    weight_per_demand: Value,
) -> SqlAssignment:
    """Choose the cluster that minimizes `weight_per_demand` x the row's cost + the price.

    SQL cannot compute row hashes, so assignment overrides and tie-breaking noise are ignored.
    """
    reduced_distances = define_reduced_distances(
        query, assigner.measure, features, assigner.centers
    )
    scores = []
    for reduced_distance, price in zip(reduced_distances, assigner.prices.tolist(), strict=True):
        cost = _build_row_cost(query, assigner, reduced_distance)
        score = query.fill_template(
            "ratio * x + price", ratio=weight_per_demand, x=cost, price=price
        )
        scores.append(query.define_value("score", score))
    minimum = query.define_value("minimum", query.build_minimum(scores))
    tie_order = np.argsort(assigner.dual_solution.tie_break_seeds)
    cluster_id = _select_first_cluster(query, scores, minimum, cluster_ids, tie_order)
    by_id = zip(cluster_ids.tolist(), reduced_distances, strict=True)
    return SqlAssignment(cluster_id, build_case(by_id, subject=cluster_id), reduced_distances)


def _build_row_cost(query: Query, assigner: ConstrainedAssigner, reduced_distance: Sql) -> Sql:
    """Return the unweighted cost of a row at `reduced_distance`, with any outlier penalty."""
    assignment_cost = assigner.dual_solution.assignment_cost
    if not assignment_cost.cost_is_distance:
        return reduced_distance
    distance = convert_to_distance(query, assigner.measure, reduced_distance)
    if assignment_cost.outlier_threshold is None:
        return distance
    return query.fill_template(
        "x + CASE WHEN x > threshold THEN penalty ELSE 0 END",
        x=query.define_value("distance", distance),
        threshold=float(assignment_cost.outlier_threshold),
        penalty=OUTLIER_PENALTY_FACTOR * assignment_cost.outlier_threshold,
    )


def _build_weight_per_demand(
    query: Query,
    assigner: ConstrainedAssigner,
    reader: AttributeReader | None,
    role_columns: Mapping[str, str],
) -> Value:
    """Return a row's weight / demand, clipped around the mean as `AssignmentCost` clips it."""
    assignment_cost = assigner.dual_solution.assignment_cost
    mean = float(assignment_cost.mean_weight_per_demand)
    if reader is None or not assignment_cost.uses_row_weight_per_demand:
        return mean
    values = {}
    for role, name in role_columns.items():
        number = query.fill_template(query.dialect.to_number, x=query.get_column(name))
        values[role] = query.define_value(role, number)
    weight = values.get("weight", 1.0)
    ratio = query.fill_template(
        _WEIGHT_PER_DEMAND_TEMPLATE,
        w=weight,
        d=weight if reader.demand_is_weight else values.get("demand", 1.0),
        infinity=np.inf,
        mean=mean,
        low=mean / WEIGHT_PER_DEMAND_RANGE,
        high=mean * WEIGHT_PER_DEMAND_RANGE,
    )
    return query.define_value("ratio", ratio)


def _select_first_cluster(
    query: Query, scores: list[Sql], max_score: Sql, cluster_ids: Ints, order: Ints
) -> Sql:
    """Return the id of the first cluster in `order` whose score is at most `max_score`."""
    branches = (
        (query.fill_template("a <= b", a=scores[index], b=max_score), int(cluster_ids[index]))
        for index in order
    )
    return query.define_value("cluster", build_case(branches))
