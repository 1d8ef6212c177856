"""text_model.onnx in onnxruntime-node, and in both of onnxruntime-web's builds."""

import pytest

from seq2onnx.runtime.ort.single_file import from_bytes, run, text_feed
from tests.consumers.oracle import GERMAN, PROMPTS, T5, oracle_for
from tests.support.single_file import open_loop
from tests.support.text_graphs import arbitrary_texts


@pytest.mark.parametrize("js", ["node-ort", "chromium-ort"], indirect=True)
def test_t5_small_gives_transformers_text_with_four_beams(js, folder_of):
    (result,) = js.run_text(folder_of(T5), [PROMPTS], num_beams=4, max_new_tokens=40)
    assert result["texts"] == oracle_for(T5).texts(PROMPTS, num_beams=4, max_new_tokens=40)
    assert result["texts"][0] == GERMAN


@pytest.mark.parametrize("family", ["madlad", "byt5", "bart", "marian", "m2m100"])
@pytest.mark.parametrize("js", ["node-ort", "chromium-ort", "chromium-ortwebgpu"], indirect=True)
def test_every_kind_of_tokenizer_works_as_in_python(js, family, folder_of):
    folder = folder_of(family, "fp32", with_tokenizer=True, required_inputs=True)
    texts = [f"<2de> {text}" * (family == "madlad") or text for text in arbitrary_texts(60)]
    batches, session = [texts, [""]], open_loop(folder / "text_model.onnx")
    outputs = [run(session, text_feed(batch), 4, 1) for batch in batches]
    expected = [
        {"sources": each["input_ids"].tolist(), "texts": from_bytes(each["output"])} for each in outputs
    ]
    assert js.run_text(folder, batches, num_beams=1, max_new_tokens=4) == expected
