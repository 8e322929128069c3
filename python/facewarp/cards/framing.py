"""Choosing the region of a photo that a card shows. Complex points are x + iy in the upright photo."""

import cmath
import itertools
import math
import numbers
from typing import Any, NamedTuple, Self

from ..errors import InputError
from ..imaging.geometry import Point, SimilarityTransform, to_xy
from ..localization import Face, Outline, token_layout
from .formats import Format, Range

# Margins inside an issuer's limits, since the crown and the chin are measured with some error.
_HEAD_MARGIN = 0.03  # of the head's height
_CROWN_MARGIN = 0.015  # of the card's height, as is the next
_EYE_MARGIN = 0.005

_MAX_RESIDUAL_ROLL = 3.0  # in degrees
_MAX_HORIZONTAL_OFFSET = 0.03  # of the card's width
_MAX_CROWN_RATIO = 1.7  # eyes to crown over eyes to chin; taller hair would leave the face too small
# A face's width over the geometric mean of its eye and chin distances: the median of the London Set's training half.
_FACE_WIDTH_RATIO = 1.64


class Framing(NamedTuple):
    """The rectangle that a card shows, in the upright photo.

    Attributes
    ----------
    x, y : float
        The center, in pixels.
    height : float
        In pixels. The width follows from the format.
    tilt : float
        The clockwise rotation, in degrees.
    """

    x: float
    y: float
    height: float
    tilt: float

    @classmethod
    def from_eyes(cls, face: Face, eyes: tuple[Point, Point], size_wh: tuple[int, int]) -> Self:
        """Return the framing that maps the eyes of `face` to the points `eyes` of a card of `size_wh`."""
        transform = SimilarityTransform.from_point_pairs(
            (complex(*eyes[0]), complex(*eyes[1])), (complex(*face.left_eye), complex(*face.right_eye))
        )
        center = transform.apply_complex(_get_center(size_wh))
        return cls(*to_xy(center), transform.scale * size_wh[1], transform.rotation_degrees)

    def to_transform(self, size_wh: tuple[int, int]) -> SimilarityTransform:
        """Return the transform from the pixels of a card of `size_wh` to the upright photo."""
        axis = cmath.rect(self.height / size_wh[1], math.radians(self.tilt))
        return SimilarityTransform(complex(self.x, self.y) - axis * _get_center(size_wh), axis)

    def project_eyes(self, face: Face, size_wh: tuple[int, int]) -> tuple[Point, Point]:
        """Return the positions of the eyes of `face` on a card of `size_wh`."""
        to_card = self.to_transform(size_wh).inverse.apply_complex
        return to_xy(to_card(complex(*face.left_eye))), to_xy(to_card(complex(*face.right_eye)))


class Head(NamedTuple):
    """The midpoint between the eyes, and the distances in pixels from there to the crown and to the chin."""

    eye_midpoint: complex
    crown_distance: float
    chin_distance: float

    @classmethod
    def from_face(cls, face: Face, segmentation: Outline) -> Self:
        """Measure the head along the face's vertical axis."""
        midpoint = (complex(*face.left_eye) + complex(*face.right_eye)) / 2
        direction = face.transform.axis / face.size
        crown_distance = max(((midpoint - complex(*segmentation.crown)) / direction).imag, face.size)
        chin_distance = max(((complex(*segmentation.chin) - midpoint) / direction).imag, face.size)
        return cls(midpoint, min(crown_distance, _MAX_CROWN_RATIO * chin_distance), chin_distance)

    @property
    def height(self) -> float:
        """From chin to crown, in pixels."""
        return self.crown_distance + self.chin_distance


class _Overflow(NamedTuple):
    """How far a framing extends past the photo. It sorts by harm: a background can be extended, but a body cannot."""

    bottom_pixels: int
    side_pixels: int
    crosses_top: bool


def validate_framing(framing: Any) -> Framing:
    """Return `framing` as a `Framing`. Raises `InputError` unless it is four finite numbers with a positive height."""
    match framing:
        case [_, _, numbers.Real() as height, _] if float(height) > 0 and all(map(_is_finite_number, framing)):
            return Framing(*map(float, framing))
    raise InputError(f"framing must be finite (x, y, height, tilt) with a positive height, got {framing!r}")


def compute_framing(format: Format, face: Face, head: Head, shape_hw: tuple[int, int]) -> Framing:
    """Return the format's nominal framing, or else the nearest one within its tolerances that overflows least."""
    if format.head is None:
        return Framing.from_eyes(face, token_layout(format.size[0])[1], format.size)
    nominal_head = format.head
    max_head = max(nominal_head, format.head_range[1] * (1 - _HEAD_MARGIN))
    if format.face_width:
        face_width = _FACE_WIDTH_RATIO * math.sqrt(face.eye_distance * head.chin_distance)
        max_crown_distance = format.eye_range[1] - _EYE_MARGIN - format.crown_range[0] - _CROWN_MARGIN
        max_head = min(max_head, max_crown_distance * head.height / head.crown_distance)
        nominal_head = max_head = _clip(format.face_width * head.height / face_width, format.head_range[0], max_head)
    max_residual_roll = _clip(face.roll, -_MAX_RESIDUAL_ROLL, _MAX_RESIDUAL_ROLL)
    candidates: list[tuple[_Overflow, float, Framing]] = []
    for roll_fraction, zoom_fraction in itertools.product((0, 0.5, 1), (0, 0.25, 0.5, 0.75, 1)):
        height = head.height / (nominal_head + zoom_fraction * (max_head - nominal_head))
        tilt = face.roll - roll_fraction * max_residual_roll
        framing, overflow = _position_framing(format, head, height, tilt, shape_hw)
        if not any(overflow) and not candidates:
            return framing
        candidates.append((overflow, roll_fraction + zoom_fraction, framing))
    return min(candidates)[2]


def _position_framing(
    format: Format, head: Head, height: float, tilt: float, shape_hw: tuple[int, int]
) -> tuple[Framing, _Overflow]:
    """Move a framing of the given height and tilt as far inside the photo as the format allows."""
    axis = cmath.rect(height, math.radians(tilt))
    aspect = format.size[0] / format.size[1]
    min_eye_line, max_eye_line = _compute_eye_line_range(format, head.crown_distance / height)
    half_width = (aspect * abs(axis.real) + abs(axis.imag)) / 2
    half_height = (aspect * abs(axis.imag) + abs(axis.real)) / 2
    min_x, max_x = half_width - 0.5, shape_hw[1] - 0.5 - half_width
    min_y, max_y = half_height - 0.5, shape_hw[0] - 0.5 - half_height

    nominal = head.eye_midpoint + 1j * axis * (0.5 - _clip(format.eye_line, min_eye_line, max_eye_line))
    inside = complex(_clip(nominal.real, *sorted((min_x, max_x))), _clip(nominal.imag, min_y, max_y))
    offset = (inside - head.eye_midpoint) / axis
    offset_x = _clip(offset.real, -_MAX_HORIZONTAL_OFFSET * aspect, _MAX_HORIZONTAL_OFFSET * aspect)
    offset_y = _clip(offset.imag, 0.5 - max_eye_line, 0.5 - min_eye_line)
    x, y = to_xy(head.eye_midpoint + axis * complex(offset_x, offset_y))
    overflow = _Overflow(round(max(y - max_y, 0)), round(max(min_x - x, 0) + max(x - max_x, 0)), y < min_y - 0.5)
    return Framing(x, y, height, tilt), overflow


def _compute_eye_line_range(format: Format, crown_fraction: float) -> Range:
    """Where the rules for the eyes and for the crown conflict, that for the crown prevails."""
    low, high = (crown_fraction + limit for limit in _narrow_range(format.crown_range, _CROWN_MARGIN))
    min_eye_line, max_eye_line = _narrow_range(format.eye_range, _EYE_MARGIN)
    return _clip(min_eye_line, low, high), _clip(max_eye_line, low, high)


def _is_finite_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _narrow_range(limits: Range, margin: float) -> Range:
    margin = min(margin, (limits[1] - limits[0]) / 2)
    return limits[0] + margin, limits[1] - margin


def _clip(value: float, low: float, high: float) -> float:
    """If the limits cross, `high` prevails."""
    return min(max(value, low), high)


def _get_center(size_wh: tuple[int, int]) -> complex:
    return complex(size_wh[0] - 1, size_wh[1] - 1) / 2
