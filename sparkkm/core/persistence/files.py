"""The directory of a saved model or estimator, and its crash-safe replacement.

metadata/ is one line of JSON in the layout that Pipeline expects. A model also has data/, which is
Parquet. It is written first, and a save id in both shows whether they belong together. The same
holds for distances/, which a model or an estimator with distanceTable has.

Spark's DataFrame API cannot rename a directory. So an overwrite first writes a complete copy to a
recovery directory, which is read whenever the main copy is incomplete.
"""

import json
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from sparkkm import __version__
from sparkkm.core.model_state import ModelState
from sparkkm.core.persistence import codec
from sparkkm.core.persistence.distances import (
    DISTANCES_DIRECTORY,
    extract_distances,
    has_distances,
    restore_distances,
)
from sparkkm.core.persistence.migrations import migrate_description
from sparkkm.core.persistence.schema import (
    FORMAT_VERSION,
    METADATA_SCHEMA,
    SchemaError,
    validate_value,
)
from sparkkm.core.persistence.store import ModelStore
from sparkkm.errors import InputError

MLLIB_MODEL_CLASS = "org.apache.spark.ml.clustering.KMeansModel"
_RECOVERY_DIRECTORY = "sparkkm-recovery"
_MODEL_METADATA_SCHEMA = METADATA_SCHEMA | {"model": dict}
State = TypeVar("State")


class CompositeState(Protocol):
    """The state of a model that consists of several `ModelState`s."""

    def encode_model(self, save_id: str) -> tuple[dict[str, Any], pa.Table]:
        """Return the JSON object "model", and the table of data/ with `save_id` as "stamp"."""


class _IncompleteSaveError(InputError):
    """The files are truncated, or come from different saves."""


@dataclass(frozen=True)
class StoredInstance:
    """The content of a saved directory. `nodes` is None for an estimator or an evaluator."""

    path: str
    metadata: dict[str, Any]
    nodes: pa.Table | None
    distances: pa.Table | None = None

    def decode_model(self) -> ModelState | None:
        """Validate the metadata, and return the fitted model if one is stored."""
        metadata = self.metadata
        if metadata["class"] == MLLIB_MODEL_CLASS:
            params = metadata["defaultParamMap"] | metadata["paramMap"]
            return codec.decode_mllib_model(self.nodes, params)
        has_model = metadata["class"].endswith("Model") or "model" in metadata
        with self.translate_schema_errors():
            validate_value(
                metadata, _MODEL_METADATA_SCHEMA if has_model else METADATA_SCHEMA, "metadata"
            )
            distances = self.distances and restore_distances(metadata, self.distances)
            if not has_model:
                return None
            description = migrate_description(metadata["model"], metadata["formatVersion"])
            return codec.decode_model(description, self.nodes, distances)

    def decode_composite(self, decode: Callable[[dict[str, Any], pa.Table], State]) -> State:
        """Validate the metadata, and return `decode` of what a `CompositeState` encoded."""
        with self.translate_schema_errors():
            validate_value(self.metadata, _MODEL_METADATA_SCHEMA, "metadata")
            return decode(self.metadata["model"], self.nodes)

    @contextmanager
    def translate_schema_errors(self) -> Iterator[None]:
        """Re-raise a SchemaError as an InputError that names the path."""
        try:
            yield
        except SchemaError as error:
            raise self.create_schema_error(str(error)) from None

    def create_schema_error(self, reason: str) -> InputError:
        """Return the error for stored content that no release writes."""
        return InputError(
            f"The saved model at {self.path} is damaged: {reason}. Restore it, or fit it again."
        )


def write_instance(
    store: ModelStore,
    path: str,
    header: dict[str, Any],
    state: ModelState | CompositeState | None,
    overwrite: bool,
) -> None:
    """Save `header` (the class, uid and Params) and a model's `state` under `path`."""
    metadata: dict[str, Any] = header | {
        "timestamp": int(time.time() * 1000),
        "sparkkmVersion": __version__,
        "formatVersion": FORMAT_VERSION,
        "stamp": secrets.token_hex(8),
    }
    nodes = None
    if isinstance(state, ModelState):
        metadata["model"] = codec.encode_description(state)
        nodes = codec.encode_nodes(state, metadata["stamp"])
    elif state is not None:
        metadata["model"], nodes = state.encode_model(metadata["stamp"])
    distances = extract_distances(metadata, state if isinstance(state, ModelState) else None)
    line = json.dumps(metadata)

    def write_directory(directory: str) -> None:
        """Write data/ before metadata/, whose presence marks the save as complete."""
        if nodes is not None:
            store.write_table(f"{directory}/data", nodes, overwrite)
        if distances is not None:
            store.write_table(f"{directory}/{DISTANCES_DIRECTORY}", distances, overwrite)
        store.write_text(f"{directory}/metadata", line, overwrite)

    recovery_path = f"{path}/{_RECOVERY_DIRECTORY}"
    # After an interrupted overwrite the recovery copy is the only complete one, and must stay.
    replaced = _find_complete_copy(store, path) if overwrite else None
    was_interrupted = overwrite and bool(store.read_parts(f"{recovery_path}/metadata"))
    if replaced:
        write_directory(recovery_path)
    try:
        if not overwrite and store.read_parts(f"{path}/metadata"):
            raise FileExistsError(path)
        write_directory(path)
    except FileExistsError:
        raise InputError(
            f"{path} already exists. To replace it, use write().overwrite().save(path)."
        ) from None
    # A table that only the replaced save has would otherwise keep its ids and coordinates.
    # An interrupted overwrite may have left one that `replaced` no longer refers to.
    old_tables = (replaced.nodes, replaced.distances) if replaced else (None, None)
    for name, old_table, table in zip(
        ("data", DISTANCES_DIRECTORY), old_tables, (nodes, distances), strict=True
    ):
        if table is None and (
            old_table is not None or (was_interrupted and _has_saved_table(store, path, name))
        ):
            store.clear_directory(f"{path}/{name}")
    if replaced or was_interrupted:
        store.clear_directory(recovery_path)


def read_instance(store: ModelStore, path: str) -> StoredInstance | None:
    """Return what is saved under `path`, or None if nothing is."""
    recovery_path = f"{path}/{_RECOVERY_DIRECTORY}"
    try:
        stored = _read_directory(store, path) or _find_complete_copy(store, recovery_path)
    except _IncompleteSaveError as error:
        stored = _find_complete_copy(store, recovery_path)
        if stored is None:
            raise InputError(str(error)) from None
    version = stored.metadata.get("formatVersion") if stored else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} is in format version {version}, and sparkkm {__version__} reads up to "
            f"version {FORMAT_VERSION}. Upgrade sparkkm to load it."
        )
    return stored


def _find_complete_copy(store: ModelStore, path: str) -> StoredInstance | None:
    """Return what is saved in the directory `path`, or None if it is absent or incomplete."""
    with suppress(_IncompleteSaveError):
        return _read_directory(store, path)
    return None


def _has_saved_table(store: ModelStore, path: str, name: str) -> bool:
    """Return whether `path`/`name` holds a table with a save id, and so no files of the user."""
    with suppress(_IncompleteSaveError):
        return "stamp" in _read_table(store, path, name, {}).column_names
    return False


def _read_directory(store: ModelStore, path: str) -> StoredInstance | None:
    """Return what is saved in the directory `path`, or None if it has no metadata.

    Raises:
        _IncompleteSaveError: If a file is damaged, or data/ and metadata/ have different save ids.
    """
    line = b"".join(store.read_parts(f"{path}/metadata"))
    if not line:
        return None
    try:
        metadata = json.loads(line)
        validate_value(metadata, dict, "metadata")
        validate_value(metadata.get("class"), str, "metadata.class")
    except (ValueError, SchemaError):
        raise _IncompleteSaveError(
            f"The saved model at {path} is damaged: its metadata is not JSON with a class name."
        ) from None
    distances = None
    if has_distances(metadata):
        distances = _read_table(store, path, DISTANCES_DIRECTORY, metadata)
    if "model" not in metadata and metadata["class"] != MLLIB_MODEL_CLASS:
        return StoredInstance(path, metadata, None, distances)
    nodes = _read_table(store, path, "data", metadata)
    if metadata["class"] == MLLIB_MODEL_CLASS and "clusterIdx" not in nodes.column_names:
        raise _IncompleteSaveError(f"The model at {path} is incomplete: its data/ is not MLlib's.")
    return StoredInstance(path, metadata, nodes, distances)


def _read_table(store: ModelStore, path: str, name: str, metadata: dict[str, Any]) -> pa.Table:
    """Return the Parquet files in `path`/`name` as one table, if they belong to `metadata`."""
    # A failure of the store itself must not count as an incomplete save.
    parts = store.read_parts(f"{path}/{name}")
    try:
        table = pa.concat_tables(
            pq.ParquetFile(pa.BufferReader(part), coerce_int96_timestamp_unit="us").read()
            for part in parts
        )
    except (pa.ArrowException, OSError):
        raise _IncompleteSaveError(
            f"The model at {path} is incomplete: its {name}/ is missing or damaged."
        ) from None
    has_save_ids = "stamp" in metadata and "stamp" in table.column_names
    if has_save_ids and table["stamp"].unique().to_pylist() != [metadata["stamp"]]:
        raise _IncompleteSaveError(
            f"The model at {path} is incomplete: a save was interrupted. Save it again."
        )
    return table
