import pytest
from transformers import AutoTokenizer

from seq2onnx.errors import InputError, OptionError
from seq2onnx.tokenizer import Tokenizer
from tests.support.tokenizer_folders import TARGETS, checkpoint_folder, export_folder, exported, patch_json
from tests.support.vocabularies import write_marian

FRENCH = {"mbart": "fr_XX", "mbart50": "fr_XX", "m2m100": "fr", "nllb": "fra_Latn"}
FRENCH["plbart"] = "java"  # the nearest that it has
TEXT = "La maison est petite."


def code_id(reference, code):
    if code == "python":
        return reference.lang_code_to_id["__python__"]
    return reference.get_lang_id(code) if len(code) == 2 else reference.convert_tokens_to_ids(code)


@pytest.mark.parametrize(
    ("family", "config"), [*((family, {}) for family in TARGETS), ("nllb", {"legacy_behaviour": True})]
)
def test_language_codes_sit_where_transformers_puts_them(tmp_path, family, config):
    folder = checkpoint_folder(tmp_path, family, **config)
    source, target = FRENCH[family], TARGETS[family]
    ours = Tokenizer.load(export_folder(folder))
    theirs = AutoTokenizer.from_pretrained(folder, src_lang=source, tgt_lang=target)
    assert ours.encode([TEXT], source, target) == theirs([TEXT]).input_ids
    assert ours.encode_targets([TEXT], target) == theirs(text_target=[TEXT]).input_ids
    german = code_id(theirs, target)
    assert ours.languages.target_start(target, 2, None) == (
        (german, None) if family in ("mbart", "plbart") else (2, german)
    )


@pytest.mark.parametrize("family", TARGETS)
def test_languages_default_from_the_tokenizer_config(tmp_path, family):
    tokenizer = exported(tmp_path, family, src_lang=FRENCH[family], tgt_lang=TARGETS[family])
    assert tokenizer.encode([TEXT]) == tokenizer.encode([TEXT], FRENCH[family])
    assert tokenizer.encode_targets([TEXT]) == tokenizer.encode_targets([TEXT], TARGETS[family])
    assert tokenizer.languages.target_start(None, 2, None) == tokenizer.languages.target_start(
        TARGETS[family], 2, None
    )


@pytest.mark.parametrize(
    ("family", "key"), [("nllb", "forced_bos_token_id"), ("mbart", "decoder_start_token_id")]
)
def test_a_language_in_the_generation_settings_counts_as_the_target(tmp_path, family, key):
    folder = checkpoint_folder(tmp_path, family)
    theirs = AutoTokenizer.from_pretrained(folder)
    german, french = code_id(theirs, TARGETS[family]), code_id(theirs, FRENCH[family])
    patch_json(folder / "generation_config.json", **{key: german})
    ours = Tokenizer.load(folder)

    def start(code):
        return (code, None) if family == "mbart" else (2, code)

    assert ours.languages.target_start(None, *start(german)) == start(german)
    assert ours.languages.target_start(FRENCH[family], *start(german)) == start(french)
    assert ours.encode_targets([TEXT]) == ours.encode_targets([TEXT], TARGETS[family])


@pytest.mark.parametrize(
    ("family", "wrong", "right"),
    [
        ("nllb", "de", "deu_Latn"),
        ("nllb", "fra_latn", "fra_Latn"),
        ("mbart50", "de-DE", "de_DE"),
        ("m2m100", "deu_Latn", "de"),
        ("madlad", "deu", "de"),
    ],
)
def test_an_unknown_code_gets_the_nearest_ones(tmp_path, family, wrong, right):
    with pytest.raises(OptionError, match=rf"'{wrong}' is not .* nearest codes are {right}\b"):
        exported(tmp_path, family).encode([TEXT], tgt_lang=wrong)


@pytest.mark.parametrize(("family", "code", "tag"), [("madlad", "de", "<2de>"), ("marian", "deu", ">>deu<<")])
def test_a_tag_names_the_target_language(tmp_path, family, code, tag):
    folder = checkpoint_folder(tmp_path, family)
    if family == "marian":
        write_marian(folder, tags=(">>deu<<", ">>fr<<"))
    ours = Tokenizer.load(export_folder(folder))
    expected = AutoTokenizer.from_pretrained(folder)([f"{tag} {TEXT}"]).input_ids
    assert ours.encode([TEXT], tgt_lang=code) == expected
    assert ours.encode([TEXT], tgt_lang=tag) == expected
    assert ours.encode_samples([TEXT]) == AutoTokenizer.from_pretrained(folder)([TEXT]).input_ids
    assert ours.encode([f"{tag} {TEXT}"]) == expected
    assert ours.encode([f"{tag} {TEXT}"], tgt_lang=code) == expected
    assert (
        ours.languages.target_start(code, 0, None) == ours.languages.target_start(None, 0, None) == (0, None)
    )
    assert ours.encode([TEXT]) == ours.encode_samples([TEXT])
    with pytest.raises(InputError, match="Give only one"):
        ours.encode([f"{tag} {TEXT}"], tgt_lang="fr")
    with pytest.raises(OptionError, match="language tag 'fra' is not"):
        ours.encode([tag.replace(code, "fra") + TEXT])


def test_marian_needs_no_tag_for_the_varieties_of_its_one_language(tmp_path):
    write_marian(tmp_path, tags=(">>de<<", ">>de_CH<<"))
    assert (
        Tokenizer.load(tmp_path).encode([TEXT]) == AutoTokenizer.from_pretrained(tmp_path)([TEXT]).input_ids
    )


@pytest.mark.parametrize("family", ["t5", "bart", "marian"])
def test_a_language_for_a_model_without_any_is_refused(tmp_path, family):
    tokenizer = exported(tmp_path, family)
    with pytest.raises(OptionError, match="Leave src_lang out"):
        tokenizer.encode([TEXT], src_lang="fr")
    with pytest.raises(OptionError, match="Leave tgt_lang out"):
        tokenizer.languages.target_start("fr", 0, None)


def test_marian_accepts_its_own_pair(tmp_path):
    tokenizer = exported(tmp_path, "marian")
    assert tokenizer.encode([TEXT], "en", "de") == tokenizer.encode([TEXT])
