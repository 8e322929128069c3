"""Model-labelled faces: YuNet's detections, averaged over scales and flips, less those that show an animal."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from .annotations import LABEL_DTYPE, Labels, transform_labels

type Image = NDArray[Any]

_MIN_SCORE = 0.3
_PROPOSAL_SIDES = (1024, 352)  # the longer side of each whole-image view
_FACE_SIZES = (30, 52, 90)  # the face's size in each close view
_VIEW_SIDES = (96, 128, 160)
_MAX_UPSCALING = 3.5
_ANIMAL_CLASS_COUNT = 398  # ImageNet's first classes
_CLASSIFIER_SIDE = 128


def extract_view(
    image: Image, center: NDArray[np.floating], scale: float, side: int, is_flipped: bool = False
) -> tuple[Image, NDArray[np.floating]]:
    """Return a square view of `image` around `center`, and the (2, 3) matrix from the view to the image."""
    linear = np.diag([-1.0 if is_flipped else 1.0, 1.0]) / scale
    matrix = np.column_stack([linear, center - linear @ np.full(2, (side - 1) / 2)])
    factor = min(4, max(1, round(1 / scale)))  # supersampling
    fine_matrix = matrix @ np.array([[1, 0, (1 - factor) / 2], [0, 1, (1 - factor) / 2], [0, 0, factor]]) / factor
    view = cv2.warpAffine(image, fine_matrix, (factor * side,) * 2, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    return cv2.resize(view, (side, side), interpolation=cv2.INTER_AREA), matrix


class FaceLabeler:
    """YuNet with test-time augmentation. Images are BGR."""

    def __init__(self, model_path: Path) -> None:
        self._models = {
            side: cv2.FaceDetectorYN.create(str(model_path), "", (side, side), _MIN_SCORE)
            for side in (*_VIEW_SIDES, *_PROPOSAL_SIDES)
        }

    def label_scene(self, image: Image) -> Labels:
        """Find every face, and measure each one in close views."""
        proposals = [self.propose_faces(image, side) for side in _PROPOSAL_SIDES]
        return self.measure_faces(image, _suppress_duplicates(np.concatenate(proposals)))

    def propose_faces(self, image: Image, side: int = min(_PROPOSAL_SIDES)) -> Labels:
        """Run YuNet once, on the image resized so that its longer side is at most `side`."""
        scale = min(side / max(image.shape[:2]), 1.5)
        view = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        self._models[side].setInputSize(view.shape[1::-1])
        return transform_labels(self._detect(view, side), np.eye(2, 3) / scale)

    def measure_faces(self, image: Image, proposals: Labels, view_count: int = 6) -> Labels:
        """Average each proposal's detections over `view_count` views. A view that misses the face scores 0."""
        labels = proposals.copy()
        for label in labels:
            center, size, matches, used_count = label["points"][0].copy(), label["size_wh"].max(), [], 0
            for index in range(view_count):
                face_size, side = _FACE_SIZES[-1 - index % 3], _VIEW_SIDES[-1 - index % 3]
                if face_size > _MAX_UPSCALING * size:
                    continue
                used_count += 1
                view, matrix = extract_view(image, center, face_size / size, side, index % 2 == 1)
                detections = transform_labels(self._detect(view, side), matrix)
                is_near = np.linalg.norm(detections["points"][:, 0] - center, axis=1) < 0.35 * size
                is_similar = np.abs(np.log(detections["size_wh"].max(axis=1, initial=1) / size)) < 0.5
                matches.append(detections[is_near & is_similar][:1])
            detections = np.concatenate([*matches, labels[:0]])
            label["score"] = detections["score"].sum() / max(used_count, 1)
            if len(detections):
                for name in "points", "size_wh":
                    label[name] = np.average(detections[name], axis=0, weights=detections["score"] ** 4)
        return _suppress_duplicates(labels)

    def _detect(self, view: Image, side: int) -> Labels:
        rows: Any = self._models[side].detect(view)[1]
        rows = np.zeros((0, 15)) if rows is None else rows[np.argsort(-rows[:, 14])]
        labels = np.zeros(len(rows), LABEL_DTYPE)
        labels["points"] = np.hstack([rows[:, :2] + rows[:, 2:4] / 2, rows[:, 4:14]]).reshape(-1, 6, 2)
        labels["size_wh"], labels["score"] = rows[:, 2:4], rows[:, 14]
        labels["yaw"] = labels["visibility"] = np.nan
        return labels


def _suppress_duplicates(labels: Labels) -> Labels:
    boxes = np.hstack([labels["points"][:, 0] - labels["size_wh"] / 2, labels["size_wh"]])
    return labels[np.asarray(cv2.dnn.NMSBoxes(boxes.tolist(), (labels["score"] + 1).tolist(), 0, 0.3), int)]


class AnimalClassifier:
    """An ImageNet ResNet-18 in timm's layout. YuNet alone takes many dogs and cats for people."""

    def __init__(self, weights_path: str | Path) -> None:
        self._weights = {name: value.float() for name, value in load_file(weights_path).items()}

    @torch.no_grad()
    def predict_probability(self, image: Image, center: NDArray[np.floating], side: float) -> float:
        """Return the probability that the square of `side` pixels around `center` shows an animal."""
        view = extract_view(image, center, _CLASSIFIER_SIDE / side, _CLASSIFIER_SIDE)[0][..., ::-1]
        x = torch.tensor((view - [124, 116, 104]) / 57.5).float().permute(2, 0, 1)[None]
        x = functional.max_pool2d(self._convolve(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in (0, 1)):
            stride = 2 if f"{block}.downsample.0.weight" in self._weights else 1
            shortcut = self._convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
            x = self._convolve(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
            x = (self._convolve(x, f"{block}.conv2", f"{block}.bn2") + shortcut).relu()
        logits = functional.linear(x.mean((2, 3)), self._weights["fc.weight"], self._weights["fc.bias"])
        return float(logits.softmax(1)[0, :_ANIMAL_CLASS_COUNT].sum())

    def _convolve(self, x: Tensor, convolution: str, normalization: str, stride: int = 1) -> Tensor:
        weight = self._weights[f"{convolution}.weight"]
        mean, variance, scale, bias = (
            self._weights[f"{normalization}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")
        )
        x = functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        return functional.batch_norm(x, mean, variance, scale, bias)


def label_scenes(paths: list[Path], labeler: FaceLabeler, classifier: AnimalClassifier) -> dict[str, NDArray[Any]]:
    """Label each image.

    Returns
    -------
    dict
        `labels`, and for each label its `image_indices` and its `animal_probabilities`: those of the face with its
        surroundings, and of the whole image.
    """
    all_labels, image_indices, probabilities = [], [], []
    for index, path in enumerate(paths):
        image = np.asarray(cv2.imread(str(path)))
        labels = labeler.label_scene(image)
        all_labels.append(labels)
        image_indices += [index] * len(labels)
        size_wh = np.array(image.shape[1::-1])
        whole = classifier.predict_probability(image, size_wh / 2, size_wh.mean()) if len(labels) else 0
        for label in labels:
            size = float(label["size_wh"].max())
            is_tested = size > 40 and label["score"] < 0.92
            local = classifier.predict_probability(image, label["points"][0], 2 * size) if is_tested else 0
            probabilities.append((local, whole))
    return {
        "labels": np.concatenate(all_labels),
        "image_indices": np.array(image_indices, int),
        "animal_probabilities": np.array(probabilities).reshape(-1, 2),
    }
