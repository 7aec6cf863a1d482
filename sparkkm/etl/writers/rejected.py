"""OUTPUT.rejected, which has the summary and the report of the latest run that failed a gate."""

import json
from collections.abc import Mapping

from sparkkm.errors import InputError
from sparkkm.etl.storage.path import StoragePath
from sparkkm.etl.writers.ownership import get_marker_name, get_rejected_directory, write_marker
from sparkkm.etl.writers.publishing import Publisher

_MARKER_KIND = "rejected"


def write_rejected_files(publisher: Publisher, files: Mapping[str, str]) -> StoragePath:
    """Replace the files that sparkkm wrote in OUTPUT.rejected by `files`, and return its path.

    `files` has the text of each file by name. Raises InputError if that would replace any other.
    """
    output_directory = publisher.output_directory
    directory = get_rejected_directory(output_directory)
    with publisher.hold_lock():
        old_files = _list_replaceable_files(directory, files)
        is_new = not directory.exists()
        directory.create_directory()
        if output_directory.exists():
            output_directory.copy_permissions_to(directory, may_widen=is_new)
        for old_file in old_files:
            old_file.delete()
        write_marker(directory, _MARKER_KIND, files)
        for name, text in files.items():
            # The scratch directory is private, so the text is never readable with a default mode.
            staged_file = publisher.scratch_directory / _MARKER_KIND / name
            staged_file.write_text(text)
            if (output_directory / name).exists():
                (output_directory / name).copy_permissions_to(staged_file)
            staged_file.move_to(directory / name)
    return directory


def _list_replaceable_files(directory: StoragePath, files: Mapping[str, str]) -> list[StoragePath]:
    """Return the files that sparkkm wrote in `directory`; raise InputError if `files` conflict."""
    marker = directory / get_marker_name(_MARKER_KIND)
    children = directory.list_children()
    if not marker.exists():
        if children or (directory.exists() and not directory.is_directory()):
            raise InputError(f"{directory} exists and was not written by sparkkm. Move it away.")
        return []
    owned_names = json.loads(marker.read_bytes() or "[]")
    for child in children:
        if child.name in files and child.name not in owned_names:
            raise InputError(f"{child} was not written by sparkkm. Move it away.")
    return [child for child in children if child.name in owned_names]
