import cv2
import numpy as np
import pytest
from PIL import Image

from facewarp.cli import main


@pytest.fixture
def make_texture():
    """A function that returns a smooth 64×64 pattern for each seed `number`, shifted by `shift` pixels."""

    def make(number, shift=0):
        noise = np.random.default_rng(number).random((64, 64))
        smooth = cv2.normalize(cv2.GaussianBlur(noise, (0, 0), 1.5), None, 0, 255, cv2.NORM_MINMAX)
        return Image.fromarray(np.roll(smooth.astype(np.uint8), shift, axis=1))

    return make


@pytest.fixture
def crops_task(tmp_path, orl):
    """A task file of four people. One of the four probes in the group "<b>mixed" is mislabeled."""

    def load_face(number, shift=0):
        return Image.fromarray(np.roll(Image.open(orl / f"s{number + 1}/1.pgm").resize((64, 64)), shift, axis=1))

    rows = ["file,person,role,group"]
    for number, person in enumerate(["Ada", "$\\x$", "<script>", "李雷"]):
        images = {"gallery,": load_face(number), "probe,moved": load_face(number, 1)}
        images["probe,<b>mixed"] = load_face(number or 1, -1)
        for index, (role, image) in enumerate(images.items()):
            image.save(tmp_path / f"{number}-{index}.png")
            rows.append(f"{number}-{index}.png,{person},{role}")
    (tmp_path / "task.csv").write_text("\n".join(rows), "utf-8")
    return tmp_path / "task.csv"


@pytest.fixture
def command(capsys):
    """A function that runs `facewarp evaluate`, and returns its exit status, stdout and stderr."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(["evaluate", *map(str, arguments)])
        return exit_info.value.code, *capsys.readouterr()

    return run
