"""Compiling kernels in subprocesses: all of them for `sparkkm compile`, or some during a job."""

import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sparkkm.core.kernels import cache_directories
from sparkkm.core.kernels.cache import FILE_SUFFIX
from sparkkm.core.kernels.threads import count_usable_cpus
from sparkkm.errors import SetupError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.launch import build_python_command

log = logging.getLogger("sparkkm")

# Each process needs about 500 MB, and more than this many mostly wait for each other's kernels.
_MAX_PROCESS_COUNT = 4
_PACKAGE_PARENT = Path(__file__).parents[2]


def prepare_kernels() -> Path:
    """Compile every kernel into the package's prepared directory, unless it exists; return it.

    The directory appears by one rename, so an interrupted run leaves no partial one.

    Raises:
        SetupError: If the package is not writable, or compiling fails.
    """
    directory = cache_directories.get_prepared_directory()
    if not isinstance(directory, Path):
        raise SetupError(
            f"sparkkm runs from the archive {_PACKAGE_PARENT}, which cannot be changed. Run "
            "`sparkkm compile` in an installed copy, and build the zip from that."
        )
    if directory.is_dir():
        return directory
    try:
        directory.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as staging_root:
            _compile_portable_kernels(staging_root)
            _publish_kernels(Path(staging_root, directory.name), directory)
    except OSError as error:
        raise SetupError(
            f"Cannot write compiled kernels to {directory.parent}: {error.strerror}. Run "
            "`sparkkm compile` as the user who installed sparkkm."
        ) from None
    return directory


def _compile_portable_kernels(cache_root: str) -> None:
    """Run all warm-up cases, with Numba compiling for the processor family into `cache_root`."""
    environment = {
        cache_directories.EXCLUSIVE_ROOT_VARIABLE: cache_root,
        "NUMBA_CPU_NAME": cache_directories.get_portable_cpu_name(),
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_DISABLE_JIT": "0",
    }
    shard_count = count_usable_cpus(_MAX_PROCESS_COUNT)
    with ExitStack() as cleanup:
        log_file = cleanup.enter_context(tempfile.TemporaryFile("w+"))
        processes = [
            _start_warmup(["shard", str(index), str(shard_count)], environment, log_file, cleanup)
            for index in range(shard_count)
        ]
        for process in processes:
            if process.wait():
                log_file.seek(0)
                last_line = log_file.read().strip().rpartition("\n")[2]
                raise SetupError(f"Compiling exited with code {process.returncode}. {last_line}")


def _publish_kernels(staging_directory: Path, directory: Path) -> None:
    """Move the kernels to `directory`, readable by all, and delete those of other versions."""
    for file in staging_directory.iterdir():
        if file.suffix == FILE_SUFFIX:
            file.chmod(0o644)
        else:
            file.unlink()
    staging_directory.chmod(0o755)
    try:
        staging_directory.rename(directory)
    except OSError:
        if not directory.is_dir():  # otherwise a concurrent run has published the same kernels
            raise
    for other_directory in directory.parent.glob("sparkkm-*"):
        if other_directory != directory:
            shutil.rmtree(other_directory, ignore_errors=True)


def start_compiling_for_job(job: JobConfig, cleanup: ExitStack) -> None:
    """If no kernel is cached, compile the likely ones of a `fit` job until `cleanup` closes.

    The job then finds each kernel in the cache, or waits for it, instead of compiling it again.
    """
    if job.command != "fit" or cache_directories.has_compiled_kernels():
        return
    log.info("compile: no kernels are cached. Run `sparkkm compile` once, so that no job compiles.")
    if cache_directories.get_writable_directory():
        arguments = ["fit", job.algorithm, job.distance or ""]
        _start_warmup(arguments, {}, subprocess.DEVNULL, cleanup)


def _start_warmup(
    arguments: list[str], environment: Mapping[str, str], output: Any, cleanup: ExitStack
) -> "subprocess.Popen[bytes]":
    """Start `sparkkm.core.warmup` from this copy of the package. `cleanup` kills it if it runs."""
    process = subprocess.Popen(
        build_python_command("sparkkm.core.warmup", arguments),
        env=os.environ | dict(environment),
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
    )
    cleanup.callback(process.wait)
    cleanup.callback(process.kill)
    return process
