"""Which faces are detected, and which things are not."""

import csv
import tracemalloc

import cv2
import numpy as np
import pytest

from facewarp.errors import InputError, NoFaceError
from facewarp.io.images import read_image, read_rgb
from facewarp.localization import Face, locate, locate_all, quality, upright


def count_misses(paths):
    return sum(not (faces := locate_all(path, min_relative_size=1)) or faces[0].rotation != 0 for path in paths)


def make_id_card(portrait, second, strength):
    """A portrait on a lined card, and beside it a second one at three quarters of the size."""
    height, width = portrait.shape[:2]
    rows, columns = np.mgrid[:height, : 2 * width]
    image = (228 + 10 * np.sin(rows / 2 + 3 * np.sin(columns / 25)))[..., None] * np.array([0.95, 1, 1.05])
    small = cv2.resize(second, (3 * width // 4, 3 * height // 4), interpolation=cv2.INTER_AREA)
    region = image[20:, width + 20 :][: small.shape[0], : small.shape[1]]
    region += strength * (small - region)
    image[:, :width] = portrait
    return image.astype(np.uint8)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_locate_all_finds_faces_of_mixed_rotation(photo, face, turns):
    image = np.hstack([photo[:512], np.rot90(photo[:512], -turns)])
    faces = sorted(locate_all(image), key=lambda detected: detected.rotation)
    assert [detected.rotation for detected in faces] == [0, 90 * turns]
    for detected in faces:
        x, y = np.rint(np.subtract(detected.left_eye, face.left_eye) / 512).astype(int) * 512
        assert np.array_equal(upright(image, detected)[y : y + 512, x : x + 512], photo[:512])
        assert detected.left_eye == pytest.approx(np.add(face.left_eye, (x, y)), abs=4)
    assert quality(image).second_face


@pytest.mark.parametrize("strength", [0.4, 0.55])
def test_locate_all_ignores_ghost_image(photo, face, strength):
    image = make_id_card(photo, photo, strength)
    (detected,) = locate_all(image)
    assert detected.left_eye == pytest.approx(face.left_eye, abs=3)
    assert not quality(image).second_face
    assert len(locate_all(image[:, photo.shape[1] :])) == 1  # alone, it is a face


def test_locate_all_ignores_mouth_and_chin(get_photo):
    assert [len(locate_all(get_photo(person))) for person in range(40)] == [1] * 40


def test_locate_all_ignores_corner_of_smile(get_photo):
    smiling = read_image(get_photo(0))
    assert [len(locate_all(smiling[shift:])) for shift in range(40)] == [1] * 40


def test_locate_all_finds_adjacent_faces(get_photo):
    pairs = (
        np.hstack([read_image(get_photo(person + 1)), read_image(get_photo(person, 1))])[::2, ::2]
        for person in range(39)
    )
    assert [len(locate_all(pair)) for pair in pairs] == [2] * 39


def test_locate_all_keeps_full_contrast_copy(photo):
    assert len(locate_all(make_id_card(photo, photo, 1))) == 2


def test_locate_all_keeps_faint_portrait_of_other_person(data):
    portraits = [read_image(path)[::2, ::2] for path in sorted(data.glob("london/*_03.jpg"))[1:24:2]]  # held out
    for first, second in zip(portraits[::2], portraits[1::2], strict=True):
        assert len(locate_all(make_id_card(first, second, 0.45))) == 2
        assert len(locate_all(make_id_card(first, first, 0.45))) == 1


def test_locate_gives_same_face_for_one_and_three_gray_channels(photo):
    gray = photo[::2, ::2, 1]
    assert locate(gray) == locate(read_rgb(gray))


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("pipeline", ["default", "paper"])
def test_bbox_and_landmarks_are_in_image_as_viewed(photo, pipeline, quarter_turns):
    # The markers label the eyes and the mouth of the portrait, so the expected positions don't come from our geometry.
    markers = np.zeros(photo.shape[:2], np.uint8)
    markers[[193, 190, 279], [223, 307, 266]] = 1, 2, 3
    expected = np.array([np.argwhere(np.rot90(markers, quarter_turns) == label)[0, ::-1] for label in (1, 2, 3)])
    face = locate(np.rot90(photo, quarter_turns), pipeline=pipeline)
    assert np.array([*face.landmarks[:2], face.landmarks[3:].mean(axis=0)]) == pytest.approx(expected, abs=12)
    left, top, right, bottom = face.bbox
    assert ((expected > (left, top)) & (expected < (right, bottom))).all()
    assert 140 < right - left < 260 and 140 < bottom - top < 260


def test_bbox_of_face_from_eyes_needs_upright_photo():
    assert Face.from_eyes((100, 100), (150, 100)).landmarks[:2].tolist() == [[100, 100], [150, 100]]
    with pytest.raises(InputError, match="rotation=90"):
        _ = Face.from_eyes((100, 100), (150, 100), rotation=90).bbox


def make_crowd(get_photo, shape_hw, scale):
    """Return an image with 40 faces in a grid over its whole area, and their centers. A face is 280 × scale high."""
    image = np.full(shape_hw, 48, np.uint8)
    centers = [
        (shape_hw[1] * (2 * column + 1) // 16, shape_hw[0] * (2 * row + 1) // 10) for row, column in np.ndindex(5, 8)
    ]
    for index, (x, y) in enumerate(centers):
        tile = cv2.resize(read_image(get_photo(index)), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        image[y - len(tile) // 2 :, x - tile.shape[1] // 2 :][: len(tile), : tile.shape[1]] = tile
    return image, np.array(centers)


def count_detections_per_center(faces, centers):
    boxes = np.array([face.bbox for face in faces]).reshape(-1, 1, 4)
    return ((boxes[..., :2] <= centers) & (centers < boxes[..., 2:])).all(axis=2).sum(axis=0).tolist()


def test_locate_all_finds_crowd_in_48_megapixels_in_bounded_memory(get_photo):
    image, centers = make_crowd(get_photo, (6000, 8000), 0.2)
    tracemalloc.start()
    faces = locate_all(image)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count_detections_per_center(faces, centers).count(1) == len(faces) >= 39
    assert peak_bytes < image.nbytes / 2


def test_min_face_size_sets_smallest_face(get_photo):
    image, centers = make_crowd(get_photo, (400, 600), 0.06)
    assert count_detections_per_center(locate_all(image, min_face_size=12), centers).count(1) >= 36
    assert locate_all(image, min_face_size=48) == []


def test_locate_all_finds_face_on_tile_boundary(get_photo):
    tile = cv2.resize(read_image(get_photo(0)), None, fx=0.15, fy=0.15, interpolation=cv2.INTER_AREA)
    for x in range(940, 1000, 10):  # the finest level of this width has two tiles
        image = np.full((120, 2000), 48, np.uint8)
        image[20 : 20 + len(tile), x : x + tile.shape[1]] = tile
        assert len(locate_all(image)) == 1


def test_min_confidence_sets_operating_point(get_photo):
    image, _ = make_crowd(get_photo, (600, 900), 0.12)
    confidences = sorted(face.confidence for face in locate_all(image, min_confidence=0.01))
    threshold = confidences[len(confidences) // 2]
    remaining = locate_all(image, min_confidence=threshold)
    assert 0 < len(remaining) < len(confidences)
    assert min(face.confidence for face in remaining) >= threshold


def test_confidence_is_independent_of_other_faces(photo, get_photo):
    alone = np.full((600, 1400, 3), 48, np.uint8)
    alone[200:312, 1200:1294] = read_rgb(get_photo(3))[::4, ::4]
    with_others = alone.copy()
    with_others[:, :512] = photo
    assert locate_all(with_others)[1].confidence == locate(alone).confidence


def test_locate_all_finds_profile_beside_frontal_face(data):
    for frontal in sorted(data.glob("london/*_03.jpg"))[1:24:2]:  # held out
        profile = frontal.with_name(frontal.name.replace("_03", "_01"))
        assert len(locate_all(np.hstack([read_image(frontal), read_image(profile)]))) == 2


def test_locate_recall_on_fairface(data):
    rows = list(csv.DictReader((data / "faces-fairface.csv").read_text().splitlines()))[::10]
    assert count_misses(data / row["file"] for row in rows) <= 4


@pytest.mark.parametrize(
    ("pattern", "max_miss_rate"), [("cfp/*-profile-*", 0.08), ("masks/*-[34].jpg", 0.11), ("yaleb/*/*.png", 0.05)]
)
def test_locate_recall_on_hard_faces(data, pattern, max_miss_rate):
    paths = sorted(data.glob(pattern))[::4]
    assert count_misses(paths) <= max_miss_rate * len(paths)


@pytest.mark.parametrize("pipeline", ["default", "paper"])
@pytest.mark.parametrize("name", ["china.jpg", "flower.jpg"])
def test_locate_rejects_scenery(pipeline, name):
    from sklearn.datasets import load_sample_image

    with pytest.raises(NoFaceError):
        locate(load_sample_image(name), pipeline=pipeline)
