"""Edge refinement of a coarse matte, and compositing with foreground color estimation.

Both use the compositing equation ``image = alpha * foreground + (1 - alpha) * background``, with the two colors
estimated as local means of nearly opaque and nearly transparent pixels. Only pixels on the edge are computed.
"""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from .._typing import Float32Array, FloatArray, ImageArray

_MEAN_COLOR_UNIT = 16  # pixels per face unit at which the local means are computed
_MEAN_COLOR_SIGMAS = (0.08, 1), (0.3, 1e-2)  # in face units, each with its weight
_PURITY_EXPONENT = 8  # a pixel counts toward a local mean with its alpha, or its transparency, to this power
_MIN_EDGE_ALPHA = 0.03  # nearer to 0 or 1, alpha is rounded
_EDGE_CONTRAST = 25  # the contrast in gray levels at which the colors and the coarse matte have equal weight
_STEEPNESS = 1.3  # so that colors near either mean are wholly person or background


def refine_matte(coarse: Float32Array, image: ImageArray, unit: float) -> Float32Array:
    """Move a coarse matte's edge onto the image's.

    Each edge pixel's color is projected on the line from the local background color to the local foreground color.
    That estimate of alpha replaces the coarse one to the extent that the two colors differ.

    Parameters
    ----------
    coarse : ndarray of shape (H, W)
        Alpha from 0 to 1.
    image : ndarray of shape (H, W) or (H, W, 3), dtype uint8
    unit : float
        Pixels per face unit.

    Returns
    -------
    ndarray of shape (H, W), dtype float32
    """
    indices, colors, foreground, background = _estimate_edge_colors(coarse, image, unit)
    alpha = coarse.ravel()[indices]
    difference = foreground - background
    contrast = np.einsum("nc,nc->n", difference, difference)
    projection = np.einsum("nc,nc->n", colors - (foreground + background) / 2, difference) / (contrast + 1)
    weight = contrast / (contrast + colors.shape[1] * _EDGE_CONTRAST**2)
    weight *= (np.minimum(alpha, 1 - alpha) / _MIN_EDGE_ALPHA - 1).clip(0, 1)
    matte = coarse.round()
    matte.ravel()[indices] = alpha + weight * ((0.5 + _STEEPNESS * projection).clip(0, 1) - alpha)
    return matte


def composite_over_color(image: ImageArray, matte: FloatArray, color: tuple[int, ...], unit: float) -> ImageArray:
    """Replace the background, and remove its color from the edge by blur fusion (Forte and Pitié, 2021).

    Parameters
    ----------
    image : ndarray of shape (H, W, 3), dtype uint8
    matte : ndarray of shape (H, W)
        Alpha from 0 to 1.
    color : (int, int, int)
        The new background.
    unit : float
        Pixels per face unit.

    Returns
    -------
    ndarray of shape (H, W, 3), dtype uint8
        Opaque pixels are unchanged.
    """
    indices, colors, foreground, background = _estimate_edge_colors(matte, image, unit)
    alpha = matte.ravel()[indices, None]
    foreground += alpha * (colors - alpha * foreground - (1 - alpha) * background)
    result = np.tile(np.array(color, np.uint8), (*matte.shape, 1))
    cv2.copyTo(image, (matte > 0.5).view(np.uint8), result)
    edge_colors = alpha * foreground.clip(0, 255) + (1 - alpha) * np.array(color, np.float32)
    result.reshape(-1, 3)[indices] = edge_colors.round()
    return result


def _estimate_edge_colors(
    matte: FloatArray, image: ImageArray, unit: float
) -> tuple[NDArray[np.intp], NDArray[Any], Float32Array, Float32Array]:
    """Return the edge pixels' flat indices, and their own, foreground and background colors, each of shape (N, C)."""
    height, width = matte.shape
    indices = np.flatnonzero((matte > _MIN_EDGE_ALPHA) & (matte < 1 - _MIN_EDGE_ALPHA))
    factor = max(1, unit / _MEAN_COLOR_UNIT)
    size_wh = math.ceil(width / factor), math.ceil(height / factor)
    small_image, small_matte = np.atleast_3d(cv2.resize(image, size_wh)), cv2.resize(matte, size_wh)
    layers = np.dstack([small_image, np.ones_like(small_matte)])
    rows, columns = np.divmod(indices, width)
    cells = rows * size_wh[1] // height * size_wh[0] + columns * size_wh[0] // width
    means = []
    for purity in small_matte, 1 - small_matte:
        weighted = layers * (purity**_PURITY_EXPONENT + np.float32(1e-6))[..., None]
        sums = sum(
            weight * cv2.GaussianBlur(weighted, (0, 0), max(sigma * unit / factor, 0.5))
            for sigma, weight in _MEAN_COLOR_SIGMAS
        )
        cell_sums = np.reshape(sums, (-1, layers.shape[2]))
        means.append((cell_sums[:, :-1] / cell_sums[:, -1:])[cells])
    return indices, image.reshape(height * width, -1)[indices], means[0], means[1]
