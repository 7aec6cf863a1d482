"""`import_model`, which selects the reader for a model and builds the sparkkm model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sparkkm.core.cluster_stats import ClusterStatsAggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator, run_concurrently
from sparkkm.core.evaluation.spread import measure_rms_distances
from sparkkm.core.model_state import ModelState
from sparkkm.errors import InputError
from sparkkm.ml.bisecting import BisectingKMeansModel
from sparkkm.ml.importing.foreign_model import ForeignModel, create_unsupported_error
from sparkkm.ml.kmeans import KMeansModel
from sparkkm.ml.kmedoids import KMedoidsModel
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.tables import AnyDataFrame, create_table_adapter
from sparkkm.params import ParamDefinition, parse_column_names

_FEATURE_NAMES = ParamDefinition("featuresCols", parse_column_names, None, "the feature columns")
_MODEL_CLASSES = {
    model_class._algorithm: model_class
    for model_class in (KMeansModel, BisectingKMeansModel, KMedoidsModel)
}


def import_model(
    model: Any, dataset: AnyDataFrame = None, *, featuresCols: Sequence[str] | None = None
) -> ClusteringModel:
    """Return a sparkkm model with the cluster ids and the predictions of `model`.

    Args:
        model: A fitted k-means of scikit-learn or pyspark.ml, alone or in a pipeline behind a
            selection of columns and a standard or min-max scaler; or one of `sparkkm.sklearn`.
        dataset: Rows from which to compute each cluster's size and cost, which neither library
            stores. `update`, anomaly scores and feature importances need those.
        featuresCols: A scalar column for each feature, to replace the model's names or its vector.

    >>> from sklearn.cluster import KMeans
    >>> fitted = KMeans(2, init=[[10], [0]], n_init=1).fit([[0], [1], [10]])
    >>> import_model(fitted, featuresCols=["x"]).predict({"x": 2})
    1
    """
    # The readers are imported on demand, since each library takes long to import.
    packages = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    if "sklearn" in packages:
        imported = _import_sklearn_model(model, featuresCols)
    elif "pyspark" in packages:
        from sparkkm.ml.importing.from_mllib import read_mllib_model

        imported = _create_kmeans_model(read_mllib_model(model), featuresCols)
    else:
        raise create_unsupported_error(model)
    return imported if dataset is None else _compute_cluster_stats(imported, dataset)


def _import_sklearn_model(model: Any, feature_names: Sequence[str] | None) -> ClusteringModel:
    """Import an estimator of scikit-learn. One of `sparkkm.sklearn` keeps its whole state."""
    from sparkkm.ml.importing.from_sklearn import read_sklearn_model
    from sparkkm.sklearn.base import ClusteringEstimator

    if not isinstance(model, ClusteringEstimator) or not model.__sklearn_is_fitted__():
        foreign_model = read_sklearn_model(model, has_feature_names=feature_names is not None)
        return _create_kmeans_model(foreign_model, feature_names)
    if feature_names is not None:
        raise InputError(
            "featuresCols does not apply to an estimator of sparkkm.sklearn. Fit it on a DataFrame "
            "with those columns."
        )
    return _create_model(*model.export_fit())


def _create_kmeans_model(
    model: ForeignModel, feature_names: Sequence[str] | None
) -> ClusteringModel:
    if feature_names is not None:
        names = _FEATURE_NAMES.validate_value(feature_names)
        model = replace(model, params={**model.params, "featuresCol": None, "featuresCols": names})
    return _create_model("kmeans", {**model.params, "k": len(model.centers)}, model.create_state())


def _create_model(algorithm: str, params: dict[str, Any], state: ModelState) -> ClusteringModel:
    return _MODEL_CLASSES[algorithm](state)._set_params(**params)


def _compute_cluster_stats(model: ClusteringModel, dataset: AnyDataFrame) -> ClusteringModel:
    """Return `model` with the size, weight, cost and spread of each cluster in `dataset`."""
    core = model.core
    if core.state.stats.sizes.any():
        raise InputError(
            "dataset does not apply to an estimator of sparkkm.sklearn, which has the statistics "
            "of its fit. Omit it."
        )
    measurements: list[Coroutine[Any]] = [
        run_aggregator(ClusterStatsAggregator(core.state.objective)),
        measure_rms_distances(core.state, cost_is_distance=False),
    ]
    with core.open_dataset(create_table_adapter(dataset)) as rows:
        (stats, _), rms_distances = rows.run_coroutine(run_concurrently(measurements))
    state = replace(core.state, node_stats=stats, node_rms_distances=rms_distances)
    return model.with_core(replace(core, state=state))
