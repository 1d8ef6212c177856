"""Reads SubRip and WebVTT subtitles. A sentence across cues is translated whole and shared out among them."""

import html
from collections.abc import Sequence
from itertools import accumulate, compress, pairwise

import regex

from seq2onnx.documents import xml
from seq2onnx.documents.inline import Escape, Item, Tag, settled, split_tags, tag_name
from seq2onnx.documents.segments import (
    Document,
    Kind,
    Mark,
    Quoted,
    Segment,
    Template,
    Text,
    Translations,
    joined,
)
from seq2onnx.errors import InputError

_TIME = r"(\d{1,4}(?::\d\d?){1,2})(?:[.,:](\d{1,3}))?"
_TIMES = regex.compile(rf"\s*+{_TIME}\s*+-->\s*+{_TIME}(?!\S)")
_WEBVTT_BLOCK = regex.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)(?!\S)")
_CODES = r"(?:<[^<>]{1,80}>|\{[^{}]{1,80}\}){0,4}"
_DASH = r"(?:[-–—♪]|>>|&gt;&gt;)"
_VOICE = regex.compile(r"<v[ .][^<>]*+>")
_NEW_SPEAKER = regex.compile(rf"{_CODES}(?:{_DASH}|<v[ .]|\[|\p{{Lu}}{{2,20}}:)")
# A line break, a position such as {\an8}, a word's time in karaoke, and the signs of dialogue and song.
_POINT = regex.compile(rf"(\r?\n|\{{\\[^{{}}]*+\}}|<\d++:[\d:.]++>|(?<=\A{_CODES}){_DASH} *+| ?♪)")
_REOPENED = regex.compile(r"</([ibu])>[ \r]*+\n<\1>")
# A short word with a capital may be a title such as "Mr.", which is left to the sentence splitter.
_END = regex.compile(r"(?r)[\p{Sentence_Terminal}…\])](?<!\b\p{Lu}\p{Ll}{0,3}\.)[\"'”’»]*\Z")
# SubRip has no escapes, so a similar character replaces one that would be taken for markup.
_LOOKALIKES = {"<": "‹", "{": "(", "-->": "→"}
_SUBRIP_MARKUP = regex.compile(r"<(?![ =])|\{(?=\\)|-->")
_SPACES = regex.compile(r"[^\S\xa0\u202f]++")
_PAUSE_SECONDS = 1.5  # a longer one ends a sentence, unless lower case follows
_LONGEST_PASSAGE = 300  # in characters, since automatic captions have no punctuation


class _Turn:
    """What one speaker says in one cue. Markup around all of it stays with the cue."""

    def __init__(self, before: str, text: str, line: int, pause: float, unescape: Escape) -> None:
        self.source, self.line, self._pause = before + text, line, pause
        self.voice = found[0] if (found := _VOICE.match(text)) else ""
        self._is_new_speaker = bool(_NEW_SPEAKER.match(text.removeprefix(self.voice)))
        run: list[Item | Tag] = []
        for index, part in enumerate(_POINT.split(_REOPENED.sub("\n", text))):
            point = Mark(Kind.POINT, part, " " * part.isspace(), is_ordered=True)
            run += [point] if index % 2 else split_tags(part, lambda words: [Text(unescape(words), words)])
        opening, items, closing = _peeled(settled(run, line))
        self.opening, self.closing = before + opening, closing
        self.pieces = [item.plain if isinstance(item, Text) else item for item in items]
        self.words = "".join(item.plain for item in items if isinstance(item, Text)).strip()

    def continues(self, turns: Sequence["_Turn"]) -> bool:
        """Tell whether this goes on with the sentence of the turns before it."""
        if (
            self._is_new_speaker
            or self.voice not in ("", turns[0].voice)
            or not (self.words and turns[-1].words)
        ):
            return False
        if sum(len(turn.words) for turn in turns) > _LONGEST_PASSAGE:
            return False
        return self.words[0].islower() or not (_END.match(turns[-1].words) or self._pause > _PAUSE_SECONDS)


class _Passage:
    """Turns that are translated as one segment, with a mark where each new one begins."""

    def __init__(self, turns: Sequence[_Turn], escape: Escape) -> None:
        self._turns, self._escape = turns, escape
        pieces = [
            piece for turn in turns for piece in (Mark(Kind.POINT, None, " ", is_ordered=True), *turn.pieces)
        ]
        self.segments = [Segment(joined(pieces[1:]), turns[0].line)]

    def write(self, translations: Translations) -> str:
        texts, words, open_tags = [""], [""], list[str]()
        for piece in joined(translations[self.segments[0]]):
            if isinstance(piece, str):
                texts[-1] += self._escape(_SPACES.sub(" ", piece))
                words[-1] += piece.strip()
            elif piece.source is None:  # a tag cannot stay open into the next cue
                texts[-1] += "".join(f"</{tag_name(tag)}>" for tag in reversed(open_tags))
                texts.append("".join(open_tags))
                words.append("")
            else:
                texts[-1] += piece.source
                if piece.kind is Kind.OPEN:
                    open_tags.append(piece.source)
                elif piece.kind is Kind.CLOSE:
                    open_tags.pop()
        # With fewer words than cues, a text stays on the screen until the next one.
        shown = next(compress(texts, words), "")
        parts = []
        for turn, text, has_words in zip(self._turns, texts, words, strict=True):
            shown = text if has_words else shown
            lines = (line.strip() for line in shown.split("\n"))
            parts += [turn.opening, "\n".join(filter(None, lines)), turn.closing]
        return "".join(parts)


def read(text: str, is_webvtt: bool) -> Document[str]:
    """Read a subtitle file, and join the turns that make up a sentence."""
    passages, end = list[list[_Turn]](), 0
    lines = text.split("\n")
    starts = list(accumulate((len(line) + 1 for line in lines), initial=0))
    for first, last, pause in _spoken_lines(lines, is_webvtt):
        start, stop = starts[first], starts[last] + len(lines[last].rstrip())
        turn = _Turn(text[end:start], text[start:stop], first + 1, pause, html.unescape if is_webvtt else str)
        if not passages or not turn.continues(passages[-1]):
            passages.append([])
        passages[-1].append(turn)
        end = stop
    escape = xml.escape if is_webvtt else _escape_subrip
    parts = (
        Quoted(_Passage(turns, escape), "".join(turn.source for turn in turns), str) for turns in passages
    )
    return Template([*parts, text[end:]])


def _spoken_lines(lines: list[str], is_webvtt: bool) -> list[tuple[int, int, float]]:
    """List the first and the last line of each turn, from 0, and the seconds of silence before it."""
    turns, block, pause, ended = list[tuple[int, int, float]](), None, 0.0, 0.0
    for index, (line, following) in enumerate(pairwise([*lines, ""])):
        if times := _TIMES.match(line):
            block, pause, ended = "times", _seconds(times[1], times[2]) - ended, _seconds(times[3], times[4])
        elif not line.strip():  # automatic captions begin with a line of one space
            block = block if block == "times" and line.startswith(" ") else None
        elif is_webvtt and block in (None, "comment") and (block or _WEBVTT_BLOCK.match(line)):
            block = "comment"
        elif "-->" in line and (not block or line.lstrip()[0].isdigit()):
            raise InputError(f"Line {index + 1}: these are not a cue's times. Write 00:01:02,500 --> ...")
        elif "-->" in following and (line.strip().isdigit() or (is_webvtt and not block)):
            block = None  # the next cue's number or name
        elif not block:
            raise InputError(f"Line {index + 1}: this text is in no cue. Put a line of times just above it.")
        elif block == "times" or _NEW_SPEAKER.match(line):
            turns.append((index, index, pause))
            block = "text"
        else:
            turns[-1] = turns[-1][0], index, pause
    return turns


def _seconds(clock: str, fraction: str | None) -> float:
    whole: int = sum(int(part) * 60**power for power, part in enumerate(reversed(clock.split(":"))))
    return whole + float(f"0.{fraction or 0}")


def _peeled(items: list[Item]) -> tuple[str, list[Item], str]:
    """Take off the markup that stands before and after all the text, or around all of it."""
    kinds = [item.kind if isinstance(item, Mark) else None for item in items]
    text = [index for index, kind in enumerate(kinds) if kind in (None, Kind.WORD)] or [len(items)]
    depths = list(accumulate((int(kind is Kind.OPEN) - (kind is Kind.CLOSE) for kind in kinds), initial=0))
    around = min(depths[text[0] : text[-1] + 2])
    start = max(index for index in range(text[0] + 1) if depths[index] == around)
    stop = next((at for at in range(text[-1] + 1, len(depths)) if depths[at] == around), len(items))
    opening, closing = ("".join(item.source for item in part) for part in (items[:start], items[stop:]))
    return opening, items[start:stop], closing


def _escape_subrip(text: str) -> str:
    return str(_SUBRIP_MARKUP.sub(lambda found: _LOOKALIKES[found[0]], text))
