import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import facewarp as fw
from devtools.color_profiles import encode_adobe_rgb
from facewarp.io import decoding, discovery, images
from facewarp.io.images import encode_image, read_image

HEIC = Path(__file__).parents[1] / "fixtures" / "quadrants.heic"

# How a camera stores an upright image under each EXIF orientation.
ORIENTATIONS = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.fixture(scope="module")
def original(portrait):
    return np.asarray(Image.open(portrait).reduce(2))


def encode_pillow_image(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def compute_mean_error(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second).mean()


def locate_eyes(photo):
    face = fw.locate(photo)
    return np.array([face.left_eye, face.right_eye])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_read_image_applies_exif_orientation(original, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(
        ORIENTATIONS[orientation](original), format, exif=exif, **({"quality": 98} if format[0] in "JW" else {})
    )
    assert compute_mean_error(read_image(data), original) < 2.5
    assert np.array_equal(read_image(Image.open(io.BytesIO(data))), read_image(data))


@pytest.mark.parametrize("orientation", ORIENTATIONS)
@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_read_image_orients_tiff_on_disk(original, tmp_path, mode, orientation):
    Image.fromarray(ORIENTATIONS[orientation](original)).convert(mode).save(
        tmp_path / "a.tif", tiffinfo={0x0112: orientation}
    )
    assert np.array_equal(read_image(tmp_path / "a.tif"), read_image(Image.fromarray(original).convert(mode)))


def test_read_image_ignores_damaged_exif_block(original):
    assert (
        compute_mean_error(read_image(encode_image(original, "JPEG", quality=98, exif=b"Exif\0\0garbage!")), original)
        < 2.5
    )


def test_read_image_orients_heic_once():
    colors = np.array([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [220, 220, 220]]])
    assert compute_mean_error(read_image(HEIC), colors.repeat(32, 0).repeat(48, 1)) < 4


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "PPM", "JPEG2000"])
def test_read_image_reads_lossless_format_exactly(original, format):
    assert np.array_equal(read_image(encode_image(original, format)), original)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "WEBP", {}),
        ("RGB", "GIF", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "MPO", {"save_all": True, "append_images": [Image.new("RGB", (64, 48))]}),
        ("RGB", "TIFF", {"save_all": True, "append_images": [Image.new("RGB", (64, 48))]}),
        ("CMYK", "JPEG", {}),
        ("CMYK", "TIFF", {}),
        ("YCbCr", "TIFF", {"compression": "jpeg"}),
        ("P", "PNG", {}),
        ("RGBA", "PNG", {}),
    ],
)
def test_locate_agrees_across_file_formats(original, mode, format, options):
    image = Image.fromarray(original)
    data = encode_pillow_image(image.quantize() if mode == "P" else image.convert(mode), format, **options)
    assert compute_mean_error(read_image(data), original) < 6
    assert np.abs(locate_eyes(data) - locate_eyes(original)).max() < 1.5


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_read_image_scales_16_bit_gray(original, format):
    gray = images.read_gray(original)
    deep = gray.astype(np.int32 if format == "PPM" else np.uint16) * 257  # older Pillow writes PGM only from int32
    assert np.array_equal(read_image(encode_pillow_image(Image.fromarray(deep), format)), gray)


def build_png(width, height, depth, color_type, body, *extra):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0), *extra]
    chunks += [b"IDAT" + zlib.compress(body), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def test_read_image_scales_16_bit_color(original):
    rows = b"".join(b"\0" + (row.astype(int) * 257).astype(">u2").tobytes() for row in original)
    assert np.array_equal(read_image(build_png(*original.shape[1::-1], 16, 2, rows)), original)


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a / 255,
        lambda a: a.astype(np.float32),
        lambda a: (a / 255).astype(np.float16),
        lambda a: a / 127.5 - 1,
        lambda a: a.astype(np.int64),
        lambda a: (a.astype(np.uint16) * 257).astype(">u2"),
        np.asfortranarray,
        lambda a: a[::-1, :, ::-1].copy()[::-1, :, ::-1],
        lambda a: a.repeat(2, axis=1)[:, ::2],
        lambda a: np.dstack([a, np.full(a.shape[:2], 255, np.uint8)]),
        lambda a: np.dstack([a / 255, np.ones(a.shape[:2])]),
        Image.fromarray,
    ],
)
def test_read_image_accepts_any_dtype_or_strides(original, change):
    actual = read_image(change(original))
    assert np.array_equal(actual, original)
    assert actual.dtype == np.uint8
    assert actual.flags.c_contiguous


def test_read_image_agrees_for_path_bytes_array(portrait):
    actual = np.asarray(Image.open(portrait))
    assert all(np.array_equal(read_image(photo), actual) for photo in (portrait, str(portrait), portrait.read_bytes()))


def test_locate_handles_50_megapixels(original):
    scale = 26
    large = (
        Image.fromarray(original)
        .convert("L")
        .resize((scale * original.shape[1], scale * original.shape[0]), Image.BILINEAR)
    )
    assert large.width * large.height > 50e6
    assert (
        np.abs((locate_eyes(encode_pillow_image(large, "JPEG")) + 0.5) / scale - 0.5 - locate_eyes(original)).max() < 1
    )


def test_find_photos_handles_misnamed_files(original, tmp_path):
    names = ["A.JPG", "no extension", "wrong.png", "wrong.txt", "李雷 é.jpeg"]
    data = encode_image(original, "JPEG")
    for name in [*names, "._A.JPG"]:
        (tmp_path / name).write_bytes(data)
    for name in ".DS_Store", "Thumbs.db", "notes.txt":
        (tmp_path / name).write_text("P1 is not an image")
    photos = discovery.find_photos(tmp_path)
    assert [photo.path.name for photo in photos] == names
    assert all(np.array_equal(read_image(photo.path), read_image(data)) for photo in photos)
    assert [decoding.is_image_file(tmp_path / name) for name in ("wrong.txt", "notes.txt")] == [True, False]


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("alpha", [False, True])
def test_read_image_converts_adobe_rgb(original, format, alpha):
    adobe, profile = encode_adobe_rgb(original)
    assert compute_mean_error(adobe, original) > 3
    data = encode_pillow_image(Image.fromarray(adobe).convert("RGBA" if alpha else "RGB"), format, icc_profile=profile)
    assert compute_mean_error(read_image(data), original) < 0.6


def test_read_image_ignores_damaged_icc_profile(original):
    assert np.array_equal(read_image(encode_image(original, "PNG", icc_profile=b"no profile")), original)


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("RGBA", "TIFF"), ("RGBA", "WEBP"), ("LA", "PNG")])
@pytest.mark.parametrize("profile", [False, True])
def test_read_image_hides_transparent_pixels(original, mode, format, profile):
    alpha = np.full(original.shape[:2], 255, np.uint8)
    alpha[:100] = 0
    options = {"icc_profile": encode_adobe_rgb(original)[1]} if profile else {}
    image = Image.fromarray(np.dstack([original, alpha])).convert(mode)
    actual = read_image(encode_pillow_image(image, format, lossless=True, exact=True, **options))
    assert (actual[:100] == 255).all()
    assert actual[100:].mean() < 128


@pytest.mark.parametrize(("mode", "format"), [("P", "PNG"), ("P", "GIF"), ("L", "PNG"), ("RGB", "PNG")])
def test_read_image_whitens_transparent_color(mode, format):
    image = Image.fromarray(np.array([[10, 90]], np.uint8)).convert(mode)
    actual = images.read_gray(encode_pillow_image(image, format, transparency=image.getpixel((0, 0))))
    assert actual.tolist() == [[255, 90]]


def test_read_image_whitens_transparent_16_bit_level():
    data = build_png(2, 1, 16, 0, b"\0" + struct.pack(">2H", 2570, 23130), b"tRNS" + struct.pack(">H", 2570))
    assert read_image(data).tolist() == [[255, 90]]


def test_read_image_blends_partial_alpha_with_white():
    assert read_image(np.array([[[0, 100, 200, 51]]], np.uint8)).tolist() == [[[204, 224, 244]]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "HEIC"])
def test_read_image_rejects_truncated_file(original, tmp_path, format):
    data = HEIC.read_bytes() if format == "HEIC" else encode_image(original, format)
    (tmp_path / "half").write_bytes(data[: len(data) * 9 // 10])
    with pytest.raises(fw.ImageError, match=r"half: .*truncated"):
        read_image(tmp_path / "half")


@pytest.mark.parametrize(
    ("data", "kind", "cause"),
    [
        (b"", fw.ImageError, "empty"),
        (b"<html>Not found</html>", fw.ImageError, "not an image"),
        (b"PK\x03\x04word/document.xml", fw.ImageError, "a document"),
        (b"%PDF-1.4 and no more", fw.ImageError, "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", fw.ImageError, "not an image"),
        (build_png(16_000, 16_000, 8, 0, b""), fw.LimitError, "250,000,000 pixels"),
        (build_png(90_000, 90_000, 8, 0, b""), fw.LimitError, "250,000,000 pixels"),
        (None, FileNotFoundError, "no such file"),
    ],
)
def test_read_image_error_names_file_and_cause(tmp_path, data, kind, cause):
    if data is not None:
        (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(kind, match=rf"bad\.jpg: .*{cause}") as caught:
        read_image(tmp_path / "bad.jpg")
    assert isinstance(caught.value, fw.FacewarpError)


@pytest.mark.parametrize(
    "image",
    [None, [[1, 2]], np.zeros(5), np.zeros((0, 4)), np.zeros((3, 9, 9)), np.full((4, 4), np.nan), np.array([["a"]])],
)
def test_read_image_rejects_invalid_array(image):
    with pytest.raises(fw.InputError):
        read_image(image)


def test_read_image_orients_avif_once(original):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert (
        compute_mean_error(
            read_image(encode_image(ORIENTATIONS[6](original), "AVIF", exif=exif, quality=95, speed=10)), original
        )
        < 3
    )


@pytest.mark.parametrize("resolution", [72, 150, 600])
def test_read_image_renders_pdf_at_image_resolution(original, resolution):
    assert (
        compute_mean_error(read_image(encode_image(original, "PDF", resolution=resolution, quality=98)), original) < 2.5
    )


@pytest.mark.parametrize("format", ["PDF", "TIFF", "GIF", "WEBP", "PNG"])
def test_read_image_rejects_multiple_frames(original, format):
    data = encode_image(original, format, save_all=True, append_images=[Image.fromarray(original[::-1])])
    with pytest.raises(fw.ImageError, match=r"several pages|animation"):
        read_image(data)


def test_read_image_skips_tiff_thumbnail(original):
    assert np.array_equal(
        read_image(encode_image(original[::4, ::4], "TIFF", save_all=True, append_images=[Image.fromarray(original)])),
        original,
    )
    with pytest.raises(fw.ImageError, match="thumbnail"):
        read_image(encode_image(original, "TIFF", tiffinfo={254: 1}))  # as a camera's raw file starts


def test_read_image_accepts_open_binary_file(portrait):
    class Stream:
        read = io.BytesIO(portrait.read_bytes()).read

    just_written = io.BytesIO()
    just_written.write(portrait.read_bytes())
    with portrait.open("rb") as file:
        assert all(
            np.array_equal(read_image(source), read_image(portrait)) for source in (file, file, just_written, Stream())
        )
    with portrait.open() as text:
        for unusable in text, file:
            with pytest.raises(fw.InputTypeError, match="binary mode"):
                read_image(unusable)


@pytest.mark.parametrize(
    "malformed_tag", [(282, 2, 3, b"72\0\0"), (271, 2, 5000, b"\xff\xff\0\0"), (296, 3, 2, b"\2\0\2\0")]
)
@pytest.mark.filterwarnings("error")
def test_read_image_ignores_malformed_exif_tag(original, malformed_tag):
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in [(274, 3, 1, b"\6\0\0\0"), malformed_tag])
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)
    assert (
        compute_mean_error(read_image(encode_image(ORIENTATIONS[6](original), "JPEG", quality=98, exif=exif)), original)
        < 2.5
    )


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"optimize": True}, {"restart_marker_rows": 1}])
def test_read_image_accepts_jpeg_missing_only_end_marker(original, options):
    data = encode_image(original, "JPEG", **options)
    assert all(np.array_equal(read_image(data[:-lost]), read_image(data)) for lost in (1, 2))
    for size in range(len(data) // 10, len(data) - 100, len(data) // 23):
        with pytest.raises(fw.ImageError, match="truncated"):
            read_image(data[:size])


@pytest.mark.filterwarnings("error")
def test_read_image_does_not_warn_within_pixel_limit(original, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", original.size // 4)  # as 100 megapixels are to the true one
    assert all(
        read_image(encode_image(original, format)).shape == original.shape for format in ("JPEG", "PNG", "TIFF", "GIF")
    )


def test_load_image_converts_bgr(original):
    opaque = np.full(original.shape[:2], 255, np.uint8)
    for array in original[..., ::-1], np.dstack([original[..., ::-1], opaque]):
        assert np.array_equal(fw.load_image(array, bgr=True), original)
    with pytest.raises(fw.InputTypeError):
        fw.load_image(encode_image(original, "PNG"), bgr=True)


@pytest.mark.parametrize(("white", "outlier"), [(1, 1.3), (1, 1e38), (1, -5), (255, 70000), (255, -999)])
def test_read_image_clips_outliers(original, white, outlier):
    array = original * (white / 255)
    array[0, 0] = outlier
    assert np.array_equal(read_image(array)[1:], original[1:])


@pytest.mark.parametrize("white", [1.6, 1023])
def test_read_image_rejects_ambiguous_range(original, white):
    array = original * (white / 255)
    with pytest.raises(fw.InputError, match="white="):
        read_image(array)
    assert np.array_equal(fw.load_image(array, white=white), original)


def test_read_image_keeps_small_integer_levels():
    sparse = np.zeros((32, 32))
    sparse[3, 3] = 100
    for array in sparse, np.arange(64.0).reshape(8, 8) % 7:
        assert np.array_equal(read_image(array), array)
