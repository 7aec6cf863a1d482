"""The memory that this process may use, on the machine or in its container."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_MEMORY_LIMIT_FILES = (
    "/sys/fs/cgroup/memory.max",
    "/sys/fs/cgroup/memory/memory.limit_in_bytes",
)


def get_total_memory() -> int:
    """Return the bytes of the machine's memory, or the container's limit if that is lower."""
    total_bytes: int = psutil.virtual_memory().total
    for limit_file in _CGROUP_MEMORY_LIMIT_FILES:
        with suppress(OSError, ValueError):
            total_bytes = min(total_bytes, int(Path(limit_file).read_text()))
    return total_bytes


def get_available_memory() -> int:
    """Return how many more bytes this process can allocate without swapping or being killed."""
    unused_limit = get_total_memory() - psutil.Process().memory_info().rss
    return int(min(psutil.virtual_memory().available, unused_limit))
