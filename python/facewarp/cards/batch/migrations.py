"""The migrations of a state database. They read and write literal rows, so they do not depend on today's classes.

====== ======== ====================================================================================================
format release  tables
====== ======== ====================================================================================================
1      0.1.0    `photos` (one JSON array and two previews for each upload) and `written` (output names and digests)
2      0.2.0    `records` (JSON), `pictures`, `notes` and `written`
3      0.3.0    `info`, `uploads`, `staged_uploads` and `outputs` (JSON by JSON key), `images` and `revision`
====== ======== ====================================================================================================
"""

import functools
import json
import os
import re
import sqlite3
from pathlib import Path
from typing import Any

from ..._sqlite import Migration
from ...io.atomic import compute_digest
from ...io.discovery import read_bytes

type _Json = dict[str, Any]

_MAX_CARD_BYTES = 1 << 30
_V1_SCHEMA = """
CREATE TABLE IF NOT EXISTS written (name BLOB, fingerprint TEXT, PRIMARY KEY (name, fingerprint));
CREATE TABLE IF NOT EXISTS photos (source, name, fingerprint, entry, original, card)
"""
_V2_SCHEMA = (
    "CREATE TABLE records (source BLOB PRIMARY KEY, record TEXT)",
    "CREATE TABLE pictures (source BLOB PRIMARY KEY, photo_preview BLOB, card_preview BLOB, card BLOB)",
    "CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT)",
)
_V3_SCHEMA = (
    "CREATE TABLE info (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE uploads (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE staged_uploads (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE outputs (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE images (digest TEXT PRIMARY KEY, jpeg BLOB NOT NULL)",
    "CREATE TABLE revision (value TEXT)",
    "INSERT INTO revision VALUES (NULL)",
)
_V1_MEASUREMENTS = (
    *("eye_distance", "roll", "yaw", "padded", "second_face", "exposure", "highlights", "eye_whites", "too_dark"),
    *("too_bright", "uneven_light", "sharpness"),
)
_V2_REPORT_NAME = re.compile(r"(report|chase)( \(\d+\))?\.(csv|html)")
_V2_ERASED_PERSON = "an erased person"


def list_migrations(directory: Path) -> list[str | Migration]:
    """Return the migrations from an empty file to the current format, for `apply_migrations`."""
    return [_V1_SCHEMA, functools.partial(migrate_v1_to_v2, directory=directory), migrate_v2_to_v3]


def migrate_v1_to_v2(connection: sqlite3.Connection, directory: Path) -> None:
    """Split `photos` into `records` and `pictures`. Format 1 stored no cards, so they are read from `directory`."""
    for statement in _V2_SCHEMA:
        connection.execute(statement)
    written = _read_written_digests(connection)
    table_names = [name for name in written if name.endswith(".csv")]
    rows = connection.execute("SELECT source, name, fingerprint, entry, original, card FROM photos")
    for source, encoded_name, digest, entry, *previews in rows:
        reasons, points, rotation, size, measurements, is_corrected = json.loads(entry)
        eyes = points and [*points[0], *points[1], rotation]
        name = os.fsdecode(encoded_name)
        path = directory / name
        card = None
        if measurements and name in written and path.is_file() and compute_digest(path) in written[name]:
            card = read_bytes(path, _MAX_CARD_BYTES)
        card_digest = compute_digest(card) if card else ""
        status = min((reason[2] for reason in reasons), key=["reject", "review"].index, default="ok")
        record = {
            "source": os.fsdecode(source),
            "relative": name,
            "fingerprint": digest,
            "modified": 0,
            "listed": any(previews),
            "assessment": {
                "reasons": reasons,
                "size": size,
                "eyes": eyes if measurements else None,
                "mouth": None,
                "framing": None,
                "head_mm": None,
                "measures": dict(zip(_V1_MEASUREMENTS, measurements or (), strict=False)),
            },
            "card_digest": card_digest,
            "name": name,
            "files": {name: card_digest} if measurements and os.path.lexists(path) else {},
            "typed_eyes": eyes if is_corrected else None,
            # A format 1 report does not say which status it was written with. The last one had the state database's.
            "rows_read": {
                table: {"written": "", "status": status if table == table_names[-1] else ""} for table in table_names
            },
            **dict.fromkeys(("failure", "people", "decision", "placed_eyes", "placed_framing")),
            **dict.fromkeys(("settings", "decided_for", "framing_for"), ""),
            **dict.fromkeys(("card_size", "last_people", "doubts", "sharers", "lookalikes", "accepted_doubts"), ()),
            "is_outdated": False,
            "edits": 0,
        }
        connection.execute("INSERT INTO records VALUES (?, ?)", [source, json.dumps(record)])
        connection.execute("INSERT INTO pictures VALUES (?, ?, ?, ?)", [source, *previews, card])
    connection.execute("DROP TABLE photos")


def migrate_v2_to_v3(connection: sqlite3.Connection) -> None:
    """Split each record into its parts, key the images by digest, and merge `written` with the records' files."""

    def insert_row(table: str, key: str | int, value: _Json) -> None:
        connection.execute(f"INSERT INTO {table} VALUES (?, ?)", [json.dumps(key), json.dumps(value)])

    for statement in _V3_SCHEMA:
        connection.execute(statement)
    notes = {name: json.loads(value) for name, value in connection.execute("SELECT name, value FROM notes")}
    rows = connection.execute("SELECT source, record FROM records ORDER BY source").fetchall()
    info = {
        "options": notes.get("options"),
        "roster": notes.get("roster"),
        "roster_path": notes.get("roster file"),
        # Format 2 cleared "checks faces" on a run without a gallery, but kept that gallery's findings.
        "checks_identity": bool(notes.get("checks faces"))
        or any((record := json.loads(text))["doubts"] or record["lookalikes"] for _, text in rows),
        "incomplete_run": bool(notes.get("unfinished")),
    }
    insert_row("info", "directory", info)
    names = {person_id: name for person_id, name, _ in notes.get("roster") or ()}
    written = _read_written_digests(connection)
    outputs: dict[str, _Json] = {
        name: {"kind": "report", "digests": digests}
        for name, digests in written.items()
        if _V2_REPORT_NAME.fullmatch(name)
    }
    for record_id, (source, text) in enumerate(rows):
        record = json.loads(text)
        insert_row("uploads", record_id, _convert_v2_record(record_id, record, _move_images(connection, source), names))
        for name, card_digest in record["files"].items():
            kind = "sheet" if name != record["name"] and name.startswith("sheets/") else "card"
            if record["people"] is not None and name.startswith("withdrawn/"):
                kind = "withdrawn"
            if card_digest or name not in outputs:
                digests = written.get(name, [])
                outputs[name] = {"kind": kind, "record": record_id, "content": card_digest, "digests": digests}
    for name, output in outputs.items():
        insert_row("outputs", name, output)
    for table in "records", "pictures", "notes", "written":
        connection.execute(f"DROP TABLE {table}")


def _read_written_digests(connection: sqlite3.Connection) -> dict[str, list[str]]:
    """Return the digests of each output name. The most recently written name is last."""
    rows = connection.execute("SELECT name, group_concat(fingerprint) FROM written GROUP BY name ORDER BY max(rowid)")
    return {os.fsdecode(name): digests.split(",") for name, digests in rows}


def _move_images(connection: sqlite3.Connection, source: bytes) -> _Json:
    """Move one row of `pictures` to `images`. Deleting it first frees its pages, so the file does not double."""
    row = connection.execute("SELECT photo_preview, card_preview, card FROM pictures WHERE source = ?", [source])
    images = {
        name: jpeg
        for name, jpeg in zip(("photo_preview", "card_preview", "card"), row.fetchone() or (), strict=False)
        if jpeg
    }
    connection.execute("DELETE FROM pictures WHERE source = ?", [source])
    digests = {name: compute_digest(jpeg) for name, jpeg in images.items()}
    connection.executemany("INSERT OR IGNORE INTO images VALUES (?, ?)", [(digests[n], images[n]) for n in images])
    return digests


def _convert_v2_record(record_id: int, record: _Json, image_digests: _Json, names: dict[str, str]) -> _Json:
    assessment = record["assessment"]
    last_id = record["last_people"][0] if len(record["last_people"]) == 1 else ""
    return {
        "id": record_id,
        "upload": {
            "source": record["source"],
            "relative_path": record["relative"],
            "digest": record["fingerprint"],
            "modified_time": record["modified"],
            "in_last_run": record["listed"],
        },
        "render": {
            **image_digests,
            **{name: assessment[name] for name in ("reasons", "eyes", "mouth", "framing", "head_mm")},
            "card_size": record["card_size"] or None,
            "image_size": assessment["size"],
            "measurements": assessment["measures"],
        },
        "failure": record["failure"],
        "ownership": {"ids": record["people"] or [], "last_ids": record["last_people"], "name": names.get(last_id, "")},
        "identity": {
            "id": last_id,
            "eyes": assessment["eyes"],
            "reasons": record["doubts"],
            "duplicate_face_ids": sorted(set(record["lookalikes"])),
        },
        "duplicates_erased": _V2_ERASED_PERSON in record["sharers"],
        "decision": record["decision"]
        and {
            "verdict": record["decision"],
            "id": record["decided_for"],
            "name": names.get(record["decided_for"], ""),
            "eyes": assessment["eyes"],
            "accepted_faults": record["accepted_doubts"],
        },
        "adjustments": {
            "typed_eyes": record["typed_eyes"],
            "placed_eyes": record["placed_eyes"],
            "framing": record["placed_framing"],
            "framing_proportions": record["framing_for"],
        },
        "edit_count": record["edits"],
        "report_rows": {
            table: {
                "written": row["written"],
                "verdict": row["status"] or None,
                "eyes": row.get("eyes") and [*map(float, row["eyes"][:4]), int(float(row["eyes"][4]))],
            }
            for table, row in record["rows_read"].items()
        },
        "card_name": record["name"] if record["people"] is None else "",
    }
