"""Face detection on WIDER FACE, beside YuNet: python -m bench.detection IMAGES BOXES [--split S] [--time]

IMAGES holds the event directories, and BOXES is wider_face_train_bbx_gt.txt. Photos alternate between a validation
split, on which settings are chosen, and a test split. A detection is a hit if its center lies in an annotated box.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import facewarp as fw
from facewarp._typing import FloatArray, ImageArray

from .baseline import YuNet, to_bgr
from .timing import measure_min_times

type Detector = Callable[[ImageArray], FloatArray]
"""Maps an RGB image to rows of (center x, center y, confidence), best first."""

HEIGHT_RANGES = ((24, 48), (48, 96), (96, np.inf))
_YUNET_SCORE = 0.8


def read_annotations(path: Path) -> dict[str, FloatArray]:
    """Return rows of (x, y, width, height, is invalid) for each photo."""
    rows: dict[str, list[list[float]]] = {}
    for line in path.read_text().splitlines():
        if line.endswith(".jpg"):
            boxes = rows[line] = []
        elif len(values := line.split()) > 1:
            boxes.append([float(values[index]) for index in (0, 1, 2, 3, 7)])
    return {name: np.array(boxes).reshape(-1, 5) for name, boxes in rows.items()}


def match_detections(detections: FloatArray, boxes: FloatArray) -> tuple[FloatArray, list[float]]:
    """Return each box's confidence (-1 if it has no detection), and the confidences of the false detections."""
    confidences, false_confidences = np.full(len(boxes), -1.0), []
    for x, y, confidence in detections:
        distances = np.abs(((x, y) - boxes[:, :2]) / boxes[:, 2:4].clip(1) - 0.5).max(axis=1)
        if not (distances <= 0.5).any():
            false_confidences.append(confidence)
        elif (is_free := (distances <= 0.5) & (confidences < 0)).any():
            confidences[np.where(is_free, distances, np.inf).argmin()] = confidence
    return confidences, false_confidences


def detect_with_facewarp(image: ImageArray, min_confidence: float | None = None) -> FloatArray:
    """A `Detector`."""
    faces = fw.locate_all(image, min_confidence=min_confidence)
    rows = [(sum(face.bbox[::2]) / 2, sum(face.bbox[1::2]) / 2, face.confidence) for face in faces]
    return np.array(rows).reshape(-1, 3)


def run_yunet(model: YuNet, bgr: ImageArray) -> FloatArray:
    """Return rows as a `Detector` does."""
    rows = model.faces(bgr)
    return np.zeros((0, 3)) if rows is None else np.column_stack([rows[:, :2] + rows[:, 2:4] / 2, rows[:, 14]])


def print_errors(name: str, detect: Detector, photos: dict[Path, FloatArray], thresholds: list[float]) -> None:
    """Print the miss rates by face height, and the false detections per 100 photos, at each threshold."""
    results = [match_detections(detect(fw.load_image(path)), boxes) for path, boxes in photos.items()]
    confidences, false_confidences = (np.concatenate(arrays) for arrays in zip(*results, strict=True))
    _, _, _, heights, is_invalid = np.concatenate(list(photos.values())).T
    groups = [confidences[(low <= heights) & (heights < high) & (is_invalid == 0)] for low, high in HEIGHT_RANGES]
    for threshold in thresholds:
        misses = " | ".join(f"{100 * np.mean(group < threshold):.1f}" for group in groups)
        false_rate = 100 * np.sum(false_confidences >= threshold) / len(photos)
        print(f"| {name}{f' at {threshold}' if threshold else ''} | {misses} | {false_rate:.1f} |")


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("boxes", type=Path)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--every", type=int, default=1, help="use every n-th photo of the split")
    parser.add_argument("--confidences", type=float, nargs="+", help="print these operating points, without YuNet")
    parser.add_argument("--time", action="store_true", help="measure the time instead; it needs an idle core")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    annotations = read_annotations(args.boxes)
    names = sorted(name for name in annotations if (args.images / name).exists())
    photos = {args.images / name: annotations[name] for name in names[args.split == "test" :: 2 * args.every]}
    yunet = partial(run_yunet, YuNet(_YUNET_SCORE))
    print(f"{len(photos)} photos")
    if args.time:
        totals = np.zeros(2)
        for image in map(fw.load_image, photos):
            bgr = to_bgr(image)
            sides = {"facewarp": partial(detect_with_facewarp, image), "YuNet": partial(yunet, bgr)}
            totals += list(measure_min_times(sides, 3).values())
        ours, baseline = 1000 * totals / len(photos)
        print(f"locate_all: {ours:.1f} ms; YuNet: {baseline:.1f} ms; ratio {ours / baseline:.2f}")
    elif args.confidences:
        print_errors(
            "facewarp", partial(detect_with_facewarp, min_confidence=min(args.confidences)), photos, args.confidences
        )
    else:
        print_errors("facewarp", detect_with_facewarp, photos, [0])
        print_errors("YuNet", lambda image: yunet(to_bgr(image)), photos, [_YUNET_SCORE])


if __name__ == "__main__":
    main()
