"""Defines the findings and the report that `verify` and `doctor` both give."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from enum import Enum, IntEnum
from itertools import groupby

from seq2onnx.errors import Seq2OnnxError

_JSON_FIELDS = ("subject", "check", "passed", "summary", "figures", "differences")


class Runtime(Enum):
    """Names a library that can run an export: seq2onnx, Optimum, transformers.js or ONNX Runtime."""

    SEQ2ONNX = "seq2onnx"
    OPTIMUM = "Optimum"
    TRANSFORMERS_JS = "transformers.js"
    ONNX_RUNTIME = "ONNX Runtime"


class Effect(IntEnum):
    """Ranks how badly an export's fault affects one runtime. Anything above CAVEAT counts as a failure."""

    NONE = 0
    CAVEAT = 1
    UNRELIABLE = 2  # wrong or failing on some hardware, or in some of the runtime's set-ups
    WRONG_TEXT = 3
    FAILS = 4


def everywhere(effect: Effect) -> dict[Runtime, Effect]:
    """Map every runtime to the same severity, for an export's fault that affects them all alike."""
    return dict.fromkeys(Runtime, effect)


def in_libraries(effect: Effect) -> dict[Runtime, Effect]:
    """Map Optimum and transformers.js to a severity, for an export's fault that affects only those two."""
    return dict.fromkeys((Runtime.OPTIMUM, Runtime.TRANSFORMERS_JS), effect)


@dataclass(frozen=True)
class Difference:
    """Records the first token at which a greedy output differs from the reference model's.

    Texts and tokens count from 1.
    """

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
class Finding:
    """The outcome of one check on an export.

    `doctor` reports only faults, with their effects and a fix. `verify` reports every check, with figures.
    """

    check: str
    summary: str
    effects: Mapping[Runtime, Effect] = field(default_factory=dict)
    mend: str | None = None  # a shell command
    passed: bool = False
    subject: str = ""  # "files", "source", or a precision and its graphs
    figures: dict[str, float] = field(default_factory=dict)
    differences: list[Difference] = field(default_factory=list)

    def effect_in(self, runtime: Runtime) -> Effect:
        """Return how badly this fault of an export affects one runtime."""
        return self.effects.get(runtime, Effect.NONE)


@dataclass
class Report:
    """The findings about one export, which can be printed as text or as JSON."""

    path: str
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was compared or skipped, and why
    reference: str = "self"  # or "transformers" or "numpy", if the graphs were compared with a checkpoint

    @property
    def problems(self) -> list[Finding]:
        """List the failed checks, which make `verify` or `doctor` exit with an error."""
        return [finding for finding in self.findings if not finding.passed]

    @property
    def passed(self) -> bool:
        """Say whether the export has no problem."""
        return not self.problems

    @contextmanager
    def section(self, subject: str, check: str) -> Iterator[None]:
        """Label the findings added in a `with` block with `subject`, and record an exception as one.

        The exception counts as a failure of `check`. Damaged files fail in many ways, and the rest of the
        folder is still worth checking.
        """
        start = len(self.findings)
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base
            cause = "" if isinstance(error, Seq2OnnxError) else f"{type(error).__name__}: "
            self.findings.append(Finding(check, cause + " ".join(str(error).split())))
        added = self.findings[start:]
        self.findings[start:] = [replace(finding, subject=finding.subject or subject) for finding in added]

    def as_json(self) -> str:
        """Return the report as the JSON that `verify --json` prints."""
        findings = [{name: each[name] for name in _JSON_FIELDS} for each in map(asdict, self.findings)]
        head = {"passed": self.passed, "folder": self.path, "reference": self.reference, "notes": self.notes}
        # JSON has no NaN or infinity, so those become null.
        finite = json.loads(json.dumps(head | {"findings": findings}), parse_constant=lambda _: None)
        return json.dumps(finite, indent=2, ensure_ascii=False)

    def as_text(self) -> str:
        """Return the report for a person to read, with one line for each check."""
        lines = [*self.notes]
        width = max(len(finding.check) for finding in self.findings)
        for subject, findings in groupby(self.findings, lambda finding: finding.subject):
            lines += ["", subject]
            for finding in findings:
                mark = "ok  " if finding.passed else "FAIL"
                lines.append(f"  {mark} {finding.check:{width}}  {finding.summary}")
                if finding.differences:
                    clearest = max(finding.differences, key=lambda difference: difference.margin)
                    lines.append(f"{'':{width + 9}}{clearest}")
        failed, total = len(self.problems), len(self.findings)
        verdict = f"FAILED {failed} of {total} checks." if failed else f"Passed all {total} checks."
        return "\n".join([*lines, "", verdict])
