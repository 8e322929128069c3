"""The attribute network: a face's pose, gaze, lips and occlusions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from .._typing import FloatArray, ImageArray
from ..imaging.geometry import Point, SimilarityTransform, is_inside, to_complex, to_xy
from ..io.models import load_bundled_network
from .crops import CropSpec, make_color_batch, sigmoid, validate_points
from .eyes import Eye

FACE_CROP = CropSpec(80, 96, pixels_per_unit=28, y_offset=0.18)
MAP_STRIDE = 4
ATTRIBUTE_NAMES = ("mouth_open", "glasses", "sunglasses", "face_covered", "head_covered")

# The decision logit of each attribute. On held-out training faces they give 4, 2, 1, 1 and 2% of false alarms.
_THRESHOLDS = np.array([1, 1, -2, 0.2, -0.5])
# In face units, and fitted to portraits of people who look into the camera.
_EYEBALL_RADIUS = 0.17
_CORNER_SHIFT_X, _CORNER_SHIFT_Y = 0.10, 0.02  # of the midpoint of an eye's corners, per sine of the yaw and the pitch
_PUPIL_HEIGHT = 0.031  # above that midpoint, when looking straight ahead


@dataclass(frozen=True)
class FaceAttributes:
    """A face's pose and attributes. Pairs have the image's left first. Scores run from 0 to 1, and decide at 0.5."""

    pitch: float
    """Degrees that the head is raised."""
    gaze: tuple[float, float]
    """Degrees that the eyes look past the camera: to the image's right, and down."""
    eyes_open: tuple[float, float]
    """A score for each eye. A hidden eye doesn't count as closed."""
    mouth_open: float
    """The score for parted lips, as in a smile that shows the teeth."""
    glasses: float
    """The score for clear glasses."""
    sunglasses: float
    """The score for dark glasses."""
    face_covered: float
    """The score for a mask, a scarf, a hand or any other occlusion but sunglasses."""
    head_covered: float
    """The score for a hat, a hood or a headscarf."""


@dataclass(frozen=True)
class CloseUp(FaceAttributes):
    """A face's attributes and fine landmarks. Points are (x, y) in the upright image."""

    pupils: tuple[Point, Point]
    """The pupil centers."""
    eyelids: tuple[tuple[Point, ...], tuple[Point, ...]]
    """For each eye eight points, clockwise from its left corner."""
    lips: tuple[Point, ...]
    """Eight points on their outer edge, clockwise from the left corner."""
    chin: Point
    """The lowest point of the chin."""
    yaw: float
    """Degrees that the head is turned to the image's right."""
    visible_share: float
    """The fraction of the face, from the brows to the chin, that is unoccluded and inside the image."""
    _visibility_logits: FloatArray = field(repr=False, compare=False)
    _face_logits: FloatArray = field(repr=False, compare=False)
    _transform: SimilarityTransform = field(repr=False, compare=False)
    _shape_hw: tuple[int, int] = field(repr=False, compare=False)

    def visible(self, points: ArrayLike) -> FloatArray:
        """Sample the visibility mask.

        Parameters
        ----------
        points : array-like
            Real (x, y) pairs of shape (..., 2), or complex numbers x + iy of shape (...).

        Returns
        -------
        ndarray of shape (...)
            1 on the unoccluded face, and 0 on occlusions, hair, the background and outside the image.
        """
        points = validate_points(points)
        crop_points = FACE_CROP.to_crop_coordinates(self._transform, points)
        is_valid = is_inside(crop_points, (FACE_CROP.height, FACE_CROP.width)) & is_inside(points, self._shape_hw)
        return sigmoid(FACE_CROP.sample(self._visibility_logits, self._transform, points)) * is_valid

    def sample_occlusion(self, points: ArrayLike) -> FloatArray:
        """Return 1 where the face is occluded or outside the image, and 0 elsewhere. `points` are as for `visible`."""
        points = validate_points(points)
        face_mask = sigmoid(FACE_CROP.sample(self._face_logits, self._transform, points))
        return np.maximum(face_mask - self.visible(points), 0)


def replace_hidden_eyes(eyes: Sequence[Eye], centers: Sequence[complex]) -> list[Eye]:
    """Move each eye that the eye network didn't see to its entry in `centers`, and mark it as open."""
    return [
        eye if eye.is_visible else eye._replace(pupil=center, lids=eye.lids - eye.center + center, openness=1.0)
        for eye, center in zip(eyes, centers, strict=True)
    ]


def predict_attributes(
    crop: ImageArray, transform: SimilarityTransform, eyes: Sequence[Eye], shape_hw: tuple[int, int]
) -> CloseUp:
    """Run the network on a `FACE_CROP` at `transform`, in an upright image of `shape_hw`."""
    left, right = eyes
    outputs = load_bundled_network("closeup").run(make_color_batch(crop))
    offsets, pose, attribute_logits, (visibility_logits, face_logits) = (output[0] for output in outputs)
    chin, *lips = map(to_xy, transform.apply_complex(to_complex(offsets)))
    yaw, pitch = pose.tolist()
    face_mask = sigmoid(face_logits)
    visibility = sigmoid(visibility_logits) * is_inside(FACE_CROP.compute_grid(transform, MAP_STRIDE), shape_hw)
    return CloseUp(
        pupils=(to_xy(left.pupil), to_xy(right.pupil)),
        eyelids=(tuple(map(to_xy, left.lids)), tuple(map(to_xy, right.lids))),
        lips=tuple(lips),
        chin=chin,
        yaw=yaw,
        pitch=pitch,
        gaze=_estimate_gaze(eyes, transform.axis, yaw, pitch),
        eyes_open=(left.openness, right.openness),
        **dict(zip(ATTRIBUTE_NAMES, sigmoid(attribute_logits - _THRESHOLDS).tolist(), strict=True)),
        visible_share=float(np.minimum(visibility, face_mask).sum() / max(face_mask.sum(), 1)),
        _visibility_logits=visibility_logits,
        _face_logits=face_logits,
        _transform=transform,
        _shape_hw=shape_hw,
    )


def _estimate_gaze(eyes: Sequence[Eye], axis: complex, yaw: float, pitch: float) -> tuple[float, float]:
    """Use each pupil's offset from its eyeball's center. With no visible pupil, return the head's direction."""
    offsets = [(eye.pupil - eye.center) / axis for eye in eyes if eye.is_visible and eye.openness > 0.5]
    if not offsets:
        return yaw, -pitch
    shift = complex(_CORNER_SHIFT_X * math.sin(math.radians(yaw)), -_CORNER_SHIFT_Y * math.sin(math.radians(pitch)))
    direction = (sum(offsets) / len(offsets) + 1j * _PUPIL_HEIGHT + shift) / _EYEBALL_RADIUS
    horizontal, vertical = np.degrees(np.arcsin(np.clip([direction.real, direction.imag], -1, 1))).tolist()
    return horizontal, vertical
