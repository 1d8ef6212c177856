"""Reads and writes `trimming.json`, which says which of the checkpoint's tokens a trimmed export kept."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path

from seq2onnx.errors import FolderError
from seq2onnx.formats.json_files import read_object, write_json

TRIMMING_NAME = "trimming.json"


@dataclass(frozen=True)
class Trimming:
    """Records which tokens an export with a trimmed vocabulary kept, and how many weights that saved."""

    source_ids: list[int]  # the checkpoint's id for each of the export's
    target_ids: list[int]
    tokens_before: int  # rows of the output head
    tokens_after: int
    weights_before: int
    weights_after: int
    held_out_missed: float | None

    def write(self, folder: Path) -> None:
        """Write the record of a trimmed vocabulary to a folder's trimming.json."""
        write_json(folder / TRIMMING_NAME, asdict(self), indent=None)

    @classmethod
    def read(cls, folder: Path) -> Trimming | None:
        """Read a folder's trimming.json, or return None if its vocabulary was not trimmed."""
        try:
            return cls(**read_object(folder / TRIMMING_NAME)) if (folder / TRIMMING_NAME).exists() else None
        except TypeError as error:
            raise FolderError(
                f"{folder / TRIMMING_NAME} cannot be read ({error}). Export the model again."
            ) from error

    def summary(self) -> str:
        """Say in a few sentences how many tokens vocabulary trimming kept, and how many weights it saved."""
        saved = self.weights_before - self.weights_after
        text = (
            f"Kept {self.tokens_after:,} of {self.tokens_before:,} tokens. That saves {saved / 1e6:,.1f} of "
            f"{self.weights_before / 1e6:,.1f} million weights ({saved / self.weights_before:.0%})."
        )
        if self.held_out_missed is None:
            return text
        return f"{text} The rest of the text covered {1 - self.held_out_missed:.1%} of a held-out tenth."
