"""Training batches: real portraits, as they are or composited over scenes and walls.

Positions are complex numbers x + iy in face units. The eyes are at y = -0.4 and the chin is near y = 1.5.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from .layout import CROP_SHAPE_HW, POSITION_STRIDE, compute_face_coordinates
from .shards import Item

type Array = NDArray[Any]

_WINDOW_SHAPE_HW = 160, 128  # it holds a 35×45 mm card, and takes half the time of the whole crop
_WHOLE_CROP_INTERVAL = 5  # in batches
_COMPOSITE_PROBABILITY = 0.65
_OUTSIDE_WEIGHT = 0.1  # of the loss outside the photo, where the border of the image and of alpha is replicated
_MAX_UNCERTAIN_FRACTION = 0.006  # of a portrait's area; the teacher has failed on most of those above it
_TORSO_TOP, _TORSO_HALF_WIDTH = 2.1, 2.3  # in face units
_LONG_HAIR_WEIGHT = 3  # the sampling weight of a portrait with hair or a scarf beside the neck
_BRIM_WEIGHT = 0.4  # and of one with a wide hat; both offset the composition of the sources


@dataclass(frozen=True)
class Portrait:
    """A model-labelled portrait."""

    original: Array
    """RGBA."""
    foreground: Array
    """RGBA without the old background's color at the edge."""
    origin: complex
    axis: complex

    def sample_alpha(self, *positions: complex) -> float:
        """Return the mean alpha at `positions`, from 0 to 1."""
        points = self.origin + self.axis * np.array([positions])
        return float(_remap_image(self.original, points.astype(np.complex64))[..., 3].mean()) / 255


def select_portraits(items: Iterable[Item]) -> Iterator[Portrait]:
    """Yield the portraits on which the teacher is confident, without the people who do not touch the subject."""
    for image, (origin, axis) in items:
        alpha = image[..., 3]
        _fill_torso(alpha, origin, abs(axis))
        components = cv2.connectedComponents((alpha > 12).view(np.uint8))[1]
        alpha *= components == components[round(origin.imag), round(origin.real)]
        uncertain_mask = cv2.erode(((alpha > 25) & (alpha < 230)).view(np.uint8), np.ones((5, 5), np.uint8))
        portrait = Portrait(image, _extend_foreground(image), origin, axis)
        has_body = portrait.sample_alpha(0, 1j, -1j, 2j, 2.8j - 0.8, 2.8j + 0.8) > 0.95
        if has_body and uncertain_mask.mean() < _MAX_UNCERTAIN_FRACTION:
            yield portrait


def _fill_torso(alpha: Array, origin: complex, unit: float) -> None:
    """Make alpha nondecreasing down the torso, in place. The teacher often fades dark clothes at the photo's edge."""
    left, right = (max(0, round(origin.real + side * _TORSO_HALF_WIDTH * unit)) for side in (-1, 1))
    torso = alpha[round(origin.imag + _TORSO_TOP * unit) :, left:right]
    torso[:] = np.maximum.accumulate(torso)


def _extend_foreground(image: Array) -> Array:
    """Spread the opaque colors outward, so that no fringe of the old background reveals the edge of a composite."""
    opacity = (image[..., 3] / np.float32(255)) ** 4
    weights = cv2.erode(opacity, np.ones((3, 3), np.uint8))[..., None] + np.float32(1e-8)
    sums = cv2.GaussianBlur(np.dstack([image[..., :3] * weights, weights]), (0, 0), 1.5)
    spread = sums[..., :3] / sums[..., 3:]
    colors = spread + opacity[..., None] * (image[..., :3] - spread)
    return np.dstack([cv2.convertScaleAbs(colors), image[..., 3]])


class BatchSynthesizer(torch.utils.data.IterableDataset[dict[str, Array]]):
    """An endless stream of batches of `images`, `coordinates`, `alpha` and loss `weights`."""

    def __init__(self, portraits: list[Portrait], backgrounds: list[Array], batch_size: int) -> None:
        self._portraits, self._backgrounds, self._batch_size = portraits, backgrounds, batch_size
        weights = np.array(list(map(_compute_sampling_weight, portraits)))
        self._cumulative_weights = weights.cumsum() / weights.sum()

    def __iter__(self) -> Iterator[dict[str, Array]]:
        rng = np.random.default_rng()
        for index in itertools.count():
            yield self.make_batch(rng, CROP_SHAPE_HW if index % _WHOLE_CROP_INTERVAL == 0 else _WINDOW_SHAPE_HW)

    def make_batch(self, rng: Generator, shape_hw: tuple[int, int]) -> dict[str, Array]:
        """Return a batch of random windows of the crop."""
        examples = [self._make_example(rng, shape_hw) for _ in range(self._batch_size)]
        return {name: np.stack([example[name] for example in examples]) for name in examples[0]}

    def _make_example(self, rng: Generator, shape_hw: tuple[int, int]) -> dict[str, Array]:
        portrait = self._portraits[self._cumulative_weights.searchsorted(rng.random())]
        margin_y, margin_x = (crop_side - side for crop_side, side in zip(CROP_SHAPE_HW, shape_hw, strict=True))
        offset_xy = margin_x * rng.beta(2, 2), margin_y * rng.beta(1.5, 3)
        grid = compute_face_coordinates(shape_hw, offset_xy).view(np.complex64)[..., 0]
        points = portrait.origin + portrait.axis * _deform_grid(rng, grid)
        is_composite, is_inside = rng.random() < _COMPOSITE_PROBABILITY, np.ones(shape_hw, bool)
        if not is_composite or rng.random() < 0.3:  # otherwise the new background continues past the photo
            points, is_inside = _clip_to_photo(rng, portrait, points)
        layers = _remap_image(portrait.foreground if is_composite else portrait.original, points)
        image, alpha = cv2.cvtColor(layers, cv2.COLOR_RGBA2RGB), layers[..., 3] * np.float32(1 / 255)
        positions = (points - portrait.origin) * (1 / portrait.axis)
        if rng.random() < 0.3:
            image = self._recolor_clothes(rng, image, alpha, positions)
        if is_composite:
            if rng.random() < 0.25:  # darker skin and hair
                curve = 255 * np.linspace(0, 1, 256) ** rng.uniform(1, 1.8) * rng.uniform(0.55, 1)
                image = cv2.LUT(image, curve.astype(np.uint8))
            if rng.random() < 0.17:
                image, alpha = self._draw_headscarf(rng, image, alpha, positions)
            image = _blend_images(self._make_background(rng, image, alpha, positions), image, alpha)
        if rng.random() < 0.3:
            image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 0.9))
        return {
            "images": image,
            "coordinates": compute_face_coordinates(shape_hw, offset_xy, POSITION_STRIDE),
            "alpha": alpha[None],
            "weights": np.maximum(is_inside, np.float32(_OUTSIDE_WEIGHT))[None],
        }

    def _sample_scene(self, rng: Generator, positions: Array, pixels_per_unit: float) -> Array:
        scene = self._backgrounds[rng.integers(len(self._backgrounds))]
        center = complex(*rng.uniform(0.25, 0.75, 2) * scene.shape[1::-1])
        return _remap_image(scene, center + pixels_per_unit * positions, cv2.BORDER_REFLECT)

    def _sample_cloth(self, rng: Generator, positions: Array, shading: Array) -> Array:
        """Return white, black, colored or patterned cloth, multiplied by `shading`."""
        draw = rng.random()
        if draw < 0.25:
            pattern = self._sample_scene(rng, positions, rng.uniform(15, 150))
            return cv2.multiply(pattern, cv2.merge([shading] * 3), dtype=cv2.CV_8U)
        if draw < 0.65:
            color = (rng.uniform(200, 255) if draw < 0.5 else rng.uniform(10, 50)) * rng.uniform(0.93, 1, 3)
        else:
            color = rng.uniform(60, 255) * rng.uniform(0.15, 1, 3)
        return _shade_color(color, shading)

    def _recolor_clothes(self, rng: Generator, image: Array, alpha: Array, positions: Array) -> Array:
        """Replace the colors below the neck, and keep the folds."""
        gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) + np.float32(rng.uniform(40, 300))
        shading = gray / cv2.blur(gray, (25, 25)) * _sample_shading(rng, alpha.shape, 0.08)
        neckline = rng.uniform(1.4, 1.9) + (1 - positions.real**2).clip(0) * rng.uniform(0.3, 1.5)
        mask = (8 * (positions.imag - neckline)).clip(0, 1) * alpha
        return _blend_images(image, self._sample_cloth(rng, positions, shading), mask)

    def _draw_headscarf(self, rng: Generator, image: Array, alpha: Array, positions: Array) -> tuple[Array, Array]:
        """Replace the hair by cloth that widens to the shoulders, with folds that run around the face."""
        x, y = np.abs(positions.real + rng.normal(0, 0.05)), positions.imag
        half_width, half_height, power = rng.uniform(1.2, 1.55), rng.uniform(1.95, 2.45), rng.uniform(1.7, 2.5)
        hood = 1 - (x / half_width) ** power - (np.abs(y) / half_height) ** power
        drape_width = half_width * rng.uniform(0.8, 1) + rng.uniform(0.1, 0.7) * (y - 0.9).clip(0, 1.6) ** 2
        silhouette = np.maximum(hood, np.minimum(drape_width - x, y)) + _sample_shading(rng, alpha.shape, 0.05, 9) - 1
        new_alpha = np.maximum((20 * silhouette).clip(0, 1), alpha * (3 * (y - 1.5)).clip(0, 1))
        radius = np.hypot(x / rng.uniform(0.9, 1.1), (y - 0.12) / rng.uniform(1.25, 1.5))
        fold_table = 1 + rng.uniform(0.02, 0.13) * rng.standard_normal((40, 8), np.float32)
        fold_points = (positions.real + 4) + 1j * (rng.uniform(3, 10) * radius + rng.normal(0, 1.5) * positions.real)
        shading = _remap_image(fold_table, fold_points, cv2.BORDER_REFLECT) * _sample_shading(rng, alpha.shape, 0.1)
        shading *= 1 - rng.uniform(0, 0.25) * (1 - 2 * silhouette).clip(0, 1) ** 2
        hem = rng.uniform(2.6, 6) - rng.uniform(0, 0.5) * x
        mask = (20 * (radius - 1)).clip(0, 1) * np.maximum((10 * (hem - y)).clip(0, 1), 1 - alpha)
        return _blend_images(image, self._sample_cloth(rng, positions, shading), mask), new_alpha

    def _make_background(self, rng: Generator, person: Array, alpha: Array, positions: Array) -> Array:
        """Return a scene or a wall, sometimes with a door, a chair or the person's shadow."""
        scene = self._sample_scene(rng, positions, rng.uniform(14, 42))
        if rng.random() < 0.35:  # out of focus
            scene = cv2.blur(scene, (int(rng.integers(2, 9)),) * 2)
        background = scene
        if rng.random() < 0.4:
            shading = _sample_shading(rng, alpha.shape, rng.uniform(0, 0.08))
            background = _shade_color(_sample_wall_color(rng, person, alpha), shading)
            if rng.random() < 0.3:
                distances = (positions * complex(1j ** rng.integers(4) * np.exp(1j * rng.normal(0, 0.1)))).real
                background = _blend_images(background, scene, (20 * (distances - rng.uniform(0, 2.5))).clip(0, 1))
        if rng.random() < 0.1:
            offsets = positions - complex(rng.normal(0, 0.6), 4)
            chair = 1 - (offsets.real / rng.uniform(1.6, 3)) ** 4 - (offsets.imag / rng.uniform(2.5, 5)) ** 4
            cloth = self._sample_cloth(rng, positions, _sample_shading(rng, alpha.shape, 0.1))
            background = _blend_images(background, cloth, (15 * chair).clip(0, 1))
        if rng.random() < 0.25:
            shift = np.array([[1, 0, rng.normal(0, 8)], [0, 1, rng.normal(3, 5)]])
            shadow = cv2.warpAffine(alpha, shift, alpha.shape[::-1], borderMode=cv2.BORDER_REPLICATE)
            shadow = cv2.blur(shadow, (int(rng.integers(2, 16)),) * 2) * np.float32(rng.uniform(0.15, 0.6))
            background = _blend_images(background, np.zeros_like(background), shadow)
        return background


def _compute_sampling_weight(portrait: Portrait) -> float:
    if portrait.sample_alpha(-1.8 - 1.2j, 1.8 - 1.2j) > 0.7:
        return _BRIM_WEIGHT
    return _LONG_HAIR_WEIGHT if portrait.sample_alpha(-1.3 + 0.7j, 1.3 + 0.7j, -1.2 + 1.1j, 1.2 + 1.1j) > 0.85 else 1


def _deform_grid(rng: Generator, grid: Array) -> Array:
    """Flip, jitter and bend a grid, which varies the hair's volume and the slope of the shoulders."""
    x_scale = float(np.exp(rng.normal(0, 0.05)) * rng.choice([-1, 1]))
    below = (grid.imag - 1.3).clip(0)
    x = x_scale * grid.real + rng.normal(0, 0.1) * below
    y = grid.imag + below * (rng.normal(0, 0.1) + rng.normal(0, 0.04) * grid.real)
    bumps = 0.07 * rng.standard_normal((6, 5, 2), np.float32) + rng.normal(0, 0.06, 2).astype(np.float32)
    deformed = cv2.merge([x, y]) + cv2.resize(bumps, grid.shape[::-1], interpolation=cv2.INTER_CUBIC)
    return deformed.view(np.complex64)[..., 0] * complex(np.exp(complex(rng.normal(0, 0.08), rng.normal(0, 0.06))))


def _clip_to_photo(rng: Generator, portrait: Portrait, points: Array) -> tuple[Array, Array]:
    """Return source `points` clipped to a randomly cropped photo, and which of them lie inside it."""
    low, high = np.zeros(2), np.array(portrait.original.shape[1::-1]) - 1.0
    if rng.random() < 0.2:
        center, unit = np.array([portrait.origin.real, portrait.origin.imag]), abs(portrait.axis)
        low = np.maximum(low, center - unit * rng.uniform((1.5, 1.5), 5))
        high = np.minimum(high, center + unit * rng.uniform((1.5, 1.8), 6))
    (left, top), (right, bottom) = low.tolist(), high.tolist()
    x, y = points.real.clip(left, right), points.imag.clip(top, bottom)
    clipped = cv2.merge([x, y]).view(np.complex64)[..., 0]
    return clipped, clipped == points


def _sample_wall_color(rng: Generator, person: Array, alpha: Array) -> Array:
    """Return a color near that of the person's edge, a light neutral one, or any."""
    draw = rng.random()
    edge_colors = person[(alpha > 0.9) & (cv2.blur(alpha, (9, 9)) < 0.9)]
    if draw < 0.3 and len(edge_colors):
        return np.asarray(edge_colors[rng.integers(len(edge_colors))] + rng.normal(0, 16) + rng.normal(0, 6, 3)).clip(0)
    if draw < 0.7:
        return min(rng.uniform(140, 300), 260) * rng.uniform(1 - 0.25 * rng.random() ** 2, 1, 3)
    return rng.uniform(0, 255, 3)


def _sample_shading(rng: Generator, shape_hw: tuple[int, ...], deviation: float, cell_count: int = 4) -> Array:
    """Return smooth noise around 1."""
    cells = 1 + deviation * rng.standard_normal((cell_count, cell_count), np.float32)
    return cv2.resize(cells, shape_hw[::-1], interpolation=cv2.INTER_CUBIC)


def _shade_color(color: Array, shading: Array) -> Array:
    return cv2.merge([cv2.convertScaleAbs(shading, alpha=channel) for channel in color])


def _blend_images(bottom: Array, top: Array, opacity: Array) -> Array:
    return cv2.blendLinear(top, bottom, opacity, 1 - opacity)


def _remap_image(image: Array, points: Array, border: int = cv2.BORDER_REPLICATE) -> Array:
    return cv2.remap(image, points[..., None].view(np.float32), None, cv2.INTER_LINEAR, borderMode=border)
