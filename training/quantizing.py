"""Networks in 8 bits, which run two to three times as fast on a processor with VNNI."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxruntime import quantization

WEIGHT_STEPS = 64
"""From 0 to the largest weight of each output channel."""


def quantize(path: Path, examples: Iterable[NDArray[Any]]) -> None:
    """Turn an exported network's convolutions and sums to 8 bits, over the ranges that these inputs give them.

    Weights get 7 bits, as a processor without VNNI adds pairs of products in 16.
    """
    batches = ({"x": np.ascontiguousarray(example[None], np.float32)} for example in examples)

    class Examples(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Any] | None:
            return next(batches, None)

    quantization.quantize_static(
        path,
        path,
        Examples(),
        quantization.QuantFormat.QOperator,
        ["Conv", "Relu", "Add", "Resize"],
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
