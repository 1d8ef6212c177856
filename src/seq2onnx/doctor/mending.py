"""Writes the POSIX shell commands that fix an export. The user runs them: `doctor` changes nothing."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from pathlib import Path

from seq2onnx.formats.json_files import Json
from seq2onnx.runtime.foreign.sidecars import CONFIG
from seq2onnx.verify.subjects import Subject

UNKNOWN_CHECKPOINT = "CHECKPOINT"


def export_again(subject: Subject, *flags: str, precision: str | None = None) -> str:
    """Return the shell command that exports a faulty export's checkpoint again, with these extra flags."""
    if file := subject.single_file:
        form = "--with-tokenizer" if file.record.with_tokenizer else "--single-file"
        target = ["mended", "--precision", file.record.precision, form]
    else:
        precision = precision or (subject.plan.precision if subject.plan else "fp32")
        target = [
            f"{_root(subject).name}-mended",
            *([] if precision == "fp32" else ["--precision", precision]),
        ]
    return shlex.join(["seq2onnx", "export", _checkpoint(subject), *target, *flags])


def set_keys(subject: Subject, values: Json, name: str = CONFIG, inside: str | None = None) -> str:
    """Return the command that sets values in one of the export's JSON files, or in its object `inside`."""
    path = str(_root(subject) / subject.settings_folder / name)
    read = f"c = json.load(open({path!r}, 'rb'))"
    target = f"c.setdefault({inside!r}, {{}})" if inside else "c"
    write = f"json.dump(c, open({path!r}, 'w'), indent=2)"
    return _python(subject, f"import json; {read}; {target}.update({values!r}); {write}")


def save_from_checkpoint(subject: Subject, loader: str) -> str:
    """Return the command that saves the checkpoint's files with a Transformers class, such as AutoConfig."""
    origin = subject.supplier.name if subject.supplier else _checkpoint(subject)
    folder = str(_root(subject) / subject.settings_folder)
    call = f"{loader}.from_pretrained({origin!r}).save_pretrained({folder!r})"
    return _python(subject, f"from transformers import {loader}; {call}")


def set_ir_version(subject: Subject, names: Iterable[str], version: int) -> str:
    """Return the command that changes the IR version that the named graphs declare."""
    paths = [str(_root(subject) / name) for name in names]
    load = "m := onnx.load(p, load_external_data=False)"
    change = f"setattr({load}, 'ir_version', {version}), onnx.save(m, p)"
    return _python(subject, f"import onnx; [({change}) for p in {paths!r}]")


def copy_files(subject: Subject, targets: dict[str, str]) -> str:
    """Return the command that copies each file to its new name in `targets`. Those share one folder."""
    pairs = [(_root(subject) / name, _root(subject) / target) for name, target in targets.items()]
    steps = [["mkdir", "-p", str(pairs[0][1].parent)], *(["cp", str(old), str(new)] for old, new in pairs)]
    return _locally(subject, " && ".join(map(shlex.join, steps)))


def _checkpoint(subject: Subject) -> str:
    if subject.checkpoint:
        return subject.checkpoint
    # Without a revision, the source is only a folder's name, without its path.
    if subject.origin and subject.origin.revision:
        return subject.origin.source
    config = None if subject.single_file else subject.config
    return str((config or {}).get("_name_or_path") or UNKNOWN_CHECKPOINT)


def _root(subject: Subject) -> Path:
    """Return the export's local folder, or the folder that a Hub repository would be downloaded to."""
    source = subject.location.source
    return Path(source.name if source.is_local else source.name.rpartition("/")[2])


def _python(subject: Subject, code: str) -> str:
    quoted = shlex.quote(code) if set(code) & set('"$`\\!') else f'"{code}"'
    return _locally(subject, f"python -c {quoted}")


def _locally(subject: Subject, command: str) -> str:
    """Prefix a shell command with one that downloads the export, if the export is on the Hub."""
    source = subject.location.source
    if source.is_local:
        return command
    download = ["hf", "download", source.name, "--revision", str(source.revision), "--local-dir"]
    return f"{shlex.join([*download, str(_root(subject))])} && {command}"
