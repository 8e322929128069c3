"""Train the paper's models: the boosted part detectors, their priors, and the appearance model."""

import cmath
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from facewarp._typing import FloatArray, ImageArray
from facewarp.imaging.geometry import ComplexPoints, SimilarityTransform, to_xy_array
from facewarp.imaging.resample import crop_gray_square
from facewarp.io.images import read_gray
from facewarp.io.models import write_arrays
from facewarp.localization import AppearanceModel, Markup
from facewarp.localization.face import estimate_face_transform
from facewarp.localization.paper.boosting import BOX_PIXELS, Detector, compute_haar_features
from facewarp.localization.paper.cascade import detect_face_candidates

from ..labels import ANNOTATION_INDICES, MESH_INDICES, project_meshes, read_annotations, reduce_landmarks

# The mesh points after `MESH_INDICES` in a portrait: the pupils, the brows, the cheeks and the bridge of the nose.
_EXTRA_INDICES = [468, 473, 70, 105, 107, 336, 334, 300, 117, 346, 168, 197]
_EYE_REGION = Markup((*range(16), *range(len(MESH_INDICES), len(MESH_INDICES) + len(_EXTRA_INDICES))), (0, 4), (8, 12))
_OUTER_CORNERS = [33, 263]
_MAX_YAW = 22  # degrees
_FACE_COUNT = 5000
_APPEARANCE_SAMPLE_COUNT = 2000
_BOX_SAMPLE_COUNT = 400

_WINDOWS = {"eye": (14, 20), "mouth": (14, 26)}
_ROUND_COUNT = 300
_FEATURE_COUNT = 4000
_FEATURES_PER_ROUND = 250
_BIN_COUNT = 32
_EXAMPLE_COUNT = 6000
# Edges, lines, a checkerboard and a center with its surround, as in Lienhart and Maydt's upright set.
_PATTERNS = (
    [[1, -1]],
    [[1], [-1]],
    [[1, -2, 1]],
    [[1], [-2], [1]],
    [[1, -1], [-1, 1]],
    [[1, 1, 1], [1, -8, 1], [1, 1, 1]],
)


class LabeledFace(NamedTuple):
    gray: ImageArray
    points: ComplexPoints


def select_frontal_faces(photos: Sequence[Path], meshes: FloatArray) -> list[LabeledFace]:
    """Some of the photos whose face is nearly frontal, in a random order, with model-labelled points.

    The mesh's eye corners are moved by their mean error on the photos that come with landmarks.
    """
    across = meshes[:, _OUTER_CORNERS[1]] - meshes[:, _OUTER_CORNERS[0]]
    frontal = np.flatnonzero(np.abs(across[:, 2]) < np.tan(np.radians(_MAX_YAW)) * np.abs(project_meshes(across)))
    points, axes = (
        project_meshes(meshes[:, MESH_INDICES + _EXTRA_INDICES]).astype(complex),
        project_meshes(across)[:, None],
    )
    annotated = [row for row in frontal.tolist() if photos[row].with_suffix(".pts").exists()]
    truth = np.array([read_annotations(photos[row])[ANNOTATION_INDICES] for row in annotated])
    errors = (reduce_landmarks(points[annotated]) - reduce_landmarks(truth)) / axes[annotated]
    points[:, :16] -= axes * errors.mean(axis=0)[:2].repeat(8)
    rows = np.random.default_rng(0).permutation(frontal)[:_FACE_COUNT].tolist()
    return [LabeledFace(read_gray(photos[row]), points[row]) for row in rows]


def train_parts(faces: Sequence[LabeledFace], backgrounds: ImageArray, output_directory: Path) -> None:
    rng = np.random.default_rng(0)
    samples, sides = [], []
    for gray, points in faces[:_BOX_SAMPLE_COUNT]:
        truth = reduce_landmarks(points)
        face = estimate_face_transform(*truth)
        for box, _ in detect_face_candidates(gray)[:1]:
            if abs(box.origin - face.origin) < 0.5 * face.scale and 1.8 < box.scale / face.scale < 3.4:
                samples.append((truth - box.origin) / box.axis)
                sides.append(box.scale / face.scale)
    positions = np.concatenate([samples, -np.conj(samples)[:, [1, 0, 2]]])
    # Widened by what an error of a few degrees in the symmetry line adds.
    arrays = {
        "means": positions.mean(axis=0),
        "covariances": [np.cov(to_xy_array(p).T) + 0.025**2 * np.eye(2) for p in positions.T],
    }
    for part in _WINDOWS:
        detector = _train_part_detector(rng, faces, backgrounds, part, float(np.mean(sides)))
        arrays[f"{part}_kernels"] = detector.kernels.astype(np.int8)
        arrays[f"{part}_thresholds"], arrays[f"{part}_votes"] = detector.thresholds, detector.votes
    write_arrays(output_directory / "parts.npz", arrays)


def train_appearance(faces: Sequence[LabeledFace], output_directory: Path) -> None:
    photos, points = zip(*faces[:_APPEARANCE_SAMPLE_COUNT], strict=True)
    AppearanceModel.train(photos, map(to_xy_array, points), _EYE_REGION).save(output_directory / "appearance.npz")


def _train_part_detector(
    rng: Generator, faces: Sequence[LabeledFace], backgrounds: ImageArray, part: str, box_side: float
) -> Detector:
    """Boost once, then again with the windows that the first detector took for the part."""
    height, width = _WINDOWS[part]
    geometries = [
        (reduce_landmarks(points).tolist(), estimate_face_transform(*reduce_landmarks(points).tolist()).axis)
        for _, points in faces
    ]

    def sample_window(is_positive: bool) -> ImageArray:
        index, row = 2 if part == "mouth" else rng.integers(2), int(rng.integers(len(faces)))
        image, (positions, axis) = faces[row].gray, geometries[row]
        axis *= cmath.exp(complex(rng.normal(0, 0.07), rng.normal(0, 0.12)))
        shift = (
            complex(*rng.normal(0, 0.01, 2)) if is_positive else cmath.rect(rng.uniform(0.12, 0.9), rng.uniform(0, 6.3))
        )
        view = SimilarityTransform(positions[index] + axis * shift, axis)
        if not is_positive and rng.random() < 0.3:
            image = backgrounds[rng.integers(len(backgrounds))]
            view = SimilarityTransform(
                len(image) * complex(*rng.uniform(0.15, 0.85, 2)), len(image) * rng.uniform(0.15, 0.3)
            )
        square = crop_gray_square(image, view, width, width * box_side / BOX_PIXELS)
        return square[(width - height) // 2 :][:height, :: -1 if index == 1 else 1]

    kernels = np.array([_sample_haar_kernel(rng, height, width) for _ in range(_FEATURE_COUNT)])
    positives, negatives = (
        np.array([sample_window(True) for _ in range(_EXAMPLE_COUNT)]),
        np.array([sample_window(False) for _ in range(60_000)]),
    )
    first = train_adaboost(rng, positives, negatives[:_EXAMPLE_COUNT], kernels, _ROUND_COUNT // 3)
    hard = negatives[_EXAMPLE_COUNT:][np.argsort(-first.sums(negatives[_EXAMPLE_COUNT:]))[:_EXAMPLE_COUNT]]
    return train_adaboost(
        rng, positives, np.concatenate([negatives[: _EXAMPLE_COUNT // 2], hard]), kernels, _ROUND_COUNT
    )


def _sample_haar_kernel(rng: Generator, height: int, width: int) -> FloatArray:
    pattern = np.array(_PATTERNS[rng.integers(len(_PATTERNS))])
    block = np.kron(pattern, np.ones(rng.integers(1, np.array([height, width]) // pattern.shape + 1)))
    top, left = rng.integers(0, np.array([height, width]) - block.shape + 1)
    kernel = np.zeros((height, width), np.float32)
    kernel[top : top + len(block), left : left + block.shape[1]] = block
    return kernel


def train_adaboost(
    rng: Generator, positives: ImageArray, negatives: ImageArray, kernels: FloatArray, rounds: int
) -> Detector:
    """Discrete AdaBoost over stumps. Each round tries a random subset of the features, at their quantiles."""
    values = compute_haar_features(np.concatenate([positives, negatives]), kernels).T
    labels = np.r_[np.ones(len(positives)), -np.ones(len(negatives))]
    thresholds = np.quantile(values[:, ::7], np.arange(1, _BIN_COUNT) / _BIN_COUNT, axis=1).T.astype(np.float32)
    bins = np.array(
        [np.searchsorted(threshold, value) for threshold, value in zip(thresholds, values, strict=True)], np.uint8
    )
    weights = np.where(labels > 0, 0.5 / len(positives), 0.5 / len(negatives))
    stumps = []
    for _ in range(rounds):
        candidates, signed = rng.integers(len(kernels), size=_FEATURES_PER_ROUND), weights * labels
        below = np.cumsum([np.bincount(bins[feature], signed, _BIN_COUNT) for feature in candidates], axis=1)[:, :-1]
        edges = signed.sum() - 2 * below
        best, threshold = np.unravel_index(np.abs(edges).argmax(), edges.shape)
        feature, alpha = candidates[best], np.arctanh(np.clip(edges[best, threshold], -0.999, 0.999))
        weights *= np.exp(-alpha * labels * np.where(bins[feature] > threshold, 1, -1))
        weights /= weights.sum()
        stumps.append((kernels[feature], thresholds[feature, threshold], alpha))
    return Detector(*(np.array(column, np.float32) for column in zip(*stumps, strict=True)))
