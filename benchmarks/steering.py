"""What a glossary and protected spans cost in BLEU and time, against the same beam search without them."""

import argparse
import random
import re
import time
import warnings
from pathlib import Path
from typing import Any

import sacrebleu

import seq2onnx
from benchmarks import conversions
from benchmarks.report import markdown
from benchmarks.workloads import PROMPT, evenly_spaced
from seq2onnx.formats.textfiles import read_lines

SEARCH = {"prefix": PROMPT, "num_beams": 4, "max_new_tokens": 128}
SPANS = ("{name}", "%s", "%(count)d", "https://example.org/a?b=1", "<b>")
UNLIKELY = ("BMW X10", "Fujifilm X100", "XQZ-9000", "Donaudampfschiff", "la la", "0000", "qwerty asdf")


def with_terms(
    model: seq2onnx.Model, pairs: list[tuple[str, str]], count: int
) -> list[tuple[str, str, dict]]:
    """A noun of the reference for each sentence. Nothing aligns it, so any word of the source is its key."""
    rng, found = random.Random(0), []
    for source, reference in evenly_spaced(pairs, count + count // 5):
        nouns = re.findall(r"(?<=\w )[A-ZÄÖÜ][a-zäöüß]{4,}\b", reference)
        # A term that the vocabulary cannot spell is refused.
        nouns = [noun for noun in nouns if not model.runner.tokenizer.unknown_characters(noun, target=True)]
        if nouns and (words := re.findall(r"\b[A-Za-z]+\b", source)):
            found.append((source, reference, {max(words, key=len): rng.choice(nouns)}))
    return evenly_spaced(found, count)


def with_spans(pairs: list[tuple[str, str]], count: int) -> list[tuple[str, str, list[str], str]]:
    """A word that both sides share, such as a name, becomes a span or gets tags around it."""
    rng, found = random.Random(0), []
    for source, reference in pairs:
        words = [
            word for word in re.findall(r"(?<= )[A-Z][a-z]{3,}(?= )", source) if f" {word} " in reference
        ]
        if words and not re.search(r"[{%<&]|http|www", source):
            word, span = rng.choice(words), rng.choice(SPANS)
            marked, spans = (f" <b>{word}</b> ", ["<b>", "</b>"]) if span == "<b>" else (f" {span} ", [span])
            found.append(
                (*(text.replace(f" {word} ", marked, 1) for text in (source, reference)), spans, word)
            )
    return evenly_spaced(found, count)


def timed(model: seq2onnx.Model, texts: list[str], each: list[dict[str, Any]]) -> tuple[list[str], float]:
    """Each text has options of its own, and all share the batches."""
    runner, started = model.runner, time.perf_counter()
    groups = [
        runner.group(text, runner.settings(SEARCH | more)) for text, more in zip(texts, each, strict=True)
    ]
    return [result.text for result in runner.run(groups)], time.perf_counter() - started


def bleu(texts: list[str], references: list[str]) -> str:
    return f"{sacrebleu.corpus_bleu(texts, [references]).score:.1f}"


def glossary_row(model: seq2onnx.Model, pairs: list[tuple[str, str]], count: int) -> list[str]:
    sources, references, terms = map(list, zip(*with_terms(model, pairs, count), strict=True))
    plain, plain_seconds = timed(model, sources, [{}] * len(sources))
    steered, seconds = timed(model, sources, [{"glossary": each} for each in terms])
    present = [
        sum(min(each.values()) in text for each, text in zip(terms, texts, strict=True))
        for texts in (plain, steered)
    ]
    figures = bleu(plain, references), bleu(steered, references), f"{seconds / plain_seconds:.2f}x"
    return ["glossary", str(len(sources)), *map(str, present), *figures]


def protect_row(model: seq2onnx.Model, pairs: list[tuple[str, str]], count: int) -> list[str]:
    """BLEU is taken with each span turned back into its word, against the sentences that never had one."""
    sources, references, spans, words = map(list, zip(*with_spans(pairs, count), strict=True))

    def unmarked(texts: list[str]) -> list[str]:
        stripped = [re.sub("</?b>", "", text) for text in texts]
        return [text.replace(each[0], word) for text, each, word in zip(stripped, spans, words, strict=True)]

    plain, plain_seconds = timed(model, unmarked(sources), [{}] * len(sources))
    unprotected, _ = timed(model, sources, [{}] * len(sources))
    steered, seconds = timed(model, sources, [{"protect": True}] * len(sources))
    whole = [
        sum(all(text.count(span) == 1 for span in each) for each, text in zip(spans, texts, strict=True))
        for texts in (unprotected, steered)
    ]
    figures = bleu(plain, unmarked(references)), bleu(unmarked(steered), unmarked(references))
    return ["protect", str(len(sources)), *map(str, whole), *figures, f"{seconds / plain_seconds:.2f}x"]


def longest_with_unlikely_terms(model: seq2onnx.Model, pairs: list[tuple[str, str]]) -> float:
    """The largest ratio of a steered output's length to that of the plain one with its terms appended."""
    rng, sources = random.Random(0), [source for source, _ in evenly_spaced(pairs, 100)]
    words = [re.findall(r"\w+", source) for source in sources]
    terms = [
        {word: rng.choice(UNLIKELY) for word in rng.choices(each, k=rng.randint(1, 3))} for each in words
    ]
    plain, _ = timed(model, sources, [{}] * len(sources))
    steered, _ = timed(model, sources, [{"glossary": each} for each in terms])
    allowed = [" ".join([text, *set(each.values())]) for text, each in zip(plain, terms, strict=True)]
    return max(len(text) / len(other) for text, other in zip(steered, allowed, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English sentences, one per line")
    parser.add_argument("--reference", type=Path, required=True, help="their German translations")
    parser.add_argument("--count", type=int, default=300)
    conversions.add_work_argument(parser)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", seq2onnx.Seq2OnnxWarning)
    model = seq2onnx.load(conversions.ours(arguments.work, "t5-small", "int8"))
    pairs = list(zip(read_lines(arguments.source), read_lines(arguments.reference), strict=True))
    columns = ("Option", "Sentences", "Met without it", "Met with it", "BLEU without", "BLEU with", "Time")
    print(markdown(columns, [row(model, pairs, arguments.count) for row in (glossary_row, protect_row)]))
    print(f"With unlikely terms, the longest output is {longest_with_unlikely_terms(model, pairs):.2f}x.")


if __name__ == "__main__":
    main()
