"""What a diagnosis found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import NamedTuple


class Runtime(Enum):
    SEQ2ONNX = "seq2onnx"
    OPTIMUM = "Optimum"
    TRANSFORMERS_JS = "transformers.js"
    ONNX_RUNTIME = "ONNX Runtime"


class Effect(IntEnum):
    """From the mildest. Everything above CAVEAT counts as a failure."""

    NONE = 0
    CAVEAT = 1
    UNRELIABLE = 2  # wrong or failing on some hardware, or in some of the runtime's set-ups
    WRONG_TEXT = 3
    FAILS = 4


def everywhere(effect: Effect) -> dict[Runtime, Effect]:
    return dict.fromkeys(Runtime, effect)


@dataclass(frozen=True)
class Finding:
    code: str
    cause: str
    effects: Mapping[Runtime, Effect]
    mend: str | None  # a shell command


class FileSummary(NamedTuple):
    name: str
    role: str
    precision: str
    size: int  # with its external data


class Sample(NamedTuple):
    input: str
    output: str


@dataclass(frozen=True)
class Diagnosis:
    path: str
    kind: str
    files: list[FileSummary]
    made_for: set[Runtime]
    findings: list[Finding]
    sample: Sample | None
    skipped: list[str]  # what was not checked, and why

    def verdict(self, runtime: Runtime) -> Effect:
        return max((found.effects.get(runtime, Effect.NONE) for found in self.findings), default=Effect.NONE)

    @property
    def problems(self) -> list[Finding]:
        """The findings that break a runtime which the files were made for."""
        return [
            finding
            for finding in self.findings
            if any(finding.effects.get(runtime, Effect.NONE) > Effect.CAVEAT for runtime in self.made_for)
        ]
