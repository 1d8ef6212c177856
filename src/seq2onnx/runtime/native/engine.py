"""Loads a model into the native engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from seq2onnx.formats.layout import Layout, damaged_layout
from seq2onnx.runtime.cores import usable_cores
from seq2onnx.runtime.native.batch import NativeBatch
from seq2onnx.runtime.native.library import Kernels
from seq2onnx.runtime.native.programs import Programs
from seq2onnx.runtime.native.threads import Threads
from seq2onnx.runtime.native.weights import Weights, require
from seq2onnx.runtime.protocol import Limits
from seq2onnx.runtime.stamps import Stamps

# Workers run Python between steps, and past this many they queue for the GIL.
_MAX_WORKERS = 32
# Each worker reads all the weights at every step, which pays only when it has rows to spread that over.
_ROWS_PER_WORKER = 16


class NativeEngine:
    """An engine on our C kernels, with one copy of the weights for any number of batches and threads."""

    name = "native"

    def __init__(
        self,
        layout: Path,
        data_files: Sequence[Path],
        limits: Limits,
        kernels: Kernels,
        threads: int,
        scratch: Path | None = None,
    ) -> None:
        """Read the encoder's, the decoder's and any shortlist's data file. `Weights` explains `scratch`."""
        self.threads = Threads(kernels, threads)
        # More batches than cores would only make each one smaller.
        self._most_workers = min(_MAX_WORKERS, usable_cores())
        stamps = Stamps([layout, *data_files])
        self.layout = Layout.read(layout)
        self.limits = replace(limits, has_shortlist=self.layout.shortlist is not None, repeats_sources=True)
        try:
            self._check_limits()
            weights = Weights(
                dict(zip(("encoder", "decoder", "shortlist"), data_files, strict=False)), kernels, scratch
            )
            self._load(weights, threads)
        except ValueError as error:
            raise damaged_layout(layout, error) from error
        stamps.require_unchanged()
        self.limits = replace(self.limits, attention_heads=self.programs.cross_attention_heads)

    def workers(self, lengths: Sequence[int], beam_size: int) -> int:
        """Return how many batches to decode in parallel: one per thread, or fewer if there are few rows."""
        most = max(1, min(self._most_workers, len(lengths) * beam_size // _ROWS_PER_WORKER))
        team = -(-self.threads.count // most)
        return -(-self.threads.count // team)

    def open(self, beam_size: int) -> NativeBatch:
        return NativeBatch(self.layout, self.programs, self.threads, beam_size)

    def _load(self, weights: Weights, threads: int) -> None:
        self.programs = Programs(self.layout, weights)
        weights.load(threads)

    def _check_limits(self) -> None:
        limits, source, target = self.limits, self.layout.encoder.embedding, self.layout.decoder.embedding
        scored = target.table if self.layout.classifier else self.layout.head.weight
        vocabularies = source.table.outputs, target.table.outputs, scored.outputs
        expected = limits.source_vocabulary, limits.target_vocabulary, limits.target_vocabulary
        require(vocabularies == expected, "its vocabulary is not the manifest's")
        for table, length in (
            (source.positions, limits.source_length),
            (target.positions, limits.target_length),
        ):
            require(table is None or table.outputs == length, "its longest text is not the manifest's")
