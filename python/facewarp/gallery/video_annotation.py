"""Drawing tracks on the frames of a video."""

import bisect
import functools
import io
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .._typing import ImageArray
from .._validation import resolve_n_jobs
from ..io.frames import Frame
from ..io.video import VideoReader, encode_video
from .tracking import Observation

type LabeledTrack = tuple[str, bool, Sequence[Observation]]
"""A track's label, whether it was accepted, and its observations."""

_ACCEPTED_COLOR = "#17703c"
_OTHER_COLOR = "#935c00"
_MIN_FONT_SIZE = 12
_FONT_SIZE_FRACTION = 1 / 28  # of the frame's shorter side
_MAX_LABEL_LENGTH = 40


def write_annotated_video(video_path: Path, tracks: Iterable[LabeledTrack], output_path: Path) -> None:
    """Encode the frames of `video_path` to `output_path`, with the boxes and labels of `tracks`."""
    with VideoReader(video_path, resolve_n_jobs(None)) as reader:
        encode_video(_annotate_frames(reader, tracks), output_path)


def _annotate_frames(frames: Iterable[Frame], tracks: Iterable[LabeledTrack]) -> Iterator[Frame]:
    """Draw each track from its first to its last observation. Beyond those, a cut may have replaced the face."""
    pending = sorted(tracks, key=lambda track: track[2][0], reverse=True)
    visible: list[LabeledTrack] = []
    for frame in frames:
        while pending and pending[-1][2][0].start_seconds <= frame.start_seconds:
            visible.append(pending.pop())
        visible = [track for track in visible if frame.start_seconds <= track[2][-1].start_seconds]
        yield frame._replace(load_image=functools.partial(_draw_tracks, frame, tuple(visible)))


def _draw_tracks(frame: Frame, tracks: Iterable[LabeledTrack]) -> ImageArray:
    image = Image.fromarray(frame.load_image())
    font_size = max(_MIN_FONT_SIZE, round(_FONT_SIZE_FRACTION * min(image.size)))
    font = _load_font(font_size)
    padding = font_size // 6
    draw = ImageDraw.Draw(image)
    for label, is_accepted, observations in tracks:
        left, top, right, bottom = _interpolate_box(observations, frame.start_seconds)
        color = _ACCEPTED_COLOR if is_accepted else _OTHER_COLOR
        draw.rectangle((left, top, right, bottom), outline=color, width=padding)
        if text := " ".join(label.split())[:_MAX_LABEL_LENGTH]:
            width, height = font.getlength(text) + 2 * padding, font_size + 2 * padding
            x, y = max(min(left, image.width - width), 0), max(top - height, 0)
            draw.rectangle((x, y, x + width, y + height), color)
            draw.text((x + padding, y + height / 2), text, "white", font, "lm")
    return np.asarray(image)


def _interpolate_box(observations: Sequence[Observation], seconds: float) -> list[float]:
    index = bisect.bisect(observations, seconds, key=lambda observation: observation.start_seconds)
    neighbors = observations[index - 1 : index + 1]
    times = [observation.start_seconds for observation in neighbors]
    edges = np.transpose([observation.bbox for observation in neighbors])
    return [float(np.interp(seconds, times, edge)) for edge in edges]


@functools.cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Return the font of the plots. Pillow's own has few accented letters."""
    font = resources.files("matplotlib").joinpath("mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(io.BytesIO(font.read_bytes()), size)
