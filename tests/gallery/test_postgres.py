"""examples/postgres.py against a PostgreSQL server with pgvector, on a socket in a temporary directory."""

import os
import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import facewarp as fw

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "postgres.py"


@pytest.fixture
def connection_string():
    if not (program_directory := os.environ.get("FACEWARP_POSTGRES")):
        pytest.skip("it needs PostgreSQL with pgvector: set FACEWARP_POSTGRES to the directory of its programs")
    user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_program(name, *arguments):
            command = [Path(program_directory, name), "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, timeout=120)

        run_program("initdb", "--no-sync", "--auth=trust", "--username=test", "--no-locale", "--encoding=UTF8")
        run_program("pg_ctl", "start", "-l", "log", "-o", f"-F -h '' -k {directory}")
        try:
            yield f"host={directory} user=test dbname=postgres"
        finally:
            run_program("pg_ctl", "stop", "-m", "immediate")


def test_postgres_example_gives_gallery_decisions(connection_string, get_photo, capsys):
    run_example = runpy.run_path(str(EXAMPLE_PATH))["main"]
    photos_by_person = {f"O'Person {person}": [get_photo(person)] for person in range(6)}
    photos_by_person["O'Person 0"].append(get_photo(0, 2))
    probes = [get_photo(person, 1) for person in (0, 3, 8, 9)]
    with fw.Gallery() as gallery:
        for person, photos in photos_by_person.items():
            run_example([connection_string, "enroll", person, *map(str, photos)])
            gallery.add_all([fw.Entry(person, photo) for photo in photos])
        expected_scores = [f"{gallery.identify(probe).score:.2f}" for probe in probes]
    capsys.readouterr()
    run_example([connection_string, "identify", *map(str, probes)])
    _, people, scores = zip(*(line.split("\t") for line in capsys.readouterr().out.splitlines()), strict=True)
    assert people == ("O'Person 0", "O'Person 3", "unknown", "unknown")
    assert list(scores) == expected_scores
