"""A reply's sentences: where each lies, its grade, and how a doubtful one is shown."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from markdown_it import MarkdownIt
from sentencex import get_sentence_boundaries

from conftuner_trl.prompting.thoughts import after_thought_block

# A sentence that is rated below this is shown as doubtful.
DOUBTFUL = 0.75
_MARKDOWN = MarkdownIt("zero").enable(["fence", "list", "blockquote"])
# The marks that close a sentence's emphasis, which the splitter leaves at the start of the next.
_CLOSING_MARKS = re.compile(r"[*_`]+(?=\s|\Z)")
# The number of a list's item or of a heading, which the splitter takes for a sentence.
_ITEM_NUMBER = re.compile(r"\W*(?:\d+(?:\.\d+)*|[A-Za-z]|[ivxIVX]+)\.\W*")
# Citation marks belong to the sentence before them, even after its full stop.
_CITATIONS = re.compile(r"(?: ?(?:\[\^?[\w ,:†#.-]{1,30}\](?!\()|【[^】]{1,40}】))+(?=\s|\Z)")
_BEFORE_CITATIONS = re.compile(r"(?<=[.!?])(?=\[|【)")
# A German ordinal has a full stop: "am 14. März", "im 3. Stock".
_ORDINAL = re.compile(
    r"(?<!\bI )\b(?:[ai]m|vom|zu[mr]|beim|de[mnrs]|die|das|(?:[sm]?ein|ihr|jed)e[mnrs]?) \d{1,3}\. \Z", re.I
)


def split_sentences(text: str) -> list[tuple[int, int]]:
    """The character offsets of each sentence, in order and without the white space around it.

    A line break ends a sentence, so a heading, a list's item and a table's row are one each. So is a fenced block of
    code. A stretch with no letter or digit, such as a rule, is no sentence unless it is the whole reply. Nor is any
    thinking before the reply.
    """
    said = after_thought_block(text)
    starts = {len(text) - len(said) + start for start in _starts(said)}
    spans = [_stripped(text, start, end) for start, end in pairwise(sorted({*starts, len(text)}))]
    worded = [(start, end) for start, end in spans if any(map(str.isalnum, text[start:end]))]
    return worded or ([_stripped(text, len(text) - len(said), len(text))] if said.strip() else [])


def _starts(text: str) -> Iterator[int]:
    blocks = [(range(*token.map), token) for token in _MARKDOWN.parse(text) if token.type == "fence" and token.map]
    # One that is never closed would make one sentence of all the rest.
    fences = [lines for lines, token in blocks if len(lines) > 1 + len(token.content.splitlines())]
    openings, code = {lines.start for lines in fences}, {number for lines in fences for number in lines}
    for number, line in enumerate(re.finditer(r"[^\r\n]*(?:\r\n?|\n|\Z)", text)):
        if number in openings or number not in code:
            yield line.start()
        yield from (line.start() + start for start in (() if number in code else _starts_in_line(line[0])))


def _starts_in_line(line: str) -> Iterator[int]:
    found = {sentence["start_index"] for sentence in get_sentence_boundaries("en", line)[1:]}
    for start in sorted(found | {mark.start() for mark in _BEFORE_CITATIONS.finditer(line)}):
        if _ITEM_NUMBER.fullmatch(line, 0, start) or _ORDINAL.search(line[max(0, start - 20) : start]):
            continue
        closing = _CITATIONS.match(line, start) or (not line[start - 1].isspace() and _CLOSING_MARKS.match(line, start))
        if closing or start in found:
            yield closing.end() if closing else start


def _stripped(text: str, start: int, end: int) -> tuple[int, int]:
    part = text[start:end]
    return end - len(part.lstrip()), start + len(part.rstrip())


def sentence_grades(record: Mapping[str, Any], sentences: Sequence[tuple[int, int]]) -> list[bool | None]:
    """Each sentence's grade: wrong if it overlaps a wrong span. None if a wrong reply doesn't say which is wrong."""
    spans = record.get("wrong_spans") or ()
    grades = [not any(first < end and start < last for first, last in spans) for start, end in sentences]
    if not all(grades) or record.get("correct"):
        return list(grades)
    return [record.get("correct") if len(sentences) == 1 else None] * len(sentences)


def pieces_of(reply: str, sentences: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, Mapping[str, Any] | None]]:
    """The whole reply in pieces: each rated sentence with its rating, and what lies between them with None."""
    end = 0
    for sentence in sentences:
        yield reply[end : sentence["start"]], None
        yield reply[sentence["start"] : (end := sentence["end"])], sentence
    yield reply[end:], None


def best_rating(sentence: Mapping[str, Any]) -> float:
    """A sentence's `calibrated` if it has one, or else its stated confidence."""
    return sentence["confidence"] if sentence.get("calibrated") is None else sentence["calibrated"]


def mark_doubtful(reply: str, rating: Mapping[str, Any], below: float = DOUBTFUL) -> str:
    """The reply, with each sentence that the verifier's `rating` puts under `below` written as [[sentence|40%]]."""
    return "".join(
        f"[[{text}|{best_rating(sentence):.0%}]]" if sentence and best_rating(sentence) < below else text
        for text, sentence in pieces_of(reply, rating.get("sentences", ()))
    )
