"""The cache of compiled kernels: one immutable file for each kernel and signature.

It replaces Numba's cache, which is keyed by the path and content of one source file, needs write
access even to read, and updates an index file without a lock.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from numba.core import caching, compiler, serialize, sigutils
from numba.core.runtime import rtsys

from sparkkm.core.kernels import cache_directories

FILE_SUFFIX = ".nbc"


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """Loads and saves the compiled overloads of one kernel, through Numba's cache interface."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return Numba's compile result for `signature`, or None if no directory has it."""
        # Compiled code needs only Numba's runtime. `target_context.refresh()` would also import
        # and register everything that compiling needs, which takes about 0.4 s.
        rtsys.initialize(target_context)
        for file in self._iter_files(signature):
            # A file that a power failure truncated is compiled and saved again.
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                payload = pickle.loads(file.read_bytes())
                return compiler.CompileResult._rebuild(target_context, *payload)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        """Write the compile `result` for `signature` atomically, if there is room for it."""
        directory = cache_directories.get_writable_directory()
        if directory is None or result.library.has_dynamic_globals:
            return
        file = directory / self._format_file_name(signature)
        partial_file = file.with_suffix(f".{os.urandom(8).hex()}.partial")
        try:
            partial_file.write_bytes(serialize.dumps(result._reduce()))
            partial_file.replace(file)
        except OSError:
            with suppress(OSError):
                partial_file.unlink()

    @contextmanager
    def lock_overload(self, signature: Any) -> Iterator[None]:
        """Wait while another process compiles `signature`, and make others wait for this one.

        A kernel's callees are locked while it is, so locks follow the call graph, which has no
        cycle. The operating system releases the lock of a process that is killed.
        """
        with ExitStack() as stack:
            if not any(_is_file(file) for file in self._iter_files(signature)):
                self._acquire_lock(signature, stack)
            yield

    def _acquire_lock(self, signature: Any, stack: ExitStack) -> None:
        """Hold the file lock for `signature` until `stack` closes, where locks are supported."""
        directory = cache_directories.get_writable_directory()
        if directory is None or sys.platform == "win32":
            return
        import fcntl

        path = (directory / self._format_file_name(signature)).with_suffix(".lock")
        with suppress(OSError):
            fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)

    def _iter_files(self, signature: Any) -> Iterator[Any]:
        """Return the path that the file for `signature` would have in each cache directory."""
        name = self._format_file_name(signature)
        return (directory / name for directory in cache_directories.iter_cache_directories())

    def _format_file_name(self, signature: Any) -> str:
        """Return the kernel's name followed by a digest of its module and of `signature`."""
        argument_types, _ = sigutils.normalize_signature(signature)
        key = self._function.__module__, [_describe_type(type_) for type_ in argument_types]
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        return f"{self._function.__qualname__}-{digest}{FILE_SUFFIX}"


def _describe_type(numba_type: Any) -> tuple[Any, ...]:
    """Return a key for `numba_type`. Its name alone omits the order of a named tuple's fields."""
    members = [_describe_type(member) for member in getattr(numba_type, "types", ())]
    return numba_type.name, getattr(numba_type, "fields", None), members


def _is_file(file: Path) -> bool:
    """Return whether `file` exists. One in a directory that cannot be searched does not."""
    with suppress(OSError):
        return file.is_file()
    return False
