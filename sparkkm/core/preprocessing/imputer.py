"""Replacement of missing values by constants that the fit learned."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparkkm.core.kernels.arrays import Bools, Floats
from sparkkm.core.preprocessing.json_arrays import decode_floats, encode_array


class ImputationFlags(NamedTuple):
    """Masks over the input rows that record which values were not used as given.

    Attributes:
        imputed_masks: By column index, the rows whose value was imputed.
        unseen_masks: By column index, the rows whose category did not occur in the fit.
    """

    imputed_masks: dict[int, Bools]
    unseen_masks: dict[int, Bools]


@dataclass(frozen=True)
class Imputer:
    """Replaces missing values by one constant for each feature. It has no inverse.

    Attributes:
        is_enabled: Whether handleInvalid is "impute". The Param is stored, so this field is not.
        values: The constant of each feature, before scaling: a mean or a mode. None if the fit
            had no statistics to learn.
    """

    is_enabled: bool = False
    values: Floats | None = None

    @property
    def can_impute(self) -> bool:
        """Whether imputation is enabled and its values have been learned."""
        return self.is_enabled and self.values is not None

    def impute_elements(self, rows: Floats, is_missing: Bools) -> None:
        """Impute `rows` in place where `is_missing`, a mask of the same shape, is true."""
        assert self.values is not None
        np.copyto(rows, self.values, where=is_missing)

    def impute_column(self, rows: Floats, is_missing: Bools, features: slice) -> None:
        """Impute the `features` of one input column in place, in the rows that `is_missing`."""
        assert self.values is not None
        rows[is_missing, features] = self.values[features]

    def to_dict(self) -> dict[str, Any]:
        """Return the imputation values under the JSON key "fills", for a saved model."""
        return {"fills": encode_array(self.values)}

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "Imputer":
        """Return the imputer that `to_dict` stored, disabled. Other keys are ignored."""
        return Imputer(values=decode_floats(stored["fills"]))
