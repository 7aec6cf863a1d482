"""Per-feature scaling, with an optional logarithm, clipping and feature weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.kernels.encoding import scale_rows
from sparkkm.core.preprocessing.json_arrays import decode_floats, encode_array

# The methods that scaling="auto" reports in `summary.scalings`.
FLAG = "flag"
LOG = "log"
STANDARD = "standard"
# The clip limit of a feature that is scaled by the method FLAG.
FLAG_CLIP_LIMIT = 1
# The stored key of each array of `Scaler`, in the order of the fields.
SCALER_KEYS = ("offsets", "scales", "knees", "clips", "factors")
# An unscaled value below this fraction of its offset is cancellation error, such as -1.7e-18.
_CANCELLATION_TOLERANCE = 2.0**-48


@dataclass(frozen=True)
class Scaler:
    """Applies to each feature, in order: a logarithm, a shift, a division, a clip and a weight.

    Every array has shape (features,).

    Attributes:
        offsets: The value to subtract.
        scales: The divisor.
        log_scales: The s of sign(x) * log1p(|x| / s), or 0 for no logarithm.
        clip_limits: The largest absolute value after the division, or infinity.
        feature_weights: The final multiplier, from featureWeights.
        is_imported: Whether another library fitted it, so that a refit cannot learn it again.
    """

    offsets: Floats
    scales: Floats
    log_scales: Floats
    clip_limits: Floats
    feature_weights: Floats
    is_imported: bool = False

    @staticmethod
    def create_identity(feature_count: int) -> "Scaler":
        """Return a scaler that leaves all `feature_count` features unchanged."""
        return Scaler(
            offsets=np.zeros(feature_count),
            scales=np.ones(feature_count),
            log_scales=np.zeros(feature_count),
            clip_limits=np.full(feature_count, np.inf),
            feature_weights=np.ones(feature_count),
        )

    def to_matrix(self) -> Floats:
        """Return the arrays, in their order, as the rows of a new (5, features) matrix."""
        return np.array(
            [self.offsets, self.scales, self.log_scales, self.clip_limits, self.feature_weights]
        )

    def select_features(self, features: Ints) -> "Scaler":
        """Return the scaler of the features with the indices `features`, in that order."""
        return replace(Scaler(*self.to_matrix()[:, features]), is_imported=self.is_imported)

    def transform(self, rows: Floats) -> Floats:
        """Return a scaled float64 copy of `rows`, of shape (n, features). NaN stays NaN."""
        # The kernel does not compile for a read-only array.
        rows = np.require(rows, np.float64, ["C", "W"])
        return scale_rows(rows, *self._kernel_arguments)

    def inverse_transform(self, points: Floats) -> Floats:
        """Return scaled `points` in their original units. Clipping is not undone."""
        values = points / self.feature_weights * self.scales + self.offsets
        values[np.abs(values) <= _CANCELLATION_TOLERANCE * np.abs(self.offsets)] = 0
        is_log = self.log_scales > 0
        logs = values[:, is_log]
        values[:, is_log] = np.sign(logs) * np.expm1(np.abs(logs)) * self.log_scales[is_log]
        return values

    def get_scaling_methods(self) -> list[str]:
        """Return the method that scaling="auto" chose for each feature: LOG, FLAG or STANDARD."""
        linear_methods = np.where(self.clip_limits == FLAG_CLIP_LIMIT, FLAG, STANDARD)
        methods: list[str] = np.where(self.log_scales > 0, LOG, linear_methods).tolist()
        return methods

    def to_dict(self) -> dict[str, Any]:
        """Return the offsets, scales, log scales, clip limits and weights as JSON lists, by key."""
        return dict(zip(SCALER_KEYS, map(encode_array, self.to_matrix()), strict=True))

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "Scaler | None":
        """Return the scaler that `to_dict` stored, or None if its keys are null."""
        if stored["offsets"] is None:
            return None
        scaler = Scaler(*(decode_floats(stored[key]) for key in SCALER_KEYS))
        return replace(scaler, is_imported=stored["isScalerImported"])

    @cached_property
    def _kernel_arguments(self) -> tuple[Floats, ...]:
        return tuple(np.ascontiguousarray(self.to_matrix(), np.float64))
