"""Negative examples for the paper's part detectors: animals, objects, drawn clutter and parts of people."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from facewarp._typing import ImageArray
from facewarp.imaging.geometry import SimilarityTransform
from facewarp.imaging.resample import crop_gray_square, downsample
from facewarp.io.images import read_gray
from facewarp.localization.face import estimate_face_transform

from ..clutter import draw_clutter
from ..labels import reduce_landmarks
from .paper import LabeledFace

_SIDE = 160
_CLUTTER_COUNT = 700
_BODY_PART_COUNT = 1000


def make_backgrounds(faceless_paths: Sequence[Path], faces: Sequence[LabeledFace]) -> ImageArray:
    """Return grayscale images of shape (N, 160, 160)."""
    rng = np.random.default_rng(0)
    images = [downsample(read_gray(path), (_SIDE, _SIDE)) for path in faceless_paths]
    images += [downsample(draw_clutter(rng), (_SIDE, _SIDE)) for _ in range(_CLUTTER_COUNT)]
    for index in rng.integers(len(faces), size=_BODY_PART_COUNT).tolist():
        image, points = faces[index]
        view = SimilarityTransform(1.7 * np.exp(2j * np.pi * rng.random()), 1.7)  # hair, an ear or the neck
        images.append(crop_gray_square(image, estimate_face_transform(*reduce_landmarks(points)) @ view, _SIDE, 1))
    return np.array(images)
