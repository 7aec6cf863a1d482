"""OUTPUT.history: the runs that `--history` keeps, and what a new run or a rollback does to them.

Each kept run is a whole OUTPUT, in a directory that is named after its run id. The summaries of
those runs are the only record, so there is no index that could disagree with them.
"""

import hashlib
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from sparkkm.errors import InputError
from sparkkm.etl.run_order import (
    find_later_run,
    has_partition,
    is_earlier_time,
    list_run_ids,
    merge_earlier_run_ids,
    sort_summaries,
)
from sparkkm.etl.storage.local_files import check_can_move_into
from sparkkm.etl.storage.path import StoragePath
from sparkkm.etl.writers.ownership import (
    SUCCESS_FILE,
    check_no_foreign_files,
    find_command,
    get_history_directory,
)
from sparkkm.etl.writers.summary import read_summary
from sparkkm.etl.writers.swap import SwapPlan

# File systems allow 255 bytes.
_MAX_ENTRY_NAME_LENGTH = 200
_DIGEST_LENGTH = 32

log = logging.getLogger("sparkkm")


def encode_run_id(run_id: str) -> str:
    """Return the directory name of `run_id`: percent-encoded, and with a hash if it is too long."""
    name = quote(run_id, safe="")
    # Spark skips a name that starts with a dot or an underscore, and Azure drops a trailing dot.
    name = re.sub(r"^[._]|\.$", lambda match: f"%{ord(match[0]):X}", name)
    if len(name) <= _MAX_ENTRY_NAME_LENGTH:
        return name
    digest = hashlib.sha256(run_id.encode()).hexdigest()[:_DIGEST_LENGTH]
    return f"{name[:_MAX_ENTRY_NAME_LENGTH]}-{digest}"


@dataclass(frozen=True)
class History:
    """A snapshot of the summaries of the live run and of the kept runs."""

    output_directory: StoragePath
    # Empty if OUTPUT has no summary.json.
    live_summary: dict[str, Any]
    # By run id, from the earliest run to the latest.
    kept_summaries: dict[str, dict[str, Any]]

    @staticmethod
    def from_output(output_directory: StoragePath) -> "History":
        """Read the summaries in `output_directory`, which is a real path, and in its history."""
        entries = get_history_directory(output_directory).list_children()
        summaries = sort_summaries(list(filter(None, map(_read_entry_summary, entries))))
        kept_summaries = {summary["run_id"]: summary for summary in summaries}
        return History(output_directory, read_summary(output_directory), kept_summaries)

    @property
    def directory(self) -> StoragePath:
        """OUTPUT.history."""
        return get_history_directory(self.output_directory)

    @property
    def live_run_id(self) -> str | None:
        """The id of the run in OUTPUT, if there is one."""
        return self.live_summary.get("run_id")

    @property
    def next_cluster_id(self) -> int:
        """One more than the highest cluster id that any of the runs has recorded."""
        summaries = [self.live_summary, *self.kept_summaries.values()]
        return max(map(get_next_cluster_id, summaries))

    def get_entry(self, run_id: str) -> StoragePath:
        """Return the directory in which `run_id` is kept, or would be."""
        return self.directory / encode_run_id(run_id)

    def is_late(self, run_id: str | None) -> bool:
        """Whether `run_id` comes before the live run."""
        return find_later_run(run_id, self.live_summary) is not None

    def get_destination(self, run_id: str | None) -> StoragePath:
        """Return the directory that `run_id` replaces: OUTPUT, or its entry if it is late."""
        return self.get_entry(run_id) if run_id and self.is_late(run_id) else self.output_directory

    def get_replaced_summary(self, run_id: str | None) -> dict[str, Any]:
        """Return the summary in the destination of `run_id`, which is empty if there is none."""
        if run_id and self.is_late(run_id):
            return self.kept_summaries.get(run_id, {})
        return self.live_summary

    def list_rolled_back_ids(self) -> list[str]:
        """Return the runs that a rollback has skipped, and that have not been live since."""
        later_ids = [
            run_id
            for run_id, summary in self.kept_summaries.items()
            if find_later_run(self.live_run_id, summary)
        ]
        return list(dict.fromkeys([*self.live_summary.get("rolled_back_run_ids", []), *later_ids]))

    def find_start_directory(self, run_id: str) -> StoragePath:
        """Return the entry from which the late run `run_id` starts, or raise InputError.

        That is its own entry, which has the state that it started from, or else its predecessor's.
        """
        if run_id in self.kept_summaries:
            return self.get_entry(run_id)
        rolled_back_ids = self.list_rolled_back_ids()
        earlier_summaries = [
            summary
            for kept_id, summary in self.kept_summaries.items()
            if kept_id not in rolled_back_ids and not find_later_run(run_id, summary)
        ]
        if earlier_summaries and not self._has_gap(earlier_summaries[-1], run_id):
            return self.get_entry(earlier_summaries[-1]["run_id"])
        raise InputError(
            f"Nothing was changed: run '{run_id}' comes before the live run '{self.live_run_id}', "
            f"and {self.directory} has neither it nor the run before it. To take the centers and "
            f"cluster ids from the live run, give --previous {self.output_directory}/model."
        )

    def is_partition_superseded(self, run_id: str, partition: Mapping[str, str]) -> bool:
        """Whether a run after `run_id` wrote the table `partition`, which is empty for all rows."""
        rolled_back_ids = self.list_rolled_back_ids()
        return not partition or any(
            has_partition(summary, partition)
            for summary in (self.live_summary, *self.kept_summaries.values())
            if summary["run_id"] not in rolled_back_ids and find_later_run(run_id, summary)
        )

    def build_order_entries(
        self, run_id: str, previous_summary: Mapping[str, Any]
    ) -> dict[str, list[str]]:
        """Return the summary.json entries that record which runs precede `run_id`."""
        summaries = [self.live_summary, previous_summary, *self.kept_summaries.values()]
        rolled_back_ids = self.list_rolled_back_ids()
        if self.is_late(run_id) and run_id in self.kept_summaries:
            summaries = [self.kept_summaries[run_id]]
            rolled_back_ids = summaries[0].get("rolled_back_run_ids", [])
        entries = {"earlier_run_ids": merge_earlier_run_ids(run_id, summaries)}
        if other_ids := [other_id for other_id in rolled_back_ids if other_id != run_id]:
            entries["rolled_back_run_ids"] = other_ids
        return entries

    def plan_publication(self, run_id: str | None, command: str, max_kept_count: int) -> SwapPlan:
        """Return the swap that publishes `run_id` under `--history max_kept_count`.

        Raises InputError if the swap would replace anything that sparkkm did not write.
        """
        if not max_kept_count:
            return SwapPlan()
        self._check_directory()
        if run_id and self.is_late(run_id):
            self._check_entry_replaceable(run_id)
            pruned_names = self._select_pruned_names(command, max_kept_count - 1, [run_id])
            return SwapPlan(destination_entry=encode_run_id(run_id), pruned_entries=pruned_names)
        is_rerun = run_id is not None and run_id == self.live_run_id
        archive_entry = None if is_rerun else self._select_archive_entry()
        other_count = max_kept_count - 1 if archive_entry else max_kept_count
        pruned_names = self._select_pruned_names(command, other_count, [run_id, self.live_run_id])
        if run_id:
            self._check_entry_replaceable(run_id)
            if run_id in self.kept_summaries:  # the attempt that a rollback has skipped
                pruned_names.append(encode_run_id(run_id))
        return SwapPlan(archive_entry=archive_entry, pruned_entries=pruned_names)

    def plan_rollback(self, run_id: str) -> SwapPlan:
        """Return the swap that exchanges the live run and the kept `run_id`; raise InputError."""
        self._check_directory()
        check_no_foreign_files(self.get_entry(run_id))
        return SwapPlan(encode_run_id(run_id), archive_entry=self._select_archive_entry())

    def prepare_directory(self, plan: SwapPlan) -> None:
        """Create OUTPUT.history if `plan` needs it, and make it at least as private as OUTPUT."""
        is_needed = plan.archive_entry or plan.destination_entry
        if self.output_directory.exists() and (is_needed or self.kept_summaries):
            is_new = not self.directory.exists()
            self.directory.create_directory()
            self.output_directory.copy_permissions_to(self.directory, may_widen=is_new)

    def _has_gap(self, earlier_summary: Mapping[str, Any], run_id: str) -> bool:
        """Whether a run that is not kept lies between that of `earlier_summary` and `run_id`."""
        known_ids = list_run_ids(self.live_summary)
        preceding_ids = [other_id for other_id in known_ids if is_earlier_time(other_id, run_id)]
        if not preceding_ids and run_id in known_ids:
            preceding_ids = known_ids[: known_ids.index(run_id)]
        covered_ids = {*list_run_ids(earlier_summary), *self.list_rolled_back_ids()}
        return any(
            other_id not in covered_ids and not is_earlier_time(other_id, earlier_summary["run_id"])
            for other_id in preceding_ids
        )

    def _select_archive_entry(self) -> str | None:
        """Return the name under which the live output is kept, or None if there is no output."""
        if self.live_run_id:
            self._check_entry_replaceable(self.live_run_id)
            return encode_run_id(self.live_run_id)
        if find_command(self.output_directory):  # its summary.json has been deleted
            return f"unknown-{secrets.token_hex(4)}"
        return None

    def _select_pruned_names(
        self, command: str, kept_count: int, excluded_ids: Sequence[str | None]
    ) -> list[str]:
        """Return the entries of `command`, except `excluded_ids` and the latest `kept_count`."""
        names = [
            encode_run_id(run_id)
            for run_id in self.kept_summaries
            if run_id not in excluded_ids and find_command(self.get_entry(run_id)) == command
        ]
        return names[: max(len(names) - kept_count, 0)]

    def _check_directory(self) -> None:
        """Raise InputError unless outputs can be moved into OUTPUT.history."""
        directory = self.directory
        if not directory.exists():
            return
        if not directory.is_directory():
            raise InputError(f"{directory} is a file, so it cannot keep runs. Move it away.")
        if directory.local_path and self.output_directory.local_path:
            check_can_move_into(directory.local_path, self.output_directory.local_path.parent)

    def _check_entry_replaceable(self, run_id: str) -> None:
        """Raise InputError if the entry of `run_id` has anything but an output of that run."""
        entry = self.get_entry(run_id)
        if not entry.exists():
            return
        # A file system that ignores case has one entry for two ids.
        if _is_link(entry) or read_summary(entry).get("run_id", run_id) != run_id:
            raise InputError(f"{entry} is not the output of run '{run_id}'. Move it away.")
        check_no_foreign_files(entry)


def get_next_cluster_id(summary: Mapping[str, Any]) -> int:
    """Return one more than the highest cluster id that `summary` records, or 0 without any."""
    return int(summary.get("next_cluster_id", max(summary.get("ids", []), default=-1) + 1))


def _read_entry_summary(entry: StoragePath) -> dict[str, Any] | None:
    """Return the summary in `entry`, or None unless it is a complete output under its own name."""
    if _is_link(entry) or not (find_command(entry) and (entry / SUCCESS_FILE).exists()):
        return None
    try:
        summary = read_summary(entry)
    except (InputError, OSError) as error:
        log.warning("the history entry %s is ignored: %s", entry.name, error)
        return None
    return summary if encode_run_id(str(summary.get("run_id", ""))) == entry.name else None


def _is_link(entry: StoragePath) -> bool:
    return entry.resolve_symlinks().uri != entry.uri
