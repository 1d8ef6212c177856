"""Defines a cached property that is safe across a fork."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property:
        """Computes an attribute on first use, as `functools.cached_property` does from Python 3.12 on.

        Before 3.12, that one holds a lock for the whole class. A child that is forked while another thread
        has the lock would wait for it forever.
        """

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance: object, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
