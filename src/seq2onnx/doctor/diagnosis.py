"""Defines the report that `doctor` gives, and prints it as text or as JSON."""

from __future__ import annotations

import json
import textwrap
from dataclasses import dataclass, field
from typing import NamedTuple

from seq2onnx.doctor.mending import UNKNOWN_CHECKPOINT
from seq2onnx.verify.report import Effect, Finding, Report, Runtime

_VERDICTS = {
    Effect.NONE: "works",
    Effect.CAVEAT: "works, with a caveat",
    Effect.UNRELIABLE: "unreliable",
    Effect.WRONG_TEXT: "gives wrong text",
    Effect.FAILS: "fails",
}
_WRAPPER = textwrap.TextWrapper(110, subsequent_indent="   ", break_long_words=False, break_on_hyphens=False)


class FileSummary(NamedTuple):
    """The name, role, precision and size of one ONNX file, as `doctor` lists it."""

    name: str
    role: str
    precision: str
    size: int  # with its external data


class Sample(NamedTuple):
    """The input and output text of the short trial generation that `doctor` runs."""

    input: str
    output: str


@dataclass
class Diagnosis(Report):
    """The report of `doctor`: what an export's files are, their faults, and which runtimes they work in."""

    kind: str = "no graphs that generate step by step"
    files: list[FileSummary] = field(default_factory=list)
    made_for: set[Runtime] = field(default_factory=set)
    sample: Sample | None = None

    def verdict(self, runtime: Runtime) -> Effect:
        """Return the worst effect that any finding has in a runtime."""
        return max((found.effect_in(runtime) for found in self.findings), default=Effect.NONE)

    @property
    def problems(self) -> list[Finding]:
        """List the findings that break a runtime which the files were made for."""
        return [each for each in self.findings if max(map(each.effect_in, self.made_for)) > Effect.CAVEAT]

    def as_json(self) -> str:
        """Return the diagnosis as the JSON that `doctor --json` prints."""
        fields = {
            "path": self.path,
            "kind": self.kind,
            "ok": self.passed,
            "files": [file._asdict() for file in self.files],
            "sample": self.sample._asdict() if self.sample else None,
            "skipped": self.notes,
            "runtimes": {
                each.value: {"verdict": _VERDICTS[self.verdict(each)], "made_for": each in self.made_for}
                for each in Runtime
            },
            "findings": [
                {
                    "code": finding.check,
                    "cause": finding.summary,
                    "is_problem": finding in self.problems,
                    "effects": {each.value: _VERDICTS[effect] for each, effect in finding.effects.items()},
                    "mend": finding.mend,
                }
                for finding in self.findings
            ],
        }
        return json.dumps(fields, ensure_ascii=False, indent=2)

    def as_text(self) -> str:
        """Return the diagnosis for a person to read: files, a verdict for each runtime, then findings."""
        problems = self.problems
        others = [finding for finding in self.findings if finding not in problems]
        width = max((len(file.name) for file in self.files), default=0)
        files = [f"  {f.name:{width}}  {f.size / 1e6:9,.1f} MB  {f.precision}  {f.role}" for f in self.files]
        sections = [[f"{self.path}: {self.kind}", *files]]
        if self.sample:
            sections.append([f"Input:  {self.sample.input}", f"Output: {self.sample.output}"])
        sections += [self.notes, [self._verdict_line(runtime, problems + others) for runtime in Runtime]]
        sections.append(["Problems", *_numbered(problems, 1)] if problems else ["No problems found."])
        if others:
            sections.append(["Notes", *_numbered(others, len(problems) + 1)])
        if any(UNKNOWN_CHECKPOINT in (finding.mend or "") for finding in self.findings):
            hint = f"{UNKNOWN_CHECKPOINT} is the model that was exported. --checkpoint fills it in."
            sections.append([hint])
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _verdict_line(self, runtime: Runtime, ordered: list[Finding]) -> str:
        reasons = [str(number) for number, finding in enumerate(ordered, 1) if runtime in finding.effects]
        purpose = "made for it" if runtime in self.made_for else ""
        see = f" (see {', '.join(reasons)})" if reasons else ""
        return f"{runtime.value:16} {purpose:12} {_VERDICTS[self.verdict(runtime)]}{see}"


def _numbered(findings: list[Finding], start: int) -> list[str]:
    lines = []
    for number, finding in enumerate(findings, start):
        lines += _WRAPPER.wrap(f"{number}. {finding.summary}")
        if finding.mend:
            lines.append(f"   Mend: {finding.mend}")
    return lines
