"""Answers the routes of LibreTranslate's API."""

import asyncio
from collections.abc import Coroutine, Iterable
from pathlib import PureWindowsPath
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from seq2onnx import documents
from seq2onnx.documents.files import EXTENSIONS, read_file
from seq2onnx.documents.segments import Document
from seq2onnx.errors import InputError, OptionError, collect_warnings
from seq2onnx.server.config import ApiError, Config
from seq2onnx.server.endpoint import Endpoint
from seq2onnx.server.languages import language_name
from seq2onnx.server.models import Models
from seq2onnx.server.replies import Json
from seq2onnx.server.responses import json_response, plain_error_response, wait_for_disconnect
from seq2onnx.server.threads import run_in_threadpool
from seq2onnx.server.translation import bodies
from seq2onnx.server.translation.downloads import Downloads
from seq2onnx.server.translation.pairs import LETTER, Detector, Leg, Pairs
from seq2onnx.server.translation.translator import Translator
from seq2onnx.server.validation import bearer_key, check_batch, refuse_many_marks

TRANSLATION_ROUTES: dict[str, type[bodies.Keyed]] = {
    "/translate": bodies.TranslateBody,
    "/detect": bodies.DetectBody,
    "/translate_file": bodies.FileBody,
}
_DOUBTFUL_PERCENT = 10


class TranslationEndpoint(Endpoint):
    """The ASGI application behind `TRANSLATION_ROUTES`. It checks the key, which may be in the body."""

    def __init__(self, models: Models, config: Config) -> None:
        super().__init__(models, config)
        self._pairs, self._detector = Pairs(models.served.values()), Detector()
        self.downloads = Downloads()

    def languages(self) -> list[Json]:
        """List the served languages, each with its name and the languages that it can go into."""
        return [_named(code) | {"targets": self._pairs.targets(code)} for code in self._pairs.languages]

    def settings(self) -> Json:
        """Describe the server to a web page, in the fields that LibreTranslate's clients read."""
        return {
            "apiKeys": bool(self._config.api_key),
            "keyRequired": bool(self._config.api_key),
            "charLimit": -1,  # none: the limits are on bytes and sentences
            "frontendTimeout": 500,
            "suggestions": False,
            "filesTranslation": True,
            "supportedFilesFormat": list(EXTENSIONS),
            "language": {
                "source": {"code": "auto", "name": "Detect"},
                "target": _named(self._pairs.usual_target),
            },
        }

    async def _serve(self, request: Request, send: Send) -> int:
        kind = TRANSLATION_ROUTES[request.scope["path"]]
        most = self._config.max_file_bytes if kind is bodies.FileBody else self._config.max_body_bytes
        fields = await bodies.read_request(await self._body(request, most), request)
        if not self._config.admits(key := fields.get("api_key") or bearer_key(request.scope)):
            raise ApiError("The API key is missing or wrong. Send it as api_key.", status=403 if key else 400)
        body = kind.model_validate({"q": None, "file": None} | fields)  # a null gets its own field's message
        try:
            reply = await _unless_disconnected(self._answer(body, request), request)
        except (InputError, OptionError) as error:
            raise ApiError(str(error)) from None
        await json_response(reply)(request.scope, request.receive, send)
        return 200

    def _error_response(self, error: ApiError) -> Response:
        return plain_error_response(error)

    async def _answer(self, body: bodies.Keyed, request: Request) -> Json | list[Json]:
        if isinstance(body, bodies.FileBody):
            with self.downloads.room():
                return await self._translate_file(body, request)
        assert isinstance(body, bodies.DetectBody | bodies.TranslateBody)
        texts = [body.q] if isinstance(body.q, str) else body.q
        check_batch(texts, "q", self._config)
        if isinstance(body, bodies.DetectBody):
            return await run_in_threadpool(self._detector.rank, texts, self._pairs.languages)
        return await self._translate(body, texts, request)

    async def _translate(self, body: bodies.TranslateBody, texts: list[str], request: Request) -> Json:
        if body.alternatives >= self._config.max_width:
            raise ApiError(f"alternatives must be at most {self._config.max_width - 1}.")
        if body.format == "html":
            pages = await run_in_threadpool(lambda: [documents.read(text, "html") for text in texts])
            translator, source = await self._translator(body, _words(pages), request)
            versions = [[page] for page in await translator.documents(pages, self._config.max_inputs)]
        else:
            translator, source = await self._translator(body, texts, request)
            count = 1 + max(0, body.alternatives)
            versions = await translator.texts(texts, source.get("language"), count, self._config.max_inputs)
        reply: dict[str, list[Any]] = {"translatedText": [best for best, *_ in versions]}
        if body.source == "auto":
            reply["detectedLanguage"] = [source] * len(texts)
        if body.alternatives > 0:
            reply["alternatives"] = list(map(_alternatives, versions))
        shaped = {name: values[0] if isinstance(body.q, str) else values for name, values in reply.items()}
        return shaped | _warnings(translator.warnings)

    async def _translate_file(self, body: bodies.FileBody, request: Request) -> Json:
        name = PureWindowsPath(PureWindowsPath(body.file[0]).name)  # some clients send the whole path
        target = body.target and self._pairs.find(body.target)
        about_file: list[str] = []
        with collect_warnings(about_file):
            document = await run_in_threadpool(read_file, str(name), body.file[1], target)
        await run_in_threadpool(refuse_many_marks, _words([document]), "file")
        translator, _ = await self._translator(body, _words([document]), request)
        [data] = await translator.documents([document])
        link = self.downloads.add(f"{name.stem}_{target or 'output'}", name.suffix.lower(), data, request)
        return {"translatedFileUrl": link} | _warnings(about_file + translator.warnings)

    async def _translator(
        self, body: bodies.Directed, texts: Iterable[str], request: Request
    ) -> tuple[Translator, Json]:
        """Choose a request's models. Also return its source `language`, with a `confidence` if detected."""
        model = None if body.model is None else self._models.find(body.model)
        if model and not (body.source or body.target):
            return Translator(self._models, [Leg(model, {})], request), {}
        if not (body.source and body.target):
            raise ApiError(f"{'target' if body.source else 'source'} is missing. /languages lists the codes.")
        pairs = Pairs([model]) if model else self._pairs
        target = pairs.find(body.target)
        if body.source != "auto":
            language = pairs.find(body.source)
            return Translator(self._models, pairs.legs(language, target), request), {"language": language}
        worded = await run_in_threadpool(lambda: list(filter(LETTER.search, texts)))
        source = pairs.likeliest(
            await run_in_threadpool(self._detector.rank, worded, pairs.languages), target
        )
        legs = pairs.legs(source["language"], target) if worded else []
        translator = Translator(self._models, legs, request)
        if worded and source["confidence"] < _DOUBTFUL_PERCENT:
            translator.warnings.append("The text may be in a language that this server does not have.")
        return translator, source


def _named(code: str) -> Json:
    return {"code": code, "name": language_name(code)}


def _alternatives(versions: list[str]) -> list[str]:
    """List the versions of a text that differ from its best, each once."""
    return [text for text in dict.fromkeys(versions) if text not in ("", versions[0])]


def _warnings(messages: list[str]) -> Json:
    return {"warnings": list(dict.fromkeys(messages))} if messages else {}  # two legs may say the same


def _words(pages: Iterable[Document[object]]) -> Iterable[str]:
    """Yield the text of documents, without their markup."""
    return (segment.text for page in pages for segment in page.segments)


async def _unless_disconnected(work: Coroutine[None, None, Any], request: Request) -> Any:
    """Return the result of a request's work, or cancel the work if its client leaves first."""
    working, watching = asyncio.create_task(work), asyncio.create_task(wait_for_disconnect(request.receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
