"""Looks up a checkpoint's tensors by name, and reports all missing or misshaped ones in one error."""

from __future__ import annotations

import numpy as np

from seq2onnx.convert.checkpoint import Checkpoint
from seq2onnx.convert.checkpoint.stored import plain_name
from seq2onnx.convert.checkpoint.tying import DECODER, ENCODER, HEAD, SHARED
from seq2onnx.convert.spec import Linear
from seq2onnx.convert.tensor import Tensor
from seq2onnx.errors import CheckpointError


class CheckpointWeights:
    """Gives a checkpoint's tensors by name and expected shape, and tracks which ones were asked for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._saved_names = {plain_name(name): name for name in [*checkpoint.tensors, *checkpoint.unusable]}
        self._explained: set[str] = set()
        self._faults: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._saved_names

    def get(self, name: str, *shape: int) -> Tensor:
        """Return a tensor. If it is missing or misshaped, note the fault for `finish` and return zeros."""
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
        """Return the tensor under the first of these names that the checkpoint has."""
        return self.get(next((name for name in names if name in self), names[0]), *shape)

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        weight = self.get(f"{name}.weight", outputs, inputs)
        return Linear(weight, self.get(f"{name}.bias", outputs) if bias else None)

    def tie(self, tensor: Tensor, *others: Tensor) -> Tensor:
        """Return the first of `others` that equals `tensor`, or else `tensor`, to store duplicates once."""
        if self._faults:
            return tensor
        return next((other for other in others if tensor.equals(other)), tensor)

    def ignore(self, *names: str) -> None:
        """Mark checkpoint tensors as unused on purpose, so that `finish` does not report them."""
        self._explained.update(self._saved_names.get(name, name) for name in names)

    def under(self, *prefixes: str) -> list[str]:
        """Return the names of the tensors that start with any of these prefixes."""
        return [name for name in self._saved_names if name.startswith(prefixes)]

    def ignore_copy(self, name: str, original: Tensor) -> None:
        """Mark a checkpoint tensor as unused on purpose, if it is a duplicate of `original`."""
        copy = self._checkpoint.tensors.get(self._saved_names.get(name, name))
        if copy and (self._faults or copy.equals(original)):
            self.ignore(name)

    def embeddings(self, vocabulary: int, hidden_size: int, *, tied: bool) -> tuple[Tensor, Tensor]:
        """Return the encoder's and the decoder's embedding tables.

        A tied table may have been saved under any one of its names, or under all of them.
        """
        common = [SHARED, ENCODER, DECODER, *([HEAD] if tied else [])]
        encoder, decoder = (
            self.first([name] if name in self else common, vocabulary, hidden_size)
            for name in (ENCODER, DECODER)
        )
        self.ignore(SHARED)
        return encoder, self.tie(decoder, encoder)

    def head(self, embedding: Tensor, *, tied: bool) -> Tensor:
        """Return the output head's matrix, which is `embedding` itself when the two are tied or equal."""
        if tied and HEAD not in self:
            return embedding
        return self.tie(self.get(HEAD, *embedding.shape), embedding)

    def finish(self) -> None:
        """Raise one error that lists every tensor that was missing, damaged, misshaped or left over."""
        checkpoint = self._checkpoint
        for absent, kind in [("decoder.", "an encoder-only"), ("encoder.", "a decoder-only")]:
            other = "encoder." if absent == "decoder." else "decoder."
            if self.under(other) and not self.under(absent):
                raise CheckpointError(
                    f"{checkpoint.source.label} is {kind} model: it has no {absent[:-1]} weights. "
                    "Pass a checkpoint of the whole encoder-decoder model."
                )
        leftovers = sorted({*checkpoint.tensors, *checkpoint.unusable} - self._explained)
        unused = "left over: the model that config.json describes has no place for it"
        if faults := self._faults | {name: checkpoint.unusable.get(name, unused) for name in leftovers}:
            lines = "".join(f"\n  {name}: {fault}" for name, fault in faults.items())
            raise CheckpointError(
                f"{checkpoint.source.label} cannot be exported because of these tensors:{lines}\n"
                "Download or save the model again, unquantized, with the config.json that belongs to it. "
                "Remove leftover tensors only if generation does not use them."
            )
