"""Dense descriptors. Each maps grayscale images of the shape (N, H, W) to a uint8 array of the shape (N, h, w, C)."""

import numbers
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import cv2
import numpy as np
from numpy.typing import ArrayLike

from .._typing import ImageArray
from .._validation import validate_integer
from ..errors import InputError, InputTypeError
from ..imaging.resample import resize
from ..io.images import ImageLike, read_gray
from .kernels import Descriptors, validate_array, validate_descriptors
from .params import Threshold, estimate_threshold, is_auto
from .sift import Sift

FACE_DESCRIPTOR = "face"
RAW_DESCRIPTOR = "raw"
MAX_SIDE = 2048

_MAX_IMAGE_CHANNELS = 4
_QUANTIZATION_BLOCK_SIZE = 2**15  # values, so that a block stays in the cache

type Size = int | tuple[int, int] | None
type DescriptorSpec = str | DescriptorSource | Callable[[ImageArray], ArrayLike]


class Descriptor(Protocol):
    """A dense descriptor."""

    @property
    def threshold(self) -> Threshold:
        """The occlusion threshold that suits its distances."""

    def __call__(self, images: ImageArray, n_jobs: int | None = 1) -> Descriptors:
        """Return the descriptors of grayscale `images`."""


@runtime_checkable
class DescriptorSource(Protocol):
    """An object that supplies a descriptor, as `facewarp.DenseSIFT` does."""

    def get_descriptor(self) -> Descriptor:
        """Return the descriptor."""


@dataclass(frozen=True)
class FunctionDescriptor:
    """A descriptor that calls `function` on the stack of images, and validates the result."""

    function: Callable[[ImageArray], ArrayLike]
    threshold: Threshold

    def __call__(self, images: ImageArray, n_jobs: int | None = 1) -> Descriptors:
        """Return the descriptors of grayscale `images`. Raises as `validate_descriptors` does."""
        name = f"the result of descriptor for images of shape {images.shape}"
        descriptors = validate_descriptors(name, self.function(images), "NHWC")
        if len(descriptors) != len(images):
            raise InputError(f"{name} must have length {len(images)}, got shape {descriptors.shape}")
        return descriptors


def _add_channel_axis(images: ImageArray) -> Descriptors:
    return images[..., None]


def _compute_sobel_gradients(images: ImageArray) -> Descriptors:
    """Return the x and y gradients as signed square roots, so that strong edges don't dominate weak ones."""

    def compute_gradients(image: ImageArray) -> Descriptors:
        planes = [cv2.Sobel(image, cv2.CV_32F, x, 1 - x, borderType=cv2.BORDER_REPLICATE) for x in (1, 0)]
        gradients = np.dstack(planes) / (4 * 255)
        return quantize(np.sign(gradients) * np.sqrt(np.abs(gradients)), -1, 1)

    return np.array([compute_gradients(image) for image in images])


_NAMED_DESCRIPTORS: dict[str, Descriptor | None] = {
    FACE_DESCRIPTOR: Sift("face"),
    "sift": Sift("root"),
    "paper": Sift("paper"),
    "grey": FunctionDescriptor(_add_channel_axis, threshold=None),
    "sobel": FunctionDescriptor(_compute_sobel_gradients, threshold=None),
    RAW_DESCRIPTOR: None,
}


def resolve_descriptor(spec: DescriptorSpec) -> Descriptor | None:
    """Return the descriptor for a name, a `DenseSIFT` or a function. None means that the inputs are descriptors.

    Raises
    ------
    InputError
        If `spec` is none of those.
    """
    if isinstance(spec, str) and spec in _NAMED_DESCRIPTORS:
        return _NAMED_DESCRIPTORS[spec]
    if not isinstance(spec, type):
        if isinstance(spec, DescriptorSource):
            return spec.get_descriptor()
        if callable(spec):
            return FunctionDescriptor(spec, getattr(spec, "threshold", "auto"))
    raise InputError(
        f"descriptor must be one of {', '.join(_NAMED_DESCRIPTORS)}, a DenseSIFT or a function, "
        f"got {reprlib.repr(spec)}"
    )


def resolve_threshold(threshold: Threshold, descriptor: Descriptor | None, references: Descriptors) -> int | None:
    """Return `threshold`. For "auto", return the descriptor's own, or else an estimate from `references`."""
    if descriptor is not None and is_auto(threshold):
        threshold = descriptor.threshold
    return estimate_threshold(threshold, references)


def quantize(values: ArrayLike, low: float | None = None, high: float | None = None) -> Descriptors:
    """Convert real-valued descriptors to the bytes that the kernels compare.

    Parameters
    ----------
    values : array-like of shape (..., C)
        Descriptors, with the channels on the last axis.
    low, high : float, optional
        The range that is mapped to 0–255. Use one range for all the descriptors that you compare. It sets the scale
        of the distances, so pass ``threshold="auto"`` to `energies`. Without a range, each descriptor x is
        L1-normalized and stored as ``128 + 255·x``, as SIFT is.

    Returns
    -------
    descriptors : ndarray of the same shape, dtype uint8

    Raises
    ------
    InputError
        If `values` is not finite, the range is incomplete or empty, or there is one channel and no range.
    InputTypeError
        If `values` is not numeric.

    Examples
    --------
    >>> quantize([[0.0], [0.5], [2.0]], 0, 1).ravel()
    array([  0, 128, 255], dtype=uint8)
    >>> quantize([1.0, -2.0, 0.0, 2.0])
    array([179,  26, 128, 230], dtype=uint8)
    """
    array = validate_array("values", values)
    if low is None and high is None:
        if array.ndim == 0 or array.shape[-1] < 2:
            raise InputError(f"values with one channel need low and high, got shape {array.shape}")
    elif not (isinstance(low, numbers.Real) and isinstance(high, numbers.Real) and 0 < high - low < np.inf):
        raise InputError(f"low and high must both be numbers, with low below high, got {low!r} and {high!r}")
    rows = array.reshape(-1, max(1, array.shape[-1]) if array.ndim else 1)
    result = np.empty(rows.shape, np.uint8)
    block_length = max(1, _QUANTIZATION_BLOCK_SIZE // rows.shape[1])
    for start in range(0, len(rows), block_length):
        try:
            block = rows[start : start + block_length].astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputTypeError(f"values must be an array of numbers, got dtype {array.dtype} ({error})") from error
        l1_norms = np.abs(block) @ np.ones((rows.shape[1], 1))
        if not np.isfinite(l1_norms).all():
            raise InputError("values contains NaN or infinite values")
        if low is None or high is None:
            block *= 255 / np.maximum(l1_norms, 1e-300)
            block += 128.5
        else:
            block -= low
            block *= 255 / (high - low)
            block += 0.5
        result[start : start + block_length] = np.clip(block, 0, 255, out=block)
    return result.reshape(array.shape)


def is_descriptor_array(image: object) -> bool:
    """Return whether `image` is an array with more channels than an image can have."""
    return isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[2] > _MAX_IMAGE_CHANNELS


def validate_shape_hw(size: Size) -> tuple[int, int] | None:
    """Return (height, width), given that pair or one side. Raises as `validate_integer` does."""
    if size is None:
        return None
    height, width = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    return validate_integer("size", height, 1, MAX_SIDE), validate_integer("size", width, 1, MAX_SIDE)


def validate_image_sequence(name: str, images: object) -> list[ImageLike]:
    """Return an iterable of images as a list. Raises `InputError` if it is empty, or is itself one image."""
    if isinstance(images, str | bytes) or not np.iterable(images):
        raise InputTypeError(f"{name} must be a sequence of images, got {type(images).__name__}: put one in a list")
    if isinstance(images, np.ndarray) and images.ndim == 2 and images.dtype.kind in "buif":
        raise InputError(f"{name} must be a sequence of images, got shape {images.shape}: put one image in a list")
    items = list(images)
    if not items:
        raise InputError(f"{name} must contain at least one image, got an empty sequence")
    return items


def load_gray_stack(images: Sequence[ImageLike], size: Size) -> ImageArray:
    """Return `images` in grayscale as one array of the shape (N, H, W). Without `size`, they take the first's size."""
    return resize_to_gray_stack(images, validate_shape_hw(size))


def resize_to_gray_stack(images: Sequence[ImageLike], shape_hw: tuple[int, ...] | None) -> ImageArray:
    """Return `load_gray_stack`'s result for a shape that needs no validation."""
    stack = []
    for image in images:
        gray = read_gray(image)
        shape_hw = shape_hw or gray.shape
        stack.append(resize(gray, (shape_hw[1], shape_hw[0])))
    return np.array(stack)
