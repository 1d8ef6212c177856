import numpy as np
import pytest

from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.measures import Matches


@pytest.mark.parametrize(("precision", "near_tie"), [("fp32", False), ("int8", True)])
def test_the_first_difference_has_its_margin(precision, near_tie, source):
    scores = np.log(np.array([[0.7, 0.2, 0.1], [0.1, 0.5, 0.4], [0.9, 0.05, 0.05]], np.float32))
    matches = Matches(Tokenizer.load(source), precision)
    matches.add([0, 1, 0], scores)
    matches.add([0, 2, 1], scores)
    (found,) = matches.differences
    assert (found.text, found.position, found.expected_id, found.found_id) == (2, 2, 1, 2)
    assert found.margin == pytest.approx(np.log(0.5 / 0.4), abs=1e-6)
    assert found.near_tie is near_tie
    assert ("a near tie" in str(found)) is near_tie
