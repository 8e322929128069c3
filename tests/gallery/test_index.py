"""The quantized index and its blocks equal an exhaustive search, and keep nothing of removed people."""

import numpy as np
import pytest
from gallery.helpers import execute_sql

import facewarp as fw
from facewarp import _core
from facewarp.gallery import index, store
from facewarp.recognition.recognizer import Recognizer
from facewarp.warping.kernels import Runtime

pytestmark = pytest.mark.filterwarnings("ignore:.*this face")


@pytest.fixture
def packed_path(make_variant, path, monkeypatch):
    """Photos 1 to 9, of people with those ids, in blocks of 4: two full blocks, and two photos beyond them."""
    for module in index, store:
        monkeypatch.setattr(module, "BLOCK_SIZE", 4)
    with fw.Gallery(path) as gallery:
        gallery.add_all([fw.Entry(n, make_variant(n)) for n in range(1, 10)], strict=False)
    return path


def list_block_numbers(path):
    return [number for (number,) in execute_sql(path, "SELECT number FROM cache_blocks ORDER BY number")]


def get_candidates(path, photo):
    with fw.Gallery(path) as gallery:
        return gallery.identify(photo).candidates


@pytest.mark.parametrize("instruction_set", _core.INSTRUCTION_SETS)
@pytest.mark.parametrize(
    ("probes", "references", "length"), [(1, 70, 256), (3, 0, 5), (0, 4, 5), (5, 9, 9001), (2, 9000, 1)]
)
def test_core_products_equal_integer_matrix_product(instruction_set, probes, references, length):
    first, second = np.split(
        np.random.default_rng(0).integers(-400, 400, (probes + references, length), np.int16), [probes]
    )
    actual = _core.products(first[:, ::-1], second[:, ::-1], Runtime(1, instruction_set))
    np.testing.assert_array_equal(actual, first.astype(int) @ second.T)


@pytest.mark.parametrize(
    "change",
    [
        "DELETE FROM cache_blocks",
        "UPDATE cache_blocks SET value = substr(value, 1, 100)",
        "UPDATE cache_blocks SET value = 'text'",
        "UPDATE cache_blocks SET version = 'old', value = zeroblob(length(value))",
    ],
)
def test_index_repacks_missing_or_damaged_blocks(packed_path, make_variant, change):
    stored = execute_sql(packed_path, "SELECT * FROM cache_blocks ORDER BY number")
    assert list_block_numbers(packed_path) == [0, 1]
    expected = get_candidates(packed_path, make_variant(20))
    execute_sql(packed_path, change)
    assert get_candidates(packed_path, make_variant(20)) == expected
    assert execute_sql(packed_path, "SELECT * FROM cache_blocks ORDER BY number") == stored


def test_index_rebuilds_blocks_for_new_model_version(packed_path, make_variant, monkeypatch):
    expected = get_candidates(packed_path, make_variant(20))
    execute_sql(packed_path, "UPDATE cache SET value = zeroblob(length(value))")
    execute_sql(
        packed_path,
        "UPDATE cache_blocks SET value = CAST(substr(value, 1, 16) || zeroblob(length(value) - 16) AS BLOB)",
    )
    monkeypatch.setattr(Recognizer, "version", "new")
    assert get_candidates(packed_path, make_variant(20)) == expected
    assert execute_sql(packed_path, "SELECT version FROM cache UNION SELECT version FROM cache_blocks") == [("new",)]
    assert list_block_numbers(packed_path) == [0, 1]


@pytest.mark.parametrize("how", ["remove", "remove_photo"])
def test_remove_clears_blocks_and_other_instances(packed_path, make_variant, how):
    with fw.Gallery(packed_path) as gallery, fw.Gallery(packed_path) as other:
        gallery.set_metadata(5, {"note": "a secret"})
        trace = gallery._create_identifier().references.features.embeddings[4, :32].tobytes()
        assert trace in packed_path.read_bytes()
        getattr(gallery, how)(5)
        assert trace not in packed_path.read_bytes()
        assert {candidate.person for candidate in other.identify(make_variant(5)).candidates} == {
            1,
            2,
            3,
            4,
            6,
            7,
            8,
            9,
        }
    assert list_block_numbers(packed_path) == [0, 1]
    assert not any(secret in packed_path.read_bytes() for secret in (trace, b"a secret"))


def test_index_follows_changes_by_other_instance(packed_path, make_variant):
    with fw.Gallery(packed_path) as gallery, fw.Gallery(packed_path) as other:
        other.rename(1, "one")
        other.set_name("one", "Ada")
        assert gallery.verify("one", make_variant(1)).candidates[0].name == "Ada"
        for person in range(2, 10):
            other.merge(person, into="one")
        other.add("new", make_variant(30))
        assert sorted(candidate.person for candidate in gallery.identify(make_variant(1)).candidates) == ["new", "one"]


def test_identify_restarts_after_concurrent_merge(packed_path, make_variant, monkeypatch):
    rank = Recognizer.rank_people

    def merge_and_rank(*arguments):
        if 2 in other:
            other.merge(2, into=1)
        return rank(*arguments)

    with fw.Gallery(packed_path) as gallery, fw.Gallery(packed_path) as other:
        monkeypatch.setattr(Recognizer, "rank_people", merge_and_rank)
        assert sorted(candidate.person for candidate in gallery.identify(make_variant(1)).candidates) == gallery.people


def test_index_skips_orphaned_photos(packed_path, make_variant):
    execute_sql(packed_path, "DELETE FROM people WHERE person < '8'")  # SQLite's shell leaves their photos
    assert {candidate.person for candidate in get_candidates(packed_path, make_variant(1))} == {8, 9}


def test_add_all_raises_after_implicit_rollback(make_variant, monkeypatch):
    """As when the disk fills while a cache is saved, which is no reason to stop a search."""
    refresh = index.Index.refresh

    def roll_back_and_refresh(self):
        if self._store.count_people() == 1:
            self._store.database._connection.execute("ROLLBACK")
        return refresh(self)

    with fw.Gallery() as gallery:
        monkeypatch.setattr(index.Index, "refresh", roll_back_and_refresh)
        with pytest.raises(fw.GalleryError, match="undone"):
            gallery.add_all([fw.Entry(n, make_variant(n)) for n in range(2)])
        assert not gallery.people
