"""The base class of the pyspark.ml models, which delegates to `core.model.FittedModel`."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

import pandas as pd
from pyspark.ml import Model
from pyspark.ml.linalg import Vector

from sparkkm.core.config import FitConfig
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.model import FittedModel
from sparkkm.core.model_state import ModelState
from sparkkm.core.refit.alignment import ClusterMatch
from sparkkm.core.training import TrainingInfo
from sparkkm.core.tuning import Tuning
from sparkkm.ml.cluster_list import create_cluster_list
from sparkkm.ml.export import convert_to_mllib, convert_to_sql
from sparkkm.ml.formatting import format_params
from sparkkm.ml.params import ClusteringParams, require_type
from sparkkm.ml.provenance import register_model
from sparkkm.ml.saving import Saveable
from sparkkm.ml.summary import ClusteringSummary
from sparkkm.ml.tables import (
    AnyDataFrame,
    DataFrameT,
    create_dataframe_adapter,
    create_table_adapter,
)
from sparkkm.params import (
    ALL_COLUMNS,
    DEFAULT_DISTANCE_COLUMN,
    ParamDefinition,
    parse_column_names,
    parse_integer,
)

if TYPE_CHECKING:
    from pyspark.ml import clustering
    from pyspark.ml._typing import ParamMap

Self = TypeVar("Self", bound="ClusteringModel")

_DESCRIBED_COLUMNS = ParamDefinition("cols", parse_column_names, None, "the columns to profile")
_EXEMPLAR_COUNT = ParamDefinition("n", parse_integer, None, "rows per cluster", min_value=1)


@cache
def _create_default_config(algorithm: str) -> FitConfig:
    """Return the configuration that a new model holds until its Params are first needed."""
    return FitConfig.from_params(algorithm, {}, Tuning())


class ClusteringModel(Model, ClusteringParams, Saveable):
    """A fitted model. Only the Params that control how it is applied have setters."""

    def __init__(
        self,
        state: ModelState,
        training: TrainingInfo | None = None,
        training_dataset: "AnyDataFrame | None" = None,
    ) -> None:
        """Wrap `state`. Users get a model from an estimator's `fit`, or from `load`."""
        super().__init__()
        self._core = FittedModel(state, _create_default_config(self._algorithm), training)
        # The Param map that `_core.config` was built from. None forces a rebuild.
        self._core_param_map: dict[Any, Any] | None = None
        self._training_dataset = training_dataset

    def __repr__(self) -> str:
        """Return the format of MLlib's models, followed by the features, the sizes and the cost."""
        stats = self.state.stats
        details: dict[str, Any] = {"featuresCols": self.getFeaturesCols()}
        if self.getScaling() != "none":
            details["scaling"] = self.getScaling()
        if stats.sizes.any():  # some imported models have no statistics
            details["clusterSizes"] = stats.sizes.tolist()
            details["cost"] = float(f"{stats.total_cost:.6g}")
        mllib_text = (
            f"{type(self).__name__}: uid={self.uid}, k={len(self.state.cluster_ids)}, "
            f"distanceMeasure={self.state.pipeline.measure.name}, numFeatures={self.numFeatures}"
        )
        return ", ".join(filter(None, [mllib_text, format_params(details)]))

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the training summary, which holds a DataFrame and sampled rows."""
        return vars(self) | {"_core": replace(self._core, training=None), "_training_dataset": None}

    def __copy__(self: Self) -> Self:
        """Return a shallow copy that keeps the summary, which `__getstate__` would drop."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    @property
    def core(self) -> FittedModel:
        """The Spark-free `FittedModel` with the current Params, for use inside sparkkm."""
        if self._core_param_map != self._paramMap:
            self._core = replace(self._core, config=self._create_model_config())
            self._core_param_map = dict(self._paramMap)
        return self._core

    def with_core(self: Self, core: FittedModel) -> Self:
        """Return a copy with the state, training statistics and alignment of `core`."""
        model = self.copy()
        model._core = core
        model._core_param_map = None
        return model

    @property
    def state(self) -> ModelState:
        """The immutable result of the fit, for sparkkm's own adapters."""
        return self._core.state

    @property
    def training_dataset(self) -> "AnyDataFrame | None":
        """The DataFrame of the fit or the latest update. None for a loaded or unpickled model."""
        return self._training_dataset

    def clusterCenters(self) -> list[Floats]:
        """Return the centers in input units, indexed by cluster id, in `clusterIds` order."""
        return create_cluster_list(self.clusterIds, self.state.original_centers)

    @property
    def clusterIds(self) -> list[int]:
        """The cluster ids in ascending order: 0 to k - 1, unless the model was aligned."""
        return [int(cluster_id) for cluster_id in self.state.cluster_ids]

    @property
    def clusterNames(self) -> dict[int, str]:
        """By cluster id: the name from `withNames`, or else one from distinguishing features."""
        return self._core.cluster_names

    def withNames(self: Self, names: Mapping[int, str]) -> Self:
        """Return a copy with `names`, by cluster id, added. They are saved, and survive `refit`."""
        return self.with_core(self._core.with_custom_names(names))

    @property
    def runIds(self) -> list[str]:
        """The runs whose rows the model includes, oldest first. See `update` and `--run-id`."""
        return list(self.state.run_ids)

    @property
    def featureNames(self) -> list[str]:
        """The name of each coordinate of a center. A category is named `column=value`.

        Under `distanceTable`, they are the features of the map.
        """
        return self.state.feature_names

    @property
    def featureImportances(self) -> pd.Series:
        """Each column's share of the variance between the clusters, after scaling, by name."""
        return self.core.feature_importances

    @property
    def numFeatures(self) -> int:
        """The number of coordinates of a center."""
        return self.state.pipeline.schema.feature_count

    @property
    def hasSummary(self) -> bool:
        """Whether `summary` is available. It is not for a loaded or unpickled model."""
        return self._core.training is not None

    @property
    def summary(self) -> ClusteringSummary:
        """The cluster sizes, costs and convergence statistics of the fit."""
        if self._core.training is None:
            raise RuntimeError(f"No training summary is available for this {type(self).__name__}.")
        return ClusteringSummary(self, self._core.training)

    @property
    def alignment(self) -> list[ClusterMatch] | None:
        """After `alignTo`, `refit` or `update`: each cluster's match in the previous model."""
        return self._core.alignment

    def alignTo(self: Self, previous: "ClusteringModel") -> Self:
        """Return a copy whose clusters take the ids of their matches in `previous`.

        An unmatched cluster gets a new id. The id of a cluster that disappeared is never reused.
        """
        require_type(previous, ClusteringModel, "alignTo takes a sparkkm model")
        return self.with_core(self._core.align_to(previous.state))

    @overload
    def predict(self, value: Sequence[float] | Mapping[str, Any] | Vector) -> int | None: ...

    @overload
    def predict(self, value: Any) -> Any: ...

    def predict(self, value: Any) -> Any:
        """Return the cluster id of one row, or an array of ids for a matrix. This needs no Spark.

        A row is a Vector or a list; for raw columns also a dict, Row or pandas Series, which are
        read by name. A matrix is a dense or sparse 2-D array, a list of rows, or a pandas, polars
        or Arrow table. Unless `handleInvalid` is "error", an invalid row gives None, or -1 in an
        array. A matrix without column names holds only the features, in `featuresCols` order.
        """
        return self.core.predict(value)

    def transform(self, dataset: DataFrameT, params: "ParamMap | None" = None) -> DataFrameT:
        """Return `dataset` with `predictionCol` and the other output columns that are set.

        The result is of the same type as `dataset`, and is lazy if that is. Spark's streams are
        supported. A matrix gets the outputs as its last columns.
        """
        return cast(DataFrameT, super().transform(cast(Any, dataset), params))

    def computeCost(self, dataset: AnyDataFrame) -> float:
        """Return the total cost of `dataset` under this model, weighted by `weightCol` if set."""
        return self.core.compute_cost(create_table_adapter(dataset))

    def update(
        self: Self, dataset: AnyDataFrame, decay: float = 1.0, runId: str | int | None = None
    ) -> Self:
        """Return a model that also includes the rows of `dataset`, without reading earlier rows.

        Scaling, categories, cluster ids and names are kept. The divisor of the anomaly score decays
        too, and becomes an estimate under cosine and haversine.

        Args:
            dataset: The new rows.
            decay: The factor, from 0 to 1, by which the weight of earlier rows is multiplied.
            runId: Makes the update idempotent. If `runIds` has it, the model is only copied.
        """
        core = self.core
        run_id = None if runId is None else str(runId)
        updated_core = core.update(create_table_adapter(dataset), decay, run_id)
        model = self.with_core(updated_core)
        if updated_core is not core:
            model._training_dataset = dataset
        return model

    def toMLlib(self) -> "clustering.KMeansModel":
        """Return an MLlib KMeansModel with the same predictions, for Scala, Java and PMML.

        This needs a classic Spark session.
        """
        return convert_to_mllib(self.core, self.uid)

    def toSQL(self, table: str, dialect: str = "spark", pricesOnly: bool = False) -> str:
        """Return a SELECT statement that applies `transform`, encoding included, to `table`.

        A constrained model is refused if its prices alone would assign some training rows to
        other clusters than the fit did, unless `pricesOnly` is True. Then a row that two clusters
        price equally may get either, and `table` needs the weight and demand columns where those
        affect a price.
        """
        return convert_to_sql(self.core, table, dialect, pricesOnly)

    def describe(self, dataset: AnyDataFrame, cols: Sequence[str] | None = None) -> pd.DataFrame:
        """Return statistics of `dataset` as a pandas DataFrame indexed by cluster id.

        Its columns are `name`, `rows`, `weight`, `mean_distance`, `max_distance` and `stability`.
        Each of `cols` (default: the raw features) adds `COLUMN_mean` and `COLUMN_median`, or
        `COLUMN=value` with the fraction of each category.
        """
        column_names = None if cols is None else _DESCRIBED_COLUMNS.validate_value(cols)
        return self.core.describe_clusters(create_table_adapter(dataset), column_names)

    def explainClusters(self, dataset: AnyDataFrame, dialect: str = "spark") -> pd.DataFrame:
        """Return a rule that approximates each cluster, as a pandas DataFrame indexed by id.

        `rule` is a SQL condition on the columns of `dataset`, in the `dialect` "spark" or "duckdb".
        `precision` is the fraction of the matching rows that are in the cluster, and `recall` is
        the fraction of the cluster's rows that match.

        A rule handles the missing values and category spellings that `dataset` has, and requires a
        value in each column that would make a row invalid. It is FALSE for a cluster with no
        sampled row. The elements of a dense vector appear as array subscripts.
        """
        from sparkkm.sql.rules import create_rule_table

        return create_rule_table(self.core, create_table_adapter(dataset), dialect)

    def exemplars(self, dataset: DataFrameT, n: int = 5) -> DataFrameT:
        """Return the `n` rows of `dataset` nearest to each center, nearest first.

        They have the columns of `transform`, and their distance in `distanceCol` or, if that is
        unset, in `cluster_distance`.
        """
        row_count = _EXEMPLAR_COUNT.validate_value(n)
        distance_column = self.getDistanceCol() or DEFAULT_DISTANCE_COLUMN
        model = self.copy().setDistanceCol(distance_column)
        output_names = list(model.core.output_columns.values())
        table = create_dataframe_adapter(model.transform(dataset), output_names)
        id_column = self.core.input.find_id_column(table)
        nearest_rows = table.select_nearest_rows(
            self.getPredictionCol(), distance_column, row_count, id_column
        )
        return cast(DataFrameT, nearest_rows)

    def _transform(self, dataset: Any) -> Any:
        """Append the output columns, with metadata by which an evaluator finds this model."""
        table = create_table_adapter(dataset)
        predictions = self.core.transform(table, metadata=register_model(self))
        # The registration is a weak reference to the state, so the result must keep that alive.
        # An Arrow table takes no attribute, but a finalizer holds its argument just as long.
        weakref.finalize(predictions, id, self.state)
        return predictions

    def _create_model_config(self) -> FitConfig:
        """Return the current Params as a configuration.

        Only handleInvalid and topN can have become invalid since the fit. The checks of
        combinations do not apply: a model may unset the idCol that its fixedIds required.
        """
        explicit = self.get_explicit_params()
        for name in ("handleInvalid", "topN"):
            if name in explicit:
                self._param_definitions[name].validate_value(explicit[name])
        if explicit.get("featuresCols") == ALL_COLUMNS:  # as a grid of Params can set it again
            columns = self.state.pipeline.schema.columns
            explicit["featuresCols"] = [column.name for column in columns]
        defaults = {param.name: value for param, value in self._defaultParamMap.items()}
        return FitConfig.from_params(self._algorithm, explicit, self._tuning, defaults)
