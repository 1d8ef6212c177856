"""Every operation of a batch, on both engines, against the NumPy forward pass."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seq2onnx
from seq2onnx.convert import reference
from seq2onnx.formats.manifest import Manifest
from seq2onnx.runtime.engines import open_engine
from seq2onnx.runtime.protocol import ENGINES, Need
from seq2onnx.verify.steps import run_cached, run_uncached
from tests.support import tiny
from tests.support.checkpoints import FAMILIES
from tests.support.specs import spec_of

both_engines = pytest.mark.parametrize("engine", ENGINES)


def engine_for(engine, family, precision="fp32", **config):
    folder = tiny.export(family, **config)
    return open_engine(folder, Manifest.read(folder), precision, "cpu", 1, engine)


class Mirror:
    """A batch, and beside it what each row has been fed."""

    def __init__(self, engine, family, width, **config):
        self.batch = engine_for(engine, family, **config).open(width)
        self.spec, self.width = spec_of(tiny.checkpoint(family, **config)), width
        self.rows, self.random = [], np.random.default_rng(0)

    def add(self, *lengths):
        sources = [self.random.integers(5, 60, length).tolist() for length in lengths]
        self.batch.add(sources)
        self.rows += [(source, []) for source in sources for _ in range(self.width)]

    def step(self, count=1):
        tokens = self.random.integers(5, 60, (len(self.rows), count))
        logits, logsumexp, *_ = self.batch.step(tokens, Need(logsumexp=True))
        self.rows = [(s, fed + new) for (s, fed), new in zip(self.rows, tokens.tolist(), strict=True)]
        expected = np.concatenate([reference.logits(self.spec, *row)[-count:] for row in self.rows])
        np.testing.assert_allclose(logits - logsumexp[:, None], reference.log_softmax(expected), atol=3e-4)

    def fork(self, row, parent):
        self.batch.reorder(np.array([parent if at == row else at for at in range(len(self.rows))]))
        self.rows[row] = self.rows[parent]

    def keep(self, *sources):
        self.batch.keep(np.array(sources, np.int64))
        self.rows = [self.rows[source * self.width + i] for source in sources for i in range(self.width)]

    def rewind(self, count):
        self.batch.rewind(count)
        self.rows = [(source, fed[:-count]) for source, fed in self.rows]


@both_engines
@pytest.mark.parametrize("family", FAMILIES)
def test_padded_batches_of_every_family(engine, family):
    mirror = Mirror(engine, family, 1)
    mirror.add(1, 2, 3, 4, 5, 6, 16, 17, 43)
    for count in (1, 15, 1):
        mirror.step(count)


@both_engines
def test_a_source_of_many_tokens_but_no_whole_global_block(engine):
    mirror = Mirror(engine, "longt5_tglobal", 1, local_radius=127, global_block_size=64)
    mirror.add(5, 13, 63, 64)
    mirror.step()


@both_engines
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_forking_dropping_and_reordering(engine, family):
    mirror = Mirror(engine, family, 3)
    mirror.add(4, 20, 9)
    for row, parent in [(1, 0), (5, 3), (1, 0), (6, 8)]:
        mirror.step()
        mirror.fork(row, parent)
    for order in [(2, 0, 1), (2, 1), (1,)]:
        mirror.keep(*order)
        mirror.step()
    mirror.keep()
    mirror.add(5)
    mirror.step()


@both_engines
def test_rewinding_and_growing_past_the_first_capacity(engine):
    mirror = Mirror(engine, "t5", 1)
    mirror.add(7)
    mirror.step(62)
    mirror.rewind(3)
    for count in (1, 4, 1, 140, 1):
        mirror.step(count)


@settings(max_examples=15)
@given(st.sampled_from(["umt5", "marian"]), st.integers(1, 2), st.lists(st.integers(0, 40), max_size=10))
def test_sources_join_and_leave_a_running_batch(family, width, events):
    mirror = Mirror("native", family, width)
    for event in [9, *events]:
        count = len(mirror.rows) // width
        if event % 3 == 0 and count > 1:
            mirror.keep(*(source for source in reversed(range(count)) if source != event % count))
        else:
            mirror.add(event + 1)
        mirror.step()


@pytest.mark.parametrize("family", ["t5", "mt5", "bart"])
def test_int8_gives_the_same_bits_alone_and_in_a_batch(family):
    engine = engine_for("native", family, "int8")
    sources, fed = tiny.random_ids(0, 3, 21, 40, 150), tiny.random_ids(1, 6, 6, 6, 6)
    for source, tokens, together in zip(sources, fed, run_cached(engine, sources, fed), strict=True):
        np.testing.assert_array_equal(run_cached(engine, [source], [tokens])[0], together)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_screening_gives_the_full_heads_best_logits(family, precision):
    engine = engine_for("native", family, precision, vocab_size=9001)
    assert engine.programs.screened
    (source,), (fed,) = tiny.random_ids(0, 9), tiny.random_ids(1, 20)
    batch = engine.open(1)
    batch.add([source])
    for token, full in zip(fed, run_cached(engine, [source], [fed])[0], strict=True):
        screened, best = batch.step(np.array([[token]]), Need(4)), np.argsort(-full)[:4]
        np.testing.assert_array_equal(screened.ids[0], best)
        np.testing.assert_array_equal(screened.values[0], full[best])


@pytest.mark.filterwarnings("ignore:.*token ids that the tokenizer lacks")
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_fp32_beams_screen_the_head_and_keep_their_tokens_and_scores(family):
    model = seq2onnx.load(tiny.export(family, vocab_size=9001))
    options = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 12, "no_repeat_ngram_size": 2}

    def hypotheses():
        results = model.generate(tiny.random_ids(0, 9, 3, 17), **options)
        found = [each for result in results for each in result.hypotheses]
        return [each.token_ids for each in found], [each.score for each in found]

    tokens, scores = hypotheses()
    model.runner.engine.programs.screened_with_logsumexp = None
    expected_tokens, expected_scores = hypotheses()
    assert tokens == expected_tokens
    assert scores == pytest.approx(expected_scores, abs=1e-4)
    assert scores != expected_scores, "the first search did not screen"


def test_a_source_may_fill_a_position_table_of_any_length():
    config = {"max_position_embeddings": 21}
    engine = engine_for("native", "bart", precisions=("fp32",), **config)
    source, fed = tiny.random_ids(0, 21, 21)
    expected = reference.logits(spec_of(tiny.checkpoint("bart", **config)), source, fed)
    np.testing.assert_allclose(run_uncached(engine, source, fed), expected, atol=3e-4)


@both_engines
def test_room_is_bounded_but_never_refuses_an_empty_batch(engine):
    batch = engine_for(engine, "t5").open(4)
    assert batch.room([100_000, 5]) == 1
    assert 1 < batch.room([30] * 1000) < 100
