"""`facewarp serve`."""

import contextlib
import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from . import common, options, output

_TOKEN_VARIABLE = "FACEWARP_TOKEN"
_BYTES_PER_MB = 1_000_000
_MAX_TOKEN_FILE_BYTES = 4096


def serve(
    gallery_path: options.GalleryPath,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 is any free port.")] = 8000,
    token_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help=f"The bearer token. [default: ${_TOKEN_VARIABLE}, or else a random one is printed]"
        ),
    ] = None,
    max_request_mb: Annotated[int, typer.Option(metavar="N", min=1, help="A larger request gets status 413.")] = 20,
    max_requests: Annotated[
        int, typer.Option(metavar="N", min=1, help="Requests in flight. Any more get status 503.")
    ] = 32,
    upload_timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, max=86400, help="A slower upload gets status 408.")
    ] = 60,
    false_accept_rate: options.FalseAcceptRate = 0.002,
    embedder: options.Embedder = None,
    jobs: options.Jobs = None,
) -> None:
    """Serve a gallery as a JSON API over HTTP. It does not detect a printed photo or a screen."""
    import ipaddress
    import secrets
    from concurrent.futures import ThreadPoolExecutor

    from .._http import HttpServer
    from .._validation import resolve_n_jobs
    from ..errors import InputError
    from ..recognition.external import load_embedder
    from ..server import Limits, create_app

    if not host:  # To a socket it means every interface, and it is usually an unset shell variable.
        raise InputError("--host must be an address such as 127.0.0.1, got ''")
    configured_token = _read_token(token_file)
    token = configured_token or secrets.token_urlsafe(32)
    limits = Limits(
        max_request_bytes=max_request_mb * _BYTES_PER_MB,
        max_requests=max_requests,
        upload_timeout_seconds=upload_timeout,
    )
    with (
        contextlib.closing(HttpServer(host, port)) as server,
        common.open_gallery(
            gallery_path.absolute(), embedder, create=True, false_accept_rate=false_accept_rate, n_jobs=jobs
        ) as gallery,
        ThreadPoolExecutor(resolve_n_jobs(jobs), "facewarp") as executor,
    ):
        gallery.load()
        gallery.n_jobs = 1  # From here on, the requests run in parallel.
        app = create_app(
            gallery,
            token=token,
            limits=limits,
            executor=executor,
            log_error=output.print_error,
            embedder=load_embedder(embedder) if gallery.embedder else None,
        )
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        output.print_line(server.url)
        if not configured_token:
            output.print_line(f"token: {token}")
        output.print_note(f"people in {gallery_path}: {len(gallery)}; the API is described at {server.url}/docs")
        if not ipaddress.ip_address(server.address).is_loopback:
            output.print_note("the token and the photos are not encrypted; put a TLS proxy in front of this address")
        server.run(app)


def _read_token(token_file: Path | None) -> str | None:
    """Return the token in `token_file` or in the environment. It is no option, as other users can read arguments."""
    from ..io.discovery import read_bytes
    from ..server import validate_token

    if token_file is None:
        token = os.environ.get(_TOKEN_VARIABLE)
        return None if token is None else validate_token(token)
    content = read_bytes(token_file, _MAX_TOKEN_FILE_BYTES)
    is_utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))  # as Windows PowerShell redirects output
    return validate_token(content.decode("utf-16" if is_utf16 else "utf-8-sig", "replace"))
