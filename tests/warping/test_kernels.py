"""The kernels' interface: invalid input, limits, threads, pruning, Ctrl-C and fork."""

import multiprocessing
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import facewarp as fw
from facewarp import _core
from facewarp.warping.kernels import KnnQuery, compute_energy_matrix, find_nearest
from facewarp.warping.params import WarpParams, filter_method_params

RNG = np.random.default_rng(0)
PROBE, REFERENCES = RNG.integers(0, 16, (7, 9, 32), np.uint8), RNG.integers(0, 16, (5, 8, 6, 32), np.uint8)


@pytest.mark.parametrize(
    ("changes", "error_type", "message"),
    [
        ({"probe": PROBE.astype(float)}, TypeError, "uint8"),
        ({"probe": PROBE[0]}, ValueError, "shape"),
        ({"probe": PROBE[:0]}, ValueError, "empty"),
        ({"probe": PROBE[..., :30]}, ValueError, "channels"),
        ({"probe": None}, TypeError, "uint8"),
        ({"references": []}, ValueError, "empty"),
        ({"references": PROBE}, ValueError, "shape"),
        ({"references": [PROBE, REFERENCES[0]]}, ValueError, "one size"),
        ({"method": "dtw"}, ValueError, "ctsdp"),
        ({"threshold": -1}, ValueError, "threshold"),
        ({"threshold": float("nan")}, ValueError, "threshold"),
        ({"threshold": 0.7}, ValueError, "threshold"),
        ({"penalty": "10"}, TypeError, "penalty"),
        ({"penalty": 10**7}, ValueError, "penalty"),
        ({"penalty": 10**400}, ValueError, "penalty"),
        ({"context": 2}, ValueError, "context"),
        ({"context": None}, TypeError, "context"),
        ({"method": "trws", "iterations": 0}, ValueError, "iterations"),
        ({"band": -1}, ValueError, "band"),
        ({"method": "tsdp", "band": 3}, ValueError, "no band"),
        ({"n_jobs": 0}, ValueError, "n_jobs"),
    ],
)
def test_energies_rejects_invalid_input(changes, error_type, message):
    with pytest.raises(error_type, match=message) as raised:
        fw.energies(**{"probe": PROBE, "references": REFERENCES} | changes)
    assert isinstance(raised.value, fw.FacewarpError)


def test_energies_rejects_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("FACEWARP_SIMD", "mmx")
    with pytest.raises(fw.InputError, match=_core.INSTRUCTION_SETS[0]):
        fw.energies(PROBE, REFERENCES)


@pytest.mark.parametrize(("method", "side"), [("trws", 256), ("ctsdp", 1024), ("fose", 2048)])
def test_energies_rejects_size_above_memory_limit(method, side):
    image = np.zeros((side, side, 1), np.uint8)
    with pytest.raises(fw.LimitError, match="memory"):
        fw.energies(image, image[None], method)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_tsdp_memory_is_proportional_to_warp_range():
    script = """
import numpy as np, facewarp as fw
image = np.random.default_rng(0).integers(0, 256, (320, 480, 32), np.uint8)
mapping = fw.warp(image, np.roll(image, (1, -2), (0, 1)), "tsdp", warp_range=2).mapping
assert (mapping[:-1, 2:] == np.moveaxis(np.mgrid[1:320, 0:478][::-1], 0, -1)).all()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout) < 300_000


def test_energies_is_independent_of_strides_threads_and_batching():
    expected = fw.energies(PROBE, REFERENCES)
    np.testing.assert_array_equal(fw.energies(np.asfortranarray(PROBE), REFERENCES[::-1], n_jobs=3), expected[::-1])
    np.testing.assert_array_equal(
        fw.energies([PROBE, ~PROBE], REFERENCES, n_jobs=-1), [expected, fw.energies(~PROBE, REFERENCES)]
    )


@pytest.mark.parametrize("method", _core.METHODS)
@pytest.mark.parametrize("reverse", [False, True])
def test_find_nearest_is_independent_of_pruning_and_threads(method, reverse):
    rng, params = (
        np.random.default_rng(1),
        WarpParams(method, **filter_method_params(method, warp_range=2, iterations=3)),
    )
    references = rng.integers(0, 12, (6, 8, 8, 32), np.uint8)[[0, 1, 2, 1, 3, 4, 5, 0]]  # with ties
    probes = references[:3] + rng.integers(0, 3, references[:3].shape, np.uint8)
    views = [references, references[:, :, :4], references[:, :, 4:]] if reverse else [references]
    view_energies = [
        compute_energy_matrix(view, probes, params).T / view[0, ..., 0].size
        if reverse
        else compute_energy_matrix(probes, view, params) / 64
        for view in views
    ]
    energies = np.min(view_energies, axis=0)
    for k in 1, 3, 8:
        order = np.argsort(energies, kind="stable")[:, :k]
        shuffled = rng.permuted(np.tile(np.arange(8 * len(views), dtype=np.uintp), (3, 1)), axis=1)
        for prune, candidates, n_jobs in (False, None, 1), (True, None, 1), (True, shuffled, 1), (True, shuffled, 4):
            actual = find_nearest(probes, KnnQuery(views, k, reverse, prune, candidates), params, n_jobs)
            np.testing.assert_equal(actual, (np.take_along_axis(energies, order, 1), order))


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_energies_stops_on_sigint(n_jobs):
    script = f"""
import os, signal, threading, numpy as np, facewarp as fw
signal.signal(signal.SIGINT, signal.default_int_handler)
images = np.random.default_rng(0).integers(0, 256, (1000, 64, 64, 8), np.uint8)
energies = fw.energies
threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
energies(images, images, "ctrws", n_jobs={n_jobs})
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert process.returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in process.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_energies_uses_threads_in_forked_child():
    expected = fw.energies(PROBE, REFERENCES, n_jobs=2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        actual = pool.apply_async(fw.energies, (PROBE, REFERENCES), {"n_jobs": 2}).get(60)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("method", _core.METHODS)
@pytest.mark.parametrize("name", ["penalty", "warp_range", "band", "iterations"])
def test_energies_rejects_exactly_the_parameters_without_effect(method, name):
    probe, *references = np.random.default_rng(0).integers(0, 40, (9, 12, 12, 8), np.uint8)
    results = []
    for value in 1, 6:  # the namespace bypasses the validation in Python
        params = SimpleNamespace(**vars(WarpParams(method)) | {name: value})
        results.append(compute_energy_matrix(probe[None], np.array(references), params)[0].tolist())
    if results[0] != results[1]:
        assert fw.energies(probe, references, method, **{name: 6}).tolist() == results[1]
    else:
        with pytest.raises(fw.InputError, match=f"has no {name}"):
            fw.energies(probe, references, method, **{name: 6})
