"""Text in, text out for each engine. Each imports only its own libraries, so that peak memory is fair."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Output = tuple[str, int]  # the text, and how many tokens were generated, the end token included
Generate = Callable[[list[str], dict[str, Any]], list[Output]]

SOURCE_LIMIT = 1024  # BART's position table
_PADDED_ROWS = 64  # for the engines that keep finished rows in the batch


def open_seq2onnx(path: str, precision: str, threads: int | None = None) -> Generate:
    import seq2onnx

    model = seq2onnx.load(path, precision, threads=threads)

    def generate(texts: list[str], settings: dict[str, Any]) -> list[Output]:
        results = model.generate(texts, truncation=True, **settings)
        return [(result.text, len(result.token_ids)) for result in results]

    return generate


def open_ctranslate2(path: str, precision: str, inter_threads: int, intra_threads: int) -> Generate:
    # Its converters import these two when they are installed; its runtime does not use them.
    sys.modules.update(dict.fromkeys(["torch", "transformers"]))
    import ctranslate2

    tokenizer = _plain_tokenizer(path)
    own_settings = json.loads(Path(path, "generation.json").read_text())
    translator = ctranslate2.Translator(
        path,
        compute_type="float32" if precision == "fp32" else precision,
        inter_threads=inter_threads,
        intra_threads=intra_threads,
    )

    def generate(texts: list[str], settings: dict[str, Any]) -> list[Output]:
        chosen = own_settings | settings
        first = chosen["forced_bos_token_id"]
        longest = chosen["max_new_tokens"] or chosen["max_length"] - 1
        results = translator.translate_batch(
            [encoding.tokens for encoding in tokenizer.encode_batch(texts)],
            target_prefix=None if first is None else [[tokenizer.id_to_token(first)]] * len(texts),
            max_batch_size=chosen.get("batch_size", 0),
            beam_size=chosen["num_beams"],
            length_penalty=chosen["length_penalty"],
            no_repeat_ngram_size=chosen["no_repeat_ngram_size"],
            max_decoding_length=longest,
            min_decoding_length=min(longest, chosen["min_new_tokens"] or max(chosen["min_length"] - 1, 0)),
            max_input_length=0,
            return_end_token=True,
        )
        rows = [[tokenizer.token_to_id(token) or 0 for token in each.hypotheses[0]] for each in results]
        return [(tokenizer.decode(row), len(row)) for row in rows]

    return generate


def open_transformers(path: str, precision: str) -> Generate:
    from transformers import AutoModelForSeq2SeqLM

    return _through_generate(AutoModelForSeq2SeqLM.from_pretrained(path).eval(), path)


def open_optimum(path: str, precision: str) -> Generate:
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    # Its int8 runs on the split decoders: the quantizer leaves the weights inside a merged one's If in fp32.
    parts = [] if precision == "fp32" else ["encoder", "decoder", "decoder_with_past"]
    names = {f"{part}_file_name": f"{part}_model_quantized.onnx" for part in parts}
    model = ORTModelForSeq2SeqLM.from_pretrained(path, use_merged=not parts, **names)
    return _through_generate(model, path)


def open_optimum_on_ours(path: str, precision: str) -> Generate:
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    return _through_generate(ORTModelForSeq2SeqLM.from_pretrained(path), path)


def open_single_file(path: str, precision: str) -> Generate:
    """The workload's settings were stored in the graph when it was exported."""
    import numpy as np
    import onnxruntime

    tokenizer = _plain_tokenizer(path)
    session = onnxruntime.InferenceSession(Path(path, "model.onnx"), providers=["CPUExecutionProvider"])

    def generate_one(text: str) -> Output:
        ids = np.array([tokenizer.encode(text).ids], np.int64)
        (sequences,) = session.run(["sequences"], {"input_ids": ids, "attention_mask": np.ones_like(ids)})
        row = sequences[0, 1:].tolist()
        return tokenizer.decode(row), len(row)

    return lambda texts, settings: [generate_one(text) for text in texts]


def _plain_tokenizer(path: str) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(path, "tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.enable_truncation(SOURCE_LIMIT)
    return tokenizer


def _through_generate(model: Any, path: str) -> Generate:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(path)

    def generate(texts: list[str], settings: dict[str, Any]) -> list[Output]:
        rows = generated_ids(model, tokenizer, texts, settings)
        return [(tokenizer.decode(row, skip_special_tokens=True), len(row)) for row in rows]

    return generate


def generated_ids(model: Any, tokenizer: Any, texts: list[str], settings: dict[str, Any]) -> list[list[int]]:
    """Transformers' `generate` over batches of like length, without the start token and the padding."""
    order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    size = _PADDED_ROWS // settings.get("num_beams", model.generation_config.num_beams)
    end = model.generation_config.eos_token_id
    rows = {}
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        chosen = [texts[index] for index in batch]
        feed = tokenizer(chosen, padding=True, truncation=True, max_length=SOURCE_LIMIT, return_tensors="pt")
        for index, row in zip(batch, model.generate(**feed, **settings)[:, 1:].tolist(), strict=True):
            rows[index] = row[: row.index(end) + 1] if end in row else row
    return [rows[index] for index in range(len(texts))]


OPENERS: dict[str, Callable[..., Generate]] = {
    "seq2onnx": open_seq2onnx,
    "ctranslate2": open_ctranslate2,
    "transformers": open_transformers,
    "optimum": open_optimum,
    "optimum-on-ours": open_optimum_on_ours,
    "single-file": open_single_file,
}
