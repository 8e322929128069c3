"""Rates with confidence intervals, and performance curves. SciPy and scikit-learn are imported on first use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

type Curve = tuple[NDArray[np.float64], NDArray[np.float64]]


@dataclass(frozen=True)
class Rate:
    """A binomial proportion.

    Attributes
    ----------
    count, total : int
        The numbers of positive outcomes and of trials.
    """

    count: int
    total: int

    @classmethod
    def from_outcomes(cls, outcomes: Sequence[bool]) -> Self:
        """Count the true values among `outcomes`."""
        return cls(sum(map(bool, outcomes)), len(outcomes))

    @property
    def percent(self) -> float:
        """The proportion, from 0 to 100."""
        return 100 * self.count / self.total

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval, in percent. It assumes independent trials."""
        from scipy.stats import binomtest

        low, high = binomtest(self.count, self.total).proportion_ci(method="wilson")
        return 100 * float(low), 100 * float(high)


def compute_cdf(values: Sequence[float], limits: Iterable[float]) -> Curve:
    """Return `limits`, and the percentage of `values` that are at most each limit."""
    x = np.fromiter(limits, np.float64)
    return x, 100 * np.searchsorted(np.sort(values), x, side="right") / len(values)


def compute_roc(mated_scores: Sequence[float], non_mated_scores: Sequence[float]) -> Curve:
    """Return the false and true positive rates, in percent, as the threshold falls. A score of -inf never passes."""
    from sklearn.metrics import roc_curve

    scores = np.array([*mated_scores, *non_mated_scores], np.float64)
    is_mated = np.arange(len(scores)) < len(mated_scores)
    sentinel = scores.min(where=np.isfinite(scores), initial=0) - 1  # roc_curve rejects infinite scores
    fpr, tpr, thresholds = roc_curve(is_mated, np.maximum(scores, sentinel), drop_intermediate=False)
    return 100 * fpr[thresholds > sentinel], 100 * tpr[thresholds > sentinel]


def cross_validate_decisions(
    scores: Sequence[float], is_mated: Sequence[bool], folds: Sequence[int]
) -> NDArray[np.bool_]:
    """Return whether each pair is accepted at the threshold that is most accurate on the other folds."""
    values, labels, fold_ids = np.array(scores), np.array(is_mated), np.array(folds)
    is_accepted = np.zeros(len(values), bool)
    for fold in np.unique(fold_ids):
        is_test = fold_ids == fold
        distinct = np.unique(values[~is_test & np.isfinite(values)])
        thresholds = np.concatenate([distinct[:1], (distinct[:-1] + distinct[1:]) / 2, [np.inf]])
        false_rejects = np.searchsorted(np.sort(values[~is_test & labels]), thresholds)
        true_rejects = np.searchsorted(np.sort(values[~is_test & ~labels]), thresholds)
        is_accepted[is_test] = values[is_test] >= thresholds[np.argmax(true_rejects - false_rejects)]
    return is_accepted
