"""Naming the file in the errors that PyArrow raises while it reads one."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from sparkkm.errors import InputError
from sparkkm.etl.engines.engine import ArrowFile
from sparkkm.etl.readers.read_errors import format_damage_message


@contextmanager
def translate_file_errors(file: ArrowFile) -> Iterator[None]:
    """Name `file` in an error in reading it. That is an InputError unless a retry may succeed."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(
            f"{file.name} cannot be opened ({os.strerror(error.errno or errno.ENOENT)}). Restore "
            "access to it, or exclude it with a glob."
        ) from None
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        # PyArrow raises OSError for a decoding error too, but with no error code.
        if getattr(error, "errno", None) or "AWS Error" in str(error):
            raise OSError(f"Reading {file.name} failed: {error}") from error
        raise create_damage_error(file, str(error).strip().partition("\n")[0]) from None


def create_damage_error(file: ArrowFile, cause: str) -> InputError:
    """Return the error for a `file` that cannot be decoded."""
    return InputError(format_damage_message(file.name, cause))
