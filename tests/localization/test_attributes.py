import dataclasses
import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest

import facewarp as fw
from facewarp.imaging.geometry import SimilarityTransform
from facewarp.io.models import Network
from facewarp.localization import Face, close_up, outline
from facewarp.localization.crops import CropSpec


def to_image_points(face, *points):
    """Points in the face's units: the eyes are at ±0.5, and the mouth at 1.1j."""
    return (complex(*face.left_eye) + complex(*face.right_eye)) / 2 + face.transform.axis * np.array(points)


def paint_rectangle(photo, face, first, last, fill):
    (x0, y0), (x1, y1) = ((round(z.real), round(z.imag)) for z in to_image_points(face, first, last))
    result = photo.copy()
    result[y0:y1, x0:x1] = (
        np.random.default_rng(0).integers(256, size=(y1 - y0, x1 - x0, 1)) if fill == "noise" else fill
    )
    return result


@pytest.fixture
def runs(monkeypatch):
    """The names of the networks that are run from now on."""
    names, outputs = [], Network.run
    monkeypatch.setattr(Network, "run", lambda self, batch: names.append(Path(self._path).name) or outputs(self, batch))
    return names


@pytest.mark.parametrize("turns", range(4))
def test_crop_spec_samples_its_grid(turns):
    ramps = np.dstack([*np.meshgrid(np.arange(200), np.arange(240)), np.zeros((240, 200))]).astype(np.uint8)
    layout, frame = CropSpec(40, 48, pixels_per_unit=10, y_offset=0.4), SimilarityTransform(100 + 110j, 24 + 7j)
    cutout, points = layout.crop(np.rot90(ramps, -turns).copy(), frame, 90 * turns), layout.compute_grid(frame)
    assert np.abs(cutout[..., 0] + 1j * cutout[..., 1] - points).max() < 1.5
    coarse = layout.compute_grid(frame, 4).real.astype(np.float32)
    assert layout.sample(coarse, frame, points[4:-4, 4:-4]) == pytest.approx(points.real[4:-4, 4:-4], abs=0.3)


def test_close_up_describes_portrait(photo, face):
    attributes = close_up(photo, face)
    assert min(attributes.glasses, *attributes.eyes_open) > 0.5 > max(attributes.sunglasses, attributes.face_covered)
    assert max(abs(attributes.yaw), abs(attributes.pitch), *map(abs, attributes.gaze)) < 15
    assert attributes.visible_share > 0.85
    assert np.abs(np.subtract(attributes.pupils, [(223, 191), (304, 187)])).max() < 4
    assert abs(attributes.chin[1] - 333) < 12
    for lids, pupil in zip(attributes.eyelids, attributes.pupils, strict=True):
        assert cv2.pointPolygonTest(np.float32(lids), pupil, False) > 0
    assert cv2.pointPolygonTest(np.float32(attributes.lips), face.mouth, False) > 0
    report = fw.quality(photo, face)
    assert (report.gaze, report.pitch, report.visible) == (attributes.gaze, face.pitch, attributes.visible_share)


def test_visible_is_high_only_on_face(photo, face):
    attributes = close_up(photo, face)
    assert attributes.visible(to_image_points(face, -0.5, 0.5, 0.6j, 1.1j, -0.6 + 0.7j)).min() > 0.7
    assert attributes.visible(to_image_points(face, -1.1j, 2.1j, -1.3 + 1.6j, 3, -400)).max() < 0.3
    assert attributes.visible(np.zeros((3, 0, 2), complex)).shape == (3, 0, 2)
    eye = face.left_eye
    assert attributes.visible([eye]) == attributes.visible([complex(*eye)])
    assert attributes.visible(np.full(70_000, to_image_points(face, 0.6j)[0])).min() > 0.7


@pytest.mark.parametrize("fill", [0, 128, 255, (150, 200, 230), "noise"])
def test_visible_is_low_on_occlusion(photo, face, fill):
    eyes, mouth = to_image_points(face, -0.5, 0.5), to_image_points(face, 1.1j, 0.4 + 1.2j)
    attributes = close_up(paint_rectangle(photo, face, -1 + 0.65j, 1 + 1.9j, fill), face)
    assert attributes.visible(mouth).max() < 0.2 < 0.7 < attributes.visible(eyes).min()
    assert attributes.face_covered > 0.5 and attributes.visible_share < 0.7
    attributes = close_up(paint_rectangle(photo, face, -1 - 0.3j, 1 + 0.35j, fill), face)
    assert attributes.visible(eyes).max() < 0.2 < 0.7 < attributes.visible(mouth).min()


def test_visible_ignores_shadow(photo, face):
    light = np.interp(np.arange(photo.shape[1]), to_image_points(face, -0.2, 0.3).real, [1, 0.08])[:, None]
    attributes = close_up((photo * light).astype(np.uint8), face)
    assert attributes.visible_share > 0.8 and max(attributes.face_covered, attributes.sunglasses) < 0.5


def test_close_up_accepts_gray_crop_with_given_eyes(photo, face):
    x, y = int(face.left_eye[0]) - 40, int(face.left_eye[1]) - 50
    crop = cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY)[y : y + 170, x : x + 160]
    given = Face.from_eyes(*np.subtract([face.left_eye, face.right_eye], (x, y)).tolist())
    attributes = close_up(crop, given)
    assert np.abs(np.add(attributes.pupils, (x, y)) - face.pupils).max() < 2
    assert attributes.face_covered < 0.5
    assert attributes.visible([80 + 100j, 80 + 172j]).round().tolist() == [1, 0]
    assert (given.pupils, given.pitch) == ((given.left_eye, given.right_eye), 0)


def test_close_up_is_mirror_symmetric(photo, face):
    mirrored = photo[:, ::-1]
    attributes, other = close_up(photo, face), close_up(mirrored, fw.locate(mirrored))
    assert np.abs(np.abs(np.subtract(other.pupils[::-1], (photo.shape[1] - 1, 0))) - attributes.pupils).max() < 2
    assert abs(attributes.yaw + other.yaw) < 8 and abs(attributes.gaze[0] + other.gaze[0]) < 10


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_close_up_is_rotation_invariant(photo, face, turns):
    turned, same = np.rot90(photo, -turns), dataclasses.replace(face, rotation=90 * turns)
    expected = close_up(photo, dataclasses.replace(face, measurements=None))
    assert np.abs(np.subtract(close_up(turned, same).pupils, expected.pupils)).max() < 0.3
    assert outline(turned, same).crown == pytest.approx(outline(photo, face).crown, abs=2)
    assert np.abs(fw.crop(turned, face=same).astype(int) - fw.crop(photo, face=face)).mean() < 1


def test_networks_run_once_on_demand(photo, runs):
    face = fw.locate(photo)
    assert face.bbox and face.landmarks.shape == (5, 2)
    assert not {"eye.onnx", "closeup.onnx"} & set(runs)
    runs.clear()
    assert face.refined
    assert set(runs) == {"eye.onnx"}
    runs.clear()
    for _ in range(2):
        assert face.pitch == fw.quality(photo.copy(), face, others=()).pitch
        assert outline(photo, face).chin == close_up(photo, face).chin
        assert face.pupils == close_up(photo, face).pupils
    assert sorted(runs) == ["closeup.onnx", "matte.onnx"]


def test_face_is_independent_of_photo_buffer(photo, face):
    frame = photo.copy()
    detected = fw.locate(frame)
    frame[:] = 0
    saved = pickle.dumps(detected)
    assert pickle.loads(saved).pupils == face.pupils
    assert len(saved) < 100_000


def test_close_up_rejects_invalid_face(photo):
    for measure in close_up, outline:
        with pytest.raises(fw.InputTypeError):
            measure(photo, (1, 2))
        with pytest.raises(fw.InputError, match="not inside"):
            measure(photo, Face.from_eyes((900, 50), (960, 50)))


def test_crop_matches_center_of_token(photo, face):
    eyes = face.left_eye, face.right_eye
    difference = np.abs(fw.crop(photo, eyes=eyes).astype(int) - fw.normalize(photo, eyes=eyes)[86:248, 52:188])
    assert difference.mean() < 0.05 and difference.max() <= 255 / 32  # OpenCV rounds points to 1/32 of a pixel
    assert np.array_equal(fw.crop(photo), fw.crop(photo, face=face))
    with pytest.raises(fw.NoFaceError):
        fw.crop(np.zeros((80, 80), np.uint8))


def test_crop_scale_is_independent_of_yaw():
    rows = np.repeat(np.arange(250, dtype=np.uint8)[:, None], 250, axis=1)
    front, turned = (Face((120 - half, 100), (120 + half, 100), (120, 155), (0, 0, 1, 1)) for half in (25, 8))
    assert np.array_equal(fw.crop(rows, face=front), fw.crop(rows, face=turned))


def test_close_up_measures_real_pose(data):
    front, left, right, smiling = (
        close_up(photo, fw.locate(photo)) for photo in (data / f"london/002_{view:02}.jpg" for view in (3, 2, 4, 8))
    )
    assert left.yaw < -25 and right.yaw > 25 and abs(front.yaw) < 8
    assert left.gaze[0] < -20 and right.gaze[0] > 20 and abs(front.gaze[0]) < 8
    assert front.mouth_open < 0.5 < smiling.mouth_open
