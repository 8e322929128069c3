"""The teacher, MobileFaceNet, and the targets that are derived from its feature maps.

A target is a block's output, with its channels mixed so that the embedding is equally sensitive to each of them.
No activation inside a block is a target.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor
from torch.nn import functional

from facewarp._typing import ImageArray
from facewarp.recognition.preprocessing import make_network_input

Projections = dict[str, dict[str, Tensor]]


def _name_stage_outputs(name: str, first: int, residuals: int) -> dict[str, str]:
    outputs = [f"/layers.{first + 1}/layers/layers.{block}/Add_output_0" for block in range(residuals)]
    outputs.insert(0, f"/layers.{first}/layers/layers.2/layers/layers.0/Conv_output_0")
    return {f"{name}{block}": output for block, output in enumerate(outputs)}


# For each stage: its blocks' outputs in the teacher's file, and their channels.
STAGES = (
    (_name_stage_outputs("fine", 2, 4), 128),
    (_name_stage_outputs("middle", 4, 6), 256),
    (_name_stage_outputs("coarse", 6, 2), 256),
    ({"last": "/features/conv/layers/layers.2/PRelu_output_0"}, 64),
)
MAPS = {name: output for outputs, _ in STAGES for name, output in outputs.items()}
CHANNELS = {name: channels for outputs, channels in STAGES for name in outputs}


class Teacher:
    """Runs the ONNX file in PyTorch, as the sensitivities need gradients."""

    def __init__(self, teacher_directory: Path) -> None:
        self._graph = onnx.load(teacher_directory / "mobilefacenet.onnx").graph
        self._weights = {w.name: torch.tensor(numpy_helper.to_array(w)) for w in self._graph.initializer}

    def __call__(self, crops: ImageArray) -> dict[str, Tensor]:
        """Return the feature maps, of shape (N, C, H, W), and the embedding under the key "vector"."""
        faces = torch.from_numpy(make_network_input(crops)).requires_grad_(torch.is_grad_enabled())
        values = {**self._weights, self._graph.input[0].name: faces}
        for node in self._graph.node:
            attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
            values[node.output[0]] = _run_node(node.op_type, attributes, *(values[name] for name in node.input))
        return {name: values[output] for name, output in (MAPS | {"vector": self._graph.output[0].name}).items()}

    def embed_feature_map(self, last: Tensor) -> Tensor:
        """Return the teacher's embedding of a last feature map."""
        return functional.linear(last.flatten(1), *(self._weights[name] for name in self._graph.node[-1].input[1:]))


def _run_node(kind: str, attributes: dict[str, Any], x: Tensor, *others: Tensor) -> Tensor:
    match kind:
        case "Conv":
            weight, bias = others
            return functional.conv2d(
                x, weight, bias, attributes["strides"], attributes["pads"][:2], 1, attributes["group"]
            )
        case "PRelu":
            return functional.prelu(x, others[0].flatten())
        case "Add":
            return x + others[0]
        case "Gemm":
            return functional.linear(x, *others)
        case "Flatten":
            return x.flatten(1)
        case "Identity":
            return x
    raise ValueError(f"the teacher has a layer of the unknown kind {kind}")


def fit_projections(teacher: Teacher, crops: ImageArray) -> Projections:
    """For each map: its `mean`, the `matrix` that mixes its channels, and each cell's `weight`."""
    maps: dict[str, list[Tensor]] = {name: [] for name in MAPS}
    map_gradients: dict[str, list[Tensor]] = {name: [] for name in MAPS}
    for batch in np.array_split(crops, len(crops) // 4):
        outputs = teacher(batch)
        embeddings = functional.normalize(outputs["vector"])
        gradients = torch.autograd.grad(
            (embeddings * torch.randn_like(embeddings)).sum(), [outputs[name] for name in MAPS]
        )
        for name, gradient in zip(MAPS, gradients, strict=True):
            maps[name].append(outputs[name].detach().permute(0, 2, 3, 1))
            map_gradients[name].append(gradient.permute(0, 2, 3, 1))
    projections: Projections = {}
    for names, _ in STAGES:
        stage = {
            name: _compute_statistics(torch.cat(maps.pop(name)), torch.cat(map_gradients.pop(name))) for name in names
        }
        # The blocks of a stage add to one another's outputs, so they share one matrix.
        covariance, sensitivity = (torch.stack([item[k] for item in stage.values()]).mean(0) for k in (2, 3))
        matrix = _fit_mixing_matrix(covariance.double(), sensitivity.double()).float()
        projections |= {name: {"mean": item[0], "weight": item[1], "matrix": matrix} for name, item in stage.items()}
    return projections


def _compute_statistics(values: Tensor, map_gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the mean, the cells' weights, and the covariances of the values and of the gradients."""
    mean, weight = values.mean((0, 1, 2)), map_gradients.square().mean((0, 3))[..., None]
    weight /= weight.mean()
    covariance, sensitivity = (item.flatten(0, 2).T.cov() for item in ((values - mean) * weight.sqrt(), map_gradients))
    return mean, weight, covariance, sensitivity


def _fit_mixing_matrix(covariance: Tensor, sensitivity: Tensor) -> Tensor:
    values, axes = torch.linalg.eigh(sensitivity)
    # A random rotation gives all channels about the same variance, as they will share one scale in 8 bits.
    matrix = axes * values.clamp(min=0).sqrt() @ torch.linalg.qr(torch.randn_like(axes)).Q
    return matrix / (matrix.T @ covariance @ matrix).diagonal().mean().sqrt()
