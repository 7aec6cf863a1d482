"""Two-dimensional coordinates of rows and centers, for the scatter plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sparkkm.core.kernels.arrays import Floats, Ints, Matrix, is_sparse, to_dense
from sparkkm.core.preprocessing.columns import CATEGORY, NUMBER, TIME
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.tolerances import MIN_DIVISOR

# Up to this many features, a full SVD takes less time than importing the iterative solver.
_MAX_FULL_SVD_FEATURES = 100


@dataclass(frozen=True)
class Projection2D:
    """Sampled rows and all centers, as (x, y) coordinates.

    Attributes:
        rows: Shape (rows, 2).
        labels: The cluster index of each row.
        centers: Shape (k, 2).
        axis_names: The labels of the x and y axes.
        kind: Whether the axes are two original features, longitude and latitude, two coordinates
            in one unit, one feature and a random offset, or principal components.
        is_time_axis: For x and y, whether the values are seconds since the epoch.
        feature_count: The number of features that were projected.
    """

    rows: Floats
    labels: Ints
    centers: Floats
    axis_names: tuple[str, str]
    kind: Literal["features", "map", "plane", "strip", "pca"]
    is_time_axis: tuple[bool, bool] = (False, False)
    feature_count: int = 2

    @property
    def is_map(self) -> bool:
        """Whether the coordinates are positions, between which distances can be measured."""
        return self.kind in ("map", "plane")


def project_to_2d(
    pipeline: FeaturePipeline, rows: Matrix, labels: Ints, centers: Floats
) -> Projection2D:
    """Project transformed `rows` and `centers`: by PCA, or to original units if at most 2-D."""
    names = pipeline.schema.get_used_feature_names()
    kinds = pipeline.schema.get_used_feature_kinds()
    if len(names) > 2 and centers.shape[1] == 1:  # a single category column, as its codes
        return _project_to_strip(rows, labels, centers, "category number", CATEGORY)
    if len(names) > 2:
        rows = pipeline.convert_to_euclidean(rows)
        centers = to_dense(pipeline.convert_to_euclidean(centers))
        return _project_by_pca(rows, labels, centers, len(names))
    rows = to_dense(_convert_to_original_features(pipeline, rows))
    centers = _convert_to_original_features(pipeline, centers)
    if pipeline.measure.input_spec.is_geographic:
        return _project_to_map(rows, labels, centers)
    if len(names) == 1:
        return _project_to_strip(rows, labels, centers, names[0], kinds[0])
    is_time_axis = (kinds[0] == TIME, kinds[1] == TIME)
    return Projection2D(rows, labels, centers, (names[0], names[1]), "features", is_time_axis)


def project_coordinates(
    rows: Floats, labels: Ints, centers: Floats, names: Sequence[str], is_geographic: bool
) -> Projection2D:
    """Project the coordinates `names` that accompany a distance table. `centers` may have NaN."""
    if is_geographic:
        return _project_to_map(rows, labels, centers)
    if len(names) == 1:
        return _project_to_strip(rows, labels, centers, names[0], NUMBER)
    if len(names) > 2:
        return _project_by_pca(rows, labels, centers, len(names))
    return Projection2D(rows, labels, centers, (names[0], names[1]), "plane")


def _convert_to_original_features(pipeline: FeaturePipeline, points: Matrix) -> Matrix:
    """Convert transformed `points` to the used features in original units, imputing any NaN."""
    points = pipeline.inverse_transform_used_features(points)
    if not pipeline.measure.input_spec.supports_missing:
        return points
    return np.where(np.isnan(points), np.asarray(pipeline.imputer.values), points)


def _project_to_map(rows: Floats, labels: Ints, centers: Floats) -> Projection2D:
    """Convert (latitude, longitude) to (x, y), cutting the globe at its widest empty longitudes."""
    points = np.concatenate([rows, centers])[:, ::-1].copy()
    longitudes = np.sort(points[np.isfinite(points[:, 0]), 0])
    west_edge = longitudes[np.diff(longitudes, prepend=longitudes[-1] - 360).argmax()]
    points[points[:, 0] < west_edge, 0] += 360
    axis_names = ("longitude", "latitude")
    return Projection2D(points[: len(rows)], labels, points[len(rows) :], axis_names, "map")


def _project_to_strip(
    rows: Floats, labels: Ints, centers: Floats, feature_name: str, feature_kind: str
) -> Projection2D:
    """Use the only feature as x, and give rows a random y so that they do not hide each other."""
    rows = np.column_stack([rows, np.random.default_rng(0).uniform(-1, 1, len(rows))])
    centers = np.column_stack([centers, np.zeros(len(centers))])
    is_time_axis = (feature_kind == TIME, False)
    return Projection2D(rows, labels, centers, (feature_name, ""), "strip", is_time_axis)


def _project_by_pca(
    rows: Matrix, labels: Ints, centers: Floats, feature_count: int
) -> Projection2D:
    """Project onto the first two principal components of `rows`. Sparse rows stay sparse."""
    mean = np.asarray(rows.mean(axis=0)).ravel()
    if not is_sparse(rows):
        rows = rows - mean
        centers = centers - mean
        mean = np.zeros_like(mean)
    total_variation = (rows * rows).sum() - rows.shape[0] * mean @ mean
    is_degenerate = min(rows.shape) <= 2 or total_variation <= 0  # the iterative solver would fail
    if is_degenerate or rows.shape[1] <= _MAX_FULL_SVD_FEATURES:
        padded = np.concatenate([to_dense(rows) - mean, np.zeros((1, len(mean)))])
        _, singular_values, components = np.linalg.svd(padded, full_matrices=False)
    else:
        from scipy.sparse.linalg import aslinearoperator, svds

        means = aslinearoperator(np.ones((rows.shape[0], 1))) @ aslinearoperator(mean[None])
        initial_vector = np.random.default_rng(0).normal(size=min(rows.shape))
        _, singular_values, components = svds(aslinearoperator(rows) - means, 2, v0=initial_vector)
    order = np.argsort(-singular_values)[:2]
    basis = components[order].T
    variance_ratios = singular_values[order] ** 2 / max(total_variation, MIN_DIVISOR)
    x_name, y_name = (
        f"principal component {number} ({ratio:.0%} of the variance)"
        for number, ratio in enumerate(variance_ratios, start=1)
    )
    projected_rows = rows @ basis - mean @ basis
    projected_centers = (centers - mean) @ basis
    return Projection2D(
        projected_rows,
        labels,
        projected_centers,
        (x_name, y_name),
        "pca",
        feature_count=feature_count,
    )
