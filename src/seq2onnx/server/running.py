"""The listening socket, and uvicorn on top of it."""

from __future__ import annotations

import ipaddress
import os
import signal
import socket
from collections.abc import Callable

import uvicorn

from seq2onnx.errors import Seq2OnnxError
from seq2onnx.runtime.runner import Runner
from seq2onnx.server.app import create_app
from seq2onnx.server.config import Config

# Longer than clients keep an idle connection, so that none is closed just as it is reused.
_KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    """Bound but not listening, so that a taken port is reported before the model is loaded."""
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
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def run_server(
    runner: Runner, config: Config, listener: socket.socket, on_ready: Callable[[str], None]
) -> None:
    """Returns after SIGTERM, once every request in the queue has been answered."""
    settings = uvicorn.Config(
        create_app(runner, config),
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = uvicorn.Server(settings)
    # uvicorn raises the signal again when it has finished, which by default would be a failing status.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    listener.listen(settings.backlog)
    host, port = listener.getsockname()[:2]
    on_ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    server.run([listener])
