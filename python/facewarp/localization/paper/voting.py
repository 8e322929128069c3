"""The paper's vote (§3.4): each face candidate is scored by its parts, under priors rotated by its symmetry line."""

import cmath
import math
from typing import NamedTuple

import numpy as np

from ..._typing import FloatArray, ImageArray
from ...imaging.geometry import ComplexPoints, SimilarityTransform, to_xy_array
from ...imaging.resample import crop_gray_square
from ...io.models import load_bundled_model, read_arrays
from ..face import estimate_face_transform, is_overlapping
from .boosting import BOX_PIXELS, Detector
from .cascade import FaceBox, detect_face_candidates
from .symmetry import SymmetryLine, detect_symmetry_line

INFERRED_PART_LIKELIHOOD = 0.1

# The cascade tolerates about 15° of roll, so it runs at several rolls, in degrees, each with a weight for its votes.
_ROLL_WEIGHTS = {0: 1.0, 25: 0.85, -25: 0.85, 90: 0.7, 270: 0.7, 180: 0.7}
_MIN_VOTE = 0.35  # the paper takes any vote above 0, as it assumes that a face is present
_HIGH_CONFIDENCE_VOTE = 0.55
_SCALES = (0.87, 1, 1.15)
_SYMMETRY_PIXELS = 64

Detections = list[tuple[complex, float]]


class PartModels(NamedTuple):
    """The part detectors, and Gaussian priors on the positions of both eyes and the mouth, in units of the face box."""

    eye: Detector
    mouth: Detector
    means: ComplexPoints
    covariances: FloatArray


class Vote(NamedTuple):
    """A scored face candidate. Points are in image pixels, and `is_visible` tells which of `parts` were detected."""

    transform: SimilarityTransform
    parts: list[complex]
    is_visible: list[bool]
    confidence: float
    detected: list[complex]
    symmetry_line: list[complex]


def load_part_models() -> PartModels:
    """Return the cached bundled detectors and priors."""
    return load_bundled_model("parts.npz", _parse_part_models)


def _parse_part_models(content: bytes, name: str) -> PartModels:
    arrays = read_arrays(content, name)
    eye, mouth = (
        Detector(*(arrays[f"{part}_{key}"].astype(np.float32) for key in ("kernels", "thresholds", "votes")))
        for part in ("eye", "mouth")
    )
    return PartModels(eye, mouth, arrays["means"], arrays["covariances"])


def search_votes(image: ImageArray) -> tuple[list[FaceBox], list[Vote]]:
    """Return the candidates at the roll with the best vote, and one vote for each face among them, best first."""
    best_confidence, candidates, votes = 0.0, [], []
    for roll, weight in _ROLL_WEIGHTS.items():
        boxes = detect_face_candidates(image, roll=roll)
        hits = (score_candidate(image, box) for box in boxes if weight * box.confidence >= _MIN_VOTE)
        ranked = sorted((v for v in hits if v and weight * v.confidence >= _MIN_VOTE), key=lambda v: -v.confidence)
        if ranked and weight * ranked[0].confidence > best_confidence:
            best_confidence, candidates, votes = weight * ranked[0].confidence, boxes, ranked
        if best_confidence >= _HIGH_CONFIDENCE_VOTE:
            break
    kept: list[Vote] = []
    for candidate_vote in votes:
        if not any(is_overlapping(candidate_vote.transform, other.transform) for other in kept):
            kept.append(candidate_vote)
    return candidates, kept


def score_candidate(image: ImageArray, candidate: FaceBox) -> Vote | None:
    """Return a candidate's vote, or None if no part is detected in it."""
    models, (center, side) = load_part_models(), candidate.transform
    detections = _detect_parts(image, candidate.transform, models)
    line = detect_symmetry_line(crop_gray_square(image, candidate.transform, _SYMMETRY_PIXELS, 1))
    positions, posteriors, is_detected = choose_parts(detections, line, models.means, models.covariances)
    if not any(is_detected):
        return None
    parts = [center + side * position for position in positions]
    normal = cmath.rect(1, math.radians(line.roll))
    return Vote(
        estimate_face_transform(*parts),
        parts,
        is_detected,
        candidate.confidence * sum(posteriors) / 3,
        [center + side * position for hits in detections for position, _ in hits],
        [center + side * normal * complex(line.offset, end) for end in (-0.5, 0.5)],
    )


def choose_parts(
    detections: list[Detections], line: SymmetryLine, means: ComplexPoints, covariances: FloatArray
) -> tuple[list[complex], list[float], list[bool]]:
    """Return each part's most probable position, its posterior, and whether it was detected.

    Priors are scaled to a peak of 1. The prior's mode replaces missing or far less probable detections.
    """
    rotation = cmath.rect(1, math.radians(line.roll))
    positions, posteriors, is_detected = [], [], []
    for hits, mean, covariance in zip(detections, means, covariances, strict=True):
        offsets = to_xy_array(np.array([position for position, _ in hits], complex) / rotation - mean)
        priors = np.exp(-0.5 * np.sum(offsets @ np.linalg.inv(covariance) * offsets, axis=1))
        products = priors * [likelihood for _, likelihood in hits]
        is_detected.append(bool(hits) and bool(products.max() > INFERRED_PART_LIKELIHOOD**3))
        positions.append(hits[products.argmax()][0] if is_detected[-1] else complex(mean * rotation))
        posteriors.append(float(products.max()) if is_detected[-1] else INFERRED_PART_LIKELIHOOD)
    return positions, posteriors, is_detected


def _detect_parts(image: ImageArray, box: SimilarityTransform, models: PartModels) -> list[Detections]:
    """Detect eyes in the box's upper two thirds and mouths in its lower. The right eye is found in a mirror image."""
    left, right, mouth = [], [], []
    for scale in _SCALES:
        side = round(BOX_PIXELS * scale)
        patch, third, patch_center = crop_gray_square(image, box, side, 1), side // 3, (side - 1) * (0.5 + 0.5j)
        upper = patch[:-third]
        left += [((position - patch_center) / side, c) for position, c in models.eye.detect(upper)]
        right += [
            (-(position - patch_center).conjugate() / side, c) for position, c in models.eye.detect(upper[:, ::-1])
        ]
        mouth += [
            ((position + 1j * third - patch_center) / side, c) for position, c in models.mouth.detect(patch[third:])
        ]
    return [left, right, mouth]
