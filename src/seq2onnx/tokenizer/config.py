"""A tokenizer's configuration, gathered from the several files and formats that hold it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from seq2onnx.errors import TokenizerError
from seq2onnx.formats.families import family_of, transformers_major
from seq2onnx.formats.json_files import Json, read_object
from seq2onnx.tokenizer import codes
from seq2onnx.tokenizer.pieces import has_only_a_slow_class

Files = Mapping[str, Path]

PIECE_FILES = ("spiece.model", "sentencepiece.bpe.model")
SENTENCEPIECE_FILES = (*PIECE_FILES, "source.spm", "target.spm", "tokenizer.model")
VOCABULARY_FILES = (
    *SENTENCEPIECE_FILES,
    "vocab.json",
    "target_vocab.json",
    "merges.txt",
    "vocab.txt",
    "dict.txt",
)
CONFIG_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# SMaLL-100 says that its tokenizer is M2M100's. Only this file, which is never read, tells them apart.
_SMALL100_FILE = "tokenization_small100.py"
FILE_NAMES = ("tokenizer.json", *VOCABULARY_FILES, *CONFIG_FILES, _SMALL100_FILE)

BYTE_LEVEL_KINDS = ("Bart", "Roberta", "Blenderbot")

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_BASIC = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_FAIRSEQ = {**_BASIC, "bos_token": "<s>", "sep_token": "</s>"}
_ROBERTA = {**_FAIRSEQ, "cls_token": "<s>", "mask_token": "<mask>"}
_BERT = {
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
    "do_lower_case": True,
    "model_input_names": ["input_ids", "attention_mask"],  # an encoder-decoder takes no token types
}
# By kind: the name of Transformers' class without "Tokenizer". The values are that class's own defaults.
_DEFAULTS: dict[str, Json] = {
    "T5": {**_BASIC, "extra_ids": 100},
    "ByT5": {**_BASIC, "extra_ids": 125},
    "Bart": _ROBERTA,
    "Roberta": _ROBERTA,
    "XLMRoberta": _ROBERTA,
    "MBart": {**_ROBERTA, "src_lang": "en_XX"},
    "MBart50": {**_ROBERTA, "src_lang": "en_XX"},
    "Nllb": {**_ROBERTA, "src_lang": "eng_Latn"},
    "M2M100": {**_FAIRSEQ, "src_lang": "en"},
    "Marian": _BASIC,
    "Blenderbot": _ROBERTA,
    "PLBart": {**_ROBERTA, "language_codes": "base", "clean_up_tokenization_spaces": True},
    "Barthez": _ROBERTA,
    "Bartpho": _ROBERTA,
    "Bert": {**_BERT, "unk_token": "[UNK]", "pad_token": "[PAD]", "tokenize_chinese_chars": True},
    "Albert": {**_BASIC, **_BERT, "bos_token": "[CLS]", "eos_token": "[SEP]"},
    "Gemma": {**_BASIC, "bos_token": "<bos>", "eos_token": "<eos>"},
    "Pegasus": {**_BASIC, "mask_token": "<mask_2>", "mask_token_sent": "<mask_1>", "offset": 103},
}
# Paths on the machine that saved the tokenizer, and keys that only Transformers 5 understands.
_DROPPED = ("name_or_path", "backend", "is_local", "model_specific_special_tokens")
# Our own key. An export always has a tokenizer.json, so its files alone no longer tell.
_SLOW_KEY = "seq2onnx_slow_tokenizer"
_SMALL100_KEY = "seq2onnx_small100_tokenizer"
# Encoders, whose tokenizers some models borrow.
_ENCODER_KINDS = {"xlm-roberta": "XLMRoberta", "bert": "Bert", "albert": "Albert"}


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched in the text before the rest is split."""

    content: str
    id: int | None = None
    special: bool = True
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False
    overrides: bool = False  # whether these flags replace the ones in tokenizer.json


@dataclass(frozen=True)
class TokenizerConfig:
    kind: str
    values: Json  # a tokenizer_config.json that Transformers 4 reads, with its defaults spelled out
    added: tuple[AddedToken, ...]  # those with an id first, in order

    @property
    def is_slow(self) -> bool:
        """Whether Transformers' slow class trained the model, and the fast one would differ."""
        return bool(self.values.get(_SLOW_KEY))

    @property
    def is_small100(self) -> bool:
        """M2M100's tokenizer, but with the target's code before the source and none before the target."""
        return bool(self.values.get(_SMALL100_KEY))

    @property
    def unknown_token(self) -> str:
        return content(self.values.get("unk_token") or "<unk>")

    @property
    def role_tokens(self) -> set[str]:
        """The end token, the pad token and so on."""
        return set(self.tokens_by_role.values())

    @property
    def tokens_by_role(self) -> dict[str, str]:
        return {role: content(self.values[role]) for role in _ROLES if self.values.get(role)}


def damaged(path: Path, cause: object) -> TokenizerError:
    return TokenizerError(
        f"{path} cannot be read ({cause}). Fetch it again (with `git lfs pull` in a clone), "
        "or name another tokenizer with --tokenizer."
    )


def read_tokenizer_config(files: Files, model_config: Json) -> TokenizerConfig:
    """`model_config` decides the kind when the tokenizer's files do not."""
    try:
        saved = _saved_values(files)
        kind = _kind(saved.get("tokenizer_class") or model_config.get("tokenizer_class"), model_config, files)
        if kind == "SMALL100" or saved.get(_SMALL100_KEY) or (kind == "M2M100" and _SMALL100_FILE in files):
            kind, saved = "M2M100", saved | {_SMALL100_KEY: True, "tgt_lang": saved.get("tgt_lang") or "en"}
        if kind == "Bert" and "tokenizer.json" not in files:  # the slow class's default
            saved.setdefault("clean_up_tokenization_spaces", True)
        if "tokenizer.json" in files and _is_for_transformers_5(model_config):  # which drops these flags
            saved = {
                key: value for key, value in saved.items() if key not in ("add_bos_token", "add_eos_token")
            }
        values = _complete(kind, saved)
        described = [
            token for token in saved.get("additional_special_tokens") or () if isinstance(token, dict)
        ]
        config = TokenizerConfig(kind, values, _added_tokens(kind, values, described, files))
        # BERT's two classes agree around added tokens, as neither keeps whitespace.
        return config if "tokenizer.json" in files or kind == "Bert" else _as_slow(config, files)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise TokenizerError(
            f"The tokenizer's configuration has a value that cannot be used ({error!r}). Correct "
            "tokenizer_config.json, or name another tokenizer with --tokenizer."
        ) from error


def has_vocabulary(files: Files, config: Json) -> bool:
    """ByT5 needs no file for it."""
    return (
        bool(files.keys() & {"tokenizer.json", *VOCABULARY_FILES})
        or read_tokenizer_config(files, config).kind == "ByT5"
    )


def content(token: str | Json) -> str:
    return token if isinstance(token, str) else str(token["content"])


def language_tokens(kind: str, values: Json) -> tuple[str, ...]:
    """The language tokens that every tokenizer of this kind has."""
    if kind == "M2M100":
        names = codes.WMT21 if values.get("language_codes") == "wmt21" else codes.M2M100
        return tuple(f"__{name}__" for name in names)
    if kind == "PLBart":
        names = {"base": codes.PLBART, "multi": codes.PLBART_MULTI}[values["language_codes"]]
        return tuple(f"__{name}__" for name in names)
    return {"MBart": codes.MBART, "MBart50": codes.MBART50, "Nllb": codes.NLLB}.get(kind, ())


def _saved_values(files: Files) -> Json:
    values = read_object(files["tokenizer_config.json"], damaged) if "tokenizer_config.json" in files else {}
    if "chat_template.jinja" in files:
        try:
            values["chat_template"] = files["chat_template.jinja"].read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise damaged(files["chat_template.jinja"], error) from error
    extra = values.pop("extra_special_tokens", None)
    if "special_tokens_map.json" in files and "added_tokens_decoder" not in values:
        older = read_object(files["special_tokens_map.json"], damaged)
        key = "additional_special_tokens"
        listed = [*(values.get(key) or ()), *(older.get(key) or ())]
        values |= {name: value for name, value in older.items() if value is not None}
        values |= {key: listed} if listed else {}
        extra = values.pop("extra_special_tokens", None) or extra
    if isinstance(extra, list):  # Transformers 5's name for the additional special tokens
        known = values.get("additional_special_tokens") or []
        values["additional_special_tokens"] = known + [token for token in extra if token not in known]
    elif extra:
        values["extra_special_tokens"] = extra
    return {key: value for key, value in values.items() if key not in _DROPPED and not key.endswith("_file")}


def _is_for_transformers_5(model_config: Json) -> bool:
    return transformers_major(model_config) >= 5 or model_config.get("model_type") == "t5gemma2"


def _kind(class_name: str | None, model_config: Json, files: Files) -> str:
    if class_name:
        name = class_name.removesuffix("Fast").removesuffix("Tokenizer")
        return {"MT5": "T5", "TokenizersBackend": "PreTrained"}.get(name, name)
    if borrowed := _ENCODER_KINDS.get(str(model_config.get("model_type"))):
        return borrowed
    if files.keys() & VOCABULARY_FILES == {"vocab.txt"} and "tokenizer.json" not in files:
        return "Bert"
    kind = family.tokenizer if (family := family_of(model_config)) else "PreTrained"
    if kind == "M2M100" and "vocab.json" not in files:
        return "Nllb"
    return (
        "T5" if kind == "PreTrained" and "spiece.model" in files and "tokenizer.json" not in files else kind
    )


def _complete(kind: str, saved: Json) -> Json:
    # transformers.js cleans up spaces unless it is told not to; Transformers does the opposite.
    values = {"clean_up_tokenization_spaces": False, **_DEFAULTS.get(kind, {}), **saved}
    values["clean_up_tokenization_spaces"] = bool(values["clean_up_tokenization_spaces"])
    values["tokenizer_class"] = f"{kind}Tokenizer"
    if kind == "PreTrained" or _SMALL100_KEY in values:  # M2M100's class would add the source's code
        values["tokenizer_class"] = "PreTrainedTokenizerFast"
        values.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if "src_lang" in _DEFAULTS.get(kind, {}):
        values["src_lang"] = values["src_lang"] or _DEFAULTS[kind]["src_lang"]
    if kind == "PLBart" and values["language_codes"] == "multi":
        values["src_lang"] = values.get("src_lang") or "en_XX"
    if kind == "T5" and values.get("add_prefix_space") is not False:
        # With this key Transformers converts spiece.model again, and with null it drops the first "▁".
        values.pop("add_prefix_space", None)
    for role in _ROLES:
        if isinstance(values.get(role), dict):
            values[role] = {**values[role], "__type": "AddedToken"}
    if special := _additional_tokens(kind, values):
        values["additional_special_tokens"] = special
    return values


def _additional_tokens(kind: str, values: Json) -> list[str]:
    listed = [content(token) for token in values.get("additional_special_tokens") or ()]
    if kind in ("T5", "ByT5"):
        is_complete = any("<extra_id_" in token for token in listed)
    else:
        is_complete = bool(listed) and kind in ("Pegasus", "Nllb")
    return list(dict.fromkeys(listed if is_complete else listed + _usual_tokens(kind, values)))


def _usual_tokens(kind: str, values: Json) -> list[str]:
    """The additional special tokens that every tokenizer of this kind has."""
    if kind in ("T5", "ByT5"):
        return [f"<extra_id_{index}>" for index in range(values["extra_ids"])]
    if kind == "Pegasus":
        unused = [f"<unk_{index}>" for index in range(2, values["offset"])]
        return [content(values["mask_token_sent"]), *unused] if values["mask_token_sent"] else unused
    return list(language_tokens(kind, values))


def _added_tokens(kind: str, values: Json, described: list[Json], files: Files) -> tuple[AddedToken, ...]:
    """`described` holds the additional special tokens that were saved with their flags."""
    special: dict[str, AddedToken] = {}
    for role in _ROLES:
        if saved := values.get(role):
            strips = kind == "ByT5"
            takes_space = role == "mask_token" and kind not in ("Pegasus", "Bert")
            plain = AddedToken(content(saved), lstrip=strips or takes_space, rstrip=strips)
            special.setdefault(content(saved), plain if isinstance(saved, str) else _parse(saved, None, True))
    special |= {content(saved): replace(_parse(saved, None, True), overrides=True) for saved in described}
    for name in values.get("additional_special_tokens") or ():
        strips = kind == "T5" and name.startswith("<extra_id_") and "tokenizer.json" not in files
        special.setdefault(name, AddedToken(name, lstrip=strips, rstrip=strips))

    numbered = []
    if "added_tokens_decoder" in values:
        for index, saved in values["added_tokens_decoder"].items():
            numbered.append(replace(_parse(saved, int(index), saved["content"] in special), overrides=True))
    elif "added_tokens.json" in files:
        for name, index in read_object(files["added_tokens.json"], damaged).items():
            token = special.get(name) or AddedToken(name, special=False, normalized=True)
            numbered.append(replace(token, id=int(index)))
    numbered.sort(key=lambda token: token.id or 0)
    names = {token.content for token in numbered}
    tokens = (*numbered, *(token for name, token in special.items() if name not in names))
    return tuple(token for token in tokens if token.content)


def _as_slow(config: TokenizerConfig, files: Files) -> TokenizerConfig:
    """Only a slow tokenizer saves no tokenizer.json, and it finds added tokens before it normalizes."""
    usual = {*config.role_tokens, *_usual_tokens(config.kind, config.values)}
    is_extended = any(token.content not in usual for token in config.added)
    is_slow = is_extended or any(has_only_a_slow_class(files[name]) for name in PIECE_FILES if name in files)
    values = config.values | {_SLOW_KEY: True} if is_slow else config.values
    added = tuple(replace(token, normalized=False, overrides=True) for token in config.added)
    return TokenizerConfig(config.kind, values, added)


def _parse(saved: Json, index: int | None, special: bool) -> AddedToken:
    special = special or bool(saved.get("special"))
    flags = {name: bool(saved.get(name)) for name in ("lstrip", "rstrip", "single_word")}
    return AddedToken(
        saved["content"], index, special, normalized=saved.get("normalized", not special), **flags
    )
