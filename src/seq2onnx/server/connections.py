"""Deadlines for what uvicorn waits for without end: a request's headers, and a client's reading."""

from __future__ import annotations

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


class GuardedProtocol(H11Protocol):
    """It aborts rather than closes, since closing waits until the client has read everything."""

    client_timeout: float
    _headers_timer: asyncio.TimerHandle | None = None
    _reading_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unsent byte pauses writing
        self._await_headers()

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
        """The time runs from the first byte, so that a trickle does not renew it."""
        if self._headers_timer is None:
            self._headers_timer = self.loop.call_later(self.client_timeout, self.transport.abort)


def guarded_protocol(client_timeout: float) -> type[GuardedProtocol]:
    return type(GuardedProtocol.__name__, (GuardedProtocol,), {"client_timeout": client_timeout})
