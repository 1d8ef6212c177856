"""Reads a CTranslate2 model's vocabularies and special tokens, and works out its generation settings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

import msgspec

from seq2onnx.convert.ctranslate2.layers import ZERO_START
from seq2onnx.convert.ctranslate2.model_bin import ModelFile
from seq2onnx.convert.spec import Spec
from seq2onnx.errors import CheckpointError
from seq2onnx.formats.json_files import Json
from seq2onnx.sources.argos import Package
from seq2onnx.sources.hub import Source, read_json

# CTranslate2 never ends at the first step, scores the other tokens there as if it could not, and stops as
# soon as it has a finished hypothesis for each beam.
_CTRANSLATE2 = {"min_length": 2, "renormalize_logits": True, "early_stopping": True}
_PREFIXED = {"min_length": 3, "renormalize_logits": False}  # after a prefix, it drops the beams that end
_ARGOS = {"num_beams": 4, "length_penalty": 0.2}


class Config(msgspec.Struct, frozen=True):
    """What CTranslate2's config.json says of a model's special tokens and norms."""

    unk_token: str
    eos_token: str
    bos_token: str = "<s>"
    decoder_start_token: str | None = None  # None leaves it to the caller's target prefix
    add_source_bos: bool = False
    add_source_eos: bool = False
    layer_norm_epsilon: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None = None

    @classmethod
    def read(cls, source: Source, folder: str, file: ModelFile) -> Config:
        """Read the config. Before binary version 6, the special tokens are in model.bin."""
        name = f"{folder}config.json"
        values = read_json(source, name) if file.version >= 6 or name in source.files() else {}
        if file.version < 6:
            for key, usual in {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}.items():
                saved = file.variables.get(key)
                values[key] = usual if saved is None else saved.tobytes().decode(errors="replace")
            start = values["bos_token" if file.scalar("with_target_bos", 1) else "eos_token"]
            values["decoder_start_token"] = None if file.scalar("user_decoder_start_tokens", 0) else start
            values |= {f"add_source_{x}": bool(file.scalar(f"with_source_{x}", 0)) for x in ("bos", "eos")}
        try:
            return msgspec.convert({key: value for key, value in values.items() if value is not None}, cls)
        except msgspec.ValidationError as error:
            raise CheckpointError(
                f"{name} in {source.label} is not CTranslate2's ({error}). Restore the one that it wrote."
            ) from error


@dataclass(frozen=True)
class Vocabulary:
    """A CTranslate2 model's tokens: their ids on each side, and the special ones."""

    source: dict[str, int]
    target: dict[str, int]
    config: Config
    zero_start: int | None  # the id that was added for Marian's first decoder input

    @classmethod
    def read(cls, source: Source, folder: str, file: ModelFile, config: Config, spec: Spec) -> Vocabulary:
        """Read both vocabularies, and check them against the model's tables."""
        added, sides = ["<pad>"] if file.scalar(ZERO_START, 0) else [], []
        for side, rows in (("source", spec.encoder.vocabulary), ("target", spec.decoder.vocabulary)):
            tokens = _read_tokens(source, folder, side)
            tokens += [] if config.unk_token in tokens else [config.unk_token]
            if len(tokens) + len(added) != rows:
                raise CheckpointError(
                    f"The {side} vocabulary of {source.label} has {len(tokens):,} tokens, but the model has "
                    f"{rows - len(added):,}. Restore the file that was converted with it."
                )
            ids: dict[str, int] = {}
            for index, token in enumerate(tokens + added):
                ids.setdefault(token, index)  # of two equal tokens, CTranslate2 reads the first
            sides.append(ids)
        return cls(sides[0], sides[1], config, spec.decoder.vocabulary - 1 if added else None)

    @property
    def pad_token(self) -> str:
        choices = "<pad>", "<blank>", self.config.eos_token, self.config.unk_token
        return next(token for token in choices if token in self.source and token in self.target)

    def generation(self, label: str, package: Package | None) -> Json:
        """Return the generation_config.json under which the model decodes as in CTranslate2, or in Argos."""
        config = self.config
        # Where the caller starts the decoder, a language replaces this in mBART-25, and follows it elsewhere.
        is_mbart25 = "en_XX" in self.target and "af_ZA" not in self.target
        start = config.decoder_start_token or (config.bos_token if is_mbart25 else config.eos_token)
        tokens = {"eos_token_id": config.eos_token, "pad_token_id": self.pad_token}
        if self.zero_start is None:
            tokens["decoder_start_token_id"] = start
        if package and package.target_prefix:
            role = "forced_bos_token_id" if config.decoder_start_token else "decoder_start_token_id"
            tokens[role] = package.target_prefix
        if missing := [token for token in tokens.values() if token not in self.target]:
            raise CheckpointError(
                f"The target vocabulary of {label} lacks {missing[0]!r}, which its settings name. "
                "Restore the files that were converted with it."
            )
        ids = {key: self.target[token] for key, token in tokens.items()}
        search = (
            _CTRANSLATE2 | (_ARGOS if package else {}) | (_PREFIXED if "forced_bos_token_id" in ids else {})
        )
        return {"decoder_start_token_id": self.zero_start} | ids | search


def _read_tokens(source: Source, folder: str, side: str) -> list[str]:
    """Read one side's tokens from a JSON list, or from a text file with one on each line."""
    names = [f"{folder}{kind}_vocabulary.{end}" for kind in ("shared", side) for end in ("json", "txt")]
    name = next((name for name in names if name in source.files()), None)
    if name is None:
        raise CheckpointError(f"{source.label} has none of {', '.join(names)}. Copy the whole model.")
    try:
        text = source.fetch(name).read_bytes().decode("utf-8-sig")
        if name.endswith(".json"):
            return msgspec.json.decode(text, type=list[str])
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise CheckpointError(
            f"{name} in {source.label} cannot be read ({error}). Download or convert the model again."
        ) from error
    # A token may end with a carriage return, but the first is a special one that never does.
    is_windows = text.partition("\n")[0].endswith("\r")
    return (text.replace("\r\n", "\n") if is_windows else text).rstrip("\n").split("\n")
