import csv
import io
import random
import unicodedata

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from facewarp import FacewarpError, InputError, LimitError, MissingFileError
from facewarp.datasets import roster
from facewarp.io import atomic, tables

CLEAN = "file,person,x\na/1.jpg,Zoë O'Neil,1.5\nb/2.jpg,Bob,1200.25\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".5", ",5").replace(".25", ",25")
DIALECTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": SEMICOLONS,
    "thousands": SEMICOLONS.replace("1200", "1.200"),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("1200.25", '"1 200,25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "titles": 'Staff, by "file\n\nExported;today;\n' + SEMICOLONS,
    "empty rows": CLEAN.replace("\n", "\n,,\n\n  \n"),
    "spaces": CLEAN.replace(",", " , "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "backslashes": CLEAN.replace("/", "\\"),
    "two files joined": CLEAN.replace("\nb/", "\nfile,person,x\nb/"),
    "other order, case and columns": ' X,Notes,NAME,File\n1.5,,Zoë O\'Neil,a/1.jpg\n1200.25,"a\nb",Bob,b/2.jpg',
    "a comma in a heading": SEMICOLONS.replace(";x\n", ";x;Notes (day, time)\n"),
}


def read_content(directory, content, required=("file", "person", "x")):
    (directory / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return tables.read_table(directory / "t.csv", required, ["group"], {"person": ["name"]})


@pytest.mark.parametrize("form", DIALECTS)
def test_read_table_accepts_csv_dialect(tmp_path, form):
    rows = read_content(tmp_path, DIALECTS[form])
    assert [
        (row.get_path("file"), row.get_text("person"), row.get_number("x"), row.get_text("group", "-")) for row in rows
    ] == [
        (tmp_path / "a" / "1.jpg", "Zoë O'Neil", 1.5, "-"),
        (tmp_path / "b" / "2.jpg", "Bob", 1200.25, "-"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (b"\x89PNG\x00\x00\xff", "not a text file|not UTF-8"),
        ("Title\nfile,who,x\n", "line 2: no column named person among: file, who, x"),
        ("file,person,x,Person\n", "two person columns"),
        ("file,person,x\na,b,1,5\n", "line 2: .*more cells than columns"),
        ("file,person,x,\na,b,1,5\n", "line 2: .*more cells than columns"),
        ('file,person,x\na,"b,1\nc,d,2\n', "line 2: not valid CSV"),
        ('Title\nfile,person,x\na,"b\nc",1\n\nd,e,n/a\n', "line 6: x must be a number, got 'n/a'"),
        ("file,person,x\na,b\n", "line 2: the x column is empty"),
        ('file,person,x\na,b,"1,234"\n', "two ways"),
        *[
            (f"file,person,x\na,b,{text}\n", "must be a number")
            for text in ("nan", "inf", "1e999", "1_0", ".", "1.2.3")
        ],
    ],
)
def test_read_table_error_names_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        [row.get_number("x") for row in read_content(tmp_path, content)]


@pytest.mark.parametrize(
    ("cell", "other", "value"), [("1,234", "2,5", 1.234), ("1,234", "2.5", 1234), ("1.234", "2", 1.234)]
)
def test_get_number_infers_separator_from_other_rows(tmp_path, cell, other, value):
    assert read_content(tmp_path, f"file;person;x\na;b;{cell}\nb;c;{other}\n")[0].get_number("x") == value


def test_get_number_rejects_conflicting_separators(tmp_path):
    with pytest.raises(InputError, match="two ways"):
        read_content(tmp_path, "file;person;x\na;a;1.234\nb;b;2,5\nc;c;2.5\n")[0].get_number("x")


def test_read_table_prefers_column_name_to_alias(tmp_path):
    (tmp_path / "t.csv").write_text("Name,Person\nAda,7\n")
    (row,) = tables.read_table(tmp_path / "t.csv", ["person"], ["name"], {"person": ["name"]})
    assert (row.get_text("person"), row.get_text("name")) == ("7", "Ada")


def test_read_table_rejects_missing_or_oversized_file(tmp_path, monkeypatch):
    with pytest.raises(MissingFileError):
        tables.read_table(tmp_path / "none.csv", ["file"])
    monkeypatch.setattr(tables, "MAX_BYTES", 20)
    with pytest.raises(LimitError):
        read_content(tmp_path, CLEAN)


@given(
    st.lists(
        st.text("=+-@'\";,\t\n a李", max_size=8).map(str.strip).filter(lambda t: " \n" not in t), min_size=1, max_size=4
    )
)
@example([';"='])
def test_encode_csv_escapes_formulas_reversibly(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    atomic.write_file(path, tables.encode_csv(["x", "name"], [(-1.5, text) for text in texts]), overwrite=True)
    rows = tables.read_table(path, ["x", "name"])
    assert [(row.get_number("x"), row.get_text("name", "")) for row in rows] == [(-1.5, text) for text in texts]
    for separator in ",;\t":
        cells = [
            cell for row in csv.reader(io.StringIO(path.read_text("utf-8-sig")), delimiter=separator) for cell in row
        ]
        assert not [cell for cell in cells if cell.lstrip(" ")[:1] in tuple("=+-@") and not cell.startswith("-1.5")]


def test_read_table_raises_only_facewarp_error(tmp_path):
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        content = rng.choice(list(DIALECTS.values()))
        data = bytearray(content if isinstance(content, bytes) else content.encode())
        for _ in range(rng.randint(1, 4)):
            index = rng.randrange(len(data))
            data[index : index + rng.randint(0, 3)] = [rng.choice(b'",;\r\n\0\x81\xff.e-')]
        try:
            outcomes.add(
                bool([(row.get_path("file"), row.get_number("x")) for row in read_content(tmp_path, bytes(data))])
            )
        except FacewarpError:
            outcomes.add(None)
    assert {True, None} <= outcomes


@pytest.mark.parametrize(("name", "encoding"), [("Иван", "cp1251"), ("Zoë", "windows-1252"), ("山田", "shift-jis")])
def test_read_table_never_guesses_encoding(tmp_path, name, encoding):
    path, text = tmp_path / "t.csv", f"id,name\r\n1,Ada\r\n2,{name}\r\n"
    path.write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match=r"line 3: .*encoding="):
        tables.read_table(path, ["name"])
    with pytest.raises(InputError, match=r"encoding must name a codec.*klingon"):
        tables.read_table(path, ["name"], encoding="klingon")
    for saved_as in encoding, "utf-8-sig", "utf-16":  # a byte-order mark goes before the option
        path.write_bytes(text.encode(saved_as))
        assert tables.read_table(path, ["name"], encoding=encoding)[1].get_text("name") == name


@pytest.mark.parametrize(
    "text",
    [
        "Name\nAda Lovelace",
        "Surname;Forename\nLovelace;Ada",
        "Name,Surname\nAda,Lovelace",
        "First name,Name\nAda,Lovelace",
        "Full name,last_name\nAda Lovelace,Lovelace",
    ],
)
def test_parse_full_name_joins_parts(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    (row,) = tables.read_table(tmp_path / "t.csv", [], roster.NAME_COLUMNS, roster.COLUMN_ALIASES)
    assert roster.parse_full_name(row) == "Ada Lovelace"


def test_read_table_requires_chosen_column_name(tmp_path):
    (tmp_path / "t.csv").write_text("ID,#,Name\n1,007,Ada\n")
    (row,) = tables.read_table(tmp_path / "t.csv", ["id", "name"], headings={"id": "#", "name": None})
    assert row.cells == {"id": "007", "name": "Ada"}
    with pytest.raises(InputError, match="no column named Matrikel"):
        tables.read_table(tmp_path / "t.csv", ["name"], ["id"], headings={"id": "Matrikel"})
