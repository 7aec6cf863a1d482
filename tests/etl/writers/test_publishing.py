"""Failures and kills at every step of publishing."""

import itertools
import json
import os
import shutil
import stat
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from sparkkm import InputError, load
from sparkkm.etl.engines.local import LocalEngine
from sparkkm.etl.history import History
from sparkkm.etl.readers.overlap import check_no_overlap
from sparkkm.etl.storage import local_files
from sparkkm.etl.storage.local_path import LocalPath
from sparkkm.etl.writers import publishing
from sparkkm.etl.writers.publishing import open_publisher
from tests.helpers import DATA

ENTRIES = ("summary.json", "assignments/part-0", "assignments/part-1")
COMMAND = "predict"


class SimulatedKill(BaseException):
    pass


class FileTable:
    """A `TableWriter` whose table is one file, so that a commit takes no Spark job."""

    def __init__(self, path):
        self.path = LocalPath.from_string(str(path))

    def check_retry(self, request):
        assert request == {"rows": "staging/summary.json"}

    def write(self, run_directory, request):
        self.path.write_text((run_directory / request["rows"]).read_bytes().decode())


def publish_version(output_directory, version, overwrite=True, table=None):
    with open_publisher(
        LocalPath.from_string(str(output_directory)), COMMAND, overwrite, table
    ) as publisher:
        for name in ENTRIES:
            (publisher.staging_directory / name).write_text(version)
        publisher.publish_output(table_request=table and {"rows": "staging/summary.json"})


def read_version(output_directory):
    """Assert that `output_directory` is complete and of one version, and return that version."""
    files = {
        str(path.relative_to(output_directory))
        for path in output_directory.rglob("*")
        if path.is_file()
    }
    assert files == {*ENTRIES, "_SUCCESS", f"_sparkkm_{COMMAND}"}
    [version] = {(output_directory / name).read_text() for name in ENTRIES}
    return version


def inject_failure(patch, step, is_permanent):
    """Make the file system's `step`th change fail, and if `is_permanent` every later one too."""
    counter = itertools.count()

    def wrap_method(method):
        def call_or_fail(*arguments, **options):
            call_index = next(counter)
            if call_index == step or (is_permanent and call_index > step):
                raise SimulatedKill
            return method(*arguments, **options)

        return call_or_fail

    for name in ("write_text", "move_to", "delete"):
        patch.setattr(LocalPath, name, wrap_method(getattr(LocalPath, name)))


def move_file_by_file(source, destination):
    """Move a directory as an object store does: by copying and deleting each file."""
    if source.is_directory():
        for child in source.list_children():
            move_file_by_file(child, destination / child.name)
    else:
        destination.write_text(source.read_bytes().decode())
    source.delete()


@pytest.mark.parametrize(
    "mode", ["failure", "kill", "kill in the first run", "kill on an object store"]
)
def test_publish_failing_at_any_step_loses_nothing_and_rerun_succeeds(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(publishing, "LOCK_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(publishing, "ABANDONED_RUN_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(publishing, "HEARTBEAT_INTERVAL_SECONDS", 60)
    is_first_run = "first" in mode
    outcomes = []
    if not is_first_run:
        publish_version(tmp_path / "template", "old")
    for step in itertools.count():
        output_directory = tmp_path / str(step) / "out"
        if not is_first_run:
            shutil.copytree(tmp_path / "template", output_directory)
        with monkeypatch.context() as patch:
            if "object store" in mode:
                patch.setattr(LocalPath, "move_to", move_file_by_file)
            inject_failure(patch, step, is_permanent=mode != "failure")
            try:
                publish_version(output_directory, "new")
                break
            except SimulatedKill:
                pass
        if (output_directory / "_SUCCESS").exists() or mode == "failure":
            assert read_version(output_directory) in ("old", "new")
        with open_publisher(LocalPath.from_string(str(output_directory)), COMMAND, True):
            outcomes.append(
                read_version(output_directory)
                if output_directory.exists() or not is_first_run
                else "old"
            )
        publish_version(output_directory, "rerun")
        assert read_version(output_directory) == "rerun"
        assert [path.name for path in output_directory.parent.iterdir()] == ["out"]
    assert outcomes == sorted(outcomes, reverse=True)
    assert set(outcomes) == {"old", "new"}


@pytest.mark.parametrize("mode", ["kill", "kill on an object store"])
def test_commit_killed_at_any_step_leaves_table_and_output_equal_after_next_run(
    tmp_path, monkeypatch, mode
):
    monkeypatch.setattr(publishing, "LOCK_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(publishing, "HEARTBEAT_INTERVAL_SECONDS", 60)
    publish_version(tmp_path / "template/out", "old")
    (tmp_path / "template/table").write_text("old")
    repaired_steps = []
    for step in itertools.count(7):  # the earlier steps only stage files
        directory = shutil.copytree(tmp_path / "template", tmp_path / str(step))
        output_directory = directory / "out"
        table = FileTable(directory / "table")
        with monkeypatch.context() as patch:
            if "object store" in mode:
                patch.setattr(LocalPath, "move_to", move_file_by_file)
            inject_failure(patch, step, is_permanent=True)
            try:
                publish_version(output_directory, "new", table=table)
                break
            except SimulatedKill:
                pass
        if (directory / "table").read_text() == "new" and not (
            output_directory / "_SUCCESS"
        ).exists():
            repaired_steps.append(step)
        with open_publisher(LocalPath.from_string(str(output_directory)), COMMAND, True, table):
            assert read_version(output_directory) == (directory / "table").read_text()
    assert repaired_steps


class SummaryTable(FileTable):
    """A `FileTable` that takes a summary.json from any path."""

    def check_retry(self, request):
        assert request["rows"].endswith("summary.json")


def publish_day(output_directory, day, version, table=None):
    """Publish a run under `--history 2`. Without a `version`, roll back to `day` instead."""
    run_id = f"2027-01-0{day}"
    command = COMMAND if version else None
    output_path = LocalPath.from_string(str(output_directory))
    with open_publisher(output_path, command, True, table) as publisher:
        history = History.from_output(output_path)
        if version:
            plan = history.plan_publication(run_id, COMMAND, 2)
            content = json.dumps({"run_id": run_id, "version": f"{day}{version}"})
            for name in ENTRIES:
                (publisher.staging_directory / name).write_text(content)
        else:
            plan = history.plan_rollback(run_id)
        history.prepare_directory(plan)
        request = {"rows": "staging/summary.json" if version else "summary.json"}
        publisher.publish_output(table_request=table and request, plan=plan)


def read_history_versions(output_directory):
    """Assert that every output is complete, and return the live version and the kept ones."""
    entries = sorted(output_directory.with_name("out.history").iterdir())
    summaries = [json.loads(read_version(path)) for path in (output_directory, *entries)]
    assert [entry.name for entry in entries] == [summary["run_id"] for summary in summaries[1:]]
    return " ".join(summary["version"] for summary in summaries)


def delete_file_by_file(path, recursive=True):
    """Delete a directory in several steps, as every file system does."""
    if path.is_directory() and recursive:
        for child in path.list_children():
            child.delete()
    DELETE_PATH(path, recursive)


DELETE_PATH = LocalPath.delete
# By name: the runs after those of days 1, 3 and 5; the run that fails; and the versions before and
# after it, with the live one first.
HISTORY_SCENARIOS = {
    "archive and prune": ([], (6, "a"), "5a 1a 3a", "6a 3a 5a"),
    "late rerun": ([], (3, "b"), "5a 1a 3a", "5a 1a 3b"),
    "backfill": ([], (4, "a"), "5a 1a 3a", "5a 3a 4a"),
    "rollback": ([], (3, None), "5a 1a 3a", "3a 1a 5a"),
    "rerun after a rollback": ([(3, None)], (5, "b"), "3a 1a 5a", "5b 1a 3a"),
}


HISTORY_FAILURE_MODES = (
    "kill",
    "kill on an object store",
    "failure on an object store",
    "kill with a table on an object store",
)
QUICK_HISTORY_CASES = {("kill", "archive and prune"), ("kill on an object store", "rollback")}


@pytest.mark.parametrize(
    ("mode", "scenario"),
    [
        pytest.param(*case, marks=() if case in QUICK_HISTORY_CASES else pytest.mark.long)
        for case in itertools.product(HISTORY_FAILURE_MODES, HISTORY_SCENARIOS)
    ],
)
def test_history_commit_failing_at_any_step_is_undone_or_finished(
    tmp_path, monkeypatch, mode, scenario
):
    monkeypatch.setattr(publishing, "LOCK_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(publishing, "ABANDONED_RUN_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(publishing, "HEARTBEAT_INTERVAL_SECONDS", 60)
    extra_runs, failing_run, old_versions, new_versions = HISTORY_SCENARIOS[scenario]
    for run in [(1, "a"), (3, "a"), (5, "a"), *extra_runs]:
        publish_day(tmp_path / "template/out", *run)
    outcomes = []
    for step in itertools.count():
        directory = shutil.copytree(tmp_path / "template", tmp_path / str(step))
        output_directory = directory / "out"
        table = SummaryTable(directory / "table") if "table" in mode else None
        with monkeypatch.context() as patch:
            patch.setattr(LocalPath, "delete", delete_file_by_file)
            if "object store" in mode:
                patch.setattr(LocalPath, "move_to", move_file_by_file)
            inject_failure(patch, step, is_permanent="kill" in mode)
            try:
                publish_day(output_directory, *failing_run, table)
                break
            except SimulatedKill:
                pass
        with open_publisher(LocalPath.from_string(str(output_directory)), COMMAND, True, table):
            outcomes.append(read_history_versions(output_directory))
        if table:
            assert table.path.exists() == (outcomes[-1] == new_versions)
        assert not (directory / ".out.sparkkm").exists()
    assert read_history_versions(output_directory) == new_versions
    assert [versions for versions, _ in itertools.groupby(outcomes)] == [old_versions, new_versions]


@pytest.mark.parametrize(
    "path", ["assignments/notes.txt", "assignments/part-2", "assignments/mine/_SUCCESS"]
)
def test_overwrite_with_nested_foreign_file_stops_and_keeps_it(tmp_path, path):
    publish_version(tmp_path / "out", "old")
    (tmp_path / "out" / path).parent.mkdir(exist_ok=True)
    (tmp_path / "out" / path).write_text("user data")
    with pytest.raises(InputError, match=f"holds {path}, which"):
        publish_version(tmp_path / "out", "new")
    assert (tmp_path / "out" / path).read_text() == "user data"


@pytest.mark.parametrize("name", ["1", "2/medoids"])
def test_overwrite_of_released_output_stops_only_for_foreign_files(tmp_path, name):
    output_directory = shutil.copytree(DATA / "outputs" / name, tmp_path / "out")
    load(output_directory).write().overwrite().save(str(output_directory / "model"))
    (output_directory / "assignments/._SUCCESS.crc").touch()
    for path in output_directory.glob("*/part-*"):
        path.with_name(f".{path.name}.crc").touch()
    for path in ("assignments/part-mine.csv", "model/notes.txt"):
        (output_directory / path).touch()
    with pytest.raises(InputError, match=r"holds assignments/part-mine.csv, model/notes.txt, wh"):
        open_publisher(LocalPath.from_string(str(output_directory)), "fit", True).__enter__()


def test_overwrite_of_private_output_keeps_modes_from_staging_on(tmp_path):
    output_directory = tmp_path / "out"
    publish_version(output_directory, "old")
    modes = {
        output_directory: 0o750,
        output_directory / "assignments": 0o700,
        output_directory / "summary.json": 0o600,
    }
    for path, mode in modes.items():
        path.chmod(mode)
    with open_publisher(LocalPath.from_string(str(output_directory)), COMMAND, True):
        [staging] = tmp_path.glob(".out.sparkkm/*/staging")
        assert stat.S_IMODE(staging.parent.stat().st_mode) == 0o750
        assert stat.S_IMODE(staging.stat().st_mode) == 0o700
    publish_version(output_directory, "new")
    assert read_version(output_directory) == "new"
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in modes} == modes


def test_overwrite_of_shared_output_keeps_group_and_acl(tmp_path):
    output_directory = tmp_path / "out"
    attribute = "system.posix_acl_access"
    publish_version(output_directory, "old")
    group = 4711 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])
    os.chown(output_directory, -1, group)
    # Linux's form of user::rwx, user:4711:r-x, group::---, mask::r-x, other::---
    entries = (1, 7, -1), (2, 5, 4711), (4, 0, -1), (16, 5, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(output_directory, attribute, acl)
    except (AttributeError, OSError):
        pytest.skip("this file system has no POSIX ACLs")
    publish_version(output_directory, "new")
    assert output_directory.stat().st_gid == group
    assert os.getxattr(output_directory, attribute) == acl


@pytest.mark.parametrize("mounted", ["my out", "my out/assignments"])
def test_publisher_on_mount_point_stops_before_writing(tmp_path, monkeypatch, mounted):
    (tmp_path / "data" / mounted).mkdir(parents=True)
    escaped = str(tmp_path / "data" / mounted).replace(" ", r"\040")
    (tmp_path / "mountinfo").write_text(f"36 35 98:0 /volume {escaped} rw - ext4 /dev/root rw\n")
    monkeypatch.setattr(local_files, "_MOUNT_TABLE", tmp_path / "mountinfo")
    with pytest.raises(InputError, match=f"{mounted} is a mount point"):
        publish_version(tmp_path / "data/my out", "new")
    assert os.listdir(tmp_path / "data") == ["my out"]  # noqa: PTH208
    publish_version(tmp_path / "data" / mounted / "result", "new")
    assert read_version(tmp_path / "data" / mounted / "result") == "new"


def test_publish_with_undeletable_backup_keeps_only_new_output(tmp_path, monkeypatch):
    publish_version(tmp_path / "out", "old")
    delete = LocalPath.delete

    def delete_unless_backup(path, **options):
        if path.name == "previous":
            raise OSError("busy")
        delete(path, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="busy"):  # noqa: PT012
        patch.setattr(LocalPath, "delete", delete_unless_backup)
        publish_version(tmp_path / "out", "new")
    with open_publisher(LocalPath.from_string(str(tmp_path / "out")), COMMAND, True):
        assert read_version(tmp_path / "out") == "new"


def test_publish_concurrently_to_one_output_leaves_one_version(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda version: publish_version(tmp_path / "out", version), "abc"))
    assert read_version(tmp_path / "out") in "abc"


def test_publish_without_overwrite_after_faster_run_raises(tmp_path):
    with open_publisher(LocalPath.from_string(str(tmp_path / "out")), COMMAND, False) as slower:
        publish_version(tmp_path / "out", "faster", overwrite=False)
        for name in ENTRIES:
            (slower.staging_directory / name).write_text("slower")
        with pytest.raises(InputError, match="--overwrite"):
            slower.publish_output()
    assert read_version(tmp_path / "out") == "faster"


def test_overwrite_with_foreign_directory_or_file_raises_and_keeps_it(tmp_path):
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign" / "summary.json").write_text("user data")
    with pytest.raises(InputError, match="not written by"):
        publish_version(tmp_path / "foreign", "new")
    publish_version(tmp_path / "owned", "old")
    (tmp_path / "owned" / "notes.txt").write_text("user data")
    with pytest.raises(InputError, match=r"holds notes\.txt"):
        publish_version(tmp_path / "owned", "new")
    assert (tmp_path / "foreign" / "summary.json").read_text() == (
        tmp_path / "owned" / "notes.txt"
    ).read_text()


@pytest.mark.parametrize(
    ("source", "output_name"),
    [
        ("data", "data/"),
        ("data", "data/out"),
        ("data/a.csv", "data"),
        ("data", "x/../data"),
        ("data", "link/out"),
        ("link", "data"),
        ("d*", "data2"),
        ("{data,b}/*.csv", "data"),
    ],
)
def test_check_no_overlap_with_any_spelling_of_overlap_raises(tmp_path, source, output_name):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.csv").write_text("1")
    (tmp_path / "link").symlink_to(tmp_path / "data")
    with pytest.raises(InputError, match="same as, inside or above"):
        check_no_overlap(
            LocalEngine(),
            LocalPath.from_string(f"file://{tmp_path}/{output_name}"),
            [f"{tmp_path}/{source}"],
        )
    check_no_overlap(
        LocalEngine(), LocalPath.from_string(f"{tmp_path}/out"), [f"{tmp_path}/{source}"]
    )


def test_publish_with_missing_entry_keeps_old_output(tmp_path):
    publish_version(tmp_path / "out", "old")
    with open_publisher(LocalPath.from_string(str(tmp_path / "out")), COMMAND, True) as publisher:
        (publisher.staging_directory / "summary.json").write_text("new")
        (publisher.staging_directory / "assignments" / "_SUCCESS").write_text()
        with pytest.raises(OSError, match="lacks assignments"):
            publisher.publish_output()
    assert read_version(tmp_path / "out") == "old"


def test_publish_with_file_lost_in_move_restores_old_output(tmp_path, monkeypatch):
    publish_version(tmp_path / "out", "old")
    move = LocalPath.move_to

    def move_with_lost_file(source, destination):
        if source.name == "staging":
            (source / "assignments" / "part-1").delete()
        move(source, destination)

    monkeypatch.setattr(LocalPath, "move_to", move_with_lost_file)
    with pytest.raises(OSError, match="not every file reached"):
        publish_version(tmp_path / "out", "new")
    assert read_version(tmp_path / "out") == "old"
