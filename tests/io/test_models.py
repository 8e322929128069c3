import pickle

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import facewarp as fw
from facewarp.io import models

WEIGHTS = np.arange(2048, dtype=np.float32).reshape(1, 1, 32, 64)


def write_model(path, input_type=onnx.TensorProto.FLOAT, **options):
    """Write a model that adds `WEIGHTS` to its input."""
    graph = helper.make_graph(
        [helper.make_node("Cast", ["x"], ["f"], to=onnx.TensorProto.FLOAT), helper.make_node("Add", ["f", "w"], ["y"])],
        "add",
        [helper.make_tensor_value_info("x", input_type, WEIGHTS.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, WEIGHTS.shape)],
        [numpy_helper.from_array(WEIGHTS, "w")],
    )
    path.parent.mkdir(exist_ok=True)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)]), path, **options)
    return path


@pytest.fixture
def external_data_model(tmp_path, monkeypatch):
    """A model with its weights in a second file. The current directory has other weights under that name."""
    path = write_model(tmp_path / "modèles" / "add.onnx", save_as_external_data=True, location="weights.bin")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.bin").write_bytes(bytes(WEIGHTS.nbytes))
    return path


def test_network_reads_external_data_beside_model(external_data_model):
    network = models.Network(external_data_model.read_bytes(), external_data_model)
    for copy in network, pickle.loads(pickle.dumps(network)):
        np.testing.assert_array_equal(copy(np.ones_like(WEIGHTS)), WEIGHTS + 1)


def test_load_bundled_network_reads_external_data_of_override(external_data_model, monkeypatch):
    monkeypatch.setenv("FACEWARP_MODELS", str(external_data_model.parent))
    np.testing.assert_array_equal(models.load_bundled_network("add")(np.ones_like(WEIGHTS)), WEIGHTS + 1)


def test_network_names_missing_external_data(external_data_model):
    external_data_model.with_name("weights.bin").unlink()
    with pytest.raises(fw.InputError, match=r"weights\.bin"):
        models.Network(external_data_model.read_bytes(), external_data_model)


def test_network_needs_no_directory_without_external_data(tmp_path):
    """A pickled network is loaded on machines that lack its path."""
    network = models.Network(write_model(tmp_path / "add.onnx").read_bytes(), tmp_path / "missing" / "add.onnx")
    np.testing.assert_array_equal(network(np.ones_like(WEIGHTS)), WEIGHTS + 1)


def test_network_passes_uint8_input(tmp_path):
    path = write_model(tmp_path / "add.onnx", onnx.TensorProto.UINT8)
    np.testing.assert_array_equal(
        models.Network(path.read_bytes(), path)(np.ones(WEIGHTS.shape, np.uint8)), WEIGHTS + 1
    )


def test_write_arrays_replaces_only_archive_with_same_names(tmp_path):
    for value in 1, 2:
        models.write_arrays(tmp_path / "model.npz", {"mean": value})
    assert models.read_arrays(tmp_path / "model.npz") == {"mean": 2}
    np.savez(tmp_path / "results.npz", scores=[1])
    with pytest.raises(fw.ExistingFileError):
        models.write_arrays(tmp_path / "results.npz", {"mean": 1})
