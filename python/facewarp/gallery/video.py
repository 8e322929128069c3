"""Identification in video: sampling, detection, tracking, and one decision for each track."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._progress import ProgressCallback
from .._validation import validate_number, validate_path
from ..errors import InputError, InputTypeError, VideoError
from ..io import atomic
from ..io.frames import Frame, FrameLike, sample_frames, sample_images
from ..localization.face import Box
from ..recognition.preprocessing import PROFILE_FAILURE
from .grouping import group_unknown
from .identification import Probe, ProbeExtractor
from .person import PersonId
from .results import Match, Status
from .tracking import Observation, Sample, track_faces

DEFAULT_SAMPLE_RATE = 4
DEFAULT_FRAME_RATE = 30

_DEFAULT_MIN_FACE_SIZE = 45  # A smaller face is mostly too poor to identify, and detection costs 1 / size².
_DEFAULT_MIN_FACE_FRACTION = 1 / 24  # of the frame's shorter side
_MAX_GAP_SECONDS = 1.0
_MIN_POOR_TRACK_SECONDS = 1.0  # A shorter one is a motion-blurred frame or a turn of the head.
_MIN_RATE = 1e-6
_MAX_RATE = 1e6
_PENDING_FRAMES_PER_THREAD = 2


@dataclass(frozen=True)
class Track:
    """One continuous appearance of a face, with one decision.

    Attributes
    ----------
    match : Match
        The decision. Its `face` is in the track's best frame.
    observations : tuple of Observation
        The face's `start_seconds`, `end_seconds` and `bbox` in each sampled frame.
    group : int or None
        Unknown tracks with one number, from 1, show one person. It is None for any other status, and in a stream.
    """

    match: Match
    observations: tuple[Observation, ...]
    group: int | None = None

    def __repr__(self) -> str:
        names = "person", "status", "start_seconds", "end_seconds", "group"
        return f"Track({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @property
    def person(self) -> PersonId | None:
        """The accepted person's id, or None."""
        return self.match.person

    @property
    def status(self) -> Status:
        """As `Match.status`."""
        return self.match.status

    @property
    def start_seconds(self) -> float:
        """The start of the first sampled frame with this face. The face may appear up to one sample earlier."""
        return self.observations[0].start_seconds

    @property
    def end_seconds(self) -> float:
        """The end of the last sampled frame with this face. The face may stay up to one sample longer."""
        return self.observations[-1].end_seconds

    @property
    def bbox(self) -> Box:
        """The face's (left, top, right, bottom) at `start_seconds`, in pixels of the frame as viewed."""
        return self.observations[0].bbox


class VideoTracks(list[Track]):
    """A video's tracks, in order of their start and then from left to right.

    Attributes
    ----------
    path : Path or None
        The video's file, if it came from one.
    error : VideoError or None
        The first damage in the file. The tracks are then those of the frames that could be read.
    """

    def __init__(self, tracks: Iterable[Track] = (), path: Path | None = None, error: VideoError | None = None) -> None:
        super().__init__(tracks)
        self.path = path
        self.error = error

    def save_annotated(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Decode the video again, and write a copy with each track's box and label. The copy has no sound.

        Parameters
        ----------
        path : str or path
            A name that ends in ``.mp4``. The file is H.264, and no more readable than the video.
        overwrite : bool
            Whether to replace an existing file. The video itself is never replaced.

        Raises
        ------
        InputError
            If the tracks did not come from a file, or `path` is invalid.
        FileError
            If a file cannot be read or written.
        """
        from .video_annotation import write_annotated_video

        if (video_path := self.path) is None:
            raise InputError("only a video file can be annotated, but the tracks came from an iterable of frames")
        output_path = validate_annotation_path(path, video_path, overwrite)
        labeled_tracks = [(format_label(track), bool(track.match), track.observations) for track in self]
        atomic.write_file(
            output_path,
            lambda temporary_path: write_annotated_video(video_path, labeled_tracks, temporary_path),
            overwrite=overwrite,
            sources=[video_path],
        )


@dataclass(frozen=True, kw_only=True)
class VideoIdentifier:
    """The options of `Gallery.identify_video`. `match_track` decides for a track's probes."""

    extractor: ProbeExtractor
    match_track: Callable[[Sequence[Probe]], Match]
    false_accept_rate: float
    sample_rate: float
    frame_rate: float

    def __post_init__(self) -> None:
        validate_number("sample_rate", self.sample_rate, _MIN_RATE, _MAX_RATE)
        validate_number("frame_rate", self.frame_rate, _MIN_RATE, _MAX_RATE)

    def identify_video(
        self, video: str | os.PathLike[str] | Iterable[FrameLike], thread_count: int, progress: ProgressCallback
    ) -> VideoTracks:
        """See `Gallery.identify_video`."""
        if not isinstance(video, str | os.PathLike):
            return VideoTracks(self._identify_frames(self._sample_images("video", video), thread_count))
        from ..io.video import VideoReader

        path = validate_path("video", video)
        with VideoReader(path, thread_count) as reader:
            sample_count = math.ceil((reader.duration_seconds or 0) * self.sample_rate)
            frames = progress(sample_frames(reader, self.sample_rate), "Identifying", sample_count)
            return VideoTracks(self._identify_frames(frames, thread_count), path.absolute(), reader.error)

    def identify_stream(self, frames: Iterable[FrameLike], max_track_seconds: float) -> Iterator[Track]:
        """See `Gallery.identify_stream`. It uses one thread, as frames that are read ahead would add latency."""
        validate_number("max_track_seconds", max_track_seconds, 0, math.inf)
        return self._iter_tracks(map(self._detect_faces, self._sample_images("frames", frames)), max_track_seconds)

    def _sample_images(self, parameter: str, items: Any) -> Iterator[Frame]:
        is_one_image = getattr(items, "ndim", 4) < 3 or getattr(items, "shape", ())[2:] in ((3,), (4,))
        if is_one_image or isinstance(items, str | bytes) or hasattr(items, "read") or not isinstance(items, Iterable):
            expected = "a path or an iterable of frames" if parameter == "video" else "an iterable of frames"
            raise InputTypeError(f"{parameter} must be {expected}, got one {type(items).__name__}")
        return sample_images(items, self.frame_rate, self.sample_rate)

    def _identify_frames(self, frames: Iterable[Frame], thread_count: int) -> list[Track]:
        # Not `parallel.map_items`, whose backend may be a cluster: a decoded frame cannot be pickled.
        with ThreadPoolExecutor(thread_count, "facewarp") as pool:
            samples: Any = pool.map(self._detect_faces, frames, buffersize=_PENDING_FRAMES_PER_THREAD * thread_count)
            with contextlib.closing(samples):
                tracks = sorted(self._iter_tracks(samples), key=lambda track: (track.start_seconds, track.bbox))
        return assign_groups(tracks, self.false_accept_rate)

    def _iter_tracks(self, samples: Iterable[Sample], max_track_seconds: float = math.inf) -> Iterator[Track]:
        max_gap_seconds = max(_MAX_GAP_SECONDS, 1.5 / self.sample_rate)
        for track in track_faces(samples, self.extractor, max_gap_seconds, max_track_seconds):
            seconds = track.observations[-1].end_seconds - track.observations[0].start_seconds
            if track.is_poor and seconds < min(_MIN_POOR_TRACK_SECONDS, max_track_seconds):
                continue
            match = self.match_track(track.probes)
            if track.is_poor and match:  # The accept rule admits a profile.
                match = dataclasses.replace(match, person=None, status="poor", reason=PROFILE_FAILURE)
            yield Track(match, tuple(track.observations))

    def _detect_faces(self, frame: Frame) -> Sample:
        image = frame.load_image()
        selector = self.extractor.selector
        default_size = max(_DEFAULT_MIN_FACE_SIZE, _DEFAULT_MIN_FACE_FRACTION * min(image.shape[:2]))
        selector = dataclasses.replace(selector, min_face_size=selector.min_face_size or default_size)
        return Sample(frame.start_seconds, frame.end_seconds, *selector.load_all_faces(image))


def assign_groups(tracks: Sequence[Track], false_accept_rate: float) -> list[Track]:
    """Return `tracks`, which may come from several videos, with the `group` that `group_unknown` gives each."""
    groups = group_unknown([track.match for track in tracks], false_accept_rate)
    return [dataclasses.replace(track, group=group) for track, group in zip(tracks, groups, strict=True)]


def format_label(track: Track) -> str:
    """Return an accepted person's name or id, or "unknown" with its group. It is empty if there is no decision."""
    if track.match:
        return track.match.name or str(track.person)
    return f"unknown {track.group or ''}".strip() if track.status == "unknown" else ""


def validate_annotation_path(path: object, video_path: Path, overwrite: bool) -> Path:
    """Return `path`, or raise the `FacewarpError` that writing an annotated copy of `video_path` there would."""
    output_path = validate_path("path", path)
    if output_path.suffix.lower() != ".mp4":
        raise InputError(f"{output_path}: an annotated video's name must end in .mp4")
    atomic.validate_outputs_are_not_inputs([video_path], [output_path])
    atomic.validate_output_path(output_path, overwrite)
    return output_path
