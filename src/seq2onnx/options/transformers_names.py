"""Explains the generation options of Transformers and CTranslate2 that seq2onnx does not take."""

from __future__ import annotations

from collections.abc import Mapping

from seq2onnx.errors import OptionMessage

# Those that would change the output, with the value that turns each off.
UNSUPPORTED: Mapping[str, object] = {
    "constraints": None,
    "dola_layers": None,
    "guidance_scale": 1.0,
    "penalty_alpha": 0.0,
    "remove_invalid_values": False,
    "token_healing": False,
    "watermarking_config": None,
}
_WITHOUT_EFFECT = """
    bos_token_id pad_token_id use_cache cache_implementation cache_config return_legacy_cache low_memory
    compile_config disable_compile prefill_chunk_size synced_gpus use_model_defaults use_kernels
    continuous_batching_config max_cache_len transformers_version batch_size num_workers padding
    pad_to_multiple_of attention_mask decoder_attention_mask
"""
WITHOUT_EFFECT = frozenset(_WITHOUT_EFFECT.split())
_OTHERS = {
    "is not needed, because it does not change the text": _WITHOUT_EFFECT,
    "is not needed, because a result has its text and token_ids, and with `output_scores` its score": """
        return_dict return_dict_in_generate return_tensors return_text return_type
    """,
    "is not supported, but `prompt_lookup_num_tokens` also speeds up greedy search": """
        assistant_model assistant_tokenizer assistant_confidence_threshold assistant_early_exit
        assistant_lookbehind target_lookbehind is_assistant num_assistant_tokens
        num_assistant_tokens_schedule max_matching_ngram_size assistant_ensemble_weight speculation_type
        use_mtp
    """,
    "is not supported, but Model.stream gives the text piece by piece": "streamer",
    "is not supported, but `target_prefix` sets how the output starts": """
        decoder_input_ids forced_decoder_ids
    """,
    "is not supported, but each of its fields can be passed by name": "generation_config",
    "is not needed, because text or token ids go in as the input": "inputs input_ids",
    "is not supported here, but Model.generate takes it for an exported folder": """
        logits_processor prefix_allowed_tokens_fn
    """,
    "is not supported": """
        stopping_criteria custom_generate trust_remote_code
        negative_prompt_ids negative_prompt_attention_mask top_h output_attentions output_hidden_states
        output_logits encoder_outputs past_key_values inputs_embeds decoder_inputs_embeds head_mask
        decoder_head_mask cross_attn_head_mask cache_position labels tokenizer add_special_tokens
        clean_up_tokenization_spaces
    """,
}
_VERDICTS = dict.fromkeys(UNSUPPORTED, "is not supported") | {
    name: verdict for verdict, names in _OTHERS.items() for name in names.split()
}


# CTranslate2's names, each with ours if we have that option.
_CTRANSLATE2 = {
    "beam_size": "num_beams",
    "num_hypotheses": "num_return_sequences",
    "max_decoding_length": "max_new_tokens",
    "min_decoding_length": "min_new_tokens",
    "max_input_length": "max_input_tokens",
    "sampling_topk": "top_k",
    "sampling_topp": "top_p",
    "sampling_temperature": "temperature",
    "return_scores": "output_scores",
    "suppress_sequences": "bad_words_ids",
    "disable_unk": "suppress_tokens",
    "end_token": "eos_token_id",
    **dict.fromkeys(("return_attention", "return_alternatives", "return_logits_vocab", "coverage_penalty")),
    **dict.fromkeys(("patience", "prefix_bias_beta", "replace_unknowns", "use_vmap", "max_batch_size")),
}


def explain_transformers_name(name: str, spelled: str | None = None) -> str | None:
    """Return advice on an unsupported Transformers or CTranslate2 option, or None for any other name.

    `spelled` is how the user wrote it.
    """
    if name in _CTRANSLATE2:
        remedy = f"Use `{ours}` instead" if (ours := _CTRANSLATE2[name]) else "Leave it out"
        return OptionMessage(f"CTranslate2's option {spelled or name!r} is not supported. {remedy}.")
    if name in _VERDICTS:
        return OptionMessage(f"Transformers' option {spelled or name!r} {_VERDICTS[name]}. Leave it out.")
    return None
