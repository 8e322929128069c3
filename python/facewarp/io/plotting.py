"""Creating Matplotlib figures, and rendering them to bytes."""

import io
import warnings
from typing import TYPE_CHECKING

from ..errors import InputTypeError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_GAP = 0.04  # of a panel's size


def create_panels(
    ax: Axes | None, size: tuple[float, float], rows: int = 1, columns: int = 1
) -> tuple[Figure, list[list[Axes]]]:
    """Create a grid of axes inside `ax`, or in a new figure whose `size` is (width, height) in inches.

    Returns
    -------
    figure : Figure
    panels : list of list of Axes
        Indexed by row, then column.

    Raises
    ------
    InputTypeError
        If `ax` is neither Matplotlib axes nor None.
    """
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    if ax is None:
        figure = Figure(size, layout="constrained")
        return figure, figure.subplots(rows, columns, squeeze=False).tolist()
    if not isinstance(ax, Axes):
        raise InputTypeError(f"ax must be Matplotlib axes, got {type(ax).__name__}")
    panels = [[ax]]
    if rows * columns > 1:
        ax.set_axis_off()
        width, height = (1 - _GAP) / columns, (1 - _GAP) / rows
        corners = [[(x / columns, y / rows) for x in range(columns)] for y in reversed(range(rows))]
        panels = [[ax.inset_axes((*corner, width, height)) for corner in row] for row in corners]
    return ax.figure.figure, panels  # the second step leaves a subfigure


def render_png(figure: Figure) -> bytes:
    """Return `figure` as the bytes of a PNG file."""
    return render_figure(figure, "png")


def render_figure(figure: Figure, format: str) -> bytes:
    """Return `figure` as the bytes of a file in one of Matplotlib's formats."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that no installed font has
        figure.savefig(buffer, format=format)
    return buffer.getvalue()
