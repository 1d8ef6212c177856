"""Gathers a tokenizer's configuration from the several files and formats that hold it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from seq2onnx.errors import TokenizerError
from seq2onnx.formats.families import family_of, transformers_major
from seq2onnx.formats.json_files import Json, read_object
from seq2onnx.formats.tokenizer_kinds import PIECE_FILES, TokenizerKind, kind_named
from seq2onnx.tokenizer.pieces import has_only_a_slow_class

Files = Mapping[str, Path]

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

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# Paths on the machine that saved the tokenizer, and keys that only Transformers 5 understands.
_DROPPED = ("name_or_path", "backend", "is_local", "model_specific_special_tokens")
# Our own key. An export always has a tokenizer.json, so its files alone no longer tell.
_SLOW_KEY = "seq2onnx_slow_tokenizer"
_SMALL100_KEY = "seq2onnx_small100_tokenizer"
# For a tokenizer that Transformers has no class for: its "kind", and the tokens before and after a "source"
# and a "target".
IMPORTED_KEY = "seq2onnx_imported_tokenizer"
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
    """A tokenizer's class, settings and added tokens, whichever files they were saved in."""

    kind: TokenizerKind
    values: Json  # a tokenizer_config.json that Transformers 4 reads, with its defaults spelled out
    added: tuple[AddedToken, ...]  # those with an id first, in order

    @property
    def is_slow(self) -> bool:
        """Whether Transformers' slow class trained the model, and the fast one would differ."""
        return bool(self.values.get(_SLOW_KEY))

    @property
    def is_small100(self) -> bool:
        """Whether this is SMaLL-100's tokenizer: M2M100's, but with the target's code before the source."""
        return bool(self.values.get(_SMALL100_KEY))

    @property
    def unknown_token(self) -> str:
        """The token that stands for text which the vocabulary lacks."""
        return content(self.values.get("unk_token") or "<unk>")

    @property
    def frame(self) -> tuple[list[str], list[str]]:
        """The special tokens that the tokenizer's class puts around a text, apart from language codes."""
        if imported := self.values.get(IMPORTED_KEY):
            return imported["source"][0], imported["source"][1]
        before = [content(self.values[self.kind.opening])] if self.kind.opening else []
        return before, [content(self.values[self.kind.closing])]

    @property
    def usual_tokens(self) -> list[str]:
        """The additional special tokens that the tokenizer's class always has, such as T5's sentinels."""
        return _usual_tokens(self.kind, self.values)

    @property
    def tokens_by_role(self) -> dict[str, str]:
        """The special tokens under the names of their roles, such as "eos_token"."""
        return {role: content(self.values[role]) for role in _ROLES if self.values.get(role)}


def damaged(path: Path, cause: object) -> TokenizerError:
    """Make the error for a tokenizer's file that cannot be read."""
    return TokenizerError(
        f"{path} cannot be read ({cause}). Fetch it again (with `git lfs pull` in a clone), "
        "or name another tokenizer with --tokenizer."
    )


def read_text(path: Path) -> str:
    """Read one of a tokenizer's text files."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise damaged(path, error) from error


def read_tokenizer_config(files: Files, model_config: Json) -> TokenizerConfig:
    """Read a tokenizer's configuration. `model_config` decides its class when its own files do not."""
    try:
        saved = _saved_values(files)
        name = _name(saved.get("tokenizer_class") or model_config.get("tokenizer_class"), model_config, files)
        if name == "SMALL100" or saved.get(_SMALL100_KEY) or (name == "M2M100" and _SMALL100_FILE in files):
            name, saved = "M2M100", saved | {_SMALL100_KEY: True, "tgt_lang": saved.get("tgt_lang") or "en"}
        kind = kind_named(saved[IMPORTED_KEY]["kind"] if IMPORTED_KEY in saved else name)
        if kind.algorithm == "word_piece" and "tokenizer.json" not in files:  # the slow class's default
            saved.setdefault("clean_up_tokenization_spaces", True)
        if "tokenizer.json" in files and _is_for_transformers_5(model_config):  # which drops these flags
            saved.pop("add_bos_token", None)
            saved.pop("add_eos_token", None)
        values = _complete(kind, saved)
        config = TokenizerConfig(kind, values, _added_tokens(kind, values, saved, files))
        # BERT's two classes agree around added tokens, as neither keeps whitespace.
        is_fast = "tokenizer.json" in files or kind.algorithm == "word_piece"
        return config if is_fast else _as_slow(config, files)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise TokenizerError(
            f"The tokenizer's configuration has a value that cannot be used ({error!r}). Correct "
            "tokenizer_config.json, or name another tokenizer with --tokenizer."
        ) from error


def has_vocabulary(files: Files, config: Json) -> bool:
    """Tell whether these files hold a vocabulary, or belong to ByT5, which needs none."""
    return (
        bool(files.keys() & {"tokenizer.json", *VOCABULARY_FILES})
        or read_tokenizer_config(files, config).kind.algorithm == "bytes"
    )


def content(token: str | Json) -> str:
    """Return the text of a token that was saved either as a string or as an object with flags."""
    return token if isinstance(token, str) else str(token["content"])


def _saved_values(files: Files) -> Json:
    """Merge the saved configuration files into one tokenizer_config.json in Transformers 4's form."""
    values = read_object(files["tokenizer_config.json"], damaged) if "tokenizer_config.json" in files else {}
    if "chat_template.jinja" in files:
        values["chat_template"] = read_text(files["chat_template.jinja"])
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


def _name(class_name: str | None, model_config: Json, files: Files) -> str:
    """Return a tokenizer's class name without "Tokenizer": the saved one, or else an inferred one."""
    if class_name:
        name = class_name.removesuffix("Fast").removesuffix("Tokenizer")
        return {"MT5": "T5", "TokenizersBackend": "PreTrained"}.get(name, name)
    if borrowed := _ENCODER_KINDS.get(str(model_config.get("model_type"))):
        return borrowed
    if files.keys() & VOCABULARY_FILES == {"vocab.txt"} and "tokenizer.json" not in files:
        return "Bert"
    if not (family := family_of(model_config)):
        return "T5" if "spiece.model" in files and "tokenizer.json" not in files else "PreTrained"
    return "Nllb" if family.tokenizer == "M2M100" and "vocab.json" not in files else family.tokenizer


def _complete(kind: TokenizerKind, saved: Json) -> Json:
    """Spell out the defaults of the tokenizer's class, so that every reader of the config agrees."""
    # transformers.js cleans up spaces unless it is told not to; Transformers does the opposite.
    values = {"clean_up_tokenization_spaces": False, **kind.defaults, **saved}
    values["clean_up_tokenization_spaces"] = bool(values["clean_up_tokenization_spaces"])
    values["tokenizer_class"] = f"{kind.name}Tokenizer"
    # The nearest class would put other tokens around a text, such as M2M100's the source's code.
    if kind.name == "PreTrained" or values.keys() & {_SMALL100_KEY, IMPORTED_KEY}:
        values["tokenizer_class"] = "PreTrainedTokenizerFast"
        values.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if "src_lang" in kind.defaults:
        values["src_lang"] = values["src_lang"] or kind.defaults["src_lang"]
    if "multi" in kind.code_tokens and values["language_codes"] == "multi":  # PLBart's larger set
        values["src_lang"] = values.get("src_lang") or "en_XX"
    if kind.has_legacy_mode and values.get("add_prefix_space") is not False:
        # With this key Transformers converts spiece.model again, and with null it drops the first "▁".
        values.pop("add_prefix_space", None)
    for role in _ROLES:
        if isinstance(values.get(role), dict):
            values[role] = {**values[role], "__type": "AddedToken"}
    if special := _additional_tokens(kind, values):
        values["additional_special_tokens"] = special
    return values


def _additional_tokens(kind: TokenizerKind, values: Json) -> list[str]:
    """List the additional special tokens: the saved ones, then any usual ones that the class adds."""
    listed = [content(token) for token in values.get("additional_special_tokens") or ()]
    lists_sentinels = kind.has_sentinels and any("<extra_id_" in token for token in listed)
    is_complete = lists_sentinels or (kind.trusts_saved_tokens and listed)
    return list(dict.fromkeys(listed if is_complete else listed + _usual_tokens(kind, values)))


def _usual_tokens(kind: TokenizerKind, values: Json) -> list[str]:
    if kind.has_sentinels:
        return [f"<extra_id_{index}>" for index in range(values["extra_ids"])]
    if kind.numbering == "pegasus":
        unused = [f"<unk_{index}>" for index in range(2, values["offset"])]
        return [content(values["mask_token_sent"]), *unused] if values["mask_token_sent"] else unused
    chosen = str(values.get("language_codes"))
    if chosen not in kind.code_tokens and "" in kind.code_tokens:
        chosen = ""
    return list(kind.code_tokens[chosen])


def _added_tokens(kind: TokenizerKind, values: Json, original: Json, files: Files) -> tuple[AddedToken, ...]:
    """Collect every added token with its id and flags, those with an id first.

    `original` is the saved configuration, whose additional special tokens may still have their flags.
    """
    special: dict[str, AddedToken] = {}
    for role in _ROLES:
        if saved := values.get(role):
            strips = kind.strips_around_roles
            takes_space = role == "mask_token" and kind.mask_takes_space
            plain = AddedToken(content(saved), lstrip=strips or takes_space, rstrip=strips)
            special.setdefault(content(saved), plain if isinstance(saved, str) else _parse(saved, None, True))
    for saved in original.get("additional_special_tokens") or ():
        if isinstance(saved, dict):
            special[content(saved)] = replace(_parse(saved, None, True), overrides=True)
    for name in values.get("additional_special_tokens") or ():
        strips = kind.has_legacy_mode and name.startswith("<extra_id_") and "tokenizer.json" not in files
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
    """Adjust the config of a tokenizer saved without a tokenizer.json, which means by a slow class.

    A slow tokenizer finds added tokens before it normalizes.
    """
    usual = {*config.tokens_by_role.values(), *config.usual_tokens}
    is_extended = any(token.content not in usual for token in config.added)
    is_slow = is_extended or any(has_only_a_slow_class(files[name]) for name in PIECE_FILES if name in files)
    values = config.values | {_SLOW_KEY: True} if is_slow else config.values
    added = tuple(replace(token, normalized=False, overrides=True) for token in config.added)
    return TokenizerConfig(config.kind, values, added)


def _parse(saved: Json, index: int | None, special: bool) -> AddedToken:
    special = special or bool(saved.get("special"))
    flags = {name: bool(saved.get(name)) for name in ("lstrip", "rstrip", "single_word")}
    normalized = saved.get("normalized", not special)
    return AddedToken(saved["content"], index, special, normalized=normalized, **flags)
