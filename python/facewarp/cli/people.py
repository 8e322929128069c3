"""`facewarp list`, `remove`, `rename`, `merge` and `metadata`."""

import re
from collections import Counter
from typing import Annotated

import typer

from ..errors import InputError
from . import common, options, output

Person = Annotated[str, typer.Argument(metavar="PERSON")]

_INTEGER_PATTERN = re.compile("0|-?[1-9][0-9]{0,99}")


def list_people(
    gallery_path: options.GalleryPath,
    by_photo: Annotated[bool, typer.Option("--photos", help="Print a row for each photo, with its id.")] = False,
    as_json: options.Json = False,
    as_csv: options.Csv = False,
) -> None:
    """List the enrolled people."""
    from ..gallery.person import get_sort_key

    common.validate_output_format(as_json, as_csv)
    with common.open_gallery(gallery_path) as gallery:
        photos = sorted(gallery.photos(), key=lambda photo: get_sort_key(photo.person))
    rows: list[list[object]]
    if by_photo:
        columns = ["person", "name", "photo", "source"]
        rows = [[photo.person, photo.name, photo.id, photo.source] for photo in photos]
    else:
        columns = ["person", "name", "photos"]
        rows = [[*person, count] for person, count in Counter((photo.person, photo.name) for photo in photos).items()]
    if as_json:
        output.print_json([dict(zip(columns, row, strict=True)) for row in rows])
    elif as_csv:
        output.print_csv(columns, rows)
    elif any(photo.name for photo in photos):
        output.print_table(columns, rows)
    else:
        output.print_table([columns[0], *columns[2:]], ([row[0], *row[2:]] for row in rows))


def remove(
    gallery_path: options.GalleryPath,
    people: Annotated[list[str] | None, typer.Argument(metavar="PEOPLE...")] = None,
    photo: Annotated[
        int | None, typer.Option(metavar="N", help="Erase only this photo; `list --photos` shows the ids.")
    ] = None,
) -> None:
    """Erase people, or one photo, from a gallery."""
    if bool(people) == (photo is not None):
        raise InputError("give the people to remove, or --photo, but not both")
    with common.open_gallery(gallery_path) as gallery:
        if people:
            gallery.remove(*people)
        elif photo is not None:
            gallery.remove_photo(photo)
    output.print_line(f"removed {', '.join(people) if people else f'photo {photo}'}")


def rename(
    gallery_path: options.GalleryPath,
    person: Person,
    new: Annotated[str, typer.Argument(metavar="NEW")],
    keep_id: Annotated[bool, typer.Option("--keep-id", help="Change the display name, and keep the id.")] = False,
) -> None:
    """Change a person's id or display name."""
    with common.open_gallery(gallery_path) as gallery:
        if keep_id:
            gallery.set_name(person, new)
        else:
            is_integer = isinstance(common.resolve_person_id(gallery, person), int) and _INTEGER_PATTERN.fullmatch(new)
            gallery.rename(person, int(new) if is_integer else new)
    output.print_line(f"{person} is now called {new}" if keep_id else f"renamed {person} to {new}")


def merge(
    gallery_path: options.GalleryPath, person: Person, into: Annotated[str, typer.Argument(metavar="INTO")]
) -> None:
    """Move all of one person's photos and metadata to another."""
    with common.open_gallery(gallery_path) as gallery:
        gallery.merge(person, into)
    output.print_line(f"merged {person} into {into}")


def metadata(
    gallery_path: options.GalleryPath,
    person: Person,
    metadata_json: Annotated[
        str | None, typer.Option("--set", metavar="JSON", help="Replace all of it with this JSON object.")
    ] = None,
) -> None:
    """Print a person's metadata as JSON, or replace it."""
    from ..gallery.person import decode_metadata

    with common.open_gallery(gallery_path) as gallery:
        if metadata_json is not None:
            gallery.set_metadata(person, decode_metadata(metadata_json))
        output.print_json(gallery.metadata(person))
