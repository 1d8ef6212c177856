"""Targets that share a source are scored in one encoder pass, with the results that they have alone."""

import pytest

from seq2onnx.formats.manifest import Manifest
from seq2onnx.runtime.decoding.scoring import score_targets
from seq2onnx.runtime.engines import open_native, open_portable, open_step
from seq2onnx.runtime.ort.sessions import SessionSettings
from tests.support import tiny
from tests.support.engines import random_engine

A, B, C, D = tiny.random_ids(0, 9, 4, 6, 7)
# The number of targets for each source, and their lengths: rounds, beams (or one round on the native
# engine), and beams in two uneven rounds.
SHAPES = [(2, [5, 1, 70]), (5, [2, 1, 3]), (35, [1, 2])]


def mixed_pairs(count, lengths, vocabulary=60):
    sources = [A, B, C] * count + [D]
    targets = tiny.random_ids(1, *(lengths[index // 2 % len(lengths)] for index in range(len(sources))))
    return sources, [[token % vocabulary for token in target] for target in targets]


@pytest.mark.parametrize(("count", "lengths"), SHAPES)
def test_each_source_is_encoded_once(count, lengths):
    engine = random_engine(capacity=2)
    score_targets(engine, *mixed_pairs(count, lengths, vocabulary=30), 0)
    added = [list(source) for batch in engine.batches for source in batch.added]
    assert sorted(added) == sorted([A, B, C, D])


@pytest.mark.parametrize("opener", [open_native, open_step, open_portable])
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_shared_sources_give_the_scores_of_lone_pairs(family, opener):
    folder = tiny.export(family)
    engine = opener(folder, Manifest.read(folder), "fp32", 1 if opener is open_native else SessionSettings(1))
    for count, lengths in SHAPES:
        sources, targets = mixed_pairs(count, lengths)
        for source, target, row in zip(
            sources, targets, score_targets(engine, sources, targets, 0), strict=True
        ):
            assert row == pytest.approx(score_targets(engine, [source], [target], 0)[0], abs=1e-4)
