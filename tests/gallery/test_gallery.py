import functools
import json
import pickle
import unicodedata

import cv2
import numpy as np
import pytest
from matplotlib.figure import Figure

import facewarp as fw
from facewarp import parallel
from facewarp.io.images import read_image, read_rgb
from training import covers

pytestmark = pytest.mark.filterwarnings("ignore:.*this face (seems|is unlike)")


def test_identify_accepts_only_mated_probes(gallery, get_photo):
    for person in range(12):
        match = gallery.identify(get_photo(person, 1))
        assert match.person == (str(person) if person < 6 else None)
        assert match.status == ("match" if person < 6 else "unknown")
        assert match.source == (get_photo(person).name if person < 6 else None)
        assert sorted(candidate.person for candidate in match.candidates) == gallery.people
        assert [candidate.score for candidate in match.candidates] == sorted(
            (c.score for c in match.candidates), reverse=True
        )


def test_identify_rejects_same_camera_impostors_in_gallery_of_one(orl):
    impostors = [(photo := read_image(orl / f"s{person}/2.pgm"), fw.locate(photo)) for person in range(7, 41)]
    accepted_count = 0
    for person in range(1, 7):
        with fw.Gallery() as gallery:
            gallery.add("enrolled", orl / f"s{person}/1.pgm")
            accepted_count += sum(bool(gallery.identify(photo, face=face)) for photo, face in impostors)
    assert accepted_count <= 0.01 * 6 * len(impostors)


def test_verify_agrees_with_identify(gallery, get_photo):
    for photo in get_photo(1, 1), get_photo(9, 1):
        identified = gallery.identify(photo)
        for candidate in identified.candidates:
            verified = gallery.verify(candidate.person, photo)
            assert bool(verified) == (identified.person == candidate.person)
            assert (verified.score, verified.candidates) == (candidate.score, (candidate,))
    with pytest.raises(KeyError, match="Nobody"):
        gallery.verify("Nobody", get_photo(1))


@pytest.mark.parametrize("photos_per_process", [1, 1000])
def test_identify_each_equals_identify_all(gallery, get_photo, tmp_path, monkeypatch, photos_per_process):
    monkeypatch.setattr(parallel.executor, "_PHOTOS_PER_PROCESS", photos_per_process)
    photos = [get_photo(1, 1), tmp_path / "absent.jpg", get_photo(9, 1)]
    with fw.Gallery(n_jobs=2) as batch:
        added = batch.add_all(
            [fw.Entry(str(person), get_photo(person)) for person in range(6)] + [fw.Entry(7, photos[1])]
        )
        first, error, last = batch.identify_each(photos, top=2)
    assert all(isinstance(item, fw.FacewarpError) and "absent.jpg" in str(item) for item in (added[-1], error))
    for matches, photo in (first, photos[0]), (last, photos[2]):
        expected = gallery.identify_all(photo, top=2)
        assert [match.to_dict() for match in matches] == [match.to_dict() for match in expected]
    assert first[0].person == "1"
    with pytest.raises(TypeError, match="list of photos"):
        gallery.identify_each(photos[0])


def test_identify_distinguishes_no_face_poor_and_ambiguous(gallery, get_photo):
    with pytest.raises(fw.NoFaceError):
        gallery.identify(np.full((200, 200), 128, np.uint8))
    assert gallery.identify(np.full((200, 200), 128, np.uint8), eyes=((70, 80), (130, 80))).status == "poor"
    face = fw.locate(get_photo(0))
    assert gallery.identify(cv2.GaussianBlur(read_image(get_photo(0)), (0, 0), 14), face=face).status == "poor"
    gallery.add("twin of 0", read_image(get_photo(0))[3:, 5:])
    match = gallery.identify(get_photo(0, 1))
    assert (match.status, match.person) == ("ambiguous", None)
    assert {candidate.person for candidate in match.candidates[:2]} == {"0", "twin of 0"}
    assert not gallery.verify("0", get_photo(0, 1))


def test_group_photo_is_identified_per_face_and_needs_face_to_enroll(gallery, get_photo):
    group = np.hstack([read_image(get_photo(person, 1)) for person in (2, 20, 4)])
    matches = sorted(gallery.identify_all(group), key=lambda match: match.face.box)
    assert [match.person for match in matches] == ["2", None, "4"]
    with pytest.raises(fw.EnrolmentError, match="3 faces"):
        gallery.add("20", group)
    gallery.add("20", group, face=matches[1].face)
    assert gallery.identify(get_photo(20)).person == "20"


def test_identify_is_independent_of_enrollment_order(gallery, get_photo):
    with fw.Gallery() as other:
        for person in 7, 5, 3, 8, 1, 0, 2, 4:
            other.add(str(person), get_photo(person))
        other.remove("7", "8")
        expected, actual = (item.identify(get_photo(3, 2)).candidates for item in (gallery, other))
    assert [(c.person, c.score) for c in expected] == [(c.person, c.score) for c in actual]


def test_identify_lists_each_person_once(gallery, get_photo):
    for shift in range(1, 40):
        gallery.add("0", read_image(get_photo(0))[shift:])
    match = gallery.identify(get_photo(0, 1))
    assert (match.person, len(match.candidates)) == ("0", 6)


def test_add_deduplicates_photo_and_rejects_it_under_another_id(portrait):
    with fw.Gallery() as gallery:
        first, again = gallery.add("Ada", portrait), gallery.add("Ada", read_image(portrait))
        assert (first.is_new, again.is_new, again.photo) == (True, False, first.photo)
        with pytest.raises(fw.EnrolmentError, match="as Ada"):
            gallery.add("Grace", portrait)
        eyes = np.add([first.face.left_eye, first.face.right_eye], 2)
        assert gallery.add("Ada", portrait, eyes=eyes).is_new
        assert (gallery.people, len(gallery.photos())) == (["Ada"], 1)
        assert gallery.token(gallery.photos()[0]).shape == (320, 240, 3)


def test_rename_merge_and_remove_update_people(make_variant):
    with fw.Gallery() as gallery:
        for seed, person in enumerate(["Ada", " Zoë ", "O'Neil; DROP TABLE people"]):
            gallery.add(person, make_variant(seed))
        assert unicodedata.normalize("NFD", "Zoë") in gallery
        with pytest.raises(fw.InputError, match="merge"):
            gallery.rename("Ada", "Zoë")
        gallery.merge("Zoë", into="Ada")
        gallery.rename("Ada", "李雷")
        with pytest.raises(KeyError, match="Zoë"):
            gallery.remove("李雷", "Zoë")
        gallery.remove_photo(gallery.photos("O'Neil; DROP TABLE people")[0])
        assert (gallery.people, len(gallery.photos("李雷"))) == (["李雷"], 2)
        assert gallery.identify(make_variant(9)).person == "李雷"
        gallery.remove("李雷")
        with pytest.raises(fw.InputError, match="empty"):
            gallery.identify(make_variant(9))


def test_identify_rejects_match_at_stricter_false_accept_rate(gallery, get_photo):
    match = gallery.identify(get_photo(0, 1))
    gallery.false_accept_rate = 10 ** -(match.score + 0.01)
    assert match
    assert not gallery.identify(get_photo(0, 1))
    with pytest.raises(fw.InputError, match="false_accept_rate"):
        fw.Gallery(false_accept_rate=1)


def test_pickled_gallery_gives_equal_matches(gallery, get_photo):
    copy = pickle.loads(pickle.dumps(gallery))
    assert copy.identify(get_photo(2, 1)) == gallery.identify(get_photo(2, 1))


def test_compare_accepts_only_mated_pair_and_renders_png(get_photo):
    same = fw.compare(get_photo(0), get_photo(0, 1))
    assert same
    assert not fw.compare(get_photo(0), get_photo(1))
    assert same._repr_png_().startswith(b"\x89PNG")


def test_audit_ranks_injected_label_errors_first(gallery, get_photo):
    for person in range(6, 16):
        gallery.add(str(person), get_photo(person))
    gallery.add("1", get_photo(1, 1))
    gallery.add("alias of 2", get_photo(2, 1))
    gallery.add("3", get_photo(30))
    actual = {(f.kind, *sorted([f.first.person, f.second.person])) for f in gallery.audit()[:2]}
    assert actual == {("one-face-two-names", "2", "alias of 2"), ("two-faces-one-name", "3", "3")}


def test_group_unknown_clusters_faces_by_person(gallery, get_photo):
    matches = [gallery.identify(get_photo(*photo)) for photo in [(10, 0), (11, 0), (0, 1), (10, 1), (12, 0), (11, 1)]]
    assert fw.group_unknown(matches) == [1, 2, None, 1, 3, 2]


def test_verify_reveals_only_claimed_person_at_low_rank(get_photo):
    with fw.Gallery() as gallery:
        gallery.add_all([fw.Entry(f"person {n}", get_photo(n % 40, (0, 2)[n // 40])) for n in range(55)], strict=False)
        last = gallery.identify(get_photo(20, 1), top=55).candidates[-1]
        match = gallery.verify(last.person, get_photo(20, 1))
        assert (bool(match), match.score, match.candidates) == (False, last.score, (last,))
        assert "person 20" not in match.reason
        other_match = gallery.verify(last.person, get_photo(21))
        np.testing.assert_array_equal(match.explain().reference_image, other_match.explain().reference_image)


def test_identify_accepts_mirrored_probe(gallery, get_photo):
    original, mirrored = (gallery.identify(read_image(get_photo(4, 1))[:, ::step]) for step in (1, -1))
    assert mirrored.person == original.person == "4"
    assert mirrored.uncapped_score == pytest.approx(original.uncapped_score, rel=0.1)


def draw_occlusion(photo, occlusion):
    image, face = read_rgb(photo), fw.locate(photo)
    canvas = covers.Canvas(
        np.random.default_rng(0), image, *(complex(*p) for p in (face.left_eye, face.right_eye, face.mouth))
    )
    occlusion(canvas)
    return canvas.pixels.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("occlusion", [covers.draw_sunglasses, covers.draw_mask])
def test_identify_rejects_impostor_with_same_occlusion(gallery, get_photo, occlusion):
    gallery.add("covered", draw_occlusion(get_photo(6), occlusion))
    assert not any(gallery.identify(draw_occlusion(get_photo(person), occlusion)) for person in range(7, 15))
    assert not fw.compare(draw_occlusion(get_photo(0), occlusion), draw_occlusion(get_photo(1), occlusion))


def test_plots_draw_in_given_axes(portrait):
    figure, match = Figure(), fw.compare(portrait, portrait)
    plots = match.plot, functools.partial(match.face.plot, portrait)
    for plot, ax in zip(plots, figure.subplots(2), strict=True):
        assert plot(ax=ax) is figure
        assert any(panel.images for panel in (ax, *ax.child_axes))


def test_embed_returns_unit_vectors_nearest_for_mated_pairs(get_photo):
    first, second = (np.array([fw.embed(get_photo(person, shot)) for person in range(5)]) for shot in (0, 1))
    np.testing.assert_allclose(np.linalg.norm(first, axis=1), 1, rtol=1e-5)
    assert (first @ second.T).argmax(1).tolist() == list(range(5))


def test_verify_command_decides_claimed_id(run_cli, gallery, path, get_photo):
    assert "this is 1" in run_cli("verify", path, "1", get_photo(1, 1), "--plot", "why.png")
    assert json.loads(run_cli("verify", path, "2", get_photo(1, 1), "--json", status=1))["same"] is False
    assert "not enrolled" in run_cli("verify", path, "9", get_photo(1, 1), status=2)
