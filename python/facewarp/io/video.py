"""Decoding and encoding video files with PyAV, which bundles FFmpeg."""

import contextlib
import functools
import itertools
import math
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NoReturn

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from .._typing import ImageArray
from ..errors import FileError, VideoError, raise_if_out_of_memory, translate_library_errors, translate_os_errors
from .color_spaces import Cicp, convert_cicp_to_srgb
from .frames import Frame

MAX_FRAME_PIXELS = 8192 * 8192

# An allowlist of self-contained formats. Playlists and scripts, such as HLS, DASH and concat, open other files.
_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,dv,ivf,h264,hevc,yuv4mpegpipe"
_OPEN_OPTIONS = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none", "max_pixels": str(MAX_FRAME_PIXELS)}
_DEFAULT_FRAME_RATE = 25  # FFmpeg's, for a stream that states none
_MAX_SAMPLE_ASPECT_RATIO = 4
_DURATION_TOLERANCE_SECONDS = 0.5
_OUTPUT_TIME_BASE = Fraction(1, 90_000)


class VideoReader:
    """The frames of a file's main video stream. It is a context manager, and is iterated once.

    Decoding continues after damage, without the frames that the decoder reports as damaged.

    Parameters
    ----------
    path : Path
        A local file. No other file or URL is opened, whatever it refers to.
    thread_count : int
        The decoder's threads.

    Attributes
    ----------
    duration_seconds : float or None
        As the file states it.
    error : VideoError or None
        The first damage that the iteration has found.

    Raises
    ------
    FileError
        If the file cannot be read.
    VideoError
        If it has no video stream in a supported format.
    """

    def __init__(self, path: Path, thread_count: int) -> None:
        self.error: VideoError | None = None
        self._path = path
        self._position_seconds = 0.0
        with contextlib.ExitStack() as stack:
            with translate_os_errors(path):
                file = stack.enter_context(path.open("rb"))
            self._container = stack.enter_context(_open_container(file, path))
            stream: Any = self._container.streams.best("video")
            if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
                raise VideoError(f"{path}: the file has no video stream")
            if stream.cctx is None:
                raise VideoError(f"{path}: the video's codec is not supported")
            self._stream: av.VideoStream = stream
            self._exit_stack = stack.pop_all()
        stream.cctx.thread_type = "AUTO"
        stream.cctx.thread_count = thread_count
        stream.cctx.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        self._origin_seconds = (self._container.start_time or 0) / av.time_base
        is_stated = self._container.duration and self._container.duration_estimation_method != "bitrate"
        self.duration_seconds = (self._container.duration or 0) / av.time_base if is_stated else None

    def __enter__(self) -> VideoReader:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._exit_stack.close()

    def __iter__(self) -> Iterator[Frame]:
        """Yield the frames in order. Each lasts until the next one, but after damage only for its stated duration."""
        previous = None
        for frame in self._iter_timed_frames():
            if previous:
                yield previous if self.error else previous._replace(end_seconds=frame.start_seconds)
            previous = frame
        if previous is None:
            raise VideoError(f"{self._path}: no frame can be decoded, or a frame exceeds {MAX_FRAME_PIXELS:,} pixels")
        yield previous

    def _iter_timed_frames(self) -> Iterator[Frame]:
        time_base = float(self._stream.time_base)
        nominal_duration = 1 / float(self._stream.guessed_rate or _DEFAULT_FRAME_RATE)
        aspect_ratio = float(self._stream.sample_aspect_ratio or 1)
        if not 1 / _MAX_SAMPLE_ASPECT_RATIO <= aspect_ratio <= _MAX_SAMPLE_ASPECT_RATIO:
            aspect_ratio = 1
        offset, previous_start = -self._origin_seconds, -math.inf
        for frame in self._iter_decoded_frames():
            timestamp = frame.best_effort_timestamp
            start = self._position_seconds if timestamp is None else max(timestamp * time_base + offset, 0)
            if start <= previous_start:  # The clock restarts where transport streams were concatenated.
                start = self._position_seconds
                offset = start - (timestamp or 0) * time_base
            previous_start = start
            self._position_seconds = start + (max(frame.duration, 0) * time_base or nominal_duration)
            if frame.is_corrupt or frame.decode_error_flags:
                self._record_damage("a frame is incomplete")
            else:
                yield Frame(start, self._position_seconds, functools.partial(_convert_frame, frame, aspect_ratio))

    def _iter_decoded_frames(self) -> Iterator[av.VideoFrame]:
        for packet in itertools.chain(self._iter_packets(), [None]):  # None drains the decoder.
            try:
                yield from self._stream.cctx.decode(packet)
            except av.FFmpegError as error:
                raise_if_out_of_memory(error)
                self._record_damage(error.strerror)

    def _iter_packets(self) -> Iterator[av.Packet[Any]]:
        """Read every stream, because the stated duration is that of the longest."""
        end_seconds = None
        try:
            for packet in self._container.demux():
                if packet.pts is not None:
                    packet_end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                    end_seconds = max(end_seconds or 0, packet_end - min(self._origin_seconds, 0))
                if packet.stream_index == self._stream.index and packet.size:
                    if packet.is_corrupt:
                        self._record_damage("a packet is incomplete")
                    yield packet
        except (av.FFmpegError, OSError) as error:  # This includes ENOMEM, for a packet with an impossible size.
            self._record_damage(error.strerror)
        if end_seconds and end_seconds < (self.duration_seconds or 0) - _DURATION_TOLERANCE_SECONDS:
            self._record_damage(f"its stated duration is {self.duration_seconds:.1f} s")

    def _record_damage(self, cause: str | None) -> None:
        self.error = self.error or VideoError(
            f"{self._path}: the video is damaged or truncated near {self._position_seconds:.1f} s ({cause})"
        )


def encode_video(frames: Iterable[Frame], path: Path) -> None:
    """Write `frames` to `path` as H.264 in MP4, with their timestamps. All are scaled to the first one's size."""
    with (
        translate_library_errors("the video cannot be written", FileError),
        path.open("wb") as file,
        av.open(file, "w", format="mp4") as container,
    ):
        stream = container.add_stream("libx264", options={"preset": "veryfast", "crf": "20", "bf": "0"})
        encoder = stream.cctx
        encoder.flags |= av.codec.context.Flags.frame_duration
        encoder.time_base = _OUTPUT_TIME_BASE
        encoder.colorspace = Colorspace.ITU709
        encoder.color_range = ColorRange.MPEG
        reformatter = VideoReformatter()
        end_timestamp = 0
        for index, frame in enumerate(frames):
            image = frame.load_image()
            if index == 0:
                encoder.height, encoder.width = (side + side % 2 for side in image.shape[:2])  # 4:2:0 needs even sides.
            encoded = reformatter.reformat(
                av.VideoFrame.from_ndarray(image, "rgb24"),
                encoder.width,
                encoder.height,
                "yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            encoded.time_base = _OUTPUT_TIME_BASE
            encoded.pts = max(round(frame.start_seconds / _OUTPUT_TIME_BASE), end_timestamp)
            end_timestamp = max(round(frame.end_seconds / _OUTPUT_TIME_BASE), encoded.pts + 1)
            encoded.duration = end_timestamp - encoded.pts
            container.mux(stream.encode(encoded))
        container.mux(stream.encode())


def _open_container(file: IO[bytes], path: Path) -> InputContainer:
    def refuse_reference(url: str, flags: int, options: dict[str, str]) -> NoReturn:
        raise VideoError(f"{path}: the file refers to {url!r}, and references are not followed")

    message = f"{path}: not a video in a supported format, or a truncated one; playlists are not followed"
    with translate_library_errors(message, VideoError):
        try:
            # FFmpeg's generated timestamps are one frame late in AVI.
            return av.open(file, "r", None, _OPEN_OPTIONS, {"fflags": "-genpts"}, io_open=refuse_reference)
        except av.error.MemoryError as error:  # FFmpeg reports a table with an impossible length this way.
            raise VideoError(f"{path}: the video's header is damaged") from error


def _convert_frame(frame: av.VideoFrame, sample_aspect_ratio: float) -> ImageArray:
    """Return a frame as a player shows it: in 8-bit RGB, with square pixels, and turned by its display matrix."""
    cicp = Cicp(frame.color_primaries, frame.color_trc)
    width = max(round(frame.width * sample_aspect_ratio), 1)
    with translate_library_errors(f"a frame in the format {frame.format.name} cannot be converted to RGB", VideoError):
        converted = VideoReformatter().reformat(frame, width, format="rgb48le" if cicp.is_hdr else "rgb24", threads=1)
    image: Any = converted.to_ndarray()
    if cicp.is_hdr:
        image = convert_cicp_to_srgb(image, 65535, cicp)
    if matrix := frame.side_data.get("DISPLAYMATRIX"):
        a, b, _, c, d = struct.unpack_from("5i", matrix)  # (x, y) is shown at (a x + c y, b x + d y).
        if abs(b) > abs(a):
            image, a, d = image.swapaxes(0, 1), c, b
        image = image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(image)
