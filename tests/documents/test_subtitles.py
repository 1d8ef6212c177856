import random
import re

import pytest

from seq2onnx.errors import InputError
from tests.support.document_files import backwards, hostile, sentences_of, translated, words


def subrip(*texts, gap=0):
    cues = (
        f"{index + 1}\n00:00:{index * (1 + gap):02},000 --> 00:00:{index * (1 + gap) + 1:02},000\n{text}\n"
        for index, text in enumerate(texts)
    )
    return "\n".join(cues)


def webvtt(*texts):
    return "WEBVTT\n\nNOTE not this\nnor this\n\n" + subrip(*texts).replace(",000", ".000")


def test_a_sentence_across_cues_is_translated_whole_and_shared_out():
    source = subrip("We went to", "the red\nhouse with Mr.", "Smith.", "It was late.")
    assert sentences_of("a.srt", source) == ["We went to the red house with Mr. Smith.", "It was late."]
    expected = subrip("WE WENT TO", "THE RED\nHOUSE WITH MR.", "SMITH.", "IT WAS LATE.")
    assert translated("a.srt", source) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (subrip("- Are you\n- Yes", "- No"), ["Are you", "Yes", "No"]),
        (subrip("Chapter one", "It began.", gap=3), ["Chapter one", "It began."]),
        (subrip("I was going...", "to ask.", gap=3), ["I was going... to ask."]),
        (subrip("[door slams]", "Who is it?"), ["[door slams]", "Who is it?"]),
        (subrip("♪ Sing a song ♪", "♪ of sixpence ♪"), ["Sing a song", "of sixpence"]),
    ],
)
def test_speakers_pauses_and_sounds_end_a_sentence(source, expected):
    assert sentences_of("a.srt", source) == expected


def test_captions_without_punctuation_are_cut():
    assert max(map(len, sentences_of("a.srt", subrip(*["and so it goes on and on"] * 50)))) < 400


def test_markup_around_a_cue_stays_with_it():
    source = subrip(
        "{\\an8}<i>we went</i>\n<i>far</i>", '<font color="red">away now.</font>', "- <b>Yes</b> sir."
    )
    output = translated("a.srt", source, backwards)
    assert re.findall(r"0\n(.{9})", output)[:2] == ["{\\an8}<i>", "<font col"]
    assert output.count("<i>") == output.count("</i>\n\n2") == output.count(".</font>\n\n3") == 1
    assert output.endswith("- SIR <b>YES</b>.\n")


def test_with_too_few_words_a_text_stays_on_the_screen():
    assert translated("a.srt", subrip("thank", "you very", "much"), lambda _: "danke") == subrip(
        *["danke"] * 3
    )


def test_webvtt_keeps_its_blocks_voices_and_entities():
    source = webvtt("<v Ann>Tom &amp; <c.loud>Jerry</c> ran <00:00:00.500>off.", "<v Bob>Why?")
    assert sentences_of("a.vtt", source) == ["Tom & Jerry ran off.", "Why?"]
    assert translated("a.vtt", source) == webvtt(
        "<v Ann>TOM &amp; <c.loud>JERRY</c> RAN <00:00:00.500>OFF.", "<v Bob>WHY?"
    )


def test_a_sentence_goes_on_across_the_cues_of_one_voice():
    source = webvtt("<v Ann>so we", "<v Ann>went home", "<v Bob>and slept")
    assert sentences_of("a.vtt", source) == ["so we went home", "and slept"]
    assert translated("a.vtt", source) == webvtt("<v Ann>SO WE", "<v Ann>WENT HOME", "<v Bob>AND SLEPT")


def test_a_cue_may_begin_with_a_line_of_one_space():
    assert translated("a.vtt", webvtt(" \nso we", "go")) == webvtt(" \nSO WE", "GO")


def test_a_missing_blank_line_does_not_make_a_number_into_text():
    source = subrip("One.", "Two.").replace("\n\n", "\n")
    assert translated("a.srt", source) == source.upper()
    assert sentences_of("a.srt", source) == ["One.", "Two."]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (subrip("a", "b").replace("00:00:02", "soon"), "Line 6: these are not a cue's times"),
        (
            subrip("a", "b").replace("1,000 --> 00:00:02", "1,000 -> 00:00:02"),
            "Line 5: this text is in no cue",
        ),
    ],
)
def test_a_fault_is_reported_with_its_line(source, message):
    with pytest.raises(InputError, match=f"a.srt: {message}"):
        translated("a.srt", source)


@pytest.mark.parametrize(("name", "make"), [("a.srt", subrip), ("a.vtt", webvtt)])
def test_any_output_leaves_the_cues_intact(name, make):
    shapes = ["{} {}", "{}\n{}.", "<i>{}</i> {}", "<i>{}\n{}</i>", "- {}?\n- {}", "{} <b>{}</b>", "♪ {} {} ♪"]
    for seed in range(60):
        rng = random.Random(seed)
        source = make(*(rng.choice(shapes).format(words(rng), words(rng)) for _ in range(5)))
        assert translated(name, source, str) == source
        output = translated(name, source, hostile(seed))
        before, after = (text.split("\n\n") for text in (source, output))
        assert [cue.split("\n")[:2] for cue in before] == [cue.split("\n")[:2] for cue in after], seed
        assert output.count("-->") == 5 and (name == "a.vtt" or "{\\" not in output), seed
        assert set(re.findall(r"<[^ =][^<>]*>", output)) == set(re.findall("<.*?>", source)), seed
        for cue in after[-5:]:
            assert re.sub("<.*?>", "", cue.split("\n", 2)[2]).strip(), seed
            assert all(cue.count(f"<{tag}>") == cue.count(f"</{tag}>") for tag in "ib"), seed
