"""Validation of the parameters that many functions share. `name` is the parameter's name, for the error message."""

import math
import numbers
import os
import reprlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import _core
from .errors import InputError, InputTypeError

_MAX_INT32 = 2**31 - 1
_MAX_JOBS = 1024


def validate_integer(name: str, value: object, minimum: int = 0, maximum: int = _MAX_INT32) -> int:
    """Return `value` as an int.

    Raises
    ------
    InputTypeError
        If `value` is not a real number.
    InputError
        If it has a fractional part, or lies outside [`minimum`, `maximum`].
    """
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputTypeError(f"{name} must be an integer, got {reprlib.repr(value)}")
    number: Any = value
    if not minimum <= number <= maximum or number % 1:
        raise InputError(f"{name} must be an integer from {minimum} to {maximum}, got {value!r}")
    return int(number)


def validate_number(
    name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf, *, exclude_minimum: bool = False
) -> float:
    """Return `value` as a finite float.

    Raises
    ------
    InputTypeError
        If `value` is not a real number.
    InputError
        If it is not finite, lies outside [`minimum`, `maximum`], or equals `minimum` and `exclude_minimum` is true.
    """
    number: Any = value
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_finite = is_real and -math.inf < number < math.inf
    if is_finite and (number > minimum if exclude_minimum else number >= minimum) and number <= maximum:
        with suppress(OverflowError):  # an int can exceed every float
            return float(number)
    bounds = [f"{'above' if exclude_minimum else 'of at least'} {minimum:g}"] if minimum > -math.inf else []
    bounds += [f"{'and' if bounds else 'of'} at most {maximum:g}"] if maximum < math.inf else []
    error_type = InputError if is_real else InputTypeError
    raise error_type(f"{' '.join([name, 'must be a number', *bounds])}, got {reprlib.repr(value)}")


def validate_choice[Choice: str](name: str, value: object, choices: Collection[Choice]) -> Choice:
    """Return `value`, or raise `InputError` if it is not one of the strings `choices`."""
    for choice in choices:
        if isinstance(value, str) and value == choice:
            return choice
    raise InputError(f"{name} must be one of {', '.join(choices)}, got {reprlib.repr(value)}")


def validate_callable(name: str, value: object, *, allow_none: bool = True) -> None:
    """Raise `InputTypeError` unless `value` is callable, or is None and `allow_none` is true."""
    if not callable(value) and not (allow_none and value is None):
        raise InputTypeError(f"{name} must be a function, got {reprlib.repr(value)}")


def validate_list[Item](name: str, value: object, item_type: type[Item]) -> list[Item]:
    """Return an iterable as a list. Raises `InputTypeError` for a string, or an item that is no `item_type`."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        items = list(value)
        if all(isinstance(item, item_type) for item in items):
            return items
    raise InputTypeError(f"{name} must be a list of {item_type.__name__}, got {reprlib.repr(value)}")


def validate_path(name: str, value: object) -> Path:
    """Return `value` as a `Path`. The file need not exist.

    Raises
    ------
    InputTypeError
        If `value` is neither a str nor a path object.
    InputError
        If it is empty, contains a NUL character, or can't be encoded for the file system.
    """
    if not isinstance(value, str | os.PathLike) or not isinstance(text := os.fspath(value), str):
        raise InputTypeError(f"{name} must be a path, got {reprlib.repr(value)}")
    try:
        is_valid = bool(text) and b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{name} must be a valid path, got {text!r}")
    return Path(text)


def validate_paths(name: str, value: object) -> list[Path]:
    """Return one path, or an iterable of paths, as a list. Raises as `validate_path` does."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike)
    items: Any = value if is_collection else [value]
    return [validate_path(name, item) for item in items]


def resolve_n_jobs(n_jobs: int | None) -> int:
    """Return the thread count that `n_jobs` stands for.

    As in scikit-learn, -1 is every core and -2 all but one. None is every core, unless ``OMP_NUM_THREADS`` allows
    fewer. joblib and Dask set that variable in their workers, so nested work doesn't oversubscribe a machine.

    Raises
    ------
    InputError
        If `n_jobs` is 0, or not an integer.
    """
    if n_jobs is None:
        limit = os.environ.get("OMP_NUM_THREADS", "")
        return max(1, min(int(limit), _core.cores())) if limit.isdecimal() else _core.cores()
    count = validate_integer("n_jobs", n_jobs, -_MAX_JOBS, _MAX_JOBS)
    if count == 0:
        raise InputError("n_jobs must be a thread count, or -1 for every core, got 0")
    return count if count > 0 else max(1, _core.cores() + 1 + count)
