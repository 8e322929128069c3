"""`facewarp cluster` and its subcommands."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from . import common, faces, options, output

if TYPE_CHECKING:
    from ..library import Library, LibraryCluster, ScanReport

GalleryOption = Annotated[
    Path,
    typer.Option(
        "--gallery", "-g", metavar="FILE", help="The gallery for the names. The clusters are kept in FILE-library."
    ),
]
Report = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page of each cluster's faces.")]
Cluster = Annotated[int, typer.Argument(metavar="CLUSTER")]
Clusters = Annotated[list[int], typer.Argument(metavar="CLUSTERS...")]

_DEFAULT_GALLERY = Path("people.facewarp")
_CSV_COLUMNS = "cluster", "person", "face", "file", *faces.BOX_COLUMNS, "quality_failure"


class _DefaultScanGroup(TyperGroup):
    """Runs `scan` unless the first argument is a subcommand."""

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        if arguments and arguments[0] not in (*self.commands, *context.help_option_names):
            arguments = ["scan", *arguments]
        return super().parse_args(context, arguments)


app = typer.Typer(
    cls=_DefaultScanGroup,
    help="Group a photo library's faces by person, and name them.\n\n`cluster PHOTOS...` is short for `cluster scan`.",
    no_args_is_help=True,
)


@app.command("scan")
def scan_photos(
    sources: options.Photos,
    gallery_path: GalleryOption = _DEFAULT_GALLERY,
    report: Report = None,
    overwrite: options.Overwrite = False,
    false_accept_rate: options.FalseAcceptRate = 0.002,
    min_face_size: options.MinFaceSize = None,
    min_confidence: options.MinConfidence = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
    jobs: options.Jobs = None,
) -> None:
    """Read the new and changed photos, and cluster their faces. The gallery need not exist."""
    _validate_outputs(report, overwrite, as_json, as_csv)
    library = _open_library(gallery_path, jobs)
    result = library.scan(
        sources, false_accept_rate=false_accept_rate, min_face_size=min_face_size, min_confidence=min_confidence
    )
    failed_count = _print_scan_notes(result, report)
    _show_clusters(library, None, report, overwrite, as_json, as_csv)
    output.exit_with_status(done=result.read_count + result.copied_count + result.unchanged_count, failed=failed_count)


@app.command("list")
def list_clusters(
    clusters: Annotated[
        list[int] | None, typer.Argument(metavar="CLUSTERS...", help="Show every face of these clusters.")
    ] = None,
    gallery_path: GalleryOption = _DEFAULT_GALLERY,
    report: Report = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """List the clusters, or the faces of some."""
    _validate_outputs(report, overwrite, as_json, as_csv)
    _show_clusters(_open_library(gallery_path), clusters or None, report, overwrite, as_json, as_csv)


@app.command("name")
def name_cluster(
    cluster: Cluster,
    person: Annotated[str, typer.Argument(metavar="PERSON")],
    gallery_path: GalleryOption = _DEFAULT_GALLERY,
    max_photos: Annotated[int, typer.Option(metavar="N", min=1, help="Maximum number of faces to enroll.")] = 5,
    keep_doubtful: Annotated[
        bool, typer.Option("--keep-doubtful", help="Also enroll a face that fails the checks against the gallery.")
    ] = False,
) -> None:
    """Enroll a cluster's best and most varied faces."""
    library = _open_library(gallery_path)
    enrollments = library.name_cluster(cluster, person, max_photos=max_photos, skip_doubtful=not keep_doubtful)
    person_id = enrollments[0].photo.person
    output.print_line(f"cluster {cluster} is {person_id}; its faces in {gallery_path}: {len(enrollments)}")


@app.command("unname")
def unname_cluster(cluster: Cluster, gallery_path: GalleryOption = _DEFAULT_GALLERY) -> None:
    """Remove the faces that naming a cluster enrolled."""
    _open_library(gallery_path).unname_cluster(cluster)
    output.print_line(f"cluster {cluster} has no name")


@app.command("merge")
def merge_clusters(
    clusters: Clusters,
    into: Annotated[int, typer.Argument(metavar="INTO")],
    gallery_path: GalleryOption = _DEFAULT_GALLERY,
) -> None:
    """Join the clusters of one person."""
    target_id = _open_library(gallery_path).merge_clusters(clusters, into)
    output.print_line(f"merged {', '.join(map(str, clusters))} into cluster {target_id}")


@app.command("detach")
def detach_faces(
    face_ids: Annotated[list[int], typer.Argument(metavar="FACES...")], gallery_path: GalleryOption = _DEFAULT_GALLERY
) -> None:
    """Take wrong faces out of their clusters, and out of the gallery."""
    for face_id, cluster_id in zip(face_ids, _open_library(gallery_path).detach_faces(face_ids), strict=True):
        output.print_line(f"face {face_id} is alone in cluster {cluster_id}")


@app.command("erase")
def erase_clusters(clusters: Clusters, gallery_path: GalleryOption = _DEFAULT_GALLERY) -> None:
    """Erase the faces of unnamed clusters. For a named one, use `facewarp remove`."""
    _open_library(gallery_path).erase_clusters(clusters)
    output.print_line(f"erased the faces of cluster {', '.join(map(str, clusters))}")


@app.command("forget")
def forget_paths(
    paths: Annotated[list[Path], typer.Argument(metavar="PATHS...", help="Files and directories.")],
    gallery_path: GalleryOption = _DEFAULT_GALLERY,
) -> None:
    """Erase what the library has of some photos. The photos stay."""
    output.print_line(f"files forgotten: {_open_library(gallery_path).forget_paths(paths)}")


@app.command("xmp")
def write_sidecars(gallery_path: GalleryOption = _DEFAULT_GALLERY) -> None:
    """Write the named faces to XMP sidecar files, as MWG regions. No photo is changed."""
    result = _open_library(gallery_path).write_sidecars()
    for path, name, other_name in result.conflicts:
        output.print_note(f"{path}: {name} was not written, as another program has named that face {other_name}")
    for error in result.errors:
        output.print_error(error)
    output.print_line(
        f"sidecars written: {len(result.written)}, unchanged: {result.unchanged_count}, failed: {len(result.errors)}"
    )
    output.exit_with_status(done=len(result.written) + result.unchanged_count, failed=len(result.errors))


def _open_library(gallery_path: Path, jobs: int | None = None) -> Library:
    import cv2

    from ..library import Library

    cv2.setNumThreads(1)  # photos run in parallel, and --jobs sets how many
    return Library(
        gallery_path,
        n_jobs=jobs,
        progress=output.track_progress,
        warn=lambda message: output.print_note(output.format_error(message)),
    )


def _validate_outputs(report: Path | None, overwrite: bool, as_json: bool, as_csv: bool) -> None:
    from ..io import atomic

    common.validate_output_format(as_json, as_csv)
    common.validate_report_path(report)
    if report:
        atomic.validate_output_path(report, overwrite)


def _print_scan_notes(result: ScanReport, report: Path | None) -> int:
    """Print the errors and the counts, and return the number of failed files."""
    from ..io.discovery import format_paths

    for error in result.errors:
        output.print_error(error)
    if result.failed_earlier:
        output.print_note(f"unreadable, as in an earlier scan: {format_paths(result.failed_earlier)}")
    if skipped_files := [path for path in result.skipped_files if not report or path != report.resolve()]:
        output.print_note(f"skipped, as they are not photos: {format_paths(skipped_files)}")
    failed_count = len(result.errors) + len(result.failed_earlier)
    output.print_note(
        f"files read: {result.read_count}, unchanged: {result.unchanged_count}, "
        f"moved or copied: {result.copied_count}, gone: {result.removed_count}, failed: {failed_count}"
    )
    return failed_count


def _show_clusters(
    library: Library, cluster_ids: list[int] | None, report: Path | None, overwrite: bool, as_json: bool, as_csv: bool
) -> None:
    clusters = library.list_clusters(cluster_ids)
    if report:
        library.write_report(report, cluster_ids, overwrite=overwrite)
    if as_json:
        output.print_json([_to_json_value(cluster) for cluster in clusters])
    elif as_csv:
        output.print_csv(_CSV_COLUMNS, _iter_face_rows(clusters))
    elif cluster_ids:
        rows = (
            [*row[:3], _shorten_path(row[3]), "{2}×{3} at {0},{1}".format(*row[4:]), row[8]]
            for row in _iter_face_rows(clusters)
        )
        output.print_table([*_CSV_COLUMNS[:4], "box", "note"], rows)
    else:
        listed = [cluster for cluster in clusters if len(cluster.faces) > 1 or cluster.person is not None]
        output.print_table(
            ["cluster", "faces", "person", "example"],
            ([item.id, len(item.faces), item.person, _shorten_path(item.faces[0].paths[0])] for item in listed),
        )
        output.print_note(
            f"clusters in {_shorten_path(str(library.path))}: {len(clusters)}, "
            f"of which {len(clusters) - len(listed)} have one face and are not listed"
        )


def _shorten_path(path: str) -> Path:
    return Path(path).relative_to(Path.cwd()) if Path(path).is_relative_to(Path.cwd()) else Path(path)


def _to_xywh(bbox: Sequence[int]) -> list[int]:
    left, top, right, bottom = bbox
    return [left, top, right - left, bottom - top]


def _to_json_value(cluster: LibraryCluster) -> dict[str, Any]:
    face_values = [
        {"face": face.id, "files": face.paths, "box": _to_xywh(face.bbox), "quality_failure": face.quality_failure}
        for face in cluster.faces
    ]
    return {"cluster": cluster.id, "person": cluster.person, "faces": face_values}


def _iter_face_rows(clusters: Sequence[LibraryCluster]) -> Iterator[list[Any]]:
    for cluster in clusters:
        for face in cluster.faces:
            for path in face.paths:
                yield [cluster.id, cluster.person, face.id, path, *_to_xywh(face.bbox), face.quality_failure]
