"""The eye network: an eye's precise position, pupil and lids. It sees left eyes, so a right eye is mirrored."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._typing import FloatArray
from ..imaging.color import to_gray
from ..imaging.geometry import ComplexPoints, SimilarityTransform, to_complex
from ..io.models import load_bundled_network
from .crops import CropSpec, FacePatch, normalize_log_intensity, sigmoid
from .face import estimate_face_transform

EYE_CROP = CropSpec(40, 32, pixels_per_unit=40)
MIRRORED_LIDS = [4, 3, 2, 1, 0, 7, 6, 5]

_CLOSED_LOGIT = 0.2  # for 1% of false alarms on held-out training faces
_SECOND_PASS_SCALE = 0.85  # the second crop is centered on the eye, so it can be narrower
_MAX_EXPECTED_ERROR = 0.1  # in face units; above it, the eye counts as hidden
_MAX_OVERRULING_ERROR = 0.05  # below it, an eye is visible even if the detector takes its glasses for sunglasses
_MAX_ERROR_DIFFERENCE = 0.03  # from the other eye's: blur and darkness affect both eyes, and an occlusion one


class Eye(NamedTuple):
    """The network's result for one eye. Points are x + iy in the upright photo."""

    pupil: complex
    lids: ComplexPoints
    """Eight points, clockwise from the left corner."""
    openness: float
    expected_error: float
    """The network's estimate of its own error, in face units."""

    @property
    def is_visible(self) -> bool:
        """Whether the result is reliable."""
        return self.expected_error < _MAX_EXPECTED_ERROR

    @property
    def center(self) -> complex:
        """The midpoint of the corners."""
        return complex(self.lids[0] + self.lids[4]) / 2


def make_eye_inputs(patch: FacePatch, centers: Sequence[complex], axis: complex) -> FloatArray:
    """Return the network's input for both eyes, of shape (2, 1, 32, 40)."""
    left, right = (
        normalize_log_intensity(to_gray(patch.crop(EYE_CROP, SimilarityTransform(center, axis)))) for center in centers
    )
    return np.array([[left], [right[:, ::-1]]])


def measure_eyes(patch: FacePatch, centers: Sequence[complex], axis: complex) -> list[Eye]:
    """Run the network once on the eyes near `centers`. `axis` is one face unit along the eye line."""
    offsets, errors, closed_logits = load_bundled_network("eye").run(make_eye_inputs(patch, centers, axis))
    left, right = to_complex(offsets)
    right = -np.append(right[0], right[1:][MIRRORED_LIDS]).conj()
    return [
        Eye(complex(center + axis * points[0]), center + axis * points[1:], openness, error)
        for center, points, openness, error in zip(
            centers, (left, right), sigmoid(_CLOSED_LOGIT - closed_logits).tolist(), errors.tolist(), strict=True
        )
    ]


def refine_eyes(
    patch: FacePatch, parts: Sequence[complex], is_visible: Sequence[bool]
) -> tuple[list[complex], list[bool], list[Eye]]:
    """Refine the eyes among the detector's `parts`: the left eye, the right eye and the mouth.

    One hidden eye is placed midway between the two networks' estimates. If both are hidden, the detector's stand.

    Returns
    -------
    centers : list of complex
    is_visible : list of bool
        Whether both networks saw each eye.
    eyes : list of Eye
    """
    axis = estimate_face_transform(*parts).axis
    eyes = measure_eyes(patch, parts[:2], axis)
    is_visible = [is_visible[index] or eye.expected_error < _MAX_OVERRULING_ERROR for index, eye in enumerate(eyes)]
    if any(is_visible):
        axis *= _SECOND_PASS_SCALE if all(is_visible) else 1  # a hidden eye is placed by its surroundings
        second_pass = measure_eyes(patch, [eye.center for eye in eyes], axis)
        # The threshold for a closed eye holds at the first pass's scale.
        eyes = [eye._replace(openness=first.openness) for first, eye in zip(eyes, second_pass, strict=True)]
    centers = [eye.center for eye in eyes]
    max_error = min(eye.expected_error for eye in eyes) + _MAX_ERROR_DIFFERENCE
    is_reliable = [
        is_visible[index] and eye.is_visible and eye.expected_error < max_error for index, eye in enumerate(eyes)
    ]
    if is_reliable[0] != is_reliable[1]:
        visible, hidden = is_reliable.index(True), is_reliable.index(False)
        # The detector's errors at the two eyes are correlated.
        corrected = parts[hidden] + (centers[visible] - parts[visible]) / 2
        centers[hidden] = (centers[hidden] + corrected) / 2
    return centers if any(is_reliable) else list(parts[:2]), is_reliable, eyes
