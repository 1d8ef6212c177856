import pytest

from seq2onnx.results import Hypothesis
from seq2onnx.server.logprobs import token_logprobs
from seq2onnx.tokenizer import Tokenizer
from tests.support.checkpoints import make_checkpoint


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_the_tokens_texts_join_to_the_outputs(family, tmp_path):
    """BART spells rare characters in several tokens, and T5 has a token that is only a space."""
    tokenizer = Tokenizer.load(make_checkpoint(tmp_path, family))
    (ids,) = tokenizer.encode_targets(["the häuser , qx we see 日本 ☃ a tree ."])
    text = tokenizer.decode(ids)
    tops = [[(token, -1.0)] for token in ids]
    output = Hypothesis(text, ids, None, "stop", token_logprobs=[-1.0] * len(ids), top_logprobs=tops)
    tokens = token_logprobs(tokenizer, output, None)
    plain = [token for token in tokens if not token.text.startswith("<")]
    assert "".join(token.text for token in plain) == text
    assert all(text.startswith(token.text, token.offset) for token in plain)
    assert [token.top for token in tokens] == [[(token.text, -1.0)] for token in tokens]
    assert tokens[-1].text == "</s>"
