"""Names for output files that are distinct on every file system."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..io.discovery import PathLike, PhotoFile, iter_numbered_names

_IMAGE_SUFFIX = re.compile(
    r"\.(jp[eg2]+|jfif|jxl|mpo|png|gif|bmp|tiff?|webp|hei[cf]|avif|pdf|p[bgpn]m)$", re.IGNORECASE
)


def strip_image_suffix(name: str) -> str:
    """Remove the extension of an image file from `name`. Any other ending, as in "j.smith", is part of the name."""
    return _IMAGE_SUFFIX.sub("", name)


def make_name_key(name: PathLike) -> str:
    """Return a key that is equal for the names that a case-insensitive or normalizing file system conflates."""
    return unicodedata.normalize("NFC", Path(name).as_posix()).casefold()


def make_output_names(
    photos: Sequence[PhotoFile], suffix: str, is_available: Callable[[Path], bool] = lambda _: True
) -> list[Path]:
    """Name an output file after each photo.

    Parameters
    ----------
    photos : sequence of PhotoFile
    suffix : str
        Replaces each photo's extension.
    is_available : callable
        Returns whether a relative path may be used.

    Returns
    -------
    list of Path
        Distinct relative paths. Numbered names are assigned last, so that none takes another photo's plain name.
    """
    names: dict[int, Path] = {}
    taken_keys: set[str] = set()
    numbered_names: dict[str, Iterator[Path]] = {}
    for allows_numbers in False, True:
        for index, photo in enumerate(photos):
            if index in names:
                continue
            plain_name = photo.relative.parent / (strip_image_suffix(photo.relative.name) + suffix)
            candidates = iter([plain_name])
            if allows_numbers:
                candidates = numbered_names.setdefault(str(plain_name), iter_numbered_names(plain_name))
            for name in candidates:
                if make_name_key(name) not in taken_keys and is_available(name):
                    names[index] = name
                    taken_keys.add(make_name_key(name))
                    break
    return [names[index] for index in range(len(photos))]
