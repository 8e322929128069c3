"""What hidden cells and warping do for occluded and side-lit probes: python -m bench.ablation

Each row is one data set's FNIR at an FPIR of 1%, on the test and validation splits together. Every probe is searched
twice: with its person enrolled, and without. A row's warp weight is the best one on the other data sets.
"""

import argparse
import dataclasses
from collections.abc import Iterator

import numpy as np

import facewarp as fw
from devtools.splits import load_task
from facewarp._typing import FloatArray
from facewarp.localization import close_up
from facewarp.localization.alignment import compute_crop_grid
from facewarp.recognition.features import References
from facewarp.recognition.preprocessing import AlignedFace
from facewarp.recognition.reranking import DEFAULT_WARP, SIFT_GRID_SIDE, WarpInput, compute_warp_scores
from facewarp.recognition.template import Template

from .faces import ImageSpec, load_image

_WEIGHTS = 0, 0.25, 0.5, 1, 1.5, 2, 3
_NON_MATED_CANDIDATE_COUNT = 6
_FPIR = 0.01
_LFW_PERSON_COUNT = 100

type LabeledImages = list[tuple[str, ImageSpec]]


def iter_tasks() -> Iterator[tuple[str, LabeledImages, LabeledImages]]:
    """Yield each data set's name, references and probes."""
    groups = {
        "ORL, synthetic covers": ("crops-orl", "covered", [""]),
        "Yale B, past 77°": ("crops-yaleb", "over-77", [""]),
        "web photos, real masks": ("photos-masks", "masked", [""]),
        "LFW, synthetic sunglasses and scarves": ("photos-lfw", "wild", ["sunglasses", "scarf"]),
    }
    for name, (task_name, group, degradations) in groups.items():
        task = load_task(task_name)
        references = {sample.person: ImageSpec(sample.path) for sample in task.gallery[:_LFW_PERSON_COUNT]}
        probes = [probe for probe in task.probes if group in probe.group and probe.person in references]
        yield (
            name,
            list(references.items()),
            [(p.person, ImageSpec(p.path, kind)) for p in probes for kind in degradations],
        )


def extract_faces(
    images: LabeledImages, is_reference: bool
) -> tuple[list[str], References, References, list[WarpInput]]:
    """Return the detected faces' people, their features without and with the hidden cells, and their warp inputs."""
    rows = []
    for person, spec in images:
        try:
            face = fw.locate(image := load_image(spec))
        except fw.NoFaceError:
            continue
        aligned = AlignedFace.from_face(image, face)
        visible = whole = Template.from_aligned_face(aligned, is_reference)
        if aligned.hidden_cells.any():
            unmasked = dataclasses.replace(aligned, hidden_cells=np.zeros_like(aligned.hidden_cells))
            whole = Template.from_aligned_face(unmasked, is_reference)
        grid = compute_crop_grid(face, SIFT_GRID_SIDE)
        rows.append(
            (person, visible, whole, WarpInput.from_crop(fw.crop(image, face=face), close_up(image, face), grid))
        )
    people, visible_templates, whole_templates, warp_inputs = map(list, zip(*rows, strict=True))
    return people, References.from_templates(visible_templates), References.from_templates(whole_templates), warp_inputs


def score_candidates(references: LabeledImages, probes: LabeledImages) -> FloatArray:
    """Return the whole face's similarity, the visible cells' and the warp score, of shape (3, n_probes, n_candidates).

    The first candidate is the mate, and the others are the nearest non-mated references.
    """
    enrolled, visible_references, whole_references, targets = extract_faces(references, is_reference=True)
    people, visible_probes, whole_probes, sources = extract_faces(probes, is_reference=False)
    matrices = (
        whole_probes.compute_similarities(whole_references),
        visible_probes.compute_similarities(visible_references),
    )
    rows = []
    for person, source, whole, visible in zip(people, sources, *matrices, strict=True):
        if person in enrolled:
            mate = enrolled.index(person)
            others = [column for column in np.argsort(-visible) if column != mate][:_NON_MATED_CANDIDATE_COUNT]
            columns = [mate, *others]
            warp_scores = compute_warp_scores(source, [targets[column] for column in columns], DEFAULT_WARP, 1)
            # Relative to the non-mated candidates, so that the non-mated search doesn't depend on the mate.
            rows.append([whole[columns], visible[columns], warp_scores - np.median(warp_scores[1:])])
    return np.swapaxes(rows, 0, 1)


def count_misses(scores: FloatArray) -> int:
    """Count the mates, in column 0, that are not first or are under the threshold."""
    non_mated = scores[:, 1:].max(1)
    return int((scores[:, 0] <= np.maximum(non_mated, np.quantile(non_mated, 1 - _FPIR))).sum())


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    tasks = {name: score_candidates(references, probes) for name, references, probes in iter_tasks()}
    warp_misses = np.array(
        [[count_misses(visible + weight * warp) for weight in _WEIGHTS] for _, visible, warp in tasks.values()]
    )
    print("| probes | count | whole face | visible cells | and CTSDP | its weight |")
    totals = np.zeros(4)
    for (name, (whole, _, _)), misses in zip(tasks.items(), warp_misses, strict=True):
        best = (warp_misses.sum(0) - misses).argmin()
        totals += (counts := np.array([len(whole), count_misses(whole), misses[0], misses[best]]))
        print(
            f"| {name} | {len(whole)} |",
            *(f"{rate:.1f} |" for rate in 100 * counts[1:] / len(whole)),
            _WEIGHTS[best],
            "|",
        )
    print(f"| all | {totals[0]:.0f} |", *(f"{rate:.1f} |" for rate in 100 * totals[1:] / totals[0]), "|")
    rank1_errors = [
        sum(((visible + weight * warp).argmax(1) > 0).sum() for _, visible, warp in tasks.values())
        for weight in _WEIGHTS
    ]
    print("Rank-1 errors by warp weight:", dict(zip(_WEIGHTS, map(int, rank1_errors), strict=True)))


if __name__ == "__main__":
    main()
