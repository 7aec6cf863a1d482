"""The three estimators, whose parameters are the Params of `sparkkm.params` in snake case.

`n_clusters` is k, and `random_state` is the seed. None leaves a Param unset. scikit-learn requires
each constructor to list its parameters, and to store them unchanged.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from sparkkm.core.data.in_memory import InMemoryTable
from sparkkm.core.model import FittedModel
from sparkkm.sklearn.base import ClusteringEstimator
from sparkkm.sklearn.inputs import ROW_INDEX_COLUMN


class KMeans(ClusteringEstimator):
    """k-means with split-and-merge local search. It can replace `sklearn.cluster.KMeans`.

    >>> model = KMeans(n_clusters=2).fit([[0], [1], [2], [10], [11]])
    >>> model.labels_.tolist(), model.cluster_centers_.tolist(), model.inertia_
    ([0, 0, 0, 1, 1], [[1.0], [10.5]], 2.5)
    """

    _algorithm = "kmeans"

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        max_iter: int = 20,
        effort: float = 1.0,
        random_state: Any = 0,
        distance_measure: str = "euclidean",
        scaling: str | None = None,
        features_cols: Sequence[Any] | None = None,
        feature_weights: Mapping[Any, float] | None = None,
        category_cols: Sequence[Any] | None = None,
        category_orders: Mapping[Any, Sequence[Any]] | None = None,
        exact_categories: bool = False,
        missing_values: Sequence[Any] | None = None,
        handle_invalid: str = "error",
        id_col: str | int | None = None,
        init_mode: str = "auto",
        init_steps: int = 2,
        initial_centers: Any = None,
        refine: bool | None = None,
        merge_rule: str = "least-cost",
        tol: float | None = None,
        cost_tol: float | None = None,
        restarts: int = 1,
        min_size: float | None = None,
        max_size: float | None = None,
        balanced: bool = False,
        capacity: float | None = None,
        demand_col: str | int | None = None,
        trim: float = 0.0,
    ) -> None:
        self.n_clusters = n_clusters
        self.max_iter = max_iter
        self.effort = effort
        self.random_state = random_state
        self.distance_measure = distance_measure
        self.scaling = scaling
        self.features_cols = features_cols
        self.feature_weights = feature_weights
        self.category_cols = category_cols
        self.category_orders = category_orders
        self.exact_categories = exact_categories
        self.missing_values = missing_values
        self.handle_invalid = handle_invalid
        self.id_col = id_col
        self.init_mode = init_mode
        self.init_steps = init_steps
        self.initial_centers = initial_centers
        self.refine = refine
        self.merge_rule = merge_rule
        self.tol = tol
        self.cost_tol = cost_tol
        self.restarts = restarts
        self.min_size = min_size
        self.max_size = max_size
        self.balanced = balanced
        self.capacity = capacity
        self.demand_col = demand_col
        self.trim = trim


class BisectingKMeans(ClusteringEstimator):
    """Divisive hierarchical clustering. `predict` descends the tree to the nearer child."""

    _algorithm = "bisecting"

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        max_iter: int = 20,
        effort: float = 1.0,
        random_state: Any = 0,
        distance_measure: str = "euclidean",
        scaling: str | None = None,
        features_cols: Sequence[Any] | None = None,
        feature_weights: Mapping[Any, float] | None = None,
        category_cols: Sequence[Any] | None = None,
        category_orders: Mapping[Any, Sequence[Any]] | None = None,
        exact_categories: bool = False,
        missing_values: Sequence[Any] | None = None,
        handle_invalid: str = "error",
        id_col: str | int | None = None,
        split_rule: str = "best-gain",
        min_divisible_cluster_size: float = 1.0,
    ) -> None:
        self.n_clusters = n_clusters
        self.max_iter = max_iter
        self.effort = effort
        self.random_state = random_state
        self.distance_measure = distance_measure
        self.scaling = scaling
        self.features_cols = features_cols
        self.feature_weights = feature_weights
        self.category_cols = category_cols
        self.category_orders = category_orders
        self.exact_categories = exact_categories
        self.missing_values = missing_values
        self.handle_invalid = handle_invalid
        self.id_col = id_col
        self.split_rule = split_rule
        self.min_divisible_cluster_size = min_divisible_cluster_size


class KMedoids(ClusteringEstimator):
    """k-medoids by PAM's swap search. Without `id_col`, the id of a row is its index.

    Attributes:
        medoid_indices_: The index of each cluster's medoid among the training rows.
    """

    _algorithm = "kmedoids"

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        max_iter: int = 20,
        effort: float = 1.0,
        random_state: Any = 0,
        distance_measure: str = "manhattan",
        scaling: str | None = None,
        features_cols: Sequence[Any] | None = None,
        feature_weights: Mapping[Any, float] | None = None,
        category_cols: Sequence[Any] | None = None,
        category_orders: Mapping[Any, Sequence[Any]] | None = None,
        exact_categories: bool = False,
        missing_values: Sequence[Any] | None = None,
        handle_invalid: str = "error",
        id_col: str | int | None = None,
        method: str = "swap",
        init_mode: str = "auto",
        initial_ids: Sequence[Any] | None = None,
        fixed_ids: Sequence[Any] | None = None,
        capacity_col: str | int | None = None,
        candidate_col: str | int | None = None,
        max_distance: float | None = None,
        restarts: int = 1,
        min_size: float | None = None,
        max_size: float | None = None,
        balanced: bool = False,
        capacity: float | None = None,
        demand_col: str | int | None = None,
        trim: float = 0.0,
    ) -> None:
        self.n_clusters = n_clusters
        self.max_iter = max_iter
        self.effort = effort
        self.random_state = random_state
        self.distance_measure = distance_measure
        self.scaling = scaling
        self.features_cols = features_cols
        self.feature_weights = feature_weights
        self.category_cols = category_cols
        self.category_orders = category_orders
        self.exact_categories = exact_categories
        self.missing_values = missing_values
        self.handle_invalid = handle_invalid
        self.id_col = id_col
        self.method = method
        self.init_mode = init_mode
        self.initial_ids = initial_ids
        self.fixed_ids = fixed_ids
        self.capacity_col = capacity_col
        self.candidate_col = candidate_col
        self.max_distance = max_distance
        self.restarts = restarts
        self.min_size = min_size
        self.max_size = max_size
        self.balanced = balanced
        self.capacity = capacity
        self.demand_col = demand_col
        self.trim = trim

    def _create_params(self) -> dict[str, Any]:
        return {"idCol": ROW_INDEX_COLUMN} | super()._create_params()

    def _store_medoids(self, model: FittedModel, table: InMemoryTable) -> None:
        """Set `medoid_indices_`. Of several rows with a medoid's id, the nearest to it is used."""
        state = model.state
        assert state.medoid_ids is not None
        medoid_ids = state.medoid_ids.take(state.cluster_nodes)
        row_ids = table.get_array(str(model.config.input.id_col)).cast(medoid_ids.type)
        self.medoid_indices_ = pc.index_in(medoid_ids, row_ids).to_numpy().astype(int)
        # For each id, the first cluster whose medoid has it, or -1.
        row_codes = pc.index_in(row_ids, medoid_ids).fill_null(-1).to_numpy()
        medoid_codes = row_codes[self.medoid_indices_]
        candidates = np.flatnonzero(row_codes >= 0)
        if len(candidates) > len(set(medoid_codes)):
            batch = table.read_batch(model.input.create_projection(table)).take(candidates)
            distances = model.compute_center_distances(batch)
            distances[row_codes[candidates, None] != medoid_codes] = np.nan
            self.medoid_indices_ = candidates[np.nanargmin(distances, axis=0)]
