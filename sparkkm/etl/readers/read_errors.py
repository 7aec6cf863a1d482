"""Translating the exceptions of Spark's and Hadoop's readers to InputError."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

from sparkkm.errors import InputError
from sparkkm.etl.storage.path import strip_file_scheme

_CORRUPTION_MESSAGE = re.compile(
    r"not a Parquet file|CANNOT_READ_FILE_FOOTER|Could not read footer|ParquetDecodingException"
    r"|can not read class|[Ff]ailed to (de|un)compress|FAILED_TO_UNCOMPRESS|Malformed ORC"
    r"|Unexpected end of (input |ZLIB input )?stream|not a gzip file|incorrect (header|data) check"
    r"|invalid (block type|stored block|distance|code)|crc error|CRC (check|error)|Checksum error"
    r"|MALFORMED_RECORD|Malformed records|CANNOT_MERGE_SCHEMAS|PARQUET_COLUMN_DATA_TYPE_MISMATCH"
    r"|unexpected end of stream|InvalidProtocolBufferException"
    r"|Illegal type id|Not a valid ORC file|org\.apache\.orc\.FileFormatException"
)
_CORRUPT_FILE_URI = re.compile(
    r"(?:reading file|for file:?|MALFORMED) +(?:\w+\{path=)?(\S+?)[.;,]?\s"
)
_NAME_WITH_COLON = re.compile(r"Relative path in absolute URI: \.?(.*?)(\.crc)?$", re.MULTILINE)


@contextmanager
def translate_read_errors(input_path: str) -> Iterator[None]:
    """Raise InputError in place of a Spark exception that the input at `input_path` caused.

    Spark reads lazily, so a corrupt file can fail any step, and this wraps the whole job.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        java_trace = error.getStackTrace() if hasattr(error, "getStackTrace") else None
        if message := _explain_read_error(f"{error}{java_trace or ''}", input_path):
            raise InputError(message) from None
        raise


def format_damage_message(file_name: str, cause: str) -> str:
    """Return the error message for a file that cannot be decoded."""
    return (
        f"{file_name} is damaged, truncated or in another format ({cause.rstrip('.')}). Replace "
        "it, or exclude it with a glob."
    )


def _explain_read_error(trace: str, input_path: str) -> str | None:
    """Return the cause and the remedy of the exception text `trace`, or None if it is unknown."""
    if name_match := _NAME_WITH_COLON.search(trace):
        return (
            f"Hadoop cannot read '{unquote(name_match[1])}', because it allows no colon in the "
            "name of a file, or of a directory that a glob matches. Rename it."
        )
    if "Illegal file pattern" in trace:
        return f"INPUT {input_path} does not exist, and is not a valid glob."
    if "CONFLICTING_" in trace or "Conflicting directory" in trace:
        return (
            f"The key=value directories of {input_path} are under several roots. Add "
            "--source-option recursiveFileLookup=true to read the files without those columns."
        )
    if not (corruption := _CORRUPTION_MESSAGE.search(trace)):
        return None
    if re.search("SCHEMAS|MISMATCH", corruption[0]):
        return f"The files of {input_path} give one column different types. Use one schema."
    uri_match = _CORRUPT_FILE_URI.search(trace)
    file = strip_file_scheme(unquote(uri_match[1])) if uri_match else f"A file of {input_path}"
    return format_damage_message(file, corruption[0])
