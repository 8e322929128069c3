"""The matting network: an ImageNet-pretrained MobileNetV4 encoder and a small U-Net decoder."""

from typing import Any, Self

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..layers import Merge, make_conv_block
from .layout import CROP_SHAPE_HW, POSITION_STRIDE, compute_face_coordinates

ENCODER_NAME = "mobilenetv4_conv_small.e2400_r224_in1k"

# Batch normalization follows each pretrained convolution, so this scale only divides its effective learning rate.
_PRETRAINED_WEIGHT_SCALE = 4
# Positions are encoded by Gaussian radial basis functions at these (x, y), in face units.
_POSITION_CENTERS = torch.cartesian_prod(torch.arange(-3.0, 4), torch.arange(-3.0, 5))


class MatteNetwork(nn.Module):
    """Maps face-aligned (N, H, W, 3) RGB images from 0 to 255 to (N, 1, H, W) logits of alpha.

    The encoder's layers up to stride 4 are frozen. Their gradients would take a third of the training time.
    """

    def __init__(self, encoder_weights: dict[str, Tensor] | None = None) -> None:
        super().__init__()
        encoder: Any = timm.create_model(ENCODER_NAME)
        if encoder_weights:
            encoder.load_state_dict(encoder_weights)
        self.mean, self.deviation = (255 * torch.tensor(encoder.pretrained_cfg[key]) for key in ("mean", "std"))
        self.frozen = nn.ModuleList([nn.Sequential(encoder.conv_stem, encoder.bn1), encoder.blocks[0]])
        self.frozen.requires_grad_(False)
        self.stages = nn.ModuleList(encoder.blocks[1:4])
        for weight in self.stages.parameters():
            if weight.ndim > 1:
                weight.data *= _PRETRAINED_WEIGHT_SCALE
        self.position = nn.Conv2d(len(_POSITION_CENTERS), 96, 1, bias=False)
        self.context = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(128, 128, 1))
        self.mix = make_conv_block(80, 80)
        self.merges = nn.ModuleList([Merge(128, 96, 80), Merge(80, 64, 48), Merge(48, 32, 24)])
        self.coarse_head = nn.Conv2d(48, 1, 1)
        self.expand, self.lateral = nn.Conv2d(24, 4 * 8, 1), nn.Conv2d(32, 8, 1, bias=False)
        self.detail_head = nn.Conv2d(8, 4, 3, padding=1)
        coordinates = compute_face_coordinates(CROP_SHAPE_HW, (0, 0), POSITION_STRIDE)
        self.crop_coordinates = torch.from_numpy(coordinates)[None]

    def train(self, mode: bool = True) -> Self:
        """Set the mode, except in the frozen layers."""
        super().train(mode)
        self.frozen.eval()
        return self

    def forward(self, images: Tensor, coordinates: Tensor | None = None) -> Tensor:
        """`coordinates`, of shape (N, H / 16, W / 16, 2), locate windows of the crop. None means the whole crop."""
        coordinates = self.crop_coordinates if coordinates is None else coordinates
        normalized = (images - self.mean.to(images.device)) / self.deviation.to(images.device)
        stride_2 = self.frozen[0](normalized.permute(0, 3, 1, 2))
        stride_4 = self.frozen[1](stride_2)
        stride_8 = self.stages[0](stride_4)
        stride_16 = self.stages[1](stride_8)
        offsets = coordinates.to(images.device)[..., None, :] - _POSITION_CENTERS.to(images.device)
        stride_16 = stride_16 + self.position(torch.exp(-(offsets * offsets).sum(-1)).permute(0, 3, 1, 2))
        stride_32 = self.stages[2](stride_16)
        x = self.mix(self.merges[0](stride_32 + self.context(stride_32), stride_16))
        x = self.merges[1](x, stride_8)
        coarse = functional.interpolate(self.coarse_head(x), scale_factor=8, mode="bilinear")
        x = functional.pixel_shuffle(self.expand(self.merges[2](x, stride_4)), 2) + self.lateral(stride_2)
        return coarse + functional.pixel_shuffle(self.detail_head(x.relu()), 2)
