"""Photos of animals and objects: Caltech 101, and Microsoft's cats and dogs. Every fifth is held out of training."""

from pathlib import Path
from typing import Literal

_CATEGORIES_WITH_PEOPLE = {"Faces", "Faces_easy", "buddha", "dollar_bill"}
_SPLIT_INTERVAL = 10
_HELD_OUT_SPLITS = {0: "validation", 5: "test"}  # by a photo's index modulo the interval


def list_faceless_photos(directory: Path, split: Literal["train", "validation", "test"] = "train") -> list[Path]:
    """`directory` holds both sets. A few of their photos do show someone."""
    photos = sorted(path for path in directory.rglob("*.jpg") if path.parent.name not in _CATEGORIES_WITH_PEOPLE)
    return [
        path for index, path in enumerate(photos) if _HELD_OUT_SPLITS.get(index % _SPLIT_INTERVAL, "train") == split
    ]
