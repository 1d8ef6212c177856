"""Decodes token ids piece by piece, and cleans up spaces as Transformers does."""

from __future__ import annotations

from functools import partial

from seq2onnx.tokenizer.codec import Codec

# Each loses its spaces, in this order, under Transformers' clean_up_tokenization_spaces.
SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_UNFINISHED = "".join(pattern[:-1] for pattern in SPACED)
_CONTEXT_IDS = 8
_CONTEXT_CHARACTERS = 4


def clean_up(text: str) -> str:
    """Remove the spaces before punctuation and English contractions."""
    for pattern in SPACED:
        text = text.replace(pattern, pattern.strip())
    return text


class Streamer:
    """Turns ids into text as they arrive. The pieces join to exactly what `decode` gives for all of them."""

    def __init__(self, codec: Codec, cleans_up: bool, skip_special: bool = True) -> None:
        self._codec, self._join = codec, partial(codec.join, skip_special=skip_special)
        self._cleans_up = cleans_up
        self._ids: list[int] = []
        self._sent = 0

    def push(self, token_id: int) -> str:
        """Take the next id, and return the new text that no later id can change, which may be empty."""
        self._ids.append(int(token_id))
        if not self._codec.settles(self._ids[-1]):
            return ""
        # A replacement character at the end may be the first bytes of a real one.
        whole = self._join(self._ids)
        text = whole.rstrip("\ufffd")
        if self._cleans_up:
            removable = text.find(" ", len(text.rstrip(_UNFINISHED)))
            text = text if removable < 0 else text[:removable]
        piece = self._send(text)
        if text == whole and len(self._ids) >= 2 * _CONTEXT_IDS:
            self._forget(whole)
        return piece

    def finish(self) -> str:
        """Return the text that was held back, once the last id has been pushed."""
        return self._send(self._join(self._ids))

    def _forget(self, whole: str) -> None:
        """Drop older token ids that no longer affect the decoded text, so that each step stays cheap."""
        context = self._join(self._ids[-_CONTEXT_IDS:])
        ending = whole[-_CONTEXT_CHARACTERS:]
        if len(context) > _CONTEXT_CHARACTERS and context.endswith(ending) and not ending.isspace():
            del self._ids[:-_CONTEXT_IDS]
            self._sent = len(self._cleaned(context))

    def _cleaned(self, text: str) -> str:
        return clean_up(text) if self._cleans_up else text

    def _send(self, text: str) -> str:
        piece = self._cleaned(text)[self._sent :]
        self._sent += len(piece)
        return piece
