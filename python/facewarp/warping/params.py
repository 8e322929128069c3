"""The parameters of the warping methods, and the estimation of a threshold from descriptors."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._core import METHODS
from .._validation import validate_choice, validate_integer
from ..errors import InputError

type Threshold = int | Literal["auto"] | None
type Radius = int | tuple[int, int]

TREE_AND_GRAPH_METHODS = "tsdp", "ctsdp", "trws", "ctrws"

_METHODS_BY_PARAMETER = {
    "penalty": [method for method in METHODS if method != "none"],
    "warp_range": ["zow", "fose", "tsdp"],
    "band": ["p2dw", "fose", "ctsdp", "trws", "ctrws"],
    "iterations": ["trws", "ctrws"],
}
# The threshold over the mean distance between unrelated descriptors. SIFT's error rate is flat from 0.7 to 1.1.
_THRESHOLD_RATIO = 0.8
_SAMPLE_PAIR_COUNT = 4096


@dataclass(frozen=True)
class WarpParams:
    """The validated parameters of `facewarp.energies`. The core replaces None by the method's default.

    Raises
    ------
    InputError
        If a value is out of range, or the method doesn't use a parameter that is given.
    """

    method: str = "ctsdp"
    threshold: int | None = 178
    penalty: int | None = None
    warp_range: Radius | None = None
    context: int = 1
    iterations: int | None = None
    band: Radius | None = None

    def __post_init__(self) -> None:
        validate_choice("method", self.method, METHODS)
        object.__setattr__(self, "context", validate_integer("context", self.context))
        for name in "threshold", "penalty", "iterations", "warp_range", "band":
            if (value := getattr(self, name)) is None:
                continue
            if self.method not in (methods := _METHODS_BY_PARAMETER.get(name, METHODS)):
                raise InputError(f'method "{self.method}" has no {name}, got {value!r}: it is for {", ".join(methods)}')
            is_per_axis = name == "band" or (name == "warp_range" and self.method != "fose")
            object.__setattr__(self, name, (validate_radius if is_per_axis else validate_integer)(name, value))

    @property
    def radius_name(self) -> str:
        """The name of the parameter that limits this method's displacement."""
        return "warp_range" if self.method in ("zow", "tsdp") else "band"


def validate_radius(name: str, value: object) -> Radius:
    """Return a nonnegative integer, or an (x, y) pair of them. Raises as `validate_integer` does."""
    if isinstance(value, tuple | list) and len(value) == 2:
        return validate_integer(name, value[0]), validate_integer(name, value[1])
    return validate_integer(name, value)


def filter_method_params(method: str, **parameters: Any) -> dict[str, Any]:
    """Return those of the keyword arguments that `method` uses."""
    return {name: value for name, value in parameters.items() if method in _METHODS_BY_PARAMETER.get(name, METHODS)}


def get_paper_params(method: str, pose: bool = False) -> WarpParams:
    """Return the parameters with which Pishchulin et al. run `method`: on frontal faces, or with `pose` in §5.3.

    Raises
    ------
    InputError
        If `method` is unknown.
    """
    method = validate_choice("method", method, METHODS)
    parameters = filter_method_params(
        method,
        threshold=280 if pose else 178,
        penalty=0 if method == "zow" else 20,
        warp_range=5 if method == "fose" else 17 if pose else 10,
        context=5,
    )
    return WarpParams(method, **parameters)


def is_auto(value: object) -> bool:
    """Return whether `value` is the string "auto". It may be of any type, arrays included."""
    return isinstance(value, str) and value == "auto"


def estimate_mean_distance(descriptors: NDArray[np.uint8]) -> float | None:
    """Return the mean L1 distance between random pairs of unequal descriptors, or None if all are equal.

    The last axis of `descriptors` holds the channels. The sample is the same on every call.
    """
    grid_shape = descriptors.shape[:-1]
    indices = np.random.default_rng(0).integers(np.prod(grid_shape), size=(2, _SAMPLE_PAIR_COUNT))
    first, second = descriptors[np.unravel_index(indices, grid_shape)].astype(np.int16)
    distances = np.abs(first - second).sum(-1)
    nonzero = distances[distances > 0]  # a uniform background carries no information about the scale
    return float(nonzero.mean()) if len(nonzero) else None


def estimate_threshold(threshold: Threshold, references: NDArray[np.uint8]) -> int | None:
    """Return `threshold`, or for "auto" 0.8 times the mean distance between the descriptors in `references`."""
    if not is_auto(threshold):
        return None if threshold is None else validate_integer("threshold", threshold)
    mean_distance = estimate_mean_distance(references)
    return None if mean_distance is None else round(_THRESHOLD_RATIO * mean_distance)
