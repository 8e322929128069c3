"""`evaluate`: option validation, and the choice of a runner for each method."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from typing import Any, Literal

from .._progress import ProgressCallback
from .._validation import resolve_n_jobs, validate_callable, validate_integer, validate_path
from ..errors import InputError, InputTypeError
from ..io import atomic
from ..io.discovery import PathLike
from ..recognition.external import Embedder, EmbedderSpec, load_embedder
from ..warping.params import filter_method_params
from . import published, runners
from .checkpoint import Checkpoint
from .results import MEASURE_TITLES, EvaluationData, MethodRun
from .runners import MethodRunner
from .summary import summarize_evaluation
from .tasks import Task, read_task

_DEFAULT_METHOD = "default"


class Evaluation(EvaluationData):
    """The runs of one or more methods on a task. ``evaluation["ctsdp"]`` is that method's `MethodRun`.

    Attributes
    ----------
    task : Task
    runs : tuple of MethodRun
    ranks : int
        The number of people ranked for each probe.
    """

    def as_dict(self) -> dict[str, Any]:
        """Summarize the results.

        Returns
        -------
        dict
            JSON-compatible values, as ``facewarp evaluate --json`` prints them.
        """
        return summarize_evaluation(self)

    def write_report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a self-contained HTML report. It shows faces from the task.

        Parameters
        ----------
        path : str or path
        overwrite : bool
            Whether to replace a file that is not an unmodified earlier report.

        Raises
        ------
        ExistingFileError
            If another file is at `path` and `overwrite` is False.
        """
        from .report import write_report

        write_report(self, validate_path("path", path), overwrite)


def evaluate(
    task: Task | PathLike,
    methods: str | Sequence[str] | Mapping[str, Any] | None = None,
    *,
    pose: bool = False,
    shortlist: int | None = None,
    band: int | None = None,
    threshold: int | Literal["paper"] | None = "paper",
    embedder: EmbedderSpec | None = None,
    every: int = 1,
    ranks: int = 1,
    n_jobs: int | None = None,
    checkpoint: PathLike | None = None,
    progress: ProgressCallback | None = None,
    finished: Callable[[Evaluation], object] | None = None,
) -> Evaluation:
    """Run one or more methods on a task.

    Long runs log their progress and each method's rates to the logger "facewarp.evaluation", at level INFO.

    Parameters
    ----------
    task : Task, str or path
        From `read_task` or `read_protocol`, or a task file of whole photos or eyes.
    methods : str, sequence of str or mapping, optional
        "default" is the recognizer. Warping methods such as "ctsdp" run with the paper's settings. A mapping names your
        own scikit-learn classifiers or pipelines. Eye tasks take "default", "paper" and "baseline". None is "default",
        plus "baseline" for eyes.
    pose : bool
        Use the paper's configuration for pose variation.
    shortlist, band : int, optional
        Speed up the paper's methods, as in `WarpClassifier`. Neither changes the "none" baseline.
    threshold : int, None or "paper"
        The occlusion threshold of the paper's methods. None disables occlusion handling, as in the paper's Table 4.
    embedder : str, path or callable, optional
        An external embedding model for the default method.
    every : int
        Take only every n-th probe of each group.
    ranks : int
        The number of people to rank for each probe, for the CMC curve.
    n_jobs : int, optional
        The number of threads; None is every core. Under joblib's Dask backend, the probes run on the cluster.
    checkpoint : str or path, optional
        A file that records finished trials. A later call with it runs only the probes whose result is missing or
        outdated. Your own classifiers always run anew.
    progress : callable, optional
        Wraps each batch: it gets an iterable, a description and a length, and yields the same items.
    finished : callable, optional
        Called after each method with the evaluation so far.

    Returns
    -------
    Evaluation

    Raises
    ------
    InputError
        If a method or option doesn't apply to the task, or a gallery image is unreadable.
    ExistingFileError
        If `checkpoint` is some other file.
    """
    task = (task if isinstance(task, Task) else read_task(task)).subsample(every)
    ranks = min(validate_integer("ranks", ranks, 1), len({sample.person for sample in task.gallery}) or 1)
    resolve_n_jobs(n_jobs)
    validate_callable("progress", progress)
    validate_callable("finished", finished)
    methods = _resolve_methods(methods, task)
    builtin_names = [method for method in methods.values() if isinstance(method, str)]
    if embedder is not None and (task.kind == "eyes" or _DEFAULT_METHOD not in builtin_names):
        raise InputError("an embedder is for the default method of recognition, which is not run here")
    paper_methods = [name for name in builtin_names if name != _DEFAULT_METHOD and task.gallery]
    overrides = _validate_overrides(task, paper_methods, pose, shortlist, band, threshold)
    external_model = load_embedder(embedder)
    # Every method is validated before the first one runs.
    run_functions = {
        name: _select_runner(task, method, pose or task.pose, overrides, external_model)
        for name, method in methods.items()
    }
    reported_overrides = dict(overrides)
    if threshold is None and task.published_without_threshold:
        task = dataclasses.replace(task, published=task.published_without_threshold)
        del reported_overrides["threshold"]

    evaluation = Evaluation(task, (), ranks)
    with _open_checkpoint(checkpoint, task) as store:
        for name, method in methods.items():
            is_builtin = isinstance(method, str)
            runner = MethodRunner(
                name,
                task,
                ranks,
                external_model if is_builtin and method == _DEFAULT_METHOD else None,
                n_jobs,
                progress,
                store if is_builtin else None,  # a classifier's code can change without a trace in its parameters
            )
            run = run_functions[name](runner)
            if is_builtin and name == method and name in task.published:
                options = _filter_overrides(name, reported_overrides)
                differences = published.list_differences(name, pose and not task.pose, options)
                run = dataclasses.replace(run, differences=task.differences + differences)
            evaluation = dataclasses.replace(evaluation, runs=(*evaluation.runs, run))
            _log_rates(run)
            if finished:
                finished(evaluation)
    return evaluation


def _resolve_methods(methods: object, task: Task) -> Mapping[str, Any]:
    if methods is None or (isinstance(methods, Sized) and not len(methods)):
        methods = [_DEFAULT_METHOD, "baseline"] if task.kind == "eyes" else [_DEFAULT_METHOD]
    if isinstance(methods, Mapping):
        return methods
    names = list(methods) if isinstance(methods, Iterable) and not isinstance(methods, str) else [methods]
    if not all(isinstance(name, str) for name in names):
        raise InputTypeError(f"methods must be names, or a dict such as {{'mine': classifier}}, got {methods!r}")
    return {name: name for name in (str(name).strip().lower() for name in names)}


def _validate_overrides(
    task: Task, paper_methods: list[str], pose: bool, shortlist: int | None, band: int | None, threshold: object
) -> dict[str, int | None]:
    """Return the given options that override the paper's settings."""
    if pose and not paper_methods:
        raise InputError("pose is for the paper's warping methods: name one, such as ctsdp")
    overrides: dict[str, int | None] = {}
    if shortlist is not None:
        overrides["shortlist"] = validate_integer("shortlist", shortlist, 1)
    if band is not None:
        overrides["band"] = validate_integer("band", band)
    if not (isinstance(threshold, str) and threshold == "paper"):
        overrides["threshold"] = None if threshold is None else validate_integer("threshold", threshold)
    for option in overrides:
        if not any(option in filter_method_params(method, **overrides) for method in paper_methods):
            raise InputError(f"{option} is for the paper's warping methods that take one, such as ctsdp")
    if band is not None and (pose or task.pose):
        raise InputError("the pose configuration moves half faces far, so it takes no band: use a shortlist alone")
    return overrides


def _filter_overrides(method: str, overrides: Mapping[str, int | None]) -> dict[str, int | None]:
    options = filter_method_params(method, **overrides)
    if method == "none":  # a shortlist is chosen by warping, which would improve the no-warping baseline
        options.pop("shortlist", None)
    return options


def _open_checkpoint(checkpoint: PathLike | None, task: Task) -> contextlib.AbstractContextManager[Checkpoint | None]:
    if checkpoint is None:
        return contextlib.nullcontext()
    path = validate_path("checkpoint", checkpoint)
    atomic.validate_outputs_are_not_inputs(task.list_paths(), [path])
    return contextlib.closing(Checkpoint(path))


def _select_runner(
    task: Task, method: Any, pose: bool, overrides: Mapping[str, int | None], embedder: Embedder | None
) -> Callable[[MethodRunner], MethodRun]:
    if task.kind == "eyes":
        if method not in runners.EYE_PIPELINES:
            raise InputError(f"an eye pipeline must be one of {', '.join(runners.EYE_PIPELINES)}, got {method!r}")
        return partial(runners.run_eyes, pipeline=method)
    if method == _DEFAULT_METHOD and task.kind != "crops":
        return runners.run_pairs if task.kind == "pairs" else runners.run_photos
    if task.kind == "pairs":
        raise InputError(f"only the default method verifies pairs, got {method!r}")
    from . import classifiers

    return partial(classifiers.run_crops, classifier=_create_classifier(method, pose, overrides, embedder))


def _create_classifier(method: Any, pose: bool, overrides: Mapping[str, int | None], embedder: Embedder | None) -> Any:
    from sklearn.base import clone

    from ..estimators import WarpClassifier

    if method == _DEFAULT_METHOD:
        return WarpClassifier().set_params(embedder=embedder)
    if isinstance(method, str):
        return WarpClassifier.from_paper(method, pose=pose, **_filter_overrides(method, overrides))
    if isinstance(method, type) or not all(hasattr(method, name) for name in ("get_params", "fit", "predict")):
        raise InputTypeError(f"a method must be a name, or a scikit-learn classifier or pipeline, got {method!r}")
    return clone(method)


def _log_rates(run: MethodRun) -> None:
    if sum(run.seconds.values()) >= runners.LOG_INTERVAL_SECONDS:
        for measure, groups in run.rates.items():
            rates = ", ".join(f"{group} {rate.percent:.1f}% of {rate.total}" for group, rate in groups.items())
            runners.LOGGER.info("%s: %s: %s", run.method, MEASURE_TITLES[measure], rates)
