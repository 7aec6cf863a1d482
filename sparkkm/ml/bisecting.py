"""The bisecting k-means estimator and model."""

from collections.abc import Mapping, Sequence
from typing import Any

from sparkkm.core.bisecting.hierarchy import compute_linkage
from sparkkm.core.kernels.arrays import Floats
from sparkkm.ml.estimator import ClusteringEstimator
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.params import BisectingParams, Setter, create_constructor, create_params_setter


class BisectingKMeansModel(ClusteringModel, BisectingParams):
    """Assigns each row by descending the tree, to the nearer child at each node."""

    def cut(self, k: int) -> "BisectingKMeansModel":
        """Return the model pruned to `k` leaves by undoing its last splits, with new ids."""
        return self.with_core(self.core.cut_tree(k))._set_params(k=k)

    def linkage(self) -> Floats:
        """Return the tree as a SciPy linkage matrix. Leaf i is the cluster `clusterIds[i]`.

        The height of a merge is the total cost of the clustering after it.
        """
        return compute_linkage(self.state)


class BisectingKMeans(ClusteringEstimator[BisectingKMeansModel], BisectingParams):
    """Divisive hierarchical clustering. It can replace `pyspark.ml.clustering.BisectingKMeans`.

    >>> import pandas as pd
    >>> rows = pd.DataFrame({"x": [0, 1, 10, 12, 100]})  # or a Spark DataFrame
    >>> model = BisectingKMeans(k=3, featuresCols=["x"]).fit(rows)
    >>> model.summary.clusterSizes
    [2, 2, 1]
    >>> model.cut(2).summary.clusterSizes
    [4, 1]
    """

    _model_class = BisectingKMeansModel

    @create_constructor
    def __init__(
        self,
        *,
        k: int = 4,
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
        splitRule: str = "best-gain",
        minDivisibleClusterSize: float = 1.0,
    ) -> None:
        """Set the Params that are passed. `explainParams()` describes each one."""

    setParams = create_params_setter(__init__)

    setSplitRule: Setter[str]
    setMinDivisibleClusterSize: Setter[float]
