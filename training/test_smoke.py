"""The training commands still run. This needs PyTorch, so it is `make test-training` and no part of `make test`.

Other people's models label the real training photos. Here facewarp's own models replace them.
"""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib import cbook

import facewarp as fw
from facewarp.io.models import Network
from training import fitting, labels, teachers
from training.quantizing import WEIGHT_STEPS, quantize
from training.recognition.gptq import round_weights
from training.recognition.pruning import prune_block
from training.recognition.quantization import prepare_for_quantization
from training.recognition.student import PRelu, create_block

# fitting.export_onnx uses the TorchScript exporter, whose graphs the 8-bit conversion was written for.
pytestmark = pytest.mark.filterwarnings("default::DeprecationWarning")

PORTRAIT = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
COMMANDS = ["sift", *sorted(path.parent.name for path in Path(__file__).parent.glob("*/__main__.py"))]


@pytest.fixture
def run(monkeypatch):
    def run(command, *arguments):
        monkeypatch.setattr(sys, "argv", [command, *map(str, arguments)])
        runpy.run_module(f"training.{command}", run_name="__main__")

    return run


@pytest.fixture
def train(run, tmp_path, monkeypatch):
    """Runs a command on copies of one portrait, and makes facewarp use the models that it writes."""
    for name in "data/canada/1.jpg", "data/canada/2.jpg", "other/1.jpg", "other/2.jpg":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(PORTRAIT, tmp_path / name)
    monkeypatch.chdir(tmp_path)

    def train(command, *arguments):
        arguments_prefix = "data", "--fairface", "other", "--teachers", "none", "--work", "work", "--out", "out"
        run(command, *arguments_prefix, "--threads", 1, *arguments)
        monkeypatch.setenv("FACEWARP_MODELS", str(tmp_path / "out"))

    return train


@pytest.fixture(autouse=True)
def mock_labelers(monkeypatch):
    face = fw.locate(PORTRAIT)
    left, right, mouth = (complex(*part) for part in (face.left_eye, face.right_eye, face.mouth))
    mesh = np.zeros((478, 3), np.float32)
    mesh[labels.MESH_INDICES, :2] = np.repeat([face.left_eye, face.right_eye, face.mouth], [8, 8, 2], axis=0)
    five_points = np.array([left, right, (left + right + 2 * mouth) / 4, mouth - 30, mouth + 30], np.complex64)
    monkeypatch.setattr(labels, "predict_meshes", lambda photos: np.array([mesh] * len(photos)))
    monkeypatch.setattr(
        teachers, "detect_landmarks", lambda _, work, name, photos: np.array([five_points] * len(photos))
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_command_prints_help(run, command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(command, "--help")
    assert "--work" in capsys.readouterr().out


def test_network_trains_resumes_and_exports(tmp_path):
    torch.manual_seed(0)
    inputs, checkpoint = torch.randn(16, 2, 4, 4), tmp_path / "net.safetensors"
    targets, steps = inputs[:, :1] - inputs[:, 1:], []

    def train_until(last):
        def compute_losses(step):
            steps.append(step)
            return {"error": (net(inputs) - targets).square().mean()}

        fitting.fit_network(net := torch.nn.Conv2d(2, 1, 1), compute_losses, last, checkpoint, 0.2)
        return net

    train_until(60)
    fitting.export_onnx(train_until(120), (2, 4, 4), path := tmp_path / "net.onnx")
    assert steps == list(range(120))
    np.testing.assert_allclose(Network(path.read_bytes(), path.name)(inputs.numpy()), targets, atol=0.1)


def test_prelu_gradient_passes_gradcheck():
    torch.manual_seed(0)
    layer, x = PRelu(3).double(), torch.randn(2, 3, 4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, _: layer(x), (x, layer.weight))


@torch.no_grad()
def test_quantized_block_matches_float_block(tmp_path):
    torch.manual_seed(0)
    block, x = create_block("fine0"), torch.randn(8, 3, 48, 48)
    for layer in block.modules():
        if isinstance(layer, PRelu):
            layer.weight.uniform_(-1.5, 1.5)
    expected = block(x).numpy()
    prepare_for_quantization(torch.nn.ModuleDict({"only": block}), x)
    fitting.export_onnx(block, x.shape[1:], path := tmp_path / "net.onnx")
    quantize(path, x.numpy())
    assert (Network(path.read_bytes(), path.name)(x.numpy()) - expected).std() < 0.06 * expected.std()


@torch.no_grad()
def test_gptq_rounds_to_grid_with_lower_error_than_nearest():
    torch.manual_seed(0)
    layer, x = torch.nn.Conv2d(32, 16, 1), torch.randn(4, 1, 16, 16) + 0.2 * torch.randn(4, 32, 16, 16)
    expected, step = layer(x), layer.weight.abs().amax(1, keepdim=True) / WEIGHT_STEPS
    nearest = torch.conv2d(x, step * (layer.weight / step).round(), layer.bias)
    round_weights(layer, x)
    np.testing.assert_allclose(layer.weight / step, (layer.weight / step).round(), atol=1e-3)
    assert (layer(x) - expected).std() < 0.5 * (nearest - expected).std()


@torch.no_grad()
def test_pruning_removes_duplicate_units_losslessly():
    torch.manual_seed(0)
    wide, narrow, x = create_block("fine1", 1.5), create_block("fine1"), torch.randn(4, 128, 12, 12)
    order = torch.randperm(192)
    for weights in wide.units.parameters():
        weights[order[:64]] = weights[order[64:128]]
    prune_block(wide, narrow, x)
    np.testing.assert_allclose(narrow(x), wide(x), atol=1e-3)


def test_fitted_pca_is_used_by_warp(train):
    bundled_result = fw.warp(PORTRAIT, fw.crop(PORTRAIT), "zow").energy
    train("sift")
    assert fw.warp(PORTRAIT, fw.crop(PORTRAIT), "zow").energy != bundled_result
