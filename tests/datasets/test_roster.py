import pytest

import facewarp as fw
from facewarp.datasets.roster import read_roster
from facewarp.io.discovery import find_photos


@pytest.fixture
def read_text_roster(tmp_path):
    def read_text_roster(text, *uploads, **options):
        for name in uploads:
            (tmp_path / "uploads" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "uploads" / name).touch()
        (tmp_path / "roster.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_roster(tmp_path / "roster.csv", find_photos(tmp_path / "uploads") if uploads else (), **options)

    return read_text_roster


def get_photo_names(roster):
    return {member.id: [photo.path.name for photo in member.photos] for member in roster.members}


def test_read_roster_accepts_aliases_and_empty_cells(read_text_roster):
    roster = read_text_roster(
        "Student ID,Last Name,First Name,Email,Photo\n"
        "007,A,Person,a@example.org,a.jpg\n008,,,,b.jpg\n009,C,Person,c@example.org,\n,D,Person,,d.jpg\n007,,,,e.jpg\n"
    )
    assert [(member.name, member.email) for member in roster.members] == [
        ("Person A", "a@example.org"),
        (None, None),
        ("Person C", "c@example.org"),
    ]
    assert get_photo_names(roster) == {"007": ["a.jpg", "e.jpg"], "008": ["b.jpg"], "009": []}
    assert [member.has_named_file for member in roster.members] == [True, True, False]
    assert [str(problem).split(", ")[-1] for problem in roster.problems] == ["line 5: the id column is empty"]


def test_read_roster_takes_column_names_and_encoding(read_text_roster):
    text = "Номер;ФИО;Снимок\n1;Иван Петров;a.jpg\n".encode("cp1251")
    with pytest.raises(fw.InputError, match="encoding="):
        read_text_roster(text)
    roster = read_text_roster(text, headings={"id": "Номер", "name": "ФИО", "file": "Снимок"}, encoding="cp1251")
    assert (roster.members[0].name, get_photo_names(roster)) == ("Иван Петров", {"1": ["a.jpg"]})


def test_read_roster_assigns_uploads_by_id(read_text_roster):
    uploads = "1.jpg", "S2.PNG", "3/front.jpg", "9/1.jpg", "2026/1004.jpg", "3/1004.jpg", "stray.jpg"
    roster = read_text_roster("id\n1\ns2\n3\n1004\n5\n", *uploads)
    assert get_photo_names(roster) == {
        "1": ["1.jpg"],
        "s2": ["S2.PNG"],
        "3": ["front.jpg"],
        "1004": ["1004.jpg"],
        "5": [],
    }
    assert [photo.relative.as_posix() for photo in roster.unmatched_photos] == ["3/1004.jpg", "9/1.jpg", "stray.jpg"]


def test_read_roster_resolves_named_file_unless_ambiguous(read_text_roster):
    roster = read_text_roster(
        "id,file\n1,ada.jpg\n2,bo\n3,x.jpg\n4,b\\x.jpg\n", "a/Ada.JPG", "bo.png", "a/x.jpg", "b/x.jpg", "3.jpg"
    )
    assert get_photo_names(roster) == {"1": ["Ada.JPG"], "2": ["bo.png"], "3": ["3.jpg"], "4": ["x.jpg"]}
    assert ["could be" in str(problem) for problem in roster.problems] == [True]


@pytest.mark.parametrize("rows", ["1,Ada,\n1,Bo,\n", "1,Wei Li,a@example.org\n1,Wei Li,b@example.org\n"])
def test_read_roster_rejects_id_of_two_people(read_text_roster, rows):
    with pytest.raises(fw.InputError, match="line 3: the id 1"):
        read_text_roster("id,name,email\n" + rows)


def test_read_roster_rejects_rounded_ids(read_text_roster):
    roster = read_text_roster("id,file\n2.02401E+11,a.jpg\n2.02401E+11,b.jpg\n")
    assert not roster.members
    assert ["rounded" in str(problem) for problem in roster.problems] == [True, True]
