"""What the API and the review page share: the FastAPI settings, JSON responses and the Uvicorn server."""

import contextlib
import json
import socket
from collections.abc import Mapping
from typing import Any

import fastapi
import uvicorn
from starlette.responses import Response
from starlette.types import ASGIApp

from .errors import FileError

LOOPBACK_HOST = "127.0.0.1"
PRIVACY_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer", "X-Content-Type-Options": "nosniff"}

_SHUTDOWN_TIMEOUT_SECONDS = 30


def create_offline_app(**options: Any) -> fastapi.FastAPI:
    """Return ``FastAPI(**options)`` without telemetry, and without the documentation pages that load from a CDN."""
    return fastapi.FastAPI(
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        docs_url=None,
        redoc_url=None,
        **options,
    )


def make_json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return `content` as ASCII JSON. Unlike UTF-8, that can represent a lone surrogate in a file name or metadata."""
    body = json.dumps(content, allow_nan=False, separators=(",", ":"))
    return Response(body, status, {**PRIVACY_HEADERS, **(headers or {})}, "application/json")


class HttpServer:
    """A listening socket. Connections are queued until `run` is called.

    Parameters
    ----------
    host : str
        An IPv4 or IPv6 address of this machine, or its name.
    port : int
        0 selects a free port.

    Attributes
    ----------
    url : str
        The scheme, address and port, with no trailing slash.
    address : str
        The bound IP address.

    Raises
    ------
    FileError
        If the address cannot be bound.
    """

    def __init__(self, host: str, port: int) -> None:
        is_ipv6 = ":" in host
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
        except (OSError, TypeError) as error:  # TypeError is for a host that IDNA cannot encode.
            raise FileError(f"port {port} of host {host!r} cannot be used: {error}") from error
        # asyncio sets this only on sockets that it creates. Without it, a response's body waits for a delayed ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address, bound_port, *_ = self._socket.getsockname()
        self.url = f"http://[{self.address}]:{bound_port}" if is_ipv6 else f"http://{self.address}:{bound_port}"

    def run(self, app: ASGIApp) -> None:
        """Serve `app` until SIGINT or SIGTERM, and then finish the requests in flight."""
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,  # A URL may contain a secret or a person's id.
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([self._socket])

    def close(self) -> None:
        """Close the socket."""
        self._socket.close()
