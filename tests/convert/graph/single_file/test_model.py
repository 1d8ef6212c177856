"""model.onnx against Transformers."""

import json
import random

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import seq2onnx
from tests.support.checkpoints import FAMILIES, load_reference
from tests.support.single_file import assert_same_as_transformers, open_loop, padded, run_loop

TEXTS = ["The house is small.", "A longer sentence, which makes the others need padding.", "Hi"]
TARGETS = {"mbart": "ro_RO", "mbart50": "de_DE", "m2m100": "de", "nllb": "deu_Latn"}


def saved_settings(folder):
    return json.loads((folder / "generation_config.json").read_text())


def random_feed(draw, config, start):
    """Padded sources and, more often than not, a prefix of some kind."""

    def tokens(length):
        return [draw.randrange(config.vocab_size) for _ in range(length)]

    rows, pad = draw.randint(1, 3), config.pad_token_id
    ids, mask = padded([tokens(draw.randint(1, 17)) for _ in range(rows)], pad)
    feed = {"input_ids": ids, "attention_mask": mask, "num_beams": draw.choice([1, 1, 2, 3, 5])}
    feed["max_new_tokens"] = draw.choice([1, 2, 7, 16])
    kind = draw.choice(["none", "none", "empty", "even", "masked", "right", "left"])
    if kind == "empty":
        feed["decoder_input_ids"] = [[] for _ in range(rows)]
    elif kind != "none":
        length, first = draw.choice([1, 2, 5, 15]), draw.choice([[], [start]])
        lengths = [draw.randint(1, length) if kind in ("right", "left") else length for _ in range(rows)]
        prefix, prefix_mask = padded([first + tokens(n) for n in lengths], pad, left=kind == "left")
        feed["decoder_input_ids"] = prefix
        if kind != "even":
            feed["decoder_attention_mask"] = prefix_mask
    return feed


@pytest.mark.filterwarnings("ignore:Runtimes other than")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_generates_as_transformers_does(family, tiny, exported):
    language = {"tgt_lang": TARGETS[family]} if family in TARGETS else {}
    folder = exported(tiny(family), single_file=True, **language)
    session, model = open_loop(folder / "model.onnx"), load_reference(tiny(family))
    start, forced = model.generation_config.decoder_start_token_id, None
    start = model.generation_config.bos_token_id if start is None else start
    if language:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(family))
        code = tokenizer.convert_tokens_to_ids("__de__" if family == "m2m100" else TARGETS[family])
        start, forced = (code, None) if family == "mbart" else (start, code)
    draw = random.Random(family)
    for _ in range(12):
        feed = random_feed(draw, model.config, start)
        assert_same_as_transformers(
            session, model, feed, decoder_start_token_id=start, forced_bos_token_id=forced
        )


def random_settings(draw, common, end):
    """`common` tokens are ones that the model does generate, so that banning them changes something."""
    choices = {
        "length_penalty": draw.choice([-1.0, 0.0, 0.6, 2.0]),
        "early_stopping": draw.choice([True, "never"]),
        draw.choice(["min_length", "min_new_tokens"]): draw.randint(1, 9),
        "no_repeat_ngram_size": draw.randint(1, 4),
        "forced_bos_token_id": draw.choice(common),
        "forced_eos_token_id": draw.choice([end, draw.choice(common)]),
        "eos_token_id": [end, *draw.sample(sorted(set(common) - {end}), 2)],
        "renormalize_logits": True,
        "bad_words_ids": [
            [end],
            *(common[at : at + draw.randint(1, 3)] for at in draw.sample(range(len(common)), 12)),
        ],
    }
    return {name: value for name, value in choices.items() if draw.random() < 0.5}


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("family", ["t5", "bart", "marian"])
@settings(max_examples=10)
@given(seed=st.integers(0, 2**32))
def test_every_setting_is_honoured(family, tiny, tmp_path_factory, seed):
    draw, model = random.Random(seed), load_reference(tiny(family))
    config, start = model.config, model.generation_config.decoder_start_token_id
    feeds = [random_feed(draw, config, start) for _ in range(6)]
    sources = [model.dummy_inputs["input_ids"].new_tensor(feed["input_ids"][:1]) for feed in feeds]
    outputs = [model.generate(ids, min_new_tokens=6, max_new_tokens=7)[0, :-1] for ids in sources]
    chosen = random_settings(draw, [int(token) for row in outputs for token in row], config.eos_token_id)
    folder = tmp_path_factory.mktemp("settings") / "export"
    seq2onnx.export(tiny(family), folder, single_file=True, **chosen)
    session = open_loop(folder / "model.onnx")
    for feed in feeds:
        assert_same_as_transformers(session, model, feed, **chosen)


@pytest.mark.parametrize("length", [{"max_length": 9}, {"max_new_tokens": 5}])
def test_export_flags_set_the_defaults_for_a_tokenizers_feed(length, tiny, exported):
    chosen = {"num_beams": 3, "min_length": 6, **length}
    folder = exported(tiny("bart"), single_file=True, **chosen)
    session, model = open_loop(folder / "model.onnx"), load_reference(tiny("bart"))
    feed = dict(transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="np"))
    assert session.run(["sequences"], feed)[0].shape[0] == len(TEXTS)
    assert_same_as_transformers(session, model, feed, **chosen)
    assert_same_as_transformers(session, model, feed | {"decoder_input_ids": [[7, 8, 9]] * 3}, **chosen)


def test_output_stops_at_the_last_position(tiny, exported):
    checkpoint = tiny("bart", max_position_embeddings=12)
    session = open_loop(exported(checkpoint, single_file=True, min_length=40, max_length=50) / "model.onnx")
    model, feed = load_reference(checkpoint), {"input_ids": [[5] * 12], "attention_mask": [[1] * 12]}
    for beams in (1, 3):
        sequences, _ = run_loop(session, **feed, num_beams=beams, max_new_tokens=2**62)
        assert sequences.shape == (1, 13)
        expected = feed | {"num_beams": beams, "max_new_tokens": 12}
        assert sequences.tolist() == run_loop(session, **expected)[0].tolist()
        assert_same_as_transformers(session, model, expected, min_length=40)


@pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")
@pytest.mark.parametrize("family", ["t5", "marian", "longt5_tglobal"])
def test_each_precision_has_a_file_that_follows_our_runtime(family, tiny, exported):
    # A vocabulary this large makes the native engine screen its head.
    checkpoint = tiny(family, vocab_size=8200) if family == "t5" else tiny(family)
    folder = exported(checkpoint, ["fp16", "fp32", "int8", "int4"], single_file=True)
    graphs = json.loads((folder / "seq2onnx.json").read_text())["precisions"]
    names = {precision: files["single_file"] for precision, files in graphs.items()}
    assert list(names.values()) == ["model.onnx", "model_fp32.onnx", "model_int8.onnx", "model_int4.onnx"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for precision, name in names.items():
        # The integer ones round activations, which magnifies any difference between two engines.
        engine = "onnxruntime" if precision in ("int8", "int4") else None
        session, model = open_loop(folder / name), seq2onnx.load(folder, precision, engine=engine)
        for text, beams in zip(TEXTS, (1, 3, 1), strict=True):
            options = {"num_beams": beams, "max_new_tokens": 6}
            sequences, scores = run_loop(session, **tokenizer([text]), **options)
            assert sequences[0, 1:].tolist() == model.generate(text, **options).token_ids
            assert np.isfinite(scores).all()
