"""The container that carries tuning parameters to the algorithms.

Each algorithm declares its parameters, with their defaults, in a frozen dataclass beside its code.
They are not part of the public API, and they are not saved with a model.
"""

from dataclasses import dataclass
from typing import TypeVar, cast

Parameters = TypeVar("Parameters")
# One shared instance of each type, since a small fit would spend much of its time on new ones.
_DEFAULTS: dict[type, object] = {}


@dataclass(frozen=True)
class Tuning:
    """Overrides of the algorithms' tuning dataclasses. Tests use them to reach large-input code.

    Attributes:
        overrides: Instances of tuning dataclasses. Of several with one type, the last applies.
        effort: The Param `effort`, by which each search scales its budget and its trial counts.
    """

    overrides: tuple[object, ...] = ()
    effort: float = 1.0

    def get(self, parameters_type: type[Parameters]) -> Parameters:
        """Return the override of `parameters_type`, or an instance with its default values."""
        for override in reversed(self.overrides):
            if isinstance(override, parameters_type):
                return override
        if parameters_type not in _DEFAULTS:
            _DEFAULTS[parameters_type] = parameters_type()
        return cast(Parameters, _DEFAULTS[parameters_type])
