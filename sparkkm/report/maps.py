"""What a map adds to a scatter plot: true proportions, a scale bar and the names of the centers."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.lines import Line2D
from matplotlib.offsetbox import AnchoredOffsetbox, AuxTransformBox, TextArea, VPacker
from matplotlib.patheffects import withStroke
from matplotlib.text import Annotation

from sparkkm.core.distances.scales import EARTH_RADIUS_KM
from sparkkm.core.kernels.arrays import Floats
from sparkkm.report.chart import MAX_LABEL_LENGTH, Chart
from sparkkm.report.colors import DARK
from sparkkm.report.formatting import format_number, truncate_text
from sparkkm.report.plot_data import PlotData
from sparkkm.report.projection import Projection2D

MAP_WIDTH_INCHES = 10.3
_MAP_HEIGHT_RANGE_INCHES = (4.0, 8.6)
_KM_PER_DEGREE = math.radians(EARTH_RADIUS_KM)
# A degree of longitude is drawn at least this fraction of a degree of latitude wide.
_MIN_LONGITUDE_SCALE = 0.2
# If a map spans more degrees of latitude, its scale bar names the latitude at which it is true.
_MAX_UNIFORM_SCALE_DEGREES = 15
# The scale bar is at most this fraction of the extent of the rows.
_MAX_SCALE_BAR_FRACTION = 0.25
# Only the largest clusters are candidates for a name on the map, since more cannot fit.
_MAX_NAMED_CENTERS = 200
# The directions from a center in which its name may stand, in order of preference.
_NAME_DIRECTIONS = np.array(
    [(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1)], float
)


def round_down_to_step(value: float) -> float:
    """Return the greatest of 1, 2 and 5 times a power of ten that is at most `value` (> 0)."""
    power = 10.0 ** math.floor(math.log10(value))
    return next((step * power for step in (5, 2) if step * power <= value), power)


def compute_map_height(projection: Projection2D) -> float:
    """Return the figure height, in inches, at which the rows of `projection` fill a map's width."""
    width, height = np.ptp(projection.rows, axis=0)
    width *= _compute_x_scale(projection)
    natural_height = 0.8 * MAP_WIDTH_INCHES * height / width + 1 if width else np.inf
    return float(np.clip(natural_height, *_MAP_HEIGHT_RANGE_INCHES))


def format_map_axes(axes: Axes, projection: Projection2D) -> None:
    """Give both axes one scale, and draw its bar in the lower left corner."""
    x_scale = _compute_x_scale(projection)
    # Wider limits leave room for names, but a caller's axes may share their limits with others.
    is_own_axes = isinstance(axes.figure, Chart)
    axes.set_aspect(1 / max(x_scale, _MIN_LONGITUDE_SCALE), "datalim" if is_own_axes else "box")
    axes.margins(0.08)
    width, height = np.ptp(projection.rows, axis=0)
    is_geographic = projection.kind == "map"
    if is_geographic:
        axes.xaxis.set_major_formatter(lambda degrees, _: f"{(degrees + 180) % 360 - 180:.8g}")
    unit_length = _KM_PER_DEGREE if is_geographic else 1.0
    extent = max(width, height) * x_scale * unit_length
    if not extent > 0:
        return
    length = round_down_to_step(_MAX_SCALE_BAR_FRACTION * extent)
    label = format_number(length) + (" km" if is_geographic else "")
    if is_geographic and height > _MAX_UNIFORM_SCALE_DEGREES:
        label += f" at latitude {_get_reference_latitude(projection):.0f}°"
    bar_width = length / (unit_length * x_scale)
    bar = AuxTransformBox(axes.transData)
    bar.add_artist(Line2D([0, bar_width], [0, 0], color=DARK, marker="|", markersize=7))
    scale = VPacker(
        children=[TextArea(label, textprops={"size": 9}), bar], align="left", pad=0, sep=3
    )
    axes.add_artist(AnchoredOffsetbox("lower left", child=scale, frameon=False))


def _get_reference_latitude(projection: Projection2D) -> float:
    """Return the latitude at which a geographic map has true proportions."""
    return float(np.median(projection.rows[:, 1]))


def _compute_x_scale(projection: Projection2D) -> float:
    """Return the length of a unit of x, in units of y."""
    if projection.kind != "map":
        return 1.0
    return math.cos(math.radians(_get_reference_latitude(projection)))


def draw_center_names(axes: Axes, data: PlotData, centers: Floats, marker_radius: float) -> None:
    """Write the name of each cluster beside its center, whose marker has a radius in points."""
    largest_first = np.argsort(-data.sizes, kind="stable")[:_MAX_NAMED_CENTERS]
    names = [
        axes.annotate(
            truncate_text(" ".join(data.names[cluster].split()), MAX_LABEL_LENGTH),
            tuple(centers[cluster]),
            (0, 0),
            textcoords="offset pixels",
            ha="center",
            va="center",
            size=min(marker_radius / 2 + 5, 10),
            weight="bold",
            color=DARK,
            path_effects=[withStroke(linewidth=2.5, foreground="white")],
            parse_math=False,
            in_layout=False,
            zorder=5,
        )
        for cluster in largest_first
        if data.names[cluster] and np.isfinite(centers[cluster]).all()
    ]
    if names:
        axes.add_artist(_NameLayout(names, centers, marker_radius))


class _NameLayout(Artist):
    """Moves each name to a free side of its center, or hides it, just before the names are drawn.

    Only then is the size of the axes known. Earlier names take precedence.
    """

    def __init__(self, names: Sequence[Annotation], centers: Floats, marker_radius: float) -> None:
        super().__init__()
        self.set_in_layout(False)
        self._names = names
        self._centers = centers
        self._marker_radius = marker_radius

    def draw(self, renderer: RendererBase) -> None:
        """Set the offset and the visibility of each name. Boxes are (x0, y0, x1, y1) in pixels."""
        assert self.axes is not None
        radius = np.asarray(renderer.points_to_pixels(self._marker_radius))
        markers = self.axes.transData.transform(self._centers)
        occupied = np.hstack([markers - 0.9 * radius, markers + 0.9 * radius])
        lower_limit, upper_limit = self.axes.bbox.get_points()
        for name in self._names:
            name.set_visible(True)
            half_size = np.array(name.get_window_extent(renderer).size) / 2
            offsets = _NAME_DIRECTIONS * (half_size + radius + 1)
            midpoints = self.axes.transData.transform(name.xy) + offsets
            lower = midpoints - half_size
            upper = midpoints + half_size
            overlaps = (lower[:, None] < occupied[:, 2:]) & (upper[:, None] > occupied[:, :2])
            is_inside = ((lower >= lower_limit) & (upper <= upper_limit)).all(axis=1)
            is_free = is_inside & ~overlaps.all(axis=2).any(axis=1)
            side = is_free.argmax()
            name.set_visible(bool(is_free[side]))
            name.set_position(tuple(offsets[side]))
            if is_free[side]:
                occupied = np.vstack([occupied, [*lower[side], *upper[side]]])
