"""Fit the calibration on the validation split: python -m bench.calibrate LFW_DIRECTORY

It writes the package's calibration.npz. Check that on the test split with `python -m bench.strangers` and
`python -m bench.open_set`.

The fit minimizes the FNIR of typical searches, with a penalty on each scenario whose FPIR is over its target. Both
rates are smoothed, so that a scenario with few people constrains the fit by all of its near misses.
"""

import argparse
import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

import facewarp as fw
from facewarp._typing import FloatArray
from facewarp.io.models import write_arrays
from facewarp.recognition.calibration import MAX_LOG_GAIN, Calibration, QualityFeatures
from facewarp.recognition.features import References
from facewarp.recognition.scoring import compute_score_threshold
from facewarp.recognition.template import Template

from .baseline import EMBEDDER
from .faces import FaceCache, add_cache_options
from .scenarios import drop_duplicate_identities, iter_scenarios, load_lfw_pool
from .searches import Experiment, Searches

# Smoothed rates, which are several times the counted ones. The limits on the test split are 1% and 0.3%.
_ADVERSE_FPIR = 0.005
_TYPICAL_FPIR = 0.00261
_PENALTY_WEIGHT = 0.05
_RIDGE = 3e-3
_MIN_BIAS = 0.13  # of each full degradation; a scenario of 20 people is too small to show that one needs less
_NON_MATED_SMOOTHING = 0.02  # the widths of the logistic steps, in similarity
_MATED_SMOOTHING = 0.03
_MIN_RELEVANT_SIMILARITY = 0.15  # a non-mated search whose rank 1 is lower can't affect the fit
_LFW_GALLERY_SIZES = 200, 1000, 2700
_LFW_FNIR_WEIGHT, _TYPICAL_FNIR_WEIGHT, _ADVERSE_FNIR_WEIGHT = 4, 2, 0.1
_FALLING_FEATURES = "embedding_norm", "visible_fraction", "sharpness", "highlights", "aspect_ratio"
_DEGRADED_QUANTILE = 0.99
_TAIL_QUANTILE = 0.98
_RUNNER_UP_QUANTILE = 0.8
_SIMILARITY_UNIT = 0.05  # the optimizer's variables are of order 1 in this unit
_FEATURE_COUNT = len(QualityFeatures._fields)

type Objective = Callable[[FloatArray], tuple[float, FloatArray]]


class Goal(NamedTuple):
    """What one experiment adds to the loss."""

    experiment: Experiment
    target_fpir: float
    fnir_weight: float


def iter_goals(faces: FaceCache, lfw_directory: Path) -> Iterator[Goal]:
    for scenario in iter_scenarios("validation", faces):
        if scenario.pool:
            experiment = Experiment.from_scenario(scenario, faces)
            if scenario.is_typical:
                yield Goal(experiment, _TYPICAL_FPIR, _TYPICAL_FNIR_WEIGHT)
            else:
                yield Goal(experiment, _ADVERSE_FPIR, _ADVERSE_FNIR_WEIGHT)
    pool = drop_duplicate_identities(load_lfw_pool(lfw_directory, "validation"), faces)
    for size in _LFW_GALLERY_SIZES:
        yield Goal(
            Experiment.from_pool(f"all of LFW, gallery of {size}", pool, size, faces), _TYPICAL_FPIR, _LFW_FNIR_WEIGHT
        )


class Problem:
    """Every goal's searches under one calibration, as pairs of faces whose similarities the fit varies.

    Attributes
    ----------
    faces : list of Template
        The probes and the references.
    probes, references : ndarray of shape (n_pairs,)
        Indices into `faces`.
    """

    def __init__(self, goals: list[Goal], calibration: Calibration) -> None:
        self._calibration = calibration
        self._goals = goals
        indices: dict[Template, int] = {}
        parts = []
        for goal in goals:
            templates = goal.experiment.templates
            probes, references = (
                np.array([indices.setdefault(face, len(indices)) for face in faces])
                for faces in (templates, [face.reference or face for face in templates])
            )
            searches = goal.experiment.search(calibration)
            is_relevant = np.where(
                searches.is_mated, searches.is_correct, searches.similarities[:, 0] > _MIN_RELEVANT_SIMILARITY
            )
            searches = Searches(*(column[is_relevant] for column in searches))
            nearest = np.where(searches.nearest < 0, -1, references[searches.nearest])
            parts.append(searches._replace(probes=probes[searches.probes], nearest=nearest))
        self.faces = list(indices)
        self.searches = Searches.concatenate(parts)
        self._goal_indices = np.repeat(np.arange(len(parts)), [len(part.probes) for part in parts])
        self._runner_up_weights = self.searches.compute_runner_up_weights()
        keys = self.searches.probes[:, None] * len(indices) + self.searches.nearest.clip(0)
        unique_keys, self._pair_indices = np.unique(keys, return_inverse=True)
        self.probes, self.references = np.divmod(unique_keys, len(indices))

    def compute_cosines(self, embeddings: FloatArray) -> FloatArray:
        """Return each pair's cosine, given an embedding for each of `faces`."""
        batches = np.array_split(np.arange(len(self.probes)), 1 + len(self.probes) // 4096)
        return np.concatenate(
            [np.vecdot(embeddings[self.probes[rows]], embeddings[self.references[rows]]) for rows in batches]
        )

    def sum_by_face(self, probe_values: FloatArray, reference_values: FloatArray) -> FloatArray:
        """Accumulate each pair's derivatives on its two faces."""
        face_count = len(self.faces)
        return np.bincount(self.probes, probe_values, face_count) + np.bincount(
            self.references, reference_values, face_count
        )

    def compute_photo_penalties(self, similarities: FloatArray) -> FloatArray:
        """Return what the searches subtracted from rank 1, given the pairs' `similarities` under their calibration."""
        return similarities[self._pair_indices[:, 0]] - self.searches.similarities[:, 0]

    def compute_loss(
        self, similarities: FloatArray, photo_penalties: FloatArray, coefficients: FloatArray
    ) -> tuple[float, FloatArray, FloatArray]:
        """Return the loss, and its gradients in the pairs' similarities and in the threshold's four coefficients."""
        searches, goal_indices, goals = self.searches, self._goal_indices, self._goals
        ranked = similarities[self._pair_indices]
        runner_up_means = np.vecdot(ranked, self._runner_up_weights)
        log_sizes = np.log10(searches.gallery_sizes)
        calibration = dataclasses.replace(
            self._calibration, size_coefficients=coefficients[:2], margin_coefficients=coefficients[2:]
        )
        has_runners_up = self._runner_up_weights.any(1)
        thresholds = calibration.compute_threshold(
            searches.gallery_sizes, np.where(has_runners_up, runner_up_means, -np.inf)
        )
        widths = np.where(searches.is_mated, _MATED_SMOOTHING, _NON_MATED_SMOOTHING)
        acceptances = expit((ranked[:, 0] - photo_penalties - thresholds) / widths)

        non_mated_counts = np.array([goal.experiment.non_mated_count for goal in goals])
        fpirs = np.bincount(goal_indices, acceptances * ~searches.is_mated, len(goals)) / non_mated_counts + 1e-9
        excesses = np.log(fpirs / [goal.target_fpir for goal in goals]).clip(0)
        mated_counts = np.array([goal.experiment.mated_count for goal in goals])
        fnir_weights = np.array([goal.fnir_weight for goal in goals]) * (mated_counts > 0)
        mated_weights = (fnir_weights / fnir_weights.sum() / mated_counts.clip(1))[goal_indices] * searches.is_mated
        loss = 1 - acceptances @ mated_weights + _PENALTY_WEIGHT * excesses @ excesses

        non_mated_weights = (2 * _PENALTY_WEIGHT * excesses / fpirs / non_mated_counts)[
            goal_indices
        ] * ~searches.is_mated
        first_gradient = (non_mated_weights - mated_weights) * acceptances * (1 - acceptances) / widths
        absolute = coefficients[0] + coefficients[1] * log_sizes
        absolute_gradient = -first_gradient * 10 ** ((absolute - thresholds) / calibration.similarity_per_decade)
        relative_gradient = -first_gradient - absolute_gradient
        ranked_gradient = (relative_gradient * coefficients[3])[:, None] * self._runner_up_weights
        ranked_gradient[:, 0] = first_gradient
        return (
            float(loss),
            np.bincount(self._pair_indices.ravel(), ranked_gradient.ravel(), len(similarities)),
            np.array(
                [
                    absolute_gradient.sum(),
                    absolute_gradient @ log_sizes,
                    relative_gradient.sum(),
                    relative_gradient @ runner_up_means,
                ]
            ),
        )


def create_initial_calibration(goals: list[Goal]) -> Calibration:
    """Return a calibration whose similarity is the cosine, with the quality ranges and the slope fitted."""
    faces = dict.fromkeys(face for goal in goals for face in goal.experiment.templates)
    signs = np.array([-1 if name in _FALLING_FEATURES else 1 for name in QualityFeatures._fields])
    qualities = signs * np.array([face.quality for face in faces])
    calibration = Calibration(
        quality_ranges=signs * np.quantile(qualities, [0.5, _DEGRADED_QUANTILE], axis=0),
        gain_coefficients=np.zeros(_FEATURE_COUNT + 1),
        bias_coefficients=np.zeros(_FEATURE_COUNT + 1),
        external_coefficients=np.zeros((2, _FEATURE_COUNT + 2)),
        size_coefficients=np.array([0.33, 0.01]),
        margin_coefficients=np.array([0.2, 0.85]),
        runner_up_coefficients=np.zeros(2),
        similarity_per_decade=np.array(1.0),
    )
    # The mean excess over a high quantile estimates an exponential tail's scale.
    excesses = []
    for goal in goals[-len(_LFW_GALLERY_SIZES) :]:
        searches = goal.experiment.search(calibration)
        margins = (searches.similarities[:, 0] - searches.compute_runner_up_means())[~searches.is_mated]
        limit = np.quantile(margins, _TAIL_QUANTILE)
        excesses.append((margins[margins > limit] - limit).mean())
    return dataclasses.replace(calibration, similarity_per_decade=np.array(math.log(10) * np.mean(excesses)))


def fit_builtin(goals: list[Goal], initial: Calibration) -> Calibration:
    """Fit the gains, the biases and the threshold, on the candidates that `initial` selects."""
    problem = Problem(goals, initial)
    probes, references = problem.probes, problem.references
    cosines = problem.compute_cosines(np.array([face.embedding for face in problem.faces]))
    degradations = initial.compute_degradations(np.array([face.quality for face in problem.faces]))
    count = degradations.shape[1]
    units = np.repeat([1, _SIMILARITY_UNIT**0.5, _SIMILARITY_UNIT, 0.2], [count, count, 3, 1])
    ridges = np.repeat([_RIDGE, 0], [2 * count, 4])

    def compute_similarities(parameters: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        log_gains, biases = parameters[:-4].reshape(2, -1) @ degradations.T
        log_gains = np.minimum(log_gains, MAX_LOG_GAIN)
        gains = np.exp(log_gains[probes] + log_gains[references])
        return (cosines - biases[probes] * biases[references]) * gains, gains, biases

    start = np.r_[
        initial.gain_coefficients, initial.bias_coefficients, initial.size_coefficients, initial.margin_coefficients
    ]
    photo_penalties = problem.compute_photo_penalties(compute_similarities(start)[0])

    def compute_loss(variables: FloatArray) -> tuple[float, FloatArray]:
        parameters = variables * units
        similarities, gains, biases = compute_similarities(parameters)
        loss, gradient, threshold_gradient = problem.compute_loss(similarities, photo_penalties, parameters[-4:])
        gain_gradient = problem.sum_by_face(gradient * similarities, gradient * similarities)
        gain_gradient *= degradations @ parameters[:count] < MAX_LOG_GAIN
        bias_gradient = -problem.sum_by_face(gradient * gains * biases[references], gradient * gains * biases[probes])
        gradients = np.r_[gain_gradient @ degradations, bias_gradient @ degradations, threshold_gradient]
        return loss + ridges @ variables**2, gradients * units + 2 * ridges * variables

    # A clean pair's similarity keeps the cosine's scale, only yaw raises the gain, and no person lowers the threshold.
    bounds: list[tuple[float | None, float | None]] = [
        (None, None if name == "squared_yaw" else 0) for name in QualityFeatures._fields
    ]
    bounds += [(0, 0)] + [(_MIN_BIAS / _SIMILARITY_UNIT**0.5, None)] * (count - 1) + [(0, None)] * 5
    variables = start / units
    variables[count : 2 * count] = variables[count : 2 * count].clip(0.1)  # zero biases are a saddle point
    parameters = _minimize(compute_loss, variables, bounds) * units
    return dataclasses.replace(
        initial,
        gain_coefficients=parameters[:count],
        bias_coefficients=parameters[count:-4],
        size_coefficients=parameters[-4:-2],
        margin_coefficients=parameters[-2:],
    )


def fit_runner_up_means(goals: list[Goal], calibration: Calibration) -> Calibration:
    """Fit a line over the logarithm of the gallery size to a high quantile of LFW's runners-up."""
    points = []
    for goal in goals:
        if "LFW, gallery of" in goal.experiment.name:
            searches = goal.experiment.search(calibration)
            means = searches.compute_runner_up_means()
            if np.isfinite(means).all() and searches.gallery_sizes.min() >= 2 * searches.nearest.shape[1]:
                points.append((np.log10(searches.gallery_sizes.mean()), np.quantile(means, _RUNNER_UP_QUANTILE)))
    return dataclasses.replace(calibration, runner_up_coefficients=np.polyfit(*np.transpose(points), 1)[::-1].copy())


def fit_external(goals: list[Goal], initial: Calibration) -> Calibration:
    """Fit an external model's trust and gain, under the same threshold. The goals' templates have its embeddings."""
    problem = Problem(goals, initial)
    probes, references = problem.probes, problem.references
    externals = [face.external for face in problem.faces if face.external]
    stats = References.from_templates(problem.faces, None, initial).features.stats.astype(np.float64)
    gains, biases = stats.T
    cosines = problem.compute_cosines(np.array([face.embedding for face in problem.faces]))
    builtin = (cosines - biases[probes] * biases[references]) * gains[probes] * gains[references]
    builtin_weight, external_weight = externals[0].weights
    external = (
        problem.compute_cosines(np.array([item.embedding for item in externals]))
        * external_weight
        / (1 - builtin_weight)
    )
    degradations = initial.compute_degradations(np.array([face.quality for face in problem.faces]))
    inputs = np.column_stack([degradations, [item.cohort_excess for item in externals]])
    coefficients = np.r_[initial.size_coefficients, initial.margin_coefficients]
    units = np.repeat([10, 0.3], inputs.shape[1])

    def compute_terms(parameters: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        logits, log_gains = parameters.reshape(2, -1) @ inputs.T
        trusts = expit(logits)
        scaled = external * np.exp(log_gains[probes] + log_gains[references])
        return trusts, (1 - builtin_weight) * trusts[probes] * trusts[references], scaled

    start = initial.external_coefficients.ravel()
    _, pair_trusts, scaled = compute_terms(start)
    photo_penalties = problem.compute_photo_penalties(builtin + pair_trusts * (scaled - builtin))

    def compute_loss(variables: FloatArray) -> tuple[float, FloatArray]:
        trusts, pair_trusts, scaled = compute_terms(variables * units)
        changes = pair_trusts * (scaled - builtin)
        loss, gradient, _ = problem.compute_loss(builtin + changes, photo_penalties, coefficients)
        logit_gradient = problem.sum_by_face(gradient * changes, gradient * changes) * (1 - trusts)
        gain_gradient = problem.sum_by_face(gradient * pair_trusts * scaled, gradient * pair_trusts * scaled)
        gradients = np.r_[logit_gradient @ inputs, gain_gradient @ inputs]
        return loss + _RIDGE * variables @ variables, gradients * units + 2 * _RIDGE * variables

    # No degradation raises either, since a user's model may never have seen it. A clean face is trusted in full.
    falling = [(None, 0)] * _FEATURE_COUNT
    bounds = [*falling, (0.4, 0.4), (None, 0), *falling, (None, None), (None, 0)]
    parameters = _minimize(compute_loss, start / units, bounds) * units
    return dataclasses.replace(initial, external_coefficients=parameters.reshape(2, -1))


def _minimize(objective: Objective, start: FloatArray, bounds: list[tuple[float | None, float | None]]) -> FloatArray:
    return minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 80}).x


def print_rates(goals: list[Goal], calibration: Calibration) -> None:
    """Print the counted rates of the typical goals, and of the five with the highest FPIR."""
    rates = []
    for goal in goals:
        searches = goal.experiment.search(calibration)
        is_accepted = searches.compute_scores(calibration) >= compute_score_threshold()
        rates.append((*goal.experiment.measure_rates(searches, is_accepted), goal))
    rates.sort(key=lambda row: -row[0])
    for rank, (fpir, fnir, goal) in enumerate(rates):
        if rank < 5 or goal.fnir_weight > _ADVERSE_FNIR_WEIGHT:
            print(f"{goal.experiment.name:52} FPIR {fpir:6.2%}   FNIR {fnir:6.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lfw", type=Path, metavar="LFW_DIRECTORY", help="all of LFW, with a directory for each person")
    add_cache_options(parser, str(EMBEDDER))
    parser.add_argument("--out", type=Path, default=Path(fw.__file__).with_name("models") / "calibration.npz")
    options = parser.parse_args()

    goals = list(iter_goals(FaceCache(options.cache), options.lfw))
    calibration = fit_builtin(goals, create_initial_calibration(goals))
    calibration = fit_runner_up_means(goals, calibration)
    print("The built-in network, on the validation split:")
    print_rates(goals, calibration)

    goals = list(iter_goals(FaceCache(options.cache, options.embedder), options.lfw))
    for _ in range(2):  # the second round has the candidates that the fitted similarity selects
        calibration = fit_external(goals, calibration)
    print("With the embedder:")
    print_rates(goals, calibration)
    write_arrays(options.out, dataclasses.asdict(calibration), overwrite=True)


if __name__ == "__main__":
    main()
