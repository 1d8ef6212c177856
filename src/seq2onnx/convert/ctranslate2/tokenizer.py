"""Chooses a CTranslate2 model's tokenizer, and writes it as Transformers' files."""

import re
import shutil
from pathlib import Path

from seq2onnx.convert.ctranslate2.settings import Vocabulary
from seq2onnx.errors import TokenizerError
from seq2onnx.formats.json_files import Json, write_json
from seq2onnx.sources.argos import Package, read_package
from seq2onnx.sources.hub import Source, read_json
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import FILE_NAMES, IMPORTED_KEY, has_vocabulary

_SETTINGS = "tokenizer_config.json"
# A token that only one of Transformers' classes has, for files that do not name their class.
_CLASS_BY_TOKEN = {
    "eng_Latn": "Nllb",
    "__en__": "M2M100",
    "af_ZA": "MBart50",
    "en_XX": "MBart",
    "<mask_2>": "Pegasus",
}
_PIECE_MODEL = re.compile(r"[^./][^/]*\.(model|spm)", re.IGNORECASE)
_MOSES_CODES = re.compile(r"[^/]*\.(bpe|codes)|(bpe\.?)?codes", re.IGNORECASE)


def write_tokenizer(
    folder: Path, holder: Source, vocabulary: Vocabulary, family: str, package: Package | None
) -> None:
    """Write into `folder` the tokenizer whose files `holder` has, numbered as the model's vocabulary is.

    The first choice is Transformers' files, then a SentencePiece model, then tokens between spaces.
    """
    names, is_argos = holder.files(), read_package(holder) is not None
    models = _piece_models(holder, is_argos)
    kind = next((name for token, name in _CLASS_BY_TOKEN.items() if token in vocabulary.source), None)
    kind = kind or ("T5" if family == "t5" else None)
    last = vocabulary.source.get("<extra_id_0>", -1)  # T5 numbers these backwards, and spare rows follow
    sentinels = sum(token.startswith("<extra_id_") and at <= last for token, at in vocabulary.source.items())
    files = {} if is_argos else holder.fetch_present(FILE_NAMES)
    saved = read_json(holder, _SETTINGS) if _SETTINGS in files else {}
    if {"tokenizer.json", "merges.txt"} & files.keys() or (saved and has_vocabulary(files, {})):
        kind = kind or {"bart": "Bart", "marian": "Marian"}.get(family, "PreTrained")
    elif kind and models and not is_argos:
        files["sentencepiece.bpe.model"] = holder.fetch(models[0])
    else:
        if not models and (codes := next(filter(_MOSES_CODES.fullmatch, names), None)):
            raise _moses(holder, codes)
        if not models and "model.bin" not in names and not is_argos:
            raise TokenizerError(f"{holder.label} has no tokenizer. Name one that does with --tokenizer.")
        files = dict(zip(("source.spm", "target.spm"), map(holder.fetch, models), strict=False))
        kind, saved = None, _own_settings(vocabulary, bool(models), package)
    for name, path in files.items():
        shutil.copyfile(path, folder / name)
    saved |= {"source_lang": package.from_code, "target_lang": package.to_code} if package else {}
    saved = {"extra_ids": sentinels} | saved if kind == "T5" else saved
    write_json(folder / _SETTINGS, saved | {"tokenizer_class": saved.get("tokenizer_class") or kind})
    # CTranslate2's users seldom keep vocab.json, since the model's own vocabulary says the same.
    needs_ids = kind is None or re.match("Marian|M2M100|SMALL100", str(saved.get("tokenizer_class") or kind))
    if needs_ids and "vocab.json" not in files:
        write_json(folder / "vocab.json", _in_order(vocabulary.source))
        if vocabulary.source != vocabulary.target:
            write_json(folder / "target_vocab.json", _in_order(vocabulary.target))
    if kind:
        _check_numbering(holder, Tokenizer.load(folder), vocabulary)


def _piece_models(holder: Source, is_argos: bool) -> list[str]:
    """Name the SentencePiece models of the source and of the target, or return no names if there are none."""
    names = holder.files()
    if is_argos and "sentencepiece.model" not in names and "bpe.model" in names:
        raise _moses(holder, "bpe.model")
    models = [n for n in names if (n == "sentencepiece.model" if is_argos else _PIECE_MODEL.fullmatch(n))]
    if len(models) < 2:
        return models * 2
    sides = [[n for n in models if re.search(words, n.lower())] for words in ("source|src", "target|tgt|trg")]
    if [len(side) for side in sides] != [1, 1]:
        raise TokenizerError(
            f"{holder.label} has several SentencePiece models: {', '.join(models)}. Keep one, or name the "
            "two that the model uses source.spm and target.spm."
        )
    return [side[0] for side in sides]


def _moses(holder: Source, name: str) -> TokenizerError:
    return TokenizerError(
        f"{holder.label} uses Moses BPE ({name}), which seq2onnx cannot import. To tokenize texts yourself, "
        "export a folder that holds only model.bin, its config and its vocabularies."
    )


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


def _in_order(ids: dict[str, int]) -> dict[str, int]:
    return dict(sorted(ids.items(), key=lambda item: item[1]))


def _check_numbering(holder: Source, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
    """Refuse a Transformers tokenizer that would not give the model the ids that CTranslate2 gives it."""
    codec, config = tokenizer.codec, vocabulary.config
    before, after = tokenizer.languages.source_frame(None)
    faults = [
        f"the model's token {index} is {token!r}, and the tokenizer's is not"
        for token, index in _in_order(vocabulary.source).items()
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
