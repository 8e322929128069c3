"""`facewarp identify`."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import FacewarpError, FileError, GalleryError, InputError, VideoError
from . import common, faces, options, output

if TYPE_CHECKING:
    from ..gallery import Gallery, Match, Track

type Row = dict[str, Any]

_STATUS_LABELS = {
    "unknown": "unknown",
    "ambiguous": "too close to call",
    "poor": "too poor to judge",
    "no-face": "no face",
}
_VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv", ".mxf"),
    *(
        ".ts",
        ".mts",
        ".m2ts",
        ".mpg",
        ".mpeg",
        ".m2v",
        ".vob",
        ".dv",
        ".ivf",
        ".y4m",
        ".h264",
        ".264",
        ".h265",
        ".hevc",
    ),
}
_PHOTO_TABLE_COLUMNS = "file", "answer", "score", "box", "note"
_VIDEO_TABLE_COLUMNS = "file", "start", "end", "answer", "score", "box", "note"


def identify(
    gallery_path: options.GalleryPath,
    sources: Annotated[
        list[Path], typer.Argument(metavar="PHOTOS...", help="Photos and directories to search, or video files.")
    ],
    top: Annotated[int | None, typer.Option(metavar="N", min=1, help="Also print the first N candidates.")] = None,
    false_accept_rate: options.FalseAcceptRate = 0.002,
    group_unknown: Annotated[
        bool, typer.Option("--group-unknown", help="Cluster the unknown faces, and print their group numbers.")
    ] = False,
    sort_into: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Copy the photos into a directory for each person.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Plot each decision: a directory, or a .png for one photo.")
    ] = None,
    annotate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For one video: write an .mp4 copy with boxes and names.")
    ] = None,
    sample_rate: Annotated[
        float | None, typer.Option(metavar="N", help="For videos: frames to examine each second. [default: 4]")
    ] = None,
    overwrite: options.Overwrite = False,
    embedder: options.Embedder = None,
    min_face_size: options.MinFaceSize = None,
    min_confidence: options.MinConfidence = None,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Identify each face in photos or each track in videos, or report it as unknown."""
    from .. import parallel
    from ..io import discovery

    common.validate_output_format(as_json, as_csv)
    search_options: dict[str, Any] = {"top": top or 2, "min_face_size": min_face_size, "min_confidence": min_confidence}
    video_paths = [path for path in sources if path.suffix.lower() in _VIDEO_SUFFIXES and not path.is_dir()]
    if video_paths == sources:
        if plot or sort_into or scheduler:
            raise InputError("--plot, --sort-into and --scheduler apply only to photos")
        search_options |= {} if sample_rate is None else {"sample_rate": sample_rate}
        with _open_gallery(gallery_path, embedder, false_accept_rate, jobs) as gallery:
            _identify_videos(gallery, video_paths, search_options, annotate, overwrite, top, as_json, as_csv)
    if annotate or sample_rate is not None:
        raise InputError("--annotate and --sample-rate require that every source is a video file")
    if video_paths:
        output.print_note(f"videos need a command of their own, without photos: {discovery.format_paths(video_paths)}")
    photos, skipped_files = discovery.require_photos(sources, skip=[path for path in (plot, sort_into) if path])
    output.print_skipped(file for file in skipped_files if file.path.absolute() != gallery_path.absolute())
    plot_paths = common.resolve_plot_paths(photos, plot, overwrite)
    paths = [photo.path for photo in photos]
    report = _Report(top, left_to_right=not (as_json or as_csv), keeps_unknown=group_unknown)
    with _open_gallery(gallery_path, embedder, false_accept_rate, jobs) as gallery:
        with parallel.use_cluster(scheduler):
            results = gallery.identify_each(
                [path.absolute() if scheduler else path for path in paths], **search_options
            )
            for index, result in enumerate(output.track_progress(results, "Identifying", len(paths))):
                matches = report.add_result(paths[index], result)
                if matches and plot_paths:
                    report.write_plot(matches, plot_paths[index], [paths[index], gallery_path], overwrite)
        people = gallery.people if sort_into else []
    if group_unknown:
        report.add_groups(false_accept_rate)
    _print_rows(report.rows, as_json, as_csv, _PHOTO_TABLE_COLUMNS)
    if sort_into:
        report.sort_photos(sort_into, map(str, people))
    statuses = [row["status"] for row in report.rows]
    error_count = statuses.count("error")
    output.exit_with_status(
        done=len(paths) - error_count,
        failed=error_count + report.write_error_count,
        negative=set(statuses) != {"match"},
    )


@contextlib.contextmanager
def _open_gallery(path: Path, embedder: str | None, false_accept_rate: float, jobs: int | None) -> Iterator[Gallery]:
    with common.open_gallery(path, embedder, false_accept_rate=false_accept_rate, n_jobs=jobs) as gallery:
        if not len(gallery):
            raise InputError(f"{path}: the gallery is empty; enroll someone first")
        gallery.load()  # A stale cache is rebuilt here, and not on a cluster.
        yield gallery


def _identify_videos(
    gallery: Gallery,
    paths: list[Path],
    search_options: dict[str, Any],
    annotate: Path | None,
    overwrite: bool,
    top: int | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Print a row for each track, and one for each error or video without a face. Then exit."""
    from ..gallery import VideoTracks
    from ..gallery.video import assign_groups, validate_annotation_path

    if annotate:
        if len(paths) > 1:
            raise InputError(f"--annotate takes one video, got {len(paths)}")
        validate_annotation_path(annotate, paths[0], overwrite)
    results = []
    for path in paths:
        try:
            results.append(gallery.identify_video(path, **search_options))
        except GalleryError:
            raise
        except (VideoError, FileError) as error:
            output.print_error(error)
            results.append(VideoTracks(error=VideoError(error)))
    # The groups span all the videos.
    grouped = iter(assign_groups([track for tracks in results for track in tracks], gallery.false_accept_rate))
    rows = []
    for path, tracks in zip(paths, results, strict=True):
        rows += [_make_track_row(path, next(grouped), top) for _ in tracks]
        if tracks.error:
            rows.append(_make_track_row(path, None, top) | {"status": "error", "reason": str(tracks.error)})
        elif not tracks:
            rows.append(_make_track_row(path, None, top))
    _print_rows(rows, as_json, as_csv, _VIDEO_TABLE_COLUMNS)
    if annotate and results[0].path:
        results[0].save_annotated(annotate, overwrite=overwrite)
    statuses = [row["status"] for row in rows]
    output.exit_with_status(
        done=sum(tracks.path is not None for tracks in results),
        failed=statuses.count("error"),
        negative=set(statuses) != {"match"},
    )


class _Report:
    """The output rows, one for each face. Matches are large, so they are kept only for `add_groups`."""

    def __init__(self, top: int | None, *, left_to_right: bool, keeps_unknown: bool) -> None:
        self.rows: list[Row] = []
        self.write_error_count = 0
        self._top = top
        self._left_to_right = left_to_right
        self._keeps_unknown = keeps_unknown
        self._unknown_matches: list[Match] = []

    def add_result(self, path: Path, result: list[Match] | FacewarpError) -> list[Match]:
        """Add a photo's rows, and return its matches in their order."""
        if isinstance(result, FacewarpError):
            output.print_error(result)
            error_fields = {"status": "error", "reason": output.format_error(result)}
            self.rows.append(_make_row(path, None, self._top) | error_fields)
            return []
        if self._left_to_right:
            result.sort(key=lambda match: faces.get_horizontal_position(match.face))
        self.rows += [_make_row(path, match, self._top) for match in result] or [_make_row(path, None, self._top)]
        if self._keeps_unknown:
            self._unknown_matches += [match for match in result if match.status == "unknown"]
        return result

    def write_plot(self, matches: list[Match], path: Path, source_paths: Sequence[Path], overwrite: bool) -> None:
        from ..recognition.plotting import plot_explanations

        try:
            figure = plot_explanations([match.build_plot_row() for match in matches])
            common.write_plot(path, figure, source_paths, overwrite)
        except FacewarpError as error:
            self._record_write_error(error)

    def add_groups(self, false_accept_rate: float) -> None:
        from ..gallery import group_unknown

        groups = iter(group_unknown(self._unknown_matches, false_accept_rate))
        for row in self.rows:
            row["group"] = next(groups) if row["status"] == "unknown" else None

    def sort_photos(self, output_directory: Path, people: Iterable[str]) -> None:
        from .sorting import LabeledPhoto, sort_photos

        photos = [
            LabeledPhoto(row["file"], str(row["person"]) if row["status"] == "match" else None, row.get("group"))
            for row in self.rows
            if row["status"] != "error"
        ]
        for error in sort_photos(output_directory, photos, people):
            self._record_write_error(error)

    def _record_write_error(self, error: FacewarpError) -> None:
        output.print_error(error)
        self.write_error_count += 1


def _make_row(path: Path, match: Match | None, top: int | None) -> Row:
    row: Row = dict.fromkeys(("file", "status", "person", "name", "score", "source", "box", "reason"))
    row |= {"file": path, "status": "no-face", "reason": "no face was found", "metadata": {}}
    if match is not None:
        row |= {name: getattr(match, name) for name in ("status", "person", "name", "source", "reason", "metadata")}
        row |= {"score": round(match.score, 3), "box": faces.get_box(match.face)}
    if top:
        candidates = () if match is None else match.candidates
        row["candidates"] = [candidate.to_dict() | {"score": round(candidate.score, 3)} for candidate in candidates]
    return row


def _make_track_row(path: Path, track: Track | None, top: int | None) -> Row:
    row: Row = {"file": path, "start_seconds": None, "end_seconds": None, "group": None}
    if track is None:
        return row | _make_row(path, None, top)
    row |= {"start_seconds": round(track.start_seconds, 3), "end_seconds": round(track.end_seconds, 3)}
    return row | _make_row(path, track.match, top) | {"group": track.group, "box": faces.convert_bbox(track.bbox)}


def _print_rows(rows: list[Row], as_json: bool, as_csv: bool, table_columns: Sequence[str]) -> None:
    if as_json:
        output.print_json(rows)
    elif as_csv:
        flat_rows = [dict(_flatten_row(row)) for row in rows]
        columns = max((list(row) for row in flat_rows), key=len)
        output.print_csv(columns, ([row.get(column) for column in columns] for row in flat_rows))
    elif table_rows := [_format_table_row(row) for row in rows if row["status"] != "error"]:
        output.print_table(table_columns, table_rows)


def _flatten_row(row: Row) -> Iterator[tuple[str, Any]]:
    for column, value in row.items():
        if column == "box":
            yield from zip(faces.BOX_COLUMNS, value or [None] * 4, strict=True)
        elif column not in ("candidates", "metadata"):
            yield column, value
    for rank, candidate in enumerate(row.get("candidates", ()), 1):
        yield from ((f"{column}_{rank}", candidate[column]) for column in ("person", "score"))


def _format_table_row(row: Row) -> list[object]:
    label = f"{row['name']} ({row['person']})" if row["name"] else row["person"]
    notes = [] if row["status"] in ("unknown", "no-face") else [row["reason"]]
    notes += [f"group {row['group']}"] if row.get("group") else []
    notes += [f"{candidate['person']} {candidate['score']:.1f}" for candidate in row.get("candidates", ())]
    return [
        row["file"],
        *(_format_timestamp(row[column]) for column in ("start_seconds", "end_seconds") if column in row),
        label if row["status"] == "match" else _STATUS_LABELS[row["status"]],
        None if row["score"] is None else f"{row['score']:.1f}",
        row["box"] and "{2}×{3} at {0},{1}".format(*row["box"]),
        "; ".join(notes),
    ]


def _format_timestamp(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    minutes, centiseconds = divmod(round(100 * seconds), 6000)
    return f"{minutes // 60}:{minutes % 60:02}:{centiseconds / 100:05.2f}"
