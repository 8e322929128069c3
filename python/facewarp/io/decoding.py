"""Decoding a file to the one upright image that it holds."""

import contextlib
import functools
import io
import math
import os
import struct
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import ImageError, LimitError
from .color_spaces import Cicp, convert_cicp_to_srgb

MAX_PIXELS = 250_000_000

# An allowlist, because some of Pillow's other decoders start external programs.
_PILLOW_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "HEIF", "AVIF", "JPEG2000")
_PDF_SIGNATURE = b"%PDF-"
_JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")
_DOCUMENT_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"{\\rtf")
_SIGNATURE_SIZE = 12
_JPEG_END_MARKER = b"\xff\xd9"
_EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TIFF_REDUCED_OR_MASK = 0b101  # of a page's NewSubfileType
_MAX_THUMBNAIL_SIDE = 256
_MAX_TIFF_PAGES = 64
_DEFAULT_PDF_DPI = 200  # for a page without a raster image
_MAX_PDF_PIXELS = 40_000_000  # A4 at 640 dpi

PDFIUM_LOCK = threading.RLock()
"""Hold it around any use of PDFium, which is not thread-safe. It also guards the warning filters and Pillow's limit."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=PDFIUM_LOCK.acquire, after_in_parent=PDFIUM_LOCK.release, after_in_child=PDFIUM_LOCK.release
    )


class ImageHeader(NamedTuple):
    """A file's geometry and metadata.

    Attributes
    ----------
    stored_wh : (int, int)
        The size in pixels before `orientation` is applied.
    orientation : int
        The EXIF code, from 1 to 8.
    xmp : bytes
        The embedded XMP packet, which may be empty.
    """

    stored_wh: tuple[int, int]
    orientation: int
    xmp: bytes


def decode_image(file: IO[bytes], name: str) -> Image.Image:
    """Decode the image in a seekable file.

    Parameters
    ----------
    file : binary file
        Read from its start. A damaged file may raise any exception.
    name : str
        Names the file in error messages.

    Returns
    -------
    image : PIL.Image.Image
        Upright, and in sRGB unless it has an ICC profile.

    Raises
    ------
    ImageError
        If the format is unknown, or the file has several pages or frames.
    LimitError
        If the image has more than `MAX_PIXELS`.
    """
    file.seek(0)
    signature = file.read(_SIGNATURE_SIZE)
    if signature.startswith(_PDF_SIGNATURE):
        with PDFIUM_LOCK:
            return _render_pdf(file, name)
    if signature.startswith(_JPEG_XL_SIGNATURES):
        return _decode_jpeg_xl(file, name)
    try:
        try:
            return _decode_with_pillow(file, name)
        except Image.DecompressionBombError:
            with _raise_pillow_limit():
                return _decode_with_pillow(file, name)
    except Image.DecompressionBombError as error:
        raise LimitError(f"{name}: the image exceeds the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise _make_unknown_format_error(name, signature) from error


def load_pillow_image(image: Image.Image, name: str) -> Image.Image:
    """Load an opened image, and apply its `nclx` color space and EXIF orientation. Raises as `decode_image` does."""
    validate_pixel_count(*image.size, name)
    with _ignore_pillow_warnings() if image.format == "TIFF" else contextlib.nullcontext():  # it reads tags as it loads
        image.load()
    loaded = image
    if image.format == "TIFF" and getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,):
        loaded = image.point(lambda level: level * (65535 / 4095))
    elif (cicp := _get_heif_cicp(image)) and not cicp.is_srgb and image.mode in ("L", "LA", "RGB", "RGBA"):
        loaded = _create_srgb_image(np.asarray(image), 255, cicp)
    return _apply_exif_orientation(loaded, image)


def read_header(file: IO[bytes], name: str) -> ImageHeader:
    """Read a seekable file's header. The XMP of JPEG XL and PDF files is not read. Raises as `decode_image` does."""
    file.seek(0)
    signature = file.read(_SIGNATURE_SIZE)
    if signature.startswith(_PDF_SIGNATURE):
        return ImageHeader(decode_image(file, name).size, 1, b"")
    if signature.startswith(_JPEG_XL_SIGNATURES):
        import imagecodecs

        info = imagecodecs.jpegxl_info(_read_all(file), planar=False, keeporientation=True)
        size_wh, orientation, xmp, is_size_viewed = info["shape"][1::-1], int(info["orientation"]), b"", False
    else:
        with _ignore_pillow_warnings(), _raise_pillow_limit():
            try:
                image = _open_with_pillow(file)
            except UnidentifiedImageError as error:
                raise _make_unknown_format_error(name, signature) from error
            # pillow_heif applies the container's rotation, and moves the EXIF code that repeats it.
            orientation = image.info.get("original_orientation") or _get_exif_orientation(image)
        size_wh, xmp, is_size_viewed = image.size, image.info.get("xmp") or b"", image.format in ("HEIF", "TIFF")
    orientation = orientation if orientation in _EXIF_TRANSPOSITIONS else 1
    return ImageHeader(size_wh[::-1] if is_size_viewed and orientation >= 5 else size_wh, orientation, xmp)


def is_image_file(path: str | os.PathLike[str]) -> bool:
    """Return whether a file starts like a format that `decode_image` reads, or can't be opened to tell."""
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError:
        return True
    try:
        with file, _ignore_pillow_warnings():
            signature = file.read(_SIGNATURE_SIZE)
            return signature.startswith((_PDF_SIGNATURE, *_JPEG_XL_SIGNATURES)) or bool(_open_with_pillow(file))
    except Exception as error:  # Pillow raises many types for text that starts like an image
        return isinstance(error, Image.DecompressionBombError | MemoryError)


def validate_pixel_count(width: int, height: int, name: str) -> None:
    """Raise `LimitError` if the image `name` has more than `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise LimitError(f"{name}: {width}×{height} exceeds the limit of {MAX_PIXELS:,} pixels")


@contextlib.contextmanager
def _ignore_pillow_warnings() -> Iterator[None]:
    """Pillow warns of malformed tags, which are not used, and of sizes that are within `MAX_PIXELS`."""
    with PDFIUM_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@contextlib.contextmanager
def _raise_pillow_limit() -> Iterator[None]:
    """Let Pillow open `MAX_PIXELS`. Its limit is a global, so it is raised only while such an image is decoded."""
    with PDFIUM_LOCK:
        previous = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # it refuses twice this value
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous


@functools.cache
def _register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


def _open_with_pillow(file: IO[bytes]) -> Image.Image:
    _register_heif()
    return Image.open(file, formats=_PILLOW_FORMATS)


def _read_all(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _decode_with_pillow(file: IO[bytes], name: str) -> Image.Image:
    with _ignore_pillow_warnings():
        image = _open_with_pillow(file)
        _select_frame(image, name)
    validate_pixel_count(*image.size, name)
    if image.format == "AVIF":
        return _apply_exif_orientation(_decode_avif(file), image)
    if (cicp := _get_heif_cicp(image)) and cicp.is_hdr and image.info["bit_depth"] > 8:
        import pillow_heif

        samples = np.asarray(pillow_heif.open_heif(_read_all(file), convert_hdr_to_8bit=False))  # 8 bits would band
        return _create_srgb_image(samples, 65535, cicp)
    if image.format == "PNG" and (cicp := _read_png_cicp(file)) and not cicp.is_srgb and image.mode in ("RGB", "RGBA"):
        return _apply_exif_orientation(_create_srgb_image(np.asarray(image), 255, cicp), image)
    try:
        return load_pillow_image(image, name)
    except OSError:
        if image.format not in ("JPEG", "MPO") or not (complete := _decode_jpeg_without_end_marker(file, name)):
            raise
        return complete


def _apply_exif_orientation(image: Image.Image, tagged_image: Image.Image) -> Image.Image:
    """Transpose `image` by the orientation of `tagged_image`."""
    transposition = _EXIF_TRANSPOSITIONS.get(_get_exif_orientation(tagged_image))
    return image if transposition is None else image.transpose(transposition)


def _get_exif_orientation(image: Image.Image) -> int:
    """Return the orientation's code, or 1. No other tag is read, so a malformed one is harmless."""
    with _ignore_pillow_warnings(), contextlib.suppress(Exception):  # Pillow raises many types on a damaged EXIF block
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _EXIF_TRANSPOSITIONS:
            return int(orientation)
    return 1


def _create_srgb_image(
    samples: NDArray[Any], max_value: int, cicp: Cicp, icc_profile: bytes | None = None
) -> Image.Image:
    """Convert `samples` by `cicp`. If that says sRGB or nothing, the image keeps `icc_profile`."""
    image = Image.fromarray(convert_cicp_to_srgb(samples, max_value, cicp))
    if cicp.is_srgb:
        image.info["icc_profile"] = icc_profile
    return image


def _get_heif_cicp(image: Image.Image) -> Cicp | None:
    nclx = image.info.get("nclx_profile")
    return Cicp(nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else None


def _read_png_cicp(file: IO[bytes]) -> Cicp | None:
    """Return the codes of the cICP chunk, which Pillow skips."""
    file.seek(8)
    while len(header := file.read(8)) == 8 and header[4:] != b"IDAT":
        if header[4:] == b"cICP":
            return Cicp(*file.read(2))
        file.seek(struct.unpack(">I", header[:4])[0] + 4, os.SEEK_CUR)
    return None


def _decode_avif(file: IO[bytes]) -> Image.Image:
    """Pillow's decoder gives neither the `nclx` codes nor more than 8 bits, and refuses over 44 megapixels."""
    import imagecodecs

    data = _read_all(file)
    info = imagecodecs.avif_info(data)
    cicp = Cicp(info["primaries"], info["transfer"])
    if info["iccprofile"] and not cicp.is_hdr:  # the profile takes precedence
        cicp = Cicp(0, 0)
    samples = imagecodecs.avif_decode(data, numthreads=0)
    return _create_srgb_image(samples, 2 ** info["bitspersample"] - 1, cicp, info["iccprofile"])


def _decode_jpeg_xl(file: IO[bytes], name: str) -> Image.Image:
    """Decode with libjxl, which applies the orientation. Its color codes are those of CICP."""
    import imagecodecs

    data = _read_all(file)
    info = imagecodecs.jpegxl_info(data, planar=False)
    if info["frames"] > 1:
        raise _make_animation_error(name)
    validate_pixel_count(info["shape"][1], info["shape"][0], name)
    channel_types = imagecodecs.JPEGXL.CHANNEL
    if channel_types.BLACK in info["extrachannels"]:
        raise ImageError(f"{name}: JPEG XL in CMYK is not supported; save it in RGB")
    samples = np.atleast_3d(imagecodecs.jpegxl_decode(data, planar=False, numthreads=0))
    color_count = samples.shape[2] - len(info["extrachannels"])
    alpha = [color_count + index for index, kind in enumerate(info["extrachannels"]) if kind == channel_types.ALPHA]
    channels = [*range(color_count), *alpha[:1]]
    samples = samples[..., channels if len(channels) > 1 else 0]
    max_value = 2 ** info["bitspersample"] - 1
    if samples.dtype.kind == "f":
        max_value = 65535
        samples = (np.nan_to_num(samples.astype(np.float32)).clip(0, 1) * max_value + 0.5).astype(np.uint16)
    return _create_srgb_image(samples, max_value, Cicp(info["primaries"], info["transfer"]), info["iccprofile"])


def _select_frame(image: Any, name: str) -> None:
    """HEIF and MPO files name their primary image, and open at it. In the other formats all frames are equal."""
    if image.format == "TIFF":
        _select_tiff_page(image, name)
    elif image.format not in ("HEIF", "MPO") and getattr(image, "is_animated", False):
        raise _make_animation_error(name)


def _select_tiff_page(image: Any, name: str) -> None:
    sides = {}
    with contextlib.suppress(EOFError):
        for page in range(_MAX_TIFF_PAGES):
            image.seek(page)
            if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_REDUCED_OR_MASK:
                sides[page] = max(image.size)
    if not sides:
        raise ImageError(f"{name}: only its thumbnail can be read, as in a camera's raw file; export it as a JPEG")
    # Not every program marks the thumbnail that it adds.
    pages = [page for page, side in sides.items() if side > min(_MAX_THUMBNAIL_SIDE, max(sides.values()) / 2)]
    if len(pages) > 1:
        raise _make_multipage_error(name)
    image.seek(pages[0])


def _make_unknown_format_error(name: str, signature: bytes) -> ImageError:
    cause = "not an image in a known format, or a truncated one" if signature else "the file is empty"
    if signature.startswith(_DOCUMENT_SIGNATURES):
        cause = "a document or archive, not an image; save the photo in it as a JPEG"
    return ImageError(f"{name}: {cause}")


def _make_animation_error(name: str) -> ImageError:
    return ImageError(f"{name}: the file is an animation; save one frame of it as an image")


def _make_multipage_error(name: str) -> ImageError:
    return ImageError(f"{name}: the file has several pages; save the one with the photo by itself")


def _decode_jpeg_without_end_marker(file: IO[bytes], name: str) -> Image.Image | None:
    """Decode a JPEG that lacks only its end marker, or return None if more is missing.

    Given a marker, the decoder would also fill in the rest of a truncated file. But there, unlike in a complete one,
    any bytes before the marker become pixels.
    """
    data = _read_all(file).rstrip(b"\xff")
    with _ignore_pillow_warnings():
        images = [
            _open_with_pillow(io.BytesIO(data + filler + _JPEG_END_MARKER)) for filler in (b"", bytes(range(255)))
        ]
    terminated, padded = (load_pillow_image(image, name) for image in images)
    return terminated if terminated.tobytes() == padded.tobytes() else None


def _render_pdf(file: IO[bytes], name: str) -> Image.Image:
    """Render the only page, at the resolution of the largest raster image on it."""
    import pypdfium2

    try:
        document = pypdfium2.PdfDocument(_read_all(file))
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise ImageError(f"{name}: the PDF needs a password; save it without one") from error
        raise
    with contextlib.closing(document):
        if len(document) > 1:
            raise _make_multipage_error(name)
        page = document[0]
        max_pixel_count, scale = 0, _DEFAULT_PDF_DPI / 72
        for image in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]):
            width, height = image.get_px_size()
            validate_pixel_count(width, height, name)
            if width * height > max_pixel_count and (area := _compute_pdf_area(image)) > 0:
                max_pixel_count, scale = width * height, math.sqrt(width * height / area)
        scale = min(scale, math.sqrt(_MAX_PDF_PIXELS / math.prod(page.get_size())))
        with contextlib.closing(page.render(scale * (1 - 1e-6))) as bitmap:  # it rounds the size up
            return bitmap.to_pil().convert("RGB")


def _compute_pdf_area(page_object: Any) -> float:
    """Return an image's area on the page in square points: its unit square under its own and its forms' matrices."""
    area = 1.0
    while page_object is not None:
        matrix = page_object.get_matrix()
        area *= abs(matrix.a * matrix.d - matrix.b * matrix.c)
        page_object = page_object.container
    return area
