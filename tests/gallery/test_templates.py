import dataclasses
import pickle
import zlib

import numpy as np
import pytest
from PIL import Image

import facewarp as fw
from facewarp.io.images import read_image
from facewarp.recognition import template as template_module
from facewarp.recognition.embedding import compute_cells
from facewarp.recognition.preprocessing import PROFILE_FAILURE


def round_trip(template):
    return fw.Template.from_bytes(memoryview(template.to_bytes()))


def get_decision(match):
    return match.person, match.status, [(candidate.person, candidate.score) for candidate in match.candidates]


@pytest.fixture(scope="module")
def stored(get_photo):
    """The people of the `gallery` fixture, as a database would return them."""
    return {str(person): round_trip(fw.extract_template(get_photo(person))) for person in range(6)}


@pytest.fixture(scope="module")
def probe(get_photo):
    return fw.extract_template(get_photo(2, 1))


@pytest.mark.parametrize("person", [2, 9])
def test_match_templates_equals_identify(gallery, stored, get_photo, person):
    expected = gallery.identify(get_photo(person, 1))
    actual = fw.match_templates(round_trip(fw.extract_template(get_photo(person, 1))), stored, gallery_size=6)
    assert actual.person == ("2" if person == 2 else None)
    assert get_decision(actual) == get_decision(expected)
    assert actual.face.bbox == expected.face.bbox
    np.testing.assert_array_equal(actual.face.landmarks, expected.face.landmarks)


def test_match_templates_needs_only_five_nearest_people(gallery, stored, probe, get_photo):
    expected = gallery.identify(get_photo(2, 1), top=5)
    nearest = {candidate.person: stored[candidate.person] for candidate in expected.candidates}
    assert get_decision(fw.match_templates(probe, nearest, gallery_size=6)) == get_decision(expected)


def test_match_templates_score_falls_with_gallery_size(stored, probe):
    scores = [fw.match_templates(probe, {"3": stored["3"]}, gallery_size=size).score for size in (1, 10**3, 10**6)]
    assert (np.diff(scores) < -0.5).all()


def test_match_templates_counts_each_photo_of_a_person(stored, probe):
    single, repeated = (fw.match_templates(probe, {3: [stored["3"]] * count}) for count in (1, 10))
    assert repeated.score == pytest.approx(single.score - 1, abs=1e-4)


def test_match_templates_keeps_quality_failure(stored, get_photo):
    image = read_image(get_photo(2, 1))
    template = round_trip(fw.extract_template(image // 32, face=fw.locate(image)))
    match = fw.match_templates(template, stored)
    assert (match.status, match.reason, match.person) == ("poor", "the face is too dark", None)


def test_match_templates_accepts_profile_but_never_calls_it_unknown(stored, probe):
    profile = dataclasses.replace(probe, quality_failure=PROFILE_FAILURE)
    assert fw.match_templates(profile, stored).person == "2"
    assert fw.match_templates(profile, {"3": stored["3"]}).status == "poor"


def test_match_templates_with_embedder_equals_identify(get_photo, stored):
    embedder = fw.load_embedder(lambda face: compute_cells(face).sum((0, 1))[:200])
    *references, probe = (
        round_trip(fw.extract_template(get_photo(*photo), embedder=embedder)) for photo in [(0,), (1,), (1, 1)]
    )
    with fw.Gallery(embedder=embedder) as gallery:
        gallery.add_all([fw.Entry(person, get_photo(person)) for person in range(2)])
        expected = gallery.identify(get_photo(1, 1))
    assert get_decision(fw.match_templates(probe, dict(enumerate(references)))) == get_decision(expected)
    with pytest.raises(fw.InputError, match=r"candidates\['0'\] was extracted with no embedder, but template with the"):
        fw.match_templates(probe, stored)


def test_match_explain_needs_only_probe_image(stored, probe):
    match = fw.match_templates(probe, stored)
    explanation = match.explain()
    assert explanation.reference_image is None
    assert explanation.similarity == pytest.approx(probe.embedding @ stored["2"].reference.embedding, abs=5e-3)
    assert match._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(fw.InputError, match="has no image"):
        fw.match_templates(round_trip(probe), stored).explain()


def test_template_bytes_are_small_and_stable(probe):
    data = probe.to_bytes()
    assert len(data) < 2100
    assert round_trip(probe).to_bytes() == pickle.loads(pickle.dumps(probe)).to_bytes() == data
    assert np.linalg.norm(round_trip(probe).embedding) == pytest.approx(1, abs=2e-3)


def test_template_keeps_geometry_of_rotated_face(portrait):
    image = np.array(Image.open(portrait).rotate(90, expand=True))
    expected = fw.locate(image)
    actual = round_trip(fw.extract_template(image, face=expected)).face
    assert (actual.bbox, actual.rotation) == (expected.bbox, 270)


def test_from_bytes_refuses_other_models(probe, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(template_module, "get_model_version", lambda: "3-0123")
        data = probe.to_bytes()
    with pytest.raises(fw.InputError, match=r"other models \(version '3-0123'.*extract it again"):
        fw.Template.from_bytes(data)


def test_from_bytes_refuses_damaged_data(probe):
    data = probe.to_bytes()
    for index in range(0, len(data), 7):
        flipped = data[:index] + bytes([data[index] ^ 0x40]) + data[index + 1 :]
        for damaged in data[:index], flipped:
            with pytest.raises(fw.InputError, match="template"):
                fw.Template.from_bytes(damaged)
    body = data[:900]
    with pytest.raises(fw.InputError, match="damaged template"):
        fw.Template.from_bytes(body + zlib.crc32(body).to_bytes(4, "little"))
    with pytest.raises(TypeError, match="got str"):
        fw.Template.from_bytes(data.hex())


def test_match_templates_refuses_invalid_arguments(stored, probe):
    invalid_calls = [
        ((probe.to_bytes(), stored), {}, "template must be a Template"),
        ((probe, list(stored.values())), {}, "must be a mapping"),
        ((probe, {}), {}, "at least one id"),
        ((probe, {None: probe}), {}, "no id None"),
        ((probe, {"Ada": probe.to_bytes()}), {}, r"candidates\['Ada'\] must be a Template"),
        ((probe, {"Ada": []}), {}, r"candidates\['Ada'\] must be a Template"),
        ((probe, stored), {"gallery_size": 5}, "gallery_size"),
        ((probe, stored), {"false_accept_rate": 0}, "false_accept_rate"),
        ((probe, stored), {"top": 0}, "top"),
    ]
    for arguments, options, message in invalid_calls:
        with pytest.raises(fw.InputError, match=message):
            fw.match_templates(*arguments, **options)
