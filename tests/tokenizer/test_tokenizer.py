import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from transformers import AutoTokenizer

from seq2onnx.errors import InputError, OptionError, TokenizerError
from seq2onnx.tokenizer import Tokenizer
from tests.support.tokenizer_folders import (
    LAYOUTS,
    TARGETS,
    TEXTS,
    checkpoint_folder,
    export_folder,
    exported,
    patch_json,
    sources,
)
from tests.support.vocabularies import ENGLISH, write_marian


@pytest.fixture(scope="module", params=LAYOUTS)
def family(request):
    return request.param


@pytest.fixture(scope="module", params=["checkpoint", "export"])
def pair(request, family, tmp_path_factory):
    """Our tokenizer, from the checkpoint or from its export, and Transformers' from the checkpoint."""
    folder = checkpoint_folder(tmp_path_factory.mktemp(family), family)
    options = {"tgt_lang": TARGETS[family]} if family in TARGETS else {}
    ours = Tokenizer.load(export_folder(folder) if request.param == "export" else folder)
    return ours, AutoTokenizer.from_pretrained(folder, **options)


def random_rows(size, count=60):
    generator = random.Random(0)
    return [[generator.randrange(size) for _ in range(generator.randrange(80))] for _ in range(count)]


def streamed(tokenizer, ids):
    streamer = tokenizer.streamer()
    return [*map(streamer.push, ids), streamer.finish()]


def test_sources_have_transformers_ids(family, pair):
    ours, theirs = pair
    texts = sources(family)
    assert ours.encode(texts) == theirs(texts).input_ids
    assert ours.encode(texts[:1]) == theirs(texts[:1]).input_ids
    assert ours.encode([]) == []


# Transformers' Blenderbot tokenizer drops the second text.
@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "blenderbot"])
def test_a_pair_of_texts_has_transformers_ids(tmp_path, layout):
    folder = checkpoint_folder(tmp_path, layout)
    ours, theirs = Tokenizer.load(export_folder(folder)), AutoTokenizer.from_pretrained(folder)
    first, second = ENGLISH[:2]
    joined = ours.join_pair(ours.encode([first])[0], ours.split(second, target=False))
    assert joined == theirs(first, second).input_ids


def test_targets_and_prefixes_have_transformers_ids(family, pair):
    ours, theirs = pair
    assert ours.encode_targets(TEXTS, TARGETS.get(family)) == theirs(text_target=TEXTS).input_ids
    assert (
        ours.encode_prefix("Das Haus") == theirs(text_target="Das Haus", add_special_tokens=False).input_ids
    )


@pytest.mark.parametrize("limit", [3, 6, 500])
def test_truncation_keeps_the_special_tokens(family, pair, limit):
    ours, theirs = pair
    texts = sources(family, ENGLISH)
    cut = [ours.truncate(ids, limit) for ids in ours.encode(texts)]
    assert cut == theirs(texts, truncation=True, max_length=limit).input_ids


def test_decoding_gives_transformers_text(family, pair):
    ours, theirs = pair
    beyond = 0 if family in ("byt5", "plbart") else 20  # Transformers raises there
    for ids in random_rows(len(theirs) + beyond) + theirs(text_target=TEXTS).input_ids:
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.decode([10**6, 2**40, -100]) == ""


def test_streamed_pieces_join_to_the_decoded_text(pair):
    ours, theirs = pair
    for ids in random_rows(len(theirs) + 20) + theirs(text_target=TEXTS).input_ids:
        assert "".join(streamed(ours, ids)) == ours.decode(ids)


@pytest.mark.parametrize("layout", ["bart", "byt5"])
def test_streaming_sends_each_character_once_it_is_whole(tmp_path, layout):
    tokenizer = exported(tmp_path, layout)
    pieces = streamed(tokenizer, tokenizer.encode_prefix("é 😀☃"))
    assert [piece for piece in pieces if piece] == ["é", " ", "😀", "☃"]
    assert pieces[-1] == ""


def test_streaming_holds_back_spaces_that_clean_up_may_remove(tmp_path):
    folder = checkpoint_folder(tmp_path, "byt5", clean_up_tokenization_spaces=True)
    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    generator = random.Random(0)
    for _ in range(600):
        ids = ours.encode_prefix("".join(generator.choices("    ''nvretsm.,a", k=50)))
        assert "".join(streamed(ours, ids)) == theirs.decode(ids, skip_special_tokens=True)


def test_truncation_follows_the_saved_side(tmp_path):
    folder = checkpoint_folder(tmp_path, "bart", truncation_side="left")
    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    ids = ours.encode(ENGLISH)[0]
    assert ours.truncate(ids, 6) == theirs(ENGLISH[0], truncation=True, max_length=6).input_ids
    with pytest.raises(OptionError, match="2 special tokens"):
        ours.truncate(ids, 1)


def test_padding_and_truncation_inside_the_file_are_switched_off(tmp_path):
    folder = checkpoint_folder(tmp_path, "t5")
    expected = Tokenizer.load(folder).encode(ENGLISH)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=99)
    backend.save(str(folder / "tokenizer.json"))
    assert Tokenizer.load(folder).encode(ENGLISH) == expected
    written = tokenizers.Tokenizer.from_file(str(export_folder(folder) / "tokenizer.json"))
    assert [row.ids for row in written.encode_batch(ENGLISH)] == expected


def test_marian_with_a_separate_target_vocabulary(tmp_path):
    write_marian(tmp_path, separate_vocabs=True)
    ours, theirs = Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    texts = ["Das Haus ist grün.", "The house"]
    labels = theirs(text_target=texts).input_ids
    assert ours.encode(texts) == theirs(texts).input_ids
    assert ours.encode_targets(texts) == labels
    assert [ours.decode(ids) for ids in labels] == texts


@pytest.mark.parametrize("layout", ["t5", "bart", "byt5", "marian", "nllb"])
def test_tokens_added_by_a_fine_tune(tmp_path, layout):
    folder = checkpoint_folder(tmp_path, layout)
    tuned = AutoTokenizer.from_pretrained(folder)
    tuned.add_tokens(["<row>", "gardening"])
    tuned.add_special_tokens({"additional_special_tokens": ["<hl>"]}, replace_additional_special_tokens=False)
    tuned.save_pretrained(folder)
    ours, theirs = Tokenizer.load(export_folder(folder)), AutoTokenizer.from_pretrained(folder)
    text = "The <hl> house<row>is gardening here"
    assert ours.encode([text]) == theirs([text]).input_ids
    assert ours.decode(ours.encode([text])[0]) == theirs.decode(
        theirs(text).input_ids, skip_special_tokens=True
    )


def test_threads_with_different_languages_do_not_disturb_each_other(tmp_path):
    tokenizer = exported(tmp_path, "nllb")
    languages = ["deu_Latn", "fra_Latn", "jpn_Jpan"] * 40
    expected = [tokenizer.encode(ENGLISH, language) for language in languages]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda language: tokenizer.encode(ENGLISH, language), languages)) == expected


def test_text_that_is_not_unicode_is_refused(family, pair):
    ours, _ = pair
    with pytest.raises(InputError, match=r"lone surrogate .* character 2"):
        ours.encode(["a \udc80"])
    with pytest.raises(InputError, match="lone surrogate"):
        ours.encode_prefix("\ud800")
    with pytest.raises(InputError, match="not bytes"):
        ours.encode_targets([b"a"], TARGETS.get(family))


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("t5", "tokenizer.json"),
        ("t5", "tokenizer_config.json"),
        ("mt5", "spiece.model"),
        ("marian", "target.spm"),
        ("m2m100", "vocab.json"),
    ],
)
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"[]"])
def test_a_damaged_file_is_named(tmp_path, layout, name, content):
    folder = checkpoint_folder(tmp_path, layout)
    (folder / name).write_bytes(content)
    for read in (Tokenizer.load, export_folder):
        with pytest.raises(TokenizerError, match=name):
            read(folder)


def test_missing_files_and_bad_values_are_named(tmp_path):
    with pytest.raises(TokenizerError, match="holds no tokenizer"):
        Tokenizer.load(tmp_path)
    folder = checkpoint_folder(tmp_path, "marian")
    (folder / "target.spm").unlink()
    with pytest.raises(TokenizerError, match=r"needs target\.spm"):
        export_folder(folder)
    patch_json(folder / "tokenizer_config.json", pad_token=5)
    with pytest.raises(TokenizerError, match=r"tokenizer_config\.json"):
        Tokenizer.load(folder)


def test_files_with_a_byte_order_mark(tmp_path):
    folder = checkpoint_folder(tmp_path, "t5")
    expected = Tokenizer.load(folder).encode(ENGLISH)
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert Tokenizer.load(folder).encode(ENGLISH) == expected
    assert Tokenizer.load(export_folder(folder)).encode(ENGLISH) == expected
