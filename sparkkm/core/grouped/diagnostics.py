"""Collects the warnings of each group's fit, and keeps its log records out of the log.

Both apply only to the calling thread, which `warnings.catch_warnings` alone cannot do.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from sparkkm.core.kernels.threads import SharedContext
from sparkkm.progress import log

# The first message of each class of warning.
WarningMessages = dict[type[Warning], str]
_current_messages: ContextVar[WarningMessages | None] = ContextVar("messages", default=None)


class _ContextCategory(type):
    """The metaclass of a category that covers all warnings, but only in `collect_warnings`."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return _current_messages.get() is not None


class _CollectedWarning(Warning, metaclass=_ContextCategory):
    """The category of the filter that lets every warning reach `collect_warnings`."""


@contextmanager
def _install_warning_hook() -> Iterator[None]:
    """Send warnings to the current `collect_warnings`, if any, and filter the logger."""
    show_warning = warnings.showwarning

    def route_warning(message: Warning | str, category: type[Warning], *origin: Any) -> None:
        messages = _current_messages.get()
        if messages is None:
            show_warning(message, category, *origin)
        else:
            messages.setdefault(category, str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always", _CollectedWarning)
        warnings.showwarning = route_warning  # type: ignore[assignment]
        log.addFilter(_is_outside_group_fit)
        try:
            yield
        finally:
            log.removeFilter(_is_outside_group_fit)


warning_hook = SharedContext(_install_warning_hook)


@contextmanager
def collect_warnings() -> Iterator[WarningMessages]:
    """Yield a dict that receives this thread's warnings. It needs an open `warning_hook`."""
    messages: WarningMessages = {}
    token = _current_messages.set(messages)
    try:
        yield messages
    finally:
        _current_messages.reset(token)


def _is_outside_group_fit(record: logging.LogRecord) -> bool:
    return _current_messages.get() is None
