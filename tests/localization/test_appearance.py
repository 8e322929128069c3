import cv2
import numpy as np
import pytest

from facewarp.errors import FacewarpError, InputError
from facewarp.imaging.geometry import SimilarityTransform, to_complex, to_xy
from facewarp.io.models import read_arrays, write_arrays
from facewarp.io.pts import read_pts
from facewarp.localization import AppearanceModel, Markup, locate

MARKUP = Markup(tuple(range(10)), (0, 1), (2, 3))


def draw_cartoon(rng):
    """Two dark eyes under brows, with their corners and a ring of other points."""
    ring = [(-0.9, -0.5), (0, -0.5), (0.9, -0.5), (-0.9, 0.3), (0, 0.3), (0.9, 0.3)]
    points = 100 + 60 * np.array([(-0.7, 0), (-0.3, 0), (0.3, 0), (0.7, 0), *ring])
    points[:4, 0] += rng.normal(0, 1.5) * np.array([-1, 1, -1, 1])
    image = np.full((200, 200), 190, np.uint8)
    for (x0, y), (x1, _) in points[:2], points[2:4]:
        cv2.ellipse(image, (((x0 + x1) / 2, y), (x1 - x0, rng.uniform(8, 14)), 0), int(rng.integers(20, 90)), -1)
        cv2.line(image, (int(x0), 80), (int(x1), 80), int(rng.integers(20, 150)), 4)
    return cv2.GaussianBlur(image, (0, 0), 1.5), points


def format_pts(points):
    return f"version: 1\nn_points: {len(points)}\n{{\n" + "".join(f"{x + 1} {y + 1}\n" for x, y in points) + "}\n"


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("cartoons"), np.random.default_rng(0)
    for number in range(12):
        image, points = draw_cartoon(rng)
        cv2.imwrite(str(directory / f"{number}.png"), image)
        (directory / f"{number}.pts").write_text(format_pts(points))
    AppearanceModel.train(sorted(directory.glob("*.png")), markup=MARKUP).save(directory / "model.npz")
    return directory / "model.npz"


def test_fit_converges_from_approximate_eyes(model_file):
    model, rng = AppearanceModel.load(model_file), np.random.default_rng(1)
    fit = model.fit(draw_cartoon(rng)[0], (75, 96), (133, 105))
    assert (*fit.left_eye, *fit.right_eye) == pytest.approx((70, 100, 130, 100), abs=1)
    assert fit.confidence > 0.9
    assert model.fit(rng.integers(0, 256, (200, 200), np.uint8), (70, 100), (130, 100)).confidence < 0.2


@pytest.mark.parametrize("pipeline", ["default", "paper"])
def test_locate_keeps_detected_eyes_after_poor_fit(portrait, model_file, pipeline):
    actual = locate(portrait, pipeline=pipeline, appearance=model_file)
    assert not actual.evidence.fitted_shape
    assert actual == locate(portrait) if pipeline == "default" else not actual.refined


def test_fit_generalizes_to_unseen_people(data):
    model = AppearanceModel.train(sorted(data.glob("canada/*.jpg")))
    errors = []
    for path in sorted(data.glob("london/*_03.jpg"))[:10]:
        left, right = read_pts(path.with_suffix(".pts"))[[[18, 22], [23, 27]]].mean(axis=1)
        fit = model.fit(path, (left.real + 7, left.imag - 7), (right.real + 7, right.imag + 7))
        errors.append(max(abs(complex(*fit.left_eye) - left), abs(complex(*fit.right_eye) - right)))
    assert np.median(errors) < 4


def test_load_rejects_damaged_model(model_file, tmp_path):
    arrays = read_arrays(model_file)
    for key in [key for key in arrays if key[-1] not in "12"]:
        for damage in None, np.zeros((3, 1)), np.array("text"), arrays[key] * np.nan:
            changed = {**arrays, key: damage}
            kept = {name: value for name, value in changed.items() if value is not None}
            write_arrays(tmp_path / "bad.npz", kept, overwrite=True)
            with pytest.raises(InputError, match=r"bad\.npz"):
                AppearanceModel.load(tmp_path / "bad.npz")
    (tmp_path / "bad.npz").write_bytes(model_file.read_bytes()[:999])
    for path in tmp_path / "bad.npz", tmp_path / "absent.npz":
        with pytest.raises(FacewarpError, match=path.name):
            AppearanceModel.load(path)


def test_train_rejects_unusable_annotations():
    image, points = draw_cartoon(np.random.default_rng(0))
    for landmarks, markup, cause in [
        ([points] * 4, MARKUP, "at least 5"),
        ([points] * 5, None, "markup="),
        ([points] * 5, MARKUP, "all alike"),
        ([points] * 4 + [points[:9]], MARKUP, "9 points"),
        ([points + 500] * 5, MARKUP, "inside the photo"),
        ([points] * 5, Markup((0, 99), (0, 1), (2, 3)), "not among"),
        ([points] * 5, Markup((), (0, 1), (2, 3)), "too small a region"),
        (None, MARKUP, "landmarks="),
    ]:
        with pytest.raises(InputError, match=cause):
            AppearanceModel.train([image] * 5, landmarks, markup)


def test_whole_face_model_improves_landmarks_of_unseen_people(data):
    paths = sorted(data.glob("london/*_03.jpg"))
    model = AppearanceModel.train(paths[:40], region="all", resolutions=(12, 24))
    mean_shape = to_complex(model.synthesize().shape)
    errors = []
    for path in paths[40:60]:
        expected = read_pts(path.with_suffix(".pts"))
        corners = [[18, 22], [23, 27]]
        eyes = expected[corners].mean(axis=1) + np.array([5 - 5j, 5 + 5j])
        initial = SimilarityTransform.from_point_pairs(mean_shape[corners].mean(axis=1), eyes).apply_complex(mean_shape)
        actual = to_complex(model.fit(path, *map(to_xy, eyes)).shape)
        errors.append([np.abs(shape - expected).mean() for shape in (initial, actual)])
    initial_error, fitted_error = np.median(errors, axis=0)
    assert fitted_error < 0.6 * initial_error


def test_train_options_set_landmarks_resolution_and_modes(tmp_path):
    rng = np.random.default_rng(0)
    images, point_sets = zip(*(draw_cartoon(rng) for _ in range(8)), strict=True)
    chin = [[100, 100 + 60 * 2.2]]  # outside the default patch of three eye distances
    landmarks = [np.vstack([points, chin]) for points in point_sets]
    model = AppearanceModel.train(images, landmarks, MARKUP, region=[4, 6, 10], resolutions=[16], max_modes=2)
    AppearanceModel.shipped().save(tmp_path / "model.npz")
    model.save(tmp_path / "model.npz")
    loaded = AppearanceModel.load(tmp_path / "model.npz")
    assert loaded.mode_count == 2
    synthesis = loaded.synthesize([1])
    assert synthesis.shape[2:4].mean(axis=0) - synthesis.shape[:2].mean(axis=0) == pytest.approx((16, 0), abs=0.5)
    np.testing.assert_array_equal(synthesis.image, model.synthesize([1]).image)
    np.testing.assert_allclose(
        loaded.fit(images[0], (72, 98), (131, 102)).shape, landmarks[0][[0, 1, 2, 3, 4, 6, 10]], atol=4
    )


def test_synthesize_reconstructs_fitted_image(model_file):
    model = AppearanceModel.load(model_file)
    rng = np.random.default_rng(2)
    errors = []
    for _ in range(6):
        image, _ = draw_cartoon(rng)
        expected = image[10:190, 10:190].astype(float)  # three eye distances of 60 pixels, centered on the eyes
        fit = model.fit(image, (70, 100), (130, 100))
        syntheses = model.synthesize(resolution=60), model.synthesize(fit.parameters, resolution=60)
        errors.append([np.sqrt(np.mean((s.image - expected)[s.mask] ** 2)) for s in syntheses])
    mean_error, fitted_error = np.mean(errors, axis=0)
    assert fitted_error < min(0.9 * mean_error, 12)


def test_bundled_model_synthesizes_dark_eyes():
    image, mask, _ = AppearanceModel.shipped().synthesize()
    assert image.shape == (108, 108)
    assert max(image[53, 36], image[53, 71]) < np.percentile(image[mask], 15)


def test_plot_modes_draws_synthesized_images(model_file):
    model = AppearanceModel.load(model_file)
    panels = model.plot_modes(2, deviation=1.5).axes
    assert len(panels) == 6
    np.testing.assert_array_equal(panels[3].images[0].get_array(), model.synthesize([0, -1.5], resolution=96).image)


@pytest.mark.parametrize("parameters", [[0] * 99, [np.nan], [[1]], "text", None, [1e9]])
def test_synthesize_rejects_invalid_parameters(parameters):
    with pytest.raises(InputError, match="parameters"):
        AppearanceModel.shipped().synthesize(parameters)


@pytest.mark.parametrize(
    "options",
    [
        {"resolutions": []},
        {"resolutions": [20, 11]},
        {"resolutions": 20},
        {"resolutions": [256]},
        {"max_modes": 0},
        {"retained_variance": 1},
        {"region": "face"},
        {"region": [1.5]},
    ],
    ids=str,
)
def test_train_names_invalid_option(options):
    rng = np.random.default_rng(0)
    images, landmarks = zip(*(draw_cartoon(rng) for _ in range(5)), strict=True)
    with pytest.raises(InputError, match=next(iter(options))):
        AppearanceModel.train(images, landmarks, MARKUP, **options)
