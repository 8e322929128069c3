"""The prepared training set: shards of WebP files, small enough to copy to a GPU machine."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

type Item = tuple[NDArray[np.uint8], tuple[complex, complex]]
"""An RGB or RGBA image, and the origin and axis of the transform from face units to its pixels."""

_WEBP_QUALITY = 78


def encode_shard(items: Iterable[Item]) -> dict[str, NDArray[Any]]:
    """Pack `items` as named arrays. Alpha is lossless, and the colors of transparent pixels are kept."""
    files, transforms = [], []
    for image, transform in items:
        Image.fromarray(image).save(buffer := io.BytesIO(), "WEBP", quality=_WEBP_QUALITY, method=2, exact=True)
        files.append(buffer.getvalue())
        transforms.append(transform)
    return {
        "data": np.frombuffer(b"".join(files), np.uint8),
        "file_sizes": np.array([len(file) for file in files], int),
        "transforms": np.array(transforms, complex),
    }


def read_shards(directory: Path, kind: str, mode: str) -> Iterator[Item]:
    """Decode every shard named `KIND-*.npz` in the Pillow `mode`."""
    if not (paths := sorted(directory.glob(f"{kind}-*.npz"))):
        raise FileNotFoundError(f"{directory} has no shard {kind}-*.npz")
    for path in paths:
        with np.load(path) as shard:
            files = np.split(shard["data"], shard["file_sizes"].cumsum())[:-1]
            for file, (origin, axis) in zip(files, shard["transforms"].tolist(), strict=True):
                yield np.array(Image.open(io.BytesIO(file.tobytes())).convert(mode)), (origin, axis)
