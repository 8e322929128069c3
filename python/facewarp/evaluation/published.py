"""The papers' published results, in percent, by method, measure and group.

Warping: Pishchulin et al., Tables 4 to 7. Eyes: Urschler et al., section 4.
"""

from collections.abc import Mapping, Sequence

from .tasks import POOLED_GROUP, PublishedRates

_EXPRESSION_GROUPS = ("smile-1", "anger-1", "scream-1", "smile-2", "anger-2", "scream-2")
POSE_GROUPS = ("near-frontal", "near-profile")

_INFERRED = "inferred settings"
_DEPARTURES = {
    "paper": ("our own part detectors",),
    "zow": (_INFERRED, "free movement"),
    "fose": (_INFERRED, "free straying"),
}


def list_differences(method: str, pose: bool, overrides: Mapping[str, int | None]) -> tuple[str, ...]:
    """List how a run of `method` differs from the paper's on any data. docs/evaluation.md explains each entry."""
    options = [f"{name} {'none' if value is None else value}" for name, value in overrides.items()]
    return (*_DEPARTURES.get(method, (_INFERRED,)), *(["pose set-up"] if pose else []), *options)


def _tabulate_errors(groups: Sequence[str] = (), **methods: Sequence[float]) -> PublishedRates:
    return {name: {"error": dict(zip((*groups, POOLED_GROUP), row, strict=True))} for name, row in methods.items()}


AR_OCCLUSION = _tabulate_errors(
    none=[38.10], zow=[2.46], p2dw=[1.91], fose=[1.48], tsdp=[1.69], ctsdp=[1.48], ctrws=[1.69]
)
AR_OCCLUSION_WITHOUT_THRESHOLD = _tabulate_errors(
    none=[39.22], zow=[6.79], p2dw=[7.21], fose=[6.00], tsdp=[6.79], ctsdp=[9.45], ctrws=[8.27]
)
AR_EXPRESSION = _tabulate_errors(
    _EXPRESSION_GROUPS,
    none=[2.73, 9.10, 37.27, 5.45, 6.36, 52.73, 18.23],
    zow=[0.00, 0.00, 3.64, 0.91, 1.82, 17.27, 3.93],
    p2dw=[0.00, 0.00, 3.64, 0.91, 0.91, 19.09, 4.09],
    fose=[0.00, 0.00, 2.73, 0.91, 0.91, 17.27, 3.64],
    tsdp=[0.00, 0.00, 3.64, 0.91, 1.82, 17.27, 3.94],
    ctsdp=[0.00, 0.00, 4.55, 1.82, 0.91, 13.64, 3.49],
    ctrws=[0.00, 0.00, 3.64, 0.91, 0.91, 16.36, 3.64],
)
PIE_POSE = _tabulate_errors(
    POSE_GROUPS,
    none=[40.69, 86.27, 63.48],
    zow=[0.49, 31.61, 16.05],
    p2dw=[0.25, 17.63, 8.94],
    fose=[0.25, 10.39, 5.32],
    tsdp=[0.98, 25.36, 13.17],
    ctsdp=[0.25, 7.35, 3.80],
    ctrws=[0.49, 6.37, 3.43],
)
AR_DETECTED = _tabulate_errors(none=[22.3], zow=[3.1], p2dw=[2.7], fose=[1.8], tsdp=[2.2], ctsdp=[2.1], ctrws=[2.0])

BIOID_EYES: PublishedRates = {
    "paper": {"within_0.05": {POOLED_GROUP: 62}, "within_0.10": {POOLED_GROUP: 89}, "within_0.25": {POOLED_GROUP: 96.1}}
}
IMM_EYES: PublishedRates = {"paper": {"within_0.25": {POOLED_GROUP: 99.2}}}
AR_EYES: PublishedRates = {"paper": {"within_0.25": {POOLED_GROUP: 97.5}}}
