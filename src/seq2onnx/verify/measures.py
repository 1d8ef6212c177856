"""Adding up comparisons, and judging them by the limits that suit a precision."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from seq2onnx.convert.reference import log_softmax
from seq2onnx.convert.tensor import Floats
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.verify.limits import FP32_TOLERANCE, NEAR_TIES
from seq2onnx.verify.report import CheckResult, Difference

# From a source and the decoder's input ids, to logits [tokens, vocabulary].
Scorer = Callable[[list[int], list[int]], Floats]


@dataclass(frozen=True)
class Reference:
    kind: str
    name: str  # for the names of checks
    note: str
    vocabulary: int
    logits: Scorer


@dataclass(frozen=True)
class Comparison:
    kl: float
    top1: float
    largest_error: float

    @classmethod
    def of(cls, expected: Floats, found: Floats) -> Comparison:
        """Both are logits, [positions, vocabulary]."""
        expected, found = log_softmax(expected), log_softmax(found)
        kl = np.sum(np.exp(expected) * (expected - found), axis=-1, dtype=np.float64).mean()
        errors = np.abs(expected - found) / np.maximum(1, -expected)
        top1 = np.mean(expected.argmax(-1) == found.argmax(-1))
        return cls(abs(float(kl)), float(top1), float(errors.max()))


@dataclass
class Tally:
    """`kl_limit` bounds the mean KL divergence. Without one, fp32's bound on every log-probability holds."""

    check: str
    kl_limit: float | None
    _parts: list[tuple[Comparison, int]] = field(default_factory=list)

    def add(self, expected: Floats, found: Floats) -> None:
        with np.errstate(invalid="ignore"):  # a NaN fails the finding
            self._parts.append((Comparison.of(expected, found), len(found)))

    def finding(self, subject: str) -> CheckResult:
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
        return CheckResult(subject, self.check, passed, summary, figures)


@dataclass
class Matches:
    """A greedy output is the reference's own exactly when the reference would pick each of its tokens."""

    tokenizer: Tokenizer
    precision: str
    texts: int = 0
    differences: list[Difference] = field(default_factory=list)

    def add(self, chosen: list[int], expected: Floats) -> None:
        """`expected` holds the reference's scores at each position of `chosen`."""
        self.texts += 1
        for position, (token, scores) in enumerate(zip(chosen, expected, strict=True), 1):
            best = int(scores.argmax())
            if best != token:
                margin = float(scores[best] - scores[token])
                pieces = self.tokenizer.decode([best]), self.tokenizer.decode([token])
                near_tie = margin <= NEAR_TIES[self.precision]
                self.differences.append(
                    Difference(self.texts, position, best, token, *pieces, margin, near_tie)
                )
                return

    def added_to(self, finding: CheckResult) -> CheckResult:
        exact = self.texts - len(self.differences)
        return replace(
            finding,
            summary=f"{exact} of {self.texts} exact, {finding.summary}",
            figures={"texts": self.texts, "exact_matches": exact, **finding.figures},
            differences=self.differences,
        )
