"""Chooses the attention heads that align words, with no labelled data, and keeps the choice in the cache.

The model translates some built-in sentences. A name, number or mark that occurs once in a sentence and once
in its translation must be linked to itself, so the heads that give it most of their weight are chosen.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from seq2onnx.options import GenerationOptions
from seq2onnx.runtime.alignment.words import Cursor, Speller, spelled_alike, word_weights
from seq2onnx.runtime.decoding.attention import Heads, given_attention
from seq2onnx.runtime.decoding.pool import Pool
from seq2onnx.runtime.decoding.request import Request
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.inputs import InputTokenizer, all_usable
from seq2onnx.runtime.protocol import Engine, Floats
from seq2onnx.sources.cache import cache_folder
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.languages import START_OPTIONS

# A model gets those that its vocabulary can spell. The later ones are for models that know little English.
SENTENCES = (
    "In 1998, Maria Keller moved from Berlin to Toronto with her 3 children.",
    "The meeting with Peter and Anna starts at 14 o'clock in room 207.",
    "Prices in Madrid rose by 12 percent, while they fell by 5 percent in Oslo.",
    "Did Thomas really pay 450 euros for the old Toyota?",
    "The report (see page 36) was sent to Microsoft on 17 March.",
    "After 25 years at Siemens, David Martin opened a small hotel near Dublin.",
    "Only 8 of the 60 students from Chicago have read the letter that Laura wrote.",
    "There is one problem: the train to Paris does not stop in Lyon before 2031!",
    "Amazon said that it had sold 900 new machines to Airbus since 2016.",
    "If Daniel calls, please tell him that flight 714 to Boston has been cancelled.",
    "We bought 40 red chairs and 11 round tables for the NATO office in Riga.",
    "The award was given to Sandra by the mayor of Helsinki, who is 72 years old.",
    "Am 9. Mai hat Robert in Hamburg 250 Bücher an Julia verkauft.",
    "En 2004, Sophie a quitté Bordeaux pour travailler 18 mois chez Nokia.",
    "El hotel de Carlos tiene 85 habitaciones y abrió en Lima en 1976.",
    "В 2012 году компания Sony открыла 47 магазинов, а Intel закрыла 6.",
    "في عام 2019 باعت شركة Apple نحو 320 جهازا في 15 مدينة.",
    "2008年，Google在23个城市招聘了560名员工。",
    "Hondaは1987年に34の工場で720台の車を作りました。",
    "Samsung은 2015년에 28개 도시에서 640명을 고용했습니다.",
    "2011 में Tata ने 19 शहरों में 380 बसें बेचीं।",
)
# With the prefix, these say what a model is asked to do.
TASK_OPTIONS = (*START_OPTIONS, "eos_token_id", "src_lang", "tgt_lang", "chat_template")
_CHOSEN = 6
_LEAST_SHARE = 0.5  # of the chosen heads' weight that must land on the right word
_LEAST_KNOWN_LINKS = 12


class Choice(NamedTuple):
    """The heads that align best, and whether they do align."""

    heads: Heads
    aligns: bool


def choose_heads(engine: Engine, tokenizer: Tokenizer, **task: Any) -> Choice:
    """Choose a model's heads for a `prefix` and the `TASK_OPTIONS`, or read that choice from the cache."""
    trial = _Trial(engine, tokenizer, GenerationOptions(**task, truncation=True))
    path = cache_folder() / "alignment-heads" / f"{trial.key()}.json"
    with suppress(OSError, ValueError, LookupError, TypeError):  # it is absent or damaged
        best, aligns = json.loads(path.read_bytes())
        return Choice(trial.candidates.select(best), aligns)
    shares = trial.run()
    best = np.argsort(-shares.sum(1), kind="stable")[:_CHOSEN].tolist()
    aligns = bool(shares.shape[1] >= _LEAST_KNOWN_LINKS and shares[best].mean() >= _LEAST_SHARE)
    with suppress(OSError):  # without a cache, each process chooses again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([best, aligns]), encoding="utf-8")
    return Choice(trial.candidates.select(best), aligns)


class _Trial:
    """Tries every head of a model on the built-in sentences, both as it writes a token and as it reads it."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, options: GenerationOptions) -> None:
        self._engine, self._tokenizer = engine, tokenizer
        self._inputs = InputTokenizer(tokenizer, engine.limits, options)
        self._texts = [text for text in SENTENCES if not tokenizer.unknown_characters(text)] or SENTENCES
        self._sources = all_usable(self._inputs.tokenize(self._texts), single=True)
        longest = 2 * max(map(len, self._sources))
        self._settings = DecodingSettings(replace(options, max_new_tokens=longest), engine.limits)
        count = engine.limits.attention_heads
        self.candidates = Heads((*range(count),) * 2, (0,) * count + (1,) * count)

    def key(self) -> str:
        """Identify the task, and the model by its attention, so that its name and folder do not matter."""
        task = self._sources, self._settings.options.forced_bos_token_id
        attention = self._attention(self._sources[0], self._settings.prompt)
        return hashlib.sha256(repr(task).encode() + attention.tobytes()).hexdigest()

    def run(self) -> Floats:
        """Return the share of its weight that each candidate gives to each known link."""
        requests = [Request(source, self._settings) for source in self._sources]
        for _ in Pool(self._engine, 1, lambda scheduler, left: None).run(requests):
            pass
        outputs = [request.settled() for request in requests]
        return np.hstack(list(map(self._shares, self._texts, self._sources, outputs)))

    def _shares(self, text: str, source: list[int], output: list[int]) -> Floats:
        tokenizer, translation = self._tokenizer, self._tokenizer.decode(output)
        read = Speller(tokenizer, target=False).match_input(
            Cursor(text).words(text), self._inputs, text, source
        )
        written = Speller(tokenizer, target=True).match(Cursor(translation).words(translation), output)
        alike = spelled_alike(read, written)
        is_known = alike & (alike.sum(0) == 1) & (alike.sum(1, keepdims=True) == 1)
        # A word in lower case is more often a false friend, or a sign that the model only copied.
        is_known[:, [word.text.islower() for word in read]] = False
        return word_weights(read, written, self._attention(source, output).swapaxes(0, 1))[:, is_known]

    def _attention(self, source: list[int], target: list[int]) -> Floats:
        return given_attention(self._engine, self.candidates, source, self._settings.prompt[0], target)
