"""Eye-aligned images: the ICAO token image, and any other layout of the eyes."""

import numbers
import reprlib
from typing import NamedTuple

import numpy as np

from .._typing import FloatArray, ImageArray
from ..errors import InputError, LimitError
from ..imaging.color import Fill, parse_color
from ..imaging.geometry import ComplexPoints, Point, SimilarityTransform, to_xy
from ..imaging.resample import warp_similarity
from ..io.images import ImageLike, read_image
from .face import Face, unrotate_point, validate_eyes, validate_eyes_in_bounds

MAX_SIDE = 8192
_MIN_SLOPE = 1e-30  # replaces a slope of 0, or one so small that dividing by it overflows

# The crop for warping: rows 86 to 248 and columns 52 to 188 of the token image.
CROP_SIZE_WH, CROP_EYE_MIDPOINT, CROP_EYE_DISTANCE = (136, 162), 67.5 + 58j, 59


class Aligned(NamedTuple):
    """The result of `align`."""

    pixels: ImageArray
    """The image, of shape (height, width) or (height, width, 3)."""
    padded: float
    """The fraction of it that lies outside the photo."""


def token_layout(width: int = 240) -> tuple[tuple[int, int], tuple[Point, Point]]:
    """Return the geometry of the token image, as `align` takes it.

    Parameters
    ----------
    width : int, default 240
        In pixels, from 8 to 8,192.

    Returns
    -------
    size : (int, int)
        The width and height.
    eyes : ((float, float), (float, float))
        The eyes' positions as (x, y).

    Raises
    ------
    InputError
        If `width` is out of range.
    """
    width, _ = _validate_size_wh((width, width))
    if width < 8:
        raise InputError(f"width must be at least 8 pixels, got {width}")
    return (width, round(width / 0.75)), ((0.375 * width, 0.6 * width), (0.625 * width - 1, 0.6 * width))


def align(
    photo: ImageLike, face: Face, size: tuple[int, int], eyes: tuple[Point, Point], fill: Fill = "white"
) -> Aligned:
    """Resample a photo so that a face's eyes lie at given positions. A reduction is low-pass filtered first.

    Parameters
    ----------
    photo : ImageLike
        The photo that the face was found in, not turned.
    face : Face
    size : (int, int)
        The output's width and height, each at most 8,192.
    eyes : ((float, float), (float, float))
        The eyes' positions in the output as (x, y), image-left eye first.
    fill : int, (r, g, b), str or None, default "white"
        The color outside the photo: a gray level, a triple, a name or "#rrggbb". None replicates the photo's border.
        A grayscale photo stays grayscale unless `fill` is chromatic.

    Returns
    -------
    Aligned

    Raises
    ------
    InputError
        If an argument is invalid, or an eye of `face` lies outside the photo.
    """
    image, color, size_wh = read_image(photo), parse_color("fill", fill), _validate_size_wh(size)
    transform = estimate_eye_transform(image.shape, face, eyes)
    result = warp_similarity(image, transform, size_wh)
    if color and result.ndim == 2 and len(set(color)) > 1:
        result = np.dstack([result] * 3)
    first, last = compute_valid_columns(image.shape, transform, size_wh)
    padded_fraction = compute_padded_fraction(first, last, size_wh[0])
    if color and padded_fraction:
        columns = np.arange(size_wh[0])
        result[(columns < first[:, None]) | (columns > last[:, None])] = color if result.ndim == 3 else color[0]
    return Aligned(result, padded_fraction)


def estimate_eye_transform(shape_hw: tuple[int, ...], face: Face, eyes: tuple[Point, Point]) -> SimilarityTransform:
    """Return the transform from an output image with the eyes at `eyes` to the photo as viewed, of `shape_hw`."""
    output_eyes = validate_eyes(eyes)
    validate_eyes_in_bounds(face, shape_hw)
    photo_eyes = validate_eyes([to_xy(unrotate_point(eye, face, shape_hw)) for eye in (face.left_eye, face.right_eye)])
    return SimilarityTransform.from_point_pairs(output_eyes, photo_eyes)


def compute_valid_columns(
    shape_hw: tuple[int, ...], transform: SimilarityTransform, size_wh: tuple[int, int]
) -> tuple[FloatArray, FloatArray]:
    """Return, for each row of the output, the first and the last column that lie inside the photo."""
    (origin, axis), (width, height) = transform, size_wh
    starts = origin + 1j * axis * np.arange(height)
    first, last = np.zeros(height), np.full(height, width - 1.0)
    for start, slope, extent in (starts.real, axis.real, shape_hw[1]), (starts.imag, axis.imag, shape_hw[0]):
        ends = (np.array([[-0.5], [extent - 0.5]]) - start) / (slope if abs(slope) > _MIN_SLOPE else _MIN_SLOPE)
        first, last = np.maximum(first, np.ceil(ends.min(axis=0))), np.minimum(last, np.floor(ends.max(axis=0)))
    return first, last


def compute_padded_fraction(first: FloatArray, last: FloatArray, width: int) -> float:
    """Return the fraction of the output outside the photo, given the result of `compute_valid_columns`."""
    return 1 - float(np.maximum(last - first + 1, 0).mean()) / width


def compute_crop_grid(face: Face, side: int) -> ComplexPoints:
    """Return the positions in the upright image of a `side` × `side` grid over the crop for warping."""
    x, y = ((np.arange(side) + 0.5) * extent / side - 0.5 for extent in CROP_SIZE_WH)
    eye_midpoint = (complex(*face.left_eye) + complex(*face.right_eye)) / 2
    return eye_midpoint + (x + 1j * y[:, None] - CROP_EYE_MIDPOINT) * face.transform.axis / CROP_EYE_DISTANCE


def _validate_size_wh(size_wh: tuple[int, int]) -> tuple[int, int]:
    sides = list(size_wh) if np.iterable(size_wh) else []
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) and side > 0 for side in sides):
        raise InputError(f"a width and a height must be positive integers, got {reprlib.repr(size_wh)}")
    width, height = map(int, sides)
    if max(width, height) > MAX_SIDE:
        raise LimitError(f"a width and a height must be at most {MAX_SIDE} pixels, got {width}×{height}")
    return width, height
