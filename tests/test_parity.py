"""From checkpoint to text, against Transformers: every family on random weights, and three real models."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

import seq2onnx
from tests.support.checkpoints import FAMILIES, load_reference, make_checkpoint
from tests.support.specs import edit_json

SEARCHES = {
    "greedy": {},
    "greedy with rules": {
        "min_new_tokens": 4,
        "repetition_penalty": 1.3,
        "no_repeat_ngram_size": 2,
        "prompt_lookup_num_tokens": 3,
    },
    "beams": {"num_beams": 4, "num_return_sequences": 2},
    "beams with rules": {
        "num_beams": 3,
        "min_length": 5,
        "length_penalty": 2.0,
        "early_stopping": True,
        "no_repeat_ngram_size": 2,
        "renormalize_logits": True,
    },
}
LANGUAGES = {"mbart": "de_DE", "mbart50": "de_DE", "m2m100": "de", "nllb": "deu_Latn", "plbart": "python"}
SENTENCES = [
    "The ferry leaves at noon.",
    "My neighbour repairs old radios in his garage, and he never charges anyone for the work.",
    "Why?",
    "After three days of rain, the river had covered the lower fields and closed the road to the village.",
    "She bought 12 apples for $4.50.",
]


class Pair:
    """A checkpoint in Transformers and its export in our runtime."""

    def __init__(self, checkpoint, folder, tgt_lang=None):
        self.reference = load_reference(checkpoint)
        self.model = seq2onnx.load(folder)
        self.language = {"tgt_lang": tgt_lang} if tgt_lang else {}
        resolved = self.model.runner.settings(self.language).options
        self.start, self.first = resolved.decoder_start_token_id, resolved.forced_bos_token_id

    def sources(self, lengths, seed=0):
        rng, config = random.Random(seed), self.reference.config
        ordinary = range(4, config.vocab_size - 1)
        return [[*rng.choices(ordinary, k=length - 1), config.eos_token_id] for length in lengths]

    def check_generate(self, inputs, sources, **options):
        results = self.model.generate(inputs, **self.language, **options)
        options.pop("prompt_lookup_num_tokens", None)
        for source, result in zip(sources, results, strict=True):
            expected = self.reference.generate(
                torch.tensor([source]),
                decoder_start_token_id=self.start,
                forced_bos_token_id=self.first,
                return_dict_in_generate=True,
                output_scores=True,
                **options,
            )
            rows = [self._until_end(row[1:]) for row in expected.sequences.tolist()]
            assert [hypothesis.token_ids for hypothesis in result.hypotheses] == rows
            if "sequences_scores" in expected:
                scores = [hypothesis.score for hypothesis in result.hypotheses]
                assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-3)
        return results

    def check_score(self, inputs, sources, targets):
        scores = self.model.score(inputs, targets, **self.language)
        for source, score in zip(sources, scores, strict=True):
            labels = torch.tensor([score.token_ids])
            fed = torch.tensor([[self.start, *score.token_ids[:-1]]])
            with torch.no_grad():
                output = self.reference(torch.tensor([source]), decoder_input_ids=fed, use_cache=False)
            expected = output.logits.log_softmax(-1).gather(-1, labels[..., None]).flatten().tolist()
            assert score.token_logprobs == pytest.approx(expected, abs=1e-3)
        return scores

    def _until_end(self, ids):
        end = self.reference.config.eos_token_id
        return ids[: ids.index(end) + 1] if end in ids else ids


def export_pair(folder, family, seed=0, **config):
    checkpoint = make_checkpoint(folder / "checkpoint", family, seed, **config)
    seq2onnx.export(checkpoint, folder / "export", check=False)
    return Pair(checkpoint, folder / "export", LANGUAGES.get(family))


@pytest.fixture(scope="module", params=FAMILIES)
def tiny(request, tmp_path_factory):
    return export_pair(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("search", SEARCHES)
def test_a_padded_batch_gives_the_ids_and_scores_of_each_input_alone(tiny, search):
    sources = tiny.sources([7, 1, 33, 4, 15])
    tiny.check_generate(sources, sources, max_new_tokens=14, **SEARCHES[search])


def test_log_probabilities_agree(tiny):
    sources = tiny.sources([5, 21, 2])
    tiny.check_score(sources, sources, tiny.sources([70, 1, 9], seed=1))


def test_threads_and_large_batches_do_not_change_the_output(tiny):
    sources = tiny.sources([2 + index % 19 for index in range(90)])

    def ids(inputs, beams):
        results = tiny.model.generate(inputs, num_beams=beams, max_new_tokens=10, **tiny.language)
        return [result.token_ids for result in results]

    for beams in (1, 3):
        with ThreadPoolExecutor(3) as pool:
            parts = pool.map(ids, [sources[start : start + 6] for start in range(0, 90, 6)], [beams] * 15)
        assert [row for part in parts for row in part] == ids(sources, beams)


@pytest.mark.parametrize("seed", range(6))
def test_random_t5_shapes_agree(tmp_path, seed):
    rng = random.Random(seed)
    layers = rng.randint(1, 3)
    shape = {
        "d_model": rng.randint(17, 41),
        "d_kv": rng.randint(3, 19),
        "num_heads": rng.randint(1, 5),
        "d_ff": rng.randint(9, 50),
        "num_layers": layers,
        "num_decoder_layers": rng.randint(1, 3),
    }
    pair = export_pair(tmp_path, ["t5", "t5v1_1", "madlad"][seed % 3], seed, **shape)
    # Transformers 4.57 cannot use its cache when the decoder is the deeper half.
    pair.reference.generation_config.use_cache = shape["num_decoder_layers"] <= layers
    sources = pair.sources([rng.randint(1, 30) for _ in range(3)], seed)
    for options in SEARCHES.values():
        pair.check_generate(sources, sources, max_new_tokens=10, **options)
    pair.check_score(sources, sources, pair.sources([3, 20, 8], seed))


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("google-t5/t5-small", "translate English to German: "),
        ("google/flan-t5-small", "translate English to German: "),
        ("facebook/bart-base", ""),
    ],
)
def test_real_models_agree(exported, name, prefix):
    pair, tokenizer = Pair(name, exported(name)), AutoTokenizer.from_pretrained(name)
    texts = [prefix + sentence for sentence in SENTENCES]
    sources = tokenizer(texts).input_ids
    for beams in (1, 4):
        options = {"num_beams": beams, "max_new_tokens": 40}
        results = pair.check_generate(texts, sources, **options)
        expected = tokenizer.batch_decode([result.token_ids for result in results], skip_special_tokens=True)
        assert [result.text for result in results] == expected
        assert "".join(pair.model.stream(texts[0], **options)) == expected[0]
    drafted = pair.model.generate(texts[1], num_beams=1, prompt_lookup_num_tokens=6)
    assert drafted == pair.model.generate(texts[1], num_beams=1)
    scores = pair.check_score(texts, sources, expected)
    assert [score.token_ids for score in scores] == tokenizer(text_target=expected).input_ids


def test_blenderbot_avoids_its_inputs_trigrams_though_no_file_says_so(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "checkpoint", "blenderbot")
    (checkpoint / "generation_config.json").unlink()
    edit_json(checkpoint / "config.json", without=["encoder_no_repeat_ngram_size"])
    pair = Pair(checkpoint, seq2onnx.export(checkpoint, tmp_path / "export", check=False))
    assert pair.model.runner.settings({}).options.encoder_no_repeat_ngram_size == 3
    assert pair.reference.generation_config.encoder_no_repeat_ngram_size == 3
    sources = pair.sources([9, 30])
    pair.check_generate(sources, sources, max_new_tokens=10)
