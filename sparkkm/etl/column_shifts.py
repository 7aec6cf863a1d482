"""Naming the columns behind a failed gate: those that moved most since a reference model.

A point is a dict of values in input units, by feature name, since two models may differ in their
categories and in the order of their columns.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from sparkkm.core.kernels.arrays import Floats, Matrix, is_sparse
from sparkkm.core.model import FittedModel
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.columns import TIME
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.tolerances import COMPARISON_TOLERANCE
from sparkkm.etl.rows import Batches
from sparkkm.etl.rows_table import RowsTable
from sparkkm.report.formatting import format_number, format_timestamp

Point = dict[str, float]

_MAX_NAMED_FEATURES = 3
# A feature is named only if it moved by at least this fraction of the largest shift.
_MIN_RELATIVE_SHIFT = 0.25


def get_center(state: ModelState, cluster_id: int) -> Point:
    """Return the center of the cluster `cluster_id` of `state`."""
    index = state.cluster_ids.tolist().index(cluster_id)
    return _create_point(state.pipeline, state.compact_original_centers[index])


def compute_model_mean(state: ModelState) -> Point:
    """Return the mean of the centers of `state` after scaling, weighted by their sizes."""
    pipeline = _remove_clipping(state.pipeline)
    centers = _scale_points(pipeline, state.compact_original_centers)
    weights = state.stats.sizes[:, None] * ~np.isnan(centers)
    return _unscale_mean(pipeline, np.nansum(weights * centers, axis=0), weights.sum(axis=0))


def compute_input_mean(model: FittedModel, table: RowsTable) -> Point:
    """Return the mean of the valid rows of `table` after the scaling of `model`, in one scan."""
    pipeline = _remove_clipping(model.pipeline)
    rows = table.rows.add_stage(table.create_projector(model.input.create_projection(table)))
    sums, counts = np.sum(rows.map_partitions(partial(_sum_scaled_features, pipeline)), axis=0)
    return _unscale_mean(pipeline, sums, counts)


def describe_shift(reference: ModelState, old_point: Point, new_point: Point) -> str:
    """Return a clause that names the features in which the points differ most, with their values.

    The differences are ranked after the scaling of `reference`, to which `old_point` belongs.
    """
    if reference.locations:
        return "no column is compared, since the distances come from a table"
    pipeline = _remove_clipping(reference.pipeline)
    names = pipeline.schema.get_used_feature_names()
    new_values = {name.lower(): value for name, value in new_point.items()}
    # A category or a sparse feature that the new point lacks is 0.
    points = np.array([(old_point[name], new_values.get(name.lower(), 0)) for name in names]).T
    old_scaled, new_scaled = _scale_points(pipeline, points)
    shifts = np.nan_to_num(np.abs(new_scaled - old_scaled))
    shifts[np.isclose(old_scaled, new_scaled, rtol=COMPARISON_TOLERANCE, atol=0)] = 0
    if not shifts.any():
        return "no column of the earlier model moved"
    kinds = pipeline.schema.get_used_feature_kinds()
    texts = []
    for index in np.argsort(-shifts, kind="stable")[:_MAX_NAMED_FEATURES]:
        if shifts[index] >= _MIN_RELATIVE_SHIFT * shifts.max():
            format_value = format_timestamp if kinds[index] == TIME else format_number
            old_text, new_text = map(format_value, points[:, index].tolist())
            texts.append(f"'{names[index]}' (from {old_text} to {new_text})")
    return f"the columns that moved most are {', '.join(texts)}"


def _create_point(pipeline: FeaturePipeline, values: Floats) -> Point:
    return dict(zip(pipeline.schema.get_used_feature_names(), values.tolist(), strict=True))


def _remove_clipping(pipeline: FeaturePipeline) -> FeaturePipeline:
    """Return `pipeline` without clip limits, which would hide how far a column moved."""
    if pipeline.scaler is None:
        return pipeline
    no_limits = np.full_like(pipeline.scaler.clip_limits, np.inf)
    return replace(pipeline, scaler=replace(pipeline.scaler, clip_limits=no_limits))


def _scale_points(pipeline: FeaturePipeline, points: Matrix) -> Matrix:
    return pipeline.scaler.transform(points) if pipeline.scaler else points


def _unscale_mean(pipeline: FeaturePipeline, sums: Floats, counts: Floats) -> Point:
    """Return the scaled `sums` over `counts` in input units. A count of 0 gives NaN."""
    with np.errstate(invalid="ignore"):
        means = (sums / counts)[None]
    if pipeline.scaler:
        means = pipeline.scaler.inverse_transform(means)
    return _create_point(pipeline, means[0])


def _sum_scaled_features(pipeline: FeaturePipeline, batches: Batches) -> Floats:
    """Return the sum and the count of each scaled feature's values, with shape (2, features)."""
    totals = np.zeros((2, pipeline.schema.used_feature_count))
    for batch in batches:
        for chunk in pipeline.split_batch(batch):
            transformed = pipeline.transform_batch(chunk).values
            points = _scale_points(pipeline, pipeline.inverse_transform_used_features(transformed))
            if is_sparse(points):
                totals[0] += points.sum(axis=0)
                totals[1] += points.shape[0]
            else:
                totals[0] += np.nansum(points, axis=0, dtype=np.float64)
                totals[1] += np.count_nonzero(~np.isnan(points), axis=0)
    return totals
