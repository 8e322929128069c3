"""A person's id, name and metadata, and the rule that decides whether an id denotes an enrolled person."""

import hashlib
import json
import numbers
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..datasets.roster import is_same_name
from ..errors import EnrolmentError, InputError, InputTypeError, LimitError
from ..io.discovery import sanitize_name

type PersonId = str | int
"""A gallery never holds both 7 and "7", so either one finds that person."""

type Metadata = Mapping[str, Any]
"""The user's own JSON object, which facewarp stores and never interprets."""

MAX_NAME_LENGTH = 1000
MAX_ID_DIGITS = 100
MAX_METADATA_LENGTH = 1_000_000
MAX_METADATA_DEPTH = 50


class Person(NamedTuple):
    """A person as a gallery stores them."""

    id: PersonId
    name: str | None
    metadata_json: str | None

    @property
    def metadata(self) -> dict[str, Any]:
        """A decoded copy of the metadata."""
        return decode_metadata(self.metadata_json)


def is_same_person(enrolled: Person, incoming: Person, *, is_asserted: bool, shares_photo: bool) -> bool:
    """Decide whether two records with one id denote one person.

    Two sources may give one id to two people, so more than the id must agree. Face similarity is no evidence here,
    because the recognizer can be wrong.

    Parameters
    ----------
    enrolled, incoming : Person
        The gallery's record, and the record of a photo to add.
    is_asserted : bool
        Whether the caller states that the id denotes the enrolled person.
    shares_photo : bool
        Whether the source of `incoming` also holds one of the enrolled person's photos.

    Returns
    -------
    is_same : bool
        True if either flag is set, or if both records have the same name. False means that there is no evidence.

    Raises
    ------
    EnrolmentError
        If the records contradict each other: their names differ, or only one id is an integer.
    """
    if enrolled.id != incoming.id:
        raise EnrolmentError(
            f"the id {enrolled.id!r} is enrolled, and a gallery can't hold {incoming.id!r} beside it. "
            f"If they are one person, use {enrolled.id!r}"
        )
    if not (enrolled.name and incoming.name):
        return is_asserted or shares_photo
    if not is_same_name(enrolled.name, incoming.name):
        raise EnrolmentError(
            f"the id {incoming.id} belongs to {enrolled.name}, not {incoming.name}. "
            "Use another id or, if they are one person, change the name with `set_name`"
        )
    return True


def validate_person_id(person: object, parameter: str = "person") -> PersonId:
    """Return `person` as an int or a normalized string, or raise an `InputError` that names `parameter`."""
    if isinstance(person, str):
        return validate_name(person, parameter)
    if isinstance(person, bool) or not isinstance(person, numbers.Integral):
        raise InputTypeError(f"{parameter} must be a string or an integer, got {reprlib.repr(person)}")
    if abs(int(person)) >= 10**MAX_ID_DIGITS:
        raise LimitError(f"{parameter} must have at most {MAX_ID_DIGITS} digits, got {int(person).bit_length()} bits")
    return int(person)


def validate_name(name: object, parameter: str = "name") -> str:
    """Return `name` stripped and in Unicode NFC (macOS's file names are NFD), or raise an `InputError`."""
    if not isinstance(name, str):
        raise InputTypeError(f"{parameter} must be a string, got {reprlib.repr(name)}")
    if len(name) > MAX_NAME_LENGTH:
        raise LimitError(f"{parameter} must have at most {MAX_NAME_LENGTH} characters, got {len(name)}")
    if not (normalized := unicodedata.normalize("NFC", escape_surrogates(name)).strip()):
        raise InputError(f"{parameter} must not be empty, got {name!r}")
    return normalized


def escape_surrogates(text: str) -> str:
    """Escape the lone surrogates that represent a file name's undecodable bytes, which SQLite cannot store."""
    return text.encode(errors="backslashreplace").decode()


def get_sort_key(person: PersonId) -> tuple[bool, PersonId]:
    """Return a key that sorts integer ids by value, and strings after them."""
    return isinstance(person, str), person


def make_directory_names(people: Iterable[str], reserved_prefixes: tuple[str, ...]) -> dict[str, str]:
    """Map each id to a portable directory name.

    A name gets a hash suffix if two ids would share it on any file system, or if it has one of `reserved_prefixes`.
    """
    names = {person: sanitize_name(person) for person in people}
    counts = Counter(name.casefold() for name in names.values())
    return {
        person: f"{name} {hashlib.sha256(person.encode()).hexdigest()[:8]}"
        if counts[name.casefold()] > 1 or name.casefold().startswith(reserved_prefixes)
        else name
        for person, name in names.items()
    }


def encode_metadata(metadata: object) -> str | None:
    """Return `metadata` as JSON, or None if it is empty. Raise an `InputError` if JSON would change or lose a value."""
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise InputTypeError(f"metadata must be a dict (a JSON object), got {reprlib.repr(metadata)}")
    _validate_keys(dict(metadata), MAX_METADATA_DEPTH)
    try:
        text = json.dumps(dict(metadata), allow_nan=False)
    except (TypeError, ValueError) as error:
        error_type = InputTypeError if isinstance(error, TypeError) else InputError
        raise error_type(
            f"metadata must hold only strings, finite numbers, booleans, None, lists and dicts ({error})"
        ) from error
    if len(text) > MAX_METADATA_LENGTH:
        raise LimitError(f"metadata must have at most {MAX_METADATA_LENGTH:,} characters as JSON, got {len(text):,}")
    return text if metadata else None


def decode_metadata(text: str | None) -> dict[str, Any]:
    """Parse a JSON object, or raise an `InputError`. None gives an empty dict."""
    try:
        metadata = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"metadata is not valid JSON ({error})") from error
    if not isinstance(metadata, dict):
        raise InputError(f'metadata must be a JSON object, such as {{"team": "red"}}, got {reprlib.repr(metadata)}')
    return metadata


def find_conflicting_key(first: Metadata, second: Metadata) -> str | None:
    """Return a key whose values differ, or None. Values are compared as JSON, because True == 1 in Python."""
    for key in first:
        if key in second and json.dumps(first[key], sort_keys=True) != json.dumps(second[key], sort_keys=True):
            return key
    return None


def _validate_keys(value: object, remaining_depth: int) -> None:
    """JSON would convert the key 1 to "1", which may be another key."""
    if not isinstance(value, dict | list | tuple):
        return
    if not remaining_depth:
        raise LimitError(f"metadata must be nested at most {MAX_METADATA_DEPTH} levels deep")
    if isinstance(value, dict) and (invalid_keys := [key for key in value if not isinstance(key, str)]):
        raise InputTypeError(f"metadata keys must be strings, got {invalid_keys[0]!r}")
    for item in value.values() if isinstance(value, dict) else value:
        _validate_keys(item, remaining_depth - 1)
