"""The HTML report of an evaluation."""

import platform
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import FacewarpError
from ..io import atomic, html, images
from ..io.plotting import render_figure
from . import plotting, summary
from .results import EvaluationData, MethodRun, Trial

_MAX_MISTAKES = 6
_CURVE_TITLES = {"cmc": "Cumulative match characteristic", "trade_off": "ROC curve", "eye_error": "Eye error curve"}


class _Mistake(NamedTuple):
    file: str
    text: str
    jpeg: bytes | None


def write_report(evaluation: EvaluationData, path: Path, overwrite: bool) -> None:
    """Implement `Evaluation.write_report`."""
    input_paths = evaluation.task.list_paths()
    atomic.validate_outputs_are_not_inputs(input_paths, [path])
    measures, rows = summary.build_rate_table(evaluation)
    page = html.encode_page(
        "evaluation.html",
        evaluation=evaluation,
        measures=measures,
        rows=rows,
        charts=_render_charts(evaluation),
        mistakes=[
            (run, len(trials := run.mistakes()), _render_mistakes(run, trials[:_MAX_MISTAKES]))
            for run in evaluation.runs
        ],
        machine=f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}",
    )
    atomic.write_file(path, page, overwrite=overwrite, sources=input_paths, checksum=True)


def _render_charts(evaluation: EvaluationData) -> Iterator[tuple[str, bytes]]:
    by_method = {run.method: summary.compute_curves(run, evaluation.ranks) for run in evaluation.runs}
    for name, title in _CURVE_TITLES.items():
        if lines := {method: curves[name] for method, curves in by_method.items() if name in curves}:
            yield title, render_figure(plotting.plot_curves(name, lines, evaluation.task.kind == "pairs"), "svg")
    if pose_errors := {run.method: run.pose_errors for run in evaluation.runs if run.pose_errors}:
        yield "Accuracy by pose", render_figure(plotting.plot_pose_accuracy(pose_errors), "svg")


def _render_mistakes(run: MethodRun, trials: list[Trial]) -> Iterator[_Mistake]:
    for trial in trials:
        text = _describe_mistake(run, trial)
        jpeg = None
        try:
            if trial.has_face or run.kind == "eyes":
                png = render_figure(run.explain(trial), "png")
                jpeg = images.encode_image(images.read_image(png), "JPEG", quality=88)
        except FacewarpError as error:  # a file may have been removed since the run
            text += f" ({error})"
        file_names = [sample.path.name for sample in (trial.sample.partner, trial.sample) if sample]
        yield _Mistake(" and ".join(file_names), text, jpeg)


def _describe_mistake(run: MethodRun, trial: Trial) -> str:
    if not trial.has_face:
        return "No face was found."
    if run.kind == "eyes":
        return f"An eye is off by {trial.eye_error:.3f} of the eye distance."
    if run.kind == "pairs":
        return f"{'False match' if trial.named else 'False non-match'}, at score {trial.score:.3f}."
    probe = "A non-mated probe" if trial.sample.is_non_mated else trial.sample.person
    return f"{probe} was identified as {trial.nearest}." if trial.named else f"{probe} came nearest to {trial.nearest}."
