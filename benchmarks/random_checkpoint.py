"""Random checkpoints in the shapes of large models, streamed to disk without PyTorch."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download

_GATED = {
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "is_encoder_decoder": True,
    "relative_attention_num_buckets": 32,
    "decoder_start_token_id": 0,
}
MT5_SMALL = _GATED | {
    "model_type": "mt5",
    "architectures": ["MT5ForConditionalGeneration"],
    "d_model": 512,
    "d_kv": 64,
    "num_heads": 6,
    "num_layers": 8,
    "num_decoder_layers": 8,
    "d_ff": 1024,
    "vocab_size": 250_112,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
MADLAD_3B = _GATED | {
    "model_type": "t5",
    "architectures": ["T5ForConditionalGeneration"],
    "d_model": 1024,
    "d_kv": 128,
    "num_heads": 16,
    "num_layers": 32,
    "num_decoder_layers": 32,
    "d_ff": 8192,
    "vocab_size": 256_000,
    "eos_token_id": 2,
    "pad_token_id": 1,
}
_GEMMA_STACK = {
    "vocab_size": 256_128,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "query_pre_attn_scalar": 64,
}
T5GEMMA_BASE = {
    "model_type": "t5gemma",
    "architectures": ["T5GemmaForConditionalGeneration"],
    "is_encoder_decoder": True,
    "encoder": _GEMMA_STACK,
    "decoder": _GEMMA_STACK,
    "vocab_size": _GEMMA_STACK["vocab_size"],
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
# These two have the published models' sizes and logits processors, with t5-small's ids where it has one.
OPUS_MT = {
    "model_type": "marian",
    "architectures": ["MarianMTModel"],
    "is_encoder_decoder": True,
    "d_model": 512,
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 6),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 8),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 2048),
    "activation_function": "swish",
    "scale_embedding": True,
    "max_position_embeddings": 512,
    "vocab_size": 58_101,
    "eos_token_id": 1,
    "pad_token_id": 58_100,
    "decoder_start_token_id": 58_100,
    "bad_words_ids": [[58_100]],
    "forced_eos_token_id": 1,
    "renormalize_logits": True,
    "num_beams": 4,
    "max_length": 512,
}
NLLB_600M = {
    "model_type": "m2m_100",
    "architectures": ["M2M100ForConditionalGeneration"],
    "is_encoder_decoder": True,
    "d_model": 1024,
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 12),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 16),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 4096),
    "activation_function": "relu",
    "scale_embedding": True,
    "max_position_embeddings": 1024,
    "vocab_size": 256_206,
    "eos_token_id": 1,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
    "forced_bos_token_id": 256_042,  # stands for the target language's code
    "max_length": 200,
}
SHAPES = {
    "mt5-small-shape": MT5_SMALL,
    "t5gemma-base-shape": T5GEMMA_BASE,
    "opus-mt-shape": OPUS_MT,
    "nllb-600m-shape": NLLB_600M,
}
_GENERATION = {"bad_words_ids", "max_length", "num_beams", "renormalize_logits"}
_BLOCK = 1 << 22


class _Weight(NamedTuple):
    """A tensor to draw at random. The deviations keep activations near 1, as a trained model's do."""

    name: str
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0


def write_checkpoint(folder: Path, config: dict[str, Any], embedding: str = "shared.weight") -> None:
    """Write a random checkpoint with t5-small's tokenizer, which covers the embedding's first 32,100 rows."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    generation = {
        key: value for key, value in config.items() if key in _GENERATION or key.endswith("_token_id")
    }
    if config.keys() & _GENERATION:  # not all of them are read from config.json
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    for name in ("spiece.model", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download("google-t5/t5-small", name), folder / name)

    if config["model_type"] in ("t5", "mt5"):
        tensors = list(_t5_tensors(config, embedding))
    else:
        _widen_tokenizer(folder, config["vocab_size"], config["pad_token_id"])
        tensors = list((_gemma_tensors if config["model_type"] == "t5gemma" else _bart_tensors)(config))
    random = np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(_header(tensors))
        for _, shape, deviation, mean in tensors:
            for start in range(0, math.prod(shape), _BLOCK):
                values = random.random(min(_BLOCK, math.prod(shape) - start), np.float32)
                values -= 0.5
                values *= deviation * math.sqrt(12)
                file.write((values + mean).data)


def _widen_tokenizer(folder: Path, size: int, pad_id: int) -> None:
    """Give the tokenizer a start token and a token for every row, as CTranslate2's converters need."""
    description = json.loads((folder / "tokenizer.json").read_bytes())
    pieces = description["model"]["vocab"]
    pieces += [[f"<unused{index}>", -100.0] for index in range(len(pieces), size)]
    pieces[0], pieces[pad_id] = pieces[pad_id], pieces[0]
    added = {token["content"]: token for token in description["added_tokens"]}
    added["<pad>"]["id"] = pad_id
    (folder / "tokenizer.json").write_text(json.dumps(description))
    roles = {"bos_token": "<pad>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings = roles | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "spiece.model").unlink()


def _header(tensors: list[_Weight]) -> bytes:
    fields: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape, *_ in tensors:
        end = offset + 4 * math.prod(shape)
        fields[name] = {"dtype": "F32", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(fields).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _t5_tensors(config: dict[str, Any], embedding: str) -> Iterator[_Weight]:
    width, inner, hidden = config["d_model"], config["d_kv"] * config["num_heads"], config["d_ff"]
    yield _Weight(embedding, (config["vocab_size"], width), 1.0)
    yield _Weight("lm_head.weight", (config["vocab_size"], width), width**-0.5)
    stacks = (
        ("encoder", config["num_layers"], ["SelfAttention"]),
        ("decoder", config["num_decoder_layers"], ["SelfAttention", "EncDecAttention"]),
    )
    for stack, depth, attentions in stacks:
        table = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        yield _Weight(table, (config["relative_attention_num_buckets"], config["num_heads"]), 0.5)
        yield _Weight(f"{stack}.final_layer_norm.weight", (width,), 0.1, mean=1)
        for block in range(depth):
            for index, part in enumerate([*attentions, "DenseReluDense"]):
                layer = f"{stack}.block.{block}.layer.{index}"
                yield _Weight(f"{layer}.layer_norm.weight", (width,), 0.1, mean=1)
                if part in attentions:
                    yield _Weight(
                        f"{layer}.{part}.q.weight", (inner, width), (width * config["d_kv"]) ** -0.5
                    )
                    yield _Weight(f"{layer}.{part}.k.weight", (inner, width), width**-0.5)
                    yield _Weight(f"{layer}.{part}.v.weight", (inner, width), width**-0.5)
                    yield _Weight(f"{layer}.{part}.o.weight", (width, inner), inner**-0.5)
                else:
                    yield _Weight(f"{layer}.{part}.wi_0.weight", (hidden, width), width**-0.5)
                    yield _Weight(f"{layer}.{part}.wi_1.weight", (hidden, width), width**-0.5)
                    yield _Weight(f"{layer}.{part}.wo.weight", (width, hidden), hidden**-0.5)


def _gemma_tensors(config: dict[str, Any]) -> Iterator[_Weight]:
    """List T5Gemma's weights, with a tied head. Both stacks have one width, and as many KV heads as heads."""
    for stack, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "cross_attn"])):
        sizes = config[stack]
        width, hidden = sizes["hidden_size"], sizes["intermediate_size"]
        inner = sizes["head_dim"] * sizes["num_attention_heads"]
        yield _Weight(f"model.{stack}.embed_tokens.weight", (sizes["vocab_size"], width), width**-0.5)
        yield _Weight(f"model.{stack}.norm.weight", (width,), 0.1)
        linears = {f"{part}.{x}_proj": (inner, width) for part in attentions for x in "qkv"}
        linears |= {f"{part}.o_proj": (width, inner) for part in attentions}
        linears |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width)}
        linears |= {"mlp.down_proj": (width, hidden)}
        for index in range(sizes["num_hidden_layers"]):
            layer = f"model.{stack}.layers.{index}"
            for name, shape in linears.items():
                yield _Weight(f"{layer}.{name}.weight", shape, shape[1] ** -0.5)
            for part in (*attentions, "feedforward"):
                yield _Weight(f"{layer}.pre_{part}_layernorm.weight", (width,), 0.1)
                yield _Weight(f"{layer}.post_{part}_layernorm.weight", (width,), 0.1)


def _bart_tensors(config: dict[str, Any]) -> Iterator[_Weight]:
    """List Marian's or M2M100's weights. The head is tied, and positions are sinusoids."""
    width, vocabulary = config["d_model"], config["vocab_size"]
    is_marian = config["model_type"] == "marian"
    yield _Weight("model.shared.weight", (vocabulary, width), width**-0.5)
    if is_marian:
        yield _Weight("final_logits_bias", (1, vocabulary), 0.1)
    for stack, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        hidden = config[f"{stack}_ffn_dim"]
        linears = {f"{part}.{x}_proj": (width, width) for part in attentions for x in ("q", "k", "v", "out")}
        linears |= {"fc1": (hidden, width), "fc2": (width, hidden)}
        norms = [] if is_marian else [f"model.{stack}.layer_norm"]
        for index in range(config[f"{stack}_layers"]):
            layer = f"model.{stack}.layers.{index}"
            norms += [f"{layer}.{part}_layer_norm" for part in (*attentions, "final")]
            for name, (outputs, inputs) in linears.items():
                yield _Weight(f"{layer}.{name}.weight", (outputs, inputs), inputs**-0.5)
                yield _Weight(f"{layer}.{name}.bias", (outputs,), 0.02)
        for norm in norms:
            yield _Weight(f"{norm}.weight", (width,), 0.1, mean=1)
            yield _Weight(f"{norm}.bias", (width,), 0.02)
