"""Commands for the user to run, in a POSIX shell. The diagnosis itself changes nothing."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from pathlib import Path

from seq2onnx.doctor.case import Case
from seq2onnx.formats.json_files import Json
from seq2onnx.runtime.foreign.sidecars import CONFIG

UNKNOWN_CHECKPOINT = "CHECKPOINT"


def export_again(case: Case, *flags: str, precision: str | None = None) -> str:
    precision = precision or (case.plan.precision if case.plan else "fp32")
    chosen = [] if precision == "fp32" else ["--precision", precision]
    return shlex.join(
        ["seq2onnx", "export", _checkpoint(case), f"{_root(case).name}-mended", *chosen, *flags]
    )


def set_keys(case: Case, values: Json, name: str = CONFIG, inside: str | None = None) -> str:
    path = str(_root(case) / case.settings_folder / name)
    read = f"c = json.load(open({path!r}, 'rb'))"
    target = f"c.setdefault({inside!r}, {{}})" if inside else "c"
    write = f"json.dump(c, open({path!r}, 'w'), indent=2)"
    return _python(case, f"import json; {read}; {target}.update({values!r}); {write}")


def save_from_checkpoint(case: Case, loader: str) -> str:
    """`loader` is a class of Transformers, such as AutoConfig."""
    origin = case.supplier.name if case.supplier else _checkpoint(case)
    folder = str(_root(case) / case.settings_folder)
    call = f"{loader}.from_pretrained({origin!r}).save_pretrained({folder!r})"
    return _python(case, f"from transformers import {loader}; {call}")


def set_ir_version(case: Case, names: Iterable[str], version: int) -> str:
    paths = [str(_root(case) / name) for name in names]
    load = "m := onnx.load(p, load_external_data=False)"
    change = f"setattr({load}, 'ir_version', {version}), onnx.save(m, p)"
    return _python(case, f"import onnx; [({change}) for p in {paths!r}]")


def copy_files(case: Case, targets: dict[str, str]) -> str:
    """`targets` gives each file's new name. All of those are in one folder."""
    pairs = [(_root(case) / name, _root(case) / target) for name, target in targets.items()]
    steps = [["mkdir", "-p", str(pairs[0][1].parent)], *(["cp", str(old), str(new)] for old, new in pairs)]
    return _locally(case, " && ".join(map(shlex.join, steps)))


def _checkpoint(case: Case) -> str:
    if case.checkpoint:
        return case.checkpoint
    if case.manifest and case.manifest.revision:  # otherwise the source is a folder's name, without its path
        return case.manifest.source
    return str((case.config or {}).get("_name_or_path") or UNKNOWN_CHECKPOINT)


def _root(case: Case) -> Path:
    source = case.location.source
    return Path(source.name if source.is_local else source.name.rpartition("/")[2])


def _python(case: Case, code: str) -> str:
    quoted = shlex.quote(code) if set(code) & set('"$`\\!') else f'"{code}"'
    return _locally(case, f"python -c {quoted}")


def _locally(case: Case, command: str) -> str:
    source = case.location.source
    if source.is_local:
        return command
    download = ["hf", "download", source.name, "--revision", str(source.revision), "--local-dir"]
    return f"{shlex.join([*download, str(_root(case))])} && {command}"
