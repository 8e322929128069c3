"""Tests of the matte's training. They need PyTorch, so they are part of `make test-training`."""

import sys

import numpy as np
import pytest
import torch

from facewarp.imaging.geometry import SimilarityTransform, to_complex
from facewarp.io.images import encode_image
from facewarp.io.models import Network
from facewarp.localization.segmentation import PERSON_CROP
from training.fitting import restore_checkpoint
from training.matte import train
from training.matte.layout import CROP_SHAPE_HW, compute_face_coordinates
from training.matte.network import MatteNetwork
from training.matte.prepare import label_portraits
from training.matte.shards import encode_shard, read_shards
from training.matte.synthesis import select_portraits

pytestmark = pytest.mark.filterwarnings("default::DeprecationWarning")  # from the TorchScript exporter


@pytest.mark.parametrize("stride", [1, 16])
def test_training_layout_equals_person_crop(stride):
    actual = to_complex(compute_face_coordinates(CROP_SHAPE_HW, (0, 0), stride))
    np.testing.assert_allclose(actual, PERSON_CROP.compute_grid(SimilarityTransform(0, 1), stride), atol=1e-5)


def test_shard_keeps_alpha_and_transform_on_their_pixels(tmp_path):
    image = np.zeros((900, 700, 3), np.uint8)
    image[400:440, 330:370] = 255
    (path := tmp_path / "square.png").write_bytes(encode_image(image, "PNG"))
    items = label_portraits([(path, SimilarityTransform(349.5 + 419.5j, 70j))], lambda x: (x[:, :1] + 1) / 2)
    np.savez(tmp_path / "portraits-0.npz", **encode_shard(items))
    ((rgba, (origin, axis)),) = read_shards(tmp_path, "portraits", "RGBA")
    assert axis == pytest.approx(30j)
    for channel in 0, 3:
        assert np.argwhere(rgba[..., channel] > 127).mean(axis=0) == pytest.approx([origin.imag, origin.real], abs=0.6)


def test_select_portraits_drops_teacher_failures():
    images = np.full((3, 240, 200, 4), 255, np.uint8)
    images[1, 20:60, 20:60, 3] = 128  # an undecided patch
    images[2, 150:, :, 3] = 0  # no body
    (portrait,) = select_portraits((image, (100 + 100j, 30)) for image in images)
    assert (portrait.original == 255).all()


def test_train_resumes_and_exports_its_checkpoint(tmp_path, monkeypatch):
    image = np.random.default_rng(0).integers(0, 256, (240, 200, 4), np.uint8)
    image[..., 3] = 255 * (np.abs(np.arange(200) - 100) < 50)
    for kind in "portraits", "backgrounds":
        np.savez(tmp_path / f"{kind}-0.npz", **encode_shard([(image, (100 + 100j, 30))]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "_STATISTICS_EXAMPLE_COUNT", 8)
    for steps in "2", "3":
        options = "--checkpoint=last.safetensors", "--out=out", "--batch-size=2", "--steps", steps
        monkeypatch.setattr(sys, "argv", ["train", ".", *options])
        train.main()
    network, inputs = MatteNetwork().eval(), 255 * torch.rand(1, *CROP_SHAPE_HW, 3)
    assert restore_checkpoint(network, tmp_path / "out/checkpoint.safetensors") == 3
    exported = Network((tmp_path / "out/matte.onnx").read_bytes(), "matte.onnx")
    np.testing.assert_allclose(exported(inputs.numpy()), network(inputs).detach(), atol=0.1)
