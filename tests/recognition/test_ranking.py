import dataclasses

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import facewarp as fw
from facewarp.recognition import features, reranking
from facewarp.recognition.calibration import QualityFeatures, load_calibration
from facewarp.recognition.features import References
from facewarp.recognition.recognizer import Recognizer
from facewarp.recognition.template import ExternalEmbedding, Template

RECOGNIZER = Recognizer()
CALIBRATION = load_calibration()
SEEDS = st.integers(0, 2**32 - 1)


def sample_unit_vector(rng, size):
    vector = rng.normal(size=size) + 0.5
    return np.float32(vector / np.linalg.norm(vector))


@given(st.lists(st.integers(0, 12), min_size=1, max_size=40), st.integers(1, 9), SEEDS)
def test_rank_people_matches_reference_loop(people, count, seed):
    similarities = np.random.default_rng(seed).normal(size=len(people)).astype(np.float32)
    best = {}
    for row, person in enumerate(people):
        similarity = similarities[row] - CALIBRATION.similarity_per_decade * np.log10(people.count(person))
        best[person] = max(best.get(person, (-np.inf,)), (similarity, row))
    expected = [row for _, row in sorted(best.values(), reverse=True)]
    actual = RECOGNIZER.rank_people(similarities, np.array(people), count, include_person=people[0]).rows.tolist()
    assert actual[:count] == expected[:count]
    assert best[people[0]][1] in actual


@given(st.integers(5, 60), SEEDS)
def test_score_does_not_rise_with_gallery_size_from_five_people(size, seed):
    similarities = np.append(0.4, np.random.default_rng(seed).uniform(0, 0.3, size)).astype(np.float32)
    before, after = (RECOGNIZER.rank_people(similarities[:n], np.arange(n)).scores[0] for n in (size, size + 1))
    assert after <= before


@pytest.mark.parametrize(
    ("similarities", "gallery_size", "runner_up_mean"),
    [
        ([0.4], 1, None),
        ([0.4, 0.39], 2, None),  # rank 2 is no runner-up
        ([0.4, 0.39, 0.2], 3, 0.2),
        ([0.4, 0.39, 0.3, 0.2, 0.1, 0.05], 6, 0.2),
        ([0.4, 0.39, 0.3, 0.2, 0.1], 1000, 0.2),
        ([0.4, 0.39, 0.3], 1000, 0.31),  # estimated from the size
    ],
)
def test_score_follows_documented_formula(similarities, gallery_size, runner_up_mean):
    calibration = dataclasses.replace(
        CALIBRATION,
        size_coefficients=np.array([0.3, 0.02]),
        margin_coefficients=np.array([0.2, 0.9]),
        runner_up_coefficients=np.array([0.01, 0.1]),
        similarity_per_decade=np.array(0.05),
    )
    thresholds = [0.3 + 0.02 * np.log10(gallery_size)] + ([0.2 + 0.9 * runner_up_mean] if runner_up_mean else [])
    expected_rate = 0.002 * sum(10 ** ((threshold - 0.4) / 0.05) for threshold in thresholds)
    people = np.arange(len(similarities))
    ranking = Recognizer(None, calibration).rank_people(np.float32(similarities), people, gallery_size=gallery_size)
    assert ranking.scores[0] == pytest.approx(-np.log10(expected_rate), abs=1e-5)


def test_score_is_capped_but_keeps_order():
    ranking = RECOGNIZER.rank_people(np.float32([0.8, 1]), np.arange(2))
    assert (ranking.rows.tolist(), ranking.scores.tolist()) == ([1, 0], [6, 6])
    assert RECOGNIZER.score_pairs(np.float32([1])).tolist() == [6]


def test_compare_accepts_nothing_below_calibrated_rate(portrait):
    accepted, rejected = (fw.compare(portrait, portrait, false_accept_rate=rate) for rate in (1e-6, 1e-7))
    assert (accepted.status, accepted.score) == ("match", 6)
    assert (rejected.status, rejected.score) == ("unknown", 6)
    assert "1e-06" in rejected.reason


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("has_embedder", [False, True])
def test_similarities_follow_documented_formula(monkeypatch, threads, has_embedder):
    monkeypatch.setattr(features, "_ROWS_PER_TASK", 7)
    rng = np.random.default_rng(0)
    clean, degraded = CALIBRATION.quality_ranges
    fractions = rng.uniform(-0.5, 1.2, (20, len(clean))) * (rng.random((20, len(clean))) < 0.2)
    excesses = rng.uniform(0, 0.2, 20)
    templates = [
        Template(
            sample_unit_vector(rng, 384),
            QualityFeatures(*clean + row * (degraded - clean)),
            external=ExternalEmbedding(sample_unit_vector(rng, 64), excess, (0.3, 0.5), "") if has_embedder else None,
        )
        for row, excess in zip(fractions, excesses, strict=True)
    ]
    inputs = np.column_stack([fractions.clip(0, 1), np.ones(20)])
    gains, biases = (
        np.exp((inputs @ CALIBRATION.gain_coefficients).clip(max=0.1)),
        inputs @ CALIBRATION.bias_coefficients,
    )
    logits, log_gains = CALIBRATION.external_coefficients @ np.column_stack([inputs, excesses]).T
    expected = np.empty((3, 20))
    for p, r in np.ndindex(expected.shape):
        builtin = (templates[p].embedding @ templates[r].embedding - biases[p] * biases[r]) * gains[p] * gains[r]
        expected[p, r] = builtin
        if has_embedder:
            external = templates[p].external.embedding @ templates[r].external.embedding
            fused = 0.3 * builtin + 0.5 * external * np.exp(log_gains[p] + log_gains[r])
            expected[p, r] += (fused - builtin) / (1 + np.exp(-logits[p])) / (1 + np.exp(-logits[r]))
    faces = References.from_templates(templates)
    actual = RECOGNIZER.compute_similarities(faces.select_rows(slice(3)), faces, threads)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_calibration_with_missing_array_is_refused(tmp_path, monkeypatch):
    np.savez(tmp_path / "calibration.npz", quality_ranges=CALIBRATION.quality_ranges)
    monkeypatch.setenv("FACEWARP_MODELS", str(tmp_path))
    with pytest.raises(fw.InputError, match=r"calibration\.npz: a calibration must have the arrays"):
        load_calibration()


def test_warp_scores_find_mate_and_ignore_occluded_cells(orl):
    mask = np.indices((32, 32))[0] < 18

    def load_input(person, photo):
        return reranking.WarpInput(cv2.resize(fw.crop(orl / f"s{person}/{photo}.pgm"), (96, 96)), mask)

    references = [load_input(person, 1) for person in range(2, 7)]
    scores = []
    for seed in 0, 1:
        probe = load_input(4, 2)
        probe.crop[72:] = np.random.default_rng(seed).integers(256, size=(24, 96))
        scores.append(reranking.compute_warp_scores(probe, references, reranking.DEFAULT_WARP, 1))
    np.testing.assert_array_equal(*scores)
    assert scores[0].argmax() == 2
