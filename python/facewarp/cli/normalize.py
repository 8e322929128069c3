"""`facewarp normalize`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import InputError
from . import common, options, output

if TYPE_CHECKING:
    from ..cards import Outcome, RunReport

_MAX_FULL_TABLE_ROWS = 20  # a longer run lists only the photos that are not ok


def normalize(
    sources: options.Photos,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="PATH", help="A directory, or an image file for one photo.")
    ] = Path("cards"),
    format: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="uk, schengen, germany, us, canada, australia, japan, china, china-upload or india; "
            "token, 35x45, 2x2 or avatar; "
            "or a size such as 30x40mm, 2x3in or 600x800px.",
        ),
    ] = "token",
    roster: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Name cards by id, and keep only those that may be printed.")
    ] = None,
    gallery: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Hold back photos that do not match this gallery. Remembered.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="CHECK", help="Switch a check off, such as mouth-open. Repeatable.")
    ] = None,
    background: Annotated[
        str | None, typer.Option(metavar="COLOR", help="Replace the background. Some issuers forbid that.")
    ] = None,
    matte_model: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Your own matting model: a MODNet-style .onnx file or Hugging Face URL."),
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="PAPER", help="Lay out copies on 4x6in, 10x15cm, 5x7in, a4 or letter.")
    ] = None,
    sheet_type: Annotated[str, typer.Option(metavar="TYPE", help="A directory's sheets: pdf or jpg.")] = "pdf",
    combined_sheet: Annotated[
        str | None,
        typer.Option(metavar="PAPER", help="Lay out every printable card, with its id and name, in cards.pdf."),
    ] = None,
    width: Annotated[int | None, typer.Option(metavar="PIXELS", help="The width. [default: 240 for a token]")] = None,
    dpi: Annotated[
        int | None, typer.Option(metavar="N", help="Set a print's pixels and its resolution tag. [default: 300]")
    ] = None,
    eye_line: Annotated[
        float | None,
        typer.Option(metavar="FRACTION", help="The eyes' position from the top, such as 0.45 of the height."),
    ] = None,
    head: Annotated[
        float | None, typer.Option(metavar="FRACTION", help="The head's size, such as 0.7 of the height.")
    ] = None,
    max_kb: Annotated[float | None, typer.Option(metavar="KB", help="Cap each file, in 1,000 bytes.")] = None,
    fill: Annotated[
        str,
        typer.Option(metavar="COLOR", help="For what lies outside the photo: extend, edge, a name, #rrggbb or r,g,b."),
    ] = "extend",
    eyes: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Your own eyes: an edited report, or file,xl,yl,xr,yr.")
    ] = None,
    id_column: options.IdColumn = None,
    name_column: options.NameColumn = None,
    email_column: Annotated[str | None, typer.Option(metavar="HEADING", help="Its column of email addresses.")] = None,
    file_column: options.FileColumn = None,
    encoding: options.Encoding = None,
    plot: options.DetectionPlot = None,
    overwrite: options.Overwrite = False,
    pipeline: options.Pipeline = "default",
    appearance: options.Appearance = None,
    as_json: options.Json = False,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Make ID cards or token images, check them, and list the photos to look at."""
    from .. import cards, parallel
    from ..cards.card import FILE_TYPES
    from ..cards.sheets import SHEET_TYPES
    from ..io import discovery

    card_format = cards.card_format(format, width=width, dpi=dpi, eye_line=eye_line, head=head, ignore=ignore or ())
    skipped_directories = [plot] if plot else []
    photos = discovery.find_photos(sources, skip=[out, *skipped_directories])
    locator = common.create_locator(pipeline, appearance)
    plot_paths = dict(zip(photos, common.resolve_plot_paths(photos, plot, overwrite), strict=False))
    render_options: dict[str, Any] = {
        "fill": None if fill.lower() == "edge" else _parse_color_option(fill),
        "background": background and _parse_color_option(background),
        "matte_model": matte_model,
        "pipeline": pipeline,
        "appearance": appearance,
    }
    report = None
    with parallel.use_cluster(scheduler):
        if common.is_single_file_output(out, photos, list(SHEET_TYPES if sheet else FILE_TYPES)):
            if roster or gallery or combined_sheet:
                raise InputError(f"--roster, --gallery and --combined-sheet need a directory as --out, got {out}")
            path = photos[0].path
            face = cards.read_corrections(eyes, [path], encoding=encoding)(path) if eyes else None
            card = cards.make_card(path, card_format, face=face, **render_options)
            card.save(out, max_kb, sheet=sheet, overwrite=overwrite)
            entries = [cards.Outcome.from_card(card, path, out, corrected=face is not None)]
        else:
            report = cards.make_cards(
                sources,
                out,
                card_format,
                roster=roster,
                gallery=gallery,
                eyes=eyes,
                max_kb=max_kb,
                sheet=sheet,
                sheet_type=sheet_type,
                combined_sheet=combined_sheet,
                headings={"id": id_column, "name": name_column, "email": email_column, "file": file_column},
                encoding=encoding,
                skip=skipped_directories,
                n_jobs=jobs,
                progress=output.track_progress,
                **render_options,
            )
            entries = report.entries
        problems = [*(report.problems if report else ()), *(entry.error for entry in entries if entry.error)]
        detected_paths = {entry.file for entry in entries if entry.eyes and not entry.corrected}
        if plot_paths := {photo: path for photo, path in plot_paths.items() if photo.path in detected_paths}:
            if report:
                from ..cards.batch.run import register_plots

                register_plots(out, {photo.path: path for photo, path in plot_paths.items()})
            results = common.locate_photos(list(plot_paths), locator, list(plot_paths.values()), overwrite, jobs)
            problems += [result for result in results if isinstance(result, str)]
    for problem in problems:
        output.print_error(problem)
    if as_json:
        output.print_json([entry.as_dict() for entry in entries])
    else:
        _print_table(entries)
    if report:
        _print_summary(report, out)
    else:
        output.print_note(f"wrote {out}")
    if card_format.notice:
        output.print_note(card_format.notice)
    output.exit_with_status(done=sum(not entry.error for entry in entries), failed=len(problems))


def _parse_color_option(text: str) -> str | list[int]:
    channels = [part.strip() for part in text.split(",")]
    return list(map(int, channels)) if all(part.isdecimal() and len(part) <= 3 for part in channels) else text


def _print_table(entries: list[Outcome]) -> None:
    from ..cards.faults import STATUSES

    rows = []
    for entry in sorted(entries, key=lambda entry: STATUSES.index(entry.status)):
        quality = entry.quality
        if quality and not entry.error and (entry.status != "ok" or len(entries) <= _MAX_FULL_TABLE_ROWS):
            head = entry.head_mm and f"{entry.head_mm:.1f}"
            geometry = [head, round(quality.eye_distance), round(quality.roll), f"{quality.padded:.0%}"]
            photometry = [f"{value:.2f}" for value in (quality.exposure, quality.uneven_light, quality.sharpness)]
            reasons = [*map(str, entry.reasons), *(["decided by you"] if entry.decided else [])]
            rows.append([entry.file, entry.status, *geometry, *photometry, "; ".join(reasons)])
    if rows:
        measurement_columns = ["head mm", "eyes px", "roll", "padded", "exposure", "uneven", "sharp"]
        output.print_table(["file", "status", *measurement_columns, "reasons"], rows)


def _print_summary(report: RunReport, output_directory: Path) -> None:
    from ..cards import Fault
    from ..cards.batch.reports import TABLE_NAME

    output.print_skipped(report.passed_over)
    if not report.is_written:
        output.print_note(f"no card could be made, so {output_directory} is as it was")
        return
    counts = Counter(entry.status for entry in report.entries)
    reused_count = sum(entry.reused for entry in report.entries)
    summary = f"{counts['ok']} ok, {counts['review']} to review, {counts['reject']} rejected"
    output.print_note(summary + (f" ({reused_count} as in the last run)" if reused_count else ""))
    output.print_note(f"wrote {report.table} and {report.page}")
    if report.table.name != TABLE_NAME:
        output.print_note(f"{output_directory / TABLE_NAME} is edited or open in another program, so it is kept")
    if report.combined_sheet:
        output.print_note(f"every printable card is in {report.combined_sheet}")
    for path in report.withdrawn:
        output.print_note(f"a card that you changed is out of date or refused, so it is now {path}")
    if report.chase_list:
        output.print_note(f"{len(report.chased)} to ask for a photo: see {report.chase_list}")
    if count := sum(reason.fault == Fault.NOT_ON_ROSTER for entry in report.entries for reason in entry.reasons):
        output.print_note(f"{count} with no owner; to assign them first: facewarp review {output_directory}")
    if counts["review"]:
        output.print_note(f"to approve or refuse them: facewarp review {output_directory}")
