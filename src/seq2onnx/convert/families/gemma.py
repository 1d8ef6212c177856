"""Builds the specs of T5Gemma and T5Gemma 2, encoder-decoders made of Gemma 2's and Gemma 3's layers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from msgspec.structs import replace

from seq2onnx.convert.checkpoint import Checkpoint
from seq2onnx.convert.checkpoint.tying import DECODER, ENCODER
from seq2onnx.convert.families.config import ModelConfig
from seq2onnx.convert.families.weights import CheckpointWeights
from seq2onnx.convert.spec import Attention, Embedding, FeedForward, Layer, Linear, Norm, Spec, Stack
from seq2onnx.convert.tensor import Tensor
from seq2onnx.errors import notify
from seq2onnx.formats.schema import Replacement, Window

_HEAD = "lm_head.out_proj.weight"
_SLIDING, _FULL = "sliding_attention", "full_attention"


class T5Gemma:
    """Builds the spec of a T5Gemma checkpoint, whose encoder and decoder each have their own config."""

    encoder_section: tuple[str, ...] = ("encoder",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.config = checkpoint, ModelConfig(checkpoint)
        self.weights = CheckpointWeights(checkpoint)
        self.tied = self.config.flag("tie_word_embeddings")
        self.sides = {
            "encoder": ModelConfig(checkpoint, *self.encoder_section),
            "decoder": ModelConfig(checkpoint, "decoder"),
        }
        self.names = {"encoder": "encoder", "decoder": "decoder"}

    def build(self) -> Spec:
        source, target, head = self.embeddings()
        encoder, decoder = self.stack("encoder", source), self.stack("decoder", target)
        self.weights.finish()
        return Spec(
            family=self.config.get("model_type"),
            encoder=encoder,
            decoder=decoder,
            output_scale=1.0,
            head=Linear(head),
            logit_cap=self.sides["decoder"].cap("final_logit_softcapping"),
        )

    def embeddings(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the encoder's embedding table, the decoder's, and the output head's matrix."""
        source_name = f"{self.names['encoder']}.embed_tokens.weight"
        tied = self.config.family.tied_names if self.tied else None
        tied_names = [source_name if name == ENCODER else name for name in tied or ()]
        source = self.table("encoder", *(tied_names if source_name in tied_names else [source_name]))
        target = self.weights.tie(self.table("decoder", DECODER, *tied_names), source)
        head = self.table("decoder", _HEAD, *tied_names)
        return source, target, self.weights.tie(head, target)

    def table(self, side: str, *names: str) -> Tensor:
        config = self.sides[side]
        return self.weights.first(list(names), config.count("vocab_size"), config.count("hidden_size"))

    def stack(self, side: str, table: Tensor) -> Stack:
        config, name = self.sides[side], self.names[side]
        depth = config.depth("num_hidden_layers")
        usual = [_SLIDING if (index + 1) % self.period(config) else _FULL for index in range(depth)]
        kinds = config.get("layer_types", usual)
        is_list = isinstance(kinds, list) and len(kinds) == depth
        if not is_list or any(kind not in (_SLIDING, _FULL) for kind in kinds):
            config.refuse("layer_types", f"{_SLIDING} or {_FULL} for each of the {depth} layers")
        return Stack(
            Embedding(table=table, scale=math.sqrt(table.shape[1])),
            tuple(self.layer(side, f"{name}.layers.{index}", kind) for index, kind in enumerate(kinds)),
            norm_first=True,
            final_norm=self.norm(config, f"{name}.norm"),
            counts_padding=self.checkpoint.from_transformers_5,
        )

    def period(self, config: ModelConfig) -> int:
        """Return n, where by default every nth layer has full attention and the others a sliding window."""
        return 2

    def layer(self, side: str, name: str, kind: str) -> Layer:
        config = self.sides[side]
        hidden_size, inner = config.count("hidden_size"), config.count("intermediate_size")
        attention = self.attention(config, name, "self_attn", hidden_size)
        attention = replace(attention, rotary=self.rotary(config, kind))
        if kind == _SLIDING:
            behind, ahead = self.window(side, config.count("sliding_window"))
            attention = replace(attention, window_behind=behind, window_ahead=ahead)
        feed_forward = FeedForward(
            self.norm(config, f"{name}.pre_feedforward_layernorm"),
            gate=self.weights.linear(f"{name}.mlp.gate_proj", inner, hidden_size),
            up=self.weights.linear(f"{name}.mlp.up_proj", inner, hidden_size),
            down=self.weights.linear(f"{name}.mlp.down_proj", hidden_size, inner),
            activation=config.activation("hidden_activation"),
            output_norm=self.norm(config, f"{name}.post_feedforward_layernorm"),
        )
        layer = Layer(attention, None, feed_forward)
        return self.reading_source(layer, name) if side == "decoder" else layer

    def reading_source(self, layer: Layer, name: str) -> Layer:
        """Return a decoder layer with its attention to the encoder's output added."""
        source_size = self.sides["encoder"].count("hidden_size")
        block = self.attention(self.sides["decoder"], name, "cross_attn", source_size)
        return replace(layer, cross_attention=block)

    def attention(self, config: ModelConfig, layer: str, module: str, seen_size: int) -> Attention:
        hidden_size, size = config.count("hidden_size"), config.count("head_dim")
        heads, kv_heads = config.count("num_attention_heads"), config.count("num_key_value_heads")
        if heads % kv_heads:
            config.refuse("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")

        def linear(part: str, outputs: int, inputs: int) -> Linear:
            name = f"{layer}.{module}.{part}_proj"
            return self.weights.linear(name, outputs, inputs, bias=config.flag("attention_bias"))

        return Attention(
            self.norm(config, f"{layer}.pre_{module}_layernorm"),
            (
                linear("q", heads * size, hidden_size),
                linear("k", kv_heads * size, seen_size),
                linear("v", kv_heads * size, seen_size),
            ),
            linear("o", hidden_size, heads * size),
            heads,
            scale=config.positive("query_pre_attn_scalar") ** -0.5,
            kv_heads=kv_heads,
            score_cap=config.cap("attn_logit_softcapping"),
            output_norm=self.norm(config, f"{layer}.post_{module}_layernorm"),
        )

    def window(self, side: str, size: int) -> Window:
        """Return how far behind and ahead a token sees in a sliding window of the config's size."""
        if side == "decoder":
            return Window(size - 1, 0)
        # Transformers 5 lets the encoder see one token further than 4 does.
        reach = size if self.checkpoint.from_transformers_5 else size - 1
        return Window(reach, reach)

    def rotary(self, config: ModelConfig, kind: str) -> tuple[float, ...]:
        """Return the rotary frequencies for a layer with sliding or full attention."""
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        base = _settings(config, "rope_parameters").get("rope_theta", config.get("rope_theta"))
        return _frequencies(config, key, {"rope_theta": base} | _settings(config, key))

    def norm(self, config: ModelConfig, name: str, size_key: str = "hidden_size") -> Norm:
        """Return one of Gemma's RMS norms, whose saved weight is the gain minus one."""
        saved = self.weights.get(f"{name}.weight", config.count(size_key))
        gain = Tensor(saved.shape, lambda start, stop: saved.read_rows(start, stop) + 1)
        return Norm("rms", gain, bias=None, epsilon=config.epsilon("rms_norm_eps"))


class T5Gemma2(T5Gemma):
    """Builds the spec of T5Gemma 2, whose decoder attends to itself and to the source in one block."""

    encoder_section = ("encoder", "text_config")

    def build(self) -> Spec:
        # Transformers saves the encoder's text layers under either name.
        if self.weights.under("encoder.text_model."):
            self.names["encoder"] = "encoder.text_model"
        vision = self.weights.under("encoder.vision_tower.", "encoder.multi_modal_projector.")
        self.weights.ignore(*vision)
        spec = super().build()
        if vision:
            notify(
                f"The vision tower of {self.checkpoint.source.name} is left out: the export reads only text."
            )
        return spec

    def stack(self, side: str, table: Tensor) -> Stack:
        config = self.sides[side]
        if config.flag("use_bidirectional_attention", False):
            config.refuse("use_bidirectional_attention", "false", "Such a model cannot be exported.")
        names = [f"{self.names[each]}.embed_tokens.eoi_embedding" for each in (side, *self.names)]
        vector = self.weights.first(names if self.tied else names[:1], table.shape[1])
        token = ModelConfig(self.checkpoint, "encoder").count("eoi_token_index", least=0)
        stack = super().stack(side, table)
        embedding = replace(stack.embedding, replacement=Replacement(token, vector))
        return replace(stack, embedding=embedding, counts_padding=True)

    def period(self, config: ModelConfig) -> int:
        return config.count("sliding_window_pattern")

    def reading_source(self, layer: Layer, name: str) -> Layer:
        # New objects for the same weights, since calibration tells their inputs apart by the object.
        merged = replace(layer.attention.key), replace(layer.attention.value)
        if (size := self.sides["encoder"].count("hidden_size")) != layer.attention.key.weight.shape[1]:
            self.sides["decoder"].refuse("hidden_size", f"the encoder's ({size})")
        return replace(layer, attention=replace(layer.attention, merged=merged))

    def attention(self, config: ModelConfig, layer: str, module: str, seen_size: int) -> Attention:
        return replace(
            super().attention(config, layer, module, seen_size),
            score_cap=None,  # its config has the key, but Transformers never applies it
            query_norm=self.norm(config, f"{layer}.{module}.q_norm", "head_dim"),
            key_norm=self.norm(config, f"{layer}.{module}.k_norm", "head_dim"),
        )

    def window(self, side: str, size: int) -> Window:
        return Window(size - 1, 0) if side == "decoder" else Window((size - 1) // 2, size // 2)

    def rotary(self, config: ModelConfig, kind: str) -> tuple[float, ...]:
        base = config.get("rope_theta" if kind == _FULL else "rope_local_base_freq")
        settings = {"rope_theta": base} | _settings(config, "rope_parameters", kind)
        if kind == _FULL and config.get("rope_scaling"):
            return _frequencies(config, "rope_scaling", settings | _settings(config, "rope_scaling"))
        return _frequencies(config, "rope_parameters", settings)


def _settings(config: ModelConfig, key: str, kind: str | None = None) -> dict[str, Any]:
    settings = config.get(key, {})
    if kind and isinstance(settings, dict):
        settings = settings.get(kind) or {}
    if not isinstance(settings, dict):
        config.refuse(key, "an object")
    return settings


def _frequencies(config: ModelConfig, key: str, settings: dict[str, Any]) -> tuple[float, ...]:
    """Compute rotary embedding frequencies from a config's settings. An error names the config's `key`."""
    scaling, size = settings.get("rope_type", settings.get("type", "default")), config.count("head_dim")
    remedy = "Export the model from before its positions were changed, or run this one in Transformers."
    if scaling not in ("default", "linear"):
        config.refuse(key, f"default or linear: the rotary scaling {scaling!r} is not supported", remedy)
    if settings.get("partial_rotary_factor", 1) != 1:
        config.refuse(key, "for whole heads: partial_rotary_factor is not supported", remedy)
    if size % 2:
        config.refuse("head_dim", "even")
    base = config.checked_positive(key if config.get(key) else "rope_theta", settings["rope_theta"])
    factor = config.checked_positive(key, settings.get("factor")) if scaling == "linear" else 1.0
    # Float32 at every step, as in Transformers: rounding in the angles grows with the position.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    periods = np.power(base, exponents, dtype=np.float64).astype(np.float32)
    return tuple((1 / periods / np.float32(factor)).tolist())
