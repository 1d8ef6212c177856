"""Imports a CTranslate2 folder or an Argos Translate package, without the ctranslate2 library."""

from pathlib import Path

from seq2onnx.convert.checkpoint import Checkpoint
from seq2onnx.convert.checkpoint.weight_files import model_file
from seq2onnx.convert.ctranslate2.layers import build_spec
from seq2onnx.convert.ctranslate2.model_bin import ModelFile
from seq2onnx.convert.ctranslate2.settings import Config, Vocabulary
from seq2onnx.convert.ctranslate2.tokenizer import write_tokenizer
from seq2onnx.errors import CheckpointError, notify
from seq2onnx.formats.json_files import write_json
from seq2onnx.sources.argos import read_package
from seq2onnx.sources.disks import temporary_folder
from seq2onnx.sources.hub import Source
from seq2onnx.tokenizer import Tokenizer

__all__ = ["ImportedModel", "is_ctranslate2"]


def is_ctranslate2(source: Source) -> bool:
    """Tell whether a model is CTranslate2's. Transformers' weights win in a folder that has both."""
    return ("model.bin" in source.files() and not model_file(source)) or read_package(source) is not None


class ImportedModel:
    """A CTranslate2 model, read into a spec, with the settings that a Transformers checkpoint would have."""

    def __init__(self, source: Source) -> None:
        if source.variant:
            raise CheckpointError(f"{source.label} has one set of weights. Leave out --variant.")
        self.source, self.package = source, read_package(source)
        folder = "model/" if self.package else ""
        self.file = ModelFile(source.fetch(f"{folder}model.bin"), source.label)
        config = Config.read(source, folder, self.file)
        self.spec = build_spec(self.file, config.layer_norm_epsilon)
        self.vocabulary = Vocabulary.read(source, folder, self.file, config, self.spec)

    def as_checkpoint(self, tokenizer: Source | None = None) -> Checkpoint:
        """Write the configs and the tokenizer into a folder, which lasts as long as this object."""
        folder, spec = temporary_folder(self), self.spec
        config = {"model_type": spec.family, "max_position_embeddings": spec.decoder.max_length}
        if bias := spec.encoder.layers[0].attention.bias:
            config = {"model_type": spec.family, "relative_attention_max_distance": bias.max_distance}
        generation = self.vocabulary.generation(self.source.label, self.package)
        write_json(folder / "generation_config.json", generation)
        write_json(folder / "config.json", config)
        write_tokenizer(folder, tokenizer or self.source, self.vocabulary, spec.family, self.package)
        return Checkpoint(Source(str(folder)), Source(str(folder)), config, {})

    def explain(self, checkpoint: Checkpoint) -> None:
        """Tell the user what the import had to assume, and how its output may differ from Argos's."""
        label, tokenizer = self.source.label, Tokenizer.load(Path(checkpoint.base.name))
        if tokenizer.config.kind.algorithm == "spaces":
            notify(
                f"{label} has no tokenizer, so its inputs and outputs are tokens separated by spaces. "
                "For plain text, name the tokenizer's Hub id or folder with --tokenizer."
            )
        is_told = tokenizer.has_language_codes or (self.package and self.package.target_prefix)
        if not (self.vocabulary.config.decoder_start_token or is_told):
            notify(f"{label} leaves its decoder's first token to the caller. Set decoder_start_token_id.")
        if self.package:
            notify(
                f"{label} decodes as in Argos, except that it splits sentences only with --split-sentences "
                "or on /translate, leaves out an unknown token where Argos copies a source token, and keeps "
                "underscores."
            )
