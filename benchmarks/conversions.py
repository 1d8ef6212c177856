"""Each engine's copy of each model, made once and kept in a work folder."""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import seq2onnx
from benchmarks.commands import SEQ2ONNX
from benchmarks.random_checkpoint import SHAPES, write_checkpoint
from benchmarks.workloads import HUB_IDS, SHORTLIST, plain_precision
from seq2onnx.sources.cache import cache_folder

OPTIMUM_CLI = [sys.executable, "-m", "optimum.commands.optimum_cli"]
OPTIMUM_EXPORT = [*OPTIMUM_CLI, "export", "onnx", "--task", "text2text-generation-with-past", "--model"]
CTRANSLATE2_TYPES = {"fp32": "float32", "int8": "int8"}
_REPOSITORY = Path(__file__).parents[1]
_RUN_SIDE = {"cli", "compat", "doctor", "jobs", "loading", "model", "results", "runtime", "server", "verify"}


def add_work_argument(parser: argparse.ArgumentParser) -> None:
    default = cache_folder() / "benchmarks"
    parser.add_argument("--work", type=Path, default=default, help="where conversions are kept")


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def checkpoint(work: Path, model: str) -> str:
    """A Hub id or a folder. Names that are not ours pass through."""
    if model in SHAPES:
        return str(kept(work / model / "checkpoint", lambda folder: write_checkpoint(folder, SHAPES[model])))
    return HUB_IDS.get(model, model)


def ours(work: Path, model: str, precision: str, *, allow_stale: bool = False, **options: Any) -> Path:
    """Export a model with today's code, and again whenever the exporter's source changes.

    With `allow_stale`, an export from before such a change is used as it is.
    """
    if precision == SHORTLIST:
        precision, options = plain_precision(precision), options | {"shortlist": True}
    kind = f"seq2onnx-{precision}-{hashlib.sha256(repr(options).encode()).hexdigest()[:4]}"
    folder = _home(work, model) / f"{kind}-{_exporter_digest()}"
    if not folder.exists():
        for stale in folder.parent.glob(f"{kind}-*"):
            if allow_stale:
                log(f"Using {stale}, which other exporter code made")
                return stale
            shutil.rmtree(stale)
        log(f"Making {folder}")
        seq2onnx.export(checkpoint(work, model), folder, precision, check=False, **options)
    return folder


def commit_id(name: str) -> str:
    """Resolve a commit, branch or tag of this repository to a short hash."""
    command = ["git", "rev-parse", "--short=7", "--verify", f"{name}^{{commit}}"]
    found = subprocess.run(command, cwd=_REPOSITORY, capture_output=True, text=True)
    if found.returncode:
        raise argparse.ArgumentTypeError(f"this clone has no commit {name}")
    return found.stdout.strip()


def commit_environment(work: Path, commit: str) -> dict[str, str]:
    """Unpack a commit, build its kernels, and return the variables that make a process import it."""

    def unpack(folder: Path) -> None:
        archive = folder / "source.zip"
        folder.mkdir()
        subprocess.run(
            ["git", "archive", "-o", archive.resolve(), commit, "src"], cwd=_REPOSITORY, check=True
        )
        shutil.unpack_archive(archive, folder)
        archive.unlink()
        builder = folder / "src/seq2onnx/runtime/native/build.py"
        subprocess.run([sys.executable, builder], check=True, stdout=sys.stderr)

    return {"PYTHONPATH": str(kept(work / "commits" / commit, unpack).resolve() / "src")}


def commit_export(work: Path, model: str, precision: str, commit: str) -> Path:
    """Export a model with a commit's own exporter."""

    def export(folder: Path) -> None:
        command = [
            *SEQ2ONNX,
            "export",
            checkpoint(work, model),
            folder,
            "--precision",
            precision,
            "--no-check",
        ]
        environment = os.environ | commit_environment(work, commit)
        subprocess.run(command, env=environment, check=True, stdout=sys.stderr)

    return kept(_home(work, model) / f"{commit}-{precision}", export)


def ctranslate2(work: Path, model: str, precision: str) -> Path:
    def convert(folder: Path) -> None:
        from ctranslate2.converters import TransformersConverter
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig

        source = checkpoint(work, model)
        TransformersConverter(source).convert(str(folder), quantization=CTRANSLATE2_TYPES[precision])
        # Its process has no Transformers, so it gets the tokenizer and the settings as plain files.
        AutoTokenizer.from_pretrained(source).backend_tokenizer.save(str(folder / "tokenizer.json"))
        try:
            settings = GenerationConfig.from_pretrained(source)
        except OSError:
            settings = GenerationConfig.from_model_config(AutoConfig.from_pretrained(source))
        (folder / "generation.json").write_text(json.dumps(settings.to_dict()))

    return kept(_home(work, model) / f"ctranslate2-{precision}", convert)


def optimum(work: Path, model: str, precision: str) -> Path:
    def export(folder: Path) -> None:
        subprocess.run([*OPTIMUM_EXPORT, checkpoint(work, model), folder], check=True, stdout=sys.stderr)

    def quantize(folder: Path) -> None:
        command = ["onnxruntime", "quantize", "--avx2", "--onnx_model", plain, "--output", folder]
        subprocess.run([*OPTIMUM_CLI, *command], check=True, stdout=sys.stderr)
        for settings in plain.glob("generation_config.json"):
            shutil.copy(settings, folder)

    plain = kept(_home(work, model) / "optimum-fp32", export)
    return plain if precision == "fp32" else kept(_home(work, model) / "optimum-int8", quantize)


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def _home(work: Path, model: str) -> Path:
    return work / model.strip("/").replace("/", "--")


def kept(folder: Path, make: Callable[[Path], None]) -> Path:
    if not folder.exists():
        log(f"Making {folder}")
        partial = folder.with_name(folder.name + ".partial")
        shutil.rmtree(partial, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        make(partial)
        partial.rename(folder)
    return folder


@cache
def _exporter_digest() -> str:
    root = Path(seq2onnx.__file__).parent
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*")):
        top = path.relative_to(root).parts[0].removesuffix(".py")
        if path.is_file() and path.suffix == ".py" and top not in _RUN_SIDE:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:10]
