"""Builds look-up tables, which are laid out with NumPy at export and read with Gather in the graph."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from seq2onnx.convert.graph.text.arrays import Array, Step, where

CODE_POINTS = sys.maxunicode + 1
MISSING = -1

_BLOCK = 128
# No key may be below a table's moduli, or none of them could move it.
_KEY_OFFSET = 1 << 44


def look_up(table: ArrayLike, indices: Array) -> Array:
    """Return `table[indices]` for a table of integers or booleans. Index -1 is the last entry.

    The table is stored in the narrowest type that holds it.
    """
    values = np.asarray(table)
    if values.dtype == bool:
        return look_up(values.astype(np.uint8), indices) > 0
    dtype = np.uint8 if values.min() >= 0 and values.max() < 256 else np.int32
    return indices.scope.constant(values.astype(dtype))[indices].astype(np.int64)


def classify(table: NDArray[np.integer] | NDArray[np.bool_], symbols: Array) -> Array:
    """Look up each character in a table indexed by code point. A negative value gives 0 or false."""
    blocks = np.append(table, np.zeros(_BLOCK, table.dtype)).reshape(-1, _BLOCK)
    numbers: dict[bytes, int] = {}
    index = [numbers.setdefault(block.tobytes(), len(numbers)) for block in blocks]
    points = where(symbols < 0, CODE_POINTS, symbols)
    places = look_up(index, points // _BLOCK) * _BLOCK + points % _BLOCK
    return look_up(np.frombuffer(b"".join(numbers), table.dtype), places)


class HashTable:
    """Maps integers to integers in a graph, by a perfect hash.

    Each key's bucket holds the modulus that gives its slot.
    """

    def __init__(self, entries: Mapping[int, int]) -> None:
        keys = np.fromiter(entries, np.int64, len(entries)) + _KEY_OFFSET
        size = len(keys) * 5 // 4 + 1024
        self._moduli = _choose_moduli(keys, size)
        slots = keys % self._moduli[keys % len(self._moduli)]
        self._keys, self._values = np.zeros(size, np.int64), np.zeros(size, np.int32)
        self._keys[slots], self._values[slots] = keys, list(entries.values())

    def get(self, keys: Array, default: int) -> Array:
        keys = keys + _KEY_OFFSET
        slots = keys % look_up(self._moduli, keys % len(self._moduli))
        return where(keys.scope.constant(self._keys)[slots] == keys, look_up(self._values, slots), default)


def _choose_moduli(keys: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    """Choose a modulus for each bucket of a perfect hash, so that no two keys share a slot.

    The fullest buckets choose first. Each tries moduli at random until its keys find free slots.
    """
    count = _prime_above(len(keys) // 2)
    buckets = keys % count
    order, loads = np.argsort(buckets, kind="stable"), np.bincount(buckets, minlength=count)
    random, lowest = np.random.default_rng(0), size - max(size // 10, 512)
    moduli, taken, claims = np.full(count, size), np.zeros(size, bool), np.zeros(size, np.int64)
    for load in range(loads.max(), 0, -1):
        waiting = keys[order[loads[buckets[order]] == load]].reshape(-1, load)
        while len(waiting):
            tried = random.integers(lowest, size + 1, (len(waiting), 1))
            slots, claim = waiting % tried, np.arange(waiting.size).reshape(waiting.shape)
            claims[slots] = claim
            placed = ((claims[slots] == claim) & ~taken[slots]).all(axis=1)
            taken[slots[placed]] = True
            moduli[waiting[placed, 0] % count] = tried[placed, 0]
            waiting = waiting[~placed]
    return moduli


def _prime_above(number: int) -> int:
    candidates = range(number + 2, 2 * number + 5)
    return next(odd for odd in candidates if all(odd % factor for factor in range(2, int(odd**0.5) + 1)))


class Match(NamedTuple):
    """Holds the length and value of the longest trie match at each text position, or else 0 and MISSING."""

    lengths: Array
    values: Array


class Trie:
    """Finds the strings of a fixed set in a text, inside an ONNX graph. Each string has a value.

    Node 1 is the root, and node 0 is where a walk ends.
    """

    def __init__(self, edges: Iterable[tuple[int, int, int]], values: Sequence[int]) -> None:
        """Build a trie from each node's value, and from edges that are (node, code point, next node)."""
        self._edges = HashTable({node * (CODE_POINTS + 1) + point: child for node, point, child in edges})
        self._values = np.array(values)

    @classmethod
    def of(cls, strings: Mapping[str, int]) -> Trie:
        """Build a trie from strings and their values."""
        nodes = {"": 1}
        for string in strings:
            while string not in nodes:
                nodes[string], string = len(nodes) + 1, string[:-1]
        edges = ((nodes[prefix[:-1]], ord(prefix[-1]), node) for prefix, node in nodes.items() if prefix)
        return cls(edges, [MISSING, *(strings.get(prefix, MISSING) for prefix in nodes)])

    def walk(self, symbols: Array) -> Array:
        """Return the trie's value for the substring of each length at each text position, or MISSING.

        The result is indexed by [length - 1, position]. The last symbol must be negative.
        """
        points, positions = where(symbols < 0, CODE_POINTS, symbols), symbols.indices()
        last = symbols.size() - 1

        def descend(depth: Array, nodes: Array) -> Step:
            ahead = points[(positions + depth).at_most(last)]
            nodes = self._edges.get(nodes * (CODE_POINTS + 1) + ahead, 0)
            return Step(nodes.any(), [nodes], [nodes])

        return look_up(self._values, symbols.scope.repeat(descend, symbols.filled(1))[1])

    def longest(self, symbols: Array) -> Match:
        """Find the longest of the trie's strings that starts at each position of a text."""
        found = self.walk(symbols)
        lengths = where(found >= 0, (found.indices() + 1).column(), 0).max(axis=0)
        return Match(lengths, of_length(found, lengths))


def of_length(found: Array, lengths: Array) -> Array:
    """Pick from `Trie.walk`'s result the value of the match of a given length at each position.

    It is MISSING where there is no such match.
    """
    fits = (lengths > 0) & (lengths <= found.size())
    places = where(fits, lengths - 1, 0) * lengths.size() + lengths.indices()
    return where(fits, found.reshape(-1)[places], MISSING)
