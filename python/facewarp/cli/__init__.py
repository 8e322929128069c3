"""The command line. So that it starts quickly, a command imports NumPy and the rest of facewarp in its body."""

import io
import os
import sys
import threading
import traceback
from typing import Annotated

import typer

from ..errors import FacewarpError, raise_if_out_of_memory
from . import (
    audit,
    cluster,
    compare,
    enroll,
    evaluate,
    identify,
    locate,
    normalize,
    output,
    people,
    rank,
    review,
    samples,
    serve,
    transfer,
    verify,
)
from .output import ExitStatus

app = typer.Typer(
    help="Recognise a person from one photo, on a CPU, and see why.",
    epilog="Exit status: 0 success, 1 a negative answer, 2 an error, 3 some items failed.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

# In the order of the help page.
app.command()(enroll.enroll)
app.command()(identify.identify)
app.command()(verify.verify)
app.command()(rank.rank)
app.command("list")(people.list_people)
app.command()(people.remove)
app.command()(people.rename)
app.command()(people.merge)
app.command()(people.metadata)
app.command()(transfer.export)
app.command("import")(transfer.import_people)
app.command()(transfer.restore)
app.command()(audit.audit)
app.command()(compare.compare)
app.add_typer(cluster.app, name="cluster")
app.command()(locate.locate)
app.command()(normalize.normalize)
app.command()(review.review)
app.command()(review.erase)
app.command()(serve.serve)
app.command()(evaluate.evaluate)
app.command("samples")(samples.download_samples)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from .._core import __version__

        output.print_line(f"facewarp {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit with its status."""
    # Python has None for a stream that the caller closed, as with `2>&-`.
    sys.stdout, sys.stderr = (stream or io.StringIO() for stream in (sys.stdout, sys.stderr))
    try:
        try:
            app(arguments, prog_name="facewarp")
        except Exception as error:
            raise_if_out_of_memory(error)
            raise
    except (FacewarpError, MemoryError) as error:
        output.print_error("out of memory" if isinstance(error, MemoryError) else error)
        sys.exit(ExitStatus.FAILED)
    except Exception:  # Python's own status for it would be 1, which means "no"
        traceback.print_exc()
        sys.exit(ExitStatus.FAILED)
    except SystemExit as system_exit:
        # Python would wait for the batch's threads, and a long match in one of them can't be interrupted.
        if system_exit.code == ExitStatus.INTERRUPTED and threading.active_count() > 1:
            os._exit(ExitStatus.INTERRUPTED)
        raise
