"""A report as text or as JSON."""

from __future__ import annotations

import textwrap
from typing import Any

from seq2onnx.doctor.mending import UNKNOWN_CHECKPOINT
from seq2onnx.doctor.report import Diagnosis, Effect, Finding, Runtime

_VERDICTS = {
    Effect.NONE: "works",
    Effect.CAVEAT: "works, with a caveat",
    Effect.UNRELIABLE: "unreliable",
    Effect.WRONG_TEXT: "gives wrong text",
    Effect.FAILS: "fails",
}


def as_text(report: Diagnosis) -> str:
    problems = report.problems
    notes = [finding for finding in report.findings if finding not in problems]
    numbered = list(enumerate(problems + notes, 1))
    sections = [[f"{report.path}: {report.kind}", *_files(report)]]
    if report.sample:
        sections.append([f"Input:  {report.sample.input}", f"Output: {report.sample.output}"])
    sections += [report.skipped, [_verdict(report, runtime, numbered) for runtime in Runtime]]
    sections.append(
        ["Problems", *_findings(numbered[: len(problems)])] if problems else ["No problems found."]
    )
    if notes:
        sections.append(["Notes", *_findings(numbered[len(problems) :])])
    if any(UNKNOWN_CHECKPOINT in (finding.mend or "") for finding in report.findings):
        sections.append([f"{UNKNOWN_CHECKPOINT} is the model that was exported. --checkpoint fills it in."])
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def as_json(report: Diagnosis) -> dict[str, Any]:
    return {
        "path": report.path,
        "kind": report.kind,
        "ok": not report.problems,
        "files": [file._asdict() for file in report.files],
        "sample": report.sample._asdict() if report.sample else None,
        "skipped": report.skipped,
        "runtimes": {
            runtime.value: {
                "verdict": _VERDICTS[report.verdict(runtime)],
                "made_for": runtime in report.made_for,
            }
            for runtime in Runtime
        },
        "findings": [
            {
                "code": finding.code,
                "cause": finding.cause,
                "is_problem": finding in report.problems,
                "effects": {runtime.value: _VERDICTS[effect] for runtime, effect in finding.effects.items()},
                "mend": finding.mend,
            }
            for finding in report.findings
        ],
    }


def _files(report: Diagnosis) -> list[str]:
    width = max((len(file.name) for file in report.files), default=0)
    return [f"  {f.name:{width}}  {f.size / 1e6:9,.1f} MB  {f.precision}  {f.role}" for f in report.files]


def _verdict(report: Diagnosis, runtime: Runtime, numbered: list[tuple[int, Finding]]) -> str:
    reasons = [str(number) for number, finding in numbered if runtime in finding.effects]
    purpose = "made for it" if runtime in report.made_for else ""
    see = f" (see {', '.join(reasons)})" if reasons else ""
    return f"{runtime.value:16} {purpose:12} {_VERDICTS[report.verdict(runtime)]}{see}"


def _findings(numbered: list[tuple[int, Finding]]) -> list[str]:
    lines = []
    for number, finding in numbered:
        lines += textwrap.wrap(
            f"{number}. {finding.cause}",
            110,
            subsequent_indent="   ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        if finding.mend:
            lines.append(f"   Mend: {finding.mend}")
    return lines
