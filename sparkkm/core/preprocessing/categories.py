"""Formatting and normalization of categories, and checks that a text column is categorical."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import datetime, timezone
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.kernels.arrays import Ints
from sparkkm.core.preprocessing.value_patterns import (
    QUANTITY_PATTERNS,
    TIME_PATTERNS,
    classify_values,
    is_non_null_pattern,
)
from sparkkm.errors import InputError

# Each category is a dense feature, and a column with more categories is usually an id.
MAX_CATEGORY_COUNT = 1000
# 1.0 is the integer 1, but 1.000 may be one thousand.
_INTEGER_WITH_ZERO_FRACTION = re.compile(r"(-?\d+)[.,](0|00|0000+)")
# How Spark casts a large or small double to a string, such as 2.0E7.
_SPARK_SCIENTIFIC_NOTATION = re.compile(r"-?\d\.\d+E-?\d\d?")
# From here on, float32 cannot represent every integer.
_FLOAT32_INTEGER_LIMIT = 2**24


def format_category(value: Any) -> str:
    """Return `value` as category text that does not depend on its type: 1, 1.0 and "1" agree."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating):
        number = float(value) + 0  # turns -0.0 into 0.0
        is_float32 = abs(number) < _FLOAT32_INTEGER_LIMIT and float(np.float32(number)) == number
        return np.format_float_positional(np.float32(number) if is_float32 else number, trim="-")
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(timezone.utc).replace(tzinfo=None)
    return f"{value.normalize():f}" if isinstance(value, Decimal) else str(value)


@lru_cache(maxsize=2**16)
def normalize_category(text: str) -> str:
    """Return a key that is equal for all variants of the category `text`.

    Variants differ in letter case, surrounding whitespace, Unicode normalization form, a final
    period, or the notation of a number (1 and 1.0).
    """
    text = re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", text).strip())
    if _SPARK_SCIENTIFIC_NOTATION.fullmatch(text):
        text = format_category(float(text))
    integer_match = _INTEGER_WITH_ZERO_FRACTION.fullmatch(text)
    return integer_match[1] if integer_match else unicodedata.normalize("NFKC", text.casefold())


def encode_categories(
    values: pa.Array, format_value: Callable[[Any], str] = format_category
) -> tuple[list[str], Ints]:
    """Dictionary-encode `values`.

    Returns:
        The distinct values as text, by `format_value`, and the index of each value into that
        list. The index of null or NaN is -1.
    """
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    if pa.types.is_duration(values.type):  # nanoseconds would be printed in pandas' format
        values = values.cast(pa.duration("us"), safe=False)
    encoded = values.dictionary_encode()
    texts = list(map(format_value, encoded.dictionary.to_pylist()))
    return texts, encoded.indices.fill_null(-1).to_numpy()


def sort_by_weight(weights: Mapping[str, float]) -> list[str]:
    """Return the categories by descending total row weight, with ties in alphabetical order."""
    # The last bits of a sum depend on the row order, so weights are compared as float32.
    max_weight = max(weights.values(), default=0) or 1
    return sorted(weights, key=lambda text: (-np.float32(weights[text] / max_weight), text))


def merge_category_variants(weights: Mapping[str, float]) -> dict[str, float]:
    """Merge the spellings of each category, such as "Lyon" and " lyon", and sum their `weights`.

    `weights` has each text's total row weight. The spelling with the most names the category.
    """
    variants_by_key = defaultdict(list)
    for text in sort_by_weight(weights):
        variants_by_key[normalize_category(text)].append(text)
    return {
        unicodedata.normalize("NFC", variants[0].strip()): sum(weights[text] for text in variants)
        for variants in variants_by_key.values()
    }


def check_category_count(
    column_name: str, weights: Mapping[str, float], skip_normalization: bool
) -> None:
    """Raise InputError if the keys of `weights` are more than `MAX_CATEGORY_COUNT` categories."""
    if len(weights) <= MAX_CATEGORY_COUNT:
        return
    if skip_normalization or len(set(map(normalize_category, weights))) > MAX_CATEGORY_COUNT:
        raise InputError(
            f"The text column '{column_name}' has more than {MAX_CATEGORY_COUNT:,} different "
            "values, too many for categories. If it is an id, leave it out of the features; if it "
            "holds numbers or dates, cast it."
        )


def check_categories_are_nominal(column_name: str, weights: Mapping[str, float]) -> None:
    """Raise InputError if most categories in `weights`, by count or weight, are numbers or dates.

    As categories, 1 would be as far from 2 as from 1000, so the user must request that.
    """
    texts = sort_by_weight(weights)
    stripped_texts = pa.array([text.strip() for text in texts], pa.string())
    patterns = dict(zip(texts, classify_values(stripped_texts), strict=True))
    non_null_texts = [text for text in texts if is_non_null_pattern(patterns[text])]
    non_null_weight = sum(weights[text] for text in non_null_texts)
    for description, rejected_patterns in (
        ("numbers or amounts", QUANTITY_PATTERNS),
        ("dates", TIME_PATTERNS),
    ):
        matches = [text for text in texts if patterns[text] in rejected_patterns]
        matching_weight = sum(weights[text] for text in matches)
        if 2 * matching_weight > non_null_weight or 2 * len(matches) > len(non_null_texts):
            raise InputError(
                f"The text column '{column_name}' holds {description} (for example "
                f"'{matches[0]}'), which would count as unrelated categories. Convert the column, "
                "or if its values are labels, list it in categoryCols (--categories)."
            )
