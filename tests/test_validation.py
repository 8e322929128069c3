from pathlib import Path

import numpy as np
import pytest

import facewarp as fw
from facewarp._validation import (
    validate_callable,
    validate_choice,
    validate_list,
    validate_number,
    validate_path,
    validate_paths,
)


@pytest.mark.parametrize(
    ("value", "builtin"),
    [(None, TypeError), (["a"], TypeError), (b"a", TypeError), (3, TypeError), ("", ValueError), ("a\0", ValueError)],
)
def test_validate_path_rejects_invalid_value(value, builtin):
    with pytest.raises(fw.FacewarpError, match="roster must be") as error_info:
        validate_path("roster", value)
    assert isinstance(error_info.value, builtin)


def test_validate_paths_accepts_one_or_many():
    assert validate_paths("sources", "ab") == validate_paths("sources", iter([Path("ab")])) == [Path("ab")]


def test_validate_choice_rejects_other_values():
    assert validate_choice("by", "file", {"file": 1}) == "file"
    for value in "other", ["file"], np.array(["file", "file"]):
        with pytest.raises(fw.InputError, match="by must be one of file, folder, got"):
            validate_choice("by", value, ("file", "folder"))


def test_validate_list_checks_container_and_items():
    assert validate_list("ignore", iter(["glare"]), str) == ["glare"]
    for value in "glare", None, ["glare", 1]:
        with pytest.raises(fw.InputTypeError, match="ignore must be a list of str"):
            validate_list("ignore", value, str)


def test_validate_callable_rejects_text():
    with pytest.raises(fw.InputTypeError, match="progress must be a function, got 'bar'"):
        validate_callable("progress", "bar")


@pytest.mark.parametrize("value", [0, 1, np.float32(0.5)])
def test_validate_number_accepts_closed_range(value):
    assert validate_number("rate", value, 0, 1) == value


@pytest.mark.parametrize(
    ("value", "builtin"),
    [
        (0, ValueError),
        (np.nan, ValueError),
        (np.inf, ValueError),
        (10**400, ValueError),
        ("1", TypeError),
        (True, TypeError),
    ],
    ids=["minimum", "NaN", "infinity", "huge", "text", "bool"],
)
def test_validate_number_rejects_invalid_value(value, builtin):
    with pytest.raises(builtin, match="white must be a number above 0, got"):
        validate_number("white", value, 0, exclude_minimum=True)
