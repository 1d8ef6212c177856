"""Loading an export in Optimum."""

from optimum.onnxruntime import ORTModelForSeq2SeqLM

from seq2onnx.formats.manifest import SUFFIXES
from tests.consumers.oracle import one_thread


def load_in_optimum(folder, precision=None, **options):
    """A precision is named as docs/optimum.md says. Without one, Optimum chooses the files."""
    if precision:
        options |= {
            "encoder_file_name": f"encoder_model{SUFFIXES[precision]}.onnx",
            "decoder_file_name": f"decoder_model_merged{SUFFIXES[precision]}.onnx",
            "use_cache": False,
        }
    model = ORTModelForSeq2SeqLM.from_pretrained(folder, session_options=one_thread(), **options)
    if precision:
        model.config.use_cache = model.generation_config.use_cache = True
    return model
