"""The text of Params in the `repr` of an estimator or a model."""

import reprlib
from collections.abc import Mapping
from typing import Any

_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxlist = _SHORT_REPR.maxdict = 10
_SHORT_REPR.maxstring = 60
_SHORT_REPR.maxother = 200  # a nested estimator


def format_params(values: Mapping[str, Any]) -> str:
    """Return the `values` that are not None as keyword arguments, with long ones abbreviated."""
    return ", ".join(
        f"{name}={_format_value(value)}" for name, value in values.items() if value is not None
    )


def _format_value(value: Any) -> str:
    """Return a short `repr` of `value`. A table or a list of points is given by its shape."""
    if hasattr(value, "shape"):
        return f"<{' x '.join(map(str, value.shape))}>"
    if isinstance(value, list) and value and isinstance(value[0], list):
        return f"<{len(value)} x {len(value[0])}>"
    return _SHORT_REPR.repr(value)
