"""Face regions in XMP, in the schema of the Metadata Working Group (MWG).

MWG stores a region's center and size as fractions of the stored pixel grid, before the EXIF orientation is applied.
This module's boxes are fractions of the image as viewed.

A region that facewarp writes has a checksum of its name and area in ``mwg-rs:Extensions``. Only a region whose
checksum is valid is ever replaced or deleted, so one that another program wrote or edited is kept.
"""

import copy
import functools
import hashlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lxml import etree

from ..errors import FileError, ImageError, InputError, translate_library_errors, translate_os_errors
from ..imaging.boxes import BoundingBox, match_boxes
from . import atomic, decoding, discovery

type _Element = Any

_NAMESPACES = {
    "x": "adobe:ns:meta/",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "stArea": "http://ns.adobe.com/xmp/sType/Area#",
    "stDim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
}
_EMPTY_PACKET = '<x:xmpmeta xmlns:x="{x}">\n <rdf:RDF xmlns:rdf="{rdf}"/>\n</x:xmpmeta>'.format_map(_NAMESPACES)
_MAX_SIDECAR_BYTES = 64 << 20
_ASPECT_RATIO_TOLERANCE = 0.01
_NON_XML_CHARACTERS = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
# For each EXIF orientation, the steps from the stored to the viewed image: transpose, mirror x, mirror y.
_ORIENTATION_STEPS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # each of the others is its own inverse


class Region(NamedTuple):
    """A named face. `box` is (left, top, right, bottom), as fractions of the image as viewed."""

    name: str
    box: BoundingBox


class SidecarUpdate(NamedTuple):
    """The result of `write_regions`.

    Attributes
    ----------
    is_changed : bool
        Whether the sidecar was written.
    conflicts : list of (str, str)
        Each name that was not written because another program has named that face differently, and that other name.
    """

    is_changed: bool
    conflicts: list[tuple[str, str]]


def find_sidecars(photo_paths: Sequence[Path]) -> list[Path]:
    """Return each photo's sidecar, which need not exist.

    It is ``a.jpg.xmp``, unless only ``a.xmp`` exists and no other photo, such as ``a.nef``, shares that name.
    """

    @functools.cache
    def list_by_stem(directory: Path) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for path in directory.glob("*"):
            paths[path.stem].append(path)
        return paths

    def find_sidecar(photo_path: Path) -> Path:
        paths_by_stem = list_by_stem(photo_path.parent)
        siblings = [path for path in paths_by_stem.get(photo_path.stem, ()) if path != photo_path]
        candidates = list(filter(_is_sidecar, paths_by_stem.get(photo_path.name, ())))
        if not candidates and (candidates := list(filter(_is_sidecar, siblings))) and any(map(_is_photo, siblings)):
            candidates = []
        return max(candidates, default=photo_path.with_name(f"{photo_path.name}.xmp"))

    return list(map(find_sidecar, photo_paths))


def read_regions(photo_path: Path, sidecar_path: Path) -> list[Region]:
    """Return the named face regions of a sidecar or, if it has no region list, of the photo's embedded XMP.

    Raises
    ------
    InputError
        If the XMP is malformed, or its regions were made for an image of another aspect ratio.
    FileError
        If a file can't be read.
    """
    header = _read_header(photo_path)
    source_path = sidecar_path
    if (info := _find_region_info(_parse_packet(_read_sidecar(sidecar_path), sidecar_path))) is None:
        source_path = photo_path
        info = _find_region_info(_parse_packet(header.xmp, photo_path))
    if not (items := [item for item in _list_items(info) if _get_face_name(item)]):
        return []
    orientation = _resolve_orientation(info, header, source_path)
    regions = []
    for item in items:
        if (box := _get_box(item)) is None:
            raise InputError(f"{source_path}: the region of {_get_face_name(item)} has no valid rectangle")
        regions.append(Region(_get_face_name(item), _orient_box(box, orientation)))
    return regions


def write_regions(photo_path: Path, sidecar_path: Path, regions: Sequence[Region]) -> SidecarUpdate:
    """Replace the regions that facewarp wrote in a sidecar, and keep everything else. The photo is only read.

    A sidecar's region list hides the photo's embedded one, so a new list starts as a copy of that.

    Raises
    ------
    InputError
        If the XMP is malformed, or its regions were made for an image of another aspect ratio.
    FileError
        If a file can't be read, or the sidecar is read-only.
    """
    packet = _read_sidecar(sidecar_path)
    if not regions and b"facewarp" not in packet.replace(b"\0", b""):  # UTF-16 has NUL bytes
        return SidecarUpdate(False, [])
    header = _read_header(photo_path)
    root = _parse_packet(packet, sidecar_path)
    if (info := _find_region_info(root)) is None:
        info = _add_region_info(root, _find_region_info(_parse_packet(header.xmp, photo_path)))
    managed_items = [item for item in _list_items(info) if _has_valid_checksum(item)]
    foreign_items = [item for item in _list_items(info) if item not in managed_items]
    # Without another program's regions, the stored dimensions are free to change, as they do after a crop.
    orientation = _resolve_orientation(info, header, sidecar_path) if foreign_items and regions else header.orientation
    inverse = _INVERSE_ORIENTATIONS.get(orientation, orientation)
    stored_regions = [
        Region(_NON_XML_CHARACTERS.sub(" ", name), _orient_box(box, inverse)) for name, box in sorted(regions)
    ]
    stored_regions, conflicts = _drop_named_faces(stored_regions, foreign_items)
    new_items = [_create_item(region) for region in stored_regions]
    if list(map(_get_checksum, new_items)) == list(map(_get_checksum, managed_items)):
        return SidecarUpdate(False, conflicts)
    for item in managed_items:
        item.getparent().remove(item)
    if not foreign_items or _find_field(info, "mwg-rs:AppliedToDimensions") is None:
        _set_dimensions(info, header.stored_wh)
    _get_or_add_array(info).extend(new_items)
    _write_sidecar(sidecar_path, root, photo_path)
    return SidecarUpdate(True, conflicts)


def _is_sidecar(path: Path) -> bool:
    return path.suffix.lower() == ".xmp"


def _is_photo(path: Path) -> bool:
    return path.suffix[1:].lower() in discovery.UNSUPPORTED_SUFFIXES or decoding.is_image_file(path)


def _read_header(path: Path) -> decoding.ImageHeader:
    with (
        translate_os_errors(path),
        path.open("rb") as file,
        translate_library_errors(f"{path}: the image's header is damaged", ImageError),
    ):
        return decoding.read_header(file, str(path))


def _read_sidecar(path: Path) -> bytes:
    return discovery.read_bytes(path, _MAX_SIDECAR_BYTES) if os.path.lexists(path) else b""


def _write_sidecar(path: Path, root: _Element, photo_path: Path) -> None:
    target_path = Path(os.path.realpath(path))
    if target_path.exists() and not os.access(target_path, os.W_OK):
        raise FileError(f"{path}: the file is read-only")
    atomic.validate_outputs_are_not_inputs([photo_path], [target_path])
    content = etree.tostring(root.getroottree(), encoding="utf-8") + b"\n"
    atomic.write_file(target_path, content, overwrite=True, sources=[photo_path])


def _parse_packet(packet: bytes, path: Path) -> _Element:
    """Return the root element. An empty `packet` is one without properties."""
    if b"\0" not in packet[:4]:  # UTF-8, which cameras pad with NUL bytes
        packet = packet.strip(b"\0 \t\r\n")
    parser = etree.XMLParser(resolve_entities=False, strip_cdata=False)
    with translate_library_errors(f"{path}: its XMP is not well-formed XML"):
        root = etree.fromstring(packet or _EMPTY_PACKET.encode(), parser)
    if root.getroottree().docinfo.doctype or _find_rdf(root) is None:
        raise InputError(f"{path}: its XML is not XMP, which has an rdf:RDF element and no DOCTYPE")
    return root


def _qualify(name: str) -> str:
    prefix, local_name = name.split(":")
    return f"{{{_NAMESPACES[prefix]}}}{local_name}"


def _find_rdf(root: _Element) -> _Element:
    return next(root.iter(_qualify("rdf:RDF")), None)


def _find_region_info(root: _Element) -> _Element:
    return _find_rdf(root).find("*/mwg-rs:Regions", _NAMESPACES)


def _get_struct_node(struct: _Element) -> _Element:
    """Return the element that holds a structure's fields, which RDF may wrap in an ``rdf:Description``."""
    return next(struct.iterchildren(_qualify("rdf:Description")), struct)


def _find_field(struct: _Element, name: str) -> _Element:
    return None if struct is None else _get_struct_node(struct).find(name, _NAMESPACES)


def _get_text(struct: _Element, name: str) -> str:
    """Return a simple field, which RDF stores as an attribute or an element, or "" if it is absent."""
    if struct is None:
        return ""
    field = _find_field(struct, name)
    text = _get_struct_node(struct).get(_qualify(name), "") if field is None else "".join(field.itertext())
    return str(text).strip()


def _get_numbers(struct: _Element, *names: str) -> list[float] | None:
    try:
        numbers = [float(_get_text(struct, name)) for name in names]
    except ValueError:
        return None
    return numbers if all(map(math.isfinite, numbers)) else None


def _list_items(info: _Element) -> list[_Element]:
    region_list = _find_field(info, "mwg-rs:RegionList")
    return [] if region_list is None else list(region_list.iterfind("*/rdf:li", _NAMESPACES))


def _get_face_name(item: _Element) -> str:
    return _get_text(item, "mwg-rs:Name") if _get_text(item, "mwg-rs:Type").casefold() == "face" else ""


def _get_box(item: _Element) -> BoundingBox | None:
    area = _find_field(item, "mwg-rs:Area")
    numbers = _get_numbers(area, "stArea:x", "stArea:y", "stArea:w", "stArea:h")
    if not numbers or min(numbers[2:]) <= 0 or _get_text(area, "stArea:unit") not in ("normalized", ""):
        return None
    x, y, width, height = numbers
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _orient_box(box: BoundingBox, orientation: int) -> BoundingBox:
    transposes, mirrors_x, mirrors_y = _ORIENTATION_STEPS[orientation]
    left, top, right, bottom = (box[1], box[0], box[3], box[2]) if transposes else box
    if mirrors_x:
        left, right = 1 - right, 1 - left
    if mirrors_y:
        top, bottom = 1 - bottom, 1 - top
    return left, top, right, bottom


def _resolve_orientation(info: _Element, header: decoding.ImageHeader, path: Path) -> int:
    """Return the orientation that maps the regions of `info` to the image as viewed."""
    size_wh = _get_numbers(_find_field(info, "mwg-rs:AppliedToDimensions"), "stDim:w", "stDim:h")
    if not size_wh or min(size_wh) <= 0:
        return header.orientation
    aspect_ratio = size_wh[0] / size_wh[1]
    width, height = header.stored_wh
    if math.isclose(aspect_ratio, width / height, rel_tol=_ASPECT_RATIO_TOLERANCE):
        return header.orientation
    is_transposed = _ORIENTATION_STEPS[header.orientation][0]
    if is_transposed and math.isclose(aspect_ratio, height / width, rel_tol=_ASPECT_RATIO_TOLERANCE):
        return 1  # the writer measured the image as viewed
    raise InputError(
        f"{path}: its face regions are for an image of {size_wh[0]:g}×{size_wh[1]:g}, but the photo has "
        f"{width}×{height} pixels, so it has been cropped or rotated since"
    )


def _drop_named_faces(regions: list[Region], items: list[_Element]) -> tuple[list[Region], list[tuple[str, str]]]:
    """Return the regions whose face has no name in `items`, and the conflicts as in `SidecarUpdate`."""
    named = [Region(name, box) for item in items if (name := _get_face_name(item)) and (box := _get_box(item))]
    matches = match_boxes([region.box for region in regions], [region.box for region in named])
    name_pairs = [(regions[index].name, named[other_index].name) for index, other_index in sorted(matches.items())]
    remaining = [region for index, region in enumerate(regions) if index not in matches]
    return remaining, [pair for pair in name_pairs if pair[0] != pair[1]]


def _compute_checksum(item: _Element) -> str:
    box = [f"{value:.6f}" for value in _get_box(item) or ()]
    return f"facewarp {hashlib.sha256(' '.join([_get_face_name(item), *box]).encode()).hexdigest()[:8]}"


def _get_checksum(item: _Element) -> str:
    return _get_text(_find_field(item, "mwg-rs:Extensions"), "xmp:CreatorTool")


def _has_valid_checksum(item: _Element) -> bool:
    """Return whether facewarp wrote a region, and no program has since changed it or added a field to it."""
    field_count = sum(len(_get_fields(struct)) for struct in (item, _find_field(item, "mwg-rs:Extensions")))
    return _get_checksum(item) == _compute_checksum(item) and field_count == 5  # type, name, area, extensions, checksum


def _get_fields(struct: _Element) -> list[str]:
    if struct is None:
        return []
    node = _get_struct_node(struct)
    names = [*node.attrib, *(child.tag for child in node.iterchildren(etree.Element))]
    return [name for name in names if etree.QName(name).namespace != _NAMESPACES["rdf"]]


def _create_struct(name: str, fields: dict[str, object]) -> _Element:
    prefixes = {key.split(":")[0] for key in (name, "rdf:parseType", *fields)}
    struct = etree.Element(_qualify(name), nsmap={prefix: _NAMESPACES[prefix] for prefix in sorted(prefixes)})
    struct.set(_qualify("rdf:parseType"), "Resource")
    for key, value in fields.items():
        etree.SubElement(struct, _qualify(key)).text = str(value)
    struct.tail = "\n"
    return struct


def _create_item(region: Region) -> _Element:
    left, top, right, bottom = region.box
    values = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
    area: dict[str, object] = {f"stArea:{key}": f"{value:.6f}" for key, value in zip("xywh", values, strict=True)}
    item = _create_struct("rdf:li", {"mwg-rs:Type": "Face", "mwg-rs:Name": region.name})
    item.append(_create_struct("mwg-rs:Area", area | {"stArea:unit": "normalized"}))
    item.append(_create_struct("mwg-rs:Extensions", {"xmp:CreatorTool": _compute_checksum(item)}))
    return item


def _add_region_info(root: _Element, embedded_info: _Element) -> _Element:
    rdf = _find_rdf(root)
    about = _qualify("rdf:about")  # every description of a packet must have the same subject
    subject = next((child.get(about, "") for child in rdf.iterchildren(etree.Element)), "")
    description = etree.SubElement(rdf, _qualify("rdf:Description"), {about: subject})
    info = _create_struct("mwg-rs:Regions", {}) if embedded_info is None else copy.deepcopy(embedded_info)
    description.append(info)
    return info


def _prepare_struct(struct: _Element) -> _Element:
    """Return the node that takes new fields. An element without content becomes a structure."""
    node = _get_struct_node(struct)
    if node is struct:
        struct.set(_qualify("rdf:parseType"), "Resource")
    return node


def _set_dimensions(info: _Element, size_wh: tuple[int, int]) -> None:
    node = _prepare_struct(info)
    for element in node.findall("mwg-rs:AppliedToDimensions", _NAMESPACES):
        node.remove(element)
    fields = {"stDim:w": size_wh[0], "stDim:h": size_wh[1], "stDim:unit": "pixel"}
    node.insert(0, _create_struct("mwg-rs:AppliedToDimensions", fields))


def _get_or_add_array(info: _Element) -> _Element:
    if (region_list := _find_field(info, "mwg-rs:RegionList")) is None:
        region_list = etree.SubElement(_prepare_struct(info), _qualify("mwg-rs:RegionList"))
    array = next(region_list.iterchildren(etree.Element), None)
    return etree.SubElement(region_list, _qualify("rdf:Bag")) if array is None else array
