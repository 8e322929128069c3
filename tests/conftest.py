import os
from pathlib import Path

import pytest
from hypothesis import settings

from devtools.paths import DATA_DIRECTORY

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# For each of ORL's people, three similar photos, so that no test depends on one model's exact scores.
# fmt: off
ORL_SHOTS = [
    (35, 2, 1, 4), (34, 3, 6, 8), (25, 3, 1, 7), (33, 5, 9, 7), (9, 5, 4, 9), (11, 3, 2, 1), (27, 4, 8, 1),
    (4, 4, 7, 5), (36, 3, 4, 8), (10, 2, 1, 3), (22, 8, 10, 3), (26, 5, 10, 4), (30, 4, 5, 8), (24, 1, 2, 6),
    (29, 7, 4, 6), (8, 3, 6, 5), (32, 1, 10, 2), (38, 6, 1, 9), (31, 8, 1, 6), (7, 7, 8, 1), (40, 2, 3, 5),
    (6, 10, 4, 6), (37, 1, 3, 7), (19, 3, 10, 1), (16, 2, 8, 10), (15, 1, 4, 6), (28, 5, 2, 7), (17, 2, 1, 5),
    (3, 2, 1, 3), (14, 6, 3, 2), (23, 10, 9, 1), (13, 10, 9, 5), (21, 5, 6, 4), (12, 4, 7, 5), (5, 4, 1, 7),
    (39, 4, 1, 3), (18, 8, 3, 10), (20, 5, 7, 8), (2, 4, 1, 5), (1, 1, 8, 3),
]
# fmt: on


@pytest.fixture(scope="session")
def samples():
    """The directory that `facewarp samples` writes. `make test` fetches it."""
    directory = Path(os.environ.get("FACEWARP_SAMPLES", Path(__file__).parents[1] / "samples")).resolve()
    if not (directory / "CREDITS.txt").is_file():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("it needs the sample photos: facewarp samples samples")
    return directory


@pytest.fixture(scope="session")
def orl(samples):
    """Grayscale crops of 40 people outside every training set: s1/1.pgm to s40/10.pgm, except s8/10 and s9/8."""
    return samples / "orl"


@pytest.fixture(scope="session")
def get_photo(orl, tmp_path_factory):
    """A function from a person (0 to 39) and a shot (0 to 2) to the path of a 376×448 JPEG portrait."""
    from PIL import Image, ImageOps

    directory = tmp_path_factory.mktemp("people")

    def get_photo(person, shot=0):
        path, (subject, *shots) = directory / f"{person}-{shot}.jpg", ORL_SHOTS[person]
        if not path.exists():
            crop = Image.open(orl / f"s{subject}/{shots[shot]}.pgm").resize((276, 336), Image.Resampling.LANCZOS)
            ImageOps.expand(crop, (50, 56), fill=48).save(path, quality=95)
        return path

    return get_photo


@pytest.fixture(scope="session")
def data():
    """The benchmarks' data sets, which the project may not redistribute. See docs/data.md."""
    if not os.environ.get("FACEWARP_DATA"):
        pytest.skip("it needs the benchmarks' data sets: set FACEWARP_DATA")
    return DATA_DIRECTORY


@pytest.fixture(scope="session")
def portrait():
    """A public-domain portrait that ships with Matplotlib."""
    from matplotlib import cbook

    return Path(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Return a function that runs a command in `tmp_path` and asserts its exit status.

    It returns standard output, or standard error for status 2. Its attribute `stderr` holds the last run's.
    """
    from facewarp import cli

    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            cli.main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert exit_info.value.code == status, captured.err
        run_command.stderr = captured.err
        return captured.out if status != 2 else captured.err

    return run_command
