"""What the training commands share."""

import argparse
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory that holds london/ and canada/")
    parser.add_argument("--fairface", type=Path, required=True, help="the directory of FairFace's training faces")
    parser.add_argument(
        "--teachers", type=Path, required=True, help="the directory of yunet.onnx and mobilefacenet.onnx"
    )
    parser.add_argument("--work", type=Path, required=True, help="keeps labels and checkpoints, so that a run resumes")
    parser.add_argument("--out", type=Path, required=True, help="where the models go")
    parser.add_argument("--effort", type=float, default=1.0, help="a factor on the networks' training steps")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    return parser


def start_run(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    for directory in args.out, args.work:
        directory.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    cv2.setNumThreads(1)
    return args


def load_or_compute(directory: Path, name: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Named arrays that are made once, and kept in the directory."""
    path, temporary_path = directory / f"{name}.npz", directory / f"{name}.tmp.npz"
    if not path.exists():
        logging.info("computing %s", name)
        np.savez(temporary_path, **compute())
        temporary_path.replace(path)
    return dict(np.load(path))
