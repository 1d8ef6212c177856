"""Holds the options of ONNX Runtime's CUDA provider, and loads its libraries."""

from __future__ import annotations

import io
from contextlib import redirect_stdout
from functools import cache

import onnxruntime as ort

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
