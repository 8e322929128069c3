"""The two stages of distillation: blockwise, then end to end.

The second compensates for the blocks' errors, and adds robustness to occlusion and poor lighting.
"""

import argparse
from typing import Any

import torch
from torch import Tensor

from ..command import load_or_compute
from ..fitting import fit_network, get_completed_steps
from .blockwise import distill_blocks
from .losses import WEIGHTS, Losses
from .student import Student
from .synthesis import FaceSynthesizer
from .teacher import MAPS, STAGES, Projections, Teacher, fit_projections
from .teacher_buffer import TeacherOutputBuffer

STEPS, BATCH_SIZE, LEARNING_RATE = 3_000, 32, 2e-4
_BLOCKWISE_CAPACITY, _END_TO_END_CAPACITY = 4_000, 16_000  # examples: 8 and 2.7 GB
_INITIAL_EXAMPLES = 400
_USES_PER_EXAMPLE = 3
_PROJECTED_FACES = 400


def distill(args: argparse.Namespace, student: Student, faces: FaceSynthesizer) -> dict[str, Any]:
    """Train, or resume from the checkpoints, and return the last teacher outputs."""
    teacher, fraction = Teacher(args.teachers), min(1, args.effort)
    projections = _load_projections(args, teacher, faces)
    losses = Losses(teacher, projections)
    distill_blocks(
        args,
        student,
        TeacherOutputBuffer(faces, teacher, projections, round(fraction * _BLOCKWISE_CAPACITY), False),
        losses,
    )

    for name in STAGES[0][0]:  # the first stage would take half of the time
        student[name].requires_grad_(False)
    late_projections = {name: projection for name, projection in projections.items() if name in WEIGHTS}
    buffer = TeacherOutputBuffer(faces, teacher, late_projections, round(fraction * _END_TO_END_CAPACITY), robust=True)
    checkpoint, steps = args.work / "recognizer-whole.safetensors", round(STEPS * args.effort)
    first_step = get_completed_steps(checkpoint)

    def compute_batch_losses(step: int) -> dict[str, Tensor]:
        buffer.extend(min(_INITIAL_EXAMPLES, steps) + (step - first_step) * BATCH_SIZE // _USES_PER_EXAMPLE)
        x, targets = buffer.sample_batch(BATCH_SIZE)
        with torch.autocast("cpu", enabled=args.bfloat16):
            outputs = student(x)
        return losses.compute_total_losses(
            {name: outputs[name].float() for name in late_projections}, targets, step / steps
        )

    fit_network(student, compute_batch_losses, steps, checkpoint, LEARNING_RATE)
    buffer.fill()  # the readout needs many examples
    return buffer.to_arrays()


def _load_projections(args: argparse.Namespace, teacher: Teacher, faces: FaceSynthesizer) -> Projections:
    def fit() -> dict[str, Tensor]:
        fitted = fit_projections(teacher, faces.sample(_PROJECTED_FACES)[0])
        return {f"{name}_{field}": value for name, fields in fitted.items() for field, value in fields.items()}

    arrays = load_or_compute(args.work, "teacher-maps", fit)
    fields = "mean", "matrix", "weight"
    return {name: {field: torch.from_numpy(arrays[f"{name}_{field}"]) for field in fields} for name in MAPS}
