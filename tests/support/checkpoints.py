"""Tiny random Transformers checkpoints, with shapes chosen to expose hidden assumptions."""

from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.vocabularies import write_tokenizer

_T5 = {
    "d_model": 22,
    "d_kv": 10,
    "num_heads": 3,
    "d_ff": 37,
    # Not the other way round: Transformers 4.57 cannot generate with a cache when the decoder is deeper.
    "num_layers": 3,
    "num_decoder_layers": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 12,
    "decoder_start_token_id": 0,
}
_T5_V1_1 = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_LONGT5 = _T5_V1_1 | {"local_radius": 4, "global_block_size": 3}
_BART = {
    "d_model": 30,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "encoder_attention_heads": 5,
    "decoder_attention_heads": 3,
    "encoder_ffn_dim": 37,
    "decoder_ffn_dim": 41,
    "max_position_embeddings": 300,
}
_SCALED = _BART | {"scale_embedding": True}
_FAMILIES = {
    "t5": ("t5", _T5),
    "t5v1_1": ("t5", _T5_V1_1),
    "mt5": ("mt5", _T5_V1_1),
    "madlad": ("t5", _T5_V1_1 | {"eos_token_id": 2, "pad_token_id": 1}),
    "umt5": ("umt5", _T5_V1_1),
    "byt5": ("t5", _T5_V1_1 | {"tokenizer_class": "ByT5Tokenizer"}),
    "longt5_local": ("longt5", _LONGT5 | {"encoder_attention_type": "local"}),
    "longt5_tglobal": ("longt5", _LONGT5 | {"encoder_attention_type": "transient-global"}),
    "bart": ("bart", _BART),
    "mbart": ("mbart", _SCALED | {"decoder_start_token_id": 2}),
    "mbart50": ("mbart", _SCALED | {"decoder_start_token_id": 2, "activation_function": "relu"}),
    "marian": ("marian", _SCALED | {"activation_function": "swish"}),
    "m2m100": ("m2m_100", _SCALED),
    "nllb": ("m2m_100", _SCALED),
    "pegasus": ("pegasus", _SCALED | {"activation_function": "relu"}),
}
FAMILIES = tuple(_FAMILIES)


def make_checkpoint(folder, family="t5", seed=0, **config_overrides):
    """Save a tiny random model of this family, with a tokenizer."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    model_type, settings = _FAMILIES[family]
    settings = settings | {"vocab_size": write_tokenizer(folder, family)}
    if family == "marian":
        last = settings["vocab_size"] - 1
        settings |= {"pad_token_id": last, "decoder_start_token_id": last}
    config = transformers.AutoConfig.for_model(model_type, **(settings | config_overrides))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
        _randomize(model)
        _encourage_endings(model)
    model.save_pretrained(folder)
    if family == "madlad":
        tensors = load_file(folder / "model.safetensors")
        tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
        save_file(
            {name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
        )
    return folder


def load_reference(folder):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()


def _randomize(model):
    """Transformers' own initial weights leave norms and biases trivial, and repeat one token for ever."""
    config = model.config
    is_t5 = hasattr(config, "d_kv")
    for name, weight in model.named_parameters():
        if not weight.requires_grad:  # sinusoids
            continue
        if "relative_attention_bias" in name:
            weight.normal_(0, 1)
        elif name.endswith("bias"):
            weight.normal_(0, 0.1)
        elif weight.ndim == 1:
            weight.uniform_(0.6, 1.4)
            # Mixed signs keep a tied head from favouring the token that was just read.
            weight[torch.rand(len(weight)) < 0.5] *= -1
        elif "embed_positions" in name:
            weight.normal_(0, 0.5)
        elif "lm_head" in name:
            weight.normal_(0, 2.5 * config.d_model**-0.5)
        elif "shared" in name or "embed_tokens" in name:
            weight.normal_(0, 2.0 if is_t5 else 2.0 * config.d_model**-0.5)
        else:
            weight.normal_(0, weight.shape[1] ** -0.5)
            if name.endswith(".q.weight"):  # T5 does not scale its attention scores.
                weight *= 1.5 * config.d_kv**-0.5
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(0, 0.3)


def _encourage_endings(model, share=0.1):
    """Point the end token's row so that it wins about this share of steps, whatever the vocabulary."""
    config, head = model.config, model.get_output_embeddings()
    end = config.eos_token_id if isinstance(config.eos_token_id, int) else config.eos_token_id[0]
    length = min(10, getattr(config, "max_position_embeddings", 10))
    states = []
    hook = head.register_forward_hook(lambda _, inputs, __: states.append(inputs[0]))
    sources = torch.randint(config.vocab_size, (24, length))
    targets = torch.randint(head.out_features, (24, length))
    logits = model(input_ids=sources, decoder_input_ids=targets, use_cache=False).logits
    hook.remove()
    state, best = states[0].flatten(0, 1), logits.flatten(0, 1).max(-1).values
    # A direction in which the state varies from step to step, with no constant part.
    mean = state.mean(0)
    direction = state[-1] - mean
    direction -= mean * (direction @ mean) / (mean @ mean)
    head.weight[end] = direction / torch.quantile(state @ direction / best, 1 - share)
