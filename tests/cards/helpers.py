"""Helpers for the tests of a cards directory, which run in a directory with `up/`, `out/` and `roster.csv`."""

import csv
from pathlib import Path

import cv2
import pytest

from facewarp.cards import CHECKS, card_format, make_cards
from facewarp.cards.batch.store import open_store
from facewarp.cards.review import ReviewSession
from facewarp.cli import main
from facewarp.io import atomic, discovery
from facewarp.io.images import encode_image

# The portrait shows a cap and a flag, so only a few checks are on.
IGNORED_CHECKS = sorted(CHECKS.keys() - {"two faces", "blurred", "tilted"})
LENIENT_FORMAT = card_format("35x45", ignore=IGNORED_CHECKS)
ADA_UPLOAD = "WhatsApp Image 1013.jpg"


def write_upload(path, image, quality=90):
    atomic.write_file(path, encode_image(image, "JPEG", quality=quality), overwrite=True)


def blur_image(image, sigma=3):
    """The default sigma gives "review", and 6 gives "reject"."""
    return cv2.GaussianBlur(image, (0, 0), sigma)


def read_files(directory):
    """Return the content of the files that are not hidden, by relative path."""
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in discovery.walk_files(Path(directory))}


def list_cards(directory="out"):
    return [name for name in read_files(directory) if not name.endswith((".csv", ".html"))]


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def edit_row(table, file, target=None, separator=",", **cells):
    """Change cells in one upload's row, and save the table as a spreadsheet would."""
    rows = [row | cells if row["file"].endswith(file) else row for row in read_rows(table)]
    with Path(target or table).open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)


def run_cli(*arguments):
    with pytest.raises(SystemExit) as system_exit:
        main(list(map(str, arguments)))
    return system_exit.value.code


def run_with_roster(sources="up", format=LENIENT_FORMAT, **options):
    return make_cards(sources, "out", format, **{"roster": "roster.csv"} | options)


def get_faults(report):
    return {entry.person: [reason.fault for reason in entry.reasons] for entry in report.entries if entry.person}


def read_follow_ups(column="reasons"):
    return {row["id"]: row[column] for row in read_rows("out/chase.csv")}


def find_item(session, name):
    (item,) = (item for item in session.list_items()[0] if item.record.upload.source == f"../up/{name}")
    return item


def decide_upload(name, status, **refusal):
    session = ReviewSession("out")
    item = find_item(session, name)
    session.decide({item.record.id: item.version}, status, **refusal)
    session.flush()


def assign_upload(name, person_id):
    session = ReviewSession("out")
    item = find_item(session, name)
    session.assign_owner(item.record.id, item.version, person_id)
    session.flush()


def read_stored_images(name):
    """Return the card and the two previews that the state database holds for an upload."""
    with open_store(Path("out")) as store:
        (record,) = (record for record in store.state.records.values() if record.upload.source == f"../up/{name}")
        return [store.read_image(digest) for digest in record.render.image_digests]
