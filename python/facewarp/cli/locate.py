"""`facewarp locate`."""

from typing import Annotated, Any

import typer

from . import common, options, output


def locate(
    sources: options.Photos,
    every_face: Annotated[bool, typer.Option("--all", help="Every face, not only the main one.")] = False,
    min_face_size: options.MinFaceSize = None,
    min_confidence: options.MinConfidence = None,
    plot: options.DetectionPlot = None,
    overwrite: options.Overwrite = False,
    pipeline: options.Pipeline = "default",
    appearance: options.Appearance = None,
    as_json: options.Json = False,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Find the face and the eyes in photos. Coordinates are in the image as viewed."""
    from .. import parallel
    from ..io import discovery

    photos, skipped = discovery.require_photos(sources, skip=[plot] if plot else [])
    output.print_skipped(skipped)
    locator = common.create_locator(
        pipeline, appearance, every_face, min_face_size=min_face_size, min_confidence=min_confidence
    )
    plot_paths = common.resolve_plot_paths(photos, plot, overwrite)
    records: list[dict[str, Any]] = []
    failure_count = 0
    with parallel.use_cluster(scheduler):
        results = common.locate_photos(photos, locator, plot_paths, overwrite, jobs)
        for photo, result in zip(photos, results, strict=True):
            if isinstance(result, str):
                failure_count += 1
                output.print_error(result)
                records.append({"file": photo.path, "error": result})
            else:
                records += ({"file": photo.path, **face} for face in result)
    if as_json:
        output.print_json(records)
    elif failure_count < len(photos):
        columns = ["file", "xl", "yl", "xr", "yr", "roll", "yaw", "confidence", "note"]
        output.print_table(columns, (_format_row(record) for record in records if "error" not in record))
    output.exit_with_status(done=len(photos) - failure_count, failed=failure_count)


def _format_row(face: dict[str, Any]) -> list[object]:
    notes = [f"{part.replace('_', ' ')} guessed" for part in face["guessed"]]
    notes += [f"photo turned by {face['rotation']}°"] if face["rotation"] else []
    eyes = [f"{value:.1f}" for value in (*face["left_eye"], *face["right_eye"])]
    return [face["file"], *eyes, round(face["roll"]), round(face["yaw"]), f"{face['confidence']:.2f}", ", ".join(notes)]
