"""Open-set error rates on all of LFW, by gallery size: python -m bench.open_set LFW_DIRECTORY [--plot FILE]

The probes are the test split's, with up to two photos each. It fails if an FPIR at the default rate is over 0.3%.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from facewarp._typing import FloatArray
from facewarp.recognition.calibration import load_calibration
from facewarp.recognition.config import DEFAULT_FALSE_ACCEPT_RATE
from facewarp.recognition.features import References
from facewarp.recognition.recognizer import Recognizer
from facewarp.recognition.scoring import compute_score_threshold

from .faces import FaceCache, add_cache_options
from .scenarios import Pool, drop_duplicate_identities, load_lfw_pool
from .searches import Experiment

MAX_FPIR = 0.003
GALLERY_SIZES = 1, 3, 10, 30, 200, 1000, 3000

_RATES = 0.05, 0.01, DEFAULT_FALSE_ACCEPT_RATE, 1e-4
_PAIR_RATES = 1e-3, 1e-4, 1e-5, 1e-6
_PLOTTED_FPIRS = np.geomspace(1e-3, 0.2, 60)

type Curve = tuple[FloatArray, tuple[float, float] | None]
"""The FNIR at each of `_PLOTTED_FPIRS`, and the FPIR and FNIR at the default threshold."""


def print_table(pool: Pool, distractors: Pool, faces: FaceCache) -> bool:
    """Print the rates at several values of `false_accept_rate`, and return whether the default's are in the limit."""
    calibration = load_calibration()
    print("| enrolled | non-mated searches |", " | ".join(f"FPIR, FNIR at {100 * rate:g}%" for rate in _RATES), "|")
    is_passing = True
    for size in GALLERY_SIZES:
        experiment = Experiment.from_pool("", pool, size, faces, distractors)
        searches = experiment.search(calibration)
        scores = searches.compute_scores(calibration)
        rates = {rate: experiment.measure_rates(searches, scores >= compute_score_threshold(rate)) for rate in _RATES}
        cells = (f"{100 * fpir:.3f}, {100 * fnir:.1f}" for fpir, fnir in rates.values())
        print(f"| {size:,} | {experiment.non_mated_count:,} |", " | ".join(cells), "|", flush=True)
        is_passing &= rates[DEFAULT_FALSE_ACCEPT_RATE][0] <= MAX_FPIR
    return is_passing


def print_pair_rates(pool: Pool, faces: FaceCache) -> None:
    """Print the false match rates of one-to-one comparisons among the first photos of `pool`."""
    templates = [face for face in faces.extract([specs[0] for specs in pool.values()]) if face]
    references = References.from_templates([face.reference or face for face in templates])
    similarities = References.from_templates(templates).compute_similarities(references)
    scores = Recognizer().score_pairs(similarities[np.triu_indices(len(templates), 1)])
    for rate in _PAIR_RATES:
        print(f"At {rate:g}: {(scores >= compute_score_threshold(rate)).sum()} false matches in {len(scores):,} pairs")


def compute_fnirs(
    non_mated_scores: FloatArray, non_mated_count: int, mated_scores: FloatArray, mated_count: int
) -> FloatArray:
    """Return the FNIR at each of `_PLOTTED_FPIRS`. The counts include the probes that have no score."""
    thresholds = np.sort(non_mated_scores)[::-1][(_PLOTTED_FPIRS * non_mated_count).astype(int)]
    return 1 - (mated_scores > thresholds[:, None]).sum(1) / mated_count


def measure_curve(pool: Pool, distractors: Pool, faces: FaceCache) -> Curve:
    """Sweep the threshold on the score, in the largest gallery."""
    experiment = Experiment.from_pool("", pool, GALLERY_SIZES[-1], faces, distractors)
    searches = experiment.search(load_calibration())
    scores = searches.compute_scores(load_calibration())
    fnirs = compute_fnirs(
        scores[~searches.is_mated], experiment.non_mated_count, scores[searches.is_correct], experiment.mated_count
    )
    return fnirs, experiment.measure_rates(searches, scores >= compute_score_threshold())


def measure_baseline_curve(pool: Pool, distractors: Pool, faces: FaceCache) -> Curve:
    """Sweep the threshold on the baseline's cosine, in the same gallery."""
    enrolled = dict(list((pool | distractors).items())[: GALLERY_SIZES[-1]])
    people, specs = zip(*((person, spec) for person, specs in pool.items() for spec in specs), strict=True)
    cosines = faces.embed_by_baseline(specs) @ faces.embed_by_baseline([specs[0] for specs in enrolled.values()]).T
    is_own = np.array(people)[:, None] == list(enrolled)
    is_mated = np.array([spec != pool[person][0] for person, spec in zip(people, specs, strict=True)])
    non_mated_scores = np.where(is_own, -1, cosines).max(1)
    is_correct = is_mated & (cosines.max(1) > non_mated_scores)
    return compute_fnirs(non_mated_scores, len(specs), cosines.max(1)[is_correct], int(is_mated.sum())), None


def plot_curves(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure((6.4, 4.2), layout="constrained")
    ax = figure.subplots()
    for label, (fnirs, default_rates) in curves.items():
        (line,) = ax.plot(100 * _PLOTTED_FPIRS, 100 * fnirs, label=label)
        if default_rates:
            fpir, fnir = default_rates
            ax.plot(100 * max(fpir, _PLOTTED_FPIRS[0]), 100 * fnir, "o", color=line.get_color(), clip_on=False)
        print(
            f"{label}: FNIR at an FPIR of 0.2% and 1%:",
            (100 * np.interp([0.002, 0.01], _PLOTTED_FPIRS, fnirs)).round(1),
        )
    ax.set(xscale="log", xlabel="FPIR, %", ylabel="FNIR, %", xlim=100 * _PLOTTED_FPIRS[[0, -1]], ylim=(0, None))
    ax.set_title(f"LFW, {GALLERY_SIZES[-1]:,} enrolled. Dots mark the default threshold.", size="medium")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.grid(which="both", alpha=0.25)
    ax.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, metavar="LFW_DIRECTORY", help="all of LFW, with a directory for each person")
    add_cache_options(parser)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot FNIR against FPIR, beside the baseline's")
    parser.add_argument("--keep-duplicates", action="store_true", help="count one face under two names as an error")
    options = parser.parse_args()
    builtin_faces = FaceCache(options.cache)
    faces = FaceCache(options.cache, options.embedder) if options.embedder else builtin_faces
    pool = load_lfw_pool(options.lfw, "test")
    fillers = list(load_lfw_pool(options.lfw, "validation").items())[: GALLERY_SIZES[-1] // 12]
    everyone = pool | {person: specs[:1] for person, specs in fillers}
    if not options.keep_duplicates:
        everyone = drop_duplicate_identities(everyone, builtin_faces)
    distractors = {person: specs for person, specs in everyone.items() if person not in pool}
    print(f"Left out as duplicates: {len(pool) + len(fillers) - len(everyone)} people")
    pool = {person: specs for person, specs in everyone.items() if person in pool}
    is_passing = print_table(pool, distractors, faces)
    print_pair_rates(pool, faces)
    if options.plot:
        curves = {"facewarp": measure_curve(pool, distractors, builtin_faces)}
        if options.embedder:
            curves[f"facewarp with {Path(options.embedder).stem}"] = measure_curve(pool, distractors, faces)
        curves["baseline: YuNet and MobileFaceNet"] = measure_baseline_curve(pool, distractors, faces)
        plot_curves(curves, options.plot)
    if not is_passing:
        raise SystemExit("An FPIR is over its limit.")


if __name__ == "__main__":
    main()
