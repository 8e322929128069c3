"""Evaluation results: a trial for each probe, a run for each method, and the rates derived from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .metrics import Rate, cross_validate_decisions
from .tasks import POOLED_GROUP, EyeAnnotation, Sample, Task, TaskKind

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type _Outcomes = list[tuple[Trial, bool]]

EYE_ERROR_LIMITS = (0.05, 0.10, 0.25)
MEASURE_TITLES = {
    "error": "rank-1 error",
    "named_rightly": "TPIR",
    "named_wrongly": "misidentified",
    "strangers_named": "FPIR",
    "accepted": "accepted",
    "accuracy": "accuracy",
    **{f"within_{limit:.2f}": f"within {limit:.2f}" for limit in EYE_ERROR_LIMITS},
}


@dataclass(frozen=True)
class Trial:
    """One method's result for one probe.

    Attributes
    ----------
    sample : Sample
    has_face : bool
        False if detection found no face.
    nearest : str or None
        The person at rank 1.
    rank : float
        The mate's rank, from 1. It is infinite beyond the requested number of ranks.
    score : float
        The rank-1 score; higher is more similar.
    named : bool
        Whether the gallery identified the probe as `nearest`, or accepted the pair.
    eyes : ((float, float), (float, float)) or None
        The located eyes as (x, y) in pixels.
    eye_error : float
        The larger of the two eyes' errors, over the annotated eye distance.
    """

    sample: Sample
    has_face: bool = True
    nearest: str | None = None
    rank: float = math.inf
    score: float = -math.inf
    named: bool = False
    eyes: EyeAnnotation | None = None
    eye_error: float = math.inf


@dataclass(frozen=True)
class MethodRun:
    """The results of one method on one task.

    Attributes
    ----------
    method : str
    kind : {"crops", "photos", "eyes", "pairs"}
        Determines which measures apply.
    trials : tuple of Trial
    failures : tuple of str
        The errors of unreadable probes, which are excluded from all rates.
    seconds : mapping of str to float
        Wall-clock time for "gallery" and "probes".
    settings : mapping
        The method's parameters.
    explain : callable
        Takes a `Trial` and returns a Matplotlib figure that explains it.
    notes : tuple of str
    differences : tuple of str or None
        How the run differs from the one behind a published figure. None if there is no such figure.
    """

    method: str
    kind: TaskKind
    trials: tuple[Trial, ...] = field(repr=False)
    failures: tuple[str, ...]
    seconds: Mapping[str, float]
    settings: Mapping[str, Any] = field(repr=False)
    explain: Callable[[Trial], Figure] = field(repr=False, compare=False)
    notes: tuple[str, ...] = ()
    differences: tuple[str, ...] | None = None

    @cached_property
    def rates(self) -> dict[str, dict[str, Rate]]:
        """Rates by measure, then by group. The group "all" pools the others, and comes last."""
        # A group may itself be called "all", and some probes may have no group.
        labels = {"": "(no group)", POOLED_GROUP: f"({POOLED_GROUP})"}
        rates = {}
        for measure, outcomes in _compute_outcomes(self.kind, self.trials).items():
            if not outcomes:
                continue
            by_group = _count_by(outcomes, lambda sample: sample.group)
            rates[measure] = {labels.get(key, key): rate for key, rate in by_group.items() if len(by_group) > 1 or key}
            if measure not in ("strangers_named", "accepted"):
                rates[measure][POOLED_GROUP] = Rate.from_outcomes([outcome for _, outcome in outcomes])
        return rates

    @cached_property
    def pose_errors(self) -> dict[str, Rate]:
        """The rank-1 error for each `Sample.pose`, in the task's order. It is empty if the task has no poses."""
        outcomes = [(trial, trial.rank != 1) for trial in self.trials if trial.sample.pose]
        return _count_by(outcomes, lambda sample: sample.pose)

    def mistakes(self) -> list[Trial]:
        """List the trials with a wrong result, worst first.

        Returns
        -------
        list of Trial
            False accepts, then other ranking errors, then detection failures. For eyes, the errors over 0.05.
        """
        if self.kind == "eyes":
            errors = [trial for trial in self.trials if trial.eye_error > EYE_ERROR_LIMITS[0]]
            return sorted(errors, key=lambda trial: (not trial.has_face, -trial.eye_error))
        if self.kind == "pairs":
            errors = [trial for trial in self.trials if trial.named == trial.sample.is_non_mated]
        else:
            errors = [trial for trial in self.trials if (trial.named if trial.sample.is_non_mated else trial.rank != 1)]

        def get_sort_key(trial: Trial) -> tuple[bool, bool, float]:
            is_false_reject = self.kind == "pairs" and not trial.named
            return not trial.named, not trial.has_face, trial.score if is_false_reject else -trial.score

        return sorted(errors, key=get_sort_key)


@dataclass(frozen=True)
class EvaluationData:
    """The runs of one or more methods on a task, as the summary and the report read them."""

    task: Task
    runs: tuple[MethodRun, ...]
    ranks: int

    def __getitem__(self, method: str) -> MethodRun:
        return {run.method: run for run in self.runs}[method]

    def get_published(self, method: str, measure: str, group: str) -> float | None:
        """Return the paper's percentage, or None if it has none for this run."""
        if any(run.method == method and run.differences is None for run in self.runs):
            return None
        return self.task.published.get(method, {}).get(measure, {}).get(group)

    @property
    def notes(self) -> list[str]:
        """The caveats of the task and of each run."""
        return [*self.task.notes, *(f"{run.method}: {note}" for run in self.runs for note in run.notes)]


def find_rank(person: str, ranked_people: Sequence[str]) -> float:
    """Return the rank of `person`, from 1, or infinity if they are not in `ranked_people`."""
    return ranked_people.index(person) + 1 if person in ranked_people else math.inf


def _count_by(outcomes: _Outcomes, get_key: Callable[[Sample], str]) -> dict[str, Rate]:
    by_key: dict[str, list[bool]] = {}
    for trial, outcome in outcomes:
        by_key.setdefault(get_key(trial.sample), []).append(outcome)
    return {key: Rate.from_outcomes(values) for key, values in by_key.items()}


def _compute_outcomes(kind: TaskKind, trials: Sequence[Trial]) -> dict[str, _Outcomes]:
    if kind == "eyes":
        return {f"within_{limit:.2f}": [(t, t.eye_error <= limit) for t in trials] for limit in EYE_ERROR_LIMITS}
    if kind == "pairs":
        return {"accepted": [(t, t.named) for t in trials], "accuracy": _compute_pair_accuracy(trials)}
    mated = [trial for trial in trials if not trial.sample.is_non_mated]
    outcomes = {"error": [(t, t.rank != 1) for t in mated]}
    if kind == "photos":
        outcomes["named_rightly"] = [(t, t.named and t.rank == 1) for t in mated]
        outcomes["named_wrongly"] = [(t, t.named and t.rank != 1) for t in mated]
        outcomes["strangers_named"] = [(t, t.named) for t in trials if t.sample.is_non_mated]
    return outcomes


def _compute_pair_accuracy(trials: Sequence[Trial]) -> _Outcomes:
    """LFW's measure, which needs at least two folds."""
    folds = [trial.sample.fold for trial in trials]
    if len(set(folds)) < 2:
        return []
    is_mated = [not trial.sample.is_non_mated for trial in trials]
    is_accepted = cross_validate_decisions([trial.score for trial in trials], is_mated, folds)
    return list(zip(trials, (is_accepted == is_mated).tolist(), strict=True))
