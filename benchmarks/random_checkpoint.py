"""Random checkpoints in the shapes of large models, streamed to disk without PyTorch."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
SHAPES = {"mt5-small-shape": MT5_SMALL, "t5gemma-base-shape": T5GEMMA_BASE}
_BLOCK = 1 << 22


def write_checkpoint(folder: Path, config: dict[str, Any], embedding: str = "shared.weight") -> None:
    """The tokenizer is t5-small's, which covers the first 32,100 rows of the embedding."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for name in ("spiece.model", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download("google-t5/t5-small", name), folder / name)

    is_gemma = config["model_type"] == "t5gemma"
    if is_gemma:
        _widen_tokenizer(folder, config["vocab_size"])
    tensors = list(_gemma_tensors(config) if is_gemma else _tensors(config, embedding))
    random = np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(_header(tensors))
        for _, shape, deviation in tensors:
            for start in range(0, math.prod(shape), _BLOCK):
                values = random.random(min(_BLOCK, math.prod(shape) - start), np.float32)
                values -= 0.5
                values *= deviation * math.sqrt(12)
                file.write((values + 1 if len(shape) == 1 and not is_gemma else values).data)


def _widen_tokenizer(folder: Path, size: int) -> None:
    """CTranslate2's converter for T5Gemma needs a start token, and a token for every row."""
    description = json.loads((folder / "tokenizer.json").read_bytes())
    pieces = description["model"]["vocab"]
    pieces += [[f"<unused{index}>", -100.0] for index in range(len(pieces), size)]
    (folder / "tokenizer.json").write_text(json.dumps(description))
    roles = {"bos_token": "<pad>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings = roles | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "spiece.model").unlink()


def _header(tensors: list[tuple[str, tuple[int, ...], float]]) -> bytes:
    fields: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape, _ in tensors:
        end = offset + 4 * math.prod(shape)
        fields[name] = {"dtype": "F32", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(fields).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _tensors(config: dict[str, Any], embedding: str) -> Iterator[tuple[str, tuple[int, ...], float]]:
    """Name, shape and standard deviation. The deviations keep activations near 1, as T5's own do."""
    width, inner, hidden = config["d_model"], config["d_kv"] * config["num_heads"], config["d_ff"]
    yield embedding, (config["vocab_size"], width), 1.0
    yield "lm_head.weight", (config["vocab_size"], width), width**-0.5
    stacks = (
        ("encoder", config["num_layers"], ["SelfAttention"]),
        ("decoder", config["num_decoder_layers"], ["SelfAttention", "EncDecAttention"]),
    )
    for stack, depth, attentions in stacks:
        table = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        yield table, (config["relative_attention_num_buckets"], config["num_heads"]), 0.5
        yield f"{stack}.final_layer_norm.weight", (width,), 0.1
        for block in range(depth):
            for index, part in enumerate([*attentions, "DenseReluDense"]):
                layer = f"{stack}.block.{block}.layer.{index}"
                yield f"{layer}.layer_norm.weight", (width,), 0.1
                if part in attentions:
                    yield f"{layer}.{part}.q.weight", (inner, width), (width * config["d_kv"]) ** -0.5
                    yield f"{layer}.{part}.k.weight", (inner, width), width**-0.5
                    yield f"{layer}.{part}.v.weight", (inner, width), width**-0.5
                    yield f"{layer}.{part}.o.weight", (width, inner), inner**-0.5
                else:
                    yield f"{layer}.{part}.wi_0.weight", (hidden, width), width**-0.5
                    yield f"{layer}.{part}.wi_1.weight", (hidden, width), width**-0.5
                    yield f"{layer}.{part}.wo.weight", (width, hidden), hidden**-0.5


def _gemma_tensors(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...], float]]:
    """The head is tied. Both stacks have one width, and as many KV heads as heads."""
    for stack, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "cross_attn"])):
        sizes = config[stack]
        width, hidden = sizes["hidden_size"], sizes["intermediate_size"]
        inner = sizes["head_dim"] * sizes["num_attention_heads"]
        yield f"model.{stack}.embed_tokens.weight", (sizes["vocab_size"], width), width**-0.5
        yield f"model.{stack}.norm.weight", (width,), 0.1
        linears = {f"{part}.{x}_proj": (inner, width) for part in attentions for x in "qkv"}
        linears |= {f"{part}.o_proj": (width, inner) for part in attentions}
        linears |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width)}
        linears |= {"mlp.down_proj": (width, hidden)}
        for index in range(sizes["num_hidden_layers"]):
            layer = f"model.{stack}.layers.{index}"
            for name, shape in linears.items():
                yield f"{layer}.{name}.weight", shape, shape[1] ** -0.5
            for part in (*attentions, "feedforward"):
                yield f"{layer}.pre_{part}_layernorm.weight", (width,), 0.1
                yield f"{layer}.post_{part}_layernorm.weight", (width,), 0.1
