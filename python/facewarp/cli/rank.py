"""`facewarp rank`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from . import common, faces, options, output

_COLUMNS = "rank", "person", "name", "energy", "source"


def rank(
    gallery_path: options.GalleryPath,
    photo: Annotated[Path, typer.Argument(metavar="PHOTO")],
    method: Annotated[
        str, typer.Option(metavar="NAME", help="none, zow, p2dw, fose, tsdp, ctsdp, trws or ctrws.")
    ] = "ctsdp",
    top: Annotated[int, typer.Option(metavar="N", min=1, help="Maximum number of people.")] = 10,
    face_number: faces.FaceNumber = None,
    pipeline: options.Pipeline = "default",
    plot: options.PlotFile = None,
    overwrite: options.Overwrite = False,
    min_face_size: options.MinFaceSize = None,
    min_confidence: options.MinConfidence = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
    jobs: options.Jobs = None,
) -> None:
    """List the enrolled people by warping energy, lowest first. This asserts no identity."""
    common.validate_output_format(as_json, as_csv)
    common.validate_plot_path(plot, [photo, gallery_path], overwrite)
    detection_options: dict[str, Any] = {
        "min_face_size": min_face_size,
        "min_confidence": min_confidence,
        "pipeline": pipeline,
    }
    with common.open_gallery(gallery_path, n_jobs=jobs) as gallery:
        face = faces.select_face(photo, face_number, **detection_options)
        ranking = gallery.rank(photo, method, top, face=face, **detection_options)
    rows = [
        [position, candidate.person, candidate.name, round(candidate.energy, 3), candidate.source]
        for position, candidate in enumerate(ranking, 1)
    ]
    if as_json:
        output.print_json([dict(zip(_COLUMNS, row, strict=True)) for row in rows])
    elif as_csv:
        output.print_csv(_COLUMNS, rows)
    else:
        output.print_table(
            ["rank", "person", "energy", "source"],
            (
                [position, f"{name} ({person})" if name else person, f"{energy:.1f}", source]
                for position, person, name, energy, source in rows
            ),
        )
    if plot:
        common.write_plot(plot, ranking.plot(), [photo, gallery_path], overwrite)
