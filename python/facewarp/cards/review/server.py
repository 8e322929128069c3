"""The review page's web server, which serves only the user who started it.

It listens on loopback. Every URL starts with a random secret, which other users and other pages cannot know. There is
no cookie, as a browser would send one to every local port. A request that names another host or origin is refused.
"""

import functools
import secrets
import tempfile
import threading
import webbrowser
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import fastapi
import msgspec
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, PlainTextResponse, Response
from fastapi.staticfiles import StaticFiles

from ..._http import LOOPBACK_HOST, PRIVACY_HEADERS, HttpServer, create_offline_app, make_json_response
from ...errors import FacewarpError, InputError
from ...imaging.geometry import rot90_point, to_xy
from ...io import atomic, html
from ...io.images import encode_image
from ...localization import locate_all
from ...localization.face import unrotate_point
from ..batch.job import encode_preview
from ..batch.state import EyePositions
from ..faults import REFUSAL_FAULTS, Status
from ..framing import Framing
from .session import ReviewItem, ReviewSession

type _Json = dict[str, Any]
type _Number = Annotated[float, msgspec.Meta(gt=-1e9, lt=1e9)]

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_MAX_REQUEST_BYTES = 4_000_000  # a decision on 100,000 uploads
_MAX_PHOTO_SIDE = 1400
_JPEG_QUALITY = 88
_HEADERS = PRIVACY_HEADERS | {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class _DecisionRequest(msgspec.Struct, forbid_unknown_fields=True):
    versions: dict[int, str]
    status: Status | None
    faults: tuple[str, ...] = ()
    note: str = ""


class _EyesRequest(msgspec.Struct):
    version: str
    eyes: tuple[_Number, _Number, _Number, _Number, int] | None


class _FramingRequest(msgspec.Struct):
    version: str
    framing: tuple[_Number, _Number, _Number, _Number]


class _OwnerRequest(msgspec.Struct):
    version: str
    owner: str | None


class ReviewServer:
    """An HTTP server for a review session.

    Parameters
    ----------
    session : ReviewSession
    port : int
        0 selects a free port.

    Attributes
    ----------
    url : str
        The page's address, including its secret.

    Raises
    ------
    FileError
        If `port` cannot be bound.
    """

    def __init__(self, session: ReviewSession, port: int = 0) -> None:
        secret = secrets.token_urlsafe(24)
        self._app = create_app(session, secret)
        self._server = HttpServer(LOOPBACK_HOST, port)
        self.url = f"{self._server.url}/{secret}/"
        self._session = session
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="facewarp-")

    def open_browser(self) -> None:
        """Open the page through a private redirect file, since other users can read a browser's arguments."""
        path = Path(self._temporary_directory.name, "review.html")
        atomic.write_file(path, html.encode_page("redirect.html", url=self.url))
        threading.Thread(target=webbrowser.open, args=[path.as_uri()], daemon=True).start()  # it may block

    def run(self) -> None:
        """Serve until `KeyboardInterrupt`, and then flush the session."""
        try:
            self._server.run(self._app)
        finally:
            self._server.close()
            self._temporary_directory.cleanup()
            self._session.flush()


def create_app(session: ReviewSession, secret: str) -> fastapi.FastAPI:
    """Return the ASGI application, whose URLs all start with `secret`. A `FacewarpError` becomes status 409."""
    app = create_offline_app(openapi_url=None, max_body_size=_MAX_REQUEST_BYTES)

    @app.middleware("http")
    async def authorize_request(
        request: fastapi.Request, call_next: Callable[[fastapi.Request], Awaitable[Response]]
    ) -> Response:
        prefix = request.scope["path"].lstrip("/").partition("/")[0]
        origin = f"http://{request.headers['Host']}"
        if secrets.compare_digest(prefix.encode(), secret.encode()) and request.headers.get("Origin", origin) == origin:
            response = await call_next(request)
        else:
            response = PlainTextResponse("Open the whole address that `facewarp review` printed.", 403)
        response.headers.update(_HEADERS)
        return response

    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK_HOST, "localhost"])
    app.add_exception_handler(FacewarpError, lambda request, error: make_json_response({"error": str(error)}, 409))
    app.mount(f"/{secret}/static", StaticFiles(directory=_STATIC_DIRECTORY))
    routes: list[tuple[str, str, Callable[..., Response]]] = [
        ("GET", "", _get_page),
        ("GET", "records", _get_overview),
        ("GET", "records/{record_id:int}", _get_details),
        ("GET", "records/{record_id:int}/photo/{rotation:int}", _get_photo),
        ("GET", "records/{record_id:int}/faces/{rotation:int}", _get_faces),
        ("GET", "images/{digest}", _get_image),
        ("GET", "gallery-photo", _get_gallery_photo),
        ("POST", "decisions", _post_decision),
        ("POST", "records/{record_id:int}/eyes", _post_eyes),
        ("POST", "records/{record_id:int}/framing", _post_framing),
        ("POST", "records/{record_id:int}/owner", _post_owner),
    ]
    for method, path, endpoint in routes:
        app.add_api_route(f"/{secret}/{path}", functools.partial(endpoint, session), methods=[method])
    return app


async def _read_json_body(request: fastapi.Request) -> bytes:
    if request.headers.get("Content-Type", "").partition(";")[0] != "application/json":
        raise fastapi.HTTPException(415)  # A form on another page cannot send that content type.
    return await request.body()


_JsonBody = Annotated[bytes, fastapi.Depends(_read_json_body)]
_Rotation = Annotated[int, fastapi.Path(le=270)]


def _get_page(session: ReviewSession) -> Response:
    return FileResponse(_STATIC_DIRECTORY / "review.html")


def _get_overview(session: ReviewSession) -> Response:
    items, roster = session.list_items()
    overview = {
        "directory": session.directory.name,
        "records": _summarize_items(items),
        "roster": None if roster is None else [{"id": person.id, "name": person.name} for person in roster],
        "refusalFaults": REFUSAL_FAULTS,
    }
    return make_json_response(overview)


def _get_details(session: ReviewSession, record_id: int) -> Response:
    item = session.get_item(record_id)
    record = item.record
    (summary,) = _summarize_items([item])
    details = {
        "reasons": [{"text": str(r), "status": r.status, "advice": r.advice} for r in item.assessment.reasons],
        "card": record.render.card_digest,
        "cardFile": next((name for name, kind in item.output_names.items() if kind == "card"), None),
        "withdrawnFiles": [name for name, kind in item.output_names.items() if kind == "withdrawn"],
        "headMm": record.render.head_mm,
        "size": record.render.image_size_wh,
        "eyes": record.render.eyes,
        "framing": record.render.framing,
        "isAdjusted": bool(record.adjustments.eyes or record.adjustments.framing),
        "suggestedOwners": [] if record.owner_id else session.suggest_owners(record_id),
        "comparisons": [
            {"id": person.id, "name": person.name, "image": image_digest}
            for person, image_digest in (session.list_comparisons(record_id) if item.assessment.identity_faults else ())
        ],
    }
    return make_json_response(summary | details)


def _get_photo(session: ReviewSession, record_id: int, rotation: _Rotation) -> Response:
    image = session.read_upload(record_id)
    side = min(_MAX_PHOTO_SIDE, max(image.shape))
    return _make_jpeg_response(encode_preview(image, rotation // 90, (side, side), _JPEG_QUALITY))


def _get_faces(session: ReviewSession, record_id: int, rotation: _Rotation) -> Response:
    """Return each face's eyes, and its center in the image after the page's `rotation`."""
    image = session.read_upload(record_id)
    faces = []
    for face in locate_all(image):
        center = unrotate_point(to_xy(face.transform.origin), face, image.shape)
        rotated_center = rot90_point(center, image.shape, rotation // 90)
        faces.append({"eyes": EyePositions.from_face(face), "center": to_xy(rotated_center), "size": face.size})
    return make_json_response(sorted(faces, key=lambda face: face["center"]))


def _get_image(session: ReviewSession, digest: str) -> Response:
    if not (jpeg := session.read_stored_image(digest)):
        raise fastapi.HTTPException(404)
    return _make_jpeg_response(jpeg)


def _get_gallery_photo(session: ReviewSession, person_id: Annotated[str, fastapi.Query(alias="id")]) -> Response:
    image = session.read_gallery_photo(person_id)
    return _make_jpeg_response(encode_image(image, "JPEG", quality=_JPEG_QUALITY))


def _post_decision(session: ReviewSession, body: _JsonBody) -> Response:
    request = _parse_request(body, _DecisionRequest)
    return make_json_response(
        _summarize_items(session.decide(request.versions, request.status, request.faults, request.note))
    )


def _post_eyes(session: ReviewSession, record_id: int, body: _JsonBody) -> Response:
    request = _parse_request(body, _EyesRequest)
    eyes = request.eyes and EyePositions._make(round(value, 1) for value in request.eyes)
    return make_json_response(_summarize_items(session.set_eyes(record_id, request.version, eyes)))


def _post_framing(session: ReviewSession, record_id: int, body: _JsonBody) -> Response:
    request = _parse_request(body, _FramingRequest)
    return make_json_response(
        _summarize_items(session.set_framing(record_id, request.version, Framing(*request.framing)))
    )


def _post_owner(session: ReviewSession, record_id: int, body: _JsonBody) -> Response:
    request = _parse_request(body, _OwnerRequest)
    return make_json_response(_summarize_items(session.assign_owner(record_id, request.version, request.owner)))


def _parse_request[Request](body: bytes, request_type: type[Request]) -> Request:
    try:
        return msgspec.json.decode(body, type=request_type)
    except msgspec.DecodeError as error:
        raise InputError(f"invalid request: {error}") from error


def _make_jpeg_response(jpeg: bytes) -> Response:
    return Response(jpeg, media_type="image/jpeg")


def _summarize_items(items: Iterable[ReviewItem]) -> list[_Json]:
    summaries = []
    for item in items:
        record, assessment, owners, _ = item
        decision = record.decision if assessment.is_decided else None
        summaries.append(
            {
                "id": record.id,
                "version": item.version,
                "label": ", ".join(f"{owner.id} {owner.name}".strip() for owner in owners)
                or record.upload.relative_path,
                "file": record.upload.relative_path,
                "status": assessment.status,
                "isDecided": assessment.is_decided,
                "faults": list(dict.fromkeys(reason.fault for reason in assessment.reasons)),
                "refusalReasons": [*decision.refusal_faults, *filter(None, [decision.refusal_note])]
                if decision
                else [],
                "thumbnail": record.render.card_preview_digest or record.render.photo_preview_digest,
                "ownerId": record.owner_id,
                "isAssigned": bool(record.owner_id) and record.owner_id == record.ownership.assigned_id,
                "canApprove": not assessment.blocking_reason,
                "hasIdentityFault": bool(assessment.identity_faults),
            }
        )
    return summaries
