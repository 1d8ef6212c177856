import numpy as np
import pytest

from seq2onnx.convert import reference
from seq2onnx.formats.manifest import Manifest
from seq2onnx.runtime.engines import open_engine
from seq2onnx.runtime.protocol import ENGINES
from seq2onnx.verify.limits import KL_LIMITS
from seq2onnx.verify.measures import Comparison
from seq2onnx.verify.steps import run_uncached
from tests.support import tiny
from tests.support.checkpoints import FAMILIES
from tests.support.specs import spec_of

# Random weights have no redundancy to absorb rounding, so they lose far more than trained ones.
CEILINGS = {"fp16": 1e-4, "int8": KL_LIMITS["int8"][0], "int4": 0.6}


@pytest.mark.filterwarnings("ignore:int4 follows fp32 poorly")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_lower_precision_follows_the_checkpoint(family):
    folder = tiny.export(family, precisions=tuple(CEILINGS))
    # Several texts, because one text's figure on random weights swings threefold with how weights round.
    texts, spec = [tiny.random_ids(seed, 25, 40) for seed in range(8)], spec_of(tiny.checkpoint(family))
    expected = np.concatenate([reference.logits(spec, *text) for text in texts])
    unrelated = Comparison.of(expected, np.roll(expected, 1, axis=0)).kl
    for precision, ceiling in CEILINGS.items():
        for name in ENGINES:
            engine = open_engine(folder, Manifest.read(folder), precision, "cpu", 1, name)
            kl = Comparison.of(expected, np.concatenate([run_uncached(engine, *text) for text in texts])).kl
            assert 0 < kl < min(ceiling, unrelated / 2), precision
