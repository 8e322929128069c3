"""Face candidates from OpenCV's Viola–Jones cascade (the paper's §3.1)."""

import cmath
import math
import threading
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ..._typing import ImageArray
from ...errors import MissingDependencyError
from ...imaging.geometry import SimilarityTransform
from ...imaging.resample import downsample_gray, warp_similarity

_WORKING_SIDE = 330  # a larger photo is reduced to an area of this, squared

_thread_local = threading.local()  # a cascade keeps state while it runs


class FaceBox(NamedTuple):
    """A face candidate."""

    transform: SimilarityTransform
    """Its origin is the box's center, and its axis the box's top edge."""
    confidence: float


class _Cascade(NamedTuple):
    classifier: cv2.CascadeClassifier
    last_threshold: float
    max_vote: float


def compute_boosting_confidence(margin: float, max_vote: float) -> float:
    """Map the `margin` of a boosted classifier to 0–1. This is the paper's formula, with its sign corrected."""
    return 1 - math.exp(-max(margin, 0) / max_vote)


def detect_face_candidates(image: ImageArray, min_neighbors: int = 1, roll: float = 0) -> list[FaceBox]:
    """Detect faces that are rolled clockwise by about `roll` degrees, most confident first.

    A lower `min_neighbors`, the number of overlapping detections that a box needs, gives a higher recall.
    """
    cascade = _thread_local.cascade = getattr(_thread_local, "cascade", None) or _load_cascade()
    height, width = image.shape[:2]
    reduction = max(1, math.sqrt(height * width) / _WORKING_SIDE)
    gray = downsample_gray(image, (math.ceil(width / reduction), math.ceil(height / reduction)))
    border = min(gray.shape) // 6  # the box of a tightly cropped face, or of one at the edge, extends past the image
    rows, columns = (side + 2 * border for side in gray.shape[:: -1 if round(roll / 90) % 2 else 1])
    rotation, rotated_center = cmath.rect(1, math.radians(roll)), complex(columns - 1, rows - 1) / 2
    origin = complex(gray.shape[1] - 1, len(gray) - 1) / 2 - rotation * rotated_center
    rotated = warp_similarity(gray, SimilarityTransform(origin, rotation), (columns, rows), antialias=None)
    boxes, _, sums = cascade.classifier.detectMultiScale3(rotated, 1.1, min_neighbors, 0, (30, 30), (0, 0), True)
    candidates = []
    for (x, y, side, _), total in zip(np.reshape(boxes, (-1, 4)).tolist(), np.ravel(sums).tolist(), strict=True):
        position = origin + rotation * complex(x + (side - 1) / 2, y + (side - 1) / 2) + (0.5 + 0.5j)
        center = complex(position.real * width / gray.shape[1], position.imag * height / len(gray)) - (0.5 + 0.5j)
        confidence = compute_boosting_confidence(total - cascade.last_threshold, cascade.max_vote)
        candidates.append(FaceBox(SimilarityTransform(center, side * reduction * rotation), confidence))
    return sorted(candidates, key=lambda c: (-c.confidence, c.transform.origin.real, c.transform.origin.imag))


def _load_cascade() -> _Cascade:
    path = Path(getattr(getattr(cv2, "data", None), "haarcascades", ""), "haarcascade_frontalface_alt2.xml")
    if not (hasattr(cv2, "CascadeClassifier") and hasattr(cv2, "data") and path.exists()):
        raise MissingDependencyError(
            f"the paper's pipeline needs the Viola–Jones cascade, which this OpenCV ({cv2.__version__}) lacks: use the "
            "default pipeline, or replace opencv-python-headless by opencv-contrib-python-headless"
        )
    text = path.read_text("utf-8")
    storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
    root, classifier = storage.getFirstTopLevelNode(), cv2.CascadeClassifier()
    classifier.read(root)
    stages = root.getNode("stages")
    last = stages.at(stages.size() - 1)
    trees = last.getNode("weakClassifiers")
    leaves = [trees.at(i).getNode("leafValues") for i in range(trees.size())]
    max_vote = max(abs(node.at(i).real()) for node in leaves for i in range(node.size()))
    return _Cascade(classifier, last.getNode("stageThreshold").real(), max_vote)
