"""Label the detector's training images, and pack them into shards."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from facewarp.localization.detector import DetectorConfig, detect_faces

from .. import clutter
from ..closeup.faces import Faces, load_labeled_faces
from ..command import create_parser, load_or_compute, start_run
from ..localization.faceless import list_faceless_photos
from .annotations import IGNORED_SCORE, LABEL_DTYPE, MAX_NEGATIVE_SCORE, MIN_POSITIVE_SCORE, Labels
from .labeling import AnimalClassifier, FaceLabeler, label_scenes
from .shards import encode_shard

type Item = tuple[NDArray[Any], Labels, float]

_SCENES_PER_SHARD, _FACES_PER_SHARD = 250, 4000
_HELD_OUT_INTERVAL = 10  # every tenth scene and face is kept for fitting the score fusion
_MIN_ONE_EYE_YAW = 70
_CLUTTER_COUNT = 700
_FACELESS_INTERVAL, _FACELESS_SIDE = 4, 224
_MAX_FACELESS_SCORE = 0.86  # a photo with a higher YuNet score probably shows a person too
_KINDS = ["scenes", "faces", "faceless", "mined"]
_MIN_MINED_SIZE, _MIN_MINED_LOGIT_SUM = 64, -0.5
_MAX_MINED_REFINER_LOGIT = 4  # higher ones are nearly all people who hold the animal


def read_image(path: Path) -> NDArray[Any]:
    """Return BGR pixels."""
    return np.asarray(cv2.imread(str(path)))


def generate_scenes(paths: tuple[Path, ...], annotations: dict[str, NDArray[Any]], held_out: bool) -> Iterator[Item]:
    """Yield one split of the scenes, with animals as hard negatives, at a scale that keeps their faces usable."""
    local, whole = annotations["animal_probabilities"].T
    all_labels = annotations["labels"].copy()
    scores = all_labels["score"]
    # The classifier takes some people for animals too, so a label that it only doubts is ignored.
    is_doubtful = (local > 0.7) & (scores < 0.86)
    is_animal = is_doubtful & (whole > 0.5) & ((local > 0.9) | (scores < 0.75))
    scores[is_doubtful] = scores[is_doubtful].clip(max=IGNORED_SCORE)
    scores[is_animal] = 0
    all_labels["landmark_weight"] = 0.2
    for index, path in enumerate(paths):
        if (index % _HELD_OUT_INTERVAL == 0) == held_out:
            image, labels = read_image(path), all_labels[annotations["image_indices"] == index]
            sizes = labels["size_wh"][labels["score"] >= MIN_POSITIVE_SCORE].max(axis=1, initial=0)
            side = max(image.shape[:2])
            scale = np.clip(60 / sizes.min(), 512 / side, 900 / side) if len(sizes) else 448 / side
            yield image, labels, min(1, (1024 / side) if held_out else scale)


def generate_meshed_faces(faces: Faces, indices: tuple[int, ...], labeler: FaceLabeler, scale: float) -> Iterator[Item]:
    """Yield photos of one known face. YuNet gives the box, and the face mesh the landmarks where it succeeded."""
    for index in indices:
        if np.isnan(faces.parts[index]).any():
            continue
        image, (left, right, mouth) = read_image(faces.photos[index]), faces.parts[index]
        proposal, center = np.zeros(1, LABEL_DTYPE), (left + right + mouth) / 3
        proposal["points"], proposal["size_wh"] = (center.real, center.imag), 2.6 * abs(mouth - (left + right) / 2)
        labels = labeler.measure_faces(image, proposal, view_count=2)
        if labels["score"][0] < MAX_NEGATIVE_SCORE + 0.1:
            continue
        yaw = faces.pose[index, 0]
        labels["score"], labels["yaw"], labels["landmark_weight"] = 1, yaw, 0.5
        if faces.is_meshed[index]:
            points = np.array([left, right, faces.border[index, 18], *faces.chin_and_lips[index, [1, 5]]])
            labels["points"][0, 1:], labels["landmark_weight"] = np.column_stack([points.real, points.imag]), 1
        eye_visibility = 1 - faces.states["sunglasses"][index]
        labels["visibility"] = eye_visibility * (yaw > -_MIN_ONE_EYE_YAW), eye_visibility * (yaw < _MIN_ONE_EYE_YAW), 1
        if faces.states["face_covered"][index] != 0:
            labels["visibility"] = np.nan
        yield image, labels, scale


def generate_posed_faces(directory: Path, labeler: FaceLabeler) -> Iterator[Item]:
    """Yield the Pointing'04 photos. Each has a text file whose last four numbers are the face's center and size."""
    for path in sorted(directory.glob("Person*/*.jpg")):
        image, proposal = read_image(path), np.zeros(1, LABEL_DTYPE)
        x, y, width, height = map(float, path.with_suffix(".txt").read_text().split()[-4:])
        proposal["points"], proposal["size_wh"] = (x, y), (width, height)
        labels = labeler.measure_faces(image, proposal, view_count=4)
        if labels["score"][0] > 0.5:
            labels["score"], labels["landmark_weight"], labels["yaw"], labels["visibility"] = 1, 0.3, np.nan, np.nan
            yield image, labels, 0.7


def generate_faceless(paths: list[Path], labeler: FaceLabeler) -> Iterator[Item]:
    """Yield animals and objects. The hard negatives are YuNet's false detections, or else the middle of the photo."""
    for path in paths:
        if (image := cv2.imread(str(path))) is None or min(image.shape[:2]) < _FACELESS_SIDE / 3:
            continue
        labels = labeler.propose_faces(image)[:2]
        if labels["score"].max(initial=0) > _MAX_FACELESS_SCORE:
            continue
        if not len(labels):
            labels, size_wh = np.zeros(1, LABEL_DTYPE), np.array(image.shape[1::-1])
            labels["points"], labels["size_wh"] = size_wh / 2, size_wh.min() / 2
        labels["score"] = 0
        yield image, labels, min(1, _FACELESS_SIDE / max(image.shape[:2]))


def generate_mined_negatives(paths: list[Path], labeler: FaceLabeler) -> Iterator[Item]:
    """Yield the animals and objects in which the current models nearly see a face, labelled at those detections."""
    config = DetectorConfig(min_face_size=_MIN_MINED_SIZE, min_confidence=0)
    for path in paths:
        if (image := cv2.imread(str(path))) is None:
            continue
        detections = list(detect_faces(np.ascontiguousarray(image[..., ::-1], np.uint8), config))
        mistakes = [detection for detection in detections if sum(detection.features[:2]) > _MIN_MINED_LOGIT_SUM]
        if not mistakes or max(detection.features[1] for detection in mistakes) > _MAX_MINED_REFINER_LOGIT:
            continue
        if labeler.propose_faces(image)["score"].max(initial=0) <= _MAX_FACELESS_SCORE:
            labels = np.zeros(len(mistakes), LABEL_DTYPE)
            labels["points"] = [[(detection.center.real, detection.center.imag)] for detection in mistakes]
            labels["size_wh"] = [detection.size_wh for detection in mistakes]
            yield image, labels, min(1, _FACELESS_SIDE / max(image.shape[:2]))


def generate_clutter() -> Iterator[Item]:
    """Yield synthetic negatives. Each has one hard-negative label, so that views are centered on it."""
    rng, labels = np.random.default_rng(0), np.zeros(1, LABEL_DTYPE)
    labels["points"], labels["size_wh"] = clutter.SIDE / 2, clutter.SIDE / 4
    for _ in range(_CLUTTER_COUNT):
        tint = rng.uniform(rng.uniform(0.5, 1), 1, 3)
        yield (clutter.draw_clutter(rng)[..., None] * tint).astype(np.uint8), labels, 1


def main() -> None:
    """Write the shards to the output directory. Finished shards are kept, so a run resumes."""
    options = create_parser(__doc__)
    options.add_argument("--scenes", type=Path, required=True, help="a directory tree of real scenes")
    options.add_argument("--pointing", type=Path, required=True, help="the directory of Pointing'04")
    options.add_argument("--faceless", type=Path, required=True, help="a directory of photos of animals and objects")
    options.add_argument("--classifier", type=Path, required=True, help="the weights of timm/resnet18.a1_in1k")
    options.add_argument("--only", nargs="+", choices=_KINDS, default=_KINDS)
    args = start_run(options)
    labeler, classifier = FaceLabeler(args.teachers / "yunet.onnx"), AnimalClassifier(args.classifier)

    def write_shard(name: str, items: Iterator[Item], quality: int) -> None:
        load_or_compute(args.out, name, partial(encode_shard, items, quality))

    if "faces" in args.only:
        faces = load_labeled_faces(args.data, args.fairface, args.teachers, args.work)
        studio_indices, crop_indices = np.flatnonzero(faces.is_studio), np.flatnonzero(~faces.is_studio)
        write_shard("portraits-studio", generate_meshed_faces(faces, tuple(studio_indices), labeler, 0.55), 75)
        write_shard("portraits-pointing", generate_posed_faces(args.pointing, labeler), 65)
        for index, indices in enumerate(itertools.batched(crop_indices.tolist(), _FACES_PER_SHARD, strict=False)):
            prefix = "heldout_" if index % _HELD_OUT_INTERVAL == _HELD_OUT_INTERVAL - 1 else ""
            write_shard(f"{prefix}faces-{index}", generate_meshed_faces(faces, indices, labeler, 4 / 7), 75)
    photos = list_faceless_photos(args.faceless)
    if "faceless" in args.only:
        write_shard("scenes-faceless", generate_faceless(photos[::_FACELESS_INTERVAL], labeler), 65)
        validation_photos = list_faceless_photos(args.faceless, "validation")
        write_shard("heldout_scenes-faceless", generate_faceless(validation_photos, labeler), 85)
    if "mined" in args.only:
        write_shard("mined-0", generate_mined_negatives(photos, labeler), 75)
    if "scenes" in args.only:
        write_shard("scenes-clutter", generate_clutter(), 65)
        batches = itertools.batched(sorted(args.scenes.rglob("*.jpg")), _SCENES_PER_SHARD, strict=False)
        for index, paths in enumerate(batches):
            name = f"scene-labels-{index * _SCENES_PER_SHARD}"
            annotations = load_or_compute(args.work, name, partial(label_scenes, list(paths), labeler, classifier))
            write_shard(f"scenes-{index}", generate_scenes(paths, annotations, held_out=False), 65)
            write_shard(f"heldout_scenes-{index}", generate_scenes(paths, annotations, held_out=True), 85)


if __name__ == "__main__":
    main()
