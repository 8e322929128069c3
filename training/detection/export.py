"""Export of both networks as 8-bit ONNX models that take uint8 images."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from facewarp.localization.detector_layout import CROP_SIDE, STRIDES

from ..fitting import export_onnx
from ..quantizing import quantize
from .losses import DetectionModel


def export_networks(model: DetectionModel, images: NDArray[Any], crops: NDArray[Any], output_directory: Path) -> None:
    """Write `detector.onnx` and `refiner.onnx`. `images` and `crops` are inputs that calibrate the 8-bit ranges."""
    model.cpu().detector.fold_input_normalization()
    path = output_directory / "detector.onnx"
    output_names = [f"stride_{stride}" for stride in STRIDES]
    export_onnx(model.detector, (CROP_SIDE, CROP_SIDE, 3), path, output_names, {1: "height", 2: "width"})
    quantize(path, images)
    _remove_input_quantization(path)

    path = output_directory / "refiner.onnx"
    export_onnx(model.refiner, (CROP_SIDE, CROP_SIDE, 3), path)
    quantize(path, crops)


def _remove_input_quantization(path: Path) -> None:
    """Make the input uint8. The calibration images span 0 to 255, so its quantization is the identity."""
    model = onnx.load(path)
    node = next(node for node in model.graph.node if node.op_type == "QuantizeLinear")
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    scale, zero_point = (constants[name] for name in node.input[1:])
    if not np.isclose(scale, 1) or zero_point:
        raise ValueError(f"the input's scale and zero point must be 1 and 0, got {scale} and {zero_point}")
    node.op_type = "Identity"
    del node.input[1:], node.attribute[:], model.graph.value_info[:]
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    onnx.save(model, path)
