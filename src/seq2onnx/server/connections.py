"""Protects the server from HTTP connections that stall, or whose headers are slow to parse."""

from __future__ import annotations

import asyncio
import re

import h11._readers
from uvicorn.protocols.http.h11_impl import H11Protocol

# h11 parses a whole read at once, and asyncio's 256 KB of one-byte chunks would take it a second.
_READ_BYTES = 1 << 14
_BLANKS = rb"[ \t]*"


class GuardedProtocol(H11Protocol, asyncio.BufferedProtocol):
    """An HTTP connection that reads in small pieces, and limits the time to send headers or take a reply.

    It aborts a late connection rather than closing it, since closing waits until the client has read all.
    """

    client_timeout: float
    _headers_timer: asyncio.TimerHandle | None = None
    _reading_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unsent byte pauses writing
        self._await_headers()

    def get_buffer(self, sizehint: int) -> bytearray:
        self._read_buffer = bytearray(_READ_BYTES)
        return self._read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._read_buffer[:nbytes]))

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # The first byte after a response ends uvicorn's own keep-alive timer.
        if self.cycle is None or self.cycle.response_complete:
            self._await_headers()
        elif self._headers_timer:
            self._headers_timer.cancel()
            self._headers_timer = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reading_timer = self.loop.call_later(self.client_timeout, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reading_timer:
            self._reading_timer.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._headers_timer, self._reading_timer)):
            timer.cancel()
        super().connection_lost(exc)

    def _await_headers(self) -> None:
        """Start the deadline for a request's headers. A client that trickles bytes does not renew it."""
        if self._headers_timer is None:
            self._headers_timer = self.loop.call_later(self.client_timeout, self.transport.abort)


def guarded_protocol(client_timeout: float) -> type[GuardedProtocol]:
    """Make a `GuardedProtocol` class with this timeout, since uvicorn takes a class and no arguments."""
    return type(GuardedProtocol.__name__, (GuardedProtocol,), {"client_timeout": client_timeout})


def make_h11_linear() -> None:
    """Make h11 parse a long run of blanks in linear time, by rewriting two of its private patterns.

    They accept the same lines. Unchanged, they take many seconds to refuse a header of 60,000 spaces. h11's
    public size limit cannot prevent that without also refusing sound headers of that size.
    """
    for name, value in list(vars(h11._readers).items()):
        if isinstance(value, re.Pattern):
            setattr(h11._readers, name, re.compile(value.pattern.replace(_BLANKS, rb"(?<![ \t])" + _BLANKS)))
