"""YuNet's feature pyramid and dense scores, computed in PyTorch from its ONNX file, as distillation targets."""

from pathlib import Path

import onnx
import torch
from torch import Tensor
from torch.nn import functional

from facewarp.localization.detector_layout import STRIDES

TEACHER_CHANNELS = 64


class DenseTeacher:
    """Interprets the few operators of YuNet's graph, on any device and for any batch size."""

    def __init__(self, model_path: Path, device: torch.device) -> None:
        graph = onnx.load(model_path).graph
        self._input_name = graph.input[0].name
        self._weights = {
            tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor), device=device) for tensor in graph.initializer
        }
        self._producers = {node.output[0]: node for node in graph.node}

    @torch.no_grad()
    def __call__(self, images: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For (N, H, W, 3) RGB from 0 to 255, return each stride's features and its (N, 1, h, w) face scores."""
        values = {self._input_name: images.flip(-1).permute(0, 3, 1, 2), **self._weights}
        results = []
        for stride in STRIDES:
            class_name = self._find_convolution(f"cls_{stride}")
            feature_name = self._producers[self._producers[class_name].input[0]].input[0]
            class_logits = self._evaluate(class_name, values).float()
            object_logits = self._evaluate(self._find_convolution(f"obj_{stride}"), values).float()
            results.append((values[feature_name], (class_logits.sigmoid() * object_logits.sigmoid()).sqrt()))
        return results

    def _find_convolution(self, name: str) -> str:
        while self._producers[name].op_type != "Conv":
            name = self._producers[name].input[0]
        return name

    def _evaluate(self, name: str, values: dict[str, Tensor]) -> Tensor:
        if name not in values:
            node = self._producers[name]
            x = self._evaluate(node.input[0], values)
            attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
            match node.op_type:
                case "Conv":
                    weight, bias = values[node.input[1]], values[node.input[2]]
                    stride, padding = attributes["strides"], attributes["pads"][:2]
                    values[name] = functional.conv2d(x, weight, bias, stride, padding, groups=attributes["group"])
                case "Relu":
                    values[name] = x.relu_()  # no other node reads its input
                case "MaxPool":
                    values[name] = functional.max_pool2d(x, attributes["kernel_shape"])
                case "Resize":
                    values[name] = functional.interpolate(x, scale_factor=2)
                case "Add":
                    values[name] = x + self._evaluate(node.input[1], values)
                case other:
                    raise ValueError(f"the teacher has an unsupported operator: {other}")
        return values[name]
