"""Measurements of image defects: color casts, glare and blocking artifacts."""

from typing import NamedTuple

import cv2
import numpy as np

from .._typing import FloatArray, ImageArray
from ..imaging.color import to_gray
from ..imaging.geometry import to_xy
from ..io.images import read_rgb
from ..localization import Face
from ..localization.crops import CropSpec
from ..localization.face import unrotate_point


class _CastThresholds(NamedTuple):
    direction: complex
    """As a* + ib* in CIELAB."""
    with_background: tuple[float, float, float]
    """The tints along `direction` that the skin, the eyes and the background must all exceed."""
    without_background: tuple[float, float]
    """The tints that suffice for the skin and the eyes alone."""


# The face from the eyebrows to the nose, with the eyes in row 20.
_PATCH_CROP = CropSpec(96, 64, pixels_per_unit=48, y_offset=-0.145)
_CHEEK_REGION = np.s_[34:56:2, 14:82:2]
_LENS_REGION = np.s_[10:31, np.r_[8:41, 55:88]]
_EYE_REGION = np.s_[16:25, np.r_[13:35, 61:83]]

_CASTS = {
    "orange": _CastThresholds(0.2 + 0.98j, (40, 27, 21), (64, 41)),
    "blue": _CastThresholds(-1j, (-6, 8, 8), (8, 15)),
    "green": _CastThresholds(-1, (-4, 7, 9), (10, 21)),
    "red": _CastThresholds(1, (40, 28, 20), (70, 45)),
}
_MIN_BACKGROUND_LIGHTNESS = 60  # in L*: a darker background says little about the illuminant
_MAX_DARK_LENS_RATIO = 0.7  # of the cheeks' intensity


def crop_eye_region(image: ImageArray, face: Face) -> ImageArray:
    """Return the aligned RGB patch, of shape (64, 96, 3), that the other functions take."""
    return read_rgb(_PATCH_CROP.crop(image, face.transform, face.rotation))


def measure_colorfulness(colors: ImageArray) -> float:
    """Return the RMS chroma of (N, 3) `colors` that lightness does not explain. Gray and sepia give about 0."""
    lab = _convert_to_lab(colors[:: 1 + len(colors) // 1500])
    basis = np.polynomial.chebyshev.chebvander(lab[:, 0] / 50 - 1, 4)
    residuals = lab[:, 1:] - basis @ np.linalg.lstsq(basis, lab[:, 1:], rcond=1e-4)[0]
    return float(np.sqrt(np.square(residuals).sum(axis=1).mean()))


def detect_color_cast(patch: ImageArray, card_colors: ImageArray, background_colors: ImageArray) -> str | None:
    """Return the name of a tint that the skin, the sclera and the background share, or None.

    Skin alone describes the person, and a background alone its paint. Narrow eyes show little sclera, so they can seem
    tinted. Without a tinted background, the face must therefore have a color that skin rarely has in white light.
    `card_colors` and `background_colors` have shape (N, 3).
    """
    samples = [
        np.median(patch[_CHEEK_REGION].reshape(-1, 3), axis=0),
        _average_whitest(patch[_EYE_REGION].reshape(-1, 3), 5),
        _average_whitest(card_colors, 3),
        _average_whitest(background_colors, 20) if len(background_colors) else np.zeros(3),
    ]
    lab = _convert_to_lab(np.array(samples))
    tints = 100 * (lab[:, 1] + 1j * lab[:, 2]) / (lab[:, 0] + 16)  # independent of the exposure
    margins = {}
    for name, cast in _CASTS.items():
        skin, eyes, *whites = (tints / cast.direction).real
        # A white shirt shows that the background's tint is paint.
        white = min(whites) if lab[3, 0] > _MIN_BACKGROUND_LIGHTNESS else -np.inf
        margins[name] = max(
            min(np.subtract((skin, eyes, white), cast.with_background)),
            min(np.subtract((skin, eyes), cast.without_background)),
        )
    strongest = max(margins, key=margins.__getitem__)
    return strongest if margins[strongest] > 0 else None


def has_dark_lenses(patch: ImageArray) -> bool:
    """Return whether the region of the lenses is much darker than the cheeks."""
    gray = to_gray(patch)
    return bool(np.median(gray[_LENS_REGION]) < _MAX_DARK_LENS_RATIO * np.median(gray[_CHEEK_REGION]))


def measure_glare(patch: ImageArray, has_glasses: bool) -> float:
    """Return the fraction of the region around the eyes that is much whiter than the cheeks.

    Without glasses, only large and very white spots count, which excludes the sclera.
    """
    min_whiteness, min_contrast, kernel_side = (130, 0.4, 3) if has_glasses else (170, 0.6, 5)
    whiteness = _compute_whiteness(patch)
    cheeks = _compute_percentile(whiteness[_CHEEK_REGION], 75)
    mask = (whiteness > max(min_whiteness, cheeks + min_contrast * (255 - cheeks))).view(np.uint8)
    kernel = np.ones((kernel_side, kernel_side), np.uint8)
    return float(cv2.morphologyEx(mask, cv2.MORPH_OPEN, kernel)[_LENS_REGION].mean())


def measure_blockiness(image: ImageArray, face: Face) -> float:
    """Return the fraction of the face's gradient that lies on whole rows and columns, as at visible block borders."""
    center = unrotate_point(to_xy(face.transform.origin), face, image.shape)
    radius = face.size
    rows, columns = (slice(max(0, round(c - radius)), max(0, round(c + radius))) for c in (center.imag, center.real))
    if min(image[rows, columns].shape[:2]) < 32:
        return 0
    gray = to_gray(image[rows, columns])
    fractions = []
    for lines in gray, gray.T:
        lines = np.ascontiguousarray(lines[:: 1 + len(lines) // 160])
        steps = np.minimum(cv2.absdiff(lines[:, 1:], lines[:, :-1]), 12).mean(axis=0, dtype=np.float32)
        excess = np.maximum(steps[1:-1] - (steps[:-2] + steps[2:]) / 2, 0)
        spacing = len(steps) / max(1, int(np.sum(excess > 0.4 * _compute_percentile(excess, 97))))
        fractions.append(float(excess.mean() / (steps.mean() + 0.3)) if spacing > radius / 35 else 0)
    return min(fractions)


def _average_whitest(colors: ImageArray, percent: float) -> FloatArray:
    whiteness = _compute_whiteness(colors)
    return colors[whiteness >= _compute_percentile(whiteness, 100 - percent)].mean(axis=0)


def _compute_whiteness(colors: ImageArray) -> ImageArray:
    return np.minimum(np.minimum(colors[..., 0], colors[..., 1]), colors[..., 2])


def _compute_percentile(values: ImageArray | FloatArray, percent: float) -> float:
    """Use the nearest rank. `np.percentile` spends several times as long on its general case."""
    rank = round((values.size - 1) * percent / 100)
    return float(np.partition(values.ravel(), rank)[rank])


def _convert_to_lab(colors: ImageArray | FloatArray) -> FloatArray:
    rgb = colors.reshape(-1, 1, 3).astype(np.float32) / 255
    return np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab), np.float32)[:, 0]
