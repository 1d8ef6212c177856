import random

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from seq2onnx.tokenizer import Tokenizer
from tests.support.tokenizer_folders import PLAIN_TEXTS, TEXTS, checkpoint_folder, export_folder, patch_json
from tests.support.vocabularies import ENGLISH, T5_IDS, train_pieces


def from_pieces(tmp_path, model, **config):
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    (folder / "spiece.model").write_bytes(model)
    patch_json(folder / "tokenizer_config.json", **config)
    return export_folder(folder, model_type="mt5")


@pytest.mark.parametrize("family", ["t5", "bart", "mbart", "mbart50", "nllb", "pegasus"])
@pytest.mark.parametrize("keeps_config", [True, False])
def test_the_older_files_give_the_ids_of_tokenizer_json(tmp_path, family, keeps_config):
    folder = checkpoint_folder(tmp_path, family)
    theirs = AutoTokenizer.from_pretrained(folder)
    (folder / "tokenizer.json").unlink()
    if not keeps_config:
        for name in ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"):
            (folder / name).unlink(missing_ok=True)
        patch_json(folder / "tokenizer_config.json", **({"extra_ids": 4} if family == "t5" else {}))
    export = export_folder(folder, tokenizer_class=type(theirs).__name__)
    assert Tokenizer.load(export).encode(TEXTS) == theirs(TEXTS).input_ids
    assert tokenizers.Tokenizer.from_file(str(export / "tokenizer.json")).get_vocab() == theirs.get_vocab()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byte_fallback": True},
        {"model_type": "bpe"},
        {"model_type": "bpe", "byte_fallback": True},
        {"user_defined_symbols": ("<sep>", "[x]")},
        {"add_dummy_prefix": False},
        {"split_by_whitespace": False},
        {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True},
    ],
    ids=str,
)
def test_a_sentencepiece_model_alone_gives_sentencepiece_ids(tmp_path, options):
    model = train_pieces(size=200, **T5_IDS, **options)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    export = from_pieces(tmp_path, model, add_prefix_space=None)
    texts = [*PLAIN_TEXTS, "trailing ", " ", "<sep> The[x]house [x] is"]
    expected = [[*processor.encode(text), 1] for text in texts]
    ours = Tokenizer.load(export)
    assert ours.encode(texts) == expected
    assert AutoTokenizer.from_pretrained(export)(texts).input_ids == expected
    for ids in expected:
        if processor.unk_id() not in ids:
            assert ours.decode(ids) == processor.decode(ids)


def test_streaming_with_byte_fallback_survives_stray_bytes(tmp_path):
    tokenizer = Tokenizer.load(from_pieces(tmp_path, train_pieces(size=200, byte_fallback=True, **T5_IDS)))
    parts = [tokenizer.encode_prefix(text) for text in ("☃", "😀", "house")] + [[0], [200], [9999]]
    generator = random.Random(0)
    for _ in range(300):
        ids = [index for part in generator.choices(parts, k=20) for index in part if generator.random() < 0.9]
        streamer = tokenizer.streamer()
        assert "".join(map(streamer.push, ids)) + streamer.finish() == tokenizer.decode(ids)


def test_sentinels_count_down_and_added_tokens_follow_them(tmp_path):
    folder = checkpoint_folder(tmp_path, "mt5", extra_ids=3)
    patch_json(folder / "added_tokens.json", **{"<row>": 203})
    ids = Tokenizer.load(export_folder(folder)).encode(["<extra_id_0><extra_id_2><row>"])
    assert ids == [[202, 200, 203, 1]]


@pytest.mark.parametrize("family", ["byt5", "marian", "m2m100"])
def test_tokenizer_json_stands_in_for_a_tokenizer_that_has_none(tmp_path, family):
    folder = checkpoint_folder(tmp_path, family)
    theirs = AutoTokenizer.from_pretrained(folder)
    written = tokenizers.Tokenizer.from_file(str(export_folder(folder) / "tokenizer.json"))
    texts = [*ENGLISH, "Das Haus ist grün."]
    for text in texts:
        assert written.encode(text).ids == theirs(text).input_ids
        assert written.decode(theirs(text).input_ids) == theirs.decode(
            theirs(text).input_ids, skip_special_tokens=True
        )
