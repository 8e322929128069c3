"""The thresholds that turn a photo's measurements into faults."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._typing import ImageArray
from ..io.models import load_bundled_arrays
from ..localization import Face, Outline, Quality
from . import metrics
from .background import Background, VisibleEdges
from .faults import Fault, Reason
from .formats import Format


class _Thresholds(NamedTuple):
    review: float
    reject: float


_MIN_FACE_SIZE = _Thresholds(review=45, reject=25)  # `Face.size`, in pixels
_MAX_UPSCALING = 3
_MIN_SHARPNESS = _Thresholds(review=1.1, reject=0.5)
_MIN_SHARPNESS_WITHOUT_EYES = 0.85  # the eyes have most of a face's edges
_SHARPNESS_EXPOSURE_EXPONENT = 0.5  # gives the groups of FairFace's training faces the same median
_MAX_YAW = _Thresholds(review=20, reject=40)  # in degrees, as are the next three
_MAX_PITCH = 25
_MAX_ROLL = 15
_MAX_GAZE_XY = (18, 28)  # the eyelids make the vertical estimate less certain
_MAX_ATTRIBUTE_PROBABILITY = _Thresholds(review=0.5, reject=0.95)
_MAX_EXPRESSION_PROBABILITY = 0.7  # for closed eyes and an open mouth: narrow eyes and full lips are no faults
_MAX_CLIPPED_FRACTION = 0.3
_MAX_LIGHT_ASYMMETRY = 0.18
_LIGHT_ASYMMETRY_OFFSET = 0.6
_MAX_BACKGROUND_RESIDUAL = 20  # of 255, as is the next
_MIN_BACKGROUND_INTENSITY = 75
_MAX_GLARE = 0.05
_MAX_GLARE_WITH_GLASSES = 0.02
_MAX_BLOCKINESS = 0.2
_MIN_COLORFULNESS = 1.4
_HEAD_SIZE_TOLERANCE = 0.005  # of the card's height
_MAX_SLIGHT_PADDING = 0.05  # of the card's area

# Intensities, from 0 to 1, of what should be white. Skin is never judged: its intensity depends on the person.
_MIN_WHITE_INTENSITY = _Thresholds(review=0.3, reject=0.15)
_MIN_BRIGHTEST_INTENSITY = 0.45

# Each fault, with the checks that it triggers falsely.
_SIDE_EFFECTS = {
    Fault.TOO_SMALL: {Fault.BLURRED, Fault.PIXELATED},
    Fault.PIXELATED: {Fault.BLURRED, Fault.BUSY_BACKGROUND, Fault.COLOR_CAST, Fault.GLARE},
    Fault.SUNGLASSES: {
        Fault.GLASSES,
        Fault.EYES_CLOSED,
        Fault.LOOKING_AWAY,
        Fault.GLARE,
        Fault.UNCERTAIN_EYES,
        Fault.UNEVEN_LIGHT,
    },
    Fault.BLURRED: {Fault.EYES_CLOSED, Fault.LOOKING_AWAY, Fault.UNCERTAIN_EYES},
    Fault.GLARE: {Fault.EYES_CLOSED, Fault.LOOKING_AWAY, Fault.UNCERTAIN_EYES},
    Fault.EYES_CLOSED: {Fault.LOOKING_AWAY, Fault.UNCERTAIN_EYES},
    Fault.FACE_COVERED: {Fault.MOUTH_OPEN, Fault.TOO_BRIGHT, Fault.UNEVEN_LIGHT, Fault.COLOR_CAST},
    Fault.TURNED: {Fault.LOOKING_AWAY},
    Fault.TOO_DARK: {Fault.NOT_IN_COLOR, Fault.COLOR_CAST, Fault.DARK_BACKGROUND},
    Fault.TOO_BRIGHT: {Fault.GLARE},
    Fault.NOT_IN_COLOR: {Fault.COLOR_CAST},
    Fault.CUT_OFF: {Fault.TIGHT_CROP},
}


def check_face(
    image: ImageArray, face: Face, quality: Quality, background: Background, scale: float, has_manual_eyes: bool
) -> Iterator[Reason]:
    """Yield the faults of pose, attributes, lighting and image quality. `scale` is card pixels per image pixel."""
    if quality.second_face:
        yield Reason(Fault.TWO_FACES)
    if abs(face.yaw) > _MAX_YAW.review:
        yield _make_reason(Fault.TURNED, f"about {abs(face.yaw):.0f}°", abs(face.yaw) > _MAX_YAW.reject)
        if abs(face.yaw) > _MAX_YAW.reject:  # the other measurements assume a frontal face
            return
    elif abs(quality.pitch) > _MAX_PITCH:
        yield Reason(Fault.TURNED, f"about {abs(quality.pitch):.0f}° {'up' if quality.pitch > 0 else 'down'}")
    if face.size < _MIN_FACE_SIZE.review or scale > _MAX_UPSCALING:
        detail = f"{face.eye_distance:.0f} px between the eyes"
        yield _make_reason(Fault.TOO_SMALL, detail, face.size < _MIN_FACE_SIZE.reject)
    if abs(face.roll) > _MAX_ROLL:
        yield Reason(Fault.TILTED, f"{abs(face.roll):.0f}°")
    patch = metrics.crop_eye_region(image, face)
    has_glasses = quality.glasses > _MAX_ATTRIBUTE_PROBABILITY.reject
    has_glare = metrics.measure_glare(patch, has_glasses) > (_MAX_GLARE_WITH_GLASSES if has_glasses else _MAX_GLARE)
    if has_glare and not metrics.has_dark_lenses(patch):  # glare hides the eyes, and is classified as sunglasses
        quality = dataclasses.replace(quality, sunglasses=0)
    yield from _check_attributes(quality)
    yield from _check_lighting(image, quality)
    yield from _check_image_quality(image, face, quality, background, patch, has_glare)
    if not has_manual_eyes and (not face.refined or {"left_eye", "right_eye"} & set(face.guessed)):
        yield Reason(Fault.UNCERTAIN_EYES)


def check_framing(
    format: Format, head_fraction: float, segmentation: Outline, edges: VisibleEdges, visible_padding: float
) -> Iterator[Reason]:
    """Yield the faults of the framing. `head_fraction` is of the card's height, and `visible_padding` of its area."""
    head_edges = [edge for edge, region in edges.items() if region == "head"]
    if segmentation.is_cut_off and "top" not in head_edges:
        head_edges.insert(0, "top")
    is_rejected = visible_padding > 0 and not is_padding_slight(edges, visible_padding)
    if head_edges:
        yield _make_reason(Fault.CUT_OFF, f"at the {' and '.join(head_edges)}", is_rejected)
    if visible_padding:
        crossed_edges = [edge for edge, region in edges.items() if region] or list(edges)
        detail = f"the card runs past the photo's {' and '.join(crossed_edges) or 'edge'}"
        yield _make_reason(Fault.TIGHT_CROP, detail, is_rejected)
    min_head, max_head = format.head_range
    if format.head and not min_head - _HEAD_SIZE_TOLERANCE <= head_fraction <= max_head + _HEAD_SIZE_TOLERANCE:
        yield Reason(Fault.HEAD_SIZE, "too large" if head_fraction > max_head else "too small")


def check_background(background: Background, is_replaced: bool) -> Iterator[Reason]:
    """Yield the faults of the background, or those of the matte if it `is_replaced`."""
    if is_replaced:
        thresholds = load_bundled_arrays("matte_threshold")
        if background.matte_uncertainty > thresholds["plain" if is_plain(background) else "busy"]:
            yield Reason(Fault.UNCERTAIN_MATTE, "check the edge of the new background")
        return
    if background.residual is not None and not is_plain(background):
        yield Reason(Fault.BUSY_BACKGROUND)
    if background.intensity is not None and background.intensity < _MIN_BACKGROUND_INTENSITY:
        yield Reason(Fault.DARK_BACKGROUND)


def is_plain(background: Background) -> bool:
    """Return whether enough of the background is visible, and it is no more than a smooth shading."""
    return background.residual is not None and background.residual <= _MAX_BACKGROUND_RESIDUAL


def is_padding_slight(edges: VisibleEdges, padded_fraction: float) -> bool:
    """Return whether the padding is a narrow strip that cuts no part of the head."""
    return padded_fraction <= _MAX_SLIGHT_PADDING and "head" not in edges.values()


def suppress_side_effects(reasons: Sequence[Reason]) -> list[Reason]:
    """Return `reasons` without those that another of them is known to trigger falsely."""
    side_effects = {fault for reason in reasons for fault in _SIDE_EFFECTS.get(reason.fault, ())}
    return [reason for reason in reasons if reason.fault not in side_effects]


def _check_attributes(quality: Quality) -> Iterator[Reason]:
    rejectable = {
        Fault.EYES_CLOSED: 1 - min(quality.eyes_open),
        Fault.SUNGLASSES: quality.sunglasses,
        Fault.FACE_COVERED: quality.face_covered,
    }
    # These can have a legitimate cause, such as religion or health, so a reviewer must decide.
    review_only = {
        Fault.MOUTH_OPEN: quality.mouth_open,
        Fault.HEAD_COVERED: quality.head_covered,
        Fault.GLASSES: quality.glasses,
    }
    for fault, probability in (rejectable | review_only).items():
        is_expression = fault in (Fault.EYES_CLOSED, Fault.MOUTH_OPEN)
        if probability > (_MAX_EXPRESSION_PROBABILITY if is_expression else _MAX_ATTRIBUTE_PROBABILITY.review):
            yield _make_reason(fault, "", fault in rejectable and probability > _MAX_ATTRIBUTE_PROBABILITY.reject)
    if np.hypot(*np.divide(quality.gaze, _MAX_GAZE_XY)) > 1:
        yield Reason(Fault.LOOKING_AWAY)


def _check_lighting(image: ImageArray, quality: Quality) -> Iterator[Reason]:
    if quality.highlights < _MIN_BRIGHTEST_INTENSITY:
        white = max(quality.highlights, quality.eye_whites)
        if white < _MIN_WHITE_INTENSITY.review or max(white, _measure_brightest(image)) < _MIN_BRIGHTEST_INTENSITY:
            yield _make_reason(Fault.TOO_DARK, "", white < _MIN_WHITE_INTENSITY.reject)
    if quality.too_bright > _MAX_CLIPPED_FRACTION:
        yield Reason(Fault.TOO_BRIGHT)
    # Dark skin has more specular contrast, and a camera compresses light tones, so one lamp gives it a higher ratio.
    cheek_sum = 2 * quality.exposure
    if quality.uneven_light * cheek_sum / (cheek_sum + _LIGHT_ASYMMETRY_OFFSET) > _MAX_LIGHT_ASYMMETRY:
        yield Reason(Fault.UNEVEN_LIGHT)


def _check_image_quality(
    image: ImageArray, face: Face, quality: Quality, background: Background, patch: ImageArray, has_glare: bool
) -> Iterator[Reason]:
    if has_glare:
        yield Reason(Fault.GLARE)
    are_eyes_occluded = (
        has_glare
        or quality.sunglasses > _MAX_ATTRIBUTE_PROBABILITY.review
        or 1 - min(quality.eyes_open) > _MAX_EXPRESSION_PROBABILITY
    )
    # Under the same blur, dark skin measures sharper than light skin, as the eyes and highlights have more contrast.
    sharpness = quality.sharpness * math.exp(_SHARPNESS_EXPOSURE_EXPONENT * (quality.exposure - 0.5))
    if sharpness < (_MIN_SHARPNESS_WITHOUT_EYES if are_eyes_occluded else _MIN_SHARPNESS.review):
        yield _make_reason(Fault.BLURRED, "", sharpness < _MIN_SHARPNESS.reject)
    if metrics.measure_blockiness(image, face) > _MAX_BLOCKINESS:
        yield Reason(Fault.PIXELATED)
    card_colors = background.thumbnail[::2][background.inside_mask[::2]]
    if not len(card_colors):  # a manual framing that lies outside the photo
        return
    if metrics.measure_colorfulness(card_colors) < _MIN_COLORFULNESS:
        yield Reason(Fault.NOT_IN_COLOR)
    elif cast := metrics.detect_color_cast(patch, card_colors, background.visible_colors):
        yield Reason(Fault.COLOR_CAST, cast)


def _make_reason(fault: Fault, detail: str, is_rejected: bool) -> Reason:
    return Reason(fault, detail, "reject" if is_rejected else "review")


def _measure_brightest(image: ImageArray) -> float:
    step = max(1, min(image.shape[:2]) // 100)
    return float(np.percentile(image[::step, ::step], 99)) / 255
