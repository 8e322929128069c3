import numpy as np
from numpy.typing import NDArray

from .warping.kernels import CenteredBand, FlowParams, KnnQuery, Runtime
from .warping.params import WarpParams
from .warping.sift import Sift

type _Bytes = NDArray[np.uint8]
type _Floats = NDArray[np.float32]
type _Alignment = tuple[float, NDArray[np.int32], list[float]]  # energy, mapping, lower bounds

__version__: str
METHODS: list[str]
DEFAULT_PENALTY: int
INSTRUCTION_SETS: list[str]

def cores() -> int: ...
def products(probes: NDArray[np.int16], references: NDArray[np.int16], runtime: Runtime) -> NDArray[np.int32]: ...
def compute_energies(sources: _Bytes, targets: _Bytes, params: WarpParams, runtime: Runtime) -> NDArray[np.float64]: ...
def align_images(
    source: _Bytes, targets: _Bytes, params: WarpParams, band: CenteredBand | None, runtime: Runtime
) -> list[_Alignment]: ...
def align_cost_volume(
    costs: NDArray[np.uint16], params: WarpParams, band: CenteredBand, runtime: Runtime
) -> _Alignment: ...
def get_flow_defaults(distance_scale: int) -> tuple[int, int, int]: ...
def compute_flows(
    source: _Bytes, targets: _Bytes, params: FlowParams, runtime: Runtime
) -> list[tuple[_Alignment, _Floats, _Floats]]: ...
def compute_local_distances(
    source: _Bytes, target: _Bytes, mapping: NDArray[np.int32], params: WarpParams
) -> NDArray[np.uint32]: ...
def find_neighbors(
    probes: _Bytes, query: KnnQuery, params: WarpParams, runtime: Runtime
) -> tuple[NDArray[np.float64], NDArray[np.intp]]: ...
def compute_sift_bins(images: _Floats, sift: Sift, runtime: Runtime) -> _Floats: ...
def compute_sift_descriptors(
    images: _Floats, sift: Sift, mean: _Floats, matrix: _Floats, runtime: Runtime
) -> _Bytes: ...
