"""Typed, immutable configuration of a fit or a model.

Each field is a Param of `sparkkm.params` in snake case, and has the description and the default
that are declared there. A Param of another algorithm has its default value.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sparkkm.core.tuning import Tuning
from sparkkm.errors import InputError
from sparkkm.params import (
    MAX_CONSTRAINED_K,
    OUTPUT_FIELD_BY_PARAM,
    PARAM_DEFINITIONS,
    check_distinct_columns,
)


@dataclass(frozen=True)
class FeatureConfig:
    """The feature columns, their encoding and scaling, and the distance measure."""

    features_col: str
    features_cols: tuple[str, ...] | None
    category_cols: tuple[str, ...]
    category_orders: Mapping[str, tuple[str, ...]]
    exact_categories: bool
    missing_values: tuple[str, ...]
    distance_measure: str
    scaling: str
    # False if `scaling` was left at its default, which enables the checks for mixed units.
    is_scaling_explicit: bool
    feature_weights: Mapping[str, float]


@dataclass(frozen=True)
class InputConfig:
    """The input columns that are not features, and how the rows are read."""

    id_col: str | None
    weight_col: str | None
    demand_col: str | None
    capacity_col: str | None
    candidate_col: str | None
    handle_invalid: str
    storage_level: str

    @property
    def numeric_columns(self) -> dict[str, str]:
        """Map "weight", "demand", "capacity" and "candidate" to their column names, if set."""
        names = {
            "weight": self.weight_col,
            "demand": self.demand_col,
            "capacity": self.capacity_col,
            "candidate": self.candidate_col,
        }
        return {role: name for role, name in names.items() if name}


@dataclass(frozen=True)
class OutputConfig:
    """The columns that `transform` adds."""

    # The column name, or None, for each Param of `OUTPUT_FIELD_BY_PARAM`.
    columns_by_param: Mapping[str, str | None]
    top_n: int


@dataclass(frozen=True)
class ConstraintConfig:
    """Bounds on the size or the total demand of each cluster."""

    min_size: float | None
    max_size: float | None
    balanced: bool
    capacity: float | None


@dataclass(frozen=True)
class KMeansConfig:
    """The Params that only k-means has."""

    init_steps: int
    initial_centers: list[list[float]] | None
    refine: bool
    merge_rule: str
    tol: float
    # True if `tol` was left at its default. It is then relative to the spread of the clusters.
    is_tol_relative: bool
    cost_tol: float
    is_cost_tol_explicit: bool


@dataclass(frozen=True)
class BisectingConfig:
    """The Params that only bisecting k-means has."""

    split_rule: str
    min_divisible_cluster_size: float


@dataclass(frozen=True)
class KMedoidsConfig:
    """The Params that only k-medoids has, apart from its input columns."""

    method: str
    initial_ids: tuple[str, ...] | None
    fixed_ids: tuple[str, ...]
    max_distance: float | None
    # Anything that `DistanceTable.from_value` accepts, or None.
    distance_table: Any = None


@dataclass(frozen=True)
class FitConfig:
    """All Params of an estimator or a model. `create_fit_config` builds a validated one."""

    # A key of `PARAM_DEFINITIONS`: "kmeans", "bisecting" or "kmedoids".
    algorithm: str
    k: int
    max_iter: int
    seed: int
    restarts: int
    init_mode: str
    trim: float
    features: FeatureConfig
    input: InputConfig
    output: OutputConfig
    constraints: ConstraintConfig
    kmeans: KMeansConfig
    bisecting: BisectingConfig
    kmedoids: KMedoidsConfig
    tuning: Tuning

    @staticmethod
    def from_params(
        algorithm: str,
        explicit: Mapping[str, Any],
        tuning: Tuning,
        defaults: Mapping[str, Any] | None = None,
    ) -> "FitConfig":
        """Build a configuration without validation.

        Args:
            algorithm: A key of `PARAM_DEFINITIONS`.
            explicit: The values of the Params that were set, by name.
            tuning: Overrides of the algorithms' tuning parameters.
            defaults: Default values that replace the declared ones, as a loaded model has them.
        """
        values = _get_declared_defaults(algorithm) | dict(defaults or {})
        if (initial_centers := explicit.get("initialCenters")) is not None:
            values |= {"k": len(initial_centers), "refine": False}
        values |= explicit
        return FitConfig(
            algorithm=algorithm,
            k=values["k"],
            max_iter=values["maxIter"],
            seed=values["seed"],
            restarts=values["restarts"],
            init_mode=values["initMode"],
            trim=values["trim"],
            features=_create_feature_config(values, explicit),
            input=_create_input_config(values),
            output=OutputConfig(
                columns_by_param={param: values[param] for param in OUTPUT_FIELD_BY_PARAM},
                top_n=values["topN"],
            ),
            constraints=ConstraintConfig(
                min_size=values["minSize"],
                max_size=values["maxSize"],
                balanced=values["balanced"],
                capacity=values["capacity"],
            ),
            kmeans=_create_kmeans_config(values, explicit),
            bisecting=BisectingConfig(
                split_rule=values["splitRule"],
                min_divisible_cluster_size=values["minDivisibleClusterSize"],
            ),
            kmedoids=KMedoidsConfig(
                method=values["method"],
                initial_ids=_convert_to_tuple(values["initialIds"]),
                fixed_ids=tuple(values["fixedIds"] or ()),
                max_distance=values["maxDistance"],
                distance_table=values["distanceTable"],
            ),
            tuning=replace(tuning, effort=values["effort"]),
        )

    @property
    def has_size_constraints(self) -> bool:
        """Whether minSize, maxSize or balanced bounds the row count of the clusters."""
        constraints = self.constraints
        has_lower_bound = bool(constraints.min_size)
        return constraints.balanced or has_lower_bound or constraints.max_size is not None

    @property
    def has_capacity_constraints(self) -> bool:
        """Whether capacity or capacityCol bounds the total demand of the clusters."""
        return self.constraints.capacity is not None or bool(self.input.capacity_col)

    @property
    def has_constraints(self) -> bool:
        """Whether the size or the total demand of the clusters is bounded."""
        return self.has_size_constraints or self.has_capacity_constraints

    @property
    def has_restricted_candidates(self) -> bool:
        """Whether candidateCol or the sites of distanceTable limit the rows that may be medoids."""
        return bool(self.input.candidate_col) or self.kmedoids.distance_table is not None

    @property
    def is_search_enabled(self) -> bool:
        """Whether the fit searches on the sample. refine=False and initialIds disable that."""
        return self.kmeans.refine and not self.kmedoids.initial_ids

    @property
    def has_fixed_centers(self) -> bool:
        """Whether the model's centers are exactly initialCenters: maxIter=0 and refine=False."""
        has_initial_centers = self.kmeans.initial_centers is not None
        return has_initial_centers and self.max_iter == 0 and not self.kmeans.refine

    def get_cost_tol(self, default: float) -> float:
        """Return costTol, or `default` if the algorithm does not have that Param."""
        return self.kmeans.cost_tol if self.algorithm == "kmeans" else default

    def reset_initialization(self) -> "FitConfig":
        """Return a copy with initMode, initialCenters, initialIds and refine at their defaults."""
        return replace(
            self,
            init_mode="auto",
            kmeans=replace(self.kmeans, initial_centers=None, refine=True),
            kmedoids=replace(self.kmedoids, initial_ids=None),
        )


def create_fit_config(
    algorithm: str, params: Mapping[str, Any], tuning: Tuning | None = None
) -> FitConfig:
    """Validate `params`, each alone and in combination, and return their configuration.

    Args:
        algorithm: A key of `PARAM_DEFINITIONS`.
        params: Values by Param name. A Param that is absent or None has its default.
        tuning: Overrides of the algorithms' tuning parameters.

    Raises:
        InputError: If a name is unknown, a value is invalid, or two Params conflict.
    """
    definitions = PARAM_DEFINITIONS[algorithm]
    for name, value in params.items():
        if name not in definitions and value is not None:
            raise InputError(f"{name}={value!r} is not a Param of the algorithm '{algorithm}'.")
    explicit = {
        name: definitions[name].validate_value(value)
        for name, value in params.items()
        if value is not None
    }
    config = FitConfig.from_params(algorithm, explicit, tuning or Tuning())
    _check_features(config.features)
    check_distinct_columns(config.output.columns_by_param)
    _check_initial_centers(config)
    _check_restarts(config)
    _check_medoid_ids(config)
    _check_distance_table(config)
    _check_constraint_values(config)
    _check_constraint_conflicts(config)
    return config


def _get_declared_defaults(algorithm: str) -> dict[str, Any]:
    """Return the defaults of all algorithms' Params. Those of `algorithm` take priority."""
    defaults: dict[str, Any] = {}
    for definitions in (*PARAM_DEFINITIONS.values(), PARAM_DEFINITIONS[algorithm]):
        defaults |= {name: definition.default for name, definition in definitions.items()}
    return defaults


def _convert_to_tuple(values: list[str] | None) -> tuple[str, ...] | None:
    return None if values is None else tuple(values)


def _create_feature_config(values: Mapping[str, Any], explicit: Mapping[str, Any]) -> FeatureConfig:
    """Select the feature Params from `values`. `explicit` has only the Params that were set."""
    category_orders = values["categoryOrders"] or {}
    return FeatureConfig(
        features_col=values["featuresCol"],
        features_cols=_convert_to_tuple(values["featuresCols"]),
        category_cols=tuple(values["categoryCols"] or ()),
        category_orders={name: tuple(levels) for name, levels in category_orders.items()},
        exact_categories=values["exactCategories"],
        missing_values=tuple(values["missingValues"] or ()),
        distance_measure=values["distanceMeasure"],
        scaling=values["scaling"],
        is_scaling_explicit="scaling" in explicit,
        feature_weights=dict(values["featureWeights"] or {}),
    )


def _create_input_config(values: Mapping[str, Any]) -> InputConfig:
    """Select the input Params from `values`, which has every Param by name."""
    return InputConfig(
        id_col=values["idCol"],
        weight_col=values["weightCol"],
        demand_col=values["demandCol"],
        capacity_col=values["capacityCol"],
        candidate_col=values["candidateCol"],
        handle_invalid=values["handleInvalid"],
        storage_level=values["intermediateStorageLevel"],
    )


def _create_kmeans_config(values: Mapping[str, Any], explicit: Mapping[str, Any]) -> KMeansConfig:
    """Select the k-means Params from `values`. `explicit` has only the Params that were set."""
    return KMeansConfig(
        init_steps=values["initSteps"],
        initial_centers=values["initialCenters"],
        refine=values["refine"],
        merge_rule=values["mergeRule"],
        tol=values["tol"],
        is_tol_relative="tol" not in explicit,
        cost_tol=values["costTol"],
        is_cost_tol_explicit="costTol" in explicit,
    )


def _check_features(features: FeatureConfig) -> None:
    """Raise InputError if a feature Param conflicts with the distance measure or another Param."""
    distance = features.distance_measure
    if features.scaling != "none" and distance in ("haversine", "hamming", "gower"):
        reason = "scales by range itself" if distance == "gower" else "has nothing to scale"
        raise InputError(
            f"scaling='{features.scaling}' does not apply: the {distance} distance {reason}. "
            "Leave scaling at 'none'."
        )
    if features.feature_weights and distance in ("haversine", "hamming"):
        hint = " The gower distance weights categories." if distance == "hamming" else ""
        raise InputError(f"featureWeights do not apply to the {distance} distance.{hint}")
    if features.category_orders and distance != "gower":
        raise InputError(
            f"categoryOrders (--category-order) needs distanceMeasure='gower', not '{distance}'. "
            "For another distance, convert the column to numbers."
        )
    if features.features_cols is not None and features.features_col != "features":
        raise InputError(
            f"Both featuresCol and featuresCols are set (featuresCol='{features.features_col}'). "
            "Use one of them."
        )


def _check_initial_centers(config: FitConfig) -> None:
    """Raise InputError unless initialCenters is unset or a matrix of k rows."""
    centers = config.kmeans.initial_centers
    if centers is None:
        return
    # If k was not set, it is the number of centers, which has not been validated yet.
    k_definition = PARAM_DEFINITIONS[config.algorithm]["k"]
    k_definition.validate_value(config.k, "The number of initialCenters")
    center_lengths = sorted({len(center) for center in centers})
    if len(centers) != config.k or len(center_lengths) != 1:
        raise InputError(
            f"initialCenters must be k={config.k} centers of equal length, but it has "
            f"{len(centers)} with the lengths {center_lengths}."
        )


def _check_restarts(config: FitConfig) -> None:
    """Raise InputError if all restarts would begin from one user-supplied initialization."""
    if config.restarts > 1 and (config.kmeans.initial_centers or config.kmedoids.initial_ids):
        param = "initialCenters" if config.kmeans.initial_centers else "initialIds"
        raise InputError(
            f"restarts={config.restarts} would repeat the same initialization, since {param} is "
            "set. Unset one of them."
        )


def _check_medoid_ids(config: FitConfig) -> None:
    """Raise InputError if initialIds or fixedIds is inconsistent with k, idCol or the other."""
    initial_ids = config.kmedoids.initial_ids
    fixed_ids = config.kmedoids.fixed_ids
    k = config.k
    if (initial_ids or fixed_ids) and not config.input.id_col:
        raise InputError("initialIds and fixedIds select rows by their id, so idCol must be set.")
    if len(set(fixed_ids)) != len(fixed_ids) or len(fixed_ids) > k:
        raise InputError(
            f"fixedIds must be at most k={k} different ids, but it has {len(fixed_ids)} ids, "
            f"{len(set(fixed_ids))} of them distinct."
        )
    if initial_ids is None:
        return
    distinct_ids = set(initial_ids)
    if not (len(initial_ids) == len(distinct_ids) == k and distinct_ids.issuperset(fixed_ids)):
        raise InputError(
            f"initialIds must be k={k} different ids that include all fixedIds. It has "
            f"{len(initial_ids)} ids, {len(distinct_ids)} of them distinct."
        )


def _check_distance_table(config: FitConfig) -> None:
    """Raise InputError if distanceTable lacks idCol, or conflicts with another Param."""
    if config.kmedoids.distance_table is None:
        return
    if not config.input.id_col:
        raise InputError("distanceTable looks rows up by their id, so idCol (--id) must be set.")
    if config.trim:
        raise InputError("trim does not apply with distanceTable. Use maxDistance instead.")
    features = config.features
    for param, is_set in (
        ("featuresCol", features.features_col != "features"),
        ("featureWeights", features.feature_weights),
        ("categoryCols", features.category_cols),
        ("categoryOrders", features.category_orders),
    ):
        if is_set:
            raise InputError(
                f"{param} does not apply with distanceTable, which gives every distance. Unset "
                "it. To draw a map, name numeric columns in featuresCols."
            )


def _check_constraint_values(config: FitConfig) -> None:
    """Raise InputError for a constraint Param whose value is meaningless or has no effect."""
    sizes = {"minSize": config.constraints.min_size, "maxSize": config.constraints.max_size}
    for param, size in sizes.items():
        if size and size > 1 and size % 1:
            raise InputError(
                f"{param} must be a whole number, or a fraction below 1, not {size:g}."
            )
    if config.input.demand_col and not config.has_capacity_constraints:
        raise InputError(
            f"demandCol has no effect without a capacity. Set capacity, or unset "
            f"demandCol='{config.input.demand_col}'."
        )
    if config.kmedoids.max_distance == 0:
        raise InputError("maxDistance must be more than 0.")


def _check_constraint_conflicts(config: FitConfig) -> None:
    """Raise InputError if the constraints conflict with each other, with trim, or with k."""
    demand_col = config.input.demand_col or config.input.weight_col
    if demand_col and config.has_size_constraints and config.has_capacity_constraints:
        raise InputError(
            f"minSize, maxSize and balanced count rows, but the capacity bounds the sum of "
            f"'{demand_col}'. A fit can constrain only one of the two, so unset the other."
        )
    if config.trim and (config.has_constraints or config.kmedoids.max_distance):
        raise InputError(
            f"trim={config.trim:g} excludes rows, but maxDistance and the size and capacity "
            "constraints apply to all rows. Use one or the other."
        )
    if config.has_constraints and config.k > MAX_CONSTRAINED_K:
        raise InputError(
            f"With size or capacity constraints, k must be at most {MAX_CONSTRAINED_K:,}, not "
            f"{config.k:,}."
        )
