"""Tests of the detector's training. They need PyTorch, so they are part of `make test-training`."""

import numpy as np
import pytest
import torch

from training.detection.annotations import LABEL_DTYPE
from training.detection.networks import Detector
from training.detection.shards import encode_shard, load_examples
from training.detection.synthesis import _render_view


@pytest.mark.parametrize("scale", [0.3, 0.5, 1, 2])
def test_rendered_view_keeps_labels_on_their_pixels(tmp_path, scale):
    bgr, labels = np.zeros((400, 400, 3), np.uint8), np.zeros(1, LABEL_DTYPE)
    bgr[192:208, 152:168, 2] = bgr[192:208, 232:248, 1] = 255  # a red left eye and a green right eye
    labels["points"] = (199.5, 210), (159.5, 199.5), (239.5, 199.5), (200, 230), (170, 260), (230, 260)
    labels["size_wh"], labels["score"] = 160, 1
    np.savez(tmp_path / "faces-0.npz", **encode_shard([(bgr, labels, 0.5)], 100))
    (example,), rng = load_examples(tmp_path, "faces"), np.random.default_rng(0)
    for _ in range(20):
        view, (label,) = _render_view(
            rng, example, np.full(2, 100), scale, np.full(2, 128), np.full(2, 256), replicates_border=True
        )
        weights = view[..., :2].clip(60) - 60.0
        red, green = np.einsum("iyx,yxc->ci", np.indices(view.shape[:2])[::-1], weights) / weights.sum((0, 1))[:, None]
        expected = sorted([red.tolist(), green.tolist()])  # after a flip, the green eye is the left one
        assert label["points"][1:3] == pytest.approx(np.array(expected), abs=0.5)


def test_fold_input_normalization_preserves_outputs():
    torch.manual_seed(0)
    detector, images = Detector().eval(), 255 * torch.rand(1, 64, 96, 3)
    expected = detector.extract_features(images)
    detector.fold_input_normalization()
    torch.testing.assert_close(detector.extract_features(images), expected, rtol=1e-4, atol=1e-5)
