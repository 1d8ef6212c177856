import json
import re
import select
import subprocess
from dataclasses import asdict

import pytest

import seq2onnx
from tests.support.processes import started, wait_until

TEXTS = ["the small häuser", "", "is red"]


@pytest.mark.external
def test_t5_small_translates(cli, exported):
    done = cli("generate", exported("google-t5/t5-small"), "translate English to German: How old are you?")
    assert done == (0, "Wie alt sind Sie?\n", "")


def without_optional_fields(fields):
    return {name: value for name, value in fields if "logprobs" not in name and name != "alignments"}


def test_json_holds_what_python_returns(cli, checkpoint):
    flags = ["--prefix", "say: ", "--num-beams", 3, "--num-return-sequences", 2, "--max-new-tokens", 6]
    done = cli("generate", checkpoint, *TEXTS, "--json", *flags)
    options = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 6}
    expected = seq2onnx.load(checkpoint).generate([text and f"say: {text}" for text in TEXTS], **options)
    assert [json.loads(line) for line in done.out.splitlines()] == [
        asdict(result, dict_factory=without_optional_fields) for result in expected
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_standard_input_gives_a_line_for_each_line(cli, checkpoint, encoding):
    arguments = ["generate", checkpoint, "--max-new-tokens", 6]
    done = cli(*arguments, stdin="\r\n".join(TEXTS).encode(encoding))
    first, last = (cli(*arguments, text).out for text in TEXTS if text)
    assert done.out == f"{first}\n{last}"


def test_a_blank_line_keeps_its_place_among_several_outputs(cli, checkpoint):
    flags = ["--prefix", "say: ", "--num-beams", 2, "--num-return-sequences", 2, "--max-new-tokens", 6]
    done = cli("generate", checkpoint, *flags, stdin=b" \nis red\n")
    assert done.out == "\n\n" + cli("generate", checkpoint, *flags, "is red").out


@pytest.mark.parametrize(
    "bad, cause", [(b"a\0", "NUL"), (b"\xff", "not utf-8"), (b"a " * 50, "--max-input-tokens")]
)
def test_a_bad_line_keeps_its_place_and_the_rest_are_done(cli, checkpoint, bad, cause):
    arguments = ["generate", checkpoint, "--max-new-tokens", 6, "--max-input-tokens", 20]
    first, last = (cli(*arguments, text).out for text in ("a house", "is red"))
    arguments += ["--encoding", "utf-8"]
    done = cli(*arguments, stdin=b"a house\r\n%s\r\nis red" % bad)
    assert (done.status, done.out) == (1, f"{first}\n{last}")
    assert re.search(f"line 2: .*{cause}", done.err) and "1 of 3 lines failed" in done.err
    failed = json.loads(cli(*arguments, "--json", stdin=bad).out)
    assert failed["text"] is None and cause in failed["error"]


def test_a_line_is_answered_while_the_pipe_is_open(cli, checkpoint):
    arguments = ["generate", checkpoint, "--max-new-tokens", 6]
    expected = [cli(*arguments, text).out for text in TEXTS]
    with started(*arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for text, answer in zip(TEXTS, expected, strict=True):
            print(text, file=process.stdin, flush=True)
            wait_until(lambda: select.select([process.stdout], [], [], 0)[0])
            assert process.stdout.readline() == answer
        process.stdin.close()
        assert process.wait() == 0


def test_an_encoding_for_arguments_is_refused(cli, checkpoint):
    assert cli("generate", checkpoint, "text", "--encoding", "cp1252").status == 2


def test_empty_standard_input_gives_no_output(cli, checkpoint):
    assert cli("generate", checkpoint) == (0, "", "")


def test_cut_output_is_one_warning(cli, checkpoint):
    done = cli("generate", checkpoint, "a house", "", "is red", "--min-new-tokens", 3, "--max-new-tokens", 3)
    assert done.status == 0
    assert (
        done.err
        == "Warning: 2 of 3 outputs were cut at the length limit. Raise --max-new-tokens to get the rest.\n"
    )


def test_an_overlong_input_is_named(cli, checkpoint):
    done = cli("generate", checkpoint, "a", "a " * 50, "--max-input-tokens", 10)
    assert (done.status, done.out) == (1, "")
    assert done.err.startswith("Error: Input 2: ")


def test_a_blank_argument_gives_a_blank_line(cli, checkpoint):
    assert cli("generate", checkpoint, "", "--prefix", "say: ") == (0, "\n", "")


def test_unknown_characters_are_one_warning(cli, checkpoint):
    done = cli("generate", checkpoint, "a ☃", "a", "Ł ☃", "--max-new-tokens", 1)
    assert done.status == 0 and done.err.count("vocabulary lacks") == 1
    assert "Warning: 2 of 3 inputs had characters" in done.err and "'☃', 'Ł'." in done.err


@pytest.mark.filterwarnings("ignore::seq2onnx.errors.Seq2OnnxWarning")
def test_alignments_are_printed_only_as_json(cli, checkpoint):
    arguments = ["generate", checkpoint, "the small house", "--alignments", "--min-new-tokens", 5]
    expected = seq2onnx.load(checkpoint).generate("the small house", alignments=True, min_new_tokens=5)
    printed = json.loads(cli(*arguments, "--json").out)
    assert expected.alignments and list(map(tuple, printed["alignments"])) == expected.alignments
    assert "--alignments needs --json" in cli(*arguments).err
