"""Training examples: face and eye crops with jitter, synthetic occlusion and camera degradation."""

import cmath
from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from facewarp._typing import FloatArray, ImageArray
from facewarp.imaging.color import to_gray
from facewarp.imaging.geometry import ComplexPoints, SimilarityTransform, is_inside, to_xy_array
from facewarp.localization.attributes import ATTRIBUTE_NAMES, FACE_CROP, MAP_STRIDE
from facewarp.localization.crops import normalize_log_intensity
from facewarp.localization.eyes import EYE_CROP, MIRRORED_LIDS
from facewarp.localization.face import estimate_face_transform

from .. import camera, covers
from ..echoing import Example
from .faces import Faces

_OCCLUDER_PROBABILITIES = {
    covers.draw_mask: 0.08,
    covers.draw_patch: 0.18,
    covers.draw_scarf: 0.03,
    covers.draw_hand: 0.06,
    covers.draw_object: 0.05,
}
_MIRRORED_POINTS = [0, *(1 + np.array(MIRRORED_LIDS))]
_OCCLUDED_EYE_FRACTION = 0.2
_BROW_Y = -0.42  # above the eyes


def read_photo(faces: Faces, row: int) -> ImageArray:
    return np.asarray(cv2.imread(str(faces.photos[row]), cv2.IMREAD_COLOR_RGB))


def jitter_transform(
    rng: Generator, transform: SimilarityTransform, shift: float, deviation: float
) -> SimilarityTransform:
    x, y, log_scale, rotation = rng.standard_normal(4).tolist()
    return SimilarityTransform(
        transform.origin + transform.axis * shift * complex(x, y),
        transform.axis * cmath.exp(deviation * complex(log_scale, rotation)),
    )


def simulate_camera(rng: Generator, pixels: FloatArray, max_blur: float, gray_probability: float = 0.3) -> ImageArray:
    """Apply random exposure, desaturation, noise and a blur of at most `max_blur` pixels."""
    pixels = camera.jitter_exposure(rng, pixels)
    if rng.random() < gray_probability:
        pixels = camera.desaturate(pixels)
    if rng.random() < 0.15:
        pixels = pixels * np.float32(rng.uniform(0.2, 0.8))
    if rng.random() < 0.3:
        pixels = camera.apply_blur(rng, pixels, max_blur)
    if rng.random() < 0.3:
        pixels = camera.add_noise(rng, pixels, 0.06 * float(pixels[::4, ::4].mean()))
    return pixels.clip(0, 255).astype(np.uint8)


def make_face_example(rng: Generator, faces: Faces, row: int) -> Example:
    photo, true_transform = read_photo(faces, row), estimate_face_transform(*faces.parts[row].tolist())
    transform = jitter_transform(rng, true_transform, *((0.04, 0.05) if rng.random() < 0.7 else (0.1, 0.11)))
    corner = 0j
    if rng.random() < 0.3:
        photo, corner = _crop_tightly(rng, photo, true_transform)
    photo_transform = SimilarityTransform(transform.origin - corner, transform.axis)
    canvas = covers.Canvas(
        rng,
        FACE_CROP.crop(photo, photo_transform),
        *FACE_CROP.to_crop_coordinates(transform, faces.parts[row]).tolist(),
    )
    positions: Any = ((FACE_CROP.compute_grid(transform) - faces.parts[row, :2].mean()) / true_transform.axis).astype(
        np.complex64
    )
    states = {name: faces.states[name][row] for name in ATTRIBUTE_NAMES}
    if states["face_covered"] != 0:
        states["mouth_open"] = np.nan

    hull = np.zeros(positions.shape, np.uint8)
    cv2.fillConvexPoly(
        hull,
        cv2.convexHull(
            to_xy_array(FACE_CROP.to_crop_coordinates(transform, faces.border[row])).round().astype(np.int32)
        ),
        (1,),
    )
    visibility = _label_visibility(
        canvas, hull, positions, FACE_CROP.to_crop_coordinates(transform, faces.skin[row]), states
    )
    _draw_occluders(
        canvas,
        positions,
        hull,
        states,
        lambda: read_photo(faces, int(rng.integers(len(faces.photos) - faces.is_studio.sum()))),
    )
    visibility[canvas.hidden > 0.5] = 0

    pixels: FloatArray = canvas.pixels
    if rng.random() < 0.22:
        pixels = pixels * camera.apply_side_light(rng, np.ones_like(pixels), positions, spread=0.9) ** rng.uniform(
            1, 1.6
        )
    if rng.random() < 0.15:  # as `align` pads
        pixels[~is_inside(FACE_CROP.compute_grid(photo_transform), photo.shape)] = rng.choice(
            [0, 255, rng.uniform(0, 255)]
        )
    unknown_mask = np.where(
        is_inside(FACE_CROP.compute_grid(photo_transform, MAP_STRIDE), photo.shape), 0, np.float32(np.nan)
    )
    maps = np.stack(
        [
            _downsample_to_cells(visibility) + unknown_mask,
            _downsample_to_cells((hull & (positions.imag > _BROW_Y)).astype(np.float32)),
        ]
    )
    return {
        "input": normalize_log_intensity(simulate_camera(rng, pixels, 1.5)),
        "points": to_xy_array((faces.chin_and_lips[row] - transform.origin) / transform.axis),
        "pose": faces.pose[row],
        "states": [states[name] for name in ATTRIBUTE_NAMES],
        "maps": maps,
        "precision": 1 if faces.is_meshed[row] else 0.3,
    }


def mirror_face_example(example: Example) -> Example:
    return example | {
        "input": cv2.flip(example["input"], 1),
        "points": example["points"][_MIRRORED_POINTS] * (-1, 1),
        "pose": example["pose"] * (-1, 1),
        "maps": example["maps"][..., ::-1],
    }


def _crop_tightly(rng: Generator, photo: ImageArray, transform: SimilarityTransform) -> tuple[ImageArray, complex]:
    """Return a tight crop, and the position of its first pixel in `photo`."""
    left, right, top, bottom = transform.scale * rng.uniform((0.8, 0.8, 0.7, 0.95), (1.5, 1.5, 1.6, 1.8))
    x, y = max(0, int(transform.origin.real - left)), max(0, int(transform.origin.imag - top))
    part = photo[y : int(transform.origin.imag + bottom), x : int(transform.origin.real + right)]
    return (part, complex(x, y)) if part.size else (photo, 0j)


def _downsample_to_cells(plane: FloatArray) -> FloatArray:
    return np.asarray(cv2.resize(plane, None, fx=1 / MAP_STRIDE, fy=1 / MAP_STRIDE, interpolation=cv2.INTER_AREA))


def _label_visibility(
    canvas: covers.Canvas, hull: ImageArray, positions: ComplexPoints, skin: ComplexPoints, states: dict[str, float]
) -> FloatArray:
    """Label unoccluded face pixels as 1, others as 0 or NaN. No teacher separates hair from skin, so color does."""
    x, y = np.clip(to_xy_array(skin).round().astype(int), 0, (FACE_CROP.width - 1, FACE_CROP.height - 1)).T
    log_values = cv2.log(cv2.blur(canvas.pixels, (3, 3)) + 12)
    log_values -= np.median(log_values[y, x], axis=0)
    brightness, hue = log_values[..., 1], np.abs(log_values[..., 0] - log_values[..., 2])
    is_non_skin = (np.abs(brightness) > 0.45) | (hue > 0.22)
    forehead, temples = positions.imag < _BROW_Y - 0.05, (np.abs(positions.real) > 0.85) & (positions.imag < 0.8)
    visibility = np.ones(hull.shape, np.float32)
    visibility[is_non_skin & (forehead | temples)] = np.nan
    visibility[forehead & ((brightness < -0.85) | (hue > 0.45))] = 0
    if states["head_covered"] == 1:
        visibility[(positions.imag < _BROW_Y - 0.2) & is_non_skin] = 0
    if states["sunglasses"] != 0:
        eye_offset = np.minimum(np.abs(positions.real - canvas.left.real), np.abs(positions.real - canvas.right.real))
        squared_radius = (eye_offset / 0.42) ** 2 + ((positions.imag - 0.05) / 0.3) ** 2
        visibility[squared_radius < 2.2] = np.nan
        if states["sunglasses"] == 1:
            visibility[(squared_radius < 0.8) | ((squared_radius < 2.2) & (brightness < -0.7))] = 0
    if states["face_covered"] != 0:
        visibility[positions.imag > 0.25] = np.nan
        if states["face_covered"] == 1:
            visibility[np.abs(positions - canvas.mouth - 0.1j) < 0.3] = 0
    visibility[hull == 0] = 0
    return visibility


def _draw_occluders(
    canvas: covers.Canvas,
    positions: ComplexPoints,
    hull: ImageArray,
    states: dict[str, float],
    load_other_photo: Callable[[], ImageArray],
) -> None:
    """Draw random accessories and occluders, and update the attribute labels in `states`."""
    rng = canvas.rng
    if states["glasses"] == states["sunglasses"] == 0 and (draw := rng.random()) < 0.09:
        covers.draw_glasses(canvas, dark=draw < 0.045)
        states["sunglasses" if draw < 0.045 else "glasses"] = 1
    if states["head_covered"] == 0 and (draw := rng.random()) < 0.14:
        (covers.draw_hat if draw < 0.05 else covers.draw_headscarf if draw < 0.075 else covers.draw_bangs)(canvas)
        states["head_covered"] = float(draw < 0.075)
    choice = int(np.searchsorted(np.cumsum(list(_OCCLUDER_PROBABILITIES.values())), rng.random()))
    if choice == len(_OCCLUDER_PROBABILITIES):
        return
    accessory_mask, canvas.hidden = canvas.hidden, np.zeros_like(canvas.hidden)
    if (draw_occluder := list(_OCCLUDER_PROBABILITIES)[choice]) is covers.draw_object:
        covers.draw_object(canvas, load_other_photo())
    else:
        draw_occluder(canvas)
    eyes, mouth = (
        max(
            float(canvas.hidden[np.abs(positions - part) < 0.25].sum()) / (np.pi * (0.25 * abs(canvas.axis)) ** 2)
            for part in parts
        )
        for parts in ((canvas.left, canvas.right), (canvas.mouth,))
    )
    fraction = (canvas.hidden * hull)[positions.imag > _BROW_Y].sum() / max(1, hull[positions.imag > _BROW_Y].sum())
    if max(eyes, mouth) > 0.7 or fraction > 0.3:
        states["face_covered"] = 1
    elif fraction > 0.06:
        states["face_covered"] = 1 if states["face_covered"] == 1 else np.nan
    if mouth > 0.3:
        states["mouth_open"] = 0 if mouth > 0.8 else np.nan
    if eyes > 0.5:
        states["glasses"] = states["sunglasses"] = np.nan
    if states["head_covered"] == 0 and canvas.hidden[positions.imag < -0.7].sum() > 0.15 * FACE_CROP.pixels_per_unit**2:
        states["head_covered"] = np.nan
    np.maximum(canvas.hidden, accessory_mask, out=canvas.hidden)


def make_eye_examples(rng: Generator, faces: Faces, row: int) -> list[Example]:
    """Return both eyes as left eyes. A synthetically occluded eye keeps its `points`; other hidden eyes have none."""
    photo, axis = read_photo(faces, row), estimate_face_transform(*faces.parts[row].tolist()).axis
    examples = []
    for side in 0, 1:
        yaw_away = faces.pose[row, 0] * (2 * side - 1)
        is_unknown = faces.states["sunglasses"][row] == 1 or yaw_away > 62
        if not (is_unknown or faces.is_meshed[row]):
            continue
        is_patched = rng.random() < _OCCLUDED_EYE_FRACTION
        shift = 0.08 if is_patched or rng.random() < 0.3 else 0.025
        transform = jitter_transform(rng, SimilarityTransform(faces.parts[row, side], axis), shift, 0.08)
        positions = EYE_CROP.to_crop_coordinates(transform, faces.parts[row])
        canvas = covers.Canvas(rng, EYE_CROP.crop(photo, transform), *positions.tolist())
        if (draw := rng.random()) < 0.12 and faces.states["glasses"][row] == 0:
            covers.draw_glasses(canvas, dark=draw < 0.02)
        if is_patched:
            (covers.draw_patch if rng.random() < 0.3 else partial(covers.draw_eye_patch, side=side))(canvas)
        is_hidden = is_unknown or not canvas.is_unoccluded(positions)[side]
        pixels = canvas.pixels
        if rng.random() < 0.2:
            pixels = pixels * np.exp(0.6 * canvas.noise(3, 3) - rng.uniform(0.2, 2))
        log_values = normalize_log_intensity(to_gray(simulate_camera(rng, pixels, 1.6, gray_probability=0)))
        points = (faces.eyes[row, side] - transform.origin) / transform.axis
        if side:
            log_values, points = log_values[:, ::-1], -points[_MIRRORED_POINTS].conj()
        examples.append(
            {
                "input": log_values[..., None],
                "points": to_xy_array(points) + (np.nan if is_unknown else 0),
                "hidden": is_hidden,
                "shut": 0 if is_hidden else faces.states["eyes_shut"][row],
            }
        )
    return examples
