"""The swap that installs an output, and its recovery after a failure or a kill at any step.

The swap records its plan, moves the destination to a backup, moves the source to the destination,
and writes _SUCCESS. Before that last write, recovery undoes every step. After it, recovery archives
or deletes the backup and prunes the history. Every step of a recovery can be repeated.
"""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

from sparkkm.errors import InputError
from sparkkm.etl.storage.path import StoragePath
from sparkkm.etl.writers.ownership import (
    SUCCESS_FILE,
    check_no_foreign_files,
    delete_output,
    get_history_directory,
    read_owned_paths,
)
from sparkkm.etl.writers.run_directory import RunDirectory

log = logging.getLogger("sparkkm")


@dataclass(frozen=True)
class SwapPlan:
    """The entries of OUTPUT.history that a swap involves, by directory name."""

    # The entry to install. None means the run's staging directory.
    source_entry: str | None = None
    # The entry to replace. None means OUTPUT.
    destination_entry: str | None = None
    # The entry that the replaced output becomes. None means that it is deleted.
    archive_entry: str | None = None
    pruned_entries: Sequence[str] = ()


@dataclass(frozen=True)
class Swap:
    """The swap of `run`. Only the holder of the lock on `output_directory` may call its methods."""

    output_directory: StoragePath
    run: RunDirectory
    plan: SwapPlan

    @staticmethod
    def from_run(output_directory: StoragePath, run: RunDirectory) -> "Swap":
        """Return the swap whose plan `run` has recorded."""
        plan = SwapPlan()
        if run.plan_file.exists():
            with suppress(ValueError):  # it was killed while it wrote the plan, before any move
                plan = SwapPlan(**json.loads(run.plan_file.read_bytes()))
        return Swap(output_directory, run, plan)

    @property
    def source(self) -> StoragePath:
        """The directory that has the output to install."""
        name = self.plan.source_entry
        return self._get_entry(name) if name else self.run.staging_directory

    @property
    def destination(self) -> StoragePath:
        """The directory that is replaced."""
        name = self.plan.destination_entry
        return self._get_entry(name) if name else self.output_directory

    def build_source_manifest(self) -> dict[str, int]:
        """Return the size in bytes of each file that the swap moves, by relative path."""
        manifest = self.source.build_manifest()
        # Hadoop's checksum file of _SUCCESS comes and goes with that file.
        return {path: size for path, size in manifest.items() if not _is_success_file(path)}

    def install_output(self, manifest: Mapping[str, int], check_lock: Callable[[], None]) -> None:
        """Replace the destination by the source, whose files have the sizes in `manifest`.

        `check_lock` raises if the lock is lost. Call `finish_or_restore_output` afterwards,
        whatever the outcome.
        """
        destination = self.destination
        check_lock()
        self.run.plan_file.write_text(json.dumps(asdict(self.plan)))
        if self.plan.source_entry:
            _delete_success_file(self.source)
        if destination.exists():
            destination.move_to(self.run.backup_directory)
        check_lock()
        self.run.installing_file.write_text()
        check_lock()
        self.source.move_to(destination)
        if destination.build_manifest() != manifest:  # an object store copies file by file
            raise OSError(f"Nothing was published: not every file reached {destination}.")
        check_lock()
        (destination / SUCCESS_FILE).write_text()

    def finish_or_restore_output(self) -> None:
        """End the swap: finish it if the destination is complete, else restore the backup."""
        run = self.run
        destination = self.destination
        if run.installing_file.exists():
            if (destination / SUCCESS_FILE).exists():
                run.journal_file.delete()
                self._archive_or_delete_backup()
                self._prune_history()
            elif destination.exists():
                check_no_foreign_files(destination, read_owned_paths(destination, self.source))
                _merge_directory(destination, self.source)
            # This is deleted after the backup, so that a partly deleted backup is never restored.
            run.installing_file.delete()
        if run.backup_directory.exists():
            _merge_directory(run.backup_directory, destination)
            log.info("publish: restored the output that an interrupted run had moved aside")
        if self.plan.source_entry and self.source.exists():
            (self.source / SUCCESS_FILE).write_text()
        if run.plan_file.exists():
            run.plan_file.delete()

    def _archive_or_delete_backup(self) -> None:
        """Move the replaced output into the history, or delete it if the plan has no entry."""
        backup = self.run.backup_directory
        if not self.plan.archive_entry:
            backup.delete()
            return
        entry = self._get_entry(self.plan.archive_entry)
        if not self.run.archiving_file.exists():
            delete_output(entry)  # an earlier attempt of the archived run
            _delete_success_file(backup)
            self.run.archiving_file.write_text()
        if backup.exists():
            _merge_directory(backup, entry)
        (entry / SUCCESS_FILE).write_text()

    def _prune_history(self) -> None:
        """Delete the plan's pruned entries. One that cannot be deleted does not fail the run."""
        for name in self.plan.pruned_entries:
            entry = self._get_entry(name)
            try:
                delete_output(entry)
            except (InputError, OSError) as error:
                log.warning("the history entry %s was not pruned: %s", name, error)
            else:
                log.info("history: pruned %s", entry)

    def _get_entry(self, name: str) -> StoragePath:
        return get_history_directory(self.output_directory) / name


def _is_success_file(path: str) -> bool:
    return path in (SUCCESS_FILE, f".{SUCCESS_FILE}.crc")


def _delete_success_file(directory: StoragePath) -> None:
    """Mark `directory` as incomplete, so that no partial copy of it appears complete."""
    (directory / SUCCESS_FILE).delete()
    if directory.local_path:
        (directory / f".{SUCCESS_FILE}.crc").delete()


def _merge_directory(source: StoragePath, destination: StoragePath) -> None:
    """Move `source` to `destination`, keeping any files that are there already.

    An object store moves a directory file by file, so an earlier move may have been partial.
    """
    if not destination.exists():
        source.move_to(destination)
        return
    for child in source.list_children():
        _merge_directory(child, destination / child.name)
    source.delete()
