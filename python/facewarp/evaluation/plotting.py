"""The figures of an evaluation report."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from ..io.images import read_image
from .metrics import Curve, Rate
from .results import EYE_ERROR_LIMITS, Trial

_LINE_STYLES = ("-", "--", "-.", ":")
_MARKERS: dict[str, Any] = {"marker": "o", "markersize": 4}


def plot_curves(name: str, curves: Mapping[str, Curve], is_verification: bool) -> Figure:
    """Plot one of the curves of `summary.compute_curves`, with a line for each method."""
    style = {"cmc": _MARKERS, "trade_off": {"drawstyle": "steps-post"}}.get(name, {})
    figure, axes = _plot_lines(curves, style)
    if name == "cmc":
        axes.set(xlabel="rank", ylabel="identification rate, %", ylim=(None, 100))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    elif name == "trade_off":
        axes.set_xscale("symlog", linthresh=1, linscale=0.5)
        axes.set(xlim=(0, 100), ylim=(0, 100), xticks=[0, 1, 2, 5, 10, 20, 50, 100])
        axes.set_xlabel("false match rate, %" if is_verification else "false positive identification rate, %")
        axes.set_ylabel("true match rate, %" if is_verification else "true positive identification rate, %")
        axes.xaxis.set_major_formatter(ScalarFormatter())
    else:
        axes.set(xlabel="normalized eye error", ylabel="faces within it, %", xlim=(0, 0.3), ylim=(0, 100))
        for limit in EYE_ERROR_LIMITS:
            axes.axvline(limit, color="0.6", linewidth=0.8)
    return figure


def plot_pose_accuracy(pose_errors: Mapping[str, Mapping[str, Rate]]) -> Figure:
    """Plot each method's rank-1 accuracy by pose, as in Figure 8 of Pishchulin et al."""
    poses = list(dict.fromkeys(pose for by_pose in pose_errors.values() for pose in by_pose))
    lines = {
        method: ([poses.index(pose) for pose in by_pose], [100 - rate.percent for rate in by_pose.values()])
        for method, by_pose in pose_errors.items()
    }
    figure, axes = _plot_lines(lines, _MARKERS)
    axes.set_xticks(range(len(poses)), poses, parse_math=False)
    axes.set(xlabel="pose", ylabel="rank-1 accuracy, %", ylim=(0, 100))
    return figure


def plot_eyes(trial: Trial) -> Figure:
    """Draw the annotated and the located eyes."""
    assert trial.sample.eyes
    annotated = np.array(trial.sample.eyes)
    points = np.vstack([annotated, trial.eyes or annotated])
    margin = 0.8 * np.linalg.norm(annotated[0] - annotated[1])
    left, top = points.min(axis=0) - margin
    right, bottom = points.max(axis=0) + margin
    figure = Figure((3.6, 2.4))
    axes = figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[])
    axes.imshow(read_image(trial.sample.get_image()), cmap="gray", vmin=0, vmax=255)
    axes.plot(*annotated.T, "o", color="lime", fillstyle="none", markersize=9, label="annotated")
    if trial.eyes:
        axes.plot(*np.transpose(trial.eyes), "+", color="red", markersize=9, label="located")
    axes.set(xlim=(left, right), ylim=(bottom, top))
    axes.legend(loc="lower center", ncols=2, fontsize="small")
    return figure


def _plot_lines(lines: Mapping[str, Any], style: Mapping[str, Any]) -> tuple[Figure, Axes]:
    figure = Figure((5.6, 3.8), layout="constrained")
    axes = figure.subplots()
    handles = [
        axes.plot(*line, linestyle=_LINE_STYLES[index % len(_LINE_STYLES)], clip_on=False, **style)[0]
        for index, line in enumerate(lines.values())
    ]
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    for text in axes.legend(handles, list(lines), loc="lower right").get_texts():
        text.set_parse_math(False)
    return figure, axes
