"""Train the detector and the refinement network on prepared shards, and export them. Resumes from its checkpoint."""

import argparse
import itertools
import logging
from pathlib import Path

import cv2
import numpy as np
import torch

from ..fitting import fit_network
from .export import export_networks
from .losses import DetectionLoss, DetectionModel
from .shards import load_examples
from .synthesis import CanvasSynthesizer
from .teacher import DenseTeacher

_CALIBRATION_CANVAS_COUNT = 128


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=Path, help="the output directory of training.detection.prepare")
    parser.add_argument("--teacher", type=Path, required=True, help="yunet.onnx")
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--out", type=Path, help="the directory to export the networks to")
    parser.add_argument("--steps", type=int, default=16000)
    parser.add_argument("--timeout", type=float, default=np.inf, help="seconds in which to finish the schedule")
    parser.add_argument("--batch-size", type=int, default=192)
    parser.add_argument("--learning-rate", type=float, default=4e-3)
    parser.add_argument("--workers", type=int, default=0, help="the number of processes that synthesize canvases")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    cv2.setNumThreads(1)  # its thread pool would deadlock in forked workers
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True

    synthesizer = CanvasSynthesizer(
        *(load_examples(args.shards, kind) for kind in ("scenes", "faces", "portraits", "mined"))
    )
    has_gpu = torch.cuda.is_available()
    context = "fork" if args.workers else None  # the workers share the decoded images
    loader = torch.utils.data.DataLoader(
        synthesizer, args.batch_size, num_workers=args.workers, multiprocessing_context=context, pin_memory=has_gpu
    )
    batches, device = iter(loader), torch.device("cuda" if has_gpu else "cpu")
    model = DetectionModel().to(device)
    compute_loss = DetectionLoss(model, DenseTeacher(args.teacher, device), device)
    fit_network(
        model,
        lambda step: compute_loss(next(batches))[0],
        args.steps,
        args.checkpoint,
        args.learning_rate,
        args.timeout,
    )
    if args.out:
        canvases = itertools.islice(synthesizer, _CALIBRATION_CANVAS_COUNT)
        with torch.no_grad():
            _, images, crops = compute_loss(torch.utils.data.default_collate(list(canvases)))
        export_networks(model, images.cpu().numpy(), crops.cpu().numpy(), args.out)


if __name__ == "__main__":
    main()
