"""Face alignment for the recognizer: the ArcFace crop, its hidden cells and its quality measurements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .._typing import Float32Array, ImageArray
from ..imaging.geometry import SimilarityTransform
from ..imaging.resample import warp_similarity
from ..io.images import read_rgb
from ..localization import Face, close_up
from ..localization.face import unrotate_landmarks, validate_eyes_in_bounds
from ..localization.quality_metrics import align_for_quality, measure_highlights, measure_sharpness
from . import config

type Mask = NDArray[np.bool_]

ALIGNED_SIDE = 112
ARCFACE_LANDMARKS = np.array([38.29 + 51.70j, 73.53 + 51.50j, 56.14 + 92.28j])
"""The left eye, right eye and mouth center in the aligned crop."""
FACE_REGION = np.s_[16:112, 16:96]
"""The part of the aligned crop from forehead to chin and from cheek to cheek."""
GRID_SIDE = 7
"""The number of cells along each side of the aligned crop."""
PROFILE_FAILURE = "the face is turned too far"

_LANDMARK_WEIGHTS = np.array([0.25, 0.25, 0.5])  # the mouth center stands for both corners
# A dark crop is amplified until 1/7 of its face reaches this intensity. A higher target would clip highlights.
_TARGET_INTENSITY = 190
_MAX_GAIN = 12
_MAX_OCCLUDED_FRACTION = 0.5  # of a cell that counts
_SAMPLES_PER_CELL_SIDE = 2
_SAMPLE_OFFSETS = np.linspace(0, ALIGNED_SIDE, 2 * _SAMPLES_PER_CELL_SIDE * GRID_SIDE + 1)[1::2] - 0.5
_SAMPLE_GRID = _SAMPLE_OFFSETS + 1j * _SAMPLE_OFFSETS[:, None]


@dataclass(frozen=True)
class AlignedFace:
    """Everything that the recognizer reads from an image of one face.

    Attributes
    ----------
    aligned_crop : ndarray of shape (112, 112, 3), dtype uint8
        The input of the embedding networks.
    hidden_cells : ndarray of shape (7, 7), dtype bool
        The cells of `aligned_crop` in which occluded face covers at least half of the area.
    highlights, sharpness, visible_fraction, glasses, sunglasses, face_covered, yaw : float
        As in `Quality`.
    size : float
        As `Face.size`, in pixels.
    aspect_ratio : float
        Eye-to-mouth distance over eye distance. It is low in a vertically compressed image.
    """

    aligned_crop: ImageArray
    hidden_cells: Mask
    highlights: float
    sharpness: float
    visible_fraction: float
    glasses: float
    sunglasses: float
    face_covered: float
    size: float
    yaw: float
    aspect_ratio: float

    @classmethod
    def from_face(cls, image: ImageArray, face: Face) -> Self:
        """Align and measure a detected face."""
        validate_eyes_in_bounds(face, image.shape)
        attributes = close_up(image, face)
        quality_crop = align_for_quality(image, face)
        left_eye, right_eye, mouth = landmarks = [complex(*xy) for xy in (face.left_eye, face.right_eye, face.mouth)]
        occlusion = attributes.sample_occlusion(estimate_alignment(landmarks).apply_complex(_SAMPLE_GRID))
        occluded_fractions = occlusion.reshape(GRID_SIDE, _SAMPLES_PER_CELL_SIDE, GRID_SIDE, -1).mean((1, 3))
        return cls(
            aligned_crop=align_face(image, face),
            hidden_cells=occluded_fractions >= _MAX_OCCLUDED_FRACTION,
            highlights=measure_highlights(quality_crop),
            sharpness=measure_sharpness(quality_crop),
            visible_fraction=attributes.visible_share,
            glasses=attributes.glasses,
            sunglasses=attributes.sunglasses,
            face_covered=attributes.face_covered,
            size=face.size,
            yaw=max(face.yaw, attributes.yaw, key=abs),
            aspect_ratio=abs(mouth - (left_eye + right_eye) / 2) / abs(right_eye - left_eye),
        )

    def find_quality_failure(self) -> str | None:
        """Return the reason for a failure to acquire, or None if the face is usable.

        `PROFILE_FAILURE` comes last, so it implies that the other checks passed.
        """
        checks = {
            "the face is too small": self.size < config.MIN_FACE_SIZE,
            "the face is too dark": self.highlights < config.MIN_HIGHLIGHTS,
            "the face is too blurred": self.sharpness < config.MIN_SHARPNESS,
            "the face is too covered": self.visible_fraction < config.MIN_VISIBLE_FRACTION,
            PROFILE_FAILURE: abs(self.yaw) > config.MAX_YAW,
        }
        return next((reason for reason, has_failed in checks.items() if has_failed), None)


def estimate_alignment(landmarks: Sequence[complex]) -> SimilarityTransform:
    """Fit the transform from the aligned crop to the image, given the left eye, right eye and mouth in the image."""
    points = np.asarray(landmarks, complex)
    centroid = _LANDMARK_WEIGHTS @ points
    weighted = _LANDMARK_WEIGHTS * (points - centroid)
    axis = np.vdot(weighted, points - centroid) / np.vdot(weighted, ARCFACE_LANDMARKS)
    return SimilarityTransform(complex(centroid - axis * (_LANDMARK_WEIGHTS @ ARCFACE_LANDMARKS)), complex(axis))


def align_face(image: ImageArray, face: Face) -> ImageArray:
    """Return the ArcFace crop of a face: RGB, of shape (112, 112, 3)."""
    transform = estimate_alignment(unrotate_landmarks(face, image.shape))
    return read_rgb(warp_similarity(image, transform, (ALIGNED_SIDE, ALIGNED_SIDE)))


def make_network_input(aligned_crops: ImageArray) -> Float32Array:
    """Convert crops of shape (N, 112, 112, 3) to exposure-normalized input of shape (N, 3, 112, 112), from -1 to 1."""
    samples = aligned_crops[:, *FACE_REGION][:, ::3, ::3].reshape(len(aligned_crops), -1)
    intensities = np.sort(samples, kind="stable")[:, samples.shape[1] * 6 // 7].astype(np.float32)
    gains = np.clip(_TARGET_INTENSITY / (intensities + 1), 1, _MAX_GAIN)[:, None, None, None]
    return np.minimum(aligned_crops * (gains / 127.5) - 1, 1).transpose(0, 3, 1, 2)
