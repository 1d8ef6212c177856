"""Reads what config.json says about a classification head."""

from __future__ import annotations

from seq2onnx.errors import CheckpointError
from seq2onnx.formats.json_files import Json

CLASSES = ("BartForSequenceClassification", "MBartForSequenceClassification")


def is_classifier(architectures: object) -> bool:
    """Tell whether a config's `architectures` name a classification head that can be exported."""
    return isinstance(architectures, list) and any(name in CLASSES for name in architectures)


def label_names(config: Json) -> list[str]:
    """List the names of a head's outputs. Transformers numbers them where the config names none."""
    names = config.get("id2label")
    if names is None:
        return [f"LABEL_{index}" for index in range(config.get("num_labels") or 3)]
    listed = [names.get(str(index)) for index in range(len(names))] if isinstance(names, dict) else []
    if not listed or None in listed or len(set(map(str, listed))) < len(listed):
        raise CheckpointError(
            'id2label in config.json must give each output a name of its own, as in {"0": "no", "1": "yes"}.'
        )
    return list(map(str, listed))


def entailment_index(config: Json) -> int | None:
    """Return the output of an NLI head that stands for entailment, or None for any other head."""
    names = label_names(config)
    return next((index for index, name in enumerate(names) if name.lower().startswith("entail")), None)
