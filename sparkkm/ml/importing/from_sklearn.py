"""Reads a k-means estimator of scikit-learn, or a Pipeline that ends with one."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, StandardScaler
from sklearn.utils import _safe_indexing  # public, despite its name
from sklearn.utils.validation import check_is_fitted

from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.errors import InputError
from sparkkm.ml.importing.foreign_model import (
    ForeignModel,
    create_linear_scaler,
    create_unsupported_error,
)
from sparkkm.sklearn.estimators import KMeans as SparkkmKMeans

# The Params with which sparkkm's own estimator still assigns a row to the nearest of its centers.
_REQUIRED_PARAMS = {"distanceMeasure": "euclidean", "scaling": "none", "handleInvalid": "error"}
_UNSUPPORTED_PARAMS = ("featureWeights", "missingValues", "categoryCols", "idCol")


class _LinearMap(NamedTuple):
    """For each output column of some steps: it is (input[source] - offset) / scale."""

    sources: Ints
    offsets: Floats
    scales: Floats

    @staticmethod
    def create_identity(column_count: int) -> "_LinearMap":
        """Return the map that leaves `column_count` columns unchanged."""
        return _LinearMap(np.arange(column_count), np.zeros(column_count), np.ones(column_count))

    def select_columns(self, indices: Ints) -> "_LinearMap":
        """Return the map to only the output columns at `indices`."""
        return _LinearMap(self.sources[indices], self.offsets[indices], self.scales[indices])

    def append_scaling(self, offsets: Any, scales: Any) -> "_LinearMap":
        """Return the map that then subtracts `offsets`, and divides by `scales`."""
        return _LinearMap(self.sources, self.offsets + offsets * self.scales, self.scales * scales)


def read_sklearn_model(model: Any, has_feature_names: bool) -> ForeignModel:
    """Return the centers of `model`, with the selection and scaling that come before them.

    `has_feature_names` is whether the caller will supply featuresCols.
    """
    *steps, kmeans = _list_steps(model) or [model]
    centers = _read_centers(kmeans)
    first_step = steps[0] if steps else kmeans
    column_count = getattr(first_step, "n_features_in_", 0)
    mapping = _apply_steps(steps, _LinearMap.create_identity(column_count))
    if len(set(mapping.sources)) < len(mapping.sources):
        raise create_unsupported_error(model, "that uses an input column twice")
    # The features take the order of the input, so that a matrix is read as the pipeline reads it.
    order = np.argsort(mapping.sources)
    mapping = mapping.select_columns(order)
    params: dict[str, Any] = {}
    names = getattr(first_step, "feature_names_in_", None)
    if names is not None:
        params["featuresCols"] = names[mapping.sources].tolist()
    elif len(order) < column_count and not has_feature_names:
        # A DataFrame's integer labels, which scikit-learn does not store, need not be the indices.
        indices = mapping.sources.tolist()
        raise InputError(
            f"The pipeline selects the columns at the indices {indices}, and has no names for "
            f"them. Pass their labels in that order, or for a matrix featuresCols={indices}."
        )
    scaling = "range" if _has_min_max_scaler(steps) else "standard"
    scaler = create_linear_scaler(mapping.offsets, mapping.scales)
    return ForeignModel(centers[:, order], None, params).prepend_scaler(scaler, scaling)


def _list_steps(step: Any) -> list[Any]:
    """Return the steps of the pipeline `step`, or only itself, without those that do nothing."""
    if type(step) is Pipeline:
        return [leaf for _, child in step.steps for leaf in _list_steps(child)]
    is_identity = type(step) is FunctionTransformer and step.func is None
    return [] if is_identity or step is None or step == "passthrough" else [step]


def _check_fitted(step: Any) -> None:
    try:
        check_is_fitted(step)
    except NotFittedError:
        raise create_unsupported_error(step, "before it is fitted") from None


def _read_centers(kmeans: Any) -> Floats:
    """Return the centers of `kmeans`, if it assigns each row to the nearest of them."""
    if type(kmeans) not in (KMeans, MiniBatchKMeans, SparkkmKMeans):
        raise create_unsupported_error(kmeans)
    _check_fitted(kmeans)
    if type(kmeans) is SparkkmKMeans:
        _, params, state = kmeans.export_fit()
        names = [
            name for name, value in _REQUIRED_PARAMS.items() if params.get(name, value) != value
        ]
        names += [name for name in _UNSUPPORTED_PARAMS if params.get(name)]
        if state.constraints:
            names.append("constraints")
        has_other_features = state.pipeline.schema.feature_count != kmeans.n_features_in_
        if has_other_features or kmeans.features_cols is not None:
            names.append("categories or a selection of columns")
        if names:
            raise create_unsupported_error(kmeans, f"with {', '.join(names)} behind other steps")
    return np.asarray(kmeans.cluster_centers_, np.float64)


def _apply_steps(steps: list[Any], mapping: _LinearMap) -> _LinearMap:
    """Return `mapping` followed by `steps`, or raise InputError for a step that is not linear."""
    for step in steps:
        if type(step) not in (StandardScaler, MinMaxScaler, ColumnTransformer):
            raise create_unsupported_error(step)
        _check_fitted(step)
        if type(step) is ColumnTransformer:
            mapping = _apply_column_transformer(step, mapping)
        elif type(step) is StandardScaler:
            offsets = step.mean_ if step.with_mean else 0
            mapping = mapping.append_scaling(offsets, step.scale_ if step.with_std else 1)
        elif step.clip:
            raise create_unsupported_error(step, "with clip=True")
        else:  # it computes x * scale_ + min_
            factors = step.scale_.astype(np.float64)
            mapping = mapping.append_scaling(-step.min_ / factors, 1 / factors)
    return mapping


def _apply_column_transformer(step: Any, mapping: _LinearMap) -> _LinearMap:
    """Return `mapping` followed by the ColumnTransformer `step`."""
    if step.transformer_weights:
        raise create_unsupported_error(step, "with transformer_weights")
    names = getattr(step, "feature_names_in_", None)
    column_indices = pd.DataFrame([np.arange(step.n_features_in_)], columns=names)
    parts = []
    for _, transformer, columns in step.transformers_:
        indices = np.ravel(_safe_indexing(column_indices, columns, axis=1)).astype(np.int64)
        if transformer != "drop" and len(indices):
            parts.append(_apply_steps(_list_steps(transformer), mapping.select_columns(indices)))
    return _LinearMap(*map(np.concatenate, zip(*parts, strict=True)))


def _has_min_max_scaler(steps: list[Any]) -> bool:
    """Return whether one of `steps`, or a step within one, is a MinMaxScaler."""
    nested_steps = [value for step in steps for value in step.get_params().values()]
    return any(type(step) is MinMaxScaler for step in (*steps, *nested_steps))
