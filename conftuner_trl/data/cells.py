"""Read one cell as text, a list of answers, a grade, a confidence or a conversation."""

import ast
import datetime
import json
import re
from decimal import Decimal
from typing import Any

from conftuner_trl.data.files import MAX_CELL_CHARACTERS, is_blank
from conftuner_trl.errors import ConfTunerError

_RIGHT = {"1", "1.0", "true", "t", "yes", "y", "correct", "right", "pass"}
_WRONG = {"0", "0.0", "false", "f", "no", "n", "incorrect", "wrong", "fail"}
_MISSING = {"null", "none", "na", "n/a", "nan"}
_ANSWER_KEYS = ("value", "text", "aliases")


def read_text(value: Any) -> str:
    """The cell as text. A number keeps its digits, and an empty cell gives ""."""
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return format(Decimal(f"{value:.15g}"), "f")
    if isinstance(value, dict | list):
        raise ConfTunerError(f"expected text, found {str(value)[:60]}")
    if len(text := str(value).replace("\xa0", " ").strip()) > MAX_CELL_CHARACTERS:
        raise ConfTunerError(f"longer than the limit of {MAX_CELL_CHARACTERS:,} characters. Shorten it")
    return text


def _unpacked(value: Any) -> Any:
    """A list that was written into a text cell, as JSON or by pandas."""
    if isinstance(value, str) and re.fullmatch(r"""\[\s*["'{].*\]""", value.strip(), re.S):
        if re.search(r"""['"]\s+['"]""", value) and "," not in value:
            raise ConfTunerError(f"{value[:60]} is a list without commas. Write it as JSON")
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError):
                continue
    return value


def read_references(value: Any, separator: str | None = None) -> list[str]:
    """The accepted answers in a cell that holds one, a list, or several joined by `separator`."""
    value = _unpacked(value)
    if isinstance(value, datetime.date):
        raise ConfTunerError(f"holds the date {value}, which hides how it was typed. Format the column as text")
    if isinstance(value, dict):  # as TriviaQA and SQuAD keep their answers
        if not any(key in value for key in _ANSWER_KEYS):
            raise ConfTunerError(f"expected an answer or a list of answers, found {str(value)[:60]}")
        value = [value.get(key) for key in _ANSWER_KEYS]
    if isinstance(value, list):
        return list(dict.fromkeys(answer for item in value for answer in read_references(item)))
    text = read_text(value).rpartition("\n####")[2]  # as GSM8K ends a worked solution
    return [part.strip() for part in (text.split(separator) if separator else [text]) if part.strip()]


def read_context(value: Any) -> str:
    """A passage, or a list of passages joined into one text."""
    value = _unpacked(value)
    return "\n\n".join(map(read_text, value)) if isinstance(value, list) else read_text(value)


def read_grade(value: Any) -> bool | None:
    """Right or wrong, or None for a row that has no grade."""
    text = read_text(value).casefold()
    if not text or text in _MISSING:
        return None
    if text not in _RIGHT | _WRONG:
        raise ConfTunerError(f"{value!r} is not a grade. Use true/false, 1/0 or yes/no, or leave it empty")
    return text in _RIGHT


def read_confidence(value: Any) -> tuple[float, bool] | None:
    """The number, and whether it was written as a percentage."""
    text = read_text(value).casefold()
    if not text or text in _MISSING:
        return None
    found = re.fullmatch(r"\+?((?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(%)?", text)
    if not found or (number := float(found[1].replace(",", "."))) > 100:
        raise ConfTunerError(f"{value!r} is not a confidence. Write it like 0.85 or 85%")
    return value if isinstance(value, float) else number, bool(found[2])


def read_messages(value: Any) -> list[dict[str, str]]:
    """A conversation in OpenAI's form."""
    value = _unpacked(value)
    if is_blank(value):
        return []
    if not isinstance(value, list) or not all(isinstance(m, dict) and {"role", "content"} <= set(m) for m in value):
        raise ConfTunerError("expected a list of messages, each with a role and a content")
    messages = []
    for message in value:
        content = message["content"]
        if isinstance(content, list):
            content = "\n".join(read_text(p.get("text", p) if isinstance(p, dict) else p) for p in content)
        messages.append({"role": str(message["role"]).lower(), "content": read_text(content)})
    return messages
