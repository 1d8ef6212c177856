"""Lists Transformers' tokenizer classes, with what sets each one apart from the others."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from seq2onnx.formats import language_codes as codes
from seq2onnx.formats.json_files import Json

PIECE_FILES = ("spiece.model", "sentencepiece.bpe.model")
_MADLAD_TAG = r"<2([A-Za-z][\w-]*)>"


@dataclass(frozen=True)
class TokenizerKind:
    """Describes one Transformers tokenizer class: its algorithm, its files and its default settings.

    A class that the table lacks gets the fields' defaults.
    """

    name: str  # Transformers' class, without "Tokenizer"
    # How it splits text when it has no tokenizer.json. None for a class that needs that file.
    algorithm: Literal["sentencepiece", "bytes", "byte_level", "word_piece", "spaces"] | None = None
    defaults: Json = field(default_factory=dict)  # what the class assumes where its config is silent

    # SentencePiece
    piece_files: tuple[str, ...] = PIECE_FILES  # the names that the model's file may have
    target_piece_file: str | None = None
    id_file: str | None = None  # it numbers the pieces. Without one, `numbering` says how.
    numbering: Literal["pieces", "fairseq", "pegasus"] = "pieces"
    has_foreign_pieces: bool = False  # `id_file` lists pieces that the model does not know
    is_always_slow: bool = False  # Transformers has no fast class for it
    has_legacy_mode: bool = False  # it reads T5's `legacy` and `add_prefix_space` settings
    has_albert_rules: bool = False  # it normalizes the text itself, and splits the comma off a number

    # Special tokens
    opening: str | None = None  # the role of the token before a text
    closing: str = "eos_token"
    separators: int = 1  # how many of the closing token stand between the two texts of a pair
    frames_by_flags: bool = False  # add_bos_token and add_eos_token decide those two instead
    ends_once: bool = False  # a text that already ends with the end token gets no second one
    has_sentinels: bool = False  # <extra_id_0> and so on
    trusts_saved_tokens: bool = False  # saved additional tokens replace its usual ones
    strips_around_roles: bool = False  # the end token and the like take the whitespace on both sides
    mask_takes_space: bool = True

    # Languages. A code is a token on both sides, and a tag is text before the source.
    code_pattern: str = ""
    # By the `language_codes` setting. The key "" is for any other value.
    code_tokens: dict[str, tuple[str, ...]] = field(default_factory=lambda: {"": ()})
    code_starts_decoder: bool = False  # and it follows the text, where others put it first
    saves_code_tokens: bool = False  # its config has __java__ where others would have java
    tag_pattern: str = ""
    splits_off_tag: bool = False  # the tag is one piece that SentencePiece never sees


def _underscored(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"__{name}__" for name in names)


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
_MBART = TokenizerKind(
    "MBart",
    "sentencepiece",
    {**_ROBERTA, "src_lang": "en_XX"},
    numbering="fairseq",
    code_pattern=r"([a-z]{2,3}_[A-Z]{2})",
    code_tokens={"": codes.MBART},
    code_starts_decoder=True,
)
_BARTHEZ = TokenizerKind(
    "Barthez", "sentencepiece", _ROBERTA, opening="cls_token", closing="sep_token", separators=2
)
_MARIAN = TokenizerKind(
    "Marian",
    "sentencepiece",
    _BASIC,
    piece_files=("source.spm",),
    target_piece_file="target.spm",
    id_file="vocab.json",
    has_foreign_pieces=True,
    separators=0,
)
_KINDS = (
    TokenizerKind("PreTrained", tag_pattern=_MADLAD_TAG),
    TokenizerKind(
        "T5",
        "sentencepiece",
        {**_BASIC, "extra_ids": 100},
        has_legacy_mode=True,
        ends_once=True,
        has_sentinels=True,
        tag_pattern=_MADLAD_TAG,
    ),
    TokenizerKind(
        "ByT5",
        "bytes",
        {**_BASIC, "extra_ids": 125},
        ends_once=True,
        has_sentinels=True,
        strips_around_roles=True,
    ),
    TokenizerKind("Bart", "byte_level", _ROBERTA, opening="bos_token", separators=2),
    TokenizerKind("Roberta", "byte_level", _ROBERTA, opening="bos_token", separators=2),
    TokenizerKind("Blenderbot", "byte_level", _ROBERTA),
    TokenizerKind(
        "XLMRoberta", "sentencepiece", _ROBERTA, numbering="fairseq", opening="bos_token", separators=2
    ),
    _MBART,
    replace(_MBART, name="MBart50", code_tokens={"": codes.MBART50}, code_starts_decoder=False),
    TokenizerKind(
        "Nllb",
        "sentencepiece",
        {**_ROBERTA, "src_lang": "eng_Latn"},
        numbering="fairseq",
        trusts_saved_tokens=True,
        code_pattern=r"([a-z]{3}_[A-Z][a-z]{3})",
        code_tokens={"": codes.NLLB},
    ),
    TokenizerKind(
        "M2M100",
        "sentencepiece",
        {**_FAIRSEQ, "src_lang": "en"},
        piece_files=("sentencepiece.bpe.model",),
        id_file="vocab.json",
        code_pattern=r"__(.+)__",
        code_tokens={"": _underscored(codes.M2M100), "wmt21": _underscored(codes.WMT21)},
    ),
    replace(
        _MBART,
        name="PLBart",
        defaults={**_ROBERTA, "language_codes": "base", "clean_up_tokenization_spaces": True},
        is_always_slow=True,
        code_pattern=r"__(.+)__",
        code_tokens={"base": _underscored(codes.PLBART), "multi": _underscored(codes.PLBART_MULTI)},
        saves_code_tokens=True,
    ),
    replace(_MARIAN, tag_pattern=r">>([^<>\s]+)<<", splits_off_tag=True),
    # These two are for models from CTranslate2, and Transformers has no class for them.
    replace(_MARIAN, name="Pieces"),
    TokenizerKind("Spaced", "spaces", _BASIC, id_file="vocab.json"),
    TokenizerKind(
        "Pegasus",
        "sentencepiece",
        {**_BASIC, "mask_token": "<mask_2>", "mask_token_sent": "<mask_1>", "offset": 103},
        numbering="pegasus",
        separators=0,
        trusts_saved_tokens=True,
        mask_takes_space=False,
    ),
    _BARTHEZ,
    replace(
        _BARTHEZ,
        name="Bartpho",
        piece_files=("sentencepiece.bpe.model",),
        id_file="dict.txt",
        has_foreign_pieces=True,
    ),
    replace(
        _BARTHEZ,
        name="Albert",
        defaults={**_BASIC, **_BERT, "bos_token": "[CLS]", "eos_token": "[SEP]"},
        has_albert_rules=True,
        separators=1,
    ),
    TokenizerKind(
        "Bert",
        "word_piece",
        {**_BERT, "unk_token": "[UNK]", "pad_token": "[PAD]", "tokenize_chinese_chars": True},
        opening="cls_token",
        closing="sep_token",
        mask_takes_space=False,
    ),
    TokenizerKind(
        "Gemma", None, {**_BASIC, "bos_token": "<bos>", "eos_token": "<eos>"}, frames_by_flags=True
    ),
)


def kind_named(name: str) -> TokenizerKind:
    """Look up a tokenizer class by its name without "Tokenizer"."""
    return next((kind for kind in _KINDS if kind.name == name), TokenizerKind(name))
