"""The training summary of a model."""

import reprlib
from functools import partial
from typing import TYPE_CHECKING, Any

from sparkkm.core.data.adapters import create_local_table
from sparkkm.core.data.table import is_pandas_on_spark, is_spark_dataframe
from sparkkm.core.training import TrainingInfo
from sparkkm.ml.cluster_list import create_cluster_list
from sparkkm.spark.table_adapter import get_exact_column

if TYPE_CHECKING:
    from sparkkm.ml.model import ClusteringModel


class ClusteringSummary:
    """Exact statistics of a fit over all rows. The `cluster*` lists are indexed by cluster id.

    Attributes:
        clusterLoads: Under constraints, each cluster's total demand or size. Otherwise None.
        clusterCapacities: Under constraints, the upper bound of each load. Otherwise None.
        scalings: Under scaling="auto", the method chosen for each non-categorical feature.
        costHistory: The total cost after each iteration over all rows.
        passes: The number of passes over the input.
    """

    def __init__(self, model: "ClusteringModel", training: TrainingInfo) -> None:
        """Collect the statistics of `model`, whose fit `training` describes."""
        state = model.state
        stats = state.stats
        index_by_id = partial(create_cluster_list, model.clusterIds)
        self._model = model
        self.training = training
        self.k = len(stats.sizes)
        self.featuresCol: str = model.getFeaturesCol()
        self.predictionCol: str = model.getPredictionCol()
        self.clusterSizes: list[int] = index_by_id(stats.sizes.tolist())
        self.clusterCosts: list[float] = index_by_id(stats.costs.tolist())
        self.clusterWeights: list[float] = index_by_id(stats.weights.tolist())
        self.clusterLoads: list[float] | None = None
        self.clusterCapacities: list[float] | None = None
        if state.constraints:
            nodes = state.cluster_nodes
            self.clusterLoads = index_by_id(state.constraints.loads[nodes].tolist())
            self.clusterCapacities = index_by_id(state.constraints.capacities[nodes].tolist())
        self.outlierRows: int = state.outliers.row_count if state.outliers else 0
        self.outlierWeight: float = state.outliers.weight if state.outliers else 0.0
        self.scalings = state.pipeline.get_scaling_methods() if model.getScaling() == "auto" else {}
        self.trainingCost = stats.total_cost
        self.costHistory = list(training.cost_history)
        # If the search on the sample had already converged, the pass that verified it counts.
        self.numIter: int = max(training.iteration_count, min(model.getMaxIter(), 1))
        self.converged = training.converged
        self.passes = training.pass_count
        self.invalidRows = training.invalid_row_count

    def __repr__(self) -> str:
        """Return the main statistics on one line."""
        sizes = reprlib.repr(list(self.clusterSizes))
        return (
            f"ClusteringSummary(k={self.k}, clusterSizes={sizes}, "
            f"trainingCost={self.trainingCost:.6g}, converged={self.converged}, "
            f"invalidRows={self.invalidRows})"
        )

    @property
    def predictions(self) -> Any:
        """The training DataFrame with the model's output columns."""
        dataset: Any = self._model.training_dataset
        return self._model.transform(dataset)

    @property
    def cluster(self) -> Any:
        """A DataFrame with only the prediction column of `predictions`."""
        predictions = self.predictions
        if is_spark_dataframe(predictions):
            return predictions.select(get_exact_column(self.predictionCol))
        if is_pandas_on_spark(predictions):
            return predictions[[self.predictionCol]]
        output_names = list(self._model.core.output_columns.values())
        return create_local_table(predictions, output_names).select_column(self.predictionCol)


# The names under which MLlib programs import it.
KMeansSummary = BisectingKMeansSummary = ClusteringSummary
