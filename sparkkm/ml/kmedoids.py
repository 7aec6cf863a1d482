"""The k-medoids estimator and model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sparkkm.ml.cluster_list import create_cluster_list
from sparkkm.ml.estimator import ClusteringEstimator
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.params import KMedoidsParams, Setter, create_constructor, create_params_setter


class KMedoidsModel(ClusteringModel, KMedoidsParams):
    """Assigns each row to its nearest medoid."""

    @property
    def medoidIds(self) -> list[Any]:
        """Each medoid's idCol value (the lowest among duplicates), or None without an idCol."""
        assert self.state.medoid_ids is not None
        medoid_ids = self.state.medoid_ids.take(self.state.cluster_nodes)
        return create_cluster_list(self.clusterIds, medoid_ids.to_pylist())

    @property
    def numFeatures(self) -> int:
        """The number of coordinates of a center."""
        return len(self.featureNames) if self.state.locations else super().numFeatures


class KMedoids(ClusteringEstimator[KMedoidsModel], KMedoidsParams):
    """k-medoids by PAM's swap search. The centers are input rows, under any distance measure.

    Under the gower distance, a row of `initialIds` with too many missing values is replaced by the
    nearest row that qualifies, unless `maxIter` is 0. Rows of `fixedIds` always stay. With
    `distanceTable` and `maxDistance`, a missing pair costs twice `maxDistance` or the table's
    greatest distance, whichever is more.

    >>> import pandas as pd
    >>> towns = pd.DataFrame({"km": [0, 1, 2, 50], "name": list("abcd")})  # or a Spark DataFrame
    >>> KMedoids(k=2, featuresCols=["km"], idCol="name").fit(towns).medoidIds
    ['b', 'd']
    """

    _model_class = KMedoidsModel

    @create_constructor
    def __init__(
        self,
        *,
        k: int = 2,
        maxIter: int = 20,
        effort: float = 1.0,
        seed: int = 0,
        featuresCol: str = "features",
        featuresCols: Sequence[str] | None = None,
        categoryCols: Sequence[str] | None = None,
        categoryOrders: Mapping[str, Sequence[Any]] | None = None,
        exactCategories: bool = False,
        weightCol: str | None = None,
        idCol: str | None = None,
        predictionCol: str = "prediction",
        distanceCol: str | None = None,
        outlierCol: str | None = None,
        nameCol: str | None = None,
        nearestCol: str | None = None,
        topN: int = 3,
        membershipCol: str | None = None,
        anomalyScoreCol: str | None = None,
        distanceMeasure: str = "manhattan",
        scaling: str = "none",
        featureWeights: Mapping[str, float] | None = None,
        missingValues: Sequence[Any] | None = None,
        handleInvalid: str = "error",
        intermediateStorageLevel: str = "MEMORY_AND_DISK",
        method: str = "swap",
        initMode: str = "auto",
        initialIds: Iterable[Any] | None = None,
        fixedIds: Iterable[Any] | None = None,
        restarts: int = 1,
        minSize: float | None = None,
        maxSize: float | None = None,
        balanced: bool = False,
        capacity: float | None = None,
        demandCol: str | None = None,
        trim: float = 0.0,
        capacityCol: str | None = None,
        candidateCol: str | None = None,
        maxDistance: float | None = None,
        distanceTable: Any = None,
    ) -> None:
        """Set the Params that are passed. `explainParams()` describes each one."""

    setParams = create_params_setter(__init__)

    setMethod: Setter[str]
    setInitMode: Setter[str]
    setInitialIds: Setter[Iterable[Any] | None]
    setFixedIds: Setter[Iterable[Any] | None]
    setRestarts: Setter[int]
    setMinSize: Setter[float | None]
    setMaxSize: Setter[float | None]
    setBalanced: Setter[bool]
    setCapacity: Setter[float | None]
    setDemandCol: Setter[str | None]
    setCapacityCol: Setter[str | None]
    setCandidateCol: Setter[str | None]
    setMaxDistance: Setter[float | None]
    setDistanceTable: Setter[Any]
    setTrim: Setter[float]
