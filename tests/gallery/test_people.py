"""Ids, names and metadata are returned as they were given."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import facewarp as fw
from facewarp.cli.sorting import find_name_collisions
from facewarp.gallery.person import make_directory_names

pytestmark = pytest.mark.filterwarnings("ignore:.*this face seems")

SHORT_IDS = st.text("aA/_:ß", min_size=1, max_size=2)


def test_match_to_dict_is_json_with_name_and_metadata(make_variant):
    metadata = {"team": "rød", "rooms": [1, 2.5, None], "staff": True}
    with fw.Gallery() as gallery:
        gallery.add(np.int64(0), make_variant(0), name="Ada", metadata=metadata)
        match = pickle.loads(pickle.dumps(gallery)).identify(make_variant(1))
        gallery.false_accept_rate = 1e-300
        unknown = gallery.identify(make_variant(1))
    assert match
    assert (match.person, type(match.person), match.name, match.metadata) == (0, int, "Ada", metadata)
    serialized = match.to_dict()
    assert json.loads(json.dumps(serialized, allow_nan=False)) == serialized
    assert (serialized["person"], serialized["name"], serialized["metadata"], serialized["score"]) == (
        0,
        "Ada",
        metadata,
        match.score,
    )
    assert (serialized["candidates"][0]["name"], serialized["face"]) == ("Ada", match.face.to_dict())
    assert [unknown.to_dict()[key] for key in ("person", "name", "metadata")] == [None, None, {}]


def test_gallery_never_holds_integer_id_beside_its_string(make_variant, path):
    with fw.Gallery(path) as gallery:
        for seed, person in enumerate([10, 7, "8", "007", 2**70]):
            gallery.add(person, make_variant(seed))
        for person in "7", 8:
            with pytest.raises(fw.EnrolmentError, match="can't hold"):
                gallery.add(person, make_variant(9), strict=False)
        with pytest.raises(fw.InputError, match="enrolled already"):
            gallery.rename(10, "7")
        for invalid in True, 7.0, None:
            assert invalid not in gallery
            with pytest.raises(fw.InputTypeError):
                gallery.add(invalid, make_variant(9))
    with fw.Gallery(path) as gallery:
        assert gallery.people == [7, 10, 2**70, "007", "8"]
        assert gallery.verify("7", make_variant(1)).candidates[0].person == 7
        gallery.rename(8, 8)
        gallery.remove("7")
        assert gallery.people == [8, 10, 2**70, "007"]


def test_commands_preserve_integer_ids(run_cli, make_variant, portrait):
    with fw.Gallery("g") as gallery:
        gallery.add(0, make_variant(0), metadata={"a": 1})
    run_cli("enroll", "g", portrait, "--name", "0")
    assert run_cli("identify", "g", portrait, "--sort-into", "sorted").splitlines()[1].split()[1] == "0"
    assert [directory.name for directory in Path("sorted").iterdir()] == ["0"]
    run_cli("rename", "g", "0", "12")
    (row,) = json.loads(run_cli("identify", "g", portrait, "--json"))
    assert (row["person"], row["metadata"]) == (12, {"a": 1})
    assert "not valid JSON" in run_cli("metadata", "g", "12", "--set", "{a: 2}", status=2)
    run_cli("metadata", "g", "12", "--set", '{"b": 2}')
    assert json.loads(run_cli("metadata", "g", "12")) == {"b": 2}


@pytest.mark.parametrize(
    "invalid", [[1], {1: "a"}, {"a": [{2: 3}]}, {"a": float("nan")}, {"a": {1, 2}}, {"a": "x" * 1_000_001}]
)
def test_add_rejects_metadata_that_json_would_change(portrait, invalid):
    with fw.Gallery() as gallery:
        with pytest.raises(fw.InputError, match="metadata"):
            gallery.add("Ada", portrait, metadata=invalid)
        assert not gallery.people


def test_metadata_survives_add_rename_and_merge(make_variant):
    with fw.Gallery() as gallery:
        gallery.add(1, make_variant(0), name="Ada", metadata={"a": 1, "b": 1})
        gallery.add(1, make_variant(1))
        assert gallery.add(1, make_variant(1), metadata={"b": 2}).photo.metadata == {"a": 1, "b": 2}
        gallery.rename(1, "one")
        gallery.add(2, make_variant(2), metadata={"a": True, "c": 3})
        with pytest.raises(fw.InputError, match="differ in 'a'"):
            gallery.merge("one", into=2)
        gallery.set_metadata(2, {"c": 3})
        gallery.merge("one", into=2)
        match = gallery.identify(make_variant(3))
        assert (match.person, match.name, match.metadata) == (2, "Ada", {"a": 1, "b": 2, "c": 3})
        gallery.remove(2)
        gallery.add("2", make_variant(0))
        assert (gallery.people, gallery.metadata("2")) == (["2"], {})


@given(
    st.lists(st.text("aAßs/_ .:\0é\u0301", min_size=1, max_size=3).map(lambda text: text * 70) | SHORT_IDS, min_size=1)
)
def test_directory_name_is_independent_of_identified_people(people):
    identified = {people[0]}
    partial_names = make_directory_names(identified | find_name_collisions(identified, people), ())
    assert partial_names[people[0]] == make_directory_names(people, ())[people[0]]
