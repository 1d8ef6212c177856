"""Chooses a CTranslate2 model's tokenizer, and writes it as Transformers' files."""

import os
import re
import shutil
from pathlib import Path

from seq2onnx.convert.ctranslate2.settings import Vocabulary
from seq2onnx.errors import TokenizerError
from seq2onnx.formats.json_files import Json, write_json
from seq2onnx.sources.argos import Package, read_package
from seq2onnx.sources.hub import Source, read_json
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import FILE_NAMES, IMPORTED_KEY, Files, has_vocabulary

_SETTINGS = "tokenizer_config.json"
# A token that only one of Transformers' classes has, for files that do not name their class.
_CLASS_BY_TOKEN = {
    "eng_Latn": "Nllb",
    "__en__": "M2M100",
    "af_ZA": "MBart50",
    "en_XX": "MBart",
    "<mask_2>": "Pegasus",
}
_PIECES = r"[^./][^/]*\.(model|spm)"
_MOSES_CODES = r"[^/]*\.(bpe|codes)|(bpe\.?)?codes"


def write_tokenizer(
    folder: Path, holder: Source, vocabulary: Vocabulary, family: str, package: Package | None
) -> None:
    """Write into `folder` the tokenizer whose files `holder` has, numbered as the model's vocabulary is.

    The first choice is Transformers' files, then a SentencePiece model, then tokens between spaces.
    """
    files, settings = _transformers_files(holder, vocabulary, family)
    is_from_transformers = bool(files)
    if not is_from_transformers:
        files = dict(zip(("source.spm", "target.spm"), _piece_models(holder), strict=False))
        settings = _own_settings(vocabulary, bool(files), package)
    for name, path in files.items():
        shutil.copyfile(path, folder / name)
    pair = {"source_lang": package.from_code, "target_lang": package.to_code} if package else {}
    write_json(folder / _SETTINGS, settings | pair)
    # CTranslate2's users seldom keep vocab.json, since the model's own vocabulary says the same.
    has_id_file = re.match("Marian|M2M100|SMALL100", str(settings.get("tokenizer_class")))
    if (has_id_file or IMPORTED_KEY in settings) and "vocab.json" not in files:
        write_json(folder / "vocab.json", vocabulary.source)
        if vocabulary.source != vocabulary.target:
            write_json(folder / "target_vocab.json", vocabulary.target)
    try:
        tokenizer = Tokenizer.load(folder)
    except TokenizerError as error:
        cause = str(error).replace(f"{folder}{os.sep}", "its ")
        raise TokenizerError(f"The tokenizer in {holder.label} cannot be used: {cause}") from error
    if is_from_transformers:
        _check_numbering(holder, tokenizer, vocabulary)


def _transformers_files(holder: Source, vocabulary: Vocabulary, family: str) -> tuple[Files, Json]:
    """Find the files and the settings of a Transformers tokenizer. An Argos package never has one."""
    if read_package(holder):
        return {}, {}
    files, ids = holder.fetch_present(FILE_NAMES), vocabulary.source
    saved = read_json(holder, _SETTINGS) if _SETTINGS in files else {}
    kind = next((name for token, name in _CLASS_BY_TOKEN.items() if token in ids), None)
    if family == "t5":  # It numbers its sentinels backwards, and the converter names spare rows like them.
        kind, last = "T5", ids.get("<extra_id_0>", -1)
        saved.setdefault("extra_ids", sum(t.startswith("<extra_id_") and at <= last for t, at in ids.items()))
    is_configured = _SETTINGS in files and has_vocabulary(files, {})
    if not is_configured and not files.keys() & {"tokenizer.json", "merges.txt"}:
        # Where the class is plain from the model, a SentencePiece model is all that it needs.
        files = {"sentencepiece.bpe.model": models[0]} if kind and (models := _piece_models(holder)) else {}
    kind = kind or {"bart": "Bart", "marian": "Marian"}.get(family, "PreTrained")
    return files, saved | {"tokenizer_class": saved.get("tokenizer_class") or kind}


def _piece_models(holder: Source) -> list[Path]:
    """Fetch the SentencePiece models of the source and of the target. A CTranslate2 model may have none."""
    names = holder.files()
    pieces, moses = ("sentencepiece.model", "bpe.model") if read_package(holder) else (_PIECES, _MOSES_CODES)
    models, codes = ([n for n in names if re.fullmatch(each, n, re.IGNORECASE)] for each in (pieces, moses))
    if not models and codes:
        raise TokenizerError(
            f"{holder.label} uses Moses BPE ({codes[0]}), which seq2onnx cannot import. To tokenize texts "
            "yourself, export a folder that holds only model.bin, its config and its vocabularies."
        )
    if not models and not {"model.bin", "model/model.bin"} & set(names):
        raise TokenizerError(f"{holder.label} has no tokenizer. Name one that does with --tokenizer.")
    if len(models) < 2:
        return [*map(holder.fetch, models * 2)]
    sides = [[n for n in models if re.search(words, n.lower())] for words in ("source|src", "target|tgt|trg")]
    if [len(side) for side in sides] != [1, 1]:
        raise TokenizerError(
            f"{holder.label} has several SentencePiece models: {', '.join(models)}. Keep one, or name the "
            "two that the model uses source.spm and target.spm."
        )
    return [holder.fetch(side[0]) for side in sides]


def _own_settings(vocabulary: Vocabulary, has_pieces: bool, package: Package | None) -> Json:
    """Make the tokenizer_config.json for a SentencePiece model, or for tokens between spaces."""
    config, prefix = vocabulary.config, [package.target_prefix] if package and package.target_prefix else []
    # A Marian model from Transformers leaves the end token to its tokenizer. Argos would add none.
    ends = config.add_source_eos or (has_pieces and not package and vocabulary.zero_start is not None)
    frame = [[config.bos_token] * config.add_source_bos, [config.eos_token] * ends]
    settings: Json = {
        "unk_token": config.unk_token,
        "eos_token": config.eos_token,
        "pad_token": vocabulary.pad_token,
        "bos_token": config.bos_token if config.bos_token in vocabulary.target else None,
        "separate_vocabs": vocabulary.source != vocabulary.target,
    }
    if has_pieces and frame == [[], [config.eos_token]] and not prefix:
        return settings | {"tokenizer_class": "MarianTokenizer"}
    target = [prefix if config.decoder_start_token else [], [config.eos_token]]
    own = {"kind": "Pieces" if has_pieces else "Spaced", "source": frame, "target": target}
    return settings | {"additional_special_tokens": prefix, IMPORTED_KEY: own}


def _check_numbering(holder: Source, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
    """Refuse a Transformers tokenizer that would not give the model the ids that CTranslate2 gives it."""
    codec, config = tokenizer.codec, vocabulary.config
    before, after = tokenizer.languages.source_frame(None)
    faults = [
        f"the model's token {index} is {token!r}, and the tokenizer's is not"
        for token, index in vocabulary.source.items()
        # Converters fill the model's spare rows with tokens that the tokenizer lacks.
        if codec.token_id(token) != index and (codec.has_token(index) or codec.token_id(token) is not None)
    ]
    if tokenizer.config.kind.algorithm == "bytes":  # Transformers spells the bytes in another way
        faults = []
    if vocabulary.source != vocabulary.target and not tokenizer.config.values.get("separate_vocabs"):
        faults.append("the model has two vocabularies, and the tokenizer has one")
    if (config.add_source_bos and not before) or (config.add_source_eos and not after):
        faults.append("the model needs special tokens around its input, and the tokenizer does not add them")
    if faults:
        raise TokenizerError(
            f"The tokenizer in {holder.label} is not this model's: {faults[0]}. "
            "Name the model's own with --tokenizer."
        )
