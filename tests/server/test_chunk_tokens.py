import openai
import pytest

from tests.support.workloads import sentences

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")

TEXT = ".\n\n".join(sentences(60))


def test_a_long_text_is_summarized_whole_or_as_a_stream(server, generate):
    options = {"chunk_tokens": 64, "max_new_tokens": 4}
    expected = generate(TEXT, **options).text
    assert server.complete(TEXT, options).choices[0].text == expected != generate(TEXT, max_new_tokens=4).text
    assert "".join(chunk.choices[0].text for chunk in server.complete(TEXT, options, stream=True)) == expected


def test_summaries_that_do_not_shrink_are_the_clients_error(server):
    with pytest.raises(openai.BadRequestError, match="chunk_tokens is too small"):
        server.complete(TEXT[:400], {"chunk_tokens": 40, "min_new_tokens": 36, "max_new_tokens": 60})
