"""Effect sizes: how far each cluster's mean of a feature lies from the mean of all rows."""

import numpy as np

from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.tolerances import ROUNDING_TOLERANCE


def compute_effect_sizes(
    cluster_means: Floats,
    overall_means: Floats | float,
    stds: Floats | float,
    tolerance: float = ROUNDING_TOLERANCE,
) -> Floats:
    """Return (`cluster_means` - `overall_means`) / `stds`, with NumPy broadcasting.

    The result is 0 where a mean is NaN, and for a constant feature: one whose standard deviation
    is at most `tolerance` times the magnitude of its overall mean.
    """
    is_varying = stds > tolerance * np.abs(overall_means)
    effect_sizes = (cluster_means - overall_means) / np.where(is_varying, stds, np.inf)
    return np.asarray(np.nan_to_num(effect_sizes))
