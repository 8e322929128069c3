"""The hook's lists. A real build takes minutes, so the suite makes none."""

import importlib.util
import pkgutil
import runpy
import tomllib
from pathlib import Path

import pytest

import facewarp as fw

pytest.importorskip("PyInstaller")

PACKAGE_DIRECTORY = Path(fw.__file__).parent


@pytest.fixture(scope="module")
def hook():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    (directory,) = pkgutil.resolve_name(project["entry-points"]["pyinstaller40"]["hook-dirs"])()
    return runpy.run_path(Path(directory, "hook-facewarp.py"))


def test_hook_collects_stub_models_and_templates(hook):
    patterns = "__init__.pyi", "**/*.onnx", "**/*.npz", "**/*.html", "**/*.js", "**/*.json"
    expected = {path for pattern in patterns for path in PACKAGE_DIRECTORY.glob(pattern)}
    assert expected - {Path(source) for source, _ in hook["datas"]} == set()


def test_hook_lists_lazily_imported_modules(hook):
    defining_modules = {getattr(getattr(fw, name), "__module__", None) for name in fw.__all__} - {None}
    assert defining_modules - set(hook["hiddenimports"]) == set()
    assert [name for name in hook["hiddenimports"] if not importlib.util.find_spec(name)] == []
