"""Train the matting network on prepared shards, on the CPU or with CUDA, and export it. Resumes from its checkpoint."""

import argparse
import logging
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
import onnx
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from ..detection.photometry import augment_photometry
from ..fitting import export_onnx, fit_network, get_completed_steps
from .layout import CROP_SHAPE_HW
from .network import ENCODER_NAME, MatteNetwork
from .shards import read_shards
from .synthesis import BatchSynthesizer, select_portraits

_STATISTICS_EXAMPLE_COUNT = 512
_MIN_HALF_PRECISION_SIZE = 1024
_MAX_PRECONDITIONED_AXIS = 160  # the encoder's wider axes would triple the optimizer's time


def augment_images(images: Tensor) -> Tensor:
    """Return uint8 images as floats, half of them with the detector's photometric augmentation, which is strong."""
    augmented, unchanged = images.float().tensor_split(2)
    return torch.cat([augment_photometry(augmented), unchanged])


def compute_losses(network: MatteNetwork, batch: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Return the weighted cross-entropy and absolute error of alpha."""
    images, coordinates, alpha, weights = (
        batch[name].to(device, non_blocking=True) for name in ("images", "coordinates", "alpha", "weights")
    )
    logits = network(augment_images(images), coordinates)
    weights = weights / weights.mean()
    return {
        "cross_entropy": functional.binary_cross_entropy_with_logits(logits, alpha, weights),
        "absolute_error": (weights * (logits.sigmoid() - alpha).abs()).mean(),
    }


@torch.no_grad()
def update_batch_statistics(network: MatteNetwork, batches: Iterable[Tensor]) -> None:
    """Recompute the running statistics of the trained layers. `swa_utils.update_bn` would reset the frozen ones too."""
    layers = [layer for layer in network.train().modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for count, images in enumerate(batches, 1):
        for layer in layers:
            layer.momentum = 1 / count
        network(images)


def export_network(network: MatteNetwork, path: Path) -> None:
    """Write an ONNX file whose large weights are float16. ONNX Runtime casts them to float32 when it loads the file."""
    export_onnx(network.cpu(), (*CROP_SHAPE_HW, 3), path)
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        values, name = onnx.numpy_helper.to_array(tensor), tensor.name
        if values.size >= _MIN_HALF_PRECISION_SIZE:
            tensor.CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float16), f"{name}.half"))
            model.graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT))
    onnx.save(model, path)


def save_compact_checkpoint(network: MatteNetwork, step_count: int, path: Path) -> None:
    """Write a checkpoint whose large weights are float16."""
    weights = {
        name: (value.half() if value.numel() >= _MIN_HALF_PRECISION_SIZE else value).contiguous()
        for name, value in network.state_dict().items()
    }
    save_file(weights, path, {"steps": str(step_count)})


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=Path, help="the output directory of training.matte.prepare")
    parser.add_argument("--encoder", type=Path, help=f"the weights of timm/{ENCODER_NAME}, for a new checkpoint")
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--out", type=Path, help="the directory for matte.onnx and a float16 checkpoint.safetensors")
    parser.add_argument("--steps", type=int, default=20000)
    parser.add_argument("--timeout", type=float, default=np.inf, help="seconds in which to finish the schedule")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=1.5e-3)
    parser.add_argument("--workers", type=int, default=0, help="the number of processes that synthesize batches")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    cv2.setNumThreads(1)  # its thread pool would deadlock in forked workers
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True

    portraits = list(select_portraits(read_shards(args.shards, "portraits", "RGBA")))
    backgrounds = [image for image, _ in read_shards(args.shards, "backgrounds", "RGB")]
    logging.info("%d portraits, %d backgrounds", len(portraits), len(backgrounds))
    synthesizer = BatchSynthesizer(portraits, backgrounds, args.batch_size)
    has_gpu = torch.cuda.is_available()
    context = "fork" if args.workers else None  # the workers share the decoded images
    loader = torch.utils.data.DataLoader(
        synthesizer, None, num_workers=args.workers, multiprocessing_context=context, pin_memory=has_gpu
    )
    batches, device = iter(loader), torch.device("cuda" if has_gpu else "cpu")
    network = MatteNetwork(load_file(args.encoder) if args.encoder else None).to(device)
    fit_network(
        network,
        lambda step: compute_losses(network, next(batches), device),
        args.steps,
        args.checkpoint,
        args.learning_rate,
        args.timeout,
        max_axis_length=_MAX_PRECONDITIONED_AXIS,
    )
    if args.out:
        # Most training batches are windows, whose batch statistics differ from those of whole crops.
        rng = np.random.default_rng(0)
        batch_count = max(1, _STATISTICS_EXAMPLE_COUNT // args.batch_size)
        images = (torch.from_numpy(synthesizer.make_batch(rng, CROP_SHAPE_HW)["images"]) for _ in range(batch_count))
        update_batch_statistics(network, (augment_images(batch.to(device)) for batch in images))
        args.out.mkdir(parents=True, exist_ok=True)
        export_network(network, args.out / "matte.onnx")
        save_compact_checkpoint(network, get_completed_steps(args.checkpoint), args.out / "checkpoint.safetensors")


if __name__ == "__main__":
    main()
