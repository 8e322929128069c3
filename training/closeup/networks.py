"""The face attribute network and the eye network, with their losses."""

import torch
from torch import Tensor, nn

from facewarp.localization.attributes import ATTRIBUTE_NAMES, FACE_CROP
from facewarp.localization.eyes import EYE_CROP

from ..layers import Merge, Residual, compute_masked_cross_entropy, make_conv_block

_POINT_COUNT = 9
_MOUTH = torch.tensor([0, 0.8])
_HIDDEN_ERROR = 0.2


class AttributeNetwork(nn.Module):
    OUTPUTS = ("points", "pose", "states", "maps")

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(make_conv_block(3, 32, 4, 6), make_conv_block(32, 24))
        self.middle = nn.Sequential(make_conv_block(24, 48, 2), Residual(48))
        self.coarse = nn.Sequential(make_conv_block(48, 80, 2), Residual(80))
        cells = FACE_CROP.width * FACE_CROP.height // 16**2
        self.embedding = nn.Sequential(
            make_conv_block(80, 20, side=1),
            nn.Flatten(),
            nn.Linear(20 * cells, 128),
            nn.BatchNorm1d(128),
            nn.ReLU(True),
        )
        self.regression_head, self.context = (
            nn.Linear(128, 2 * _POINT_COUNT + 2 + len(ATTRIBUTE_NAMES)),
            nn.Linear(128, 8 * cells),
        )
        self.merges = nn.ModuleList([Merge(88, 48, 32), Merge(32, 24, 16)])
        self.maps = nn.Conv2d(16, 2, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        fine = self.fine(x)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        embedding = self.embedding(coarse)
        points, pose, states = self.regression_head(embedding).split([2 * _POINT_COUNT, 2, len(ATTRIBUTE_NAMES)], dim=1)
        context = self.context(embedding).reshape(-1, 8, FACE_CROP.height // 16, FACE_CROP.width // 16)
        maps = self.maps(self.merges[1](self.merges[0](torch.cat([coarse, context], dim=1), middle), fine))
        return 0.2 * points.reshape(-1, _POINT_COUNT, 2) + _MOUTH, 20 * pose, states, maps

    def compute_losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        points, pose, states, maps = self(batch["input"])
        errors = (points - batch["points"]).norm(dim=2) * batch["precision"][:, None]
        visibility, extent = compute_masked_cross_entropy(maps, batch["maps"]).mean((0, 2, 3))
        return {
            "chin": 2 * errors[:, 0].mean(),
            "lips": 2 * errors[:, 1:].mean(),
            "pose": 0.025 * ((pose - batch["pose"]).abs().mean(1) * batch["precision"]).mean(),
            "visibility": 4 * visibility,
            "extent": extent,
            **dict(zip(ATTRIBUTE_NAMES, compute_masked_cross_entropy(states, batch["states"]).mean(0), strict=True)),
        }


class EyeNetwork(nn.Module):
    OUTPUTS = ("points", "expected_error", "shut")

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(make_conv_block(1, 16, 2, 4), make_conv_block(16, 32, 2), make_conv_block(32, 32)),
            *(make_conv_block(32, 48, 2), Residual(48), make_conv_block(48, 24, side=1), nn.Flatten()),
            *(nn.Linear(24 * EYE_CROP.width * EYE_CROP.height // 8**2, 96), nn.BatchNorm1d(96), nn.ReLU(True)),
            nn.Linear(96, 2 * _POINT_COUNT + 2),
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        y = self.layers(x)
        return 0.05 * y[:, 2:].reshape(-1, _POINT_COUNT, 2), 0.05 * y[:, 0], y[:, 1]

    def compute_losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        points, expected_error, shut = self(batch["input"])
        is_labeled, is_hidden = batch["points"][:, 0, 0].isfinite(), batch["hidden"] > 0
        offsets = points[is_labeled] - batch["points"][is_labeled]
        errors, center_error = offsets.norm(dim=2), offsets[:, [1, 5]].mean(1).norm(dim=1)
        actual = torch.zeros_like(expected_error).masked_scatter(is_labeled, center_error.detach())
        actual[is_hidden] = _HIDDEN_ERROR
        is_visible = ~is_hidden[is_labeled]
        return {
            "pupil": 10 * errors[is_visible, 0].mean(),
            "center": 10 * center_error.mean(),
            "lids": 10 * errors[is_visible, 1:].mean(),
            "expected_error": 30 * (expected_error - actual).square().mean(),
            "shut": compute_masked_cross_entropy(shut, batch["shut"]).mean(),
        }
