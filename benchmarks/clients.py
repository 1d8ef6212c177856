"""A server to measure, and an HTTP client light enough to leave it the cores."""

import asyncio
import json
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE
from typing import Any

import psutil

from benchmarks.commands import SEQ2ONNX


@contextmanager
def serving(model: str | Path, *flags: str) -> Iterator[tuple[psutil.Popen, int]]:
    """The process and its port on loopback."""
    with psutil.Popen([*SEQ2ONNX, "serve", model, "--port", "0", *flags], stderr=PIPE, text=True) as server:
        try:
            while not (line := server.stderr.readline()).startswith("Serving "):
                print(line or sys.exit("The server did not start."), end="", file=sys.stderr)
            threading.Thread(target=shutil.copyfileobj, args=(server.stderr, sys.stderr), daemon=True).start()
            yield server, int(line.rpartition(":")[2])
        finally:
            server.terminate()


class Connection:
    """Just enough HTTP/1.1 for our server."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, port: int) -> "Connection":
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    def send(
        self, body: dict[str, Any] | bytes, route: str = "/v1/completions", declared_size: int | None = None
    ) -> None:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        size = declared_size or len(data)
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}"
        self._writer.write(head.encode() + b"\r\nContent-Type: application/json\r\n\r\n" + data)

    async def receive(self) -> tuple[int, bytes]:
        head = (await self._reader.readuntil(b"\r\n\r\n")).lower()
        status = int(head.split()[1])
        if b"content-length:" in head:
            return status, await self._reader.readexactly(
                int(head.partition(b"content-length:")[2].split()[0])
            )
        body = b""
        while True:
            size = int(await self._reader.readline(), 16)
            body += (await self._reader.readexactly(size + 2))[:-2]
            if not size:
                return status, body

    async def ask(self, request: dict[str, Any], route: str = "/v1/completions") -> Any:
        self.send(request, route)
        status, body = await self.receive()
        if status != 200:
            raise RuntimeError(f"The server answered {status}: {body.decode()}")
        return json.loads(body)

    def close(self) -> None:
        self._writer.close()


async def ask_all(
    port: int, route: str, requests: list[dict[str, Any]], clients: int
) -> tuple[list[Any], list[float]]:
    """Give each request's reply, and the seconds that they took. A client waits for every answer."""
    replies, latencies, unsent = [None] * len(requests), [], enumerate(requests)

    async def client() -> None:
        connection = await Connection.open(port)
        for index, request in unsent:
            sent = time.perf_counter()
            replies[index] = await connection.ask(request, route)
            latencies.append(time.perf_counter() - sent)
        connection.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return replies, latencies
