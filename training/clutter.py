"""Synthetic negatives of kinds that photo collections lack: print, patterns and plain walls."""

import string

import cv2
import numpy as np
from numpy.random import Generator

from facewarp._typing import FloatArray, ImageArray

SIDE = 256
_LAYER_PROBABILITIES = {"shapes": 0.15, "room": 0.25, "wall": 0.2, "noise": 0.1, "text": 0.2, "pattern": 0.1}
_LETTERS = list(string.ascii_letters + string.digits + "    .,-=oO0")


def sample_smooth_noise(rng: Generator, cells: int | np.integer, side: int = SIDE) -> FloatArray:
    """Noise of about unit deviation, with `cells` bumps along a side."""
    bumps = rng.standard_normal((int(cells), int(cells)), np.float32)
    return np.asarray(cv2.resize(bumps, (side, side), interpolation=cv2.INTER_CUBIC))


def draw_clutter(rng: Generator) -> ImageArray:
    """Layers of shapes, textures and text, cut together along random outlines."""
    image = _draw_layer(rng)
    for _ in range(rng.integers(0, 4)):
        mask = np.zeros((SIDE, SIDE), np.uint8)
        cv2.fillConvexPoly(mask, cv2.convexHull(rng.integers(-60, SIDE + 60, (5, 2), np.int32)), 1)
        image = np.where(mask, _draw_layer(rng), image)
    if rng.random() < 0.4:  # folds, as of cloth
        x, y = np.meshgrid(*[np.arange(SIDE, dtype=np.float32)] * 2)
        dx, dy = (rng.uniform(2, 9) * sample_smooth_noise(rng, rng.integers(4, 14)) for _ in "xy")
        image = np.asarray(cv2.remap(image, x + dx, y + dy, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT))
    image *= 1 + rng.uniform(0, 0.25) * sample_smooth_noise(rng, rng.integers(3, 16))
    image += rng.uniform(0, 5) * sample_smooth_noise(rng, rng.integers(20, 128))
    return np.clip(cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.5)), 0, 255).astype(np.uint8)


def _draw_layer(rng: Generator) -> FloatArray:
    kind = rng.choice(list(_LAYER_PROBABILITIES), p=list(_LAYER_PROBABILITIES.values()))
    if kind == "noise":
        slope = rng.uniform(0.2, 1.2)
        noise = np.sum([sample_smooth_noise(rng, cells) / cells**slope for cells in (4, 9, 20, 45, 100)], axis=0)
        if rng.random() < 0.35:  # streaks, as of wood or hair
            noise = np.rot90(cv2.resize(noise[: rng.integers(12, 80)], (SIDE, SIDE)), int(rng.integers(2)))
        noise = (noise - noise.mean()) / noise.std()
        noise = (noise, np.tanh(3 * noise), 1 - 2 * np.abs(noise))[rng.integers(3)]
        return rng.uniform(60, 190) + rng.uniform(4, 60) * noise
    canvas = np.full((SIDE, SIDE), rng.integers(256), np.uint8)
    {"shapes": _draw_shapes, "room": _draw_room, "wall": _draw_wall, "text": _draw_text, "pattern": _draw_pattern}[
        kind
    ](rng, canvas)
    angle = rng.normal(0, 4) if rng.random() < 0.7 else rng.uniform(0, 360)
    rotation = cv2.getRotationMatrix2D((SIDE / 2, SIDE / 2), angle, 1)
    return cv2.warpAffine(canvas, rotation, (SIDE, SIDE), borderMode=cv2.BORDER_REFLECT).astype(np.float32)


def _draw_shapes(rng: Generator, canvas: ImageArray) -> None:
    for size in np.sort(3 / rng.uniform(0.03, 0.8, rng.integers(20, 250)))[::-1]:
        x, y, tone, angle = rng.integers(0, 256, 4).tolist()
        axes = int(size), int(size * rng.uniform(0.1, 1))
        cv2.ellipse(canvas, (x, y), axes, angle, 0, 360 if angle % 4 else 180, tone, -1 if angle % 5 else 2)


def _draw_room(rng: Generator, canvas: ImageArray) -> None:
    for size in np.sort(6 / rng.uniform(0.03, 0.7, rng.integers(8, 140)))[::-1]:
        x, y, tone, style = rng.integers(0, 256, 4).tolist()
        width, height = (size * np.exp(rng.normal(0, 0.8, 2))).astype(int).tolist()
        corner = x - width // 2, y - height // 2
        if style % 6:
            cv2.rectangle(canvas, (*corner, width, height), tone, -1 if style % 4 else 1 + style % 3)
        else:
            cv2.line(canvas, corner, (x + width * (style % 5 - 2), y + height), tone, 1 + style % 5)


def _draw_wall(rng: Generator, canvas: ImageArray) -> None:
    """A few small things on a plain background, which is how most false faces look."""
    background = int(canvas[0, 0])
    for _ in range(rng.integers(4, 40)):
        (x, y), (width, height) = (
            rng.integers(0, SIDE, 2).tolist(),
            np.exp(rng.uniform(0.5, 3.4, 2)).astype(int).tolist(),
        )
        tone, style = int(np.clip(background + rng.normal(-15, 60), 0, 255)), rng.integers(6)
        for shift in (0, int(rng.integers(15, 60)))[: rng.integers(1, 3)]:
            if style < 3:
                cv2.rectangle(canvas, (x + shift, y, width, height), tone, -1 if style else 2)
            else:
                cv2.ellipse(canvas, (x + shift, y), (width // 2, height // 2), 0, 0, 360, tone, -1 if style > 3 else 2)


def _draw_text(rng: Generator, canvas: ImageArray) -> None:
    scale, font = np.exp(rng.uniform(-1, 1)), int(rng.integers(8))
    ink = (int(canvas[0, 0]) + int(rng.integers(80, 176))) % 256
    weight = 1 + int(scale * rng.uniform(0, 3))
    for y in range(10, SIDE + 20, int(scale * rng.uniform(24, 40))):
        cv2.putText(canvas, "".join(rng.choice(_LETTERS, 45)), (-5, y), font, scale, ink, weight, cv2.LINE_AA)


def _draw_pattern(rng: Generator, canvas: ImageArray) -> None:
    width, height = rng.integers(6, 60, 2).tolist()
    cells = rng.integers(0, 256, rng.integers(1, 6, 2).tolist(), np.uint8)
    tile = cv2.resize(cells, (width, height), interpolation=int(rng.integers(3)))
    canvas[:] = np.tile(tile, (SIDE // height + 1, SIDE // width + 1))[:SIDE, :SIDE]
