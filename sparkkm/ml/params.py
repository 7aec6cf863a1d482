"""pyspark.ml Params and their accessors, generated from the definitions in `sparkkm.params`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, wraps
from typing import Any, ClassVar, Concatenate, ParamSpec, Protocol, TypeVar, get_args, get_origin

import pandas as pd
from pyspark.ml.param import Param, Params

from sparkkm.core.data.distance_table import DistanceTable
from sparkkm.core.distances.table import TABLE_MEASURE_NAME
from sparkkm.core.tuning import Tuning
from sparkkm.params import PARAM_DEFINITIONS, ParamDefinition, format_suggestion

Self = TypeVar("Self", bound="DeclaredParams")
Keywords = ParamSpec("Keywords")
ReturnT = TypeVar("ReturnT", covariant=True)
ValueT = TypeVar("ValueT", contravariant=True)


class Getter(Protocol[ReturnT]):
    """Declares a getter, as in `getK: Getter[int]`. `DeclaredParams` generates the method."""

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[[], ReturnT]:
        """Give type checkers the signature of the bound method."""


class Setter(Protocol[ValueT]):
    """Declares a setter, as in `setK: Setter[int]`. `DeclaredParams` generates the method."""

    def __get__(self, instance: Self, owner: type | None = None) -> Callable[[ValueT], Self]:
        """Give type checkers the signature of the bound method."""


def create_constructor(
    stub: Callable[Concatenate[Self, Keywords], None],
) -> Callable[Concatenate[Self, Keywords], None]:
    """Return an `__init__` with the signature of `stub` that sets the Params that are passed.

    The other Params stay unset, since some checks distinguish a default from an explicit value.
    """

    @wraps(stub)
    def initialize_params(self: Self, /, *positional: Any, **params: Any) -> None:
        """Set `params`, and reject positional arguments."""
        if positional:
            raise TypeError(f"{type(self).__name__} takes its Params by keyword, as in k=3.")
        DeclaredParams.__init__(self, **params)

    return initialize_params


def create_params_setter(
    constructor: Callable[Concatenate[Self, Keywords], None],
) -> Callable[Concatenate[Self, Keywords], Self]:
    """Return a `setParams` method that has the keyword parameters of `constructor`."""

    def setParams(self: Self, /, *positional: Any, **params: Any) -> Self:
        return self._set_params(*positional, **params)

    setParams.__doc__ = DeclaredParams._set_params.__doc__
    signature = inspect.signature(constructor).replace(return_annotation="Self")
    setParams.__signature__ = signature  # type: ignore[attr-defined]
    return setParams


def _create_accessor(owner: type, method_name: str, annotation: Any) -> Callable[..., Any]:
    """Return the method that a `Getter` or `Setter` `annotation` declares in the class `owner`."""
    param_name = method_name[3].lower() + method_name[4:]
    [value_type] = get_args(annotation)
    description = _find_description(owner, param_name)

    def get_param(self: DeclaredParams) -> Any:
        return self.getOrDefault(param_name) if self.isDefined(param_name) else None

    def set_param(self: Self, value: Any) -> Self:
        return self._set_params(**{param_name: value})

    accessor: Callable[..., Any]
    if get_origin(annotation) is Getter:
        accessor = get_param
        accessor.__annotations__ = {"return": value_type}
        accessor.__doc__ = f"Gets `{param_name}`: {description}."
    else:
        accessor = set_param
        accessor.__annotations__ = {"value": value_type, "return": "Self"}
        accessor.__doc__ = f"Sets `{param_name}`: {description}."
    accessor.__name__ = method_name
    accessor.__qualname__ = f"{owner.__name__}.{method_name}"
    return accessor


def _find_description(owner: type, param_name: str) -> str:
    """Return a Param's help text from `owner` or, for an abstract class, from any algorithm."""
    own_definitions: Mapping[str, ParamDefinition] = getattr(owner, "_param_definitions", {})
    return next(
        definitions[param_name].description
        for definitions in (own_definitions, *PARAM_DEFINITIONS.values())
        if param_name in definitions
    )


def require_type(value: Any, expected_type: type, requirement: str) -> None:
    """Raise a TypeError that starts with `requirement` unless `value` is an `expected_type`."""
    if not isinstance(value, expected_type):
        raise TypeError(
            f"{requirement}, not a {type(value).__module__}.{type(value).__name__}. For a "
            "Pipeline, pass the clustering stage and its input rows. An MLlib k-means model can "
            "be saved, and then loaded with sparkkm.KMeansModel.load."
        )


@cache
def _list_class_params(owner: Any) -> list[tuple[str, Param[Any], Any]]:
    """Return the attribute name, the Param and the default (or None) of each Param of `owner`."""
    definitions = owner._param_definitions
    attributes = {name: getattr(owner, name) for name in dir(owner)}
    return [
        (name, param, definitions[name].default if name in definitions else None)
        for name, param in attributes.items()
        if isinstance(param, Param)
    ]


class DeclaredParams(Params):
    """Generates a subclass's Params from `_param_definitions`, and its declared accessors."""

    _param_definitions: ClassVar[Mapping[str, ParamDefinition]] = {}

    def __init_subclass__(cls) -> None:
        """Add the Params that `cls` defines, and a method for each `Getter` and `Setter`."""
        super().__init_subclass__()
        for name, definition in vars(cls).get("_param_definitions", {}).items():
            choices = f" ({', '.join(definition.choices)})" if definition.choices else ""
            description = definition.description + choices
            setattr(cls, name, Param(Params._dummy(), name, description, definition.parser))
        for method_name, annotation in inspect.get_annotations(cls).items():
            if getattr(annotation, "__origin__", None) in (Getter, Setter):
                setattr(cls, method_name, _create_accessor(cls, method_name, annotation))

    def __init__(self, **params: Any) -> None:
        """Apply the declared defaults, and set `params`."""
        super().__init__()
        self._set_params(**params)

    def _copy_params(self) -> None:
        """Give the instance its own copy of each Param of the class, with its declared default.

        pyspark's version inspects every attribute each time, which is slower than a small fit.
        """
        owner: Any = type(self)
        self._defaultParamMap = {}
        for attribute_name, template, default in _list_class_params(owner):
            param: Param[Any] = Param(self, template.name, template.doc, template.typeConverter)
            setattr(self, attribute_name, param)
            if default is not None:
                self._defaultParamMap[param] = default

    def _inherit_params(self, source: "DeclaredParams") -> None:
        """Give a new instance the uid of `source`, and its values of the Params that both have."""
        self.uid = source.uid
        self._copy_params()
        for param, value in source._defaultParamMap.items():
            definition = self._param_definitions.get(param.name)
            is_declared_default = definition is not None and value is definition.default
            if not is_declared_default and self.hasParam(param.name):
                self._setDefault(**{param.name: value})
        explicit = source.get_explicit_params()
        self._set(**{name: value for name, value in explicit.items() if self.hasParam(name)})

    def _set_params(self: Self, **params: Any) -> Self:
        """Set Params by keyword. None resets a Param to its default."""
        for name, value in params.items():
            if name not in self._param_definitions:
                suggestion = format_suggestion(name, self._param_definitions)
                raise TypeError(f"{type(self).__name__} has no Param '{name}'.{suggestion}")
            if value is None:
                self.clear(self.getParam(name))
            else:
                self._set(**{name: value})
        return self

    setParams: Any = _set_params  # estimators narrow it to their own keywords

    def get_explicit_params(self) -> dict[str, Any]:
        """Return the values of the Params that were set, by name."""
        return {param.name: value for param, value in self._paramMap.items()}

    def get_param_values(self) -> dict[str, Any]:
        """Return the value of every Param by name: the explicit one, the default, or None."""
        values = {param.name: value for param, value in self.extractParamMap().items()}
        return dict.fromkeys(self._param_definitions) | values


class ClusteringParams(DeclaredParams):
    """The accessors of all estimators and models. Only estimators have the remaining setters."""

    _algorithm: ClassVar[str]
    _tuning: ClassVar[Tuning] = Tuning()

    getK: Getter[int]
    getMaxIter: Getter[int]
    getEffort: Getter[float]
    getSeed: Getter[int]
    getDistanceMeasure: Getter[str]
    getScaling: Getter[str]
    getFeatureWeights: Getter[dict[str, float] | None]
    getMissingValues: Getter[list[str] | None]
    getCategoryCols: Getter[list[str] | None]
    getCategoryOrders: Getter[dict[str, list[str]] | None]
    getExactCategories: Getter[bool]
    getIntermediateStorageLevel: Getter[str]
    getFeaturesCol: Getter[str]
    setFeaturesCol: Setter[str]
    getFeaturesCols: Getter[list[str] | str | None]
    setFeaturesCols: Setter[Sequence[str] | None]
    getWeightCol: Getter[str | None]
    setWeightCol: Setter[str | None]
    getIdCol: Getter[str | None]
    setIdCol: Setter[str | None]
    getPredictionCol: Getter[str]
    setPredictionCol: Setter[str]
    getDistanceCol: Getter[str | None]
    setDistanceCol: Setter[str | None]
    getOutlierCol: Getter[str | None]
    setOutlierCol: Setter[str | None]
    getNameCol: Getter[str | None]
    setNameCol: Setter[str | None]
    getNearestCol: Getter[str | None]
    setNearestCol: Setter[str | None]
    getMembershipCol: Getter[str | None]
    setMembershipCol: Setter[str | None]
    getAnomalyScoreCol: Getter[str | None]
    setAnomalyScoreCol: Setter[str | None]
    getTopN: Getter[int]
    setTopN: Setter[int]
    getHandleInvalid: Getter[str]
    setHandleInvalid: Setter[str]


class KMeansParams(ClusteringParams):
    """The Params of KMeans and its model."""

    _algorithm = "kmeans"
    _param_definitions = PARAM_DEFINITIONS[_algorithm]

    getInitMode: Getter[str]
    getInitSteps: Getter[int]
    getInitialCenters: Getter[list[list[float]] | None]
    getRefine: Getter[bool]
    getMergeRule: Getter[str]
    getRestarts: Getter[int]
    getTol: Getter[float]
    getCostTol: Getter[float]
    getSolver: Getter[str]
    getMaxBlockSizeInMB: Getter[float]
    getMinSize: Getter[float | None]
    getMaxSize: Getter[float | None]
    getBalanced: Getter[bool]
    getCapacity: Getter[float | None]
    getDemandCol: Getter[str | None]
    getTrim: Getter[float]


class BisectingParams(ClusteringParams):
    """The Params of BisectingKMeans and its model."""

    _algorithm = "bisecting"
    _param_definitions = PARAM_DEFINITIONS[_algorithm]

    getSplitRule: Getter[str]
    getMinDivisibleClusterSize: Getter[float]


class KMedoidsParams(ClusteringParams):
    """The Params of KMedoids and its model."""

    _algorithm = "kmedoids"
    # The table is validated and copied once, when it is set.
    _param_definitions = PARAM_DEFINITIONS[_algorithm] | {
        "distanceTable": replace(
            PARAM_DEFINITIONS[_algorithm]["distanceTable"], parser=DistanceTable.from_value
        )
    }

    getMethod: Getter[str]
    getInitMode: Getter[str]
    getInitialIds: Getter[list[str] | None]
    getFixedIds: Getter[list[str] | None]
    getRestarts: Getter[int]
    getMinSize: Getter[float | None]
    getMaxSize: Getter[float | None]
    getBalanced: Getter[bool]
    getCapacity: Getter[float | None]
    getDemandCol: Getter[str | None]
    getTrim: Getter[float]
    getCapacityCol: Getter[str | None]
    getCandidateCol: Getter[str | None]
    getMaxDistance: Getter[float | None]

    def getDistanceMeasure(self) -> str:
        """Gets `distanceMeasure`, or "table" if it is unset and `distanceTable` is set.

        With `distanceTable`, the Param only selects the kind of map.
        """
        if self.isSet("distanceTable") and not self.isSet("distanceMeasure"):
            return TABLE_MEASURE_NAME
        return super().getDistanceMeasure()

    def getDistanceTable(self) -> pd.DataFrame | None:
        """Gets `distanceTable`: a row for each id and a column for each site, with ids as text."""
        table = self.get_explicit_params().get("distanceTable")
        return None if table is None else table.to_pandas()
