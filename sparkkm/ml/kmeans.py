"""The k-means estimator and model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sparkkm.ml.estimator import ClusteringEstimator
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.params import KMeansParams, Setter, create_constructor, create_params_setter


class KMeansModel(ClusteringModel, KMeansParams):
    """Assigns each row to its nearest center. `load` also reads a model that MLlib saved."""


class KMeans(ClusteringEstimator[KMeansModel], KMeansParams):
    """k-means with split-and-merge local search. It can replace `pyspark.ml.clustering.KMeans`.

    >>> import pandas as pd
    >>> rows = pd.DataFrame({"x": [0, 1, 2, 10, 11]})  # or a Spark DataFrame
    >>> model = KMeans(k=2, featuresCols=["x"]).fit(rows)
    >>> model.clusterCenters()
    [array([1.]), array([10.5])]
    >>> model.transform(rows)["prediction"].tolist()
    [0, 0, 0, 1, 1]
    """

    _model_class = KMeansModel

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
        distanceMeasure: str = "euclidean",
        scaling: str = "none",
        featureWeights: Mapping[str, float] | None = None,
        missingValues: Sequence[Any] | None = None,
        handleInvalid: str = "error",
        intermediateStorageLevel: str = "MEMORY_AND_DISK",
        initMode: str = "auto",
        initSteps: int = 2,
        initialCenters: Iterable[Any] | None = None,
        refine: bool = True,
        mergeRule: str = "least-cost",
        restarts: int = 1,
        minSize: float | None = None,
        maxSize: float | None = None,
        balanced: bool = False,
        capacity: float | None = None,
        demandCol: str | None = None,
        trim: float = 0.0,
        tol: float = 0.0001,
        costTol: float = 0.0003,
        solver: str = "auto",
        maxBlockSizeInMB: float = 0.0,
    ) -> None:
        """Set the Params that are passed. `explainParams()` describes each one."""

    setParams = create_params_setter(__init__)

    setInitMode: Setter[str]
    setInitSteps: Setter[int]
    setInitialCenters: Setter[Iterable[Any] | None]
    setRefine: Setter[bool]
    setMergeRule: Setter[str]
    setRestarts: Setter[int]
    setTol: Setter[float]
    setCostTol: Setter[float]
    setSolver: Setter[str]
    setMaxBlockSizeInMB: Setter[float]
    setMinSize: Setter[float | None]
    setMaxSize: Setter[float | None]
    setBalanced: Setter[bool]
    setCapacity: Setter[float | None]
    setDemandCol: Setter[str | None]
    setTrim: Setter[float]
