"""A fitted k-means model of another library, reduced to what decides its predictions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sparkkm.core.data.validation import find_shape_error
from sparkkm.core.distances.registry import get_distance_measure
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.columns import NUMBER, VECTOR, Column
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.preprocessing.scaling import Scaler
from sparkkm.core.preprocessing.schema import FeatureSchema
from sparkkm.core.preprocessing.vectors import VectorShape
from sparkkm.errors import InputError

# Neither library records whether its rows were sparse, which decides only the speed of prediction.
# They are taken to be if there are this many features, or fewer with many zeros in the centers.
_MIN_SPARSE_FEATURES = 8192
_MIN_SPARSE_FEATURES_WITH_ZEROS = 1024
_MIN_ZERO_FRACTION = 0.1


@dataclass(frozen=True)
class ForeignModel:
    """The centers of a k-means model, and the columns and scaling that lead to them.

    Attributes:
        centers: In scaled features, in the order of the cluster ids.
        scaler: Maps input values to scaled features. None if nothing is scaled.
        params: The Params of the sparkkm model, apart from k. `featuresCols` names scalar columns.
    """

    centers: Floats
    scaler: Scaler | None = None
    params: Mapping[str, Any] = field(default_factory=dict)

    def prepend_scaler(self, scaler: Scaler, scaling: str) -> "ForeignModel":
        """Return the model for the input of `scaler`. `scaling` is the Param that is most like it.

        A scaler that keeps all distances is no scaling, so it only moves the centers.
        """
        keeps_scales = (scaler.scales == 1).all() and np.isinf(scaler.clip_limits).all()
        is_cosine = self.params.get("distanceMeasure") == "cosine"
        if keeps_scales and not (is_cosine and scaler.offsets.any()):
            return replace(self, centers=self.centers + scaler.offsets)
        scaler = replace(scaler, is_imported=True)
        return ForeignModel(self.centers, scaler, {**self.params, "scaling": scaling})

    def create_state(self) -> ModelState:
        """Return the state that assigns rows as the model does. Its sizes and costs are zero."""
        measure = get_distance_measure(self.params.get("distanceMeasure", "euclidean"))
        unscaled_pipeline = FeaturePipeline.from_schema(self._create_schema(), measure)
        pipeline = replace(unscaled_pipeline, scaler=self.scaler)
        if message := find_shape_error(pipeline):
            raise InputError(message)
        centers = pipeline.schema.select_features(np.array(self.centers, np.float64, order="C"))
        original_centers = self.scaler.inverse_transform(centers) if self.scaler else centers
        return ModelState.from_centers(pipeline, centers, original_centers)

    def _create_schema(self) -> FeatureSchema:
        """Return a scalar column for each of featuresCols, or else one vector column."""
        feature_count = self.centers.shape[1]
        names = self.params.get("featuresCols")
        if names is None:
            columns = (Column(self.params.get("featuresCol", "features"), VECTOR),)
            is_sparse = self._has_sparse_rows()
            nonzero_features = np.flatnonzero(self.centers.any(axis=0)) if is_sparse else None
            return FeatureSchema(columns, VectorShape(feature_count, is_sparse), nonzero_features)
        distinct_count = len({name.lower() for name in names})
        if not len(names) == distinct_count == feature_count:
            raise InputError(
                f"The model has {feature_count} features, so it needs as many columns whose names "
                f"differ in more than letter case, but they are {list(names)}."
            )
        return FeatureSchema(tuple(Column(name, NUMBER) for name in names))

    def _has_sparse_rows(self) -> bool:
        """Return whether the rows are likely to be sparse after scaling, judged by the centers."""
        has_zeros = np.count_nonzero(self.centers) <= (1 - _MIN_ZERO_FRACTION) * self.centers.size
        min_count = _MIN_SPARSE_FEATURES_WITH_ZEROS if has_zeros else _MIN_SPARSE_FEATURES
        return self.scaler is None and self.centers.shape[1] >= min_count


def create_linear_scaler(offsets: Floats, scales: Floats) -> Scaler:
    """Return the scaler that computes (x - `offsets`) / `scales`."""
    identity = Scaler.create_identity(len(offsets))
    return replace(identity, offsets=np.array(offsets, float), scales=np.array(scales, float))


def create_unsupported_error(component: Any, reason: str = "") -> InputError:
    """Return the error that names `component`, which is a model or one step of its pipeline."""
    name = f"{type(component).__module__.partition('.')[0]}'s {type(component).__name__}"
    return InputError(
        f"import_model cannot import {name}{reason and ' ' + reason}. It takes a fitted k-means "
        "model of scikit-learn or pyspark.ml, alone or as the last step of a pipeline that only "
        "selects columns and applies a StandardScaler or a MinMaxScaler."
    )
