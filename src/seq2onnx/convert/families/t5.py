"""Builds the specs of T5 and its variants.

T5 v1.1, Flan-T5, ByT5 and MADLAD differ from T5 only in their configs.
"""

from __future__ import annotations

from msgspec.structs import replace

from seq2onnx.convert.checkpoint import Checkpoint
from seq2onnx.convert.families.config import ModelConfig
from seq2onnx.convert.families.weights import CheckpointWeights
from seq2onnx.convert.spec import (
    Attention,
    Embedding,
    FeedForward,
    Layer,
    Linear,
    Norm,
    RelativeBias,
    Spec,
    Stack,
    Summaries,
)
from seq2onnx.convert.tensor import Tensor
from seq2onnx.formats.schema import Activation


class T5:
    """Reads a T5 checkpoint into a spec of its layers and weights. Each variant of T5 is a subclass."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = ModelConfig(checkpoint)
        self.weights = CheckpointWeights(checkpoint)
        self.hidden_size = self.config.count("d_model")
        self.heads = self.config.count("num_heads")
        self.tied = self.config.flag("tie_word_embeddings")
        self.from_transformers_5 = checkpoint.from_transformers_5
        self.biases: list[RelativeBias] = []

    def build(self) -> Spec:
        vocabulary, depth = self.config.count("vocab_size"), self.config.depth("num_layers")
        source, target = self.weights.embeddings(vocabulary, self.hidden_size, tied=self.tied)
        encoder = self.stack("encoder", source, depth)
        decoder = self.stack("decoder", target, self.config.depth("num_decoder_layers", depth))
        head = self.weights.head(target, tied=self.tied)
        # The first T5 checkpoints hold this table, which was never used.
        self.weights.ignore("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight")
        self.weights.finish()
        scale = self.hidden_size**-0.5 if self.scales_output(head is target) else 1.0
        family = self.config.get("model_type")
        return Spec(family=family, encoder=encoder, decoder=decoder, output_scale=scale, head=Linear(head))

    def scales_output(self, head_is_embedding: bool) -> bool:
        """Return whether T5 divides the decoder's output by sqrt(hidden size) before the output head."""
        if not self.from_transformers_5:
            return self.tied
        # Transformers 5 writes tie_word_embeddings: true for every model, so there it says nothing.
        return self.config.flag("scale_decoder_outputs", self.tied and head_is_embedding)

    def stack(self, side: str, table: Tensor, depth: int) -> Stack:
        layers = tuple(self.layer(side, index) for index in range(depth))
        final_norm = self.norm(f"{side}.final_layer_norm")
        return Stack(Embedding(table=table, scale=1.0), layers, norm_first=True, final_norm=final_norm)

    def layer(self, side: str, index: int) -> Layer:
        name = f"{side}.block.{index}.layer"
        attention = self.self_attention(side, index)
        if side == "encoder":
            return Layer(attention, None, self.feed_forward(f"{name}.1"))
        cross_attention = self.attention(f"{name}.1", "EncDecAttention")
        return Layer(attention, cross_attention, self.feed_forward(f"{name}.2"))

    def self_attention(self, side: str, index: int) -> Attention:
        bias = self.layer_bias(side, index, "SelfAttention.relative_attention_bias")
        return replace(self.attention(f"{side}.block.{index}.layer.0", "SelfAttention"), bias=bias)

    def attention(self, block: str, module: str) -> Attention:
        inner = self.heads * self.config.count("d_kv")
        projections = tuple(
            self.weights.linear(f"{block}.{module}.{x}", inner, self.hidden_size) for x in "qkv"
        )
        output = self.weights.linear(f"{block}.{module}.o", self.hidden_size, inner)
        return Attention(self.norm(f"{block}.layer_norm"), projections, output, self.heads, scale=1.0)

    def layer_bias(self, side: str, index: int, table: str) -> RelativeBias:
        """Return a layer's relative position bias, which in T5 is always the first layer's."""
        bias = self.bias(side, 0, table)
        self.weights.ignore_copy(f"{side}.block.{index}.layer.0.{table}.weight", bias.table)
        return bias

    def bias(self, side: str, index: int, table: str) -> RelativeBias:
        """Read one layer's table of relative position biases. Equal tables become one object."""
        buckets = self.config.count("relative_attention_num_buckets", least=4)
        distance = self.config.count("relative_attention_max_distance", least=buckets // 2 + 1)
        values = self.weights.get(f"{side}.block.{index}.layer.0.{table}.weight", buckets, self.heads)
        bidirectional = side == "encoder"
        for known in self.biases:
            if known.bidirectional == bidirectional and self.weights.tie(values, known.table) is known.table:
                return known
        self.biases.append(RelativeBias(values, distance, bidirectional))
        return self.biases[-1]

    def feed_forward(self, block: str) -> FeedForward:
        name, inner = f"{block}.DenseReluDense", self.config.count("d_ff")
        is_named_gated = str(self.config.get("feed_forward_proj")).startswith("gated-")
        gated = self.config.flag("is_gated_act", is_named_gated)
        gate = self.weights.linear(f"{name}.wi_0", inner, self.hidden_size) if gated else None
        up = self.weights.linear(f"{name}.wi_1" if gated else f"{name}.wi", inner, self.hidden_size)
        down = self.weights.linear(f"{name}.wo", self.hidden_size, inner)
        return FeedForward(self.norm(f"{block}.layer_norm"), gate, up, down, self.activation())

    def activation(self) -> Activation:
        if self.config.get("dense_act_fn"):
            return self.config.activation("dense_act_fn")
        kind = str(self.config.get("feed_forward_proj"))
        if kind == "gated-gelu":
            return "gelu_tanh"
        return self.config.activation("feed_forward_proj", "gated-" if kind.startswith("gated-") else "")

    def norm(self, name: str) -> Norm:
        gain = self.weights.get(f"{name}.weight", self.hidden_size)
        return Norm("rms", gain, bias=None, epsilon=self.config.epsilon("layer_norm_epsilon"))


class MT5(T5):
    """Builds the spec of mT5, whose output Transformers 5 never scales."""

    def scales_output(self, head_is_embedding: bool) -> bool:
        return self.tied and not self.from_transformers_5


class UMT5(T5):
    """Builds the spec of UMT5, which has a relative position bias of its own in each layer."""

    def layer_bias(self, side: str, index: int, table: str) -> RelativeBias:
        return self.bias(side, index, table)


class LongT5(T5):
    """Builds the spec of LongT5, whose encoder attends to a local window and maybe to block summaries."""

    def stack(self, side: str, table: Tensor, depth: int) -> Stack:
        stack = super().stack(side, table, depth)
        return replace(stack, length_limit=16384) if side == "encoder" else stack

    def self_attention(self, side: str, index: int) -> Attention:
        if side == "decoder":
            return super().self_attention(side, index)
        is_local = self.config.choice("encoder_attention_type", ["local", "transient-global"]) == "local"
        module = "LocalSelfAttention" if is_local else "TransientGlobalSelfAttention"
        block = f"encoder.block.{index}.layer.0"
        radius, summaries = self.config.count("local_radius", least=0), None
        if not is_local:
            summaries = Summaries(
                self.config.count("global_block_size"),
                self.norm(f"{block}.{module}.global_input_layer_norm"),
                self.layer_bias(side, index, f"{module}.global_relative_attention_bias"),
            )
        return replace(
            self.attention(block, module),
            bias=self.layer_bias(side, index, f"{module}.relative_attention_bias"),
            window_behind=radius,
            window_ahead=radius,
            summaries=summaries,
        )
