"""Image resizing and similarity warps. Every `size_wh` is (width, height)."""

import math
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from .._typing import ImageArray
from ..errors import LimitError
from .color import to_gray
from .geometry import SimilarityTransform

_MAX_WARP_SIDE = 2**15 - 2  # cv2.warpAffine addresses pixels with int16
_MIN_HALVING_SCALE = 2.5  # below this reduction, halving the image first would blur it too much
_VARIANCE_AFTER_PYRAMID = 0.44
_MIN_SIGMA = 0.3  # a narrower Gaussian gives neighboring pixels a weight below 1/255


def warp_similarity(
    image: NDArray[Any],
    transform: SimilarityTransform,
    size_wh: tuple[int, int],
    antialias: Literal["gaussian", "supersample"] | None = "gaussian",
) -> NDArray[Any]:
    """Resample an image bilinearly under a similarity transform, replicating its border.

    Parameters
    ----------
    image : ndarray of shape (H, W) or (H, W, C)
    transform : SimilarityTransform
        Maps output pixels to pixels of `image`.
    size_wh : (int, int)
        Output size.
    antialias : {"gaussian", "supersample", None}
        The filter for reductions. "gaussian" blurs by half an output pixel and reads the whole source region.
        "supersample" averages at most 2×2 samples per pixel, so its cost is independent of the source resolution.

    Returns
    -------
    ndarray of shape (height, width) or (height, width, C), with the dtype of `image`

    Raises
    ------
    LimitError
        If the source region has a side of more than 32,766 pixels after filtering.
    """
    if antialias == "supersample" and transform.scale > 2:
        fine_transform = transform @ SimilarityTransform(-0.25 - 0.25j, 0.5)
        return resize_area(warp_similarity(image, fine_transform, (2 * size_wh[0], 2 * size_wh[1]), None), size_wh)
    if antialias == "gaussian":
        image, transform = _apply_low_pass(*_slice_source_region(image, transform, size_wh))
    elif max(image.shape) > _MAX_WARP_SIDE:
        image, transform = _slice_source_region(image, transform, size_wh)
    if max(image.shape) > _MAX_WARP_SIDE:
        raise LimitError(f"the region to resample must have sides <= {_MAX_WARP_SIDE}, got shape {image.shape[:2]}")
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(image, transform.matrix, size_wh, None, flags, cv2.BORDER_REPLICATE))


def crop_square(image: ImageArray, transform: SimilarityTransform, side: int, span: float) -> ImageArray:
    """Crop a supersampled square of `side` pixels, centered on `transform.origin` and `span` of its units wide."""
    step = transform.axis * span / side
    crop_transform = SimilarityTransform(transform.origin - step * (side - 1) * (0.5 + 0.5j), step)
    return warp_similarity(image, crop_transform, (side, side), "supersample")


def crop_gray_square(image: ImageArray, transform: SimilarityTransform, side: int, span: float) -> ImageArray:
    """Return `crop_square` in grayscale."""
    return to_gray(crop_square(image, transform, side, span))


def resize(image: ImageArray, size_wh: tuple[int, int]) -> ImageArray:
    """Resize by area averaging along an axis that shrinks, and bilinearly along one that grows."""
    reduced_wh = min(size_wh[0], image.shape[1]), min(size_wh[1], image.shape[0])
    return np.asarray(cv2.resize(resize_area(image, reduced_wh), size_wh))


def resize_area(image: ImageArray, size_wh: tuple[int, int]) -> ImageArray:
    """Resize by area averaging. An image that already has `size_wh` is returned without a copy."""
    if image.shape[1::-1] == size_wh:
        return image
    return np.asarray(cv2.resize(image, size_wh, interpolation=cv2.INTER_AREA))


def downsample(image: ImageArray, size_wh: tuple[int, int], max_samples: int = 4) -> ImageArray:
    """Reduce an image, averaging at most `max_samples` (2 or 4) bilinear samples per output pixel and axis."""
    width, height = size_wh
    ratio = image.shape[1] / width
    sample_count = max_samples if ratio > 4.5 else 2 if ratio > 1.3 else 1
    result: ImageArray = np.asarray(cv2.resize(image, (width * sample_count, height * sample_count)))
    while len(result) > height:  # halving has a fast path in OpenCV
        result = resize_area(result, (result.shape[1] // 2, len(result) // 2))
    return result


def downsample_gray(image: ImageArray, size_wh: tuple[int, int]) -> ImageArray:
    """Return `downsample` in grayscale."""
    return to_gray(downsample(image, size_wh))


def _slice_source_region(
    image: NDArray[Any], transform: SimilarityTransform, size_wh: tuple[int, int]
) -> tuple[NDArray[Any], SimilarityTransform]:
    """Return a view of the pixels that the output depends on, and the transform into that view."""
    corners = transform.apply_complex(np.array([0, size_wh[0], 1j * size_wh[1], complex(*size_wh)]))
    margin = 3 * transform.scale + 2
    bounds = []
    for coordinates, extent in (corners.real, image.shape[1]), (corners.imag, image.shape[0]):
        start = int(min(max(coordinates.min() - margin, 0), extent - 1))
        bounds.append((start, max(start + 1, math.ceil(coordinates.max() + margin))))
    (left, right), (top, bottom) = bounds
    return image[top:bottom, left:right], SimilarityTransform(transform.origin - complex(left, top), transform.axis)


def _apply_low_pass(image: NDArray[Any], transform: SimilarityTransform) -> tuple[NDArray[Any], SimilarityTransform]:
    """Blur to a total sigma of half an output pixel, halving the image first for large reductions."""
    origin, axis = transform
    variance = 0.25  # from the pixel's own area and the bilinear warp
    while abs(axis) >= _MIN_HALVING_SCALE and min(image.shape[:2]) >= 2:
        if abs(axis) >= 2 * _MIN_HALVING_SCALE:
            height, width = (side // 2 for side in image.shape[:2])
            image = resize_area(image[: 2 * height, : 2 * width], (width, height))
            origin -= 0.5 + 0.5j
        else:
            image = np.asarray(cv2.pyrDown(image))
            variance = _VARIANCE_AFTER_PYRAMID
        origin, axis = origin / 2, axis / 2
    if (sigma := math.sqrt(max(min(abs(axis), 4) ** 2 / 4 - variance, 0))) > _MIN_SIGMA:
        image = np.asarray(cv2.GaussianBlur(image, (2 * math.ceil(1.7 * sigma) + 1,) * 2, sigma))
    return image, SimilarityTransform(origin, axis)
