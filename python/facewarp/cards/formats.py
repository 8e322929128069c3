"""Card formats: the size, the position of the head, and the checks that apply.

`issuers.json` holds the issuers' rules, with their sources. Its keys are:

======== ===========================================================================================================
unit     the unit of the lengths: "mm" (the default), or "px" for a file that is uploaded
size     width and height
head     the minimum and maximum from chin to crown
aim      the head height to aim for; the default is the middle of `head`
face     the width of the face to aim for; it replaces `aim`, within the limits of `head`
above    the minimum and maximum from the crown to the top edge; the default keeps the whole head on the card
eyes     the minimum and maximum from the eyes to the bottom edge
eye_line the nominal position of the eyes, as a fraction of the height from the top
kb       the minimum and maximum size of the JPEG file, in units of 1,000 bytes
allows   the default checks that do not apply
forbids  the checks that apply in addition to the default ones; every issuer also forbids a dark background
notice   a restriction that no card made by facewarp meets
======== ===========================================================================================================
"""

import dataclasses
import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from typing import Any

from .._validation import validate_integer, validate_number
from ..errors import InputError
from ..localization import token_layout
from .faults import CHECKS, Fault, parse_check_names

type Range = tuple[float, float]
type IssuerRule = dict[str, Any]

PRINT_DPI = 300
MM_PER_INCH = 25.4

_UNITS_PER_INCH = {"mm": MM_PER_INCH, "cm": 2.54, "in": 1.0, "inch": 1.0, "inches": 1.0}
_NUMBER = r"(\d{1,6}(?:\.\d+)?)"
_SIZE = re.compile(rf"{_NUMBER}x{_NUMBER}({'|'.join(_UNITS_PER_INCH)}|px)")
_SIZE_ALIASES = {"35x45": "35x45mm", "2x2": "2x2in", "avatar": "512x512px"}

_DEFAULT_CHECKS = frozenset(CHECKS) - {Fault.GLASSES, Fault.DARK_BACKGROUND}
_AVATAR_EXEMPTIONS = {
    Fault.MOUTH_OPEN,
    Fault.LOOKING_AWAY,
    Fault.HEAD_COVERED,
    Fault.NOT_IN_COLOR,
    Fault.BUSY_BACKGROUND,
}
_DEFAULT_EYE_LINE = 0.45
_DEFAULT_TOKEN_WIDTH = 240
_COMMON_35X45_RULE = {"size": [35, 45], "head": [32, 34]}  # the intersection of all ranges but India's
_MIN_CROWN_MARGIN_MM = 2
_MIN_CHIN_MARGIN_MM = 2.5
_FRACTION_RANGE = 0.05, 1  # of `eye_line` and `head`
_MIN_SIDE_PIXELS = 8
_MIN_US_SIDE_PIXELS = 600  # a smaller square is an avatar


@dataclass(frozen=True)
class Format:
    """A kind of card, as `card_format` returns it. Positions and lengths are fractions of its height, from the top.

    Attributes
    ----------
    size : (int, int)
        The width and height in pixels.
    dpi : float or None
    eye_line : float
        The nominal position of the eyes.
    head : float or None
        The nominal distance from chin to crown. None for the token image, which is scaled by the eye distance.
    head_range, eye_range, crown_range : (float, float)
        The permitted head height, position of the eyes and position of the crown.
    checks : frozenset of str
        The faults that are reported.
    face_width : float or None
        The nominal width of the face. If it is set, it determines the scale in place of `head`.
    kb_range : (float, float) or None
        The issuer's limits on the size of a JPEG file, in units of 1,000 bytes.
    notice : str or None
        The issuer's restriction on who may take the photo.
    """

    size: tuple[int, int]
    dpi: float | None = None
    eye_line: float = _DEFAULT_EYE_LINE
    head: float | None = 0.62
    head_range: Range = (0.55, 0.70)
    eye_range: Range = (0.38, 0.52)
    crown_range: Range = (0.02, 1)
    checks: frozenset[str] = _DEFAULT_CHECKS
    face_width: float | None = None
    kb_range: Range | None = None
    notice: str | None = None

    def convert_to_mm(self, pixels: float) -> float | None:
        """Return a length on paper, or None if the format has no resolution."""
        return pixels * MM_PER_INCH / self.dpi if self.dpi else None


@functools.cache
def load_issuer_rules() -> dict[str, IssuerRule]:
    """Return the content of `issuers.json`, by format name."""
    return json.loads(resources.files(__package__).joinpath("issuers.json").read_text(encoding="utf-8"))


def card_format(
    name: str = "token",
    *,
    width: int | None = None,
    dpi: int | None = None,
    eye_line: float | None = None,
    head: float | None = None,
    ignore: str | Iterable[str] = (),
) -> Format:
    """Create a card format.

    Parameters
    ----------
    name : str
        An issuer, such as "uk"; "token", "35x45", "2x2" or "avatar"; or a size with its unit, such as "30x40mm".
    width : int, optional
        The width in pixels. A size on paper then gets the resolution that preserves that size.
    dpi : int, optional
        For a size on paper, the resolution, which is 300 by default. For a size in pixels, only the file's tag.
    eye_line : float, optional
        The position of the eyes, as a fraction of the height from the top.
    head : float, optional
        The distance from chin to crown, as a fraction of the height.
    ignore : str or iterable of str
        The checks to disable, from `CHECKS`.

    Returns
    -------
    Format

    Raises
    ------
    InputError
        If a name is unknown, a value is out of range, or both `width` and `dpi` are given for a size on paper.
    """
    key = re.sub(r"\s", "", str(name)).lower().replace("×", "x").replace(",", ".")
    width = None if width is None else validate_integer("width", width, _MIN_SIDE_PIXELS)
    dpi = None if dpi is None else validate_integer("dpi", dpi, 1, 65535)
    if key != "token":
        format = _create_sized_format(name, key, width, dpi)
    elif eye_line is None and head is None:
        format = Format(token_layout(width or _DEFAULT_TOKEN_WIDTH)[0], dpi, head=None)
    else:
        raise InputError("`eye_line` and `head` do not apply to the token; use a size such as 240x320px")
    if eye_line is not None:
        eye_line = validate_number("eye_line", eye_line, *_FRACTION_RANGE)
        format = dataclasses.replace(format, eye_line=eye_line, eye_range=(eye_line, eye_line), crown_range=(-1, 1))
    if head is not None:
        head = validate_number("head", head, *_FRACTION_RANGE)
        crown_range = min(format.crown_range[0], (1 - head) / 3 - 0.02), 1
        format = dataclasses.replace(
            format, head=head, head_range=(head, head), crown_range=crown_range, face_width=None
        )
    disabled_checks = parse_check_names(ignore) | (_AVATAR_EXEMPTIONS if key == "avatar" else set())
    return dataclasses.replace(format, checks=format.checks - disabled_checks)


def resolve_format(format: str | Format) -> Format:
    """Return `format`, or the result of `card_format` if it is a name."""
    return format if isinstance(format, Format) else card_format(format)


def _create_sized_format(name: str, key: str, width: int | None, dpi: float | None) -> Format:
    rules = load_issuer_rules()
    rule = rules.get(key)
    size_text = "{}x{}{}".format(*rule["size"], rule.get("unit", "mm")) if rule else _SIZE_ALIASES.get(key, key)
    match = _SIZE.fullmatch(size_text)
    if not (match and float(match[1]) and float(match[2])):
        raise InputError(
            f"format must be one of {', '.join(['token', *rules, *_SIZE_ALIASES])}, or a size with its unit such as "
            f"30x40mm, 2x3in or 600x800px, got {name!r}"
        )
    nominal_width, nominal_height = float(match[1]), float(match[2])
    if units_per_inch := _UNITS_PER_INCH.get(match[3]):
        if width and dpi:
            raise InputError(f"`width` and `dpi` both set the pixels of {name}, got {width} and {dpi}; give one")
        dpi = width * units_per_inch / nominal_width if width else dpi or PRINT_DPI
        scale = dpi / units_per_inch
    else:
        scale = width / nominal_width if width else 1
    size_wh = round(nominal_width * scale), round(nominal_height * scale)
    if min(size_wh) < _MIN_SIDE_PIXELS:
        raise InputError(f"a card must have at least {_MIN_SIDE_PIXELS} pixels a side, got {size_wh[0]}×{size_wh[1]}")
    if rule:
        checks = _DEFAULT_CHECKS.difference(rule.get("allows", ())).union(
            rule.get("forbids", ()), [Fault.DARK_BACKGROUND]
        )
        kb_range = tuple(rule["kb"]) if "kb" in rule else None
        return dataclasses.replace(
            _apply_rule(size_wh, dpi, rule), checks=checks, kb_range=kb_range, notice=rule.get("notice")
        )
    rule = _find_rule_by_size(nominal_width, nominal_height, units_per_inch)
    return _apply_rule(size_wh, dpi, rule) if rule else Format(size_wh, dpi)


def _find_rule_by_size(width: float, height: float, units_per_inch: float | None) -> IssuerRule | None:
    """Match a print size to within a millimeter, and a size in pixels by its aspect ratio."""
    for rule in _COMMON_35X45_RULE, *load_issuer_rules().values():
        rule_width, rule_height = rule["size"]
        if "unit" in rule:
            continue
        if units_per_inch:
            mm_per_unit = MM_PER_INCH / units_per_inch
            if max(abs(width * mm_per_unit - rule_width), abs(height * mm_per_unit - rule_height)) <= 1:
                return rule
        elif abs(width / height * rule_height / rule_width - 1) < 0.01 and (
            rule_width != rule_height or width >= _MIN_US_SIDE_PIXELS
        ):
            return rule
    return None


def _apply_rule(size_wh: tuple[int, int], dpi: float | None, rule: IssuerRule) -> Format:
    height = rule["size"][1]
    min_head, max_head = rule["head"]
    min_eye_height, max_eye_height = rule.get("eyes", (0, height))
    min_above, max_above = rule.get("above", (_MIN_CROWN_MARGIN_MM, height - max_head - _MIN_CHIN_MARGIN_MM))
    return Format(
        size_wh,
        dpi,
        eye_line=rule.get("eye_line", _DEFAULT_EYE_LINE),
        head=rule.get("aim", (min_head + max_head) / 2) / height,
        head_range=(min_head / height, max_head / height),
        eye_range=(1 - max_eye_height / height, 1 - min_eye_height / height),
        crown_range=(min_above / height, max_above / height),
        face_width=rule["face"] / height if "face" in rule else None,
    )
