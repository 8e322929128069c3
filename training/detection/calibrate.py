"""Fit the fusion of the detector's and the refinement network's scores on the held-out shards, and the yaw's scale."""

import argparse
import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from sklearn.linear_model import LogisticRegression

from facewarp.io.images import read_image
from facewarp.io.models import write_arrays
from facewarp.localization.detector import DetectorConfig, detect_faces

from ..people import list_studio_photos
from .annotations import MAX_NEGATIVE_SCORE, MIN_POSITIVE_SCORE
from .shards import Example, load_examples

type Samples = tuple[list[list[float]], list[bool]]

_LONDON_YAWS = {"01": -90, "02": -45, "04": 45, "05": 90}  # by the suffix of the file name
_TRIAL_WEIGHTS, _TRIAL_CONFIDENCE = (0.5, 0.5, 0.5), 0.1  # they select and rank the candidates during the fit
_TRIAL_YAW_SCALE = 45  # low enough that no yaw is clipped


def write_calibration(path: Path, weights: ArrayLike, bias: float, yaw_scale: float, min_confidence: float) -> None:
    """Write the model file."""
    arrays = {"weights": weights, "bias": bias, "yaw_scale": yaw_scale, "default_min_confidence": min_confidence}
    write_arrays(path, arrays, overwrite=True)


def fit_yaw_scale(data_directory: Path) -> float:
    """Return the degrees per unit of the network's yaw. Its model-made labels understate London's camera angles."""
    ratios = [
        _LONDON_YAWS[path.stem[-2:]] / next(detect_faces(read_image(path), DetectorConfig())).yaw
        for path in list_studio_photos(data_directory)
        if path.parent.name == "london" and path.stem[-2:] in _LONDON_YAWS
    ]
    return _TRIAL_YAW_SCALE * float(np.median(ratios))


def collect_features(examples: list[Example]) -> Samples:
    """Return the features of every detection whose truth the labels tell, and whether each is a face."""
    features, targets = [], []
    for example in examples:
        labels = example.labels[example.labels["score"] >= MAX_NEGATIVE_SCORE]
        centers, sizes = labels["points"][:, 0] @ (1, 1j), labels["size_wh"].max(axis=1, initial=0)
        for detection in detect_faces(example.pyramid[0], DetectorConfig()):
            scores = labels["score"][np.abs(centers - detection.center) < 0.5 * sizes]
            if not len(scores) or scores.max() >= MIN_POSITIVE_SCORE:
                features.append(detection.features)
                targets.append(bool(len(scores)))
    return features, targets


def fit_fusion(scenes: Samples, portraits: Samples, portrait_weight: float) -> LogisticRegression:
    """Fit the logistic regression, in which each detection in a portrait counts `portrait_weight` times."""
    weights = [1] * len(scenes[1]) + [portrait_weight] * len(portraits[1])
    return LogisticRegression().fit(scenes[0] + portraits[0], scenes[1] + portraits[1], weights)


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=Path, help="the output directory of training.detection.prepare")
    parser.add_argument("--data", type=Path, required=True, help="the directory that holds london/")
    parser.add_argument("--models", type=Path, required=True, help="the output directory of training.detection.train")
    parser.add_argument(
        "--portrait-weight", type=float, required=True, help="the prior weight of portraits over scenes"
    )
    parser.add_argument("--min-confidence", type=float, required=True, help="the default operating point to store")
    args = parser.parse_args()
    path = args.models / "detector_calibration.npz"
    write_calibration(path, _TRIAL_WEIGHTS, 0, _TRIAL_YAW_SCALE, _TRIAL_CONFIDENCE)
    os.environ["FACEWARP_MODELS"] = str(args.models)
    scenes, portraits = (
        collect_features(load_examples(args.shards, f"heldout_{kind}")) for kind in ("scenes", "faces")
    )
    model = fit_fusion(scenes, portraits, args.portrait_weight)
    print(f"weights {model.coef_[0]}, bias {model.intercept_[0]}")
    write_calibration(path, model.coef_[0], model.intercept_[0], fit_yaw_scale(args.data), args.min_confidence)


if __name__ == "__main__":
    main()
