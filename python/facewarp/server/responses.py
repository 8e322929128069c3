"""The API's error responses: each one's code and HTTP status."""

from collections.abc import Mapping

from starlette.responses import Response

from .. import errors
from .._http import make_json_response

ERROR_CODES = {
    "malformed_request": (400, "The body is not valid multipart/form-data."),
    "unauthorized": (401, "The bearer token is missing or wrong."),
    "not_found": (404, "There is no such route."),
    "not_enrolled": (404, "The person is not enrolled."),
    "method_not_allowed": (405, "The route has another method."),
    "request_timeout": (408, "The body did not arrive in time."),
    "enrollment_refused": (409, "The photo has several faces or a low quality, or conflicts with an enrolled one."),
    "too_large": (413, "The body, the image or a field exceeds its limit."),
    "invalid_input": (422, "A field is missing, unknown or invalid, or nobody is enrolled yet."),
    "invalid_image": (422, "The file cannot be decoded as an image."),
    "no_face": (422, "No face was found."),
    "overloaded": (503, "Too many requests are in flight. Retry after the seconds in Retry-After."),
    "unavailable": (503, "The gallery or a model cannot be used, or memory is exhausted. The server logs the cause."),
}
"""Each error code's HTTP status and description."""

EXCEPTION_CODES: dict[type[Exception], str] = {
    errors.NotEnrolledError: "not_enrolled",
    errors.EnrolmentError: "enrollment_refused",
    errors.LimitError: "too_large",
    errors.ImageError: "invalid_image",
    errors.NoFaceError: "no_face",
    errors.EmbedderError: "unavailable",
    errors.InputError: "invalid_input",
    errors.FacewarpError: "unavailable",
    MemoryError: "unavailable",
}
"""The error code of each exception type. The most derived type applies."""

_STATUS_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}


def make_error_response(code: str, message: str, headers: Mapping[str, str] | None = None) -> Response:
    """Return the response for `code`, which is a key of `ERROR_CODES`."""
    status, _ = ERROR_CODES[code]
    return make_json_response(
        {"code": code, "error": message}, status, {**_STATUS_HEADERS.get(status, {}), **(headers or {})}
    )
