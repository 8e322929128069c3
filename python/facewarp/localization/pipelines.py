"""The two localization pipelines, each as a stream of `Face` objects with the main face first."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from .._typing import ImageArray
from ..imaging.geometry import SimilarityTransform, rot90_point, rot90_shape, to_complex, to_xy
from .detector import Detection, DetectorConfig, detect_faces
from .face import (
    BOX_SIDE,
    DEFERRED,
    LANDMARK_NAMES,
    Evidence,
    Face,
    clip_bbox,
    compute_face_box,
    count_quarter_turns,
    estimate_face_transform,
    infer_landmarks,
    unrotate_landmarks,
)
from .measurements import LazyMeasurements, clip_parts, clip_point
from .paper.appearance import MIN_FIT_CONFIDENCE, AppearanceModel
from .paper.voting import search_votes

_MIN_EYE_DISTANCE = 0.12  # in face units; it gives a profile's eye line a direction
_MAX_PLOTTED_CANDIDATES = 50


def iter_detected_faces(image: ImageArray, config: DetectorConfig) -> Iterator[Face]:
    """Run the default pipeline."""
    main_turns = None
    for detection in detect_faces(image, config):
        quarter_turns = count_quarter_turns(detection.direction, main_turns or 0)
        main_turns = quarter_turns if main_turns is None else main_turns
        yield _create_detected_face(image, detection, quarter_turns)


def iter_voted_faces(image: ImageArray, config: DetectorConfig) -> Iterator[Face]:
    """Run the paper's pipeline up to its vote, without the appearance model."""
    candidates, votes = search_votes(image)
    votes = [
        vote
        for vote in votes
        if vote.confidence >= (config.min_confidence or 0)
        and BOX_SIDE * vote.transform.scale >= (config.min_face_size or 0)
    ]
    if not votes:
        return
    quarter_turns = count_quarter_turns(votes[0].transform.axis)
    shape_hw = rot90_shape(image.shape, quarter_turns)

    def rotate_points(points: Sequence[complex]) -> tuple[complex, ...]:
        return tuple(rot90_point(point, image.shape, quarter_turns) for point in points)

    boxes = tuple(
        compute_face_box(SimilarityTransform(rotate_points([box.origin])[0], box.axis / BOX_SIDE), shape_hw)
        for box, _ in candidates[:_MAX_PLOTTED_CANDIDATES]
    )
    for vote in votes:
        if vote.transform.scale >= config.min_relative_size * votes[0].transform.scale:
            face = create_face(image, quarter_turns, vote.parts, vote.is_visible, vote.confidence)
            evidence = Evidence(boxes, rotate_points(vote.detected), rotate_points(vote.symmetry_line))
            yield dataclasses.replace(face, evidence=evidence)


def fit_appearance(image: ImageArray, face: Face, model: AppearanceModel) -> Face:
    """Return the face with the appearance model's eyes, if its fit is good enough (the paper's section 3.6)."""
    left_eye, right_eye, mouth = unrotate_landmarks(face, image.shape)
    fit, quarter_turns = model.fit(image, to_xy(left_eye), to_xy(right_eye)), face.rotation // 90
    if fit.confidence < MIN_FIT_CONFIDENCE:
        return face
    parts = complex(*fit.left_eye), complex(*fit.right_eye), mouth
    is_visible = [name not in face.guessed for name in LANDMARK_NAMES]
    fitted_shape = tuple(rot90_point(point, image.shape, quarter_turns) for point in to_complex(fit.shape).tolist())
    return dataclasses.replace(
        create_face(image, quarter_turns, parts, is_visible, face.confidence),
        refined=True,
        yaw=face.yaw,
        evidence=dataclasses.replace(face.evidence, fitted_shape=fitted_shape),
        viewed_geometry=face.viewed_geometry,
    )


def create_face(
    image: ImageArray, quarter_turns: int, parts: Sequence[complex], is_visible: Sequence[bool], confidence: float
) -> Face:
    """Create a face from its final eyes and mouth, which are given in the image as viewed."""
    shape_hw, viewed_transform = rot90_shape(image.shape, quarter_turns), estimate_face_transform(*parts)
    upright_parts = [rot90_point(point, image.shape, quarter_turns) for point in parts]
    (left_eye, right_eye, mouth), guessed = clip_parts(upright_parts, is_visible, shape_hw)
    side = BOX_SIDE * viewed_transform.scale
    return Face(
        to_xy(left_eye),
        to_xy(right_eye),
        to_xy(mouth),
        compute_face_box(estimate_face_transform(*upright_parts), shape_hw),
        confidence,
        guessed=guessed,
        rotation=90 * quarter_turns,
        measurements=LazyMeasurements(image, 90 * quarter_turns, upright_parts, is_visible, refines_eyes=False),
        viewed_geometry=(clip_bbox(viewed_transform.origin, (side, side), image.shape), infer_landmarks(*parts)),
    )


def _create_detected_face(image: ImageArray, detection: Detection, quarter_turns: int) -> Face:
    shape_hw = rot90_shape(image.shape, quarter_turns)
    landmarks = tuple(rot90_point(point, image.shape, quarter_turns) for point in detection.landmarks)
    left_eye, right_eye, mouth = *landmarks[:2], (landmarks[3] + landmarks[4]) / 2
    transform = estimate_face_transform(left_eye, right_eye, mouth)
    if ((right_eye - left_eye) / transform.axis).real < _MIN_EYE_DISTANCE:
        midpoint, offset = (left_eye + right_eye) / 2, _MIN_EYE_DISTANCE * transform.axis / 2
        left_eye, right_eye = midpoint - offset, midpoint + offset
        transform = estimate_face_transform(left_eye, right_eye, mouth)
    # The bounding box of the face's ellipse.
    (width, height), cosine, sine = detection.size_wh, detection.direction.real, detection.direction.imag
    size_wh = math.hypot(width * cosine, height * sine), math.hypot(width * sine, height * cosine)
    parts, rotation = (left_eye, right_eye, mouth), 90 * quarter_turns
    return Face(
        left_eye=DEFERRED,
        right_eye=DEFERRED,
        mouth=to_xy(clip_point(mouth, shape_hw)),
        box=compute_face_box(transform, shape_hw),
        confidence=detection.confidence,
        refined=DEFERRED,
        guessed=DEFERRED,
        rotation=rotation,
        yaw=detection.yaw,
        evidence=Evidence(parts=landmarks),
        measurements=LazyMeasurements(image, rotation, parts, detection.is_visible, refines_eyes=True),
        viewed_geometry=(clip_bbox(detection.center, size_wh, image.shape), detection.landmarks),
    )
