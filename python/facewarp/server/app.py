"""The ASGI application: the routes, the error handlers and the OpenAPI document."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Executor
from typing import Any

import fastapi
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartParser
from starlette.responses import HTMLResponse, Response

from .._core import __version__
from .._http import create_offline_app, make_json_response
from ..gallery import Gallery
from ..io import html
from ..recognition.external import Embedder
from . import schemas
from .admission import AdmissionMiddleware, Limits
from .operations import Operations
from .responses import ERROR_CODES, EXCEPTION_CODES, make_error_response

_DESCRIPTION = (
    "Face identification, verification and ID photo checks. There is no presentation attack detection: "
    "a printed photo or a screen that shows a person is accepted as that person."
)
_PUBLIC_PATHS = frozenset({"/health", "/docs", "/openapi.json"})
_COMMON_ERRORS = "unauthorized", "too_large", "invalid_input", "overloaded", "unavailable"
_UPLOAD_ERRORS = "malformed_request", "request_timeout", "invalid_image"
_HTTP_ERROR_CODES = {404: "not_found", 405: "method_not_allowed", 408: "request_timeout", 413: "too_large"}
_MAX_REPORTED_FIELDS = 5


def create_app(
    gallery: Gallery,
    *,
    token: str,
    limits: Limits,
    executor: Executor,
    log_error: Callable[[str], None],
    embedder: Embedder | None = None,
) -> fastapi.FastAPI:
    """Create the API of a gallery.

    Parameters
    ----------
    gallery : Gallery
        Opened by its absolute path, which is removed from the messages that clients receive.
    token : str
        The bearer token, from `validate_token`.
    limits : Limits
    executor : Executor
        The thread pool that runs the operations.
    log_error : callable
        Receives the message of each error that is not the client's.
    embedder : Embedder, optional
        The gallery's external embedding model.

    Returns
    -------
    app : fastapi.FastAPI
    """
    # Starlette's default would write each upload over 1 MB to the temporary directory.
    MultiPartParser.spool_max_size = limits.max_request_bytes
    app = create_offline_app(
        title="facewarp",
        version=__version__,
        description=_DESCRIPTION,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(AdmissionMiddleware, token=token, limits=limits, public_paths=_PUBLIC_PATHS)
    _add_operations(app, Operations(gallery, embedder), executor)
    _add_error_handlers(app, str(gallery.path), log_error)

    @app.get("/health")
    async def get_health() -> schemas.HealthResult:
        """Report that the server is running. It needs no token, and answers even when the server is overloaded."""
        return {"status": "ok", "version": __version__}

    @app.get("/docs", include_in_schema=False)
    async def get_documentation() -> Response:
        return HTMLResponse(b"".join(html.encode_page("api.html", api=app.openapi())))

    return app


def _add_operations(app: fastapi.FastAPI, operations: Operations, executor: Executor) -> None:
    routes: list[tuple[str, str, Callable[..., Any], tuple[str, ...]]] = [
        ("POST", "/v1/enroll", operations.enroll_photo, (*_UPLOAD_ERRORS, "no_face", "enrollment_refused")),
        ("POST", "/v1/identify", operations.identify_faces, _UPLOAD_ERRORS),
        ("POST", "/v1/verify", operations.verify_person, (*_UPLOAD_ERRORS, "no_face", "not_enrolled")),
        ("POST", "/v1/compare", operations.compare_photos, (*_UPLOAD_ERRORS, "no_face")),
        ("POST", "/v1/locate", operations.locate_faces, _UPLOAD_ERRORS),
        ("POST", "/v1/check-card", operations.check_card, (*_UPLOAD_ERRORS, "no_face")),
        ("GET", "/v1/people", operations.list_people, ()),
        ("DELETE", "/v1/people/{person:path}", operations.remove_person, ("not_enrolled",)),
    ]
    # This only declares the scheme. A dependency runs after the body is read, so the middleware checks the token.
    security = fastapi.Security(HTTPBearer(auto_error=False))
    for method, path, operation, error_codes in routes:
        app.add_api_route(
            path,
            _create_endpoint(operation, executor),
            methods=[method],
            dependencies=[security],
            response_description=inspect.signature(operation).return_annotation.__doc__,
            responses=_describe_errors([*_COMMON_ERRORS, *error_codes]),
        )


def _create_endpoint(operation: Callable[..., Any], executor: Executor) -> Callable[..., Awaitable[Response]]:
    """Return a coroutine function with the signature of `operation`, which runs it in `executor`."""

    def run_operation(arguments: dict[str, Any]) -> Response:
        return make_json_response(operation(**arguments))

    @functools.wraps(operation)
    async def handle_request(**arguments: Any) -> Response:
        return await asyncio.get_running_loop().run_in_executor(executor, run_operation, arguments)

    return handle_request


def _describe_errors(codes: Iterable[str]) -> dict[int | str, dict[str, Any]]:
    descriptions: dict[int, list[str]] = {}
    for code in codes:
        status, description = ERROR_CODES[code]
        descriptions.setdefault(status, []).append(f"`{code}`: {description}")
    return {
        status: {"model": schemas.ErrorResult, "description": " ".join(descriptions[status])}
        for status in sorted(descriptions)
    }


def _add_error_handlers(app: fastapi.FastAPI, gallery_path: str, log_error: Callable[[str], None]) -> None:
    async def handle_library_error(code: str, request: fastapi.Request, error: Exception) -> Response:
        if code == "unavailable":
            log_error(str(error) or type(error).__name__)
            return make_error_response(code, ERROR_CODES[code][1])
        return make_error_response(code, str(error).replace(gallery_path, "the gallery"))

    for error_type, code in EXCEPTION_CODES.items():
        app.add_exception_handler(error_type, functools.partial(handle_library_error, code))

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: fastapi.Request, error: HTTPException) -> Response:
        code = _HTTP_ERROR_CODES.get(error.status_code, "malformed_request")
        return make_error_response(code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: fastapi.Request, error: RequestValidationError) -> Response:
        causes = "; ".join(f"{item['loc'][-1]}: {item['msg']}" for item in error.errors()[:_MAX_REPORTED_FIELDS])
        return make_error_response("invalid_input", f"the multipart/form-data fields are invalid: {causes}")
