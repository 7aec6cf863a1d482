"""Reads a KMeansModel of pyspark.ml, or a PipelineModel that ends with one."""

from dataclasses import replace
from typing import Any

import numpy as np
from pyspark.ml import PipelineModel
from pyspark.ml.clustering import KMeansModel
from pyspark.ml.feature import MinMaxScalerModel, StandardScalerModel, VectorAssembler

from sparkkm.core.kernels.arrays import Floats
from sparkkm.ml.importing.foreign_model import (
    ForeignModel,
    create_linear_scaler,
    create_unsupported_error,
)

_COPIED_PARAMS = ("distanceMeasure", "predictionCol", "weightCol")


def read_mllib_model(model: Any) -> ForeignModel:
    """Return the centers of `model`, with any assembler and scaler that come before them."""
    stages = _list_stages(model)
    kmeans = stages.pop() if stages else model
    if type(kmeans) is not KMeansModel:
        raise create_unsupported_error(kmeans)
    params = {name: kmeans.getOrDefault(name) for name in _COPIED_PARAMS if kmeans.isDefined(name)}
    params["featuresCol"] = kmeans.getFeaturesCol()
    imported = ForeignModel(np.array(kmeans.clusterCenters()), None, params)
    if stages and type(stages[-1]) in (StandardScalerModel, MinMaxScalerModel):
        imported = _prepend_scaler(stages.pop(), imported)
    if stages and type(stages[-1]) is VectorAssembler:
        imported = _prepend_assembler(stages.pop(), imported)
    if stages:
        raise create_unsupported_error(stages[-1], f"as stage {len(stages) - 1} of the pipeline")
    return imported


def _list_stages(model: Any) -> list[Any]:
    """Return the stages of `model` and of the pipelines within it, or only `model` itself."""
    if type(model) is not PipelineModel:
        return [model]
    return [stage for child in model.stages for stage in _list_stages(child)]


def _check_output_column(stage: Any, model: ForeignModel) -> None:
    """Raise InputError unless `stage` writes the vector column that `model` reads."""
    column = model.params["featuresCol"]
    if stage.getOutputCol().lower() != column.lower():
        reason = f"whose output '{stage.getOutputCol()}' is not the next stage's input '{column}'"
        raise create_unsupported_error(stage, reason)


def _prepend_scaler(stage: Any, model: ForeignModel) -> ForeignModel:
    """Return `model` for the input of the scaler `stage`."""
    _check_output_column(stage, model)
    is_standard = type(stage) is StandardScalerModel
    if is_standard:
        constants = stage.mean.toArray()
        offsets = constants if stage.getWithMean() else np.zeros(len(constants))
        scales = stage.std.toArray() if stage.getWithStd() else np.ones(len(constants))
        constant_output = 0.0
    else:
        constants = stage.originalMin.toArray()
        scales = (stage.originalMax.toArray() - constants) / (stage.getMax() - stage.getMin())
        offsets = constants - stage.getMin() * scales
        constant_output = (stage.getMin() + stage.getMax()) / 2
    # MLlib maps every value of a feature that was constant to `constant_output`. A clip limit of 0
    # maps it to 0 instead, and shifting the centers to match keeps the Euclidean distances.
    is_constant = scales == 0
    if is_constant.any() and constant_output and model.params["distanceMeasure"] == "cosine":
        reason = f"with the constant feature {is_constant.argmax()} under the cosine distance"
        raise create_unsupported_error(stage, reason)
    centers: Floats = model.centers - constant_output * is_constant
    offsets = np.where(is_constant, constants, offsets)
    scaler = create_linear_scaler(offsets, np.where(is_constant, 1, scales))
    scaler = replace(scaler, clip_limits=np.where(is_constant, 0, np.inf))
    shifted = ForeignModel(centers, None, {**model.params, "featuresCol": stage.getInputCol()})
    return shifted.prepend_scaler(scaler, "standard" if is_standard else "range")


def _prepend_assembler(stage: VectorAssembler, model: ForeignModel) -> ForeignModel:
    """Return `model` for the input columns of `stage`: scalars, or a single vector."""
    _check_output_column(stage, model)
    names = stage.getInputCols()
    params = {**model.params, "handleInvalid": stage.getHandleInvalid()}
    if len(names) == model.centers.shape[1]:
        params |= {"featuresCol": None, "featuresCols": names}
    elif len(names) == 1:
        params["featuresCol"] = names[0]
    else:
        raise create_unsupported_error(stage, f"that joins a vector with other columns ({names})")
    return replace(model, params=params)
