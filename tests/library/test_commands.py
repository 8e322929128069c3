import csv
import json
from pathlib import Path

import lxml.html
import pytest
from PIL import Image

import facewarp as fw
from facewarp.io import xmp
from facewarp.library import report

HOSTILE_NAME = '=Zoë <img src="x"> & 王'


def test_cluster_prints_same_faces_as_json_and_csv(library, run_cli):
    clusters = json.loads(run_cli("cluster", "--json", "photos"))
    rows = list(csv.DictReader(run_cli("cluster", "list", "--csv").splitlines()))
    expected = [(item["cluster"], face["files"][0], face["box"][2]) for item in clusters for face in item["faces"]]
    assert [(int(row["cluster"]), row["file"], int(row["width"])) for row in rows] == expected
    assert len(rows) == 9


def test_cluster_exits_with_3_for_damaged_file(library, run_cli):
    Path("photos/empty.jpg").touch()
    for _ in range(2):
        run_cli("cluster", "photos", status=3)
        assert "empty.jpg" in run_cli.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["name", 99, "Ada"], "has no cluster 99"),
        (["merge", 1, 99], "has no cluster 99"),
        (["detach", 1, 99], "has no face 99"),
        (["forget", "other"], "has no file under"),
        (["list", "-g", "other.facewarp"], "scan the photos first"),
        (["photos", "--report", "photos/0-0.jpg"], "must end in .html"),
    ],
)
def test_cluster_rejects_bad_argument(library, run_cli, arguments, message):
    expected = library.list_clusters()
    assert message in run_cli("cluster", *arguments, status=2)
    assert library.list_clusters() == expected


def test_report_shows_each_face_and_escapes_text(library, get_cluster, run_cli):
    library.name_cluster(cluster_id := get_cluster("2-0.jpg").id, HOSTILE_NAME, max_photos=1)
    Path("photos/2-0.jpg").rename("photos/<b>.jpg")
    run_cli("cluster", "photos", "--report", "clusters.html")
    page = lxml.html.parse("clusters.html").getroot()
    assert len(page.xpath("//img")) == 9
    text = page.get_element_by_id(f"cluster-{cluster_id}").text_content()
    assert HOSTILE_NAME in text
    assert "<b>.jpg" in text
    assert Path("clusters.html").stat().st_mode & 0o077 == 0


def test_report_abridges_cluster_but_keeps_outlier(library, get_cluster, monkeypatch):
    outlier = get_cluster("3-0.jpg")
    cluster_id = library.merge_clusters([outlier.id], get_cluster("0-0.jpg").id)
    monkeypatch.setattr(report, "_MAX_TYPICAL_FACES", 1)
    monkeypatch.setattr(report, "_MAX_ATYPICAL_FACES", 1)
    library.write_report("overview.html")
    library.write_report("full.html", [cluster_id])
    overview, full = (
        lxml.html.parse(name).xpath(f"//*[@id='cluster-{cluster_id}']//img/@alt")
        for name in ("overview.html", "full.html")
    )
    assert (len(overview), len(full)) == (2, 4)
    assert overview[-1] == f"Face {outlier.faces[0].id}"


def test_xmp_regions_enroll_same_people(library, get_cluster, run_cli):
    for name, person in ("0-0.jpg", "Ada"), ("1-0.jpg", "Zoë"):
        library.name_cluster(get_cluster(name).id, person, max_photos=1)
    assert "written: 5, unchanged: 0" in run_cli("cluster", "xmp")
    assert "written: 0, unchanged: 5" in run_cli("cluster", "xmp")
    assert "photos added: 6" in run_cli("enroll", "copy.facewarp", "photos", "--by", "regions")
    assert run_cli.stderr == "photos without a named face region: 3\n"
    with fw.Gallery("copy.facewarp") as gallery:
        token = gallery.token(next(photo for photo in gallery.photos("Zoë") if photo.source == "group.jpg"))
    assert fw.compare(token, "photos/1-0.jpg")


def test_xmp_deletes_regions_of_removed_person(library, get_cluster, run_cli):
    for name, person in ("0-0.jpg", "Ada"), ("1-0.jpg", "Zoë"):
        library.name_cluster(get_cluster(name).id, person, max_photos=1)
    library.write_sidecars()
    run_cli("remove", "people.facewarp", "Zoë")
    library.write_sidecars()
    assert [path.name for path in Path("photos").glob("*.xmp") if "Zoë" in path.read_text("utf-8")] == []
    assert "Ada" in Path("photos/group.jpg.xmp").read_text("utf-8")


def test_xmp_skips_changed_photo_and_damaged_sidecar(library, get_cluster, get_photo, run_cli):
    library.name_cluster(get_cluster("0-0.jpg").id, "Ada", max_photos=1)
    get_photo(4).copy("photos/0-0.jpg")
    Path("photos/0-1.jpg.xmp").write_text("<x:xmpmeta")
    assert "written: 1, unchanged: 0, failed: 2" in run_cli("cluster", "xmp", status=3)
    assert not Path("photos/0-0.jpg.xmp").exists()
    assert Path("photos/0-1.jpg.xmp").read_text() == "<x:xmpmeta"


def test_xmp_keeps_regions_if_gallery_is_missing(library, get_cluster, run_cli):
    library.name_cluster(get_cluster("3-0.jpg").id, "Di")
    library.write_sidecars()
    Path("people.facewarp").unlink()
    assert "no such gallery" in run_cli("cluster", "xmp", status=2)
    assert "Di" in Path("photos/3-0.jpg.xmp").read_text()


def test_enroll_by_regions_rejects_region_without_face(get_photo, run_cli):
    image = Image.new("L", (752, 448))
    image.paste(Image.open(get_photo(0)))
    image.save(path := Path("a.jpg"))
    xmp.write_regions(path, Path("a.jpg.xmp"), [xmp.Region("Bo", (0.6, 0.2, 0.9, 0.8))])
    assert "no face was found in the region of Bo" in run_cli("enroll", "g.facewarp", path, "--by", "regions", status=2)


def test_enroll_by_regions_rejects_photos_without_regions(get_photo, run_cli):
    assert "named MWG face region" in run_cli("enroll", "g.facewarp", get_photo(0), "--by", "regions", status=2)
