"""Language codes, and the pairs that each kind of model offers."""

from types import SimpleNamespace

import pytest

from seq2onnx.cli.serve import _language_pairs
from seq2onnx.errors import OptionError
from seq2onnx.formats.language_codes import M2M100, MBART50, NLLB
from seq2onnx.server.config import Config
from seq2onnx.server.languages import ModelLanguages, closest, iso_code, language_name
from seq2onnx.server.planning import Planner
from seq2onnx.tokenizer import Tokenizer
from tests.support.copying import copying_model
from tests.support.tokenizer_folders import exported, patch_json
from tests.support.vocabularies import write_marian, write_tokenizer


def languages_of(tokenizer, declared=(), is_classifier=False):
    return ModelLanguages(SimpleNamespace(tokenizer=tokenizer, is_classifier=is_classifier), declared)


@pytest.mark.parametrize(
    "iso, spellings",
    {
        "de": "de DE deu ger de_DE deu_Latn",
        "en": "en_XX eng_Latn",
        "ar": "ar_AR arb_Arab",
        "ko": "ko_KR kor_Hang",
        "nb": "no nb nob_Latn",
        "tl": "tl_XX tgl_Latn fil",
        "sr-Latn": "srp_Latn sr-latn",
        "pt-BR": "pb pt_BR pt-br",
        "zh-Hans": "zh zh_CN zho_Hans cmn_Hans zh-Hans",
        "zh-Hant": "zt zh-TW zho_Hant zh-Hant-TW",
        None: "auto mul roa ROMANCE python <triplet> de- xx",
    }.items(),
)
def test_every_spelling_of_a_language_has_one_iso_code(iso, spellings):
    assert {iso_code(code) for code in spellings.split()} == {iso}


@pytest.mark.parametrize("codes", [NLLB, M2M100, MBART50], ids=["nllb", "m2m100", "mbart50"])
def test_no_published_code_is_lost_or_merged(codes):
    listed = {iso_code(code) for code in codes} - {None}
    assert len(listed) == len(codes)
    assert all(closest(code, listed) == code and language_name(code) for code in listed)


def test_a_near_variety_will_do_but_never_another_script():
    known = ["de", "pt-BR", "sr", "zh-Hant"]
    asked = ["de-AT", "pt", "zh", "zh-Hans", "zh-CN", "sr-Latn", "fr"]
    assert [closest(code, known) for code in asked] == ["de", "pt-BR", "zh-Hant", None, None, None, None]
    assert [language_name(code) for code in ("de", "pt-BR")] == ["German", "Brazilian Portuguese"]


@pytest.mark.parametrize(
    "family, count, codes",
    [
        ("nllb", None, {"src_lang": "deu_Latn", "tgt_lang": "fra_Latn"}),
        ("mbart50", 52, {"src_lang": "de_DE", "tgt_lang": "fr_XX"}),
        ("m2m100", 100, {"src_lang": "de", "tgt_lang": "fr"}),
        ("madlad", 4, {"tgt_lang": "fr"}),
    ],
)
def test_a_multilingual_model_offers_every_pair_in_its_own_codes(tmp_path, family, count, codes):
    tokenizer = exported(tmp_path, family)
    languages = languages_of(tokenizer)
    assert len(languages.targets_of) == len(languages.targets_of["de"]) == (count or len(NLLB))
    assert languages.options("de", "fr") == {"task": "translation_de_to_fr"} | codes
    assert languages_of(tokenizer, [("deu", "fr-FR")]).targets_of == {"de": ["fr"]}
    assert languages_of(tokenizer, is_classifier=True).targets_of == {}
    with pytest.raises(OptionError, match=r"no language 'tlh'\. It has .*de, "):
        languages_of(tokenizer, [("de", "tlh")])


@pytest.mark.parametrize(
    "saved, tags, declared, pairs, tag",
    [
        (("en", "de"), (), (), {"en": ["de"]}, None),
        (("en", "zt"), (), (), {"en": ["zh-Hant"]}, None),
        (("en", "roa"), (">>fra<<", ">>spa<<"), (), {"en": ["es", "fr"]}, "fra"),
        (("ROMANCE", "en"), (), (), {}, None),
        (("ROMANCE", "en"), (), [("fr", "en"), ("es", "en")], {"fr": ["en"], "es": ["en"]}, None),
    ],
)
def test_a_marian_model_offers_its_own_pair_or_its_tags(tmp_path, saved, tags, declared, pairs, tag):
    write_marian(tmp_path, tags)
    patch_json(tmp_path / "tokenizer_config.json", source_lang=saved[0], target_lang=saved[1])
    languages = languages_of(Tokenizer.load(tmp_path), declared)
    assert {source: sorted(targets) for source, targets in languages.targets_of.items()} == pairs
    assert languages.options("en", "fr").get("tgt_lang") == tag


def test_t5_offers_its_presets_and_flags_win_over_all_but_their_prefix(tmp_path):
    write_tokenizer(tmp_path, "t5")
    assert languages_of(Tokenizer.load(tmp_path)).targets_of == {}
    presets = {
        "summarization": {},
        "translation_en_to_de": {"prefix": "a: ", "num_beams": 4, "max_length": 30},
        "translation_en_to_ro": {},
    }
    patch_json(tmp_path / "config.json", model_type="t5", task_specific_params=presets)
    languages = languages_of(Tokenizer.load(tmp_path))
    assert languages.targets_of == {"en": ["de", "ro"]}
    planner = Planner(copying_model(tmp_path).runner, Config(options={"num_beams": 2, "prefix": "b: "}))
    options = planner.translation_settings(*languages.options("en", "de").items()).options
    assert (options.prefix, options.num_beams, options.max_length) == ("a: ", 2, 30)


def test_the_flag():
    assert _language_pairs(["en:de, fr"], ["a"]) == {"a": [("en", "de"), ("en", "fr")]}
    assert _language_pairs(["lr=3=fr:en", "lr=3=es:en"], ["a", "lr=3"]) == {
        "lr=3": [("fr", "en"), ("es", "en")]
    }
    for wrong in ("en:de", "c=en:de", "a=en-de"):
        with pytest.raises(OptionError, match="The names are a, b"):
            _language_pairs([wrong], ["a", "b"])
