"""The pyspark.ml estimator and model for one clustering of each group, over `core.grouped`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import pandas as pd
from pyspark.ml import Estimator, Model

from sparkkm.core.config import FitConfig
from sparkkm.core.grouped.fit import KSelection, PreviousGroups, fit_groups
from sparkkm.core.grouped.model import GroupedModel
from sparkkm.core.grouped.prediction import create_missing_group_error
from sparkkm.core.grouped.state import GroupedState
from sparkkm.core.persistence.files import StoredInstance
from sparkkm.errors import InputError
from sparkkm.ml import saving
from sparkkm.ml.bisecting import BisectingKMeans
from sparkkm.ml.estimator import ClusteringEstimator
from sparkkm.ml.evaluation import METRIC_PARAM
from sparkkm.ml.formatting import format_params
from sparkkm.ml.kmeans import KMeans
from sparkkm.ml.kmedoids import KMedoids
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.params import DeclaredParams, Getter, Setter, create_constructor, require_type
from sparkkm.ml.selection import parse_k_values
from sparkkm.ml.tables import AnyDataFrame, DataFrameT, create_table_adapter
from sparkkm.params import ParamDefinition, parse_column_names, parse_integer

if TYPE_CHECKING:
    from pyspark.ml._typing import ParamMap

Self = TypeVar("Self", bound="_GroupedParams")

_ESTIMATOR_CLASSES = {
    saving.get_stored_class_name(estimator_class): estimator_class
    for estimator_class in (KMeans, BisectingKMeans, KMedoids)
}


def _parse_estimator(value: Any) -> ClusteringEstimator[Any]:
    """Return `value`, which must be one of sparkkm's three estimators."""
    if not isinstance(value, ClusteringEstimator):
        raise TypeError(
            f"a {type(value).__module__}.{type(value).__name__} is not a sparkkm KMeans, "
            "BisectingKMeans or KMedoids"
        )
    return value


def _parse_k_range(value: Any) -> list[int]:
    """Return the values of k in an iterable, or in a tuple of the lowest and the highest."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"{value!r} is neither (lowest, highest) nor a list of values of k")
    if isinstance(value, tuple) and len(value) == 2:
        lowest, highest = map(parse_integer, value)
        if lowest > highest:
            raise TypeError(f"{value!r} is not (lowest, highest)")
        value = range(lowest, highest + 1)
    return parse_k_values(map(parse_integer, value))


_GROUPED_PARAMS = [
    ParamDefinition("estimator", _parse_estimator, None, "the estimator to fit to each group"),
    ParamDefinition("groupCols", parse_column_names, None, "the columns of each row's key"),
    ParamDefinition(
        "kRange", _parse_k_range, None, "the values from which each group's k is chosen"
    ),
    replace(METRIC_PARAM, name="chooseBy", description="the score by which k is chosen"),
]
_DEFINITIONS_BY_NAME = {definition.name: definition for definition in _GROUPED_PARAMS}


class _GroupedParams(DeclaredParams, saving.Saveable):
    """The Params of GroupedClustering and its model."""

    _param_definitions = _DEFINITIONS_BY_NAME

    getEstimator: Getter[ClusteringEstimator[Any]]
    getGroupCols: Getter[list[str]]
    getKRange: Getter[list[int] | None]
    getChooseBy: Getter[str]

    def copy(self: Self, extra: "ParamMap | None" = None) -> Self:
        """Return a copy with its own copy of the estimator. `extra` may hold Params of both."""
        copied = super().copy(extra)
        if copied.isSet("estimator"):
            copied._set_params(estimator=copied.getEstimator().copy(extra))
        return copied

    @staticmethod
    def _decode_params(params: Mapping[str, Any], stored: StoredInstance) -> Mapping[str, Any]:
        """Return the saved `params`, with the estimator in place of its header."""
        if "estimator" not in params:
            return params
        header = params["estimator"]
        return {**params, "estimator": saving.restore_nested(header, _ESTIMATOR_CLASSES, stored)}


class GroupedClusteringModel(Model, _GroupedParams):
    """A model for each group. It also has the getters and setters of the groups' models."""

    def __init__(self, state: GroupedState) -> None:
        """Wrap `state`. Users get a model from `GroupedClustering.fit`, or from `load`."""
        super().__init__()
        self._state = state
        self._core: GroupedModel | None = None
        # The estimator's Param map that `_core` was built from.
        self._core_param_map: dict[Any, Any] | None = None

    def __repr__(self) -> str:
        """Return the key's columns, and the numbers of all groups and of the failed ones."""
        group_count = self._state.group_count
        return (
            f"{type(self).__name__}: uid={self.uid}, groupCols={self._state.group_columns}, "
            f"numGroups={group_count}, numFailedGroups={group_count - self._state.is_fitted.sum()}"
        )

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Return a getter or a setter of the groups' models, which applies to all of them."""
        if name.startswith(("get", "set")) and hasattr(self.getEstimator()._model_class, name):
            if name.startswith("get"):
                return cast(Callable[..., Any], getattr(self._create_group_model(None), name))
            return lambda value: self.setParams(**{name[3].lower() + name[4:]: value})
        message = f"{type(self).__name__} has no attribute '{name}'."
        if not name.startswith("_") and hasattr(ClusteringModel, name):
            message += f" For one group, use getModel(key).{name}."
        raise AttributeError(message)

    def setParams(self, **params: Any) -> "GroupedClusteringModel":
        """Set Params of the groups' models by keyword, such as handleInvalid or distanceCol."""
        self.getEstimator().setParams(**params)
        return self

    def get_param_values(self) -> dict[str, Any]:
        """Return the value of every Param of the groups' models, by name."""
        return self._create_group_model(None).get_param_values()

    @property
    def state(self) -> GroupedState:
        """The immutable result of the fit, for sparkkm's own adapters."""
        return self._state

    @property
    def core(self) -> GroupedModel:
        """The Spark-free `GroupedModel` with the current Params, for use inside sparkkm."""
        param_map = self.getEstimator()._paramMap
        if self._core is None or self._core_param_map != param_map:
            self._core = GroupedModel(self._state, self._create_group_model(None).core.config)
            self._core_param_map = dict(param_map)
        return self._core

    def with_core(self, core: GroupedModel) -> "GroupedClusteringModel":
        """Return a copy with the state of `core`."""
        model = self.copy()
        model._state = core.state
        model._core = None
        return model

    @property
    def runIds(self) -> list[str]:
        """The runs of the job whose rows the model includes. See `--run-id`."""
        return list(self._state.run_ids)

    @property
    def groupSummary(self) -> pd.DataFrame:
        """A row for each group, in order of key: the key, `rows`, `k`, `cost` and `error`."""
        return self.core.create_summary()

    def getModel(self, key: Any) -> ClusteringModel:
        """Return the ordinary model of the group `key`, which is a tuple for several columns.

        Raises InputError if that group is unknown or could not be fitted.
        """
        values = key if isinstance(key, tuple) else (key,)
        group_columns = self._state.group_columns
        if len(values) != len(group_columns):
            raise InputError(
                f"key={key!r} must have one value for each of groupCols={group_columns}. Pass "
                "several as a tuple."
            )
        group = self.core.find_group(values)
        core = self.core.get_model(group)
        if core is None:
            remedy = " groupSummary lists the groups."
            raise create_missing_group_error(self._state, group, values, remedy)
        model = self._create_group_model(core.state).with_core(core)
        if k_values := self.getKRange():
            model._set_params(k=max(len(core.state.cluster_ids), k_values[0]))
        return model

    def predict(self, value: Any) -> Any:
        """Return the cluster id of one row, or an array of ids for many. This needs no Spark.

        Rows hold their key, and are read by name: a dict, Row or Series, a list of them, or a
        table. Unless `handleInvalid` is "error", an invalid row gives None, or -1 in an array.
        """
        return self.core.predict(value)

    def transform(self, dataset: DataFrameT, params: "ParamMap | None" = None) -> DataFrameT:
        """Return `dataset` with the output columns, each row scored by its group's model.

        A row is invalid if its group is unknown or could not be fitted.
        """
        return cast(DataFrameT, super().transform(cast(Any, dataset), params))

    def toSQL(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Raise InputError, since a query holds only one model."""
        raise InputError(
            "A model with groupCols (--group-by) cannot be exported as SQL. For one group, use "
            "getModel(key).toSQL."
        )

    def _transform(self, dataset: Any) -> Any:
        return self.core.transform(create_table_adapter(dataset))

    def _create_group_model(self, state: Any) -> ClusteringModel:
        """Return an ordinary model of `state` with the current Params. None gives only those."""
        estimator = self.getEstimator()
        explicit = estimator.get_explicit_params()
        config = FitConfig.from_params(estimator._algorithm, explicit, estimator._tuning)
        return cast(ClusteringModel, estimator._create_model(None, config, state, cast(Any, None)))

    @staticmethod
    def _decode_state(stored: StoredInstance) -> GroupedState:
        """Return the models in `stored`."""
        return stored.decode_composite(GroupedState.from_stored)


class GroupedClustering(Estimator[GroupedClusteringModel], _GroupedParams):
    """Fits `estimator` separately to the rows of each key in `groupCols`.

    Each group learns its own scales and categories. With `kRange`, which is `(lowest, highest)` or
    a list, it also gets the k with the best `chooseBy` score.

    Text keys must match exactly, and times are compared to the microsecond. If the fit's keys had
    no time zone, later keys may have only UTC.

    >>> import pandas as pd, sparkkm
    >>> sales = pd.DataFrame({"store": [1, 1, 1, 2, 2], "amount": [1, 3, 20, 500, 900]})
    >>> estimator = sparkkm.KMeans(k=2, featuresCols=["amount"])
    >>> model = GroupedClustering(estimator=estimator, groupCols=["store"]).fit(sales)
    >>> model.groupSummary
       store  rows  k  cost error
    0      1     3  2   2.0  None
    1      2     2  2   0.0  None
    >>> model.predict({"store": 2, "amount": 850})
    1
    """

    setEstimator: Setter[ClusteringEstimator[Any]]
    setGroupCols: Setter[Sequence[str]]
    setKRange: Setter[Iterable[int] | None]
    setChooseBy: Setter[str]

    @create_constructor
    def __init__(
        self,
        *,
        estimator: ClusteringEstimator[Any] | None = None,
        groupCols: Sequence[str] | None = None,
        kRange: Iterable[int] | None = None,
        chooseBy: str = "silhouette",
    ) -> None:
        """Set the Params that are passed."""

    def __repr__(self) -> str:
        """Return the call of the constructor with the Params that are set."""
        return f"{type(self).__name__}({format_params(self.get_explicit_params())})"

    def fit(self, dataset: AnyDataFrame, params: Any = None) -> Any:
        """Return a GroupedClusteringModel of any table that the estimator accepts.

        A group that cannot be fitted is listed in `groupSummary`, and does not fail the others.
        """
        return super().fit(dataset, params)

    def refit(
        self, dataset: AnyDataFrame, previous: GroupedClusteringModel, warmStart: bool = True
    ) -> GroupedClusteringModel:
        """Refit each group from its model in `previous`, and keep its cluster ids.

        A new group gets an ordinary fit. So do all without `warmStart`, which keeps only the ids.
        """
        require_type(previous, GroupedClusteringModel, "refit takes a GroupedClusteringModel")
        return self._fit_groups(dataset, PreviousGroups(previous.core, warmStart))

    def _fit(self, dataset: Any) -> GroupedClusteringModel:
        return self._fit_groups(dataset, None)

    def _fit_groups(self, dataset: Any, previous: PreviousGroups | None) -> GroupedClusteringModel:
        """Validate the Params, fit all groups, and return a model with a copy of the Params."""
        for name in ("estimator", "groupCols"):
            if not self.isSet(name):
                raise InputError(f"GroupedClustering needs the Param {name}.")
        metric = self._param_definitions["chooseBy"].validate_value(self.getChooseBy())
        table = create_table_adapter(dataset)
        estimator = self.getEstimator().copy().resolve_features(table, self.getGroupCols())
        k_values = self.getKRange()
        if k_values:
            config = estimator._create_selection_config(k_values)
        else:
            config = estimator._create_config()
        selection = KSelection(k_values, metric)
        model = GroupedClusteringModel(
            fit_groups(table, config, self.getGroupCols(), selection, previous)
        )
        model._inherit_params(self)
        return model._set_params(estimator=estimator)
