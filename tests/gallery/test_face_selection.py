"""Which face of a photo decides, and the coordinates in which it is reported."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import facewarp as fw

OWNER, IMPOSTOR = 0, 1


def compose_image(size_wh, *placements):
    """Paste each (path, scale, (x, y), counterclockwise degrees) on a gray canvas."""
    canvas = Image.new("L", size_wh, 48)
    for path, scale, position, degrees in placements:
        with Image.open(path) as image:
            resized = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.LANCZOS)
        canvas.paste(resized.rotate(degrees, expand=True), position)
    return canvas


@pytest.fixture(scope="module")
def selfie_paths(get_photo, tmp_path_factory):
    """For each holder, a photo of them with the owner's ID card, whose portrait is on the left."""
    directory = tmp_path_factory.mktemp("selfies")
    paths = {holder: directory / f"{holder}.png" for holder in (OWNER, IMPOSTOR)}
    for holder, path in paths.items():
        card, person = (get_photo(OWNER), 0.35, (10, 280), 0), (get_photo(holder, 1), 1, (160, 0), 0)
        compose_image((540, 448), card, person).save(path)
    return paths


@pytest.mark.parametrize("step", [1, -1], ids=["selfie-second", "selfie-first"])
def test_compare_ignores_portrait_on_held_id_card(get_photo, selfie_paths, step):
    assert fw.compare(*(get_photo(OWNER), selfie_paths[OWNER])[::step])
    assert not fw.compare(*(get_photo(OWNER), selfie_paths[IMPOSTOR])[::step])
    assert fw.compare(*(get_photo(OWNER), selfie_paths[IMPOSTOR])[::step], all_faces=True)


def test_small_face_that_detector_ranks_first_never_decides(gallery, get_photo, selfie_paths, monkeypatch):
    def locate_smallest_first(image, **options):
        return sorted(fw.locate_all(image), key=lambda face: face.size)

    monkeypatch.setattr("facewarp.gallery.detection.locate_all", locate_smallest_first)
    assert not fw.compare(get_photo(OWNER), selfie_paths[IMPOSTOR])
    assert not gallery.verify(OWNER, selfie_paths[IMPOSTOR])
    assert gallery.identify(selfie_paths[IMPOSTOR]).person == str(IMPOSTOR)
    assert gallery.add("holder", selfie_paths[IMPOSTOR], strict=False).face.bbox[0] > 160


def test_compare_tries_each_face_of_similar_size_unless_one_is_given(get_photo):
    pair = np.asarray(compose_image((376, 224), (get_photo(1), 0.5, (0, 0), 0), (get_photo(0, 1), 0.5, (188, 0), 0)))
    match = fw.compare(get_photo(0), pair)
    assert match
    assert match.face.left_eye[0] > 188
    assert fw.compare(pair, get_photo(0))
    left_face = min(fw.locate_all(pair), key=lambda face: face.left_eye)
    assert not fw.compare(get_photo(0), pair, face=left_face)
    assert not fw.compare(pair, get_photo(0), face=(left_face, None))


@pytest.mark.parametrize(("step", "label"), [(1, "first"), (-1, "second")])
def test_compare_names_photo_without_face(get_photo, step, label):
    with pytest.raises(fw.NoFaceError, match=label):
        fw.compare(*(np.zeros((99, 99), np.uint8), get_photo(0))[::step])


def test_compare_command_selects_faces(run_cli, get_photo, selfie_paths):
    card, selfie = get_photo(OWNER), selfie_paths[IMPOSTOR]
    run_cli("compare", card, selfie, status=1)
    run_cli("compare", card, selfie, "--all-faces")
    run_cli("compare", card, selfie, "--face-b", 1)
    run_cli("compare", selfie, card, "--face-a", 1)
    run_cli("compare", card, selfie, "--face-b", 2, "--all-faces", status=1)
    assert "no face 3" in run_cli("compare", card, selfie, "--face-b", 3, status=2)
    assert "--crops" in run_cli("compare", card, selfie, "--crops", "--all-faces", status=2)


def test_verify_and_identify_ignore_portrait_on_held_id_card(run_cli, gallery, path, selfie_paths):
    assert gallery.verify(OWNER, selfie_paths[OWNER])
    assert not gallery.verify(OWNER, selfie_paths[IMPOSTOR])
    assert gallery.identify(selfie_paths[IMPOSTOR]).person == str(IMPOSTOR)
    run_cli("verify", path, OWNER, selfie_paths[IMPOSTOR], status=1)
    run_cli("verify", path, OWNER, selfie_paths[IMPOSTOR], "--face", 1)


@pytest.mark.parametrize("strict", [True, False])
def test_add_enrolls_holder_of_id_card(get_photo, selfie_paths, strict):
    with fw.Gallery() as gallery:
        gallery.add("holder", selfie_paths[IMPOSTOR], strict=strict)
        assert [gallery.identify(get_photo(subject)).person for subject in (IMPOSTOR, OWNER)] == ["holder", None]


DETECTION_OPTIONS = {"min_face_size": 31, "min_confidence": 0.6}
DETECTING_COMMANDS = [
    "enroll new photos",
    "enroll new photos --face 1",
    "import new photos",
    "identify {path} photos",
    "verify {path} 0 photos/0.jpg",
    "verify {path} 0 photos/0.jpg --face 1",
    "compare photos/0.jpg photos/0.jpg --face-a 1",
    "rank {path} photos/0.jpg --method none",
]


@pytest.fixture
def detection_calls(monkeypatch):
    """The `DETECTION_OPTIONS` that each call of `locate_all` receives."""
    calls = []
    locate_all = fw.locate_all

    def record_and_locate(photo, **options):
        calls.append({name: options.get(name) for name in DETECTION_OPTIONS})
        return locate_all(photo, **options)

    for module in "facewarp.gallery.detection", "facewarp.localization":
        monkeypatch.setattr(f"{module}.locate_all", record_and_locate)
    return calls


@pytest.mark.parametrize("line", DETECTING_COMMANDS)
def test_command_passes_detection_options(run_cli, gallery, path, get_photo, detection_calls, line):
    Path("photos").mkdir()
    shutil.copy(get_photo(0, 1), "photos/0.jpg")
    arguments = line.format(path=path).split()
    run_cli(*arguments, "--min-face-size", 31, "--min-confidence", 0.6)
    assert detection_calls == [DETECTION_OPTIONS] * (2 if line.startswith("compare") else 1)
    message = run_cli(*arguments, "--min-confidence", 2, status=2)
    assert "confidence" in message
    assert "0.jpg" not in message


def test_gallery_and_snapshot_pass_detection_options(gallery, get_photo, detection_calls):
    photo = get_photo(0, 1)
    for searcher in gallery, gallery.snapshot():
        searcher.identify(photo, **DETECTION_OPTIONS)
        searcher.identify_all(photo, **DETECTION_OPTIONS)
        searcher.verify(0, photo, **DETECTION_OPTIONS)
    gallery.add("0", photo, **DETECTION_OPTIONS)
    assert detection_calls == [DETECTION_OPTIONS] * 7


@pytest.mark.parametrize("degrees", [180, 270])
def test_commands_report_rotated_face_in_image_as_viewed(run_cli, gallery, path, get_photo, degrees):
    """Subject 0 is upright in x < 230. Subject 1 is rotated, in x >= 500 and y >= 60."""
    upright, rotated = (get_photo(0, 1), 0.5, (40, 20), 0), (get_photo(1, 1), 0.5, (500, 60), degrees)
    compose_image((730, 290), upright, rotated).save("pair.png")
    boxes = {row["person"]: row["box"] for row in json.loads(run_cli("identify", path, "pair.png", "--json"))}
    x, y, width, height = boxes["1"]
    center = (594, 172) if degrees == 180 else (612, 154)
    assert np.hypot(x + width / 2 - center[0], y + height / 2 - center[1]) < 35
    csv_rows = csv.DictReader(io.StringIO(run_cli("identify", path, "pair.png", "--csv")))
    assert {row["person"]: [int(row[key]) for key in ("x", "y", "width", "height")] for row in csv_rows} == boxes
    assert f"{width}×{height} at {x},{y}" in run_cli("identify", path, "pair.png").splitlines()[2]
    compared = json.loads(run_cli("compare", get_photo(1), "pair.png", "--face-b", 2, "--json"))
    assert [compared[key] for key in ("x", "y", "width", "height")] == boxes["1"]
    run_cli("enroll", "new", "pair.png", "--name", "right", "--face", 2)
    assert "right" in run_cli("identify", "new", get_photo(1))
