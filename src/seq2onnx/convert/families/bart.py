"""Builds the specs of BART and its variants, which differ in their norms and their position encodings."""

from __future__ import annotations

import math

import numpy as np

from seq2onnx.convert.checkpoint import Checkpoint
from seq2onnx.convert.checkpoint.tying import DECODER, ENCODER, HEAD
from seq2onnx.convert.families.config import ModelConfig
from seq2onnx.convert.families.weights import CheckpointWeights
from seq2onnx.convert.spec import (
    Attention,
    Classifier,
    Embedding,
    FeedForward,
    Layer,
    Linear,
    Norm,
    Spec,
    Stack,
)
from seq2onnx.convert.tensor import Floats, Tensor
from seq2onnx.formats.classifiers import is_classifier, label_names

_EPSILON = 1e-5


class Bart:
    """Builds the spec of a BART checkpoint. Each variant is a subclass that overrides what differs."""

    norm_first = False  # such stacks also end with a norm
    has_embedding_norm = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = ModelConfig(checkpoint)
        self.weights = CheckpointWeights(checkpoint)
        self.hidden_size = self.config.count("d_model")
        self.length = self.config.count("max_position_embeddings")
        self.tied = self.config.flag("tie_word_embeddings")

    def build(self) -> Spec:
        source, target = self.embeddings()
        encoder, decoder = self.stack("encoder", source), self.stack("decoder", target)
        if is_classifier(self.config.get("architectures")):
            dense = self.weights.linear("classification_head.dense", *[self.hidden_size] * 2, bias=True)
            head, cap, classifier = dense, 1.0, self.classifier()
        else:
            head = Linear(self.weights.head(target, tied=self.tied), self.logits_bias(target.shape[0]))
            cap, classifier = None, None
        self.weights.ignore("encoder.version", "decoder.version")  # left by fairseq
        self.weights.finish()
        return Spec(
            family=self.config.get("model_type"),
            encoder=encoder,
            decoder=decoder,
            output_scale=1.0,
            head=head,
            logit_cap=cap,
            classifier=classifier,
        )

    def classifier(self) -> Classifier:
        """Return the last layer of a sequence classification head, with the tokens that it goes by."""
        labels = len(label_names(self.config.values))
        output = self.weights.linear("classification_head.out_proj", labels, self.hidden_size, bias=True)
        return Classifier(output, self.start_token(), self.config.count("eos_token_id", least=0))

    def start_token(self) -> int | None:
        """Return the token that a classifier's decoder starts with, or None for the text's last token."""
        return self.config.count("decoder_start_token_id", least=0)

    def embeddings(self) -> tuple[Tensor, Tensor]:
        """Return the encoder's and the decoder's embedding tables."""
        vocabulary = self.config.count("vocab_size")
        return self.weights.embeddings(vocabulary, self.hidden_size, tied=self.tied)

    def logits_bias(self, vocabulary: int) -> Tensor | None:
        """Return the bias that is added to the logits, or None if it is absent or all zeros."""
        if "final_logits_bias" not in self.weights:
            return None
        bias = self.weights.get("final_logits_bias", 1, vocabulary).read()[0]
        return Tensor.of(bias) if bias.any() else None

    def stack(self, side: str, table: Tensor) -> Stack:
        layers = tuple(self.layer(side, index) for index in range(self.config.depth(f"{side}_layers")))
        embedding = Embedding(
            table=table,
            scale=math.sqrt(self.hidden_size) if self.config.flag("scale_embedding") else 1.0,
            positions=self.positions(f"{side}.embed_positions"),
            skipped_token=self.skipped_token(),
            norm=self.norm(f"{side}.layernorm_embedding") if self.has_embedding_norm else None,
        )
        final_norm = self.norm(f"{side}.layer_norm") if self.norm_first else None
        return Stack(embedding, layers, self.norm_first, final_norm)

    def positions(self, name: str) -> Tensor:
        """Return the table of position vectors, whose first row is for the first token."""
        # fairseq kept two rows for padding in front of the first position.
        return self.weights.get(f"{name}.weight", self.length + 2, self.hidden_size).skip(2)

    def skipped_token(self) -> int | None:
        """Return the id of the token that position numbering skips, such as M2M100's padding, or None."""
        return None

    def layer(self, side: str, index: int) -> Layer:
        name = f"{side}.layers.{index}"
        attention = self.attention(f"{name}.self_attn", side)
        cross_attention = self.attention(f"{name}.encoder_attn", side) if side == "decoder" else None
        inner = self.config.count(f"{side}_ffn_dim")
        feed_forward = FeedForward(
            self.norm(f"{name}.final_layer_norm"),
            gate=None,
            up=self.weights.linear(f"{name}.fc1", inner, self.hidden_size, bias=True),
            down=self.weights.linear(f"{name}.fc2", self.hidden_size, inner, bias=True),
            activation=self.config.activation("activation_function"),
        )
        return Layer(attention, cross_attention, feed_forward)

    def attention(self, name: str, side: str) -> Attention:
        heads = self.config.count(f"{side}_attention_heads")
        if self.hidden_size % heads:
            self.config.refuse(f"{side}_attention_heads", f"a divisor of d_model ({self.hidden_size})")
        query, key, value, output = (
            self.weights.linear(f"{name}.{part}_proj", self.hidden_size, self.hidden_size, bias=True)
            for part in ("q", "k", "v", "out")
        )
        scale = (self.hidden_size // heads) ** -0.5
        return Attention(self.norm(f"{name}_layer_norm"), (query, key, value), output, heads, scale)

    def norm(self, name: str) -> Norm:
        gain, bias = (self.weights.get(f"{name}.{part}", self.hidden_size) for part in ("weight", "bias"))
        return Norm("layer", gain, bias, _EPSILON)


class MBart(Bart):
    """Builds the spec of mBART, which is BART with each norm before its block."""

    norm_first = True

    def start_token(self) -> None:
        return None


class PLBart(Bart):
    """Builds the spec of PLBart, which differs from BART only in its defaults and its tokenizer."""


class Blenderbot(Bart):
    """Builds the spec of Blenderbot, which has each norm before its block and none on its embeddings."""

    norm_first = True
    has_embedding_norm = False

    def positions(self, name: str) -> Tensor:
        return self.weights.get(f"{name}.weight", self.length, self.hidden_size)


class Pegasus(Blenderbot):
    """Builds the spec of Pegasus, which is Blenderbot with sinusoidal positions."""

    def positions(self, name: str) -> Tensor:
        if f"{name}.weight" in self.weights:
            return super().positions(name)
        return Tensor((self.length, self.hidden_size), self._sinusoids)

    def _sinusoids(self, start: int, stop: int) -> Floats:
        periods = np.power(10000, 2 * (np.arange(self.hidden_size) // 2) / self.hidden_size)
        angles = np.arange(start, min(stop, self.length))[:, None] / periods
        return np.hstack([np.sin(angles[:, 0::2]), np.cos(angles[:, 1::2])]).astype(np.float32)


class Marian(Pegasus):
    """Builds the spec of Marian, which is Pegasus with norms after the blocks and maybe two vocabularies."""

    norm_first = False

    def embeddings(self) -> tuple[Tensor, Tensor]:
        if self.config.flag("share_encoder_decoder_embeddings"):
            return super().embeddings()
        sources = self.config.count("vocab_size")
        targets = self.config.count("decoder_vocab_size", sources)
        source = self.weights.get(ENCODER, sources, self.hidden_size)
        target = self.weights.first([DECODER, HEAD] if self.tied else [DECODER], targets, self.hidden_size)
        return source, self.weights.tie(target, source)


class M2M100(Bart):
    """Builds the spec of M2M100 and NLLB, whose sinusoidal positions do not count padding tokens."""

    norm_first = True
    has_embedding_norm = False

    def positions(self, name: str) -> Tensor:
        self.weights.ignore(f"{name}.weights", f"{name}._float_tensor")  # buffers that old versions saved
        self.config.count("d_model", least=4)
        unused = self.skipped_token() + 1
        return Tensor((unused + self.length, self.hidden_size), self._sinusoids).skip(unused)

    def skipped_token(self) -> int:
        return self.config.count("pad_token_id", least=0)

    def _sinusoids(self, start: int, stop: int) -> Floats:
        # Float32 at every step, as in Transformers: rounding in the angles grows with the position.
        half = self.hidden_size // 2
        exponents = np.arange(half, dtype=np.float32) * np.float32(-math.log(10000) / (half - 1))
        rates = np.exp(exponents, dtype=np.float64).astype(np.float32)
        angles = np.arange(start, stop, dtype=np.float32)[:, None] * rates
        return np.pad(np.hstack([np.sin(angles), np.cos(angles)]), [(0, 0), (0, self.hidden_size % 2)])
