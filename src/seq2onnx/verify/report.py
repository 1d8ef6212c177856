"""What a verification found, for people and as JSON."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from itertools import groupby


@dataclass(frozen=True)
class Difference:
    """Where a greedy output first leaves the reference's. Texts and tokens count from 1."""

    text: int
    position: int
    expected_id: int
    found_id: int
    expected: str
    found: str
    margin: float  # the log-probability by which the reference prefers its own token
    near_tie: bool

    def __str__(self) -> str:
        return (
            f"text {self.text} first differs at token {self.position}: {self.found!r} ({self.found_id}) for "
            f"{self.expected!r} ({self.expected_id}), margin {self.margin:.2g}"
            + (", a near tie" if self.near_tie else "")
        )


@dataclass(frozen=True)
class CheckResult:
    subject: str  # "files", or a precision and its graphs
    check: str
    passed: bool
    summary: str
    figures: dict[str, float] = field(default_factory=dict)
    differences: list[Difference] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    folder: str
    reference: str  # "transformers", "numpy", or "self" when the graphs are compared with one another
    notes: list[str]
    findings: list[CheckResult]

    @property
    def passed(self) -> bool:
        return all(finding.passed for finding in self.findings)

    def as_json(self) -> str:
        return json.dumps(_finite({"passed": self.passed, **asdict(self)}), indent=2, ensure_ascii=False)

    def as_text(self) -> str:
        lines = [*self.notes]
        width = max(len(finding.check) for finding in self.findings)
        for subject, findings in groupby(self.findings, lambda finding: finding.subject):
            lines += ["", subject]
            for finding in findings:
                lines.append(
                    f"  {'ok  ' if finding.passed else 'FAIL'} {finding.check:{width}}  {finding.summary}"
                )
                if finding.differences:
                    clearest = max(finding.differences, key=lambda difference: difference.margin)
                    lines.append(f"{'':{width + 9}}{clearest}")
        failed, total = sum(not finding.passed for finding in self.findings), len(self.findings)
        return "\n".join(
            [*lines, "", f"FAILED {failed} of {total} checks." if failed else f"Passed all {total} checks."]
        )


def _finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
