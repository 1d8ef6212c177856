"""How closely fp32 follows Transformers on real text. Exits with 1 when it falls short."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any

import seq2onnx
from benchmarks import conversions
from benchmarks.engines import SOURCE_LIMIT, generated_ids
from benchmarks.report import markdown
from benchmarks.workloads import GREEDY, articles, prompts

_COLUMNS = ("Model", "Decoding", "Inputs", "Same token ids", "Largest log-probability gap")
_LEAST_SHARE = 0.995
_LARGEST_GAP = 1e-3
_SUMMARIZER = "bart-large-cnn"


def from_transformers(work: Path, model: str, texts: list[str], settings: dict[str, Any]) -> dict[str, Any]:
    """Transformers' ids and their log-probabilities, kept because they are slow to make."""
    import transformers

    key = hashlib.sha256(repr((model, texts, settings, transformers.__version__)).encode()).hexdigest()[:16]
    kept = work / "transformers-outputs" / f"{key}.json"
    if not kept.exists():
        source = conversions.checkpoint(work, model)
        network = transformers.AutoModelForSeq2SeqLM.from_pretrained(source).eval().requires_grad_(False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        ids = generated_ids(network, tokenizer, texts, settings)
        logprobs = [_logprobs(network, tokenizer, text, row) for text, row in zip(texts, ids, strict=True)]
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps({"ids": ids, "logprobs": logprobs}))
    return json.loads(kept.read_text())


def _logprobs(network: Any, tokenizer: Any, text: str, ids: list[int]) -> list[float]:
    import torch

    feed = tokenizer(text, truncation=True, max_length=SOURCE_LIMIT, return_tensors="pt")
    logits = network(**feed, labels=torch.tensor([ids])).logits[0]
    return logits.double().log_softmax(-1)[range(len(ids)), ids].tolist()


def compare(work: Path, model: str, texts: list[str], settings: dict[str, Any]) -> tuple[int, float]:
    """How many outputs have the same ids, and the largest gap over the tokens of Transformers' outputs."""
    expected = from_transformers(work, model, texts, settings)
    ours = seq2onnx.load(conversions.ours(work, model, "fp32"))
    results = ours.generate(texts, truncation=True, **settings)
    same = sum(result.token_ids == ids for result, ids in zip(results, expected["ids"], strict=True))
    scores = ours.score(texts, expected["ids"], truncation=True)
    pairs = zip(scores, expected["logprobs"], strict=True)
    return same, max(
        abs(a - b) for score, row in pairs for a, b in zip(score.token_logprobs, row, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English sentences, one per line")
    parser.add_argument("--documents", type=Path, help=f"the article of each sentence, for {_SUMMARIZER}")
    parser.add_argument("--models", nargs="+", default=["t5-small", "flan-t5-small", _SUMMARIZER])
    parser.add_argument("--sentences", type=int, default=200)
    parser.add_argument("--articles", type=int, default=10)
    conversions.add_work_argument(parser)
    arguments = parser.parse_args()
    if _SUMMARIZER in arguments.models and arguments.documents is None:
        parser.error(f"{_SUMMARIZER} needs --documents")

    rows, passed = [], True
    for model in arguments.models:
        if model == _SUMMARIZER:
            texts = articles(arguments.source, arguments.documents, arguments.articles)
            decodings = {"its own settings": {}}
        else:
            texts = prompts(arguments.source, arguments.sentences)
            decodings = {"greedy": GREEDY, "4 beams": GREEDY | {"num_beams": 4}}
        for name, settings in decodings.items():
            same, gap = compare(arguments.work, model, texts, settings)
            conversions.log(f"{model}, {name}: {same} of {len(texts)}, gap {gap:.1e}")
            rows.append([model, name, len(texts), f"{same} ({same / len(texts):.1%})", f"{gap:.1e}"])
            passed &= same >= _LEAST_SHARE * len(texts) and gap <= _LARGEST_GAP
    print(markdown(_COLUMNS, rows))
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
