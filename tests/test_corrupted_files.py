"""About 1,000 damaged files each give a result or a FacewarpError, under a cap on memory and time."""

import contextlib
import multiprocessing
import random
import shutil
import sys
import warnings
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import facewarp as fw
from facewarp.evaluation import read_task
from facewarp.io.images import read_image
from facewarp.io.models import Network, load_bundled_model
from facewarp.io.pts import read_pts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets limits")

FIXTURES = Path(__file__).parent / "fixtures"
MEMORY_LIMIT_BYTES, TIMEOUT_SECONDS = 3 * 2**30, 20


def corrupt_bytes(data, rng):
    data, kind = bytearray(data), rng.randrange(5)
    # Headers hold the sizes and offsets, so half of the damage goes there.
    offsets = [rng.randrange(min(len(data), rng.choice([200, len(data)]))) for _ in range(rng.choice([1, 3, 20]))]
    for offset in offsets:
        length = rng.choice([1, 1, 4, 64])
        if kind == 0:
            return bytes(data[:offset])
        replacement = [rng.randbytes(length), b"\xff" * length, bytes(length), b"9" * rng.randrange(12)][kind - 1]
        data[offset : offset + length] = replacement
    return bytes(data)


def use_gallery(path, photo):
    with fw.Gallery(path) as gallery:
        for enrolled in gallery.photos():
            gallery.token(enrolled)
        gallery.identify(photo)
        gallery.add("Bo", photo)
        gallery.remove(*gallery.people)


def use_onnx(path, photo):
    Network(path.read_bytes(), path.name)(photo[None, :64, :64].astype(np.float32))


LOADERS = {
    "image": lambda path, photo: fw.normalize(path),
    "task": lambda path, photo: read_task(path),
    "points": lambda path, photo: read_pts(path),
    "appearance": lambda path, photo: fw.locate(photo, appearance=path),
    "embedder": use_onnx,
    "gallery": use_gallery,
}


def create_valid_files(kind, photo, directory):
    if kind == "image":
        for suffix in "jpg", "png", "webp", "tif", "gif", "bmp", "ppm", "avif":
            Image.fromarray(photo).save(directory / f"a.{suffix}")
        (directory / "a.jxl").write_bytes(imagecodecs.jpegxl_encode(photo, level=80))
        return [path.read_bytes() for path in [*sorted(directory.glob("a.*")), FIXTURES / "quadrants.heic"]]
    if kind == "task":
        Image.fromarray(photo).save(directory / "a.png")
        return [
            b"file,person,role,group\n" + b"a.png,Ada,gallery,\na.png,Ada,probe,x\n" * 9,
            b"file;xl;yl;xr;yr\n" + b"a.png;1,5;2;30;4\n" * 9,
        ]
    if kind == "points":
        return [b"version: 1\nn_points: 68\n{\n" + b"".join(b"%d.5 %d\n" % (n, n * n) for n in range(68)) + b"}\n"]
    if kind == "gallery":
        with fw.Gallery(shutil.copyfile(FIXTURES / "version-1.facewarp", directory / "fresh")):
            return [(directory / "fresh").read_bytes()]
    return [load_bundled_model("appearance.npz" if kind == "appearance" else "refiner.onnx", lambda data, name: data)]


def load_corrupted_files(kind, count, portrait, directory):
    import resource
    import signal

    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    photo, rng, rejected_count = np.ascontiguousarray(read_image(portrait)[60:420:2, 110:420:2]), random.Random(kind), 0
    files = create_valid_files(kind, photo, directory)
    for number in range(count):
        path = directory / f"{number}.onnx"
        path.write_bytes(corrupt_bytes(rng.choice(files), rng))
        signal.alarm(TIMEOUT_SECONDS)
        rejected_count += 1
        with contextlib.suppress(fw.FacewarpError):
            LOADERS[kind](path, photo)
            rejected_count -= 1
        path.unlink()
    assert rejected_count > count / 10, "the damage is too slight to test anything"


@pytest.mark.parametrize(
    ("kind", "count"),
    [("image", 400), ("task", 150), ("points", 100), ("appearance", 75), ("embedder", 40), ("gallery", 200)],
)
def test_corrupted_file_raises_only_facewarp_error(kind, count, portrait, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    process = multiprocessing.get_context("spawn").Process(
        target=load_corrupted_files, args=(kind, count, portrait, tmp_path)
    )
    process.start()
    process.join()
    assert process.exitcode == 0, f"the file that did it is in {tmp_path}"
