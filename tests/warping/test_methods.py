"""Each kernel against the oracle and exhaustive search, on every instruction set."""

import itertools
import os
import sys

import cv2
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import facewarp as fw
from facewarp import _core
from facewarp.warping.kernels import CenteredBand, FlowParams, Runtime
from facewarp.warping.params import TREE_AND_GRAPH_METHODS, WarpParams, filter_method_params

EXACT_METHODS = ["none", "zow", "p2dw", "fose", "tsdp", "ctsdp"]
RUNTIMES = [Runtime(1, name) for name in _core.INSTRUCTION_SETS]
SEEDS = st.integers(0, 2**32)


def run_everywhere(function, *arguments):
    """Return the result of a core function, after checking that every instruction set gives the same one."""
    first, *others = (function(*arguments, runtime) for runtime in RUNTIMES)
    for other in others:
        np.testing.assert_equal(other, first)
    return first


def solve(method, probe, reference, **parameters):
    """Return the energy, the mapping and the bounds, after checking that the energy is the same without a mapping."""
    params = WarpParams(method, **filter_method_params(method, **parameters))
    references = np.stack([~reference, reference])  # the first one leaves stale data in the buffers
    result = run_everywhere(_core.align_images, probe, references, params, None)[1]
    assert run_everywhere(_core.compute_energies, probe[None], references, params)[0, 1] == result[0]
    return result


def choose(rng, options):
    return options[rng.integers(len(options))]


def generate_case(seed, shapes=None):
    """Return images that are long on one axis, so that they span several vectors and the oracle stays fast."""
    rng = np.random.default_rng(seed)
    if shapes is None:
        max_shape = [rng.choice([5, 12, 40, 75]), 5]
        shapes = rng.permuted([max_shape], axis=1) if rng.random() < 0.7 else np.array([[9, 9]])
        shapes = rng.integers(1, np.repeat(shapes, 2, axis=0) + 1)
        shapes = choose(rng, [shapes, shapes[[0, 0]], np.maximum(shapes, (shapes[1] + 1) // 2)])
    channel_count, value_count = rng.choice([1, 2, 8, 9, 30, 32, 70]), rng.choice([4, 16, 256])
    probe, reference = (rng.integers(0, value_count, (*shape, channel_count), np.uint8) for shape in shapes)
    allows_band = (np.array(reference.shape) <= 2 * np.array(probe.shape)).all()
    parameters = {
        "threshold": choose(rng, [None, 0, 30, 178, 178, 400, 2000]),
        "penalty": choose(rng, [0, 1, 3, 10, 10, 200, 40_000]),
        "warp_range": choose(rng, [0, 1, 2, 5, 100]),
        "band": choose(rng, [None, None, None, 0, 1, 2, 3, 7, 12, (9, 0), (1, 4)]) if allows_band else None,
        "context": choose(rng, [1, 1, 3, 5]),
    }
    return probe, reference, parameters


def get_max_distance(probe, threshold):
    return 255 * probe.shape[2] if threshold is None else min(threshold, 255 * probe.shape[2])


@pytest.mark.parametrize("method", EXACT_METHODS)
@settings(max_examples=80)
@given(seed=SEEDS)
def test_exact_method_matches_oracle(method, seed):
    probe, reference, parameters = generate_case(seed)
    if method in ("zow", "tsdp") and seed % 3 == 0:
        parameters["warp_range"] = parameters["warp_range"], seed % 4
    problem = oracle.Problem(
        probe, reference, **filter_method_params(method, **parameters) | {"penalty": parameters["penalty"]}
    )
    energy, mapping, bounds = solve(method, probe, reference, **parameters)
    assert energy == pytest.approx(problem.compute_energy(method), rel=1e-14)
    assert bounds == []
    labels = problem.to_labels(mapping)
    if method in ("none", "zow"):
        assert np.take_along_axis(problem.compute_zow_costs(method), labels[..., None], 2).sum() == energy
    elif method in ("tsdp", "ctsdp"):
        expected = problem.compute_tree_energies(method == "ctsdp")
        np.testing.assert_array_equal(problem.evaluate_stems(labels, method == "ctsdp"), expected)
    else:
        assert problem.evaluate_strips(labels, method) == energy


@pytest.mark.parametrize("method", ["trws", "ctrws"])
@settings(max_examples=60)
@given(seed=SEEDS)
def test_message_passing_matches_oracle(method, seed):
    probe, reference, parameters = generate_case(seed)
    problem, constrained = oracle.Problem(probe, reference, **parameters), method == "ctrws"
    energy, mapping, bounds = solve(method, probe, reference, iterations=3, **parameters)
    cap = 16 * (get_max_distance(probe, parameters["threshold"]) + 2 * problem.penalty) if constrained else np.inf
    assert bounds == list(problem.iterate_lower_bounds(constrained, cap, len(bounds)))
    assert bounds == sorted(bounds)
    assert bounds[-1] <= energy == problem.compute_grid_energy(problem.to_labels(mapping), constrained)


@pytest.mark.parametrize("method", TREE_AND_GRAPH_METHODS)
@settings(max_examples=50)
@given(seed=SEEDS)
def test_centered_band_matches_oracle(method, seed):
    probe, reference, parameters = generate_case(seed)
    rng = np.random.default_rng(seed)
    spread = choose(rng, [0, 1, 2, 6, 30])
    centers = rng.integers(-spread, spread + 1, (*probe.shape[:2], 2), np.int32)
    radius = choose(rng, [(0, 0), (1, 1), (0, 4), (3, 2), (7, 2), (9, 0), (20, 1), (40, 0)])
    band = CenteredBand(centers, radius, choose(rng, [0, 7, 100, 300, 10**8]))
    threshold, penalty = get_max_distance(probe, parameters["threshold"]), parameters["penalty"]
    params = WarpParams(method, **filter_method_params(method, threshold=threshold, penalty=penalty, iterations=2))
    costs = oracle.compute_cost_volume(probe, reference, centers, radius, threshold, outside_cost=threshold)
    problem, constrained = oracle.CenteredProblem(costs, centers, penalty, band.discontinuity_penalty), method[0] == "c"

    result = run_everywhere(_core.align_images, probe, np.stack([~reference, reference]), params, band)[1]
    np.testing.assert_equal(run_everywhere(_core.align_cost_volume, costs.astype(np.uint16), params, band), result)
    energy, mapping, bounds = result
    labels = problem.to_labels(mapping)
    if method in ("tsdp", "ctsdp"):
        expected = problem.compute_tree_energies(constrained)
        assert energy == pytest.approx(expected.mean(), rel=1e-14)
        np.testing.assert_array_equal(problem.evaluate_stems(labels, constrained), expected)
    else:
        assert bounds == list(problem.iterate_lower_bounds(constrained, np.inf, len(bounds)))
        assert bounds[-1] <= energy == problem.compute_grid_energy(labels, constrained)


@pytest.mark.parametrize("method", TREE_AND_GRAPH_METHODS)
@pytest.mark.parametrize(
    ("shape", "max_displacement"),
    [
        ((1, 1, 1), (np.inf, np.inf)),
        ((21, 67, 30), (np.inf, np.inf)),
        ((131, 18, 8), (np.inf, np.inf)),
        ((9, 70, 3), (10.5, 0)),
    ],
)
def test_coarse_to_fine_matches_oracle(method, shape, max_displacement):
    noise = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    source = cv2.blur(noise[0].reshape(shape[0], -1), (1, 3)).reshape(shape)
    target = np.roll(source, (2, -9), (0, 1)) // 8 * 7 + noise[1] // 8
    target[: shape[0] // 3] = source[: shape[0] // 3]
    params = FlowParams(method, 50 * shape[2], 4 * shape[2], 40 * shape[2], max_displacement, 2)

    def solve_strip(costs, centers):
        options = filter_method_params(method, penalty=params.penalty, iterations=params.iterations)
        return fw.warp_costs(
            costs, method, flow=centers, discontinuity_penalty=params.discontinuity_penalty, **options
        )[:2]

    (energy, _, _), forward, backward = run_everywhere(
        _core.compute_flows, source, np.stack([~target, target]), params
    )[1]
    expected = oracle.compute_flows(source, target, params.threshold, max_displacement, solve_strip)
    np.testing.assert_equal((forward, backward, energy), expected)


@settings(max_examples=25)
@given(seed=SEEDS, shapes=st.sampled_from([((2, 3), (2, 3)), ((3, 2), (3, 2)), ((2, 2), (3, 4)), ((3, 3), (1, 3))]))
def test_tiny_grids_match_exhaustive_search(seed, shapes):
    probe, reference, parameters = generate_case(seed, shapes)
    parameters["band"] = None
    problem = oracle.Problem(probe, reference, **parameters)
    pixel_count = problem.height * problem.width
    labels = np.indices([len(problem.u)] * pixel_count).reshape(pixel_count, -1).T.reshape(-1, *probe.shape[:2])
    indices = np.arange(problem.height)[:, None], np.arange(problem.width), labels

    def compute_energy(method):
        return solve(method, probe, reference, **parameters)[0]

    assert compute_energy("zow") == problem.compute_zow_costs("zow")[indices].sum((1, 2)).min()
    for constrained, tree_method, graph_method in [(False, "tsdp", "trws"), (True, "ctsdp", "ctrws")]:
        data = problem.get_tree_distances(constrained)[indices].sum((1, 2))
        branches = data + problem.sum_edges(labels, oracle.RIGHT, constrained).sum(1)
        minima = (branches[:, None] + problem.sum_edges(labels, oracle.DOWN, constrained)).min(0)
        np.testing.assert_array_equal(problem.compute_tree_energies(constrained), minima)
        assert compute_energy(tree_method) == pytest.approx(minima.mean(), rel=1e-14)
        energy, _, bounds = solve(graph_method, probe, reference, **parameters)
        assert bounds[-1] <= problem.compute_grid_energy(labels, constrained).min() <= energy

    column_costs = problem.distances[indices].sum((1, 2)) + problem.sum_edges(labels, oracle.DOWN, True).sum(1)
    for method, max_deviation in [("p2dw", 0), ("fose", problem.warp_range)]:
        minimum = np.inf
        for centers in itertools.product(range(problem.target_width), repeat=problem.width):
            deformations, deviations = np.abs(np.diff(centers) - 1), np.abs(problem.u[labels] - centers)
            is_feasible = (deviations.max((1, 2)) <= max_deviation) & (deformations <= 1).all()
            costs = column_costs + problem.penalty * problem.height * deformations.sum()
            minimum = costs.min(where=is_feasible, initial=minimum)
        assert compute_energy(method) == minimum


@pytest.mark.parametrize("method", ["tsdp", "ctsdp"])
@settings(max_examples=40)
@given(seed=SEEDS, reference_count=st.integers(2, 19))
def test_batched_references_have_independent_energies(method, seed, reference_count):
    probe, reference, parameters = generate_case(seed)
    references = np.random.default_rng(seed).permuted(np.stack([reference] * reference_count), axis=2)
    references[::3] //= 2
    params = WarpParams(method, **filter_method_params(method, **parameters))
    expected = [energy for energy, *_ in _core.align_images(probe, references, params, None, RUNTIMES[0])]
    assert run_everywhere(_core.compute_energies, probe[None], references, params)[0].tolist() == expected


@pytest.mark.parametrize("shapes", [((3, 7), (3, 70)), ((7, 3), (70, 3))])
def test_band_on_much_larger_reference_needs_unconstrained_method(shapes):
    probe, reference = (np.random.default_rng(0).integers(0, 16, (*shape, 8), np.uint8) for shape in shapes)
    problem = oracle.Problem(probe, reference, band=2, context=3)
    energy, mapping, bounds = solve("trws", probe, reference, band=2, context=3, iterations=2)
    assert bounds == list(problem.iterate_lower_bounds(False, np.inf, len(bounds)))
    assert energy == problem.compute_grid_energy(problem.to_labels(mapping), False)
    with pytest.raises(fw.InputError, match="twice its size"):
        fw.energies(probe, [reference], "ctsdp", band=2)


@pytest.mark.parametrize("shape", [(48, 12), (96, 6)])
def test_ctsdp_stays_exact_when_16_bits_saturate(shape):
    probe = np.random.default_rng(0).integers(0, 256, (*shape, 32), np.uint8)
    rolled = np.roll(probe, shape[0] // 3, axis=0)
    expected = oracle.Problem(probe, rolled, threshold=1000).compute_energy("ctsdp")
    assert expected > 65_535
    assert solve("ctsdp", probe, rolled, threshold=1000)[0] == pytest.approx(expected, rel=1e-14)


@pytest.mark.skipif("avx2" not in _core.INSTRUCTION_SETS, reason="the reference implementation needs AVX2")
@pytest.mark.parametrize("step", [1, 2])
def test_ctsdp_matches_reference_implementation_on_faces(data, step, monkeypatch):
    monkeypatch.syspath_prepend(os.environ.get("FACEWARP_YARDSTICK") or pytest.skip("FACEWARP_YARDSTICK is not set"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    import yardstick

    paths = [data / f"orl/s{index // 2}/{index % 2 + 1}.pgm" for index in range(2, 7)]
    probe, *references = fw.DenseSIFT(step=step).transform(paths)
    for name in _core.INSTRUCTION_SETS:
        monkeypatch.setenv("FACEWARP_SIMD", name)
        np.testing.assert_array_equal(fw.energies(probe, references), yardstick.energies(probe, np.array(references)))
