"""An evaluation's results as a table and as JSON-compatible data."""

import math
from typing import Any, NamedTuple

import numpy as np

from .metrics import Curve, Rate, compute_cdf, compute_roc
from .results import MEASURE_TITLES, EvaluationData, MethodRun


class RateCell(NamedTuple):
    """A measured rate, and the paper's percentage for it."""

    rate: Rate | None
    published: float | None


class RateRow(NamedTuple):
    """One method's rates for one group or pose."""

    method: str
    group: str
    probe_count: int
    cells: list[RateCell]
    differences: str
    """How the run differs from the paper's, if the row has a published figure."""


def build_rate_table(evaluation: EvaluationData) -> tuple[list[str], list[RateRow]]:
    """Return the titles of the measures, and a row for each method and pose or group."""
    measures = [measure for measure in MEASURE_TITLES if any(measure in run.rates for run in evaluation.runs)]
    rows = []
    for run in evaluation.runs:
        for pose, rate in run.pose_errors.items():
            cells = [RateCell(rate if measure == "error" else None, None) for measure in measures]
            rows.append(RateRow(run.method, pose, rate.total, cells, ""))
        groups = list(dict.fromkeys(group for by_group in run.rates.values() for group in by_group))
        if len(groups) == 2 and not run.differences and all(len(by_group) == 2 for by_group in run.rates.values()):
            groups.pop()  # the pooled row would repeat the only group's
        for group in groups:
            cells = [
                RateCell(run.rates.get(measure, {}).get(group), evaluation.get_published(run.method, measure, group))
                for measure in measures
            ]
            differences = run.differences if any(cell.published is not None for cell in cells) else None
            probe_count = next(cell.rate.total for cell in cells if cell.rate)
            rows.append(RateRow(run.method, group, probe_count, cells, "; ".join(differences or ())))
    return [MEASURE_TITLES[measure] for measure in measures], rows


def compute_curves(run: MethodRun, rank_count: int) -> dict[str, Curve]:
    """Return the curves that the trials allow, in percent: "cmc", "trade_off" (the ROC) and "eye_error"."""
    if run.kind == "eyes":
        limits = np.linspace(0, 0.3, 61).round(3)
        return {"eye_error": compute_cdf([trial.eye_error for trial in run.trials], limits)} if run.trials else {}
    mated = [trial for trial in run.trials if not trial.sample.is_non_mated]
    non_mated_scores = [trial.score for trial in run.trials if trial.sample.is_non_mated]
    curves = {}
    if mated and run.kind != "pairs":
        curves["cmc"] = compute_cdf([trial.rank for trial in mated], range(1, rank_count + 1))
    if mated and non_mated_scores:
        mated_scores = [trial.score if trial.rank == 1 else -math.inf for trial in mated]
        curves["trade_off"] = compute_roc(mated_scores, non_mated_scores)
    return curves


def summarize_evaluation(evaluation: EvaluationData) -> dict[str, Any]:
    """Return the result of `Evaluation.as_dict`."""
    task = evaluation.task
    return {
        "task": task.name,
        "kind": task.kind,
        "gallery": len(task.gallery),
        "probes": len(task.probes),
        "notes": evaluation.notes,
        "methods": {run.method: _summarize_run(evaluation, run) for run in evaluation.runs},
    }


def _summarize_run(evaluation: EvaluationData, run: MethodRun) -> dict[str, Any]:
    summary: dict[str, Any] = {"rates": {}}
    for measure, by_group in run.rates.items():
        summary["rates"][measure] = {
            group: _summarize_rate(rate, evaluation.get_published(run.method, measure, group))
            for group, rate in by_group.items()
        }
    if run.pose_errors:
        summary["pose_errors"] = {pose: _summarize_rate(rate, None) for pose, rate in run.pose_errors.items()}
    if run.differences is not None:
        summary["differences_from_paper"] = list(run.differences)
    curves = compute_curves(run, evaluation.ranks)
    return summary | {
        "no_face": sum(not trial.has_face for trial in run.trials),
        "failures": list(run.failures),
        "curves": {name: {"x": x.tolist(), "y": y.tolist()} for name, (x, y) in curves.items()},
        "seconds": dict(run.seconds),
        "settings": dict(run.settings),
    }


def _summarize_rate(rate: Rate, published: float | None) -> dict[str, Any]:
    summary = {"percent": rate.percent, "count": rate.count, "total": rate.total, "interval": list(rate.interval)}
    return summary if published is None else summary | {"paper": published}
