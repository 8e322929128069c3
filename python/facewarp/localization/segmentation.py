"""Person segmentation: a soft matte of the head, hair and shoulders, and the crown that it implies."""

from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.typing import ArrayLike

from .._typing import FloatArray, ImageArray
from ..imaging.geometry import Point, SimilarityTransform, is_inside, rot90_shape, to_xy
from ..imaging.resample import warp_similarity
from ..io.external_models import ExternalModel
from ..io.images import ImageLike, read_image, read_rgb
from ..io.models import load_bundled_network
from .crops import CropSpec, compute_cache_key, sigmoid, validate_points
from .external_matte import MatteModel, compute_portrait_region, load_matte_model, predict_alpha
from .face import Face, validate_eyes, validate_eyes_in_bounds
from .matting import refine_matte
from .measurements import close_up

PERSON_CROP = CropSpec(192, 224, pixels_per_unit=24, y_offset=0.5)
_EXTERNAL_CROP = CropSpec(768, 896, pixels_per_unit=96, y_offset=0.5)  # the same region, at a card's resolution

_CROWN_WIDTH = 0.3  # in face units: anything narrower is a stray lock of hair
_HEAD_HALF_WIDTH = 1.0  # in face units
_MIN_CROWN_RATIO = 0.9  # above the eyes, over the distance from the eyes to the chin, where the photo doesn't show it
_LOGIT_GAIN = 1.5  # before refinement: the network's alpha is partly a probability, which would render as a halo
_MAX_EXTERNAL_ALPHA = 0.999


@dataclass(frozen=True)
class Outline:
    """A person's segmentation. Points are (x, y) in the upright image."""

    crown: Point
    """The top of the head with its hair or hat, straight above the eyes. It is an estimate if `is_cut_off`."""
    chin: Point
    is_cut_off: bool
    """Whether the hair runs out of the photo's top."""
    _logits: FloatArray = field(repr=False, compare=False)
    _crop: CropSpec = field(repr=False, compare=False)
    _transform: SimilarityTransform = field(repr=False, compare=False)
    _eyes: tuple[complex, complex] = field(repr=False, compare=False)
    _shape_hw: tuple[int, int] = field(repr=False, compare=False)

    def matte(self, points: ArrayLike) -> FloatArray:
        """Sample the matte.

        Parameters
        ----------
        points : array-like
            Real (x, y) pairs of shape (..., 2), or complex numbers x + iy of shape (...).

        Returns
        -------
        ndarray of shape (...)
            1 on the head, hair and shoulders, and 0 on the background and outside the image.
        """
        points = validate_points(points)
        return sigmoid(self._crop.sample(self._logits, self._transform, points)) * is_inside(points, self._shape_hw)

    def aligned_matte(self, aligned: ImageArray, eyes: tuple[Point, Point]) -> FloatArray:
        """Compute the matte of an aligned image, refined along that image's edges.

        Parameters
        ----------
        aligned : ndarray of shape (H, W) or (H, W, 3)
            The pixels that `align` returned.
        eyes : ((float, float), (float, float))
            The `eyes` that `align` was given.

        Returns
        -------
        ndarray of shape (H, W)
            From 0 to 1. Where `align` padded the image, the matte continues as at the photo's border.
        """
        aligned = read_image(aligned)
        (left, right), (height, width) = validate_eyes(eyes), aligned.shape[:2]
        step = (self._eyes[1] - self._eyes[0]) / (right - left)
        first, second = (
            self._crop.to_crop_coordinates(self._transform, self._eyes[0] + step * (z - left)) for z in (0, 1)
        )
        is_bundled = self._crop == PERSON_CROP
        alpha = sigmoid(_LOGIT_GAIN * self._logits if is_bundled else self._logits)
        coarse = warp_similarity(alpha, SimilarityTransform(first, second - first), (width, height), antialias=None)
        return refine_matte(coarse, aligned, self._transform.scale / abs(step)) if is_bundled else coarse

    def measure_uncertainty(self, points: ArrayLike) -> float:
        """Estimate the matte's mean error over a region, as the mean of ``min(alpha, 1 - alpha)``.

        Parameters
        ----------
        points : array-like
            A grid over the region, as for `matte`. Points outside the image count as certain.

        Returns
        -------
        float
            From 0 to 0.5.
        """
        alpha = self.matte(points)
        return float(np.minimum(alpha, 1 - alpha).sum() / max(alpha.size, 1))


def outline(photo: ImageLike, face: Face, *, matte_model: MatteModel = None) -> Outline:
    """Segment the person with a given face.

    Parameters
    ----------
    photo : ImageLike
        The photo that the face was found in.
    face : Face
        It caches the result.
    matte_model : str or path, optional
        A MODNet-style model to use in place of the bundled one, as for `load_matte_model`.

    Returns
    -------
    Outline

    Raises
    ------
    InputError
        If an eye lies outside the photo, or `matte_model` is unusable.
    """
    image = read_image(photo)
    validate_eyes_in_bounds(face, image.shape)
    model = load_matte_model(matte_model)
    key = hash((compute_cache_key(image, face), model))
    return face.get_cached("outline", key, lambda: _segment_person(image, face, model))


def _segment_person(image: ImageArray, face: Face, model: ExternalModel | None) -> Outline:
    transform, shape = face.transform, rot90_shape(image.shape, face.rotation // 90)
    if model is None:
        crop = PERSON_CROP
        logits = load_bundled_network("matte")(read_rgb(crop.crop(image, transform, face.rotation))[None])[0, 0]
    else:
        crop = _EXTERNAL_CROP
        logits = _predict_external_logits(model, np.rot90(image, face.rotation // 90), transform)
    logits = _remove_islands(logits, crop.to_crop_coordinates(transform, transform.origin))
    eyes, chin = (complex(*face.left_eye), complex(*face.right_eye)), close_up(image, face).chin
    eye_midpoint = sum(eyes) / 2
    height, is_cut_off = _measure_crown_height(logits, crop, transform, eye_midpoint, shape)
    if is_cut_off:
        height = max(height, _MIN_CROWN_RATIO * ((complex(*chin) - eye_midpoint) / transform.axis).imag)
    crown = to_xy(eye_midpoint - 1j * height * transform.axis)
    return Outline(crown, chin, is_cut_off, logits, crop, transform, eyes, shape)


def _predict_external_logits(model: ExternalModel, upright: ImageArray, transform: SimilarityTransform) -> FloatArray:
    """Run `model` on an unpadded region, and resample its matte to `_EXTERNAL_CROP` with a replicated border."""
    left, top, right, bottom = compute_portrait_region(transform, upright.shape)
    region = upright[top:bottom, left:right]
    points = _EXTERNAL_CROP.compute_grid(transform) - complex(left - 0.5, top - 0.5)
    alpha = predict_alpha(model, region)
    x = (points.real * (alpha.shape[1] / region.shape[1]) - 0.5).astype(np.float32)
    y = (points.imag * (alpha.shape[0] / region.shape[0]) - 0.5).astype(np.float32)
    alpha = np.asarray(cv2.remap(alpha, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE), np.float32)
    alpha = alpha.clip(1 - _MAX_EXTERNAL_ALPHA, _MAX_EXTERNAL_ALPHA)
    return np.log(alpha / (1 - alpha))


def _remove_islands(logits: FloatArray, face: complex) -> FloatArray:
    """Set every component that is not connected to the face to background."""
    _, components = cv2.connectedComponents((logits > -1).view(np.uint8))
    face_component = components[round(face.imag), round(face.real)]
    return (
        np.where((components == face_component) | (components == 0), logits, np.float32(-6))
        if face_component
        else logits
    )


def _measure_crown_height(
    logits: FloatArray, crop: CropSpec, transform: SimilarityTransform, eye_midpoint: complex, shape: tuple[int, int]
) -> tuple[float, bool]:
    """Return the crown's height above the eyes in face units, and whether the photo's edge cuts it off."""
    heights = np.arange(0.5, crop.height / crop.pixels_per_unit / 2, 0.02)
    points = eye_midpoint + transform.axis * (
        np.linspace(-_HEAD_HALF_WIDTH, _HEAD_HALF_WIDTH, 41) - 1j * heights[:, None]
    )
    person, inside = sigmoid(crop.sample(logits, transform, points)), is_inside(points, shape)
    is_head, is_visible_head = (
        2 * _HEAD_HALF_WIDTH * mask.mean(axis=1) >= _CROWN_WIDTH for mask in (person, person * inside)
    )
    top = int(np.append(is_visible_head, False).argmin())
    return 0.49 + 0.02 * top, top < len(is_head) and bool(is_head[top])
