"""The gallery's speed, from a hundred people to a million: python -m bench.gallery [PART ...]

Each part prints a table of docs/benchmarks.md. All of them together take about three minutes on two cores.
"""

import argparse
import compileall
import dataclasses
import functools
import json
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

import facewarp as fw
from devtools.paths import DATA_DIRECTORY
from facewarp._typing import Float32Array
from facewarp.io.images import encode_image, read_image
from facewarp.recognition.calibration import normalize_cosines
from facewarp.recognition.features import STATS_SIZE, References
from training.people import list_held_out_people

from .baseline import Baseline
from .simulation import Block, FeatureSimulator, add_simulated_people, copy_real_tokens, read_features
from .timing import call_for_each, measure_command, measure_min_times, measure_subprocess

LFW_PATHS = sorted((DATA_DIRECTORY / "lfw").glob("*.jpg"))
REAL_PERSON_COUNT = 600
NEIGHBOR_COUNT = 16

_SEARCH_SCRIPT = """
import json, sys, time
def measure_seconds(function, *arguments):
    start = time.perf_counter(); function(*arguments); return time.perf_counter() - start
start = time.perf_counter()
import facewarp as fw
fw.Gallery; path, *photos = sys.argv[1:]
imported = time.perf_counter()
gallery = fw.Gallery(path); gallery.identify(photos[0])
open_seconds = time.perf_counter() - imported
print(json.dumps([imported - start, open_seconds, [measure_seconds(gallery.identify, photo) for photo in photos[1:]]]))
"""


def get_person(path: Path) -> str:
    """Return the person that an LFW or London file name denotes."""
    return path.stem.rsplit("_", 1)[0]


def get_london_path(person: str, view: int) -> Path:
    """Return a photo of the London Set. View 3 is frontal, 8 is smiling, and 2 has a yaw of 45°."""
    return DATA_DIRECTORY / "london" / f"{person}_{view:02}.jpg"


def enroll_photos(gallery: fw.Gallery, paths: Sequence[Path]) -> None:
    """Enroll photos under their file names' people, without checks."""
    gallery.add_all([fw.Entry(get_person(path), path) for path in paths], strict=False)


def list_references(person_count: int) -> list[Path]:
    """Return one LFW photo for each of the first people."""
    return list({get_person(path): path for path in LFW_PATHS}.values())[:person_count]


def list_mated_probes(references: Sequence[Path]) -> list[Path]:
    """Return another photo of each person who has one."""
    people = set(map(get_person, references))
    unused_paths = sorted(set(LFW_PATHS) - set(references))
    return list({get_person(path): path for path in unused_paths if get_person(path) in people}.values())


@functools.cache
def build_real_gallery(directory: Path) -> Path:
    """Return the path of a gallery of `REAL_PERSON_COUNT` people from LFW."""
    with fw.Gallery(path := directory / "real.facewarp") as gallery:
        enroll_photos(gallery, list_references(REAL_PERSON_COUNT))
    return path


def print_header(*columns: str) -> None:
    """Start a Markdown table."""
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def measure_speed(directory: Path) -> None:
    """Time the identification of a decoded image among 100 people, on one core."""
    bioid_paths = sorted((DATA_DIRECTORY / "bioid").iterdir())
    london_people = list_held_out_people(DATA_DIRECTORY)[:12]
    lfw_references = list_references(88)
    probe_sets = {
        "LFW, mated": list_mated_probes(lfw_references)[:12],
        "LFW, non-mated": LFW_PATHS[-12:],
        "BioID, non-mated": bioid_paths[:: len(bioid_paths) // 12][:12],
        "London, mated, 45° yaw": [get_london_path(person, 2) for person in london_people],
    }
    path = directory / "hundred.facewarp"
    baseline = Baseline()
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    print_header("photos", "facewarp", "baseline", "ratio")
    with fw.Gallery(path, n_jobs=1) as gallery:
        enroll_photos(gallery, [*lfw_references, *(get_london_path(person, 3) for person in london_people)])
        systems = {"facewarp": gallery.identify, "baseline": baseline}
        for set_name, probe_paths in probe_sets.items():
            images = [read_image(probe_path) for probe_path in probe_paths]
            calls = {name: functools.partial(call_for_each, system, images) for name, system in systems.items()}
            _print_times(set_name, *(seconds / len(images) for seconds in measure_min_times(calls, 5).values()))
    cv2.setNumThreads(thread_count)
    # The command's time for one more photo, with its decoding, is the slope between two batch sizes.
    batch = [*probe_sets["LFW, mated"], *LFW_PATHS[-48:]]
    commands = {"one": ["identify", path, batch[0], "-j1"], "many": ["identify", path, *batch, "-j1"], "help": ["-h"]}
    calls = {name: functools.partial(measure_command, *command) for name, command in commands.items()}
    times = measure_min_times(calls | {"baseline": functools.partial(call_for_each, baseline, batch)}, 3)
    seconds_per_photo = (times["many"] - times["one"]) / (len(batch) - 1)
    _print_times("LFW files, by `facewarp identify`", seconds_per_photo, times["baseline"] / len(batch))
    print(f"\n`facewarp identify` on one photo ends in {times['one']:.2f} s, and `--help` in {times['help']:.2f} s.")


def _print_times(label: str, seconds: float, baseline_seconds: float) -> None:
    print_row(label, f"{1e3 * seconds:.1f} ms", f"{1e3 * baseline_seconds:.1f} ms", f"{seconds / baseline_seconds:.2f}")


def measure_scaling(directory: Path, sizes: Sequence[int] = (1000, 100_000, 1_000_000)) -> None:
    """Time mated and non-mated probes, from their files and on all cores, in galleries of these `sizes`."""
    probes = [*list_mated_probes(list_references(REAL_PERSON_COUNT))[:10], *LFW_PATHS[-10:]]
    real_path = build_real_gallery(directory)
    with fw.Gallery(real_path) as gallery:
        probe_features = References.from_templates(
            [gallery.identify(probe).template for probe in probes]
        ).features.to_features()
    print_header(
        *("people", "a probe: median", "slowest", "opening and first probe", "with Python's imports"),
        *("`facewarp identify`", "memory", "same nearest 10 as plain search"),
    )
    for person_count in sizes:
        path = shutil.copyfile(real_path, directory / "large.facewarp")
        nearest_ids = _extend_gallery(path, person_count, probe_features)
        script_runs = [measure_subprocess(_SEARCH_SCRIPT, path, *probes) for _ in range(2)]
        import_seconds, open_seconds, probe_seconds = (
            np.min(values, 0) for values in zip(*(json.loads(run[2]) for run in script_runs), strict=True)
        )
        command_runs = [measure_command("identify", path, probes[0]) for _ in range(2)]
        print_row(
            f"{person_count:,}",
            *(f"{1e3 * seconds:.0f} ms" for seconds in (np.median(probe_seconds), probe_seconds.max())),
            *(f"{seconds:.2f} s" for seconds in (open_seconds, import_seconds + open_seconds, min(command_runs)[0])),
            f"{max(run[1] for run in script_runs + command_runs):.0f} MB",
            f"{_count_exact_searches(path, probes, nearest_ids)} of {len(probes)}",
        )


def _extend_gallery(path: Path, person_count: int, probe_features: Float32Array) -> np.ndarray:
    """Add simulated people. Return each probe's nearest photo ids, from an exhaustive search in floating point."""
    real_features = read_features(path)

    def compare(features: Float32Array) -> Float32Array:
        cosines = probe_features[:, :-STATS_SIZE] @ features[:, :-STATS_SIZE].T
        return normalize_cosines(cosines, probe_features[:, -STATS_SIZE:], features[:, -STATS_SIZE:])

    similarity_blocks = [compare(real_features)]

    def search_block(block: Block) -> Block:
        similarity_blocks.append(compare(block[1]))
        return block

    blocks = FeatureSimulator(real_features).iter_blocks(len(real_features) + 1, person_count)
    add_simulated_people(path, map(search_block, blocks))
    nearest_ids = []
    for similarities in np.hstack(similarity_blocks):
        rows = np.sort(np.argpartition(-similarities, NEIGHBOR_COUNT)[:NEIGHBOR_COUNT])
        nearest_ids.append(1 + rows[np.argsort(-similarities[rows], kind="stable")])
    copy_real_tokens(path, np.ravel(nearest_ids).tolist(), len(real_features))
    return np.array(nearest_ids)


def _count_exact_searches(path: Path, probes: Sequence[Path], nearest_ids: np.ndarray) -> int:
    """Count the probes whose first ten candidates equal those of `nearest_ids`."""
    with fw.Gallery(path) as gallery:
        actual_ids = [[candidate.photo.id for candidate in gallery.identify(probe).candidates] for probe in probes]
    return int((np.array(actual_ids) == nearest_ids[:, :10]).all(1).sum())


def measure_audit(directory: Path, photo_count: int = 10_000) -> None:
    """Audit real and simulated people, with 50 injected label errors of real faces."""
    path = shutil.copyfile(build_real_gallery(directory), directory / "audited.facewarp")
    with fw.Gallery(path) as gallery:
        injected = _inject_label_errors(gallery)
    real_features = read_features(path)
    blocks = FeatureSimulator(real_features).iter_blocks(len(real_features) + 1, photo_count)
    add_simulated_people(path, blocks)
    start = time.perf_counter()
    with fw.Gallery(path) as gallery:
        audit = gallery.audit(100)
    seconds = time.perf_counter() - start
    pairs = [{finding.first.id, finding.second.id} for finding in audit.findings]
    missed = [kind for photo_id, kind in injected.items() if photo_id not in set().union(*pairs)]
    print_header("job", "Python", "command line", "result")
    print_row(
        f"`audit` of {audit.photos:,} photos",
        f"{seconds:.1f} s",
        f"{measure_command('audit', path)[0]:.1f} s",
        f"{len(injected) - len(missed)} of {len(injected)} injected label errors among its {len(audit)} findings",
    )
    other_count = sum(pair.isdisjoint(injected) for pair in pairs)
    print(f"\nMissed: {missed}. Other findings: {other_count}, where it expected {audit.false_alarms:.0f}.")


def _inject_label_errors(gallery: fw.Gallery) -> dict[int, str]:
    """Return the kind of each injected photo, by its id."""

    def make_degraded_copy(path: Path) -> bytes:
        return encode_image(cv2.resize(read_image(path)[9:-14, 12:-5], None, fx=0.9, fy=0.9), "JPEG", quality=70)

    people = list_held_out_people(DATA_DIRECTORY)
    enroll_photos(gallery, [get_london_path(person, 3) for person in people])
    copied_paths = [get_london_path(person, 3) for person in people[20:30]]
    copied_paths += list_references(REAL_PERSON_COUNT)[:: REAL_PERSON_COUNT // 10]
    # Five show people who are enrolled under another id, and five show people who are not enrolled.
    mislabeled_paths = [get_london_path(person, 8) for person in people[40:45]] + LFW_PATHS[-55:-5:10]
    entries_by_kind = {
        "smiling": [fw.Entry(f"smiling {person}", get_london_path(person, 8)) for person in people[:20]],
        "copy": [fw.Entry(f"copy {index}", make_degraded_copy(path)) for index, path in enumerate(copied_paths)],
        "wrong person": [fw.Entry(*pair) for pair in zip(people[30:40], mislabeled_paths, strict=True)],
    }
    return {
        gallery.add(entry.person, entry.photo, strict=False).photo.id: kind
        for kind, entries in entries_by_kind.items()
        for entry in entries
    }


def measure_grouping(directory: Path, face_count: int = 5000) -> None:
    """Time `group_unknown` on simulated faces, and the command on LFW's files, most of them twice."""
    with fw.Gallery(path := directory / "one.facewarp") as gallery:
        gallery.add("somebody", get_london_path(list_held_out_people(DATA_DIRECTORY)[0], 3))
        match = dataclasses.replace(gallery.identify(LFW_PATHS[0]), status="unknown", person=None)
    simulator = FeatureSimulator(read_features(build_real_gallery(directory)))
    features = simulator.sample_features(face_count // 2, 0)[:, :-STATS_SIZE]
    matches = [
        dataclasses.replace(match, template=dataclasses.replace(match.template, embedding=row)) for row in features
    ]
    start = time.perf_counter()
    groups = fw.group_unknown(matches * 2)
    seconds = time.perf_counter() - start
    joined_count = sum(first == second for first, second in zip(groups, groups[len(features) :], strict=False))
    (photo_directory := directory / "unknown").mkdir()
    for index in range(face_count):
        (photo_directory / f"{index}.jpg").symlink_to(LFW_PATHS[index % len(LFW_PATHS)])
    command_seconds, peak_megabytes, _ = measure_command("identify", path, photo_directory, "--group-unknown")
    print_header("job", "Python", "command line", "result")
    print_row(
        f"`group_unknown` of {face_count:,} faces",
        f"{seconds:.1f} s",
        f"{command_seconds:.0f} s and {peak_megabytes:.0f} MB, with identifying {face_count:,} photos",
        f"{joined_count:,} of {len(features):,} simulated pairs joined, in {len(set(groups)):,} groups",
    )


if __name__ == "__main__":
    parts = {"speed": measure_speed, "scale": measure_scaling, "audit": measure_audit, "grouping": measure_grouping}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART", help=", ".join(parts))
    part_names = parser.parse_args().parts
    compileall.compile_dir(Path(fw.__file__).parent, quiet=1)  # Start-up is timed as for an installed package.
    with tempfile.TemporaryDirectory() as temporary_directory:
        for part_name in part_names:
            parts[part_name](Path(temporary_directory))
