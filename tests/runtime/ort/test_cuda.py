"""What can be checked of the CUDA path without its provider."""

import onnxruntime
import pytest

import seq2onnx
from seq2onnx.errors import DeviceError
from seq2onnx.loading.api import ModelChoice
from seq2onnx.runtime.ort import cuda
from seq2onnx.runtime.ort.failures import machine_failures
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore:Specified provider")


@pytest.fixture
def opened(monkeypatch):
    """Lets this build try CUDA, which cannot start. Lists the graphs and provider options that it tried."""
    calls, start = [], onnxruntime.InferenceSession.__init__

    def record(session, graph, options, providers, provider_options, **keywords):
        if providers == ["CUDAExecutionProvider"]:
            calls.append((graph, *provider_options))
        start(session, graph, options, providers, provider_options, **keywords)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", record)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    cuda.load_libraries.cache_clear()
    yield calls
    cuda.load_libraries.cache_clear()


def test_cuda_gets_full_precision_and_the_first_graphs_that_it_can_run(opened):
    folder = tiny.export("t5", ("int8", "fp16"))
    with pytest.raises(DeviceError, match="could not be started"):
        seq2onnx.load(folder, device="cuda:1")
    options = {"device_id": 1, "use_tf32": 0, "sdpa_kernel": 16, "enable_skip_layer_norm_strict_mode": 1}
    assert opened == [(str(folder / "onnx/encoder_model_fp16.onnx"), options)]


def test_a_job_is_not_resumed_in_another_devices_default_precision():
    folder = str(tiny.export("t5", ("int8", "fp16")))
    on_cuda = ModelChoice(folder, device="cuda").fingerprint()
    assert ModelChoice(folder, "fp16").fingerprint() == on_cuda != ModelChoice(folder).fingerprint()


def test_cuda_refuses_quantized_graphs_and_names_others(opened):
    with pytest.raises(DeviceError, match=r"cannot run int8\. Choose the precision fp16,"):
        seq2onnx.load(tiny.export("t5", ("int8", "fp16")), "int8", device="cuda")
    with pytest.raises(DeviceError, match=r"cannot run int4\. Export .* --precision fp16"):
        seq2onnx.load(tiny.export("t5", ("int4",)), device="CUDA:0")
    with pytest.raises(DeviceError, match=r"cannot run int4\. Choose the precision fp32 or fp16"):
        seq2onnx.load(tiny.checkpoint("t5"), "int4", device="cuda", progress=pytest.fail)
    assert opened == []


def test_a_library_that_does_not_load_is_named_in_the_error_only(opened, monkeypatch, capsys):
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcublas.so.13"))
    with pytest.raises(DeviceError, match=r"(?s)libcublas\.so\.13.*onnxruntime-gpu\[cuda,cudnn\]"):
        seq2onnx.load(tiny.export("t5"), device="cuda")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("text", "kind", "start"),
    [
        ("9 : NOT_IMPLEMENTED : cuDNN is unavailable or disabled: no libcudnn.so\n", DeviceError, "cuDNN is"),
        ("void] CUDA failure 35: CUDA driver version is insufficient ; GPU=-1", DeviceError, "CUDA failure"),
        ("void] CUDA failure 2: out of memory ; GPU=0", MemoryError, "Out of memory"),
        ("Status Message: bad allocation", MemoryError, "Out of memory"),
        ("Protobuf parsing failed", RuntimeError, "Protobuf"),
    ],
)
def test_failures_are_told_apart(text, kind, start):
    with pytest.raises(kind, match=f"^{start}"), machine_failures():
        raise RuntimeError(text)
