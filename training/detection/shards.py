"""The prepared training set: shards of reduced WebP images with their labels, small enough to copy to a GPU machine."""

import io
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .annotations import Labels, transform_labels


@dataclass(frozen=True)
class Example:
    """An RGB image and its labels."""

    pyramid: list[NDArray[np.uint8]]
    """The image, and then its successive halvings."""
    labels: Labels

    @property
    def size_wh(self) -> NDArray[np.float64]:
        """The size of the full image."""
        return np.array(self.pyramid[0].shape[1::-1], float)


def encode_shard(items: Iterable[tuple[NDArray[Any], Labels, float]], quality: int) -> dict[str, NDArray[Any]]:
    """Pack (BGR image, labels, scale) triples. Each image is first resized by its scale."""
    files, all_labels = [], []
    for image, labels, scale in items:
        reduced = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        Image.fromarray(reduced[..., ::-1]).save(buffer := io.BytesIO(), "WEBP", quality=quality, method=2)
        files.append(buffer.getvalue())
        all_labels.append(transform_labels(labels, np.column_stack([scale * np.eye(2), np.full(2, (scale - 1) / 2)])))
    return {
        "data": np.frombuffer(b"".join(files), np.uint8),
        "file_sizes": np.array([len(file) for file in files]),
        "labels": np.concatenate(all_labels),
        "label_counts": np.array([len(labels) for labels in all_labels]),
    }


def load_examples(directory: Path, kind: str) -> list[Example]:
    """Decode every shard named `KIND-*.npz`."""
    examples: list[Example] = []
    with ThreadPoolExecutor() as executor:
        for path in sorted(directory.glob(f"{kind}-*.npz")):
            with np.load(path) as shard:
                files = np.split(shard["data"], shard["file_sizes"].cumsum()[:-1])
                labels = np.split(shard["labels"], shard["label_counts"].cumsum()[:-1])
            examples += executor.map(_decode_example, files, labels)
    if not examples:
        raise FileNotFoundError(f"{directory} has no shard {kind}-*.npz")
    return examples


def _decode_example(file: NDArray[np.uint8], labels: Labels) -> Example:
    pyramid = [np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR_RGB), np.uint8)]
    while min(pyramid[-1].shape[:2]) >= 48:
        pyramid.append(np.asarray(cv2.resize(pyramid[-1], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)))
    return Example(pyramid, labels)
