"""What commands print: results on standard output, and everything else on standard error."""

import enum
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any, TextIO

import typer

if TYPE_CHECKING:
    from ..io.discovery import PhotoFile

# Control characters, line and direction overrides, and the surrogates of undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NUMERIC = re.compile(r"[-+−]?\d[\d.,]*%?( .*)?|[-–]?")
_BROKEN_PIPE_STATUS = 141  # what a shell reports for a program that SIGPIPE ended
# The library's messages suggest keyword arguments in backticks. Most have an option of the same name.
_KEYWORD_ARGUMENT = re.compile(r"`([a-z_]+)=([^`]+)`")
_RENAMED_OPTIONS = {"n_jobs": "jobs", "wheel_directory": "wheels", "no_skip_doubtful": "keep_doubtful"}


class ExitStatus(enum.IntEnum):
    """The exit status of every command."""

    SUCCESS = 0
    NEGATIVE = 1  # unknown, or not the same person
    FAILED = 2  # a usage error, an error of the run, or no item succeeded
    PARTLY_FAILED = 3  # some items of a batch failed
    INTERRUPTED = 130  # by Ctrl-C


def exit_with_status(*, done: int = 1, failed: int = 0, negative: bool = False) -> None:
    """End a command with the status for `done` successful items and `failed` others, by raising `typer.Exit`."""
    if failed:
        raise typer.Exit(ExitStatus.PARTLY_FAILED if done else ExitStatus.FAILED)
    raise typer.Exit(ExitStatus.NEGATIVE if negative else ExitStatus.SUCCESS)


def track_progress[Item](items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items` under a transient progress bar on a terminal. Lines printed meanwhile appear above it."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    if not sys.stderr.isatty() or total in (0, 1):
        yield from items
        return

    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        yield from bar.track(items, total=total, description=escape_unprintable(description))


def escape_unprintable(value: object) -> str:
    """Return `value` as one line, with the characters escaped that a terminal would interpret."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def print_line(text: object = "") -> None:
    """Print one line of the result."""
    _write_text(sys.stdout, escape_unprintable(text) + "\n")


def print_note(text: object) -> None:
    """Print one line on standard error."""
    _write_text(sys.stderr, escape_unprintable(text) + "\n")


def format_error(error: object) -> str:
    """Return an error's message, with each suggested keyword argument written as the command's option."""

    def format_option(match: re.Match[str]) -> str:
        name = f"no_{match[1]}" if match[2] == "False" else match[1]
        option = "--" + _RENAMED_OPTIONS.get(name, name).replace("_", "-")
        return option if match[2] in ("True", "False") else f"{option} {match[2].strip('\'"')}"

    return _KEYWORD_ARGUMENT.sub(format_option, str(error)).replace("`set_name`", "rename --keep-id")


def print_error(error: object) -> None:
    """Print `format_error`'s message on standard error."""
    print_note(f"error: {format_error(error)}")


def print_skipped(files: Iterable[PhotoFile]) -> None:
    """Name the files among the inputs that are not photos."""
    from ..io.discovery import format_paths

    if paths := [file.path for file in files]:
        print_note(f"skipped, as they are not photos: {format_paths(paths)}")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, numbers to the right. Nothing is truncated or wrapped, so each row stays one line."""
    from rich.cells import cell_len  # Rich's own table takes ten times as long, which a large gallery's list shows

    lines = [["" if cell is None else escape_unprintable(cell) for cell in row] for row in (columns, *rows)]
    padded = []
    for cells in zip(*lines, strict=True):
        widths = list(map(cell_len, cells))
        pad, widest = str.rjust if all(map(_NUMERIC.fullmatch, cells[1:])) else str.ljust, max(widths)
        padded.append([pad(cell, len(cell) + widest - width) for cell, width in zip(cells, widths, strict=True)])
    _write_text(sys.stdout, "".join("  ".join(row).rstrip() + "\n" for row in zip(*padded, strict=True)))


def print_result(fields: dict[str, Any], line: str, as_json: bool, as_csv: bool) -> None:
    """Print one result: `fields` as JSON or CSV, or else `line`."""
    if as_json:
        print_json(fields)
    elif as_csv:
        print_csv(list(fields), [list(fields.values())])
    else:
        print_line(line)


def print_json(value: Any, indent: int | None = 2) -> None:
    """Print strict ASCII JSON: paths become text, arrays lists and NaN null. With `indent=None` it is one line."""
    _write_text(sys.stdout, json.dumps(_to_json_value(value), indent=indent) + "\n")


def print_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print CSV in UTF-8, whatever the locale. Each row is printed as soon as it is known."""
    from ..io import tables

    escaped_rows = (
        [escape_unprintable(cell) if isinstance(cell, str | os.PathLike) else cell for cell in row] for row in rows
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    for line in tables.iter_csv_lines(columns, escaped_rows):
        _write_text(sys.stdout, line.removesuffix("\r\n") + "\n")


def _to_json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _write_text(stream: TextIO, text: str) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        # Or Python would fail on the stream again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(_BROKEN_PIPE_STATUS)
        print_error(f"can't write the output: {error.strerror}")
        sys.exit(ExitStatus.FAILED)
