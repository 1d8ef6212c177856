"""Defines `Model`, a loaded model that takes text and gives text."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from itertools import chain
from typing import Any, overload

from seq2onnx.errors import InputError, OptionError, notify
from seq2onnx.options import GenerationOptions
from seq2onnx.options.generation import SCORE_OPTIONS
from seq2onnx.results import Link, Result, TargetScore
from seq2onnx.runtime import calls
from seq2onnx.runtime.classification import Probabilities, classifier_for
from seq2onnx.runtime.decoding.callbacks import Callbacks
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.groups import RequestGroup
from seq2onnx.runtime.inputs import Input, all_usable, as_batch, as_iterator, at_index, is_missing
from seq2onnx.runtime.notices import Notices, cut_outputs, warn
from seq2onnx.runtime.pairs import Pair, align_pairs, score_pairs, tokenize_pairs
from seq2onnx.runtime.protocol import Engine
from seq2onnx.runtime.runner import Runner, TextStream
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.public import ModelTokenizer

_CALLBACKS = ("logits_processor", "prefix_allowed_tokens_fn")
_RAISE_THE_LIMIT = "Raise max_new_tokens to get the rest."


class Model:
    """A model that `seq2onnx.load` has opened. Calls from several threads or tasks share its batches.

    Keyword options are the fields of `GenerationOptions`, and override the checkpoint's `defaults`.
    The calls that generate also take the functions `logits_processor` and `prefix_allowed_tokens_fn`.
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
        groups, finish = self._begin(inputs, options)
        if progress:
            _decode_with_bar(self.runner, groups)
        else:
            self.runner.decode(groups)
        return finish()

    @overload
    async def agenerate(self, inputs: Input, **options: Any) -> Result: ...

    @overload
    async def agenerate(self, inputs: Sequence[Input | None], **options: Any) -> list[Result]: ...

    async def agenerate(
        self, inputs: Input | Sequence[Input | None], **options: Any
    ) -> Result | list[Result]:
        """Generate as `generate` does, without blocking the event loop. Cancelling it stops the work."""
        groups, finish = await calls.in_thread(self._begin, inputs, options)
        await calls.decode_async(self.runner.batcher, groups)
        return await calls.in_thread(finish)

    def generate_iter(self, inputs: Iterable[Input | None], **options: Any) -> Generator[Result, None, None]:
        """Yield a result for each input, in order, reading only a bounded way ahead of the results.

        A bad input raises its error, with its index, after the results before it.
        """
        settings = self._settings(options)
        batches = self.runner.batches(calls.read_ahead(as_iterator(inputs)), settings)
        return self._results_in_order(batches, settings, options)

    def stream(self, text: Input, **options: Any) -> Iterator[str]:
        """Yield the output's text in pieces, as it is generated.

        The pieces join to the text of `generate`. With beams, a piece comes once every beam agrees on it.
        """
        return self._pieces(*self._begin_stream(text, options))

    async def astream(self, text: Input, **options: Any) -> AsyncGenerator[str, None]:
        """Yield the pieces that `stream` does, without blocking the event loop. Closing it stops the work."""
        group, stream = await calls.in_thread(self._begin_stream, text, options)
        async with aclosing(calls.follow_async(self.runner.batcher, [group], stream.read)) as pieces:
            async for piece in pieces:
                yield piece
        if rest := await calls.in_thread(stream.read):
            yield rest
        await calls.in_thread(self._warn_after_stream, group)

    def score(
        self, sources: Input | Sequence[Input], targets: Input | Sequence[Input], **options: Any
    ) -> list[TargetScore]:
        """Compute the log-probability of each target's tokens, end token included, given its source.

        A lone source or target is paired with each of the others. Equal sources are encoded once.
        """
        pairs = self._pairs("score", sources, targets, options)
        warn([pair.notices for pair in pairs])
        return score_pairs(self.runner, pairs)

    def align(
        self, sources: str | Sequence[str], targets: str | Sequence[str], **options: Any
    ) -> list[list[Link]]:
        """Link the words of each target to those of its source, as `generate` does with `alignments`.

        It takes the options of `score`, and pairs its texts in the same way.
        """
        pairs = self._pairs("align", sources, targets, options)
        links = align_pairs(self.runner, pairs, self.runner.settings(options).options)
        warn([pair.notices for pair in pairs])
        return links

    def _pairs(self, method: str, sources: object, targets: object, options: dict[str, Any]) -> list[Pair]:
        chosen = self.defaults.merge(options)
        if unused := sorted(options.keys() - set(SCORE_OPTIONS)):
            raise OptionError(
                f"{method} does not use {', '.join(unused)}. It takes {', '.join(SCORE_OPTIONS)}."
            )
        (source_items, one_source), (target_items, one_target) = as_batch(sources), as_batch(targets)
        counts, single = (len(source_items), len(target_items)), one_source and one_target
        if counts[0] != counts[1] and 1 not in counts:
            raise InputError(
                f"There are {counts[0]} sources and {counts[1]} targets. Pass pairs, or only one of either."
            )
        return tokenize_pairs(self.runner, source_items, target_items, chosen, options, single=single)

    @overload
    def classify(self, texts: Input, labels: Iterable[str] | None = ..., **options: Any) -> Probabilities: ...

    @overload
    def classify(
        self, texts: Sequence[Input | None], labels: Iterable[str] | None = ..., **options: Any
    ) -> list[Probabilities]: ...

    def classify(
        self, texts: Input | Sequence[Input | None], labels: Iterable[str] | None = None, **options: Any
    ) -> Probabilities | list[Probabilities]:
        """Return a `{label: probability}`, likeliest first, for a text or for each of a list of them.

        A generative model scores `labels` as outputs. An NLI head judges a hypothesis about each, and also
        takes `hypothesis_template` and `multi_label`. Any other head has its own. The options are `score`'s.
        """
        classifier, (items, single) = classifier_for(self.runner, labels, **options), as_batch(texts)
        tokenized = all_usable(classifier.tokenize(items), single)
        warn([text.notices for text in tokenized])
        results = classifier.run(tokenized)
        return results[0] if single else results

    def _settings(self, options: dict[str, Any]) -> DecodingSettings:
        callbacks = {name: options.pop(name) for name in _CALLBACKS if name in options}
        return self.runner.settings(options, Callbacks(**callbacks) if callbacks else None)

    def _begin(
        self, inputs: object, options: dict[str, Any]
    ) -> tuple[list[RequestGroup], Callable[[], Result | list[Result]]]:
        """Tokenize a call's inputs. Also return a function that gives its results once they are decoded."""
        settings = self._settings(options)
        items, single = as_batch(inputs)
        items = ["" if is_missing(item) else item for item in items]
        groups = all_usable(self.runner.groups(items, settings), single)
        warn([group.notices for group in groups])

        def finish() -> Result | list[Result]:
            results = self.runner.results(groups, single)
            self._warn_if_cut(results, settings, options)
            return results[0] if single else results

        return groups, finish

    def _results_in_order(
        self, batches: Iterator[list[RequestGroup]], settings: DecodingSettings, given: Mapping[str, Any]
    ) -> Generator[Result, None, None]:
        runner, has_cut = self.runner, False
        with Notices() as notices, closing(calls.decode_in_order(runner.batcher, batches)) as ended:
            for index, task in enumerate(chain.from_iterable(ended)):
                if error := task.error or task.group.error:
                    raise at_index(index, error) if isinstance(error, InputError) else error
                result = runner.result(task.group)
                notices.add([task.group.notices + runner.output_notices(task.group)])
                notices.warn(finished=False)
                if result.finish_reason == "length" and not has_cut:
                    has_cut = True
                    self._warn_if_cut([result], settings, given)
                yield result

    def _begin_stream(self, text: object, options: dict[str, Any]) -> tuple[RequestGroup, TextStream]:
        settings = self._settings(options)
        if settings.options.num_return_sequences > 1:
            raise OptionError("stream gives one output. Set num_return_sequences to 1, or call generate.")
        if options.get("alignments"):
            raise OptionError("stream gives only text. For alignments, call generate.")
        items, single = as_batch(text)
        if not single:
            raise InputError("stream takes one string or one list of token ids. For several, call generate.")
        group = self.runner.group(items[0], settings)
        warn([group.notices])
        return group, TextStream(self.runner, group)

    def _pieces(self, group: RequestGroup, stream: TextStream) -> Iterator[str]:
        yield from self.runner.pieces([group], stream.read)
        if rest := stream.read():
            yield rest
        self._warn_after_stream(group)

    def _warn_after_stream(self, group: RequestGroup) -> None:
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


def _decode_with_bar(runner: Runner, groups: list[RequestGroup]) -> None:
    from tqdm.auto import tqdm  # a widget in a notebook, and text elsewhere

    with tqdm(total=sum(len(group.requests) for group in groups), unit=" inputs") as bar:
        runner.decode(groups, lambda done, total: bar.update())
