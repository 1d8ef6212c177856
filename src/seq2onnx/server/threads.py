"""Runs a request's blocking work off the event loop."""

from collections.abc import Callable
from typing import TypeVar

import anyio.to_thread

T = TypeVar("T")


async def run_in_threadpool(function: Callable[..., T], *arguments: object) -> T:
    """Call a function on a worker thread. If the caller is cancelled, it does not wait for the function.

    Starlette's function of this name does wait, so a stopping server could not answer the client in time.
    """
    return await anyio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True)
