"""Finds the preset options that a task's name stands for, as Transformers' pipelines do."""

from __future__ import annotations

import re
import reprlib

from seq2onnx.errors import OptionError, notify
from seq2onnx.formats.json_files import Json
from seq2onnx.options.generation import OPTIONS

TASKS = ("summarization", "translation", "text2text-generation")
_LANGUAGE_PAIR = re.compile(r"translation_(.+?)_to_(.+)")


def language_pair(task: str) -> Json:
    """Return the `src_lang` and `tgt_lang` in a name such as translation_en_to_de, or else nothing."""
    found = _LANGUAGE_PAIR.fullmatch(task)
    return {"src_lang": found[1], "tgt_lang": found[2]} if found else {}


def task_preset(task: str, config: Json) -> Json:
    """Return a task's options: its entry in config.json's `task_specific_params`, and the `prefix`."""
    saved = config.get("task_specific_params")
    presets = {name: each for name, each in saved.items() if isinstance(each, dict)} if saved else {}
    pairs = [name for name in presets if name.startswith("translation")]
    if task not in presets and task not in TASKS and not language_pair(task):
        names = ", ".join(dict.fromkeys([*presets, *TASKS, "translation_XX_to_YY"]))
        raise OptionError.naming("`task` must be one of {}, not {}.", names, reprlib.repr(task))
    if pairs and task.startswith("translation") and task not in presets:
        outcome = f"uses {pairs[0]}" if task == "translation" else "has no preset"
        notify(f"The task {task!r} {outcome}. The checkpoint has presets for {', '.join(pairs)}.")
        task = pairs[0] if task == "translation" else task
    preset = {"prefix": config["prefix"]} if config.get("prefix") else {}
    for name, value in presets.get(task, {}).items():
        if name in OPTIONS and name != "task":
            preset[name] = value
        else:
            notify(
                f"The checkpoint's preset for {task!r} sets {name}, which is not supported and is ignored."
            )
    return preset
