"""The progress of a job or a fit: its phase, its passes, and the completion of its current step.

The code that does the work only updates a `Progress`. A thread reports it, so that reports
continue during a long call. Without a current `Progress`, the functions here do nothing.
"""

import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import NamedTuple, TextIO, TypeVar

Result = TypeVar("Result")
Batch = TypeVar("Batch", bound=Sized)
# The environment variable whose value 0 turns the progress bar off.
PROGRESS_BAR_VARIABLE = "SPARKKM_PROGRESS_BAR"
# With the polling interval and a slow JVM call, lines are still under 10 seconds apart.
_LOG_INTERVAL_SECONDS = 8.0
_BAR_DELAY_SECONDS = 3.0
_POLL_SECONDS = 0.25
_ERASE_TO_END_OF_LINE = "\x1b[K"

log = logging.getLogger("sparkkm")


class Completion(NamedTuple):
    """How many `unit`s of a step are done. `total_count` is None if it is unknown."""

    done_count: int
    total_count: int | None
    unit: str

    def __str__(self) -> str:
        if not self.total_count:
            return f"{self.done_count:,} {self.unit}"
        percentage = 100 * self.done_count // self.total_count
        return f"{self.done_count:,} of {self.total_count:,} {self.unit} ({percentage}%)"


class Progress:
    """The state of one job or fit. Only its own thread changes it.

    Attributes:
        phase: The name of the current phase.
        pass_number: The number of passes over the rows that this phase has begun.
        probes: Functions that return the completion of an open step, the innermost last.
    """

    def __init__(self, phase: str) -> None:
        self.phase = phase
        self.pass_number = 0
        self.probes: tuple[Callable[[], Completion | None], ...] = ()
        self._phase_start_time = time.monotonic()
        self._seconds_by_phase: dict[str, float] = {}

    @property
    def elapsed_seconds(self) -> float:
        """The time since the current phase began."""
        return time.monotonic() - self._phase_start_time

    def start_phase(self, phase: str) -> None:
        """End the current phase and begin `phase`, unless they are the same."""
        if phase != self.phase:
            self._seconds_by_phase = self.get_phase_seconds()
            self.phase = phase
            self.pass_number = 0
            self._phase_start_time = time.monotonic()

    def get_phase_seconds(self) -> dict[str, float]:
        """Return the total duration of each phase so far."""
        earlier_seconds = self._seconds_by_phase.get(self.phase, 0.0)
        return self._seconds_by_phase | {self.phase: earlier_seconds + self.elapsed_seconds}

    def measure_completion(self) -> Completion | None:
        """Return the completion of the innermost step that knows it."""
        for probe in reversed(self.probes):
            if completion := probe():
                return completion
        return None

    def format_status(self, completion: Completion | None) -> str:
        """Return a line such as "fit: running for 16 s, pass 3, 5 of 8 tasks (62%)"."""
        parts = [f"{self.phase}: running for {self.elapsed_seconds:,.0f} s"]
        if self.pass_number:
            parts.append(f"pass {self.pass_number}")
        if completion:
            parts.append(str(completion))
        return ", ".join(parts)


class WorkCounter:
    """The completion of a step, to which any thread may add."""

    def __init__(self, total_count: int | None, unit: str) -> None:
        self.completion = Completion(0, total_count, unit)
        self._lock = threading.Lock()

    def add_done(self, count: int) -> None:
        """Record that `count` more units are done."""
        with self._lock:
            done_count = self.completion.done_count + count
            self.completion = self.completion._replace(done_count=done_count)

    def count_rows(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield `batches`, and count the rows of each once it has been processed."""
        for batch in batches:
            yield batch
            self.add_done(len(batch))

    def call_task(self, function: Callable[[], Result]) -> Result:
        """Return the result of `function`, and count it as one unit."""
        result = function()
        self.add_done(1)
        return result


_current_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)


def get_current_progress() -> Progress | None:
    """Return the progress of the job or fit that this thread runs, if it is tracked."""
    return _current_progress.get()


def start_phase(phase: str) -> None:
    """Begin `phase`, such as "read" or "fit". The durations of a repeated phase add up."""
    if progress := get_current_progress():
        progress.start_phase(phase)


def start_pass() -> None:
    """Count a pass over the rows."""
    if progress := get_current_progress():
        progress.pass_number += 1


def get_phase_seconds() -> dict[str, float]:
    """Return the duration of each phase so far, rounded for summary.json."""
    progress = get_current_progress()
    durations = progress.get_phase_seconds() if progress else {}
    return {phase: round(seconds, 2) for phase, seconds in durations.items()}


@contextmanager
def register_probe(probe: Callable[[], Completion | None]) -> Iterator[None]:
    """Let the reporting thread call `probe` until the context exits."""
    progress = get_current_progress()
    if progress is None:
        yield
        return
    progress.probes += (probe,)
    try:
        yield
    finally:
        progress.probes = tuple(other for other in progress.probes if other is not probe)


@contextmanager
def count_work(total_count: int | None, unit: str) -> Iterator[WorkCounter]:
    """Yield a counter whose completion is reported until the context exits."""
    counter = WorkCounter(total_count, unit)
    with register_probe(lambda: counter.completion):
        yield counter


@contextmanager
def track_progress(phase: str) -> Iterator[Progress]:
    """Make a new `Progress`, which starts in `phase`, the current one."""
    progress = Progress(phase)
    token = _current_progress.set(progress)
    try:
        yield progress
    finally:
        _current_progress.reset(token)


def is_bar_enabled() -> bool:
    """Whether stderr is a terminal that can show a bar, and the user has not turned that off."""
    if os.environ.get(PROGRESS_BAR_VARIABLE) == "0" or os.environ.get("TERM") == "dumb":
        return False
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # stderr is None, replaced or closed
        return False


@contextmanager
def show_fit_progress() -> Iterator[None]:
    """Report a library call in the log and on a bar, where enabled, unless a job reports it."""
    if get_current_progress():  # checked first, since a task may fit thousands of groups
        yield
        return
    as_log = log.isEnabledFor(logging.INFO)
    as_bar = is_bar_enabled()
    with ExitStack() as cleanup:
        if as_log or as_bar:
            progress = cleanup.enter_context(track_progress("read"))
            cleanup.enter_context(report_progress(progress, as_log, as_bar))
        yield


@contextmanager
def report_progress(progress: Progress, as_log: bool, as_bar: bool) -> Iterator[None]:
    """Report `progress` from a thread until the context exits: in log lines, on a bar, or both."""
    is_stopped = threading.Event()
    start_time = time.monotonic()

    def report_until_stopped() -> None:
        last_log_time = start_time
        while not is_stopped.wait(_POLL_SECONDS):
            now = time.monotonic()
            if as_log and now - last_log_time >= _LOG_INTERVAL_SECONDS:
                last_log_time = now
                log.info("%s", progress.format_status(progress.measure_completion()))
            if as_bar and now - start_time >= _BAR_DELAY_SECONDS:
                _terminal_bar.draw_progress(progress)

    # The copied context gives the thread's log records the job's run id.
    thread = threading.Thread(target=copy_context().run, args=[report_until_stopped], daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_stopped.set()
        thread.join()
        _terminal_bar.release_line(progress)


class _TerminalBar(logging.Filter):
    """The last line of the terminal. Of several concurrent fits, one at a time draws there.

    As a filter of the logger, it erases itself before any handler prints a record.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()  # a signal handler may log
        self._owner: Progress | None = None
        self._visible_stream: TextIO | None = None
        self._last_record_time = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        """Erase the bar, and accept `record`."""
        with self._lock:
            self._last_record_time = time.monotonic()
            self._erase_line()
        return True

    def draw_progress(self, progress: Progress) -> None:
        """Draw `progress`, unless another one has the line or a record is being printed."""
        line = _format_bar(progress)
        with self._lock, suppress(OSError, ValueError):  # the terminal may have closed
            self._owner = self._owner or progress
            is_printing = time.monotonic() - self._last_record_time < _POLL_SECONDS / 10
            if self._owner is progress and not is_printing:
                self._visible_stream = sys.stderr
                sys.stderr.write(f"\r{line}{_ERASE_TO_END_OF_LINE}\r")
                sys.stderr.flush()

    def release_line(self, progress: Progress) -> None:
        """Erase the bar if it shows `progress`, and let another one draw."""
        with self._lock:
            if self._owner is progress:
                self._erase_line()
                self._owner = None

    def _erase_line(self) -> None:
        if stream := self._visible_stream:
            self._visible_stream = None
            with suppress(OSError, ValueError):
                stream.write(f"\r{_ERASE_TO_END_OF_LINE}")
                stream.flush()


def _format_bar(progress: Progress) -> str:
    """Return `progress` as a line that fits the terminal, with a bar if its total is known."""
    from tqdm import tqdm  # executors import this module, and may lack this package

    width = shutil.get_terminal_size().columns - 1
    completion = progress.measure_completion()
    status = progress.format_status(completion)[:width]
    if not (completion and completion.total_count):
        return status
    return tqdm.format_meter(
        completion.done_count,
        completion.total_count,
        progress.elapsed_seconds,
        ncols=width,
        prefix=status,
        ascii=not (sys.stderr.encoding or "").lower().startswith("utf"),
        bar_format="{desc} |{bar}|",
    )


_terminal_bar = _TerminalBar()
log.addFilter(_terminal_bar)
