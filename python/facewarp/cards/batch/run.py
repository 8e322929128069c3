"""Rendering many uploads into a cards directory, redoing only what has changed.

A run works on a copy of the state, and commits only its renders, as a cache. The copy replaces the stored state in one
transaction at the end, so an interrupted run changes no status.
"""

import contextlib
import copy
import functools
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ... import parallel
from ..._progress import ProgressCallback, track_silently
from ..._validation import resolve_n_jobs, validate_callable, validate_path, validate_paths
from ...datasets.eye_annotations import EyeCorrections, read_corrections
from ...datasets.roster import Member, Roster, read_roster
from ...errors import FacewarpError, FileError, InputError
from ...gallery import Gallery
from ...gallery.person import validate_name
from ...imaging.color import Fill, parse_color
from ...io import discovery
from ...io.discovery import PathLike, PhotoFile
from ...localization import Pipeline
from ...localization.external_matte import validate_matte_spec
from ..card import EXTEND, parse_fill, validate_max_kb
from ..faults import Fault, Reason
from ..formats import Format, resolve_format
from ..sheets import parse_paper, parse_sheet_suffix
from .assessment import Assessments, assess_records
from .directory import CardsDirectory, open_directory
from .edits import apply_report_edits
from .identity import check_identities
from .job import CardRenderer, FileVersion, Job, describe_read_failure, read_file_version, run_job
from .outcome import Outcome
from .output import index_card_files, validate_card_names
from .owners import OwnerMatcher
from .reports import PAGE_NAME, TABLE_NAME, FollowUp, list_follow_ups
from .state import (
    Adjustments,
    EyePositions,
    Ownership,
    Person,
    RenderOptions,
    RenderResult,
    SheetSpec,
    StoredFormat,
    UploadInfo,
    UploadRecord,
    make_render_key,
)
from .store import open_store

_COMMIT_INTERVAL_SECONDS = 2  # the most rendering that a kill can lose


@dataclass(frozen=True)
class RunReport:
    """The result of `make_cards`.

    Attributes
    ----------
    entries : list of Outcome
        One for each upload, in the order of the inputs.
    table, page : Path
        The CSV and the HTML report. A report gets a numbered name if its plain name is taken by an edited file.
    chase_list : Path or None
        The follow-up list. None without a roster.
    chased : list of (person, reasons)
        The rows of that list.
    problems : list of str
        The roster's unusable rows, and the files that an interrupted erasure had to leave.
    passed_over : list of PhotoFile
        The input files that are not photos.
    is_written : bool
        False if every upload failed, so that the directory kept its earlier cards and reports.
    withdrawn : list of Path
        Retouched cards that this run moved, because they may no longer be printed.
    combined_sheet : Path or None
        The PDF of all printable cards.
    """

    entries: list[Outcome]
    table: Path
    page: Path
    chase_list: Path | None = None
    chased: list[FollowUp] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    passed_over: list[PhotoFile] = field(default_factory=list)
    is_written: bool = True
    withdrawn: list[Path] = field(default_factory=list)
    combined_sheet: Path | None = None


class _Upload(NamedTuple):
    file: PhotoFile
    person_ids: tuple[str, ...]


class _Render(NamedTuple):
    result: RenderResult
    failure: Reason | None = None


def make_cards(
    sources: PathLike | Iterable[PathLike],
    out: PathLike,
    format: str | Format = "token",
    *,
    roster: PathLike | None = None,
    gallery: PathLike | Gallery | None = None,
    eyes: PathLike | None = None,
    fill: Fill = EXTEND,
    background: Fill = None,
    matte_model: PathLike | None = None,
    max_kb: float | None = None,
    sheet: str | None = None,
    sheet_type: str = "pdf",
    combined_sheet: str | None = None,
    pipeline: Pipeline = "default",
    appearance: PathLike | None = None,
    headings: Mapping[str, str | None] | None = None,
    encoding: str | None = None,
    skip: Iterable[PathLike] = (),
    n_jobs: int | None = None,
    progress: ProgressCallback | None = None,
) -> RunReport:
    """Write a JPEG card for each photo into a directory, with reports.

    A photo that gives no card does not stop the run: its `Outcome` has an `error`.

    Parameters
    ----------
    sources : path or iterable of paths
        Photos, and directories to search recursively.
    out : path
        The cards directory. It is created if it is missing.
    format : str or Format
        A name for `card_format`, or its result.
    roster : path, optional
        A table of people. Cards are then named by id, and only the printable ones are written.
    gallery : path or Gallery, optional
        Earlier photos under the same ids. A photo that shows someone else is held for review. The default is the
        gallery of an earlier run in `out`. If that is unavailable, new photos are held as "identity not checked".
    eyes : path, optional
        A table of corrected eyes. Without one, the corrections of earlier runs stay in force.
    fill, background, matte_model, pipeline, appearance
        As for `make_card`. `appearance` is a path, and `matte_model` a path or a URL.
    max_kb : float, optional
        The maximum size of each card's file, in units of 1,000 bytes.
    sheet : str, optional
        A paper, such as "4x6in" or "a4". Each printable card gets a sheet of copies.
    sheet_type : {"pdf", "jpg"}
        The file type of those sheets.
    combined_sheet : str, optional
        A paper. All printable cards are laid out once, with their ids and names, in ``cards.pdf``.
    headings : mapping of str to str, optional
        The roster's column names for "id", "name", "email" and "file".
    encoding : str, optional
        The encoding of CSV files that are not Unicode.
    skip : iterable of paths
        Directories that are not searched.
    n_jobs : int, optional
        The number of threads or processes. The default is one for each core.
    progress : callable, optional
        Wraps long loops, as ``progress(items, description, total)``.

    Returns
    -------
    RunReport

    Raises
    ------
    InputError
        If an argument, the roster or an edited report is invalid, or if `out` needs a roster and has none.
    FileError
        If a file cannot be written, or another process is using `out`.
    WorkerError, MemoryError
        If a worker is killed or memory runs out. No upload is blamed, and the next run resumes.
    """
    output_directory = validate_path("out", out)
    roster_path = None if roster is None else validate_path("roster", roster)
    corrections_path = None if eyes is None else validate_path("eyes", eyes)
    if not isinstance(gallery, Gallery | None):
        gallery = validate_path("gallery", gallery)
    resolve_n_jobs(n_jobs)
    progress = track_silently if progress is None else progress
    validate_callable("progress", progress)
    options = RenderOptions(
        StoredFormat.from_format(resolve_format(format)),
        parse_fill(fill),
        parse_color("background", background),
        validate_max_kb(max_kb),
        pipeline,
        None if appearance is None else str(validate_path("appearance", appearance).absolute()),
        None if sheet is None else SheetSpec(parse_paper(sheet), parse_sheet_suffix(f".{sheet_type}")),
        None if combined_sheet is None else parse_paper(combined_sheet),
        None if matte_model is None else validate_matte_spec(matte_model),
    )
    renderer = CardRenderer(options)

    list_inputs = discovery.list_inputs if roster_path else discovery.require_photos
    photos, skipped = list_inputs(validate_paths("sources", sources), [output_directory, *validate_paths("skip", skip)])
    members = None
    problems = []
    if roster_path:
        table = read_roster(roster_path, photos, headings=headings, encoding=encoding)
        _match_remaining_photos(table)
        members = table.members
        problems = list(map(str, table.problems))
        skipped = [file for file in skipped if os.path.realpath(file.path) != os.path.realpath(roster_path)]
    elif gallery is not None:
        members = _create_members_from_paths(photos)
    uploads = _index_uploads(output_directory, photos, members)
    upload_paths = [upload.file.path for upload in uploads.values()]
    corrections = read_corrections(corrections_path, upload_paths, encoding=encoding) if corrections_path else None

    with contextlib.ExitStack() as stack:

        def open_gallery(path: Path) -> Gallery:
            return stack.enter_context(Gallery(path, create=False, n_jobs=n_jobs, progress=progress))

        opened_gallery = open_gallery(gallery) if isinstance(gallery, Path) else gallery
        directory = stack.enter_context(open_directory(output_directory, create=True))
        info = directory.store.state.info
        if info.roster is not None and not roster_path:
            if info.roster_path:
                raise InputError(
                    f"{output_directory} holds only printable cards: pass its roster again, or a new `out`"
                )
            members = _create_members_from_paths(photos)
            uploads = _index_uploads(output_directory, photos, members)
        if opened_gallery is None and info.gallery_path and Path(info.gallery_path).exists():
            opened_gallery = open_gallery(Path(info.gallery_path))
        apply_report_edits(directory.store, encoding, corrections_path)
        if directory.store.has_uncommitted_changes:
            directory.publish_cards()

        run = _Run(directory, uploads, renderer, n_jobs, progress)
        run.render_uploads(corrections)
        if is_written := not run.has_only_failures():
            run.update_roster(members, roster_path)
            if opened_gallery is not None:
                run.check_identities(opened_gallery)
            run.replace_stored_state()
        return run.create_report(is_written, problems, skipped)


def register_plots(output_directory: Path, plot_paths: Mapping[Path, Path]) -> None:
    """Record the plot of each upload before it is written, so that `erase` removes it.

    Parameters
    ----------
    output_directory : Path
        A cards directory.
    plot_paths : mapping of Path to Path
        Each upload's plot.
    """
    with open_store(output_directory) as store:
        records = {record.upload.source: record for record in store.state.records.values()}
        real_directory = os.path.realpath(output_directory)
        for upload_path, plot_path in plot_paths.items():
            if record := records.get(_make_relative_path(upload_path, real_directory)):
                stored_path = _make_relative_path(plot_path, real_directory)
                record.plot_paths = tuple(dict.fromkeys([*record.plot_paths, stored_path]))
        store.commit()


class _Run:
    """The phases of a run, which update `state`, a copy of the directory's."""

    def __init__(
        self,
        directory: CardsDirectory,
        uploads: Mapping[str, _Upload],
        renderer: CardRenderer,
        n_jobs: int | None,
        progress: ProgressCallback,
    ) -> None:
        self._directory = directory
        self._store = directory.store
        self._uploads = uploads
        self._renderer = renderer
        self._n_jobs = n_jobs
        self._progress = progress
        self._state = self._store.state.copy()
        self._record_ids: dict[str, int] = {}
        self._reused_sources: set[str] = set()

    def render_uploads(self, corrections: EyeCorrections | None) -> None:
        """Give every upload a record with an up-to-date render, or with a failure."""
        paths = {source: upload.file.path.absolute() for source, upload in self._uploads.items()}
        results = parallel.map_items(read_file_version, paths.values(), n_jobs=self._n_jobs)
        versions = dict(zip(paths, results, strict=True))
        candidates = self._match_records({s: v for s, v in versions.items() if isinstance(v, FileVersion)})

        renders = {
            make_render_key(record.upload.digest, record.render.settings_digest): _Render(record.render)
            for record in self._store.state.iter_all_records()
            if record.render.photo_preview_digest and (record.render.card_digest or not record.failure)
        }
        keys = {}
        jobs: dict[str, tuple[Job, UploadRecord]] = {}
        for source, candidate in candidates.items():
            version = versions[source]
            if not isinstance(version, FileVersion):
                continue
            if corrections is not None:
                candidate.set_typed_eyes(_get_corrected_eyes(corrections, paths[source]))
            job = self._renderer.create_job(paths[source], version, candidate.adjustments)
            keys[source] = key = make_render_key(version.digest, self._renderer.compute_settings_digest(job))
            if key in renders:
                self._reused_sources.add(source)
            else:
                jobs.setdefault(key, (job, candidate))
        renders |= self._run_jobs(jobs)

        for source, candidate in candidates.items():
            if isinstance(error := versions[source], FacewarpError):
                self._store_render(candidate, _Render(RenderResult(), describe_read_failure(paths[source], error)))
            else:
                self._store_render(candidate, renders[keys[source]])

    def has_only_failures(self) -> bool:
        """Return whether every upload failed although some had cards, which suggests a mistake in the options."""
        records = [self._state.records[record_id] for record_id in self._record_ids.values()]
        return all(record.failure for record in records) and any(record.render.card_digest for record in records)

    def update_roster(self, members: Sequence[Member] | None, roster_path: Path | None) -> None:
        """Store the options and the roster, and give each record to its owners."""
        state = self._state
        self._discard_deleted_uploads()
        state.info = copy.replace(state.info, options=self._renderer.options, has_incomplete_run=False)
        if members is None:
            return
        people = tuple(map(_to_person, members))
        state.info = copy.replace(
            state.info, roster=people, roster_path=str(roster_path.absolute()) if roster_path else None
        )
        roster = state.index_roster()
        ids_with_new_card = set()
        for source, record_id in self._record_ids.items():
            record = state.records[record_id]
            person_ids = self._uploads[source].person_ids
            if len(person_ids) != 1 and record.ownership.assigned_id in roster:
                person_ids = (record.ownership.assigned_id,)
            record.set_owners(person_ids, roster)
            if record.render.card_digest:
                ids_with_new_card.add(record.owner_id)
        # An earlier run's card stays a person's until they send another photo that gives a card.
        for record in state.records.values():
            if not record.upload.is_in_last_run:
                last_ids = record.ownership.last_person_ids
                is_needed = len(last_ids) == 1 and last_ids[0] in roster and last_ids[0] not in ids_with_new_card
                record.set_owners(last_ids if is_needed and record.render.card_digest else (), roster)

    def check_identities(self, gallery: Gallery) -> None:
        """Compare every card that has an owner with `gallery`, and remember the gallery for later runs."""
        state = self._state
        state.info = copy.replace(
            state.info, checks_identity=True, gallery_path=str(gallery.path) if gallery.path else None
        )
        records = [record for record in state.records.values() if record.owner_id and record.render.card_digest]
        check_identities(self._store, records, gallery, self._n_jobs, self._progress)

    def replace_stored_state(self) -> None:
        """Commit the run, and write its cards."""
        self._state.staged_records.clear()
        self._store.state = self._state
        self._directory.publish_cards()

    def create_report(self, is_written: bool, problems: list[str], skipped: list[PhotoFile]) -> RunReport:
        """Write the reports if `is_written`, and summarize the run."""
        directory = self._directory
        path = self._store.directory
        problems = problems + [
            f"{remaining_path} may still show an erased person"
            for completed in directory.completed_erasures
            for remaining_path in completed.remaining_paths
        ]
        if not is_written:
            entries = self._list_outcomes(assess_records(self._state))
            return RunReport(entries, path / TABLE_NAME, path / PAGE_NAME, None, [], problems, skipped, False)
        report_paths = directory.publish_reports()
        directory.restrict_permissions()
        return RunReport(
            self._list_outcomes(directory.assessments),
            *report_paths,
            chased=list_follow_ups(self._state, directory.assessments),
            problems=problems,
            passed_over=skipped,
            withdrawn=directory.withdrawn_paths,
            combined_sheet=directory.combined_sheet_path,
        )

    def _match_records(self, versions: Mapping[str, FileVersion]) -> dict[str, UploadRecord]:
        """Find each upload's record, by path or else by content, and return it as it will be if its render succeeds.

        A file that the same person has moved or copied keeps its decision and adjustments.
        """
        state = self._state
        by_source = {record.upload.source: record for record in state.records.values()}
        originals: dict[tuple[str, tuple[str, ...]], UploadRecord] = {}
        moved = defaultdict[tuple[str, tuple[str, ...]], list[UploadRecord]](list)
        for record in sorted(state.records.values(), key=lambda record: (record.edit_count, -record.id)):
            ownership = record.ownership
            is_assigned = ownership.last_person_ids == (ownership.assigned_id,)  # so its path names no owner
            content_key = record.upload.digest, () if is_assigned else ownership.last_person_ids
            originals[content_key] = copy.copy(record)
            if record.upload.source not in self._uploads and not os.path.lexists(self._store.get_upload_path(record)):
                moved[content_key].append(record)
            record.upload = copy.replace(record.upload, is_in_last_run=False)

        new_ids = itertools.count(max(state.records, default=-1) + 1)
        candidates = {}
        for source, upload in self._uploads.items():
            version = versions.get(source)
            content_keys = [(version.digest, ids) for ids in (upload.person_ids, ())] if version else []
            if source in by_source:
                record = by_source[source]
            elif moved_records := next(filter(None, map(moved.get, content_keys)), None):
                record = moved_records.pop()
            else:
                record = UploadRecord(next(new_ids), UploadInfo(source, ""))
                state.records[record.id] = record
            relative_path = upload.file.relative.as_posix()
            record.upload = copy.replace(record.upload, source=source, relative_path=relative_path, is_in_last_run=True)
            self._record_ids[source] = record.id
            if version and version.digest != record.upload.digest:
                record = _create_successor(record, next(filter(None, map(originals.get, content_keys)), None))
            if version:
                record.upload = copy.replace(record.upload, digest=version.digest, modified_time=version.modified_time)
            candidates[source] = record
        return candidates

    def _run_jobs(self, jobs: Mapping[str, tuple[Job, UploadRecord]]) -> dict[str, _Render]:
        store = self._store
        staged_records = store.state.staged_records
        results = parallel.map_items(
            run_job,
            [job for job, _ in jobs.values()],
            shared=self._renderer,
            n_jobs=self._n_jobs,
            processes=parallel.choose_process_count([job.path for job, _ in jobs.values()]),
        )
        tracked_results = self._progress(parallel.raise_first_error(results), "making cards", len(jobs))
        renders = {}
        commit_time = time.monotonic()
        for (key, (_, record)), result in zip(jobs.items(), tracked_results, strict=True):
            renders[key] = _Render(result.store_images(store), result.failure)
            if not result.failure:  # a negative id collides with no record's
                ownership = Ownership(last_person_ids=self._uploads[record.upload.source].person_ids)
                staged_records[key] = UploadRecord(
                    -1 - len(staged_records), record.upload, renders[key].result, ownership=ownership
                )
            if time.monotonic() > commit_time + _COMMIT_INTERVAL_SECONDS:
                store.commit()
                commit_time = time.monotonic()
        store.commit()
        return renders

    def _store_render(self, candidate: UploadRecord, render: _Render) -> None:
        """Store `candidate`. An existing card is lost only to a new photo that was decoded and shows no face."""
        record = self._state.records[candidate.id]
        failure = render.failure
        if record.render.card_digest and not render.result.card_digest:
            if not failure and candidate is record:
                failure = Reason(Fault.NO_CARD, "no face was found", "reject")
            if failure:
                record.failure = failure
                return
        candidate.render = render.result
        candidate.failure = failure
        self._state.records[candidate.id] = candidate

    def _discard_deleted_uploads(self) -> None:
        """Drop the images of deleted uploads. A card stays while it is an output, or may become one."""
        state = self._state
        ids_with_output = {output.record_id for output in state.outputs.values()}
        for record in state.records.values():
            if record.upload.is_in_last_run or os.path.lexists(self._store.get_upload_path(record)):
                continue
            assessment = self._directory.assessments[record.id]
            is_refused = record.decision is not None and record.decision.status == "reject"
            is_held_by_circumstances = bool(assessment.blocking_reason or assessment.identity_faults) and not is_refused
            if record.render.card_digest and (record.id in ids_with_output or is_held_by_circumstances):
                record.render = copy.replace(record.render, photo_preview_digest="")
            else:
                record.discard_images()

    def _list_outcomes(self, assessments: Assessments) -> list[Outcome]:
        card_files = index_card_files(self._state)
        return [
            Outcome.from_record(
                self._state.records[record_id],
                assessments[record_id],
                self._uploads[source].file.path,
                self._store.directory / card_files[record_id] if record_id in card_files else None,
                source in self._reused_sources,
            )
            for source, record_id in self._record_ids.items()
        ]


def _create_successor(record: UploadRecord, original: UploadRecord | None) -> UploadRecord:
    """Return the record of a new file at the path of `record`. `original` is a record with that file's content."""
    successor = copy.replace(
        record,
        render=RenderResult(),
        ownership=Ownership(last_person_ids=record.ownership.last_person_ids),
        identity=None,
        duplicates_erased_person=False,
        decision=None,
        adjustments=Adjustments(),
    )
    if original is None:
        return successor
    return copy.replace(
        successor,
        ownership=copy.replace(original.ownership, assigned_id=""),
        identity=original.identity,
        duplicates_erased_person=original.duplicates_erased_person,
        decision=original.decision,
        adjustments=original.adjustments,
        edit_count=max(original.edit_count, record.edit_count),
        report_rows=original.report_rows | record.report_rows,
    )


def _to_person(member: Member) -> Person:
    return Person(member.id, member.name or "", member.email or "")


def _match_remaining_photos(roster: Roster) -> None:
    """Give the photos that are not named exactly by an id to their owners, where that is unambiguous.

    A person for whom the roster names a file gets no others. A weak match counts only for a person with no other photo.
    """
    members = {member.id: member for member in roster.members}
    matcher = OwnerMatcher(map(_to_person, roster.members))
    matches = [(photo, matcher.match_path(photo.relative)) for photo in roster.unmatched_photos]
    for is_weak in False, True:
        closed_ids = {member.id for member in roster.members if member.has_named_file or (is_weak and member.photos)}
        for photo, match in matches:
            if match.person_id and match.is_weak == is_weak and match.person_id not in closed_ids:
                members[match.person_id].photos.append(photo)


def _create_members_from_paths(photos: Sequence[PhotoFile]) -> list[Member]:
    """Without a roster, a photo's id is the name of its top-level subdirectory, or else its stem."""
    members: dict[str, Member] = {}
    for photo in photos:
        first_part, *other_parts = photo.relative.parts
        person_id = validate_name(first_part if other_parts else photo.path.stem)
        members.setdefault(person_id, Member(person_id, 0)).photos.append(photo)
    return list(members.values())


def _index_uploads(
    output_directory: Path, photos: Sequence[PhotoFile], members: Sequence[Member] | None
) -> dict[str, _Upload]:
    """Return every photo, with the ids that claim it, by its path relative to `output_directory`."""
    validate_card_names(member.id for member in members or ())
    get_real_path = functools.cache(os.path.realpath)

    @functools.cache
    def get_source(photo: PhotoFile) -> str:
        card_directory = output_directory if members is not None else output_directory / photo.relative.parent
        if get_real_path(photo.path.parent) == get_real_path(card_directory):
            raise InputError(f"{output_directory}: the cards would lie among the photos; use a separate directory")
        return _make_relative_path(photo.path, get_real_path(output_directory), get_real_path)

    files = {get_source(photo): photo for photo in photos}
    person_ids = defaultdict[str, list[str]](list)
    for member in members or ():
        for source, photo in {get_source(photo): photo for photo in member.photos}.items():
            files.setdefault(source, photo)
            person_ids[source].append(member.id)
    return {source: _Upload(file, tuple(person_ids[source])) for source, file in files.items()}


def _make_relative_path(
    path: Path, real_directory: str, get_real_path: Callable[[Path], str] = os.path.realpath
) -> str:
    """Symbolic links are resolved in the parent directories only, so two links to one file stay distinct."""
    real_path = Path(get_real_path(path.parent), path.name)
    try:
        return Path(os.path.relpath(real_path, real_directory)).as_posix()
    except ValueError:  # on another drive
        return real_path.as_posix()


def _get_corrected_eyes(corrections: EyeCorrections, path: Path) -> EyePositions | None:
    try:
        face = corrections(path)
    except FileError:  # the upload cannot be read, which its job reports
        return None
    return EyePositions.from_face(face) if face else None
