"""Color spaces, bit depths, large images and PDFs. The encoders here follow the standards, not the decoder's code."""

import io

import imagecodecs
import numpy as np
import pillow_heif
import pypdfium2
import pytest
from PIL import Image, PngImagePlugin

import facewarp as fw
from devtools.color_profiles import encode_adobe_rgb
from facewarp.io import discovery
from facewarp.io.images import encode_image

BT709_TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]  # ITU-R BT.2087
BT709_TO_P3 = [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]


@pytest.fixture(scope="module")
def srgb(portrait):
    return np.asarray(Image.open(portrait).reduce(4))


def compute_mean_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).mean()


def linearize(image):
    signal = image / 255
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def encode_display_p3(linear):
    light = linear @ np.transpose(BT709_TO_P3)
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def encode_pq(linear):
    power = (linear @ np.transpose(BT709_TO_BT2020) * 203 / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(linear):
    display = linear @ np.transpose(BT709_TO_BT2020) * 203 / 1000
    scene = display * np.maximum(display @ [0.2627, 0.6780, 0.0593], 1e-9)[..., None] ** (-0.2 / 1.2)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


def quantize(signal, bit_depth):
    return np.round(signal.clip(0, 1) * (2**bit_depth - 1)).astype(np.uint8 if bit_depth == 8 else np.uint16)


def write_heic(signal, bit_depth, primaries, transfer):
    samples = quantize(signal, 8 if bit_depth == 8 else 16)
    image = pillow_heif.from_bytes("RGB" if bit_depth == 8 else "RGB;16", signal.shape[1::-1], samples.tobytes())
    codes = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 0}
    image.save(buffer := io.BytesIO(), quality=-1, chroma=444, **codes)
    return buffer.getvalue()


def write_avif(signal, bit_depth, primaries, transfer):
    samples = quantize(signal, bit_depth)
    return bytes(
        imagecodecs.avif_encode(samples, bitspersample=bit_depth, primaries=primaries, transfer=transfer, speed=10)
    )


def write_jpeg_xl(signal, bit_depth, primaries, transfer):
    options = {"bitspersample": bit_depth, "primaries": min(primaries, 11), "transfer": transfer, "effort": 1}
    return bytes(imagecodecs.jpegxl_encode(quantize(signal, bit_depth), **options))


def write_png(signal, bit_depth, primaries, transfer):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
    return encode_image(quantize(signal, 8), "PNG", pnginfo=chunks)


@pytest.mark.parametrize("write", [write_heic, write_avif, write_jpeg_xl, write_png])
@pytest.mark.parametrize(
    ("encode", "bit_depth", "primaries", "transfer"),
    [(encode_display_p3, 8, 12, 13), (encode_display_p3, 10, 12, 13), (encode_pq, 10, 9, 16), (encode_hlg, 10, 9, 18)],
)
def test_load_image_converts_cicp_color_space(srgb, write, encode, bit_depth, primaries, transfer):
    signal = encode(linearize(srgb))
    assert compute_mean_error(quantize(signal, 8), srgb) > 2
    actual = fw.load_image(write(signal, bit_depth, primaries, transfer))
    assert compute_mean_error(actual, srgb) < (0.9 if write is write_png else 0.6)  # the PNG has 8 bits


def test_load_image_converts_nclx_of_opened_heic(srgb):
    pillow_heif.register_heif_opener()
    image = Image.open(io.BytesIO(write_heic(encode_display_p3(linearize(srgb)), 8, 12, 13)))
    assert compute_mean_error(fw.load_image(image), srgb) < 0.6


def test_load_image_keeps_hdr_highlights_apart():
    levels = np.array([0.05, 0.18, 0.5, 1, 2, 4])
    linear = np.broadcast_to(levels.repeat(8)[:, None], (8, 48, 3))
    actual = fw.load_image(write_avif(encode_pq(linear), 12, 9, 16))[4, 4::8, 1].astype(int)
    np.testing.assert_allclose(actual[:3], [63, 118, 188], atol=1)
    assert (np.diff(actual) > 5).all()
    assert actual[-1] == 255


@pytest.mark.parametrize("encode", [imagecodecs.avif_encode, imagecodecs.jpegxl_encode])
def test_load_image_applies_icc_profile_of_imagecodecs_formats(srgb, encode):
    adobe_rgb, profile = encode_adobe_rgb(srgb)
    assert compute_mean_error(fw.load_image(bytes(encode(adobe_rgb, iccprofile=profile))), srgb) < 0.6


@pytest.mark.parametrize(
    ("convert", "options"),
    [
        (np.asarray, {}),
        (np.asarray, {"usecontainer": True}),
        (lambda image: image.astype(np.uint16) * 257, {}),
        (lambda image: quantize(image / 255, 12), {"bitspersample": 12}),
        (lambda image: linearize(image).astype(np.float32), {}),
        (lambda image: np.dstack([image, np.full(image.shape[:2], 255, np.uint8)]), {}),
    ],
)
def test_load_image_reads_lossless_jpeg_xl(srgb, convert, options):
    actual = fw.load_image(bytes(imagecodecs.jpegxl_encode(convert(srgb), effort=1, **options)))
    np.testing.assert_allclose(actual, srgb, atol=1)


def test_load_image_reads_gray_jpeg_xl_with_alpha():
    data = imagecodecs.jpegxl_encode(np.array([[[10, 0], [90, 255]]], np.uint8))
    assert fw.load_image(bytes(data)).tolist() == [[255, 90]]


def test_load_image_orients_transcoded_jpeg_xl(srgb):
    exif = Image.Exif()
    exif[0x0112] = 6
    jpeg = encode_image(np.rot90(srgb), "JPEG", quality=98, subsampling=0, exif=exif)
    assert compute_mean_error(fw.load_image(bytes(imagecodecs.jpegxl_encode_jpeg(jpeg))), srgb) < 2.5


def test_load_image_rejects_animated_or_truncated_jpeg_xl(srgb):
    with pytest.raises(fw.ImageError, match="animation"):
        fw.load_image(bytes(imagecodecs.jpegxl_encode(np.stack([srgb, srgb[::-1]]), effort=1)))
    with pytest.raises(fw.ImageError, match="truncated"):
        fw.load_image(bytes(imagecodecs.jpegxl_encode(srgb, effort=1))[:5000])


def test_find_photos_recognizes_jpeg_xl_by_content(srgb, tmp_path):
    (tmp_path / "upload").write_bytes(imagecodecs.jpegxl_encode(srgb, effort=1))
    assert [photo.path.name for photo in discovery.find_photos(tmp_path)] == ["upload"]


def test_load_image_reads_200_megapixels_and_restores_pillow_limit():
    limit = Image.MAX_IMAGE_PIXELS
    Image.new("L", (16384, 12288), 77).save(buffer := io.BytesIO(), "JPEG")
    image = fw.load_image(buffer)
    assert (image.shape, image[-1, -1]) == ((12288, 16384), 77)
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("format", ["AVIF", "HEIF", "TIFF", "PNG"])
def test_load_image_ignores_pillow_limit(srgb, monkeypatch, format):
    pillow_heif.register_heif_opener()
    data = encode_image(srgb, format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert fw.load_image(data).shape == srgb.shape


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
@pytest.mark.parametrize("bit_depth", [10, 12, 14])
def test_load_image_rejects_ambiguous_bit_depth(srgb, bit_depth, dtype):
    array = quantize(srgb / 255, bit_depth).astype(dtype)
    with pytest.raises(fw.InputError, match="white="):
        fw.load_image(array)
    np.testing.assert_array_equal(fw.load_image(array, white=2**bit_depth - 1), srgb)


def test_load_image_keeps_dark_image_promoted_to_16_bits(srgb):
    np.testing.assert_array_equal(fw.load_image((srgb // 8).astype(np.uint16) * 257), srgb // 8)


def test_load_image_scales_12_bit_tiff_by_its_tag(srgb):
    data = imagecodecs.tiff_encode(quantize(srgb[..., 1] / 255, 12), bitspersample=12)
    np.testing.assert_array_equal(fw.load_image(bytes(data)), srgb[..., 1])


def wrap_pdf_in_form(data, scale):
    """Return a PDF whose page shows the page of `data` as a form XObject, scaled by `scale`."""
    source, document = pypdfium2.PdfDocument(data), pypdfium2.PdfDocument.new()
    form = source.page_as_xobject(0, document).as_pageobject()
    form.transform(pypdfium2.PdfMatrix().scale(scale, scale))
    page = document.new_page(*(side * scale for side in source[0].get_size()))
    page.insert_obj(form)
    page.gen_content()
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("scales", [[0.125], [4], [0.5, 0.25]])
def test_load_image_renders_pdf_form_at_image_resolution(srgb, scales):
    data = encode_image(srgb, "PDF", resolution=72, quality=98, subsampling=0)
    for scale in scales:
        data = wrap_pdf_in_form(data, scale)
    assert compute_mean_error(fw.load_image(data), srgb) < 2.5
