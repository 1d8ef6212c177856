"""A missing or incomplete config or tokenizer."""

from __future__ import annotations

from collections.abc import Iterator

from seq2onnx.doctor.case import Case
from seq2onnx.doctor.mending import save_from_checkpoint, set_keys
from seq2onnx.doctor.report import Effect, Finding, Runtime
from seq2onnx.errors import Seq2OnnxError
from seq2onnx.formats.families import family_of
from seq2onnx.runtime.foreign.sidecars import CONFIG, GENERATION_CONFIG, Sidecars
from seq2onnx.tokenizer.config import FILE_NAMES, has_vocabulary

_SUPPLY = "seq2onnx can take it from the checkpoint instead, with --tokenizer."


def check_settings(case: Case) -> Iterator[Finding]:
    # Bare ONNX Runtime reads none of these files.
    effects = dict.fromkeys((Runtime.OPTIMUM, Runtime.TRANSFORMERS_JS), Effect.FAILS)
    effects[Runtime.SEQ2ONNX] = Effect.CAVEAT if case.supplier else Effect.FAILS
    for name, loader, content in (
        (CONFIG, "AutoConfig", case.config),
        (GENERATION_CONFIG, "GenerationConfig", case.generation_config),
    ):
        if content is None and case.sidecars.own([name]):
            broken = effects | {Runtime.SEQ2ONNX: Effect.FAILS}
            yield Finding(
                "bad-config", f"{name} is not a JSON object.", broken, save_from_checkpoint(case, loader)
            )
            return
    if case.config is None:
        cause = f"There is no {CONFIG}. {_SUPPLY}"
        yield Finding("no-config", cause, effects, save_from_checkpoint(case, "AutoConfig"))
    else:
        yield from _check_keys(case)
    if cause_of_tokenizer := _tokenizer_fault(case):
        yield Finding(
            "no-tokenizer", cause_of_tokenizer, effects, save_from_checkpoint(case, "AutoTokenizer")
        )


def _tokenizer_fault(case: Case) -> str | None:
    try:
        if not has_vocabulary(case.sidecars.own(FILE_NAMES), case.config or {}):
            return f"There is no tokenizer. {_SUPPLY}"
        if case.config is not None:
            Sidecars(case.location, case.sidecars.graph).tokenizer()
    except Seq2OnnxError as error:
        return str(error)
    return None


def _check_keys(case: Case) -> Iterator[Finding]:
    config = case.config or {}
    if not config.get("model_type"):
        effects = dict.fromkeys((Runtime.OPTIMUM, Runtime.TRANSFORMERS_JS), Effect.FAILS)
        cause = f"{CONFIG} lacks `model_type`, by which Optimum and transformers.js choose the model's class."
        yield Finding("config-keys", cause, effects, save_from_checkpoint(case, "AutoConfig"))
    stated = {k for each in (config, case.generation_config or {}) for k, v in each.items() if v is not None}
    if "bos_token_id" in stated:  # every runtime falls back on it
        stated.add("decoder_start_token_id")
    if missing := [key for key in ("decoder_start_token_id", "eos_token_id") if key not in stated]:
        has_start = "decoder_start_token_id" in stated
        effects = dict.fromkeys(
            (Runtime.SEQ2ONNX, Runtime.TRANSFORMERS_JS), Effect.WRONG_TEXT if has_start else Effect.FAILS
        )
        if not has_start:
            effects[Runtime.OPTIMUM] = Effect.FAILS
        name = CONFIG if case.generation_config is None else GENERATION_CONFIG
        family = family_of(config)
        yield Finding(
            "config-keys",
            f"Neither {CONFIG} nor {GENERATION_CONFIG} gives {' or '.join(f'`{key}`' for key in missing)}, "
            f"so generation cannot {'end' if has_start else 'start'}.",
            effects,
            set_keys(case, {key: family.token_ids[key] for key in missing}, name)
            if family and family.has_usual_ids
            else save_from_checkpoint(case, "GenerationConfig"),
        )
