"""Each kernel's time for a pair on one core, as a Markdown table: python -m bench.kernels [--yardstick DIR] [NAME]

The yardstick is an optional reference implementation: a directory with a module `yardstick`, whose
`energies(probe, references)` is CTSDP. The variable FACEWARP_YARDSTICK gives the default.
"""

import argparse
import ctypes
import ctypes.util
import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import facewarp as fw
from devtools.paths import DATA_DIRECTORY
from facewarp import _core

from .timing import measure_min_times, measure_subprocess

# The side of the grid, and the parameters.
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "CTSDP": (64, {"method": "ctsdp"}),
    "CTSDP at 32×32": (32, {"method": "ctsdp"}),
    "CTSDP with `band=7`": (64, {"method": "ctsdp", "band": 7}),
    "CTSDP with 5×5 context": (64, {"method": "ctsdp", "context": 5}),
    "the same, with a threshold of 500": (64, {"method": "ctsdp", "context": 5, "threshold": 500}),
    "ZOW, Δ = 10": (64, {"method": "zow", "warp_range": 10}),
    "P2DW": (64, {"method": "p2dw"}),
    "FOSE, Δ = 5": (64, {"method": "fose", "warp_range": 5}),
    "TSDP, Δ = 3": (64, {"method": "tsdp", "warp_range": 3}),
    "TSDP, Δ = 17": (64, {"method": "tsdp", "warp_range": 17}),
    "CTRW-S, one iteration with its set-up": (64, {"method": "ctrws", "iterations": 1}),
    "TRW-S, the same": (64, {"method": "trws", "iterations": 1}),
}
PAIR_COUNTS = {8: 39, 16: 39, 32: 39, 64: 8}


def load_descriptors(side: int) -> np.ndarray:
    paths = [DATA_DIRECTORY / f"orl/s{person}/1.pgm" for person in range(1, 2 + PAIR_COUNTS[side])]
    return fw.DenseSIFT(step=64 // side).transform(paths)


def print_kernel_times(only: str, yardstick: Callable[..., object] | None) -> None:
    print("| method, at 64×64 | ms | × the yardstick |\n| --- | --- | --- |")
    for name, (side, parameters) in CASES.items():
        if only.lower() in name.lower():
            images = load_descriptors(side)
            sides = {"ours": partial(fw.energies, **parameters)} | ({"yardstick": yardstick} if yardstick else {})
            times = measure_min_times({key: partial(run, images[0], images[1:]) for key, run in sides.items()})
            ratio = f"{times['ours'] / times['yardstick']:.2f}" if yardstick else "–"
            print(f"| {name} | {1e3 * times['ours'] / PAIR_COUNTS[side]:.3g} | {ratio} |", flush=True)


def print_small_grid_times() -> None:
    """A cell is one probe pixel with one label."""
    stacks = {str(side): load_descriptors(side) for side in (8, 16, 32)}
    times = measure_min_times({side: partial(fw.energies, stack[0], stack[1:]) for side, stack in stacks.items()}, 25)
    cells = {side: seconds / int(side) ** 4 for side, seconds in times.items()}
    print(
        f"a cell over one at 32×32: {cells['16'] / cells['32']:.2f}× at 16×16, {cells['8'] / cells['32']:.2f}× at 8×8"
    )


def print_thread_scaling() -> None:
    images = load_descriptors(64)
    times = measure_min_times({str(n): partial(fw.energies, images[:4], images[1:], n_jobs=n) for n in (1, 2)}, 5)
    print(f"two threads: {times['1'] / times['2']:.2f}× one")


def print_batch_time() -> None:
    """Mappings for many references, in one call and in a loop, against their energies alone."""
    probe, *references = load_descriptors(64)
    times = measure_min_times(
        {
            "energies": lambda: fw.energies(probe, references),
            "batch": lambda: fw.warp_batch(probe, references, threshold=178, n_jobs=1),
            "loop": lambda: [fw.warp(probe, reference, threshold=178) for reference in references],
        }
    )
    batch, loop = times["batch"] / times["energies"], times["loop"] / times["energies"]
    print(f"mappings over energies: {batch:.2f}× with warp_batch, {loop:.2f}× with a loop over warp")


def print_memory() -> None:
    """The growth of a fresh process's peak, and the whole peak."""
    setup = """
import numpy as np, facewarp as fw
a, b = np.random.default_rng(0).integers(120, 136, (2, 64, 64, 32), np.uint8)
large = np.random.default_rng(0).integers(120, 136, (2, 320, 480, 32), np.uint8)
fw.warp(a[:4, :4], b[:4, :4])
"""
    before = measure_subprocess(setup)[1]
    for call in (
        "fw.energies(a, [b])",
        "fw.warp(a, b)",
        "fw.energies(a, [b], 'trws', iterations=1)",
        "fw.warp(*large, 'tsdp', warp_range=2)",
    ):
        peak = measure_subprocess(setup + call)[1]
        print(f"{call}: {peak - before:.1f} MB more, {peak:.0f} MB in all")


def print_sift_time() -> None:
    """VLFeat (Debian's libvlfeat-dev) with its flat window, the same cells, and no PCA."""
    if not (library := ctypes.util.find_library("vl")):
        print("dense SIFT: install VLFeat to compare")
        return
    vl, describe = ctypes.CDLL(library), fw.DenseSIFT(n_jobs=1).transform
    vl.vl_dsift_new_basic.restype = ctypes.c_void_p
    image = fw.load_image(DATA_DIRECTORY / "orl/s1/1.pgm")[24:88, 14:78].copy()
    floats, vl_filter = image.astype(np.float32), ctypes.c_void_p(vl.vl_dsift_new_basic(64, 64, 1, 2))
    # vl_dsift_set_flat_window is inline, so set its field: it follows eight ints of bounds and five of geometry.
    ctypes.cast(vl_filter, ctypes.POINTER(ctypes.c_int))[13] = 1
    times = measure_min_times(
        {"ours": lambda: describe([image]), "vl": lambda: vl.vl_dsift_process(vl_filter, floats.ctypes)}, 50
    )
    ours, vlfeat_milliseconds = 1e3 * times["ours"], 1e3 * times["vl"]
    print(f"dense SIFT and PCA {ours:.3f} ms, VLFeat {vlfeat_milliseconds:.3f} ms: {ours / vlfeat_milliseconds:.2f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="time only the methods whose name contains this")
    parser.add_argument("--yardstick", metavar="DIR", default=os.environ.get("FACEWARP_YARDSTICK"))
    options = parser.parse_args()
    yardstick_energies = None
    if options.yardstick:
        sys.dont_write_bytecode = True
        sys.path.insert(0, options.yardstick)
        yardstick_energies = importlib.import_module("yardstick").energies
    print(f"instruction sets: {', '.join(_core.INSTRUCTION_SETS)}\n")
    print_kernel_times(options.only, yardstick_energies)
    if not options.only:
        print()
        print_small_grid_times()
        print_thread_scaling()
        print_batch_time()
        print_sift_time()
        print_memory()
