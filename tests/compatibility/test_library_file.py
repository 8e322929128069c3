"""Every release opens a library file of format 1."""

import shutil
from pathlib import Path

import pytest

import facewarp as fw

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def library(tmp_path):
    shutil.unpack_archive(FIXTURES / "library-1.zip", tmp_path)
    return fw.Library(tmp_path / "people.facewarp")


def test_library_reads_names_and_merges(library, tmp_path):
    (cluster,) = library.list_clusters([3])
    assert (cluster.id, cluster.person) == (1, "Grace")
    assert [face.paths for face in cluster.faces] == [("/photos/hopper.png",), ("/photos/mirror.png",)]
    library.write_report(tmp_path / "clusters.html")
    assert (tmp_path / "clusters.html").read_text("utf-8").count("data:image/jpeg") == 2


def test_scan_keeps_ids_and_erasures_of_earlier_model(library):
    assert library.scan([FIXTURES / "hopper.png", FIXTURES / "collins.png"]).read_count == 2
    (cluster,) = library.list_clusters()
    assert (cluster.id, cluster.person, [face.id for face in cluster.faces]) == (1, "Grace", [2, 3])
