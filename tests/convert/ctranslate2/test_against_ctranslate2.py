"""An imported model gives the tokens and scores of the real library, in float32."""

import json
import shutil

import ctranslate2
import numpy as np
import pytest
import sentencepiece
import transformers
from ctranslate2.specs import Activation

import seq2onnx
from seq2onnx.convert import reference
from seq2onnx.convert.ctranslate2 import ImportedModel
from seq2onnx.sources.hub import locate
from seq2onnx.tokenizer.config import FILE_NAMES
from seq2onnx.verify.references import open_reference
from tests.support import tiny
from tests.support.ctranslate2_models import (
    CAPITALS,
    LETTERS,
    SPACED,
    argos_package,
    convert,
    opennmt_spec,
    opus_mt_folder,
    save,
    save_as_version,
    translate_as_argos,
)
from tests.support.tokenizer_folders import TARGETS, patch_json
from tests.support.vocabularies import ENGLISH, train_pieces

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")

STEPS = 12
# CTranslate2 gives both stacks the encoder's heads, and reads keys that only published configs have.
_BART = {"encoder_attention_heads": 3, "normalize_before": False}
CONFIGS = {
    **{family: {} for family in ("t5", "t5v1_1", "umt5")},
    **dict.fromkeys(("bart", "marian", "m2m100", "nllb"), _BART),
    "mbart": _BART | {"normalize_before": True},
    "mbart50": _BART | {"normalize_before": True, "tokenizer_class": "MBart50Tokenizer"},
    "pegasus": _BART | {"normalize_before": True, "normalize_embedding": False},
}


def imported(folder, **options):
    return seq2onnx.load(seq2onnx.export(folder, folder.with_name("export"), check=False, **options))


def target_tokens(folder):
    (path,) = [*folder.glob("shared_vocabulary.*"), *folder.glob("target_vocabulary.*")]
    text = path.read_text(encoding="utf-8")
    return json.loads(text) if path.suffix == ".json" else text.splitlines()


def assert_same_as_ctranslate2(model, folder, texts, sources, prefix=(), unscored=0, **options):
    """Compare the greedy tokens, and each one's log-probability. `unscored` tokens only start the decoder."""
    translator, tokens = ctranslate2.Translator(str(folder), compute_type="float32"), target_tokens(folder)
    expected = translator.translate_batch(
        sources, [list(prefix)] * len(texts), beam_size=1, max_decoding_length=STEPS, return_end_token=True
    )
    outputs = [result.hypotheses[0] for result in expected]
    results = model.generate(texts, max_new_tokens=STEPS, logprobs=0, **options)
    assert [[tokens[index] for index in result.token_ids] for result in results] == outputs
    assert len({token for output in outputs for token in output}) > 3, "the model is too dull to prove much"
    scores = translator.score_batch(sources, [[*prefix[:unscored], *output] for output in outputs])
    for result, score in zip(results, scores, strict=True):
        np.testing.assert_allclose(result.token_logprobs, score.log_probs[:-1], atol=2e-4, rtol=1e-4)
    return results, outputs


def assert_same_on_spaced_tokens(folder, **options):
    sources = [text.split() for text in SPACED]
    results, outputs = assert_same_as_ctranslate2(imported(folder), folder, SPACED, sources, **options)
    assert [result.text for result in results] == [" ".join(o).removesuffix(" </s>") for o in outputs]


@pytest.mark.parametrize("family", CONFIGS)
def test_each_family_from_transformers(family, tmp_path):
    checkpoint = tiny.checkpoint(family, **CONFIGS[family])
    folder, tokenizer = (
        convert(checkpoint, tmp_path / "ct2"),
        transformers.AutoTokenizer.from_pretrained(checkpoint),
    )
    for name in FILE_NAMES:
        if (checkpoint / name).exists():
            shutil.copy(checkpoint / name, folder)
    sources = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(ENGLISH)["input_ids"]]
    if family == "mbart50":  # its tokenizer has no such token, and CTranslate2 cannot read a null
        patch_json(folder / "config.json", bos_token="<s>")
    language = TARGETS.get(family)
    prefix = [{"de": "__de__"}.get(language, language)] if language else []
    model, starts = imported(folder), int(family == "mbart")
    results, _ = assert_same_as_ctranslate2(
        model, folder, ENGLISH, sources, prefix, starts, tgt_lang=language
    )
    ids = [result.token_ids for result in results]
    assert [result.text for result in results] == tokenizer.batch_decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("family", "kept"),
    [
        ("t5", "spiece.model"),
        ("t5", "tokenizer.json"),
        ("nllb", "sentencepiece.bpe.model"),
        ("m2m100", "sentencepiece.bpe.model"),
        ("marian", "*.spm"),
        ("bart", None),
    ],
)
def test_a_part_of_the_tokenizers_files_or_a_named_tokenizer_is_enough(family, kept, tmp_path):
    checkpoint = tiny.checkpoint(family, **CONFIGS[family])
    folder = convert(checkpoint, tmp_path / "ct2")
    for path in checkpoint.glob(kept) if kept else ():
        shutil.copy(path, folder)
    tokenizer = imported(folder, tokenizer=None if kept else checkpoint).runner.tokenizer
    assert (
        tokenizer.encode(ENGLISH) == transformers.AutoTokenizer.from_pretrained(checkpoint)(ENGLISH).input_ids
    )


@pytest.mark.parametrize("activation", ["swish", "gelu"])
def test_opus_mts_own_files(activation, tmp_path):
    folder = opus_mt_folder(tmp_path / "ct2", activation)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=train_pieces())
    sources = pieces.encode(ENGLISH, out_type=str)
    results, outputs = assert_same_as_ctranslate2(imported(folder), folder, ENGLISH, sources)
    assert [result.text for result in results] == [pieces.decode_pieces(o).strip() for o in outputs]


@pytest.mark.parametrize(
    "architecture",
    [
        {},
        {"pre_norm": False, "activation": Activation.GELU},
        {"rms_norm": True, "ffn_glu": True, "activation": Activation.SWISH, "no_final_norm": True},
    ],
    ids=["standard", "post-norm", "gated"],
)
def test_opennmts_transformer(architecture, tmp_path):
    # In OpenNMT-py, a source vocabulary may have no start or end token.
    spec = opennmt_spec(LETTERS if architecture else LETTERS[:2] + LETTERS[4:], CAPITALS, **architecture)
    if architecture:
        spec.config.add_source_bos = spec.config.add_source_eos = True
        spec.config.layer_norm_epsilon = 0.01
    assert_same_on_spaced_tokens(save(spec, tmp_path / "ct2"))


@pytest.mark.parametrize("quantization", ["float16", "bfloat16", "int16", "int8", "int8_float16"])
def test_each_data_type(quantization, tmp_path):
    spec = opennmt_spec(LETTERS, LETTERS)
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight  # which is saved as an alias
    assert_same_on_spaced_tokens(save(spec, tmp_path / "ct2", quantization))


@pytest.mark.parametrize(
    ("version", "quantization", "flags"),
    [
        (2, "int16", {}),
        (3, "int8", {}),
        (4, "float16", {"with_source_bos": 1, "with_source_eos": 1}),
        (5, None, {"with_source_eos": 1, "with_target_bos": 0}),
    ],
)
def test_each_older_binary_version(version, quantization, flags, tmp_path):
    # OpenNMT-tf leaves the unknown token out of the file, and gives it the last row.
    spec = opennmt_spec([*LETTERS[1:], "<unk>"], CAPITALS)
    folder = save_as_version(spec, tmp_path / "ct2", version, quantization, **flags)
    (folder / "source_vocabulary.txt").write_bytes("\r\n".join([*LETTERS[1:], ""]).encode())
    assert_same_on_spaced_tokens(folder)
    found, source = open_reference(locate(folder)), [4, 2, 5, 2]
    expected = reference.logits(ImportedModel(locate(folder)).spec, source, [1, 7, 0, 9])
    assert found.kind == "ctranslate2"
    np.testing.assert_allclose(found.logits(source, [1, 7, 0, 9]), expected, atol=1e-3)


@pytest.mark.parametrize("prefix", ["", "__de__"])
def test_an_argos_package_gives_argos_own_hypotheses(prefix, tmp_path):
    folder = argos_package(tmp_path / "unpacked", target_prefix=prefix)
    model = seq2onnx.load(argos_package(tmp_path / "en_de.argosmodel", target_prefix=prefix))
    expected = translate_as_argos(folder, ENGLISH, hypotheses=4)
    results = model.generate(ENGLISH, num_return_sequences=4)
    assert len({len(result.token_ids) for result in results}) > 2
    for result, hypotheses in zip(results, expected, strict=True):
        assert [each.text for each in result.hypotheses] == [text for text, _ in hypotheses]
        assert [each.score for each in result.hypotheses] == pytest.approx(
            [s for _, s in hypotheses], abs=1e-3
        )
    assert seq2onnx.load(folder).generate(ENGLISH[0], src_lang="en", tgt_lang="de").text == expected[0][0][0]

    translator = ctranslate2.Translator(str(folder / "model"))
    pieces = sentencepiece.SentencePieceProcessor(model_proto=train_pieces())
    source, target = pieces.encode(ENGLISH[:2], out_type=str)
    (scored,) = translator.score_batch([source], [[prefix] * bool(prefix) + target])
    assert model.score(*ENGLISH[:2])[0].token_logprobs == pytest.approx(scored.log_probs, abs=1e-3)


@pytest.mark.external
def test_t5_small_converted_and_imported_gives_transformers_tokens(tmp_path):
    from tests.consumers.optimum_models import load_in_optimum
    from tests.consumers.oracle import PROMPTS, T5, oracle_for

    folder, oracle = convert(T5, tmp_path / "ct2"), oracle_for(T5)
    export = seq2onnx.export(folder, tmp_path / "export", tokenizer=T5)
    expected = oracle.ids(PROMPTS, max_new_tokens=40)
    results = seq2onnx.load(export).generate(PROMPTS, max_new_tokens=40)
    assert [[0, *result.token_ids] for result in results] == list(map(oracle.until_end, expected))
    assert load_in_optimum(export).generate(**oracle.encode(PROMPTS), max_new_tokens=40).tolist() == expected
