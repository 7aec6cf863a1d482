"""The learned state of a model. It is immutable, so copies of a model can share it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np
import pyarrow as pa

from sparkkm.core.algorithm import FitResult
from sparkkm.core.assigners import Assigner, NearestCenterAssigner, TreeAssigner
from sparkkm.core.cluster_stats import (
    ClusterStats,
    LazyMoments,
    Objective,
    OutlierStats,
    get_trim_threshold,
)
from sparkkm.core.data.locations import Locations, TablePipeline
from sparkkm.core.distances.measures import CentroidMeasure
from sparkkm.core.fitted_constraints import FittedConstraints
from sparkkm.core.kernels.arrays import Floats, Ints, rank_lexicographically, to_dense
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.preprocessing.categories import format_category
from sparkkm.core.preprocessing.pipeline import FeaturePipeline


@dataclass(frozen=True, eq=False)
class ModelState:
    """The centers, cluster ids and feature pipeline of a model: all that is saved besides Params.

    A node is a cluster or, in a bisecting model, an inner node of the tree. The `node_*` arrays
    are in the order of the fit. Per-cluster arrays are in ascending order of cluster id.

    Attributes:
        pipeline: Transforms input rows, and has the distance measure.
        node_centers: In transformed features.
        node_original_centers: In original features. For sparse rows, only the used ones.
        node_stats: The size, weight and cost of each node, over all training rows.
        cluster_nodes: The node index of each cluster, shape (k,).
        cluster_ids: The id of each cluster, shape (k,).
        next_cluster_id: One more than the highest id of this model and all its predecessors.
        parents: The node that each split of the tree divides. None for a flat clustering.
        medoid_ids: The idCol value of each node, null without an idCol. None except for k-medoids.
        constraints: The result of a constrained fit, by node.
        outliers: The outlier threshold and counts, under trim or maxDistance.
        node_rms_distances: The root mean square distance of each node's untrimmed rows. None if
            `node_stats` gives it, or if the model was imported or saved without it.
        locations: The table of a model with distanceTable, and the coordinates for its map.
        feature_moments: By node, for names. None if the model has no such names, is too large, or
            was imported or saved without them.
        custom_names: The names that the user gave, by cluster id.
        medoid_names: Display names of the medoid rows, by cluster id. A refit does not keep them.
        run_ids: The runs whose rows the model includes, oldest first.
        inherited_phrases: By cluster id, the phrases of an earlier automatic name that it keeps.
    """

    pipeline: FeaturePipeline
    node_centers: Floats
    node_original_centers: Floats
    node_stats: ClusterStats
    cluster_nodes: Ints
    cluster_ids: Ints
    next_cluster_id: int
    parents: Ints | None = None
    medoid_ids: pa.Array | None = None
    constraints: FittedConstraints | None = None
    outliers: OutlierStats | None = None
    node_rms_distances: Floats | None = None
    locations: Locations | None = None
    feature_moments: LazyMoments | None = None
    custom_names: Mapping[int, str] = field(default_factory=dict)
    medoid_names: Mapping[int, str] = field(default_factory=dict)
    run_ids: tuple[str, ...] = ()
    inherited_phrases: Mapping[int, tuple[str, ...]] = field(default_factory=dict)

    @staticmethod
    def from_fit_result(
        result: FitResult, pipeline: FeaturePipeline, keep_order: bool = False
    ) -> "ModelState":
        """Number the non-empty clusters of `result` by descending size, and ties by coordinates.

        With `keep_order`, all clusters are numbered in their present order instead.
        """
        original_centers = result.original_centers
        if original_centers is None:
            original_centers = pipeline.inverse_transform_points(result.centers)
        nodes = np.arange(len(original_centers)) if result.tree is None else result.tree.leaves
        locations = pipeline.locations if isinstance(pipeline, TablePipeline) else None
        if not keep_order:
            sizes = result.stats.sizes
            # Under constraints or a distance table, a medoid may get no row, not even its own.
            if result.medoid_keys is None and locations is None:
                nodes = nodes[sizes[nodes] > 0]
            coordinate_ranks = rank_lexicographically(original_centers[nodes])
            nodes = nodes[np.lexsort((coordinate_ranks, -sizes[nodes]))]
        return ModelState(
            pipeline=pipeline,
            node_centers=result.centers,
            node_original_centers=original_centers,
            node_stats=result.stats,
            cluster_nodes=nodes,
            cluster_ids=np.arange(len(nodes)),
            next_cluster_id=len(nodes),
            parents=None if result.tree is None else result.tree.parents,
            medoid_ids=result.medoid_ids,
            constraints=result.constraints,
            outliers=result.outliers,
            locations=locations,
        )

    @staticmethod
    def from_centers(
        pipeline: FeaturePipeline, centers: Floats, original_centers: Floats
    ) -> "ModelState":
        """Number another library's `centers` in their order. Their sizes and costs are zero."""
        k = len(centers)
        return ModelState(
            pipeline=pipeline,
            node_centers=pipeline.measure.embed_rows(centers),
            node_original_centers=original_centers,
            node_stats=ClusterStats(np.zeros(k, np.int64), np.zeros(k), np.zeros(k)),
            cluster_nodes=np.arange(k),
            cluster_ids=np.arange(k),
            next_cluster_id=k,
        )

    @property
    def centers(self) -> Floats:
        """The cluster centers in transformed features: encoded and scaled for clustering."""
        return self.node_centers[self.cluster_nodes]

    @property
    def original_centers(self) -> Floats:
        """The cluster centers in input units, with one-hot categories, shape (k, feature_count).

        Under distanceTable they are the medoids' map coordinates.
        """
        if self.locations:
            return self.locations.get_coordinates(self.centers)
        centers = self.node_original_centers[self.cluster_nodes]
        return to_dense(self.pipeline.schema.expand_features(centers))

    @property
    def feature_names(self) -> list[str]:
        """The name of each column of `original_centers`."""
        if self.locations:
            return list(self.locations.feature_names)
        return self.pipeline.schema.get_feature_names()

    @property
    def medoid_labels(self) -> list[str] | None:
        """Each medoid's display name, or else its id as text. None without medoids or idCol."""
        if self.medoid_ids is None or self.medoid_ids.null_count == len(self.medoid_ids):
            return None
        medoid_ids = self.medoid_ids.take(self.cluster_nodes).to_pylist()
        return [
            self.medoid_names.get(cluster_id) or format_category(medoid_id)
            for cluster_id, medoid_id in zip(self.cluster_ids.tolist(), medoid_ids, strict=True)
        ]

    @cached_property
    def prediction_pipeline(self) -> FeaturePipeline:
        """`pipeline`, without the distances of a table to other sites than the medoids."""
        if isinstance(self.pipeline, TablePipeline):
            return self.pipeline.select_medoids(self.centers)
        return self.pipeline

    @property
    def compact_original_centers(self) -> Floats:
        """The centers in input units. For sparse rows, only the features that are ever nonzero."""
        used_feature_count = self.pipeline.schema.used_feature_count
        return self.node_original_centers[self.cluster_nodes, :used_feature_count]

    @property
    def stats(self) -> ClusterStats:
        """The size, weight and cost of each cluster."""
        return self.node_stats.select_clusters(self.cluster_nodes)

    @cached_property
    def reference_points(self) -> ReferencePoints:
        """`centers` in the memory layouts that the distance kernels use."""
        # Reuse the assigner's, so that a large model holds these layouts only once.
        if isinstance(self.assigner, NearestCenterAssigner):
            return self.assigner.reference_points
        return ReferencePoints(self.centers)

    @cached_property
    def tree(self) -> TreeAssigner | None:
        """The assigner of a bisecting model. None for a flat clustering."""
        if self.parents is None:
            return None
        measure = cast(CentroidMeasure, self.pipeline.measure)
        return TreeAssigner(measure, self.node_centers, self.parents, self.cluster_nodes)

    @cached_property
    def assigner(self) -> Assigner:
        """Assigns transformed rows to clusters. Its labels are indices into `cluster_ids`."""
        measure = self.prediction_pipeline.measure
        if self.constraints:
            return self.constraints.create_assigner(measure, self.centers, self.cluster_nodes)
        return self.tree or NearestCenterAssigner(measure, self.centers)

    @property
    def outlier_threshold(self) -> float:
        """The distance beyond which a row is an outlier. It is infinite without `outliers`."""
        return self.outliers.threshold if self.outliers else np.inf

    @property
    def has_medoids(self) -> bool:
        """Whether this is a k-medoids model."""
        return self.medoid_ids is not None

    @property
    def objective(self) -> Objective:
        """The cost function that the fit minimized."""
        return Objective(self.assigner, self.has_medoids, get_trim_threshold(self.outliers))

    def extend_nonzero_features(self, features: Ints | None) -> "ModelState":
        """Return a model of sparse rows that also uses `features`, in which its centers are 0."""
        old_schema = self.pipeline.schema
        assert old_schema.nonzero_features is not None
        assert features is not None
        all_features = np.union1d(old_schema.nonzero_features, features)
        pipeline = self.pipeline.replace_nonzero_features(all_features)

        def extend_points(points: Floats) -> Floats:
            return pipeline.schema.select_features(old_schema.expand_features(points))

        return replace(
            self,
            pipeline=pipeline,
            node_centers=extend_points(self.node_centers),
            node_original_centers=extend_points(self.node_original_centers),
        )

    def add_run_id(self, run_id: str | None) -> "ModelState":
        """Return a state with `run_id` appended to `run_ids`, unless it is None or present."""
        if run_id is None or run_id in self.run_ids:
            return self
        return replace(self, run_ids=(*self.run_ids, run_id))

    def reassign_ids(self, new_ids: Ints, next_cluster_id: int) -> "ModelState":
        """Return a state in which cluster i has the id `new_ids[i]`, and keeps its names."""
        order = np.argsort(new_ids)
        new_id_by_old = dict(zip(self.cluster_ids.tolist(), new_ids.tolist(), strict=True))

        def remap_names(names: Mapping[int, str]) -> dict[int, str]:
            return {new_id_by_old[old_id]: name for old_id, name in names.items()}

        return replace(
            self,
            cluster_nodes=self.cluster_nodes[order],
            cluster_ids=new_ids[order],
            next_cluster_id=next_cluster_id,
            custom_names=remap_names(self.custom_names),
            medoid_names=remap_names(self.medoid_names),
            inherited_phrases={},
        )
