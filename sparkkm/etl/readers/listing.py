"""Listing the data files of an INPUT, and checking that the job reads every one of them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from sparkkm.errors import InputError
from sparkkm.etl.storage.path import StoragePath, strip_file_scheme

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from sparkkm.etl.engines.engine import Engine

EXTENSION_TO_FORMAT = {
    ".parquet": "parquet",
    ".orc": "orc",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".avro": "avro",
    ".csv": "csv",
    ".tsv": "csv",
    ".xlsx": "xlsx",
}
# The keys of --source-option, in lower case, that select files from a listing.
FILE_FILTER_OPTIONS = frozenset({"pathglobfilter", "modifiedbefore", "modifiedafter"})
# The format of a directory that Structured Streaming's file sink writes.
STREAM_FORMAT = "stream"
_UNSUPPORTED_EXTENSIONS = (".xls", ".ods", ".zip", ".tar", ".tgz", ".7z", ".xz", ".rar")
# The extensions of the data files in Delta, Hudi and Iceberg tables.
_TABLE_DATA_EXTENSIONS = (".parquet", ".orc", ".avro")
# A file of these formats has a header or a footer even without rows.
_NEVER_EMPTY_EXTENSIONS = (".parquet", ".avro", ".xlsx")
# In these formats a transaction log lists the live files. Others hold deleted or uncommitted rows.
_LOG_PATH_TO_TABLE_FORMAT = {
    "_delta_log": "delta",
    ".hoodie": "hudi",
    "metadata/*.metadata.json*": "iceberg",
    "_spark_metadata": STREAM_FORMAT,
}
_LOG_DIRECTORY_NAMES = {log_path.partition("/")[0] for log_path in _LOG_PATH_TO_TABLE_FORMAT}
# The magic number and one more byte, which rules out a CSV header that starts with those letters.
_SIGNATURES = {"parquet": rb"PAR[1E][^\w ,;]", "orc": rb"ORC[^\w ,;]"}
_SIGNATURE_BYTES = 5
_SKIPPED_NAME = re.compile(r"_[^=]*|.*\._COPYING_")


class DataFile(NamedTuple):
    """A non-empty file under INPUT."""

    path: StoragePath
    # In bytes.
    size: int
    # The directories between INPUT and the file.
    directory_names: tuple[str, ...]

    @property
    def extension(self) -> str:
        """The extension in lower case, ignoring a compression suffix, or "" if there is none."""
        name = re.sub(r"\.(gz|bz2|zstd?|lz4|snappy|deflate)$", "", self.path.name.lower())
        match = re.search(r"\.\w+$", name)
        return match[0] if match else ""

    @property
    def partition_keys(self) -> tuple[str, ...]:
        """The keys of the `key=value` directories between INPUT and the file."""
        return tuple(name.partition("=")[0] for name in self.directory_names if "=" in name)


@dataclass(frozen=True)
class FileListing:
    """The data files of an INPUT that is a file, a directory or a glob."""

    uri: str
    is_glob: bool
    files: list[DataFile]
    # The directories at, above or below INPUT that may have a transaction log.
    table_root_candidates: list[StoragePath]

    @staticmethod
    def from_path(path: StoragePath) -> "FileListing":
        """List `path` recursively, as a glob if it does not exist. No data is an InputError."""
        is_glob = not path.exists()
        roots = path.expand_glob() if is_glob else [path]
        if not roots:
            raise InputError(f"INPUT {path} does not exist.")
        table_roots = {parent.uri: parent for root in roots for parent in root.list_ancestors()}
        files = [
            file
            for root in roots
            if not (is_glob and _is_auxiliary_entry(root.name, root.is_directory()))
            for file in _walk_data_files(root, table_roots)
        ]
        files = _drop_marker_files(files)
        if not files:
            raise InputError(f"The input has no rows: there is no data in {path}.")
        return FileListing(path.uri, is_glob, files, list(table_roots.values()))

    def __str__(self) -> str:
        return strip_file_scheme(self.uri)

    @property
    def largest_file(self) -> DataFile:
        """The file with the most bytes, from which the format and the dialect are detected."""
        return max(self.files, key=lambda file: file.size)

    def detect_format(self, engine: "Engine") -> str:
        """Return the format by the extensions, else by the magic number, else "csv".

        Raises InputError for an archive, a spreadsheet other than .xlsx, or a mix of formats.
        """
        file_by_format: dict[str, DataFile] = {}
        for file in self.files:
            if file.extension in _UNSUPPORTED_EXTENSIONS:
                raise InputError(
                    f"sparkkm cannot read {file.extension} files. Save {file.path} as CSV, or "
                    "unpack it."
                )
            if file.extension in EXTENSION_TO_FORMAT:
                file_by_format[EXTENSION_TO_FORMAT[file.extension]] = file
        if len(file_by_format) > 1:
            first, second, *_ = file_by_format.values()
            raise InputError(
                f"INPUT mixes formats: {first.path} and {second.path}. Choose one with a glob, or "
                "give the --format that all have."
            )
        if file_by_format:
            return next(iter(file_by_format))
        prefix = engine.read_prefix(self.largest_file.path, _SIGNATURE_BYTES)
        return next((name for name in _SIGNATURES if re.match(_SIGNATURES[name], prefix)), "csv")

    def check_outside_tables(self) -> None:
        """Raise InputError if the files belong to a table that has a transaction log."""
        has_table_data = any(file.extension in _TABLE_DATA_EXTENSIONS for file in self.files)
        for directory in self.table_root_candidates:
            table_format = detect_table_format(directory)
            is_stream = table_format == STREAM_FORMAT
            if table_format and (has_table_data or is_stream):
                hint = "" if is_stream else f", with --format {table_format} and its Spark package"
                raise InputError(
                    f"INPUT has files of the {table_format} table {directory}, and only its log "
                    f"says which rows are live. Make that directory the INPUT{hint}; for a part of "
                    "it, read a view with table:NAME."
                )

    def check_uniform_partitioning(self) -> None:
        """Raise InputError unless all files are directly in `key=value` directories of one layout.

        Spark would silently skip a file that is not in a directory of the innermost key.
        """
        deepest_file = max(self.files, key=lambda file: len(file.partition_keys))
        keys = deepest_file.partition_keys
        base_names = deepest_file.directory_names[: -len(keys)]
        for file in self.files:
            if (
                file.partition_keys != keys
                or file.directory_names[: -len(keys)] != base_names
                or "=" not in file.directory_names[-1]
            ):
                raise InputError(
                    f"Spark would not read {file.path}, because all files must be directly in "
                    f"directories named {'/'.join(f'{key}=...' for key in keys)}. Move it, or omit "
                    "those columns with --source-option recursiveFileLookup=true."
                )

    def select_files_read_by(self, frame: "DataFrame") -> list[DataFile]:
        """Return the listed files that are among the input files of `frame`."""
        input_paths = {strip_file_scheme(unquote(uri)) for uri in frame.inputFiles()}
        return [file for file in self.files if str(file.path) in input_paths]

    def check_all_files_read(self, frame: "DataFrame") -> None:
        """Raise InputError if `frame` does not read one of the listed files."""
        read_uris = {file.path.uri for file in self.select_files_read_by(frame)}
        for file in self.files:
            if file.path.uri not in read_uris:
                raise _create_skipped_file_error(file)

    def check_no_skipped_names(self) -> None:
        """Raise InputError for a file that Spark would skip, so that all readers agree."""
        for file in self.files:
            if any(map(_SKIPPED_NAME.fullmatch, (*file.directory_names, file.path.name))):
                raise _create_skipped_file_error(file)


def _create_skipped_file_error(file: DataFile) -> InputError:
    return InputError(
        f"Spark would not read {file.path}, because it skips names that start with _ or a dot, or "
        "end with ._COPYING_. Rename it, or exclude it with a glob."
    )


def detect_table_format(directory: StoragePath) -> str | None:
    """Return "delta", "hudi", "iceberg" or STREAM_FORMAT if `directory` has that format's log."""
    for log_path, table_format in _LOG_PATH_TO_TABLE_FORMAT.items():
        log_name, _, pattern = log_path.partition("/")
        with suppress(OSError):  # a directory above INPUT may be unreadable
            log_directory = directory / log_name
            if log_directory.exists() and (
                not pattern or log_directory.has_child_matching(pattern)
            ):
                return table_format
    return None


def _walk_data_files(root: StoragePath, table_roots: dict[str, StoragePath]) -> Iterator[DataFile]:
    """Yield the non-empty files at or below `root`, breadth first, skipping auxiliary entries.

    Each directory that may have a transaction log is added to `table_roots`, by URI.
    """
    queue: list[tuple[StoragePath, tuple[str, ...]]] = [(root, ())]
    for directory, directory_names in queue:
        for path, size in directory.list_entries():
            if path.name in _LOG_DIRECTORY_NAMES:
                table_roots[directory.uri] = directory
            if path.uri != root.uri and _is_auxiliary_entry(path.name, size is None):
                continue
            if size is None:
                queue.append((path, (*directory_names, path.name)))
            elif size:
                yield DataFile(path, size, directory_names)
            elif path.name.lower().endswith(_NEVER_EMPTY_EXTENSIONS):
                raise InputError(f"{path} has 0 bytes. Replace it, or exclude it with a glob.")


def _is_auxiliary_entry(name: str, is_directory: bool) -> bool:
    """Whether `name` is a hidden entry, a committer's temporary directory or a transaction log."""
    if is_directory:
        prefixes = (".", "_temporary", "__MACOSX", "__magic")
        return name.startswith(prefixes) or name in _LOG_PATH_TO_TABLE_FORMAT
    return name.startswith(".")


def _drop_marker_files(files: list[DataFile]) -> list[DataFile]:
    """Return `files` without those, such as _SUCCESS, that start with _ and hold no data.

    Spark skips all such names, but _late.csv is data and has to be reported. A .json or .txt file
    counts as data only if regular files have that extension too.
    """
    data_extensions = {file.extension for file in files if not file.path.name.startswith("_")}
    data_extensions |= set(EXTENSION_TO_FORMAT) - {".json"}
    data_extensions -= {""}
    return [
        file
        for file in files
        if file.extension in data_extensions or not file.path.name.startswith("_")
    ]
