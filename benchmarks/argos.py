"""The speed of `/translate` on an Argos package, against the calls to CTranslate2 that Argos Translate makes.

Argos is spared HTTP and its sentence splitter. The package holds t5-small in int8, and both use 4 beams.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import ctranslate2
import sentencepiece

from benchmarks.clients import ask_all, serving
from benchmarks.conversions import add_work_argument, kept
from benchmarks.report import markdown
from benchmarks.workloads import HUB_IDS, PROMPT, evenly_spaced
from seq2onnx.formats.textfiles import read_lines
from seq2onnx.runtime.cores import usable_cores
from seq2onnx.tokenizer.sentences import split_document
from tests.support.ctranslate2_models import argos_package

_CASES = ((1, 1), (1, 4), (32, 1))  # clients, and the lines of the source that make one request's paragraph
_LIBRETRANSLATE_THREADS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English sentences, one per line")
    parser.add_argument("--precision", default="int8", help="the server's")
    parser.add_argument("--count", type=int, default=32, help="sentences in a round")
    parser.add_argument("--rounds", type=int, default=3)
    add_work_argument(parser)
    arguments = parser.parse_args()

    write = partial(argos_package, checkpoint=HUB_IDS["t5-small"], quantization="int8")
    package = kept(arguments.work / "t5-small" / "argos", write)
    translate, lines = open_argos(package), evenly_spaced(read_lines(arguments.source), arguments.count)
    rows = []
    with serving(package, "--precision", arguments.precision, "--prefix", PROMPT) as (_, port):
        for clients, size in _CASES:
            texts = [" ".join(lines[start : start + size]) for start in range(0, len(lines), size)]
            requests = [{"q": text, "source": "en", "target": "de"} for text in texts]
            paragraphs = [split_document(text).sentences for text in texts]
            translate(paragraphs[0])
            asyncio.run(ask_all(port, "/translate", requests[:1], 1))
            seconds = []
            for _ in range(arguments.rounds):  # the two take turns, so that a busy spell slows both
                started = time.perf_counter()
                with ThreadPoolExecutor(min(clients, _LIBRETRANSLATE_THREADS)) as threads:
                    theirs = list(threads.map(translate, paragraphs))
                middle = time.perf_counter()
                replies, _ = asyncio.run(ask_all(port, "/translate", requests, clients))
                seconds.append((middle - started, time.perf_counter() - middle))
            ratios = [argos / server for argos, server in seconds]
            rates = [f"{len(lines) / statistics.median(side):.1f}" for side in zip(*seconds, strict=True)]
            ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            length = sum(len(reply["translatedText"]) for reply in replies) / sum(map(len, theirs))
            rows.append([clients, size, *rates, ratio, f"{length:.0%}"])
    heads = "Clients", "Lines in a request", "Argos lines/s", "Server lines/s", "Ratio", "Our text's length"
    print(markdown(heads, rows))


def open_argos(package: Path) -> Callable[[list[str]], str]:
    """Return a function that translates a paragraph's sentences, with Argos Translate 1.11's settings."""
    pieces = sentencepiece.SentencePieceProcessor(str(package / "sentencepiece.model"))
    translator = ctranslate2.Translator(
        str(package / "model"), compute_type="auto", intra_threads=usable_cores()
    )

    def translate(sentences: list[str]) -> str:
        results = translator.translate_batch(
            pieces.encode([PROMPT + sentence for sentence in sentences], out_type=str),
            replace_unknowns=True,
            max_batch_size=32,
            batch_type="tokens",
            beam_size=4,
            length_penalty=0.2,
            return_scores=True,
        )
        return str(pieces.decode([token for result in results for token in result.hypotheses[0]]))

    return translate


if __name__ == "__main__":
    main()
