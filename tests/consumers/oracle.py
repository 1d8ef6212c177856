"""What Transformers gives for a checkpoint, and how to compare a consumer with it."""

import functools
import json
from pathlib import Path

import numpy as np
import onnxruntime as ort
import transformers

from seq2onnx.formats.manifest import Manifest
from tests.support.checkpoints import load_reference
from tests.support.vocabularies import ENGLISH

T5, FLAN, BART = "google-t5/t5-small", "google/flan-t5-small", "facebook/bart-base"
PRECISIONS = ("fp32", "int8", "int4", "fp16")
TEXTS = [ENGLISH[0], ENGLISH[1], "Hello"]
PROMPTS = [
    "translate English to German: How old are you?",
    "translate English to French: The house is small, and the garden behind it is green.",
]
GERMAN = "Wie alt sind Sie?"  # t5-small's answer to the first prompt
# The most that `shortfall` may give on a tiny model, whose logits span about 7.
CLOSE_LOGITS = 0.25
LANGUAGES = {
    "mbart": {"src_lang": "de_DE", "tgt_lang": "fr_XX"},
    "mbart50": {"src_lang": "de_DE", "tgt_lang": "fr_XX"},
    "m2m100": {"src_lang": "de", "tgt_lang": "fr"},
    "nllb": {"src_lang": "deu_Latn", "tgt_lang": "fra_Latn"},
    "plbart": {"src_lang": "java", "tgt_lang": "python"},
}


def texts_for(name):
    if "/" in name:
        return PROMPTS
    return [f"<2de> {text}" for text in TEXTS] if name == "madlad" else TEXTS


class Oracle:
    """The checkpoint in Transformers, told the languages that its export has as defaults."""

    def __init__(self, checkpoint, name):
        languages = LANGUAGES.get(name, {})
        self.model = load_reference(checkpoint)
        # With only spiece.model, the fast class drops the first word's space marker.
        fast = name != "mt5"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, use_fast=fast, **languages)
        self.tokenizer.padding_side = "right"  # of Gemma's classes, only the fast one pads on the left
        if code := languages.get("tgt_lang"):
            token = self.tokenizer.convert_tokens_to_ids(
                f"__{code}__" if name in ("m2m100", "plbart") else code
            )
            role = "decoder_start_token_id" if name in ("mbart", "plbart") else "forced_bos_token_id"
            setattr(self.model.generation_config, role, token)

    def encode(self, texts):
        return self.tokenizer(texts, padding=True, return_tensors="pt")

    def ids(self, texts, **options):
        return self.model.generate(**self.encode(texts), **options).tolist()

    def texts(self, texts, **options):
        return self.tokenizer.batch_decode(self.ids(texts, **options), skip_special_tokens=True)

    def until_end(self, ids):
        """A row without what follows its end token, which may also be its start token."""
        end = self.model.generation_config.eos_token_id
        return ids[: ids.index(end, 1) + 1] if end in ids[1:] else ids


@functools.cache
def oracle_for(checkpoint):
    return Oracle(checkpoint, Path(checkpoint).name.removeprefix("consumers-"))


def shortfall(folder, precision, source, ids):
    """By how much, at worst, a chosen token's logit is below the best, in one pass without a cache.

    Rounding differs between runtimes, so a quantized model may rightly take either of two close tokens.
    """
    encoder, decoder = _sessions(folder, precision)
    mask = np.ones((1, len(source)), np.int64)
    (memory,) = encoder.run(None, {"input_ids": np.array([source]), "attention_mask": mask})
    feed = {
        "input_ids": np.array([ids[:-1]]),
        "encoder_attention_mask": mask,
        "encoder_hidden_states": memory,
    }
    for cache in decoder.get_inputs()[3:]:
        feed[cache.name] = np.zeros((1, cache.shape[1], 0, cache.shape[3]), np.float32)
    logits = decoder.run(["logits"], feed)[0][0]
    settings = json.loads((folder / "generation_config.json").read_bytes())
    forced = {settings.get("forced_bos_token_id"), settings.get("forced_eos_token_id")}
    return max(
        float(row.max() - row[token]) * (token not in forced)
        for row, token in zip(logits, ids[1:], strict=True)
    )


@functools.lru_cache(4)
def _sessions(folder, precision):
    graphs = Manifest.read(folder).precisions[precision]
    return [ort.InferenceSession(folder / name, one_thread()) for name in (graphs.encoder, graphs.decoder)]


def one_thread():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return options
