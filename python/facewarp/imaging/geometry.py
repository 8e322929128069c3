"""Planar geometry in pixel coordinates: x points right, y points down, and pixel centers are at integers.

Functions that are typed `complex` or `ComplexPoints` represent the point (x, y) as x + iy.
"""

import cmath
import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._typing import FloatArray

type Point = tuple[float, float]
type ComplexPoints = NDArray[np.complex128]


class SimilarityTransform(NamedTuple):
    """A rotation, uniform scaling and translation: z maps to ``origin + axis * z``.

    ``a @ b`` is the composition that applies `b` first. A face's transform maps face coordinates, whose unit is the
    frontal eye distance, to image pixels. A crop's transform maps crop pixels to source pixels.

    Attributes
    ----------
    origin : complex
        The image of the point (0, 0).
    axis : complex
        The image of the vector (1, 0). Its modulus is the scale and its phase the rotation.
    """

    origin: complex
    axis: complex

    @classmethod
    def from_point_pairs(cls, source: tuple[complex, complex], target: tuple[complex, complex]) -> Self:
        """Return the transform that maps two distinct `source` points to the two `target` points."""
        axis = (target[1] - target[0]) / (source[1] - source[0])
        return cls(target[0] - axis * source[0], axis)

    @property
    def scale(self) -> float:
        """Output units per input unit."""
        return abs(self.axis)

    @property
    def rotation_degrees(self) -> float:
        """The rotation, from -180 to 180. It is clockwise on screen."""
        return math.degrees(cmath.phase(self.axis))

    @property
    def matrix(self) -> FloatArray:
        """The affine matrix, of shape (2, 3), that multiplies the column (x, y, 1)."""
        origin, axis = self
        return np.array([[axis.real, -axis.imag, origin.real], [axis.imag, axis.real, origin.imag]])

    @property
    def inverse(self) -> SimilarityTransform:
        """The inverse transform."""
        return SimilarityTransform(-self.origin / self.axis, 1 / self.axis)

    def apply(self, points: ArrayLike) -> FloatArray:
        """Transform points.

        Parameters
        ----------
        points : array-like of shape (..., 2)
            Coordinates as (x, y).

        Returns
        -------
        ndarray of shape (..., 2), dtype float64
        """
        return to_xy_array(self.apply_complex(to_complex(points)))

    def apply_complex(self, points: Any) -> Any:
        """Transform a complex point or an array of complex points."""
        return self.origin + self.axis * points

    def __matmul__(self, other: SimilarityTransform) -> SimilarityTransform:
        return SimilarityTransform(self.apply_complex(other.origin), self.axis * other.axis)


def to_complex(points: ArrayLike) -> ComplexPoints:
    """Convert (x, y) points of shape (..., 2) to complex points of shape (...)."""
    return np.ascontiguousarray(points, np.float64).view(np.complex128)[..., 0]


def to_xy_array(points: ComplexPoints) -> FloatArray:
    """Convert complex points of shape (...) to (x, y) points of shape (..., 2)."""
    return np.stack([points.real, points.imag], axis=-1)


def to_xy(point: complex) -> Point:
    """Convert a complex point to a pair of Python floats."""
    return float(point.real), float(point.imag)


def rot90_point(point: complex, shape_hw: tuple[int, ...], quarter_turns: int) -> complex:
    """Map a point of an image of shape `shape_hw` to its position in ``np.rot90(image, quarter_turns)``."""
    height, width = shape_hw[:2]
    for _ in range(quarter_turns % 4):
        point, width, height = complex(point.imag, width - 1 - point.real), height, width
    return point


def rot90_shape(shape_hw: tuple[int, ...], quarter_turns: int) -> tuple[int, int]:
    """Return the (height, width) of ``np.rot90(image, quarter_turns)`` for an image of shape `shape_hw`."""
    height, width = shape_hw[:2]
    return (width, height) if quarter_turns % 2 else (height, width)


def is_inside(points: ArrayLike, shape_hw: tuple[int, ...]) -> NDArray[np.bool_]:
    """Test which complex `points` lie within the pixel area of an image of shape `shape_hw`."""
    points = np.asarray(points)
    height, width = shape_hw[:2]
    return (np.abs(points.real - (width - 1) / 2) <= width / 2) & (np.abs(points.imag - (height - 1) / 2) <= height / 2)


def make_pixel_grid(shape_hw: tuple[int, ...]) -> NDArray[np.intp]:
    """Return an array of shape (H, W, 2) that holds each pixel's (x, y)."""
    return np.moveaxis(np.indices(shape_hw[:2])[::-1], 0, -1)
