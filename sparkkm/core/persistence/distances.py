"""The stored form of `distanceTable`: the directory distances/, with a row for each id."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.data.constraint_attributes import hash_ids
from sparkkm.core.data.distance_table import DistanceTable
from sparkkm.core.data.locations import Locations
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.model_state import ModelState
from sparkkm.core.persistence.schema import DISTANCE_COLUMNS, SchemaError, validate_keys

DISTANCES_DIRECTORY = "distances"
DISTANCES_PARAM = "distanceTable"


class StoredDistances(NamedTuple):
    """The content of distances/. An estimator's `coordinates` have no columns."""

    table: DistanceTable
    coordinates: Floats


def has_distances(metadata: Mapping[str, Any]) -> bool:
    """Return whether the instance with the stored `metadata` has the directory distances/."""
    params = metadata.get("paramMap")
    return isinstance(params, dict) and DISTANCES_PARAM in params


def extract_distances(metadata: dict[str, Any], state: ModelState | None) -> pa.Table | None:
    """Return the table of `DISTANCE_COLUMNS`, if there is one, and refer to it in `metadata`."""
    locations = state.locations if state else None
    table = locations.table if locations else metadata["paramMap"].get(DISTANCES_PARAM)
    if table is None:
        return None
    metadata["paramMap"] = metadata["paramMap"] | {DISTANCES_PARAM: DISTANCES_DIRECTORY}
    id_count = len(table.ids)
    is_site = np.zeros(id_count, bool)
    is_site[table.site_ids] = True
    coordinates = locations.coordinates if locations else np.empty((id_count, 0))
    return pa.table(
        {
            "id": table.ids.cast(pa.string()),
            "is_site": is_site,
            "distances": _encode_rows(table.distances),
            "coordinates": _encode_rows(coordinates),
            "stamp": pa.repeat(metadata["stamp"], id_count),
        }
    )


def restore_distances(metadata: dict[str, Any], stored: pa.Table) -> StoredDistances:
    """Decode `stored` or raise SchemaError, and make its table the Param's value in `metadata`."""
    validate_keys(
        dict.fromkeys(stored.column_names), dict.fromkeys(DISTANCE_COLUMNS), DISTANCES_DIRECTORY
    )
    id_hashes = hash_ids(stored["id"].combine_chunks())
    order = np.argsort(id_hashes)
    stored = stored.take(order)
    site_ids = np.flatnonzero(stored["is_site"].to_numpy())
    distances = _decode_rows(stored, "distances")
    if distances.shape[1] != len(site_ids) or not len(site_ids) or not distances.min() >= 0:
        raise SchemaError("'distances.distances' does not have a distance for each site")
    ids = stored["id"].combine_chunks().cast(pa.large_string())
    table = DistanceTable(ids, id_hashes[order], site_ids, distances)
    metadata["paramMap"][DISTANCES_PARAM] = table
    return StoredDistances(table, _decode_rows(stored, "coordinates"))


def encode_locations(locations: Locations) -> dict[str, Any]:
    """Return the JSON object "locations", which has what distances/ does not."""
    return {
        "features": locations.feature_names,
        "isGeographic": locations.is_geographic,
        "maxDistance": locations.outlier_threshold,
    }


def decode_locations(
    stored: Mapping[str, Any], distances: StoredDistances | None, medoids: Floats
) -> Locations:
    """Combine the JSON object "locations" with `distances`, of which `medoids` must be sites."""
    if distances is None:
        raise SchemaError(f"the key 'paramMap.{DISTANCES_PARAM}' is missing")
    table, coordinates = distances
    if coordinates.shape[1] != len(stored["features"]):
        raise SchemaError("'distances.coordinates' does not match 'model.locations.features'")
    if not np.isin(medoids, table.site_ids).all():
        raise SchemaError("'data.center' is not a site of 'distances'")
    features = tuple(stored["features"])
    return Locations(table, features, stored["isGeographic"], coordinates, stored["maxDistance"])


def _encode_rows(matrix: Floats) -> pa.Array:
    """Return the rows of `matrix`, which may have no columns, as lists."""
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1]
    return pa.ListArray.from_arrays(offsets, matrix.ravel())


def _decode_rows(stored: pa.Table, name: str) -> Floats:
    """Return the column of lists `name` as a matrix, or raise SchemaError if it is ragged."""
    lengths = pc.list_value_length(stored[name]).unique().to_pylist()
    if len(lengths) != 1 or lengths[0] is None:
        raise SchemaError(f"'distances.{name}' has lists of different lengths")
    return np.array(pc.list_flatten(stored[name]), np.float64).reshape(len(stored), lengths[0])
