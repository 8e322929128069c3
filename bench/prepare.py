"""Prepare the data directory of the benchmarks and the training: python -m bench.prepare DOWNLOADS DATA

Put each set's archives, as you downloaded them, into the directory of DOWNLOADS that has the set's name. Unpacked ones
work too. With no arguments, this lists the sets and where to get them. docs/data.md has the details.
"""

import argparse
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from facewarp.errors import FacewarpError, InputError
from facewarp.io.discovery import walk_files

from .data_sets import SETS

_ARCHIVES = ".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2"


def iter_unpacked_files(directory: Path, temporary_directory: Path) -> Iterator[Path]:
    """Every file under `directory`. Archives, and archives within them, are unpacked into `temporary_directory`."""
    for path in walk_files(directory):
        if not path.name.lower().endswith(_ARCHIVES):
            yield path
            continue
        target = Path(tempfile.mkdtemp(dir=temporary_directory))
        try:
            if path.suffix.lower() == ".zip":
                with zipfile.ZipFile(path) as archive:
                    archive.extractall(target)
            else:
                with tarfile.open(path) as tar:
                    tar.extractall(target, filter="data")
        except (zipfile.BadZipFile, tarfile.TarError, EOFError) as error:
            raise InputError(f"{path.name} is damaged or incomplete ({error})") from error
        yield from iter_unpacked_files(target, temporary_directory)


def prepare_data_set(name: str, downloads: Path, data_directory: Path) -> None:
    """Add one set to `data_directory`. It is staged first, so a failure leaves nothing behind."""
    with tempfile.TemporaryDirectory(dir=data_directory, prefix=".") as temporary_directory:
        (staging := Path(temporary_directory, "staging")).mkdir()
        SETS[name].convert(list(iter_unpacked_files(downloads / name, Path(temporary_directory))), staging)
        if conflicts := [path.name for path in staging.iterdir() if (data_directory / path.name).exists()]:
            raise InputError(f"{data_directory} has {', '.join(sorted(conflicts))} already")
        for path in staging.iterdir():
            shutil.move(path, data_directory)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("downloads", nargs="?", type=Path, metavar="DOWNLOADS")
    parser.add_argument("data", nargs="?", type=Path, default=Path("data"), metavar="DATA", help="by default, data")
    options, failed = parser.parse_args(arguments), False
    downloads = options.downloads or Path("DOWNLOADS")
    for name, data_set in SETS.items():
        if any(options.data.glob(f"{name}*")):
            print(f"{name}: in {options.data} already")
        elif not (options.downloads and (downloads / name).is_dir()):
            print(f"{name}: put into {downloads / name}: {data_set.source}")
        else:
            options.data.mkdir(parents=True, exist_ok=True)
            try:
                prepare_data_set(name, downloads, options.data)
                print(f"{name}: done")
            except FacewarpError as error:
                print(f"{name}: failed, as {error}. It needs {data_set.source}")
                failed = True
    if failed:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
