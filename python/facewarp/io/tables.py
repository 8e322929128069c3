"""Reading CSV files and workbooks as people save them, and writing CSV."""

import csv
import functools
import io
import itertools
import json
import math
import os
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .._validation import validate_path
from ..errors import InputError, InputTypeError
from . import spreadsheets
from .discovery import PathLike, read_bytes
from .spreadsheets import SheetCell, SheetRows

MAX_BYTES = 64_000_000

_MAX_HEADER_LINE = 50  # titles, notes and `sep=` may precede the header
_MAX_HEADER_LENGTH = 2000
_DELIMITERS = ",;\t|"
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # an .xls file, or a workbook with a password

# A spreadsheet evaluates a cell that starts like this. If it expects another delimiter, part of a cell is a cell to it.
_FORMULA_START = r"(?:['\"]|[^\S\t\r\n])*[=+\-@＝＋－＠]"
_BEFORE_FORMULA = re.compile(rf"(^|[;\t\r\n])(?={_FORMULA_START})")
_ESCAPED_FORMULA = re.compile(rf"(^|[;\t\r\n])'(?={_FORMULA_START})")

_NUMBER_PATTERNS = {
    decimal: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{grouping} ]\d{{3}})+)([{decimal}]\d*)?([eE][+-]?\d+)?")
    for decimal, grouping in (".,", ",.")
}


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a table. A column that the file lacks is not in `cells`, and reads as empty."""

    file: Path
    line: int
    cells: Mapping[str, str]
    decimal_separators: frozenset[str] = frozenset()
    """Those that the file's unambiguous numbers use."""
    numbers: Mapping[str, float] = field(default_factory=dict)
    """The cells that a workbook stores as numbers."""

    def make_error(self, message: str) -> InputError:
        """Return an error whose message starts with this row's file and line."""
        return InputError(f"{self.file}, line {self.line}: {message}")

    def has_value(self, column: str) -> bool:
        """Return whether the cell is not empty."""
        return bool(self.cells.get(column))

    def get_text(self, column: str, default: str | None = None) -> str:
        """Return the stripped cell in NFC. For an empty one, return `default`, or raise `InputError` if it is None."""
        if self.has_value(column):
            return unicodedata.normalize("NFC", self.cells[column])
        if default is None:
            raise self.make_error(f"the {column} column is empty")
        return default

    def get_number(self, column: str) -> float:
        """Return the cell as a finite number, written with a decimal point or comma.

        Raises
        ------
        InputError
            If it is not a number, or the file's other numbers don't show which separator it uses.
        """
        if column in self.numbers:
            return float(self.numbers[column])
        text = self.get_text(column)
        values = _parse_number(text)
        if not values:
            raise self.make_error(f"{column} must be a number, got {text[:40]!r}")
        if len(set(values.values())) == 1:
            return next(iter(values.values()))
        separators = self.decimal_separators or ({".", ","} if "," in text else {"."})
        if len(separators) > 1:
            raise self.make_error(f"{column} is {text!r}, which can be read in two ways: use decimal points throughout")
        return values[next(iter(separators))]

    def get_path(self, column: str) -> Path:
        """Return the cell as a path from the table's directory. Backslashes are separators on every system."""
        self.get_text(column)
        return self.file.parent / self.cells[column].replace("\\", "/")


def read_table(
    path: PathLike,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
    *,
    headings: Mapping[str, str | None] | None = None,
    encoding: str | None = None,
) -> list[Row]:
    """Read the rows of a CSV, .xlsx or .ods file, below the header that has the `required` columns.

    Parameters
    ----------
    path : path
        The file.
    required, optional : sequence of str
        The columns to read. Their names match in any letter case, and with any spaces or punctuation.
    aliases : mapping, optional
        For each column, other names that it may have.
    headings : mapping, optional
        For each column, the name that the user chose, or None. A chosen name must be in the file.
    encoding : str, optional
        For a CSV file that is not Unicode.

    Returns
    -------
    rows : list of Row
        Without empty rows and other columns.

    Raises
    ------
    InputError
        If the file can't be parsed, lacks a column, or has a formula with no stored result in one of the columns.
    FileError
        If it can't be read.
    """
    path = validate_path("the table", path)
    chosen_names = _validate_column_names(headings)
    names = {column: [name] for column, name in chosen_names.items()}
    for column in *required, *optional:
        names.setdefault(column, [column, *(aliases or {}).get(column, ())])
    matcher = _HeaderMatcher(names, list(dict.fromkeys([*required, *chosen_names])))
    data = read_bytes(path, MAX_BYTES)
    if spreadsheets.is_workbook(data):
        header, records = _read_workbook_records(path, data, matcher)
    else:
        header, records = _read_csv_records(path, _decode_text(path, data, encoding), matcher)
    body = []
    for line, record in records:
        cells = {column: record[i] if i < len(record) else SheetCell("") for column, i in header.indices.items()}
        texts = {column: cell.text.strip() for column, cell in cells.items()}
        if any(texts.values()) and not header.is_repeated_by(texts):
            numbers = {column: cell.number for column, cell in cells.items() if cell.number is not None}
            body.append((line, texts, numbers))
    separators = _find_decimal_separators(
        text for _, texts, numbers in body for column, text in texts.items() if column not in numbers
    )
    return [Row(path, line, texts, separators, numbers) for line, texts, numbers in body]


def read_text(path: PathLike, encoding: str | None = None) -> str:
    """Read a text file in Unicode, or else in `encoding`. Raises as `read_table` does."""
    return _decode_text(path, read_bytes(path, MAX_BYTES), encoding)


def iter_csv_lines(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yield the header and each row as CSV. Text that would be a formula gets an apostrophe, which reading removes."""
    for row in itertools.chain([columns], rows):
        buffer = io.StringIO()
        csv.writer(buffer).writerow(
            _BEFORE_FORMULA.sub(r"\1'", os.fspath(cell)) if isinstance(cell, str | os.PathLike) else cell
            for cell in row
        )
        yield buffer.getvalue()


def encode_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[bytes]:
    """Return a CSV file's chunks for `write_file`, with the byte-order mark that tells Excel that it is UTF-8."""
    lines = itertools.chain("\ufeff", iter_csv_lines(columns, rows))
    return (line.encode(errors="backslashreplace") for line in lines)


def _validate_column_names(names: Mapping[str, str | None] | None) -> dict[str, str]:
    if names is None:
        return {}
    if not isinstance(names, Mapping) or not all(isinstance(name, str | None) for name in names.values()):
        raise InputTypeError(f"headings must map columns to names, as in {{'id': 'No'}}, got {reprlib.repr(names)}")
    return {column: name for column, name in names.items() if name}


def _decode_text(path: PathLike, data: bytes, encoding: str | None) -> str:
    if not isinstance(encoding, str | None):
        raise InputTypeError(f"encoding must be a codec's name, got {reprlib.repr(encoding)}")
    # The standard library's rule for Unicode: a byte-order mark, or the zero bytes of UTF-16 and UTF-32, or UTF-8.
    unicode_codec = json.detect_encoding(data)
    codec = encoding if encoding and unicode_codec == "utf-8" else unicode_codec
    try:
        text = data.decode(codec)
    except UnicodeDecodeError as error:
        text = error.object[: error.start].decode(codec, "replace")
        if "\0" not in text and not data.startswith(_OLE_SIGNATURE):
            line = len(re.findall(r"\r\n?|\n", text)) + 1
            raise InputError(
                f"{path}, line {line}: the text is not {codec.removesuffix('-sig').upper()}. Save the file as UTF-8, "
                "or name its encoding, as in `encoding='windows-1252'`"
            ) from None
    except LookupError, ValueError:
        raise InputError(
            f"encoding must name a codec, such as windows-1252 or shift-jis, got {reprlib.repr(encoding)}"
        ) from None
    if "\0" in text or data.startswith(_OLE_SIGNATURE):
        raise InputError(f"{path}: not a text file; save it as CSV in UTF-8, or as .xlsx or .ods with no password")
    return text


@dataclass(frozen=True)
class _Header:
    line: int
    cells: list[str]
    indices: dict[str, int]
    delimiter: str

    def is_repeated_by(self, texts: Mapping[str, str]) -> bool:
        """Return whether a row is the header again, as it is where two files were concatenated."""
        return all(texts[column].lstrip("\ufeff") == self.cells[index] for column, index in self.indices.items())


@dataclass(frozen=True)
class _HeaderMatcher:
    """The names that each column may have, and the columns that must be present."""

    names: dict[str, list[str]]
    required: list[str]

    def parse_header(self, line: int, cells: Iterable[str], delimiter: str = "") -> _Header:
        cells = [cell.strip() for cell in cells]
        keys = [_normalize_name(cell) for cell in cells]
        indices: dict[str, int] = {}
        # A column's own name precedes any alias, and no cell serves two columns.
        for names in itertools.zip_longest(*self._normalized_names.values()):
            for column, name in zip(self.names, names, strict=True):
                if name and name in keys and (index := keys.index(name)) not in indices.values():
                    indices.setdefault(column, index)
        return _Header(line, cells, indices, delimiter)

    def find_missing(self, header: _Header) -> list[str]:
        return [self.names[column][0] for column in self.required if column not in header.indices]

    def select_best(self, headers: Iterable[_Header]) -> _Header | None:
        """Return the first of the lines that have the most columns."""
        return max(
            headers,
            key=lambda header: (-len(self.find_missing(header)), len(header.indices), -header.line, len(header.cells)),
            default=None,
        )

    def validate_header(self, path: Path, header: _Header | None) -> _Header:
        if header is None:
            raise InputError(f"{path}: the file is empty")
        if missing := self.find_missing(header):
            actual = ", ".join(filter(None, header.cells))[:200]
            raise InputError(f"{path}, line {header.line}: no column named {' or '.join(missing)} among: {actual}")
        keys = [_normalize_name(cell) for cell in header.cells]
        for column, index in header.indices.items():
            if keys.count(keys[index]) > 1:
                raise InputError(f"{path}, line {header.line}: there are two {column} columns")
        return header

    @functools.cached_property
    def _normalized_names(self) -> dict[str, list[str]]:
        return {column: [_normalize_name(name) for name in names] for column, names in self.names.items()}


def _normalize_name(name: str) -> str:
    """Remove case, spaces and punctuation from a column name. One such as "#" is unchanged."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold())) or name.strip()


def _read_workbook_records(path: Path, data: bytes, matcher: _HeaderMatcher) -> tuple[_Header, SheetRows]:
    sheets = spreadsheets.read_sheets(data, path)
    headers = {}
    for name, rows in sheets.items():
        candidates = (matcher.parse_header(line, (cell.text for cell in row)) for line, row in rows[:_MAX_HEADER_LINE])
        if candidate := matcher.select_best(candidates):
            headers[name] = candidate
    matching_sheets = [
        name
        for name, header in headers.items()
        if header.indices and not matcher.find_missing(header) and sheets[name][-1][0] > header.line
    ]
    if len(matching_sheets) > 1:
        raise InputError(
            f"{path}: the sheets {' and '.join(matching_sheets)} each hold such a table; save one by itself"
        )
    if not matching_sheets:
        return matcher.validate_header(path, matcher.select_best(headers.values())), []
    (name,) = matching_sheets
    header = matcher.validate_header(path, headers[name])
    records = [(line, row) for line, row in sheets[name] if line > header.line]
    for (line, row), index in itertools.product(records, sorted(header.indices.values())):
        if index < len(row) and row[index].is_uncomputed:
            raise InputError(
                f"{path}: cell {spreadsheets.format_cell_address(line, index)} of the sheet {name} is a formula with "
                "no stored result; open the workbook in a spreadsheet program, recalculate it, and save it"
            )
    return header, records


def _read_csv_records(path: Path, text: str, matcher: _HeaderMatcher) -> tuple[_Header, SheetRows]:
    lines = io.StringIO(text, newline="").readlines()
    candidates = (
        matcher.parse_header(
            number, next(csv.reader([line[:_MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True)), delimiter
        )
        for number, line in enumerate(lines[:_MAX_HEADER_LINE], 1)
        if line.strip()
        for delimiter in _DELIMITERS
    )
    header = matcher.validate_header(path, matcher.select_best(candidates))
    # Strict, or an unclosed quote would consume the rest of the file.
    reader = csv.reader(
        (line.rstrip(" \r\n") + "\n" for line in lines[header.line :]),
        delimiter=header.delimiter,
        skipinitialspace=True,
        strict=True,
    )
    records: SheetRows = []
    line = header.line + 1
    column_count = max(index + 1 for index, cell in enumerate(header.cells) if cell or not index)
    try:
        for record in reader:
            cells = [_ESCAPED_FORMULA.sub(r"\1", cell).strip() for cell in record]
            # An unquoted decimal comma leaves digits in an unnamed last column.
            has_split_number = header.delimiter == "," and any(map(str.isdigit, cells[column_count:]))
            if has_split_number or any(cells[len(header.cells) :]):
                raise csv.Error(f"more cells than columns; put quotes around a cell that holds {header.delimiter!r}")
            records.append((line, [SheetCell(cell) for cell in cells]))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: not valid CSV ({error})") from error
    return header, records


def _parse_number(text: str) -> dict[str, float]:
    """Return the value of `text` under each decimal separator for which it is a number."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-")
    values = {}
    for separator, pattern in _NUMBER_PATTERNS.items():
        if pattern.fullmatch(text) and re.match(r"[+-]?[.,]?\d", text):
            value = float(re.sub(rf"[^\deE+\-{separator}]", "", text).replace(",", "."))
            if math.isfinite(value):
                values[separator] = value
    return values


def _find_decimal_separators(cells: Iterable[str]) -> frozenset[str]:
    numeric_cells = (cell for cell in cells if cell.lstrip("+-")[:1].isdigit() and not cell.isdigit())
    return frozenset(
        separator for values in map(_parse_number, numeric_cells) if len(values) == 1 for separator in values
    )
