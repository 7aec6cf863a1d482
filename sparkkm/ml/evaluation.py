"""Evaluation of a model by internal validity indices."""

from typing import Any

from pyspark.ml.evaluation import Evaluator

from sparkkm.errors import InputError
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.params import (
    DeclaredParams,
    Getter,
    Setter,
    create_constructor,
    create_params_setter,
    require_type,
)
from sparkkm.ml.provenance import find_registered_model
from sparkkm.ml.saving import Saveable
from sparkkm.ml.tables import AnyDataFrame, create_dataframe_adapter, create_table_adapter
from sparkkm.params import METRIC_IS_LARGER_BETTER, ParamDefinition, parse_string

METRIC_PARAM = ParamDefinition(
    "metricName", parse_string, "silhouette", "the metric", tuple(METRIC_IS_LARGER_BETTER)
)


def evaluate(model: ClusteringModel, dataset: AnyDataFrame) -> dict[str, Any]:
    """Return the scores of `model` on `dataset`, by name.

    They are `cost`, `silhouette`, `silhouette_error`, `davies_bouldin` and `calinski_harabasz`.
    The silhouette uses the model's distance measure. Its standard error is 0 if it is exact.
    Only the cost is weighted. A score that is undefined, as with one cluster, is None.

    >>> import pandas as pd, sparkkm
    >>> rows = pd.DataFrame({"x": [0, 1, 4, 5]})
    >>> scores = evaluate(sparkkm.KMeans(featuresCols=["x"]).fit(rows), rows)
    >>> scores["cost"], round(scores["silhouette"], 3)
    (1.0, 0.746)
    """
    require_type(model, ClusteringModel, "evaluate takes a sparkkm model")
    return model.core.compute_scores(create_table_adapter(dataset))


class ClusterEvaluator(Evaluator, DeclaredParams, Saveable):
    """Computes one score of `evaluate`, for CrossValidator and TrainValidationSplit.

    Its input is the output of a sparkkm model's `transform`, including the feature columns. The
    prediction column's metadata identifies the model, which must still exist in this process.

    >>> import pandas as pd, sparkkm
    >>> rows = pd.DataFrame({"x": [0, 1, 4, 5]})
    >>> model = sparkkm.KMeans(featuresCols=["x"]).fit(rows)
    >>> ClusterEvaluator(metricName="cost").evaluate(model.transform(rows))
    1.0
    """

    _param_definitions = {  # noqa: RUF012
        "metricName": METRIC_PARAM,
        "predictionCol": ParamDefinition(
            "predictionCol", parse_string, "prediction", "the column of cluster ids"
        ),
    }

    getMetricName: Getter[str]
    setMetricName: Setter[str]
    getPredictionCol: Getter[str]
    setPredictionCol: Setter[str]

    @create_constructor
    def __init__(
        self, *, metricName: str = "silhouette", predictionCol: str = "prediction"
    ) -> None:
        """Set the Params. `metricName` is a key of the result of `evaluate`."""

    setParams = create_params_setter(__init__)

    def isLargerBetter(self) -> bool:
        """Return whether a larger value of the metric means a better clustering."""
        return METRIC_IS_LARGER_BETTER[self._validate_metric_name()]

    def _evaluate(self, dataset: AnyDataFrame) -> float:
        """Return the metric of the model that produced the prediction column of `dataset`."""
        prediction_column = self.getPredictionCol()
        metadata = create_dataframe_adapter(dataset).get_column_metadata(prediction_column)
        model = find_registered_model(metadata)
        if model is None:
            raise InputError(
                f"The column '{prediction_column}' does not come from a sparkkm model that is "
                "still in memory. Keep the model in a variable, or call "
                "sparkkm.evaluate(model, df)."
            )
        score = evaluate(model, dataset)[self._validate_metric_name()]
        if score is None:  # an undefined score must rank last, but NaN would win an argmax
            return float("-inf" if self.isLargerBetter() else "inf")
        return float(score)

    def _validate_metric_name(self) -> str:
        """Return metricName, or raise InputError if it is unknown."""
        metric_name: str = METRIC_PARAM.validate_value(self.getMetricName())
        return metric_name
