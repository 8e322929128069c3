"""Self-contained HTML pages. A template extends `base.html` and fills its `title`, `style` and `body` blocks."""

import base64
import functools
from collections.abc import Iterator
from typing import Any

import jinja2

from .._core import __version__


def encode_data_uri(data: bytes, media_type: str = "image/jpeg") -> str:
    """Return an image file's bytes as the `src` of an `<img>`. Templates have it as the filter `data_uri`."""
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def encode_page(template: str, **values: Any) -> Iterator[bytes]:
    """Return the page's chunks for `write_file`. It is streamed, so a value may be a generator of many images."""
    return (
        part.encode(errors="backslashreplace") for part in _get_environment().get_template(template).generate(values)
    )


@functools.cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("facewarp"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_uri"] = encode_data_uri
    environment.globals["version"] = __version__
    return environment
