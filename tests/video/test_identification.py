"""Tracks and their names, in videos that are composed of sample photos. People 0 to 3 are enrolled."""

import csv
import dataclasses
import functools
import io
import itertools
import json

import av
import numpy as np
import pytest
from PIL import Image
from video.helpers import write_video

import facewarp as fw
from facewarp.gallery.identification import ProbeExtractor
from facewarp.recognition.preprocessing import PROFILE_FAILURE

RATE = 8
TILE_WIDTH, TILE_HEIGHT, FRAME_WIDTH = 112, 134, 336
FAST = {"frame_rate": RATE, "min_face_size": 48}


@pytest.fixture(scope="module")
def gallery(get_photo, tmp_path_factory):
    with fw.Gallery(tmp_path_factory.mktemp("video") / "people.facewarp") as gallery:
        for person in range(4):
            gallery.add(person, get_photo(person))
        yield gallery


@pytest.fixture(scope="module")
def compose(get_photo):
    """Return a function from (person, x) or (person, x, shot) tuples to a frame. Later people are in front."""

    def compose_frame(*placements):
        frame = Image.new("RGB", (FRAME_WIDTH, TILE_HEIGHT), (48, 48, 48))
        for person, x, *shot in placements:
            tile = Image.open(get_photo(person, *shot or [1])).resize((TILE_WIDTH, TILE_HEIGHT))
            frame.paste(tile.crop((15, 0, TILE_WIDTH - 15, TILE_HEIGHT)), (round(x) + 15, 0))
        return np.asarray(frame)

    return compose_frame


@pytest.fixture(scope="module")
def video_path(compose, tmp_path_factory):
    """Person 0 for 9 frames, person 1 in the same position until 2 s, and then the unknown person 9 until 3 s."""
    frames = [compose((person, 100)) for person, count in ((0, 9), (1, 7), (9, 8)) for _ in range(count)]
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", frames, options={"movflags": "faststart"})


@pytest.fixture
def run_identify(gallery, run_cli):
    return functools.partial(run_cli, "identify", gallery.path)


def summarize_tracks(tracks):
    return [(track.person, track.start_seconds, track.end_seconds) for track in tracks]


def test_cut_ends_track(gallery, video_path):
    tracks = gallery.identify_video(video_path)
    assert summarize_tracks(tracks) == [(0, 0, 1.125), (1, 1.25, 1.875), (None, 2, 2.875)]
    assert tracks.error is None


def test_track_does_not_span_short_insert(gallery, compose):
    frames = [compose((person, 100)) for person in (0, 0, 0, 0, 9, 9, 0, 0)]
    tracks = gallery.identify_video(frames, **FAST)
    assert summarize_tracks(tracks) == [(0, 0, 0.375), (None, 0.5, 0.625), (0, 0.75, 0.875)]


def test_dissolve_does_not_carry_name(gallery, compose):
    first, second = compose((0, 100)), compose((9, 100))
    frames = [
        (first * (1 - alpha) + second * alpha).astype(np.uint8) for alpha in np.linspace(-0.3, 1.3, 20).clip(0, 1)
    ]
    tracks = gallery.identify_video(frames, frame_rate=4, min_face_size=48)
    assert (tracks[0].person, tracks[-1].person) == (0, None)
    assert max(track.end_seconds for track in tracks if track.person == 0) <= 4  # when the first face is gone


@pytest.mark.parametrize("people", [(0, 1), (9, 2)])
def test_crossing_does_not_swap_names(gallery, compose, people):
    positions = np.linspace((0, 224), (224, 0), 14)
    frames = [compose(*zip(people, xs, strict=True)) for xs in positions]
    tracks = gallery.identify_video(frames, frame_rate=4, min_face_size=48)
    named = [(track.person, observation) for track in tracks if track.match for observation in track.observations]
    for person, (start_seconds, _, (left, _, right, _)) in named:
        expected_center = positions[round(4 * start_seconds), people.index(person)] + TILE_WIDTH / 2
        assert abs((left + right) / 2 - expected_center) < 20
    assert {person for person, observation in named if observation.start_seconds < 1} == set(people) - {9}
    assert {person for person, observation in named if observation.start_seconds > 2.5} == set(people) - {9}


def test_track_embeds_one_frame_per_second_and_bridges_gap(gallery, compose, monkeypatch):
    calls = []
    extract_main = ProbeExtractor.extract_main
    monkeypatch.setattr(ProbeExtractor, "extract_main", lambda *args: calls.append(1) or extract_main(*args))
    frames = [compose((2, 100))] * 16 + [compose()] * 4 + [compose((2, 100, 2))] * 4
    assert summarize_tracks(gallery.identify_video(frames, **FAST)) == [(2, 0, 2.875)]
    assert len(calls) == 3


def test_adjacent_faces_keep_their_tracks(gallery, compose):
    tracks = gallery.identify_video([compose((0, 60), (1, 135))] * 20, sample_rate=2, **FAST)
    assert summarize_tracks(tracks) == [(0, 0, 2.125), (1, 0, 2.125)]


def test_unknown_tracks_are_grouped(gallery, compose):
    frames = [(0, compose((8, 0), (9, 200))), (10, compose((9, 0, 2), (3, 200)))]
    tracks = gallery.identify_video(frames)
    assert [(track.person, track.start_seconds) for track in tracks] == [(None, 0), (None, 0), (None, 10), (3, 10)]
    assert [track.group for track in tracks] == [1, 2, 2, None]


@pytest.mark.parametrize(
    ("failure", "poor_people", "expected"),
    [
        ("too blurred", [1] * 2, [0, 0]),
        ("too blurred", [1] * 16, [0, None, 0]),
        (PROFILE_FAILURE, [1] * 6 + [9] * 6, [0, None, 0]),
        (PROFILE_FAILURE, [0] * 16, [0]),
    ],
)
def test_poor_face_is_named_only_as_verified_profile(gallery, compose, monkeypatch, failure, poor_people, expected):
    def extract_probe(extractor, image, eyes, face):
        probe = extract_main(extractor, image, eyes, face)
        is_poor = image[0, 0, 0] == 0
        return probe._replace(
            template=dataclasses.replace(probe.template, quality_failure=failure if is_poor else None)
        )

    extract_main = ProbeExtractor.extract_main
    monkeypatch.setattr(ProbeExtractor, "extract_main", extract_probe)
    poor_frames = np.array([compose((person, 100)) for person in poor_people])
    poor_frames[:, 0, 0] = 0
    usable_frames = [compose((0, 100))] * RATE  # a whole tracklet
    tracks = gallery.identify_video([*usable_frames, *poor_frames, *usable_frames], **FAST)
    assert [track.person for track in tracks] == expected


def test_low_sample_rate_keeps_one_track(gallery, compose):
    tracks = gallery.identify_video([compose((0, 100))] * 40, sample_rate=0.5, **FAST)
    assert summarize_tracks(tracks) == [(0, 0, 4.125)]


def test_reused_buffer_is_copied(gallery, compose):
    def iter_frames():
        buffer = compose().copy()
        for person in range(3):
            buffer[:] = compose((person, 100))
            yield person, buffer

    assert [track.person for track in gallery.identify_video(iter_frames())] == [0, 1, 2]


def test_stream_reports_person_who_stays(gallery, compose):
    frame, counter = compose((1, 100)), itertools.count()
    tracks = gallery.identify_stream((frame for _ in counter), max_track_seconds=0.5, **FAST)
    assert summarize_tracks(itertools.islice(tracks, 2)) == [(1, 0, 0.875), (1, 1, 1.875)]
    assert next(counter) <= 2 * RATE + 1


@pytest.mark.parametrize(
    ("video", "options", "expected_text"),
    [
        (None, {}, "a path or an iterable"),
        (b"bytes", {}, "a path or an iterable"),
        (np.zeros((9, 9, 3), np.uint8), {}, "got one ndarray"),
        ([None], {}, "an image must be"),
        ([(1, np.zeros((9, 9))), (0, np.zeros((9, 9)))], {}, "timestamp of frame 1"),
        ([(True, np.zeros((9, 9)))], {}, "timestamp of frame 0"),
        ([], {"sample_rate": 0}, "sample_rate"),
        ([], {"frame_rate": float("nan")}, "frame_rate"),
        ([], {"top": 0}, "top"),
        ("absent.mp4", {}, "no such file"),
    ],
)
def test_identify_video_rejects_invalid_argument(gallery, video, options, expected_text):
    with pytest.raises(fw.FacewarpError, match=expected_text):
        gallery.identify_video(video, **options)


def test_damaged_file_gives_tracks_and_error(gallery, video_path, run_identify, tmp_path):
    with av.open(video_path) as container:
        offset = list(container.demux(video=0))[8].pos
    path = tmp_path / "truncated.mp4"
    path.write_bytes(video_path.read_bytes()[: offset + 50])
    with pytest.warns(UserWarning, match="truncated near"):
        tracks = gallery.identify_video(path)
    assert summarize_tracks(tracks) == [(0, 0, 0.875)]
    assert isinstance(tracks.error, fw.VideoError)
    rows = json.loads(run_identify(path, tmp_path / "absent.mp4", "--json", status=3))
    assert [row["status"] for row in rows] == ["match", "error", "error"]


def test_command_prints_tracks_and_annotates(run_identify, video_path, tmp_path):
    output_path = tmp_path / "annotated.mp4"
    rows = list(csv.DictReader(io.StringIO(run_identify(video_path, "--csv", "--annotate", output_path, status=1))))
    actual = [(row["person"], row["start_seconds"], row["group"]) for row in rows]
    assert actual == [("0", "0.0", ""), ("1", "1.25", ""), ("", "2.0", "1")]
    with av.open(output_path) as container:
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in container.decode(video=0)]
    greens = [(frame[..., 1] - frame[..., 0] > 50).sum() > 200 for frame in frames]  # The photos are gray.
    assert greens == [True] * 9 + [False] + [True] * 5 + [False] * 9
    assert "another file exists" in run_identify(video_path, "--annotate", output_path, status=2)


def test_command_prints_table(run_identify, video_path):
    lines = run_identify(video_path, "--sample-rate", 1, status=1).splitlines()
    assert [line.split()[1:4] for line in lines] == [
        ["start", "end", "answer"],
        ["0:00:00.00", "0:00:01.12", "0"],
        ["0:00:02.00", "0:00:02.12", "unknown"],
    ]


def test_command_never_replaces_video(run_identify, video_path):
    content = video_path.read_bytes()
    run_identify(video_path, "--annotate", video_path, "--overwrite", status=2)
    assert video_path.read_bytes() == content
