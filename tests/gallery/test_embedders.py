import sqlite3
import sys
import types
from contextlib import closing

import cv2
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import facewarp as fw
from devtools.paths import BASELINE_DIRECTORY
from facewarp.io.images import read_image
from facewarp.io.models import load_bundled_model
from facewarp.recognition import external
from facewarp.recognition.embedding import compute_cells
from facewarp.recognition.preprocessing import align_face


def embed_as_thumbnail(face):
    """An embedding that depends more on illumination than on identity."""
    assert (face.shape, face.dtype) == ((112, 112, 3), np.uint8)
    return cv2.resize(face, (8, 8), interpolation=cv2.INTER_AREA).ravel() - 127.5


def embed_with_builtin_network(face):
    return compute_cells(face).sum((0, 1))


def read_embedder_setting(path):
    with closing(sqlite3.connect(path)) as connection:
        return dict(connection.execute("SELECT * FROM settings")).get("embedder")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The built-in network, wrapped in the input convention of ArcFace."""
    network = onnx.load_from_string(load_bundled_model("recognizer.onnx", lambda content, name: content))
    graph = network.graph
    front = onnx.parser.parse_graph(f"""
        front (float[1, 3, 112, 112] view) => (float face) <float steps = {{16}}, float contrast = {{7}}> {{
            scaled = Mul(view, steps)
            levels = Round(scaled)  # so that it sees nothing in a wrong range
            brightness = GlobalAveragePool(levels)
            centred = Sub(levels, brightness)
            {graph.input[0].name} = Div(centred, contrast)
        }}""")
    nodes, weights = [*front.node, *graph.node], [*front.initializer, *graph.initializer]
    graph.CopyFrom(helper.make_graph(nodes, "model", front.input, graph.output[:1], weights))
    onnx.save(network, path := tmp_path_factory.mktemp("model") / "model.onnx")
    return path


def test_embedder_accepts_channel_order_and_range(model, portrait, tmp_path):
    """The same model, converted to expect BGR from 0 to 255."""
    other = onnx.load(model)
    mixing = np.eye(3, dtype=np.float32)[::-1, :, None, None] / 127.5
    other.graph.initializer.extend(
        map(numpy_helper.from_array, (mixing, np.full(3, -1, np.float32)), "wb", strict=False)
    )
    other.graph.node.insert(0, helper.make_node("Conv", ["bytes", "w", "b"], [other.graph.input[0].name]))
    other.graph.input[0].name = "bytes"
    onnx.save(other, path := tmp_path / "模型.onnx")
    aligned_crop = align_face(read_image(portrait), fw.locate(portrait))
    expected, configured = (external.load_embedder(spec) for spec in (model, f"{path}:BGR:0..255"))
    np.testing.assert_allclose(configured(aligned_crop), expected(aligned_crop), atol=1e-3)
    assert configured.name == f"{path}:BGR:0..255"
    with pytest.raises(fw.EmbedderError, match=r"self-test.*0\.\.255"):
        external.load_embedder(path)


@pytest.mark.parametrize(
    ("address", "revision"),
    [("hf://owner/faces/onnx/m.onnx", None), ("https://huggingface.co/owner/faces/blob/v2/onnx/m.onnx:rgb", "v2")],
)
def test_embedder_address_is_downloaded_by_huggingface_hub(model, monkeypatch, address, revision):
    requests = []
    hub = types.SimpleNamespace(hf_hub_download=lambda **fields: requests.append(fields) or model)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert fw.Gallery(embedder=address).embedder == address
    assert requests == [{"repo_id": "owner/faces", "revision": revision, "filename": "onnx/m.onnx"}]


def test_embedder_function_receives_arcface_alignment(portrait):
    received_faces = []
    fw.Gallery(embedder=lambda face: received_faces.append(face) or embed_with_builtin_network(face)).add(
        "Ada", portrait
    )
    face = fw.locate(received_faces[-1])
    np.testing.assert_allclose(
        [face.left_eye, face.right_eye, face.mouth], [(38.3, 51.7), (73.5, 51.5), (56.1, 92.3)], atol=4
    )


def test_gallery_records_and_clears_embedder(path, model, make_variant):
    with fw.Gallery(path) as gallery:
        gallery.add("Ada", make_variant(0))
        builtin_score = gallery.identify(make_variant(1)).uncapped_score
    with fw.Gallery(path, model) as gallery:
        fused_score = gallery.identify(make_variant(1)).uncapped_score
    with pytest.warns(UserWarning, match="was not passed"), fw.Gallery(path) as gallery:
        assert (gallery.embedder, gallery.identify(make_variant(1)).uncapped_score) == (None, builtin_score)
    with fw.Gallery(path, model) as gallery:
        assert (gallery.embedder, gallery.identify(make_variant(1)).uncapped_score) == (str(model), fused_score)
    assert fused_score != builtin_score
    with fw.Gallery(path, embedder=False) as gallery:
        assert gallery.identify(make_variant(1)).uncapped_score == builtin_score
    assert fw.Gallery(path).embedder is None
    assert read_embedder_setting(path) is None


@pytest.mark.parametrize("name", ["dlib", "function:thumbnail", "model.onnx", "hf://owner/faces/model.onnx"])
def test_recorded_embedder_is_reported_but_never_loaded(path, make_variant, monkeypatch, name):
    with fw.Gallery(path) as gallery:
        gallery.add("Ada", make_variant(0))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("REPLACE INTO settings VALUES ('embedder', ?)", (name,))
    monkeypatch.setattr(external, "_load_onnx_embedder", lambda path: pytest.fail(f"{path} was opened"))
    warnings = []
    with fw.Gallery(path, warn=warnings.append) as gallery:
        assert gallery.identify(make_variant(1)).person == "Ada"
        gallery.add("Ada", make_variant(2))
    assert [name in warning for warning in warnings] == [True]
    assert read_embedder_setting(path) == name


def test_embedder_setting_is_changed_only_by_enroll(run_cli, path, model, portrait):
    run_cli("enroll", path, portrait)
    run_cli("identify", path, portrait, "--embedder", model)
    assert read_embedder_setting(path) is None
    run_cli("enroll", path, "--embedder", model)
    assert "its embedder is now" in run_cli.stderr
    run_cli("identify", path, portrait, "--embedder", "none")
    run_cli("identify", path, portrait)
    assert "remembers the embedder" in run_cli.stderr
    assert read_embedder_setting(path) == str(model)
    run_cli("enroll", path, "--embedder", "none")
    assert read_embedder_setting(path) is None


def test_failing_embedder_blames_no_photo(path, make_variant):
    with fw.Gallery(path) as gallery:
        gallery.add("Ada", make_variant(0))
    factor = [1]
    with fw.Gallery(path, lambda face: factor[0] * embed_with_builtin_network(face), preload=False) as gallery:
        factor[0] = np.nan
        for call in gallery.load, lambda: gallery.add_all([fw.Entry("Bo", make_variant(1))]):
            with pytest.raises(fw.EmbedderError, match="embedder") as raised:
                call()
            assert "remove" not in str(raised.value)


@pytest.mark.parametrize(
    "embedder", [embed_as_thumbnail, lambda face: [1, 1], lambda face: [0, 0], lambda face: face[0, :2]]
)
def test_embedder_self_test_rejects_uninformative_model(embedder):
    with pytest.raises(fw.EmbedderError, match="self-test"):
        fw.Gallery(embedder=embedder)


def test_builtin_network_as_embedder_is_not_counted_twice(get_photo):
    builtin_score, doubled_score = (
        fw.compare(get_photo(0), get_photo(0, 1), embedder).uncapped_score
        for embedder in (None, embed_with_builtin_network)
    )
    assert doubled_score == pytest.approx(builtin_score, rel=0.15)


@pytest.mark.parametrize("result", [None, "text", [np.nan, 1], 3])
def test_embedder_with_invalid_output_is_rejected(result):
    with pytest.raises(fw.InputError, match="embedder"):
        fw.Gallery(embedder=lambda face: result)


def test_third_party_embedder_accepts_only_mated_lfw_probes(data):
    if not (model := BASELINE_DIRECTORY / "mobilefacenet.onnx").exists():
        pytest.skip("needs the baseline models: set FACEWARP_PEERS")
    task = fw.evaluation.read_task(data / "photos-lfw.csv")
    enrolled = {sample.person: sample.path for sample in task.gallery[:15]}
    probes = [probe for probe in task.probes if probe.person in enrolled]
    with fw.Gallery(embedder=model) as gallery:
        gallery.add_all([fw.Entry(*pair) for pair in enrolled.items()], strict=False)
        assert sum(m.person == probe.person for probe in probes for m in gallery.identify_all(probe.path)) >= 13
        assert not any(gallery.identify(probe.path) for probe in [p for p in task.probes if p.is_non_mated][:25])


def test_invalid_embedder_is_not_recorded(path, tmp_path):
    (tmp_path / "broken.onnx").write_bytes(b"not a model")
    with pytest.raises(fw.InputError, match=r"broken\.onnx"):
        fw.Gallery(path, tmp_path / "broken.onnx")
    assert fw.Gallery(path).embedder is None
