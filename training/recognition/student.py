"""The student network: a chain of blocks, each of which reproduces one of the teacher's feature maps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .teacher import CHANNELS

BLOCK_INPUTS = dict(zip(CHANNELS, ["input", *CHANNELS], strict=False))
"""The name of each block's input."""

_STEM, _LAST_EXPANSION = 64, 768
_HIDDEN_CHANNELS = {"fine": 128, "middle": 256, "coarse": 256, "coarse0": 512, "last": 128}


class Pointwise(nn.Conv2d):
    """A 1×1 convolution. PyTorch trains it faster as a matrix product."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        return functional.linear(x.permute(0, 2, 3, 1), self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


class PRelu(nn.PReLU):
    noise = 0.0
    """In training, the deviation of the noise that it adds, as a fraction of each channel's RMS."""

    def forward(self, x: Tensor) -> Tensor:
        y = _PRelu.apply(x, self.weight.to(x.dtype))
        if not (self.training and self.noise):
            return y
        sizes = x[:2].float().square().mean((0, 2, 3))[:, None, None].sqrt()
        return y + (self.noise * sizes).to(x.dtype) * torch.randn_like(x[:1])


class _PRelu(torch.autograd.Function):
    """PyTorch's own gradient is several times slower on a CPU."""

    @staticmethod
    def forward(context: Any, x: Tensor, slopes: Tensor) -> Tensor:
        context.save_for_backward(x, slopes)
        return functional.prelu(x, slopes)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        x, slopes = context.saved_tensors
        above = torch.ops.aten.threshold_backward(gradient, x, 0)
        below = gradient - above
        return above.addcmul_(below, slopes[:, None, None]), below.mul_(x).sum((0, 2, 3))


class Block(nn.Module):
    """The channels of `units` don't mix, so any of them can be pruned."""

    def __init__(
        self, stem: Sequence[nn.Conv2d], units: Sequence[nn.Conv2d], out_channels: int, is_residual: bool
    ) -> None:
        super().__init__()
        self.stem, self.units = _add_activations(stem), _add_activations(units)
        self.out = Pointwise(units[-1].out_channels, out_channels)
        self._is_residual = is_residual

    def set_noise(self, noise: float) -> None:
        for layer in self.modules():
            if isinstance(layer, PRelu):
                layer.noise = noise

    def compute_hidden(self, x: Tensor) -> Tensor:
        return self.units(self.stem(x))

    def forward(self, x: Tensor) -> Tensor:
        change = self.out(self.compute_hidden(x))
        return x + change if self._is_residual else change


def _add_activations(convolutions: Sequence[nn.Conv2d]) -> nn.Sequential:
    for convolution in convolutions:
        nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(*(layer for item in convolutions for layer in (item, PRelu(item.out_channels, 0.1))))


def create_block(name: str, width_multiplier: float = 1) -> Block:
    """Create a pointwise, depthwise and pointwise block. A stage's first block has stride 2."""
    hidden, out_channels = (
        round(width_multiplier * (_HIDDEN_CHANNELS.get(name) or _HIDDEN_CHANNELS[name[:-1]])),
        CHANNELS[name],
    )
    in_channels, is_first = CHANNELS.get(BLOCK_INPUTS[name], _STEM), name.endswith("0")
    if name == "last":
        return Block(
            [Pointwise(in_channels, _LAST_EXPANSION)], [Pointwise(_LAST_EXPANSION, hidden)], out_channels, False
        )
    stem = (
        [nn.Conv2d(3, _STEM // 2, 3, 2, 1), nn.Conv2d(_STEM // 2, _STEM, 3, 1, 1)]
        if BLOCK_INPUTS[name] == "input"
        else []
    )
    depthwise = nn.Conv2d(hidden, hidden, 3, 2 if is_first else 1, 1, groups=hidden)
    return Block(stem, [Pointwise(in_channels, hidden), depthwise], out_channels, not is_first)


class Student(nn.ModuleDict):
    def __init__(self) -> None:
        super().__init__({name: create_block(name) for name in CHANNELS})

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Each block's output, (N, C, H, W)."""
        outputs = {}
        for name, block in self.items():
            outputs[name] = x = block(x)
        return outputs
