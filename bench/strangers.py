"""FPIR in adverse scenarios: python -m bench.strangers [--split SPLIT] [--embedder NAME] [--cache FILE]

It fails if any scenario's FPIR is over 1%, or if over 2% of a demographic group's good photos are failures to acquire.
Run it after every change to a model or to the search.
"""

import argparse
from collections import Counter

import numpy as np

import facewarp as fw
from devtools.splits import Split
from facewarp.gallery.identification import Identifier, Probe
from facewarp.gallery.index import MemoryPhotos
from facewarp.recognition.config import DEFAULT_FALSE_ACCEPT_RATE
from facewarp.recognition.features import References
from facewarp.recognition.recognizer import Recognizer

from .faces import FaceCache, ImageSpec, add_cache_options, is_comparable
from .scenarios import Scenario, iter_scenarios

MAX_FPIR = 0.01
MAX_FAILURE_TO_ACQUIRE = 0.02
_MAX_MATED_PROBES = 200


def build_identifier(references: list[tuple[str, ImageSpec]], faces: FaceCache) -> Identifier:
    """Return what `Gallery.identify` searches, for the references that are not failures to acquire."""
    extracted = faces.extract([spec for _, spec in references])
    enrolled = [
        (person, face.reference)
        for (person, _), face in zip(references, extracted, strict=True)
        if face and face.reference and is_comparable(face)
    ]
    labels = {person: label for label, person in enumerate(dict.fromkeys(person for person, _ in enrolled))}
    templates = [template for _, template in enrolled]
    return Identifier(
        MemoryPhotos([fw.Photo(row, person, None, person) for row, (person, _) in enumerate(enrolled, 1)], templates),
        References.from_templates(templates, [labels[name] for name, _ in enrolled]),
        Recognizer(),
        DEFAULT_FALSE_ACCEPT_RATE,
        n_jobs=1,
    )


def match_template(identifier: Identifier, template: fw.Template | None) -> fw.Match | None:
    """Apply the gallery's own accept rule. An empty gallery or a missed face gives None."""
    if not (template and template.face and identifier.photos):
        return None
    return identifier.match_probe(Probe(template.face, template, None))


def measure_scenario(scenario: Scenario, faces: FaceCache) -> Counter[str]:
    counts = Counter[str]()
    for sample in scenario.sample_galleries(np.random.default_rng(0)):
        identifier = build_identifier(sample.references, faces)
        for face in faces.extract(sample.non_mated):
            counts["non_mated"] += 1
            counts["false_positives"] += bool(match_template(identifier, face))
            counts["failures_to_acquire"] += not face or bool(face.quality_failure)
        for person, spec in sample.mated if counts["mated"] < _MAX_MATED_PROBES else ():
            match = match_template(identifier, faces.extract([spec])[0])
            counts["mated"] += 1
            counts["true_positives"] += match is not None and match.person == person
    return counts


def is_good_photo(face: fw.Template) -> bool:
    """Whether a face is sharp, unoccluded and frontal, by limits far inside those of a failure to acquire."""
    quality = face.quality
    is_covered = max(quality.sunglasses, quality.face_covered) >= 0.5
    return quality.sharpness > 0.5 and quality.squared_yaw < 20**2 and not is_covered


def print_report(faces: FaceCache, split: Split, name_filter: str = "") -> bool:
    """Print each scenario's rates, and return whether all are within their limits."""
    is_passing = True
    print(f"{'':52}{'people':>6}{'trials':>8}{'FPIR':>8}{'FTA':>8}{'TPIR':>6}")
    for scenario in iter_scenarios(split, faces):
        if name_filter not in scenario.name:
            continue
        if not scenario.pool:
            print(f"{scenario.name:52}skipped: the data directory lacks its task")
            continue
        counts = measure_scenario(scenario, faces)
        trial_count = counts["non_mated"]
        fpir = counts["false_positives"] / trial_count
        fta = counts["failures_to_acquire"] / trial_count
        tpir = f"{counts['true_positives'] / counts['mated']:.0%}" if counts["mated"] else "-"
        line = f"{scenario.name:52}{len(scenario.pool):6}{trial_count:8}{fpir:8.2%}{fta:8.1%}{tpir:>6}"
        is_passing &= fpir <= MAX_FPIR
        if scenario.name.startswith("FairFace") and scenario.person_count == 1:
            extracted = faces.extract([specs[0] for specs in scenario.pool.values()])
            failures = [bool(face.quality_failure) for face in extracted if face and is_good_photo(face)]
            line += f"   FTA among {len(failures)} good photos: {sum(failures)}"
            is_passing &= sum(failures) <= MAX_FAILURE_TO_ACQUIRE * len(failures)
        print(line, flush=True)
    return is_passing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=["test", "validation", "all"], default="test")
    add_cache_options(parser)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the scenarios with this in their name")
    options = parser.parse_args()
    faces = FaceCache(options.cache, options.embedder)
    if not print_report(faces, options.split, options.only):
        raise SystemExit("A scenario is over its limit.")


if __name__ == "__main__":
    main()
