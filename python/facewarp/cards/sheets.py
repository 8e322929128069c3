"""Print sheets: cards at their true size on paper, with cutting marks."""

import contextlib
import functools
import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .._typing import ImageArray
from ..errors import InputError, LimitError
from ..io.decoding import PDFIUM_LOCK
from ..io.images import encode_image
from .formats import MM_PER_INCH, Format

PAPER_SIZES_MM = {
    "4x6in": (101.6, 152.4),
    "10x15cm": (100, 150),
    "5x7in": (127, 177.8),
    "a4": (210, 297),
    "letter": (215.9, 279.4),
}
SHEET_TYPES = {".pdf": "PDF", ".jpg": "JPEG", ".jpeg": "JPEG"}

_MAX_SHEET_PIXELS = 150_000_000
_POINTS_PER_INCH = 72
_GAP_MM = 3
_PHOTO_PAPER_MARGIN_MM = 3  # what a photo lab trims
_OFFICE_PAPER_MARGIN_MM = 8  # what an office printer cannot reach
_MIN_OFFICE_PAPER_WIDTH_MM = 200
_MARK_INTENSITY = 110
_MARK_WIDTH_POINTS = 0.3
_LABEL_HEIGHT_MM = 7
_LABEL_LINE_COUNT = 2
_LABEL_DPI = 400


class SheetLayout(NamedTuple):
    """The paper's size and the cards' left and top edges, in pixels at the format's resolution."""

    size_wh: tuple[int, int]
    lefts: range
    tops: range


class LabeledCard(NamedTuple):
    """A card as a JPEG file, and up to two lines of text to print below it."""

    jpeg: bytes
    lines: Sequence[str]


def parse_paper(name: str) -> str:
    """Return the key of `PAPER_SIZES_MM` for a name such as "A4" or "4 x 6", or raise `InputError`."""
    text = "".join(str(name).lower().replace("×", "x").split())
    for paper in PAPER_SIZES_MM:
        if text in (paper, paper.removesuffix("in").removesuffix("cm")):
            return paper
    raise InputError(f"a sheet's paper must be one of {', '.join(PAPER_SIZES_MM)}, got {name!r}")


def parse_sheet_suffix(suffix: str) -> str:
    """Return the key of `SHEET_TYPES` for a file extension, or raise `InputError`."""
    if (key := "." + suffix.lower().lstrip(".")) not in SHEET_TYPES:
        raise InputError(f"a sheet's file type must be one of {', '.join(SHEET_TYPES)}, got {suffix!r}")
    return key


def compute_sheet_layout(format: Format, paper: str, *, has_labels: bool = False) -> SheetLayout:
    """Center a grid of cards on `paper`, in the orientation that holds more of them.

    With `has_labels`, each card has room for a label below it.

    Raises
    ------
    InputError
        If `format` has no resolution, or no card fits.
    """
    if not format.dpi:
        raise InputError("a sheet needs the card's size on paper: use a format such as 35x45, or set `dpi`")
    pixels_per_mm = format.dpi / MM_PER_INCH
    paper_size_mm = PAPER_SIZES_MM[parse_paper(paper)]
    width, height = (round(side * pixels_per_mm) for side in paper_size_mm)
    if width * height > _MAX_SHEET_PIXELS:
        raise LimitError(f"{paper} at {format.dpi:g} dpi exceeds the limit of {_MAX_SHEET_PIXELS:,} pixels")
    is_office_paper = paper_size_mm[0] > _MIN_OFFICE_PAPER_WIDTH_MM
    margin = round((_OFFICE_PAPER_MARGIN_MM if is_office_paper else _PHOTO_PAPER_MARGIN_MM) * pixels_per_mm)
    gap = round(_GAP_MM * pixels_per_mm)
    cell_size_wh = format.size[0], format.size[1] + has_labels * round(_LABEL_HEIGHT_MM * pixels_per_mm)

    def compute_offsets(paper_length: int, cell_length: int) -> range:
        pitch = cell_length + gap
        grid_length = max(0, paper_length - 2 * margin + gap) // pitch * pitch
        start = (paper_length - grid_length + gap) // 2
        return range(start, start + grid_length, pitch)

    layouts = [
        SheetLayout(size_wh, *map(compute_offsets, size_wh, cell_size_wh, strict=True))
        for size_wh in ((width, height), (height, width))
    ]
    best = max(layouts, key=lambda layout: len(layout.lefts) * len(layout.tops))
    if not (best.lefts and best.tops):
        raise InputError(
            f"a card of {format.size[0]}×{format.size[1]} px at {format.dpi:g} dpi is too large for {paper}"
        )
    return best


def encode_sheet(card: ImageArray, format: Format, paper: str, suffix: str) -> bytes:
    """Return a PDF or JPEG file, by `suffix`, of `paper` filled with copies of the (H, W, 3) image `card`."""
    file_type = SHEET_TYPES[parse_sheet_suffix(suffix)]
    size_wh, lefts, tops = compute_sheet_layout(format, paper)
    width, height = format.size
    sheet = np.full((size_wh[1], size_wh[0], 3), 255, np.uint8)
    thickness = max(1, round((format.dpi or 0) / 200))
    # Lines extend the cards' edges across the sheet, and the cards then cover all but the parts between them.
    for plane, offsets, length in (sheet, tops, height), (sheet.swapaxes(0, 1), lefts, width):
        for offset in offsets:
            plane[offset : offset + thickness] = _MARK_INTENSITY
            plane[offset + length - thickness : offset + length] = _MARK_INTENSITY
    for top, left in itertools.product(tops, lefts):
        sheet[top : top + height, left : left + width] = card
    # Without dates, equal sheets are equal files.
    tags: dict[str, Any] = {"creationDate": None, "modDate": None} if file_type == "PDF" else {}
    return encode_image(sheet, file_type, dpi=(format.dpi,) * 2, quality=95, **tags)


def encode_combined_sheet(cards: Sequence[LabeledCard], format: Format, paper: str) -> bytes:
    """Return a PDF file with each of `cards` once, row by row, on as many pages of `paper` as they need.

    The JPEG files are embedded without being encoded again.
    """
    import pypdfium2
    from pypdfium2 import raw

    size_wh, lefts, tops = compute_sheet_layout(format, paper, has_labels=True)
    points_per_pixel = _POINTS_PER_INCH / (format.dpi or 1)
    page_width, page_height, width, height = (length * points_per_pixel for length in (*size_wh, *format.size))
    label_height = _LABEL_HEIGHT_MM * _POINTS_PER_INCH / MM_PER_INCH
    label_size_wh = round(width * _LABEL_DPI / _POINTS_PER_INCH), round(label_height * _LABEL_DPI / _POINTS_PER_INCH)

    def insert_image(jpeg: bytes, left: float, bottom: float, image_height: float) -> None:
        image = pypdfium2.PdfImage.new(document)
        image.load_jpeg(io.BytesIO(jpeg), inline=True)
        image.set_matrix(pypdfium2.PdfMatrix(width, 0, 0, image_height, left, bottom))
        page.insert_obj(image)

    def insert_outline(left: float, bottom: float) -> None:
        """Stroke the card's border. The card then covers the inner half of the line."""
        outline = raw.FPDFPageObj_CreateNewRect(left, bottom, width, height)
        raw.FPDFPageObj_SetStrokeColor(outline, *[_MARK_INTENSITY] * 3, 255)
        raw.FPDFPageObj_SetStrokeWidth(outline, 2 * _MARK_WIDTH_POINTS)
        raw.FPDFPath_SetDrawMode(outline, raw.FPDF_FILLMODE_NONE, True)
        raw.FPDFPage_InsertObject(page, outline)

    with PDFIUM_LOCK, contextlib.closing(pypdfium2.PdfDocument.new()) as document:
        for page_cards in itertools.batched(cards, len(lefts) * len(tops), strict=False):
            page = document.new_page(page_width, page_height)
            for card, (top_pixel, left_pixel) in zip(page_cards, itertools.product(tops, lefts), strict=False):
                left = left_pixel * points_per_pixel
                bottom = page_height - top_pixel * points_per_pixel - height
                insert_image(_encode_label(card.lines, label_size_wh), left, bottom - label_height, label_height)
                insert_outline(left, bottom)
                insert_image(card.jpeg, left, bottom, height)
            page.gen_content()
            page.close()
        document.save(file := io.BytesIO())
    return file.getvalue()


def _encode_label(lines: Sequence[str], size_wh: tuple[int, int]) -> bytes:
    """Rasterize the text, since Pillow shapes Arabic and Indic scripts and PDFium does not. Long lines shrink."""
    label = Image.new("L", size_wh, 255)
    draw = ImageDraw.Draw(label)
    line_height = size_wh[1] / (_LABEL_LINE_COUNT + 0.2)
    for index, line in enumerate(lines):
        text = " ".join("".join(char if char.isprintable() else " " for char in line).split())
        font_path = _find_font(text)
        font = _load_font(font_path, round(0.8 * line_height))
        if (length := font.getlength(text)) > size_wh[0]:
            font = _load_font(font_path, max(1, int(0.97 * font.size * size_wh[0] / length)))
        draw.text((size_wh[0] / 2, (index + 0.7) * line_height), text, fill=0, font=font, anchor="mm")
    return encode_image(np.asarray(label), "JPEG", quality=80)


@functools.lru_cache(64)
def _load_font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


def _find_font(text: str) -> str:
    """Return Matplotlib's DejaVu Sans, or an installed font if only that has every character of `text`."""
    import matplotlib

    default_path = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    code_points = set(map(ord, text))
    if code_points <= _read_code_points(default_path):
        return default_path
    return next((path for path in _list_system_fonts() if code_points <= _read_code_points(path)), default_path)


@functools.cache
def _list_system_fonts() -> list[str]:
    from matplotlib import font_manager

    return sorted(font_manager.findSystemFonts())


@functools.cache
def _read_code_points(font_path: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        return frozenset(FT2Font(font_path).get_charmap())
    except RuntimeError, OSError:  # a damaged or bitmap-only font
        return frozenset()
