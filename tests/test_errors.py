import pickle
import warnings

import pytest

from seq2onnx.errors import (
    InputError,
    OptionError,
    OptionMessage,
    Seq2OnnxWarning,
    notify,
    options_in,
    respell,
)

NAMES = {"num_beams": "--num-beams", "top_k": "--top-k"}


def test_an_error_reads_with_keywords_and_is_respelled_by_name():
    error = OptionError.naming("`num_beams` is {:,}. Set `top_k` or `seed`.", 1000)
    assert str(error) == "num_beams is 1,000. Set top_k or seed."
    assert options_in(error) == ["num_beams", "top_k", "seed"]
    assert respell(error, NAMES) == "--num-beams is 1,000. Set --top-k or seed."


@pytest.mark.parametrize("text", ["num_beams", "`num_beams`", "{0} {", "config.json"])
def test_a_users_text_stays_as_it_is(text):
    error = OptionError.naming("`top_k` cannot be {}.", text)
    assert (options_in(error), respell(error, NAMES)) == (["top_k"], f"--top-k cannot be {text}.")
    plain = OptionError(text)
    assert (options_in(plain), respell(plain, NAMES)) == ([], text)


def test_the_names_survive_wrapping_pickling_and_warning():
    error = InputError.naming("Line {}: {}", 3, OptionError.naming("Raise `num_beams` above {}.", 1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        notify(OptionMessage("{}", error))
    for message in (
        pickle.loads(pickle.dumps(error)),
        pickle.loads(pickle.dumps(str(error))),
        caught[0].message,
    ):
        assert respell(message, NAMES) == "Line 3: Raise --num-beams above 1."


def test_a_warning_reads_as_plain_text_that_any_tool_can_serialize():
    warning = Seq2OnnxWarning(OptionMessage("Raise `max_length`."))
    assert type(str(warning)) is str
    assert options_in(pickle.loads(pickle.dumps(warning))) == ["max_length"]
