"""Matching an upload's path to a person when it is not exactly their id."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from ..naming import strip_image_suffix
from .state import Person

_COPY_SUFFIX = re.compile(r"(\s*\(\d{1,3}\)|[\s_-]+copy(\s\d{1,3})?)+$", re.IGNORECASE)
_WORD = re.compile(r"[^\W_]+")
_MAX_COUNTER_LENGTH = 2  # in `7/1.jpg`, the stem may only number the photos of person 7

type _Words = tuple[str, ...]


class OwnerMatch(NamedTuple):
    """The people whom a path may refer to."""

    candidate_ids: frozenset[str] = frozenset()
    """Every id that the path mentions."""
    person_id: str | None = None
    """The owner, if the path is unambiguous."""
    is_weak: bool = False
    """Whether the path has words that the roster does not explain, or only a name."""


def split_words(text: str) -> _Words:
    """Return the runs of letters and digits in `text`, case-folded and without accents."""
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return tuple(_WORD.findall("".join(char for char in decomposed if not unicodedata.category(char).startswith("M"))))


class OwnerMatcher:
    """An index of a roster by the words of its ids and names.

    Parameters
    ----------
    people : iterable of Person
    """

    def __init__(self, people: Iterable[Person]) -> None:
        self._ids_by_words = defaultdict[_Words, set[str]](set)
        self._ids_by_name = defaultdict[frozenset[str], set[str]](set)
        self._name_words: dict[str, frozenset[str]] = {}
        for person in people:
            self._ids_by_words[_strip_zeros(split_words(person.id))].add(person.id)
            self._name_words[person.id] = frozenset(split_words(person.name))
            if person.name:
                self._ids_by_name[self._name_words[person.id]].add(person.id)
        self._all_name_words = frozenset[str]().union(*self._name_words.values())
        self._id_lengths = {len(words) for words in self._ids_by_words if words}

    def match_path(self, relative_path: PurePath) -> OwnerMatch:
        """Match the parent directory's name and the stem of `relative_path`, which must not name different people."""
        directory_name = relative_path.parent.name
        stem = _COPY_SUFFIX.sub("", strip_image_suffix(relative_path.stem))
        is_counter = directory_name and len(stem) <= _MAX_COUNTER_LENGTH
        matches = [self._match_text(text) for text in (directory_name, "" if is_counter else stem)]
        candidate_ids = matches[0].candidate_ids | matches[1].candidate_ids
        owner_matches = [match for match in matches if match.person_id]
        if len({match.person_id for match in owner_matches}) != 1:
            return OwnerMatch(candidate_ids)
        return OwnerMatch(candidate_ids, owner_matches[0].person_id, all(match.is_weak for match in owner_matches))

    def _match_text(self, text: str) -> OwnerMatch:
        words = split_words(text)
        if not words:
            return OwnerMatch()
        if ids := self._ids_by_words.get(_strip_zeros(words)):
            exact_ids = {person_id for person_id in ids if split_words(person_id) == words} or ids
            return OwnerMatch(frozenset(exact_ids), _get_only(exact_ids))
        if ids := self._ids_by_name.get(frozenset(words)):
            return OwnerMatch(frozenset(ids), _get_only(ids), is_weak=True)
        spans = [
            (person_id, start, start + length)
            for length in self._id_lengths
            for start in range(len(words) - length + 1)
            for person_id in self._ids_by_words.get(_strip_zeros(words[start : start + length]), ())
        ]
        candidate_ids = frozenset(person_id for person_id, _, _ in spans)
        if len(spans) != 1:
            return OwnerMatch(candidate_ids)
        ((person_id, start, end),) = spans
        other_words = {*words[:start], *words[end:]}
        own_name = self._name_words[person_id]
        if (other_words & self._all_name_words) - own_name:  # part of somebody else's name
            return OwnerMatch(candidate_ids)
        if other_words & own_name:
            return OwnerMatch(candidate_ids, person_id)
        # A number also occurs in `IMG_0905`, `2024-01-05` and `1 photo`, and a word in any name.
        id_text = "".join(words[start:end])
        is_distinctive = words[start:end] == split_words(person_id) and len(id_text) > _MAX_COUNTER_LENGTH
        if id_text.isdecimal():
            is_distinctive &= start == 0 and not any(word.isdecimal() for word in other_words)
        else:
            is_distinctive &= any(map(str.isdecimal, id_text))
        return OwnerMatch(candidate_ids, person_id if is_distinctive else None, is_weak=True)


def _strip_zeros(words: _Words) -> _Words:
    """Remove the leading zeros of numbers, as a spreadsheet or a sender may have done."""
    return tuple(word.lstrip("0") or "0" if word.isdecimal() else word for word in words)


def _get_only(person_ids: set[str]) -> str | None:
    return next(iter(person_ids)) if len(person_ids) == 1 else None
