"""A card's background: measuring how plain and how separable it is, and extending it past the photo's edge."""

import functools
import math
from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from .._typing import FloatArray, ImageArray
from ..imaging.geometry import is_inside
from ..imaging.resample import downsample
from ..localization import Outline
from .framing import Framing

type VisibleEdges = dict[str, Literal["head", "body"] | None]
"""The photo's edges that cross the card, by name, each with the part of the person that it cuts."""

_THUMBNAIL_HEIGHT = 80
_PERSON_DILATION_SIDE = 7  # in thumbnail pixels; it keeps stray hairs out of the background
_MIN_VISIBLE_FRACTION = 0.02  # of the card's area
_NOMINAL_INTENSITY = 100

# Fractions of the card's height.
_MAX_INVISIBLE_STRIP = 0.01
_MAX_INVISIBLE_SHOULDER_STRIP = 0.06  # once it is smoothed
_MIN_CONTACT_LENGTH = 0.02  # a shorter contact between the person and an edge is a stray hair
_COLLAR_HEIGHT = 0.12  # a collar or a hood reaches this far above the chin


class Background:
    """The background of a card.

    Parameters
    ----------
    card : ndarray of shape (H, W, 3), dtype uint8
        The aligned RGB image, which repeats the photo's edge pixels where it lies outside.
    framing : Framing
    segmentation : Outline
    shape_hw : (int, int)
        The shape of the upright photo.

    Attributes
    ----------
    thumbnail : ndarray of shape (80, w, 3), dtype uint8
    inside_mask : ndarray of shape (80, w), dtype bool
        The thumbnail's pixels that lie inside the photo.
    """

    def __init__(self, card: ImageArray, framing: Framing, segmentation: Outline, shape_hw: tuple[int, int]) -> None:
        self._card = card
        height, width = card.shape[:2]
        thumbnail_width = min(max(1, round(_THUMBNAIL_HEIGHT * width / height)), 8 * _THUMBNAIL_HEIGHT)
        self.thumbnail = downsample(card, (thumbnail_width, _THUMBNAIL_HEIGHT))
        x = (np.arange(thumbnail_width) + 0.5) * width / thumbnail_width - 0.5
        y = (np.arange(_THUMBNAIL_HEIGHT) + 0.5) * height / _THUMBNAIL_HEIGHT - 0.5
        points = framing.to_transform((width, height)).apply_complex(x + 1j * y[:, None])
        self._points = points
        self._segmentation = segmentation
        self.inside_mask = is_inside(points, shape_hw)
        kernel = np.ones((_PERSON_DILATION_SIDE, _PERSON_DILATION_SIDE), np.uint8)
        person_mask = cv2.dilate((segmentation.matte(points) > 0.2).view(np.uint8), kernel)
        self._visible_mask = self.inside_mask & (person_mask == 0)

    @property
    def visible_colors(self) -> ImageArray:
        """The colors of the visible part, of shape (N, 3)."""
        return self.thumbnail[self._visible_mask]

    @functools.cached_property
    def matte_uncertainty(self) -> float:
        """`Outline.measure_uncertainty` over the card."""
        return self._segmentation.measure_uncertainty(self._points)

    @functools.cached_property
    def intensity(self) -> float | None:
        """The mean intensity, from 0 to 255. None if too little is visible."""
        return float(self.visible_colors.mean()) if self._visible_mask.mean() >= _MIN_VISIBLE_FRACTION else None

    @functools.cached_property
    def residual(self) -> float | None:
        """The deviation from a quadratic shading, from 0 to 255. None if too little is visible."""
        if self.intensity is None:
            return None
        y, x = (indices.astype(np.float32) / _THUMBNAIL_HEIGHT - 0.5 for indices in np.nonzero(self._visible_mask))
        basis = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=1)
        colors = self.visible_colors
        shading = basis @ np.linalg.lstsq(basis, colors.astype(np.float32), rcond=1e-4)[0]
        broad_residual, peak_residual = np.percentile(np.abs(colors - shading).max(axis=1), [95, 99])
        # A small object counts if its contrast is high, and a step is more visible on a dark background.
        gain = np.clip(_NOMINAL_INTENSITY / max(self.intensity, 1), 1, 2)
        return float(max(broad_residual, peak_residual / 4) * gain)

    @functools.cached_property
    def colors(self) -> FloatArray:
        """The background inpainted over the whole card by normalized convolution, of shape (H, W, 3)."""
        weights = self._visible_mask.astype(np.float32)[..., None]
        weighted = np.dstack([self.thumbnail * weights, weights])
        sums = 1e-7 * (weighted.mean(axis=(0, 1)) + 1e-9)
        for sigma, weight in (1.5, 1), (5, 1e-2), (14, 1e-4):
            sums = sums + weight * cv2.GaussianBlur(weighted, (0, 0), sigma, borderType=cv2.BORDER_CONSTANT)
        return np.asarray(cv2.resize((sums[..., :3] / sums[..., 3:]).astype(np.float32), self._card.shape[1::-1]))

    def extend_into(self, padding_mask: NDArray[np.bool_], matte: FloatArray) -> ImageArray:
        """Return the card with the background continued into `padding_mask`, and feathered at the seam."""
        side = 2 * math.ceil(0.008 * len(padding_mask)) + 1
        dilated_mask = cv2.dilate(padding_mask.view(np.uint8), np.ones((side, side), np.uint8))
        weights = cv2.blur(dilated_mask.astype(np.float32), (side, side)) * np.clip(1 - 2 * matte, 0, 1)
        card = self._card.copy()
        cv2.copyTo(cv2.blur(card, (1, side)), padding_mask.view(np.uint8), card)  # repeated pixels make streaks
        return np.asarray(cv2.blendLinear(cv2.convertScaleAbs(self.colors), card, weights, 1 - weights))


def find_visible_edges(
    framing: Framing, size_wh: tuple[int, int], segmentation: Outline, shape_hw: tuple[int, int]
) -> VisibleEdges:
    """Return the edges of an upright photo of `shape_hw` that cross a card of `size_wh`."""
    width, height = size_wh
    to_card = framing.to_transform(size_wh).inverse
    radius = framing.height * math.hypot(width / height, 1) / 2
    offsets, spacing = np.linspace(-radius, radius, 200, retstep=True)
    x = framing.x + offsets
    y = framing.y + offsets
    edges = {"top": x + 0j, "bottom": x + 1j * (shape_hw[0] - 1), "left": 1j * y, "right": shape_hw[1] - 1 + 1j * y}
    collar_row = to_card.apply_complex(complex(*segmentation.chin)).imag - _COLLAR_HEIGHT * height
    min_count = _MIN_CONTACT_LENGTH * framing.height / spacing
    visible_edges: VisibleEdges = {}
    for edge, points in edges.items():
        points = points[is_inside(points, shape_hw)]
        card_points = to_card.apply_complex(points) + (0.5 + 0.5j)
        side_distances = np.minimum(card_points.real, width - card_points.real) / height
        distances = np.minimum(side_distances, np.minimum(card_points.imag, height - card_points.imag) / height)
        if not (is_visible := distances > _MAX_INVISIBLE_STRIP).any():
            continue
        is_person = is_visible & (segmentation.matte(points) > 0.5)
        if (is_person & (card_points.imag < collar_row)).sum() > min_count:
            visible_edges[edge] = "head"
        elif edge == "bottom":  # whatever the matte says, there is a neck below a head
            visible_edges[edge] = "body"
        else:
            cuts_body = (is_person & (side_distances > _MAX_INVISIBLE_SHOULDER_STRIP)).sum() > min_count
            visible_edges[edge] = "body" if cuts_body else None
    return visible_edges
