"""A rule is a conjunction of conditions on input columns that approximates one cluster.

Conditions read *column values*: a number, seconds since 1970, the index of a category or level,
`UNSEEN` for a category that the fit lacked, or NaN for a missing value. Each element of a vector
counts as a column.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import TypeAlias

import numpy as np

from sparkkm.core.kernels.arrays import Bools, Floats

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
# The years 1 to 9999, with a margin for any time zone.
_MIN_SECONDS = -62_135_510_400
_MAX_SECONDS = 253_402_214_400


@dataclass(frozen=True)
class RangeCondition:
    """True where `lower` <= value < `upper`, in the column at `column_index`."""

    column_index: int
    lower: float = -np.inf
    upper: float = np.inf
    includes_missing: bool = False

    def match_values(self, values: Floats) -> Bools:
        """Return a mask of the column `values` that satisfy the condition."""
        is_match = values >= self.lower
        if self.upper < np.inf:
            is_match &= values < self.upper
        return is_match | np.isnan(values) if self.includes_missing else is_match


@dataclass(frozen=True)
class CategoryCondition:
    """True where the column at `column_index` has one of `codes`, which may include `UNSEEN`."""

    column_index: int
    codes: frozenset[int]
    includes_missing: bool = False

    def match_values(self, values: Floats) -> Bools:
        """Return a mask of the column `values` that satisfy the condition."""
        is_match = np.isin(values, list(self.codes))
        return is_match | np.isnan(values) if self.includes_missing else is_match


def convert_to_instant(seconds: float) -> datetime:
    """Return the column value `seconds` as a UTC time, clipped to the range of `datetime`."""
    return _EPOCH + timedelta(seconds=min(max(seconds, _MIN_SECONDS), _MAX_SECONDS))


Condition: TypeAlias = RangeCondition | CategoryCondition
# At most one condition for each column. The empty rule is true of every row.
Rule: TypeAlias = tuple[Condition, ...]
