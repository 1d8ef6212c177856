"""Runs a CTranslate2 model in the ctranslate2 library, as the reference that `verify` compares with."""

import json
import struct

import numpy as np

from seq2onnx.convert.ctranslate2 import ImportedModel
from seq2onnx.convert.ctranslate2.layers import NEVER
from seq2onnx.convert.tensor import Floats
from seq2onnx.verify.measures import Reference


def through_ctranslate2(imported: ImportedModel) -> Reference:
    """Load a model in CTranslate2, so that it reads exactly the ids that it is given."""
    import ctranslate2

    file, spec, zero_start = imported.file, imported.spec, imported.vocabulary.zero_start
    added = int(zero_start is not None)
    # The library takes tokens and adds some, so it gets ids as its tokens, and a config that adds none.
    # Versions 4 and 5 are laid out as 6 is, and pass for it so that the config is read. Older ones always
    # start the decoder from "<s>", and add nothing to a source.
    weights, is_old = file.path.read_bytes(), file.version < 4
    tokens = [list(map(str, range(stack.vocabulary - added))) for stack in (spec.encoder, spec.decoder)]
    if is_old:
        tokens[1][imported.vocabulary.target.get("<s>", 0)] = "<s>"
    config = {"unk_token": "0", "bos_token": "<s>", "eos_token": "</s>", "decoder_start_token": None}
    settings = {"add_source_bos": False, "add_source_eos": False}
    epsilon = imported.vocabulary.config.layer_norm_epsilon
    files = {
        "model.bin": weights if is_old else struct.pack("<I", 6) + weights[4:],
        "config.json": json.dumps(config | settings | {"layer_norm_epsilon": epsilon}).encode(),
        "source_vocabulary.json": json.dumps(tokens[0]).encode(),
        "target_vocabulary.json": json.dumps(tokens[1]).encode(),
    }
    translator = ctranslate2.Translator(file.label, files=files, compute_type="float32")

    def logits(ids: list[int], decoder_ids: list[int]) -> Floats:
        # The library ignores the token in the place of Marian's zeros.
        fed = [tokens[1][0 if index == zero_start else index] for index in decoder_ids]
        (result,) = translator.translate_batch(
            [[tokens[0][index] for index in ids]],
            [fed[is_old:]],
            beam_size=1,
            min_decoding_length=0,
            max_decoding_length=len(fed),
            max_input_length=0,
            return_logits_vocab=True,
        )
        scores = np.stack([np.array(step).ravel() for step in result.logits[0]])
        return np.pad(scores, [(0, 0), (0, added)], constant_values=NEVER)

    note = f"Compared with {file.label} through CTranslate2 {ctranslate2.__version__}, in fp32."
    return Reference("ctranslate2", "the source", note, spec.decoder.vocabulary, logits)
