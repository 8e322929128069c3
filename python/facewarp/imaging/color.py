"""Color parsing, grayscale conversion and contrast normalization."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ImageColor

from .._typing import FloatArray, ImageArray
from ..errors import InputError

type Fill = int | Sequence[int] | str | None

_CONTRAST_WINDOW = (13, 13)
_NOISE_VARIANCE = 9.0


def to_gray(image: ImageArray) -> ImageArray:
    """Convert RGB to grayscale. A grayscale image is returned without a copy."""
    return image if image.ndim == 2 else np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))


def parse_color(name: str, fill: Fill) -> tuple[int, ...] | None:
    """Return `fill` as (r, g, b), or None for None. Raises `InputError`, naming the parameter `name`."""
    if fill is None:
        return None
    try:
        levels = np.broadcast_to(ImageColor.getrgb(fill)[:3] if isinstance(fill, str) else fill, 3)
        if levels.dtype.kind in "iu" and levels.min() >= 0 and levels.max() <= 255:
            return tuple(levels.tolist())
    except ValueError:
        pass
    raise InputError(f"{name} must be a gray level to 255, (r, g, b), a color name or '#rrggbb', got {fill!r}")


def normalize_local_contrast(gray: NDArray[Any]) -> FloatArray:
    """Subtract each pixel's local mean, and divide by the local standard deviation."""
    detail = gray.astype(np.float32)
    detail -= cv2.blur(detail, _CONTRAST_WINDOW)
    variance: FloatArray = np.asarray(cv2.blur(detail * detail, _CONTRAST_WINDOW))
    variance += _NOISE_VARIANCE
    detail /= np.sqrt(variance, out=variance)
    return detail
