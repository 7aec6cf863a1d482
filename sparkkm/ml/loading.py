"""Loading of a saved model whose class is not known in advance."""

import os
from typing import TYPE_CHECKING, Any

from pyspark.sql import SparkSession

from sparkkm.core.persistence.files import MLLIB_MODEL_CLASS, read_instance
from sparkkm.core.persistence.store import ModelStore
from sparkkm.errors import InputError
from sparkkm.ml import saving
from sparkkm.ml.bisecting import BisectingKMeansModel
from sparkkm.ml.kmeans import KMeansModel
from sparkkm.ml.kmedoids import KMedoidsModel
from sparkkm.ml.model import ClusteringModel

if TYPE_CHECKING:
    from sparkkm.ml.grouped import GroupedClusteringModel

_GROUPED_CLASS_NAME = "sparkkm.GroupedClusteringModel"
_MODEL_CLASSES: dict[str, type[ClusteringModel]] = {
    saving.get_stored_class_name(model_class): model_class
    for model_class in (KMeansModel, BisectingKMeansModel, KMedoidsModel)
}
_MODEL_CLASSES[MLLIB_MODEL_CLASS] = KMeansModel


def load(path: str | os.PathLike[str], spark: SparkSession | None = None) -> ClusteringModel | Any:
    """Load any saved model, or the model in the OUTPUT directory of `sparkkm fit`.

    It is read through Spark if a session is active, and otherwise without Java.

    >>> import tempfile, pandas as pd, sparkkm
    >>> directory = tempfile.TemporaryDirectory()
    >>> rows = pd.DataFrame({"x": [0, 1, 10]})
    >>> sparkkm.KMeans(featuresCols=["x"]).fit(rows).save(directory.name)
    >>> sparkkm.load(directory.name).predict([9])
    1
    """
    path = os.fspath(path)
    return load_any_model(saving.create_store(path, spark), path)


def load_from_store(store: ModelStore, path: str) -> ClusteringModel:
    """Return what `load_any_model` does, but raise InputError for a model of groups."""
    model = load_any_model(store, path)
    if not isinstance(model, ClusteringModel):
        raise InputError(
            f"{path} holds a GroupedClusteringModel (--group-by), which is not supported here. "
            "Save the model of one group, from getModel(key)."
        )
    return model


def load_any_model(store: ModelStore, path: str) -> "ClusteringModel | GroupedClusteringModel":
    """Load the model that `store` has under `path`, or else under `path`/model."""
    stored = read_instance(store, path) or read_instance(store, f"{path}/model")
    if stored is None:
        raise saving.create_missing_model_error(path)
    class_name = stored.metadata["class"]
    if class_name == _GROUPED_CLASS_NAME:
        from sparkkm.ml import grouped  # other models do not need its modules

        return saving.restore_instance(grouped.GroupedClusteringModel, stored)
    if class_name not in _MODEL_CLASSES:
        raise InputError(f"{path} holds a {class_name}, which is not a sparkkm model.")
    return saving.restore_instance(_MODEL_CLASSES[class_name], stored)
