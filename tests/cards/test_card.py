import dataclasses
import io

import cv2
import numpy as np
import pytest
from cards.helpers import run_cli
from PIL import Image

import facewarp as fw
from bench.uploads import HARMLESS_CHANGES, SYNTHETIC_FAULTS, StudioPhoto
from devtools.color_profiles import encode_adobe_rgb
from facewarp.cards import CHECKS, card_format, make_card
from facewarp.cards.metrics import detect_color_cast
from facewarp.io.images import encode_image, read_image
from training.people import list_held_out_people


def list_faults(photo, ignore=(), **options):
    """The portrait's own faults, its cap and the flag behind it, are ignored."""
    format = card_format("35x45", ignore=["head covered", "busy background", *ignore])
    return [reason.fault for reason in make_card(photo, format, **options).reasons]


@pytest.fixture(scope="module")
def subjects(data):
    """People whom no model was trained on."""
    return [StudioPhoto(person) for person in list_held_out_people(data)[:3]]


@pytest.mark.parametrize(
    ("name", "options", "size", "dpi"),
    [
        ("token", {}, (240, 320), None),
        ("token", {"width": 120, "dpi": 200}, (120, 160), 200),
        ("35x45", {}, (413, 531), 300),
        ("35 × 45 MM", {"dpi": 600}, (827, 1063), 600),
        ("3,5x4,5cm", {"width": 700}, (700, 900), 508),
        ("2x2", {}, (600, 600), 300),
        ("Avatar", {"width": 128}, (128, 128), None),
        ("300x200px", {}, (300, 200), None),
    ],
)
def test_card_has_size_and_resolution_of_format(photo, name, options, size, dpi):
    card = make_card(photo, card_format(name, **options))
    for suffix in ".jpg", ".png":
        image = Image.open(io.BytesIO(card.encode(suffix)))
        assert (image.size, image.mode) == (size, "RGB")
        assert image.info.get("dpi") == (dpi and pytest.approx((dpi, dpi), abs=0.1))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a4", {}),
        ("30x40", {}),
        ("0x4mm", {}),
        ("2x2", {"width": 90, "dpi": 90}),
        ("token", {"head": 0.5}),
        ("avatar", {"head": 70}),
        ("35x45", {"dpi": 1}),
        ("uk", {"ignore": ["freckles"]}),
        ("uk", {"ignore": None}),
    ],
)
def test_card_format_rejects_invalid_argument(name, options):
    with pytest.raises(fw.InputError):
        card_format(name, **options)


def test_card_format_is_independent_of_unit():
    assert card_format("50.8x50.8mm") == card_format("2x2")


def test_token_card_equals_normalize(photo):
    assert np.array_equal(make_card(photo).pixels, fw.normalize(photo))


def test_card_follows_eye_line_and_head(photo):
    face, annotated = fw.locate(photo), photo.copy()
    for eye in face.left_eye, face.right_eye:
        cv2.circle(annotated, np.rint(eye).astype(int).tolist(), 4, (0, 255, 0), -1)

    def locate_markers(head):
        pixels = make_card(annotated, card_format("500x600px", eye_line=0.4, head=head), face=face).pixels
        return cv2.connectedComponentsWithStats(cv2.inRange(pixels, (0, 180, 0), (90, 255, 90)))[3][1:]

    small, large = locate_markers(0.3), locate_markers(0.6)
    assert np.ptp(large[:, 0]) / np.ptp(small[:, 0]) == pytest.approx(2, rel=0.02)
    assert large.mean(axis=0) == pytest.approx([250, 240], abs=2)


def test_fill_colors_padding(photo):
    card = make_card(photo[250:], "2x2", fill="#ff00ff")
    assert (card.pixels == (255, 0, 255)).all(axis=2).mean() == pytest.approx(card.quality.padded, abs=1e-3)
    assert card.quality.padded > 0.1


def test_max_kb_keeps_highest_quality_that_fits(photo):
    card = make_card(photo, "35x45")
    assert 22_000 < len(card.encode(max_kb=25)) <= 25_000
    assert card.encode(max_kb=900) == card.encode()
    for suffix in ".jpg", ".png":
        with pytest.raises(fw.InputError, match="needs"):
            card.encode(suffix, max_kb=1)


def test_card_converts_adobe_rgb_without_metadata(photo):
    adobe, profile = encode_adobe_rgb(photo)
    exif = Image.Exif()
    exif[0x8825] = {1: "N"}
    srgb_card = make_card(photo, "35x45")
    upload = encode_image(adobe, "JPEG", quality=98, icc_profile=profile, exif=exif, comment="x")
    card = make_card(
        upload, "35x45", face=srgb_card.face, framing=srgb_card.framing
    )  # or a shift would outweigh the colours
    assert np.abs(card.pixels.astype(float) - srgb_card.pixels).mean() < 1.5
    data = card.encode()
    assert [name for name, _ in Image.open(io.BytesIO(data)).applist] == ["APP0"]


def test_card_ignores_transparent_pixels(photo):
    first = np.dstack([photo, np.full(photo.shape[:2], 255, np.uint8)])
    first[:, :270, 3] = 0
    second = first.copy()
    second[:, :270, :3] = 255, 0, 0
    assert np.array_equal(make_card(encode_image(first, "PNG")).pixels, make_card(encode_image(second, "PNG")).pixels)


def test_valid_photo_is_ok_in_any_rotation(photo):
    assert list_faults(photo) == list_faults(np.rot90(photo)) == []


@pytest.mark.parametrize(
    ("fault", "degrade"),
    [
        ("blurred", lambda a: cv2.GaussianBlur(a, (0, 0), 3)),
        ("blurred", lambda a: cv2.blur(a, (15, 1))),
        ("too dark", lambda a: a // 4),
        ("too bright", lambda a: cv2.multiply(a, (2.2, 2.2, 2.2, 0))),
        ("not in colour", lambda a: cv2.cvtColor(a, cv2.COLOR_RGB2GRAY)),
        ("colour cast", lambda a: cv2.multiply(a, (1.1, 0.9, 0.55, 0))),
        ("pixelated", lambda a: a[::5, ::5].repeat(5, 0).repeat(5, 1)),
        ("tight crop", lambda a: a[:455]),
        ("two faces", lambda a: np.hstack([a, a])),
        ("too small", lambda a: cv2.resize(a, None, fx=0.3, fy=0.3, interpolation=cv2.INTER_AREA)),
        ("cut off", lambda a: a[230:]),
        ("cut off", lambda a: np.rot90(a[:, 290:])),
        ("tilted", lambda a: cv2.warpAffine(a, cv2.getRotationMatrix2D((360, 330), 25, 1), (712, 760))),
    ],
)
def test_make_card_reports_fault(photo, fault, degrade):
    assert fault in list_faults(degrade(photo))


def test_format_disables_checks(photo):
    gray = cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY)

    def index_reasons(name, **options):
        return {reason.fault: reason for reason in make_card(gray, card_format(name, **options)).reasons}

    assert index_reasons("uk").keys() - index_reasons("germany").keys() == {"not in colour"}
    assert index_reasons("uk").keys() - index_reasons("uk", ignore="Busy-background").keys() == {"busy background"}
    assert card_format("us").checks - card_format("2x2").checks == {"glasses", "dark background"}


@pytest.mark.parametrize(("fault", "inject"), SYNTHETIC_FAULTS)
def test_synthetic_fault_is_only_reason(subjects, fault, inject):
    actual = [[reason.fault for reason in make_card(inject(subject), "uk").reasons] for subject in subjects]
    assert actual.count([fault]) >= 2, actual


@pytest.mark.parametrize("change", HARMLESS_CHANGES)
def test_harmless_change_is_no_fault(subjects, change):
    assert [make_card(HARMLESS_CHANGES[change](subject), "uk").reasons for subject in subjects] == [()] * 3


def test_only_plain_background_is_extended(subjects):
    for subject in subjects:
        edges = -3, subject.crown - 0.2, 3, 4
        background = subject.multiply_background(np.array([0.55, 0.75, 1]))
        card = make_card(subject.crop(*edges, background), "canada")
        assert (card.status, card.quality.padded > 0.05) == ("ok", True)
        column = card.pixels[: len(card.pixels) // 3, 60:90].mean(axis=1)
        assert np.abs(np.diff(column, axis=0)).max() < 2
        assert make_card(subject.crop(*edges, background), "canada", fill="white").status == "reject"
        assert make_card(subject.crop(*edges, subject.add_clutter()), "canada").status == "reject"


def test_background_checks_find_small_or_dark_objects(subjects):
    def list_background_faults(gain, format="35x45", **options):
        return [reason.fault for reason in make_card(subjects[0].multiply_background(gain), format, **options).reasons]

    dark = np.full(subjects[0].photo.shape, 0.15)
    assert (
        list_background_faults(dark),
        list_background_faults(dark, "uk"),
        list_background_faults(dark, card_format("uk", ignore="uncertain matte"), background="white"),
    ) == ([], ["dark background"], [])
    dark[np.arange(len(dark)) % 60 < 30] = 0.27
    assert list_background_faults(dark) == ["busy background"]
    with_hook, (x, y) = np.ones_like(dark), subjects[0].get_pixel(-1.65, subjects[0].crown)
    with_hook[y : y + 30, x : x + 30] = 0.2
    assert list_background_faults(with_hook) == ["busy background"]


def test_uneven_light_is_independent_of_skin_tone(photo, monkeypatch):
    measurements = fw.quality(photo)
    for exposure, nominal, uneven in (0.25, 0.33, 0.5), (0.6, 0.15, 0.3):
        for ratio in nominal, uneven:
            lit = dataclasses.replace(measurements, exposure=exposure, uneven_light=ratio)
            monkeypatch.setattr("facewarp.cards.card.quality", lambda *_, lit=lit: lit)
            assert ("uneven light" in list_faults(photo)) == (ratio == uneven)


def test_color_cast_needs_tinted_background():
    skin = np.full((64, 96, 3), (185, 120, 78), np.uint8)  # no white of the eyes shows
    black, cream = np.full((50, 3), 20, np.uint8), np.full((50, 3), (240, 205, 150), np.uint8)
    assert detect_color_cast(skin, np.vstack([skin[0], black]), black) is None
    assert detect_color_cast(skin, np.vstack([skin[0], cream]), cream) == "orange"


def test_background_replacement_preserves_face(subjects):
    for subject in subjects:
        original, replaced = make_card(subject.photo, "uk"), make_card(subject.photo, "uk", background=(0, 120, 255))
        assert {reason.fault for reason in replaced.reasons} <= {"uncertain matte"}
        assert (replaced.pixels[:25] == (0, 120, 255)).all(axis=2).mean() > 0.95
        assert np.array_equal(replaced.pixels[200:380, 150:260], original.pixels[200:380, 150:260])


def test_head_covering_is_at_most_review(photo, monkeypatch):
    measurements = dataclasses.replace(fw.quality(photo), head_covered=1.0)
    monkeypatch.setattr("facewarp.cards.card.quality", lambda *_: measurements)
    card = make_card(photo, card_format("uk", ignore="busy background"))
    assert (card.status, card.reasons[0].fault) == ("review", "head covered")


def test_occluded_eyes_are_uncertain_until_placed(photo):
    face, occluded = fw.locate(photo), photo.copy()
    cv2.circle(occluded, np.rint(face.left_eye).astype(int).tolist(), 32, (20, 20, 20), -1)
    ignore = ["sunglasses"]  # which the patch passes for
    assert "unsure of the eyes" in list_faults(occluded, ignore)
    assert "unsure of the eyes" not in list_faults(
        occluded, ignore, face=fw.Face.from_eyes(face.left_eye, face.right_eye)
    )


def test_dark_skin_is_not_too_dark(data):
    def measure_skin_intensity(path):
        return cv2.imread(str(path), cv2.IMREAD_REDUCED_GRAYSCALE_8)[38:50, 34:50].mean()

    for photo in map(read_image, sorted((data / "london").glob("*_03.jpg"), key=measure_skin_intensity)[:5]):
        card, on_black = make_card(photo), np.zeros_like(photo)
        x, y, width, height = card.face.box
        inside = np.s_[y : y + height * 3 // 4, x + width // 6 : x + width * 5 // 6]
        on_black[inside] = photo[inside]
        assert card.quality.exposure < 0.35
        assert "too dark" not in [reason.fault for reason in card.reasons] + list_faults(on_black)


def test_profile_is_turned(data):
    assert all("turned" in list_faults(path) for path in sorted((data / "london").glob("*_01.jpg"))[1::2][:4])


def test_card_is_independent_of_color_profile(data):
    differences = []
    for photo in map(read_image, sorted((data / "london").glob("*_03.jpg"))[:6]):
        adobe, profile = encode_adobe_rgb(photo)
        srgb_card = make_card(encode_image(adobe, "TIFF", icc_profile=profile), "35x45")
        differences.append(np.abs(srgb_card.pixels.astype(float) - make_card(photo, "35x45").pixels).mean())
    assert np.mean(differences) < 2


@pytest.mark.parametrize(("overflow", "status"), [(0.03, "review"), (0.09, "reject")])
def test_tight_crop_is_rejected_unless_slight(photo, overflow, status):
    format = card_format("35x45", ignore=CHECKS.keys() - {"tight crop"})
    card = make_card(photo, format)
    framing = card.framing._replace(tilt=0)
    bottom = round(framing.y + (0.5 - overflow) * framing.height)
    cropped_card = make_card(photo[:bottom], format, face=card.face, framing=framing)
    assert [(reason.fault, reason.status) for reason in cropped_card.reasons] == [("tight crop", status)]
    assert (cropped_card.pixels[-5:] == 255).all() == (status == "reject")


@pytest.mark.parametrize(("width", "size_wh"), [(None, (354, 472)), (420, (420, 560))])
@pytest.mark.parametrize("sigma", [0.3, 2])
def test_china_upload_meets_pixel_and_byte_limits(photo, width, size_wh, sigma):
    data = make_card(cv2.GaussianBlur(photo, (0, 0), sigma), card_format("china-upload", width=width)).encode()
    assert Image.open(io.BytesIO(data)).size == size_wh
    assert 40 * 1024 <= len(data) <= 120_000


@pytest.mark.parametrize(
    ("name", "has_notice"), [("germany", True), ("canada", True), ("uk", False), ("50x70mm", False)]
)
def test_normalize_says_where_home_photo_is_refused(portrait, tmp_path, capsys, name, has_notice):
    assert run_cli("normalize", portrait, "-o", tmp_path / "card.jpg", "--format", name) == 0
    assert ("accepts no home photo" in capsys.readouterr().err) == has_notice


@pytest.mark.parametrize(
    "options", [{"framing": (1, 2)}, {"framing": (1, 2, 0, 0)}, {"framing": "abcd"}, {"face": 3}, {"format": None}]
)
def test_make_card_rejects_invalid_argument(photo, options):
    with pytest.raises(fw.InputError):
        make_card(photo, **options)
