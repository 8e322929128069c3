"""Figures of alignments."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ..imaging.geometry import make_pixel_grid
from ..io.plotting import create_panels

_TITLES = ("probe", "warped reference", "deformation", "similarity", "reference")
_GRID_LINE_COUNT = 24


class PlottableAlignment(Protocol):
    """The attributes of an `Alignment` that are drawn."""

    @property
    def method(self) -> str:
        """See `Alignment.method`."""

    @property
    def energy(self) -> float:
        """See `Alignment.energy`."""

    @property
    def probe(self) -> NDArray[Any]:
        """See `Alignment.probe`."""

    @property
    def reference(self) -> NDArray[Any]:
        """See `Alignment.reference`."""

    @property
    def warped(self) -> NDArray[Any]:
        """See `Alignment.warped`."""

    @property
    def mapping(self) -> NDArray[Any]:
        """See `Alignment.mapping`."""

    @property
    def cost_map(self) -> NDArray[Any]:
        """See `Alignment.cost_map`."""


def plot_alignments(
    alignments: Sequence[PlottableAlignment], labels: Sequence[str] = (), ax: Axes | None = None
) -> Figure:
    """Return a figure with a row of five panels for each alignment. `labels` are shown literally, never as mathtext."""
    height, width = alignments[0].probe.shape[:2]
    row_height = 2 * min(max(height / width, 0.4), 1.6)
    figure, rows = create_panels(ax, (10, row_height * len(alignments) + 0.35), len(alignments), len(_TITLES))
    # One color range makes the rows' similarity maps comparable.
    min_cost = min(alignment.cost_map.min() for alignment in alignments)
    max_cost = max(alignment.cost_map.max() for alignment in alignments)
    for index, (panels, alignment) in enumerate(zip(rows, alignments, strict=True)):
        _draw_image(panels[0], alignment.probe)
        _draw_image(panels[1], alignment.warped)
        _draw_deformation_grid(panels[2], alignment)
        panels[3].imshow(alignment.cost_map, cmap="turbo_r", vmin=min_cost, vmax=max_cost)
        _draw_image(panels[4], alignment.reference)
        label = labels[index] if labels else f"{alignment.method}, energy {alignment.energy:,.0f}"
        panels[0].set_ylabel(label, parse_math=False)
        for panel, title in zip(panels, _TITLES, strict=True):
            panel.set(xticks=[], yticks=[], title="" if index else title)
    return figure


def _draw_image(panel: Axes, image: NDArray[np.uint8]) -> None:
    """Draw a grayscale or RGB image, or the first channel of an array of descriptors."""
    if image.shape[2:] in ((), (3,)):
        panel.imshow(image, cmap="gray", vmin=0, vmax=255)
    else:
        panel.imshow(image[..., 0], cmap="gray")


def _draw_deformation_grid(panel: Axes, alignment: PlottableAlignment) -> None:
    """Draw the probe's grid in the reference's frame, from blue for no displacement to red for 1/4 of its size."""
    shape_hw = alignment.mapping.shape[:2]
    height, width = alignment.reference.shape[:2]
    indices = np.ix_(*(np.linspace(0, side - 1, min(side, _GRID_LINE_COUNT)).round().astype(int) for side in shape_hw))
    vertices = alignment.mapping[indices]
    identity_positions = (make_pixel_grid(shape_hw)[indices] + 0.5) / shape_hw[::-1]
    displacements = np.linalg.norm((vertices + 0.5) / (width, height) - identity_positions, axis=-1)
    for start, end in (np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:]):
        segments = np.stack([vertices[start], vertices[end]], axis=2).reshape(-1, 2, 2)
        colors = (displacements[start] + displacements[end]).ravel() / 2
        panel.add_collection(LineCollection(list(segments), array=colors, cmap="turbo", clim=(-0.02, 0.25), lw=0.8))
    panel.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), aspect="equal")
