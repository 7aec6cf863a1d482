"""The columns that `key=value` directories give to the files below them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa

from sparkkm.errors import InputError
from sparkkm.etl.readers.listing import FileListing

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
# Only the canonical notation, so that no two directories get one value.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,37}")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


def read_partition_columns(listing: FileListing) -> dict[str, pa.Array]:
    """Return the values of each key, with one for each file of `listing`.

    Raises InputError unless the files are in one tree of directories with the same keys.
    """
    if not any(file.partition_keys for file in listing.files):
        return {}
    listing.check_uniform_partitioning()
    roots = {file.path.uri.rsplit("/", len(file.directory_names) + 1)[0] for file in listing.files}
    if len(roots) > 1:
        raise InputError(
            f"The key=value directories of {listing} are under several roots. Add "
            "--source-option recursiveFileLookup=true to read the files without those columns."
        )
    keys = [_unescape_name(key) for key in listing.files[0].partition_keys]
    if len({key.lower() for key in keys if key}) < len(keys):
        raise InputError(
            f"The key=value directories above {listing.files[0].path} have an empty or a repeated "
            "key. Rename them, or omit those columns with --source-option recursiveFileLookup=true."
        )
    texts_by_file = [
        [name.partition("=")[2] for name in file.directory_names if "=" in name]
        for file in listing.files
    ]
    return dict(zip(keys, map(_parse_values, zip(*texts_by_file, strict=True)), strict=True))


def _parse_values(texts: Sequence[str]) -> pa.Array:
    """Return the escaped `texts` as integers or dates if all are plain ones, and else as text."""
    values = pa.array(
        [None if text == _NULL_VALUE else _unescape_name(text) for text in texts], pa.string()
    )
    distinct_texts = set(texts) - {_NULL_VALUE}
    candidate_types = []
    if distinct_texts and all(map(_INTEGER.fullmatch, distinct_texts)):
        digit_count = max(len(text.lstrip("-")) for text in distinct_texts)
        candidate_types = [pa.int32(), pa.int64(), pa.decimal128(digit_count)]
    elif distinct_texts and all(map(_DATE.fullmatch, distinct_texts)):
        candidate_types = [pa.date32()]
    for data_type in candidate_types:
        with suppress(pa.ArrowInvalid):
            return values.cast(data_type)
    return values


def _unescape_name(text: str) -> str:
    # The default would replace all bytes that are not UTF-8 with one character.
    return unquote(text, errors="backslashreplace")
