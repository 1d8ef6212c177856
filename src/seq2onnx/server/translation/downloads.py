"""Keeps translated files in memory for a while, behind links that cannot be guessed."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from seq2onnx.server.config import ApiError

DOWNLOAD_ROUTE = "/download_file/"
_SECONDS_KEPT = 30 * 60
_MOST_IN_PROGRESS, _MOST_BYTES_KEPT = 8, 256 << 20


class Downloads:
    """Holds the files that `/translate_file` has made, each until its link expires."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[str, bytes]] = {}  # by the last part of the link: a name and a content
        self._in_progress = 0

    @contextmanager
    def room(self) -> Iterator[None]:
        """Count a file as being translated, or refuse it if the server holds too many."""
        kept = sum(len(data) for _, data in self._files.values())
        if self._in_progress >= _MOST_IN_PROGRESS or kept >= _MOST_BYTES_KEPT:
            raise ApiError("The server is busy with other files. Try again later.", status=429)
        self._in_progress += 1
        try:
            yield
        finally:
            self._in_progress -= 1

    def add(self, stem: str, extension: str, data: bytes, request: Request) -> str:
        """Keep a file, and return its link at the address that this request was sent to."""
        token = secrets.token_hex(16) + extension
        self._files[token] = stem[-200:] + extension, data
        asyncio.get_running_loop().call_later(_SECONDS_KEPT, self._files.pop, token)
        scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else "http"
        return str(request.url.replace(scheme=scheme, path=DOWNLOAD_ROUTE + token, query=""))

    def response(self, token: str) -> Response:
        """Send a file as an attachment, so that a browser never runs an uploaded page as one of ours."""
        if token not in self._files:
            raise ApiError("There is no such file, or its link has expired. Send the file again.", status=404)
        name, data = self._files[token]
        disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
        headers = {"Content-Disposition": disposition, "Cache-Control": "no-store"}
        return Response(data, headers=headers, media_type="application/octet-stream")
