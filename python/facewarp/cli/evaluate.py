"""`facewarp evaluate`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ..errors import InputError
from . import common, options, output

if TYPE_CHECKING:
    from ..evaluation import Evaluation
    from ..evaluation.summary import RateCell

_REPORT_RANKS = 10


def evaluate(
    source: Annotated[Path, typer.Argument(metavar="TASK", help="A task file, or with --protocol a folder.")],
    protocol: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Read the folder as a data set: ar-occlusion, ar-expression, ar-detected, pie-pose, bioid-eyes, "
            "imm-eyes, ar-eyes, lfw-pairs, or folders (one for each person).",
        ),
    ] = None,
    crops: Annotated[bool, typer.Option("--crops", help="The images are face crops already.")] = False,
    method: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="default, or with the paper's settings none, zow, p2dw, fose, tsdp, ctsdp, trws or ctrws. "
            "Repeat it, or use commas, to compare several.",
        ),
    ] = None,
    pose: Annotated[bool, typer.Option("--pose", help="Use the paper's set-up for turned heads.")] = False,
    shortlist: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The paper's methods warp only the N likeliest references.")
    ] = None,
    band: Annotated[
        int | None, typer.Option(metavar="PIXELS", min=0, help="In the paper's methods, no pixel moves further.")
    ] = None,
    threshold: Annotated[
        str | None,
        typer.Option(metavar="N", help="The paper's methods' occlusion threshold; none turns occlusion handling off."),
    ] = None,
    pipeline: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="For eyes: default, paper or baseline. [default: default,baseline]"),
    ] = None,
    embedder: options.Embedder = None,
    every: Annotated[int, typer.Option(metavar="N", min=1, help="Take every N-th probe of each group.")] = 1,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a self-contained page.")] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record finished trials here, and resume from them.")
    ] = None,
    overwrite: options.Overwrite = False,
    id_column: options.IdColumn = None,
    file_column: options.FileColumn = None,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Measure recognition or eye localisation on a task file or a data set."""
    from .. import evaluation, parallel

    common.validate_report_path(report)
    occlusion_threshold = _parse_threshold(threshold)
    if report and checkpoint and report.resolve() == checkpoint.resolve():
        raise InputError(f"--report and --checkpoint must be different files, got {report} for both")
    if protocol and (id_column or file_column):
        raise InputError("--id-column and --file-column are for a task file, not for a protocol")
    if protocol:
        task = evaluation.read_protocol(protocol.lower(), source, crops=crops, encoding=encoding)
    else:
        headings = {"person": id_column, "file": file_column}
        task = evaluation.read_task(source, crops=crops, headings=headings, encoding=encoding)
    if method if task.kind == "eyes" else pipeline:
        raise InputError("a task of eyes takes --pipeline, and a task of recognition takes --method")
    if report:
        from ..io import atomic

        atomic.validate_outputs_are_not_inputs([source, *task.list_paths()], [report])
        atomic.validate_output_path(report, overwrite)
    finished: list[Evaluation] = []
    try:
        with parallel.use_cluster(scheduler), _forward_log():
            result = evaluation.evaluate(
                task,
                [name for names in method or pipeline or () for name in names.split(",")],
                pose=pose,
                shortlist=shortlist,
                band=band,
                threshold=occlusion_threshold,
                embedder=embedder,
                every=every,
                ranks=_REPORT_RANKS if report else 1,
                n_jobs=jobs,
                checkpoint=checkpoint,
                progress=output.track_progress,
                finished=finished.append,
            )
    finally:  # also after Ctrl-C or an error, since a method may have taken hours
        if finished:
            _print_results(finished[-1], as_json, report, overwrite)
    output.exit_with_status(done=sum(len(run.trials) for run in result.runs), failed=len(_list_failures(result)))


def _parse_threshold(text: str | None) -> int | Literal["paper"] | None:
    if text is None:
        return "paper"
    if text.lower() == "none":
        return None
    try:
        return int(text)
    except ValueError:
        raise InputError(f"--threshold must be an integer or none, got {text!r}") from None


@contextmanager
def _forward_log() -> Iterator[None]:
    """Print the evaluation's log when standard error is a file or a pipe, which gets no progress bar."""
    import logging

    from ..evaluation.runners import LOGGER

    class NoteHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            output.print_note(record.getMessage())

    handler, level = logging.NullHandler() if sys.stderr.isatty() else NoteHandler(), LOGGER.level
    LOGGER.addHandler(handler)
    LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        LOGGER.removeHandler(handler)
        LOGGER.setLevel(level)


def _list_failures(result: Evaluation) -> list[str]:
    return list(dict.fromkeys(failure for run in result.runs for failure in run.failures))


def _print_results(result: Evaluation, as_json: bool, report: Path | None, overwrite: bool) -> None:
    for failure in _list_failures(result):
        output.print_error(failure)
    if as_json:
        output.print_json(result.as_dict())
    else:
        _print_table(result)
    if report:
        result.write_report(report, overwrite=overwrite)
        output.print_note(f"wrote {report}")


def _print_table(result: Evaluation) -> None:
    from ..evaluation import summary

    measures, rows = summary.build_rate_table(result)
    has_published = [any(row.cells[index].published is not None for row in rows) for index in range(len(measures))]

    def format_cell(cell: RateCell) -> list[str]:
        return [
            f"{cell.rate.percent:.1f}%" if cell.rate else "",
            "" if cell.published is None else f"{cell.published}%",
        ]

    def select_columns(columns: list[list[str]], differences: str) -> list[str]:
        rates = [text for pair, both in zip(columns, has_published, strict=True) for text in pair[: 1 + both]]
        return [*rates, differences] if any(has_published) else rates

    output.print_table(
        ["method", "group", "probes", *select_columns([[measure, "paper"] for measure in measures], "differences")],
        (
            [
                row.method,
                row.group,
                row.probe_count,
                *select_columns([format_cell(cell) for cell in row.cells], row.differences),
            ]
            for row in rows
        ),
    )
    for note in result.notes:
        output.print_note(note)
