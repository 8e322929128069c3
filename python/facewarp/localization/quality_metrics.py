"""Image quality metrics for ID photos. They claim no compliance with any standard."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import cv2
import numpy as np

from .._typing import FloatArray, ImageArray
from .._validation import validate_list
from ..imaging.color import to_gray
from ..imaging.resample import warp_similarity
from ..io.images import ImageLike, read_image
from .alignment import compute_padded_fraction, compute_valid_columns, estimate_eye_transform, token_layout
from .api import locate, locate_all
from .attributes import FaceAttributes
from .face import Face, estimate_face_transform, is_overlapping, to_json_values, unrotate_landmarks
from .measurements import close_up

SECOND_FACE_SIZE_RATIO = 0.5
"""The minimum size of a second face, as a fraction of the main face's."""

# The face at the scale of a 240-pixel token. `_FACE_REGION` is from the brows to the mouth and from cheek to cheek.
_SIZE_WH = (112, 120)
_EYES = ((25.5, 32.0), (85.5, 32.0))
_FACE_REGION, _INNER_REGION = np.s_[8:-8, 8:-8], np.s_[12:-12, 14:-14]
_EYE_ROWS, _EYE_COLUMNS = slice(27, 38), np.r_[12:40, 72:100]
_CHEEK_ROWS = slice(38, 70)
_MIN_EDGE_STRENGTH = 0.1
_BLACK, _WHITE = 12, 250


@dataclass(frozen=True)
class _ImageMetrics:
    """Light and sharpness are measured on the face at a fixed scale, so a threshold serves photos of any size."""

    eye_distance: float
    """In pixels of the photo."""
    roll: float
    yaw: float
    padded: float
    """The fraction of the token image that lies outside the photo."""
    second_face: bool
    """Whether there is another face of at least half the size."""
    exposure: float
    """The face's median gray level, from 0 to 1. Darker skin lowers it too."""
    highlights: float
    """The level that the face's brightest 1% passes, from 0 to 1. It depends less on the skin."""
    eye_whites: float
    """The level of the brightest part of the eyes, from 0 to 1, which tells of the light and not of the skin."""
    too_dark: float
    """The fraction of the face that is black."""
    too_bright: float
    """The fraction of the face that is white."""
    uneven_light: float
    """The difference of the cheeks' levels over their sum: 0 for even light, 1 for one side in darkness."""
    sharpness: float
    """How much stronger the edges are than under a further blur, whatever the contrast. Blur takes it towards 0."""


@dataclass(frozen=True)
class Quality(FaceAttributes, _ImageMetrics):
    """The photo's geometry, lighting and sharpness, and the face's attributes as `close_up` gives them."""

    visible: float
    """The close-up's `visible_share`."""

    def to_dict(self) -> dict[str, Any]:
        """Return every field as JSON values."""
        return to_json_values(self, (field.name for field in fields(self)))


def quality(photo: ImageLike, face: Face | None = None, others: Iterable[Face] | None = None) -> Quality:
    """Measure a face's geometry, lighting, sharpness and attributes.

    Parameters
    ----------
    photo : ImageLike
    face : Face, optional
        A face in `photo`. The default is the main face.
    others : iterable of Face, optional
        The photo's faces, with or without `face`. By default they are detected.

    Returns
    -------
    Quality

    Raises
    ------
    NoFaceError
        If `face` is None and detection finds no face.
    """
    image = read_image(photo)
    if face is None:
        face = locate(image)
    size, eyes = token_layout()
    padded = compute_padded_fraction(
        *compute_valid_columns(image.shape, estimate_eye_transform(image.shape, face, eyes), size), size[0]
    )
    if others is None:
        others = locate_all(image, min_relative_size=SECOND_FACE_SIZE_RATIO)
    transform, *other_transforms = (
        estimate_face_transform(*unrotate_landmarks(item, image.shape))
        for item in (face, *validate_list("others", others, Face))
    )
    aligned = align_for_quality(image, face)
    gray = aligned[_FACE_REGION]
    left, right = (float(np.median(gray[_CHEEK_ROWS, columns])) for columns in (slice(6, 30), slice(-30, -6)))
    attributes = close_up(image, face)
    return Quality(
        eye_distance=face.eye_distance,
        roll=face.roll,
        yaw=face.yaw,
        padded=padded,
        second_face=any(
            other.scale >= SECOND_FACE_SIZE_RATIO * transform.scale and not is_overlapping(other, transform)
            for other in other_transforms
        ),
        exposure=float(np.median(gray)) / 255,
        highlights=measure_highlights(aligned),
        eye_whites=float(np.percentile(aligned[_EYE_ROWS, _EYE_COLUMNS], 98)) / 255,
        too_dark=float(np.mean(gray <= _BLACK)),
        too_bright=float(np.mean(gray >= _WHITE)),
        uneven_light=abs(left - right) / max(left + right, 1),
        sharpness=measure_sharpness(aligned),
        **{field.name: getattr(attributes, field.name) for field in fields(FaceAttributes)},
        visible=attributes.visible_share,
    )


def align_for_quality(image: ImageArray, face: Face) -> FloatArray:
    """Return the grayscale crop on which lighting and sharpness are measured."""
    return to_gray(warp_similarity(image, estimate_eye_transform(image.shape, face, _EYES), _SIZE_WH)).astype(
        np.float32
    )


def measure_highlights(aligned: FloatArray) -> float:
    """Return the 99th percentile of the face's intensity, from 0 to 1."""
    levels = aligned[_FACE_REGION].ravel()
    rank = round(0.99 * (len(levels) - 1))
    return float(np.partition(levels, rank)[rank]) / 255


def measure_sharpness(aligned: FloatArray) -> float:
    """Return the relative loss of edge strength under a further blur, in the direction where it is smallest.

    That direction is the one of any motion blur. Fourth powers let real edges outweigh noise.
    """
    angles = np.arange(4, dtype=np.float32) * np.pi / 4
    directions = np.stack([np.cos(angles) ** 2, np.sin(2 * angles), np.sin(angles) ** 2], axis=1)
    strengths = []
    for sigma in 0.7, 2.0:
        blurred = cv2.GaussianBlur(aligned, (0, 0), sigma)
        hessian = np.stack([cv2.Sobel(blurred, -1, dx, 2 - dx)[_INNER_REGION].ravel() for dx in (2, 1, 0)])
        strengths.append(np.square(np.square(directions @ hessian)).mean(axis=1) ** 0.25)
    # In a face with hardly any edges, the ratio would be that of its noise.
    min_strength = 0.01 + _MIN_EDGE_STRENGTH * float(aligned[_INNER_REGION].std())
    return max(0.0, float((strengths[0] / np.maximum(strengths[1], min_strength)).min()) - 1)
