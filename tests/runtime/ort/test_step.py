"""The step graph's engine, on ONNX Runtime's CPU provider."""

import numpy as np
import pytest

import seq2onnx
from seq2onnx.errors import FolderError
from seq2onnx.runtime.ort import step
from seq2onnx.runtime.ort.binding import Binding
from seq2onnx.runtime.protocol import ALL_LOGITS, ENGINES, Need
from tests.support import tiny
from tests.support.checkpoints import FAMILIES, make_checkpoint
from tests.support.engines import top_k_of
from tests.support.specs import read_tensors, write_tensors
from tests.support.vocabularies import ENGLISH

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")
SOURCES = tiny.random_ids(0, 1, 5, 12, 30, 7, 9, 3, 18, 4, 11)
PENALIZED = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 2}
SEARCHES = [
    {},
    {"prompt_lookup_num_tokens": 3, "encoder_repetition_penalty": 4.0},
    {"num_beams": 3, "num_return_sequences": 3},
    {"num_beams": 3, "renormalize_logits": True, "logprobs": 2, **PENALIZED},
    {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0, **PENALIZED},
    {"do_sample": True, "seed": 0, "top_k": 5, "num_return_sequences": 2, **PENALIZED},
    {"do_sample": True, "seed": 0, "top_k": 0, "top_p": 0.8},
    {"do_sample": True, "seed": 0, "top_k": 9, "num_beams": 2},
    {"num_beams": 3, "force_words_ids": [[11, 12]]},
]


def load(family="t5", *arguments, **config):
    return seq2onnx.load(tiny.export(family, *arguments, **config), engine="onnxruntime", threads=1)


def assert_native_tokens(folder, searches, inputs=SOURCES):
    models = [seq2onnx.load(folder, engine=engine, threads=1) for engine in ENGINES]
    for options in searches:
        expected, found = (
            [
                each
                for result in model.generate(inputs, max_new_tokens=10, **options)
                for each in result.hypotheses
            ]
            for model in models
        )
        assert [each.token_ids for each in found] == [each.token_ids for each in expected], options
        assert [each.score for each in found] == pytest.approx([each.score for each in expected], abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_search_gives_the_native_engines_tokens(family):
    assert_native_tokens(tiny.export(family), SEARCHES)


def test_a_trimmed_folder_is_steered_to_the_native_engines_tokens(tmp_path):
    (texts := tmp_path / "texts.txt").write_text("\n".join(ENGLISH[:3]), encoding="utf-8")
    folder = seq2onnx.export(tiny.checkpoint("bart"), tmp_path / "out", trim_to=texts, check=False)
    word = ENGLISH[0].split()[1]
    steered = [{"glossary": {word: "a"}}, {"choices": ["a", "the"]}, {"target_prefix": "the"}]
    assert_native_tokens(folder, [*SEARCHES[:4], *steered], ENGLISH[:3])


@pytest.mark.parametrize("named", [None, [[3, 7], [-1, -1], [0, -1], [59, -1]]])
def test_the_summary_agrees_with_whole_rows(named):
    need, engine = Need(5, True, named and np.array(named)), load().runner.engine
    answers = []
    for asked in (ALL_LOGITS, need):
        batch = engine.open(1)
        batch.add(SOURCES[:2])
        answers.append(batch.step(np.array([[0, 9], [0, 20]]), asked))
    for found, expected in zip(answers[1][:4], top_k_of(answers[0].values, need)[:4], strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("options", [SEARCHES[0], SEARCHES[3], SEARCHES[4], {"do_sample": True}])
def test_a_step_is_one_run_that_sends_the_host_little(options, monkeypatch):
    model, runs, steps = load("t5", ("fp16",), vocab_size=2000), [], []
    run, one_step = Binding.run, step.StepBatch.step

    def record(binding, inputs, on_device, on_host=()):
        outputs = run(binding, inputs, on_device, on_host)
        runs.append((inputs, outputs[: len(on_device)], outputs[len(on_device) :]))
        return outputs

    monkeypatch.setattr(Binding, "run", record)
    monkeypatch.setattr(step.StepBatch, "step", lambda *all: steps.append(all) or one_step(*all))
    model.generate(SOURCES, max_new_tokens=10, **options)
    assert len(runs) == 2 + len(steps)
    for inputs, caches, sent in runs[2:]:
        assert sum(each.numpy().nbytes for each in sent) < 1000 * len(inputs["scored"])
        assert {cache.data_type() for cache in caches} == {"tensor(float16)"}
        assert inputs["cross.0"].shape()[0] <= len(SOURCES)


def test_finished_sources_leave_the_cache_in_the_next_step():
    batch, held = load().runner.engine.open(2), []
    batch.add([[5, 6]] * 16)
    for sources in (16, 15, 3):
        batch.keep(np.arange(sources))
        batch.step(np.zeros((2 * sources, 1), np.int64), Need(1))
        held.append({cache.shape()[0] for cache in batch._cache.values()})
    assert held == [{16}, {15}, {3}]


def test_a_gpu_batch_grows_with_memory_and_shrinks_with_length():
    engine, sizes = load().runner.engine, []
    for engine.gpu_budget in (1, 1 << 24, 1 << 25, 1 << 34):
        sizes.append(engine.open(4).room([100] * 256))
    assert sizes[0] == 1 < sizes[1] < sizes[2] < sizes[3] == 128
    assert engine.open(4).room([10_000] * 256) < 10


def test_ids_from_a_faulty_device_stay_inside_the_vocabulary(monkeypatch):
    engine, run = load().runner.engine, step.StepBatch._run
    monkeypatch.setattr(
        step.StepBatch, "_run", lambda *all: run(*all) | {"best_tokens": np.array([[-7, 1 << 40]])}
    )
    batch = engine.open(1)
    batch.add(SOURCES[:1])
    ids = batch.step(np.array([[0]]), Need(2)).ids
    assert 0 <= ids.min() <= ids.max() < engine.limits.target_vocabulary


def test_a_nan_outside_the_best_logits_is_reported(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "checkpoint", "t5v1_1")
    tensors = read_tensors(checkpoint)
    tensors["lm_head.weight"][40] = np.nan
    write_tensors(checkpoint, tensors)
    model = seq2onnx.load(seq2onnx.export(checkpoint, tmp_path / "out", check=False), engine="onnxruntime")
    with pytest.raises(FolderError, match="NaN"):
        model.generate(SOURCES[1])
