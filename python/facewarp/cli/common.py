"""Helpers that several commands share: option validation, galleries, face detection and plots."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import FacewarpError, InputError, NoFaceError
from . import output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ..gallery import Gallery
    from ..gallery.person import PersonId
    from ..io.discovery import PhotoFile
    from ..localization import Face

_matplotlib_lock = threading.Lock()  # Matplotlib is not thread-safe

_PLOT_FORMATS = ("png", "jpg", "jpeg", "svg", "pdf")


def validate_report_path(report: Path | None) -> None:
    """Raise `InputError` unless `report` is None or an HTML file's name."""
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{report}: a report's name must end in .html")


def create_locator(
    pipeline: Any, appearance: Path | None, every_face: bool = False, **options: Any
) -> Callable[..., Any]:
    """Return `locate` or `locate_all` with these options bound. Raises `InputError` now if one is invalid."""
    import cv2
    import numpy as np

    from .. import localization

    cv2.setNumThreads(1)  # photos run in parallel, and --jobs sets how many
    model = None if appearance is None else localization.AppearanceModel.load(appearance)
    localization.locate_all(np.zeros((8, 8), np.uint8), pipeline=pipeline, **options)
    find: Any = localization.locate_all if every_face else localization.locate
    return functools.partial(find, pipeline=pipeline, appearance=model, **options)


def locate_photos(
    photos: Sequence[PhotoFile], find: Callable[..., Any], plots: Sequence[Path], overwrite: bool, jobs: int | None
) -> Iterator[list[dict[str, Any]] | str]:
    """Yield each photo's faces as dicts, or its error message, and write its plot if `plots` is not empty."""
    from .. import parallel
    from ..io import atomic

    paths = [photo.path.absolute() for photo in photos]
    results = parallel.map_items(_locate_photo, paths, shared=(find, bool(plots)), n_jobs=jobs)
    for index, result in enumerate(output.track_progress(results, "locating", len(paths))):
        try:
            if isinstance(result, FacewarpError):
                raise result
            faces, plot_png = result
            if plot_png:
                atomic.write_file(plots[index], plot_png, overwrite=overwrite, sources=[paths[index]], checksum=True)
        except FacewarpError as error:
            yield output.format_error(error).replace(str(paths[index]), str(photos[index].path), 1)
        else:
            yield faces


def _locate_photo(shared: tuple[Callable[..., Any], bool], path: Path) -> tuple[list[dict[str, Any]], bytes | None]:
    from ..io import images, plotting
    from ..localization.api import raise_no_face
    from ..localization.face import to_viewed_dict

    find, should_plot = shared
    image = images.read_image(path)
    try:
        result = find(image)
    except NoFaceError:
        result = []
    faces: list[Face] = result if isinstance(result, list) else [result]
    records = [to_viewed_dict(face, image.shape) for face in faces] or raise_no_face(path)
    if not should_plot:
        return records, None
    with _matplotlib_lock:
        return records, plotting.render_png(faces[0].plot(image))


def open_gallery(path: Path, embedder: str | None = None, create: bool = False, **options: Any) -> Gallery:
    """Open a gallery for a command. `embedder`, which may be "none", applies to this run only."""
    import cv2

    from ..gallery import Gallery

    cv2.setNumThreads(1)  # photos run in parallel, and --jobs sets how many
    chosen: Any = False if embedder and embedder.lower() == "none" else embedder
    return Gallery(
        path,
        chosen,
        remember=False,
        progress=output.track_progress,
        warn=output.print_note,
        create=create,
        preload=False,
        **options,
    )


def resolve_person_id(gallery: Gallery, typed: PersonId) -> PersonId:
    """Return the stored form of an id. A command line has only text, so "7" also means the integer id 7."""
    return gallery.photos(typed)[0].person if str(typed).strip().lstrip("-").isdecimal() and typed in gallery else typed


def validate_output_format(as_json: bool, as_csv: bool) -> None:
    """Raise `InputError` if both formats are requested."""
    if as_json and as_csv:
        raise InputError("choose --json or --csv, not both")


def validate_plot_path(plot: Path | None, sources: Sequence[Path], overwrite: bool) -> None:
    """Raise a `FacewarpError` before the work starts if `plot` could not be written."""
    from ..io import atomic

    if plot:
        if plot.suffix[1:].lower() not in _PLOT_FORMATS:
            raise InputError(f"{plot}: a plot's name must end in .{', .'.join(_PLOT_FORMATS)}")
        atomic.validate_outputs_are_not_inputs(sources, [plot])
        atomic.validate_output_path(plot, overwrite)


def write_plot(plot: Path, figure: Figure, sources: Sequence[Path], overwrite: bool) -> None:
    """Write `figure` in the format of `plot`'s extension, no more readable than `sources`."""
    from ..io import atomic, plotting

    atomic.write_file(
        plot,
        plotting.render_figure(figure, plot.suffix[1:].lower()),
        overwrite=overwrite,
        sources=sources,
        checksum=True,
    )


def resolve_plot_paths(photos: Sequence[PhotoFile], plot: Path | None, overwrite: bool) -> list[Path]:
    """Return each photo's plot path, or [] if `plot` is None. Raises as `validate_plot_path` does."""
    if plot is None:
        return []
    from ..cards.naming import make_output_names
    from ..io import atomic

    if is_single_file_output(plot, photos, [".png"]):
        paths = [plot]
    else:
        paths = [plot / name for name in make_output_names(photos, ".plot.png")]
    atomic.validate_outputs_are_not_inputs((photo.path for photo in photos), paths)
    for path in paths:
        atomic.validate_output_path(path, overwrite)
    return paths


def is_single_file_output(path: Path, photos: Sequence[PhotoFile], suffixes: Sequence[str]) -> bool:
    """Return whether `path` names one image and not a directory. Raises `InputError` if it can be neither."""
    suffix = path.suffix.lower()
    if path.is_dir() or suffix not in (*suffixes, ".jpg", ".jpeg", ".gif", ".webp", ".heic", ".pdf", ".svg"):
        return False
    if suffix not in suffixes:
        raise InputError(f"{path}: give a directory, or a file that ends in {', '.join(suffixes)}")
    if len(photos) != 1:
        raise InputError(f"{path}: one file can't hold {len(photos)} images; give a directory")
    return True
