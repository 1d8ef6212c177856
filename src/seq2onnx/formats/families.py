"""Lists the supported model types, with each one's Transformers classes, config defaults and token ids."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from seq2onnx.formats.json_files import Json

IMAGE_TOKEN_KEYS = ("boi_token_index", "image_token_index")


@dataclass(frozen=True)
class Family:
    """The facts about one `model_type`: its classes, its config's defaults and its token ids."""

    # How the names of its Transformers classes begin. `convert.families.<architecture>` has a class so named.
    name: str
    architecture: str
    tokenizer: str  # Transformers' class, without "Tokenizer"
    # What Transformers' config class assumes where config.json is silent.
    defaults: Json
    token_ids: Json
    generation: Json = field(default_factory=dict)
    has_usual_ids: bool = True  # whether published checkpoints keep `token_ids`
    # Whether Transformers 4 gives both stacks one embedding module, so that they share it even when untied.
    has_one_embedding_module: bool = False
    logits_bias: Literal["none", "zeros", "trained"] = "none"
    # For a type that transformers.js refuses. Consumers read only shapes from the type, so a relative serves.
    exported_as: str | None = None
    # The tensors that tie_word_embeddings joins, the winner first, where they are not the usual ones.
    tied_names: tuple[str, ...] | None = None

    def is_tied(self, config: Json) -> bool:
        """Tell whether a config ties the output head to the embedding."""
        return bool(config.get("tie_word_embeddings", self.defaults["tie_word_embeddings"]))


def _variant(base: Family, name: str, defaults: Json, **changes: object) -> Family:
    return replace(base, name=name, defaults=base.defaults | defaults, **changes)  # type: ignore[arg-type]


_T5 = Family(
    "T5",
    architecture="t5",
    tokenizer="T5",
    defaults={
        "vocab_size": 32128,
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_heads": 8,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu",
        "tie_word_embeddings": True,
    },
    token_ids={"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0},
    has_one_embedding_module=True,
)
_MT5 = {
    "vocab_size": 250112,
    "d_ff": 1024,
    "num_layers": 8,
    "num_heads": 6,
    "feed_forward_proj": "gated-gelu",
}
_FAIRSEQ_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_BART = Family(
    "Bart",
    architecture="bart",
    tokenizer="Bart",
    defaults={
        "vocab_size": 50265,
        "d_model": 1024,
        "max_position_embeddings": 1024,
        "encoder_layers": 12,
        "encoder_ffn_dim": 4096,
        "encoder_attention_heads": 16,
        "decoder_layers": 12,
        "decoder_ffn_dim": 4096,
        "decoder_attention_heads": 16,
        "activation_function": "gelu",
        "scale_embedding": False,
        "tie_word_embeddings": True,
    },
    token_ids=_FAIRSEQ_IDS | {"decoder_start_token_id": 2, "forced_eos_token_id": 2},
    logits_bias="zeros",
)
_T5GEMMA = Family(
    "T5Gemma",
    architecture="gemma",
    tokenizer="Gemma",
    # All but the last are for each stack's own section of the config.
    defaults={
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "rope_theta": 10000.0,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    },
    token_ids={"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2},
    exported_as="t5",
    tied_names=("decoder.embed_tokens.weight", "lm_head.out_proj.weight"),
)

FAMILIES = {
    "t5": _T5,
    "mt5": _variant(_T5, "MT5", _MT5 | {"tie_word_embeddings": False}),
    "umt5": _variant(_T5, "UMT5", _MT5, exported_as="mt5"),
    "longt5": _variant(
        _T5,
        "LongT5",
        {"encoder_attention_type": "local", "local_radius": 127, "global_block_size": 16},
        has_one_embedding_module=False,
    ),
    "bart": _BART,
    "mbart": _variant(
        _BART,
        "MBart",
        {},
        tokenizer="MBart",
        token_ids=_FAIRSEQ_IDS | {"forced_eos_token_id": 2},
        has_usual_ids=False,
    ),
    "marian": _variant(
        _BART,
        "Marian",
        {"vocab_size": 58101, "share_encoder_decoder_embeddings": True},
        tokenizer="Marian",
        token_ids={
            "pad_token_id": 58100,
            "eos_token_id": 0,
            "decoder_start_token_id": 58100,
            "forced_eos_token_id": 0,
        },
        has_usual_ids=False,
        has_one_embedding_module=True,
        logits_bias="trained",
    ),
    "m2m_100": _variant(
        _BART,
        "M2M100",
        {"vocab_size": 128112, "activation_function": "relu", "scale_embedding": True},
        tokenizer="M2M100",
        token_ids=_FAIRSEQ_IDS | {"decoder_start_token_id": 2},
        logits_bias="none",
    ),
    "pegasus": _variant(
        _BART,
        "Pegasus",
        {},
        tokenizer="Pegasus",
        token_ids=_T5.token_ids | {"forced_eos_token_id": 1},
        has_one_embedding_module=True,
        exported_as="mbart",
    ),
    "blenderbot": _variant(
        _BART,
        "Blenderbot",
        {
            "vocab_size": 8008,
            "d_model": 2560,
            "max_position_embeddings": 128,
            "encoder_layers": 2,
            "decoder_layers": 24,
            **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 10240),
            **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 32),
        },
        tokenizer="Blenderbot",
        token_ids=_BART.token_ids | {"pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1},
        generation={"encoder_no_repeat_ngram_size": 3},
        has_one_embedding_module=True,
    ),
    "plbart": _variant(
        _BART,
        "PLBart",
        {
            "vocab_size": 50005,
            "d_model": 768,
            "scale_embedding": True,
            **dict.fromkeys(("encoder_layers", "decoder_layers"), 6),
            **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 3072),
            **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 12),
        },
        tokenizer="PLBart",
        token_ids=_FAIRSEQ_IDS | {"forced_eos_token_id": 2},
        has_usual_ids=False,
        exported_as="bart",
    ),
    "t5gemma": _T5GEMMA,
    "t5gemma2": _variant(
        _T5GEMMA,
        "T5Gemma2",
        {
            "vocab_size": 262208,
            "sliding_window_pattern": 6,
            "rope_theta": 1000000.0,
            "rope_local_base_freq": 10000.0,
            "final_logit_softcapping": None,
            "boi_token_index": 255999,
            "eoi_token_index": 256000,
            "image_token_index": 256001,
        },
        tied_names=("encoder.embed_tokens.weight", *(_T5GEMMA.tied_names or ())),
    ),
}


def family_of(config: Json) -> Family | None:
    """Return the table entry for a config.json's model type, or None if that type is not supported."""
    return FAMILIES.get(str(config.get("model_type")))


def transformers_major(config: Json) -> int:
    """Return the major version of the Transformers that saved a config, or 0 if it does not say."""
    major = str(config.get("transformers_version")).partition(".")[0]
    return int(major) if major.isdecimal() else 0


def image_token_ids(config: Json) -> list[int]:
    """List the ids that stand for an image in a text, from a checkpoint's config or an export's."""
    family, encoder = family_of(config), config.get("encoder")
    values = (family.defaults if family else {}) | (encoder if isinstance(encoder, dict) else {}) | config
    return [values[key] for key in IMAGE_TOKEN_KEYS if isinstance(values.get(key), int)]


def is_t5(config: Json) -> bool:
    """Tell whether a config is of T5 or one of its relatives."""
    family = family_of(config)
    return family is not None and family.architecture == "t5"
