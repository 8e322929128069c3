"""The bundled impostor cohort and calibration set. Both are synthetic: sampled from statistics, or morphed."""

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans2

from facewarp._typing import Float32Array, ImageArray
from facewarp.imaging.geometry import ComplexPoints
from facewarp.recognition.embedding import l2_normalize
from facewarp.recognition.preprocessing import ALIGNED_SIDE, ARCFACE_LANDMARKS

from .augmentation import CONDITIONS

_CLUSTER_SIZE, _MIN_CLUSTER_SIZE = 60, 8
_CLEAN_FRACTION = 0.45
_FACES_PER_BLEND = 3
_CALIBRATION_COUNTS = {"": 60, "sunglasses": 8, "mask": 8, "glasses": 4, "blur": 4, "squashed": 6, "gray": 2}


def apply_random_conditions(rng: Generator, crops: ImageArray, landmarks: ComplexPoints) -> ImageArray:
    """Apply at most one degradation to each crop."""
    # The quality weight handles the other conditions. These two are oversampled, since only the cohort does.
    conditions = [*CONDITIONS.values(), *(CONDITIONS[name] for name in ("squashed", "squashed", "glasses"))]
    return np.array(
        [
            crop if rng.random() < _CLEAN_FRACTION else conditions[rng.integers(len(conditions))](rng, crop, positions)
            for crop, positions in zip(crops, landmarks, strict=True)
        ]
    )


def sample_cohort(rng: Generator, embeddings: Float32Array) -> NDArray[np.int8]:
    """Cluster the embeddings, and sample as many from each cluster's normal distribution."""
    unit_embeddings = l2_normalize(embeddings)
    clusters = kmeans2(unit_embeddings, 1 + len(embeddings) // _CLUSTER_SIZE, minit="points", seed=rng)[1]
    samples = []
    for members in (unit_embeddings[clusters == cluster] for cluster in np.unique(clusters)):
        if len(members) >= _MIN_CLUSTER_SIZE:
            mixtures = rng.standard_normal((len(members), len(members))) / np.sqrt(len(members) - 1)
            samples.append(members.mean(0) + mixtures @ (members - members.mean(0)))
    cohort = np.concatenate(samples)
    return np.round(127 * cohort / np.abs(cohort).max(1, keepdims=True)).astype(np.int8)


def build_calibration_set(rng: Generator, teacher_outputs: dict[str, Any]) -> ImageArray:
    """Morph high-quality frontal faces, each with its two nearest neighbors by the teacher's embedding."""
    crops, landmarks, embeddings = (
        teacher_outputs["crops"],
        teacher_outputs["landmarks"],
        teacher_outputs["vectors"].astype(np.float32),
    )
    norms = np.linalg.norm(embeddings, axis=1)
    count = sum(_CALIBRATION_COUNTS.values())
    penalties = (
        np.abs(landmarks - ARCFACE_LANDMARKS).max(1)
        - 2 * norms
        - crops[:, 40:90, 36:76].mean((1, 2, 3)).clip(0, 90) / 15
    )
    best_rows = np.argsort(penalties)[: max(_FACES_PER_BLEND * count, len(crops) // 6)]
    unit_embeddings, blends = l2_normalize(embeddings[best_rows]), []
    for condition, condition_count in _CALIBRATION_COUNTS.items():
        for _ in range(condition_count):
            cosines = unit_embeddings @ unit_embeddings[rng.choice(np.flatnonzero(unit_embeddings.any(1)))]
            nearest = np.argsort(-cosines)
            # Skip other crops of the same photo or person.
            chosen = np.append(nearest[0], nearest[cosines[nearest] < 0.45][: _FACES_PER_BLEND - 1])
            unit_embeddings[(cosines >= 0.45) | np.isin(np.arange(len(best_rows)), chosen)] = 0
            blend = _morph_faces(crops[best_rows[chosen]])
            blends.append(
                CONDITIONS[condition](rng, blend, landmarks[best_rows[chosen]].mean(0)) if condition else blend
            )
    return np.array(blends)


def _morph_faces(crops: ImageArray) -> ImageArray:
    """Warp each crop to their mean shape, and average them."""
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    gray_crops = [cv2.equalizeHist(cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY)) for crop in crops]
    grid = np.moveaxis(np.indices((ALIGNED_SIDE, ALIGNED_SIDE), np.float32)[::-1], 0, -1)
    warped = []
    for crop, gray in zip(crops, gray_crops, strict=True):
        shift: Any = np.mean([flow.calc(other, gray, None) for other in gray_crops], axis=0)  # type: ignore[call-overload]
        positions = grid + cv2.GaussianBlur(shift, (0, 0), 4)
        warped.append(cv2.remap(crop, positions, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE))  # type: ignore[call-overload]
    return np.mean(warped, axis=0).round().astype(np.uint8)
