"""The layout of the private directory that each run has under .OUTPUT.sparkkm/, beside OUTPUT."""

from contextlib import suppress
from dataclasses import dataclass

from sparkkm.etl.storage.path import StoragePath


@dataclass(frozen=True)
class RunDirectory:
    """The files through which a run coordinates with others, and records its commit's progress."""

    path: StoragePath

    @property
    def started_file(self) -> StoragePath:
        """Written once. If it is missing, another run has deleted this one as abandoned."""
        return self.path / "started"

    @property
    def heartbeat_file(self) -> StoragePath:
        """Rewritten every few seconds while the run is alive."""
        return self.path / "alive"

    @property
    def staging_directory(self) -> StoragePath:
        """The new output, until it is published."""
        return self.path / "staging"

    @property
    def scratch_directory(self) -> StoragePath:
        """The files that the run needs and does not publish."""
        return self.path / "scratch"

    @property
    def lock_file(self) -> StoragePath:
        """Exists while the run requests or holds the exclusive right to change OUTPUT."""
        return self.path / "lock"

    @property
    def journal_file(self) -> StoragePath:
        """Exists once the table may have changed, so that the staged output must be published."""
        return self.path / "journal"

    @property
    def table_written_file(self) -> StoragePath:
        """Exists once the write to the table has finished."""
        return self.path / "table_written"

    @property
    def plan_file(self) -> StoragePath:
        """The `SwapPlan` as JSON, from the start of the swap until its recovery has ended."""
        return self.path / "plan"

    @property
    def archiving_file(self) -> StoragePath:
        """Exists once whatever is at the plan's archive entry came from `backup_directory`."""
        return self.path / "archiving"

    @property
    def backup_directory(self) -> StoragePath:
        """The old output, during the swap."""
        return self.path / "previous"

    @property
    def installing_file(self) -> StoragePath:
        """Exists while whatever is at the swap's destination came from its source."""
        return self.path / "installing"

    def is_mid_commit(self) -> bool:
        """Whether the directory has state that a later run needs to finish or undo the commit."""
        paths = (self.journal_file, self.plan_file, self.backup_directory, self.installing_file)
        return any(path.exists() for path in paths)

    def get_heartbeat_time(self) -> float:
        """Return when the run was last alive, in epoch seconds, or 0 if its directory is gone."""
        for path in (self.heartbeat_file, self.path):
            with suppress(OSError):
                return path.get_modification_time()
        return 0.0
