"""Timed frames, from a video file or from the caller's images, and their sampling."""

import math
import numbers
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from .._typing import ImageArray
from ..errors import InputError
from .images import ImageLike, read_image

type FrameLike = ImageLike | tuple[float, ImageLike]
"""An image, or its timestamp in seconds and the image."""

_TIMESTAMP_TOLERANCE_SECONDS = 1e-3  # Matroska rounds timestamps to milliseconds.


class Frame(NamedTuple):
    """A frame and the interval in which it is shown. Most frames are skipped, so `load_image` converts on demand."""

    start_seconds: float
    end_seconds: float
    load_image: Callable[[], ImageArray]


def sample_frames(frames: Iterable[Frame], sample_rate: float) -> Iterator[Frame]:
    """Yield the frames that are shown at, or first after, each multiple of ``1 / sample_rate`` seconds."""
    next_index = -math.inf
    for frame in frames:
        end_index = (frame.end_seconds - _TIMESTAMP_TOLERANCE_SECONDS) * sample_rate
        if end_index > next_index:
            next_index = math.ceil(end_index)
            yield frame


def sample_images(items: Iterable[FrameLike], frame_rate: float, sample_rate: float) -> Iterator[Frame]:
    """Return `sample_frames` of the caller's images. Each sample is copied, as a camera may reuse its buffer.

    Raises
    ------
    InputError
        From the iterator, if a timestamp is not finite or decreases, or a sampled image is invalid.
    """
    for frame in sample_frames(_assign_timestamps(items, frame_rate), sample_rate):
        yield frame._replace(load_image=_make_loader(frame.load_image().copy()))


def _assign_timestamps(items: Iterable[FrameLike], frame_rate: float) -> Iterator[Frame]:
    previous_seconds = -math.inf
    for index, item in enumerate(items):
        seconds: Any
        seconds, image = item if isinstance(item, tuple) and len(item) == 2 else (index / frame_rate, item)
        is_number = isinstance(seconds, numbers.Real) and not isinstance(seconds, bool)
        if not (is_number and math.isfinite(seconds) and seconds >= previous_seconds):
            raise InputError(
                f"the timestamp of frame {index} must be a finite number of seconds that does not decrease, "
                f"got {reprlib.repr(seconds)}"
            )
        previous_seconds = float(seconds)
        yield Frame(previous_seconds, previous_seconds + 1 / frame_rate, _make_loader(image))


def _make_loader(image: Any) -> Callable[[], ImageArray]:
    return lambda: read_image(image)
