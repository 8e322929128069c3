"""The figure that explains a match."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from .._typing import FloatArray, ImageArray
from ..io.plotting import create_panels
from .config import MAX_SCORE
from .explanation import Explanation
from .preprocessing import ALIGNED_SIDE, GRID_SIDE, Mask

_COLORMAP = colormaps["RdBu"]
_POSITIVE_COLOR, _NEGATIVE_COLOR = _COLORMAP(0.9), _COLORMAP(0.1)
_HIDDEN_STYLE = {"facecolor": (0.5, 0.5, 0.5, 0.6), "edgecolor": "black", "hatch": "///", "linewidth": 0}
_MAX_CONTRIBUTION = 0.07  # the end of the color scale. It is fixed, so that a non-mated pair looks pale
_TITLES = ("probe", "its contributions", "reference's contributions", "reference", "")


class PlotRow(NamedTuple):
    """The data of one row of `plot_explanations`."""

    explanation: Explanation
    caption: str
    score: float
    threshold: float


def plot_explanations(rows: Sequence[PlotRow], ax: Axes | None = None) -> Figure:
    """Draw one row per match: each face with its regions' contributions, and the score against its threshold."""
    figure, panel_rows = create_panels(ax, (10, 2.1 * len(rows) + 0.75), len(rows), len(_TITLES))
    for index, (panels, row) in enumerate(zip(panel_rows, rows, strict=True)):
        explanation = row.explanation
        for panel, title in zip(panels, _TITLES, strict=True):
            panel.set(xticks=[], yticks=[])
            panel.set_title("" if index else title, size="medium")
        _draw_face(panels[0], panels[1], explanation.image, explanation.contributions, explanation.hidden)
        reference = explanation.reference_image, explanation.reference_contributions, explanation.reference_hidden
        _draw_face(panels[3], panels[2], *reference)
        _draw_score(panels[-1], row)
    handles = [
        Patch(color=_POSITIVE_COLOR, label="raises the similarity"),
        Patch(color=_NEGATIVE_COLOR, label="lowers it"),
        Patch(label="hidden: not counted", **_HIDDEN_STYLE),  # type: ignore[arg-type]
    ]
    is_partial = any(row.explanation.is_partial for row in rows)
    note = "The maps show only the built-in network's part. The score includes the embedder." if is_partial else None
    anchor = panel_rows[-1][1]
    legend = anchor.legend(
        handles=handles, title=note, loc="upper center", bbox_to_anchor=(1, 0), ncols=3, frameon=False
    )
    legend.set_in_layout(False)  # it is wider than its panel
    anchor.set_xlabel("\n" * (1 + is_partial))
    return figure


def _draw_face(
    image_panel: Axes, map_panel: Axes, image: ImageArray | None, contributions: FloatArray | None, hidden: Mask | None
) -> None:
    if image is None or contributions is None or hidden is None:
        for panel in image_panel, map_panel:
            panel.text(0.5, 0.5, "a stored template\nhas no image", ha="center", va="center", color="gray")
            panel.set_box_aspect(1)
        return
    image_panel.imshow(image)
    cell_side = ALIGNED_SIDE // GRID_SIDE
    tint = _COLORMAP(0.5 + 0.45 * (contributions / _MAX_CONTRIBUTION).clip(-1, 1))[..., :3]
    gray = cv2.normalize(image.mean(2), None, 0.45, 1, cv2.NORM_MINMAX)
    map_panel.imshow((tint.repeat(cell_side, 0).repeat(cell_side, 1) * gray[..., None]).clip(0, 1))
    for y, x in cell_side * np.argwhere(hidden) - 0.5:
        map_panel.add_patch(Rectangle((x, y), cell_side, cell_side, **_HIDDEN_STYLE))  # type: ignore[arg-type]


def _draw_score(panel: Axes, row: PlotRow) -> None:
    score, threshold = row.score, row.threshold
    low, high = min(score - 0.5, 0), max(MAX_SCORE, threshold) + 0.3
    text = f"{row.caption}\nscore {score:.1f}{' or more' if score >= MAX_SCORE else ''}"
    panel.barh(0, score - low, 0.5, low, color=_POSITIVE_COLOR if score >= threshold else _NEGATIVE_COLOR)
    panel.vlines(threshold, -0.4, 0.4, "black")
    panel.text(threshold, -0.5, f"threshold {threshold:.1f}", ha="center", va="top", size="small")
    panel.text((low + high) / 2, 0.6, text, ha="center", parse_math=False)
    panel.text((low + high) / 2, -1.2, f"cosine {row.explanation.similarity:.2f}", ha="center", size="small")
    panel.set(xlim=(low, high), ylim=(-1.3, 2))
    panel.set_axis_off()
