"""Writes an export's README.md, with a snippet for each runtime that can run the folder."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from seq2onnx.convert.single_files import Wanted
from seq2onnx.formats.classifiers import entailment_index
from seq2onnx.formats.manifest import CARD_NAME, Manifest
from seq2onnx.options import GenerationOptions
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.config import IMPORTED_KEY
from seq2onnx.tokenizer.languages import START_OPTIONS

# With the leading dot, transformers.js cannot take the path for a Hub id.
_FOLDER = '"./path/to/this/folder"'
_TEXT = "The house is wonderful."


@dataclass(frozen=True)
class _Example:
    """An input that the model accepts, for the card's snippets."""

    text: str  # as a string literal of both Python and JavaScript
    prefixed: str  # the same, for runtimes that do not add the folder's default prefix
    tgt_lang: str | None  # when the folder has no default and the text does not name one
    start: dict[str, int]  # how other runtimes are told that language


def write_card(
    folder: Path, manifest: Manifest, tokenizer: Tokenizer, defaults: GenerationOptions, wanted: Wanted
) -> None:
    """Write the model card of an export. `manifest.files` is still empty, since it will list the card."""
    if manifest.is_classifier:
        card = f"{_heading(manifest, 'text-classification')}\n{_classifier(manifest, tokenizer)}"
        (folder / CARD_NAME).write_text(card, encoding="utf-8", newline="\n")
        return
    example = _example(tokenizer, defaults)
    sections = [_heading(manifest), _seq2onnx(example)]
    # tokenizer.json can hold only the source's vocabulary. Transformers reads more only for Marian's class.
    has_two_vocabularies = tokenizer.config.values.get("separate_vocabs")
    transformers_decodes = not has_two_vocabularies or IMPORTED_KEY not in tokenizer.config.values
    if transformers_decodes:
        sections.append(_optimum(example, manifest))
    if not has_two_vocabularies:
        sections.append(_transformers_js(example, manifest))
    graphs = manifest.precisions[manifest.default_precision]
    if graphs.single_file and transformers_decodes and not example.start:
        sections.append(_onnx_runtime(example, graphs.single_file, wanted.required_inputs))
    if graphs.text_model and (wanted.required_inputs or not example.start):
        has_languages = bool(tokenizer.languages.targets())
        sections.append(_text_model(example, graphs.text_model, wanted, has_languages))
    (folder / CARD_NAME).write_text("\n".join(sections), encoding="utf-8", newline="\n")


def _example(tokenizer: Tokenizer, defaults: GenerationOptions) -> _Example:
    """Build an example input, with the task prefix and the target language that the model needs."""
    task = (tokenizer.model_config.get("task_specific_params") or {}).get("translation_en_to_de") or {}
    text = _TEXT if defaults.prefix else f"{task.get('prefix') or ''}{_TEXT}"
    languages, language = tokenizer.languages, None
    tagged, options = languages.tagged(text), tokenizer.apply_target_language(defaults)
    if languages.lacks_target(options):
        codes = languages.targets()
        language = next((code for code in codes if re.match(r"deu?(_|$)", code)), codes[0])
        tagged = languages.tagged(text, language)
        options = tokenizer.apply_target_language(replace(defaults, tgt_lang=language))
    changed = {
        key: getattr(options, key) for key in START_OPTIONS if getattr(options, key) != getattr(defaults, key)
    }
    prefixed = languages.tagged(defaults.prefix + text, language)
    literals = json.dumps(tagged, ensure_ascii=False), json.dumps(prefixed, ensure_ascii=False)
    return _Example(*literals, language if tagged == text else None, changed)


def _heading(manifest: Manifest, task: str = "text2text-generation") -> str:
    default, *others = manifest.precisions
    precisions = f"{default} (the default), {', '.join(others)}" if others else default
    # Only a Hub id has a revision.
    base = f"base_model: {json.dumps(manifest.source)}\n" if manifest.revision else ""
    return f"""\
---
{base}tags:
- onnx
- seq2onnx
- {task}
---

# {manifest.source} in ONNX

Exported by seq2onnx in {precisions}. The original model's licence and limits apply.
"""


def _seq2onnx(example: _Example) -> str:
    language = f', tgt_lang="{example.tgt_lang}"' if example.tgt_lang else ""
    return f"""\
## seq2onnx

```python
import seq2onnx

model = seq2onnx.load({_FOLDER})
print(model.generate({example.text}{language}).text)
```
"""


def _classifier(manifest: Manifest, tokenizer: Tokenizer) -> str:
    labels = "" if entailment_index(tokenizer.model_config) is None else ', ["housing", "sport"]'
    file = Path(manifest.precisions[manifest.default_precision].encoder).name
    return f"""\
## seq2onnx

```python
import seq2onnx

print(seq2onnx.load({_FOLDER}).classify("{_TEXT}"{labels}))
```

## Optimum

```python
from optimum.onnxruntime import ORTModelForSequenceClassification
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({_FOLDER})
model = ORTModelForSequenceClassification.from_pretrained({_FOLDER}, file_name="{file}")
print(model(**tokenizer("{_TEXT}", return_tensors="pt")).logits)
```
"""


def _optimum(example: _Example, manifest: Manifest) -> str:
    start = "".join(f", {key}={token}" for key, token in example.start.items())
    chosen = "fp32" if "fp32" in manifest.precisions else "the first files that it finds"
    note = f"Of the folder's precisions, Optimum loads {chosen}.\n\n" if len(manifest.precisions) > 1 else ""
    return f"""\
## Optimum

{note}```python
from optimum.onnxruntime import ORTModelForSeq2SeqLM
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({_FOLDER})
model = ORTModelForSeq2SeqLM.from_pretrained({_FOLDER})
ids = model.generate(**tokenizer({example.prefixed}, return_tensors="pt"){start})
print(tokenizer.decode(ids[0], skip_special_tokens=True))
```
"""


def _transformers_js(example: _Example, manifest: Manifest) -> str:
    trap = " In release 3, int8 is wrong on WebGPU." if "int8" in manifest.precisions else ""
    options = "".join(f", {{ {key}: {token} }}" for key, token in example.start.items())
    return f"""\
## transformers.js

It has no beam search, and decodes greedily whatever `num_beams` says.{trap}

```js
import {{ pipeline }} from "@huggingface/transformers";

const generate = await pipeline("text2text-generation", {_FOLDER});
const [output] = await generate({example.text}{options});
console.log(output.generated_text);
```
"""


def _onnx_runtime(example: _Example, file: str, required_inputs: bool) -> str:
    defaults = (
        "# These inputs are required, and an empty one means the default.\n"
        "empty = np.zeros(0, np.int64)\n"
        "feed.update(max_new_tokens=empty, num_beams=empty)\n"
        "feed.update(decoder_input_ids=empty[None], decoder_attention_mask=empty[None])\n"
    )
    imports = "import numpy as np\n" if required_inputs else ""
    return f"""\
## ONNX Runtime

`{file}` holds the whole decoding loop.

```python
{imports}from onnxruntime import InferenceSession
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({_FOLDER})
feed = dict(tokenizer([{example.prefixed}], padding=True, return_tensors="np"))
{defaults if required_inputs else ""}session = InferenceSession({_FOLDER[:-1]}/{file}")
(sequences,) = session.run(["sequences"], feed)
print(tokenizer.decode(sequences[0], skip_special_tokens=True))
```
"""


def _text_model(example: _Example, file: str, wanted: Wanted, has_languages: bool) -> str:
    more = ""
    if wanted.required_inputs:
        more = 'feed["max_new_tokens"] = feed["num_beams"] = np.zeros(0, np.int64)  # the defaults\n'
        if has_languages:
            more += f'feed["tgt_lang"] = np.frombuffer(b"{example.tgt_lang or ""}", np.uint8)\n'
    return f"""\
## ONNX Runtime, with no tokenizer library

`{file}` takes and gives UTF-8, and needs no other file.

```python
import numpy as np
from onnxruntime import InferenceSession

feed = {{"text": np.frombuffer({example.text}.encode(), np.uint8)[None]}}
{more}(output,) = InferenceSession({_FOLDER[:-1]}/{file}").run(["output"], feed)
print(output[0].tobytes().decode())
```
"""
