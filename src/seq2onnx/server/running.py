"""Opens the listening socket, and runs the application on it with uvicorn."""

from __future__ import annotations

import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from seq2onnx.errors import Seq2OnnxError
from seq2onnx.server.config import Config
from seq2onnx.server.connections import guarded_protocol, make_h11_linear

# Longer than clients keep an idle connection, so that none is closed just as it is reused.
_KEEP_ALIVE_SECONDS = 75
_MOST_HEADER_BYTES = 1 << 16
# Shares of the client timeout after a signal: to answer what is queued, and to have ended.
_DRAIN_SHARE, _EXIT_SHARE = 0.8, 0.95


def bind(host: str, port: int) -> socket.socket:
    """Bind a socket without listening yet, so that a taken port is reported before the model is loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # asyncio turns off Nagle's delay only when the protocol is named.
        listener = socket.socket(family, kind, protocol or socket.IPPROTO_TCP)
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise Seq2OnnxError(
            f"Cannot listen on {host} port {port}: {error}. Change --host or --port."
        ) from error
    return listener


def is_loopback(listener: socket.socket) -> bool:
    """Tell whether a socket is bound to a loopback address, so that no other machine can connect to it."""
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def run_server(
    app: ASGIApp, config: Config, listener: socket.socket, on_ready: Callable[[str], None]
) -> None:
    """Run an application until a signal stops it. `on_ready` is given the URL once the socket listens.

    After SIGTERM it returns when every queued request has been answered or has run out of time.
    """
    make_h11_linear()
    settings = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        ws="none",
        loop="asyncio",  # uvloop would ignore the protocol's small reads
        h11_max_incomplete_event_size=_MOST_HEADER_BYTES,
        http=guarded_protocol(config.client_timeout),
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=config.client_timeout * _DRAIN_SHARE,  # type: ignore[arg-type]
    )
    server = _Server(settings, config.client_timeout * _EXIT_SHARE)
    # uvicorn raises the signal again when it has finished, which by default would be a failing status.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    listener.listen(settings.backlog)
    host, port = listener.getsockname()[:2]
    on_ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    server.run([listener])


class _Server(uvicorn.Server):
    """A uvicorn server that exits in time after SIGTERM or Ctrl+C, even if a thread cannot be cancelled."""

    def __init__(self, settings: uvicorn.Config, seconds_to_exit: float) -> None:
        super().__init__(settings)
        self._seconds_to_exit = seconds_to_exit

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        status = 0 if sig == signal.SIGTERM else 128 + sig
        deadline = threading.Timer(self._seconds_to_exit, os._exit, [status])
        deadline.daemon = True
        deadline.start()
