"""Run the manual's examples, and store what they print: python -m devtools.docs_runner SAMPLES [PAGE...]

A `python` block is run, and a `text` block right after it holds what it prints. In a `console` block, a line that
starts with `$` is a command, and the lines below it are what it prints; a block without such lines is only run. A
command must succeed, unless a comment such as `# exits with 1` says otherwise.
"""

import argparse
import contextlib
import io
import itertools
import logging
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from matplotlib import cbook
from PIL import Image

from facewarp import cli

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

_BLOCK = re.compile(
    r"```console\n(?P<console>.*?)```|```python\n(?P<python>.*?)```(?P<text>\n\n```text\n.*?```)?", re.DOTALL
)
# A number that is not part of a word or a file name.
_NUMBER = re.compile(r"(?<![\w/.])(-?\d{1,3}(?:,\d{3}){1,}(?=$|\s)|-?\d+(?:\.\d+)?)(?![\w/]|\.\w)")
_RELATIVE_TOLERANCE = 0.01
_LAST_DIGIT_TOLERANCE = 3


def run_page(page: Path, directory: Path, samples: Path | None) -> str:
    """Run a page's examples in the empty `directory`, and return its text with what they print now.

    The README and the guides get the samples and nothing else, as their reader does. The other pages also get the
    portraits that they name.
    """
    with contextlib.chdir(directory):
        if samples:
            shutil.copytree(samples, "samples")
        if not page.name.startswith(("README", "guide")):
            _write_portraits()
        return run_examples(page.read_text("utf-8"))


def run_examples(text: str) -> str:
    """Run the examples of `text` in order, in the current directory, and return it with what they print now."""
    variables: dict[str, Any] = {"__name__": "example"}

    def run_block(block: re.Match[str]) -> str:
        if block["console"]:
            commands = re.findall(r"^\$ (.*)", block["console"], re.MULTILINE)
            transcript = "".join(f"$ {command}\n{_run_command(command)}" for command in commands)
            shows_output = len(commands) < len(block["console"].splitlines())
            return f"```console\n{transcript}```" if shows_output else block[0]
        with _capture_output() as output:
            exec(block["python"], variables)
        return f"```python\n{block['python']}```" + (f"\n\n```text\n{output.getvalue()}```" if block["text"] else "")

    return _BLOCK.sub(run_block, text).replace(f"{Path.cwd()}/", "")


def find_differences(expected: str, actual: str) -> list[tuple[str, str]]:
    """Return the pairs of lines that differ by more than the networks' rounding on another processor.

    A decimal fraction may differ by 3 in its last digit, and an integer in a table by 1. Either, or a number with
    thousands separators, may differ by 1%. All else must be equal, apart from the padding of columns.
    """
    pairs = itertools.zip_longest(expected.splitlines(), actual.splitlines(), fillvalue="")
    return [pair for pair in pairs if not _is_equivalent_line(*pair)]


def _is_equivalent_line(expected: str, actual: str) -> bool:
    expected_parts, actual_parts = (_NUMBER.split(" ".join(line.split())) for line in (expected, actual))
    if expected_parts[::2] != actual_parts[::2]:
        return False
    for expected_text, actual_text in zip(expected_parts[1::2], actual_parts[1::2], strict=True):
        expected_value, actual_value = (float(text.replace(",", "")) for text in (expected_text, actual_text))
        if decimals := expected_text.partition(".")[2]:
            tolerance = max(_LAST_DIGIT_TOLERANCE / 10 ** len(decimals), _RELATIVE_TOLERANCE * abs(expected_value))
        elif "," in expected_text:
            tolerance = _RELATIVE_TOLERANCE * abs(expected_value)
        else:
            tolerance = 1 if "  " in expected else 0
        if abs(actual_value - expected_value) > tolerance + 1e-9:
            return False
    return True


def _write_portraits() -> None:
    portrait = str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    for directory in "photos/Ada", "new":
        Path(directory).mkdir(parents=True)
    for name in "ada.jpg", "photos/Ada/1.jpg":
        shutil.copyfile(portrait, name)
    for name in "new.jpg", "new/1.jpg":
        Image.open(portrait).rotate(5).resize((400, 470)).save(name)


def _run_command(command: str) -> str:
    program, *arguments = shlex.split(command, comments=True)
    expected_status = int(match[1]) if (match := re.search(r"# exits with (\d)", command)) else 0
    if program != "facewarp":
        return subprocess.check_output([program, *arguments], encoding="utf-8-sig")
    # For `facewarp review`, open no browser, and press Ctrl-C at once.
    ctrl_c = mock.patch("uvicorn.Server.run", side_effect=KeyboardInterrupt)
    with _capture_output() as output, ctrl_c, mock.patch("webbrowser.open"):
        try:
            cli.main(arguments)
        except SystemExit as system_exit:
            if system_exit.code != expected_status:
                raise AssertionError(f"{command} exits with {system_exit.code}:\n{output.getvalue()}") from None
    return re.sub(r"(http://[\w.]+):\d+/\S*", r"\1:PORT/SECRET", output.getvalue())


@contextlib.contextmanager
def _capture_output() -> Iterator[io.StringIO]:
    logging.disable(logging.INFO)  # progress lines depend on the machine's speed, and a terminal shows a bar instead
    try:
        with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
            yield output
    finally:
        logging.disable(logging.NOTSET)


def main() -> None:
    """Rewrite the pages with their examples' current output."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, metavar="SAMPLES", help="the directory that `facewarp samples` wrote")
    parser.add_argument("pages", type=Path, nargs="*", default=PAGES, metavar="PAGE")
    options = parser.parse_args()
    for page in options.pages:
        with tempfile.TemporaryDirectory() as directory:
            page.write_text(run_page(page.resolve(), Path(directory), options.samples.resolve()), "utf-8")


if __name__ == "__main__":
    main()
