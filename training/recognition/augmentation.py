"""Augmentation of aligned crops: occlusion, side lighting, grayscale and blur."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from facewarp._typing import FloatArray, ImageArray
from facewarp.imaging.geometry import ComplexPoints
from facewarp.recognition.preprocessing import ALIGNED_SIDE, ARCFACE_LANDMARKS

from .. import camera, covers

_OCCLUDERS = (
    covers.draw_sunglasses,
    covers.draw_mask,
    covers.draw_patch,
    covers.draw_scarf,
    covers.draw_hand,
    covers.draw_hat,
)
_OCCLUDER_PROBABILITIES = (0.24, 0.28, 0.28, 0.08, 0.06, 0.06)
_GRID = np.arange(ALIGNED_SIDE) + 1j * np.arange(ALIGNED_SIDE)[:, None]
_FACE_COORDINATES = (_GRID - ARCFACE_LANDMARKS[:2].mean()) / abs(ARCFACE_LANDMARKS[1] - ARCFACE_LANDMARKS[0])


def apply_occluder(
    rng: Generator, crop: ImageArray, landmarks: ComplexPoints, draw_occluder: Callable[[covers.Canvas], None]
) -> ImageArray:
    canvas = covers.Canvas(rng, crop, *landmarks)
    draw_occluder(canvas)
    return _to_uint8(canvas.pixels)


def apply_defocus(rng: Generator, crop: ImageArray, landmarks: ComplexPoints) -> ImageArray:
    return _to_uint8(cv2.GaussianBlur(crop.astype(np.float32), (0, 0), rng.uniform(0.8, 2.2)))


def apply_side_light(rng: Generator, crop: ImageArray, landmarks: ComplexPoints) -> ImageArray:
    return _to_uint8(camera.desaturate(camera.apply_side_light(rng, crop.astype(np.float32), _FACE_COORDINATES)))


def apply_squash(rng: Generator, crop: ImageArray, landmarks: ComplexPoints) -> ImageArray:
    """Simulate a portrait that was resized to a square."""
    factor, center = rng.uniform(1.06, 1.22), ARCFACE_LANDMARKS.mean()
    matrix = np.array([[factor, 0, center.real * (1 - factor)], [0, 1 / factor, center.imag * (1 - 1 / factor)]])
    return np.asarray(
        cv2.warpAffine(crop, matrix, (ALIGNED_SIDE, ALIGNED_SIDE), borderMode=cv2.BORDER_REPLICATE), np.uint8
    )


CONDITIONS: dict[str, Callable[[Generator, ImageArray, ComplexPoints], ImageArray]] = {
    **{
        name: partial(apply_occluder, draw_occluder=getattr(covers, f"draw_{name}"))
        for name in ("sunglasses", "mask", "patch", "scarf", "glasses")
    },
    "blur": apply_defocus,
    "squashed": apply_squash,
    "side light": apply_side_light,
    "gray": lambda rng, crop, landmarks: _to_uint8(camera.desaturate(crop.astype(np.float32))),
}
"""Single degradations by name."""


def augment_crop(rng: Generator, crop: ImageArray, landmarks: ComplexPoints) -> ImageArray:
    """Apply a random mix of identity-preserving degradations."""
    canvas, random = covers.Canvas(rng, crop, *landmarks), rng.random
    if random() < 0.05:
        covers.draw_glasses(canvas)
    if random() < 0.16:
        _OCCLUDERS[rng.choice(len(_OCCLUDERS), p=_OCCLUDER_PROBABILITIES)](canvas)
    image: FloatArray = canvas.pixels
    if is_side_lit := random() < 0.12:
        image = camera.apply_side_light(rng, image, _FACE_COORDINATES)
    if random() < 0.5:
        image = camera.jitter_exposure(rng, image)
    if random() < (0.6 if is_side_lit else 0.17):
        image = camera.desaturate(image)
    if random() < 0.12:
        image = camera.apply_blur(rng, image, 1.6)
    if random() < 0.15:
        image = camera.add_noise(rng, image, 2 if is_side_lit else 6)
    if random() < 0.1:
        left, right, top, bottom = rng.integers((14, 14, 12, 0), (28, 28, 38, 12)).tolist()
        inner = image[top : ALIGNED_SIDE - bottom, left : ALIGNED_SIDE - right]
        image = np.asarray(cv2.copyMakeBorder(inner, top, bottom, left, right, cv2.BORDER_REPLICATE), inner.dtype)
    return _to_uint8(image)


def _to_uint8(image: NDArray[Any]) -> ImageArray:
    return (image + 0.5).clip(0, 255).astype(np.uint8)
