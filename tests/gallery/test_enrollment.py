"""Enrollment never merges two people, and still accepts further photos of one person."""

import json
from pathlib import Path

import pytest
from PIL import Image

import facewarp as fw
from facewarp.gallery.enrollment import _ConsistencyCheck


@pytest.fixture
def save_photos(make_variant, tmp_path):
    """Saves photos that all differ. They show one face, so the recognizer cannot separate their ids.

    So a second id gets a consistency warning.
    """
    seeds = iter(range(100))

    def save_photos(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(make_variant(next(seeds))).save(tmp_path / name)

    return save_photos


def list_enrolled(run_cli):
    return [(row["person"], row["name"], row["photos"]) for row in json.loads(run_cli("list", "g", "--json"))]


@pytest.mark.parametrize("name", ["1.jpg", "IMG_0001.jpg", "photo.jpg", "1/a.jpg", "New folder/a.jpg"])
def test_enroll_rejects_generic_id_from_other_scope_despite_face_match(run_cli, save_photos, name):
    save_photos(f"first/{name}", f"second/{name}")
    run_cli("enroll", "g", "--keep-doubtful", "first")
    assert "--same-people" in run_cli("enroll", "g", "--keep-doubtful", "second", status=2)
    assert "enrolled already: 1" in run_cli("enroll", "g", "--keep-doubtful", "first")
    assert "added: 1" in run_cli("enroll", "g", "--keep-doubtful", "second", "--same-people")


@pytest.mark.parametrize("names", [("a/1.jpg", "a/1.png"), ("a/1.jpg", "a/1/x.jpg"), ("a/1/x.jpg", "b/1/x.jpg")])
def test_enroll_rejects_generic_id_from_other_scope_within_batch(run_cli, save_photos, names):
    save_photos(*names)
    assert "added: 1" in run_cli("enroll", "g", "--keep-doubtful", *{name[0] for name in names}, status=3)


def test_enroll_adds_further_photos_of_enrolled_person(run_cli, save_photos):
    save_photos("a/Ada.jpg", "a/Bo/1.jpg", "a/007/2.jpg", "a/007/3.jpg", "b/Ada.jpg", "b/Bo/1.jpg", "1.jpg")
    run_cli("enroll", "g", "--keep-doubtful", "a")
    save_photos("a/007/1.jpg")  # it comes before the photos which show that this directory is that person's
    run_cli("enroll", "g", "--keep-doubtful", "a")
    run_cli("enroll", "g", "--keep-doubtful", "b")
    run_cli("enroll", "g", "--keep-doubtful", "1.jpg", "--name", "007")
    assert list_enrolled(run_cli) == [("007", None, 4), ("Ada", None, 2), ("Bo", None, 2)]


@pytest.mark.parametrize("names", [("a/Wei Li.jpg", "b/Wei Li.jpg"), ("b/Choir/Ada.jpg", "b/Choir/Bo.jpg")])
def test_enroll_requires_face_match_for_inferred_name(run_cli, save_photos, names, monkeypatch):
    monkeypatch.setattr(_ConsistencyCheck, "is_accepted", lambda self: False)
    save_photos(*names)
    if Path("a").exists():
        run_cli("enroll", "g", "--keep-doubtful", "a")
    run_cli("enroll", "g", "--keep-doubtful", "b", status=2 if Path("a").exists() else 3)
    assert "not shown to be theirs" in run_cli.stderr
    assert [photos for *_, photos in list_enrolled(run_cli)] == [1]


def test_add_all_separates_namesakes_by_face(get_photo):
    photos = get_photo(0), get_photo(1), get_photo(0, 1)
    with fw.Gallery() as gallery:
        results = gallery.add_all(fw.Entry("Wei Li", photo, must_match=True) for photo in photos)
    assert [type(result) for result in results] == [fw.Enrolment, fw.EnrolmentError, fw.Enrolment]


def test_enroll_requires_by_option_for_nested_directories(run_cli, save_photos):
    save_photos("photos/Choir/Ada/x.jpg", "photos/Choir/Bo/y.jpg")
    assert "could be Choir or Ada" in run_cli("enroll", "g", "--keep-doubtful", "photos", status=2)
    assert not Path("g").exists()
    for by, people in ("folder", ["Choir"]), ("file", ["x", "y"]):
        run_cli("enroll", by, "photos", "--by", by, "--keep-doubtful")
        assert [row["person"] for row in json.loads(run_cli("list", by, "--json"))] == people


def test_enroll_second_roster_never_changes_name(run_cli, save_photos):
    def enroll(row, status):
        Path(f"{status}.csv").write_text(f"id,name,file\n{row}\n")
        return run_cli("enroll", "g", "--keep-doubtful", "--roster", f"{status}.csv", status=status)

    save_photos("a.jpg", "b.jpg")
    enroll("1,Person A,a.jpg", 0)
    for file in "a.jpg", "b.jpg":
        assert "belongs to Person A, not Person B" in enroll(f"1,Person B,{file}", 2)
    assert "--same-people" in enroll("1,,b.jpg", 2)
    assert list_enrolled(run_cli) == [("1", "Person A", 1)]
    enroll("1,PERSON  A,b.jpg", 0)
    run_cli("rename", "g", "1", "Ada", "--keep-id")
    assert list_enrolled(run_cli) == [("1", "Ada", 2)]


def test_enroll_roster_names_numbered_person_only_with_shared_photo(run_cli, save_photos):
    save_photos("1.jpg", "b.jpg")
    run_cli("enroll", "g", "--keep-doubtful", "1.jpg")
    for file, status, name in ("b.jpg", 2, None), ("1.jpg", 0, "Bo"):
        Path("roster.csv").write_text(f"id,name,file\n1,Bo,{file}\n")
        run_cli("enroll", "g", "--keep-doubtful", "--roster", "roster.csv", status=status)
        assert list_enrolled(run_cli) == [("1", name, 1)]


def test_enroll_roster_reports_every_row_and_upload(run_cli, save_photos):
    save_photos("a.jpg", "uploads/008.jpg", "uploads/stray.jpg")
    Path("roster.csv").write_text(
        "Student ID,Last Name,First Name,Photo\n007,A,Person,a.jpg\n008,B,Person,\n009,C,Person,\n,D,Person,d.jpg\n"
    )
    rows = json.loads(
        run_cli("enroll", "g", "--keep-doubtful", "uploads", "--roster", "roster.csv", "--json", status=3)
    )
    assert {row["person"]: row["status"] for row in rows} == {
        "007": "added",
        "008": "added",
        "009": "failed",
        None: "failed",
    }
    assert all(words in run_cli.stderr for words in ("Person C (009) has no photo", "line 5", "stray.jpg"))


def test_add_never_replaces_name(make_variant):
    with fw.Gallery() as gallery:
        gallery.add("1", make_variant(0), name="Ada")
        with pytest.raises(fw.EnrolmentError, match="belongs to Ada"):
            gallery.add("1", make_variant(1), name="Bo", strict=False)
        assert gallery.add("1", make_variant(1)).photo.name == "Ada"


def test_add_all_enrolls_eagerly(make_variant):
    with fw.Gallery() as gallery:
        gallery.add_all(fw.Entry(str(seed), make_variant(seed)) for seed in range(2))
        assert gallery.people == ["0", "1"]
        with pytest.raises(fw.InputTypeError, match="list of entries"):
            gallery.add_all(fw.Entry("2", make_variant(2)))


def test_add_warns_of_duplicate_or_inconsistent_face(get_photo):
    warnings = []
    with fw.Gallery(warn=warnings.append) as gallery:
        results = [
            gallery.add(name, get_photo(*photo)).doubt for name, photo in [("Ada", (0,)), ("Bo", (1,)), ("Bo", (1, 1))]
        ]
        assert (results, warnings) == ([None] * 3, [])
        assert "enrolled already, as Ada" in gallery.add("Cy", get_photo(0, 1)).doubt
        assert "unlike the other photos of Bo" in gallery.add("Bo", get_photo(2)).doubt
        assert (len(warnings), len(gallery.photos())) == (2, 5)


def test_enroll_skips_doubtful_faces_by_default(run_cli, get_photo):
    run_cli("enroll", "g", get_photo(0), "--name", "Ada")
    for photo, name, doubt in (get_photo(0, 1), "Bo", "as Ada"), (get_photo(2), "Ada", "unlike"):
        assert doubt in run_cli("enroll", "g", photo, "--name", name, status=2)
    assert list_enrolled(run_cli) == [("Ada", None, 1)]
    run_cli("enroll", "g", get_photo(2), "--name", "Ada", "--keep-doubtful")
    assert "unlike" in run_cli.stderr
    assert list_enrolled(run_cli) == [("Ada", None, 2)]


def test_add_all_reports_reused_id_before_face_warning(get_photo):
    with fw.Gallery() as gallery:
        entries = [fw.Entry("1", get_photo(0), name="Ada"), fw.Entry("1", get_photo(2), name="Bo")]
        assert "belongs to Ada" in str(gallery.add_all(entries, skip_doubtful=True)[1])
