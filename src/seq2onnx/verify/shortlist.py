"""Measures how often a shortlist misses the token that the whole head would choose."""

from __future__ import annotations

import numpy as np

from seq2onnx.errors import notify
from seq2onnx.runtime.protocol import Engine, Ids, Need
from seq2onnx.verify.limits import MISS_RATE_LIMIT
from seq2onnx.verify.subjects import StepGraphs

_MOST_TEXTS = 100


def check_shortlist(
    graphs: StepGraphs, sources: list[list[int]], decoder_ids: list[list[int]], unscored: int
) -> dict[str, float]:
    """Return the self-check's figure for a shortlist, with a warning if it is high."""
    engine, subject = graphs.open(), f"The {graphs.precision} shortlist"
    if not engine.limits.has_shortlist:
        notify(f"{subject} is not checked, because the native engine cannot run on this machine.")
        return {}
    rate = _miss_rate(engine, sources, decoder_ids, unscored)
    if rate > MISS_RATE_LIMIT:
        notify(
            f"{subject} misses {rate:.1%} of the best tokens. Give --calibration more lines with outputs "
            "in the language that you need, or leave out --shortlist."
        )
    return {"shortlist_miss_rate": round(rate, 4)}


def _miss_rate(
    engine: Engine, sources: list[list[int]], decoder_ids: list[list[int]], unscored: int
) -> float:
    """Return the share of positions that are missed, leaving out each text's first `unscored`."""
    step = -(-len(sources) // _MOST_TEXTS)
    misses: list[bool] = []
    for source, ids in zip(sources[::step], decoder_ids[::step], strict=True):
        whole, shortlisted = (_best_tokens(engine, source, ids, each) for each in (False, True))
        misses += (whole != shortlisted)[unscored:].tolist()
    return sum(misses) / max(1, len(misses))


def _best_tokens(engine: Engine, source: list[int], decoder_ids: list[int], shortlist: bool) -> Ids:
    batch = engine.open(1)
    batch.add([source])
    logits = batch.step(np.array([decoder_ids], np.int64), Need(1, shortlist=shortlist))
    assert logits.ids is not None
    return logits.ids[:, 0]
