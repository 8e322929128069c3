import multiprocessing
import pickle
import sys

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import facewarp as fw
from facewarp._core import METHODS
from facewarp.evaluation import evaluate, read_task
from facewarp.io.images import read_image


def add_gradients(images):
    return fw.quantize(np.stack([images / 4, *np.gradient(images.astype(float), axis=(1, 2))], -1), -64, 64)


@pytest.fixture
def faces(orl):
    """Three photos of each of four people, as paths and as arrays of several sizes."""
    paths = [orl / f"s{person}/{photo}.pgm" for photo in (1, 2, 3) for person in (2, 4, 6, 7)]
    images = [path if index % 2 else read_image(path)[index:] for index, path in enumerate(paths)]
    return images, [path.parent.name for path in paths]


@pytest.mark.parametrize(
    "classifier",
    [
        fw.WarpClassifier(),
        fw.WarpClassifier("zow", warp_range=3, n_jobs=2),
        fw.WarpClassifier(descriptor="sift", size=(40, 32), refit=True),
        fw.WarpClassifier.from_paper("p2dw", pose=True, size=32),
        fw.WarpClassifier.from_paper(shortlist=2, band=7),
        fw.WarpClassifier.from_paper(pose=True, size=32, shortlist=2),
        fw.WarpClassifier(descriptor=fw.DenseSIFT(step=2)),
        fw.WarpClassifier("zow", descriptor=add_gradients, size=32),
        make_pipeline(fw.DenseSIFT(step=2), fw.WarpClassifier(threshold=255)),
    ],
)
def test_classifier_predicts_after_cloning_and_pickling(faces, classifier):
    images, labels = faces
    fitted = pickle.loads(pickle.dumps(clone(classifier).fit(images[:4], labels[:4])))
    assert fitted.predict(images[4:]).tolist() == labels[4:]


def test_grid_search_selects_useful_threshold(faces):
    search = GridSearchCV(fw.WarpClassifier(descriptor="sift", size=32), {"threshold": [1, 255]}, cv=3).fit(*faces)
    assert (search.best_params_, search.best_score_) == ({"threshold": 255}, 1)


def test_kneighbors_returns_sorted_energies(faces):
    images, labels = faces
    descriptors = fw.DenseSIFT(size=24).transform(images)
    energies = fw.energies(descriptors[8:], descriptors[:8], threshold=255) / 24**2
    distances, indices = (
        fw.WarpClassifier(descriptor="sift", size=24).fit(images[:8], labels[:8]).kneighbors(images[8:])
    )
    np.testing.assert_array_equal(indices, np.argsort(energies)[:, :5])
    np.testing.assert_array_equal(distances, np.sort(energies)[:, :5])


def test_kneighbors_lists_shortlist_first_with_exact_energies(faces):
    images, labels = faces
    exhaustive, shortlisted = (fw.WarpClassifier(descriptor="sift", size=24, band=5, shortlist=n) for n in ("auto", 3))
    energies, order = exhaustive.fit(images[:8], labels[:8]).kneighbors(images[8:], 8)
    distances, indices = shortlisted.fit(images[:8], labels[:8]).kneighbors(images[8:], 8)
    by_reference = np.take_along_axis(energies, np.argsort(order), 1)
    np.testing.assert_array_equal(distances[:, :3], np.take_along_axis(by_reference, indices[:, :3], 1))
    assert np.isinf(distances[:, 3:]).all() and (np.sort(indices) == np.arange(8)).all()
    assert (indices[:, 0] == order[:, 0]).all()


@pytest.mark.parametrize("options", [{}, {"descriptor": "sift", "size": 24}, {"descriptor": "grey", "shortlist": 1}])
def test_decision_function_agrees_with_kneighbors(faces, options):
    images, labels = faces
    classifier = fw.WarpClassifier(**options).fit(images[:8], labels[:8])
    scores = classifier.decision_function(images[8:])
    assert scores.shape == (4, 4) and np.isfinite(scores).all()
    assert (classifier.classes_[scores.argmax(1)] == classifier.predict(images[8:])).all()
    np.testing.assert_array_equal(-scores.max(1), classifier.kneighbors(images[8:], 1)[0][:, 0])
    pair = classifier.fit(images[:2], labels[:2]).decision_function(images[:2])
    assert pair.shape == (2,) and pair[0] < 0 < pair[1]


def test_kneighbors_treats_probes_independently(faces):
    images, labels = faces
    classifier = fw.WarpClassifier().fit(images[:4], labels[:4])
    np.testing.assert_array_equal(classifier.kneighbors(images[5:6])[0][0], classifier.kneighbors(images[4:])[0][1])


def test_face_shortlist_keeps_nearest_reference(samples, orl):
    task = read_task(samples / "orl.csv", crops=True)
    references, probes = [sample.path for sample in task.gallery], [orl / f"s{n}/2.pgm" for n in (2, 4, 6, 7)]
    shortlisted, exhaustive = (
        fw.WarpClassifier(shortlist=n).fit(references, range(40)).kneighbors(probes, 1) for n in (2, None)
    )
    np.testing.assert_equal(shortlisted, exhaustive)


@pytest.mark.parametrize(("name", "max_error_percent"), [("crops-orl", 3), ("crops-yaleb", 4)])
def test_default_classifier_tolerates_occlusion_and_shadows(data, name, max_error_percent):
    rates = evaluate(read_task(data / f"{name}.csv", crops=True), every=5)["default"].rates["error"]
    assert max(rate.percent for rate in rates.values()) <= max_error_percent


@pytest.mark.parametrize("limit", [3, 30])
def test_auto_threshold_adapts_to_descriptor_scale(limit):
    rng = np.random.default_rng(0)
    originals = rng.normal(size=(4, 8, 8, 64))
    references = fw.quantize(originals, -limit, limit)
    copies = fw.quantize(originals + rng.normal(0, 0.3, originals.shape), -limit, limit)
    distances, indices = fw.WarpClassifier().fit(references, range(4)).kneighbors(copies, 2)
    assert indices[:, 0].tolist() == [0, 1, 2, 3]
    assert (2 * distances[:, 0] < distances[:, 1]).all()
    assert 2 * fw.warp(copies[0], references[0]).energy < fw.warp(copies[0], references[1]).energy
    near, far = fw.energies(copies[0], references[:2], threshold="auto")
    assert 2 * near < far


@pytest.mark.parametrize("method", METHODS)
def test_classifier_supports_every_method(method):
    images = list(np.random.default_rng(0).integers(0, 256, (2, 16, 16), np.uint8))
    assert fw.WarpClassifier.from_paper(method, size=16).fit(images, [0, 1]).predict(images).tolist() == [0, 1]
    assert fw.WarpClassifier(method).fit(images, [0, 1]).predict(images[1:]).tolist() == [1]


IMAGE = np.eye(16)


@pytest.mark.parametrize(
    ("options", "images", "labels", "message"),
    [
        ({}, [], [], "at least one image"),
        ({}, "ada.jpg", ["Ada"], "in a list"),
        ({}, IMAGE, ["Ada"], "in a list"),
        ({}, [IMAGE], ["Ada", "Bo"], "one label"),
        ({}, [IMAGE], [np.nan], "NaN"),
        ({}, [IMAGE * np.nan], ["Ada"], "NaN"),
        ({}, ["absent.png"], ["Ada"], "absent.png"),
        ({}, [b"plain text"], ["Ada"], "not an image"),
        ({"method": "dtw"}, [IMAGE], ["Ada"], "method"),
        ({"context": 4}, [IMAGE], ["Ada"], "context"),
        ({"reverse": True}, [IMAGE], ["Ada"], "another descriptor"),
        ({"descriptor": "grey", "embedder": "model.onnx"}, [IMAGE], ["Ada"], "face crops"),
        ({"warp_range": 3}, [IMAGE], ["Ada"], "no warp_range"),
        ({"descriptor": "grey", "refit": True}, [IMAGE], ["Ada"], "SIFT"),
        ({"descriptor": "sift", "shortlist": 0}, [IMAGE], ["Ada"], "shortlist"),
        ({"descriptor": "sift", "reverse": True, "halves": True, "band": 3}, [IMAGE], ["Ada"], "shortlist alone"),
        ({"size": 8}, [np.ones((4, 4, 8), np.uint8)], ["Ada"], "own sizes"),
        ({"embedder": "vgg"}, [IMAGE], ["Ada"], "embedder"),
    ],
)
def test_classifier_rejects_invalid_input(options, images, labels, message):
    with pytest.raises(fw.FacewarpError, match=message):
        fw.WarpClassifier(**options).fit(images, labels).predict([IMAGE])


# scikit-learn's other checks fit on feature vectors, which these estimators don't take.
@pytest.mark.parametrize("estimator", [fw.WarpClassifier(), fw.DenseSIFT(), fw.DenseSIFT(refit=True)], ids=repr)
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_estimator_repr,
        estimator_checks.check_estimator_tags_renamed,
        estimator_checks.check_valid_tag_types,
        estimator_checks.check_mixin_order,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_do_not_raise_errors_in_init_or_set_params,
        estimator_checks.check_parameters_default_constructible,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_set_params,
    ],
)
def test_estimator_passes_scikit_learn_check(estimator, check):
    check(type(estimator).__name__, estimator)


@pytest.mark.parametrize(
    "estimator", [fw.WarpClassifier(descriptor="sift", size=None), fw.DenseSIFT(refit=True)], ids=repr
)
def test_fit_returns_self_and_keeps_parameters(estimator):
    estimator = clone(estimator)
    expected = estimator.get_params()
    assert estimator.fit([IMAGE, IMAGE[::-1]], [0, 1]) is estimator
    assert estimator.get_params() == expected
    assert all(name.endswith("_") for name in vars(estimator).keys() - expected.keys())


def test_predict_requires_fit():
    with pytest.raises(NotFittedError) as raised:
        fw.WarpClassifier().predict([IMAGE])
    assert isinstance(raised.value, fw.FacewarpError)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_classifier_predicts_in_forked_child():
    images = list(np.random.default_rng(0).integers(0, 256, (6, 600, 500), np.uint8))
    classifier = fw.WarpClassifier(n_jobs=2).fit(images, range(6))
    expected = classifier.predict(images[::-1])
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for probes in images[::-1], images[-1:]:
            assert pool.apply_async(classifier.predict, (probes,)).get(60).tolist() == expected[: len(probes)].tolist()
