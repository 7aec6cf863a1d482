"""The directories that hold compiled kernels.

A directory's name identifies the kernels' source, the compiler and the processor, and nothing
else. So it stays valid when the package is moved, zipped or installed under another path.

The *prepared* directory is inside the package. `sparkkm compile` fills it with code for a whole
processor family, and jobs only read it. Kernels that it lacks go to a *runtime* directory.
"""

import hashlib
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core.registry import cpu_target

from sparkkm.core import tolerances

PREPARED_ROOT_NAME = "_prepared"
# `sparkkm compile` sets this environment variable, so that no other cache is read or written.
EXCLUSIVE_ROOT_VARIABLE = "SPARKKM_COMPILE_ROOT"

_KERNELS_PACKAGE = __name__.rpartition(".")[0]
_DECORATOR_MODULE = f"{_KERNELS_PACKAGE}.compiled"
# LLVM's names for what the x86-64-v3 microarchitecture level adds to x86-64.
_X86_64_V3_FEATURES = (
    *("cx16", "sahf", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2"),
    *("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"),
)


def read_kernel_sources() -> dict[str, bytes]:
    """Return the source, by module name, of every module that compiled code can depend on.

    Those are the decorators' module, the modules that import it, and the shared tolerances.
    """
    core_package = tolerances.__name__.rpartition(".")[0]
    sources = _read_package_sources(core_package, resources.files(core_package))
    return {
        name: source
        for name, source in sources.items()
        if name in (_DECORATOR_MODULE, tolerances.__name__) or _DECORATOR_MODULE.encode() in source
    }


def _read_package_sources(package_name: str, directory: Any) -> dict[str, bytes]:
    """Return the source of each module under `directory`, which may be inside a zip."""
    sources = {}
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name):
        name = f"{package_name}.{entry.name.removesuffix('.py')}"
        if entry.name.endswith(".py"):
            sources[name] = entry.read_bytes()
        elif entry.is_dir() and entry.name not in ("__pycache__", PREPARED_ROOT_NAME):
            sources |= _read_package_sources(name, entry)
    return sources


def compute_source_digest() -> str:
    """Return a digest of the kernels' source and of the versions of Python, Numba and llvmlite."""
    versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
    digest = hashlib.sha256(repr(versions).encode())
    for source in read_kernel_sources().values():
        digest.update(source)
    return digest.hexdigest()


@cache
def _get_source_digest() -> str:
    """Return `compute_source_digest()`, which reads every module of the core, once per process."""
    return compute_source_digest()


def get_portable_cpu_name() -> str:
    """Return LLVM's name for this machine's processor family, the target of prepared kernels."""
    with suppress(RuntimeError):  # LLVM cannot list the features on some platforms
        features = llvmlite.binding.get_host_cpu_features()
        if all(features.get(name) for name in _X86_64_V3_FEATURES):
            return "x86-64-v3"
    return "generic"


def _format_directory_name(cpu_name: str, cpu_features: str) -> str:
    """Return the directory name for the current source, compiled for the given LLVM target."""
    key = _get_source_digest(), llvmlite.binding.get_process_triple(), cpu_name, cpu_features
    return f"sparkkm-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"


@cache
def get_prepared_directory() -> Any:
    """Return the prepared directory as a Traversable. It may be in a zip, or not exist."""
    name = _format_directory_name(get_portable_cpu_name(), "")
    return resources.files(_KERNELS_PACKAGE) / PREPARED_ROOT_NAME / name


@cache
def _get_runtime_directory_name() -> str:
    """Return the name for code that this process compiles, by default for its exact processor."""
    _, cpu_name, cpu_features = cpu_target.target_context.codegen().magic_tuple()
    return _format_directory_name(cpu_name, cpu_features)


def _iter_runtime_directories() -> Iterator[Path]:
    """Yield the runtime directories in order of preference. They may not exist, or be read-only."""
    if exclusive_root := os.environ.get(EXCLUSIVE_ROOT_VARIABLE):
        yield Path(exclusive_root, _get_runtime_directory_name())
        return
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    roots = [
        os.environ.get("NUMBA_CACHE_DIR", ""),
        str(Path(__file__).parent / "__pycache__"),
        # Without a home directory, "~" is not expanded.
        f"{user_cache}/numba" if Path(user_cache).is_absolute() else "",
    ]
    for root in filter(None, roots):
        yield Path(root, _get_runtime_directory_name())


def _iter_fallback_directories() -> Iterator[Path]:
    """Yield runtime directories for a process that has no writable home, as on YARN.

    They are under the temporary directory and then under Spark's scratch directory. Other users
    can write there, and loading a kernel executes it, so each has a parent of this user's own.
    """
    roots = [os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0]]
    with suppress(OSError):
        roots.insert(0, tempfile.gettempdir())
    for root in filter(None, roots):
        if private_directory := _create_private_directory(Path(root)):
            yield private_directory / _get_runtime_directory_name()


def _create_private_directory(root: Path) -> Path | None:
    """Return a directory under `root` that only this user can write, or None if there is none."""
    if not hasattr(os, "getuid"):
        return None
    directory = root / f"sparkkm-kernels-{os.getuid()}"
    with suppress(OSError):
        directory.mkdir(mode=0o700, exist_ok=True)
        status = directory.lstat()
        is_private = status.st_uid == os.getuid() and not status.st_mode & 0o077
        if is_private and stat.S_ISDIR(status.st_mode):
            return directory
    return None


@cache
def get_writable_directory() -> Path | None:
    """Create and return the first runtime directory that is writable, or None if none is."""
    for directories in (_iter_runtime_directories(), _iter_fallback_directories()):
        for directory in directories:
            with suppress(OSError):
                directory.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=directory).close()
                return directory
    return None


def iter_cache_directories() -> Iterator[Any]:
    """Yield every directory that may hold compiled kernels, starting with the prepared one.

    A directory is created only after the existing ones, so a prepared install writes nothing.
    """
    yield get_prepared_directory()
    runtime_directories = list(_iter_runtime_directories())
    yield from runtime_directories
    writable_directory = get_writable_directory()
    if writable_directory and writable_directory not in runtime_directories:
        yield writable_directory


def has_compiled_kernels() -> bool:
    """Return whether any cache directory holds a file for the current source."""
    for directory in iter_cache_directories():
        with suppress(OSError):
            if directory.is_dir() and any(directory.iterdir()):
                return True
    return False
