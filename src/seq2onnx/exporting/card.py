"""The exported folder's README.md."""

from __future__ import annotations

from pathlib import Path

from seq2onnx.manifest import Manifest

CARD_NAME = "README.md"


def write_card(folder: Path, manifest: Manifest) -> None:
    """The card is itself listed in the manifest, so `manifest.files` is still empty here."""
    text = f"""\
---
tags:
- onnx
- seq2onnx
---

# {manifest.source} in ONNX

Exported by seq2onnx in {", ".join(manifest.precisions)}.

```python
import seq2onnx

print(seq2onnx.load("path/to/this/folder").generate("Your text").text)
```
"""
    (folder / CARD_NAME).write_text(text, encoding="utf-8", newline="\n")
