"""Deferred measurement of a detected face, so that the eye and attribute networks run only when they are needed."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._typing import ImageArray
from ..imaging.geometry import Point, rot90_shape, to_xy
from ..imaging.resample import downsample
from ..io.images import ImageLike, read_image
from .attributes import FACE_CROP, CloseUp, predict_attributes, replace_hidden_eyes
from .crops import FacePatch, compute_cache_key, compute_image_digest
from .eyes import Eye, measure_eyes, refine_eyes
from .face import LANDMARK_NAMES, Face, compute_face_box, estimate_face_transform, validate_eyes_in_bounds

_THUMBNAIL_SIDE = 96


class _Results(NamedTuple):
    parts: list[complex]
    guessed: tuple[str, ...]
    refined: bool
    eyes: list[Eye]
    face_crop: ImageArray
    thumbnail: ImageArray


class LazyMeasurements:
    """Implements `face.Measurements`. It holds a copy of the face's region until the eyes are first needed.

    Parameters
    ----------
    image : ndarray
        The photo as viewed.
    rotation : {0, 90, 180, 270}
    parts : sequence of complex
        The left eye, the right eye and the mouth in the upright image.
    is_visible : sequence of bool
        For each part.
    refines_eyes : bool
        Whether the eye network may move the eyes.
    """

    def __init__(
        self, image: ImageArray, rotation: int, parts: Sequence[complex], is_visible: Sequence[bool], refines_eyes: bool
    ) -> None:
        self._parts, self._is_visible, self._refines_eyes = parts, is_visible, refines_eyes
        self._shape_hw = rot90_shape(image.shape, rotation // 90)
        self._initial_transform = estimate_face_transform(*parts)
        self._digest = compute_image_digest(image, self._initial_transform, rotation)
        self._state: FacePatch | _Results = FacePatch.copy_from(image, rotation, self._initial_transform)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": self._get_results()}  # a tenth of the patch's size

    @property
    def left_eye(self) -> Point:
        """See `Face`."""
        return to_xy(self._get_results().parts[0])

    @property
    def right_eye(self) -> Point:
        """See `Face`."""
        return to_xy(self._get_results().parts[1])

    @property
    def refined(self) -> bool:
        """See `Face`."""
        return self._get_results().refined

    @property
    def guessed(self) -> tuple[str, ...]:
        """See `Face`."""
        return self._get_results().guessed

    @property
    def thumbnail(self) -> ImageArray:
        """See `Face`."""
        return self._get_results().thumbnail

    @property
    def pupils(self) -> tuple[Point, Point]:
        """See `Face`."""
        left, right = self._get_results().eyes
        return to_xy(left.pupil), to_xy(right.pupil)

    @property
    def pitch(self) -> float:
        """See `Face`."""
        return self.close_up.pitch

    @functools.cached_property
    def close_up(self) -> CloseUp:
        """The attribute network's result."""
        results = self._get_results()
        transform = estimate_face_transform(*results.parts)
        return predict_attributes(results.face_crop, transform, results.eyes, self._shape_hw)

    def is_valid_for(self, image: ImageArray, face: Face) -> bool:
        """Return whether these are the measurements of `face` in `image`. Either may have been replaced."""
        parts = [complex(*point) for point in (face.left_eye, face.right_eye, face.mouth)]
        digest = compute_image_digest(image, self._initial_transform, face.rotation)
        return digest == self._digest and parts == self._get_results().parts

    def _get_results(self) -> _Results:
        state = self._state  # read once, as another thread may replace it
        if isinstance(state, FacePatch):
            state = self._state = self._measure(state)
        return state

    def _measure(self, patch: FacePatch) -> _Results:
        parts, is_visible, eyes = list(self._parts), list(self._is_visible), None
        if self._refines_eyes:
            parts[:2], is_visible[:2], eyes = refine_eyes(patch, parts, is_visible)
        parts, guessed = clip_parts(parts, is_visible, self._shape_hw)
        transform = estimate_face_transform(*parts)
        eyes = replace_hidden_eyes(eyes or measure_eyes(patch, parts[:2], transform.axis), parts[:2])
        x, y, width, height = compute_face_box(patch.transform @ self._initial_transform, patch.image.shape)
        scale = _THUMBNAIL_SIDE / max(width, height)
        thumbnail_wh = min(math.ceil(scale * width), _THUMBNAIL_SIDE), min(math.ceil(scale * height), _THUMBNAIL_SIDE)
        thumbnail = downsample(patch.image[y : y + height, x : x + width], thumbnail_wh)
        face_crop = np.ascontiguousarray(patch.crop(FACE_CROP, transform))
        return _Results(parts, guessed, all(is_visible[:2]), eyes, face_crop, thumbnail)


def clip_point(point: complex, shape_hw: tuple[int, int]) -> complex:
    """Return the nearest point inside the image."""
    return complex(min(max(point.real, 0), shape_hw[1] - 1), min(max(point.imag, 0), shape_hw[0] - 1))


def clip_parts(
    parts: Sequence[complex], is_visible: Sequence[bool], shape_hw: tuple[int, int]
) -> tuple[list[complex], tuple[str, ...]]:
    """Move the eyes and the mouth into the image. Returns them, and the names of those that are hidden or moved."""
    left, right, mouth = (clip_point(point, shape_hw) for point in parts)
    if abs(right - left) < 2:  # in profile, one eye is behind the other
        x = min(max(left.real, 1), shape_hw[1] - 2)
        left, right = complex(x - 1, left.imag), complex(x + 1, left.imag)
    clipped = [left, right, mouth]
    is_inferred = [not is_visible[index] or clipped[index] != parts[index] for index in range(3)]
    return clipped, tuple(name for index, name in enumerate(LANDMARK_NAMES) if is_inferred[index])


def close_up(photo: ImageLike, face: Face) -> CloseUp:
    """Measure a face's pose, gaze, eyelids, lips and occlusions.

    Parameters
    ----------
    photo : ImageLike
        The photo that the face was found in.
    face : Face
        It caches the result, so a second call runs no network.

    Returns
    -------
    CloseUp

    Raises
    ------
    InputError
        If an eye lies outside the photo.
    """
    image = read_image(photo)
    validate_eyes_in_bounds(face, image.shape)
    if isinstance(face.measurements, LazyMeasurements) and face.measurements.is_valid_for(image, face):
        return face.measurements.close_up

    def measure_face() -> CloseUp:
        patch, transform = FacePatch(image, face.rotation), face.transform
        centers = [complex(*face.left_eye), complex(*face.right_eye)]
        eyes = replace_hidden_eyes(measure_eyes(patch, centers, transform.axis), centers)
        shape_hw = rot90_shape(image.shape, face.rotation // 90)
        return predict_attributes(patch.crop(FACE_CROP, transform), transform, eyes, shape_hw)

    return face.get_cached("close_up", compute_cache_key(image, face), measure_face)
