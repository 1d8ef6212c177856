"""Tiny random Transformers checkpoints, with shapes chosen to expose hidden assumptions."""

import inspect
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import transformers5
from tests.support.gemmas import gemma_settings, randomize_gemma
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
    # Neither model.onnx nor transformers.js has the logits processor that BlenderBot uses by default.
    "blenderbot": ("blenderbot", _SCALED | {"encoder_no_repeat_ngram_size": 0}),
    "plbart": ("plbart", _SCALED | {"decoder_start_token_id": 2}),
    "t5gemma": ("t5gemma", {}),
    "t5gemma2": ("t5gemma2", {}),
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
    settings |= config_overrides
    if "gemma" in family:
        settings = gemma_settings(family, **settings)
    if family == "t5gemma2":
        return transformers5.call(_save_random_model, folder, family, model_type, settings, seed)
    return _save_random_model(folder, family, model_type, settings, seed)


def _save_random_model(folder, family, model_type, settings, seed):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
        (randomize_gemma if "gemma" in family else _randomize)(model)
        _encourage_endings(model)
    model.save_pretrained(folder)
    _name_embeddings(folder / "model.safetensors", family, config.tie_word_embeddings)
    return folder


def load_reference(folder):
    path = Path(folder, "config.json")
    model_type = json.loads(path.read_text()).get("model_type") if path.exists() else None
    if model_type == "t5gemma2":
        return transformers5.Model(folder)
    if model_type != "t5gemma":
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    # Only eager attention applies the soft cap, and 4.57's usual cache cuts the source to the window.
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, attn_implementation="eager").eval()
    model.generation_config.cache_implementation = "dynamic_full"
    return model


def _name_embeddings(path, family, tied):
    tensors = load_file(path)
    if family == "madlad":
        tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    elif not tied and "model.shared.weight" in tensors:
        # Transformers 4.57 leaves these two out of an untied BART, then loads them as random.
        for side in ("encoder", "decoder"):
            tensors[f"model.{side}.embed_tokens.weight"] = tensors["model.shared.weight"]
    else:
        return
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})


def _randomize(model):
    """Transformers' own initial weights leave norms and biases trivial, and repeat one token for ever."""
    config = model.config
    is_t5 = hasattr(config, "d_kv")
    gains = [name for name, _ in model.named_parameters() if "decoder" in name and "norm.weight" in name]
    last_gain = next((name for name in gains if "decoder.layer_norm" in name), None) or next(
        name for name in reversed(gains) if "final_layer_norm" in name
    )
    for name, weight in model.named_parameters():
        if not weight.requires_grad:  # sinusoids
            continue
        if "relative_attention_bias" in name:
            weight.normal_(0, 1)
        elif name.endswith("bias"):
            weight.normal_(0, 0.05)
        elif weight.ndim == 1:
            weight.uniform_(0.6, 1.4)
            if name == last_gain:  # Mixed signs keep a tied head from repeating the token just read.
                weight[torch.randperm(len(weight))[: len(weight) * 2 // 3]] *= -1
                weight *= 2
        elif "embed_positions" in name:
            weight.normal_(0, 0.7 if config.scale_embedding else 0.2)
        elif "lm_head" in name:
            weight.normal_(0, 1.25 * config.d_model**-0.5)
        elif "shared" in name or "embed_tokens" in name:
            weight.normal_(0, 1.0 if is_t5 else config.d_model**-0.5)
        else:
            weight.normal_(0, weight.shape[1] ** -0.5)
            if name.endswith(("wo.weight", "fc2.weight")):  # A constant output would favour a few tokens.
                weight -= weight.mean(1, keepdim=True)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weight *= 1.4
            if name.endswith(".q.weight"):  # T5 does not scale its attention scores.
                weight *= 1.5 * config.d_kv**-0.5
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(0, 0.3)


def _encourage_endings(model, attempts=10):
    """Choose the end token's row so that greedy outputs end at many different lengths."""
    config, head = model.config, model.get_output_embeddings()
    end = config.eos_token_id if isinstance(config.eos_token_id, int) else config.eos_token_id[0]
    steps = min(14, getattr(config, "max_position_embeddings", 14))
    sources = torch.randint(config.vocab_size, (24, steps))
    sources[:, -1] = end
    states, best = _decode_without_ending(model, sources, end)
    tried = []
    for _ in range(attempts):
        # A direction in which the state varies from step to step, and which avoids ending at once.
        constant = torch.linalg.qr(torch.stack([states.mean((0, 1)), *states[:, :2].mean(0)], 1)).Q
        direction = states[torch.randint(24, ()), torch.randint(steps, ())]
        direction = direction - constant @ (constant.T @ direction)
        head.weight[end] = direction / torch.quantile(states @ direction / best, 0.88)
        states, best = _decode_without_ending(model, sources, end)  # A tied row changes the states too.
        lengths = (states @ head.weight[end] < best).cumprod(1).sum(1)
        extremes = int(((lengths == 0) | (lengths == steps)).sum())
        tried.append((len(lengths.unique()) - extremes / 3, head.weight[end].clone()))
        if tried[-1][0] >= 8:
            break
    head.weight[end] = max(tried, key=lambda attempt: attempt[0])[1]


def _decode_without_ending(model, sources, end):
    """The head's input and the winning logit at each greedy step."""
    states, best = [], []
    hook = model.get_output_embeddings().register_forward_hook(lambda _, x, __: states.append(x[0][:, -1]))
    encoded = model.get_encoder()(input_ids=sources, attention_mask=torch.ones_like(sources))
    start = (
        model.config.bos_token_id
        if "gemma" in model.config.model_type
        else model.config.decoder_start_token_id
    )
    tokens = torch.full((len(sources), 1), start or 0)
    cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for _ in range(sources.shape[1]):
        output = model(encoder_outputs=encoded, decoder_input_ids=tokens, use_cache=True, **{name: cache})
        output.logits[..., end] = -torch.inf
        logit, tokens = output.logits.max(-1)
        best.append(logit[:, 0])
    hook.remove()
    return torch.stack(states, 1), torch.stack(best, 1)
