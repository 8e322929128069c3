"""`Alignment`: a correspondence between two grids of descriptors, expressed in the pixels of their images."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._typing import Float32Array, ImageArray
from ..errors import InputError
from ..io.images import ImageLike, read_image
from .grid import GridMatch
from .kernels import validate_finite

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ROUNDING_MARGIN = 1e-3  # so that float32 errors don't decide a position that is halfway between two pixels


class Alignment:
    """The dense correspondence from a probe to a reference, as `warp` returns it.

    Points are (x, y) in pixels, with the origin at the center of the top-left pixel. The arrays are computed on first
    access. H and W are the probe's height and width.

    Attributes
    ----------
    probe, reference : ndarray, dtype uint8
        The two images, or the two arrays of descriptors.
    """

    def __init__(
        self, match: GridMatch, probe: ImageArray, reference: ImageArray, coverage_xy: tuple[float, float] = (1, 1)
    ) -> None:
        self.probe = probe
        self.reference = reference
        self._match = match
        self._coverage_xy = coverage_xy  # a grid's extent over its image's; above 1 if the last cell is incomplete

    def __repr__(self) -> str:
        return f"Alignment(energy={self.energy!r}, method={self.method!r})"

    @property
    def method(self) -> str:
        """The name of the warping method."""
        return self._match.params.method

    @property
    def energy(self) -> float:
        """The energy on the grid of descriptors, in units of L1 distance. Coarse to fine, it is the finest level's."""
        return self._match.energy

    @property
    def lower_bounds(self) -> tuple[float, ...]:
        """A lower bound on `energy` after each iteration of "trws" and "ctrws". Empty for the other methods."""
        return tuple(self._match.lower_bounds)

    @property
    def lower_bound(self) -> float | None:
        """The last of `lower_bounds`, or None if the method gives none."""
        return self.lower_bounds[-1] if self.lower_bounds else None

    @cached_property
    def grid_mapping(self) -> NDArray[np.int32]:
        """The solver's labels: the (x, y) on the reference's grid of each cell of the probe's, clipped to that grid."""
        return self._match.mapping.clip(0, np.array(self._match.target.shape[1::-1], np.int32) - 1)

    @cached_property
    def flow(self) -> Float32Array:
        """The (x, y) displacement of each probe pixel, as float32 of the shape (H, W, 2). It is not clipped."""
        match = self._match
        reference_wh = np.array(self.reference.shape[1::-1])
        cell_size = reference_wh * self._coverage_xy / match.target.shape[1::-1]
        # Only the offset from the identity is interpolated, so that the border cells extrapolate correctly.
        offsets = match.flow - compute_identity_flow(match.source.shape, match.target.shape)
        flow = self._upsample(np.asarray(cv2.transform(offsets, np.diag(cell_size))), cv2.INTER_LINEAR)
        flow += compute_identity_flow(self.probe.shape, self.reference.shape)
        return flow

    @cached_property
    def mapping(self) -> NDArray[np.int32]:
        """The nearest reference pixel, (x, y), to each probe pixel's match, as int32 of the shape (H, W, 2)."""
        height, width = self.probe.shape[:2]
        mapping = np.empty((height, width, 2), np.int32)
        for axis, indices in enumerate(np.ogrid[:height, :width][::-1]):
            positions = self.flow[..., axis] + (indices + 0.5 + _ROUNDING_MARGIN).astype(np.float32)
            mapping[..., axis] = np.clip(positions, 0, self.reference.shape[1 - axis] - 1, out=positions)
        return mapping

    @cached_property
    def cost_map(self) -> Float32Array:
        """Each probe pixel's truncated local distance to its match, as float32 of the shape (H, W)."""
        return self._upsample(self._match.compute_local_distances(), cv2.INTER_NEAREST_EXACT)

    @cached_property
    def consistency_mask(self) -> NDArray[np.bool_]:
        """The forward-backward check, as booleans of the shape (H, W).

        A pixel is True if it maps into the reference, and the backward flow returns it to within one grid cell.
        Most occluded and mismatched pixels are False. On a single grid, the first access solves the reversed pair.
        """
        mask = self._match.compute_consistency_mask()
        return self._upsample(mask.view(np.uint8), cv2.INTER_NEAREST_EXACT).view(bool)

    @property
    def warped(self) -> ImageArray:
        """The reference, warped to the probe."""
        return self.apply(self.reference)

    def transfer(self, points: ArrayLike) -> NDArray[np.float64]:
        """Map points from the probe to the reference, by bilinear interpolation of `flow`.

        Parameters
        ----------
        points : array-like of shape (N, 2) or (..., 2)
            (x, y) in the probe, in pixels. A point outside it has the displacement of the nearest border point.

        Returns
        -------
        points : ndarray of the same shape, dtype float64
            (x, y) in the reference.

        Raises
        ------
        InputError
            If `points` has another shape, or is not finite.
        """
        array = validate_finite("points", points).astype(np.float64)
        if array.shape[-1:] != (2,):
            raise InputError(f"points must have shape (N, 2), got {array.shape}")
        last_pixel = np.subtract(self.flow.shape[1::-1], 1)
        clipped = array.clip(0, last_pixel)
        lower = clipped.astype(np.intp)
        upper = np.minimum(lower + 1, last_pixel)
        x_fraction, y_fraction = np.split(clipped - lower, 2, axis=-1)
        top, bottom = (
            (1 - x_fraction) * self.flow[rows, lower[..., 0]] + x_fraction * self.flow[rows, upper[..., 0]]
            for rows in (lower[..., 1], upper[..., 1])
        )
        return array + (1 - y_fraction) * top + y_fraction * bottom

    def apply(self, image: ImageLike) -> NDArray[Any]:
        """Warp an image or a mask from the reference's frame to the probe's, by nearest-neighbor sampling.

        Parameters
        ----------
        image : path, bytes, PIL image or ndarray of shape (H2, W2, ...)
            It covers the reference, at any resolution.

        Returns
        -------
        warped : ndarray of shape (H, W, ...)
            An array keeps its dtype and channels.

        Raises
        ------
        InputError
            If an array is empty, or has fewer than two dimensions.
        """
        array = image if isinstance(image, np.ndarray) else read_image(image)
        if array.ndim < 2 or array.size == 0:
            raise InputError(f"image must have a height and a width, got shape {array.shape}")
        height, width = self.reference.shape[:2]
        if array.shape[:2] != (height, width):
            rows = (2 * np.arange(height) + 1) * array.shape[0] // (2 * height)
            columns = (2 * np.arange(width) + 1) * array.shape[1] // (2 * width)
            array = array[np.ix_(rows, columns)]
        indices = self.mapping[..., 1] * width + self.mapping[..., 0]
        return array.reshape(height * width, *array.shape[2:]).take(indices, axis=0)

    def plot(self, ax: Axes | None = None) -> Figure:
        """Draw the probe, the warped reference, the deformation grid, the similarity map and the reference.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The area in which to draw. The default is a new figure.

        Returns
        -------
        figure : matplotlib.figure.Figure
        """
        from .plotting import plot_alignments

        return plot_alignments([self], ax=ax)

    def _repr_png_(self) -> bytes:
        from ..io.plotting import render_png

        return render_png(self.plot())

    def _upsample(self, values: NDArray[Any], interpolation: int) -> NDArray[Any]:
        """Resize an array from the probe's grid to its pixels."""
        height, width = self.probe.shape[:2]
        covered_wh = round(width * self._coverage_xy[0]), round(height * self._coverage_xy[1])
        return np.ascontiguousarray(cv2.resize(values, covered_wh, interpolation=interpolation)[:height, :width])


def compute_identity_flow(source_shape: tuple[int, ...], target_shape: tuple[int, ...]) -> Float32Array | np.float32:
    """Return the flow that stretches a source over a target: of the shape (H, W, 2), or 0 for equal sizes."""
    if source_shape[:2] == target_shape[:2]:
        return np.float32(0)
    x, y = ((np.arange(source_shape[axis]) + 0.5) * (target_shape[axis] / source_shape[axis] - 1) for axis in (1, 0))
    return np.dstack(np.meshgrid(x.astype(np.float32), y.astype(np.float32), copy=False))
