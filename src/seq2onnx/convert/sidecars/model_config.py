"""Builds the config.json of an export."""

from __future__ import annotations

from seq2onnx.convert.spec import Spec
from seq2onnx.formats.families import FAMILIES, IMAGE_TOKEN_KEYS, image_token_ids, is_t5
from seq2onnx.formats.json_files import Json
from seq2onnx.formats.manifest import SUFFIXES
from seq2onnx.options.defaults import CONFIG_KEYS, TOKEN_KEYS

_JS_DTYPES = {"fp32": "fp32", "fp16": "fp16", "int8": "q8", "int4": "q4"}


def model_config(saved: Json, spec: Spec, precisions: list[str], generation: Json) -> Json:
    """Return the checkpoint's config, adjusted so that Optimum and transformers.js can run the export."""
    # transformers.js would apply generation settings left here on top of those that Transformers uses.
    config = {key: value for key, value in saved.items() if key not in (*CONFIG_KEYS, "_name_or_path")}
    config.pop("force_bos_token_to_be_generated", None)
    config |= {key: generation[key] for key in TOKEN_KEYS if isinstance(generation.get(key), int)}
    family = FAMILIES[spec.family]
    if family.architecture == "gemma":
        # It passes for a T5, and consumers would take these keys for that T5's.
        own = ("encoder", "decoder", "layer_types", *family.defaults)
        config = {key: value for key, value in config.items() if key not in own}
        config |= dict(zip(IMAGE_TOKEN_KEYS, image_token_ids(saved), strict=False))
        config["vocab_size"] = spec.head.weight.shape[0]
    model_type = family.exported_as or spec.family
    config |= {"model_type": model_type, "is_encoder_decoder": True, "use_cache": True}
    config.setdefault("vocab_size", spec.encoder.vocabulary)
    config |= _t5_shapes(saved, spec) if is_t5(config) else _bart_shapes(spec)
    graphs = [
        f"{graph}{SUFFIXES[precision]}.onnx"
        for precision in precisions
        for graph in (["model"] if spec.classifier else ["encoder_model", "decoder_model_merged"])
    ]
    config["transformers.js_config"] = {
        "dtype": _JS_DTYPES[precisions[0]],
        "use_external_data_format": dict.fromkeys(graphs, 1),
    }
    return config


def _t5_shapes(saved: Json, spec: Spec) -> Json:
    attention = spec.decoder.layers[0].attention
    shapes: Json = {
        "d_model": spec.decoder.hidden_size,
        "d_kv": attention.head_size,
        "num_heads": attention.kv_heads,
        "num_layers": len(spec.encoder.layers),
        "num_decoder_layers": len(spec.decoder.layers),
    }
    if attention.kv_heads * attention.head_size != spec.decoder.hidden_size:
        # Optimum takes the head size of the first, empty cache as hidden_size // num_heads.
        shapes["hidden_size"] = attention.kv_heads * attention.head_size
    if "scale_decoder_outputs" in saved:  # Transformers 5 says "tied" of every T5
        shapes["tie_word_embeddings"] = spec.has_tied_head
    return shapes


def _bart_shapes(spec: Spec) -> Json:
    shapes: Json = {
        "d_model": spec.decoder.hidden_size,
        "encoder_layers": len(spec.encoder.layers),
        "decoder_layers": len(spec.decoder.layers),
        "decoder_attention_heads": spec.decoder.layers[0].attention.heads,
    }
    # Optimum and transformers.js 3 shape the decoder's cache and logits from keys that describe the encoder.
    shapes["encoder_attention_heads"] = shapes["decoder_attention_heads"]
    if spec.decoder.vocabulary != spec.encoder.vocabulary:
        shapes["vocab_size"] = spec.decoder.vocabulary
    return shapes
