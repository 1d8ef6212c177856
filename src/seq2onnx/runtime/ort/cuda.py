"""Holds the options of ONNX Runtime's CUDA provider, loads its libraries, and measures free memory."""

from __future__ import annotations

import ctypes
import io
import sys
from contextlib import redirect_stdout
from functools import cache

import onnxruntime as ort

from seq2onnx.errors import DeviceError

INSTALL = "`pip install 'onnxruntime-gpu[cuda,cudnn]'`"
REMEDY = (
    f"Check the driver and the GPU's number with `nvidia-smi`, and get CUDA and cuDNN with {INSTALL}. "
    'Or use the device "cpu".'
)

PROVIDER_OPTIONS = {
    # TF32, the default, keeps 10 of fp32's 23 mantissa bits.
    "use_tf32": 0,
    # Unfused attention only. The memory-efficient kernel is chosen by the number of queries, and then
    # refuses a bias unless the number of keys is aligned too.
    "sdpa_kernel": 16,
    # Older releases otherwise sum a norm's squares in fp16, which overflows. Newer ones ignore this.
    "enable_skip_layer_norm_strict_mode": 1,
}


@cache
def load_libraries() -> list[str]:
    """Load the CUDA and cuDNN that pip installed, and return ONNX Runtime's account of any failures."""
    with redirect_stdout(io.StringIO()) as printed:  # where it would be mixed into the generated text
        ort.preload_dlls()
    return printed.getvalue().splitlines()


def free_memory(index: int) -> int:
    """Return a device's free bytes. ONNX Runtime cannot tell, so this asks CUDA's runtime library."""
    major = ort.cuda_version.partition(".")[0]
    try:
        runtime = ctypes.CDLL(f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}")
    except OSError as error:
        raise DeviceError(f"CUDA's runtime library cannot load: {error}\n{REMEDY}") from error
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if code := runtime.cudaSetDevice(index) or runtime.cudaMemGetInfo(*map(ctypes.byref, (free, total))):
        raise DeviceError(f"CUDA failure {code} while measuring the memory of device {index}.\n{REMEDY}")
    return free.value
