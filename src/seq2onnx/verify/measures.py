"""Adds up comparisons of logits, and judges them by the limits that suit a precision."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from seq2onnx.convert.reference import log_softmax
from seq2onnx.convert.tensor import Floats
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.limits import FP32_TOLERANCE, NEAR_TIES
from seq2onnx.verify.report import Difference, Finding


@dataclass(frozen=True)
class Reference:
    """The model whose logits an export is compared with: its checkpoint, or its own most precise graphs."""

    kind: str  # "transformers", "ctranslate2", "numpy" or "self"
    name: str  # for the names of checks
    note: str
    vocabulary: int
    logits: Callable[[list[int], list[int]], Floats]  # from source and decoder ids, to [tokens, vocabulary]


@dataclass(frozen=True)
class Comparison:
    """How far two sets of logits differ: mean KL divergence, agreement on the best token, and worst error."""

    kl: float
    top1: float
    largest_error: float

    @classmethod
    def of(cls, expected: Floats, found: Floats) -> Comparison:
        """Compare two arrays of logits, each of shape [positions, vocabulary]."""
        expected, found = log_softmax(expected), log_softmax(found)
        kl = np.sum(np.exp(expected) * (expected - found), axis=-1, dtype=np.float64).mean()
        errors = np.abs(expected - found) / np.maximum(1, -expected)
        top1 = np.mean(expected.argmax(-1) == found.argmax(-1))
        return cls(abs(float(kl)), float(top1), float(errors.max()))


@dataclass
class Tally:
    """Accumulates the differences between expected and actual logits, for one pass-or-fail check.

    `kl_limit` bounds the mean KL divergence. Without one, fp32's bound on every log-probability holds.
    """

    check: str
    kl_limit: float | None
    _parts: list[tuple[Comparison, int]] = field(default_factory=list)

    def add(self, expected: Floats, found: Floats) -> None:
        """Compare expected logits with actual ones, and add their difference to the running totals."""
        with np.errstate(invalid="ignore"):  # a NaN fails the finding
            self._parts.append((Comparison.of(expected, found), len(found)))

    def finding(self) -> Finding:
        """Return whether the accumulated logit errors are within the limit, with the figures behind that."""
        parts, positions = zip(*self._parts, strict=True)
        kl = float(np.average([part.kl for part in parts], weights=positions))
        top1 = float(np.average([part.top1 for part in parts], weights=positions))
        error = float(np.max([part.largest_error for part in parts]))
        figures = {"positions": sum(positions), "top1_agreement": top1, "kl": kl, "largest_error": error}
        summary = f"top-1 {top1:.1%}, KL {kl:.2g}"
        if self.kl_limit is None:
            summary += f", largest error {error:.2g} (limit {FP32_TOLERANCE:g})"
            passed, figures["error_limit"] = error <= FP32_TOLERANCE, FP32_TOLERANCE
        else:
            summary += f" (limit {self.kl_limit:g})"
            passed, figures["kl_limit"] = kl <= self.kl_limit, self.kl_limit
        return Finding(self.check, summary, passed=passed, figures=figures)


def judge_error(check: str, errors: list[float], limit: float, statistic: str = "largest") -> Finding:
    """Build the finding that says whether the "largest" or the "mean" error per token is within a limit."""
    error = float(np.max(errors) if statistic == "largest" else np.mean(errors))  # either keeps a NaN
    summary = f"{statistic} error per token {error:.2g} (limit {limit:g})"
    figures = {f"{statistic}_error": error, "error_limit": limit}
    return Finding(check, summary, passed=error <= limit, figures=figures)


@dataclass
class Matches:
    """Counts the greedy outputs that equal the reference model's, and records where the others differ."""

    tokenizer: Tokenizer
    precision: str
    texts: int = 0
    differences: list[Difference] = field(default_factory=list)

    def add(self, chosen: list[int], expected: Floats) -> None:
        """Compare an output's tokens with the reference's best tokens at the same positions."""
        self.texts += 1
        for position, (token, scores) in enumerate(zip(chosen, expected, strict=True), 1):
            best = int(scores.argmax())
            if best != token:
                margin = float(scores[best] - scores[token])
                pieces = self.tokenizer.decode([best]), self.tokenizer.decode([token])
                near_tie = margin <= NEAR_TIES[self.precision]
                difference = Difference(self.texts, position, best, token, *pieces, margin, near_tie)
                self.differences.append(difference)
                return

    def added_to(self, finding: Finding) -> Finding:
        """Return a check's result with the count of exactly matching outputs, and the mismatches, added."""
        exact = self.texts - len(self.differences)
        return replace(
            finding,
            summary=f"{exact} of {self.texts} exact, {finding.summary}",
            figures={"texts": self.texts, "exact_matches": exact, **finding.figures},
            differences=self.differences,
        )
