"""Reconciling a cards directory with its stored state, which every command does at its start and at its end."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ...io import atomic
from .assessment import Assessments
from .output import forget_missing_outputs, get_card_name, restrict_permissions, sync_outputs, write_combined_sheet
from .reports import ReportPaths, find_report_files, write_reports
from .scrub import scrub_files
from .state import PendingErasure
from .store import StateStore, open_store


@dataclass(frozen=True)
class CompletedErasure:
    """An erasure, with the files that may still show its people."""

    erasure: PendingErasure
    remaining_paths: list[Path]


class CardsDirectory:
    """A locked cards directory.

    Attributes
    ----------
    store : StateStore
    statuses : dict of int to CardStatus
        As of the last reconciliation.
    withdrawn_paths : list of Path
        The retouched files that reconciliations have moved.
    completed_erasures : list of CompletedErasure
        The erasures that reconciliations have completed, including one that an earlier command left unfinished.
    combined_sheet_path : Path or None
        As of the last `publish_reports`.
    """

    def __init__(self, store: StateStore) -> None:
        self.store = store
        self.assessments: Assessments = {}
        self.withdrawn_paths: list[Path] = []
        self.completed_erasures: list[CompletedErasure] = []
        self.combined_sheet_path: Path | None = None

    def publish_cards(self) -> None:
        """Commit the state, and write and remove the cards and sheets that its changes affect."""
        self.assessments, withdrawn_paths = sync_outputs(self.store)
        self.withdrawn_paths += withdrawn_paths

    def publish_reports(self) -> ReportPaths:
        """Write the files that show every upload, and complete a pending erasure. Call `publish_cards` first."""
        report_paths = write_reports(self.store, self.assessments)
        try:
            self.combined_sheet_path = write_combined_sheet(self.store, self.assessments)
        finally:
            if erasure := self.store.state.info.pending_erasure:
                self._complete_erasure(erasure, report_paths)
        return report_paths

    def repair(self) -> None:
        """Undo the effects of an interrupted command, of deleted outputs and of changed permissions."""
        atomic.remove_temporary_files(self.store.directory)
        forget_missing_outputs(self.store)
        self.publish_cards()
        if self.store.state.info.pending_erasure:
            self.publish_reports()
        self.restrict_permissions()

    def restrict_permissions(self) -> None:
        """Make no output more readable than the uploads that it shows."""
        restrict_permissions(self.store, find_report_files(self.store))

    def _complete_erasure(self, erasure: PendingErasure, report_paths: ReportPaths) -> None:
        """`erasure` stays stored until the last step, so the next command repeats the steps after a kill."""
        store = self.store
        outputs = store.state.outputs
        # A retouched combined sheet has no record, and may show anyone.
        retouched_names = sorted(name for name, output in outputs.items() if output.record_id in erasure.uploads)
        shared_names = [
            name for name, output in outputs.items() if (output.kind, output.record_id) == ("withdrawn", None)
        ]
        remaining_paths = [store.directory / name for name in retouched_names + shared_names]
        card_names = [name for name in map(get_card_name, erasure.person_ids) if name not in outputs]
        remaining_paths += filter(Path.exists, map(store.directory.joinpath, card_names))  # never facewarp's
        remaining_paths += scrub_files(store, erasure, report_paths)
        store.compact()
        for name in retouched_names:
            del outputs[name]
        store.state.info = copy.replace(store.state.info, pending_erasure=None)
        store.commit()
        self.completed_erasures.append(CompletedErasure(erasure, remaining_paths))


@contextmanager
def open_directory(path: Path, *, create: bool = False) -> Iterator[CardsDirectory]:
    """Lock the cards directory at `path`, and repair it. With `create`, a missing one is created."""
    with open_store(path, create=create) as store:
        directory = CardsDirectory(store)
        directory.repair()
        yield directory
