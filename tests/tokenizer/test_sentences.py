import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seq2onnx.tokenizer.sentences import split_document

GERMAN = ["Am 3. Oktober kam z. B. Dr. Müller.", "Das war gut."]


@pytest.mark.parametrize(
    ("language", "gap", "sentences"),
    [
        (None, " ", ["Dr. Smith paid $3.50 for it.", "Really?", 'He said "Stop. Go." and left.']),
        ("de", " ", GERMAN),
        ("de_DE", " ", GERMAN),
        ("deu_Latn", " ", GERMAN),
        ("jpn_Jpan", "", ["今日は晴れです。", "明日は雨ですか？", "はい"]),
        (None, "", ["今日は晴れです。", "明日は雨ですか？"]),
        ("arb_Arab", " ", ["هل أنت بخير؟", "نعم أنا بخير.", "شكرا"]),
        ("unheard_Of", " ", ["It rained all day.", "We stayed in."]),
    ],
)
def test_sentences_are_found(language, gap, sentences):
    assert split_document(gap.join(sentences), language).sentences == sentences


SHORT = [f"This is sentence number {word}." for word in ("one", "two", "three", "four", "five", "six")]


@pytest.mark.parametrize("marks", ['""', "''", "“”", "„“", "«»", "()", "[]", "{}", "<>", "``", "**"])
def test_every_sentence_between_quotation_marks_or_brackets_is_found(marks):
    sentences = [marks[0] + SHORT[0], *SHORT[1:-1], SHORT[-1] + marks[1], "Then it ended."]
    assert split_document(" ".join(sentences)).sentences == sentences


@pytest.mark.parametrize(
    ("gap", "sentences"),
    [
        (" ", ['The 5" screen is small.', "It is cheap.", 'The 7" screen is better.']),
        (" ", ["It's ok.", "It's fine.", "The dogs' bowl is here."]),
        (" ", ['"Really?" she asked.', '"Yes."', "He left (it was late!) and slept."]),
        (" ", ["**Warning.**", "The disk is full.", "_Note._", "Install '.[serve]' first."]),
        (" ", ["Use System.Console or `a.B` here.", "Open index.HTML now."]),
        (" ", ["Ms. Smith told me.", '"Come on."', "I said no.", "It was Ali vs. Frazier."]),
        ("", ["権限を得た。", "6月には委員会が開かれた。"]),
        (" ", ["« Bien. »", "Il part."]),
        (" ", ["ខ្ញុំទៅផ្សារ។", "គាត់នៅផ្ទះ។"]),
        ("", ["ខ្ញុំទៅផ្សារ។", "គាត់នៅផ្ទះ។"]),
        (" ", ["วันนี้อากาศดีมาก", "ฉันจะไปตลาดกับแม่ และซื้อผลไม้กลับบ้าน", "พรุ่งนี้ฝนอาจจะตก"]),
        ("", ["他说：“今天很好。", "我们走吧。”", "然后走了。"]),
    ],
)
def test_marks_stay_with_their_sentence(gap, sentences):
    document = split_document(gap.join(sentences))
    assert document.sentences == sentences
    outputs = [sentence.replace("e", "ä") for sentence in sentences]
    assert document.join(outputs) == gap.join(outputs)


@pytest.mark.parametrize("sentence", ["It rained all day.", "It rained all day… "])
def test_a_long_piece_is_cut_at_doubtful_boundaries_and_gains_no_space(sentence):
    document = split_document(sentence * 40)
    assert document.sentences == [sentence.strip()] * 40
    assert document.join(["A."] * 40) == ("A." + " " * sentence.endswith(" ")) * 40


def test_paragraphs_headings_and_indents_are_kept():
    document = split_document("\n Title\r\nIt rained.  We stayed\nat home.\n\n\tthe end\n")
    assert document.sentences == ["Title", "It rained.", "We stayed\nat home.", "the end"]
    assert document.join(["A", "B", "C", "D"]) == "\n A\r\nB  C\n\n\tD\n"


def test_the_space_between_sentences_follows_the_output_language():
    assert split_document("晴れです。雨です。").join(["Sunny.", "Rainy."]) == "Sunny. Rainy."
    assert split_document("It is sunny. It rains.").join(["晴れです。", "雨です。"]) == "晴れです。雨です。"


@pytest.mark.parametrize("sentence", ["今日は晴れです。", "Dr. Smith is here 😀 again. "])
def test_a_very_long_paragraph_is_split_like_a_short_one(sentence):
    assert split_document(sentence * 5000).sentences == [sentence.strip()] * 5000


def test_a_sentence_longer_than_the_window_stays_whole():
    long = "Word" + " word" * 2000 + "."
    assert split_document(f"It begins. {long} It ends.").sentences == ["It begins.", long, "It ends."]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*' \n\r\t.!?"()*»。។กあAa😀\u2029\ud800', "Hello", ". "])).map("".join))
def test_no_text_is_lost(text):
    document = split_document(text)
    assert document.join(document.sentences) == text
    assert all(sentence and sentence == sentence.strip() for sentence in document.sentences)
    assert not "".join(document.gaps).strip()
