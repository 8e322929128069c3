"""Identification accuracy: python -m bench.recognition [TASK ...] [--peer] [--embedder NAME]

Each cell is a percentage on the test split, and then in brackets on both splits.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

import facewarp as fw
from devtools.paths import DATA_DIRECTORY
from devtools.splits import is_in_split, load_task
from facewarp import parallel
from facewarp.evaluation.tasks import Sample, Task
from facewarp.io.images import read_image

from .baseline import Baseline

type Outcome = tuple[Sample, str, bool]  # a probe, a measure, and whether the outcome is positive

TASKS = (
    *(f"photos-{name}" for name in ("lfw", "cfp", "bioid", "masks")),
    *(f"crops-{name}" for name in ("orl", "yaleb", "london")),
)


def iter_outcomes(probe: Sample, top_person: str | None, is_identified: bool, suffix: str = "") -> Iterator[Outcome]:
    if probe.is_non_mated:
        yield probe, f"FPIR{suffix}", is_identified
    else:
        yield probe, f"rank-1 error{suffix}", top_person != probe.person
        yield probe, f"TPIR{suffix}", is_identified and top_person == probe.person
        yield probe, f"misidentified{suffix}", is_identified and top_person != probe.person


def evaluate_crops(task: Task, embedder: Any) -> Iterator[Outcome]:
    classifier = fw.WarpClassifier(embedder=embedder)
    classifier.fit([sample.path for sample in task.gallery], [sample.person for sample in task.gallery])
    for probe, prediction in zip(task.probes, classifier.predict([probe.path for probe in task.probes]), strict=True):
        yield probe, "rank-1 error", prediction != probe.person


def evaluate_photos(task: Task, embedder: Any) -> Iterator[Outcome]:
    """A detection failure counts as an error."""
    with fw.Gallery(embedder=embedder) as gallery:
        gallery.add_all([fw.Entry(sample.person, sample.path) for sample in task.gallery], strict=False)
        mated = [probe for probe in task.probes if not probe.is_non_mated]
        for probes, step, suffix in (task.probes, 1, ""), (mated, -1, ", mirrored"):
            matches = parallel.map_items(gallery.identify, (read_image(probe.path)[:, ::step] for probe in probes))
            for probe, match in zip(probes, matches, strict=True):
                top_person = match.candidates[0].person if isinstance(match, fw.Match) else None
                yield from iter_outcomes(probe, top_person, bool(top_person and match), suffix)


def evaluate_baseline(task: Task, baseline: Baseline) -> Iterator[Outcome]:
    """The baseline's threshold is chosen afterwards, for an FPIR of 1% on this task."""
    probes, references = (
        np.array([baseline(sample.path) for sample in samples]) for samples in (task.probes, task.gallery)
    )
    cosines = probes @ references.T
    non_mated_scores = [row.max() for probe, row in zip(task.probes, cosines, strict=True) if probe.is_non_mated]
    threshold = np.quantile(non_mated_scores, 0.99) if non_mated_scores else np.inf
    for probe, row in zip(task.probes, cosines, strict=True):
        yield from iter_outcomes(probe, task.gallery[row.argmax()].person if row.any() else None, row.max() > threshold)


def print_rates(name: str, outcomes: Iterator[Outcome]) -> None:
    groups: dict[str, dict[str, list[tuple[bool, bool]]]] = defaultdict(lambda: defaultdict(list))
    for probe, measure, is_positive in outcomes:
        groups[probe.group][measure].append((is_in_split("test", probe.person), is_positive))
    for group, measures in sorted(groups.items()):
        cells = []
        for measure, trials in measures.items():
            is_test, positives = np.array(trials).T
            cells.append(f"{measure} {100 * positives[is_test].mean():.1f} ({100 * positives.mean():.1f})")
        print(f"{name} {group}, of {is_test.sum()} ({len(positives)}):", " | ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tasks", nargs="*", default=[t for t in TASKS if (DATA_DIRECTORY / f"{t}.csv").exists()], metavar="TASK"
    )
    parser.add_argument("--peer", action="store_true", help="measure the baseline instead of facewarp")
    parser.add_argument("--embedder", metavar="NAME")
    options = parser.parse_args()
    for name in options.tasks:
        evaluate_task = evaluate_crops if name.startswith("crops") else evaluate_photos
        print_rates(
            name,
            evaluate_baseline(load_task(name), Baseline())
            if options.peer
            else evaluate_task(load_task(name), options.embedder),
        )


if __name__ == "__main__":
    main()
