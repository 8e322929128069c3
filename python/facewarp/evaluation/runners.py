"""Running a method over a task: batching, progress, failures, timing and checkpoints.

The runners for whole photos, pairs and eyes are here too. The one for crops is in `classifiers`.
"""

import datetime
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import parallel
from .._progress import ProgressCallback
from ..errors import FacewarpError, InputError, NoFaceError
from ..gallery import Gallery, Match, compare
from ..gallery.identification import Identifier
from ..gallery.person import validate_name
from ..imaging.geometry import to_xy
from ..io import discovery, images
from ..localization import Face, locate, locate_baseline
from ..localization.face import unrotate_point
from ..recognition.external import Embedder
from .checkpoint import Checkpoint, compute_trial_keys
from .results import MethodRun, Trial, find_rank
from .tasks import Sample, Task, TaskKind

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EYE_PIPELINES = ("default", "paper", "baseline")
LOGGER = logging.getLogger("facewarp.evaluation")
LOG_INTERVAL_SECONDS = 10
"""The time between progress lines. Shorter work logs nothing."""


@dataclass
class MethodRunner:
    """Runs one method on one task: `prepare_gallery`, if the task has a gallery, and then `run_probes`."""

    method: str
    task: Task
    rank_count: int
    embedder: Embedder | None
    n_jobs: int | None
    progress: ProgressCallback | None
    checkpoint: Checkpoint | None
    notes: list[str] = field(default_factory=list)
    _start_time: float = field(default_factory=time.perf_counter)

    def prepare_gallery[Result](self, function: Callable[[Sample], Result]) -> Iterator[tuple[Sample, Result]]:
        """Yield each gallery sample that has a face, with the result of `function`. Any other error ends the run."""
        gallery = self.task.gallery
        faceless = []
        for sample, result in zip(gallery, self._map_samples(function, gallery, None, "enrolling"), strict=True):
            if isinstance(result, NoFaceError):
                faceless.append(sample.path.name)
            elif isinstance(result, FacewarpError):
                raise result
            else:
                yield sample, result
        if len(faceless) == len(gallery):
            raise InputError("no face was found in any gallery image; are they crops?")
        if faceless:
            names = discovery.format_paths(faceless)
            self.notes.append(f"no face was found in {len(faceless)} gallery images, which are not enrolled: {names}.")

    def run_probes(
        self,
        kind: TaskKind,
        function: Callable[..., Trial],
        probes: Sequence[Sample],
        shared: Any,
        settings: Mapping[str, Any],
        explain: Callable[[Trial], Figure],
    ) -> MethodRun:
        """Run ``function(shared, probe)``, or ``function(probe)`` if `shared` is None, on each unfinished probe."""
        probe_start_time = time.perf_counter()
        keys, trials = self._load_trials(kind, probes, settings)
        pending = [index for index, trial in enumerate(trials) if trial is None]
        if len(pending) < len(probes):
            self.notes.append(f"{len(probes) - len(pending)} of {len(probes)} trials are from the checkpoint.")
        failures = []
        results = self._map_samples(function, [probes[index] for index in pending], shared, "probing")
        for index, result in zip(pending, results, strict=True):
            trial = Trial(probes[index], has_face=False) if isinstance(result, NoFaceError) else result
            if isinstance(trial, FacewarpError):
                failures.append(str(trial))
                continue
            trials[index] = trial
            if self.checkpoint:
                self.checkpoint.save(keys[index], trial)
        if self.checkpoint:
            self.checkpoint.flush()

        seconds = {"gallery": probe_start_time - self._start_time} if self.task.gallery else {}
        seconds["probes"] = time.perf_counter() - probe_start_time
        completed = tuple(filter(None, trials))
        if faceless_count := sum(not trial.has_face for trial in completed):
            self.notes.append(
                f"no face was found for {faceless_count} of {len(completed)} probes; they stay in the rates."
            )
        if failures:
            self.notes.append(f"{len(failures)} of {len(probes)} probes failed, and are left out of the rates.")
        return MethodRun(self.method, kind, completed, tuple(failures), seconds, settings, explain, tuple(self.notes))

    def _load_trials(
        self, kind: TaskKind, probes: Sequence[Sample], settings: Mapping[str, Any]
    ) -> tuple[list[bytes], list[Trial | None]]:
        if self.checkpoint is None:
            return [], [None] * len(probes)
        # An embedder in `settings` is only a name, or a repr with a memory address.
        comparable = {name: value for name, value in settings.items() if name != "embedder"}
        method_state = kind, comparable, self.rank_count, self.embedder and self.embedder.version
        keys = compute_trial_keys(method_state, self.task.gallery, probes)
        return keys, list(map(self.checkpoint.load, keys, probes, strict=True))

    def _map_samples[Result](
        self, function: Callable[..., Result], samples: Sequence[Sample], shared: Any, activity: str
    ) -> Iterator[Result | FacewarpError]:
        results: Iterable[Any] = parallel.map_items(function, samples, shared=shared, n_jobs=self.n_jobs)
        description = f"{self.method}: {activity}"
        if self.progress:
            results = self.progress(results, description, len(samples))
        return _log_progress(results, description, len(samples))


def run_photos(runner: MethodRunner) -> MethodRun:
    """Run open-set identification with a `Gallery`."""
    with Gallery(embedder=runner.embedder) as gallery:
        for sample, face in runner.prepare_gallery(_locate_face):
            gallery.add(sample.person, sample.get_image(), face=face, strict=False)
        settings = {"embedder": gallery.embedder, "false_accept_rate": gallery.false_accept_rate}
        snapshot = gallery.snapshot()
    run_trial = partial(_run_photo_trial, runner.rank_count)
    explain = partial(_plot_photo_trial, snapshot)
    return runner.run_probes("photos", run_trial, runner.task.probes, snapshot, settings, explain)


def run_pairs(runner: MethodRunner) -> MethodRun:
    """Run verification with `compare`."""
    embedder = runner.embedder
    settings = {"embedder": embedder and embedder.name}
    explain = partial(_plot_pair_trial, embedder)
    return runner.run_probes("pairs", partial(_run_pair_trial, embedder), runner.task.probes, None, settings, explain)


def run_eyes(runner: MethodRunner, pipeline: str) -> MethodRun:
    """Run eye localization, with the error measure of Jesorsky et al."""
    run_trial = partial(_run_eye_trial, pipeline)
    return runner.run_probes("eyes", run_trial, runner.task.probes, None, {"pipeline": pipeline}, _plot_eye_trial)


def _log_progress[Result](results: Iterable[Result], description: str, total: int) -> Iterator[Result]:
    start_time = log_time = time.perf_counter()
    for count, result in enumerate(results, 1):
        if (now := time.perf_counter()) - log_time >= LOG_INTERVAL_SECONDS and count < total:
            remaining = datetime.timedelta(seconds=round((now - start_time) * (total - count) / count))
            LOGGER.info("%s, %d of %d, about %s left", description, count, total, remaining)
            log_time = now
        yield result


def _locate_face(sample: Sample) -> Face:
    return Face.from_eyes(*sample.eyes) if sample.eyes else locate(sample.get_image())


def _run_photo_trial(rank_count: int, gallery: Identifier, sample: Sample) -> Trial:
    match = gallery.identify(sample.get_image(), eyes=sample.eyes, top=rank_count)
    people = [str(candidate.person) for candidate in match.candidates]
    rank = math.inf if sample.is_non_mated else find_rank(validate_name(sample.person), people)
    return Trial(sample, nearest=people[0], rank=rank, score=match.score, named=bool(match))


def _plot_photo_trial(gallery: Identifier, trial: Trial) -> Figure:
    return gallery.identify(trial.sample.get_image(), eyes=trial.sample.eyes).plot()


def _compare_pair(embedder: Embedder | None, sample: Sample) -> Match:
    assert sample.partner
    return compare(sample.partner.get_image(), sample.get_image(), embedder=embedder)


def _run_pair_trial(embedder: Embedder | None, sample: Sample) -> Trial:
    assert sample.partner
    match = _compare_pair(embedder, sample)
    rank = math.inf if sample.is_non_mated else 1
    return Trial(sample, nearest=sample.partner.person, rank=rank, score=match.score, named=bool(match))


def _plot_pair_trial(embedder: Embedder | None, trial: Trial) -> Figure:
    return _compare_pair(embedder, trial.sample).plot()


def _run_eye_trial(pipeline: Any, sample: Sample) -> Trial:
    assert sample.eyes
    image = images.read_image(sample.get_image())
    face = locate_baseline(image) if pipeline == "baseline" else locate(image, pipeline=pipeline)
    left, right = (to_xy(unrotate_point(eye, face, image.shape)) for eye in (face.left_eye, face.right_eye))
    error = max(map(math.dist, (left, right), sample.eyes, strict=True)) / math.dist(*sample.eyes)
    return Trial(sample, eyes=(left, right), eye_error=error)


def _plot_eye_trial(trial: Trial) -> Figure:
    from .plotting import plot_eyes

    return plot_eyes(trial)
