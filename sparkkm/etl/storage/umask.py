"""A umask for the local files of one job. `os.umask` would affect all threads of the process."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_job_umask: ContextVar[int | None] = ContextVar("umask", default=None)


@contextmanager
def override_umask(umask: int | None) -> Iterator[None]:
    """Apply `umask` to what this thread creates through this module. None is the process's."""
    token = _job_umask.set(umask)
    try:
        yield
    finally:
        _job_umask.reset(token)


def create_directories(path: Path) -> None:
    """Create the directory `path` and its parents, unless they exist."""
    umask = _job_umask.get()
    if umask is None:
        path.mkdir(parents=True, exist_ok=True)
    elif not path.is_dir():
        create_directories(path.parent)
        path.mkdir(0o777 & ~umask, exist_ok=True)
        _add_permissions(path, 0o777 & ~umask)


def write_file(path: Path, content: bytes) -> None:
    """Create or replace the file `path` with `content`."""
    umask = _job_umask.get()
    if umask is not None and not path.exists():
        path.touch(0o666 & ~umask)
        _add_permissions(path, 0o666 & ~umask)
    path.write_bytes(content)


def _add_permissions(path: Path, permissions: int) -> None:
    """Give `path` those of `permissions` that the process's umask has removed."""
    mode = path.stat().st_mode
    if permissions & ~mode:
        path.chmod(mode | permissions)
