"""Closed-set identification of face crops by any scikit-learn classifier or pipeline."""

import copy
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from .. import localization, parallel
from .._typing import ImageArray
from ..errors import InputError
from ..estimators import DenseSIFT, WarpClassifier
from ..imaging.resample import crop_gray_square
from ..io.images import read_image
from ..localization.api import raise_no_face
from ..localization.paper.cascade import detect_face_candidates
from ..recognition.external import Embedder
from ..warping.alignment import warp
from ..warping.descriptors import load_gray_stack
from .results import MethodRun, Trial, find_rank
from .runners import MethodRunner
from .tasks import CropMode, Sample

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CROP_SIDE = 64
_WARP_PARAMS = "method", "descriptor", "size", "threshold", "penalty", "warp_range", "band", "context", "iterations"


class _Ranker:
    """A classifier that is fitted to the gallery's crops, and ranks `rank_count` people for a probe."""

    def __init__(
        self,
        classifier: Any,
        gallery: Sequence[Sample],
        crops: Sequence[ImageArray],
        framing: CropMode,
        rank_count: int,
    ) -> None:
        self._classifier = classifier
        self._gallery = gallery
        self._framing = framing
        self._rank_count = rank_count
        people = [sample.person for sample in gallery]
        with warnings.catch_warnings():  # one image per class is the usual case here
            warnings.filterwarnings("ignore", "The number of unique classes")
            classifier.fit(self._make_inputs(crops), people)
        # This many references always cover `rank_count` different people.
        largest_classes = Counter(people).most_common(rank_count - 1)
        self._neighbor_count = min(len(people), 1 + sum(count for _, count in largest_classes))

    def run_trial(self, sample: Sample) -> Trial:
        people, score = self._rank_people(crop_sample(self._framing, sample))
        rank = find_rank(sample.person, people[: self._rank_count])
        return Trial(sample, nearest=people[0], rank=rank, score=score)

    def plot_trial(self, trial: Trial) -> Figure:
        """Align the probe with the rank-1 reference and, if that is another person's, with the mate."""
        from ..warping.plotting import plot_alignments

        probe = crop_sample(self._framing, trial.sample)
        first_samples: dict[str | None, Sample] = {sample.person: sample for sample in reversed(self._gallery)}
        params: dict[str, Any]
        if isinstance(self._classifier, WarpClassifier):
            references = self._find_neighbors(probe, 1)[1]
            params = {name: getattr(self._classifier, name) for name in _WARP_PARAMS}
        else:
            references = [first_samples[trial.nearest]]
            params = {"method": "none"}
        if trial.rank != 1 and trial.sample.person in first_samples:
            references.append(first_samples[trial.sample.person])
        alignments = [warp(probe, crop_sample(self._framing, reference), **params) for reference in references]
        return plot_alignments(alignments, [reference.person[:20] for reference in references])

    def _rank_people(self, crop: ImageArray) -> tuple[list[str], float]:
        """Return people, best first, and the rank-1 score."""
        if isinstance(self._classifier, WarpClassifier):
            distance, neighbors = self._find_neighbors(crop, self._neighbor_count)
            return list(dict.fromkeys(sample.person for sample in neighbors)), -distance
        inputs = self._make_inputs([crop])
        prediction = str(self._classifier.predict(inputs)[0])
        scores = self._compute_class_scores(inputs) if self._rank_count > 1 else {}
        others = sorted(scores.keys() - {prediction}, key=lambda person: (-scores[person], person))
        return [prediction, *others], scores.get(prediction, 0.0)

    def _find_neighbors(self, crop: ImageArray, count: int) -> tuple[float, list[Sample]]:
        """Return a `WarpClassifier`'s smallest distance, and its `count` nearest references."""
        classifier = copy.copy(self._classifier)
        classifier.n_jobs = parallel.get_thread_budget()
        (distances,), (indices,) = classifier.kneighbors([crop], count)
        return float(distances[0]), [self._gallery[index] for index in indices]

    def _compute_class_scores(self, inputs: Any) -> dict[str, float]:
        """Return each class's score, or nothing for a classifier that only predicts."""
        for method in "decision_function", "predict_proba":
            if hasattr(self._classifier, method):
                scores = getattr(self._classifier, method)(inputs)[0]
                scores = scores if np.ndim(scores) else np.array([-scores, scores])  # two classes have one score
                return dict(zip(map(str, self._classifier.classes_), scores.tolist(), strict=True))
        return {}

    def _make_inputs(self, crops: Sequence[ImageArray]) -> Any:
        """Return crops for facewarp's estimators, a grayscale stack for a function, and feature rows otherwise."""
        first_step = _get_first_step(self._classifier)
        if isinstance(first_step, WarpClassifier | DenseSIFT):
            return list(crops)
        stack = load_gray_stack(crops, _CROP_SIDE)
        return stack if isinstance(first_step, FunctionTransformer) else stack.reshape(len(crops), -1) / 255


def run_crops(runner: MethodRunner, classifier: Any) -> MethodRun:
    """Fit `classifier` to the gallery's crops, and run it on the mated probes."""
    task = runner.task
    probes = [probe for probe in task.probes if not probe.is_non_mated]
    if not probes:
        raise InputError(f"{task.name}: every probe is non-mated, and a classifier of crops is closed-set")
    if non_mated_count := len(task.probes) - len(probes):
        runner.notes.append(f"{non_mated_count} non-mated probes are left out, as a classifier of crops is closed-set.")
    gallery, crops = zip(*runner.prepare_gallery(partial(crop_sample, task.framing)), strict=True)
    if isinstance(classifier, WarpClassifier):
        classifier.set_params(n_jobs=runner.n_jobs)
    ranker = _Ranker(classifier, gallery, crops, task.framing, runner.rank_count)
    settings = {name: _format_param(value) for name, value in classifier.get_params().items() if name != "n_jobs"}
    settings["framing"] = task.framing
    return runner.run_probes("crops", _Ranker.run_trial, probes, ranker, settings, ranker.plot_trial)


def crop_sample(framing: CropMode, sample: Sample) -> ImageArray:
    """Return the face crop of a sample, as `Task.framing` defines it."""
    image = read_image(sample.get_image())
    if framing == "whole":
        return image
    if framing == "box":
        if not (candidates := detect_face_candidates(image, min_neighbors=3)):
            raise_no_face(sample.path)
        return crop_gray_square(image, candidates[0].transform, _CROP_SIDE, 1)
    return localization.crop(image, eyes=sample.eyes)


def _format_param(value: object) -> object:
    if isinstance(value, Embedder):
        return value.name
    return value if isinstance(value, str | int | float | None) else repr(value)


def _get_first_step(estimator: Any) -> Any:
    """Return the estimator that receives the data first, inside pipelines and wrappers such as a grid search."""
    if isinstance(estimator, Pipeline):
        return _get_first_step(estimator.steps[0][1])
    inner = getattr(estimator, "estimator", None)
    return estimator if inner is None else _get_first_step(inner)
