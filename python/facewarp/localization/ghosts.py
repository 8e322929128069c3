"""The ghost image of an ID card: a faint second print of the holder's portrait."""

import functools

import cv2
import numpy as np

from .._typing import FloatArray, ImageArray
from ..imaging.geometry import SimilarityTransform
from ..imaging.resample import crop_gray_square

_SIDE = 36
_SPAN = 1.2  # in face sizes
_MARGIN = 3  # pixels by which the two crops may be misaligned before their registration
_ECC_CRITERIA = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-3
_MAX_CONTRAST_RATIO = 0.7
_MIN_CORRELATION = 0.94  # on London's training people, a copy has 0.97 or more, and another person at most 0.92
_MASK = np.ones((_SIDE, _SIDE), np.uint8)
_INNER_REGION = np.s_[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]


class GhostTest:
    """Tests whether a face is a copy of `portrait` at a lower contrast. Both are `Detection.transform` values."""

    def __init__(self, image: ImageArray, portrait: SimilarityTransform) -> None:
        self._image, self._portrait = image, portrait

    def __call__(self, face: SimilarityTransform) -> bool:
        """Return whether `face` is a ghost image."""
        detail = self._extract_detail(face)
        if _compute_contrast(detail) >= _MAX_CONTRAST_RATIO * _compute_contrast(self._portrait_detail):
            return False
        template = self._portrait_detail[_INNER_REGION]
        warp = np.array([[1, 0, _MARGIN], [0, 1, _MARGIN]], np.float32)
        try:
            correlation, _ = cv2.findTransformECC(template, detail, warp, cv2.MOTION_AFFINE, _ECC_CRITERIA, _MASK, 1)
        except cv2.error:  # the registration diverges on unrelated crops
            return False
        return correlation > _MIN_CORRELATION

    @functools.cached_property
    def _portrait_detail(self) -> FloatArray:
        return self._extract_detail(self._portrait)

    def _extract_detail(self, transform: SimilarityTransform) -> FloatArray:
        """Band-pass a crop. That removes the card's fine print, and the lighting, which two people may share."""
        gray = crop_gray_square(self._image, transform, _SIDE, _SPAN).astype(np.float32)
        return np.asarray(cv2.GaussianBlur(gray, (0, 0), 0.8) - cv2.GaussianBlur(gray, (0, 0), 3))


def _compute_contrast(detail: FloatArray) -> float:
    return float(cv2.meanStdDev(detail[_INNER_REGION])[1][0, 0])
