"""The figures of docs/id-photos.md: python -m bench.cards [PART ...]

Of the London Set, only the people that no model was trained on are scored.
The part `time` needs two idle cores, and disk space for the photos that it generates.
"""

import argparse
import csv
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import cv2
import numpy as np
from fastapi.testclient import TestClient
from scipy.stats import binomtest

from devtools.color_profiles import encode_adobe_rgb
from devtools.paths import DATA_DIRECTORY
from facewarp._typing import ImageArray
from facewarp.cards import Format, card_format, make_card, make_cards
from facewarp.cards.formats import load_issuer_rules
from facewarp.cards.review import ReviewSession
from facewarp.cards.review.server import create_app
from facewarp.errors import NoFaceError
from facewarp.io import atomic
from facewarp.io.images import ImageLike, encode_image, read_image, read_rgb
from training.people import list_held_out_people, list_london_people

from .timing import measure_command, measure_min_times
from .uploads import CHIN_INDEX, StudioPhoto, find_crown_row, generate_uploads, read_labels, resize_image

# FairFace's images are small and tightly cropped, and most of its people smile.
_FAIRFACE_IGNORED_CHECKS = "too small, cut off, tight crop, busy background, mouth open"
_FACE_SIDE_INDICES = [110, 113]  # the face's outline in front of the ears, among the Face Research Lab's landmarks
_CHINA_UPLOAD_FACE_WIDTH = (191, 219)  # in pixels


def list_faults(photo: ImageLike, format: Format) -> list[str]:
    try:
        return [reason.fault for reason in make_card(photo, format).reasons]
    except NoFaceError:
        return ["no face"]


def read_london_photo(person: str, view: int = 3) -> ImageArray:
    return read_rgb(DATA_DIRECTORY / "london" / f"{person}_{view:02}.jpg")


def evaluate_triage(options: argparse.Namespace) -> None:
    """With --keep, the uploads and their cards are kept for inspection."""
    labels = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.keep or Path(temporary_directory)
        for upload in generate_uploads(list_held_out_people(DATA_DIRECTORY)):
            atomic.write_file(directory / "uploads" / upload.name, upload.data)
            labels[upload.name] = upload.faults
        entries = make_cards(directory / "uploads", directory / "cards", "35x45").entries
    detections = defaultdict(list)
    false_alarms = Counter[str]()
    for entry in entries:
        faults = [str(reason.fault) for reason in entry.reasons]
        for fault in labels[entry.file.name]:
            detections[fault].append(fault in faults)
        if not labels[entry.file.name]:
            false_alarms.update(faults)
    is_valid_ok = [entry.status == "ok" for entry in entries if not labels[entry.file.name]]
    missed = [entry.file.name for entry in entries if entry.status == "ok" and labels[entry.file.name]]
    print(f"{len(entries)} uploads; {sum(is_valid_ok)} of {len(is_valid_ok)} valid ones are ok: {dict(false_alarms)}")
    print(f"{len(missed)} of {sum(is_valid_ok) + len(missed)} ok cards have a fault: {missed}")
    for fault, hits in sorted(detections.items()):
        print(f"  {fault:16} reported in {sum(hits)} of {len(hits)}")


def evaluate_head_sizes(options: argparse.Namespace) -> None:
    """Measure from the annotated chin to the end of the plain background, independently of our chin and matte."""
    subjects = list(map(StudioPhoto, list_held_out_people(DATA_DIRECTORY)))
    for name, rule in load_issuer_rules().items():
        measurements = defaultdict(list)
        ok_count = 0
        for subject in subjects:
            card = make_card(subject.photo, name)
            to_card = card.framing.to_transform(card.format.size).inverse
            points = to_card.apply_complex(subject.points)
            units_per_pixel = rule["size"][1] / card.format.size[1]
            crown_row = find_crown_row(card.pixels, points[CHIN_INDEX].real, subject.eye_distance * to_card.scale)
            measurements["head"].append((points[CHIN_INDEX].imag + 0.5 - crown_row) * units_per_pixel)
            measurements["above"].append(crown_row * units_per_pixel)
            measurements["eyes"].append((card.format.size[1] - 0.5 - points[:2].mean().imag) * units_per_pixel)
            measurements["face width"].append(np.ptp(points[_FACE_SIDE_INDICES].real) * units_per_pixel)
            ok_count += card.status == "ok"
        limits = rule | ({"face width": _CHINA_UPLOAD_FACE_WIDTH} if name == "china-upload" else {})
        summaries = [_summarize(key, values, limits[key]) for key, values in measurements.items() if key in limits]
        print(f"{name:12} {'; '.join(summaries)}; {ok_count} of {len(subjects)} ok")


def _summarize(name: str, values: list[float], limits: list[float]) -> str:
    count = sum(limits[0] <= value <= limits[1] for value in values)
    return f"{name} {min(values):.1f} to {max(values):.1f}, median {np.median(values):.1f}, {count} in range"


def evaluate_groups(options: argparse.Namespace) -> None:
    """The photos of valid_faces.csv are model-labelled, from all 2,500, with no result in view."""
    rows = csv.DictReader((DATA_DIRECTORY / "faces-fairface.csv").read_text(encoding="utf-8").splitlines())
    groups = {row["file"]: row["race"].removesuffix("_Hispanic") for row in rows}
    format = card_format("35x45", ignore=_FAIRFACE_IGNORED_CHECKS)
    results_by_group = defaultdict(list)
    for row in read_labels("valid_faces.csv"):
        faults = list_faults(DATA_DIRECTORY / row["file"], format)
        for group in groups[row["file"]], "all":
            results_by_group[group].append(faults)
    print("| FairFace's group | `ok` | rate | 95% interval | false alarms |\n| --- | --- | --- | --- | --- |")
    for group, results in sorted(results_by_group.items()):
        ok_count = results.count([])
        low, high = binomtest(ok_count, len(results)).proportion_ci(method="wilson")
        counts = Counter(fault for faults in results for fault in faults)
        alarms = ", ".join(f"{fault} {count}" for fault, count in counts.most_common())
        rate = f"{ok_count} of {len(results)} | {ok_count / len(results):.0%}"
        print(f"| {group} | {rate} | {100 * low:.0f}–{high:.0%} | {alarms} |")


def evaluate_color(options: argparse.Namespace) -> None:
    differences = []
    for photo in map(read_london_photo, list_held_out_people(DATA_DIRECTORY)):
        adobe, profile = encode_adobe_rgb(photo)
        files = encode_image(photo, "JPEG", quality=95), encode_image(adobe, "JPEG", quality=95, icc_profile=profile)
        first, second = (read_image(make_card(file, "35x45").encode()).astype(float) for file in files)
        differences.append(float(np.abs(first - second).mean()))
    print(f"Adobe RGB against sRGB: {np.mean(differences):.2f} levels on average, {max(differences):.2f} at worst")


def measure_times(options: argparse.Namespace) -> None:
    """Time the whole command, start-up included, on 1224×1632 photos with a camera's noise."""
    people = list_london_people(DATA_DIRECTORY)
    noise = np.random.default_rng(0).normal(0, 3, (1632, 1224, 1)).astype(np.float32)
    with tempfile.TemporaryDirectory() as directory:
        upload_directory = Path(directory, "uploads")
        upload_directory.mkdir()
        for index, person in enumerate(people[: options.photos]):
            photo = resize_image(read_london_photo(person, (3, 8)[index % 2]), 1632 / 675)
            # A run renders identical files once, so each copy is shifted.
            for shift, number in enumerate(range(index, options.photos, len(people))):
                image = np.clip(photo[:, 204 - shift :][:, :1224] + noise, 0, 255).astype(np.uint8)
                (upload_directory / f"{number}.jpg").write_bytes(encode_image(image, "JPEG", quality=92))
        command = (
            "normalize",
            upload_directory,
            "--format=uk",
            "--jobs=2",
            f"--out={directory}/cards",
            "--background=white",
        )
        first_seconds = measure_command(*command)[0]
        rerun_seconds = measure_command(*command)[0]
        print(
            f"| {options.photos:,} two-megapixel photos to cards with every check and a new background, two cores | "
            f"{first_seconds:.0f} s; "
            f"{rerun_seconds:.1f} s again | `python -m bench.cards time` |"
        )
        _measure_review_times(ReviewSession(f"{directory}/cards"))


def _measure_review_times(session: ReviewSession) -> None:
    client = TestClient(create_app(session, "s"), "http://localhost")
    record_id = client.get("/s/records").json()["records"][0]["id"]
    path = f"/s/records/{record_id}"
    details = client.get(path).json()

    def post_change(url: str, change: dict[str, object]) -> None:
        details.update(client.post(url, json=change).json()[0])

    requests = {
        "the list": lambda: client.get("/s/records"),
        "a photo and its card": lambda: [
            client.get(url) for url in (path, f"{path}/photo/0", f"/s/images/{details['card']}")
        ],
        "a decision": lambda: post_change(
            "/s/decisions", {"versions": {record_id: details["version"]}, "status": "ok"}
        ),
        "a moved frame": lambda: post_change(
            f"{path}/framing", {"version": details["version"], "framing": details["framing"]}
        ),
    }
    for name, seconds in measure_min_times(requests, 5).items():
        print(f"review, {name}: {1000 * seconds:.0f} ms")
    session.flush()


PARTS = {
    "triage": evaluate_triage,
    "heads": evaluate_head_sizes,
    "groups": evaluate_groups,
    "color": evaluate_color,
    "time": measure_times,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where to leave the uploads and cards of triage")
    parser.add_argument("--photos", type=int, default=2000, metavar="N", help="how many to time")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    for name in options.parts or PARTS:
        PARTS[name](options)


if __name__ == "__main__":
    main()
