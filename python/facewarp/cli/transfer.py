"""`facewarp export`, `import` and `restore`."""

from pathlib import Path
from typing import Annotated

import typer

from . import common, options, output
from .enroll import format_summary

People = Annotated[list[str] | None, typer.Argument(metavar="[PEOPLE]...", help="Only these. [default: everyone]")]


def export(
    gallery_path: options.GalleryPath,
    target: Annotated[
        Path, typer.Argument(metavar="TARGET", help="A directory, or a new gallery if the name ends in .facewarp.")
    ],
    people: People = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export or backup.")] = False,
) -> None:
    """Copy people to a directory, or back up a gallery. It may be in use meanwhile."""
    with common.open_gallery(gallery_path) as gallery:
        gallery.export(target, people or None, overwrite=overwrite)
    output.print_line(f"exported {', '.join(people) if people else 'everyone'} to {target}")


def import_people(
    gallery_path: options.GalleryPath,
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="Another gallery, or a directory.", exists=True)],
    people: People = None,
    same_people: options.SamePeople = False,
    embedder: options.Embedder = None,
    min_face_size: options.MinFaceSize = None,
    min_confidence: options.MinConfidence = None,
    as_json: options.Json = False,
    jobs: options.Jobs = None,
) -> None:
    """Add the people of another gallery or of a directory. The gallery is created if it doesn't exist."""
    with common.open_gallery(gallery_path, embedder, create=True, n_jobs=jobs) as gallery:
        imported = gallery.import_from(
            source, people or None, same_people=same_people, min_face_size=min_face_size, min_confidence=min_confidence
        )
        person_count = len(gallery)
    errors = [output.format_error(error) for error in imported.errors]
    for error in errors:
        output.print_error(error)
    added_count = len(imported.added)
    known_count = len(imported.known)
    if as_json:
        output.print_json({"added": added_count, "known": known_count, "errors": errors, "people": person_count})
    else:
        output.print_line(format_summary(added_count, known_count, len(errors), gallery_path, person_count))
    output.exit_with_status(done=added_count + known_count, failed=len(errors))


def restore(
    gallery_path: options.GalleryPath,
    backup: Annotated[Path, typer.Argument(metavar="BACKUP", help="A gallery file that `export` wrote.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the gallery if it exists.")] = False,
) -> None:
    """Restore a gallery from a backup. Unlike copying the file, this is safe after a crash and while it is in use."""
    from ..gallery import restore_gallery

    restore_gallery(gallery_path, backup, overwrite=overwrite)
    output.print_line(f"restored {gallery_path} from {backup}")
