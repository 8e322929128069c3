from pathlib import Path

import pytest
from PIL import Image, ImageFilter

import facewarp as fw


@pytest.fixture(scope="module")
def paths(get_photo):
    return [str(get_photo(person, shot)) for person, count in enumerate([3, 2, 2, 1]) for shot in range(count)]


def list_sources(clusters):
    return [[member.source for member in cluster.members] for cluster in clusters]


def test_cluster_faces_groups_by_person_in_any_order(paths):
    sources = list_sources(fw.cluster_faces(paths))
    assert sorted(map(sorted, sources)) == [paths[:3], paths[3:5], paths[5:7], paths[7:]]
    assert list(map(len, sources)) == [3, 2, 2, 1]
    assert list_sources(fw.cluster_faces(reversed(paths))) == sources


def test_cluster_faces_identifies_arrays_by_index(paths):
    clusters = fw.cluster_faces(fw.load_image(paths[index]) for index in (0, 7, 1))
    assert list(map(sorted, list_sources(clusters))) == [[0, 2], [1]]
    assert clusters[1].members[0].face.bbox == fw.locate(paths[7]).bbox


def test_group_unknown_ignores_order(paths, get_photo):
    with fw.Gallery() as gallery:
        gallery.add("other", get_photo(9))
        matches = list(map(gallery.identify, paths))
    assert fw.group_unknown(matches) == [1, 1, 1, 2, 2, 3, 3, 4]
    assert fw.group_unknown(matches[::-1]) == [1, 2, 2, 3, 3, 4, 4, 4]


def test_cluster_faces_skips_unreadable_file_in_directory(paths, tmp_path):
    copy = Path(paths[0]).copy_into(tmp_path)
    (tmp_path / "empty.jpg").touch()
    with pytest.warns(UserWarning, match="empty.jpg: the file is empty"):
        assert list_sources(fw.cluster_faces(tmp_path)) == [[copy]]


def test_cluster_faces_raises_if_no_photo_is_readable(tmp_path):
    with pytest.raises(FileNotFoundError):
        fw.cluster_faces(tmp_path / "absent")


def test_cluster_faces_returns_no_cluster_without_faces():
    assert fw.cluster_faces([]) == fw.cluster_faces([Image.new("L", (64, 64))]) == []


def test_cluster_faces_leaves_poor_faces_alone(paths):
    blurred = Image.open(paths[0]).filter(ImageFilter.GaussianBlur(12))
    clusters = fw.cluster_faces([blurred, blurred], min_confidence=0.2)
    assert [len(cluster) for cluster in clusters if cluster.members[0].quality_failure] == [1, 1]
