"""`fw.warp` against OpenCV's DIS optical flow (medium preset), on one core, as Markdown tables.

    python -m bench.correspondence [--oxford DIR] [accuracy] [time] [memory]

DIR holds the Oxford affine sequences, as `leuven/img1.ppm` and `leuven/H1to3p`. The stereo pair is scikit-image's.

`london-mesh.npz` has model-labelled landmarks, in tenths of a pixel, for four photos of each person in the London Set:
the points `mesh_indices` of MediaPipe 0.10.21's face mesh. Two people are compared by the set's own 189 landmarks.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import skimage.data
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates

import facewarp as fw
from devtools.paths import DATA_DIRECTORY
from facewarp._typing import FloatArray, ImageArray
from facewarp.imaging.geometry import make_pixel_grid, to_complex, to_xy_array
from facewarp.io.images import read_gray
from facewarp.io.pts import read_pts

from .timing import call_for_each, measure_min_times, measure_subprocess

SIDE = 128
VALIDATION_PEOPLE_COUNT = 51  # the defaults were chosen on the first people, and are tested on the others
# Eye distance along x and y, and the eyes' row: `fw.crop` resized to a square, and a wider crop. They alternate.
FRAMINGS = (55.5, 46.6, 45.8), (46, 46, 50)
EYE_CORNERS = [[10, 13], [16, 19]]
INNER_POINT_COUNT = 44  # the remaining points are on the jaw line, which a turn hides


class Pair(NamedTuple):
    """Two images, and true correspondences between them, (N, 2). Errors are divided by `unit`."""

    probe: ImageArray
    reference: ImageArray
    probe_points: FloatArray
    reference_points: FloatArray
    unit: float = 1


def compute_our_flow(pair: Pair) -> FloatArray:
    return fw.warp(pair.probe, pair.reference, n_jobs=1).flow


def compute_dis_flow(pair: Pair, solver: cv2.DISOpticalFlow | None = None) -> FloatArray:
    return (solver or create_dis()).calc(pair.probe, pair.reference, None)


def create_dis() -> cv2.DISOpticalFlow:
    return cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)


def crop_face(
    photo: str, points: FloatArray, eyes: FloatArray, eye_distance: float, framing: tuple[float, ...]
) -> tuple[ImageArray, FloatArray]:
    """Return the crop of a London photo, and `points` in it."""
    left, right = to_complex(eyes)
    axis = (right - left) / abs(right - left) * eye_distance

    def transform(values: FloatArray) -> FloatArray:
        return to_xy_array((to_complex(values) - (left + right) / 2) / axis) * framing[:2] + (
            (SIDE - 1) / 2,
            framing[2],
        )

    corners = np.array([[0, 0], [100, 0], [0, 100]], np.float32)
    matrix = cv2.getAffineTransform(corners, transform(corners).astype(np.float32))
    image = cv2.GaussianBlur(read_gray(DATA_DIRECTORY / f"london/{photo}.jpg"), (0, 0), 0.8)
    return cv2.warpAffine(image, matrix, (SIDE, SIDE), borderMode=cv2.BORDER_REPLICATE), transform(points)


def load_face_pairs() -> dict[str, list[Pair]]:
    with np.load(Path(__file__).with_name("london-mesh.npz")) as arrays:
        people, meshes = arrays["people"][VALIDATION_PEOPLE_COUNT:], arrays["points"][VALIDATION_PEOPLE_COUNT:] / 10
        photos = arrays["photos"]
    pairs: dict[str, list[Pair]] = {"two people": [], "a smile": [], "a turn of 45°": []}
    for index, (person, mesh) in enumerate(zip(people, meshes, strict=True)):
        framing, order = FRAMINGS[index % 2], 1 if index % 4 < 2 else -1
        annotated = []
        for name in person, people[(index + 7) % len(people)]:
            points = to_xy_array(read_pts(DATA_DIRECTORY / f"london/{name}_03.pts"))
            annotated.append(crop_face(f"{name}_03", points, points[:2], np.hypot(*points[1] - points[0]), framing))
        eyes = mesh[:, EYE_CORNERS].mean(2)
        eye_distance = np.hypot(*eyes[0, 1] - eyes[0, 0])  # of the frontal photo, so that a turn keeps the scale
        neutral, smiling, *turned = (
            crop_face(f"{person}_{photo}", points, photo_eyes, eye_distance, framing)
            for photo, points, photo_eyes in zip(photos, mesh, eyes, strict=True)
        )
        inner = [(image, points[:INNER_POINT_COUNT]) for image, points in (neutral, turned[index % 3 % 2])]
        for group, crops in zip(pairs.values(), (annotated, [neutral, smiling][::order], inner[::order]), strict=True):
            images, points = zip(*crops, strict=True)
            is_inside = (np.clip(points, 0, SIDE - 1) == points).all((0, 2))
            group.append(Pair(*images, points[0][is_inside], points[1][is_inside], framing[0] / 100))
    return pairs


def load_scene_pairs(oxford_directory: Path | None) -> Iterator[tuple[str, list[Pair]]]:
    left, right, disparity = skimage.data.stereo_motorcycle()
    is_known = np.isfinite(disparity)
    points = make_pixel_grid(disparity.shape)[is_known].astype(float)
    yield (
        "motorcycle",
        [Pair(read_gray(left), read_gray(right), points, points - np.outer(disparity[is_known], (1, 0)))],
    )
    if oxford_directory:
        probe, reference = (read_gray(oxford_directory / f"leuven/img{number}.ppm") for number in (1, 3))
        grid = make_pixel_grid(probe.shape).astype(float)
        mapped = cv2.perspectiveTransform(grid, np.loadtxt(oxford_directory / "leuven/H1to3p"))
        is_inside = ((mapped >= 0) & (mapped <= np.subtract(reference.shape[::-1], 1))).all(-1)
        yield "Leuven 1→3", [Pair(probe, reference, grid[is_inside], mapped[is_inside])]


def measure_error(compute_flow: Callable[[Pair], FloatArray], pairs: list[Pair]) -> float:
    """Return the mean end-point error."""

    def compute_errors(pair: Pair) -> NDArray[np.float64]:
        coordinates = pair.probe_points.T[::-1]
        planes = np.moveaxis(compute_flow(pair), -1, 0)
        displacements = np.stack([map_coordinates(plane, coordinates, order=1, mode="nearest") for plane in planes], -1)
        return np.linalg.norm(pair.probe_points + displacements - pair.reference_points, axis=-1) / pair.unit

    return float(np.mean([compute_errors(pair).mean() for pair in pairs]))


def print_accuracy(groups: dict[str, list[Pair]]) -> None:
    print("Errors are in percent of the eye distance for faces, and otherwise in pixels.\n")
    print("| pairs | no warping | DIS | `warp` | `warp` / DIS |\n| --- | --- | --- | --- | --- |")
    for name, pairs in groups.items():
        functions = lambda pair: np.zeros((*pair.probe.shape, 2)), compute_dis_flow, compute_our_flow
        identity, dis, ours = (measure_error(function, pairs) for function in functions)
        print(f"| {name} | {identity:.2f} | {dis:.2f} | {ours:.2f} | {ours / dis:.2f} |", flush=True)


def print_times(groups: dict[str, list[Pair]]) -> None:
    print("| pairs | size | DIS, ms | `warp`, ms | `warp` / DIS |\n| --- | --- | --- | --- | --- |")
    for name, pairs in groups.items():
        sample = pairs[:8]
        functions = {"dis": partial(compute_dis_flow, solver=create_dis()), "ours": compute_our_flow}
        times = measure_min_times(
            {key: partial(call_for_each, function, sample) for key, function in functions.items()}
        )
        dis, ours = (1e3 * times[key] / len(sample) for key in functions)
        height, width = sample[0].probe.shape
        print(f"| {name} | {width}×{height} | {dis:.3g} | {ours:.3g} | {ours / dis:.2f} |", flush=True)


def print_memory() -> None:
    script = """
import cv2, skimage.data, facewarp as fw
alignment = fw.warp(*(cv2.resize(image, (4000, 3000)) for image in skimage.data.stereo_motorcycle()[:2]))
alignment.flow, alignment.consistency_mask, alignment.warped
"""
    print(f"A 12-megapixel color pair, with its flow, mask and warped image: {measure_subprocess(script)[1]:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=["accuracy", "time", "memory"], help="by default, all")
    parser.add_argument("--oxford", metavar="DIR", type=Path)
    options = parser.parse_args()
    cv2.setNumThreads(1)
    groups = load_face_pairs() | dict(load_scene_pairs(options.oxford))
    parts = {"accuracy": partial(print_accuracy, groups), "time": partial(print_times, groups), "memory": print_memory}
    for name in options.parts or parts:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
