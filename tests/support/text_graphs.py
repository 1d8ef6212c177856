"""A tokenizer's two graphs without a model between them, and text that is hard on them."""

import random

import numpy as np
import onnx_ir as ir

from seq2onnx.convert.graph.builder import Builder
from seq2onnx.convert.graph.text.arrays import Array, Scope
from seq2onnx.convert.graph.text.languages import TargetLanguage
from seq2onnx.convert.graph.text.tokenizer import GraphTokenizer
from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.ort.arrays import padded
from seq2onnx.runtime.ort.single_file import from_bytes, to_bytes
from seq2onnx.sources.hub import locate, read_json
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import FILE_NAMES
from tests.support.single_file import open_loop


def session_of(build, **inputs):
    """`build` gets an Array for each input, which is named with its type and rank, and gives the outputs."""
    scope = Scope(Builder("test"))
    arrays = [
        Array(scope, scope.b.input(name, dtype, [None] * rank), dtype)
        for name, (dtype, rank) in inputs.items()
    ]
    for output in build(*arrays):
        scope.b.output(output.value, output.dtype)
    return open_loop(ir.to_proto(scope.b.model()).SerializeToString())


def published_tokenizer(model):
    source = locate(model)
    return Tokenizer(source.fetch_present(FILE_NAMES), read_json(source, "config.json"), {})


class Graphs:
    def __init__(self, tokenizer, limit=4096, **options):
        options = GenerationOptions(**options)
        graph, language = GraphTokenizer(tokenizer, options, limit), TargetLanguage(tokenizer, options, None)
        self.encoder = session_of(lambda text: graph.encode(text, language), text=(np.uint8, 2))
        self.decoder = session_of(
            lambda ids, mask: [graph.decode(ids, mask > 0)], ids=(np.int64, 2), mask=(np.int64, 2)
        )

    def encode(self, texts):
        ids, mask, _ = self.encoder.run(None, {"text": to_bytes(texts)})
        return [row[kept].tolist() for row, kept in zip(ids, mask, strict=True)]

    def decode(self, rows):
        ids, mask = padded([*rows, [0]])
        return from_bytes(self.decoder.run(None, {"ids": ids, "mask": mask})[0])[:-1]


_RANGES = [
    (0x01, 0x7F),
    (0x80, 0x24F),  # Latin and controls
    (0x300, 0x36F),  # combining marks
    (0x370, 0x6FF),
    (0x900, 0x9FF),  # conjuncts
    (0x1100, 0x11FF),  # jamo, which compose
    (0x2000, 0x218F),  # spaces, joiners, letterlike symbols
    (0x3000, 0x33FF),
    (0xAC00, 0xAC40),
    (0xFB00, 0xFFFF),  # compatibility forms
    (0x1F1E6, 0x1F64F),
    (0x80, 0xD7FF),
    (0x10000, 0x10FFFF),
]
_FRAGMENTS = [
    *[" "] * 12,
    *[
        "the",
        "house",
        "Haus",
        "aaa",
        "....",
        "ll",
        "12",
        "345",
        "'s",
        "'re",
        "'ll",
        "'",
        "n't",
        " ' ",
        " ,",
        ".",
    ],
    *["  ", "\n", "\r\n", "\t", "\x00a", "\x1c", "\x85", "\xa0", "\u200d", "\ufeff", "\ufffd", "▁", "\u0301"],
    *[
        "e\u0301",
        "ª\u0301",
        "ﬁ",
        "ｶﾞ",
        "\u0600ª",
        "😀\u200d™\u0301",
        "\u0915\u094d\u0958\u0301",
        "＜unk＞",
        "<0x41>",
    ],
    *[
        "</s>",
        "<pad>",
        "<unk>",
        "<s>",
        "<mask>",
        "<extra_id_1>",
        "<extra_id_",
        "<n>",
        "x>>de<<",
        "<<",
        "x<2de>",
    ],
]


def arbitrary_texts(count, more=(), seed=0):
    generator, fragments = random.Random(seed), [*_FRAGMENTS, *more * 3]

    def part():
        if generator.random() < 0.65:
            return generator.choice(fragments)
        low, high = generator.choice(_RANGES)
        return "".join(chr(generator.randint(low, high)) for _ in range(generator.randint(1, 3)))

    return ["".join(part() for _ in range(generator.randint(0, 12))) for _ in range(count)]
