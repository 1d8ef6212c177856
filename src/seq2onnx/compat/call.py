"""Runs one call to a Transformers-style `generate` or pipeline, with its processors and streamer."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from seq2onnx.compat.lockstep import Lockstep, Processor
from seq2onnx.compat.outputs import ScoreHistory, padding_id
from seq2onnx.compat.settings import as_options
from seq2onnx.compat.tensors import Array, Convert, converter_for, has_torch, sample_seeds, to_numpy
from seq2onnx.errors import InputError, OptionError, notify, respell
from seq2onnx.formats.json_files import Json
from seq2onnx.options import GenerationOptions
from seq2onnx.options.defaults import OUTPUT_SETTINGS
from seq2onnx.options.generation import LENGTH_LIMITS
from seq2onnx.runtime import notices
from seq2onnx.runtime.decoding.callbacks import Callbacks
from seq2onnx.runtime.decoding.settings import DecodingSettings
from seq2onnx.runtime.groups import RequestGroup
from seq2onnx.runtime.inputs import all_usable
from seq2onnx.runtime.runner import Runner


class Call:
    """One call to `generate` or to a pipeline, with its resolved options and its callbacks.

    `standing` holds the settings that apply to every call, and `arguments` override them. The caller has
    already put any `generation_config` among the arguments into `standing`.
    """

    def __init__(self, runner: Runner, standing: Json, arguments: Json, convert: Convert) -> None:
        self._runner, self._convert = runner, convert
        self._given = given = dict(arguments)
        self._processors = _callables(given.pop("logits_processor", None), "logits_processor")
        self._criteria = _callables(given.pop("stopping_criteria", None), "stopping_criteria")
        self._allowed_tokens = given.pop("prefix_allowed_tokens_fn", None)
        self._streamer = given.pop("streamer", None)
        config = given.pop("generation_config", None)
        self.options = as_options(standing, given)
        self.wants = {name for name in OUTPUT_SETTINGS if (standing | given).get(name)}
        self.pad_id = (standing | given).get("pad_token_id")
        self.fill = padding_id(self.options, self.pad_id)
        self.histories: list[ScoreHistory] = []
        self._has_own_length = config is not None or any(name in given for name in LENGTH_LIMITS[0])
        hooks = *self._processors, *self._criteria, self._allowed_tokens, self._streamer
        self.has_callbacks = any(hook is not None for hook in hooks)
        if self.has_callbacks and self.options.split_sentences:
            raise OptionError("split_sentences cannot be used with callbacks here. Call Model.generate.")

    def decode(
        self, items: Sequence[object], prompts: Sequence[list[int]] = (), *, records: bool = False
    ) -> list[RequestGroup]:
        """Generate for a batch of inputs, and return each input's finished decoding requests.

        `prompts` are the first tokens of their decoders. `records` fills `histories`, with one for each
        input, or for each of its samples.
        """
        runner, options = self._runner, self.options
        rows = len(items) * max(options.num_beams, options.num_return_sequences)
        if self._streamer is not None and rows > 1:
            raise OptionError("streamer takes one input, with num_beams and num_return_sequences of 1.")
        if options.num_beam_groups > 1 and (records or (self._processors and len(items) > 1)):
            raise OptionError(
                "num_beam_groups cannot be used with return_dict_in_generate, or with a logits_processor on "
                "several inputs. Call Model.generate, whose results have scores."
            )
        is_unseeded = options.do_sample and options.seed is None
        draws_seeds = is_unseeded and has_torch() and not options.split_sentences
        if self.has_callbacks or records or draws_seeds or any(prompt != prompts[0] for prompt in prompts):
            groups = self._decode_rows(items, prompts, records)
        else:
            settings = self._prepare(options, None, prompts[0] if prompts else ())
            groups = all_usable(runner.groups(items, settings), len(items) == 1)
            runner.decode(groups)
        all_usable((group.error for group in groups), len(items) == 1)
        notices.warn([group.notices + runner.output_notices(group) for group in groups])
        self._warn_if_cut(groups)
        return groups

    def _decode_rows(
        self, items: Sequence[object], prompts: Sequence[list[int]], records: bool
    ) -> list[RequestGroup]:
        """Generate with a separate seed, prompt and callbacks for each input, or for each of its samples."""
        runner, options = self._runner, self.options
        samples = options.num_return_sequences if options.num_beams == 1 else 1
        rows = len(items) * samples
        row_options = replace(options, num_return_sequences=options.num_return_sequences // samples)
        seeds = sample_seeds(rows, options.seed) if options.do_sample else []
        lockstep = Lockstep(self._process, rows, self.pad_id or 0) if self._processors and rows > 1 else None
        self.histories = [ScoreHistory(options, self.wants) for _ in range(rows if records else 0)]
        lock = threading.Lock()

        def group_of(row: int) -> RequestGroup | InputError:
            process: Processor = partial(lockstep.process, row) if lockstep else self._process
            callbacks = Callbacks(
                logits_processor=(process,) if self._processors else (),
                prefix_allowed_tokens_fn=self._allowed_tokens and partial(self._allowed, row),
                stopping_criteria=(partial(self._stops, row, rows),) if self._criteria else (),
                on_scores=self.histories[row].record if records else None,
                lock=threading.Lock() if lockstep else lock,  # in lockstep, a paused row holds its lock
            )
            chosen = replace(row_options, seed=seeds[row]) if seeds else row_options
            prompt = prompts[row // samples] if prompts else ()
            return next(runner.groups([items[row // samples]], self._prepare(chosen, callbacks, prompt)))

        found = list(map(group_of, range(rows)))
        firsts = all_usable(found[::samples], len(items) == 1)
        groups = all_usable(found, False)
        if lockstep:
            lockstep.run([partial(runner.decode, [group]) for group in groups])
        elif self._streamer is not None:
            self._stream(groups[0])
        else:
            runner.decode(groups)
        for index, first in enumerate(firsts):
            own = groups[index * samples : (index + 1) * samples]
            first.requests, first.options = [request for group in own for request in group.requests], options
        return firsts

    def _prepare(
        self, options: GenerationOptions, callbacks: Callbacks | None, prompt: Sequence[int]
    ) -> DecodingSettings:
        try:
            return self._runner.prepare(options, self._given, callbacks, prompt)
        except OptionError as error:
            names = {"target_prefix": "decoder_input_ids"} if prompt else {}
            raise OptionError(respell(error, names)) from None

    def _process(self, input_ids: Array, scores: Array) -> Array:
        """Apply the caller's logits processors in turn."""
        for processor in self._processors:
            convert = converter_for(processor, self._convert)
            processed = to_numpy(processor(convert(input_ids), convert(scores)))
            if processed.shape != scores.shape:
                raise OptionError(
                    f"The logits_processor {processor!r} returned the shape {processed.shape}. "
                    f"It must return scores of the shape that it was given, {scores.shape}."
                )
            scores = processed.astype(np.float32, copy=False)
        return scores

    def _allowed(self, index: int, _: int, ids: Array) -> Any:
        allowed = self._allowed_tokens(index, self._convert(ids))
        return allowed.tolist() if hasattr(allowed, "tolist") else allowed

    def _stops(self, index: int, inputs: int, input_ids: Array, _: None) -> bool:
        """Ask the caller's stopping criteria whether one sequence has ended.

        A criterion may treat each input of a batch differently, so the sequence is put in every row.
        """
        rows = np.repeat(input_ids, inputs, axis=0)
        for criterion in self._criteria:
            verdicts = to_numpy(criterion(converter_for(criterion, self._convert)(rows), None)).ravel()
            if len(verdicts) not in (1, inputs):
                raise OptionError(
                    f"The stopping_criteria {criterion!r} returned {len(verdicts)} values for {inputs} "
                    "sequences. It must return one for each."
                )
            if verdicts[index % len(verdicts)]:
                return True
        return False

    def _stream(self, group: RequestGroup) -> None:
        """Decode one input, and give its tokens to the caller's streamer as they come."""
        for request in group.requests:
            sent = request.settings.prompt
            self._streamer.put(self._convert(np.array([sent])))
            for _ in chain(self._runner.steps([group]), [None]):
                for token in request.settled()[len(sent) - 1 :]:
                    self._streamer.put(self._convert(np.array([token])))
                    sent = [*sent, token]
        self._streamer.end()

    def _warn_if_cut(self, groups: Sequence[RequestGroup]) -> None:
        """Warn of outputs that reached the length limit, unless the caller set that limit."""
        outputs = [request.outputs[0] for group in groups for request in group.requests if request.outputs]
        cut = sum(output.finish_reason == "length" for output in outputs)
        if cut and not self._has_own_length:
            notify(f"{notices.cut_outputs(cut, len(outputs))} Raise max_new_tokens to get the rest.")


def _callables(value: Any, name: str) -> list[Any]:
    if value is None:
        return []
    found = list(value) if isinstance(value, list | tuple) else [value]
    if not all(map(callable, found)):
        raise OptionError(f"{name} must be a list of callables that take input_ids and scores.")
    return found
