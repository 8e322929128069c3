"""The cells of .xlsx and .ods workbooks, as the sheet displays them."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import LimitError, translate_library_errors

MAX_UNPACKED_BYTES = 256_000_000
MAX_CELLS = 5_000_000

_MAX_COLUMNS = 1024
# The tokens of an Excel number format that pads an integer: a digit placeholder, or literal text.
_FORMAT_TOKEN = re.compile(r'([0#])|"([^"]*)"|\\(.)|([-+/() :])')
_FORMULA_ELEMENT = re.compile(rb"<(\w+:)?f[ >/]")
_RECALCULATE_ON_LOAD = re.compile(rb'fullCalcOnLoad="(1|true)"')


class SheetCell(NamedTuple):
    """One cell of a table."""

    text: str
    number: float | None = None
    """The full value, which the sheet may display rounded."""
    is_uncomputed: bool = False
    """Whether it is a formula whose result the file doesn't store."""


type SheetRows = list[tuple[int, list[SheetCell]]]
"""The rows that are not empty, each with its 1-based number."""

_UNCOMPUTED_CELL = SheetCell("", is_uncomputed=True)


def is_workbook(data: bytes) -> bool:
    """Return whether a file's content is a ZIP archive, as both workbook formats are."""
    return data.startswith(b"PK\x03\x04")


def read_sheets(data: bytes, path: Path) -> dict[str, SheetRows]:
    """Return each visible sheet of the workbook `data` by its name. `path` is for error messages.

    Raises
    ------
    InputError
        If the workbook is damaged.
    LimitError
        If it exceeds `MAX_UNPACKED_BYTES` or `MAX_CELLS`.
    """
    with translate_library_errors(f"{path}: not an .xlsx or .ods workbook, or a damaged one"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise LimitError(f"{path}: a workbook may unpack to at most {MAX_UNPACKED_BYTES:,} bytes")
        sheets: dict[str, SheetRows] = {}
        cell_count = 0
        rows = _iter_ods_rows(data) if "content.xml" in archive.namelist() else _iter_xlsx_rows(data, archive)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it skips
            for sheet_name, row_number, cells in rows:
                if (cell_count := cell_count + len(cells)) > MAX_CELLS:
                    raise LimitError(f"{path}: a workbook may have at most {MAX_CELLS:,} cells")
                sheets.setdefault(sheet_name, []).append((row_number, cells))
        return sheets


def format_cell_address(row_number: int, column_index: int) -> str:
    """Return an address such as "B7" for a 1-based row and a 0-based column."""
    from openpyxl.utils import get_column_letter

    return f"{get_column_letter(column_index + 1)}{row_number}"


def _iter_xlsx_rows(data: bytes, archive: zipfile.ZipFile) -> Iterator[tuple[str, int, list[SheetCell]]]:
    # openpyxl reads either formulas or their results, so a workbook that has formulas is read twice.
    parts = [name for name in archive.namelist() if name.endswith(".xml")]
    formulas = set()
    if any(_FORMULA_ELEMENT.search(archive.read(name)) for name in parts):
        formulas = {
            (sheet_name, row_number, index)
            for sheet_name, row_number, row in _iter_openpyxl_rows(data, data_only=False)
            for index, cell in enumerate(row)
            if cell.data_type == "f"
        }
    # XlsxWriter stores 0 as the result of every formula, and asks for a recalculation.
    is_stale = any(_RECALCULATE_ON_LOAD.search(archive.read(name)) for name in parts if name.endswith("workbook.xml"))
    for sheet_name, row_number, row in _iter_openpyxl_rows(data, data_only=True):
        cells = [
            _UNCOMPUTED_CELL
            if (sheet_name, row_number, index) in formulas and not _has_stored_result(cell, is_stale)
            else _convert_xlsx_cell(cell)
            for index, cell in enumerate(row)
        ]
        if _UNCOMPUTED_CELL in cells or any(cell.value is not None for cell in row):
            yield sheet_name, row_number, cells


def _iter_openpyxl_rows(data: bytes, data_only: bool) -> Iterator[tuple[str, int, Any]]:
    import openpyxl

    for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only).worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # some programs store a wrong size
            for row_number, row in enumerate(sheet.iter_rows(), 1):
                yield sheet.title, row_number, row[:_MAX_COLUMNS]


def _has_stored_result(formula_cell: Any, is_stale: bool) -> bool:
    if formula_cell.value is None:
        return formula_cell.data_type == "str"  # the result is the empty string
    return not (is_stale and formula_cell.value == 0)


def _convert_xlsx_cell(cell: Any) -> SheetCell:
    value = cell.value
    if value is None or cell.data_type == "e":  # an error, such as the #N/A of a failed lookup, is no value
        return SheetCell("")
    if isinstance(value, datetime.datetime):
        return SheetCell(value.isoformat(" ").removesuffix(" 00:00:00"))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return SheetCell(str(value))
    return SheetCell(_format_integer(int(value), cell.number_format) if value == int(value) else str(value), value)


def _format_integer(value: int, number_format: str) -> str:
    """Apply a format such as `000` or `"S"00-000`. Under any other kind of format, return the plain digits."""
    pattern = re.sub(r"\[[^\]]*\]|_.", "", number_format.split(";")[0])
    tokens = _FORMAT_TOKEN.findall(pattern)
    placeholder_indices = [index for index, (placeholder, *_) in enumerate(tokens) if placeholder]
    if value < 0 or not placeholder_indices or _FORMAT_TOKEN.sub("", pattern):
        return str(value)
    output = ["".join(token).replace("#", "") if token[0] else "".join(token) for token in tokens]
    digits = str(value)
    for index in reversed(placeholder_indices):
        output[index] = (digits if index == placeholder_indices[0] else digits[-1:]) or output[index]
        digits = digits[:-1]
    return "".join(output)


def _iter_ods_rows(data: bytes) -> Iterator[tuple[str, int, list[SheetCell]]]:
    import odfdo

    document = odfdo.Document(io.BytesIO(data))
    for index, sheet in enumerate(document.body.tables):
        if not document.get_table_displayed(index):
            continue
        row_number = 1
        # Element by element, as the library would expand the million repeats of an empty row.
        for row in sheet.get_elements("descendant::table:table-row"):
            cells: list[SheetCell] = []
            for cell in row.get_elements("table:table-cell|table:covered-table-cell"):
                repeat_count = int(cell.get_attribute_string("table:number-columns-repeated") or 1)
                cells += [_convert_ods_cell(cell)] * min(repeat_count, _MAX_COLUMNS - len(cells))
            while cells and not (cells[-1].text or cells[-1].is_uncomputed):
                cells.pop()
            repeat_count = int(row.get_attribute_string("table:number-rows-repeated") or 1)
            for offset in range(repeat_count if cells else 0):
                yield sheet.name or "", row_number + offset, cells
            row_number += repeat_count


def _convert_ods_cell(cell: Any) -> SheetCell:
    if cell.get_attribute_string("calcext:value-type") == "error":
        return SheetCell("")
    paragraphs = cell.get_elements("text:p")
    value = cell.get_attribute_string("office:value")
    if not paragraphs and value is None:
        value_text = cell.get_attribute_string("office:string-value")
        is_formula = cell.get_attribute_string("table:formula") is not None
        return _UNCOMPUTED_CELL if is_formula and value_text is None else SheetCell(value_text or "")
    text = "\n".join(paragraph.inner_text.rstrip("\n") for paragraph in paragraphs)
    return SheetCell(text or value or "", None if value is None else float(value))
