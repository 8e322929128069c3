"""Train closeup.onnx and eye.onnx."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.random import Generator

from facewarp.localization.attributes import FACE_CROP
from facewarp.localization.eyes import EYE_CROP

from ..command import create_parser, start_run
from ..echoing import iter_echoed_batches
from ..fitting import export_onnx, fit_network, get_completed_steps
from .examples import make_eye_examples, make_face_example, mirror_face_example
from .faces import Faces, load_labeled_faces
from .networks import AttributeNetwork, EyeNetwork
from .thresholds import is_held_out, log_thresholds

_STEPS = {"closeup": 5800, "eye": 5000}
_LEARNING_RATE = 0.007
# Rare attributes are oversampled to these fractions of the examples.
_FACE_FRACTIONS = {"sunglasses": 0.07, "glasses": 0.05, "head_covered": 0.08, "face_covered": 0.03}
_EYE_FRACTIONS = {"eyes_shut": 0.1, "glasses": 0.1}
_STUDIO_FRACTION = 0.06


def main() -> None:
    options = create_parser(__doc__)
    options.add_argument("--only", nargs="+", choices=list(_STEPS), default=list(_STEPS), help="the models to rebuild")
    args = start_run(options)
    faces = load_labeled_faces(args.data, args.fairface, args.teachers, args.work)
    for name in args.only:
        train_network(name, faces, round(_STEPS[name] * args.effort), args.work, args.out)


def train_network(name: str, faces: Faces, steps: int, work_directory: Path, output_directory: Path) -> None:
    checkpoint = work_directory / f"{name}.safetensors"
    rng = np.random.default_rng(get_completed_steps(checkpoint))
    network: AttributeNetwork | EyeNetwork
    if name == "closeup":
        network, shape = AttributeNetwork(), (3, FACE_CROP.height, FACE_CROP.width)
        examples = (make_face_example(rng, faces, row) for row in _sample_rows(rng, faces, _FACE_FRACTIONS))
        stream = iter_echoed_batches(rng, examples, 48, 4, mirror_face_example)
    else:
        network, shape = EyeNetwork(), (1, EYE_CROP.height, EYE_CROP.width)
        examples = (
            eye for row in _sample_rows(rng, faces, _EYE_FRACTIONS) for eye in make_eye_examples(rng, faces, row)
        )
        stream = iter_echoed_batches(rng, examples, 96, 3)
    fit_network(network, lambda _: network.compute_losses(next(stream)), steps, checkpoint, _LEARNING_RATE)
    export_onnx(network, shape, output_directory / f"{name}.onnx", network.OUTPUTS)
    log_thresholds(name, faces, output_directory)


def _sample_rows(rng: Generator, faces: Faces, fractions: dict[str, float]) -> Iterator[int]:
    is_usable = np.isfinite(faces.parts[:, 0]) & ~is_held_out(faces)
    pools = [(faces.states[state] > 0.5, fraction) for state, fraction in fractions.items()]
    pools += [(faces.is_studio, _STUDIO_FRACTION), (is_usable, 1 - _STUDIO_FRACTION - sum(fractions.values()))]
    weights = sum(fraction * (pool & is_usable) / max(1, (pool & is_usable).sum()) for pool, fraction in pools)
    while True:
        yield from rng.choice(len(is_usable), 10_000, p=weights / np.sum(weights)).tolist()


if __name__ == "__main__":
    main()
