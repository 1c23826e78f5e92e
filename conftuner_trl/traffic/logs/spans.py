"""Read `wrong_spans`: the places in a reply that a labeller marked as wrong."""

import json
from contextlib import suppress
from typing import Any

from conftuner_trl.data.files import is_blank
from conftuner_trl.errors import ConfTunerError


def read_spans(value: Any, reply: str) -> list[list[int]] | None:
    """`[start, end]` pairs of the reply's character offsets, or objects with those keys. None for an empty cell."""
    if value != [] and is_blank(value):
        return None
    found = None
    with suppress(ValueError, TypeError, KeyError, RecursionError, OverflowError):
        spans = json.loads(value) if isinstance(value, str) else value
        given: list[Any] = [(s["start"], s["end"], s.get("text")) if isinstance(s, dict) else (*s, None) for s in spans]
        if isinstance(spans, list) and all(0 <= start == int(start) < end == int(end) for start, end, _ in given):
            found = [(int(start), int(end), text) for start, end, text in given]
    if found is None:
        raise ConfTunerError(f"{value!r:.60} is not a list of [start, end] character offsets, such as [[12, 40]]")
    pairs = [_span_of(text, start, end, reply) if isinstance(text, str) else [start, end] for start, end, text in found]
    if any(end > len(reply) for _, end in pairs):
        raise ConfTunerError(f"wrong_spans reach past the reply's {len(reply)} characters")
    return pairs


def _span_of(text: str, start: int, end: int, reply: str) -> list[int]:
    """Where a span's own text is. JavaScript counts offsets in UTF-16, and some tools count bytes."""
    if reply[start:end].strip() == text.strip():
        return [start, end]
    for encoding, width in (("utf-16-le", 2), ("utf-8", 1)):
        first = len(reply.encode(encoding)[: start * width].decode(encoding, "ignore"))
        if reply.startswith(text, first):
            return [first, first + len(text)]
    if reply.count(text) != 1:
        raise ConfTunerError(
            f"the wrong span {text!r:.60} is not at {start} to {end} in the reply. Correct its offsets"
        )
    return [reply.index(text), reply.index(text) + len(text)]


def check_spans(spans: list[list[int]] | None, correct: bool | None) -> None:
    """Refuse wrong spans in a reply that is labelled right."""
    if spans and correct:
        raise ConfTunerError("the reply is labelled right, and has wrong_spans. Correct one of them")


def add_spans(record: dict[str, Any]) -> None:
    """Read the record's cell of `wrong_spans` against its reply. If it has no grade, the spans give one."""
    spans = record["wrong_spans"] = read_spans(record["wrong_spans"], record.get("response") or "")
    check_spans(spans, record.get("correct"))
    if spans is not None and record.get("correct") is None and (spans or "correct" not in record):
        record["correct"] = not spans
