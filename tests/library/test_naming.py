import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from fault_injection import (
    find_bytes,
    kill_at_each_operation,
    make_cli_command,
    requires_fork,
    sample_chunks,
)

import facewarp as fw


@pytest.fixture
def gallery(library):
    with fw.Gallery("people.facewarp") as gallery:
        yield gallery


def get_face_id(cluster, name):
    return next(face.id for face in cluster.faces if face.paths[0].endswith(name))


def read_stored_chunks(library, cluster):
    """Return byte patterns of the crops and templates of a cluster's faces."""
    query = "SELECT crop, substr(template, 1, 700) FROM face_data WHERE face_id = ?"
    with closing(sqlite3.connect(library.path)) as connection:
        rows = [connection.execute(query, [face.id]).fetchone() for face in cluster.faces]
    return [chunk for row in rows for value in row for chunk in sample_chunks(value)]


def test_name_cluster_enrolls_face_from_group_photo(library, get_cluster):
    library.name_cluster(get_cluster("1-0.jpg").id, "Bo")
    assert get_cluster("1-0.jpg").person == "Bo"
    with fw.Gallery("people.facewarp") as gallery:
        tokens = {photo.source: gallery.token(photo) for photo in gallery.photos("Bo")}
    assert fw.compare(tokens["group.jpg"], "photos/1-0.jpg")
    assert not fw.compare(tokens["group.jpg"], "photos/0-0.jpg")


def test_name_cluster_is_idempotent(library, gallery, get_cluster):
    for _ in range(2):
        library.name_cluster(get_cluster("0-0.jpg").id, 7, max_photos=2)
    assert [photo.person for photo in gallery.photos()] == [7, 7]
    library.unname_cluster(get_cluster("0-0.jpg").id)
    assert gallery.people == []


def test_name_cluster_rejects_second_name(library, get_cluster):
    library.name_cluster(cluster_id := get_cluster("3-0.jpg").id, "Di")
    with pytest.raises(fw.InputError, match="is named Di"):
        library.name_cluster(cluster_id, "Ed")


def test_name_cluster_rejects_person_enrolled_under_other_name(library, gallery, get_cluster, get_photo):
    gallery.add("Di", get_photo(3, 1))
    with pytest.raises(fw.EnrolmentError, match="enrolled already, as Di"):
        library.name_cluster(get_cluster("3-0.jpg").id, "Ed")
    assert gallery.people == ["Di"]


def test_name_cluster_never_enrolls_replaced_photo(library, get_cluster, get_photo):
    get_photo(4).copy("photos/3-0.jpg")
    with pytest.raises(fw.EnrolmentError, match="changed since the last scan"):
        library.name_cluster(get_cluster("3-0.jpg").id, "Di")


def test_cluster_name_follows_gallery(library, gallery, get_cluster, get_photo):
    library.name_cluster(get_cluster("3-0.jpg").id, "Di")
    gallery.rename("Di", "Diana")
    assert get_cluster("3-0.jpg").person == "Diana"
    gallery.add(1906, get_photo(4))
    gallery.merge("Diana", 1906)
    assert get_cluster("3-0.jpg").person == 1906


def test_cluster_name_survives_deletion_of_enrolled_photo(library, get_cluster):
    (enrollment,) = library.name_cluster(cluster_id := get_cluster("2-0.jpg").id, "Cy", max_photos=1)
    Path("photos", enrollment.photo.source).unlink()
    library.scan("photos")
    assert library.list_clusters([cluster_id])[0].person == "Cy"


def test_cluster_takes_no_name_from_replaced_gallery(library, get_cluster, get_photo):
    library.name_cluster(get_cluster("3-0.jpg").id, "Di")
    Path("people.facewarp").unlink()
    with fw.Gallery("people.facewarp") as gallery:
        gallery.add("Ed", get_photo(4))
    assert get_cluster("3-0.jpg").person is None


def test_unname_cluster_keeps_photos_enrolled_earlier(library, gallery, get_cluster):
    expected = gallery.add("Cy", "photos/2-0.jpg").photo
    library.name_cluster(get_cluster("2-0.jpg").id, "Cy")
    library.unname_cluster(get_cluster("2-0.jpg").id)
    assert gallery.photos() == [expected]
    assert get_cluster("2-0.jpg").person is None


def test_merge_clusters_attracts_new_faces_of_each_part(library, get_cluster, get_photo):
    source_id, target_id = get_cluster("3-0.jpg").id, get_cluster("0-0.jpg").id
    library.name_cluster(source_id, "Di")
    library.merge_clusters([source_id], target_id)
    get_photo(3, 1).copy_into("photos")
    library.scan("photos")
    (cluster,) = library.list_clusters([source_id])
    assert (cluster.id, cluster.person, len(cluster.faces)) == (target_id, "Di", 5)


def test_merge_clusters_rejects_different_names(library, get_cluster):
    cluster_ids = [get_cluster(name).id for name in ("2-0.jpg", "3-0.jpg")]
    for cluster_id, name in zip(cluster_ids, ("Cy", "Di"), strict=True):
        library.name_cluster(cluster_id, name, max_photos=1)
    with pytest.raises(fw.InputError, match="Cy and Di"):
        library.merge_clusters(cluster_ids, get_cluster("0-0.jpg").id)
    assert len(library.list_clusters()) == 4


def test_detach_faces_removes_enrolled_photo_and_persists(library, gallery, get_cluster, get_photo):
    library.name_cluster(get_cluster("0-0.jpg").id, "Ada")
    (cluster_id,) = library.detach_faces([get_face_id(get_cluster("0-0.jpg"), "0-1.jpg")])
    get_photo(4).copy_into("photos")
    library.scan("photos")
    assert (get_cluster("0-1.jpg").id, get_cluster("0-1.jpg").person) == (cluster_id, None)
    assert sorted(photo.source for photo in gallery.photos("Ada")) == ["0-0.jpg", "group.jpg"]


def test_detach_faces_warns_if_name_is_lost(library, get_cluster):
    (enrollment,) = library.name_cluster(get_cluster("2-0.jpg").id, "Cy", max_photos=1)
    with pytest.warns(UserWarning, match="name it again as Cy"):
        library.detach_faces([get_face_id(get_cluster("2-0.jpg"), enrollment.photo.source)])


def test_remove_erases_person_from_library(library, gallery, get_cluster, tmp_path):
    cluster = get_cluster("0-0.jpg")
    library.name_cluster(cluster.id, "Ada Lovelace")
    chunks = read_stored_chunks(library, cluster)
    shutil.rmtree("photos")
    assert find_bytes(tmp_path, chunks)
    gallery.remove("Ada Lovelace")
    assert find_bytes(tmp_path, [*chunks, b"Lovelace"]) == []
    assert [len(cluster.faces) for cluster in library.list_clusters()] == [3, 2, 1]


def test_remove_erases_unnamed_faces_of_person(library, gallery, get_cluster, get_photo):
    library.detach_faces([get_cluster("2-0.jpg").faces[0].id])
    gallery.remove_photo(gallery.add("Cy", get_photo(2, 2)).photo)
    assert [len(cluster.faces) for cluster in library.list_clusters()] == [3, 3, 1]


def test_remove_keeps_library_if_person_is_unknown(library, gallery, get_cluster):
    library.name_cluster(get_cluster("3-0.jpg").id, "Di")
    with pytest.raises(fw.NotEnrolledError):
        gallery.remove("Di", "nobody")
    assert get_cluster("3-0.jpg").person == "Di"


@requires_fork
def test_remove_recovers_from_kill_at_each_operation(library, get_cluster, tmp_path):
    cluster = get_cluster("3-0.jpg")
    library.name_cluster(cluster.id, "Di")
    chunks = read_stored_chunks(library, cluster)[:4]
    shutil.rmtree("photos")
    for kill_point in kill_at_each_operation(make_cli_command("remove", "people.facewarp", "Di"), tmp_path):
        with fw.Gallery("people.facewarp", preload=False) as gallery:
            if "Di" in gallery:
                gallery.remove("Di")
        assert find_bytes(tmp_path, chunks) == [], kill_point


def test_erased_faces_stay_erased_when_photos_are_read_again(library, get_cluster, monkeypatch):
    library.erase_clusters([get_cluster("0-0.jpg").id])
    with Path("photos/0-0.jpg").open("ab") as file:
        file.write(b"metadata")
    monkeypatch.setattr("facewarp.recognition.template._EXTRACTION_VERSION", 0)
    assert library.scan("photos").read_count == 8
    assert [len(cluster.faces) for cluster in library.list_clusters()] == [3, 2, 1]


def test_erase_clusters_rejects_named_cluster(library, get_cluster):
    library.name_cluster(get_cluster("3-0.jpg").id, "Di")
    with pytest.raises(fw.InputError, match="is named Di"):
        library.erase_clusters([get_cluster("2-0.jpg").id, get_cluster("3-0.jpg").id])
    assert len(library.list_clusters()) == 4


def test_forget_paths_leaves_no_trace(library, get_cluster):
    chunks = read_stored_chunks(library, get_cluster("3-0.jpg"))
    assert library.forget_paths("photos/3-0.jpg") == 1
    assert [chunk for chunk in [*chunks, b"3-0.jpg"] if chunk in library.path.read_bytes()] == []
