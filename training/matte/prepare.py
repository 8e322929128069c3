"""Label real portraits with MODNet, and pack them into shards with face-free backgrounds.

The faces in the scenes are those that `training.detection.prepare` labelled. A run resumes at its last shard.
"""

import argparse
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
from numpy.typing import NDArray

from facewarp import locate
from facewarp._typing import ImageArray
from facewarp.imaging.geometry import SimilarityTransform, to_complex
from facewarp.imaging.resample import resize
from facewarp.io.images import read_rgb
from facewarp.io.models import Network
from facewarp.localization.external_matte import compute_portrait_region
from facewarp.localization.face import estimate_face_transform

from ..command import load_or_compute
from ..detection.annotations import MAX_NEGATIVE_SCORE, Labels
from ..people import list_studio_photos
from .shards import Item, encode_shard

type Portrait = tuple[Path, SimilarityTransform]

_STORED_UNIT = 30  # pixels per face unit, as are the next two
_TEACHER_UNIT = 46
_MIN_SOURCE_UNIT = 30
_TEACHER_STRIDE = 32
_MIN_FACE_SCORE = 0.88
_MIN_NEIGHBOR_SCORE = 0.6
_MAX_ANIMAL_PROBABILITY = 0.7
_MIN_EYE_DISTANCE = 0.72  # in face units; it is lower in a profile
_MIN_NEIGHBOR_DISTANCE = 3  # in face units
_STUDIO_VIEW_SUFFIXES_TO_SKIP = "_01", "_04", "_05", "_06", "_07", "_09", "_10"  # profiles and near duplicates
_BACKGROUND_SIDE = 256
_BACKGROUND_COUNT = 2400
_ITEMS_PER_SHARD = 200


def load_teacher(path: Path) -> Network:
    """Load MODNet with a dynamic input size. It is fully convolutional, and a small input takes less time."""
    model = onnx.load(path)
    for value in *model.graph.input, *model.graph.output:
        for dimension, name in zip(value.type.tensor_type.shape.dim[2:], ("height", "width"), strict=True):
            dimension.dim_param = name
    del model.graph.value_info[:]
    return Network(model.SerializeToString(), path)


def read_scene_labels(scene_directory: Path, label_directory: Path) -> Iterator[tuple[Path, Labels, NDArray[np.bool_]]]:
    """Yield each scene's path, its face labels, and which of them show an animal."""
    paths = sorted(scene_directory.rglob("*.jpg"))
    files = {int(path.stem.rpartition("-")[2]): path for path in label_directory.glob("scene-labels-*.npz")}
    if not files:
        raise FileNotFoundError(f"{label_directory} has no scene-labels-*.npz; run training.detection.prepare first")
    for start, stop in itertools.pairwise([*sorted(files), len(paths)]):
        arrays = dict(np.load(files[start]))
        is_animal = arrays["animal_probabilities"][:, 0] > _MAX_ANIMAL_PROBABILITY
        for index, path in enumerate(paths[start:stop]):
            mask = arrays["image_indices"] == index
            yield path, arrays["labels"][mask], is_animal[mask]


def select_portraits(labels: Labels) -> Iterator[SimilarityTransform]:
    """Yield the transform of each face that is large, roughly frontal and apart from the others."""
    points = to_complex(labels["points"][labels["score"] > _MIN_FACE_SCORE])
    centers = to_complex(labels["points"][labels["score"] > _MIN_NEIGHBOR_SCORE, 0])
    for center, left_eye, right_eye, _, left_corner, right_corner in points.tolist():
        transform = estimate_face_transform(left_eye, right_eye, (left_corner + right_corner) / 2)
        is_frontal = abs(right_eye - left_eye) > _MIN_EYE_DISTANCE * transform.scale
        is_alone = (np.abs(centers - center) < _MIN_NEIGHBOR_DISTANCE * transform.scale).sum() == 1
        if transform.scale >= _MIN_SOURCE_UNIT and is_frontal and is_alone:
            yield transform


def label_portraits(portraits: Sequence[Portrait], teacher: Network) -> Iterator[Item]:
    """Yield the region around each face, with the teacher's matte as its alpha channel."""
    for path, transform in portraits:
        image = read_rgb(path)
        left, top, right, bottom = compute_portrait_region(transform, image.shape)
        region = image[top:bottom, left:right]
        teacher_input = _rescale_image(region, _TEACHER_UNIT / transform.scale, _TEACHER_STRIDE)
        alpha = teacher(teacher_input.transpose(2, 0, 1)[None] / np.float32(127.5) - 1)[0, 0]
        scale = _STORED_UNIT / transform.scale
        colors = _rescale_image(region, scale)
        to_stored = SimilarityTransform((0.5 + 0.5j - complex(left, top)) * scale - (0.5 + 0.5j), scale)
        stored_alpha = resize(np.asarray(cv2.convertScaleAbs(alpha, alpha=255)), colors.shape[1::-1])
        yield np.dstack([colors, stored_alpha]), to_stored @ transform


def generate_backgrounds(paths: Sequence[Path]) -> Iterator[Item]:
    """Yield each image with a shorter side of `_BACKGROUND_SIDE`."""
    for image in map(read_rgb, paths):
        yield _rescale_image(image, _BACKGROUND_SIDE / min(image.shape[:2])), (0, 1)


def _rescale_image(image: ImageArray, scale: float, multiple: int = 1) -> ImageArray:
    height, width = (multiple * max(1, round(side * scale / multiple)) for side in image.shape[:2])
    return resize(image, (width, height))


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds london/ and canada/")
    parser.add_argument("--scenes", type=Path, required=True, help="a directory tree of real scenes and portraits")
    parser.add_argument("--labels", type=Path, required=True, help="the --work directory of training.detection.prepare")
    parser.add_argument("--teacher", type=Path, required=True, help="MODNet's ONNX file")
    parser.add_argument("--out", type=Path, required=True, help="the directory for the shards")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    cv2.setNumThreads(1)
    args.out.mkdir(parents=True, exist_ok=True)

    scene_portraits: list[Portrait] = []
    backgrounds = []
    for path, labels, is_animal in read_scene_labels(args.scenes, args.labels):
        scene_portraits += [(path, transform) for transform in select_portraits(labels[~is_animal])]
        if (labels["score"] < MAX_NEGATIVE_SCORE).all():
            backgrounds.append(path)
    studio_paths = [
        path for path in list_studio_photos(args.data) if not path.stem.endswith(_STUDIO_VIEW_SUFFIXES_TO_SKIP)
    ]
    studio_portraits = [(path, locate(path).transform) for path in studio_paths]
    backgrounds = np.random.default_rng(0).permutation(np.array(backgrounds))[:_BACKGROUND_COUNT].tolist()
    logging.info("%d portraits, %d backgrounds", len(scene_portraits) + len(studio_portraits), len(backgrounds))

    label = partial(label_portraits, teacher=load_teacher(args.teacher))
    kinds: tuple[tuple[str, Sequence[Any], Callable[[Any], Iterator[Item]]], ...] = (
        ("portraits-scenes", scene_portraits, label),
        ("portraits-studio", studio_portraits, label),
        ("backgrounds", backgrounds, generate_backgrounds),
    )
    for name, sources, generate in kinds:
        for index, batch in enumerate(itertools.batched(sources, _ITEMS_PER_SHARD, strict=False)):
            load_or_compute(args.out, f"{name}-{index}", partial(encode_shard, generate(batch)))


if __name__ == "__main__":
    main()
