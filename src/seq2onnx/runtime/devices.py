"""Says which precisions of our own graphs a device can run, without asking the machine."""

from __future__ import annotations

from collections.abc import Collection

from seq2onnx.errors import DeviceError

# int8 and int4's output head quantize activations row by row, which ONNX Runtime's CUDA kernel refuses.
_CUDA_PRECISIONS = ("fp32", "fp16")


def is_cuda(device: str) -> bool:
    return str(device).lower().partition(":")[0] == "cuda"


def cuda_precisions(held: Collection[str]) -> list[str]:
    """List those of a folder's precisions that CUDA can run."""
    return [precision for precision in held if precision in _CUDA_PRECISIONS]


def precision_on(device: str, wanted: str | None, held: Collection[str]) -> str:
    """Return the precision that was asked for, or else the folder's first that the device can run."""
    if not is_cuda(device):
        return wanted or next(iter(held))
    usable = cuda_precisions(held)
    chosen = wanted or next(iter(usable or held))
    if chosen not in _CUDA_PRECISIONS:
        remedy = (
            f"Choose the precision {' or '.join(usable)}"
            if usable
            else "Export the checkpoint again with --precision fp16"
        )
        raise DeviceError(f'CUDA cannot run {chosen}. {remedy}, or use the device "cpu".')
    return chosen
