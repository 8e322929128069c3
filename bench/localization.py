"""The figures of docs/localization.md: python -m bench.localization [PART ...] [--faceless DIR]

DIR holds the photos of animals and objects; only those that the models haven't learnt from are scored. The part `time`
needs an idle core.
"""

import argparse
import csv
import string
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from devtools.paths import DATA_DIRECTORY
from facewarp._typing import ImageArray
from facewarp.errors import NoFaceError
from facewarp.imaging.geometry import ComplexPoints, rot90_point, to_complex, to_xy_array
from facewarp.io.images import read_image, read_rgb
from facewarp.io.pts import read_pts
from facewarp.localization import Face, locate, locate_all, locate_baseline, normalize, quality, token_layout
from facewarp.localization.detector import DetectorConfig
from facewarp.localization.face import unrotate_point
from facewarp.localization.paper.appearance import MARKUPS
from facewarp.localization.pipelines import iter_voted_faces
from training.localization.faceless import list_faceless_photos
from training.people import list_held_out_people

from .baseline import YuNet, to_bgr
from .timing import call_for_each, measure_min_times

LIMITS = (0.05, 0.1, 0.25)
PIPELINES = ("default", "paper")

# Held-out photos of animals and objects that show a person's face too. Model-labelled, among those that yield a face.
WITH_PEOPLE = Path(__file__).with_name("with-people.txt")


class AnnotatedImage(NamedTuple):
    pixels: ImageArray
    eyes: ComplexPoints
    glasses: bool = False


def read_task(name: str) -> list[dict[str, str]]:
    with (DATA_DIRECTORY / name).open() as file:
        return list(csv.DictReader(file))


def load_bioid(marks: str = "corners") -> list[AnnotatedImage]:
    rows = read_task(f"eyes-bioid-{marks}.csv")
    eyes = to_complex(
        np.array([[row[key] for key in ("xl", "yl", "xr", "yr")] for row in rows], float).reshape(-1, 2, 2)
    )
    return [
        AnnotatedImage(read_image(DATA_DIRECTORY / row["file"]), e, row["group"] == "glasses")
        for row, e in zip(rows, eyes, strict=True)
    ]


def try_locate(pixels: ImageArray, find: Callable[..., Face] = locate, **options: str) -> Face | None:
    try:
        return find(pixels, **options)
    except NoFaceError:
        return None


def get_eyes(face: Face | None, rotation: int = 0) -> ComplexPoints | None:
    return to_complex(np.array([face.left_eye, face.right_eye])) if face and face.rotation == rotation else None


def compute_eye_error(found: ComplexPoints | None, truth: ComplexPoints) -> float:
    """The worse eye's error, in eye distances."""
    return np.inf if found is None else float(np.abs(found - truth).max() / abs(truth[1] - truth[0]))


def format_error_cdf(errors: Iterable[float]) -> str:
    return " / ".join(f"{rate:.1f}" for rate in 100 * (np.array(list(errors))[:, None] <= LIMITS).mean(axis=0))


def format_rate(outcomes: Iterable[object]) -> str:
    hits = [bool(outcome) for outcome in outcomes]
    return f"{100 * np.mean(hits):.1f}% ({sum(hits)} of {len(hits)})"


def print_eye_errors(systems: dict[str, Callable[[ImageArray], ComplexPoints | None]], every: int = 1) -> None:
    frames, pupils = load_bioid()[::every], [frame.eyes for frame in load_bioid("pupils")[::every]]
    glasses = np.array([frame.glasses for frame in frames])
    print(f"{len(frames)} BioID frames, percent within {LIMITS} of its pupil marks | corner midpoints | glasses")
    for name, system in systems.items():
        found = [system(frame.pixels) for frame in frames]
        errors = np.array([compute_eye_error(eyes, frame.eyes) for eyes, frame in zip(found, frames, strict=True)])
        columns = map(compute_eye_error, found, pupils, strict=True), errors, errors[glasses]
        print(f"  {name:34}", " | ".join(map(format_error_cdf, columns)))


def print_stage_errors() -> None:
    def get_landmark_eyes(image: ImageArray) -> ComplexPoints | None:
        face = try_locate(image)
        return to_complex(face.landmarks[:2]) if face and not face.rotation else None

    print_eye_errors({"detector": get_landmark_eyes, "+ eye network": lambda image: get_eyes(try_locate(image))})


def roll_image(frame: AnnotatedImage, degrees: float) -> AnnotatedImage:
    height, width = frame.pixels.shape
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    eyes = to_complex(to_xy_array(frame.eyes) @ matrix[:, :2].T + matrix[:, 2])
    return AnnotatedImage(cv2.warpAffine(frame.pixels, matrix, (width, height)), eyes)


def occlude_image(frame: AnnotatedImage, offset: complex, size: complex, rng: np.random.Generator) -> AnnotatedImage:
    """Under a black, grey, white or noisy rectangle. `place` is from the left eye; all is in eye distances."""
    axis = frame.eyes[1] - frame.eyes[0]
    center, half = frame.eyes[0] + axis * offset, abs(axis) * size / 2
    (x0, y0), (x1, y1) = np.maximum(to_xy_array(np.array([center - half, center + half])), 0).astype(int)
    pixels = frame.pixels.copy()
    patch = pixels[y0:y1, x0:x1]
    patch[:] = (0, 128, 255, rng.integers(0, 256, patch.shape))[rng.integers(4)]
    return AnnotatedImage(pixels, frame.eyes)


def print_robustness() -> None:
    rng, frames = np.random.default_rng(0), load_bioid()[::3]
    print(f"{len(frames)} BioID frames, changed")
    for name, changed in {
        "rolled by ±25°": [roll_image(frame, 25 * (-1) ** i) for i, frame in enumerate(frames)],
        "one eye covered": [occlude_image(frame, i % 2, 0.7 + 0.5j, rng) for i, frame in enumerate(frames)],
        "the same, off centre": [
            occlude_image(frame, i % 2 + complex(*rng.normal(0, 0.08, 2)), 0.8 + 0.6j, rng)
            for i, frame in enumerate(frames)
        ],
        "mouth covered": [occlude_image(frame, 0.5 + 1.15j, 1.4 + 0.8j, rng) for frame in frames],
    }.items():
        print(
            f"  {name:20}",
            format_error_cdf(compute_eye_error(get_eyes(try_locate(frame.pixels)), frame.eyes) for frame in changed),
        )
    turned = [(1 + i % 3, frame) for i, frame in enumerate(frames)]
    found = [get_eyes(try_locate(np.rot90(frame.pixels, -k)), 90 * k) for k, frame in turned]
    print(
        f"  {'quarter turns':20}",
        format_error_cdf(map(compute_eye_error, found, (frame.eyes for frame in frames), strict=False)),
    )


def print_paper_results(directory: Path | None) -> None:
    """It is slow, so it sees only some of the images."""
    find = partial(try_locate, pipeline="paper")
    print_eye_errors({"the paper's pipeline": lambda pixels: get_eyes(find(pixels))}, every=3)
    frames = [roll_image(frame, 25 * (-1) ** i) for i, frame in enumerate(load_bioid()[::16])]
    print(
        f"{len(frames)} rolled by ±25°:",
        format_error_cdf(compute_eye_error(get_eyes(find(f.pixels)), f.eyes) for f in frames),
    )
    images = islice(iter_faceless_images(directory), 0, None, 29)
    print("faceless images that yield a face:", format_rate(find(pixels) for _, pixels in images))


def print_paper_stages() -> None:
    systems: dict[str, Callable[[ImageArray], ComplexPoints | None]] = {
        "Viola–Jones box, mean eye places": lambda pixels: get_eyes(try_locate(pixels, locate_baseline)),
        "+ parts, symmetry line and vote": lambda pixels: get_eyes(
            next(iter_voted_faces(pixels, DetectorConfig()), None)
        ),
    }
    print_eye_errors(systems, every=3)


def print_miss_rates() -> None:
    """A face that is found on its side or head counts as missed."""
    fairface, yunet = read_task("faces-fairface.csv"), YuNet()
    sets = {"FairFace": [DATA_DIRECTORY / row["file"] for row in fairface]}
    for name, pattern in {
        "CFP profiles": "cfp/*-profile-*",
        "masked faces": "masks/*-[34].jpg",
        "LFW": "lfw/*.jpg",
        "ORL": "orl/*/*.pgm",
        "ORL, covered": "orl-covered/*.png",
        "Yale B": "yaleb/*/*.png",
    }.items():
        sets[name] = sorted(DATA_DIRECTORY.glob(pattern))[:: 5 if name == "LFW" else 1]
    print("missed faces: ours | YuNet")
    for name, paths in sets.items():
        ours = np.array([get_eyes(try_locate(read_image(path))) is None for path in paths])
        baseline_misses = np.array([not yunet.found(read_image(path)) for path in paths])
        print(f"  {name:22} {format_rate(ours)} | {format_rate(baseline_misses)}")
        for column in ("race", "gender", "age") if name == "FairFace" else ():
            groups = np.array([row[column] for row in fairface])
            for group in np.unique(groups):
                is_member = groups == group
                print(f"    {group:20} {format_rate(ours[is_member])} | {format_rate(baseline_misses[is_member])}")


def iter_faceless_images(directory: Path | None) -> Iterator[tuple[str, ImageArray]]:
    """None of it was trained on, or comes from the generator that made the training clutter."""
    from sklearn.datasets import load_sample_images

    with_people = WITH_PEOPLE.read_text().split()
    for path in list_faceless_photos(directory, "test") if directory else ():
        if f"{path.parent.name}/{path.name}" not in with_people:
            yield (
                "cats and dogs" if "PetImages" in path.parts else "Caltech 101's animals and objects",
                read_image(path),
            )
    rng = np.random.default_rng(0)
    for pixels, (left, right), _ in load_bioid()[::3]:
        apart = abs(right - left)
        beside = pixels[:, : max(0, int(left.real - 0.9 * apart))], pixels[:, int(right.real + 0.9 * apart) :]
        for part in (*beside, pixels[int(left.imag + 1.9 * apart) :]):
            if min(part.shape) > 50:
                yield "BioID, beside and below the face", part
    for photo in load_sample_images().images:
        for _ in range(100):
            side = rng.integers(100, 400)
            y, x = rng.integers(0, np.array(photo.shape[:2]) - side)
            yield "a temple and a flower", photo[y : y + side, x : x + side]
    for level in range(100):
        grain = Image.fromarray(rng.integers(0, 256, rng.integers(4, 200, 2), np.uint8))
        yield "textures", np.asarray(grain.resize((400, 300), level % 4))
        page, font = Image.new("L", (640, 480), 255), ImageFont.load_default(rng.integers(10, 90))
        text = "\n".join("".join(rng.choice(list(string.ascii_letters + "0123456789      "), 100)) for _ in range(40))
        ImageDraw.Draw(page).text((5, 5), text, 0, font)
        yield "text", np.asarray(page)
        yield "blank frames", np.clip(rng.normal(2.55 * level, level % 4, (240, 320)), 0, 255).astype(np.uint8)


def print_false_detections(directory: Path | None) -> None:
    yunet, found = YuNet(), defaultdict(list)
    for kind, pixels in iter_faceless_images(directory):
        outcome = try_locate(pixels), yunet.faces(to_bgr(pixels)) is not None
        found["all"].append(outcome)
        found[kind].append(outcome)
    print("faceless images that yield a face: ours | YuNet, unpadded")
    for kind, outcomes in found.items():
        print(f"  {kind:34}", " | ".join(map(format_rate, zip(*outcomes, strict=True))))


def print_collage_results() -> None:
    """Of BioID frames, each at its own size and quarter turn."""
    rng, frames = np.random.default_rng(0), load_bioid()
    once, false_count = [], 0
    for side in (2, 3, 4, 6) * 5:
        sheet, truths = np.zeros((384 * side, 384 * side), np.uint8), []
        for row, column in np.ndindex(side, side):
            frame, scale, turns = frames[rng.integers(len(frames))], rng.uniform(0.5, 1), int(rng.integers(4))
            tile = cv2.resize(frame.pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            eyes = [rot90_point(eye, tile.shape, turns) for eye in scale * frame.eyes]
            truths.append(np.array(eyes) + 384 * complex(column, row))
            tile = np.rot90(tile, turns)
            sheet[384 * row :, 384 * column :][: len(tile), : tile.shape[1]] = tile
        found = [
            [unrotate_point(eye, face, sheet.shape) for eye in (face.left_eye, face.right_eye)]
            for face in locate_all(sheet)
        ]
        hits = np.array([[compute_eye_error(np.array(eyes), truth) <= 0.25 for truth in truths] for eyes in found])
        once += list(hits.sum(axis=0) == 1)
        false_count += int((~hits.any(axis=1)).sum())
    print(f"collages of 4 to 36 BioID frames: found once {format_rate(once)}; {false_count} other finds")


def print_london_results() -> None:
    results: dict[str, list[Any]] = defaultdict(list)
    markup = MARKUPS[189]
    standard = to_complex(np.array(token_layout()[1]))
    for person in list_held_out_people(DATA_DIRECTORY):
        for view in range(1, 11):
            path = DATA_DIRECTORY / "london" / f"{person}_{view:02}.jpg"
            pixels, pose = read_image(path), ("frontal", "three-quarter", "profile")[abs((view - 1) % 5 - 2)]
            face = try_locate(pixels)
            results[f"{pose}: an upright face"].append(bool(face and not face.rotation))
            if face:
                results[f"{pose}: yaw past 25°"].append(abs(face.yaw) > 25)
            if pose == "frontal":
                again = get_eyes(face and try_locate(normalize(pixels, face=face)))
                results["frontal: a token's eyes within 2 px"].append(compute_eye_error(again, standard) * 59 <= 2)
                results["frontal: no second face"].append(face and not quality(pixels, face).second_face)
            if view == 3:
                truth = read_pts(path.with_suffix(".pts"))[[markup.left_corners, markup.right_corners]].mean(axis=1)
                for pipeline in PIPELINES:
                    results[pipeline].append(compute_eye_error(get_eyes(try_locate(pixels, pipeline=pipeline)), truth))
                results["below the chin: a face"].append(
                    try_locate(pixels[int(truth[0].imag + 2 * abs(np.ptp(truth.real))) :])
                )
    print("London's held-out people")
    for name, values in sorted(results.items()):
        print(f"  {name:38}", format_error_cdf(values) if name in PIPELINES else format_rate(values))


def print_eye_bias() -> None:
    """Print the signed errors against each set's own eye corners, in eye distances."""
    markup = MARKUPS[189]
    london = [DATA_DIRECTORY / "london" / f"{person}_03.jpg" for person in list_held_out_people(DATA_DIRECTORY)]
    sets = {"BioID": load_bioid()}
    for name, paths in ("London", london), ("Canada (trained on)", sorted(DATA_DIRECTORY.glob("canada/*.jpg"))):
        corners = (read_pts(path.with_suffix(".pts"))[[markup.left_corners, markup.right_corners]] for path in paths)
        sets[name] = list(map(AnnotatedImage, map(read_image, paths), np.mean(list(corners), axis=2), strict=True))
    print("median error of an eye: outward | downward")
    for name, images in sets.items():
        pairs = [(get_eyes(try_locate(image.pixels)), image.eyes) for image in images]
        errors = np.array([(eyes - truth) / (truth[1] - truth[0]) for eyes, truth in pairs if eyes is not None])
        print(f"  {name:20} {np.median(errors.real @ (-0.5, 0.5)):+.3f} | {np.median(errors.imag):+.3f}")


def print_times() -> None:
    from matplotlib import cbook

    portrait = read_rgb(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    large = cv2.resize(portrait[:, 31:481], (3000, 4000), interpolation=cv2.INTER_CUBIC)
    yunet = YuNet()
    for name, photos in ("a BioID frame", [frame.pixels for frame in load_bioid()[::16]]), ("12 megapixels", [large]):
        sides: dict[str, Callable[[], object]] = {
            "YuNet": partial(call_for_each, yunet.faces, [to_bgr(photo) for photo in photos]),
            "`locate`": partial(call_for_each, try_locate, photos),
            "`locate_all`": partial(call_for_each, locate_all, photos),
            '`pipeline="paper"`': partial(call_for_each, partial(try_locate, pipeline="paper"), photos),
        }
        times = measure_min_times(sides, rounds=4)
        peer = times.pop("YuNet")
        for side, seconds in times.items():
            figure = f"{1000 * seconds / len(photos):.1f} ms, {seconds / peer:.2f}× YuNet"
            print(f"| {side} on {name}, one core | {figure} | `python -m bench.localization time` |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="the tables to print; by default all")
    parser.add_argument("--faceless", type=Path)
    args = parser.parse_args()
    cv2.setNumThreads(1)
    parts: dict[str, Callable[[], None]] = {
        "stages": print_stage_errors,
        "robustness": print_robustness,
        "missed": print_miss_rates,
        "collages": print_collage_results,
        "london": print_london_results,
        "bias": print_eye_bias,
        "paper_stages": print_paper_stages,
        "faceless": partial(print_false_detections, args.faceless),
        "paper": partial(print_paper_results, args.faceless),
        "time": print_times,
    }
    if unknown := set(args.parts) - set(parts):
        parser.error(f"parts must be among {', '.join(parts)}, got {unknown.pop()}")
    for name in args.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
