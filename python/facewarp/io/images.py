"""Conversion of a path, an open file, bytes, a PIL image or an array to an 8-bit sRGB array."""

import io
import os
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .._typing import FloatArray, ImageArray
from .._validation import validate_number, validate_path
from ..errors import ImageError, InputError, InputTypeError, translate_library_errors, translate_os_errors
from . import decoding
from .color_spaces import apply_icc_profile

type ImageLike = str | os.PathLike[str] | IO[bytes] | bytes | Image.Image | NDArray[Any]

_WHITE_LEVELS = (1, 255, 65535)
_OVERSHOOT = 0.25  # resampled or noisy values may exceed white by this fraction
_OUTLIER_FRACTION = 0.001
# For a white level, the peak up to which the range is more likely another: standardized values, or 10 to 14 bits.
_MAX_AMBIGUOUS_PEAKS = {255: 255 / 32, 65535: 2**14 - 1}


def load_image(image: ImageLike, *, bgr: bool = False, white: float | None = None) -> ImageArray:
    """Load an image as every other function sees it.

    Parameters
    ----------
    image : path, binary file, bytes, PIL image or ndarray of shape (H, W) or (H, W, C)
        An array is gray, RGB or RGBA, of any numeric dtype.
    bgr : bool
        The array is in OpenCV's channel order, BGR or BGRA.
    white : float, optional
        The value of white in an array or a 16-bit gray file, such as 4095. By default it is the first of 1, 255 and
        65,535 that the values fit under.

    Returns
    -------
    image : ndarray of shape (H, W) or (H, W, 3), dtype uint8
        Upright, in sRGB, and composited on white. It may be the array that was passed.

    Raises
    ------
    ImageError
        If a file can't be decoded.
    LimitError
        If the image exceeds 250 megapixels.
    FileError
        If a file can't be read.
    InputError
        If an array's shape or dtype is invalid, or its range is ambiguous and `white` is None.
    """
    if white is not None:
        white = validate_number("white", white, 0, exclude_minimum=True)
    if bgr and not isinstance(image, np.ndarray):
        raise InputTypeError(f"bgr applies only to an array, got {type(image).__name__}")
    array = read_image(image, white)
    return np.ascontiguousarray(array[..., ::-1]) if bgr and array.ndim == 3 else array


def read_image(image: ImageLike, white: float | None = None) -> ImageArray:
    """Return `load_image`'s result. It may be the caller's own array, so copy it before drawing on it."""
    if isinstance(image, np.ndarray):
        return _convert_array(image, white)
    if isinstance(image, str | os.PathLike):
        with translate_os_errors(image), validate_path("the image", image).open("rb") as file:
            return _decode_source(file, os.fspath(image), white)
    if isinstance(image, bytes | bytearray | memoryview):
        return _decode_source(io.BytesIO(image), "the image bytes", white)
    if isinstance(image, Image.Image):
        return _decode_source(image, getattr(image, "filename", "") or "the PIL image", white)
    if hasattr(image, "read"):
        name = name if isinstance(name := getattr(image, "name", None), str) else "the open file"
        if isinstance(image, io.TextIOBase) or getattr(image, "closed", False):
            raise InputTypeError(f"{name}: an image file must be open, in the binary mode 'rb'")
        return _decode_source(image, name, white)
    raise InputTypeError(
        f"an image must be a path, an open file, bytes, a PIL image or a NumPy array, got {type(image).__name__}"
    )


def read_gray(image: ImageLike) -> ImageArray:
    """Return `read_image`'s result in grayscale, with the shape (H, W)."""
    array = read_image(image)
    return array if array.ndim == 2 else np.asarray(Image.fromarray(array).convert("L"))


def read_rgb(image: ImageLike) -> ImageArray:
    """Return `read_image`'s result with the shape (H, W, 3)."""
    array = read_image(image)
    return array if array.ndim == 3 else np.dstack([array] * 3)


def encode_image(image: ImageArray, format: str, **options: Any) -> bytes:
    """Encode `image` in one of Pillow's formats, with no metadata but what its save `options` add."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, format, **options)
    return buffer.getvalue()


def _decode_source(source: IO[bytes] | Image.Image, name: str, white: float | None) -> ImageArray:
    with translate_library_errors(f"{name}: the image is damaged or truncated", ImageError):
        if isinstance(source, Image.Image):
            image = decoding.load_pillow_image(source, name)
        else:
            is_seekable = hasattr(source, "seekable") and source.seekable()
            image = decoding.decode_image(source if is_seekable else io.BytesIO(source.read()), name)
        if not image.mode.startswith(("I", "F")):
            array = np.asarray(apply_icc_profile(image))
        else:  # Pillow's conversions clip deep gray, so it is scaled as an array
            array = np.asarray(image)
            if (transparent_level := image.info.get("transparency")) is not None:
                array = np.where(array == transparent_level, 65535, array)
    try:
        return _convert_array(array, None if array.dtype == np.uint8 else white)
    except InputError as error:
        raise ImageError(f"{name}: {error}") from error


def _convert_array(array: NDArray[Any], white: float | None) -> ImageArray:
    if array.dtype.kind not in "buif":
        raise InputTypeError(f"an image array must have a numeric dtype, got {array.dtype}")
    if array.ndim not in (2, 3) or array.size == 0 or (array.ndim == 3 and array.shape[2] > 4):
        raise InputError(f"an image array must have the shape (H, W), (H, W, 3) or (H, W, 4), got {array.shape}")
    decoding.validate_pixel_count(array.shape[1], array.shape[0], "the image array")
    image = _scale_to_uint8(np.asarray(array), white)
    if image.ndim == 3 and image.shape[2] in (2, 4):
        foreground = Image.fromarray(image)
        background = Image.new(foreground.mode[:-1], foreground.size, "white")
        background.paste(foreground, mask=foreground)
        image = np.asarray(background)
    return np.ascontiguousarray(image[..., 0] if image.shape[2:] == (1,) else image)


def _scale_to_uint8(array: NDArray[Any], white: float | None) -> ImageArray:
    if array.dtype == np.uint8 and white is None:
        return array
    minimum, maximum = float(array.min()), float(array.max())
    if not np.isfinite([minimum, maximum]).all():
        raise InputError("the image array contains NaN or infinite values")
    peak = max(maximum, -minimum)
    values: FloatArray = array.astype(np.float64 if peak > 1e30 else np.float32)
    black, white = _infer_range(values, peak) if white is None else (0, white)
    values *= 255 / (white - black)
    values += 0.5 - 255 * black / (white - black)
    return np.clip(values, 0, 255, out=values).astype(np.uint8)


def _infer_range(values: FloatArray, peak: float) -> tuple[float, float]:
    """Return the values of black and white. White is the first of `_WHITE_LEVELS` that all but outliers fit under."""
    # Allow at least one pixel's three channels, except in a tiny array. In a blank one, the few values are the image.
    max_outliers = max(int(_OUTLIER_FRACTION * values.size), min(3, values.size // 16))
    if np.count_nonzero(values) <= max_outliers:
        max_outliers = 0

    def is_within(limit: float) -> bool:
        return peak <= limit or int(np.count_nonzero((values > limit) | (values < -limit))) <= max_outliers

    white = next((level for level in _WHITE_LEVELS if is_within(level * (1 + _OVERSHOOT))), peak)
    # A dark image is unambiguous if its values are 8-bit levels, as scikit-learn's digits are, or those times 257.
    if white in _MAX_AMBIGUOUS_PEAKS and is_within(_MAX_AMBIGUOUS_PEAKS[int(white)]) and (values % (white / 255)).any():
        raise InputError(
            f"the image's values range from {values.min():.5g} to {values.max():.5g}, so its white level is ambiguous. "
            "Scale them to 0–1 or 0–255, or state it with facewarp.load_image(image, white=...)"
        )
    return -white if np.count_nonzero(values < -_OVERSHOOT * white) > max_outliers else 0, white


def get_photo_path(photo: ImageLike) -> str:
    """Return the path of `photo`, or "" if it has none."""
    return os.fsdecode(photo if isinstance(photo, str | os.PathLike) else getattr(photo, "filename", ""))
