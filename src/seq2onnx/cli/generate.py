"""Implements `seq2onnx generate`, for arguments, standard input and files."""

import json
import sys
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from seq2onnx.cli import files
from seq2onnx.cli.flags import ModelFlags, Texts, flag, with_generation_flags
from seq2onnx.cli.terminal import ProgressBars, say, warn, with_flags
from seq2onnx.errors import InputError, OptionError
from seq2onnx.formats.textfiles import split_lines
from seq2onnx.results import Result
from seq2onnx.runtime.notices import Notices, cut_outputs

if TYPE_CHECKING:
    from seq2onnx.jobs.streaming import LineStream
    from seq2onnx.model import Model


@with_generation_flags()
def generate(
    model: ModelFlags,
    file: files.FileFlags,
    texts: Texts = None,
    as_json: Annotated[bool, flag(None, "Print JSON, with token ids and scores.", "--json")] = False,
    encoding: files.Encoding = None,
    ray: files.RayAddress = None,
    ray_workers: files.RayWorkers = None,
    **options: Any,
) -> None:
    """Translate, summarize or rewrite texts, or a whole file.

    A checkpoint is exported into the cache on first use.

    Example: seq2onnx generate google-t5/t5-small "translate English to German: How old are you?"
    """
    if options.get("alignments") and not as_json:
        raise OptionError(
            "--alignments needs --json, with texts or standard input. Only JSON shows the links."
        )
    if file.input and file.output:
        from seq2onnx.jobs.documents import document_kind
        from seq2onnx.jobs.run import FileJob

        files.refuse_flags("cannot be used with --input. Leave it out", TEXT=texts, json=as_json)
        job = FileJob(**vars(file), encoding=encoding, options=options)
        if kind := document_kind(job):
            reason = "cannot be used with a document. Leave it out"
            files.refuse_flags(reason, ray=ray, ray_workers=ray_workers, output_column=job.output_column)
            files.refuse_flags(reason, quoting=job.quoting, sheet=job.sheet)
            files.translate_document(job, kind, model.choice())
        else:
            files.generate_file(job, model.choice(), ray, ray_workers)
        return
    stream = open_standard_input(texts, encoding, **vars(file), ray=ray, ray_workers=ray_workers)

    with ProgressBars() as progress:
        loaded = model.choice().load(progress)
        results = _generate(loaded, texts, options, progress) if texts else []
    if stream:
        _answer_lines(stream, loaded, options, as_json)
        return
    for result in results:
        print(_format(result, as_json, one_line=False))
    sys.stdout.flush()
    _warn_of_cuts(sum(result.finish_reason == "length" for result in results), len(results))


def open_standard_input(texts: list[str] | None, encoding: str | None, **file: object) -> "LineStream | None":
    """Start to read standard input, unless `texts` were given. Refuse any of a `file` job's flags."""
    files.refuse_flags("belongs to a file job. Pass both --input and --output", **file)
    if texts:
        files.refuse_flags("applies to files and standard input. Leave it out", encoding=encoding)
        return None
    from seq2onnx.jobs.piped import piped_lines
    from seq2onnx.jobs.streaming import LineStream

    if sys.stdin is None or sys.stdin.isatty():
        raise OptionError("There is no text. Give it after MODEL, or pipe lines to standard input.")
    return LineStream(piped_lines(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer), encoding))


def _answer_lines(stream: "LineStream", model: "Model", options: dict[str, Any], as_json: bool) -> None:
    """Print a result for each line of standard input, as soon as it is ready."""
    if single_file := getattr(model, "single_file", None):
        settings = single_file.settings(options)
        batches = stream.batch_answers(partial(single_file.generate, given=options))
    else:
        settings = model.runner.settings(options)
        batches = stream.answers(model.runner, settings)
    lines, cut, failed = 0, 0, 0
    with Notices() as notices, closing(batches):
        for answers in batches:
            for answer in answers:
                if answer.result:
                    print(_format(answer.result, as_json, one_line=True))
                    cut += answer.result.finish_reason == "length"
                else:
                    problem, failed = with_flags(answer.problem), failed + 1
                    say(f"Standard input, line {answer.line}: {problem}")
                    blank = "\n" * (settings.options.num_return_sequences - 1)
                    print(json.dumps({"text": None, "error": problem}) if as_json else blank)
            sys.stdout.flush()
            lines += len(answers)
            notices.add(answer.notices for answer in answers)
            notices.warn(finished=False)
    _warn_of_cuts(cut, lines)
    if failed:
        raise InputError(f"{failed:,} of {lines:,} lines failed and got no result. The others are done.")


def _warn_of_cuts(cut: int, total: int) -> None:
    if cut:
        warn(f"{cut_outputs(cut, total)} Raise --max-new-tokens to get the rest.")


def _generate(
    model: "Model", inputs: list[str], options: dict[str, Any], progress: ProgressBars
) -> list[Result]:
    from seq2onnx.runtime.inputs import all_usable

    on_done = partial(progress, "Generating")
    if single_file := getattr(model, "single_file", None):
        return list(single_file.generate(inputs, options, on_done))
    runner = model.runner
    groups = all_usable(runner.groups(inputs, runner.settings(options)), len(inputs) == 1, "Input")
    return runner.run(groups, on_done)


def _asked_for(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict of a result's fields, without the optional ones that were not asked for."""
    return {name: value for name, value in fields if value is not None or name == "score"}


def _format(result: Result, as_json: bool, one_line: bool) -> str:
    if as_json:
        return json.dumps(asdict(result, dict_factory=_asked_for), ensure_ascii=False)
    texts = [hypothesis.text for hypothesis in result.hypotheses]
    # Lines in must match lines out, whatever a model writes.
    return "\n".join(" ".join(split_lines(text)) if one_line else text for text in texts)
