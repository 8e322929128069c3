import json

import numpy as np
import pytest
from PIL import Image

from facewarp.cli import main


@pytest.fixture
def run_locate(monkeypatch, capsys):
    def run_locate(*arguments):
        monkeypatch.setattr("sys.argv", ["facewarp", "locate", "--json", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr()

    return run_locate


@pytest.mark.parametrize("quarter_turns", range(4))
def test_locate_prints_coordinates_in_image_as_viewed(run_locate, portrait, tmp_path, quarter_turns):
    image = np.asarray(Image.open(portrait))
    markers = np.zeros(image.shape[:2], np.uint8)
    markers[[193, 190, 279], [223, 307, 266]] = 1, 2, 3  # the eyes and the mouth
    expected = np.array([np.argwhere(np.rot90(markers, quarter_turns) == label)[0, ::-1] for label in (1, 2, 3)])
    Image.fromarray(np.rot90(image, quarter_turns)).save(tmp_path / "face.png")
    (face,) = json.loads(run_locate(tmp_path / "face.png")[1].out)
    assert np.array([face["left_eye"], face["right_eye"], face["mouth"]]) == pytest.approx(expected, abs=10)
    x, y, width, height = face["box"]
    assert (x + width / 2, y + height / 2) == pytest.approx(expected.mean(axis=0), abs=10)


def test_locate_applies_min_face_size(run_locate, portrait):
    assert "no face" in run_locate(portrait, "--min-face-size", 500)[1].err
    assert run_locate(portrait, "--min-face-size", 100)[0] == 0


def test_locate_rejects_invalid_min_confidence(run_locate, portrait):
    status, output = run_locate(portrait, "--min-confidence", 80)
    assert status == 2
    assert "at least 0 and at most 1" in output.err
