"""`warp`, `warp_batch`, `warp_costs` and `Alignment`, against known deformations."""

import pickle
import subprocess
import sys

import cv2
import numpy as np
import pytest
from oracle import make_grid

import facewarp as fw
from facewarp import _core
from facewarp.io.images import read_gray, read_image
from facewarp.warping.params import TREE_AND_GRAPH_METHODS
from facewarp.warping.plotting import plot_alignments

BACKGROUND_SHIFT, FOREGROUND_SHIFT = 6, 30


@pytest.fixture(scope="module")
def face(portrait):
    return cv2.resize(read_gray(portrait)[100:340, 145:385], (64, 64), interpolation=cv2.INTER_AREA)


def make_texture(shape_hw, seed=0):
    """Return noise with detail at every scale."""
    rng = np.random.default_rng(seed)
    octaves = [rng.random((shape_hw[0] // scale + 2, shape_hw[1] // scale + 2)) for scale in (2, 5, 13, 31)]
    return (sum(cv2.resize(octave, shape_hw[::-1]) for octave in octaves) * 63).astype(np.uint8)


@pytest.fixture(scope="module")
def stereo_pair():
    """A square at rows 60 to 140 and columns 100 to 180 of the probe moves further right than its background."""
    background, foreground = make_texture((200, 300 + BACKGROUND_SHIFT)), make_texture((80, 80), seed=1)
    probe, reference = background[:, BACKGROUND_SHIFT:].copy(), background[:, :300].copy()
    probe[60:140, 100:180] = foreground
    reference[60:140, 100 + FOREGROUND_SHIFT : 180 + FOREGROUND_SHIFT] = foreground
    return probe, reference


def deform(image, flow):
    """Return the probe whose flow to `image` is `flow`."""
    positions = (make_grid(*image.shape[:2]) + flow).astype(np.float32)
    return cv2.remap(image, positions, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)


@pytest.mark.parametrize("method", ["ctsdp", "ctrws"])
@pytest.mark.parametrize("size", [None, 64])
def test_warp_recovers_smooth_deformation_of_face(face, method, size):
    x, y = np.moveaxis(make_grid(64, 64), -1, 0)
    expected = np.dstack([x + 3 * np.sin(y / 10), y + 2.5 * np.sin(x / 12 + 1)]).clip(0, 63)
    alignment = fw.warp(deform(face, expected - make_grid(64, 64)), face, method, size=size)
    assert np.linalg.norm(alignment.mapping - expected, axis=-1).mean() < 1
    assert (alignment.lower_bound is None) == (method == "ctsdp")


@pytest.mark.parametrize("method", TREE_AND_GRAPH_METHODS)
def test_warp_recovers_large_deformation_to_subpixel_precision(method):
    reference = make_texture((241, 323))
    x, y = np.moveaxis(make_grid(241, 323), -1, 0)
    expected = np.dstack([40.3 + 4 * np.sin(y / 50), -21.6 + 0.03 * x])
    flow = fw.warp(deform(reference, expected) // 2 + 20, reference, method).flow
    assert flow.dtype == np.float32
    assert np.linalg.norm(flow - expected, axis=-1)[30:, :270].mean() < 0.3


def test_warp_preserves_motion_boundary(stereo_pair):
    flow = fw.warp(*stereo_pair).flow
    assert np.abs(flow[75:125, 115:165] - (FOREGROUND_SHIFT, 0)).max() < 1
    assert np.abs(flow[:, :85] - (BACKGROUND_SHIFT, 0)).max() < 1


def test_consistency_mask_rejects_occluded_pixels(stereo_pair):
    mask = fw.warp(*stereo_pair).consistency_mask
    assert (mask.shape, mask.dtype) == ((200, 300), bool)
    assert mask[:, :90].all()
    assert mask[70:130, 110:170].all()
    assert mask[70:130, 184:200].mean() < 0.2  # hidden behind the square in the reference
    assert not mask[:, -4:].any()  # outside the reference


@pytest.mark.parametrize("options", [{"size": 64, "method": "tsdp"}, {"flow": (8, 0)}])
def test_consistency_mask_on_single_grid_rejects_pixels_that_leave(options):
    texture = make_texture((64, 72))
    mask = fw.warp(texture[:, 8:], texture[:, :64], **options).consistency_mask
    assert mask[:, 4:50].all()
    assert mask[:, 59:].mean() < 0.1


@pytest.mark.parametrize("method", _core.METHODS)
@pytest.mark.parametrize("shape", [(20, 31), (113, 92), (1, 1), (1, 150)])
@pytest.mark.parametrize("size", [None, 24])
def test_warp_maps_image_with_uniform_region_to_itself(face, method, shape, size):
    image = cv2.resize(face, shape[::-1])
    image[: len(image) // 2] = 0
    alignment = fw.warp(image, image, method, size=size)
    assert alignment.energy == 0
    assert not alignment.flow.any()
    assert alignment.consistency_mask.all()
    np.testing.assert_array_equal(alignment.mapping, make_grid(*shape))
    np.testing.assert_array_equal(alignment.warped, image)


@pytest.mark.parametrize("method", _core.METHODS)
def test_warp_with_size_has_the_energy_of_the_kernel(face, method):
    descriptors = fw.DenseSIFT(size=(20, 24)).transform([face, face[::-1]])
    expected = fw.energies(descriptors[0], descriptors[1:], method, threshold=255)[0]
    assert fw.warp(face, face[::-1], method, size=(20, 24)).energy == expected


@pytest.mark.parametrize(
    "options",
    [
        {"band": (12, 0)},
        {"method": "tsdp", "warp_range": (12, 0)},
        {"method": "p2dw", "band": (12, 0)},
        {"band": (12, 0), "context": 3},
    ],
)
def test_warp_limits_displacement_in_pixels(stereo_pair, options):
    flow = fw.warp(*stereo_pair, **options).flow
    assert BACKGROUND_SHIFT - 2 < np.median(flow[..., 0]) <= np.abs(flow[..., 0]).max() <= 12
    assert not flow[..., 1].any()


@pytest.mark.parametrize("size", [None, (40, 100)])
def test_warp_searches_around_given_flow(size):
    reference = make_texture((80, 400))
    probe = np.roll(reference, -160, axis=1)
    flow = fw.warp(probe, reference, flow=np.full((80, 400, 2), (156, 2)), band=5, size=size).flow
    np.testing.assert_allclose(flow[8:-8, 20:200], np.full((64, 180, 2), (160, 0)), atol=1e-3)


def test_warp_converts_given_flow_between_different_sizes():
    probe = make_texture((40, 60))
    expected = (make_grid(40, 60) + 0.5) * (1, 2) + (6, -9)
    alignment = fw.warp(probe, cv2.resize(probe, (120, 120)), flow=expected, band=0)
    np.testing.assert_allclose(alignment.flow, expected, atol=1e-3)


def test_transfer_interpolates_flow(stereo_pair):
    alignment = fw.warp(*stereo_pair)
    flow = alignment.flow
    points = np.array([[179, 100], [179.25, 100], [100, 59.5], [-10, 500]])
    displacements = [
        flow[100, 179],
        0.75 * flow[100, 179] + 0.25 * flow[100, 180],
        flow[59:61, 100].mean(0),
        flow[-1, 0],
    ]
    np.testing.assert_allclose(alignment.transfer(points), points + displacements, atol=1e-5)
    assert alignment.transfer(np.empty((0, 2))).shape == (0, 2)


@pytest.mark.parametrize("context", [1, 3, 5])
def test_cost_map_sums_to_energy_of_zow(face, context):
    alignment = fw.warp(face[:40, 10:], face[4:, :50], "zow", context=context, warp_range=3)
    assert alignment.cost_map.sum() == alignment.energy > 0


@pytest.mark.parametrize("size", [None, (64, 53)])
def test_alignment_handles_images_of_different_sizes(portrait, size):
    image = read_image(portrait)
    probe = cv2.resize(image[100:340, 150:390], (100, 120), interpolation=cv2.INTER_AREA)
    reference = image[120:360, 130:370]
    alignment = fw.warp(probe, reference, size=size)
    assert alignment.mapping.shape == (120, 100, 2)
    np.testing.assert_allclose(alignment.mapping[60, 50], (140, 100), atol=4)
    np.testing.assert_allclose(alignment.transfer([50, 60]), alignment.mapping[60, 50], atol=0.51)
    np.testing.assert_array_equal(alignment.warped, reference[alignment.mapping[..., 1], alignment.mapping[..., 0]])
    mask = np.zeros((480, 720), bool)  # the right half of the reference, at another resolution
    mask[:, 360:] = True
    warped_mask = alignment.apply(mask)
    assert warped_mask.dtype == bool
    np.testing.assert_array_equal(warped_mask, alignment.mapping[..., 0] >= 120)


def test_warp_compares_raw_descriptors_at_their_own_sizes():
    reference = fw.quantize(np.random.default_rng(0).normal(size=(12, 15, 11)))
    alignment = fw.warp(reference[2:9, 3:8], reference)
    np.testing.assert_array_equal(alignment.mapping, make_grid(7, 5) + np.array([3, 2]))
    assert alignment._repr_png_().startswith(b"\x89PNG")


def stack_neighbors(images):
    return np.stack([np.roll(images, shift, (1, 2)) for shift in np.ndindex(3, 3)], -1)


@pytest.mark.parametrize("size", [None, 64])
@pytest.mark.parametrize(
    "descriptor", ["grey", "sobel", "paper", "face", fw.DenseSIFT(cell=3), fw.DenseSIFT(step=2), stack_neighbors]
)
def test_warp_finds_shift_with_each_descriptor(face, descriptor, size):
    alignment = fw.warp(face, np.roll(face, 4, axis=1), descriptor=descriptor, size=size, penalty=5)
    assert np.median((alignment.mapping - make_grid(64, 64))[..., 0]) == 4


def test_warp_uses_refitted_projection(face):
    sift = fw.DenseSIFT(refit=True).fit([face])
    descriptors = sift.transform([face, face.T])
    assert fw.warp(face, face.T, "zow", descriptor=sift).energy == fw.energies(
        descriptors[0], descriptors[1:], "zow", threshold=255
    )


@pytest.mark.parametrize("options", [{}, {"method": "ctrws"}, {"size": 24}, {"flow": (6, 0), "size": 40}])
def test_warp_batch_matches_single_pairs(stereo_pair, options):
    probe, reference = stereo_pair
    references = [reference, probe[::-1], reference // 2]
    for actual, image in zip(fw.warp_batch(probe, references, n_jobs=3, **options), references, strict=True):
        expected = fw.warp(probe, image, n_jobs=1, **options)
        np.testing.assert_equal((actual.energy, actual.flow), (expected.energy, expected.flow))


def test_alignment_is_independent_of_later_changes_to_inputs(face):
    reference = face.copy()
    alignment = fw.warp(face, reference)
    reference[:] = 0
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(alignment)).warped, face)


@pytest.mark.parametrize("method", TREE_AND_GRAPH_METHODS)
def test_warp_costs_denoises_labels(method):
    rng = np.random.default_rng(0)
    expected = np.where(np.arange(30) < 12, -20, -13) * np.ones((20, 1), int)
    costs = rng.integers(0, 60, (20, 30, 1, 11)) + 35 * (np.arange(-21, -10) != expected[..., None, None])
    assert (costs.argmin(-1)[..., 0] - 21 != expected).mean() > 0.3
    labeling = fw.warp_costs(costs, method, flow=(-16, 0), penalty=30, discontinuity_penalty=60)
    assert (labeling.flow[..., 0] != expected).mean() < 0.05
    assert not labeling.flow[..., 1].any()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_warp_memory_is_linear_in_pixels():
    script = """
import numpy as np, facewarp as fw
def read_peak_bytes():
    return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
image = np.random.default_rng(0).integers(0, 256, (1000, 2000), np.uint8)
fw.warp(image[:99, :99], image[:99, :99])
before = read_peak_bytes()
fw.warp(image, np.roll(image, 16, 1), n_jobs=2).flow
print((read_peak_bytes() - before) / image.size)
"""
    assert float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout) < 100


def test_plot_alignments_uses_one_color_range(face):
    alignments = fw.warp_batch(face, [face, face[::-1]])
    similarity_panels = plot_alignments(alignments).axes[3::5]
    assert [panel.images[0].get_clim() for panel in similarity_panels] == [(0, alignments[1].cost_map.max())] * 2


def test_plot_has_the_panels_of_the_paper(face):
    titles = [axes.get_title() for axes in fw.warp(face, face[::-1]).plot().axes]
    assert titles == ["probe", "warped reference", "deformation", "similarity", "reference"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda face: fw.warp(face, "absent.png"), "absent.png"),
        (lambda face: fw.warp(face, np.full((9, 9), np.nan)), "NaN"),
        (lambda face: fw.warp(face, face, descriptor="hog"), "descriptor"),
        (lambda face: fw.warp(face, face, descriptor=lambda images: images / 2), "uint8"),
        (lambda face: fw.warp(face, face, descriptor=lambda images: images[:1, ..., None]), "length 2"),
        (lambda face: fw.warp(face, face, descriptor=fw.DenseSIFT(size=32)), "pass size"),
        (lambda face: fw.warp(face, face, descriptor=fw.DenseSIFT(refit=True)), "not fitted"),
        (lambda face: fw.warp(face, face, size=(0, 4)), "size"),
        (lambda face: fw.warp(face, face, "fose", warp_range=(1, 2)), "warp_range"),
        (lambda face: fw.warp(face, face, "zow", flow=(0, 0)), "flow needs"),
        (lambda face: fw.warp(face, face, flow=np.zeros((3, 3, 2))), "flow must have shape"),
        (lambda face: fw.warp(face, face, flow=(np.nan, 0)), "flow contains NaN"),
        (lambda face: fw.warp(face, face, size=8, discontinuity_penalty=9), "discontinuity_penalty"),
        (lambda face: fw.warp(face, face).transfer([1, 2, 3]), "points"),
        (lambda face: fw.warp_batch(face, face), "in a list"),
        (lambda face: fw.warp_batch(face, [face, face[1:]], flow=(0, 0)), "one size"),
        (lambda face: fw.warp_costs(np.ones((4, 4, 2, 3))), "shape"),
        (lambda face: fw.warp_costs(np.full((4, 4, 3, 3), 0.5)), "integers"),
        (lambda face: fw.warp_costs(np.full((4, 4, 3, 3), 70_000)), "integers"),
        (lambda face: fw.warp_costs(np.ones((4, 4, 3, 3)), "zow"), "method"),
        (lambda face: fw.quantize(face[..., None]), "low and high"),
        (lambda face: fw.quantize(face, 3, 3), "below high"),
    ],
)
def test_invalid_input_raises_error_that_names_it(face, call, message):
    with pytest.raises(fw.FacewarpError, match=message):
        call(face)
