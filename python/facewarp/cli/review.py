"""`facewarp review` and `facewarp erase`, which work on a cards directory."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from . import options, output

CardsDirectory = Annotated[Path, typer.Argument(metavar="CARDS", help="A directory that `facewarp normalize` made.")]


def review(
    directory: CardsDirectory,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 is any free port.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page, or only print its address.")] = True,
    encoding: options.Encoding = None,
) -> None:
    """Approve, refuse, adjust and assign cards, on a page that only you can open."""
    from ..cards.review import ReviewServer, ReviewSession

    server = ReviewServer(ReviewSession(directory, encoding), port)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the reports are written then too
    output.print_line(server.url)
    output.print_note("every change is saved at once; press Ctrl-C when you are done")
    if browser:
        server.open_browser()
    server.run()


def erase(
    directory: CardsDirectory,
    people: Annotated[list[str], typer.Argument(metavar="WHO...", help="An id, a card's file or a photo's file.")],
    encoding: options.Encoding = None,
) -> None:
    """Erase people from a cards directory: their cards, previews, plots and rows in every report."""
    from .. import cards

    erasure = cards.erase(directory, *people, encoding=encoding)
    output.print_note(f"erased {', '.join(people)} from {directory}")
    for photo in erasure.photos:
        output.print_note(f"the upload {photo} is still there; delete it, or the next run will take it in again")
    for path in erasure.left:
        output.print_error(f"{path} is modified or open in another program, so it is kept; it may still show them")
    output.exit_with_status(failed=len(erasure.left))
