"""Fit the uncertainty above which a card with a new background goes to review, and write matte_threshold.npz.

Plain and busy backgrounds each get a threshold, since the network's confident errors are mostly on busy ones.
Use portraits that are neither trained on nor scored. FACEWARP_MODELS selects a network other than the bundled one.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from sklearn.linear_model import LogisticRegression

from facewarp.io.external_models import load_external_model
from facewarp.io.models import write_arrays

from .scoring import MAX_DAMAGE, score_cards

_MAX_DAMAGE_PROBABILITY = 0.01  # the target is 3%; the fit rests on few damaged cards, so it needs a margin
_MIN_UNCERTAINTY = 1e-6


def fit_threshold(uncertainties: ArrayLike, is_damaged: ArrayLike, probability: float) -> float:
    """Return the uncertainty at which a card is damaged with `probability`, by logistic regression on its logarithm.

    The bound holds for each accepted card, so the rate among them does not depend on an office's mix of photos.
    """
    features = np.log(np.maximum(uncertainties, _MIN_UNCERTAINTY))[:, None]
    model = LogisticRegression(alpha=0).fit(features, is_damaged)
    if (slope := model.coef_.item()) <= 0:
        raise ValueError(f"damage must rise with uncertainty, got a slope of {slope:.2f}; use more portraits")
    return math.exp((math.log(probability / (1 - probability)) - model.intercept_.item()) / slope)


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("portraits", type=Path, help="a directory tree of real portraits")
    parser.add_argument("--teacher", required=True, help="MODNet's ONNX file")
    parser.add_argument("--work", type=Path, required=True, help="keeps the teacher's mattes")
    parser.add_argument("--out", type=Path, required=True, help="the directory of the models")
    args = parser.parse_args()
    cards = list(score_cards(args.portraits, load_external_model("teacher", args.teacher), args.work))
    thresholds = {}
    for name, is_plain in ("plain", True), ("busy", False):
        uncertainties, damages = np.transpose([(c.uncertainty, c.damage) for c in cards if c.is_plain == is_plain])
        is_damaged = damages > MAX_DAMAGE
        thresholds[name] = fit_threshold(uncertainties, is_damaged, _MAX_DAMAGE_PROBABILITY)
        accepted = is_damaged[uncertainties <= thresholds[name]]
        print(
            f"{name} backgrounds: {is_damaged.sum()} of {len(is_damaged)} are damaged, "
            f"and {accepted.sum()} of the {len(accepted)} up to the threshold of {thresholds[name]:.4f}"
        )
    write_arrays(args.out / "matte_threshold.npz", thresholds)


if __name__ == "__main__":
    main()
