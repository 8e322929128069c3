"""The examples of the README and the manual print what they show, and the links resolve."""

import ast
import re
import shlex

import pytest
import typer

from devtools.docs_runner import PAGES, ROOT, find_differences, run_examples, run_page
from facewarp import cli

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


@each_page
def test_examples_print_documented_output(page, tmp_path, request):
    expected = page.read_text("utf-8")
    actual = run_page(page, tmp_path, request.getfixturevalue("samples") if "samples/" in expected else None)
    assert find_differences(expected, actual)[:5] == [], "if the new output is right, run `make examples`"


@each_page
def test_unexecuted_examples_are_well_formed(page):
    for block in find_blocks(page, "py"):
        ast.parse(block)
    commands = typer.main.get_command(cli.app).commands
    for line in "".join(find_blocks(page, "sh")).replace("\\\n", "").splitlines():
        match shlex.split(line, comments=True):
            case ["facewarp", name, *arguments]:
                commands[name].make_context(name, arguments)
            case ["python", "-m", module, *_] if module.startswith(("bench", "devtools", "training")):
                path = ROOT.joinpath(*module.split("."))
                assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), line
            case ["make", target]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text(), line


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for file, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert section in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], file


def test_run_examples_fails_on_unexpected_status(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError, match="exits with 2"):
        run_examples("```console\n$ facewarp list absent.facewarp\n```")


def test_run_examples_replaces_stale_output():
    page = "```python\nprint(1 + 1)\n```\n\n```text\n{}\n```"
    assert run_examples(page.format("stale")) == page.format(2)


@pytest.mark.parametrize(
    ("expected", "actual", "is_equivalent"),
    [
        ("1.png  Ada   9.9  75×75 at 5,33", "1.png  Ada  10.1  76×75 at 5,32", True),
        ("1.png  Ada   6.3", "1.png  Ada   7.3", False),
        ("1.png  Ada   6.3", "1.png  Bo    6.3", False),
        ("1.png  Ada   6.3", "2.png  Ada   6.3", False),
        ("someone else: 761,603", "someone else: 762,000", True),
        ("someone else: 761,603", "someone else: 700,000", False),
        ("photos added: 4, failed: 0", "photos added: 3, failed: 1", False),
        ("Ada", "Ada\nBo", False),
    ],
)
def test_find_differences_tolerates_only_rounding(expected, actual, is_equivalent):
    assert (find_differences(expected, actual) == []) == is_equivalent
