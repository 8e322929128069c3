"""Identification in 720p video, against the baseline on every fifth frame: python -m bench.video [PART ...]

`compare` encodes a video of moving LFW photos, with one to three people in each scene. `--videos DIR` adds two real
ones, which it scales to 720p. DIR holds the files of github.com/intel-iot-devkit/sample-videos (CC BY 4.0), whose
scenes are model-labelled here. The references of a real video come from other recordings.

Both sides decode with PyAV and use every core. A person's appearance in a scene is identified if any frame has their
name. A name is wrong if that person is not in the scene, or if the names in a frame are not in its left-to-right order.
"""

import argparse
import collections
import functools
import itertools
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

import facewarp as fw
from devtools.paths import DATA_DIRECTORY
from devtools.splits import load_task
from facewarp._typing import ImageArray
from facewarp.gallery.tracking import MIN_PATCH_CORRELATION, correlate_patches, extract_patch
from facewarp.io.images import ImageLike, read_rgb
from facewarp.recognition.config import DEFAULT_FALSE_ACCEPT_RATE

from .baseline import Baseline, YuNet
from .timing import measure_min_times

type Sighting = tuple[float, float, str]
"""A frame's time in seconds, a face's horizontal center, and its name."""

_WIDTH, _HEIGHT = 1280, 720
_SCENE_SECONDS = 4
_BASELINE_STEP = 5
_PAUSE_VIDEO = "face-demographics-walking-and-pause"
# For each real video: each reference's video, second and position from the left; and each scene's end and people.
_REAL_VIDEOS = {
    "face-demographics-walking": (
        {
            "A": (_PAUSE_VIDEO, 12, 0),
            "B": (_PAUSE_VIDEO, 39, 0),
            "C": (_PAUSE_VIDEO, 39, 1),
            "D": (_PAUSE_VIDEO, 63, 0),
            "F": (_PAUSE_VIDEO, 63, 2),
            "G": (_PAUSE_VIDEO, 82, 0),
        },
        [(14, "A"), (30, "BC"), (48, "DEF"), (61, "G")],
    ),
    "head-pose-face-detection-female-and-male": (
        {"H": ("head-pose-face-detection-female", 2, 0), "I": ("head-pose-face-detection-male", 2, 0)},
        [(60, "HI")],
    ),
}


class Scenario(NamedTuple):
    path: Path
    references: dict[str, ImageLike]
    scenes: list[tuple[float, list[str]]]
    """Each scene's end in seconds, and its people from left to right."""


class BaselineIdentifier:
    """Names each face by its nearest reference, from the cosine that `non_mated` photos reach at the default FPIR."""

    def __init__(self, references: Mapping[str, ImageLike], non_mated: Iterable[ImageLike]) -> None:
        self._baseline = Baseline()
        self._people = list(references)
        self._embeddings = np.array(list(map(self._baseline, references.values())))
        cosines = [(self._embeddings @ self._baseline(photo)).max() for photo in non_mated]
        self._threshold = np.quantile(cosines, 1 - DEFAULT_FALSE_ACCEPT_RATE)
        self._thread_state = threading.local()

    def identify_video(self, path: Path) -> list[Sighting]:
        thread_count = os.process_cpu_count() or 1
        with av.open(path) as container, ThreadPoolExecutor(thread_count) as pool:
            container.streams.video[0].cctx.thread_type = "AUTO"
            frames = itertools.islice(container.decode(video=0), 0, None, _BASELINE_STEP)
            return list(itertools.chain(*pool.map(self._identify_frame, frames, buffersize=2 * thread_count)))

    def _identify_frame(self, frame: av.VideoFrame) -> list[Sighting]:
        if not hasattr(self._thread_state, "detector"):
            self._thread_state.detector = YuNet()
        bgr = frame.to_ndarray(format="bgr24", threads=1)
        detections = self._thread_state.detector.faces(bgr)
        sightings = []
        for detection in () if detections is None else detections:
            cosines = self._embeddings @ self._baseline.embed_face(bgr, detection)
            if cosines.max() > self._threshold:
                sightings.append((frame.time, detection[0] + detection[2] / 2, self._people[cosines.argmax()]))
        return sightings


def identify_with_gallery(gallery: fw.Gallery, path: Path) -> list[Sighting]:
    return [
        (seconds, (left + right) / 2, str(track.person))
        for track in gallery.identify_video(path)
        if track.match
        for seconds, _, (left, _, right, _) in track.observations
    ]


def count_outcomes(sightings: list[Sighting], scenario: Scenario) -> tuple[int, int]:
    """Return the numbers of identified appearances and of wrong names, each counted once in a scene."""
    names_by_frame = collections.defaultdict(list)
    for seconds, _, name in sorted(sightings):
        names_by_frame[seconds].append(name)
    identified, wrong = set(), set()
    for seconds, names in names_by_frame.items():
        end, people = next(scene for scene in scenario.scenes if seconds < scene[0])
        present = [name for name in names if name in people]
        is_in_order = present == [person for person in people if person in names]
        for name in names:
            (identified if is_in_order and name in people else wrong).add((end, name))
    return len(identified), len(wrong)


def write_video(path: Path, images: Iterable[ImageArray], frame_rate: int) -> Path:
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", frame_rate, {"preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = _WIDTH, _HEIGHT
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return path


def render_scene(photos: list[Path], rng: np.random.Generator) -> Iterator[ImageArray]:
    """Yield 30 frames a second of photos that sway, tilt and zoom in front of a blurred copy of the first."""
    images = [read_rgb(photo) for photo in photos]
    background = cv2.resize(cv2.resize(images[0], (16, 9)), (_WIDTH, _HEIGHT), interpolation=cv2.INTER_CUBIC)
    phases = rng.uniform(0, 2 * np.pi, (len(images), 4))
    scales = rng.uniform(0.6, 1.3, len(images))
    for seconds in np.arange(30 * _SCENE_SECONDS) / 30:
        frame = background.copy()
        for index, image in enumerate(images):
            x, y, tilt, zoom = np.sin(phases[index] + seconds * np.array([1.3, 0.9, 2.1, 0.7]))
            center = np.array(image.shape[1::-1]) / 2
            matrix = cv2.getRotationMatrix2D(center, 8 * tilt, scales[index] * (1 + 0.15 * zoom))
            matrix[:, 2] += (_WIDTH * (index + 0.5) / len(images) + 40 * x, _HEIGHT / 2 + 60 * y) - center
            cv2.warpAffine(image, matrix, (_WIDTH, _HEIGHT), frame, borderMode=cv2.BORDER_TRANSPARENT)
        yield frame


def create_lfw_scenario(directory: Path, references: dict[str, ImageLike], scene_count: int) -> Scenario:
    """Two thirds of the people in it are enrolled."""
    rng = np.random.default_rng(0)
    probes = load_task("photos-lfw").probes
    mated = (probe for probe in probes if probe.person in references)
    non_mated = (probe for probe in reversed(probes) if probe.is_non_mated)
    sources = itertools.cycle([mated, non_mated, mated])
    scenes = [[next(next(sources)) for _ in range(index % 3 + 1)] for index in range(scene_count)]
    frames = (frame for scene in scenes for frame in render_scene([probe.path for probe in scene], rng))
    labels = [(_SCENE_SECONDS * number, [probe.person for probe in scene]) for number, scene in enumerate(scenes, 1)]
    return Scenario(write_video(directory / "lfw.mp4", frames, 30), references, labels)


def read_frames(path: Path, start_seconds: float, end_seconds: float) -> Iterator[ImageArray]:
    with av.open(path) as container:
        container.seek(round(start_seconds * av.time_base))
        for frame in itertools.takewhile(lambda frame: frame.time < end_seconds, container.decode(video=0)):
            if frame.time >= start_seconds:
                yield frame.to_ndarray(format="rgb24", width=_WIDTH, height=_HEIGHT)


def create_real_scenario(name: str, videos: Path, directory: Path, distractors: dict[str, ImageLike]) -> Scenario:
    reference_frames, scenes = _REAL_VIDEOS[name]
    references = dict(distractors)
    for person, (video_name, seconds, position) in reference_frames.items():
        image = next(read_frames(videos / f"{video_name}.mp4", seconds, seconds + 1))
        left, top, right, bottom = sorted(face.bbox for face in fw.locate_all(image, min_face_size=64))[position]
        margin = (bottom - top) // 2
        references[person] = image[max(top - margin, 0) : bottom + margin, max(left - margin, 0) : right + margin]
    path = write_video(directory / f"{name}.mp4", read_frames(videos / f"{name}.mp4", 0, scenes[-1][0]), 12)
    return Scenario(path, references, [(end, list(people)) for end, people in scenes])


def compare_scenario(scenario: Scenario, non_mated: list[Path], rounds: int) -> None:
    baseline = BaselineIdentifier(scenario.references, non_mated)
    outcomes = {}
    with fw.Gallery() as gallery:
        gallery.add_all([fw.Entry(*reference) for reference in scenario.references.items()], strict=False)
        sides = {"facewarp": functools.partial(identify_with_gallery, gallery), "baseline": baseline.identify_video}

        def run_side(name: str) -> None:
            outcomes[name] = count_outcomes(sides[name](scenario.path), scenario)

        seconds = measure_min_times({name: functools.partial(run_side, name) for name in sides}, rounds)
    duration = scenario.scenes[-1][0]
    enrolled_count = sum(person in scenario.references for _, people in scenario.scenes for person in people)
    (identified, wrong), (baseline_identified, baseline_wrong) = outcomes["facewarp"], outcomes["baseline"]
    print(
        f"| {scenario.path.stem}, {duration} s | {duration / seconds['facewarp']:.1f}× | "
        f"{seconds['facewarp'] / seconds['baseline']:.2f} | {identified}; {baseline_identified} of {enrolled_count} | "
        f"{wrong}; {baseline_wrong} |"
    )


def compare_with_baseline(options: argparse.Namespace) -> None:
    task = load_task("photos-lfw")
    references: dict[str, ImageLike] = {sample.person: sample.path for sample in task.gallery[: options.people]}
    non_mated = [probe.path for probe in task.probes if probe.is_non_mated][: 5 * options.people]
    print("| video | × real time | time / baseline's | identified: facewarp; baseline | wrong names |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as directory:
        if options.scenes:
            scenario = create_lfw_scenario(Path(directory), references, options.scenes)
            compare_scenario(scenario, non_mated, options.rounds)
        for name in _REAL_VIDEOS if options.videos else ():
            scenario = create_real_scenario(name, options.videos, Path(directory), references)
            compare_scenario(scenario, non_mated, options.rounds)


def measure_patch_correlations(options: argparse.Namespace) -> None:
    """The worst case for a cut: different people with the same pose, expression, light and background."""
    photos = [read_rgb(path) for path in sorted(DATA_DIRECTORY.glob("london/*_03.jpg"))]
    for side in 338, 112:
        images = [cv2.resize(photo, (side, side), interpolation=cv2.INTER_AREA) for photo in photos]
        patches = [extract_patch(image, fw.locate(image)) for image in images]
        correlations = list(itertools.starmap(correlate_patches, itertools.combinations(patches, 2)))
        print(
            f"{len(correlations):,} non-mated pairs at {side} pixels: the highest correlation is "
            f"{max(correlations):.3f}, and a tracklet requires {MIN_PATCH_CORRELATION}"
        )


PARTS = {"compare": compare_with_baseline, "patches": measure_patch_correlations}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", choices=PARTS, help=", ".join(PARTS))
    parser.add_argument("--videos", type=Path, metavar="DIR")
    parser.add_argument("--scenes", type=int, default=15, help="in the video of LFW photos")
    parser.add_argument("--people", type=int, default=100, help="LFW people to enroll")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    cv2.setNumThreads(1)
    for name in options.parts or PARTS:
        PARTS[name](options)


if __name__ == "__main__":
    main()
