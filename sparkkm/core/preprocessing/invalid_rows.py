"""Detection of rows that cannot be clustered, with the column and the reason for each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from sparkkm.core.distances.input_specs import EMPTY_ROW_REASON
from sparkkm.core.kernels.arrays import Bools, Floats, Matrix, is_sparse
from sparkkm.core.preprocessing.columns import MISSING, Column
from sparkkm.core.preprocessing.encoder import Encoder

# A sum of the squares of larger values could overflow.
MAX_ABS_VALUE = 1e100
OUT_OF_RANGE_REASON = f"is infinite or beyond {MAX_ABS_VALUE:g}"
MISSING_NUMBER_REASON = "is null or NaN"
NULL_REASON = "is null"
UNSEEN_REASON = "has a category that the fit never saw"


class InvalidRows(NamedTuple):
    """The rows of a batch that are invalid for one reason.

    Attributes:
        column_indices: The offending columns, as indices into `FeatureSchema.columns`.
        reason: A phrase that follows the column names in an error message.
        mask: Shape (rows,); true for the invalid rows.
    """

    column_indices: tuple[int, ...]
    reason: str
    mask: Bools


def is_within_range(values: Floats) -> bool:
    """Return True only if no value is NaN or beyond `MAX_ABS_VALUE`, by one fast dot product."""
    return float(np.vdot(values, values)) < MAX_ABS_VALUE**2


def find_empty_rows(columns: Sequence[Column], column_values: Floats) -> list[InvalidRows]:
    """Return the rows that are missing in all `columns`, or an empty list if there are none.

    `column_values` has shape (columns, rows), and comes from `Column.read_values`.
    """
    is_empty = np.ones(column_values.shape[1], bool)
    for column, values in zip(columns, column_values, strict=True):
        is_empty &= values == MISSING if column.has_codes else np.isnan(values)
        if not is_empty.any():
            return []
    return [InvalidRows(tuple(range(len(columns))), EMPTY_ROW_REASON, is_empty)]


def group_invalid_values(
    encoder: Encoder, encoded: Matrix, is_invalid: Bools, reason: str
) -> list[InvalidRows]:
    """Return, for each input column, the rows of `encoded` that have an invalid value in it.

    `is_invalid` has the shape of `encoded`, or that of its stored values if it is sparse.
    """
    if not encoder.schema.is_vector:
        return [
            InvalidRows((index,), reason, np.asarray(is_invalid[:, features].any(axis=1)))
            for index, features in enumerate(encoder.feature_slices)
        ]
    mask: Matrix = is_invalid
    if is_sparse(encoded):
        mask = scipy.sparse.csr_array((is_invalid, encoded.indices, encoded.indptr))
    return [InvalidRows((0,), f"has a value that {reason}", mask.sum(axis=1) > 0)]


def deduplicate_invalid_rows(
    invalid_rows: Sequence[InvalidRows], row_count: int
) -> tuple[list[InvalidRows], Bools]:
    """Keep each row in only the first entry of `invalid_rows` that has it.

    Returns:
        The entries that still have rows, and a mask of the rows that are in no entry.
    """
    is_valid = ~np.zeros(row_count, bool)  # faster than np.ones for a single row
    disjoint = []
    for entry in invalid_rows:
        mask = entry.mask & is_valid
        if mask.any():
            disjoint.append(entry._replace(mask=mask))
            is_valid &= ~mask
    return disjoint, is_valid
