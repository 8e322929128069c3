import shutil

import pytest
from PIL import Image

import facewarp as fw


@pytest.fixture(scope="session")
def scanned_directory(get_photo, tmp_path_factory):
    """Photos named PERSON-SHOT.jpg: 0 and 1 have two each and share group.jpg, 2 has two, and 3 has one."""
    directory = tmp_path_factory.mktemp("library")
    (directory / "photos").mkdir()
    for person, shot in (0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1), (3, 0):
        get_photo(person, shot).copy_into(directory / "photos")
    group = Image.new("L", (752, 448))
    for person in 0, 1:
        group.paste(Image.open(get_photo(person, 2)), (376 * person, 0))
    exif = Image.Exif()
    exif[274] = 6
    group.transpose(Image.Transpose.ROTATE_90).save(directory / "photos/group.jpg", quality=95, exif=exif)
    fw.Library(directory / "people.facewarp").scan(directory / "photos")
    return directory


@pytest.fixture
def library(scanned_directory, tmp_path, monkeypatch):
    """A copy of the scanned library, in the working directory."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scanned_directory, tmp_path, dirs_exist_ok=True)
    library = fw.Library("people.facewarp")
    library.scan("photos")
    library.forget_paths(scanned_directory)
    return library


@pytest.fixture
def get_cluster(library):
    """Return a function from a file's name to the cluster of its only face."""

    def find_cluster(name):
        (cluster,) = (
            cluster
            for cluster in library.list_clusters()
            for face in cluster.faces
            if any(path.endswith(name) for path in face.paths)
        )
        return cluster

    return find_cluster
