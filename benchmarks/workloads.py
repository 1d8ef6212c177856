"""The models, the texts and the decoding settings that every engine is given."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from seq2onnx.formats.textfiles import read_lines

PROMPT = "translate English to German: "
RANDOM_MODEL = "mt5-small-shape"
HUB_IDS = {
    "t5-small": "google-t5/t5-small",
    "t5-base": "google-t5/t5-base",
    "flan-t5-small": "google/flan-t5-small",
    "flan-t5-base": "google/flan-t5-base",
    "bart-base": "facebook/bart-base",
    "bart-large-cnn": "facebook/bart-large-cnn",
}
GREEDY = {"max_new_tokens": 128, "num_beams": 1}
# CTranslate2 has only one stopping rule, which is Transformers' early_stopping=True.
BEAMS = {"max_new_tokens": 128, "num_beams": 4, "early_stopping": True}
FIXED_LENGTH = {"max_new_tokens": 32, "min_new_tokens": 32, "num_beams": 1}
FIXED_LENGTH_BEAMS = BEAMS | FIXED_LENGTH | {"num_beams": BEAMS["num_beams"]}
# Our int8 exported with --shortlist. The rivals run their plain int8 against it.
SHORTLIST = "int8-shortlist"
PRECISIONS = ("int8", SHORTLIST, "fp32")

Item = TypeVar("Item")


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    settings: dict[str, Any]  # on top of the checkpoint's own
    size: int  # inputs in a default run
    full_size: int  # and with --full
    precisions: tuple[str, ...] = ("int8", "fp32")

    @property
    def one_per_call(self) -> bool:
        return self.name == "latency"


WORKLOADS = (
    Workload("latency", "t5-small", GREEDY, 16, 48),
    Workload("throughput", "t5-small", GREEDY, 256, 512),
    Workload("beam", "t5-small", BEAMS, 96, 192),
    Workload("latency", "flan-t5-base", GREEDY, 6, 24),
    Workload("throughput", "flan-t5-base", GREEDY, 256, 256),
    Workload("beam", "flan-t5-base", BEAMS, 96, 96),
    Workload("latency", RANDOM_MODEL, FIXED_LENGTH, 4, 12),
    Workload("latency", "t5gemma-base-shape", FIXED_LENGTH, 4, 12, ("int8",)),
    Workload("throughput", "t5gemma-base-shape", FIXED_LENGTH, 96, 256, ("int8",)),
    Workload("latency", "opus-mt-shape", FIXED_LENGTH, 16, 48, ("int8", SHORTLIST)),
    Workload("throughput", "opus-mt-shape", FIXED_LENGTH, 128, 512, ("int8", SHORTLIST)),
    Workload("beam", "opus-mt-shape", FIXED_LENGTH_BEAMS, 48, 192, ("int8", SHORTLIST)),
    Workload("latency", "nllb-600m-shape", FIXED_LENGTH, 3, 12, ("int8", SHORTLIST)),
    Workload("throughput", "nllb-600m-shape", FIXED_LENGTH, 64, 128, ("int8", SHORTLIST)),
    Workload("beam", "nllb-600m-shape", FIXED_LENGTH_BEAMS, 16, 48, ("int8", SHORTLIST)),
    Workload("summary", "bart-large-cnn", {}, 4, 8),
)


def plain_precision(precision: str) -> str:
    """Return the precision without the shortlist, as `load` and the rivals name it."""
    return "int8" if precision == SHORTLIST else precision


def evenly_spaced(items: list[Item], count: int | None) -> list[Item]:
    if count is None or count >= len(items):
        return items
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def prompts(source: Path, count: int | None = None) -> list[str]:
    return [PROMPT + line for line in evenly_spaced(read_lines(source), count)]


def articles(source: Path, documents: Path, count: int | None = None) -> list[str]:
    """`documents` names the article of each line of `source`."""
    pairs = zip(read_lines(documents), read_lines(source), strict=True)
    groups = groupby(pairs, key=lambda pair: pair[0])
    return evenly_spaced([" ".join(line for _, line in group) for _, group in groups], count)


def bleu(texts: list[str], reference: Path) -> float:
    """For the outputs of `prompts(source, len(texts))`."""
    import sacrebleu

    return sacrebleu.corpus_bleu(texts, [evenly_spaced(read_lines(reference), len(texts))]).score
