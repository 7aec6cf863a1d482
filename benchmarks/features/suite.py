"""Runs every case through every interface, and prints one table of the times."""

import json
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks import harness
from benchmarks.features.cases import CASES, Case
from benchmarks.features.inputs import Input
from benchmarks.features.interfaces import Job, Library
from benchmarks.workloads import get_row_divisor

_WARM_UP_ROW_COUNT = 300
_SMALL_ROW_COUNT = 2_000
_LARGE_ROW_COUNT = 100_000
_HEAP_SIZE = "4g"
# The columns that each process measures. A Connect session cannot follow a classic one.
_SESSION_COLUMNS = {
    "local": {"In memory": Library, "Job, local": Job},
    "spark": {"Spark": Library, "Job on Spark": Job},
    "connect": {"Spark Connect": Library},
}
_COLUMNS = "In memory", "Spark", "Spark Connect", "Job, local", "Job on Spark"


def run_features(options) -> None:
    """Time each feature through each interface that has it, on a small and a large table."""
    harness.stop_spark()
    row_counts = _SMALL_ROW_COUNT, _LARGE_ROW_COUNT // get_row_divisor(options)
    with tempfile.TemporaryDirectory() as directory:
        for row_count in (_WARM_UP_ROW_COUNT, *row_counts):
            _create_input(directory, row_count).write_files()
        cells = {}
        for session_kind in _SESSION_COLUMNS:
            cells |= _collect_cells(session_kind, directory, row_counts)
    title = f"Seconds for {row_counts[0]:,} / {row_counts[1]:,} diamonds"
    harness.print_header("features/interfaces", title, *_COLUMNS)
    for case in CASES:
        harness.print_row(case.label, *(cells.get((case.label, name), "") for name in _COLUMNS))


def _create_input(directory: str, row_count: int) -> Input:
    return Input(row_count, Path(directory, str(row_count)))


def _collect_cells(session_kind: str, directory: str, row_counts) -> dict[tuple[str, str], str]:
    """Run `_measure_session` in a new process, and return each cell's text by row and column."""
    results_path = Path(directory, f"{session_kind}.jsonl")
    results_path.touch()
    arguments = session_kind, directory, *map(str, row_counts)
    command = [sys.executable, "-m", "benchmarks.features.suite", *arguments]
    subprocess.run(command, stdout=sys.stderr, check=False)  # a crash leaves "failed" cells
    cells = {
        (case.label, column): "failed"
        for column, interface_type in _SESSION_COLUMNS[session_kind].items()
        for case in CASES
        if _get_call(case, interface_type, session_kind)
    }
    for line in results_path.read_text().splitlines():
        label, column, text = json.loads(line)
        cells[label, column] = text
    return cells


def _get_call(case: Case, interface_type: type, session_kind: str):
    """Return the call of `case` for an interface, or None if that lacks the feature."""
    engine = "local" if session_kind == "local" else "spark"
    call = case.library if interface_type is Library else case.job
    return call if engine in case.engines else None


def _format_time(call, interface) -> str:
    """Return the seconds of `call(interface)`, or "failed" after logging its error."""
    try:
        seconds, _ = harness.time_call(lambda: call(interface))
    except Exception:
        traceback.print_exc()
        return "failed"
    return f"{seconds:.2g}"


def _measure_session(session_kind: str, directory: str, *row_counts: str) -> None:
    """Time the columns of `session_kind`, and append each cell to its file in `directory`."""
    spark = None
    if session_kind != "local":
        spark = harness.create_session(_HEAP_SIZE, connect=session_kind == "connect")
        spark.sql(f"CREATE DATABASE features LOCATION '{directory}/{session_kind}'")
    inputs = [_create_input(directory, int(count)) for count in (_WARM_UP_ROW_COUNT, *row_counts)]
    for input_ in inputs:
        input_.fill_caches()
    with Path(directory, f"{session_kind}.jsonl").open("w", buffering=1) as results:
        for column, interface_type in _SESSION_COLUMNS[session_kind].items():
            interfaces = [interface_type(input_, spark) for input_ in inputs]
            for case in CASES:
                if call := _get_call(case, interface_type, session_kind):
                    _, *times = (_format_time(call, interface) for interface in interfaces)
                    print(json.dumps([case.label, column, " / ".join(times)]), file=results)
    if spark:
        spark.stop()


if __name__ == "__main__":
    _measure_session(*sys.argv[1:])
