"""`facewarp samples`."""

from pathlib import Path
from typing import Annotated

import typer

from . import options, output


def download_samples(
    directory: Annotated[Path, typer.Argument(metavar="DIRECTORY", help="The output directory.")],
    wheels: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Read the two wheels from this directory, and download nothing.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Download the guides' sample photos (19 MB, through pip)."""
    from ..samples import fetch_samples

    fetch_samples(directory, wheels, overwrite)
    output.print_note(f"wrote {directory}; its CREDITS.txt says whose the photos are")
