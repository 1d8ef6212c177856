"""Provides `pipe.tokenizer`, and passes a caller's changes to it on to the model."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn

from seq2onnx.compat.opening import with_tokenizer
from seq2onnx.errors import OptionError
from seq2onnx.formats.json_files import Json
from seq2onnx.model import Model
from seq2onnx.tokenizer import Tokenizer
from seq2onnx.tokenizer.public import ModelTokenizer

_OUR_ARGUMENTS = ("target", "src_lang", "tgt_lang")  # of `encode`
_TRUNCATION = {"longest_first": True, "only_first": True, "do_not_truncate": False}
_PROBE = "The Ferry leaves at 12, doesn't it? Übermorgen."
_NEEDS_TRANSFORMERS = "For all of a tokenizer's methods and settings, run `pip install transformers`."


class PipelineTokenizer:
    """Keeps a pipeline's internal tokenizer in step with `pipe.tokenizer`, which a caller may change.

    Each call reads the few settings that callers change often. After any other change that alters its ids,
    the tokenizer is saved and read again.
    """

    def __init__(self, model: Model, given: Any) -> None:
        """Track `given`, the Transformers tokenizer that `model` uses. With None, one is made on demand."""
        self._original = self._model = model
        self.held = given
        self._behaviour = None if given is None else _behaviour(given)

    def get(self) -> Any:
        """Return `pipe.tokenizer`, made on first use. It is Transformers' own where that is installed."""
        if self.held is None:
            if (theirs := _transformers_tokenizer(self._model)) is None:
                self.held = BasicTokenizer(self._model)
            else:
                self.held, self._behaviour = theirs, _behaviour(theirs)
        return self.held

    def current(self) -> Tokenizer:
        """Return the model's internal tokenizer, with the caller's changes to `pipe.tokenizer` applied."""
        if self.held is None:
            return self._model.runner.tokenizer
        if not isinstance(self.held, BasicTokenizer) and (found := _behaviour(self.held)) != self._behaviour:
            self._catch_up(*found)
            self._behaviour = found
        return _with_settings_of(self._model, self.held)

    def _catch_up(self, added_tokens: str, probe_ids: list[int]) -> None:
        def agrees(model: Model) -> bool:
            ours = _with_settings_of(model, self.held)
            with_tag, without_tag = ours.encode([_PROBE])[0], ours.encode_samples([_PROBE])[0]
            return probe_ids in (with_tag, without_tag)

        if self._behaviour and added_tokens == self._behaviour[0] and agrees(self._model):
            return
        model = with_tokenizer(self._original, self.held)
        if not agrees(model):
            raise OptionError(
                "The pipeline's tokenizer has a change that its save_pretrained does not keep, so it cannot "
                "be followed. Call the tokenizer yourself, and pass its ids to the model's generate."
            )
        self._model = model


class HoldsTokenizer:
    """Gives a pipeline its `tokenizer` attribute."""

    _tokenizer: PipelineTokenizer

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer, as Transformers' own class where that is installed."""
        return self._tokenizer.get()

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self._tokenizer.held = tokenizer


def as_truncation(value: Any) -> Any:
    """Turn the name of one of Transformers' truncation strategies into True or False."""
    name = getattr(value, "value", value)
    return _TRUNCATION.get(name, name) if isinstance(name, str) else name


class BasicTokenizer:
    """Offers the commonest methods and settings of a tokenizer, where Transformers is not installed."""

    def __init__(self, model: Model) -> None:
        vars(self).update(model.runner.tokenizer.settings(), _model=model)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"This tokenizer has no {name}. {_NEEDS_TRANSFORMERS}")

    def __setattr__(self, name: str, value: object) -> None:
        if name not in vars(self):
            raise AttributeError(f"This tokenizer cannot set {name}. {_NEEDS_TRANSFORMERS}")
        super().__setattr__(name, value)

    def __call__(self, text: str | Iterable[str], *, add_special_tokens: bool = True, **others: Any) -> Json:
        """Return the `input_ids` and `attention_mask` of a text or of several, as lists."""
        if others:
            raise OptionError(f"This tokenizer does not take {', '.join(others)}. {_NEEDS_TRANSFORMERS}")
        texts = [text] if isinstance(text, str) else text
        rows = [self.encode(each, add_special_tokens=add_special_tokens) for each in texts]
        batch = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
        return {name: values[0] for name, values in batch.items()} if isinstance(text, str) else batch

    def encode(self, text: str, **arguments: Any) -> list[int]:
        """Turn a text into token ids."""
        return self._current().encode(text, **arguments)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """Turn token ids into text."""
        return self._current().decode(ids, skip_special_tokens=skip_special_tokens)

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        """Turn each sequence of token ids into text."""
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def _current(self) -> ModelTokenizer:
        return ModelTokenizer(_with_settings_of(vars(self)["_model"], self))


def _with_settings_of(model: Model, held: Any) -> Tokenizer:
    """Return the model's tokenizer with the settings that the caller's tokenizer now has."""
    ours = model.runner.tokenizer
    return ours.with_settings(**{name: getattr(held, name, own) for name, own in ours.settings().items()})


def _behaviour(tokenizer: Any) -> tuple[str, list[int]]:
    """Observe a tokenizer of Transformers cheaply: its added tokens, and its ids for a sample text."""
    if getattr(tokenizer, "split_special_tokens", False):
        raise OptionError("A tokenizer with split_special_tokens is not supported. Turn that off.")
    return repr(tokenizer.added_tokens_decoder), tokenizer(_PROBE, verbose=False)["input_ids"]


def _transformers_tokenizer(model: Model) -> Any:
    """Load the model's tokenizer files in Transformers. Returns None if it or the files are missing."""
    try:
        import transformers
    except ImportError:
        return None
    ours = model.runner.tokenizer
    if ours.folder is None:
        return None
    name = ours.config.values["tokenizer_class"]
    names = [name] if ours.config.is_slow else [f"{name}Fast", name]
    # A class that comes with a checkpoint is never run.
    chosen = next((each for each in names if hasattr(transformers, each)), "PreTrainedTokenizerFast")
    theirs = getattr(transformers, chosen).from_pretrained(ours.folder)
    theirs.encode = partial(_encode, model, theirs)
    return theirs


def _encode(model: Model, theirs: Any, *texts: Any, **arguments: Any) -> Any:
    """Encode text with Transformers' tokenizer, or with ours if an argument is specific to seq2onnx."""
    if arguments.keys().isdisjoint(_OUR_ARGUMENTS):
        return type(theirs).encode(theirs, *texts, **arguments)
    return ModelTokenizer(_with_settings_of(model, theirs)).encode(*texts, **arguments)
