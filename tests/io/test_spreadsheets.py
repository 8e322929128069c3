import re
import zipfile

import openpyxl
import pytest

from facewarp import InputError, LimitError
from facewarp.datasets import roster
from facewarp.io import spreadsheets, tables


def write_xlsx(path, **sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for r, row in enumerate(rows, 1):
            for c, cell in enumerate(row, 1):
                value, format = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(r, c, value).number_format = format
    book.save(path)
    return path


def write_ods(path, rows):
    """As LibreOffice writes it."""
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text"))
    spaces += ' xmlns:calcext="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("styles.xml", f"<office:document-styles {spaces}/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {spaces}><office:body><office:spreadsheet><table:table table:name="One">'
            f"{rows}</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    return path


def make_ods_row(*cells, repeats=1):
    padding = '<table:table-cell table:number-columns-repeated="16000"/>'
    return f'<table:table-row table:number-rows-repeated="{repeats}">{"".join(cells)}{padding}</table:table-row>'


def make_ods_cell(text, attributes=""):
    note = "<office:annotation><text:p>a comment</text:p></office:annotation>"
    return f"<table:table-cell {attributes}>{note}<text:p>{text}</text:p></table:table-cell>"


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("007", "007"),
        (7, "7"),
        (7.0, "7"),
        (202400001234, "202400001234"),
        ((7, "000"), "007"),
        ((12345, "000"), "12345"),
        ((1234, '"S"00\\-000'), "S01-234"),
        ((1234, "000-00"), "012-34"),
        ((7, "#0_);(#0)"), "7"),
        ((7, "@"), "7"),
    ],
)
def test_read_table_formats_id_as_displayed(tmp_path, cell, expected):
    (row,) = tables.read_table(write_xlsx(tmp_path / "t.xlsx", staff=[["id"], [cell]]), ["id"])
    assert row.get_text("id") == expected


def test_read_table_reads_xlsx(tmp_path):
    rows = [
        ["Class list"],
        [],
        ["Student ID", "Last Name", "First Name", "E-mail", "Photo", "x"],
        [(7, "000"), "Иванова", "Анна", "a@example.org", "a.jpg", (1.234, "0.0")],
        [],
        [(9, "000"), "李", None, None, "#N/A", "2,5"],
    ]
    path = write_xlsx(tmp_path / "t.xlsx", notes=[["Read me"]], hidden=rows, pupils=rows)
    rows = tables.read_table(path, ["id", "file"], [*roster.NAME_COLUMNS, "email", "x"], roster.COLUMN_ALIASES)
    assert [
        (r.line, r.get_text("id"), roster.parse_full_name(r), r.has_value("file"), r.get_number("x")) for r in rows
    ] == [
        (4, "007", "Анна Иванова", True, 1.234),
        (6, "009", "李", False, 2.5),
    ]
    assert rows[0].get_text("email") == "a@example.org"


def test_read_table_reads_ods(tmp_path):
    header = make_ods_row(*map(make_ods_cell, ["Name", "ID", "x", "y"]))
    path = write_ods(
        tmp_path / "t.ods",
        f"<table:table-header-rows>{header}</table:table-header-rows>"
        + make_ods_row(repeats=2)
        + make_ods_row(
            make_ods_cell("Zoë<text:s/><text:span>O'Neil</text:span>"),
            make_ods_cell("007", 'office:value-type="float" office:value="7"'),
            make_ods_cell("1,2", 'office:value-type="float" office:value="1.234" table:number-columns-repeated="2"'),
        )
        + make_ods_row(make_ods_cell("Bob"), make_ods_cell("#N/A", 'calcext:value-type="error"'))
        + make_ods_row(repeats=1_000_000),
    )
    first, second = tables.read_table(path, ["id", "name", "x", "y"])
    assert (first.line, first.get_text("id"), first.get_text("name"), first.get_number("y")) == (
        4,
        "007",
        "Zoë O'Neil",
        1.234,
    )
    assert (second.get_text("name"), second.has_value("id")) == ("Bob", False)


def test_read_table_rejects_two_matching_sheets(tmp_path):
    with pytest.raises(InputError, match="the sheets a and b each hold"):
        tables.read_table(write_xlsx(tmp_path / "t.xlsx", a=[["id"], [1]], b=[["id"], [2]], c=[["id"]]), ["id"])


def test_read_table_rejects_unreadable_workbook(tmp_path, monkeypatch):
    path = write_xlsx(tmp_path / "t.xlsx", a=[["who"], [1]])
    with pytest.raises(InputError, match="no column named id among: who"):
        tables.read_table(path, ["id"])
    for data, cause in (path.read_bytes()[:900], "damaged"), (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", r"as \.xlsx"):
        (tmp_path / "bad").write_bytes(data)
        with pytest.raises(InputError, match=cause):
            tables.read_table(tmp_path / "bad", ["id"])
    monkeypatch.setattr(spreadsheets, "MAX_CELLS", 100)
    with pytest.raises(LimitError, match="cells"):
        tables.read_table(write_ods(tmp_path / "t.ods", make_ods_row(make_ods_cell("id"), repeats=10**9)), ["id"])


def replace_in_workbook(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    pattern = re.compile(old)
    assert any(map(pattern.search, members.values()))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, pattern.sub(new, content))


@pytest.mark.parametrize(("row", "address"), [(["=A2+1"], "A3"), (["=A2+1", "Bo"], "A3"), ([2, "=B2"], "B3")])
def test_read_table_rejects_formula_without_result(tmp_path, row, address):
    path = write_xlsx(tmp_path / "t.xlsx", staff=[["id", "name"], [1, "Ada"], row])
    with pytest.raises(InputError, match=f"cell {address} of the sheet staff is a formula"):
        tables.read_table(path, ["id"], ["name"])


def test_read_table_rejects_placeholder_formula_result(tmp_path):
    path = write_xlsx(tmp_path / "t.xlsx", staff=[["id"], ["=1+1"]])
    replace_in_workbook(path, rb"</f><v ?/?>(</v>)?", b"</f><v>0</v>")
    with pytest.raises(InputError, match="cell A2"):
        tables.read_table(path, ["id"])
    replace_in_workbook(path, rb'fullCalcOnLoad="1"', b"")
    assert [row.get_text("id") for row in tables.read_table(path, ["id"])] == ["0"]


def test_read_table_reads_stored_formula_results(tmp_path):
    path = write_xlsx(tmp_path / "t.xlsx", staff=[["id", "name", "unused"], ["=1+1", '=""', "=2+2"]])
    replace_in_workbook(path, rb"1\+1</f><v ?/?>(</v>)?", b"1+1</f><v>2</v>")
    replace_in_workbook(path, rb'r="B2"', b'r="B2" t="str"')
    assert [row.cells for row in tables.read_table(path, ["id", "name"])] == [{"id": "2", "name": ""}]


def test_read_table_rejects_ods_formula_without_result(tmp_path):
    rows = make_ods_row(make_ods_cell("id")) + make_ods_row('<table:table-cell table:formula="of:=1+1"/>')
    with pytest.raises(InputError, match="cell A2 of the sheet One"):
        tables.read_table(write_ods(tmp_path / "t.ods", rows), ["id"])
