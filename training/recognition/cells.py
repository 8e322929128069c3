"""The last export step: it splits the quantized network's embedding over the cells of its last feature map.

The embedding is a linear function of that map L. With μ the map's mean over unoccluded faces, cell k contributes
W_k (L_k − μ_k). So leaving a cell out replaces its features with the mean face's.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from facewarp._typing import ImageArray
from facewarp.io.models import Network
from facewarp.recognition.preprocessing import make_network_input


def split_embedding(path: Path, crops: ImageArray) -> None:
    """Rewrite the network at `path` to output "vector", (N, D), and its summands "cells", (N, H, W, D).

    `crops` are aligned, unoccluded faces of shape (n_faces, 112, 112, 3).
    """
    model = onnx.load(path)
    graph = model.graph
    arrays = {item.name: numpy_helper.to_array(item) for item in graph.initializer}
    readout = next(node for node in graph.node if node.op_type == "QLinearConv" and node.input[3].startswith("vector."))
    feature_map, map_scale, map_zero_point, weights_name, weight_scales, *_, bias = readout.input
    weights = arrays[weights_name].transpose(2, 3, 1, 0)  # (H, W, C, D)
    scales = arrays[map_scale] * arrays[weight_scales]

    _truncate_graph(graph, feature_map)
    network = Network(model.SerializeToString(), path)
    mean_map = np.mean([network(make_network_input(crop[None]))[0] for crop in crops], 0) - arrays[map_zero_point]
    mean_cells = np.einsum("chw,hwcd->hwd", mean_map, weights)
    # The mean face's embedding is nearly zero. It is spread evenly, so that the sum over the cells is unchanged.
    offsets = scales * ((arrays[bias] + mean_cells.sum((0, 1))) / mean_cells[..., 0].size - mean_cells)

    constants = {
        "cell_weights": weights,
        "cell_scales": scales,
        "cell_offsets": offsets.astype(np.float32),
        "row_axis": np.array([3]),
        "grid_axes": np.array([1, 2]),
    }
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    graph.node.extend(
        [
            helper.make_node("Transpose", [feature_map], ["cell_features"], perm=[0, 2, 3, 1]),
            helper.make_node("Unsqueeze", ["cell_features", "row_axis"], ["cell_rows"]),
            helper.make_node("MatMulInteger", ["cell_rows", "cell_weights", map_zero_point], ["cell_products"]),
            helper.make_node("Squeeze", ["cell_products", "row_axis"], ["cell_integers"]),
            helper.make_node("Cast", ["cell_integers"], ["cell_floats"], to=TensorProto.FLOAT),
            helper.make_node("Mul", ["cell_floats", "cell_scales"], ["cell_values"]),
            helper.make_node("Add", ["cell_values", "cell_offsets"], ["cells"]),
            helper.make_node("ReduceSum", ["cells", "grid_axes"], ["vector"], keepdims=0),
        ]
    )
    del graph.output[:]
    for name, shape in ("vector", offsets.shape[2:]), ("cells", offsets.shape):
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape]))
    onnx.save(model, path)


def _truncate_graph(graph: onnx.GraphProto, output_name: str) -> None:
    """Make a uint8 tensor the only output, and drop the nodes and initializers that it doesn't depend on."""
    used_names = {output_name}
    nodes = []
    for node in reversed(graph.node):
        if used_names.intersection(node.output):
            used_names.update(node.input)
            nodes.append(node)
    output = helper.make_tensor_value_info(output_name, TensorProto.UINT8, None)
    initializers = [item for item in graph.initializer if item.name in used_names]
    graph.CopyFrom(helper.make_graph(nodes[::-1], graph.name, graph.input, [output], initializers))
