"""Stage 1 of distillation: each block is trained alone, from the teacher's feature map before it to the one after.

That is fast, since no gradient crosses blocks. A block is trained overparameterized, pruned, and fine-tuned.
"""

import argparse
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from ..fitting import fit_network, get_completed_steps, restore_checkpoint
from .losses import Losses
from .pruning import prune_block
from .student import BLOCK_INPUTS, Block, Student, create_block
from .teacher_buffer import TeacherOutputBuffer

_WIDTH_MULTIPLIER = 1.5
_WIDE_STEPS, _WIDE_RATE = 4000, 1e-2
_NARROW_STEPS, _NARROW_RATE = 2000, 4e-3
_BATCH_SIZES = {112: 2, 28: 3, 14: 8, 7: 24}  # by the side of the input
_STEP_MULTIPLIERS = {"fine0": 3, "last": 2}  # these are deeper, and the embedding is most sensitive to them
# Simulates 8-bit quantization. Without it, a block relies on small differences between large values.
_NOISE = 0.03
_PRUNING_BATCH_COUNT = 32  # batches


def distill_blocks(args: argparse.Namespace, student: Student, buffer: TeacherOutputBuffer, losses: Losses) -> None:
    """Train the unfinished blocks, and load every block's checkpoint into `student`."""

    def count_steps(name: str, nominal_steps: int) -> int:
        return max(2, round(nominal_steps * _STEP_MULTIPLIERS.get(name, 1) * args.effort))

    def get_checkpoint_path(name: str) -> Path:
        return args.work / f"recognizer-{name}.safetensors"

    def distill_block(name: str) -> None:
        inputs, targets = maps[BLOCK_INPUTS[name]], maps[name]
        size = _BATCH_SIZES[inputs.shape[-1]]

        def train_block(block: Block, steps: int, path: Path, rate: float) -> None:
            def compute_batch_losses(step: int) -> dict[str, Tensor]:
                rows = torch.randint(len(inputs), (size,))
                x, target = (item.movedim(1, -1).index_select(0, rows).movedim(-1, 1) for item in (inputs, targets))
                with torch.autocast("cpu", enabled=args.bfloat16):
                    outputs = block(x.to(torch.bfloat16 if args.bfloat16 else torch.float32))
                return losses.compute_map_losses({name: outputs.float()}, {name: target.float()})

            fit_network(block, compute_batch_losses, count_steps(name, steps), path, rate)

        torch.set_flush_denormal(True)
        narrow = student[name]
        assert isinstance(narrow, Block)
        train_block(
            wide := create_block(name, _WIDTH_MULTIPLIER), _WIDE_STEPS, get_checkpoint_path(f"{name}-wide"), _WIDE_RATE
        )
        prune_block(wide, narrow, inputs[: _PRUNING_BATCH_COUNT * size].float())
        narrow.set_noise(_NOISE)
        train_block(narrow, _NARROW_STEPS, get_checkpoint_path(name), _NARROW_RATE)

    if unfinished := [
        name for name in student if get_completed_steps(get_checkpoint_path(name)) < count_steps(name, _NARROW_STEPS)
    ]:
        logging.info("computing the teacher's feature maps")
        buffer.fill()
        maps = buffer.get_feature_maps()
        # A block is too small to keep several threads busy.
        torch.set_num_threads(1)
        with ThreadPoolExecutor(args.threads) as pool:
            list(pool.map(distill_block, sorted(unfinished, key=lambda name: name not in _STEP_MULTIPLIERS)))
        torch.set_num_threads(args.threads)
    for name, block in student.items():
        assert isinstance(block, Block)
        block.set_noise(0)
        restore_checkpoint(block, get_checkpoint_path(name))
