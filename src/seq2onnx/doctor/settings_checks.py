"""Finds a missing or incomplete config or tokenizer."""

from __future__ import annotations

from collections.abc import Iterator

from seq2onnx.doctor.mending import save_from_checkpoint, set_keys
from seq2onnx.errors import Seq2OnnxError
from seq2onnx.formats.families import family_of
from seq2onnx.formats.json_files import read_object
from seq2onnx.runtime.foreign.sidecars import CONFIG, GENERATION_CONFIG, Sidecars
from seq2onnx.tokenizer.config import FILE_NAMES, IMPORTED_KEY, has_vocabulary
from seq2onnx.verify.report import Effect, Finding, Runtime, in_libraries
from seq2onnx.verify.subjects import Subject

_TOKENIZER_CONFIG = "tokenizer_config.json"
_SUPPLY = "seq2onnx can take it from the checkpoint instead, with --tokenizer."


def check_settings(subject: Subject) -> Iterator[Finding]:
    """Report a config or a tokenizer that is missing or unreadable, and the keys that a config lacks."""
    # Bare ONNX Runtime reads none of these files.
    effects = in_libraries(Effect.FAILS)
    effects[Runtime.SEQ2ONNX] = Effect.CAVEAT if subject.supplier else Effect.FAILS
    for name, loader, content in (
        (CONFIG, "AutoConfig", subject.config),
        (GENERATION_CONFIG, "GenerationConfig", subject.generation_config),
    ):
        if content is None and subject.sidecars.own([name]):
            broken, mend = effects | {Runtime.SEQ2ONNX: Effect.FAILS}, save_from_checkpoint(subject, loader)
            yield Finding("bad-config", f"{name} is not a JSON object.", broken, mend)
            return
    if subject.config is None:
        cause = f"There is no {CONFIG}. {_SUPPLY}"
        yield Finding("no-config", cause, effects, save_from_checkpoint(subject, "AutoConfig"))
    else:
        yield from _check_keys(subject)
    if fault := _tokenizer_fault(subject):
        yield Finding("no-tokenizer", fault, effects, save_from_checkpoint(subject, "AutoTokenizer"))
    elif subject.config is not None:
        yield from _check_vocabularies(subject)


def _check_vocabularies(subject: Subject) -> Iterator[Finding]:
    """Report a separate target vocabulary, which only Transformers' own Marian tokenizer decodes with."""
    files = subject.sidecars.own([_TOKENIZER_CONFIG])
    settings = read_object(files[_TOKENIZER_CONFIG]) if files else {}
    if settings.get("separate_vocabs"):
        runtimes = [Runtime.TRANSFORMERS_JS, *([Runtime.OPTIMUM] if IMPORTED_KEY in settings else [])]
        cause = (
            "The model has a separate target vocabulary, and tokenizer.json holds only the source's. "
            "The output ids are right, so decode them with target_vocab.json."
        )
        yield Finding("two-vocabularies", cause, dict.fromkeys(runtimes, Effect.WRONG_TEXT))


def _tokenizer_fault(subject: Subject) -> str | None:
    try:
        if not has_vocabulary(subject.sidecars.own(FILE_NAMES), subject.config or {}):
            return f"There is no tokenizer. {_SUPPLY}"
        if subject.config is not None:
            Sidecars(subject.location, subject.sidecars.graph).tokenizer()
    except Seq2OnnxError as error:
        return str(error)
    return None


def _check_keys(subject: Subject) -> Iterator[Finding]:
    """Report a config that lacks its model type, or the ids of its start and end tokens."""
    config = subject.config or {}
    if not config.get("model_type"):
        cause = f"{CONFIG} lacks `model_type`, by which Optimum and transformers.js choose the model's class."
        mend = save_from_checkpoint(subject, "AutoConfig")
        yield Finding("config-keys", cause, in_libraries(Effect.FAILS), mend)
    settings = [*config.items(), *(subject.generation_config or {}).items()]
    stated = {key for key, value in settings if value is not None}
    if "bos_token_id" in stated:  # every runtime falls back on it
        stated.add("decoder_start_token_id")
    if missing := [key for key in ("decoder_start_token_id", "eos_token_id") if key not in stated]:
        has_start = "decoder_start_token_id" in stated
        effects = dict.fromkeys((Runtime.SEQ2ONNX, Runtime.TRANSFORMERS_JS), Effect.WRONG_TEXT)
        if not has_start:
            effects = dict.fromkeys((*effects, Runtime.OPTIMUM), Effect.FAILS)
        mend, family = save_from_checkpoint(subject, "GenerationConfig"), family_of(config)
        if family and family.has_usual_ids:
            name = CONFIG if subject.generation_config is None else GENERATION_CONFIG
            mend = set_keys(subject, {key: family.token_ids[key] for key in missing}, name)
        keys, stage = " or ".join(f"`{key}`" for key in missing), "end" if has_start else "start"
        cause = f"Neither {CONFIG} nor {GENERATION_CONFIG} gives {keys}, so generation cannot {stage}."
        yield Finding("config-keys", cause, effects, mend)
