"""The tiny T5Gemma checkpoints' configs and weights. Each stack has a config of its own."""

import torch

_STACK = {
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "query_pre_attn_scalar": 7,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_DECODER = _STACK | {
    "intermediate_size": 41,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 6,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 9.0,
}
_ROTARY = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def gemma_settings(family, vocab_size, **both_stacks):
    top = {"vocab_size": vocab_size, "tie_word_embeddings": both_stacks.pop("tie_word_embeddings", True)}
    if family == "t5gemma":
        # Caps this low change every score.
        encoder = _STACK | {"hidden_size": 30, "attn_logit_softcapping": 2.0, "rope_theta": 50.0}
        decoder = _DECODER | {"attn_logit_softcapping": 3.0, "rope_theta": 200.0}
        return top | {"encoder": encoder | top | both_stacks, "decoder": decoder | top | both_stacks}
    encoder, decoder = (
        each | top | {"rope_parameters": _ROTARY} | both_stacks for each in (_STACK, _DECODER)
    )
    # The token that ends an image has a vector of its own. Here it is one that random inputs hold.
    images = {"boi_token_index": vocab_size - 1, "eoi_token_index": 7, "mm_tokens_per_image": 4}
    vision = _VISION | {"image_size": 8, "patch_size": 4}
    encoder = top | images | {"text_config": encoder, "vision_config": vision}
    del encoder["vocab_size"]
    return top | {"encoder": encoder, "decoder": decoder, "image_token_index": vocab_size}


def randomize_gemma(model):
    """A norm's gain is 1 more than its weight."""
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):
            weight.uniform_(-0.4, 0.4)
            if name.endswith("decoder.norm.weight"):  # Mixed signs keep a tied head from repeating a token.
                weight.copy_((weight + 1) * torch.where(torch.randperm(len(weight)) % 3 > 0, -2, 2) - 1)
        elif weight.ndim == 1:
            weight.normal_(0, 1 if "eoi_embedding" in name else 0.05)
        else:
            weight.normal_(0, weight.shape[1] ** -0.5)
