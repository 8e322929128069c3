"""Matching two sets of bounding boxes by their overlap."""

from collections.abc import Sequence

import numpy as np

type BoundingBox = tuple[float, float, float, float]
"""(left, top, right, bottom)."""

# Programs draw a face's box from the brows or around the hair. Concentric boxes reach this up to twice the side.
_MIN_IOU = 0.25


def normalize_box(box: Sequence[float], size_wh: Sequence[int]) -> BoundingBox:
    """Convert a box in pixels to fractions of an image's width and height."""
    width, height = size_wh
    return box[0] / width, box[1] / height, box[2] / width, box[3] / height


def match_boxes(first: Sequence[BoundingBox], second: Sequence[BoundingBox]) -> dict[int, int]:
    """Pair the boxes that show the same face, one to one, in order of descending intersection over union (IoU).

    Returns
    -------
    matches : dict of int to int
        From an index of `first` to an index of `second`. A box without a match is absent.
    """
    boxes = np.array(first, float).reshape(-1, 1, 4)
    others = np.array(second, float).reshape(1, -1, 4)
    overlaps = np.minimum(boxes[..., 2:], others[..., 2:]) - np.maximum(boxes[..., :2], others[..., :2])
    intersections = overlaps.clip(0).prod(-1)
    area_sums = (boxes[..., 2:] - boxes[..., :2]).prod(-1) + (others[..., 2:] - others[..., :2]).prod(-1)
    ious = intersections / (area_sums - intersections)
    matches: dict[int, int] = {}
    for index, other_index in sorted(np.argwhere(ious >= _MIN_IOU).tolist(), key=lambda pair: -ious[*pair]):
        if index not in matches and other_index not in matches.values():
            matches[index] = other_index
    return matches
