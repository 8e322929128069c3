"""The figures of docs/close-up.md: python -m bench.closeup [eyes | attributes | occlusions | outline | time ...]

fairface-states.json holds labels for FairFace's validation faces, by their numbers. A model made them, by looking at
the photos, before any network was run on them. Of the `first` photos, all that are not listed count as "no".
"""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import facewarp as fw
from devtools.paths import DATA_DIRECTORY
from facewarp._typing import ImageArray
from facewarp.io.images import read_image
from facewarp.io.pts import read_pts
from facewarp.localization import CloseUp, align, close_up, outline
from training.people import list_held_out_people

from .localization import format_rate, read_task, try_locate
from .timing import measure_min_times

ATTRIBUTES: dict[str, Callable[[CloseUp], float]] = {
    "eyes_shut": lambda results: 1 - min(results.eyes_open),
    "mouth_open": lambda results: results.mouth_open,
    "sunglasses": lambda results: results.sunglasses,
    "face_covered": lambda results: results.face_covered,
    "glasses": lambda results: results.glasses,
    "head_covered": lambda results: results.head_covered,
}


def measure_close_ups(files: Iterable[str]) -> dict[str, CloseUp]:
    """Of the photos in which a face is found."""
    photos = ((file, read_image(DATA_DIRECTORY / file)) for file in files)
    return {file: close_up(pixels, face) for file, pixels in photos if (face := try_locate(pixels))}


def print_eye_errors() -> None:
    """The worse eye's error over the eye distance. A face that is missed counts as wrong."""
    faces = {
        row["file"]: try_locate(read_image(DATA_DIRECTORY / row["file"])) for row in read_task("eyes-bioid-pupils.csv")
    }
    for annotations, found in ("pupils", lambda f: f.pupils), ("corners", lambda f: (f.left_eye, f.right_eye)):
        errors = []
        for row in read_task(f"eyes-bioid-{annotations}.csv"):
            truth, face = np.array([[row["xl"], row["yl"]], [row["xr"], row["yr"]]], float), faces[row["file"]]
            distance = np.linalg.norm(truth[1] - truth[0])
            errors.append(np.linalg.norm(found(face) - truth, axis=1).max() / distance if face else np.inf)
        print(
            f"BioID {annotations}:",
            *(f"within {limit}: {format_rate(np.less_equal(errors, limit))};" for limit in (0.05, 0.1)),
        )


def print_attribute_errors() -> None:
    labels = json.loads(Path(__file__).with_name("fairface-states.json").read_text())
    table = read_task("faces-fairface.csv")[: max(label.get("first", 0) for label in labels.values())]
    results = measure_close_ups(row["file"] for row in table)
    print(f"FairFace: a face is found in {len(results)} of {len(table)} photos")
    print_rates(labels, table, results)
    print("Of those, the heads that are turned by under 30°")
    print_rates(
        labels,
        table,
        {file: result for file, result in results.items() if max(abs(result.yaw), abs(result.pitch)) < 30},
    )


def print_rates(labels: dict[str, Any], table: list[dict[str, str]], results: dict[str, CloseUp]) -> None:
    groups = {row["file"]: row["race"] for row in table}
    for name, probability in ATTRIBUTES.items():
        yes, no, unsure = (
            {f"fairface/{number}.jpg" for number in labels[name].get(answer, "").split()}
            for answer in ("yes", "no", "unsure")
        )
        no |= {row["file"] for row in table[: labels[name].get("first", 0)]} - yes - unsure
        alarms = {file: probability(results[file]) > 0.5 for file in no & results.keys()}
        by_group = {group: [alarms[file] for file in alarms if groups[file] == group] for group in {*groups.values()}}
        worst = max(sorted(by_group), key=lambda group: np.mean(by_group[group]))
        print(
            f"{name}: found {format_rate(probability(results[file]) > 0.5 for file in yes & results.keys())};",
            f"false alarms {format_rate(alarms.values())}; in the worst group, {worst}, {format_rate(by_group[worst])}",
        )


def print_occlusion_rates() -> None:
    """How often a face counts as covered, and how much of it as visible."""
    for task in "photos-masks.csv", "crops-orl.csv", "crops-yaleb.csv":
        table = [row for row in read_task(task) if row["role"] == "probe" and row["group"] != "stranger"]
        for group in sorted({row["group"] for row in table}):
            files = [row["file"] for row in table if row["group"] == group]
            files = files[:: max(1, len(files) // 100)]
            results = measure_close_ups(files).values()
            visible = np.percentile([result.visible_share for result in results], [5, 50, 95]).round(2)
            covered = format_rate(max(result.face_covered, result.sunglasses) > 0.5 for result in results)
            print(f"{task} {group}, {len(files)} photos: covered {covered}; visible (5%, median, 95%) {visible}")


def find_crown_by_color(pixels: ImageArray, between_eyes: complex, unit: float) -> float:
    """The first row where the head is 0.3 eye distances wide, by its difference from the studio's plain wall."""
    smooth = cv2.GaussianBlur(pixels, (0, 0), 1).astype(int)
    wall = np.median(np.hstack([smooth[:, 60:110], smooth[:, -110:-60]]), axis=1, keepdims=True)
    columns = slice(round(between_eyes.real - unit), round(between_eyes.real + unit))
    return float(((np.abs(smooth - wall).max(axis=2)[:, columns] > 40).sum(axis=1) >= 0.3 * unit).argmax())


def print_outline_errors() -> None:
    """On London's held-out people, against its marked chin and the wall's colour."""
    errors = []
    for person in list_held_out_people(DATA_DIRECTORY):
        photo = DATA_DIRECTORY / "london" / f"{person}_03.jpg"
        pixels, annotations = read_image(photo), read_pts(photo.with_suffix(".pts"))
        crown, chin = (
            find_crown_by_color(pixels, annotations[:2].mean(), abs(annotations[1] - annotations[0])),
            annotations[129].imag,
        )
        found = outline(pixels, fw.locate(pixels))
        errors.append(np.array([found.crown[1] - crown, found.chin[1] - chin]) / (chin - crown))
    for name, error in zip(("crown", "chin"), np.transpose(errors), strict=True):
        rate = format_rate(abs(error) <= 0.03)
        print(f"{name}: within 3%: {rate}; mean {error.mean():+.1%}, deviation {error.std():.1%}")
    print("both:", format_rate(np.abs(errors).max(axis=1) <= 0.03))


def print_times() -> None:
    """Needs an idle core."""
    pixels = cv2.resize(
        read_image(DATA_DIRECTORY / "london" / f"{list_held_out_people(DATA_DIRECTORY)[0]}_03.jpg"), (1414, 1414)
    )
    face, eyes = fw.locate(pixels), ((150, 240), (262, 240))
    card, person = align(pixels, face, (413, 531), eyes).pixels, outline(pixels, face)
    sides = {
        "close_up": lambda: close_up(pixels, dataclasses.replace(face, measurements=None)),
        "close_up again": lambda: close_up(pixels, face),
        "outline": lambda: outline(pixels, dataclasses.replace(face)),
        "aligned_matte of a 413×531 card": lambda: person.aligned_matte(card, eyes),
    }
    for name, seconds in measure_min_times(sides, 30).items():
        print(f"{name}: {1000 * seconds:.2f} ms")


PARTS = {
    "eyes": print_eye_errors,
    "attributes": print_attribute_errors,
    "occlusions": print_occlusion_rates,
    "outline": print_outline_errors,
    "time": print_times,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
