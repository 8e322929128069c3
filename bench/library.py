"""Clustering a photo library: python -m bench.library {accuracy LFW_DIR | scale | rescan} [--count N]

`accuracy` needs all of LFW, with a directory for each person. `scale` and `rescan` take a minute or two each.
"""

import argparse
import compileall
import math
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import pair_confusion_matrix

import facewarp as fw
from devtools.paths import DATA_DIRECTORY
from devtools.splits import Split, is_in_split

from .timing import measure_command, measure_subprocess

_MAX_PHOTOS_PER_PERSON = 20  # pairs grow with the square, so one person would otherwise decide the result
_LFW_CENTER = 125, 125
_PHOTOS_PER_DIRECTORY = 100

_SCALE_SCRIPT = """
import sys, time
import numpy as np
import facewarp as fw
from devtools.simulated_faces import iter_simulated_templates
from facewarp.clustering.linkage import cluster_templates
from facewarp.gallery.detection import FaceSelector
from facewarp.gallery.identification import ProbeExtractor
from facewarp.recognition.recognizer import Recognizer

face_count = int(sys.argv[1])
# A quarter appear once. The others follow Zipf's law, from a tenth of all faces down to two each.
photo_counts, remaining = [1] * (face_count // 4), face_count - face_count // 4
for rank in range(1, face_count):
    if remaining:
        photo_counts.append(min(remaining, max(2, face_count // (10 * rank * (1 + rank // 100)))))
        remaining -= photo_counts[-1]
prototype = ProbeExtractor(Recognizer(), FaceSelector()).extract_main(sys.argv[2], None, None).template
templates = list(iter_simulated_templates(prototype, photo_counts))
start, start_cpu = time.perf_counter(), time.process_time()
clusters = cluster_templates(Recognizer(), templates, 0.002)
print(time.perf_counter() - start, time.process_time() - start_cpu)
labels = np.empty(face_count, int)
for label, indices in enumerate(clusters):
    labels[indices] = label
np.save(sys.argv[3], [np.repeat(np.arange(len(photo_counts)), photo_counts), labels])
"""


def select_lfw_photos(directory: Path, split: Split, photo_count: int, seed: int = 0) -> list[Path]:
    """Sample photos of one half of LFW's people. A quarter show people who appear once."""
    rng = random.Random(seed)
    alias_path = DATA_DIRECTORY / "lfw-aliases.txt"
    aliases = set(alias_path.read_text().split()) if alias_path.exists() else set()
    people = [
        path for path in sorted(directory.iterdir()) if is_in_split(split, path.name) and path.name not in aliases
    ]
    rng.shuffle(people)
    albums = [sorted(person.glob("*.jpg"))[:_MAX_PHOTOS_PER_PERSON] for person in people]
    single_photos = [album[0] for album in albums if len(album) == 1][: photo_count // 4]
    return (
        single_photos
        + [path for album in albums if len(album) > 1 for path in album][: photo_count - len(single_photos)]
    )


def format_pairwise_accuracy(people: Sequence[object], labels: Sequence[int]) -> str:
    """Return the precision and the recall over the pairs of faces."""
    (_, false_pairs), (missed_pairs, true_pairs) = pair_confusion_matrix(people, labels) // 2
    mated_pairs = true_pairs + missed_pairs
    return (
        f"precision {true_pairs / (true_pairs + false_pairs):.2%}, recall {true_pairs / mated_pairs:.2%} "
        f"({false_pairs:,} false and {missed_pairs:,} missed of {mated_pairs:,} pairs)"
    )


def measure_accuracy(directory: Path, split: Split, photo_count: int) -> None:
    """Cluster every face, and score each photo's central one. A photo without a detection is a cluster of its own."""
    paths = select_lfw_photos(directory, split, photo_count)
    faces = [
        (math.dist(member.face.landmarks.mean(0), _LFW_CENTER), member.source, label)
        for label, cluster in enumerate(fw.cluster_faces(paths))
        for member in cluster.members
    ]
    central_labels = {source: label for _, source, label in sorted(faces, reverse=True)}
    labels = [central_labels.get(path, -1 - index) for index, path in enumerate(paths)]
    people = [path.parent.name for path in paths]
    print(f"{len(paths):,} photos of {len(set(people))} people, {len(faces):,} faces:", end=" ")
    print(format_pairwise_accuracy(people, labels))


def measure_scale(directory: Path, face_count: int) -> None:
    """Cluster simulated templates in a new process, whose peak memory includes them."""
    labels_path = directory / "labels.npy"
    _, megabytes, output = measure_subprocess(
        _SCALE_SCRIPT, face_count, DATA_DIRECTORY / "london/001_03.jpg", labels_path
    )
    seconds, cpu_seconds = map(float, output.split())
    print(f"{face_count:,} faces: {seconds:.1f} s ({cpu_seconds:.0f} s of CPU time), {megabytes:.0f} MB;", end=" ")
    print(format_pairwise_accuracy(*np.load(labels_path)))


def measure_rescan(directory: Path, photo_count: int) -> None:
    """Time the command on LFW's photos, repeated up to `photo_count` files, each with a sidecar."""
    sources = sorted((DATA_DIRECTORY / "lfw").glob("*.jpg"))
    for index in range(photo_count):
        path = directory / f"photos/{index // _PHOTOS_PER_DIRECTORY}/{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        # The trailer makes each file's digest unique.
        path.write_bytes(sources[index % len(sources)].read_bytes() + str(index).encode())
        path.with_suffix(".jpg.xmp").touch()
    arguments = "cluster", directory / "photos", "--gallery", directory / "people.facewarp"
    first_seconds, megabytes, _ = measure_command(*arguments)
    seconds = min(measure_command(*arguments)[0] for _ in range(3))
    print(f"{photo_count:,} photos: first scan {first_seconds:.0f} s and {megabytes:.0f} MB, rescan {seconds:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "scale", "rescan"])
    parser.add_argument("lfw", nargs="?", type=Path, metavar="LFW_DIR")
    parser.add_argument("--count", type=int, help="photos or faces; by default 1,000, 100,000 and 10,000")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    options = parser.parse_args()
    compileall.compile_dir(Path(fw.__file__).parent, quiet=1)  # Start-up is timed as for an installed package.
    with tempfile.TemporaryDirectory() as temporary_directory:
        if options.part == "scale":
            measure_scale(Path(temporary_directory), options.count or 100_000)
        elif options.part == "rescan":
            measure_rescan(Path(temporary_directory), options.count or 10_000)
        elif options.lfw:
            measure_accuracy(options.lfw, options.split, options.count or 1000)
        else:
            parser.error("accuracy needs LFW_DIR")
