import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def fixture_directory():
    return Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def released_files(fixture_directory, tmp_path, monkeypatch):
    """Unpack the files that release 0.2.0 wrote into a new current directory."""
    monkeypatch.chdir(tmp_path)
    for name in "gallery-0.2.0.zip", "cards-0.2.0.zip":
        shutil.unpack_archive(fixture_directory / name)
