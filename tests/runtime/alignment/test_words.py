"""Words are found among the tokens of every kind of tokenizer."""

import unicodedata

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer, BertTokenizerFast, PreTrainedTokenizerFast

from seq2onnx.runtime.alignment.words import Cursor, Speller, Word, WordAttention
from seq2onnx.tokenizer import Tokenizer
from tests.support.tokenizer_folders import LAYOUTS, checkpoint_folder
from tests.support.vocabularies import ENGLISH, OTHERS, write_marian

ODD_TEXTS = ["\ufeff the\xa0\xa0house\u200b is  ﬁne… ①", "snow ☃☃ 😀 is cold", "one </s> two<pad>s"]


def words_of(tokenizer, text, ids, target=False):
    return Speller(tokenizer, target).match(Cursor(text).words(text), ids)


@pytest.mark.parametrize("family", [*LAYOUTS, "t5gemma", "two vocabularies"])
@pytest.mark.parametrize("target", [False, True])
def test_a_word_has_the_fewest_tokens_that_spell_it(tmp_path, family, target):
    if family == "two vocabularies":
        write_marian(folder := tmp_path, separate_vocabs=True)
    else:
        folder = checkpoint_folder(tmp_path, family)
    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)

    def spelled(ids):
        if family == "two vocabularies":  # Transformers' decode mixes them up
            vocabulary = theirs.target_encoder if target else theirs.encoder
            return "".join(map({index: token for token, index in vocabulary.items()}.get, ids))
        return theirs.decode(ids, skip_special_tokens=True)

    for text in (*ENGLISH, *OTHERS, *ODD_TEXTS):
        ids = ours.split(f"Say this: {text}", target)
        words = words_of(ours, text, ids, target)
        for word in words:
            first, stop = word.tokens
            assert text[slice(*word.characters)] == word.text
            if not ours.unknown_characters(word.text, target):
                forms = {word.text, unicodedata.normalize("NFKC", word.text)}
                parts = ids[first:stop], ids[first + 1 : stop], ids[first : stop - 1]
                assert [any(form in spelled(part) for form in forms) for part in parts] == [
                    True,
                    False,
                    False,
                ]
        if not ours.unknown_characters(text, target) and text not in ODD_TEXTS:
            assert "".join(word.text for word in words) == "".join(text.split())
        assert text not in ODD_TEXTS or words[0].text in ("the", "snow", "one")


def test_words_are_found_in_lower_case_word_pieces(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncafe\n##s\n!\n東\n", "utf-8")
    BertTokenizerFast(tmp_path / "vocab.txt").save_pretrained(tmp_path)
    tokenizer, text = Tokenizer.load(tmp_path), "Cafés unknown 東 CAFE!"
    words = words_of(tokenizer, text, tokenizer.encode([text])[0])
    expected = [("Cafés", (1, 3)), ("東", (4, 5)), ("CAFE", (5, 6)), ("!", (6, 7))]
    assert [(word.text, word.tokens) for word in words] == expected


def test_what_counts_as_a_word():
    text = "Don't  pay 3.50€, cafe\u0301 👩\u200d👧 東京で กิน\u200b!"
    found = [text[start:stop] for *_, (start, stop) in Cursor(text).words(text)]
    assert " ".join(found) == "Don ' t pay 3 . 50 € , cafe\u0301 👩\u200d👧 東 京 で กิ น !"


def test_unspaced_letters_that_share_a_token_are_one_word(tmp_path):
    vocabulary = {token: index for index, token in enumerate(["<unk>", "東京", "は", "晴れ。"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    words = words_of(Tokenizer.load(tmp_path), "東京は晴れ。", [1, 2, 3])
    assert words == [
        ("東京", (0, 2), (0, 1)),
        ("は", (2, 3), (1, 2)),
        ("晴れ", (3, 5), (2, 3)),
        ("。", (5, 6), (2, 3)),
    ]


def test_links_join_compounds_part_marks_and_skip_weak_words():
    def side(*words):
        return [Word(text, (at, at + 1), tokens) for at, (text, tokens) in enumerate(words)]

    source = side(("trade", (1, 2)), ("ties", (2, 4)), ("a", (4, 5)), (")", (5, 6)), (".", (5, 6)))
    output = side(("Handelsbeziehungen", (0, 2)), ("ja", (2, 3)), (".", (3, 4)), (")", (4, 5)))
    attention = np.zeros((5, 6), np.float32)
    attention[0, :2], attention[1, 2:4], attention[2], attention[3:, 5] = 0.5, 0.5, [9, 2, 1, 1, 2, 2], 1
    links = WordAttention.between(source, output, attention).links()
    assert [(link[0], link[2]) for link in links] == [(0, 0), (1, 0), (4, 2), (3, 3)]
