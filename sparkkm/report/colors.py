"""The colors of the figures and the report's tables."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from sparkkm.core.kernels.arrays import Floats

DARK = "#1c2330"
BLUE = "#21609e"
ORANGE = "#d9682f"
OUTLIER_GRAY = "#9aa1ad"

# tab10 without its gray, which is reserved for outliers, and three more colors.
_PALETTE = np.array(
    [to_hex(colormaps["tab10"](index)) for index in (0, 1, 2, 3, 4, 5, 6, 8, 9)]
    + ["#1b2a6b", "#f2c400", "#006d5b"]
)
# The greedy choice of colors takes quadratic time.
_MAX_GREEDY_CLUSTERS = 5000
# RGB, light enough for dark text. They are reached at an effect size of 2.
_POSITIVE_EFFECT_COLOR = (0.95, 0.55, 0.25)
_NEGATIVE_EFFECT_COLOR = (0.35, 0.6, 0.88)


def choose_cluster_colors(centers: Floats) -> list[str]:
    """Return a hex color for each of the 2-D `centers`.

    If there are more centers than colors, each takes the color whose nearest use is farthest away.
    """
    if len(centers) <= len(_PALETTE) or len(centers) > _MAX_GREEDY_CLUSTERS:
        return list(_PALETTE[np.arange(len(centers)) % len(_PALETTE)])
    distances_to_color = np.full((len(centers), len(_PALETTE)), np.inf)
    color_indices = []
    for cluster, center in enumerate(centers):
        color = int(distances_to_color[cluster].argmax())
        color_indices.append(color)
        distances = np.hypot(*(centers - center).T)
        distances_to_color[:, color] = np.minimum(distances_to_color[:, color], distances)
    return list(_PALETTE[color_indices])


def compute_effect_color(effect_size: float) -> str:
    """Return a hex background color: blue if `effect_size` is negative, white at 0, else orange."""
    full_color = _POSITIVE_EFFECT_COLOR if effect_size > 0 else _NEGATIVE_EFFECT_COLOR
    saturation = min(abs(effect_size) / 2, 1)
    # `to_hex` would take most of the time of a large profile.
    return (
        "#" + bytes(round(255 * (1 + (channel - 1) * saturation)) for channel in full_color).hex()
    )
