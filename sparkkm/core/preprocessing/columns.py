"""The definition of an input column, and the conversion of its Arrow values to numbers or codes."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.preprocessing.categories import (
    encode_categories,
    format_category,
    normalize_category,
)
from sparkkm.core.preprocessing.times import (
    convert_to_seconds,
    get_utc_offset,
    localize_seconds,
    parse_time_zone,
)
from sparkkm.core.preprocessing.vectors import to_float_array

# The kinds of column. Their values are stored in saved models.
VECTOR = "vector"
NUMBER = "number"
TIME = "time"
CATEGORY = "category"
# Ordered categories. The feature is the index of the row's level.
ORDINAL = "ordinal"
# How error messages refer to the values of each kind.
KIND_DESCRIPTIONS = {
    NUMBER: "numbers",
    TIME: "times",
    CATEGORY: "categories",
    ORDINAL: "ordered categories",
    VECTOR: "vectors or arrays",
}
# The codes of a category that did not occur in the fit, and of a missing one.
UNSEEN = -1
MISSING = -2


def convert_level_codes(codes: Floats | Ints) -> Floats:
    """Return the `codes` of an ordinal column as numbers, with NaN for `UNSEEN` and `MISSING`."""
    return np.where(codes < 0, np.nan, codes)


@dataclass(frozen=True)
class Column:
    """An input column, with the rules by which its values are read.

    Attributes:
        name: Its name in the input table.
        kind: VECTOR, NUMBER, TIME, CATEGORY or ORDINAL.
        categories: For CATEGORY, the sorted categories that the fit learned.
        is_timezone_naive: Whether its times have no zone, as with dates and TimestampNTZ.
        skip_normalization: Whether categories match only as identical text (exactCategories).
        is_forced_category: Whether it is categorical whatever its type (categoryCols, or levels).
        missing_values: The values that count as missing, as text (missingValues).
        time_zone: For times with a zone, the zone in which a naive value is read. None is UTC.
        levels: For ORDINAL, the categories from lowest to highest.
        matrix_width: If `name` is an index into a matrix, the number of columns in the fit.
    """

    name: str
    kind: str
    categories: tuple[str, ...] = ()
    is_timezone_naive: bool = False
    skip_normalization: bool = False
    is_forced_category: bool = False
    missing_values: tuple[str, ...] = ()
    time_zone: str | None = None
    levels: tuple[str, ...] = ()
    matrix_width: int | None = None

    @property
    def has_codes(self) -> bool:
        """Whether `read_values` returns category codes instead of numbers."""
        return self.kind in (CATEGORY, ORDINAL)

    @cached_property
    def category_to_index(self) -> dict[str, int]:
        """The index of each category or level, by its `get_category_key`."""
        categories = self.categories or self.levels
        return {self.get_category_key(category): index for index, category in enumerate(categories)}

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The numbers that `missing_values` can be read as. Times are seconds since 1970."""
        numbers = []
        for text in self.missing_values:
            with suppress(ValueError), np.errstate(over="ignore"):
                if self.kind == TIME:
                    time = datetime.fromisoformat(text)
                    numbers.append(time.replace(tzinfo=time.tzinfo or timezone.utc).timestamp())
                    numbers.append(self.convert_datetime(time))
                else:
                    numbers += [float(text), float(np.float32(text))]
        return numbers

    def to_nominal(self) -> "Column":
        """Return an ordinal column as a column of unordered categories, and any other unchanged."""
        if self.kind != ORDINAL:
            return self
        return replace(self, kind=CATEGORY, categories=self.levels, levels=())

    def read_values(self, values: pa.Array) -> Floats | Ints:
        """Return `values` as category codes if the column `has_codes`, and otherwise as numbers."""
        return self.read_codes(values) if self.has_codes else self.read_numbers(values)

    def read_codes(self, values: pa.Array) -> Ints:
        """Return the category index of each of `values`, or else `UNSEEN` or `MISSING`."""
        texts, text_indices = encode_categories(values, self.format_category)
        # A null has the index -1, which selects the last code.
        codes = np.array([*map(self.get_category_code, texts), MISSING])
        return codes[text_indices]

    def read_numbers(self, values: pa.Array) -> Floats:
        """Return `values` as float64, with NaN for a missing value.

        Times become seconds since 1970, and ordered categories become their level indices.
        """
        if self.kind == ORDINAL:
            return convert_level_codes(self.read_codes(values))
        if self.kind != TIME:
            return self.mask_missing(to_float_array(values))
        seconds = convert_to_seconds(values)
        is_naive = getattr(values.type, "tz", None) is None
        if is_naive and not self.is_timezone_naive and values.null_count < len(values):
            seconds = localize_seconds(seconds, parse_time_zone(self.time_zone))
        return self.mask_missing(seconds)

    def convert_datetime(self, value: datetime) -> float:
        """Return `value` as seconds since 1970, by the time zone rules of `read_numbers`."""
        if value.tzinfo is not None and not self.is_timezone_naive:
            return value.timestamp()
        seconds = value.replace(tzinfo=timezone.utc).timestamp()
        if self.is_timezone_naive:
            return seconds
        return seconds - get_utc_offset(seconds, parse_time_zone(self.time_zone))

    def mask_missing(self, numbers: Floats) -> Floats:
        """Replace the `missing_numbers` in `numbers` with NaN in place, and return `numbers`."""
        if self.missing_numbers:
            numbers[np.isin(numbers, self.missing_numbers)] = np.nan
        return numbers

    def format_category(self, value: Any) -> str:
        """Return `value` as category text. Times follow the time zone rules of `read_numbers`."""
        if isinstance(value, datetime) and self.is_timezone_naive:
            value = value.replace(tzinfo=None)
        elif isinstance(value, datetime) and value.tzinfo is None and self.time_zone:
            value = value.replace(tzinfo=parse_time_zone(self.time_zone))
        return format_category(value)

    def get_category_key(self, text: str) -> str:
        """Return the lookup key of `text`, which ignores letter case, whitespace and the like.

        With `skip_normalization` it is `text` itself.
        """
        return text if self.skip_normalization else normalize_category(text)

    def get_category_code(self, text: str) -> int:
        """Return the index of `text` among the categories or levels, or `UNSEEN` or `MISSING`."""
        if self.missing_values and self.is_missing(text):
            return MISSING
        return self.category_to_index.get(self.get_category_key(text), UNSEEN)

    def is_missing(self, text: str) -> bool:
        """Return whether the category `text` matches one of `missing_values`."""
        return any(
            self.get_category_key(text) == self.get_category_key(missing_value)
            for missing_value in self.missing_values
        )
