"""The keys by which ids are compared: one key for all the ways to write an id's value."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparkkm.core.arrow_compat import has_true
from sparkkm.core.data.arrow import select_column
from sparkkm.core.preprocessing.times import parse_time_zone
from sparkkm.etl.readers.text.time_parser import parse_times
from sparkkm.etl.rows import create_empty_batch
from sparkkm.etl.value_text import (
    concatenate_texts,
    decode_values,
    format_scientific,
    split_numbers,
)

_ANY_NUMBER = r"^[+-]?\d+(\.\d+)?([eE][+-]?\d{1,2})?$"
# How a program prints an integer or a double. Between two text columns, 007 and 12e3 are codes.
_PRINTED_NUMBER = r"^-?(0|[1-9]\d*)(\.0+)?$|^-?[1-9](\.\d+[eE]\+?|[eE]\+)\d{1,2}$"
_CANONICAL_INTEGER = r"^(0|-?[1-9]\d*)$"
# Keys are matched in this many parts, since a hash table takes several times their memory.
BUCKET_COUNT = 16


def get_id_type(schema: pa.Schema, path: Sequence[str]) -> pa.DataType:
    """Return the decoded type of the column or struct field of `schema` at `path`."""
    empty_batch = create_empty_batch(pa.schema([schema.field(path[0])]))
    return decode_values(select_column(empty_batch, path)).type


def select_key_kind(id_types: Sequence[pa.DataType]) -> str:
    """Return how ids of `id_types` are compared: as "integer", "time", "number" or "text"."""
    if all(pa.types.is_integer(id_type) and id_type != pa.uint64() for id_type in id_types):
        return "integer"
    if any(pa.types.is_date(id_type) or pa.types.is_timestamp(id_type) for id_type in id_types):
        return "time"
    predicates = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    is_numeric = any(is_type(id_type) for id_type in id_types for is_type in predicates)
    return "number" if is_numeric else "text"


def build_text_keys(texts: pa.Array, key_kind: str, time_zone: str) -> pa.Array:
    """Return the string keys of the id `texts`, for any `key_kind` but "integer"."""
    if key_kind == "time":
        return _build_time_keys(texts, time_zone)
    return _build_number_keys(texts, _ANY_NUMBER if key_kind == "number" else _PRINTED_NUMBER)


def add_group_prefix(groups: pa.Array, keys: pa.Array) -> pa.Array:
    """Return `keys` as strings that are equal only within one of `groups`. A null stays null."""
    # The text of each group has the same number of unescaped bars, so this is unambiguous.
    return concatenate_texts(groups, "|", keys.cast(pa.string()))


def _build_time_keys(texts: pa.Array, time_zone: str) -> pa.Array:
    """Return `texts`, with one text for each instant in place of those that are ISO 8601 times."""
    times = parse_times(texts, None)
    seconds = times.compute_epoch_seconds(parse_time_zone(time_zone))
    parts = [pa.array(part).cast(pa.string()) for part in (seconds, times.nanoseconds)]
    return pc.if_else(times.is_valid, concatenate_texts(parts[0], "s", parts[1], "ns"), texts)


def _build_number_keys(texts: pa.Array, number_regex: str) -> pa.Array:
    """Return `texts`, with one text for each value in place of those that match `number_regex`."""
    is_replaced = pc.match_substring_regex(texts, number_regex).fill_null(False)
    if has_true(is_replaced):
        is_canonical = pc.match_substring_regex(texts, _CANONICAL_INTEGER).fill_null(False)
        is_replaced = pc.and_not(is_replaced, is_canonical)
    if not has_true(is_replaced):
        return texts
    signs, digits, exponents = split_numbers(pc.filter(texts, is_replaced))
    digit_counts = pc.binary_length(digits).to_numpy()
    zero_counts = exponents + 1 - digit_counts
    keys = concatenate_texts(signs, digits, pc.binary_repeat("0", zero_counts.clip(0)))
    if (zero_counts < 0).any():
        keys = pc.if_else(zero_counts < 0, format_scientific(signs, digits, exponents), keys)
    keys = pc.if_else(digit_counts == 0, "0", keys)
    return pc.replace_with_mask(texts, is_replaced, keys)


def compute_buckets(keys: pa.ChunkedArray) -> NDArray[np.uint8]:
    """Return a number below `BUCKET_COUNT` for each of `keys`, from the sum of its bytes."""
    byte_sums = [np.empty(0, np.uint8)]
    for chunk in filter(len, keys.chunks):
        if pa.types.is_integer(chunk.type):
            data = chunk.fill_null(0).to_numpy().view(np.uint8)
            starts: NDArray[np.integer] = np.arange(0, len(data), 8)
        else:
            # The suffix gives each text a byte, which `reduceat` needs.
            texts = concatenate_texts(chunk.cast(pa.string()).fill_null(""), " ")
            offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1)
            data = np.frombuffer(texts.buffers()[2], np.uint8, offsets[-1])
            starts = offsets[:-1]
        byte_sums.append(np.add.reduceat(data, starts, dtype=np.uint8))
    return np.concatenate(byte_sums) % BUCKET_COUNT
