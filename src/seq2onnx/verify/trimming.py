"""Comparing a trimmed export with its source, through the ids that it kept."""

from __future__ import annotations

from dataclasses import replace

from seq2onnx.convert.tensor import Floats
from seq2onnx.formats.trimming import Trimming
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.measures import Reference
from seq2onnx.verify.report import CheckResult

_IDS_AT_ONCE = 8


def trim_reference(reference: Reference, trimming: Trimming) -> Reference:
    if reference.vocabulary != trimming.tokens_before:
        return reference
    source, target = trimming.source_ids, trimming.target_ids

    def logits(ids: list[int], decoder_ids: list[int]) -> Floats:
        scores = reference.logits([source[at] for at in ids], [target[at] for at in decoder_ids])
        return scores[:, target[: trimming.tokens_after]]

    note = f"{reference.note} Only the tokens that the export kept are compared."
    return replace(reference, note=note, vocabulary=trimming.tokens_after, logits=logits)


def check_kept_tokens(
    theirs: Tokenizer, ours: Tokenizer, trimming: Trimming, texts: list[str]
) -> CheckResult:
    """Each id means what it did, and a text whose tokens were all kept is split as it was."""
    old = trimming.target_ids
    runs = [range(at, min(at + _IDS_AT_ONCE, len(old))) for at in range(0, len(old), _IDS_AT_ONCE)]
    wrong = [
        f"the ids {list(run)} are {ours.decode(run)!r} in the export, but {text!r} in the source"
        for run in runs
        if (text := theirs.decode(old[at] for at in run)) != ours.decode(run)
    ]
    texts, kept = [*texts, *map(ours.decode, runs)], set(trimming.source_ids)
    rows = zip(texts, theirs.codec.split(texts, False), ours.codec.split(texts, False), strict=True)
    covered = [(text, expected, found) for text, expected, found in rows if kept.issuperset(expected)]
    wrong += [
        f"{text!r} is split differently in the export"
        for text, expected, found in covered
        if [trimming.source_ids[at] for at in found] != expected
    ]
    summary = f"the same text for all {len(old):,} kept ids, and the same split of {len(covered):,} texts"
    return CheckResult("source", "tokenizer", not wrong, wrong[0] if wrong else summary)
