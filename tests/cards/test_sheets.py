import io
from pathlib import Path

import cv2
import numpy as np
import pypdfium2
import pytest
from cards.helpers import ADA_UPLOAD, decide_upload, list_cards, run_with_roster
from PIL import Image

import facewarp as fw
from facewarp.cards import card_format
from facewarp.cards.sheets import LabeledCard, encode_combined_sheet, encode_sheet
from facewarp.io.images import encode_image


@pytest.mark.parametrize("suffix", [".pdf", ".jpg"])
@pytest.mark.parametrize(
    ("name", "card_mm", "paper", "paper_mm", "copy_count"),
    [
        ("uk", (35, 45), "4x6in", (101.6, 152.4), 6),
        ("us", (50.8, 50.8), "4 × 6", (101.6, 152.4), 2),
        ("canada", (50, 70), "A4", (210, 297), 10),
    ],
)
def test_encode_sheet_has_true_size(name, card_mm, paper, paper_mm, copy_count, suffix):
    format = card_format(name, dpi=200)
    data = encode_sheet(np.full((*format.size[::-1], 3), (255, 0, 0), np.uint8), format, paper, suffix)
    if suffix == ".pdf":
        with pypdfium2.PdfDocument(data) as document:
            image, pixels_per_mm = document[0].render(scale=2).to_pil().convert("RGB"), 144 / 25.4
    else:
        image = Image.open(io.BytesIO(data))
        pixels_per_mm = image.info["dpi"][0] / 25.4
    assert np.sort(image.size) / pixels_per_mm == pytest.approx(paper_mm, abs=0.3)
    pixels = np.asarray(image).astype(int)
    boxes = cv2.connectedComponentsWithStats(np.uint8(pixels[..., 0] - pixels[..., 1] > 128))[2][1:]
    assert boxes[:, 2:4] / pixels_per_mm == pytest.approx(np.tile(card_mm, (copy_count, 1)), abs=0.4)
    marks = np.flatnonzero(pixels[2, :, 1] < 220)
    for left, _, width, _, _ in boxes:
        assert np.abs(marks - left).min() <= 1
        assert np.abs(marks - (left + width - 1)).min() <= 1


@pytest.mark.parametrize(("name", "paper", "message"), [("token", "a4", "dpi"), ("5x7in", "4x6in", "too large")])
def test_encode_sheet_rejects_impossible_layout(name, paper, message):
    with pytest.raises(fw.InputError, match=message):
        encode_sheet(np.zeros((8, 8, 3), np.uint8), card_format(name), paper, ".pdf")


def render_pages(data):
    """Return each page at 144 dpi."""
    with pypdfium2.PdfDocument(data) as document:
        return [np.asarray(page.render(scale=2).to_pil().convert("RGB")).astype(int) for page in document]


def extract_cards(path, size_wh=(413, 531)):
    with pypdfium2.PdfDocument(path) as document:
        images = [image for page in document for image in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])]
        return [bytes(image.get_data()) for image in images if image.get_px_size() == size_wh]


def test_combined_sheet_has_each_card_once_at_true_size():
    format = card_format("uk")
    greens = range(0, 104, 4)
    cards = [
        LabeledCard(
            encode_image(np.full((531, 413, 3), (255, green, 0), np.uint8), "JPEG"), ["S1", "W" * (green > 0) * green]
        )
        for green in greens
    ]
    actual_greens = []
    label_widths = []
    pages = render_pages(encode_combined_sheet(cards, format, "a4"))
    for page in pages:
        assert np.sort(page.shape[:2]) * 25.4 / 144 == pytest.approx((210, 297), abs=0.3)
        for left, top, width, height, _ in cv2.connectedComponentsWithStats(
            np.uint8(page[..., 0] - page[..., 2] > 128), connectivity=4
        )[2][1:]:
            assert np.array([width, height]) * 25.4 / 144 == pytest.approx((35, 45), abs=0.4)
            actual_greens.append(page[top + 20, left + 20, 1])
            name_line = page[top + height + 22 : top + height + 40, left - 8 : left + width + 8, 2] < 230
            label_widths.append(np.ptp(np.flatnonzero(name_line.any(axis=0))) / width if name_line.any() else 0)
    assert len(pages) == 2
    assert actual_greens == pytest.approx(greens, abs=2)
    assert label_widths[0] == 0 < label_widths[1] < label_widths[2] <= max(label_widths) <= 1


def test_combined_sheet_follows_decisions(roster):
    path = run_with_roster(combined_sheet="a4").combined_sheet
    assert extract_cards(path) == [Path("out/007.jpg").read_bytes()]
    decide_upload("008.jpg", "ok")
    assert extract_cards(path) == [Path(f"out/{name}.jpg").read_bytes() for name in ("007", "008")]
    decide_upload(ADA_UPLOAD, "reject")
    assert extract_cards(path) == [Path("out/008.jpg").read_bytes()]
    decide_upload("008.jpg", None)
    assert list_cards() == []


def test_combined_sheet_follows_roster_names(roster):
    path = run_with_roster(combined_sheet="a4").combined_sheet
    (before,) = render_pages(path.read_bytes())
    roster.write_text(roster.read_text().replace("Ada Quill", "Quill Ada"))
    (after,) = render_pages(run_with_roster(combined_sheet="a4").combined_sheet.read_bytes())
    changed_rows = np.flatnonzero((before != after).any(axis=(1, 2)))
    assert 0 < np.ptp(changed_rows) * 25.4 / 144 < 4
