"""A trimmed export against the whole checkpoint, in every reader of its files."""

import json
import warnings

import numpy as np
import pytest
import tokenizers
import torch
from transformers import AutoTokenizer
from typer.testing import CliRunner

import seq2onnx
from seq2onnx.cli.app import app
from seq2onnx.convert.trim import parse_scripts
from seq2onnx.errors import InputError, OptionError, Seq2OnnxWarning
from seq2onnx.formats.trimming import Trimming
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.run import verify
from tests.consumers.oracle import LANGUAGES, T5
from tests.support import borrowed, tiny
from tests.support.checkpoints import load_reference, make_checkpoint
from tests.support.vocabularies import ENGLISH, OTHERS, write_marian

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")
TEXTS = ENGLISH[:2]


def text_file(folder, lines):
    (path := folder / "texts.txt").write_text("\n".join(lines), encoding="utf-8")
    return path


def trimmed(tmp_path, checkpoint, lines=TEXTS, **options):
    folder = seq2onnx.export(checkpoint, tmp_path / "out", trim_to=text_file(tmp_path, lines), **options)
    return folder, Trimming.read(folder)


@pytest.mark.parametrize(
    "family",
    ["t5", "mt5", "madlad", "bart", "mbart50", "marian", "m2m100", "nllb", "pegasus", "plbart", "t5gemma"],
)
def test_every_id_is_renumbered_together(tmp_path, family):
    checkpoint, languages = tiny.checkpoint(family), LANGUAGES.get(family, {})
    folder, kept = trimmed(tmp_path, checkpoint, check=False, **languages)
    assert kept.tokens_after < kept.tokens_before
    assert json.loads((folder / "config.json").read_bytes())["vocab_size"] == kept.tokens_after
    texts = [f"<2de> {text}" for text in TEXTS] if family == "madlad" else [*TEXTS, "old </s> house<pad>"]

    whole = AutoTokenizer.from_pretrained(checkpoint, use_fast=family != "mt5", **languages)
    ours, rows = Tokenizer.load(folder), whole(texts).input_ids
    expected = [[kept.source_ids.index(index) for index in row] for row in rows]
    assert ours.encode(texts) == expected
    assert [ours.decode(row) for row in expected] == whole.batch_decode(rows, skip_special_tokens=True)
    for fast in (True, False):
        assert AutoTokenizer.from_pretrained(folder, use_fast=fast)(texts[:2]).input_ids == expected[:2]
    assert tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(texts[0]).ids == expected[0]
    unseen = "Jim's 7 quizzical wax BOXES?"
    assert ours.decode(ours.encode_prefix(unseen)) == unseen

    model = load_reference(checkpoint)
    gone = sorted(set(range(kept.tokens_before)) - set(kept.target_ids))
    role, at = ("decoder_start_token_id", -1) if family == "plbart" else ("forced_bos_token_id", 0)
    forced = {role: whole(text_target="").input_ids[at]} if languages else {}
    output = model.generate(torch.tensor(rows[:1]), max_new_tokens=8, suppress_tokens=gone, **forced)
    result = seq2onnx.load(folder).generate(texts[0], max_new_tokens=8)
    assert [kept.target_ids[index] for index in result.token_ids] == output[0, 1:].tolist()


def test_marians_two_vocabularies_are_trimmed_apart(tmp_path):
    size = write_marian(tmp_path, separate_vocabs=True)
    targets = len(json.loads((tmp_path / "target_vocab.json").read_bytes()))
    shapes = {"vocab_size": size, "share_encoder_decoder_embeddings": False}
    checkpoint = make_checkpoint(
        tmp_path / "checkpoint", "marian", **shapes, pad_token_id=1, decoder_start_token_id=1
    )
    # Transformers 4.57 cannot construct a decoder with a vocabulary of another size.
    model = load_reference(checkpoint)
    model.config.decoder_vocab_size, model.final_logits_bias = targets, torch.zeros(1, targets)
    model.model.decoder.embed_tokens = torch.nn.Embedding(targets, model.config.d_model)
    model.tie_weights()
    model.save_pretrained(checkpoint)
    write_marian(checkpoint, separate_vocabs=True)
    folder, kept = trimmed(tmp_path, checkpoint, [f"{ENGLISH[0]}\t{OTHERS[0]}"])
    whole, ours = AutoTokenizer.from_pretrained(checkpoint), Tokenizer.load(folder)
    assert [kept.source_ids[at] for at in ours.encode([ENGLISH[0]])[0]] == whole(ENGLISH[0]).input_ids
    labels = whole(text_target=OTHERS[0]).input_ids
    assert [kept.target_ids[at] for at in ours.encode_targets([OTHERS[0]])[0]] == labels
    assert kept.tokens_after < targets


def test_t5gemma_2_keeps_its_image_tokens_and_its_chat_template(tmp_path):
    checkpoint = tiny.checkpoint("t5gemma2")
    folder, kept = trimmed(tmp_path, checkpoint)
    assert verify(folder, None, new_tokens=4).passed
    whole, ours = Tokenizer.load(checkpoint), Tokenizer.load(folder)
    assert {kept.source_ids[at] for at in ours.image_ids} == whole.image_ids
    chat = [{"role": "user", "content": TEXTS[0]}]
    assert [kept.source_ids[at] for at in ours.encode_chat(chat)] == whole.encode_chat(chat)

    def logits(path, ids):
        return seq2onnx.load(path).generate(ids, max_new_tokens=1, logprobs=2).top_logprobs[0]

    # One of these ends an image, and has a vector of its own.
    config = json.loads((checkpoint / "config.json").read_bytes())
    ids = [kept.source_ids.index(config["encoder"]["eoi_token_index"]), 5]
    (first, high), (second, low) = logits(folder, ids)
    everything = seq2onnx.load(tiny.export("t5gemma2")).score(
        [[kept.source_ids[at] for at in ids]] * 2, [[kept.target_ids[first]], [kept.target_ids[second]]]
    )
    assert high - low == pytest.approx(everything[0].score - everything[1].score, abs=1e-4)


@pytest.mark.parametrize("make", [borrowed.albert, borrowed.barthez, borrowed.bartpho])
def test_a_borrowed_tokenizer_is_renumbered(tmp_path, make):
    tokenizer = make(tmp_path)
    folder, kept = trimmed(tmp_path, tiny.checkpoint("bart"), tokenizer=tokenizer, check=False)
    rows = AutoTokenizer.from_pretrained(tokenizer)(TEXTS).input_ids
    expected = [[kept.source_ids.index(index) for index in row] for row in rows]
    assert Tokenizer.load(folder).encode(TEXTS) == expected != rows
    for fast in (True, False):
        assert AutoTokenizer.from_pretrained(folder, use_fast=fast)(TEXTS).input_ids == expected


def test_bans_are_renumbered_and_verify_follows_the_ids(tmp_path):
    checkpoint = tiny.checkpoint("bart")
    ids = AutoTokenizer.from_pretrained(checkpoint)(" house", add_special_tokens=False).input_ids
    bans = [ids, *([index, 5] for index in range(261, 320))]
    folder, kept = trimmed(tmp_path, checkpoint, bad_words_ids=bans, with_tokenizer=True, max_new_tokens=4)
    stored = [[kept.target_ids[at] for at in words] for words in seq2onnx.load(folder).defaults.bad_words_ids]
    assert stored == [words for words in bans if set(words) <= set(kept.target_ids)] != bans
    assert verify(folder, checkpoint, new_tokens=4).passed
    assert verify(folder / "text_model.onnx", checkpoint).passed

    record = json.loads((folder / "trimming.json").read_bytes())
    record["target_ids"][40:42] = record["target_ids"][41:39:-1]
    (folder / "trimming.json").write_text(json.dumps(record))
    failed = {each.check for each in verify(folder, checkpoint, new_tokens=4).findings if not each.passed}
    assert failed >= {"tokenizer", "texts against the source"}


@pytest.mark.external
def test_t5_small_keeps_its_greedy_output(tmp_path, exported):
    texts = [f"translate English to German: {text}" for text in ENGLISH[4:]]
    whole = [result.text for result in seq2onnx.load(exported(T5)).generate(texts)]
    folder, kept = trimmed(tmp_path, T5, [*texts, *whole], check=False)
    assert kept.tokens_after < 1000
    assert [result.text for result in seq2onnx.load(folder).generate(texts)] == whole


def test_scripts_keep_all_their_tokens_and_no_others(tmp_path):
    checkpoint = tiny.checkpoint("mt5")
    done = CliRunner().invoke(
        app, ["export", str(checkpoint), str(tmp_path), "--trim-to-scripts", "latin,Arab", "--no-check"]
    )
    kept, whole, ours = Trimming.read(tmp_path), Tokenizer.load(checkpoint), Tokenizer.load(tmp_path)
    assert f"Kept {kept.tokens_after} of {kept.tokens_before} tokens. That saves" in done.stdout
    for text in (*ENGLISH, OTHERS[2], OTHERS[5]):
        assert [kept.source_ids[at] for at in ours.encode([text])[0]] == whole.encode([text])[0]
    assert "天" in ours.unknown_characters(OTHERS[4])


def test_too_little_text_warns(tmp_path):
    with pytest.warns(Seq2OnnxWarning, match=r"too little .* of the tokens in a held-out tenth"):
        trimmed(tmp_path, tiny.checkpoint("t5"), check=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", Seq2OnnxWarning)
        lines = np.random.default_rng(0).choice(ENGLISH[:3], 100).tolist()
        assert trimmed(tmp_path, tiny.checkpoint("t5"), lines, check=False)[1].held_out_missed == 0


@pytest.mark.parametrize(
    ("name", "nearest"), [("Cyrilic", "Cyrillic"), ("chinese", "Han"), ("Japanese", "Han, Hiragana")]
)
def test_an_unknown_script_gets_the_nearest_names(name, nearest):
    with pytest.raises(OptionError, match=f"no script '{name}'. The nearest names are {nearest}"):
        parse_scripts(f"Latin, {name}")


def test_what_cannot_be_trimmed_is_refused(tmp_path):
    with pytest.raises(OptionError, match="reads bytes"):
        trimmed(tmp_path, tiny.checkpoint("byt5"))
    with pytest.raises(OptionError, match="Only a unigram tokenizer or a BPE one"):
        trimmed(tmp_path, tiny.checkpoint("bart"), tokenizer=borrowed.bert(tmp_path))
    with pytest.raises(InputError, match="has no text to trim to"):
        trimmed(tmp_path, tiny.checkpoint("t5"), [" "])


def test_a_favoured_token_is_kept(tmp_path):
    checkpoint = tiny.checkpoint("t5")
    (rare,) = Tokenizer.load(checkpoint).encode_prefix("天")[-1:]
    folder, kept = trimmed(tmp_path, checkpoint, sequence_bias=[[[rare], 100.0]], check=False)
    assert seq2onnx.load(folder).generate("Hello", max_new_tokens=2).text == "天天"
    assert kept.target_ids.index(rare) < rare
