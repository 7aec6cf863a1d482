"""The entries of an OUTPUT, and which files sparkkm wrote there. `--overwrite` deletes no others.

The marker file `_sparkkm_fit` or `_sparkkm_predict` lists those files, as a JSON array of paths.
"""

import json
import re
from collections.abc import Collection, Iterable

from sparkkm.errors import InputError
from sparkkm.etl.storage.path import StoragePath

# These paths are relative to OUTPUT.
ASSIGNMENTS_PATH = "assignments"
MODEL_PATH = "model"
CLUSTERS_FILE = "clusters.csv"
GROUPS_FILE = "groups.csv"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
SUCCESS_FILE = "_SUCCESS"
# The model and the rows' clusters that a run started from, which its reruns start from too.
EARLIER_MODEL_PATH = "model/earlier"
EARLIER_CLUSTERS_PATH = "_earlier_clusters"
# By command: the entries without which an output is not published.
REQUIRED_ENTRIES = {
    "fit": {ASSIGNMENTS_PATH, MODEL_PATH, CLUSTERS_FILE, SUMMARY_FILE, REPORT_FILE},
    "predict": {ASSIGNMENTS_PATH, SUMMARY_FILE},
}

_MAX_LISTED_PATHS = 5
_MACOS_METADATA_FILE = ".DS_Store"
# The names that Spark's commit protocols give to files.
_SPARK_FILE_NAME = r"(_SUCCESS|_(started|committed)_\w+|part-\d+-(tid-\d+-)?[0-9a-f-]{36}[\w.-]*)"
# A model that the library has saved again in place has new file names, and is still owned.
_MODEL_FILE = re.compile(
    r"model/(?=.*/)(earlier/|sparkkm-recovery/)?(data/|metadata/|distances/)?"
    rf"({_SPARK_FILE_NAME}|part-00000\.(txt|parquet))"
)
_ASSIGNMENTS_FILE = re.compile(rf"assignments/{_SPARK_FILE_NAME}")


def write_marker(directory: StoragePath, command: str, paths: Iterable[str]) -> None:
    """Record that `command` wrote the files at `paths`, which are relative to `directory`."""
    (directory / get_marker_name(command)).write_text(json.dumps(sorted(paths), indent=0))


def check_replaceable(output_directory: StoragePath, command: str, overwrite: bool) -> None:
    """Raise InputError unless a run of `command` may replace `output_directory`.

    It may if that is absent or empty; or, with `overwrite`, if `command` wrote every file in it.
    """
    names = {child.name for child in output_directory.list_children()} - {_MACOS_METADATA_FILE}
    if not output_directory.exists() or (output_directory.is_directory() and not names):
        return
    if get_marker_name(command) not in names:
        raise InputError(
            f"{output_directory} exists and was not written by `sparkkm {command}`, so it is never "
            "replaced. Choose another OUTPUT."
        )
    if not overwrite:
        raise InputError(
            f"{output_directory} already exists. Add --overwrite to replace it, or choose another "
            "OUTPUT."
        )
    check_no_foreign_files(output_directory)


def check_no_foreign_files(
    output_directory: StoragePath, owned_paths: Collection[str] | None = None
) -> None:
    """Raise InputError if `output_directory` has a file that sparkkm did not write.

    `owned_paths` defaults to the paths that the directory's marker file lists.
    """
    if not output_directory.exists():
        return
    manifest = output_directory.build_manifest()
    if owned_paths is None:
        owned_paths = read_owned_paths(output_directory)
    if foreign_paths := sorted(path for path in manifest if not _is_owned_path(path, owned_paths)):
        listed = ", ".join(foreign_paths[:_MAX_LISTED_PATHS])
        if len(foreign_paths) > _MAX_LISTED_PATHS:
            listed += f" and {len(foreign_paths) - _MAX_LISTED_PATHS:,} more files"
        raise InputError(
            f"{output_directory} holds {listed}, which sparkkm did not write and will not delete. "
            "Move that away first."
        )


def read_owned_paths(*directories: StoragePath) -> set[str]:
    """Return the paths that the first marker file in `directories` lists, or none without one.

    An interrupted move may have split one output over several directories.
    """
    for directory in directories:
        for command, entries in REQUIRED_ENTRIES.items():
            marker = directory / get_marker_name(command)
            if not marker.exists():
                continue
            if content := marker.read_bytes().strip():
                return {marker.name, *json.loads(content)}
            # The marker is empty in formats 1 and 2, so the names of the files have to decide.
            part_files = filter(_ASSIGNMENTS_FILE.fullmatch, directory.build_manifest())
            return {marker.name, *entries, *part_files}
    return set()


def find_command(directory: StoragePath) -> str | None:
    """Return the command whose marker file `directory` has, if any."""
    return next(
        (name for name in REQUIRED_ENTRIES if (directory / get_marker_name(name)).exists()), None
    )


def delete_output(directory: StoragePath) -> None:
    """Delete the output in `directory`, or raise InputError if it has a foreign file.

    _SUCCESS goes first and the marker last, so what a kill leaves is incomplete and still owned.
    """
    if not directory.exists():
        return
    check_no_foreign_files(directory)
    (directory / SUCCESS_FILE).delete()
    marker_names = set(map(get_marker_name, REQUIRED_ENTRIES))
    for child in directory.list_children():
        if child.name not in marker_names:
            child.delete()
    directory.delete()


def get_history_directory(output_directory: StoragePath) -> StoragePath:
    """Return the real path of OUTPUT.history, where `--history` keeps earlier outputs."""
    return (output_directory.parent / f"{output_directory.name}.history").resolve_symlinks()


def get_rejected_directory(output_directory: StoragePath) -> StoragePath:
    """Return OUTPUT.rejected, which describes the latest run that failed a gate."""
    return output_directory.parent / f"{output_directory.name}.rejected"


def get_marker_name(command: str) -> str:
    """Return the name of the marker file of `command`."""
    return f"_sparkkm_{command}"


def _is_owned_path(path: str, owned_paths: Collection[str]) -> bool:
    """Whether `path` may be deleted. Hadoop's checksum file `.NAME.crc` counts as the file NAME."""
    data_path = re.sub(r"(^|/)\.([^/]+)\.crc$", r"\1\2", path)
    return (
        path in owned_paths
        or data_path in owned_paths
        or data_path == SUCCESS_FILE
        or path.rpartition("/")[2] == _MACOS_METADATA_FILE
        or bool(_MODEL_FILE.fullmatch(data_path))
    )
