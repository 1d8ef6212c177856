import numpy as np
import pytest

from tests.support.single_file import open_loop, run_loop

FEED = {"input_ids": [[5, 6, 7], [8, 9, 1]], "attention_mask": [[1, 1, 1], [1, 1, 0]]}


@pytest.fixture(scope="module")
def checkpoint(tiny):
    return tiny("bart", max_position_embeddings=12)


@pytest.fixture(scope="module")
def session(checkpoint, exported):
    return open_loop(exported(checkpoint, single_file=True, max_length=8) / "model.onnx")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_beams": 0}, "num_beams must be from 1 to 256"),
        ({"num_beams": 10**9}, "num_beams must be from 1 to 256"),
        ({"num_beams": [2, 3]}, "num_beams must hold one number"),
        ({"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ({"decoder_input_ids": [[5] * 7] * 2}, "decoder_input_ids fills the default length"),
        ({"decoder_input_ids": [[5] * 12] * 2, "max_new_tokens": 1}, "exceed 12 tokens"),
        ({"decoder_input_ids": [[5]] * 3}, "one row, or one for each input"),
        ({"decoder_input_ids": [[5]] * 2, "decoder_attention_mask": [[1, 1]] * 2}, "must be shaped like"),
        ({"attention_mask": [[1, 1]] * 2}, "attention_mask must be shaped like input_ids"),
        ({"input_ids": [[]], "attention_mask": [[]]}, "input_ids is empty"),
        ({"input_ids": [[5] * 13], "attention_mask": [[1] * 13]}, "limit of 12 tokens"),
    ],
)
def test_a_bad_input_is_refused_by_name(session, changes, message):
    with pytest.raises(Exception, match=message):
        run_loop(session, **FEED | changes)


def test_one_prefix_serves_every_row(session):
    shared, repeated = (run_loop(session, **FEED, decoder_input_ids=[[5, 6]] * rows)[0] for rows in (1, 2))
    assert shared[:, :3].tolist() == [[2, 5, 6]] * 2
    assert shared.tolist() == repeated.tolist()


def test_required_inputs_are_required_and_empty_means_default(checkpoint, session, exported):
    folder = exported(checkpoint, single_file=True, required_inputs=True, max_length=8)
    strict = open_loop(folder / "model.onnx")
    assert not strict.get_overridable_initializers()
    with pytest.raises(ValueError, match="num_beams"):
        run_loop(strict, **FEED)
    nothing = np.zeros((0, 0))
    empty = {
        "max_new_tokens": [],
        "num_beams": [],
        "decoder_input_ids": nothing,
        "decoder_attention_mask": nothing,
    }
    for given in ({}, {"num_beams": 3, "max_new_tokens": 4}):
        found, expected = run_loop(strict, **FEED | empty | given), run_loop(session, **FEED | given)
        assert [part.tolist() for part in found] == [part.tolist() for part in expected]
