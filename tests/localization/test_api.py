import contextlib
import csv
import dataclasses
import io
import json
import math
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import facewarp
from facewarp.errors import InputError, MissingDependencyError, NoFaceError
from facewarp.io.images import read_image
from facewarp.localization import Face, locate, locate_all, locate_baseline, upright
from facewarp.localization.paper import cascade

EYES = np.array([(223.0, 193.5), (307.5, 190.5)])  # of the portrait, by dlib's five points
both_pipelines = pytest.mark.parametrize("pipeline", ["default", "paper"])


def compute_eye_error(face, truth=EYES):
    return np.linalg.norm([face.left_eye, face.right_eye] - truth, axis=1).max() / math.dist(*truth)


def resize_image(pixels, scale):
    return cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


@both_pipelines
@pytest.mark.parametrize("turns", range(4))
def test_locate_sets_rotated_photo_upright(photo, pipeline, turns):
    turned = np.rot90(photo, -turns)
    face = locate(turned, pipeline=pipeline)
    assert face.rotation == 90 * turns
    assert compute_eye_error(face) < 0.1
    assert np.array_equal(upright(turned, face), photo)
    x, y, width, height = face.box
    assert (
        np.abs(
            face.thumbnail - cv2.resize(photo[y:, x:][:height, :width], face.thumbnail.shape[1::-1]).astype(int)
        ).mean()
        < 4
    )


@pytest.mark.parametrize("scale", [0.25, 0.6, 6])
def test_locate_returns_full_size_coordinates(photo, scale):
    assert compute_eye_error(locate(resize_image(photo, scale)), (EYES + 0.5) * scale - 0.5) < 0.06


@pytest.mark.parametrize("degrees", [-40, -25, 25, 40])
def test_locate_measures_roll(photo, face, degrees):
    matrix = cv2.getRotationMatrix2D((256, 250), -degrees, 1)
    rolled = locate(cv2.warpAffine(photo, matrix, (512, 600)))
    assert compute_eye_error(rolled, EYES @ matrix[:, :2].T + matrix[:, 2]) < 0.06
    assert rolled.roll == pytest.approx(face.roll + degrees, abs=2)


@pytest.mark.parametrize("degrees", [-25, 25])
def test_paper_pipeline_handles_roll(photo, degrees):
    matrix = cv2.getRotationMatrix2D((256, 250), -degrees, 1)
    rolled = locate(cv2.warpAffine(photo, matrix, (512, 600)), pipeline="paper")
    assert compute_eye_error(rolled, EYES @ matrix[:, :2].T + matrix[:, 2]) < 0.1


@pytest.mark.parametrize(("part", "area"), [("left_eye", np.s_[160:220, 185:258]), ("mouth", np.s_[245:330, 195:340])])
def test_locate_marks_occluded_part_as_guessed(photo, face, part, area):
    occluded = photo.copy()
    occluded[area] = 90
    detected = locate(occluded)
    assert (face.guessed, face.refined) == ((), True)
    assert (detected.guessed, detected.refined) == ((part,), part == "mouth")
    assert compute_eye_error(detected) < 0.15


@pytest.mark.parametrize(("offset", "half"), [(0, (0.35, 0.25)), (0.5 + 1.15j, (0.7, 0.4))], ids=["eye", "mouth"])
def test_locate_keeps_eyes_beside_occlusion(get_photo, offset, half):
    errors = []
    for person in range(12):
        pixels = np.array(read_image(get_photo(person)))
        unoccluded = locate(pixels)
        center = complex(*unoccluded.left_eye) + offset * unoccluded.transform.axis
        corners = [(center.real, center.imag) + sign * unoccluded.size * np.array(half) for sign in (-1, 1)]
        (left, top), (right, bottom) = np.rint(corners).astype(int)
        pixels[top:bottom, left:right] = (0, 128, 255)[person % 3]
        errors.append(compute_eye_error(locate(pixels), np.array([unoccluded.left_eye, unoccluded.right_eye])))
    assert np.median(errors) < 0.08 and max(errors) < 0.25


@both_pipelines
def test_locate_clips_box_to_tight_crop(photo, pipeline):
    face = locate(photo[130:320, 185:345], pipeline=pipeline)
    x, y, width, height = face.box
    assert 0 <= x < x + width <= 160
    assert 0 <= y < y + height <= 190
    assert compute_eye_error(face, EYES - (185, 130)) < 0.1


@both_pipelines
@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (700, 2), (30, 30), (240, 320, 3), (20, 40_000)])
def test_locate_all_accepts_faceless_image_of_any_shape(pipeline, shape):
    for pixels in np.zeros(shape, np.uint8), np.random.default_rng(0).integers(0, 256, shape, np.uint8):
        assert locate_all(pixels, pipeline=pipeline) == []


def test_no_face_error_names_file(photo, tmp_path):
    Image.fromarray(photo[380:]).save(tmp_path / "uniform.png")
    with pytest.raises(NoFaceError, match=r"uniform\.png"):
        locate(tmp_path / "uniform.png")


def test_locate_finds_face_at_end_of_wide_image(photo):
    wide = np.zeros((600, 33_500), np.uint8)
    wide[:, -512:] = photo[..., 1]
    assert compute_eye_error(locate(wide), EYES + np.array([33_500 - 512, 0])) < 0.06


def test_locate_all_finds_each_collage_face_once(photo):
    collage, truths = np.full((900, 1300, 3), 128, np.uint8), []
    for scale, x, y in (1, 400, 100), (0.7, 0, 0), (0.4, 1000, 50), (0.3, 100, 600), (0.22, 1000, 700):
        tile = resize_image(photo, scale)
        collage[y:, x:][: len(tile), : tile.shape[1]] = tile
        truths.append(EYES * scale + (x, y))
    faces = locate_all(collage)
    assert len(faces) == 5
    assert [sum(compute_eye_error(face, truth) < 0.1 for face in faces) for truth in truths] == [1] * 5
    assert faces[0] == locate(collage)
    assert [face.confidence for face in faces[1:]] == sorted((face.confidence for face in faces[1:]), reverse=True)
    large = locate_all(collage, min_relative_size=0.5)
    assert len(large) == 2 and all(
        compute_eye_error(face, truth) < 0.1 for face, truth in zip(large, truths, strict=False)
    )
    assert [face.rotation for face in locate_all(np.rot90(collage))] == [270] * 5


@both_pipelines
def test_locate_is_thread_safe(photo, pipeline):
    photos = [resize_image(photo, 0.3 + 0.02 * (i % 4))[i:] for i in range(8)]
    serial = [locate(pixels, pipeline=pipeline) for pixels in photos]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda pixels: locate(pixels, pipeline=pipeline), photos)) == serial


def test_models_load_from_non_ascii_directory(portrait, face, tmp_path):
    folder = shutil.copytree(Path(facewarp.__file__).parent / "models", tmp_path / "模型é")
    code = "import sys, facewarp.localization as l; print(l.locate(sys.argv[1]).left_eye, 'matplotlib' in sys.modules)"

    def run():
        environment = {**os.environ, "FACEWARP_MODELS": str(folder)}
        return subprocess.run([sys.executable, "-c", code, portrait], env=environment, capture_output=True, text=True)

    assert run().stdout.strip() == f"{face.left_eye} False"
    (folder / "eye.onnx").write_bytes(b"damaged")
    assert f"InputError: {folder / 'eye.onnx'}" in run().stderr


@pytest.mark.parametrize("lacking", ["class", "file"])
def test_paper_pipeline_reports_missing_cascade(monkeypatch, tmp_path, lacking):
    if lacking == "class":
        monkeypatch.delattr(cv2, "CascadeClassifier")
    else:
        monkeypatch.setattr(cv2.data, "haarcascades", str(tmp_path))
    with pytest.raises(MissingDependencyError, match="opencv-python-headless"):
        cascade._load_cascade()


@pytest.mark.parametrize(
    "options",
    [
        {"pipeline": "best"},
        {"appearance": 3},
        {"min_relative_size": math.nan},
        {"min_face_size": 11},
        {"min_face_size": "24"},
        {"min_confidence": 80},
    ],
)
def test_locate_all_rejects_invalid_option(photo, options):
    with pytest.raises(InputError, match=next(iter(options))):
        locate_all(photo, **options)


@pytest.mark.parametrize(
    "eyes",
    [((1, 1), (1, 1)), ((0, math.nan), (9, 0)), ((0,), (9, 0)), (("0", "0"), (9, 0)), ((90, 5), (10, 5)), (1, 2)],
)
def test_from_eyes_rejects_invalid_eyes(eyes):
    with pytest.raises(InputError, match="eyes"):
        Face.from_eyes(*eyes)


def test_face_is_small_frozen_value(photo, face):
    assert not np.shares_memory(face.thumbnail, photo)
    assert len(pickle.dumps(locate(photo))) < 60_000
    assert max(Image.open(io.BytesIO(face._repr_png_())).size) == 96
    assert len({face, locate(photo)}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        face.yaw = 1


def test_to_dict_returns_json_values(photo, face):
    for record in face, Face.from_eyes(*EYES.astype(np.float32)), facewarp.quality(photo, face):
        values = record.to_dict()
        assert repr(json.loads(json.dumps(values, allow_nan=False))) == repr(values)
        assert all(np.array_equal(value, getattr(record, name)) for name, value in values.items())
    assert list(values)[:3] == ["eye_distance", "roll", "yaw"] and values["second_face"] is False
    assert face.to_dict()["box"] == list(face.box)


def test_face_plot_shows_every_stage(photo):
    figure = locate(photo, pipeline="paper").plot(photo)
    labels = {text.get_text() for text in figure.axes[0].get_legend().get_texts()}
    assert labels >= {"candidates", "face", "symmetry line", "detected parts", "eyes and mouth"}
    assert figure.canvas.manager is None
    figure.savefig(io.BytesIO())


@pytest.mark.parametrize(
    ("find", "step", "min_fractions"),
    [
        (locate, 2, (0.88, 0.99, 0.997)),
        (lambda pixels: locate(pixels, pipeline="paper"), 12, (0.75, 0.92, 0.96)),
        (locate_baseline, 24, (0, 0.5, 0.9)),
    ],
)
def test_locate_eye_accuracy_on_bioid(data, find, step, min_fractions):
    rows = list(csv.reader((data / "eyes-bioid-corners.csv").read_text().splitlines()))[1::step]
    errors = np.full(len(rows), np.inf)
    for i, row in enumerate(rows):
        with contextlib.suppress(NoFaceError):  # a missed face counts as wrong
            errors[i] = compute_eye_error(find(read_image(data / row[0])), np.array(row[1:5], float).reshape(2, 2))
    assert ((errors[:, None] <= (0.05, 0.1, 0.25)).mean(axis=0) >= min_fractions).all()


def test_locate_finds_upright_face_in_tight_crops(orl):
    assert {locate(path).rotation for path in orl.glob("*/1.pgm")} == {0}


def test_locate_finds_upright_face_in_lfw(data):
    assert {locate(path).rotation for path in sorted(data.glob("lfw/*.jpg"))[::30]} == {0}


def test_locate_measures_yaw(data):
    yaws = [locate(data / "london" / f"002_0{view}.jpg").yaw for view in range(1, 6)]
    assert yaws == pytest.approx([-90, -45, 0, 45, 90], abs=20)


def test_locate_all_ignores_collar(portrait):
    assert len(facewarp.locate_all(portrait)) == 1
