"""The building blocks that several networks share."""

from torch import Tensor, nn
from torch.nn import functional


def make_conv_block(inputs: int, outputs: int, stride: int = 1, side: int = 3) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, side, stride, (side - stride + 1) // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU(True))


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *make_conv_block(channels, channels), *list(make_conv_block(channels, channels))[:2]
        )

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x + self.layers(x))


class Merge(nn.Module):
    """A step of a decoder: a coarse map is enlarged, and a fine one of twice its size is added."""

    def __init__(self, coarse: int, fine: int, outputs: int) -> None:
        super().__init__()
        self.coarse, self.fine = nn.Conv2d(coarse, outputs, 1), nn.Conv2d(fine, outputs, 1, bias=False)
        self.mix = make_conv_block(outputs, outputs)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.mix(functional.relu(functional.interpolate(self.coarse(coarse), scale_factor=2) + self.fine(fine)))


def compute_masked_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """For each element; 0 where the target is NaN."""
    known = targets.isfinite().float()
    return functional.binary_cross_entropy_with_logits(logits, targets.nan_to_num(), known, reduction="none")
