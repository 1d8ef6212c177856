"""Translates one request's texts or document, through one model or two, in the models' shared batches."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import regex
from starlette.requests import Request

from seq2onnx.documents.segments import Document, Segment, Translations
from seq2onnx.errors import InputError, collect_warnings, options_in
from seq2onnx.results import Result
from seq2onnx.runtime.calls import decode_async
from seq2onnx.runtime.groups import RequestGroup
from seq2onnx.runtime.inputs import all_usable
from seq2onnx.runtime.notices import Notices, cut_outputs
from seq2onnx.server.loaded import LoadedModel
from seq2onnx.server.models import Models
from seq2onnx.server.planning import check_sentence_count
from seq2onnx.server.threads import run_in_threadpool
from seq2onnx.server.translation.pairs import Leg
from seq2onnx.tokenizer import sentences

T = TypeVar("T")

# Clients join texts with newlines and part the translation again, so a line's end always ends a sentence.
_LINE_WITH_WORDS = regex.compile(r"(?m)^[^\n\p{Letter}]*+\p{Letter}.*")


class _Segments(NamedTuple):
    """A document that is only its segments, such as those of several, or the output of a first leg."""

    segments: Sequence[Segment]

    def write(self, translations: Translations) -> Translations:
        return translations


class Translator:
    """Runs one request along its legs, and gathers the `warnings` for its reply."""

    def __init__(self, models: Models, legs: Sequence[Leg], request: Request) -> None:
        self._models, self._legs, self._request = models, legs, request
        self.warnings: list[str] = []

    async def texts(self, texts: list[str], source: str | None, versions: int, most: int) -> list[list[str]]:
        """Translate texts of at most `most` sentences together, and give each one's best few versions.

        A text's second version joins the second best translation of each of its sentences, and so on.
        """
        parted = await run_in_threadpool(_split, texts, source, most)
        outputs = [[sentence] * versions for text in parted for sentence in text.sentences]
        for leg in self._legs if outputs else ():
            count = versions if leg is self._legs[-1] else 1
            results = await self._sentences(leg, [best for best, *_ in outputs], count)
            outputs = [[hypothesis.text for hypothesis in result.hypotheses] for result in results]
        unread, joined = iter(outputs), []
        for text in parted:
            own = [next(unread) for _ in text.sentences]
            joined.append([text.join([each[rank] for each in own]) for rank in range(versions)])
        return joined

    async def documents(self, documents: Sequence[Document[T]], most: int | None = None) -> list[T]:
        """Translate documents together. A segment that fails on either leg stays as it is, with a warning."""
        latest = {segment: segment for document in documents for segment in document.segments}
        done: Translations = {}
        for leg in self._legs:
            found = await self._segments(leg, _Segments(list(latest.values())), most)
            done = {first: found[last] for first, last in latest.items() if last in found}
            latest = {first: Segment(pieces, first.line) for first, pieces in done.items()}
        with collect_warnings(self.warnings):
            return await run_in_threadpool(lambda: [document.write(done) for document in documents])

    async def _segments(self, leg: Leg, segments: Document[object], most: int | None) -> Translations:
        async with self._models.use(leg.model, self._request) as model:
            settings = await run_in_threadpool(model.planner.translation_settings, *leg.options.items())
            group = await run_in_threadpool(model.planner.runner.document_group, segments, settings)
            if most:
                check_sentence_count(len(group.requests), most)
            await self._decode(leg, model, [group])
            return await run_in_threadpool(lambda: group.translations)

    async def _sentences(self, leg: Leg, texts: list[str], versions: int) -> list[Result]:
        async with self._models.use(leg.model, self._request) as model:
            runner = model.planner.runner

            def plan() -> list[RequestGroup]:
                options = {**leg.options, "split_sentences": False, "format": "text"}
                settings = model.planner.translation_settings(*options.items(), versions=versions)
                limit = runner.sources(settings.options).limit
                groups = (_for_client(group, limit) for group in runner.groups(texts, settings))
                return all_usable(groups, len(texts) == 1, "Sentence")

            groups = await run_in_threadpool(plan)
            await self._decode(leg, model, groups)
            return await run_in_threadpool(lambda: list(map(runner.result, groups)))

    async def _decode(self, leg: Leg, model: LoadedModel, groups: Sequence[RequestGroup]) -> None:
        """Decode inputs, count their tokens and note their warnings."""
        await decode_async(model.batcher, groups)
        best = [request.outputs[0] for group in groups for request in group.requests if request.outputs]
        leg.model.metrics.input_tokens.inc(sum(group.input_tokens for group in groups))
        leg.model.metrics.output_tokens.inc(sum(len(output.token_ids) for output in best))
        found = (group.notices + model.planner.runner.output_notices(group) for group in groups)
        self.warnings += await run_in_threadpool(lambda: Notices(found).messages())
        if cut := sum(output.finish_reason == "length" for output in best):
            self.warnings.append(f"{cut_outputs(cut, len(best))} The server's --max-new-tokens sets it.")


def _for_client(group: RequestGroup | InputError, limit: int) -> RequestGroup | InputError:
    """Reword the error for an overlong sentence, whose usual remedies are options that this API lacks."""
    if isinstance(group, InputError) and "truncation" in options_in(group):
        remedy = "Split it with a line break, or start the server with --truncation."
        return InputError(f"A sentence may have at most {limit:,} tokens. {remedy}")
    return group


def _split(texts: list[str], language: str | None, most: int) -> list[sentences.Document]:
    """Split texts into sentences, line by line. A line without a letter is left as it is."""
    parted, count = [], 0
    for text in texts:
        found, gaps, gap, end = [], [], "", 0
        for line in _LINE_WITH_WORDS.finditer(text):
            part = sentences.split_document(line[0], language)
            count += len(part.sentences)
            check_sentence_count(count, most)
            found += part.sentences
            gaps += [gap + text[end : line.start()] + part.gaps[0], *part.gaps[1:-1]]
            gap, end = part.gaps[-1], line.end()
        parted.append(sentences.Document(found, [*gaps, gap + text[end:]]))
    return parted
