"""The tokenizer's two graphs on their own, against Transformers and our tokenizer."""

import itertools
import json
import random

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer

from seq2onnx.convert.graph.text import bpe, float64, symbols, utf8
from seq2onnx.errors import TokenizerError
from seq2onnx.tokenizer import Tokenizer
from tests.support import borrowed
from tests.support.text_graphs import Graphs, arbitrary_texts, published_tokenizer, session_of
from tests.support.tokenizer_folders import LAYOUTS, checkpoint_folder, export_folder, exported, patch_json
from tests.support.vocabularies import CORPUS, T5_IDS, train_pieces, write_marian

ADDED = ["{", "\n", "$$$", "abcde", "abc", "cde", "\t", "😀", "\u200b", "a b"]
FLAGGED = [tokenizers.AddedToken("[l]", lstrip=True), tokenizers.AddedToken("[r]", rstrip=True)]


def assert_same(ours, texts, expected=None, rows=300):
    """The ids of these texts, and the text of those ids and of arbitrary ones."""
    graphs, generator = Graphs(ours), random.Random(0)
    expected = expected or ours.encode(texts)
    assert dict(zip(texts, graphs.encode(texts), strict=True)) == dict(zip(texts, expected, strict=True))
    largest = max(map(max, expected)) + 5
    arbitrary = [[generator.randrange(largest) for _ in range(generator.randrange(9))] for _ in range(rows)]
    # A zero at the end of an output cannot be told from its padding.
    assert graphs.decode(expected + arbitrary) == [
        ours.decode(ids).rstrip("\0") for ids in expected + arbitrary
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arbitrary_unicode_gets_transformers_ids(tmp_path, layout):
    folder, texts = export_folder(checkpoint_folder(tmp_path, layout)), arbitrary_texts(600)
    assert_same(Tokenizer.load(folder), texts, AutoTokenizer.from_pretrained(folder)(texts).input_ids)


@pytest.mark.parametrize("model", ["google-t5/t5-small", "facebook/bart-base"])
def test_real_vocabularies_and_endless_words(model):
    generator = random.Random(0)
    endless = ["".join(generator.choices("etaoin", k=1500)), "a" * 1001, "-" * 1300, "é語" * 300]
    texts = [*CORPUS, *arbitrary_texts(400), *endless]
    assert_same(published_tokenizer(model), texts, AutoTokenizer.from_pretrained(model)(texts).input_ids)


@pytest.mark.parametrize(
    ("layout", "fast", "options"),
    [
        *((layout, False, {}) for layout in ("t5", "byt5", "bart", "marian", "nllb", "pegasus")),
        ("t5", False, {"legacy": False}),
        ("bart", False, {"add_prefix_space": True}),
        *((layout, True, {}) for layout in ("madlad", "nllb")),
        ("bart", True, {"add_prefix_space": True}),
    ],
    ids=str,
)
def test_added_tokens(tmp_path, layout, fast, options):
    folder = checkpoint_folder(tmp_path, layout)
    theirs = AutoTokenizer.from_pretrained(folder, use_fast=fast, **options)
    whole_word = tokenizers.AddedToken("[w]", single_word=True)
    theirs.add_tokens([*FLAGGED, *(["abc", "abcde", "cde", "ﬁx", whole_word] if fast else ADDED)])
    theirs.save_pretrained(folder)
    if not fast:
        (folder / "tokenizer.json").unlink(missing_ok=True)
    texts = arbitrary_texts(600, [*ADDED, "[l]", "[r]", "[w]", "fix", "☃"])
    assert_same(Tokenizer.load(export_folder(folder)), texts, theirs(texts).input_ids)


@pytest.mark.parametrize("is_slow", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"byte_fallback": True, "user_defined_symbols": ("ﬁ", "<n>")},
        {"byte_fallback": True, "model_type": "bpe", "user_defined_symbols": ("ﬁ", "<n>")},
        {"remove_extra_whitespaces": False, "split_by_whitespace": False},
        {"add_dummy_prefix": False, "normalization_rule_name": "identity"},
        {"model_type": "bpe", "split_by_whitespace": False, "normalization_rule_name": "nmt_nfkc_cf"},
    ],
    ids=lambda options: "+".join(options),
)
def test_sentencepiece_options(tmp_path, options, is_slow):
    folder = checkpoint_folder(tmp_path, "mt5")
    (folder / "spiece.model").write_bytes(train_pieces(size=200, **T5_IDS, **options))
    if is_slow:  # a token of its own makes SentencePiece itself do the splitting
        patch_json(folder / "added_tokens.json", **{"[own]": 600})
    assert_same(Tokenizer.load(export_folder(folder)), [*CORPUS, *arbitrary_texts(400, ["[own]"])])


@pytest.mark.parametrize("splits_at_spaces", [False, True])
@pytest.mark.parametrize("keeps_spaces", [False, True])
def test_gemma(tmp_path, splits_at_spaces, keeps_spaces):
    """Its published tokenizer.json has this Split step, after a normalizer that leaves no space."""
    folder, texts = checkpoint_folder(tmp_path, "t5gemma"), arbitrary_texts(300, ["<start_of_turn>"])
    if splits_at_spaces:
        split = {
            "type": "Split",
            "pattern": {"String": " "},
            "behavior": "MergedWithPrevious",
            "invert": False,
        }
        patch_json(folder / "tokenizer.json", pre_tokenizer=split)
    if keeps_spaces:
        patch_json(folder / "tokenizer.json", normalizer=None)
    assert_same(
        Tokenizer.load(export_folder(folder)), texts, AutoTokenizer.from_pretrained(folder)(texts).input_ids
    )


@pytest.mark.parametrize("make", [borrowed.barthez, borrowed.bartpho])
def test_borrowed_tokenizers(tmp_path, make):
    folder, texts = make(tmp_path), arbitrary_texts(300)
    assert_same(
        Tokenizer.load(export_folder(folder)), texts, AutoTokenizer.from_pretrained(folder)(texts).input_ids
    )


@pytest.mark.parametrize(
    ("make", "config", "name"),
    [
        (borrowed.bert, {}, "a BertNormalizer normalizer"),
        (borrowed.albert, {}, "a NFKD normalizer"),
        (
            borrowed.albert,
            {"added_tokens_decoder": {"202": {"content": "<row>"}}},
            "ALBERT's own normalization",
        ),
        (borrowed.t5, {"model_type": "word"}, "a SentencePiece model that is not unigram or BPE"),
    ],
)
def test_borrowed_tokenizers_that_cannot_be_expressed(tmp_path, make, config, name):
    with pytest.raises(TokenizerError, match=f"cannot express this tokenizer exactly: it has {name}"):
        Graphs(Tokenizer.load(export_folder(make(tmp_path, **config))))


def test_small100s_target_language_is_a_tag(tmp_path):
    ours = exported(tmp_path, "m2m100", tokenizer_class="SMALL100Tokenizer")
    texts = [*arbitrary_texts(100), "__init__ is a method", " __de__ house"]
    assert Graphs(ours, tgt_lang="de").encode(texts) == ours.encode(texts, tgt_lang="de")


def test_marian_with_two_vocabularies_and_tags(tmp_path):
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    write_marian(folder, tags=[">>de<<", ">>fr<<"], separate_vocabs=True)
    texts = [f"{tag}{text}" for tag in (">>de<< ", ">>fr<<", "x</s>>>x y<<") for text in arbitrary_texts(100)]
    with pytest.warns(match="separate target vocabulary"):
        ours = Tokenizer.load(export_folder(folder))
    assert_same(ours, texts, AutoTokenizer.from_pretrained(folder)(texts).input_ids)


def test_sentencepieces_float32_sums_decide_ties_in_a_long_text(tmp_path):
    """The unknown characters take the sum past the point where SentencePiece starts it again."""
    ours, generator = exported(tmp_path, "marian"), random.Random(0)
    text = "".join(generator.choices(["☃" * 40, "the ", "eee", "lll", "ooo ", "ttt", "dd"], k=1200))
    assert Graphs(ours).encode([text]) == ours.encode([text])


def test_a_window_that_is_too_small_to_settle_a_merge_is_doubled(tmp_path):
    """Each pair outranks the one before it, so the last character decides how the first ones join."""
    letters = [chr(0x4E00 + index) for index in range(2 * bpe._SMALLEST_WINDOW)]
    merges = list(itertools.pairwise(letters))[::-1]
    pieces = ["</s>", *letters, *map("".join, merges)]
    model = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, merges)
    )
    model.decoder = tokenizers.decoders.Metaspace()
    model.save(str(tmp_path / "tokenizer.json"))
    texts = ["".join(letters), "".join(letters[:-1])]
    graphs = Graphs(Tokenizer.load(tmp_path))
    assert [graphs.encode([text])[0] for text in texts] == [model.encode(text).ids for text in texts]


@pytest.mark.parametrize(
    "normalizer",
    [
        {"type": "Replace", "pattern": {"String": "''"}, "content": '"'},
        {"type": "Replace", "pattern": {"Regex": r"[\n\r\t]"}, "content": "  "},
        {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": ""},
        {"type": "Strip", "strip_left": True, "strip_right": True},
        {"type": "Prepend", "prepend": "a "},
    ],
    ids=lambda step: str(step.get("pattern") or step["type"]),
)
def test_other_normalizers(tmp_path, normalizer):
    folder = export_folder(checkpoint_folder(tmp_path, "madlad"))
    patch_json(folder / "tokenizer.json", normalizer=normalizer)
    assert_same(Tokenizer.load(folder), arbitrary_texts(300, ["'''"]), rows=0)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"normalizer": {"type": "NFKC"}}, "a NFKC normalizer"),
        ({"normalizer": {"type": "Replace", "pattern": {"Regex": "a|b"}, "content": ""}}, r"replaces 'a\|b'"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "a Whitespace pre-tokenizer"),
        ({"decoder": {"type": "Fuse"}}, "the decoder Fuse"),
        ({"decoder": None}, "no decoder"),
        ({"model": {"dropout": 0.1}}, "a BPE model with dropout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_expressed_is_named(tmp_path, change, name):
    path = export_folder(checkpoint_folder(tmp_path, "bart")) / "tokenizer.json"
    patch_json(path, **change | {"model": json.loads(path.read_bytes())["model"] | change.get("model", {})})
    with pytest.raises(
        TokenizerError, match=f"cannot express this tokenizer exactly: it has .*{name}.*--single-file"
    ):
        Graphs(Tokenizer.load(path.parent))


@pytest.mark.parametrize("errors", ["replace", "ignore"])
def test_bytes_decode_as_in_python(errors):
    edges = [
        0x41,
        0x7F,
        0x80,
        0x8F,
        0x90,
        0x9F,
        0xA0,
        0xBF,
        0xC1,
        0xC2,
        0xDF,
        0xE0,
        0xED,
        0xEF,
        0xF0,
        0xF4,
        0xF5,
    ]
    rows = np.random.default_rng(0).choice(edges, (20000, 5))

    def recode(rows):
        return symbols.to_rows(utf8.encode(utf8.decode(symbols.from_rows(rows, rows > 0), errors)), 0)

    found, _ = session_of(recode, rows=(np.int64, 2)).run(None, {"rows": rows.astype(np.int64)})
    expected = [bytes(row).decode(errors=errors).encode() for row in rows.tolist()]
    assert [bytes(row).rstrip(b"\0") for row in found.tolist()] == expected


def test_float64_sums_round_as_the_processor_does():
    generator = np.random.default_rng(0)
    # Short significands give ties, and long ones carries.
    significands = generator.integers(0, 2 ** generator.integers(1, 54, (2, 50000), np.int64))
    numbers = significands * 2.0 ** generator.integers(-70, 5, (2, 50000))
    session = session_of(lambda first, second: [float64.add(first, second)], a=(np.int64, 1), b=(np.int64, 1))
    (found,) = session.run(None, dict(zip("ab", float64.bits_of(numbers), strict=True)))
    np.testing.assert_array_equal(found.view(np.float64), numbers[0] + numbers[1])


@pytest.mark.parametrize("side", ["right", "left"])
def test_truncation_keeps_what_our_runtime_keeps(tmp_path, side):
    ours = exported(tmp_path, "nllb", truncation_side=side)
    texts = [*CORPUS, "", "é語 " * 500 + "house"]
    expected = [ours.truncate(ids, 9) for ids in ours.encode(texts)]
    assert Graphs(ours, 9, truncation=True).encode(texts) == expected
