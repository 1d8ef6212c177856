import numpy as np
import pytest

from seq2onnx.runtime.decoding.candidates import best_candidates


@pytest.mark.parametrize("vocabulary", [3, 700, 1024, 1025, 2500, 4096, 32_100])
@pytest.mark.parametrize("clustered", [False, True])
def test_candidates_are_those_of_a_full_sort(vocabulary, clustered):
    rng = np.random.default_rng(vocabulary)
    sources, width, count = 5, 3, 6
    logits = rng.normal(size=(sources * width, vocabulary)).astype(np.float32)
    if clustered:  # where the last two blocks overlap
        logits[:, -1100:] += 10
    logits[rng.random(logits.shape) < 0.2] = -np.inf
    logsumexp = rng.normal(size=sources * width).astype(np.float32)
    beam_scores = rng.normal(size=(sources, width)).astype(np.float32)
    beam_scores[0, 1:] = -np.inf
    totals = (logits - logsumexp[:, None] + beam_scores.reshape(-1, 1)).reshape(sources, -1)

    found = best_candidates(logits - logsumexp[:, None], None, beam_scores, count)
    for source, row in enumerate(totals):
        expected = [
            (row[at], *divmod(at, vocabulary)) for at in np.argsort(-row)[:count] if row[at] > -np.inf
        ]
        assert found.of(source, count) == expected
