"""Completions in OpenAI's shape, whole or as server-sent events."""

from __future__ import annotations

import json
import math
import time
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from starlette.responses import Response

from seq2onnx.server.config import ApiError
from seq2onnx.server.tasks import Choice, Update

END_OF_STREAM = b"data: [DONE]\n\n"

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


class Reply:
    def __init__(self, model: str, input_tokens: int) -> None:
        self.input_tokens, self.output_tokens = input_tokens, 0
        self.warnings: list[str] = []
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def body(self, updates: Iterable[Update], *, with_usage: bool) -> dict[str, Any]:
        choices = [
            _choice(choice, index)
            for update in updates
            for index, choice in enumerate(update.choices, update.prompt * len(update.choices))
        ]
        usage = {
            "prompt_tokens": self.input_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.input_tokens + self.output_tokens,
        }
        body = {**self._head, "choices": choices, "usage": usage if with_usage else None}
        warnings, self.warnings = self.warnings, []  # a stream sends them once
        return body | {"warnings": warnings} if warnings else body


def event(body: Mapping[str, Any]) -> bytes:
    return b"data: " + json.dumps(body).encode() + b"\n\n"


def json_response(body: Mapping[str, Any], status: int = 200) -> Response:
    # ASCII escapes keep a lone surrogate, quoted from a bad request, from failing the reply.
    return Response(json.dumps(body), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status)


def _choice(choice: Choice, index: int) -> dict[str, Any]:
    fields = {"text": choice.text, "index": index, "logprobs": None, "finish_reason": choice.finish_reason}
    # JSON has no way to write the score of an impossible output.
    return (
        fields | {"score": choice.score}
        if choice.score is not None and math.isfinite(choice.score)
        else fields
    )
