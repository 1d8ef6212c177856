"""Builds the spec of a CTranslate2 model. Its variables describe the architecture, whatever trained it."""

import math
import re
from functools import cache

import numpy as np

from seq2onnx.convert.ctranslate2.model_bin import ModelFile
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
)
from seq2onnx.convert.tensor import Tensor, stack_rows
from seq2onnx.errors import CheckpointError
from seq2onnx.formats.schema import Activation

ZERO_START = "decoder/start_from_zero_embedding"
_VARIANTS = {
    r"relative_(asymmetric_)?position_keys$": "Shaw's relative positions",
    r"rotary_dim$": "rotary positions",
    r"alibi$": "ALiBi",
    r"num_heads_kv$|multi_query_attention$": "multi-query attention",
    r"embeddings_1/": "source features",
    r"sliding_window$": "sliding-window attention",
    r"weight_zero$": "AWQ quantization",
}
_KNOWN = re.compile(
    r"(unk|bos|eos)_token|with_(source_[be]os|target_bos)|user_decoder_start_tokens"
    r"|((en|de)coder/)?(num_heads|pre_norm|activation|embeddings_merge|alignment_(layer|heads))"
    rf"|{ZERO_START}|decoder/(scale_outputs|projection/(weight|weight_scale|bias))"
    r"|(en|de)coder/(scale_embeddings|position_encodings/encodings|layer(_norm|norm_embedding)/(gamma|beta)"
    r"|embeddings(_0)?/(weight|weight_scale|multiply_by_sqrt_depth)"
    r"|layer_\d{1,3}/(self_attention|attention|ffn)/(linear_(\d|0_noact)/(weight|weight_scale|bias)"
    r"|layer_norm/(gamma|beta)|queries_scale|relative_attention_(bias|max_distance)))"
)
_SIGMOID_GELU = 4  # x * sigmoid(1.702 x), which is SiLU between two scalings
_ACTIVATIONS: dict[int, Activation] = {0: "relu", 1: "gelu_tanh", 2: "silu", 3: "gelu", _SIGMOID_GELU: "silu"}
_POSITIONS = 1024  # CTranslate2's own default limit, for a model that stores no table
_WIDEST = 1 << 14  # a bound on that table, which takes no room in the file
NEVER = -1000.0  # a logit whose probability is 0, and which fp16 can hold


def build_spec(file: ModelFile, epsilon: float | None) -> Spec:
    """Describe the layers and weights of a model.bin. `epsilon` is its config's, for the norms."""
    _refuse_variants(file)
    builder = _Builder(file, epsilon)
    encoder, decoder = builder.stack("encoder"), builder.stack("decoder")
    return Spec(
        family=_family(encoder),
        encoder=encoder,
        decoder=decoder,
        output_scale=float(file.scalar("decoder/scale_outputs", 1)),
        head=builder.head(),
    )


def _refuse_variants(file: ModelFile) -> None:
    """Refuse a model with any variable that the spec has no place for, other than a flag that is off."""
    unknown = [
        name
        for name, value in file.variables.items()
        if not _KNOWN.fullmatch(name) and (value.shape or value.dtype != np.int8 or value)
    ]
    named = [words for pattern, words in _VARIANTS.items() if any(re.search(pattern, n) for n in unknown)]
    if unknown:
        raise _unsupported(file, " and ".join(named) or f"the variable {unknown[0][:200]!r}")


def _unsupported(file: ModelFile, variant: str) -> CheckpointError:
    return CheckpointError(
        f"{file.label} uses {variant}, which seq2onnx cannot import. Keep this model on CTranslate2, or "
        "export its Transformers checkpoint if it has one."
    )


def _family(encoder: Stack) -> str:
    """Name the Transformers model type with such layers, from which other runtimes learn their shapes."""
    if encoder.layers[0].attention.bias:
        return "t5"
    if encoder.embedding.norm:
        return "mbart" if encoder.norm_first else "bart"
    return "m2m_100" if encoder.norm_first else "marian"


class _Builder:
    """Reads each part of a transformer from its variables, and checks that their shapes fit together."""

    def __init__(self, file: ModelFile, epsilon: float | None) -> None:
        self.file, self.epsilon = file, epsilon
        self.vocabulary, self.hidden_size = file.tensor("decoder/embeddings/weight", None, None).shape
        # Marian starts its decoder from zeros. As in Transformers, one more token stands for those.
        self.adds_start = bool(file.scalar(ZERO_START, 0))
        zeros = Tensor.of(np.zeros((1, self.hidden_size)))
        self.extended = cache(lambda table: stack_rows([table, zeros]) if self.adds_start else table)
        self.shared_bias = cache(RelativeBias)

    def setting(self, side: str, name: str, default: int) -> int:
        """Return a setting of one stack, which older revisions give once for both."""
        return int(self.file.scalar(f"{side}/{name}", self.file.scalar(name, default)))

    def head(self) -> Linear:
        head = self.linear("decoder/projection", self.vocabulary, self.hidden_size)
        if not self.adds_start:
            return head
        bias = head.bias.read() if head.bias else np.zeros(self.vocabulary)
        return Linear(self.extended(head.weight), Tensor.of(np.append(bias, NEVER)))

    def stack(self, side: str) -> Stack:
        names = (name.split("/") for name in self.file.variables)
        depth = len({parts[1] for parts in names if parts[0] == side and len(parts) > 3})
        layers = tuple(self.layer(side, f"{side}/layer_{index}") for index in range(max(depth, 1)))
        embedding = self.embedding(side, has_positions=not layers[0].attention.bias)
        norm_first = bool(self.setting(side, "pre_norm", 1))
        return Stack(embedding, layers, norm_first, self.optional_norm(f"{side}/layer_norm"))

    def embedding(self, side: str, has_positions: bool) -> Embedding:
        file, name = self.file, f"{side}/embeddings"
        weight = f"{name}/weight" if f"{name}/weight" in file.variables else f"{name}_0/weight"
        scale = file.scalar(f"{side}/scale_embeddings", file.scalar(f"{name}/multiply_by_sqrt_depth", 1))
        if isinstance(scale, int):  # a flag, and not the factor itself
            scale = math.sqrt(self.hidden_size) if scale else 1.0
        return Embedding(
            table=self.extended(file.tensor(weight, None, self.hidden_size)),
            scale=scale,
            positions=self.positions(f"{side}/position_encodings/encodings") if has_positions else None,
            norm=self.optional_norm(f"{side}/layernorm_embedding"),
        )

    def positions(self, name: str) -> Tensor:
        """Return the stored table of position vectors, or else OpenNMT-tf's sinusoids, which count from 1."""
        if name in self.file.variables or self.hidden_size not in range(4, _WIDEST, 2):
            return self.file.tensor(name, None, self.hidden_size)
        rates = np.geomspace(1, 1 / 10000, self.hidden_size // 2)
        angles = np.arange(1, _POSITIONS + 1)[:, None] * rates
        return Tensor.of(np.hstack([np.sin(angles), np.cos(angles)]))

    def layer(self, side: str, name: str) -> Layer:
        attention = self.attention(side, f"{name}/self_attention", fused=[3])
        cross = self.attention(side, f"{name}/attention", fused=[1, 2]) if side == "decoder" else None
        return Layer(attention, cross, self.feed_forward(side, f"{name}/ffn"))

    def attention(self, side: str, name: str, fused: list[int]) -> Attention:
        """Read an attention block. `fused` says how many of query, key and value each linear layer holds."""
        file, heads = self.file, self.setting(side, "num_heads", self.file.default_heads)
        inner = file.tensor(f"{side}/layer_0/self_attention/linear_1/weight", None, None).shape[1]
        if not 0 < heads <= self.hidden_size or inner % heads:
            raise file.damaged(f"its {heads} heads do not divide a width of {inner}")
        projections: list[Linear] = []
        for index, count in enumerate(fused):
            whole = self.linear(f"{name}/linear_{index}", count * inner, self.hidden_size)
            for start in range(0, count * inner, inner):
                bias = whole.bias and whole.bias.rows(start, inner)
                projections.append(Linear(whole.weight.rows(start, inner), bias))
        output = self.linear(f"{name}/linear_{len(fused)}", self.hidden_size, inner)
        scale = float(file.scalar(f"{name}/queries_scale", (self.hidden_size // heads) ** -0.5))
        norm, relative = self.norm(f"{name}/layer_norm"), self.relative_bias(side, name, heads)
        return Attention(norm, tuple(projections), output, heads, scale, relative)

    def relative_bias(self, side: str, name: str, heads: int) -> RelativeBias | None:
        if f"{name}/relative_attention_bias" not in self.file.variables:
            return None
        table = self.file.tensor(f"{name}/relative_attention_bias", None, heads)
        distance = int(self.file.scalar(f"{name}/relative_attention_max_distance"))
        if not 2 <= table.shape[0] // 2 < distance:
            raise self.file.damaged(f"{name} has {table.shape[0]} buckets for a distance of {distance}")
        return self.shared_bias(table, distance, side == "encoder")

    def feed_forward(self, side: str, name: str) -> FeedForward:
        activation = self.setting(side, "activation", 0)
        if activation not in _ACTIVATIONS:
            names = {5: "tanh", 6: "sigmoid"}
            raise _unsupported(self.file, f"the activation {names.get(activation, activation)}")
        first = self.linear(f"{name}/linear_0", None, self.hidden_size)
        inner = first.weight.shape[0]
        down = self.linear(f"{name}/linear_1", self.hidden_size, inner)
        if activation == _SIGMOID_GELU:
            first = Linear(first.weight.times(1.702), first.bias and first.bias.times(1.702))
            down = Linear(down.weight.times(1 / 1.702), down.bias)
        gate, up = None, first
        if f"{name}/linear_0_noact/weight" in self.file.variables:
            gate, up = first, self.linear(f"{name}/linear_0_noact", inner, self.hidden_size)
        return FeedForward(self.norm(f"{name}/layer_norm"), gate, up, down, _ACTIVATIONS[activation])

    def linear(self, name: str, outputs: int | None, inputs: int) -> Linear:
        weight = self.file.tensor(f"{name}/weight", outputs, inputs)
        return Linear(weight, self.optional_vector(f"{name}/bias", weight.shape[0]))

    def norm(self, name: str) -> Norm:
        gain = self.file.tensor(f"{name}/gamma", self.hidden_size)
        bias = self.optional_vector(f"{name}/beta", self.hidden_size)
        return Norm("layer" if bias else "rms", gain, bias, self.epsilon or (1e-5 if bias else 1e-6))

    def optional_norm(self, name: str) -> Norm | None:
        return self.norm(name) if f"{name}/gamma" in self.file.variables else None

    def optional_vector(self, name: str, size: int) -> Tensor | None:
        return self.file.tensor(name, size) if name in self.file.variables else None
