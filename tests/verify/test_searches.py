"""Faults that only a search meets, planted in each engine in turn, whatever the engines are."""

from dataclasses import replace

import numpy as np
import pytest

import seq2onnx
from seq2onnx.errors import CheckError
from seq2onnx.formats.manifest import Manifest
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.protocol import ALL_LOGITS
from seq2onnx.verify import self_check, subjects
from seq2onnx.verify.run import verify
from tests.support import tiny
from tests.support.checkpoints import load_reference

our_graphs = subjects.our_graphs


class Proxy:
    def __init__(self, inner, **replaced):
        vars(self).update(replaced, inner=inner)

    def __getattr__(self, name):
        return getattr(self.inner, name)


def after_step(change):
    def fault(batch):
        def step(tokens, need):
            return change(batch.step(tokens, need), need)

        return {"step": step}

    return fault


def lost_forks(batch):
    return {"reorder": lambda *_: None}


def lost_rewinds(batch):
    return {"rewind": lambda count: None}


@after_step
def wrong_logsumexp(scores, need):
    return scores if scores.logsumexp is None else scores._replace(logsumexp=scores.logsumexp + 1)


@after_step
def screening_that_misses_the_best(scores, need):
    if scores.ids is not None and scores.logsumexp is None:
        scores.ids[:, -1] = (scores.ids[:, -1] + 1) % 60
    elif need.top_k and scores.logsumexp is None:
        scores.values[np.arange(len(scores.values)), scores.values.argmax(1)] = -99
    return scores


def plant(monkeypatch, fault, index):
    def with_fault(*arguments):
        graphs = our_graphs(*arguments)
        sound = graphs[index].open

        def open_engine():
            engine = sound()

            def open_batch(*sizes):
                batch = engine.open(*sizes)
                return Proxy(batch, **fault(batch))

            return Proxy(engine, open=open_batch)

        graphs[index] = replace(graphs[index], open=open_engine)
        return graphs

    monkeypatch.setattr(subjects, "our_graphs", with_fault)
    monkeypatch.setattr(self_check, "our_graphs", with_fault)


FAULTS = {
    lost_forks: {"beams", "forked against parent"},
    lost_rewinds: {"prompt lookup"},
    wrong_logsumexp: {"batched greedy", "beams", "sampling", "scoring"},
    screening_that_misses_the_best: {"greedy"},
}


NAMES = ["forks", "rewinds", "logsumexp", "screening"]


@pytest.mark.parametrize("fault", FAULTS, ids=NAMES)
def test_a_fault_that_only_a_search_meets_fails_verify_even_in_int8(fault, monkeypatch):
    folder = tiny.export("t5", ("int8",))
    name = our_graphs(folder, Manifest.read(folder), "int8", SessionSettings(1))[-1].name
    plant(monkeypatch, fault, -1)
    failed = [each for each in verify(folder, threads=1, new_tokens=2).findings if not each.passed]
    assert {each.subject for each in failed} == {name}
    assert {each.check.removesuffix(" against replay") for each in failed} >= FAULTS[fault]


@pytest.mark.parametrize(("fault", "index"), list(zip(FAULTS, [-1, 1, 1, -1], strict=True)), ids=NAMES)
def test_a_fault_that_only_a_search_meets_fails_the_self_check(fault, index, tmp_path, monkeypatch):
    plant(monkeypatch, fault, index)
    with pytest.raises(CheckError, match=r"against replay|when a beam forks"):
        seq2onnx.export(tiny.checkpoint("t5"), tmp_path / "out", "int8" if fault is lost_forks else "fp32")


def test_the_self_check_compares_the_step_graph_with_the_checkpoint(tmp_path, monkeypatch):
    plant(monkeypatch, after_step(lambda scores, _: scores._replace(values=scores.values * 1.1)), 1)
    with pytest.raises(CheckError, match="step graphs differ from the checkpoint"):
        seq2onnx.export(tiny.checkpoint("t5"), tmp_path / "out")


@pytest.mark.parametrize("index", [0, -1])
def test_an_export_records_its_worse_engine(index, tmp_path, monkeypatch):
    @after_step
    def sharper(scores, need):
        return scores._replace(values=scores.values * 1.1) if need is ALL_LOGITS else scores

    sound = Manifest.read(tiny.export("t5", ("int8",))).checks["int8"]["kl"]
    plant(monkeypatch, sharper, index)
    monkeypatch.setattr(self_check, "check_searches", lambda *_: [])
    folder = seq2onnx.export(tiny.checkpoint("t5"), tmp_path / "out", "int8")
    assert Manifest.read(folder).checks["int8"]["kl"] > 2 * sound


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_int8_beams_on_the_default_engine_have_transformers_scores(family):
    import torch

    model, reference = seq2onnx.load(tiny.export(family, ("int8",))), load_reference(tiny.checkpoint(family))
    sources = tiny.random_ids(0, *[5, 17, 9, 30] * 2)
    lengths = {"min_new_tokens": 10, "max_new_tokens": 10, "forced_eos_token_id": None}
    results = model.generate(sources, num_beams=4, num_return_sequences=4, **lengths)
    errors, shortfalls = [], []
    for source, result in zip(sources, results, strict=True):
        ids = torch.tensor([source])
        assert len({tuple(each.token_ids) for each in result.hypotheses}) == 4
        for each in result.hypotheses:
            with torch.no_grad():
                loss = reference(input_ids=ids, labels=torch.tensor([each.token_ids])).loss
            errors.append(each.score + float(loss))
            (forced,) = model.score(source, each.token_ids)
            assert each.score == pytest.approx(forced.score / len(each.token_ids), abs=1e-4)
        best = reference.generate(
            ids, num_beams=4, output_scores=True, return_dict_in_generate=True, **lengths
        )
        shortfalls.append(float(best.sequences_scores[0]) - result.score)
    assert np.mean(np.abs(errors)) < 0.03
    assert abs(np.mean(shortfalls)) < 0.05
