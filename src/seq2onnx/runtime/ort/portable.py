"""Runs the portable pair of graphs, with IO binding to keep the KV cache on the device."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from seq2onnx.runtime.ort.arrays import padded, rows_of, sources_within
from seq2onnx.runtime.ort.failures import machine_failures
from seq2onnx.runtime.ort.sessions import SessionSettings
from seq2onnx.runtime.protocol import Ids, Limits, Logits, Need, whole_rows

_TOKEN_BUDGET = 4096
_PAST, _PRESENT = "past_key_values.", "present."


class PortableEngine:
    """An engine over an export's encoder and merged decoder."""

    name = "onnxruntime"

    def __init__(
        self, encoder: Path, decoder: Path, take_rows: Path | None, limits: Limits, settings: SessionSettings
    ) -> None:
        self.limits = limits
        self.device = settings.device
        data = {
            path.name: path
            for graph in (encoder, decoder)
            for path in graph.parent.glob(f"{graph.name}_data*")
        }
        self.encoder = settings.open(encoder, {"session.force_spinning_stop": "1"}, data)
        self.decoder = settings.open(decoder, None, data)
        self._take_rows = take_rows and SessionSettings(1, settings.device).open(take_rows)
        caches = [value for value in self.decoder.get_inputs() if value.name.startswith(_PAST)]
        self.cache_shapes = {value.name.removeprefix(_PAST): value.shape for value in caches}

    def workers(self, lengths: Sequence[int], beam_size: int) -> int:
        return 1

    def open(self, beam_size: int) -> PortableBatch:
        return PortableBatch(self, beam_size)

    def to_device(self, array: NDArray[Any]) -> ort.OrtValue:
        with machine_failures():
            return ort.OrtValue.ortvalue_from_numpy(
                np.ascontiguousarray(array), self.device.kind, self.device.index
            )

    def take(self, cache: ort.OrtValue, rows: Ids, length: int) -> ort.OrtValue:
        """Copy some rows of a KV cache, cut to a length."""
        if not self._take_rows or length == 0:
            return self.to_device(cache.numpy()[rows, :, :length])
        binding = self._take_rows.io_binding()
        binding.bind_ortvalue_input("cache", cache)
        binding.bind_cpu_input("rows", np.ascontiguousarray(rows, np.int64))
        binding.bind_cpu_input("length", np.array([length], np.int64))
        binding.bind_output("taken", self.device.kind, self.device.index)
        self._take_rows.run_with_iobinding(binding)
        return binding.get_outputs()[0]


class PortableBatch:
    """A batch on the portable pair. All rows are at one position, so sources join only an empty one."""

    def __init__(self, engine: PortableEngine, beam_size: int) -> None:
        self._engine, self._beam_size = engine, beam_size
        self._mask: Ids = np.zeros((0, 0), np.int64)
        self._memory: NDArray[np.float32] = np.zeros((0, 0, 0), np.float32)
        self._caches: dict[str, ort.OrtValue] = {}

    def room(self, lengths: Sequence[int]) -> int:
        return 0 if len(self._mask) else sources_within(_TOKEN_BUDGET, lengths, self._beam_size)

    def add(self, sources: Sequence[Sequence[int]]) -> None:
        ids, mask = padded(sources)
        (memory,) = self._engine.encoder.run(None, {"input_ids": ids, "attention_mask": mask})
        self._mask, self._memory = (
            mask.repeat(self._beam_size, axis=0),
            memory.repeat(self._beam_size, axis=0),
        )
        self._caches = {
            name: self._engine.to_device(np.zeros((len(self._mask), heads, 0, size), np.float32))
            for name, (_, heads, _, size) in self._engine.cache_shapes.items()
        }

    def step(self, tokens: Ids, need: Need) -> Logits:
        session, device = self._engine.decoder, self._engine.device
        binding = session.io_binding()
        binding.bind_cpu_input("input_ids", np.ascontiguousarray(tokens, np.int64))
        binding.bind_cpu_input("encoder_attention_mask", self._mask)
        # Only the first step reads the encoder's output, so later ones need not copy it to the device.
        is_first = self._memory.shape[1] > 0
        binding.bind_cpu_input("encoder_hidden_states", self._memory)
        binding.bind_output("logits")
        for name, cache in self._caches.items():
            binding.bind_ortvalue_input(_PAST + name, cache)
            binding.bind_output(_PRESENT + name, device.kind, device.index)
        session.run_with_iobinding(binding)
        logits, *present = binding.get_outputs()
        for name, cache in zip(list(self._caches), present, strict=True):
            if is_first or "decoder" in name:
                self._caches[name] = cache
        self._memory = self._memory[:, :0].copy()
        return whole_rows(np.array(logits.numpy()), need)

    def reorder(self, parents: Ids) -> None:
        if (parents != np.arange(len(parents))).any():
            self._take(parents, "decoder")

    def keep(self, sources: Ids) -> None:
        rows = rows_of(sources, self._beam_size)
        self._mask, self._memory = self._mask[rows], self._memory[rows]
        if len(rows):
            self._take(rows, "")
        else:
            self._caches = {}

    def rewind(self, count: int) -> None:
        self._take(np.arange(len(self._mask)), "decoder", count)

    def _take(self, rows: Ids, kind: str, cut: int = 0) -> None:
        for name, cache in self._caches.items():
            if kind in name:
                self._caches[name] = self._engine.take(cache, rows, cache.shape()[2] - cut)
