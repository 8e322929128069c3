"""Random image operations on a batch of shape (N, 3, H, W), with floats from 0 to 255."""

import torch
from torch import Tensor
from torch.nn import functional

from facewarp._typing import ImageArray
from facewarp.recognition.preprocessing import ALIGNED_SIDE, ARCFACE_LANDMARKS

CENTER = complex(ARCFACE_LANDMARKS.mean())

_PIXELS = torch.arange(ALIGNED_SIDE, dtype=torch.float32)
_GRID = _PIXELS + 1j * _PIXELS[:, None]


def to_tensor(crops: ImageArray) -> Tensor:
    """Return an (N, 3, H, W) view of uint8 crops."""
    return torch.from_numpy(crops).permute(0, 3, 1, 2)


def uniform(count: int, low: float = 0, high: float = 1) -> Tensor:
    """Sample one value per image, shaped to broadcast over the batch."""
    return low + (high - low) * torch.rand(count, 1, 1, 1)


def normal(count: int, deviation: float) -> Tensor:
    return deviation * torch.randn(count, 1, 1, 1)


def sample_rows(count: int, fraction: float) -> Tensor:
    """Sample `fraction` of the rows of a batch, with stochastic rounding."""
    return torch.randperm(count)[: int(fraction * count + float(torch.rand(())))]


def sample_nearby_rows(rows: Tensor, count: int, fraction: float) -> Tensor:
    """For each of `rows`, sample a row below `count` that is at most `fraction * count` away."""
    positions = (rows + fraction * count * (2 * torch.rand(rows.shape) - 1)).abs()
    return (count - 1 - (count - 1 - positions).abs()).round().long()


def sample_smooth_noise(count: int, frequency: int, channels: int = 1) -> Tensor:
    """Sample unit-variance noise with `frequency` basis functions per axis."""
    basis = (-(((_PIXELS[:, None] + 0.5) * frequency / ALIGNED_SIDE - 0.5 - _PIXELS[:frequency]) ** 2)).exp()
    basis = functional.normalize(basis)
    return basis @ torch.randn(count, channels, frequency, frequency) @ basis.T


def blur_batch(crops: Tensor, deviation: float) -> Tensor:
    matrix = (-0.5 * ((_PIXELS - _PIXELS[:, None]) / deviation) ** 2).softmax(-1)
    return matrix @ crops @ matrix.T


def sample_jittered_grid(count: int, deviation: Tensor) -> Tensor:
    """Return pixel positions of shape (N, 1, H, W), for a landmark error of about `deviation` pixels."""
    shift, change = (deviation * torch.view_as_complex(torch.randn(count, 1, 1, 1, 2)) for _ in range(2))
    return CENTER + shift + (_GRID - CENTER) * (1 + 0.022 * change)


def sample_bicubic(images: Tensor, positions: Tensor) -> Tensor:
    """Sample square images at complex `positions` of shape (N, 1, H, W), replicating the border."""
    grid = torch.view_as_real(positions[:, 0]) * (2 / (images.shape[-1] - 1)) - 1
    return functional.grid_sample(images, grid, "bicubic", "border", align_corners=True)
