"""The detector and the refinement network. `layout` describes their inputs and outputs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from facewarp.localization.detector_layout import CELL_LOGITS, CELL_OFFSET, CROP_SIDE, VISIBILITY_COLUMNS

from ..layers import Residual, make_conv_block

FEATURE_CHANNELS = (32, 64, 96)
_INPUT_SCALE, _INPUT_OFFSET = 64, 2.5


class Detector(nn.Module):
    """A feature pyramid of plain 3×3 convolutions, which a CPU runs at a far higher rate than depthwise ones."""

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse = FEATURE_CHANNELS
        self.stem = make_conv_block(3, fine, 4, 4)
        self.stages = nn.ModuleList(
            [
                nn.Sequential(make_conv_block(fine, fine, 2), Residual(fine)),
                nn.Sequential(make_conv_block(fine, middle, 2), Residual(middle)),
                nn.Sequential(make_conv_block(middle, coarse, 2), Residual(coarse), Residual(coarse)),
            ]
        )
        self.laterals = nn.ModuleList([make_conv_block(middle, fine, 1, 1), make_conv_block(coarse, middle, 1, 1)])
        self.necks = nn.ModuleList([make_conv_block(fine, fine), make_conv_block(middle, middle)])
        heads = [nn.Conv2d(channels, CELL_OFFSET.stop, 1) for channels in FEATURE_CHANNELS]
        for head in heads:
            nn.init.normal_(head.weight, 0, 0.01)
            head.bias = nn.Parameter(-4.5 * (torch.arange(CELL_OFFSET.stop) < CELL_LOGITS.stop))
        self.heads = nn.ModuleList(heads)
        self._normalizes_input = True

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return one (N, C, H / stride, W / stride) map for each stride."""
        x = images.permute(0, 3, 1, 2)
        x = self.stem(x / _INPUT_SCALE - _INPUT_OFFSET if self._normalizes_input else x)
        features = [x := stage(x) for stage in self.stages]
        for level in 1, 0:
            upsampled = functional.interpolate(self.laterals[level](features[level + 1]), scale_factor=2)
            features[level] = self.necks[level](features[level] + upsampled)
        return features

    def predict_cells(self, features: list[Tensor]) -> list[Tensor]:
        """Apply the heads to the result of `extract_features`."""
        return [head(feature).permute(0, 2, 3, 1) for head, feature in zip(self.heads, features, strict=True)]

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the cells of each stride."""
        return self.predict_cells(self.extract_features(images))

    @torch.no_grad()
    def fold_input_normalization(self) -> None:
        """Move the input's scale and offset into the stem, so that the exported network reads bytes directly."""
        weight = self.stem.get_parameter("0.weight")
        self.stem.get_buffer("1.running_mean").add_(_INPUT_OFFSET * weight.sum((1, 2, 3)))
        weight /= _INPUT_SCALE
        self._normalizes_input = False


class Refiner(nn.Module):
    """Scores one candidate, and regresses its box, landmarks, yaw and visibility."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            make_conv_block(3, 32, 4, 6),
            make_conv_block(32, 32),
            make_conv_block(32, 64, 2),
            Residual(64),
            make_conv_block(64, 96, 2),
            Residual(96),
            nn.Conv2d(96, 160, CROP_SIDE // 16, bias=False),
            nn.BatchNorm2d(160),
            nn.ReLU(True),
        )
        self.head = nn.Linear(160, VISIBILITY_COLUMNS.stop)
        nn.init.normal_(self.head.weight, 0, 0.01)

    def forward(self, crops: Tensor) -> Tensor:
        """Return one row for each crop. Each crop is standardized, so its exposure has no effect."""
        levels = (crops + 2).sqrt()
        levels = functional.layer_norm(levels, (CROP_SIDE, CROP_SIDE, 3), eps=0.05)
        features = self.body(levels.permute(0, 3, 1, 2)).flatten(1)
        with torch.autocast(crops.device.type, enabled=False):  # bfloat16 is too coarse for landmarks
            return self.head(features.float())
