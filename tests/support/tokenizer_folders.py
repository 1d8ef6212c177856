"""Folders and texts shared by the tests of the tokenizer and of its exported files."""

import json

from seq2onnx.convert.sidecars import write_tokenizer_files
from seq2onnx.sources.hub import locate
from seq2onnx.tokenizer import Tokenizer
from tests.support.vocabularies import ENGLISH, OTHERS, write_tokenizer

# The other families share t5v1_1's tokenizer.
LAYOUTS = (
    "t5",
    "t5v1_1",
    "mt5",
    "madlad",
    "byt5",
    "bart",
    "mbart",
    "mbart50",
    "marian",
    "m2m100",
    "nllb",
    "pegasus",
    "blenderbot",
    "plbart",
)
TARGETS = {"mbart": "de_DE", "mbart50": "de_DE", "m2m100": "de", "nllb": "deu_Latn", "plbart": "python"}
PLAIN_TEXTS = [*ENGLISH, *OTHERS, "", "two  spaces", " leading", "tab\tand\nline", "ﬁne ①", "snow ☃☃ 😀"]
TEXTS = [*PLAIN_TEXTS, " ", "trailing ", "one </s> two<pad>", "The <extra_id_0> is <mask> here", "end</s>"]


def patch_json(path, **changes):
    saved = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    path.write_text(json.dumps({**saved, **changes}), encoding="utf-8")


def checkpoint_folder(tmp_path, family, **config):
    folder = tmp_path / "checkpoint"
    write_tokenizer(folder, family)
    patch_json(folder / "tokenizer_config.json", **config)
    return folder


def export_folder(checkpoint, **config):
    folder = checkpoint.with_name("export")
    write_tokenizer_files(folder, locate(checkpoint), config)
    return folder


def exported(tmp_path, family, **config):
    return Tokenizer.load(export_folder(checkpoint_folder(tmp_path, family, **config)))


def sources(family, texts=TEXTS):
    return [f"<2de> {text}" for text in texts] if family == "madlad" else texts
