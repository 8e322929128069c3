import copy
import zlib
from pathlib import Path

import pytest
from cards.helpers import ADA_UPLOAD, blur_image, write_upload
from PIL import Image

from facewarp.cards.batch.job import CardRenderer
from facewarp.io.images import read_image


@pytest.fixture(scope="session")
def photo(portrait):
    """The portrait, with a margin around the head."""
    image = Image.new("RGB", (712, 760), "gray")
    image.paste(Image.open(portrait), (100, 100))
    return read_image(image)


@pytest.fixture(scope="session")
def card_cache():
    return {}


@pytest.fixture
def workspace(tmp_path, card_cache, monkeypatch):
    """A working directory. Renders are cached, as the tests ask for the same few cards hundreds of times."""
    render_card = CardRenderer.render_card

    def render_cached_card(renderer, image, face, framing):
        options = copy.replace(renderer.options, sheet=None, combined_sheet_paper=None, max_kb=None)
        key = options, image.shape, zlib.crc32(image), face, framing
        if key not in card_cache:
            card_cache[key] = render_card(renderer, image, face, framing)
        return card_cache[key]

    monkeypatch.setattr(CardRenderer, "render_card", render_cached_card)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def uploads(workspace, photo):
    write_upload("up/ada.jpg", photo)
    write_upload("up/team/bo.jpg", photo[:, ::-1])
    return workspace / "up"


@pytest.fixture
def roster(workspace, photo):
    """007 is ok, 008 is for review, 009 is rejected, 010 sent nothing, and one upload has no owner."""
    write_upload(f"up/{ADA_UPLOAD}", photo)
    write_upload("up/008.jpg", blur_image(photo))
    write_upload("up/009.jpg", blur_image(photo, 6))
    write_upload("up/stray.jpg", photo[:, ::-1])
    Path("roster.csv").write_text(
        f"Student ID,Name,Email,Photo\n007,Ada Quill,ada@example.org,{ADA_UPLOAD}\n"
        "008,Bo <b>Reed</b>,bo@example.org,\n009,Cy Marsh,cy@example.org,\n010,=Di Vale,di@example.org,\n"
    )
    return Path("roster.csv")
