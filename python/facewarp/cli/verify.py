"""`facewarp verify`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from . import common, faces, options, output


def verify(
    gallery_path: options.GalleryPath,
    person: Annotated[str, typer.Argument(metavar="ID", help="The claimed name or id.")],
    photo: Annotated[Path, typer.Argument(metavar="PHOTO")],
    face_number: faces.FaceNumber = None,
    plot: options.PlotFile = None,
    overwrite: options.Overwrite = False,
    false_accept_rate: options.FalseAcceptRate = 0.002,
    embedder: options.Embedder = None,
    min_face_size: options.MinFaceSize = None,
    min_confidence: options.MinConfidence = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Decide whether a photo's main face is the enrolled person that it is claimed to be."""
    common.validate_output_format(as_json, as_csv)
    common.validate_plot_path(plot, [photo, gallery_path], overwrite)
    detection_options: dict[str, Any] = {"min_face_size": min_face_size, "min_confidence": min_confidence}
    with common.open_gallery(gallery_path, embedder, false_accept_rate=false_accept_rate) as gallery:
        face = faces.select_face(photo, face_number, **detection_options)
        match = gallery.verify(person, photo, face=face, **detection_options)
    claimed = match.candidates[0]
    label = f"{claimed.name} ({claimed.person})" if claimed.name else claimed.person
    fields: dict[str, object] = {"file": photo, "person": claimed.person, "name": claimed.name, "same": bool(match)}
    fields |= {"status": match.status, "score": round(match.score, 3), "reason": match.reason}
    decision = f"this is {label}" if match else f"not shown to be {label}: {match.reason}"
    output.print_result(fields, f"{decision} (score {match.score:.1f})", as_json, as_csv)
    if plot:
        common.write_plot(plot, match.plot(), [photo, gallery_path], overwrite)
    output.exit_with_status(negative=not match)
