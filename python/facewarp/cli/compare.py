"""`facewarp compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import InputError
from . import common, faces, options, output

if TYPE_CHECKING:
    from ..gallery import Match
    from ..warping.alignment import Alignment


def compare(
    first: Annotated[Path, typer.Argument(metavar="A")],
    second: Annotated[Path, typer.Argument(metavar="B")],
    face_a: Annotated[int | None, typer.Option(metavar="N", min=1, help="Use A's N-th face from the left.")] = None,
    face_b: Annotated[int | None, typer.Option(metavar="N", min=1, help="Use B's N-th face from the left.")] = None,
    all_faces: Annotated[
        bool, typer.Option("--all-faces", help="Let small faces compete too. Unsafe for identity checks.")
    ] = False,
    crops: Annotated[
        bool, typer.Option("--crops", help="A and B are crops: warp B to A and print the energy, with no decision.")
    ] = False,
    method: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="With --crops: none, zow, p2dw, fose, tsdp, ctsdp (default), trws or ctrws."),
    ] = None,
    plot: options.PlotFile = None,
    overwrite: options.Overwrite = False,
    false_accept_rate: options.FalseAcceptRate = 0.002,
    embedder: options.Embedder = None,
    min_face_size: options.MinFaceSize = None,
    min_confidence: options.MinConfidence = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """Decide whether two photos show one person. The largest face of each, and those of similar size, compete."""
    common.validate_output_format(as_json, as_csv)
    if method and not crops:
        raise InputError("--method requires --crops")
    face_options = embedder, face_a, face_b, all_faces or None, min_face_size, min_confidence
    if crops and any(option is not None for option in face_options):
        raise InputError("--crops can't be combined with --embedder, or with an option that selects faces")
    common.validate_plot_path(plot, [first, second], overwrite)
    result: Alignment | Match
    if crops:
        from ..warping.alignment import warp

        result = warp(first, second, method or "ctsdp")
        fields, line = _format_alignment(result)
    else:
        from .. import gallery

        detection_options: dict[str, Any] = {"min_face_size": min_face_size, "min_confidence": min_confidence}
        selected_faces = (
            faces.select_face(first, face_a, **detection_options),
            faces.select_face(second, face_b, **detection_options),
        )
        result = gallery.compare(
            first,
            second,
            embedder,
            face=selected_faces,
            all_faces=all_faces,
            false_accept_rate=false_accept_rate,
            **detection_options,
        )
        fields, line = _format_match(result)
    output.print_result({"a": first, "b": second} | fields, line, as_json, as_csv)
    if plot:
        common.write_plot(plot, result.plot(), [first, second], overwrite)
    output.exit_with_status(negative=fields.get("same") is False)


def _format_alignment(alignment: Alignment) -> tuple[dict[str, object], str]:
    fields = {"method": alignment.method, "energy": alignment.energy, "lower_bound": alignment.lower_bound}
    return fields, f"{alignment.method} energy {alignment.energy:.1f}"


def _format_match(match: Match) -> tuple[dict[str, object], str]:
    fields: dict[str, object] = {"same": bool(match), "status": match.status, "score": round(match.score, 3)}
    fields |= zip(faces.BOX_COLUMNS, faces.get_box(match.face), strict=True)
    decision = {"match": "the same person", "poor": match.reason}.get(match.status, "not shown to be the same person")
    return fields, f"{decision} (score {match.score:.1f})"
