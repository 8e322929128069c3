"""Photometric augmentation of a whole batch, on its device."""

import torch
from torch import Tensor
from torch.nn import functional


@torch.no_grad()
def augment_photometry(images: Tensor) -> Tensor:
    """Randomize the lighting, color, exposure and noise of (N, H, W, 3) RGB images from 0 to 255."""

    def sample_uniform(channel_count: int = 1) -> Tensor:
        return torch.rand(len(images), channel_count, 1, 1, device=images.device)

    def sample_factor(spread: float, channel_count: int = 1) -> Tensor:
        return torch.exp(spread * (2 * sample_uniform(channel_count) - 1) * sample_uniform() ** 2)

    log_shading = (0.8 - 2 * torch.rand(len(images), 1, 7, 7, device=images.device)) * (sample_uniform() < 0.2)
    shading = functional.interpolate(log_shading.exp() / 255, images.shape[1:3], mode="bilinear")
    x = images.permute(0, 3, 1, 2).contiguous().mul_(shading)
    gray = x.mean(1, keepdim=True)
    is_color = sample_uniform() > 0.15
    x.lerp_(gray, 1 - is_color * sample_factor(0.7)).mul_(sample_factor(0.5, 3) ** is_color)
    x.clamp_(1e-4, 1).log_().mul_(sample_factor(0.8)).exp_().mul_(sample_factor(2).clamp(max=1.6))
    x.lerp_(sample_uniform(), 0.6 * sample_uniform() * (sample_uniform() < 0.1))  # haze
    x.add_(0.04 * sample_uniform() ** 4 * torch.randn_like(gray))
    return x.mul_(255).round_().clamp_(0, 255).permute(0, 2, 3, 1).contiguous()
