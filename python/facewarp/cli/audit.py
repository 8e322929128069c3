"""`facewarp audit`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from . import common, options, output

if TYPE_CHECKING:
    from ..gallery import Audit, Finding, Gallery

_COLUMNS = (
    "kind",
    "score",
    "false_alarms",
    *(f"{field}_{side}" for side in "ab" for field in ("person", "photo", "source")),
)


def audit(
    gallery_path: options.GalleryPath,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="Maximum number of findings.")] = 100,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page that shows the pairs.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
    jobs: options.Jobs = None,
) -> None:
    """Search for label errors: one face under two names, and two faces under one name."""
    from ..io import atomic

    common.validate_output_format(as_json, as_csv)
    common.validate_report_path(report)
    if report:
        atomic.validate_outputs_are_not_inputs([gallery_path], [report])
        atomic.validate_output_path(report, overwrite)
    with common.open_gallery(gallery_path, n_jobs=jobs) as gallery:
        result = gallery.audit(top)
        _print_findings(result, as_json, as_csv)
        if report:
            page = _render_report(gallery, gallery_path.name, result)
            atomic.write_file(report, page, overwrite=overwrite, sources=[gallery_path], checksum=True)


def _print_findings(result: Audit, as_json: bool, as_csv: bool) -> None:
    rows = [_make_row(finding) for finding in result.findings]
    if as_json:
        findings = [dict(zip(_COLUMNS, row, strict=True)) for row in rows]
        output.print_json({"photos": result.photos, "false_alarms": result.false_alarms, "findings": findings})
    elif as_csv:
        output.print_csv(_COLUMNS, rows)
    else:
        output.print_table([column.replace("_", " ") for column in _COLUMNS], rows)
    output.print_note(_format_summary(result))


def _render_report(gallery: Gallery, gallery_name: str, result: Audit) -> Iterable[bytes]:
    from ..io import html, images

    return html.encode_page(
        "audit.html",
        gallery=gallery_name,
        summary=_format_summary(result),
        findings=result.findings,
        encode_token=lambda photo: images.encode_image(gallery.token(photo), "JPEG", quality=80),
    )


def _format_summary(result: Audit) -> str:
    return (
        f"Photos: {result.photos:,}. Findings: {len(result)}. "
        f"False alarms to expect among them, at this size: about {result.false_alarms:.0f}."
    )


def _make_row(finding: Finding) -> list[object]:
    pair = (field for photo in (finding.first, finding.second) for field in (photo.person, photo.id, photo.source))
    return [finding.kind, round(finding.score, 2), round(finding.false_alarms, 2), *pair]
