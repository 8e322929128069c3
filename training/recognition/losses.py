"""The distillation losses."""

import torch
from torch import Tensor
from torch.nn import functional

from .teacher import Projections, Teacher

# Each loss's weight at the start and at the end of end-to-end training. The feature maps give a dense, low-noise
# signal, so they dominate at first. The embedding, which is the objective, dominates later.
WEIGHTS = {"middle6": (1.0, 0.3), "coarse2": (1.0, 0.6), "last": (0.7, 1.0), "vector": (0.3, 1.0)}


class Losses:
    def __init__(self, teacher: Teacher, projections: Projections) -> None:
        self._teacher, self._last = teacher, projections["last"]
        self._unmixing = torch.linalg.inv(self._last["matrix"])
        self._weights = {name: projection["weight"][..., 0] for name, projection in projections.items()}

    def compute_map_losses(self, outputs: dict[str, Tensor], targets: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weighted squared error of each feature map that has a target."""
        errors = {n: functional.mse_loss(outputs[n], targets[n], reduction="none") for n in outputs if n in targets}
        return {name: (error.mean(1) * self._weights[name]).mean() for name, error in errors.items()}

    def compute_total_losses(
        self, outputs: dict[str, Tensor], targets: dict[str, Tensor], progress: float
    ) -> dict[str, Tensor]:
        """Return the map and embedding losses, weighted for `progress` from 0 to 1."""
        last = outputs["last"].permute(0, 2, 3, 1) @ self._unmixing + self._last["mean"]
        cosines = functional.cosine_similarity(
            self._teacher.embed_feature_map(last.permute(0, 3, 1, 2)), targets["vector"]
        )
        terms = self.compute_map_losses(outputs, targets) | {"vector": 1 - cosines.mean()}
        return {name: (start + (end - start) * progress) * terms[name] for name, (start, end) in WEIGHTS.items()}
