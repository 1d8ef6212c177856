"""`load`, `generate`, `doctor` and `verify` on model.onnx and text_model.onnx."""

import asyncio
import json
import pickle
import shutil
import threading
from pathlib import Path

import onnx
import pytest
from typer.testing import CliRunner

import seq2onnx
from seq2onnx.cli.app import app
from seq2onnx.doctor.api import diagnose
from seq2onnx.errors import InputError, OptionError, TokenizerError
from seq2onnx.runtime import calls
from seq2onnx.verify.run import verify
from tests.support import tiny
from tests.support.checkpoints import make_checkpoint
from tests.support.tokenizer_folders import patch_json
from tests.support.vocabularies import ENGLISH

FILES = ["model.onnx", "text_model.onnx"]
TEXTS = [*ENGLISH[:3], " "]


@pytest.fixture
def folder(exported):
    options = {"single_file": True, "with_tokenizer": True, "required_inputs": True, "max_new_tokens": 8}
    return exported(tiny.checkpoint("bart"), **options)


@pytest.fixture
def moved(folder, tmp_path):
    return lambda name: Path(shutil.copy(folder / name, tmp_path / "renamed.onnx"))


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_folders_results(folder, name, beams):
    options = {"num_beams": beams, "max_new_tokens": 6, "prefix": "So: ", "output_scores": True}
    ours, expected = (seq2onnx.load(path).generate(TEXTS, **options) for path in (folder / name, folder))
    for result, other in zip(ours, expected, strict=True):
        assert (result.text, result.token_ids, result.finish_reason) == (
            other.text,
            other.token_ids,
            other.finish_reason,
        )
        assert result.score == (other.score and pytest.approx(other.score, rel=1e-3))


def test_the_command_needs_nothing_but_the_text_model(folder, moved):
    done = CliRunner().invoke(app, ["generate", str(moved("text_model.onnx")), "Hello", "--json"])
    expected = seq2onnx.load(folder).generate("Hello", max_new_tokens=8)
    assert json.loads(done.stdout)["text"] == expected.text


def test_a_logits_processor_is_sent_to_the_folder(folder):
    with pytest.raises(OptionError, match="for an exported folder"):
        seq2onnx.load(folder / "model.onnx").generate("Hello", logits_processor=[print])


def test_it_can_be_pickled_like_any_model(folder):
    model = seq2onnx.load(folder / "text_model.onnx")
    assert model.engine == "onnxruntime"
    assert pickle.loads(pickle.dumps(model)).generate("Hello") == model.generate("Hello")


def test_model_onnx_needs_a_tokenizer(folder, moved):
    with pytest.raises(TokenizerError, match=r"has no tokenizer beside it.*--tokenizer"):
        seq2onnx.load(moved("model.onnx"))
    models = seq2onnx.load(moved("model.onnx"), tokenizer=tiny.checkpoint("bart")), seq2onnx.load(folder)
    assert len({model.generate("Hello", max_new_tokens=4).text for model in models}) == 1


def test_a_file_from_before_the_record_opens_in_its_folder(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    model = onnx.load(copy / "model.onnx")
    model.ClearField("metadata_props")
    onnx.save(model, copy / "model.onnx")
    assert (
        len(
            {
                seq2onnx.load(path).generate("Hello", max_new_tokens=4).text
                for path in (copy / "model.onnx", copy)
            }
        )
        == 1
    )


@pytest.mark.parametrize("name", FILES)
def test_a_file_takes_async_and_lazy_calls(folder, name, monkeypatch):
    monkeypatch.setattr(calls, "WINDOW_INPUTS", 3)
    model, found = seq2onnx.load(folder / name), []
    expected = model.generate(TEXTS, max_new_tokens=4)
    assert asyncio.run(model.agenerate(TEXTS, max_new_tokens=4)) == expected
    assert asyncio.run(model.agenerate(TEXTS[0], max_new_tokens=4)) == expected[0]
    with pytest.raises(InputError, match=r"^At index 4: (?!At index).*300 tokens"):
        found.extend(model.generate_iter([*TEXTS, "~" * 400, *TEXTS], max_new_tokens=4))
    assert found == expected


def test_cancelling_stops_a_file_after_its_batch(folder, monkeypatch):
    model, started, cancelled = seq2onnx.load(folder / "model.onnx"), threading.Event(), threading.Event()
    answers, sizes = model.single_file.answers, []

    def held(texts, settings):
        sizes.append(len(texts))
        started.set()
        assert cancelled.wait(60)
        return answers(texts, settings)

    async def cancel():
        call = asyncio.create_task(model.agenerate(["Hello"] * 40))
        await asyncio.to_thread(started.wait, 60)
        call.cancel()
        await asyncio.wait([call])
        cancelled.set()

    monkeypatch.setattr(model.single_file, "answers", held)
    asyncio.run(cancel())  # which waits for the call's thread
    assert sizes == [16]


def test_what_a_file_cannot_do_is_refused(folder):
    model = seq2onnx.load(folder / "text_model.onnx")
    with pytest.raises(OptionError, match="cannot change repetition_penalty"):
        model.generate("Hello", repetition_penalty=2)
    with pytest.raises(
        OptionError, match="To stream, score, serve or run a file job, name the exported folder"
    ):
        model.stream("Hello")
    with pytest.raises(InputError, match=r"At index 1: .*a text exceeds the limit of 300 tokens"):
        model.generate(["Hello", "~" * 400])
    with pytest.raises(InputError, match="takes only text"):
        model.generate([5, 6])
    with pytest.raises(OptionError, match="is fp32, not int8"):
        seq2onnx.load(folder / "text_model.onnx", "int8")


@pytest.mark.parametrize("name", FILES)
def test_doctor(folder, name):
    report = diagnose(folder / name)
    assert not report.problems
    assert report.sample.output == seq2onnx.load(folder).generate(report.sample.input, max_new_tokens=20).text


def test_doctor_and_verify_cover_the_text_model_of_a_folder(folder):
    report = diagnose(folder, generate=False)
    assert not report.problems
    assert ("text_model.onnx", "whole decoding loop") in [file[:2] for file in report.files]
    checks = {
        each.check: each.passed
        for each in verify(folder, new_tokens=4).findings
        if "text_model" in each.subject
    }
    assert checks == dict.fromkeys(
        ["tokenizer", "detokenizer", "output text", "search against step graphs"], True
    )


def test_doctor_finds_a_file_that_does_not_load(moved):
    model = onnx.load(path := moved("text_model.onnx"))
    del model.graph.node[3]
    onnx.save(model, path)
    (problem,) = diagnose(path).problems
    assert problem.mend.endswith("--with-tokenizer")


@pytest.mark.parametrize("name", FILES)
def test_verify_tells_the_source_from_another_checkpoint(moved, name, tmp_path):
    report = verify(moved(name), tiny.checkpoint("bart"))
    assert report.passed
    assert ("tokenizer" in [each.check for each in report.findings]) == (name == "text_model.onnx")
    other = verify(moved(name), make_checkpoint(tmp_path / "other", "bart", seed=1))
    assert [each.check for each in other.findings if not each.passed] == ["outputs against the source"]


def test_verify_finds_a_tokenizer_that_has_changed_since(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert [each.check for each in verify(copy / "text_model.onnx").findings if each.passed] == [
        "hashes",
        "tokenizer",
        "detokenizer",
        "padding",
    ]
    patch_json(copy / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert [each.check for each in verify(copy / "text_model.onnx").findings if not each.passed] == [
        "tokenizer"
    ]


@pytest.mark.parametrize("name", FILES)
def test_a_bad_line_on_standard_input_keeps_its_place(folder, name):
    good = [result.text for result in seq2onnx.load(folder).generate(ENGLISH[:2])]
    lines = [ENGLISH[0], "word " * 5000, ENGLISH[1]]
    run = CliRunner().invoke(app, ["generate", str(folder / name), "--json"], input="\n".join(lines))
    assert run.exit_code != 0
    assert [json.loads(line)["text"] for line in run.stdout.splitlines()] == [good[0], None, good[1]]
