"""Admission control. The token and the limits are checked before a request's body is read."""

import asyncio
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import InputError
from .responses import make_error_response

_MIN_TOKEN_LENGTH = 16


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits on requests. Uploads occupy at most ``max_request_bytes * max_requests`` bytes of memory.

    Attributes
    ----------
    max_request_bytes : int
        The size of one body.
    max_requests : int
        The number of requests that are being received, queued or processed.
    upload_timeout_seconds : float
        The time for one body to arrive.
    """

    max_request_bytes: int
    max_requests: int
    upload_timeout_seconds: float


def validate_token(token: str) -> str:
    """Return `token` without surrounding whitespace. Raises `InputError` if it is short or unfit for a header."""
    token = token.strip()
    if len(token) < _MIN_TOKEN_LENGTH:
        raise InputError(f"the token must have at least {_MIN_TOKEN_LENGTH} characters, got {len(token)}")
    if not re.fullmatch("[!-~]+", token):
        raise InputError("the token must consist of printable ASCII characters, without spaces")
    return token


class AdmissionMiddleware:
    """ASGI middleware that enforces `token` and `limits` on every path except `public_paths`."""

    def __init__(self, app: ASGIApp, token: str, limits: Limits, public_paths: Collection[str]) -> None:
        self._app = app
        self._token = token.encode()
        self._limits = limits
        self._public_paths = public_paths
        self._request_count = 0  # Only the event loop's thread changes it.
        self._size_message = f"the request body exceeds the limit of {limits.max_request_bytes:,} bytes"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer a request with 401, 413 or 503, or pass it to the application."""
        if scope["type"] != "http" or scope["path"] in self._public_paths:
            await self._app(scope, receive, send)
        elif rejection := self._find_rejection(Headers(scope=scope)):
            await rejection(scope, receive, send)
        else:
            self._request_count += 1
            try:
                await self._app(scope, self._limit_body(receive), send)
            finally:
                self._request_count -= 1

    def _find_rejection(self, headers: Headers) -> Response | None:
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(token.strip().encode(), self._token):
            return make_error_response("unauthorized", "send the header 'Authorization: Bearer TOKEN'")
        if (byte_count := int(headers.get("Content-Length", 0))) > self._limits.max_request_bytes:
            return make_error_response("too_large", f"{self._size_message}, got {byte_count:,}")
        if self._request_count >= self._limits.max_requests:
            message = f"the limit of {self._limits.max_requests} requests in flight is reached; retry later"
            return make_error_response("overloaded", message)
        return None

    def _limit_body(self, receive: Receive) -> Receive:
        """Apply the timeout, and the size limit to a chunked body, which has no Content-Length."""
        timeout_seconds = self._limits.upload_timeout_seconds
        deadline = asyncio.get_running_loop().time() + timeout_seconds
        byte_count = 0

        async def receive_within_limits() -> Message:
            nonlocal byte_count
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"the request body did not arrive within {timeout_seconds:g} s") from None
            byte_count += len(message.get("body", b""))
            if byte_count > self._limits.max_request_bytes:
                raise HTTPException(413, self._size_message)
            return message

        return receive_within_limits
