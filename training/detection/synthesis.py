"""Training canvases: a mosaic of views of real scenes, with face crops pasted in and some faces occluded."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from .. import camera, covers
from .annotations import IGNORED_SCORE, LABEL_DTYPE, MAX_NEGATIVE_SCORE, MIN_POSITIVE_SCORE, Labels, transform_labels
from .shards import Example

type Image = NDArray[Any]

CANVAS_SIDE = 256
_MAX_LABELS = 32
_QUARTER_TURN_PROBABILITY = 0.24
_MAX_UPSCALING = 2.2
_MIN_SOURCE_SIZE = 14  # pixels; the teacher's labels of smaller faces are unreliable
_OCCLUDER_PROBABILITIES = {
    covers.draw_mask: 0.09,
    covers.draw_object: 0.05,
    covers.draw_patch: 0.04,
    covers.draw_hand: 0.02,
    covers.draw_sunglasses: 0.01,
    covers.draw_scarf: 0.01,
    covers.draw_hat: 0.01,
}
_SIDE_LIGHT_PROBABILITY = 0.09


class CanvasSynthesizer(torch.utils.data.IterableDataset):
    """An endless stream of canvases.

    Parameters
    ----------
    scenes : sequence of Example
        Whole photos, with or without faces.
    faces : sequence of Example
        Tight crops of one face each.
    portraits : sequence of Example
        Head-and-shoulders photos in known poses.
    mined : sequence of Example
        Photos without a face, labelled at the false detections of an earlier model.
    """

    def __init__(
        self,
        scenes: Sequence[Example],
        faces: Sequence[Example],
        portraits: Sequence[Example],
        mined: Sequence[Example],
    ) -> None:
        self._scenes, self._portraits = scenes, portraits
        self._mined_negatives = [(example, label) for example in mined for label in example.labels]
        labeled = [(scene, label) for scene in scenes for label in scene.labels]
        # Sharp faces in context are the scarcest examples, so they are listed more often than tiny ones and portraits.
        self._scene_faces = [
            (scene, label)
            for scene, label in labeled
            if label["score"] >= MIN_POSITIVE_SCORE and (size := label["size_wh"].max()) > _MIN_SOURCE_SIZE
            for _ in range(3 if 22 < size < 0.3 * scene.size_wh.min() else 1)
        ]
        self._hard_negatives = [(scene, label) for scene, label in labeled if label["score"] < MAX_NEGATIVE_SCORE]
        profiles = [face for face in faces if abs(face.labels["yaw"][0]) > 55]
        self._faces = [*faces, *profiles, *profiles]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rng = np.random.default_rng()
        while True:
            yield self.synthesize_canvas(rng)

    def synthesize_canvas(self, rng: Generator) -> dict[str, Any]:
        """Return `image`, `is_upright`, and each field of the labels, padded to a fixed count with a score of 0."""
        image, labels = self._render_mosaic(rng)
        for _ in range(rng.integers(2, 11) * (rng.random() < 0.7)):
            labels = self._paste_patch(rng, image, labels)
        labels = labels[np.argsort(-labels["score"])[:_MAX_LABELS]]
        for label in labels:
            if label["score"] >= MIN_POSITIVE_SCORE and label["size_wh"].max() > 20:
                self._alter_face(rng, image, label)
        if rng.random() < 0.15:
            image = camera.apply_blur(rng, image, 1.1)
        if rng.random() < 0.2:
            image = camera.apply_jpeg(rng, image)
        is_upright = rng.random() >= _QUARTER_TURN_PROBABILITY
        if not is_upright:
            matrix = cv2.getRotationMatrix2D([(CANVAS_SIDE - 1) / 2] * 2, 90 * int(rng.integers(1, 4)), 1)
            image, labels = (
                cv2.warpAffine(image, matrix, (CANVAS_SIDE,) * 2),
                transform_labels(labels, matrix.astype(float)),
            )
        padded = np.zeros(_MAX_LABELS, LABEL_DTYPE)
        padded[: len(labels)] = labels
        fields = {name: padded[name].copy() for name in LABEL_DTYPE.names or ()}
        return fields | {"image": image.astype(np.uint8, copy=False), "is_upright": is_upright}

    def _render_mosaic(self, rng: Generator) -> tuple[Image, Labels]:
        image, all_labels = np.empty((CANVAS_SIDE, CANVAS_SIDE, 3), np.uint8), []
        split_probability = 0.15 if rng.random() < 0.3 else 0.92
        xs, ys = (
            [0, *[int(rng.integers(70, 187))] * (rng.random() < split_probability), CANVAS_SIDE] for _ in range(2)
        )
        for left, right in itertools.pairwise(xs):
            for top, bottom in itertools.pairwise(ys):
                image[top:bottom, left:right], labels = self._render_tile(rng, np.array([right - left, bottom - top]))
                labels["points"] += (left, top)
                all_labels.append(labels)
        return image, np.concatenate(all_labels)

    def _render_tile(self, rng: Generator, size_wh: NDArray[np.int64]) -> tuple[Image, Labels]:
        """Render a view that is centered near a face, near a hard negative, or anywhere in a scene."""
        kind, size = rng.random(), _sample_log_uniform(rng, 17, min(200, 1.3 * size_wh.min()))
        spread = 0.5 if rng.random() < 0.2 else 0.3
        target = size_wh * rng.uniform(0.5 - spread, 0.5 + spread, 2)
        if kind < 0.08:
            example = _choose(rng, self._scenes)
            center, scale = rng.uniform(0.2, 0.8, 2) * example.size_wh, _sample_log_uniform(rng, 0.35, 1.8)
            return _render_view(rng, example, center, scale, target, size_wh)
        if kind < 0.2:
            example, label = _choose(rng, self._mined_negatives)
            size = size_wh.min() * rng.uniform(0.35, 0.9)
        elif kind < 0.32:
            example, label = _choose(rng, self._hard_negatives)
        elif kind < 0.78:
            example, label = _choose(rng, self._scene_faces)
        else:
            example = _choose(rng, self._portraits if kind < 0.86 else self._faces)
            example = _crop_to_face(rng, example) if rng.random() < 0.2 else example
            label = example.labels[0]
            size = size if kind < 0.86 else size_wh.max() * rng.uniform(0.35, 0.95)
        center, label_size = label["points"][0], label["size_wh"].max()
        if kind >= 0.32 and rng.random() < 0.15:  # ears, necks, hands, and parts of a face that is too large
            center, size = center + label_size * rng.normal((0, 0.4), 0.6), _sample_log_uniform(rng, 80, 600)
            center = center.clip(0, example.size_wh)
        return _render_view(rng, example, center, min(size / label_size, _MAX_UPSCALING), target, size_wh)

    def _paste_patch(self, rng: Generator, image: Image, labels: Labels) -> Labels:
        """Blend in a face crop or a faceless patch, so that the seam says nothing about a face."""
        size = _sample_log_uniform(rng, 17, 90)
        side = round(1.4 * size)
        left, top = rng.integers(CANVAS_SIDE - side + 1, size=2)
        middle, faces = np.full(2, (side - 1) / 2), labels[labels["score"] >= MIN_POSITIVE_SCORE]
        distances = np.linalg.norm(faces["points"][:, 0] - middle - (left, top), axis=1)
        if (distances < 0.45 * side + 0.25 * faces["size_wh"].max(axis=1, initial=0)).any():
            return labels
        if rng.random() < 0.65:
            example = _choose(rng, self._faces)
            label = example.labels[0]
        else:
            example, label = _choose(rng, self._hard_negatives)
        scale = size / label["size_wh"].max()
        patch, patch_labels = _render_view(rng, example, label["points"][0], scale, middle, np.full(2, side), True)
        power = rng.uniform(2, 5)
        ramp = np.abs(np.linspace(-1, 1, side, dtype=np.float32)) ** power
        alpha = np.clip((1 - ramp[:, None] - rng.uniform(1, 1.5) * ramp) / (power * rng.uniform(0.01, 0.15)), 0, 1)
        region = image[top : top + side, left : left + side]
        region[:] = cv2.blendLinear(patch, region, alpha, 1 - alpha)
        patch_labels["score"][np.linalg.norm(patch_labels["points"][:, 0] - middle, axis=1) > size / 4] = IGNORED_SCORE
        patch_labels["points"] += (left, top)
        return np.concatenate([labels, patch_labels])

    def _alter_face(self, rng: Generator, image: Image, label: np.void) -> None:
        """Sometimes occlude the face or light it from the side. Updates `image` and the label's visibility."""
        index = np.searchsorted(np.cumsum([*_OCCLUDER_PROBABILITIES.values(), _SIDE_LIGHT_PROBABILITY]), rng.random())
        if index > len(_OCCLUDER_PROBABILITIES):
            return
        radius = label["size_wh"].max()
        left, top = (label["points"][0] - radius).clip(0).astype(int)
        right, bottom = (label["points"][0] + radius).astype(int)
        region = image[top:bottom, left:right]
        points = (label["points"] - (left, top)) @ (1, 1j)
        parts = np.array([points[1], points[2], points[4:].mean()])
        canvas = covers.Canvas(rng, region, *parts)
        if min(region.shape[:2]) < 16 or abs(canvas.axis) < 4:
            return
        if index == len(_OCCLUDER_PROBABILITIES):
            grid = np.arange(region.shape[1]) + 1j * np.arange(len(region))[:, None]
            region[:] = camera.apply_side_light(rng, canvas.pixels, (grid - canvas.origin) / canvas.axis).clip(0, 255)
            return
        occluder = list(_OCCLUDER_PROBABILITIES)[index]
        if occluder is covers.draw_object:
            covers.draw_object(canvas, _choose(rng, self._scenes).pyramid[0])
        else:
            occluder(canvas)
        region[:] = canvas.pixels.clip(0, 255)
        is_visible = canvas.is_unoccluded(parts)
        label["visibility"][~is_visible] = 0
        if not is_visible.any():
            label["score"] = IGNORED_SCORE


def _crop_to_face(rng: Generator, example: Example) -> Example:
    """Crop the example inside the outline of its first face, as data sets of aligned faces are."""
    label = example.labels[0]
    center, radii = label["points"][1:].mean(axis=0), label["size_wh"].max() * rng.uniform((0.3, 0.35), 0.55)
    (left, top), (right, bottom) = (center - radii).clip(0).astype(int), (center + radii).astype(int)
    image = example.pyramid[0][top:bottom, left:right]
    if min(image.shape[:2]) < _MIN_SOURCE_SIZE:
        return example
    return Example([image], transform_labels(example.labels[:1], np.array([[1.0, 0, -left], [0, 1, -top]])))


def _render_view(
    rng: Generator,
    example: Example,
    center: NDArray[Any],
    scale: float,
    target: NDArray[Any],
    size_wh: NDArray[np.int64],
    replicates_border: bool = False,
) -> tuple[Image, Labels]:
    """Map `center` to `target` with a random roll, flip and stretch. Returns the labels that lie in the view."""
    angle = rng.uniform(-0.9, 0.9) * (rng.random() ** 2 if rng.random() < 0.93 else 1)
    stretch = math.exp(rng.uniform(-0.3, 0.3) * rng.random() ** 3)
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    linear = scale * rotation * (stretch if rng.random() < 0.5 else -stretch, 1 / stretch)
    offset = target - linear @ center
    level = min(max(math.floor(0.3 - math.log2(scale)), 0), len(example.pyramid) - 1)
    matrix = np.column_stack([linear * 2**level, offset + linear.sum(axis=1) * (2**level - 1) / 2])
    border = cv2.BORDER_REPLICATE if replicates_border or rng.random() < 0.6 else cv2.BORDER_CONSTANT
    fill = [rng.choice([0, 255, rng.integers(256)]).item()] * 3
    view = cv2.warpAffine(example.pyramid[level], matrix, size_wh.tolist(), borderMode=border, borderValue=fill)
    labels = transform_labels(
        example.labels[example.labels["score"] >= MAX_NEGATIVE_SCORE], np.column_stack([linear, offset])
    )
    sizes = labels["size_wh"].max(axis=1, initial=0)
    overhangs = (np.abs(labels["points"][:, 0] - size_wh / 2) - size_wh / 2).max(axis=1, initial=-np.inf)
    labels["score"][(overhangs > 0) | (sizes < _MIN_SOURCE_SIZE * scale)] = IGNORED_SCORE
    return view, labels[overhangs < 0.3 * sizes]


def _choose[T](rng: Generator, items: Sequence[T]) -> T:
    return items[int(rng.integers(len(items)))]


def _sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
