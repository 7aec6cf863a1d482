"""Conversion between a fitted model and its stored form: a JSON description and a node table."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.cluster_stats import ClusterStats, FeatureMoments, LazyMoments, OutlierStats
from sparkkm.core.constraints.api import ConstraintState
from sparkkm.core.data.locations import Locations, TablePipeline
from sparkkm.core.data.validation import MAX_DENSE_FEATURES
from sparkkm.core.distances.registry import get_distance_measure
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.model_state import ModelState
from sparkkm.core.persistence.distances import StoredDistances, decode_locations, encode_locations
from sparkkm.core.persistence.released_names import compute_released_phrases
from sparkkm.core.persistence.schema import (
    MODEL_SCHEMA,
    NODE_COLUMNS,
    SchemaError,
    validate_indices,
    validate_keys,
    validate_length,
    validate_value,
)
from sparkkm.core.preprocessing.columns import KIND_DESCRIPTIONS, VECTOR, Column
from sparkkm.core.preprocessing.json_arrays import decode_floats, decode_indices, encode_array
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.preprocessing.scaling import SCALER_KEYS
from sparkkm.core.preprocessing.schema import FeatureSchema
from sparkkm.core.preprocessing.vectors import (
    VectorShape,
    get_vector_lengths,
    read_vector_matrix,
)


def encode_description(state: ModelState) -> dict[str, Any]:
    """Return the JSON object of `MODEL_SCHEMA` for `state`."""
    return {
        **state.pipeline.to_dict(),
        "nodes": state.cluster_nodes.tolist(),
        "ids": state.cluster_ids.tolist(),
        "nextId": state.next_cluster_id,
        "parents": encode_array(state.parents),
        "rmsDistances": encode_array(state.node_rms_distances),
        "rowIdType": _encode_id_type(state.medoid_ids),
        "names": list(state.custom_names.items()),
        "labels": list(state.medoid_names.items()),
        "inheritedPhrases": list(state.inherited_phrases.items()),
        "featureMoments": state.feature_moments and state.feature_moments.get_value().to_dict(),
        "runs": state.run_ids,
        "locations": state.locations and encode_locations(state.locations),
        "limits": state.constraints and state.constraints.to_dict(),
        "outliers": state.outliers and _encode_outliers(state.outliers),
    }


def encode_nodes(state: ModelState, save_id: str) -> pa.Table:
    """Return the table of `NODE_COLUMNS`, with a row for each cluster or tree node."""
    nodes = concatenate_nodes([state])
    return nodes.append_column("stamp", pa.repeat(save_id, len(nodes)))


def concatenate_nodes(states: Sequence[ModelState]) -> pa.Table:
    """Return the nodes of all `states`, which have the same Params, without the column "stamp"."""
    node_counts = [len(state.node_centers) for state in states]
    medoid_ids = pa.nulls(sum(node_counts), pa.string())
    if states[0].medoid_ids is not None:
        medoid_ids = pa.concat_arrays([state.medoid_ids for state in states])
    return pa.table(
        {
            "node": np.concatenate([np.arange(count) for count in node_counts]),
            "center": _encode_matrices([state.node_centers for state in states]),
            "input_center": _encode_matrices([state.node_original_centers for state in states]),
            "size": np.concatenate([state.node_stats.sizes for state in states]),
            "weight": np.concatenate([state.node_stats.weights for state in states]),
            "cost": np.concatenate([state.node_stats.costs for state in states]),
            "medoid_id": medoid_ids,
        }
    )


def decode_model(
    description: Mapping[str, Any], nodes: pa.Table, distances: StoredDistances | None = None
) -> ModelState:
    """Return the model that `description`, in the current format, `nodes` and `distances` store."""
    validate_value(description, MODEL_SCHEMA, "model")
    validate_keys(dict.fromkeys(nodes.column_names), dict.fromkeys(NODE_COLUMNS), "data")
    validate_length(description["ids"], len(description["nodes"]), "model.ids")
    validate_length(description["rmsDistances"], len(nodes), "model.rmsDistances")
    for key in ("nodes", "parents"):
        validate_indices(description[key], len(nodes), f"model.{key}")
    nodes = nodes.sort_by("node")
    constraints = description["limits"]
    outliers = description["outliers"]
    centers = _decode_matrix(nodes["center"])
    locations = description["locations"] and decode_locations(
        description["locations"], distances, centers
    )
    state = ModelState(
        pipeline=_decode_pipeline(description, locations),
        locations=locations,
        node_centers=centers,
        node_original_centers=_decode_matrix(nodes["input_center"]),
        node_stats=ClusterStats(
            sizes=np.array(nodes["size"]),
            weights=np.array(nodes["weight"]),
            costs=np.array(nodes["cost"]),
        ),
        cluster_nodes=decode_indices(description["nodes"]),
        cluster_ids=decode_indices(description["ids"]),
        next_cluster_id=description["nextId"],
        parents=decode_indices(description["parents"]),
        medoid_ids=_decode_medoid_ids(nodes, description["rowIdType"]),
        constraints=constraints and _decode_constraints(constraints, len(nodes)),
        outliers=outliers and _decode_outliers(outliers),
        node_rms_distances=decode_floats(description["rmsDistances"]),
        custom_names=dict(description["names"]),
        medoid_names=dict(description["labels"]),
        run_ids=tuple(description["runs"]),
    )
    return replace(
        state,
        feature_moments=_decode_moments(description["featureMoments"], state),
        inherited_phrases=_decode_phrases(description["inheritedPhrases"], state),
    )


def decode_mllib_model(clusters: pa.Table, params: Mapping[str, Any]) -> ModelState:
    """Return a k-means model that MLlib saved. It stores no sizes or costs, so they are zero."""
    vectors = clusters.sort_by("clusterIdx")["clusterCenter"].combine_chunks()
    batch = pa.RecordBatch.from_struct_array(vectors)
    k = len(batch)
    feature_count = int(get_vector_lengths(batch)[0])
    dense_shape = VectorShape(feature_count, is_sparse=False)
    centers = read_vector_matrix(batch, np.ones(k, bool), dense_shape).copy()
    measure = get_distance_measure(params.get("distanceMeasure", "euclidean"))
    shape = VectorShape(feature_count, is_sparse=feature_count > MAX_DENSE_FEATURES)
    schema = FeatureSchema((Column(params["featuresCol"], VECTOR),), shape)
    return ModelState.from_centers(FeaturePipeline.from_schema(schema, measure), centers, centers)


def _decode_pipeline(
    description: Mapping[str, Any], locations: Locations | None
) -> FeaturePipeline:
    """Return the stored feature pipeline, or raise SchemaError if its keys are inconsistent."""
    for name, kind, _ in description["columns"]:
        if kind not in KIND_DESCRIPTIONS:
            raise SchemaError(f"the column '{name}' has the unknown kind '{kind}'")
    schema = FeatureSchema.from_dict(description)
    if locations:
        return TablePipeline.from_locations(locations, schema.columns[0])
    feature_count = schema.feature_count
    # Kernels index by these arrays without bounds checks.
    for key in ("fills", "order", *SCALER_KEYS):
        validate_length(description[key], feature_count, f"model.{key}")
    for key in ("order", "active"):
        validate_indices(description[key], feature_count, f"model.{key}")
    null_keys = [key for key in SCALER_KEYS if description[key] is None]
    if 0 < len(null_keys) < len(SCALER_KEYS):
        raise SchemaError(f"'model.{null_keys[0]}' is null, but the model has a scaler")
    return FeaturePipeline.from_dict(description)


def _decode_moments(stored: Mapping[str, str] | None, state: ModelState) -> LazyMoments | None:
    """Return the moments stored under "featureMoments". Damage raises SchemaError."""
    if stored is None:
        return None
    try:
        return LazyMoments(FeatureMoments.from_dict(stored, state.node_original_centers.shape))
    except ValueError:
        raise SchemaError("'model.featureMoments' does not have the shape of the centers") from None


def _decode_phrases(stored: list[Any] | None, state: ModelState) -> dict[int, tuple[str, ...]]:
    """Return the phrases stored under "inheritedPhrases", by cluster id."""
    if stored is None:
        return compute_released_phrases(state)
    return {cluster_id: tuple(phrases) for cluster_id, phrases in stored}


def _decode_constraints(stored: Mapping[str, Any], node_count: int) -> ConstraintState:
    """Return the constraints stored under "limits", or raise SchemaError if they are damaged."""
    override_count = len(np.frombuffer(base64.b64decode(stored["pinnedKeys"]), "<u8"))
    for key in ("prices", "tieBreakSeeds", "loads", "capacities"):
        validate_length(stored[key], node_count, f"model.limits.{key}")
    validate_length(stored["pinnedNodes"], override_count, "model.limits.pinnedNodes")
    validate_indices(stored["pinnedNodes"], node_count, "model.limits.pinnedNodes")
    return ConstraintState.from_dict(stored)


def _encode_outliers(outliers: OutlierStats) -> dict[str, Any]:
    """Return the outlier threshold, count, weight and trim flag as the JSON object "outliers"."""
    return {
        "reach": outliers.threshold,
        "rows": outliers.row_count,
        "weight": outliers.weight,
        "are_trimmed": outliers.are_trimmed,
    }


def _decode_outliers(stored: Mapping[str, Any]) -> OutlierStats:
    """Return the outlier statistics that are stored under "outliers"."""
    return OutlierStats(
        threshold=stored["reach"],
        row_count=stored["rows"],
        weight=stored["weight"],
        are_trimmed=stored["are_trimmed"],
    )


def _encode_id_type(medoid_ids: pa.Array | None) -> str | None:
    """Return the name of the medoid ids' Arrow type, or "timestamp" if it has a time zone."""
    if medoid_ids is None:
        return None
    return "timestamp" if getattr(medoid_ids.type, "tz", None) else str(medoid_ids.type)


def _decode_medoid_ids(nodes: pa.Table, id_type: str | None) -> pa.Array | None:
    """Return the medoid ids in `nodes`, or None if `id_type` shows that there are no medoids."""
    if id_type is None:
        return None
    medoid_ids = nodes["medoid_id"].combine_chunks()
    # Spark's INT96 timestamps have no time zone.
    return medoid_ids.cast(pa.timestamp("us", "UTC")) if id_type == "timestamp" else medoid_ids


def _encode_matrices(matrices: Sequence[Floats]) -> pa.Array:
    """Return the rows of all `matrices` as a column of float64 lists."""
    row_counts, widths = zip(*(matrix.shape for matrix in matrices), strict=True)
    offsets = np.concatenate([[0], np.cumsum(np.repeat(widths, row_counts))])
    values = np.concatenate([matrix.ravel() for matrix in matrices], dtype=np.float64)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)


def _decode_matrix(rows: pa.ChunkedArray) -> Floats:
    """Return a column of lists of equal length as a matrix."""
    return np.array(pc.list_flatten(rows)).reshape(len(rows), -1)
