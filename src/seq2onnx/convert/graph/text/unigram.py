"""Builds the unigram model as a graph: it splits each segment into the pieces with the best total score."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from seq2onnx.convert.graph.text import float64
from seq2onnx.convert.graph.text.arrays import Array, Step, follow, where
from seq2onnx.convert.graph.text.refusal import inexpressible
from seq2onnx.convert.graph.text.symbols import token
from seq2onnx.convert.graph.text.tables import Trie, look_up, of_length

UNKNOWN_PENALTY = 10
# SentencePiece sums in float32, and starts again from zero when a sum's cost passes this.
_FLOAT32_CEILING = np.float32(100_000)
_NEVER = 1e30  # the cost of a piece that does not exist


def split_unigram(
    symbols: Array,
    pieces: Sequence[str],
    scores: NDArray[np.floating],
    ids: Sequence[int | None],
    unknown_score: float,
) -> Array:
    """Tokenize with a unigram model. Characters in no piece, or in a piece without an id, stay as they are.

    The scores' type must be the library's own, because rounding decides between splits of equal pieces.
    """
    found = Trie.of({piece: at for at, piece in enumerate(pieces) if piece}).walk(symbols)
    costs = -np.append(scores, np.array([unknown_score, -_NEVER], scores.dtype))
    if costs.dtype == np.float64 and costs.min() < 0:
        raise inexpressible("a unigram piece with a positive score")
    entries = symbols.scope.join(where(found[:1] < 0, len(scores), found[:1]), found[1:]).transposed()
    lattice = symbols.scope.constant(float64.bits_of(costs) if costs.dtype == np.float64 else costs)[entries]
    lengths = _best_last_lengths(lattice, symbols < 0)
    # Index i stands for the place before symbol i.
    is_cut = follow(symbols.scope.join([0], symbols.indices() + 1 - lengths), symbols.size())
    is_start = is_cut[:-1]
    chosen = of_length(found, where(is_start, is_cut[1:].next_true() + 1 - symbols.indices(), 0))
    tokens = look_up([*(0 if index is None else token(index) for index in ids), 0], chosen)
    is_token = (tokens < 0)[is_start.last_true()]
    return where(is_token, tokens, symbols)[is_start | ~is_token]


def _best_last_lengths(lattice: Array, is_barrier: Array) -> Array:
    """Run Viterbi, and return the length of the last piece in the best split up to each position.

    `lattice` [position, length - 1] holds costs, which are scores negated. The text is cut into lanes as long
    as its longest segment, and a lane also finishes the segments that start in it. So all lanes advance
    together, in linear time.
    """
    scope, positions, opened = lattice.scope, is_barrier.indices(), is_barrier.last_true()
    width = (positions - opened).max() + 1
    lanes = opened // width
    steps = positions - lanes * width
    firsts, last, most = (lanes[-1:] + 1).count_to() * width, positions[-1:], steps.max()
    sizes, is_float32 = lattice.indices(axis=1) + 1, lattice.dtype == np.float32
    zero, never = np.zeros((), lattice.dtype), np.float32(_NEVER) if is_float32 else float64.bits_of(_NEVER)
    none = firsts.column().filled(0)
    unreached = none.astype(lattice.dtype) + never

    def shifted(window: Array, entering: Array) -> tuple[Array, Array]:
        leaving = scope("Slice", window.dtype, window, [0], [1], [1])
        staying = scope("Slice", window.dtype, window, [1], sizes[-1:], [1])
        return leaving, scope.join(staying, entering, axis=1)

    def advance(step: Array, cost: Array, best: Array, lengths: Array) -> Step:
        """Advance the Viterbi search by one position in each of the text's parallel chunks (lanes).

        `cost` [lanes, 1] is the least cost up to here. `best` and `lengths` [lanes, sizes] hold the best cost
        so far, and its last piece's length, for each position ahead.
        """
        here = (firsts + step).at_most(last)
        candidates = lattice[here] + cost if is_float32 else float64.add(lattice[here], cost)
        is_better = candidates < best
        cost, best = shifted(where(is_better, candidates, best), unreached)
        length, lengths = shifted(where(is_better, sizes, lengths), none)
        if is_float32:
            excess = where(cost > _FLOAT32_CEILING, cost, zero)
            cost, best = cost - excess, best - excess
        return Step(step < most, [where(is_barrier[here].column(), zero, cost), best, lengths], [length])

    unset = none + sizes.filled(0)
    state = none.astype(lattice.dtype), unreached + unset.astype(lattice.dtype), unset
    return scope.repeat(advance, *state)[-1].reshape(-1)[steps * firsts.size() + lanes]
