"""File access for saved models. `sparkkm.spark.store` implements it for Spark's file systems."""

import re
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

TEXT_FILE_NAME = "part-00000.txt"
TABLE_FILE_NAME = "part-00000.parquet"


class ModelStore(Protocol):
    """Reads and writes directories of part files, in the layout that Spark uses.

    A write raises FileExistsError if the directory exists and `overwrite` is False.
    """

    def read_parts(self, directory: str, /) -> list[bytes]:
        """Return the content of each part file, or an empty list if `directory` is missing."""

    def write_text(self, directory: str, line: str, overwrite: bool, /) -> None:
        """Write `directory` with one text file that contains `line`."""

    def write_table(self, directory: str, table: pa.Table, overwrite: bool, /) -> None:
        """Write `directory` with `table` as Parquet."""

    def clear_directory(self, directory: str, /) -> None:
        """Delete the content of an existing directory, and the directory too if possible."""


class ArrowStore:
    """A `ModelStore` for local paths and the object stores that PyArrow supports, without Java."""

    @staticmethod
    def is_supported_path(path: str) -> bool:
        """Return whether `path` is local, or on S3 or Google Cloud Storage."""
        return "://" not in path or path.startswith(("file:", "s3:", "gs:"))

    def read_parts(self, directory: str) -> list[bytes]:
        """Return the content of each file in `directory`, except hidden and marker files."""
        file_system, path = _resolve_path(directory)
        parts = []
        for file in file_system.get_file_info(fs.FileSelector(path, allow_not_found=True)):
            if file.is_file and not file.base_name.startswith(("_", ".")):
                with file_system.open_input_stream(file.path) as stream:
                    parts.append(stream.read())
        return parts

    def write_text(self, directory: str, line: str, overwrite: bool) -> None:
        """Write `directory` with one text file that contains `line`."""
        with _create_part_file(directory, TEXT_FILE_NAME, overwrite) as stream:
            stream.write(line.encode() + b"\n")

    def write_table(self, directory: str, table: pa.Table, overwrite: bool) -> None:
        """Write `directory` with `table` as one Parquet file."""
        with _create_part_file(directory, TABLE_FILE_NAME, overwrite) as stream:
            pq.write_table(table, stream)

    def clear_directory(self, directory: str) -> None:
        """Delete `directory` with its content."""
        file_system, path = _resolve_path(directory)
        file_system.delete_dir(path)


def _create_part_file(directory: str, file_name: str, overwrite: bool) -> Any:
    """Create `directory` empty, and return an output stream for `file_name` in it."""
    file_system, path = _resolve_path(directory)
    if file_system.get_file_info(path).type != fs.FileType.NotFound:
        if not overwrite:
            raise FileExistsError(directory)
        file_system.delete_dir(path)
    file_system.create_dir(path)
    return file_system.open_output_stream(f"{path}/{file_name}")


def _resolve_path(uri: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of a URI or a local path, and the path within that file system."""
    location = re.sub(r"^file:(//)?", "", uri)
    if "://" in location:
        file_system, path = fs.FileSystem.from_uri(location)
        return file_system, path
    return fs.LocalFileSystem(), str(Path(location).absolute())
