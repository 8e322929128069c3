import math

import numpy as np
import pytest

from facewarp.evaluation import MethodRun, Rate, Sample, Trial
from facewarp.evaluation.metrics import compute_roc, cross_validate_decisions
from facewarp.evaluation.summary import compute_curves


@pytest.mark.parametrize(("count", "total"), [(0, 1), (0, 50), (3, 20), (440, 440), (7, 822)])
def test_interval_solves_score_test_equation(count, total):
    # Wilson's limits are the roots in p of (count / total - p)² = z² p (1 - p) / total.
    k, observed = 1.959964**2 / total, count / total
    expected = sorted(100 * np.roots([1 + k, -2 * observed - k, observed**2]))
    assert Rate(count, total).interval == pytest.approx(expected, abs=1e-4)


def test_roc_matches_threshold_sweep():
    mated, non_mated = np.random.default_rng(0).normal([[1], [0]], size=(2, 60)).round(1)
    mated[:5] = non_mated[:3] = -np.inf
    thresholds = sorted({np.inf, *mated[5:], *non_mated[3:]}, reverse=True)
    expected = [[100 * np.mean(scores >= threshold) for threshold in thresholds] for scores in (non_mated, mated)]
    np.testing.assert_allclose(compute_roc(mated, non_mated), expected)


def test_roc_without_finite_scores_is_origin():
    assert np.array(compute_roc([-np.inf], [-np.inf])).tolist() == [[0], [0]]


def test_cross_validation_uses_other_folds_threshold():
    scores = [0, 2, 10, 12, 0, 2, 0, 2, -math.inf, 0.5]
    accepted = cross_validate_decisions(scores, [False, True] * 5, [0, 0, 1, 1, 2, 2, 2, 2, 3, 3])
    assert accepted.tolist() == [False, True, True, True, False, True, False, True, False, False]


def test_photo_measures_match_manual_counts(tmp_path):
    def make_trial(group, **fields):
        return Trial(Sample(tmp_path, "Ada", group), **fields)

    trials = (
        make_trial("a", rank=1, named=True, score=9),
        make_trial("a", rank=1, score=2),
        make_trial("a", rank=2, named=True, score=7),
        make_trial("all", has_face=False),
        make_trial("stranger", named=True, score=8),
        make_trial("stranger", score=1),
        make_trial("stranger", has_face=False),
    )
    run = MethodRun("default", "photos", trials, (), {}, {}, print)
    assert run.rates == {
        "error": {"a": Rate(1, 3), "(all)": Rate(1, 1), "all": Rate(2, 4)},
        "named_rightly": {"a": Rate(1, 3), "(all)": Rate(0, 1), "all": Rate(1, 4)},
        "named_wrongly": {"a": Rate(1, 3), "(all)": Rate(0, 1), "all": Rate(1, 4)},
        "strangers_named": {"stranger": Rate(1, 3)},
    }
    assert run.mistakes() == [trials[4], trials[2], trials[3]]
    assert compute_curves(run, 3)["cmc"][1].tolist() == [50, 75, 75]
    assert compute_curves(run, 3)["trade_off"][1].tolist() == [0, 25, 25, 50, 50]
