"""The largest value of every fp16 tensor in an export's portable graphs, on real text.

ONNX Runtime's CPU provider computes many fp16 operators in fp32, which hides overflow. Here every tensor
becomes a graph output, so each one is rounded to fp16 and seen.

    python -m benchmarks.fp16_ranges FOLDER --source eng.txt
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

import seq2onnx
from seq2onnx.formats.manifest import Manifest
from seq2onnx.options import read_defaults
from seq2onnx.runtime.ort.arrays import padded
from seq2onnx.tokenizer import Tokenizer

HALF_OF_FP16 = 65504 / 2


class WatchedGraph:
    def __init__(self, path: Path) -> None:
        model = ir.load(path)
        outputs = [value for node in model.graph for value in node.outputs if value.name]
        # The tensors inside an If are watched through its outputs: the mixed heads, keys and values.
        model.graph.outputs.extend(value for value in outputs if not value.is_graph_output())
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(path.parent)
        )
        self.session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)
        self.largest: dict[str, float] = {}

    def run(self, feed: dict[str, Any]) -> Any:
        results = self.session.run(None, feed)
        for output, values in zip(self.session.get_outputs(), results, strict=True):
            if values.dtype == np.float16 or output.name.startswith("present"):
                size = np.nan_to_num(
                    np.abs(values.astype(np.float32)).max(initial=0), nan=np.inf, posinf=np.inf
                )
                self.largest[output.name] = max(self.largest.get(output.name, 0), float(size))
        return results[0]


def measure(
    folder: Path, sources: Sequence[list[int]], fed: Sequence[list[int]]
) -> dict[str, dict[str, float]]:
    """For the encoder and the decoder, each tensor's largest size."""
    graphs = Manifest.read(folder).precisions["fp16"]
    encoder, decoder = (WatchedGraph(folder / name) for name in (graphs.encoder, graphs.decoder))
    caches = [value for value in decoder.session.get_inputs() if value.name.startswith("past")]
    empty = {value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32) for value in caches}
    for source, tokens in zip(sources, fed, strict=True):
        ids, mask = padded([source])
        memory = encoder.run({"input_ids": ids, "attention_mask": mask})
        feed = {
            "input_ids": np.array([tokens]),
            "encoder_attention_mask": mask,
            "encoder_hidden_states": memory,
        }
        decoder.run(feed | empty)
    return {"encoder": encoder.largest, "decoder": decoder.largest}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--source", type=Path, required=True)
    parser.add_argument("--prefix", default="translate English to German: ")
    parser.add_argument("--sentences", type=int, default=100)
    arguments = parser.parse_args()
    lines = arguments.source.read_text(encoding="utf-8-sig").splitlines()
    texts = [arguments.prefix + line for line in lines[:: max(1, len(lines) // arguments.sentences)]]
    texts = [*texts[: arguments.sentences], "summarize: " + " ".join(lines[:15])]
    results = seq2onnx.load(arguments.folder, precision="fp16").generate(texts, max_new_tokens=128)
    start = read_defaults(arguments.folder).decoder_start_token_id or 0
    fed = [[start, *result.token_ids[:-1]] for result in results]
    for name, sizes in measure(arguments.folder, Tokenizer.load(arguments.folder).encode(texts), fed).items():
        # The constant that hides keys is 10,000 by design, and would mask the activations' own figure.
        own = max(size for tensor, size in sizes.items() if not tensor.startswith(("Where", "Expand")))
        over = sum(size > HALF_OF_FP16 for size in sizes.values())
        print(
            f"{name}: {len(sizes)} tensors, largest activation {own:,.0f}, {over} above {HALF_OF_FP16:,.0f}"
        )


if __name__ == "__main__":
    main()
