"""Regenerate the figures of the README and the guides: python -m bench.guides SAMPLES

SAMPLES is the directory that `facewarp samples` wrote. The faces in the figures are in the public domain or from the
London Set, whose licence lets us reprint them. The screenshot of the review page needs Chromium.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pypdfium2
from PIL import Image

import facewarp as fw
from devtools.docs_runner import ROOT, run_page
from devtools.paths import DATA_DIRECTORY
from facewarp._typing import ImageArray
from facewarp.io.images import ImageLike
from facewarp.io.plotting import render_png
from training import covers

_MAX_SIZE_WH = 1100, 620
_PERSON = "069"  # no model has seen them, and they smile with closed lips, which a neutral photo can be warped to


def save_figure(name: str, image: ImageLike) -> None:
    (thumbnail := Image.fromarray(fw.load_image(image))).thumbnail(_MAX_SIZE_WH, Image.Resampling.LANCZOS)
    thumbnail.save(ROOT / "docs" / "pictures" / f"{name}.jpg", quality=85)


def render_london_figures() -> None:
    neutral, smiling = (DATA_DIRECTORY / "london" / f"{_PERSON}_{view:02}.jpg" for view in (3, 8))
    with fw.Gallery() as gallery:
        gallery.add("Bo", neutral)
        for name, photo in ("naming", smiling), ("sunglasses", add_sunglasses(smiling)):
            match = gallery.identify(photo)
            print(f"{name}.jpg: {match.status}, with a score of {match.score:.1f}")
            save_figure(name, render_png(match.plot()))
    save_figure("warp", render_png(fw.warp(fw.crop(smiling), fw.crop(neutral), method="ctsdp").plot()))


def add_sunglasses(photo: Path) -> ImageArray:
    face = fw.locate(photo)
    landmarks = (complex(*point) for point in (face.left_eye, face.right_eye, face.mouth))
    covers.draw_sunglasses(canvas := covers.Canvas(np.random.default_rng(0), fw.load_image(photo), *landmarks))
    return canvas.pixels.clip(0, 255).astype(np.uint8)


def render_card_figures() -> None:
    format = fw.cards.card_format("35x45", ignore=["busy background", "head covered"])
    fw.cards.make_cards("samples/uploads", "cards", format, roster="samples/roster.csv", sheet="4x6in")
    save_figure("sheet", pypdfium2.PdfDocument(next(Path("cards/sheets").iterdir()))[0].render(1.2).to_pil())
    review = [sys.executable, "-m", "facewarp", "review", "cards", "--no-browser"]
    flags = "--headless --no-sandbox --disable-gpu --no-proxy-server --window-size=1280,760 --virtual-time-budget=5000"
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with subprocess.Popen(review, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert server.stdout
            browser = ["chromium", *flags.split(), offline, "--screenshot=review.png", server.stdout.readline().strip()]
            subprocess.run(browser, check=True, capture_output=True, timeout=120)
        finally:
            server.terminate()
    save_figure("review", "review.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, metavar="SAMPLES")
    samples = parser.parse_args().samples.resolve()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        run_page(ROOT / "docs" / "guide-methods.md", Path(directory), samples)
        save_figure("eyes", "eyes.png")
        render_card_figures()
        render_london_figures()


if __name__ == "__main__":
    main()
