"""Runs a graph with IO binding, so that its inputs and outputs can stay on a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from seq2onnx.runtime.ort.failures import machine_failures
from seq2onnx.runtime.ort.sessions import Device

Input: TypeAlias = NDArray[Any] | ort.OrtValue


class Binding:
    """One thread's runs of a session. An input that is the same object as last time is not sent again."""

    def __init__(self, session: ort.InferenceSession, device: Device) -> None:
        self._session, self._device, self._binding = session, device, session.io_binding()
        self._bound: dict[str, Input] = {}

    def run(
        self, inputs: Mapping[str, Input], on_device: Sequence[str], on_host: Sequence[str] = ()
    ) -> list[ort.OrtValue]:
        """Run the graph, and return the outputs that stay on the device and then those copied to the host."""
        binding = self._binding
        with machine_failures():
            for name, value in inputs.items():
                if value is not self._bound.get(name):
                    bind = (
                        binding.bind_cpu_input
                        if isinstance(value, np.ndarray)
                        else binding.bind_ortvalue_input
                    )
                    bind(name, value)
                    self._bound[name] = value
        for name in on_device:
            binding.bind_output(name, self._device.kind, self._device.index)
        for name in on_host:
            binding.bind_output(name)
        self._session.run_with_iobinding(binding)
        # Indexing makes values that outlive the binding's own. In older releases, `get_outputs` does not.
        vector = binding.get_outputs_as_ortvaluevector()
        outputs = [ort.OrtValue(vector[index]) for index in range(len(vector))]
        binding.clear_binding_outputs()
        return outputs
