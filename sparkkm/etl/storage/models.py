"""Saving and loading a job's models through `StoragePath`, which starts no Spark job."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar, cast

import pyarrow as pa
import pyarrow.parquet as pq

from sparkkm.core.persistence.store import TABLE_FILE_NAME, TEXT_FILE_NAME
from sparkkm.errors import InputError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.storage.path import StoragePath
from sparkkm.ml.grouped import GroupedClusteringModel
from sparkkm.ml.loading import load_any_model
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.saving import save_to_store

AnyModel: TypeAlias = ClusteringModel | GroupedClusteringModel
ModelT = TypeVar("ModelT", bound=AnyModel)


def load_model(directory: StoragePath) -> AnyModel:
    """Load the model in `directory`, or else in its model/ subdirectory."""
    return load_any_model(_DirectoryStore(directory), str(directory))


def get_key_schema(model: AnyModel) -> pa.Schema:
    """Return the groupCols of `model` with their types. It is empty for a model without groups."""
    return model.state.keys.schema if isinstance(model, GroupedClusteringModel) else pa.schema([])


def check_same_groups(job: JobConfig, model: AnyModel, path: str, remedy: str) -> None:
    """Raise InputError unless `--group-by` has the key's columns of `model`, or both have none."""
    columns = get_key_schema(model).names
    if [name.lower() for name in columns] != [name.lower() for name in job.group_by or ()]:
        model_text, job_text = (
            f"--group-by {','.join(names)}" if names else "no --group-by"
            for names in (columns, job.group_by)
        )
        raise InputError(
            f"The model in {path} was fitted with {model_text}, but the job has {job_text}. "
            f"{remedy}."
        )


def save_model(model: AnyModel, directory: StoragePath) -> None:
    """Save `model` in `directory`, which must not hold one already."""
    save_to_store(_DirectoryStore(directory), str(directory), model, overwrite=False)


def save_and_verify_model(
    model: ModelT, directory: StoragePath, has_same_centers: Callable[[ModelT], bool]
) -> None:
    """Save `model` in `directory`, and raise OSError unless what loads `has_same_centers`."""
    save_model(model, directory)
    try:
        loaded_model = cast(ModelT, load_model(directory))
    except InputError as error:
        raise OSError(f"Nothing was published: {error}") from None
    if not has_same_centers(loaded_model):
        raise OSError(f"Nothing was published: the model at {directory} loads with other centers.")


@dataclass(frozen=True)
class _DirectoryStore:
    """The `ModelStore` of `root` and the directories below it."""

    root: StoragePath

    def read_parts(self, directory: str) -> list[bytes]:
        """Return the content of each file in `directory`, except hidden and marker files."""
        path = self._resolve_directory(directory)
        entries = path.list_entries() if path.is_directory() else []
        return [
            file.read_bytes()
            for file, size in entries
            if size is not None and not file.name.startswith(("_", "."))
        ]

    def write_text(self, directory: str, line: str, overwrite: bool) -> None:
        """Write `directory` with one text file that contains `line`."""
        (self._prepare_directory(directory, overwrite) / TEXT_FILE_NAME).write_text(line + "\n")

    def write_table(self, directory: str, table: pa.Table, overwrite: bool) -> None:
        """Write `directory` with `table` as one Parquet file."""
        stream = pa.BufferOutputStream()
        pq.write_table(table, stream)
        file = self._prepare_directory(directory, overwrite) / TABLE_FILE_NAME
        file.write_bytes(stream.getvalue().to_pybytes())

    def clear_directory(self, directory: str) -> None:
        """Delete `directory` with its content."""
        self._resolve_directory(directory).delete()

    def _prepare_directory(self, directory: str, overwrite: bool) -> StoragePath:
        """Delete `directory` and return its path, or raise FileExistsError without `overwrite`."""
        path = self._resolve_directory(directory)
        if path.exists() and not overwrite:
            raise FileExistsError(directory)
        path.delete()
        return path

    def _resolve_directory(self, directory: str) -> StoragePath:
        return self.root / directory.removeprefix(str(self.root)).lstrip("/")
