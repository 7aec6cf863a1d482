"""Conversion between optional NumPy arrays and the JSON lists of a saved model."""

from typing import Any

import numpy as np


def encode_array(array: Any) -> list[Any] | None:
    """Return `array` as a list, or None for None. JSON has no infinity, so it becomes null."""
    if array is None:
        return None
    return [None if value == np.inf else value for value in array.tolist()]


def decode_floats(values: list[float | None] | None) -> Any:
    """Return `values` as a float64 array in which null is infinity, or None for None."""
    if values is None:
        return None
    return np.array([np.inf if value is None else value for value in values], np.float64)


def decode_indices(values: list[int] | None) -> Any:
    """Return `values` as an int64 array, or None for None."""
    return None if values is None else np.array(values, np.int64)
