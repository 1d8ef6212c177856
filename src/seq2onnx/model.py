"""Defines `Model`, a loaded model that takes text and gives text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, overload

from seq2onnx.errors import InputError, OptionError, notify
from seq2onnx.options import GenerationOptions
from seq2onnx.results import Result, TargetScore
from seq2onnx.runtime.decoding.callbacks import Callbacks
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.groups import RequestGroup
from seq2onnx.runtime.inputs import Input, all_usable, as_batch, is_missing
from seq2onnx.runtime.notices import cut_outputs, warn
from seq2onnx.runtime.pairs import SCORE_OPTIONS, score_pairs, tokenize_pairs
from seq2onnx.runtime.protocol import Engine
from seq2onnx.runtime.runner import Runner, TextStream
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.public import ModelTokenizer

_CALLBACKS = ("logits_processor", "prefix_allowed_tokens_fn")
_RAISE_THE_LIMIT = "Raise max_new_tokens to get the rest."


class Model:
    """A model that `seq2onnx.load` has opened. Several threads may call it at once.

    Keyword options are the fields of `GenerationOptions`, and override the checkpoint's `defaults`.
    `generate` and `stream` also take the functions `logits_processor` and `prefix_allowed_tokens_fn`.
    """

    def __init__(self, engine: Engine, tokenizer: Tokenizer, defaults: GenerationOptions) -> None:
        # File jobs, the server, the command line and `compat` work through it. It may change in any release.
        self.runner = Runner(engine, tokenizer, defaults)
        self.reload: Callable[[], Model] | None = None  # internal: set by `load`

    def __reduce__(self) -> tuple[Callable[[], Model], tuple[()]]:
        """Pickle the model as the arguments that load it again, without its weights."""
        if self.reload is None:
            raise TypeError("Only a model from seq2onnx.load can be pickled.")
        return self.reload, ()

    @property
    def engine(self) -> str:
        """The name of the engine that runs the model: "native" or "onnxruntime"."""
        return self.runner.engine.name

    @property
    def defaults(self) -> GenerationOptions:
        """The checkpoint's own generation settings."""
        return self.runner.defaults

    @property
    def tokenizer(self) -> ModelTokenizer:
        """The tokenizer, which turns text into the model's token ids and back."""
        return ModelTokenizer(self.runner.tokenizer)

    # A string is also a sequence of strings, so the single input comes first.
    @overload
    def generate(self, inputs: Input, *, progress: bool = ..., **options: Any) -> Result: ...

    @overload
    def generate(
        self, inputs: Sequence[Input | None], *, progress: bool = ..., **options: Any
    ) -> list[Result]: ...

    def generate(
        self, inputs: Input | Sequence[Input | None], *, progress: bool = False, **options: Any
    ) -> Result | list[Result]:
        """Generate a result for a string or a list of token ids, or a list of results for a list of either.

        None or NaN in a list gives an empty result. `progress` shows a bar.
        """
        settings = self._settings(options)
        items, single = as_batch(inputs)
        items = ["" if is_missing(item) else item for item in items]
        groups = all_usable(self.runner.groups(items, settings), single)
        results = _run_with_bar(self.runner, groups) if progress else self.runner.run(groups)
        self._warn_if_cut(results, settings, options)
        return results[0] if single else results

    def stream(self, text: Input, **options: Any) -> Iterator[str]:
        """Yield the output's text in pieces, as it is generated.

        The pieces join to the text of `generate`. With beams, a piece comes once every beam agrees on it.
        """
        settings = self._settings(options)
        if settings.options.num_return_sequences > 1:
            raise OptionError("stream gives one output. Set num_return_sequences to 1, or call generate.")
        items, single = as_batch(text)
        if not single:
            raise InputError("stream takes one string or one list of token ids. For several, call generate.")
        group = self.runner.group(items[0], settings)
        warn([group.notices])
        return self._pieces(group)

    def score(
        self, sources: Input | Sequence[Input], targets: Input | Sequence[Input], **options: Any
    ) -> list[TargetScore]:
        """Compute the log-probability of each target's tokens, end token included, given its source.

        A lone source or target is paired with each of the others. Equal sources are encoded once.
        """
        chosen = self.defaults.merge(options)
        if unused := sorted(options.keys() - set(SCORE_OPTIONS)):
            raise OptionError(f"score does not use {', '.join(unused)}. It takes {', '.join(SCORE_OPTIONS)}.")
        (source_items, one_source), (target_items, one_target) = as_batch(sources), as_batch(targets)
        counts, single = (len(source_items), len(target_items)), one_source and one_target
        if counts[0] != counts[1] and 1 not in counts:
            raise InputError(
                f"There are {counts[0]} sources and {counts[1]} targets. Pass pairs, or only one of either."
            )
        pairs = tokenize_pairs(self.runner, source_items, target_items, chosen, options, single=single)
        warn([pair.notices for pair in pairs])
        return score_pairs(self.runner, pairs)

    def _settings(self, options: dict[str, Any]) -> DecodingSettings:
        callbacks = {name: options.pop(name) for name in _CALLBACKS if name in options}
        return self.runner.settings(options, Callbacks(**callbacks) if callbacks else None)

    def _pieces(self, group: RequestGroup) -> Iterator[str]:
        stream = TextStream(self.runner, group)
        for _ in chain(self.runner.steps([group]), [None]):  # once more, when other workers are done too
            if piece := stream.read():
                yield piece
        warn([self.runner.output_notices(group)])
        # A stream has no finish_reason to say so.
        if any(output.finish_reason == "length" for r in group.requests for output in r.outputs or ()):
            notify(f"{cut_outputs(1, 1)} {_RAISE_THE_LIMIT}")

    def _warn_if_cut(
        self, results: list[Result], settings: DecodingSettings, given: Mapping[str, Any]
    ) -> None:
        """Warn of outputs that were cut at a length limit which the caller did not set."""
        cut = sum(result.finish_reason == "length" for result in results)
        if cut and settings.max_length < settings.options.length_limits(len(settings.prompt))[1]:
            notify(
                f"{cut_outputs(cut, len(results))} That is the most this model can write: split the input."
            )
        elif cut and all(given.get(name) is None for name in ("max_new_tokens", "max_length", "max_time")):
            notify(f"{cut_outputs(cut, len(results))} {_RAISE_THE_LIMIT}")


def _run_with_bar(runner: Runner, groups: list[RequestGroup]) -> list[Result]:
    from tqdm.auto import tqdm  # a widget in a notebook, and text elsewhere

    with tqdm(total=sum(len(group.requests) for group in groups), unit=" inputs") as bar:
        return runner.run(groups, lambda done, total: bar.update())
