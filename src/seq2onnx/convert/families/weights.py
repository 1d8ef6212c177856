"""Hands a family its tensors by name, and collects every fault for one message."""

from __future__ import annotations

import numpy as np

from seq2onnx.convert.checkpoint import Checkpoint
from seq2onnx.convert.checkpoint.stored import plain_name
from seq2onnx.convert.spec import Linear
from seq2onnx.convert.tensor import Tensor
from seq2onnx.errors import CheckpointError, notify


class CheckpointWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._saved_names = {plain_name(name): name for name in [*checkpoint.tensors, *checkpoint.unusable]}
        self._explained: set[str] = set()
        self._faults: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._saved_names

    def get(self, name: str, *shape: int) -> Tensor:
        """The tensor, or zeros in its place after noting a fault that `finish` will raise."""
        saved = self._saved_names.get(name, name)
        self._explained.add(saved)
        tensor = self._checkpoint.tensors.get(saved)
        if tensor is None:
            self._faults[saved] = self._checkpoint.unusable.get(saved, "missing")
        elif tensor.shape != shape:
            self._faults[saved] = f"has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
        else:
            return tensor
        return Tensor.of(np.broadcast_to(np.float32(0), shape))

    def first(self, names: list[str], *shape: int) -> Tensor:
        """A tensor that may be saved under any of these names."""
        return self.get(next((name for name in names if name in self), names[0]), *shape)

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        weight = self.get(f"{name}.weight", outputs, inputs)
        return Linear(weight, self.get(f"{name}.bias", outputs) if bias else None)

    def tie(self, tensor: Tensor, *others: Tensor) -> Tensor:
        """The first of `others` that has the same values, else `tensor`: a saved copy is stored once."""
        if self._faults:
            return tensor
        return next((other for other in others if _equal(tensor, other)), tensor)

    def ignore(self, *names: str) -> None:
        """Tensors that some checkpoints hold and that do not affect the output."""
        self._explained.update(self._saved_names.get(name, name) for name in names)

    def ignore_copy(self, name: str, original: Tensor) -> None:
        copy = self._checkpoint.tensors.get(self._saved_names.get(name, name))
        if copy and (self._faults or _equal(copy, original)):
            self.ignore(name)

    def embeddings(self, vocabulary: int, hidden_size: int, *, tied: bool) -> tuple[Tensor, Tensor]:
        """The encoder's and the decoder's. Savers keep any one, or all, of a tied tensor's names."""
        own = ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
        common = ["shared.weight", *own, *(["lm_head.weight"] if tied else [])]
        encoder, decoder = (
            self.first([name] if name in self else common, vocabulary, hidden_size) for name in own
        )
        self.ignore("shared.weight")
        return encoder, self.tie(decoder, encoder)

    def head(self, embedding: Tensor, *, tied: bool) -> Tensor:
        if tied and "lm_head.weight" not in self:
            return embedding
        weight = self.tie(self.get("lm_head.weight", *embedding.shape), embedding)
        # An adapter may change the head alone, and Transformers 5 calls untied models tied too.
        expected = self._checkpoint.base != self._checkpoint.source or self.from_transformers_5
        if tied and weight is not embedding and not self._faults and not expected:
            notify(
                f"{self._checkpoint.source.name} sets tie_word_embeddings, but its lm_head.weight differs "
                "from its embedding. Using the saved lm_head.weight; Transformers 4 would tie the two."
            )
        return weight

    @property
    def from_transformers_5(self) -> bool:
        config = self._checkpoint.config
        major = str(config.get("transformers_version")).partition(".")[0]
        return "scale_decoder_outputs" in config or (major.isdecimal() and int(major) >= 5)

    def finish(self) -> None:
        """Raise for every tensor that was missing, damaged, misshaped or never asked for."""
        checkpoint = self._checkpoint
        for absent, kind in [("decoder.", "an encoder-only"), ("encoder.", "a decoder-only")]:
            other = "encoder." if absent == "decoder." else "decoder."
            if self._has_prefix(other) and not self._has_prefix(absent):
                raise CheckpointError(
                    f"{checkpoint.source.name} is {kind} model: it has no {absent[:-1]} weights. "
                    "Pass a checkpoint of the whole encoder-decoder model."
                )
        leftovers = sorted({*checkpoint.tensors, *checkpoint.unusable} - self._explained)
        unused = "left over: the model that config.json describes has no place for it"
        if faults := self._faults | {name: checkpoint.unusable.get(name, unused) for name in leftovers}:
            lines = "".join(f"\n  {name}: {fault}" for name, fault in faults.items())
            raise CheckpointError(
                f"{checkpoint.source.name} cannot be exported because of these tensors:{lines}\n"
                "Download or save the model again, unquantized, with the config.json that belongs to it. "
                "Remove leftover tensors only if generation does not use them."
            )

    def _has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._saved_names)


def _equal(first: Tensor, second: Tensor) -> bool:
    if first is second or first.shape != second.shape:
        return first is second
    # One row settles most cases without touching the rest of a large file.
    if not np.array_equal(first.read_rows(0, 1), second.read_rows(0, 1)):
        return False
    return all(map(np.array_equal, first.blocks(), second.blocks()))
