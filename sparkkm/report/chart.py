"""The figure class and the style that all plots share.

Figures are built without pyplot, so they need no display and keep no global state.
"""

import io
import threading
import warnings

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# With more clusters than this, a figure omits their ids.
MAX_LABELED_CLUSTERS = 60
MAX_LABEL_LENGTH = 24
_TITLE_FONT_SIZE = 10.5
_FIGURE_WIDTH_INCHES = 8.6
# `catch_warnings` swaps the filters of the process, which two threads would not restore.
_WARNING_FILTERS_LOCK = threading.Lock()


class Chart(Figure):
    """A matplotlib figure that can render itself as a PNG image."""

    def _repr_png_(self) -> bytes:
        """Let a notebook display the figure even if pyplot was never imported."""
        return render_png(self)


def render_png(figure: Figure) -> bytes:
    """Render `figure` as a PNG image."""
    image = io.BytesIO()
    with _WARNING_FILTERS_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


def create_subplots(
    height_inches: float, column_count: int, width_inches: float = _FIGURE_WIDTH_INCHES
) -> list[Axes]:
    """Create a `Chart` in the report's style, and return its `column_count` subplots."""
    chart = Chart(figsize=(width_inches, height_inches), layout="constrained")
    subplots = [chart.add_subplot(1, column_count, column + 1) for column in range(column_count)]
    for axes in subplots:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    return subplots


def get_or_create_axes(axes: Axes | None, height_inches: float) -> Axes:
    """Return the caller's `axes`, or else the only subplot of a new `Chart`."""
    return create_subplots(height_inches, 1)[0] if axes is None else axes


def get_root_figure(axes: Axes) -> Figure:
    """Return the figure that contains `axes`, which may be in a subfigure."""
    return axes.figure.figure


def set_title(axes: Axes, title: str, color: str | None = None) -> None:
    """Set the left-aligned title of `axes`, by default in the color of the current style."""
    text = axes.set_title(title, loc="left", size=_TITLE_FONT_SIZE, parse_math=False)
    if color:
        text.set_color(color)
