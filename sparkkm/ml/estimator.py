"""The base class of the pyspark.ml estimators, which delegates to `core.training`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from pyspark.ml import Estimator

from sparkkm.core.config import FitConfig, create_fit_config
from sparkkm.core.data.table import TableAdapter
from sparkkm.core.data.wildcard import list_wildcard_features
from sparkkm.core.model_state import ModelState
from sparkkm.core.training import PreviousModel, TrainingInfo, train_model
from sparkkm.ml.formatting import format_params
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.params import ClusteringParams, Setter, require_type
from sparkkm.ml.saving import Saveable
from sparkkm.ml.tables import AnyDataFrame, create_table_adapter
from sparkkm.params import ALL_COLUMNS

if TYPE_CHECKING:
    from pyspark.ml._typing import ParamMap

ModelT = TypeVar("ModelT", bound=ClusteringModel)
Self = TypeVar("Self", bound="ClusteringEstimator[Any]")


class ClusteringEstimator(Estimator[ModelT], ClusteringParams, Saveable, Generic[ModelT]):
    """An estimator whose subclass supplies the algorithm's Params and the model class."""

    _model_class: type[ModelT]

    setK: Setter[int]
    setMaxIter: Setter[int]
    setEffort: Setter[float]
    setSeed: Setter[int]
    setDistanceMeasure: Setter[str]
    setScaling: Setter[str]
    setFeatureWeights: Setter[Mapping[str, float] | None]
    setMissingValues: Setter[Sequence[Any] | None]
    setCategoryCols: Setter[Sequence[str] | None]
    setCategoryOrders: Setter[Mapping[str, Sequence[Any]] | None]
    setExactCategories: Setter[bool]
    setIntermediateStorageLevel: Setter[str]

    def __repr__(self) -> str:
        """Return the constructor call with the Params that are set. Long values are truncated."""
        return f"{type(self).__name__}({format_params(self.get_explicit_params())})"

    @overload
    def fit(self, dataset: AnyDataFrame, params: "ParamMap | None" = None) -> ModelT: ...

    @overload
    def fit(
        self, dataset: AnyDataFrame, params: "list[ParamMap] | tuple[ParamMap]"
    ) -> list[ModelT]: ...

    def fit(self, dataset: AnyDataFrame, params: Any = None) -> ModelT | list[ModelT]:
        """Cluster the rows of a Spark, pandas, polars or Arrow table, or of a matrix.

        All give the same model, and only Spark's tables need Java.
        """
        return super().fit(dataset, params)  # type: ignore[no-any-return]

    def refit(self, dataset: AnyDataFrame, previous: ClusteringModel) -> ModelT:
        """Fit with a warm start from the centers of `previous`, and keep its cluster ids.

        The warm start is kept unless a new search has a clearly lower cost, so that assignments
        stay stable. A few rows that are outliers under `previous` are assigned like any other,
        but affect neither the centers nor the scaling. An outlier is over 1.5 times as far from
        the previous centers as any other row. There are none with `trim` or `maxDistance`.

        KMedoids without a `distanceTable` of its own uses that of `previous`, if there is one.
        """
        require_type(previous, ClusteringModel, "refit takes a sparkkm model")
        previous_model = PreviousModel(previous.state, previous.getScaling())
        estimator = self._inherit_distance_table(previous)
        return estimator._train_model(dataset, previous_model).alignTo(previous)

    def resolve_features(
        self: Self, table: TableAdapter, reserved_columns: Iterable[str] = ()
    ) -> Self:
        """Return the estimator or, if featuresCols is "*", a copy that lists columns of `table`.

        The list omits `reserved_columns`, and the columns that other Params name.
        """
        if self.getFeaturesCols() != ALL_COLUMNS:
            return self
        names = list_wildcard_features(table, self.get_param_values(), reserved_columns)
        return self.copy().setFeaturesCols(names)

    def _inherit_distance_table(self: Self, previous: ClusteringModel) -> Self:
        """Return the estimator or, without a distanceTable, a copy with that of `previous`."""
        locations = previous.state.locations
        if locations and self.hasParam("distanceTable") and not self.isSet("distanceTable"):
            return self.copy()._set_params(distanceTable=locations.table)
        return self

    def _fit(self, dataset: AnyDataFrame) -> ModelT:
        return self._train_model(dataset, None)

    def _train_model(self, dataset: AnyDataFrame, previous: PreviousModel | None) -> ModelT:
        table = create_table_adapter(dataset)
        estimator = self.resolve_features(table)
        config = estimator._create_config()
        state, training = train_model(table, config, previous)
        return estimator._create_model(dataset, config, state, training)

    def _create_config(self, **overrides: Any) -> FitConfig:
        """Validate the Params, with `overrides` by Param name, and return their configuration."""
        params = self.get_explicit_params() | overrides
        return create_fit_config(self._algorithm, params, self._tuning)

    def _create_selection_config(self, k_values: Sequence[int]) -> FitConfig:
        """Return the configuration for the last of the ascending `k_values`."""
        self._create_config(k=k_values[0])  # validates the smallest k too
        return self._create_config(k=k_values[-1])

    def _create_model(
        self, dataset: AnyDataFrame, config: FitConfig, state: ModelState, training: TrainingInfo
    ) -> ModelT:
        """Wrap the result of a fit in a model that has this estimator's uid and Params."""
        model = self._model_class(state, training, dataset)
        model._inherit_params(self)  # with the uid, a CrossValidator's grid applies to the model
        # The defaults of refine and k depend on initialCenters.
        if model.hasParam("refine"):
            model._setDefault(refine=config.kmeans.refine)
        if model.getK() != config.k:
            model._set_params(k=config.k)
        return model
