"""Defines `Generate`, a callable for Ray Data's `map_batches`. It needs the `ray` extra."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import ray

from seq2onnx.errors import OptionError
from seq2onnx.jobs.cluster import device_on_worker
from seq2onnx.jobs.generating import Generator
from seq2onnx.jobs.rows import fold
from seq2onnx.loading.api import ModelChoice
from seq2onnx.runtime.cores import usable_cores
from seq2onnx.runtime.notices import warn

__all__ = ["Generate"]


class Generate:
    """Generates text for one column of each batch in Ray Data. Each actor loads the model once.

    It adds the columns `output`, `output_finish_reason` and `output_error`. `threads` defaults to the actor's
    `num_cpus`. Other arguments are those of `load` and `generate`.
    """

    def __init__(
        self,
        model: str | Path,
        column: str = "text",
        output_column: str = "output",
        *,
        precision: str | None = None,
        device: str = "cpu",
        engine: str | None = None,
        threads: int | None = None,
        revision: str | None = None,
        tokenizer: str | None = None,
        **options: Any,
    ) -> None:
        assigned = _assigned_resources()
        if threads is None and assigned is not None:
            threads = max(1, min(int(assigned.get("CPU", 1)), usable_cores()))
        if assigned is not None and 0 < assigned.get("GPU", 0) <= 1:
            device = device_on_worker(device)
        choice = ModelChoice(str(model), precision, device, threads, revision, tokenizer, engine)
        self._generator = Generator(choice.load(), options)
        self._column = column
        self._added = [output_column, f"{output_column}_finish_reason", f"{output_column}_error"]

    def __call__(self, batch: Any) -> Any:
        """Return a batch with the output columns added, in its own format: numpy, pandas or pyarrow."""
        is_arrow = isinstance(batch, pa.Table)
        cells = batch[self._find_column(list(batch.column_names if is_arrow else batch))]
        outcomes = self._generator.generate(
            [_input(cell) for cell in (cells.to_pylist() if is_arrow else cells)]
        )
        warn([outcome.notices for outcome in outcomes])
        # Empty strings rather than nulls give every block the same column types.
        columns = (
            [outcome.text or "" for outcome in outcomes],
            [outcome.finish_reason or "" for outcome in outcomes],
            [outcome.error or "" for outcome in outcomes],
        )
        added = dict(zip(self._added, columns, strict=True))
        if isinstance(batch, Mapping):
            return {**batch, **{name: np.array(values, object) for name, values in added.items()}}
        if not is_arrow:
            return batch.assign(**added)
        for name, values in added.items():
            batch = batch.append_column(name, pa.array(values, pa.string()))
        return batch

    def _find_column(self, names: list[str]) -> str:
        if taken := [name for name in self._added if name in names]:
            raise OptionError(f"The data already has a column {taken[0]!r}. Pass another output_column.")
        found = [name for name in names if fold(name) == fold(self._column)]
        if self._column not in names and len(found) != 1:
            raise OptionError(f"The data has no column {self._column!r}. Pass one of {names} as column.")
        return self._column if self._column in names else found[0]


def _input(cell: object) -> object:
    return "" if pd.isna(cell) is True else cell


def _assigned_resources() -> dict[str, float] | None:
    """Return the CPUs and GPUs that Ray gave this worker, or None outside a Ray worker."""
    if not ray.is_initialized() or ray.get_runtime_context().get_task_id() is None:
        return None
    return dict(ray.get_runtime_context().get_assigned_resources())  # type: ignore[no-untyped-call, unused-ignore]
