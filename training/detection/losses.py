"""Joint training of both networks: the refinement network sees the detector's candidates on the same batch."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from facewarp.localization import detector_layout as layout

from ..layers import compute_masked_cross_entropy
from .annotations import MIN_POSITIVE_SCORE
from .networks import FEATURE_CHANNELS, Detector, Refiner
from .photometry import augment_photometry
from .synthesis import CANVAS_SIDE
from .teacher import TEACHER_CHANNELS, DenseTeacher

type Batch = Mapping[str, Tensor]

_CROPS_PER_CLASS = 4  # of faces, and of background, from each canvas
_MAX_ROLL, _MIN_WRONG_ROLL = 0.87, 1.2  # radians from a quarter turn; the loss ignores its logit in between


class DetectionModel(nn.Module):
    """Both networks, and the 1×1 adapters from the detector's features to the teacher's, which are not exported."""

    def __init__(self) -> None:
        super().__init__()
        self.detector, self.refiner = Detector(), Refiner()
        self.adapters = nn.ModuleList(nn.Conv2d(channels, TEACHER_CHANNELS + 1, 1) for channels in FEATURE_CHANNELS)


class DetectionLoss:
    """Computes the loss terms of a batch from `synthesis.CanvasSynthesizer`. Points are complex: x + iy."""

    def __init__(self, model: DetectionModel, teacher: DenseTeacher, device: torch.device) -> None:
        self._model, self._teacher, self._device = model, teacher, device
        centers, strides, size_ranges = [], [], []
        for stride, size_range in zip(layout.STRIDES, layout.SIZE_RANGES, strict=True):
            axis = (torch.arange(CANVAS_SIDE // stride) + 0.5) * stride - 0.5
            centers.append((axis + 1j * axis[:, None]).flatten())
            strides += [float(stride)] * len(axis) ** 2
            size_ranges += [size_range] * len(axis) ** 2
        self._centers, self._strides = torch.cat(centers).to(device), torch.tensor(strides, device=device)
        self._min_sizes, self._max_sizes = torch.tensor(size_ranges, device=device).T[..., None]
        self._down_weights = torch.tensor(layout.DOWN_WEIGHTS, dtype=torch.complex64, device=device)
        self._quarter_turns = torch.tensor([1, 1j, -1, -1j], device=device)
        self._tone_curve = torch.tensor(layout.TONE_CURVE, device=device).float()

    def __call__(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Return the weighted terms by name, the detector's inputs, and the refinement network's inputs."""
        # A constant count keeps the shapes constant. It is rare that fewer canvases are upright.
        upright_indices = batch["is_upright"].int().argsort(descending=True)[: (len(batch["image"]) + 1) // 2]
        batch = {name: value.to(self._device, non_blocking=True) for name, value in batch.items()}
        batch |= {"points": torch.view_as_complex(batch["points"]), "size": batch["size_wh"].amax(-1).clamp(min=1)}
        batch["axis"] = (batch["points"] * self._down_weights).sum(-1) / 1j
        clean_images = batch["image"].float()
        images = augment_photometry(clean_images)
        detector_inputs = self._tone_curve[images.int()]
        with self._autocast():
            features = self._model.detector.extract_features(detector_inputs)
            cells = torch.cat([cell.flatten(1, 2) for cell in self._model.detector.predict_cells(features)], 1).float()
            upright_features = [feature[upright_indices] for feature in features]
            distillation_terms = self._compute_distillation_terms(upright_features, clean_images[upright_indices])
        logits, rolls = cells[..., layout.CELL_LOGITS], cells[..., layout.CELL_ROLLS] / layout.REGRESSION_GAIN
        log_sizes = cells[..., layout.CELL_LOG_SIZE] / layout.REGRESSION_GAIN
        sizes = layout.ANCHOR_SIZE * self._strides * log_sizes.clamp(-2, 2).exp()
        centers = self._centers + self._strides * torch.complex(*cells[..., layout.CELL_OFFSET].unbind(-1))

        weights, is_background, label_indices = self._assign_cells(batch)
        face_count = weights.sum().clamp(min=1)
        target_sizes = _gather(batch["size"], label_indices)
        target_rolls = _gather((batch["axis"][..., None] / self._quarter_turns).angle(), label_indices)
        is_right_turn = target_rolls.abs() < _MAX_ROLL
        turn_weights = weights[..., None] * is_right_turn
        negative_weights = is_background[..., None] + weights[..., None] * (target_rolls.abs() > _MIN_WRONG_ROLL)
        positive_loss = 3 * turn_weights * functional.softplus(-logits) * torch.sigmoid(-logits)
        negative_loss = negative_weights * functional.softplus(logits) * torch.sigmoid(logits)
        center_errors = _compute_l1(centers - _gather(batch["points"][..., 0], label_indices)) / target_sizes
        terms = {
            "classification": (positive_loss + negative_loss).sum() / face_count,
            "center": 4 * (weights * center_errors).sum() / face_count,
            "roll": 1.5 * (turn_weights * (rolls - target_rolls).abs()).sum() / face_count,
            "size": 1.5 * (weights * (sizes / target_sizes).log().abs()).sum() / face_count,
        }

        with torch.no_grad():
            # Faces are drawn in proportion to their weights, and background cells favor the detector's mistakes.
            # Both favor large candidates: the product crops the full image, which is sharper than a pyramid level.
            gumbel = -torch.empty_like(weights).exponential_().log()
            size_keys = 1.5 * sizes.clamp(max=56).log() - 2 * (sizes < 20)
            face_keys = weights.clamp(min=1e-20).log() + size_keys + gumbel
            background_keys = torch.where(is_background, logits.amax(-1) + 0.4 * size_keys + 0.5 * gumbel, -1e9)
            indices = torch.cat([keys.topk(_CROPS_PER_CLASS).indices for keys in (face_keys, background_keys)], 1)
            turns = _gather(logits + (turn_weights > 0), indices).argmax(-1)
            angles = turns * math.pi / 2 + _gather(rolls, indices).gather(-1, turns[..., None])[..., 0]
            centers, axes = _jitter_crop_frames(_gather(centers, indices), _gather(sizes, indices), angles)
            crops = _extract_crops(images, centers, axes)
        with self._autocast():
            outputs = self._model.refiner(crops).unflatten(0, indices.shape)
        terms |= distillation_terms | self._compute_refiner_terms(outputs, centers, axes, batch)
        return terms, detector_inputs, crops

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._device.type == "cuda")

    @torch.no_grad()
    def _assign_cells(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return each cell's weight as a positive, whether it is background, and the index of its label."""
        sizes, scores, centers = batch["size"][:, None], batch["score"][:, None], batch["points"][:, None, :, 0]
        distances = (self._centers[:, None] - centers).abs()
        min_radius = 0.75 * self._strides[:, None]
        is_in_range = (sizes >= self._min_sizes) & (sizes <= self._max_sizes)
        matches = (distances < torch.maximum(0.2 * sizes, min_radius)) & is_in_range & (scores >= MIN_POSITIVE_SCORE)
        # A part of a face is background for the strides whose faces are much smaller.
        is_near = (distances < torch.maximum(0.45 * sizes, min_radius)) & (sizes < 1.8 * self._max_sizes)
        label_indices = torch.where(matches, distances / sizes, torch.inf).argmin(-1)
        # Each face has a total weight of 1, whatever its number of cells.
        weights = matches.any(-1) / matches.sum(1).gather(1, label_indices).clamp(min=1)
        return weights, ~(is_near & (scores > 0)).any(-1), label_indices

    def _compute_distillation_terms(self, features: list[Tensor], images: Tensor) -> dict[str, Tensor]:
        """Regress the teacher's maps on upright canvases: it knows no other faces."""
        feature_losses, score_losses = [], []
        for adapter, feature, (target, scores) in zip(
            self._model.adapters, features, self._teacher(images), strict=True
        ):
            predictions, target = adapter(feature).float(), target.float()
            weights = 0.1 + functional.max_pool2d(scores, 3, 1, 1)
            target = target - target.mean((0, 2, 3), keepdim=True)
            target /= target.square().mean().sqrt()
            errors = (predictions[:, 1:] - target).square().mean(1, keepdim=True)
            feature_losses.append((weights * errors).sum() / weights.sum())
            errors = (torch.sigmoid(predictions[:, :1] - 3) - scores).square()
            score_losses.append(20 * (weights * errors).sum() / weights.sum())
        return {
            "teacher_features": 0.3 * torch.stack(feature_losses).mean(),
            "teacher_scores": 0.3 * torch.stack(score_losses).mean(),
        }

    def _compute_refiner_terms(self, outputs: Tensor, centers: Tensor, axes: Tensor, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            label_sizes, scores = batch["size"][:, None], batch["score"][:, None]
            distances = (centers[..., None] - batch["points"][:, None, :, 0]).abs() / label_sizes
            log_ratios = (axes.abs()[..., None] * 2 / layout.CROP_SPAN / label_sizes).log().abs()
            angles = (batch["axis"][:, None] / axes[..., None]).angle().abs()
            matches = (distances < 0.35) & (log_ratios < 0.5) & (angles < 0.9) & (scores >= MIN_POSITIVE_SCORE)
            is_ambiguous = (distances < 0.6) & (log_ratios < 0.9) & (scores > 0)
            is_ambiguous &= (angles < 1.3) | (scores < MIN_POSITIVE_SCORE)
            is_face, is_background = matches.any(-1), ~is_ambiguous.any(-1)
            label_indices = torch.where(matches, distances, torch.inf).argmin(-1)
            labels = {
                name: _gather(batch[name], label_indices)
                for name in ("points", "size_wh", "landmark_weight", "yaw", "visibility")
            }
            target_points = (labels["points"] - centers[..., None]) / axes[..., None]
            target_log_sizes = (labels["size_wh"].clamp(min=1) / axes.abs()[..., None]).log()

        def average_over_faces(values: Tensor) -> Tensor:
            return torch.where(is_face, values, 0).sum() / is_face.sum().clamp(min=1)

        logits, coordinates = outputs[..., layout.LOGIT_COLUMN], outputs[..., layout.POINT_COLUMNS]
        point_errors = _compute_l1(torch.complex(coordinates[..., ::2], coordinates[..., 1::2]) - target_points)
        size_errors = (outputs[..., layout.LOG_SIZE_COLUMNS] - target_log_sizes).abs().mean(-1)
        yaw_errors = labels["yaw"].isfinite() * (outputs[..., layout.YAW_COLUMN] - labels["yaw"].nan_to_num() / 90)
        visibility_losses = compute_masked_cross_entropy(outputs[..., layout.VISIBILITY_COLUMNS], labels["visibility"])
        class_losses = is_face * functional.softplus(-logits) + is_background * functional.softplus(logits)
        return {
            "refiner_classification": 5 * class_losses.mean(),
            "refiner_landmarks": 8 * average_over_faces(labels["landmark_weight"] * point_errors[..., 1:].mean(-1)),
            "refiner_box": average_over_faces(point_errors[..., 0] + size_errors),
            "refiner_yaw": average_over_faces(yaw_errors.abs()),
            "refiner_visibility": average_over_faces(visibility_losses.mean(-1)),
        }


def _jitter_crop_frames(centers: Tensor, sizes: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    """Return each crop's center, and the vector from there to the middle of its right edge."""
    axes = torch.polar(sizes * layout.CROP_SPAN / 2, angles) * (0.1 * torch.randn_like(centers)).exp()
    return centers + 0.05 * sizes * torch.randn_like(centers), axes


def _gather(values: Tensor, indices: Tensor) -> Tensor:
    """Index axis 1 of `values` by the (N, K) `indices`."""
    return values[torch.arange(len(values), device=values.device)[:, None], indices]


def _compute_l1(differences: Tensor) -> Tensor:
    return differences.real.abs() + differences.imag.abs()


def _extract_crops(images: Tensor, centers: Tensor, axes: Tensor) -> Tensor:
    """Sample (N × K, side, side, 3) crops as the product does: 2×2 samples a pixel for a reduction of over 2."""
    side = layout.CROP_SIDE
    steps = (torch.arange(side, device=images.device) + 0.5) * 2 / side - 1
    grid = centers[..., None, None] + axes[..., None, None] * (steps + 1j * steps[:, None])
    spreads = torch.where(axes.abs() > side, axes / (2 * side), 0)[..., None, None]
    crops = [
        functional.grid_sample(
            images.permute(0, 3, 1, 2),
            (torch.view_as_real((grid + corner * spreads).flatten(1, 2)) + 0.5) * 2 / CANVAS_SIDE - 1,
            padding_mode="border",
            align_corners=False,
        )
        for corner in (1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j)
    ]
    return torch.stack(crops).mean(0).permute(0, 2, 3, 1).reshape(-1, side, side, 3)
