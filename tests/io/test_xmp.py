"""MWG regions, checked against exiftool."""

import json
import os
import shutil
import subprocess

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from lxml import etree
from PIL import Image

import facewarp as fw
from facewarp.io import xmp

ADA = xmp.Region("Ada", (0.1, 0.2, 0.3, 0.6))
BO = xmp.Region("Bo", (0.6, 0.2, 0.8, 0.6))
NAMESPACES = (
    'xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" '
    'xmlns:mwg-rs="http://www.metadataworkinggroup.com/schemas/regions/" '
    'xmlns:stArea="http://ns.adobe.com/xmp/sType/Area#" xmlns:stDim="http://ns.adobe.com/xap/1.0/sType/Dimensions#"'
)
# The attribute form of RDF, with properties that no library knows.
FOREIGN_PACKET = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="Other 1.0"><!-- a comment -->
<rdf:RDF {NAMESPACES}><rdf:Description rdf:about="uuid:1" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
  xmlns:other="urn:other/" xmp:Rating="4">
 <other:History><rdf:Seq><rdf:li>crop &amp; tône</rdf:li></rdf:Seq></other:History>
 <mwg-rs:Regions><rdf:Description>
  <mwg-rs:AppliedToDimensions stDim:w="800" stDim:h="400" stDim:unit="pixel"/>
  <mwg-rs:RegionList><rdf:Seq>
   <rdf:li><rdf:Description mwg-rs:Name="Bo" mwg-rs:Type="Face" mwg-rs:Rotation="0.1">
    <mwg-rs:Area stArea:x="0.7" stArea:y="0.4" stArea:w="0.2" stArea:h="0.4"/></rdf:Description></rdf:li>
   <rdf:li><rdf:Description mwg-rs:Name="Rex" mwg-rs:Type="Pet">
    <mwg-rs:Area stArea:x="0.5" stArea:y="0.9" stArea:w="0.1" stArea:h="0.1"/></rdf:Description></rdf:li>
  </rdf:Seq></mwg-rs:RegionList>
 </rdf:Description></mwg-rs:Regions>
</rdf:Description></rdf:RDF></x:xmpmeta>
<?xpacket end="w"?>"""
BO_TAG = (
    "-RegionInfo={AppliedToDimensions={W=80,H=40,Unit=pixel},"
    "RegionList=[{Name=Bo,Type=Face,Area={X=0.7,Y=0.4,W=0.2,H=0.4,Unit=normalized}}]}"
)


@pytest.fixture(scope="module")
def run_exiftool():
    """Return a function that runs exiftool in one process, as its start-up is slow, and returns the output."""
    if not shutil.which("exiftool"):
        (pytest.fail if os.environ.get("FACEWARP_NEEDS_EXIFTOOL") else pytest.skip)("it needs exiftool")
    command = ["exiftool", "-stay_open", "True", "-@", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:

        def run_command(*arguments):
            print(*arguments, "-execute", sep="\n", file=process.stdin, flush=True)
            return "".join(iter(process.stdout.readline, "{ready}\n"))

        yield run_command
        print("-stay_open\nFalse", file=process.stdin, flush=True)


@pytest.fixture
def read_tags(run_exiftool):
    return lambda path: json.loads(run_exiftool("-json", "-n", "-struct", "-xmp:all", "-validate", path))[0]


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (80, 40)).save(path := tmp_path / "a.jpg")
    return path


@pytest.fixture
def sidecar(tmp_path):
    return tmp_path / "a.jpg.xmp"


def list_names(tags):
    return [region["Name"] for region in tags["RegionInfo"]["RegionList"]]


def save_rectangle_image(path, orientation):
    """Store 80×40 pixels with a white rectangle whose center is (0.2, 0.4) and whose size is (0.2, 0.4)."""
    image = np.zeros((40, 80, 3), np.uint8)
    image[8:24, 8:24] = 255
    exif = Image.Exif()
    exif[274] = orientation
    pillow_heif.register_heif_opener()
    Image.fromarray(image).save(
        jpeg_path := path.with_suffix(".jpg") if path.suffix == ".jxl" else path, exif=exif.tobytes()
    )
    if path.suffix == ".jxl":
        path.write_bytes(imagecodecs.jpegxl_encode_jpeg(jpeg_path.read_bytes()))


@pytest.mark.parametrize(
    ("suffix", "orientation"),
    [
        *((".jpg", number) for number in range(1, 9)),
        *((name, 6) for name in (".png", ".tif", ".webp", ".heic", ".avif", ".jxl")),
    ],
)
def test_write_regions_uses_stored_pixel_grid(tmp_path, sidecar, read_tags, suffix, orientation):
    save_rectangle_image(path := tmp_path / f"a{suffix}", orientation)
    mask = fw.load_image(path)[..., 1] > 128
    rows, columns = np.nonzero(mask)
    box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / (mask.shape[::-1] * 2)
    xmp.write_regions(path, sidecar, [xmp.Region("Ada", tuple(box))])
    tags = read_tags(sidecar)
    assert tags["Validate"] == "0 0 0"
    assert tags["RegionInfo"]["AppliedToDimensions"] == {"W": 80, "H": 40, "Unit": "pixel"}
    assert tags["RegionInfo"]["RegionList"][0]["Area"] == {"X": 0.2, "Y": 0.4, "W": 0.2, "H": 0.4, "Unit": "normalized"}
    assert xmp.read_regions(path, sidecar)[0].box == pytest.approx(box)


@pytest.mark.parametrize("name", ["Zoë 王 <b>&amp;\"'", "]]> -->", "ليلى"])
def test_write_regions_keeps_name_as_text(photo, sidecar, read_tags, name):
    xmp.write_regions(photo, sidecar, [ADA._replace(name=name)])
    assert list_names(read_tags(sidecar)) == [name]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_write_regions_keeps_foreign_content(photo, sidecar, read_tags, encoding):
    sidecar.write_text(FOREIGN_PACKET, "utf-8")
    expected = read_tags(sidecar)
    sidecar.write_text(FOREIGN_PACKET, encoding)
    photo_content = photo.read_bytes()
    xmp.write_regions(photo, sidecar, [ADA])
    actual = read_tags(sidecar)
    assert actual["RegionInfo"]["RegionList"].pop()["Name"] == "Ada"
    assert actual == expected
    xmp.write_regions(photo, sidecar, [])
    assert etree.canonicalize(from_file=sidecar, with_comments=True) == etree.canonicalize(
        FOREIGN_PACKET, with_comments=True
    )
    assert photo.read_bytes() == photo_content


def test_write_regions_adds_list_to_sidecar_without_one(photo, sidecar, run_exiftool, read_tags):
    run_exiftool("-Rating=5", "-Subject=beach", sidecar)
    xmp.write_regions(photo, sidecar, [ADA])
    tags = read_tags(sidecar)
    assert (tags["Rating"], tags["Subject"], list_names(tags), tags["Validate"]) == (5, ["beach"], ["Ada"], "0 0 0")


def test_write_regions_replaces_own_regions_after_exiftool_rewrites_file(photo, sidecar, run_exiftool, read_tags):
    xmp.write_regions(photo, sidecar, [ADA, BO])
    run_exiftool("-overwrite_original", "-Rating=5", sidecar)
    assert not xmp.write_regions(photo, sidecar, [BO, ADA]).is_changed
    assert xmp.write_regions(photo, sidecar, [ADA._replace(name="Di")]).is_changed
    assert list_names(read_tags(sidecar)) == ["Di"]


@pytest.mark.parametrize("edit", ["-RegionName=Di", "-RegionAreaX=0.21", "-RegionDescription=at the beach"])
def test_write_regions_keeps_own_region_that_was_edited(photo, sidecar, run_exiftool, edit):
    xmp.write_regions(photo, sidecar, [ADA])
    run_exiftool("-overwrite_original", edit, sidecar)
    expected = sidecar.read_bytes()
    xmp.write_regions(photo, sidecar, [])
    xmp.write_regions(photo, sidecar, [ADA])
    assert sidecar.read_bytes() == expected


def test_write_regions_reports_conflicting_name(photo, sidecar):
    sidecar.write_text(FOREIGN_PACKET, "utf-8")
    assert xmp.write_regions(photo, sidecar, [BO]) == (False, [])
    assert xmp.write_regions(photo, sidecar, [BO._replace(name="Cy")]) == (False, [("Cy", "Bo")])


def test_write_regions_copies_embedded_regions(photo, sidecar, run_exiftool, read_tags):
    run_exiftool("-overwrite_original", BO_TAG, photo)
    xmp.write_regions(photo, sidecar, [ADA])
    assert list_names(read_tags(sidecar)) == ["Bo", "Ada"]


def test_write_regions_creates_no_empty_sidecar(photo, sidecar):
    xmp.write_regions(photo, sidecar, [])
    assert not sidecar.exists()


def test_write_regions_updates_dimensions_after_crop(photo, sidecar, read_tags):
    xmp.write_regions(photo, sidecar, [ADA])
    Image.new("RGB", (40, 40)).save(photo)
    xmp.write_regions(photo, sidecar, [BO])
    assert read_tags(sidecar)["RegionInfo"]["AppliedToDimensions"]["W"] == 40


def test_write_regions_follows_symbolic_link(photo, sidecar, tmp_path):
    (target := tmp_path / "target.xmp").write_text(FOREIGN_PACKET, "utf-8")
    sidecar.symlink_to(target)
    xmp.write_regions(photo, sidecar, [ADA])
    assert sidecar.is_symlink()
    assert "Ada" in target.read_text("utf-8")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FOREIGN_PACKET[:-200], "not well-formed"),
        ("<html/>", "not XMP"),
        (f'<!DOCTYPE a [<!ENTITY b "c">]><rdf:RDF {NAMESPACES}>&b;</rdf:RDF>', "not XMP"),
        (FOREIGN_PACKET.replace('stDim:w="800"', 'stDim:w="200"'), "cropped or rotated"),
    ],
    ids=["truncated", "other XML", "entity", "other size"],
)
def test_regions_reject_unusable_sidecar(photo, sidecar, content, message):
    sidecar.write_text(content, "utf-8")
    with pytest.raises(fw.InputError, match=message):
        xmp.write_regions(photo, sidecar, [ADA])
    with pytest.raises(fw.InputError, match=message):
        xmp.read_regions(photo, sidecar)
    assert sidecar.read_text("utf-8") == content


def test_read_regions_returns_only_faces(photo, sidecar):
    sidecar.write_text(FOREIGN_PACKET, "utf-8")
    assert xmp.read_regions(photo, sidecar) == [("Bo", pytest.approx(BO.box))]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".heic"])
def test_read_regions_reads_embedded_packet(tmp_path, sidecar, run_exiftool, suffix):
    save_rectangle_image(path := tmp_path / f"a{suffix}", 1)
    run_exiftool("-overwrite_original", BO_TAG, path)
    assert xmp.read_regions(path, sidecar) == [("Bo", pytest.approx(BO.box))]


def test_read_regions_accepts_dimensions_as_viewed(tmp_path, sidecar):
    save_rectangle_image(path := tmp_path / "a.jpg", 6)
    sidecar.write_text(FOREIGN_PACKET.replace('stDim:w="800"', 'stDim:w="200"'), "utf-8")
    assert xmp.read_regions(path, sidecar) == [("Bo", pytest.approx(BO.box))]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([], "a.jpg.xmp"),
        (["a.xmp"], "a.xmp"),
        (["a.XMP", "a.mov"], "a.XMP"),
        (["a.xmp", "a.jpg.xmp"], "a.jpg.xmp"),
        (["a.xmp", "a.NEF"], "a.jpg.xmp"),
    ],
)
def test_find_sidecars_prefers_unambiguous_file(photo, tmp_path, names, expected):
    for name in names:
        (tmp_path / name).touch()
    assert xmp.find_sidecars([photo]) == [tmp_path / expected]
