"""Every name, parameter, command and option in `public_names.toml` exists."""

import inspect
import pkgutil
import tomllib
from pathlib import Path

import pytest
import typer

import facewarp as fw
from facewarp import cli

PUBLIC_NAMES = tomllib.loads(Path(__file__).with_name("public_names.toml").read_text("utf-8"))


def list_attributes(owner):
    """Return the attribute names of a module or class, including dataclass fields without a default."""
    return {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}


@pytest.mark.parametrize("owner_name", PUBLIC_NAMES["attributes"])
def test_public_attributes_exist(owner_name):
    expected = set(PUBLIC_NAMES["attributes"][owner_name].split())
    assert expected - list_attributes(pkgutil.resolve_name(owner_name)) == set()


@pytest.mark.parametrize("module_name", [name for name in PUBLIC_NAMES["attributes"] if ":" not in name])
def test_exported_names_resolve(module_name):
    module = pkgutil.resolve_name(module_name)
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


@pytest.mark.parametrize("callable_name", PUBLIC_NAMES["parameters"])
def test_public_parameters_exist(callable_name):
    positional, _, keyword_only = (part.split() for part in PUBLIC_NAMES["parameters"][callable_name].partition("*"))
    parameters = inspect.signature(pkgutil.resolve_name(callable_name)).parameters
    actual = [name for name, parameter in parameters.items() if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    assert [name for name in actual if name != "self"][: len(positional)] == positional
    assert set(keyword_only) - parameters.keys() == set()


@pytest.mark.parametrize("command_name", PUBLIC_NAMES["options"])
def test_command_options_exist(command_name):
    command = typer.main.get_command(cli.app).commands[command_name]
    actual = {option for parameter in command.params for option in (*parameter.opts, *parameter.secondary_opts)}
    assert set(PUBLIC_NAMES["options"][command_name].split()) - actual == set()


@pytest.mark.parametrize(
    ("error", "builtin"),
    [
        (fw.InputError, ValueError),
        (fw.InputTypeError, TypeError),
        (fw.ImageError, OSError),
        (fw.NotEnrolledError, KeyError),
        (fw.MissingFileError, FileNotFoundError),
        (fw.ExistingFileError, FileExistsError),
        (fw.GalleryError, OSError),
        (fw.MissingDependencyError, ImportError),
    ],
)
def test_error_subclasses_builtin(error, builtin):
    assert issubclass(error, builtin)
    assert issubclass(error, fw.FacewarpError)
