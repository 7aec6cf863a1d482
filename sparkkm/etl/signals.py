"""How a job's own process responds to SIGTERM and SIGINT: it stops, unless its commit has begun."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sparkkm.etl.engines.engine import Engine

log = logging.getLogger("sparkkm")


@dataclass(frozen=True)
class SignalGuard:
    """Installs signal handlers, which `cleanup` restores. See `guard_signals`."""

    cleanup: ExitStack

    def raise_on_signals(self) -> None:
        """Make both signals raise KeyboardInterrupt, so that the job removes its staged files."""
        self._install_handler(signal.default_int_handler)

    def ignore_signals(self, engine: "Engine") -> None:
        """Ignore both signals, so that the table and OUTPUT are committed together.

        Spark's JVM ignores them too: a scheduler may send them to the whole process group, and
        under spark-submit they go to the JVM alone.
        """
        self._install_handler(_log_ignored_signal)
        engine.ignore_signals(self.cleanup)

    def _install_handler(self, handler: Callable[[int, FrameType | None], None]) -> None:
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            previous_handler = signal.signal(signal_number, handler)
            self.cleanup.callback(signal.signal, signal_number, previous_handler)


@contextmanager
def guard_signals() -> Iterator[SignalGuard]:
    """Yield a guard under which both signals raise KeyboardInterrupt. It needs the main thread."""
    with ExitStack() as cleanup:
        guard = SignalGuard(cleanup)
        guard.raise_on_signals()
        yield guard


def _log_ignored_signal(signal_number: int, _frame: FrameType | None) -> None:
    name = signal.Signals(signal_number).name
    log.info("publish: received %s, and will finish publishing first", name)
