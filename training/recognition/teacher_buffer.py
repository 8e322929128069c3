"""A replay buffer of teacher outputs. A teacher pass costs more than a student step, so each output is reused."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from facewarp._typing import ImageArray
from facewarp.imaging.geometry import ComplexPoints
from facewarp.recognition.preprocessing import ALIGNED_SIDE, make_network_input

from .augmentation import augment_crop
from .synthesis import FaceSynthesizer
from .teacher import Projections, Teacher

_AUGMENTED_FRACTION = 0.7
_TEACHER_BATCH_SIZE = 8
_SAMPLING_DECAY = 0.9  # per use, or the student would overfit the earliest examples


class TeacherOutputBuffer:
    """A ring buffer of `capacity` crops, with the teacher's embedding and the feature maps in `projections`.

    If `robust`, the teacher sees the clean crop and the student an augmented one. Otherwise both see the same input.
    """

    def __init__(
        self, faces: FaceSynthesizer, teacher: Teacher, projections: Projections, capacity: int, robust: bool
    ) -> None:
        self._rng, self._faces, self._teacher, self._projections = faces.rng, faces, teacher, projections
        self._crops, self._landmarks = (
            np.empty((capacity, ALIGNED_SIDE, ALIGNED_SIDE, 3), np.uint8),
            np.empty((capacity, 3), complex),
        )
        self._targets: dict[str, Tensor] = {}
        self._weights, self._robust = np.zeros(capacity), robust
        self.count = 0

    @torch.no_grad()
    def extend(self, count: int) -> None:
        """Run the teacher until the total number of examples reaches `count`."""
        while self.count < count:
            crops, landmarks = self._faces.sample(_TEACHER_BATCH_SIZE)
            if not self._robust:
                crops = self._augment_some(crops, landmarks)
            rows = np.arange(self.count, self.count + len(crops)) % len(self._crops)
            outputs = self._teacher(crops)
            targets = {"vector": outputs["vector"]}
            for name, projection in self._projections.items():
                targets[name] = (outputs[name].permute(0, 2, 3, 1) - projection["mean"]) @ projection["matrix"]
            for name, target in targets.items():
                if name not in self._targets:
                    self._targets[name] = torch.empty(len(self._crops), *target.shape[1:], dtype=torch.float16)
                self._targets[name][rows] = target.half()
            self._crops[rows], self._landmarks[rows] = crops, landmarks
            # High-quality faces have a larger embedding norm, and are sampled more often.
            self._weights[rows] = outputs["vector"].norm(dim=1).numpy() ** 3
            self.count += len(crops)

    def fill(self) -> None:
        self.extend(len(self._crops))

    def sample_batch(self, size: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the student's input and its targets. Feature maps have shape (N, C, H, W)."""
        rows = self._rng.choice(len(self._crops), size, p=self._weights / self._weights.sum())
        self._weights[rows] *= _SAMPLING_DECAY
        crops = self._augment_some(self._crops[rows], self._landmarks[rows]) if self._robust else self._crops[rows]
        index = torch.from_numpy(rows)
        targets = {name: item.index_select(0, index).float().movedim(-1, 1) for name, item in self._targets.items()}
        return torch.from_numpy(make_network_input(crops)), targets

    def get_feature_maps(self) -> dict[str, Tensor]:
        """Return the input and the targets of every example, each of shape (N, C, H, W)."""
        outputs = {name: item[: self.count].movedim(-1, 1) for name, item in self._targets.items()}
        return outputs | {"input": torch.from_numpy(make_network_input(self._crops[: self.count]))}

    def _augment_some(self, crops: ImageArray, landmarks: ComplexPoints) -> ImageArray:
        pairs = zip(crops, landmarks, strict=True)
        return np.array(
            [augment_crop(self._rng, *pair) if self._rng.random() < _AUGMENTED_FRACTION else pair[0] for pair in pairs]
        )

    def to_arrays(self) -> dict[str, Any]:
        """Return the crops, their landmarks and the teacher's embeddings."""
        rows = slice(self.count)
        return {
            "crops": self._crops[rows],
            "landmarks": self._landmarks[rows],
            "vectors": self._targets["vector"][rows].numpy(),
        }
