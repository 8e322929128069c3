"""Distill the recognizer: python -m training.recognition DATA --fairface DIR --teachers DIR --work DIR --out DIR"""

import numpy as np
import torch

from facewarp.io.images import encode_image
from facewarp.io.models import Network, write_arrays
from facewarp.recognition.preprocessing import ALIGNED_SIDE, make_network_input

from ..command import create_parser, start_run
from ..fitting import export_onnx, get_completed_steps
from ..people import list_fairface_photos, list_studio_photos
from ..quantizing import quantize
from .cells import split_embedding
from .cohort import apply_random_conditions, build_calibration_set, sample_cohort
from .distillation import distill
from .faces import load_aligned_faces
from .quantization import prepare_for_quantization
from .readout import fit_readout
from .student import Student
from .synthesis import FaceSynthesizer

_COHORT_SIZE = 6000
_QUANTIZATION_EXAMPLE_COUNT = 200
_MEAN_FACE_EXAMPLE_COUNT = 500


def main() -> None:
    options = create_parser(__doc__)
    options.add_argument("--bfloat16", action="store_true", help="faster, on a processor that has it")
    args = start_run(options)
    student, fraction = Student(), min(1, args.effort)
    rng = np.random.default_rng(seed := sum(map(get_completed_steps, args.work.glob("recognizer-*.safetensors"))))
    torch.manual_seed(seed)
    faces = load_aligned_faces(args.work, list_fairface_photos(args.fairface) + list_studio_photos(args.data))
    teacher_outputs = distill(args, student, FaceSynthesizer(rng, faces))

    examples = make_network_input(
        apply_random_conditions(
            rng,
            teacher_outputs["crops"][:_QUANTIZATION_EXAMPLE_COUNT],
            teacher_outputs["landmarks"][:_QUANTIZATION_EXAMPLE_COUNT],
        )
    )
    net = fit_readout(student, teacher_outputs)
    prepare_for_quantization(student, torch.from_numpy(examples))
    export_onnx(net, examples.shape[1:], model := args.out / "recognizer.onnx", ("vector",))
    quantize(model, examples)
    split_embedding(model, faces.crops[rng.permutation(len(faces.tiles))[:_MEAN_FACE_EXAMPLE_COUNT]])
    network = Network(model.read_bytes(), model.name)
    rows = rng.permutation(len(faces.tiles))[: round(_COHORT_SIZE * fraction)]
    conditioned = apply_random_conditions(rng, faces.crops[rows], faces.landmarks[rows])
    embeddings = np.concatenate([network(make_network_input(crop[None])) for crop in conditioned])
    write_arrays(args.out / "strangers.npz", {"vectors": sample_cohort(rng, embeddings)}, overwrite=True)
    calibration_set = build_calibration_set(rng, teacher_outputs).reshape(-1, ALIGNED_SIDE, 3)
    (args.out / "panel.jpg").write_bytes(encode_image(calibration_set, "JPEG", quality=92))


if __name__ == "__main__":
    main()
