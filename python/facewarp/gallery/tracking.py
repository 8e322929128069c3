"""Face tracking in two stages, neither of which trusts a face's position alone.

Detections in consecutive samples form a *tracklet* while their pixels correlate, for about a second at most. Only a
tracklet's best frame is embedded. It then joins a track if that embedding verifies against the track's best ones. So a
cut or a crossing needs no detector of its own: another person's face fails both tests.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from .._typing import Float32Array, ImageArray
from ..imaging.resample import crop_gray_square
from ..localization import Face
from ..localization.face import Box, estimate_face_transform
from ..recognition.features import References
from ..recognition.preprocessing import PROFILE_FAILURE
from ..recognition.scoring import compute_score_threshold
from .identification import Probe, ProbeExtractor

MIN_PATCH_CORRELATION = 0.9
"""Above that of every pair of different people in one studio, which `python -m bench.video patches` measures."""

_LINK_FALSE_MATCH_RATE = 1e-4
_MAX_TRACKLET_SECONDS = 1.0
_MAX_PROBE_COUNT = 3
_PATCH_SIDE = 32
_PATCH_SPAN = 2.2  # in face units
_PATCH_SEARCH_RADIUS = 2  # in pixels of the patch; it absorbs the landmarks' jitter
_PATCH_BAND_SIGMAS = 0.9, 2.5  # of the band-pass filter that removes noise, lighting and most of the mean face


class Observation(NamedTuple):
    """A face in one sampled frame.

    Attributes
    ----------
    start_seconds, end_seconds : float
        The interval in which the frame is shown.
    bbox : (int, int, int, int)
        (left, top, right, bottom) in pixels of the frame as viewed.
    """

    start_seconds: float
    end_seconds: float
    bbox: Box


class Sample(NamedTuple):
    """A sampled frame and its detections."""

    start_seconds: float
    end_seconds: float
    image: ImageArray
    faces: list[Face]


@dataclass(eq=False)
class FaceTrack:
    """One person's observations and best probes. Either every probe has a quality failure, or none has."""

    observations: list[Observation]
    probes: list[Probe]
    is_closed: bool = False

    @property
    def is_poor(self) -> bool:
        """Whether the probes have quality failures. Such a track is linked by position, so it must get no name."""
        return self.probes[0].quality_failure is not None


@dataclass(eq=False)
class _Tracklet:
    observations: list[Observation]
    last_patch: Float32Array
    best_face: Face
    best_image: ImageArray


def track_faces(
    samples: Iterable[Sample], extractor: ProbeExtractor, max_gap_seconds: float, max_track_seconds: float
) -> Iterator[FaceTrack]:
    """Yield each track as soon as no later face can join it.

    Parameters
    ----------
    samples : iterable of Sample
        In order of time.
    extractor : ProbeExtractor
    max_gap_seconds : float
        A track ends if its face is undetected for longer.
    max_track_seconds : float
        A track ends with the tracklet that makes it this long.
    """
    tracklets: list[_Tracklet] = []
    tracks: list[FaceTrack] = []
    for sample in samples:
        continued = _continue_tracklets(tracklets, sample)
        for tracklet in tracklets:
            if tracklet not in continued:
                _link_tracklet(tracklet, tracks, extractor, max_gap_seconds)
        tracklets = continued
        next_start = min((tracklet.observations[0].start_seconds for tracklet in tracklets), default=sample.end_seconds)
        for track in tracks:
            start, end = track.observations[0].start_seconds, track.observations[-1].end_seconds
            track.is_closed |= next_start - end > max_gap_seconds or end - start >= max_track_seconds
        yield from (track for track in tracks if track.is_closed)
        tracks = [track for track in tracks if not track.is_closed]
    for tracklet in tracklets:
        _link_tracklet(tracklet, tracks, extractor, max_gap_seconds)
    yield from tracks


def extract_patch(image: ImageArray, face: Face) -> Float32Array:
    """Return a band-passed gray crop of `face`. It is aligned by the detector's landmarks, so no network runs."""
    left_eye, right_eye, _, left_corner, right_corner = (complex(*point) for point in face.landmarks)
    transform = estimate_face_transform(left_eye, right_eye, (left_corner + right_corner) / 2)
    patch = crop_gray_square(image, transform, _PATCH_SIDE, _PATCH_SPAN).astype(np.float32)
    fine, coarse = (cv2.GaussianBlur(patch, (0, 0), sigma) for sigma in _PATCH_BAND_SIGMAS)
    return np.asarray(fine - coarse, np.float32)


def correlate_patches(first: Float32Array, second: Float32Array) -> float:
    """Return the highest normalized cross-correlation of two patches under a small shift, from -1 to 1."""
    inner = slice(_PATCH_SEARCH_RADIUS, -_PATCH_SEARCH_RADIUS)
    return float(cv2.matchTemplate(first, second[inner, inner], cv2.TM_CCORR_NORMED).max())


def _continue_tracklets(tracklets: list[_Tracklet], sample: Sample) -> list[_Tracklet]:
    """Return a tracklet for each face of `sample`: one of `tracklets`, which is extended, or a new one."""
    patches = [extract_patch(sample.image, face) for face in sample.faces]
    pairs = [
        (correlate_patches(tracklet.last_patch, patches[index]), index, tracklet)
        for tracklet, (index, face) in itertools.product(tracklets, enumerate(sample.faces))
        if sample.start_seconds - tracklet.observations[0].start_seconds < _MAX_TRACKLET_SECONDS
        and _is_overlapping(tracklet.observations[-1].bbox, face.bbox)
    ]
    assigned: dict[int, _Tracklet] = {}
    for correlation, index, tracklet in sorted(pairs, key=lambda pair: pair[0], reverse=True):
        if correlation >= MIN_PATCH_CORRELATION and tracklet not in assigned.values():
            assigned.setdefault(index, tracklet)
    for index, face in enumerate(sample.faces):
        tracklet = assigned.setdefault(index, _Tracklet([], patches[index], face, sample.image))
        tracklet.observations.append(Observation(sample.start_seconds, sample.end_seconds, face.bbox))
        tracklet.last_patch = patches[index]
        if _estimate_quality(face) > _estimate_quality(tracklet.best_face):
            tracklet.best_face, tracklet.best_image = face, sample.image
    return list(assigned.values())


def _link_tracklet(
    tracklet: _Tracklet, tracks: list[FaceTrack], extractor: ProbeExtractor, max_gap_seconds: float
) -> None:
    """Embed the best frame of `tracklet`, and add it to one of `tracks` or append a new one."""
    probe = extractor.extract_main(tracklet.best_image, None, tracklet.best_face)
    first = tracklet.observations[0]
    preceding = [
        track
        for track in tracks
        if not track.is_closed
        and track.observations[-1].start_seconds < first.start_seconds
        and first.start_seconds - track.observations[-1].end_seconds <= max_gap_seconds
    ]
    linked = None
    if probe.quality_failure in (None, PROFILE_FAILURE):  # The calibration covers a profile against usable faces.
        linked = _find_verified_track(probe, [track for track in preceding if not track.is_poor], extractor)
    if linked is None and probe.quality_failure:
        nearby = (track for track in preceding if _is_overlapping(track.observations[-1].bbox, first.bbox))
        linked = next((track for track in nearby if track.is_poor), None)
    # A track must not span the time in which another face had its position.
    for track in preceding:
        track.is_closed = track is not linked and _contains_center(track.observations[-1].bbox, first.bbox)
    if linked is None:
        tracks.append(FaceTrack(tracklet.observations, [probe]))
    else:
        linked.observations += tracklet.observations
        if linked.is_poor or not probe.quality_failure:
            probes = sorted([*linked.probes, probe], key=lambda probe: probe.template.quality_score, reverse=True)
            linked.probes = probes[:_MAX_PROBE_COUNT]


def _find_verified_track(probe: Probe, tracks: list[FaceTrack], extractor: ProbeExtractor) -> FaceTrack | None:
    """Return the track whose probes have the highest mean similarity to `probe`, if that verifies."""
    if not tracks:
        return None
    recognizer = extractor.recognizer
    references = References.from_templates([other.template for track in tracks for other in track.probes])
    (similarities,) = recognizer.compute_similarities(References.from_templates([probe.template]), references)
    boundaries = np.cumsum([len(track.probes) for track in tracks])[:-1]
    means = np.array([part.mean() for part in np.split(similarities, boundaries)])
    return (
        tracks[means.argmax()]
        if recognizer.score_pairs(means).max() >= compute_score_threshold(_LINK_FALSE_MATCH_RATE)
        else None
    )


def _estimate_quality(face: Face) -> float:
    """Rank a tracklet's frames from the detector's outputs alone. Large, frontal and confident faces are best."""
    _, top, _, bottom = face.bbox
    return (bottom - top) * math.cos(math.radians(face.yaw)) * face.confidence


def _contains_center(box: Box, other: Box) -> bool:
    return box[0] <= (other[0] + other[2]) / 2 <= box[2] and box[1] <= (other[1] + other[3]) / 2 <= box[3]


def _is_overlapping(first: Box, second: Box) -> bool:
    return max(first[0], second[0]) < min(first[2], second[2]) and max(first[1], second[1]) < min(first[3], second[3])
