"""Every public function and command on an input and on ten times as much: python -m bench.scaling [NAME]

Each row runs in processes of its own, to isolate its peak memory. A function's time is the minimum of three runs.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import facewarp as fw
from devtools.paths import DATA_DIRECTORY
from facewarp.io.images import encode_image, read_image

from .timing import measure_command, measure_min_times, measure_subprocess

LFW = sorted((DATA_DIRECTORY / "lfw").glob("*_0001.jpg"))
CROPS = sorted((DATA_DIRECTORY / "lfw-crops").iterdir())
FRONT, SMILE = (DATA_DIRECTORY / "london" / f"001_{view}.jpg" for view in ("03", "08"))
Call = Callable[[], object]


def make_photo(scale: int, path: Path = FRONT) -> Any:
    """Return a photo of 1.2 megapixels per unit of `scale`."""
    side = round((1.2e6 * scale) ** 0.5)
    return cv2.resize(read_image(path), (side, side))


def make_gallery(scale: int, path: Path | None = None) -> fw.Gallery:
    gallery = fw.Gallery(path)
    gallery.add_all((fw.Entry(file.stem, file) for file in LFW[: 30 * scale]), strict=False)
    return gallery


def make_descriptors(count: int) -> Any:
    return np.random.default_rng(0).integers(120, 136, (count, 32, 32, 32), np.uint8)


def fit_classifier(scale: int) -> fw.WarpClassifier:
    return fw.WarpClassifier().fit(CROPS[: 30 * scale], range(30 * scale))


def make_add_call(scale: int, directory: Path) -> Call:
    gallery, numbers = make_gallery(scale, directory / "g"), count()
    return lambda: gallery.add(str(next(numbers)), LFW[-1], strict=False)


def make_remove_call(scale: int, directory: Path) -> Call:
    gallery = make_gallery(scale, directory / "g")
    return lambda: gallery.remove(gallery.people[0])


def write_task(scale: int, directory: Path) -> Path:
    rows = [f"{crop},{index},gallery" for index, crop in enumerate(CROPS[:20])]
    rows += [f"{crop},0,probe" for crop in CROPS[: 20 * scale]]
    (directory / "task.csv").write_text("\n".join(["file,person,role", *rows]))
    return directory / "task.csv"


def copy_uploads(scale: int, directory: Path) -> Path:
    (directory / "photos").mkdir()
    for file in LFW[: 20 * scale]:
        shutil.copyfile(file, directory / "photos" / file.name)
    return directory / "photos"


def save_gallery(scale: int, directory: Path) -> Path:
    make_gallery(scale, directory / "g").close()
    return directory / "g"


def write_photo(scale: int, directory: Path) -> Path:
    (directory / "photo.jpg").write_bytes(encode_image(make_photo(scale), "JPEG"))
    return directory / "photo.jpg"


def list_training_photos(scale: int) -> list[Path]:
    return sorted((DATA_DIRECTORY / "london").glob("*_03.jpg"))[: 10 * scale]


# For each: the small input, and what makes the call from a scale and a temporary directory.
FUNCTIONS: dict[str, tuple[str, Callable[[int, Path], Call]]] = {
    "energies": (
        "100 references, 32×32",
        lambda n, _: partial(fw.energies, make_descriptors(1)[0], make_descriptors(100 * n)),
    ),
    "quantize": ("100 images, 32×32", lambda n, _: partial(fw.quantize, make_descriptors(100 * n).astype(np.float32))),
    "warp": ("1.2 megapixels", lambda n, _: partial(fw.warp, make_photo(n), make_photo(n, SMILE))),
    "Alignment.apply": (
        "1.2 megapixels",
        lambda n, _: partial(fw.warp(make_photo(n), make_photo(n, SMILE)).apply, make_photo(n)),
    ),
    "DenseSIFT.transform": ("30 crops", lambda n, _: partial(fw.DenseSIFT().transform, CROPS[: 30 * n])),
    "WarpClassifier.fit": ("30 crops", lambda n, _: partial(fit_classifier, n)),
    "WarpClassifier.predict": ("30 crops", lambda n, _: partial(fit_classifier(1).predict, CROPS[: 30 * n])),
    "locate": ("1.2 megapixels", lambda n, _: partial(fw.locate, make_photo(n))),
    "locate_all": ("1.2 megapixels", lambda n, _: partial(fw.locate_all, make_photo(n))),
    "normalize": ("1.2 megapixels", lambda n, _: partial(fw.normalize, make_photo(n))),
    "quality": ("1.2 megapixels", lambda n, _: partial(fw.quality, make_photo(n))),
    "AppearanceModel.train": ("10 photos", lambda n, _: partial(fw.AppearanceModel.train, list_training_photos(n))),
    "cards.make_card": ("1.2 megapixels", lambda n, _: partial(fw.cards.make_card, make_photo(n), "35x45")),
    "compare": ("1.2 megapixels", lambda n, _: partial(fw.compare, make_photo(n), make_photo(n, SMILE))),
    "Gallery()": ("30 people", lambda n, directory: partial(fw.Gallery, save_gallery(n, directory))),
    "Gallery.add": ("30 people", make_add_call),
    "Gallery.identify, verify": ("30 people", lambda n, _: partial(make_gallery(n).identify, LFW[-1])),
    "Gallery.identify_all": ("1.2 megapixels", lambda n, _: partial(make_gallery(1).identify_all, make_photo(n))),
    "Gallery.remove": ("30 people", make_remove_call),
    "Gallery.audit": ("30 people", lambda n, _: make_gallery(n).audit),
    "group_unknown": (
        "10 faces",
        lambda n, _: partial(fw.group_unknown, list(map(make_gallery(1).identify, LFW[-10 * n :]))),
    ),
    "evaluate": (
        "20 probes",
        lambda n, directory: partial(fw.evaluate, fw.evaluation.read_task(write_task(n, directory), crops=True)),
    ),
}
COMMANDS: dict[str, tuple[str, Callable[[int, Path], list[object]]]] = {
    "enroll": ("20 photos", lambda n, directory: [directory / "g", copy_uploads(n, directory)]),
    "identify": ("20 photos", lambda n, directory: [save_gallery(1, directory), copy_uploads(n, directory)]),
    "list": ("30 people", lambda n, directory: [save_gallery(n, directory)]),
    "rename": ("30 people", lambda n, directory: [save_gallery(n, directory), LFW[0].stem, "new"]),
    "merge": ("30 people", lambda n, directory: [save_gallery(n, directory), LFW[0].stem, LFW[1].stem]),
    "remove": ("30 people", lambda n, directory: [save_gallery(n, directory), LFW[0].stem]),
    "audit": ("30 people", lambda n, directory: [save_gallery(n, directory)]),
    "compare": ("1.2 megapixels", lambda n, directory: [write_photo(n, directory), SMILE]),
    "locate": ("20 photos", lambda n, directory: [copy_uploads(n, directory)]),
    "normalize": ("20 photos", lambda n, directory: [copy_uploads(n, directory), "-o", directory / "cards"]),
    "evaluate": ("20 probes", lambda n, directory: [write_task(n, directory), "--crops"]),
}


def time_function(name: str, scale: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        print(measure_min_times({name: FUNCTIONS[name][1](scale, Path(directory))}, 3)[name])


def measure_function(name: str, scale: int) -> tuple[float, float]:
    _, peak, output = measure_subprocess(f"from bench.scaling import time_function; time_function({name!r}, {scale})")
    return float(output), peak


def measure_cli(name: str, scale: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as directory:
        return measure_command(name, *COMMANDS[name][1](scale, Path(directory)))[:2]


if __name__ == "__main__":
    for prefix, cases, measure in ("", FUNCTIONS, measure_function), ("facewarp ", COMMANDS, measure_cli):
        for name in (name for name in cases if "".join(sys.argv[1:]) in prefix + name):
            (small, small_peak), (large, large_peak) = (measure(name, scale) for scale in (1, 10))
            times = " | ".join(
                f"{1e3 * seconds:,.0f}" if seconds > 0.01 else f"{1e3 * seconds:.1f}" for seconds in (small, large)
            )
            print(
                f"| `{prefix}{name}` | {cases[name][0]} | {times} | {small_peak:.0f} | {large_peak:.0f} |", flush=True
            )
