"""Graph rewrites that let the student run in 8 bits with little loss."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .gptq import round_weights
from .student import Block, PRelu, Student

_OUTLIER_FRACTION = 1e-4  # of a channel's values, which don't count in its range


class _FoldedPRelu(nn.Conv2d):
    """A PReLU, for which ONNX Runtime has no kernel in 8 bits, as `x + relu((slope - 1) * x)`."""

    def __init__(self, slopes: Tensor) -> None:
        super().__init__(len(slopes), len(slopes), 1, groups=len(slopes), bias=False)
        self.weight.data = (slopes - 1)[:, None, None, None]

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x).relu()


@torch.no_grad()
def prepare_for_quantization(student: Student, x: Tensor) -> None:
    """Equalize channel ranges, round the weights and replace the PReLUs, using the input batch `x`."""
    for block in student.eval().values():
        assert isinstance(block, Block)
        layers: list[Any] = [*block.stem, *block.units, block.out]
        layer_input = x
        for (before, after), prelu in zip(pairwise(layers[::2]), layers[1::2], strict=True):
            _equalize_ranges(before, prelu, after, layer_input)
            if before.groups == 1:
                round_weights(before, layer_input)
            layer_input = prelu(before(layer_input))
        round_weights(block.out, layer_input)
        x = block(x)
        for part in block.stem, block.units:
            for index in range(1, len(part), 2):
                part[index] = _FoldedPRelu(part[index].get_parameter("weight"))


def _equalize_ranges(before: nn.Conv2d, prelu: PRelu, after: nn.Conv2d, x: Tensor) -> None:
    """Give all channels one range. A PReLU is positively homogeneous, so the next layer can undo the scaling."""
    values = before(x).movedim(1, 0).flatten(1).abs()
    ranges = values.topk(1 + int(_OUTLIER_FRACTION * values.shape[1])).values[:, -1]
    # With its input negated, a slope beyond ±1 becomes its inverse.
    slopes, is_steep = prelu.weight, prelu.weight.abs() > 1
    _scale_outputs(before, torch.where(is_steep, -1, 1) / ranges)
    _scale_inputs(after, torch.where(is_steep, -slopes, 1) * ranges)
    slopes.copy_(torch.where(is_steep, 1 / slopes, slopes))


def _scale_outputs(convolution: nn.Conv2d, factors: Tensor) -> None:
    assert convolution.bias is not None
    convolution.weight.mul_(factors[:, None, None, None])
    convolution.bias.mul_(factors)


def _scale_inputs(convolution: nn.Conv2d, factors: Tensor) -> None:
    convolution.weight.mul_(factors[:, None, None] if convolution.groups == 1 else factors[:, None, None, None])
