"""Engines for testing decoding on its own. They keep no cache, and they check the protocol's rules."""

import zlib

import numpy as np

from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.decoding.beams import common_prefix_length
from seq2onnx.runtime.decoding.pool import Pool
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.protocol import Limits, Logits


class ScriptedEngine:
    """`script(source, fed)` gives the logits that follow the tokens fed to a row."""

    name = "scripted"

    def __init__(self, script, limits, capacity=3, workers=1, continuous=True):
        self.script, self.limits = script, limits
        self.capacity, self.worker_count, self.continuous = capacity, workers, continuous
        self.batches = []

    def workers(self, lengths, width):
        return self.worker_count

    def open(self, width):
        self.batches.append(batch := ScriptedBatch(self, width))
        return batch


class ScriptedBatch:
    def __init__(self, engine, width):
        self.engine, self.width = engine, width
        self.sources, self.rows = [], []
        self.steps, self.forks, self.added = [], [], []

    def room(self, lengths):
        if self.sources and not self.engine.continuous:
            return 0
        return min(len(lengths), self.engine.capacity - len(self.sources))

    def add(self, sources):
        assert 0 < len(sources) <= self.room(sources)
        self.sources += [tuple(source) for source in sources]
        self.added += [tuple(source) for source in sources]
        self.rows += [[] for _ in range(len(sources) * self.width)]

    def step(self, tokens, need):
        assert tokens.dtype == np.int64 and len(tokens) == len(self.rows)
        assert tokens.shape[1] == 1 or self.width == 1
        self.steps.append((tokens.shape, need))
        rows = []
        for index, (fed, new) in enumerate(zip(self.rows, tokens.tolist(), strict=True)):
            for token in new:
                fed.append(token)
                assert len(fed) <= (self.engine.limits.target_length or len(fed))
                rows.append(self.engine.script(self.sources[index // self.width], tuple(fed)))
        logits = np.array(rows, np.float32)
        # As the native engine does, which gives no more than it is asked for.
        is_short = 0 < need.top_k < logits.shape[1] - (0 if need.named is None else need.named.shape[1])
        return top_k_of(logits, need) if is_short else Logits(logits, logsumexp(logits, need))

    def reorder(self, parents):
        for row, parent in enumerate(parents):
            assert row // self.width == parent // self.width
            if self.rows[row] != self.rows[parent]:
                self.forks.append((row, parent, common_prefix_length(self.rows[row], self.rows[parent])))
        self.rows = [list(self.rows[parent]) for parent in parents]

    def keep(self, sources):
        self.rows = [
            self.rows[source * self.width + beam] for source in sources for beam in range(self.width)
        ]
        self.sources = [self.sources[source] for source in sources]

    def rewind(self, count):
        assert count > 0
        self.rows = [fed[:-count] for fed in self.rows]


def top_k_of(logits, need):
    named = np.zeros((len(logits), 0), np.int64) if need.named is None else need.named
    others = logits.copy()
    for row, tokens in enumerate(named):
        assert (np.diff(tokens[tokens >= 0]) > 0).all()
        others[row, tokens[tokens >= 0]] = -np.inf
    ids = np.hstack([named, np.argsort(-others, axis=1, kind="stable")[:, : need.top_k]])
    chosen = np.where(ids < 0, np.float32(-np.inf), np.take_along_axis(logits, ids, axis=1))
    return Logits(chosen, logsumexp(logits, need), ids, logsumexp(others, need))


def logsumexp(logits, need):
    return (
        np.logaddexp.reduce(logits.astype(np.float64), axis=1).astype(np.float32) if need.logsumexp else None
    )


def random_engine(vocabulary=30, target_length=None, **keywords):
    """Logits that depend on the source and on every token fed. Token 1, the end, grows likelier."""

    def script(source, fed):
        logits = np.random.default_rng(zlib.crc32(repr((source, fed)).encode())).normal(0, 2, vocabulary)
        logits[1] += 0.4 * len(fed)
        return logits

    return ScriptedEngine(script, Limits(vocabulary, vocabulary, None, target_length), **keywords)


def transformers_engine(model, **keywords):
    """Runs a Transformers model on each row's whole history."""
    import functools

    import torch

    @functools.cache
    def encode(source):
        return model.get_encoder()(torch.tensor([source]))

    @functools.cache
    @torch.inference_mode()
    def script(source, fed):
        output = model(encoder_outputs=encode(source), decoder_input_ids=torch.tensor([fed]), use_cache=False)
        return output.logits[0, -1].numpy()

    return ScriptedEngine(script, Limits(model.config.vocab_size, model.config.vocab_size), **keywords)


def make_request(engine, source, prefix_ids=(), **options):
    options = GenerationOptions(**{"decoder_start_token_id": 0, "eos_token_id": 1} | options)
    return Request(list(source), DecodingSettings(options, engine.limits, prefix_ids))


def run_requests(engine, requests, on_finish):
    pool = Pool(engine, requests[0].settings.beam_size, lambda _, left: list(map(on_finish, left)))
    for _ in pool.run(requests):
        pass


def decode(engine, sources, prefix_ids=(), **options):
    """Each source's outputs."""
    requests = [make_request(engine, source, prefix_ids, **options) for source in sources]
    run_requests(engine, requests, lambda request: None)
    return [request.outputs for request in requests]
