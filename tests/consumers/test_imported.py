"""The export of a CTranslate2 model gives the same output in Optimum and transformers.js as in seq2onnx."""

import pytest
from transformers import AutoTokenizer

import seq2onnx
from tests.consumers.optimum_models import load_in_optimum
from tests.support import ctranslate2_models as models
from tests.support import tiny
from tests.support.vocabularies import ENGLISH

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")


@pytest.fixture(scope="module", params=["argos", "opus-mt", "t5", "spaces", "two vocabularies"])
def case(request, tmp_path_factory):
    """An export, its texts, and seq2onnx's greedy results for them."""
    kind, folder = request.param, tmp_path_factory.mktemp("imported") / "source"
    texts, tokenizer = ENGLISH[:3], None
    if kind == "argos":
        models.argos_package(folder, target_prefix="__de__")
    elif kind == "opus-mt":
        models.opus_mt_folder(folder)
    elif kind == "t5":
        models.convert(tokenizer := tiny.checkpoint("t5"), folder)
    else:
        texts, target = models.SPACED, models.LETTERS if kind == "spaces" else models.CAPITALS
        models.save(models.opennmt_spec(models.LETTERS, target), folder)
    export = seq2onnx.export(folder, folder.with_name("export"), tokenizer=tokenizer, check=False)
    return kind, export, texts, seq2onnx.load(export).generate(texts, max_new_tokens=10, num_beams=1)


def assert_same_output(case, rows, texts):
    kind, export, _, results = case
    assert [row[1 : 1 + len(r.token_ids)] for row, r in zip(rows, results, strict=True)] == [
        result.token_ids for result in results
    ]
    if kind == "two vocabularies":  # whose text the docs say to decode by hand
        assert "## Optimum" not in (export / "README.md").read_text(encoding="utf-8")
    else:
        assert texts == [result.text for result in results]


def test_optimum(case):
    _, export, texts, _ = case
    tokenizer = AutoTokenizer.from_pretrained(export)
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    rows = load_in_optimum(export).generate(**inputs, max_new_tokens=10, num_beams=1).tolist()
    assert_same_output(case, rows, tokenizer.batch_decode(rows, skip_special_tokens=True))


@pytest.mark.parametrize("js", ["node-v4", "node-v3"], indirect=True)
def test_transformers_js(js, case):
    _, export, texts, _ = case
    outputs = js.generate(export, [[text] for text in texts], max_new_tokens=10)
    assert_same_output(case, [each["ids"][0] for each in outputs], [each["texts"][0] for each in outputs])
