"""The paper's methods on `crops-orl.csv`: python -m bench.methods [PART ...]

The parts are table, sweeps, pruning, search and figure.
"""

import sys
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from matplotlib import cbook

import facewarp as fw
from devtools.paths import DATA_DIRECTORY
from facewarp._core import METHODS
from facewarp.evaluation import read_task
from facewarp.io.images import read_image
from facewarp.warping.params import filter_method_params
from facewarp.warping.plotting import plot_alignments

PROBE_STRIDE = 10


def fit_classifier(
    method: str, every: int = PROBE_STRIDE, **settings: Any
) -> tuple[fw.WarpClassifier, list[Path], list[str]]:
    task = read_task(DATA_DIRECTORY / "crops-orl.csv", crops=True)
    classifier = fw.WarpClassifier.from_paper(method, **settings)
    classifier.fit([sample.path for sample in task.gallery], [sample.person for sample in task.gallery])
    # One of each `every`, at a rotating offset, so that every photo and occluder is sampled equally.
    probes = [probe for index, probe in enumerate(task.probes) if (index + index // every) % every == 0]
    return classifier, [probe.path for probe in probes], [probe.person for probe in probes]


def measure_error(method: str, **settings: Any) -> float:
    classifier, probes, people = fit_classifier(method, **settings)
    return 100 * (1 - classifier.score(probes, people))


def print_error_rates() -> None:
    for method in METHODS:
        print(f"{method:6} {measure_error(method, **filter_method_params(method, iterations=5)):5.1f}%", flush=True)


def print_sweeps() -> None:
    """The paper's figures 7 and 9."""
    for method in "none", "zow", "p2dw", "ctsdp":
        print(
            method,
            {tau: round(measure_error(method, threshold=tau), 1) for tau in (76, 128, 178, 230, 280, 400)},
            flush=True,
        )
    print("fose", {width: round(measure_error("fose", warp_range=width), 1) for width in (0, 1, 2, 3, 5)})


def print_pruning_speedup() -> None:
    """CTRW-S on eight probes, with and without pruning, in CPU time."""
    predictions, seconds = [], []
    for prune in True, False:
        classifier, probes, _ = fit_classifier("ctrws", iterations=5, prune=prune, n_jobs=1)
        start = time.process_time()
        predictions.append(classifier.kneighbors(probes[::10], 1))
        seconds.append(time.process_time() - start)
    np.testing.assert_equal(*predictions)
    print(
        f"{seconds[0]:.1f} s instead of {seconds[1]:.1f} s, {seconds[1] / seconds[0]:.1f}×; the predictions are equal"
    )


def print_search_speedups() -> None:
    """Shortlists and bands beside the paper's exhaustive search, on all the probes. It takes about eight minutes.

    CPU time is counted, so that other programs hardly disturb it.
    """
    print("| `shortlist` | `band` | ms a probe | × faster | answers changed | error, % |")
    print("| --- | --- | --- | --- | --- | --- |")
    runs = []
    for shortlist, band in (None, None), (8, 15), (6, 15), (4, 7):
        classifier, probes, people = fit_classifier("ctsdp", 1, shortlist=shortlist, band=band, n_jobs=1)
        start = time.process_time()
        predictions = classifier.predict(probes)
        runs.append((1e3 * (time.process_time() - start) / len(probes), predictions))
        speed = f"{runs[-1][0]:.0f} | {runs[0][0] / runs[-1][0]:.0f}"
        changes = f"{np.sum(predictions != runs[0][1])} of {len(probes)} | {100 * np.mean(predictions != people):.1f}"
        print(f"| {shortlist or 'none'} | {band or 'none'} | {speed} | {changes} |", flush=True)


def save_figure() -> None:
    """The manual's figure, from a public-domain portrait and a deformed, occluded copy of it."""
    reference = cv2.resize(
        read_image(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))[110:345, 160:370],
        (112, 126),
        interpolation=cv2.INTER_AREA,
    )
    y, x = np.indices(reference.shape[:2], np.float32)
    positions = x + 6 * np.sin(np.pi * x / 112) + 0.1 * (y - 63), y + 4 * np.sin(x / 25) - 0.08 * (x - 56)
    probe = cv2.remap(reference, *positions, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)
    cv2.ellipse(probe, (56, 122), (52, 36), 0, 0, 360, (60, 90, 150), -1, cv2.LINE_AA)
    alignments = {method: fw.warp(probe, reference, method, size=(64, 57)) for method in METHODS}
    docs = Path(__file__).parents[1] / "docs"
    plot_alignments(list(alignments.values())).savefig(docs / "methods.jpg", dpi=80)


if __name__ == "__main__":
    parts = {
        "table": print_error_rates,
        "sweeps": print_sweeps,
        "pruning": print_pruning_speedup,
        "search": print_search_speedups,
        "figure": save_figure,
    }
    for name in sys.argv[1:] or ["table"]:
        parts[name]()
