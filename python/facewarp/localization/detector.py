"""Face detection: a single-shot detector on an image pyramid, then one pass of a refinement network per candidate.

Everything here is in the image as viewed. A face that lies on its side is a face with a large roll. A face's size is
the longer side of its box, in pixels, and points are x + iy.
"""

import cmath
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from .._typing import FloatArray, ImageArray
from .._validation import validate_number
from ..imaging.geometry import ComplexPoints, SimilarityTransform
from ..imaging.resample import crop_square, downsample
from ..io.images import read_rgb
from ..io.models import load_bundled_arrays, load_bundled_network
from . import detector_layout as layout
from .crops import sigmoid
from .ghosts import GhostTest

MIN_FACE_SIZE_LIMIT = 12
"""The lowest `min_face_size`, in pixels."""

_DEFAULT_FACE_SIZE = 24
_DEFAULT_FACE_FRACTION = 1 / 150  # of √(width × height); it exceeds the size above from 13 megapixels on
_SIZE_TOLERANCE = 0.8  # a face of the minimum size may be measured this much smaller
_FINEST_LEVEL_SIZE = 18  # pixels of the finest pyramid level that a face of the minimum size covers
_COARSE_LEVEL_SIZE = 21  # the other levels leave smaller faces to the next finer one
_PYRAMID_STEP = 4
_THUMBNAIL_SIDE = 96  # √(width × height) of the coarsest level
_TILE_SIDE, _TILE_MARGIN = 1280, 64
_MIN_BILINEAR_SCALE = 0.62  # the detector is trained on such reductions without antialiasing
_BATCH_SIZE = 32

_MIN_CANDIDATE_LOGIT = -2.5
_OPTIMISTIC_REFINER_LOGIT = 5.5  # a candidate that would be rejected even with this logit is not refined
_HIGH_CONFIDENCE_LOGIT = 3.0
_MAX_OVERLAP = 0.3  # intersection over union


@dataclass(frozen=True, kw_only=True)
class DetectorConfig:
    """The options of `locate_all`, which documents them."""

    min_face_size: float | None = None
    min_confidence: float | None = None
    min_relative_size: float = 0

    def __post_init__(self) -> None:
        if self.min_face_size is not None:
            validate_number("min_face_size", self.min_face_size, MIN_FACE_SIZE_LIMIT, 1e6)
        if self.min_confidence is not None:
            validate_number("min_confidence", self.min_confidence, 0, 1)
        validate_number("min_relative_size", self.min_relative_size, 0, 1)


@dataclass(frozen=True)
class Detection:
    """One face."""

    center: complex
    size_wh: tuple[float, float]
    """Of the box, along the face's own axes."""
    direction: complex
    """The unit vector from the face's left to its right."""
    landmarks: list[complex]
    """The eyes, the nose tip and the mouth corners."""
    is_visible: list[bool]
    """For the left eye, the right eye and the mouth."""
    yaw: float
    logit: float
    """The log-odds that this is a face."""
    features: list[float]
    """The inputs of the score fusion."""

    @property
    def confidence(self) -> float:
        """The probability that this is a face."""
        return 0.5 + 0.5 * math.tanh(self.logit / 2)

    @property
    def size(self) -> float:
        """The longer side of the box."""
        return max(self.size_wh)

    @property
    def is_final(self) -> bool:
        """Whether the confidence is so high that finer levels need not examine the face again."""
        return self.logit >= _HIGH_CONFIDENCE_LOGIT

    @property
    def transform(self) -> SimilarityTransform:
        """The transform from face sizes, relative to the center and along the face's axes, to pixels."""
        return SimilarityTransform(self.center, self.size * self.direction)


class _Candidates(NamedTuple):
    centers: ComplexPoints
    axes: ComplexPoints
    """Each is as long as the face's size, and points from its left to its right."""
    quarter_turns: NDArray[np.int64]
    logits: FloatArray

    def select(self, indices: NDArray[np.bool_] | list[int] | slice) -> _Candidates:
        return _Candidates(self.centers[indices], self.axes[indices], self.quarter_turns[indices], self.logits[indices])


def detect_faces(image: ImageArray, config: DetectorConfig) -> Iterator[Detection]:
    """Yield the main face, then the others by decreasing confidence.

    The pyramid is scanned from coarse to fine, and only until no smaller face could be the main one. The remaining
    levels are scanned when the second face is requested.
    """
    image_side = math.sqrt(image.shape[0] * image.shape[1])
    min_size = config.min_face_size or max(_DEFAULT_FACE_SIZE, _DEFAULT_FACE_FRACTION * image_side)
    default_confidence = float(load_bundled_arrays("detector_calibration")["default_min_confidence"])
    min_confidence = default_confidence if config.min_confidence is None else config.min_confidence
    image_center = complex(image.shape[1] - 1, image.shape[0] - 1) / 2

    def compute_rank(size: float, logit: float = math.inf, center: complex = image_center) -> float:
        """Among confident faces, the main one is large and central."""
        return min(logit, _HIGH_CONFIDENCE_LOGIT) + 4 * math.log(size) - 6 * abs(center - image_center) / image_side

    def get_rank(detection: Detection) -> float:
        return compute_rank(detection.size, detection.logit, detection.center)

    def scan_level(scale: float, min_size: float, previous: list[Detection]) -> list[Detection]:
        final = [detection for detection in previous if detection.is_final]
        candidates = _find_candidates(image, scale, min_size)
        optimistic_logits, _ = _fuse_logits(
            image, candidates, np.full(len(candidates.logits), _OPTIMISTIC_REFINER_LOGIT)
        )
        is_promising = sigmoid(optimistic_logits) >= min(min_confidence, default_confidence)
        candidates = _suppress_candidates(candidates.select(is_promising), final)
        detections = [
            detection
            for detection in _refine_candidates(image, candidates)
            if detection.confidence >= min_confidence and detection.size >= min_size
        ]
        return _suppress_detections(previous + detections) if detections else previous

    scales = _compute_level_scales(image_side, _FINEST_LEVEL_SIZE / min_size)
    detections: list[Detection] = []
    ranked: list[Detection] = []
    scanned_size = math.inf  # larger faces have been looked for
    while scales:
        scale = scales.pop(0)
        scanned_size = max(_COARSE_LEVEL_SIZE / scale if scales else 0, _SIZE_TOLERANCE * min_size)
        detections = scan_level(scale, scanned_size, detections)
        ranked = sorted(detections, key=get_rank, reverse=True)
        if ranked and ranked[0].is_final and get_rank(ranked[0]) >= compute_rank(scanned_size):
            break
    if not ranked:
        return
    main_face = _select_main_face(image, ranked)
    yield _refine_geometry(image, main_face)

    relative_size = config.min_relative_size * main_face.size
    if relative_size > min_size and scales:
        min_size, last_scale = relative_size, scale
        scales = _compute_level_scales(image_side, _FINEST_LEVEL_SIZE / min_size)
        scales = [scale for scale in scales if scale > last_scale] if min_size < scanned_size else []
    for scale in scales:
        level_size = _COARSE_LEVEL_SIZE / scale if scale < scales[-1] else _SIZE_TOLERANCE * min_size
        detections = scan_level(scale, level_size, detections)
    others = _suppress_detections([replace(main_face, logit=math.inf), *detections])[1:]
    is_ghost = GhostTest(image, main_face.transform)
    for detection in sorted(others, key=lambda detection: detection.logit, reverse=True):
        if detection.size >= relative_size and not is_ghost(detection.transform):
            yield _refine_geometry(image, detection)


def _select_main_face(image: ImageArray, ranked: Sequence[Detection]) -> Detection:
    """Return the first of `ranked`, unless it is the ghost image of the second."""
    return ranked[1] if len(ranked) > 1 and GhostTest(image, ranked[1].transform)(ranked[0].transform) else ranked[0]


def _compute_level_scales(image_side: float, finest_scale: float) -> list[float]:
    """Return the pyramid's scales from coarse to fine. The coarsest is a thumbnail, which is enough for a portrait."""
    thumbnail_scale, scales = _THUMBNAIL_SIDE / image_side, [finest_scale]
    while scales[0] > 1.5 * _PYRAMID_STEP * thumbnail_scale:
        scales.insert(0, scales[0] / _PYRAMID_STEP)
    return [thumbnail_scale, *scales] if scales[0] > 1.5 * thumbnail_scale else scales


def _find_candidates(image: ImageArray, scale: float, min_size: float) -> _Candidates:
    """Run the detector on one pyramid level. It works in overlapping tiles, so its memory is bounded."""
    margin, tiles = math.ceil(_TILE_MARGIN / scale), []
    y_edges, x_edges = (
        [side * index // count for index in range(count + 1)]
        for side in image.shape[:2]
        for count in [math.ceil(side * scale / _TILE_SIDE)]
    )
    for (top, bottom), (left, right) in itertools.product(itertools.pairwise(y_edges), itertools.pairwise(x_edges)):
        x, y = max(left - margin, 0), max(top - margin, 0)
        tile = _scan_tile(image[y : bottom + margin, x : right + margin], scale)
        tiles.append(tile._replace(centers=tile.centers + complex(x, y)))
    candidates = _Candidates(*(np.concatenate(arrays) for arrays in zip(*tiles, strict=True)))
    return candidates.select(np.abs(candidates.axes) >= min_size)


def _scan_tile(tile: ImageArray, scale: float) -> _Candidates:
    height, width = (max(round(side * scale), 1) for side in tile.shape[:2])
    if scale > _MIN_BILINEAR_SCALE:
        level = cv2.resize(tile, (width, height))
    else:
        level = downsample(tile, (width, height), 4 if width * height < 2**15 else 2)
    level = cv2.copyMakeBorder(cv2.LUT(level, layout.TONE_CURVE), 0, -height % 32, 0, -width % 32, cv2.BORDER_CONSTANT)
    outputs = load_bundled_network("detector").run(read_rgb(np.asarray(level))[np.newaxis])
    rows, origins, turns, strides = [], [], [], []
    for stride, output in zip(layout.STRIDES, outputs, strict=True):
        logits = np.ascontiguousarray(output[0, :, :, layout.CELL_LOGITS])
        y, x, channels = np.unravel_index(np.flatnonzero(logits > _MIN_CANDIDATE_LOGIT), logits.shape)
        rows.append(output[0, y, x])
        origins.append(x + 1j * y)
        turns.append(channels)
        strides += [stride] * len(x)
    cells, quarter_turns, cell_sizes = np.concatenate(rows), np.concatenate(turns), np.array(strides)
    indices = np.arange(len(cells))
    centers = (np.concatenate(origins) + cells[:, layout.CELL_OFFSET] @ (1, 1j) + (0.5 + 0.5j)) * cell_sizes
    centers = centers.real * (tile.shape[1] / width) + 1j * centers.imag * (tile.shape[0] / height) - (0.5 + 0.5j)
    log_axes = cells[:, layout.CELL_LOG_SIZE] + 1j * cells[:, layout.CELL_ROLLS][indices, quarter_turns]
    axes = layout.ANCHOR_SIZE / scale * cell_sizes * np.exp(log_axes / layout.REGRESSION_GAIN) * 1j**quarter_turns
    return _Candidates(centers, axes, quarter_turns, cells[indices, quarter_turns])


def _refine_candidates(image: ImageArray, candidates: _Candidates) -> Iterator[Detection]:
    for start in range(0, len(candidates.logits), _BATCH_SIZE):
        batch = candidates.select(slice(start, start + _BATCH_SIZE))
        crops = [
            _crop_face(image, SimilarityTransform(center, axis))
            for center, axis in zip(batch.centers.tolist(), batch.axes.tolist(), strict=True)
        ]
        outputs = load_bundled_network("refiner")(np.array(crops))
        logits, features = _fuse_logits(image, batch, outputs[:, layout.LOGIT_COLUMN])
        yield from _decode_outputs(outputs, batch.centers, batch.axes, logits.tolist(), features.tolist())


def _refine_geometry(image: ImageArray, detection: Detection) -> Detection:
    """Measure an accepted face again, on a crop that is centered on it and on its mirror image. The score stays."""
    if detection.size < layout.CROP_SIDE:
        return detection
    crop = _crop_face(image, detection.transform)
    plain, mirrored = load_bundled_network("refiner")(np.array([crop, crop[:, ::-1]]))
    outputs = (plain + layout.MIRRORED_SIGNS * mirrored[layout.MIRRORED_COLUMNS]) / 2
    centers, axes = np.array([detection.transform]).T
    return next(_decode_outputs(outputs[np.newaxis], centers, axes, [detection.logit], [detection.features]))


def _crop_face(image: ImageArray, transform: SimilarityTransform) -> ImageArray:
    return read_rgb(crop_square(image, transform, layout.CROP_SIDE, layout.CROP_SPAN))


def _decode_outputs(
    outputs: FloatArray, centers: ComplexPoints, axes: ComplexPoints, logits: list[float], features: list[list[float]]
) -> Iterator[Detection]:
    """Map the refinement network's rows from their crops to the image."""
    yaw_scale = load_bundled_arrays("detector_calibration")["yaw_scale"]
    half_axes = axes[:, np.newaxis] * (layout.CROP_SPAN / 2)
    points = centers[:, np.newaxis] + half_axes * outputs[:, layout.POINT_COLUMNS].view(np.complex64)
    sizes_wh = np.abs(half_axes) * np.exp(outputs[:, layout.LOG_SIZE_COLUMNS])
    return map(
        Detection,
        points[:, 0].tolist(),
        map(tuple, sizes_wh.tolist()),
        _compute_directions(points).tolist(),
        points[:, 1:].tolist(),
        (outputs[:, layout.VISIBILITY_COLUMNS] > 0).tolist(),
        np.clip(yaw_scale * outputs[:, layout.YAW_COLUMN], -90, 90).tolist(),
        logits,
        features,
        strict=True,
    )


def _fuse_logits(
    image: ImageArray, candidates: _Candidates, refiner_logits: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the fused logits, and their (N, 3) features: both logits, and the log of the relative size."""
    fusion = load_bundled_arrays("detector_calibration")
    relative_sizes = np.abs(candidates.axes) / math.sqrt(image.shape[0] * image.shape[1])
    features = np.column_stack([candidates.logits, refiner_logits, np.log(relative_sizes.clip(1 / 8, 1))])
    return features @ fusion["weights"] + fusion["bias"], features


def _suppress_candidates(candidates: _Candidates, final: Sequence[Detection]) -> _Candidates:
    """Keep the best candidate of each quarter turn at each position, unless one of the `final` detections is there."""
    remaining = []
    for quarter_turn in set(candidates.quarter_turns.tolist()):
        members = np.flatnonzero(candidates.quarter_turns == quarter_turn)
        indices = _suppress_overlaps(
            [detection.center for detection in final] + candidates.centers[members].tolist(),
            [detection.size for detection in final] + np.abs(candidates.axes[members]).tolist(),
            [math.inf] * len(final) + candidates.logits[members].tolist(),
        )
        remaining += [int(members[index - len(final)]) for index in indices if index >= len(final)]
    return candidates.select(remaining)


def _suppress_detections(detections: Sequence[Detection]) -> list[Detection]:
    indices = _suppress_overlaps(
        [detection.center for detection in detections],
        [detection.size for detection in detections],
        [detection.logit for detection in detections],
    )
    return [detections[index] for index in indices]


def _suppress_overlaps(centers: Sequence[complex], sizes: Sequence[float], logits: Sequence[float]) -> list[int]:
    """Non-maximum suppression of squares. Returns the indices that remain, by decreasing logit."""
    boxes = [(z.real - size / 2, z.imag - size / 2, size, size) for z, size in zip(centers, sizes, strict=True)]
    scores = [min(logit, 100) + 100 for logit in logits]  # OpenCV needs positive scores
    return np.asarray(cv2.dnn.NMSBoxes(boxes, scores, 0, _MAX_OVERLAP), int).tolist()


def _compute_directions(points: NDArray[np.complexfloating]) -> ComplexPoints:
    """Return the unit vector from each face's left to its right, given its six points of shape (N, 6)."""
    return np.exp(1j * (np.angle(points @ layout.DOWN_WEIGHTS) - cmath.pi / 2))
