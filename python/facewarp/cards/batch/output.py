"""Making the cards and sheets in a directory agree with the stored state.

An output is registered in the state database before it is written, and unregistered after it is removed. So whenever a
command is killed, the database lists every file, and the next call of `sync_outputs` converges to the same result.
"""

import contextlib
import copy
import functools
import os
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath, PurePosixPath

from ...errors import FileError, InputError, translate_os_errors
from ...io import atomic, discovery
from ...io.images import read_rgb
from ..naming import make_name_key, make_output_names
from ..sheets import LabeledCard, encode_combined_sheet, encode_sheet
from .assessment import Assessments, assess_records
from .state import DirectoryState, OutputFile, UploadRecord
from .store import STORE_NAME, StateStore

SHEETS_DIRECTORY = "sheets"
WITHDRAWN_DIRECTORY = "withdrawn"
COMBINED_SHEET_NAME = "cards.pdf"

_WRITER_COUNT = 4  # each write waits for fsync, and the waits overlap
_SHARING_BITS = 0o066
_CARD_KINDS = ("card", "sheet")

type _Plan = dict[str, OutputFile]
"""The files that should exist, by name, without their `file_digests`."""


@functools.cache  # every reconciliation needs every name, and sanitizing is slow
def get_card_name(person_id: str) -> str:
    """Return the file name of a person's card in a directory with a roster."""
    return f"{discovery.sanitize_name(person_id)}.jpg"


def validate_card_names(person_ids: Iterable[str]) -> None:
    """Raise `InputError` if two ids would share a card's file on some file system."""
    ids_by_key: dict[str, str] = {}
    for person_id in person_ids:
        name = get_card_name(person_id)
        if (other_id := ids_by_key.setdefault(make_name_key(name), person_id)) != person_id:
            raise InputError(f"the ids {other_id} and {person_id} would share the file {name}; change one")


def index_card_files(state: DirectoryState) -> dict[int | None, str]:
    """Return the name of each card that is in the directory, by record id."""
    return {output.record_id: name for name, output in state.outputs.items() if output.kind == "card"}


def is_unchanged(store: StateStore, name: str) -> bool:
    """Return whether the file `name` exists with content that facewarp wrote."""
    output = store.state.outputs.get(name)
    path = store.directory / name
    if not (output and output.file_digests and _is_inside(name) and path.is_file(follow_symlinks=False)):
        return False
    return atomic.compute_digest(path) in output.file_digests


def is_writable(store: StateStore, name: str) -> bool:
    """Return whether writing the file `name` would destroy nothing of the user's."""
    return _is_inside(name) and (not os.path.lexists(store.directory / name) or is_unchanged(store, name))


def register_output(store: StateStore, name: str, output: OutputFile, data: bytes) -> None:
    """Record that `data` is about to be written to `name`. Commit before the file appears."""
    previous_digests = store.state.outputs.get(name, output).file_digests
    digests = tuple(dict.fromkeys([*previous_digests, atomic.compute_digest(data)]))
    store.state.outputs[name] = copy.replace(output, content_key="", file_digests=digests)


def remove_empty_parents(directory: Path, name: str) -> None:
    """Remove the subdirectories above `name` that are empty, as their names may identify a person."""
    for parent in PurePosixPath(name).parents[:-1] if _is_inside(name) else ():
        with contextlib.suppress(OSError):
            (directory / parent).rmdir()


def get_permission_source(store: StateStore, record: UploadRecord) -> Path:
    """Return the file whose permissions limit a record's outputs: its upload, or else the state database."""
    path = store.get_upload_path(record)
    return path if path.exists() else store.directory / STORE_NAME


def list_permission_sources(store: StateStore, records: Iterable[UploadRecord]) -> list[Path]:
    """Return the files whose permissions limit an output that shows `records` and the roster."""
    paths = [get_permission_source(store, record) for record in records if record.upload.digest]
    if roster_path := store.state.info.roster_path:
        paths.append(Path(roster_path))
    return list({_get_permission_key(path): path for path in paths}.values())


def forget_missing_outputs(store: StateStore) -> None:
    """Unregister the files that no longer exist, so that `sync_outputs` writes them again.

    If the user has deleted both an upload and its card, the state database's images of that upload are deleted too.
    """
    state = store.state
    missing = {
        name: output
        for name, output in state.outputs.items()
        if output.kind != "report" and not os.path.lexists(store.directory / name)
    }
    plan = _plan_outputs(state, assess_records(state)) if missing else {}
    for name, output in missing.items():
        if output.kind == "card" and _is_current(output, plan.get(name)):
            record = state.records[output.record_id]  # type: ignore[index]
            if not os.path.lexists(store.get_upload_path(record)):
                record.discard_images()
                record.upload = copy.replace(record.upload, is_in_last_run=False)
                record.set_owners((), {})
        del state.outputs[name]
        remove_empty_parents(store.directory, name)


def sync_outputs(store: StateStore) -> tuple[Assessments, list[Path]]:
    """Commit the state, and write and remove cards and sheets to match it.

    Returns
    -------
    statuses : dict of int to CardStatus
    withdrawn_paths : list of Path
        The new paths of retouched files that may no longer be printed.

    Raises
    ------
    FileError
        If a file cannot be written or removed. Every other removal has then been made.
    """
    state = store.state
    if state.info.roster is None and not state.info.has_incomplete_run:
        _assign_card_names(store)
    assessments = assess_records(state)
    plan = _plan_outputs(state, assessments)
    withdrawn_paths = _remove_stale_outputs(store, plan)
    plan.pop(COMBINED_SHEET_NAME, None)  # `write_combined_sheet` writes it

    conflicts = {}
    for name, planned in list(plan.items()):
        if _is_current(state.outputs.get(name), planned):
            del plan[name]
        elif not is_writable(store, name):
            conflicts[plan.pop(name).record_id] = name
    for record in state.records.values():
        if record.conflicting_name != conflicts.get(record.id, ""):
            record.conflicting_name = conflicts.get(record.id, "")
            assessments = {}
    _write_outputs(store, plan)
    store.commit()
    return assessments or assess_records(state), withdrawn_paths


def write_combined_sheet(store: StateStore, assessments: Assessments) -> Path | None:
    """Write the PDF of all printable cards if it is out of date. Returns its path, or None if there is none."""
    state = store.state
    planned = _plan_outputs(state, assessments).get(COMBINED_SHEET_NAME)
    options = state.info.options
    if not (planned and options and options.combined_sheet_paper):
        return None
    path = store.directory / COMBINED_SHEET_NAME
    if _is_current(state.outputs.get(COMBINED_SHEET_NAME), planned):
        return path
    if not is_writable(store, COMBINED_SHEET_NAME):
        raise FileError(f"{path} is not as facewarp wrote it; move it away, and run again")
    entries = _list_combined_sheet_entries(state, assessments)
    cards = [LabeledCard(store.read_image(record.render.card_digest) or b"", lines) for record, lines in entries]
    data = encode_combined_sheet(cards, options.format.to_format(), options.combined_sheet_paper)
    register_output(store, COMBINED_SHEET_NAME, planned, data)
    store.commit()
    sources = list_permission_sources(store, (record for record, _ in entries))
    atomic.write_file(path, data, overwrite=True, sources=sources)
    _mark_written(state, {COMBINED_SHEET_NAME: planned})
    store.commit()
    return path


def restrict_permissions(store: StateStore, shared_paths: Iterable[Path]) -> None:
    """Remove from each output the permissions that its upload no longer has. No permission is ever added.

    `shared_paths` are the reports, which show every upload. A deleted upload sets no limit.
    """
    state = store.state
    upload_paths = {record.id: store.get_upload_path(record) for record in state.records.values()}
    upload_keys: dict[int | None, object] = {
        record_id: _get_permission_key(path) for record_id, path in upload_paths.items()
    }
    reported_paths = {
        upload_keys[key]: upload_paths[key] for key, record in state.records.items() if is_reported(record)
    }
    shared_sources = [*reported_paths.values(), *map(Path, filter(None, [state.info.roster_path]))]
    targets: list[tuple[Path, int | None]] = [(path, None) for path in shared_paths]
    targets += [
        (store.directory / name, output.record_id) for name, output in state.outputs.items() if _is_inside(name)
    ]
    targets += [(store.resolve_path(path), key) for key, record in state.records.items() for path in record.plot_paths]
    modes: dict[object, int] = {}
    for path, record_id in targets:
        # The file may be gone or another user's, and FAT and some network drives have no modes.
        with contextlib.suppress(OSError):
            mode = path.lstat().st_mode
            key = path.parts[:-1], upload_keys.get(record_id)
            if key not in modes:
                sources = [upload_paths[record_id]] if record_id in upload_paths else shared_sources
                modes[key] = atomic.compute_permitted_mode(path, sources)
            if stat.S_ISREG(mode) and mode & _SHARING_BITS & ~modes[key]:
                path.chmod(mode & modes[key])


def is_reported(record: UploadRecord) -> bool:
    """Return whether the reports list `record`: it was in the last run, or it still counts for the roster."""
    return record.upload.is_in_last_run or bool(record.ownership.person_ids)


def _get_permission_key(path: Path) -> object:
    """Files with equal keys impose the same limit, and computing it for each of them is slow."""
    try:
        status = path.lstat()
    except OSError:
        return path
    return path if stat.S_ISLNK(status.st_mode) else (path.parts[:-1], status.st_mode, status.st_gid)


def _is_inside(name: str) -> bool:
    path = PurePath(name)
    return not path.anchor and ".." not in path.parts


def _is_current(output: OutputFile | None, planned: OutputFile | None) -> bool:
    return bool(output and planned and output.content_key and output.content_key == planned.content_key)


def _assign_card_names(store: StateStore) -> None:
    """Without a roster, name each card after its upload. It keeps that name when other uploads come and go."""
    state = store.state

    def can_keep_name(record: UploadRecord) -> bool:
        output = state.outputs.get(record.card_name)
        if not record.upload.is_in_last_run:
            return output is not None
        if record.card_name.rpartition("/")[0] != record.upload.relative_path.rpartition("/")[0]:
            return False
        return bool(output and output.content_key == record.render.card_digest) or is_writable(store, record.card_name)

    taken_keys = set()
    unnamed_records = []
    for record in state.records.values():
        if record.card_name and can_keep_name(record) and (key := make_name_key(record.card_name)) not in taken_keys:
            taken_keys.add(key)
            continue
        record.card_name = ""
        if record.upload.is_in_last_run and record.render.card_digest:
            unnamed_records.append(record)
    names = make_output_names(
        [
            discovery.PhotoFile(Path(record.upload.source), Path(record.upload.relative_path))
            for record in unnamed_records
        ],
        ".jpg",
        lambda name: make_name_key(name) not in taken_keys and is_writable(store, name.as_posix()),
    )
    for record, name in zip(unnamed_records, names, strict=True):
        record.card_name = name.as_posix()


def _select_cards(state: DirectoryState, assessments: Assessments) -> dict[str, UploadRecord]:
    """Return the record behind each card file. A person's card is an approved one, or else the newest printable."""
    if state.info.roster is None:
        return {
            record.card_name: record
            for record in state.records.values()
            if record.card_name and record.render.card_digest and record.upload.is_in_last_run
        }
    printable = [record for record in state.records.values() if assessments[record.id].is_printable]
    printable.sort(key=lambda record: (assessments[record.id].is_decided, record.upload.modified_time, -record.id))
    return {get_card_name(record.owner_id): record for record in printable}


def _list_combined_sheet_entries(
    state: DirectoryState, assessments: Assessments
) -> list[tuple[UploadRecord, list[str]]]:
    """Return the printable cards with their label lines, in the roster's order or else by name."""
    cards = _select_cards(state, assessments)
    if state.info.roster is None:
        names = sorted(
            (name for name, record in cards.items() if assessments[record.id].is_printable), key=str.casefold
        )
        return [(cards[name], [name.removesuffix(".jpg")]) for name in names]
    by_owner = {record.owner_id: record for record in cards.values()}
    return [(by_owner[person.id], [person.id, person.name]) for person in state.info.roster if person.id in by_owner]


def _plan_outputs(state: DirectoryState, assessments: Assessments) -> _Plan:
    info = state.info
    plan = {}
    # Without a roster, the files of an upload that was not in the last run stay as they are.
    for name, output in state.outputs.items() if info.roster is None or info.has_incomplete_run else ():
        record = state.records.get(output.record_id)  # type: ignore[arg-type]
        if record and output.kind in _CARD_KINDS and (info.has_incomplete_run or not record.upload.is_in_last_run):
            plan[name] = output
    if info.has_incomplete_run:
        return plan
    sheet = info.options and info.options.sheet
    for name, record in _select_cards(state, assessments).items():
        plan[name] = OutputFile("card", record.id, record.render.card_digest)
        if sheet and assessments[record.id].is_printable:
            sheet_name = f"{SHEETS_DIRECTORY}/{name.removesuffix('.jpg')} {sheet.paper}{sheet.suffix}"
            plan[sheet_name] = OutputFile("sheet", record.id, record.render.card_digest)
    if info.options and (paper := info.options.combined_sheet_paper):
        entries = [
            (record.render.card_digest, lines) for record, lines in _list_combined_sheet_entries(state, assessments)
        ]
        if entries:
            content_key = atomic.compute_digest(ascii((paper, entries)).encode())
            plan[COMBINED_SHEET_NAME] = OutputFile("combined sheet", None, content_key)
    return plan


def _remove_stale_outputs(store: StateStore, plan: _Plan) -> list[Path]:
    """Remove the files that `plan` lacks or gives to another upload. Returns where retouched ones were moved."""
    state = store.state
    has_roster = state.info.roster is not None
    stale_names = []
    for name, output in list(state.outputs.items()):
        planned = plan.get(name)
        if output.kind in ("report", "withdrawn") or (output.kind == "retouched" and not has_roster):
            continue
        if planned is output:
            plan.pop(name)
        elif planned and _is_current(output, planned):
            if output.record_id != planned.record_id:  # a copy of the same upload
                state.outputs[name] = copy.replace(output, record_id=planned.record_id)
        elif not (planned and planned.kind in _CARD_KINDS and planned.record_id == output.record_id) or not is_writable(
            store, name
        ):
            stale_names.append(name)
    if not stale_names:
        return []

    store.commit()
    withdrawn_paths = []
    errors = []
    for name in stale_names:
        path = store.directory / name
        output = state.outputs[name]
        try:
            with translate_os_errors(path):
                if is_unchanged(store, name):
                    path.unlink()
                elif _is_inside(name) and os.path.lexists(path):
                    if not has_roster and output.kind != "combined sheet":
                        state.outputs[name] = OutputFile("retouched", output.record_id)
                        continue
                    withdrawn_paths.append(_withdraw_file(store, name))
        except FileError as error:
            errors.append(error)
            continue
        del state.outputs[name]
        remove_empty_parents(store.directory, name)
    if errors:
        raise errors[0]
    return withdrawn_paths


def _withdraw_file(store: StateStore, name: str) -> Path:
    """Move a retouched file to a subdirectory. It is the user's work, so it is never deleted."""
    candidates = discovery.iter_numbered_names(Path(WITHDRAWN_DIRECTORY, PurePosixPath(name).name))
    target = next(candidate for candidate in candidates if not os.path.lexists(store.directory / candidate))
    outputs = store.state.outputs
    outputs[target.as_posix()] = OutputFile("withdrawn", outputs[name].record_id)
    store.commit()
    (store.directory / WITHDRAWN_DIRECTORY).mkdir(exist_ok=True)
    return (store.directory / name).rename(store.directory / target)


def _write_outputs(store: StateStore, plan: _Plan) -> None:
    """Write temporary files, commit the state with their digests, and only then rename them."""
    if not plan:
        return
    state = store.state

    def iter_files() -> Iterator[tuple[str, bytes, Path]]:
        options = state.info.options
        for name, planned in plan.items():
            record = state.records[planned.record_id]  # type: ignore[index]
            if not (data := store.read_image(record.render.card_digest)):
                raise FileError(f"{store.directory / STORE_NAME}: the image of {name} is missing")
            if planned.kind == "sheet" and options and options.sheet:
                data = encode_sheet(read_rgb(data), options.format.to_format(), *options.sheet)
            register_output(store, name, planned, data)
            yield name, data, get_permission_source(store, record)

    def write_temporary_file(file: tuple[str, bytes, Path]) -> None:
        name, data, permission_source = file
        batch.write(store.directory / name, data, overwrite=True, sources=[permission_source])

    with atomic.WriteBatch() as batch, ThreadPoolExecutor(_WRITER_COUNT) as pool:
        list(pool.map(write_temporary_file, iter_files(), buffersize=8 * _WRITER_COUNT))
        store.commit()
    _mark_written(state, plan)


def _mark_written(state: DirectoryState, plan: _Plan) -> None:
    for name, planned in plan.items():
        state.outputs[name] = copy.replace(planned, file_digests=state.outputs[name].file_digests)
