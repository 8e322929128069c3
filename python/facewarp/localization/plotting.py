"""The plot of a face's detection."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from .._typing import ImageArray
from ..imaging.resample import resize_area
from ..io.plotting import create_panels

_MAX_DISPLAY_SIDE = 1600
_BOX_STYLES = {"candidates": ("gold", 0.7), "face": ("red", 1.8)}
_POINT_STYLES = {
    "symmetry line": ("--", "deepskyblue", 0),
    "detected parts": ("o", "cyan", 4),
    "fitted shape": (".", "magenta", 2),
    "eyes and mouth": ("+", "lime", 10),
    "guessed": ("x", "darkorange", 8),
}


def plot_face(
    image: ImageArray,
    boxes: Mapping[str, Sequence[tuple[int, int, int, int]]],
    points: Mapping[str, Sequence[complex]],
    title: str,
    ax: Axes | None = None,
) -> Figure:
    """Draw (x, y, width, height) `boxes` and complex `points` on an image. Both are keyed by legend label."""
    height, width = image.shape[:2]
    reduction = max(1, max(height, width) / _MAX_DISPLAY_SIDE)
    reduced = resize_area(image, (math.ceil(width / reduction), math.ceil(height / reduction)))
    figure, [[axes]] = create_panels(ax, (7, min(max(7 * height / width, 2), 9) + 1))
    axes.imshow(reduced, cmap="gray", vmin=0, vmax=255, extent=(-0.5, width - 0.5, height - 0.5, -0.5))
    axes.set_autoscale_on(False)

    for label, group in boxes.items():
        color, line_width = _BOX_STYLES[label]
        for index, (x, y, w, h) in enumerate(group):
            name = None if index else label
            axes.add_patch(Rectangle((x - 0.5, y - 0.5), w, h, fill=False, color=color, lw=line_width, label=name))
    for label, series in points.items():
        if series:
            style, color, size = _POINT_STYLES[label]
            axes.plot(np.real(series), np.imag(series), style, color=color, ms=size, fillstyle="none", label=label)
    axes.set_title(title)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.06), ncols=4, frameon=False)
    return figure
