"""Enrol one photo of each person of ORL, and identify the others. `make demo` fetches the faces and runs this.

Usage: python examples/demo.py SAMPLES OUT, where SAMPLES is the directory that `facewarp samples` wrote.
The faces are by the Olivetti Research Laboratory (AT&T Laboratories Cambridge).
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

import facewarp as fw

NON_MATED_PEOPLE = 10


def main(samples: Path, output_directory: Path) -> None:
    photos = sorted(samples.glob("orl/s*/*.pgm"))
    references = {photo.parent.name: photo for photo in reversed(photos)}
    probes = [photo for photo in photos if photo not in references.values()]
    truth = [probe.parent.name for probe in probes]

    print(f"Face crops: {len(probes)} probes against one photo of each of {len(references)} people")
    classifiers = {
        "the warping paper's baseline, which moves no pixel": fw.WarpClassifier.from_paper("none"),
        "the default, a network and then warping": fw.WarpClassifier(),
    }
    for label, classifier in classifiers.items():
        predictions = classifier.fit(list(references.values()), list(references)).predict(probes)
        print(f"  error with {label}: {np.mean(predictions != truth):.1%}")

    print(f"Open-set identification: the same, with {NON_MATED_PEOPLE} of the people not enrolled")
    non_mated, outcomes = set(sorted(references)[-NON_MATED_PEOPLE:]), Counter[str]()
    with fw.Gallery() as gallery:
        for person in sorted(references.keys() - non_mated):
            gallery.add(person, references[person])
        matches = [match for probe in probes for match in gallery.identify_all(probe)[:1] or [None]]
    for match, person in zip(matches, truth, strict=True):
        outcome_label = (
            "rejected" if not match else "identified correctly" if match.person == person else "misidentified"
        )
        outcomes[f"{'non-mated probes' if person in non_mated else 'mated probes'} {outcome_label}"] += 1
    for outcome, count in sorted(outcomes.items()):
        print(f"  {outcome}: {count}")

    largest_yaw_match = max((match for match in matches if match), key=lambda match: abs(match.face.yaw))
    output_directory.mkdir(exist_ok=True)
    largest_yaw_match.plot().savefig(output_directory / "why.png")
    print(f"See why one of them matched: {output_directory / 'why.png'}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
