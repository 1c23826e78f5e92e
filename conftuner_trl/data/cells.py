"""Read one cell as text, a list of answers, a passage, a grade or a confidence."""

import ast
import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from conftuner_trl.data.files import MAX_CELL_CHARACTERS, MAX_DEPTH, Unreadable, is_blank
from conftuner_trl.errors import ConfTunerError
from conftuner_trl.storage import depth, well_formed

_RIGHT = set("true t yes y correct right pass passed good up thumbs_up positive like upvote 👍".split())
_WRONG = set("false f no n incorrect wrong fail failed bad down thumbs_down negative dislike downvote 👎".split())
_RIGHT |= set("wahr vrai verdadero vero verdadeiro waar ja oui".split())
_WRONG |= set("falsch faux falso onwaar nein non".split())
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_MISSING = {"null", "none", "na", "n/a", "nan"}
_ROUNDING = 1e-5  # float32 arithmetic can leave a probability this far above 1
_ANSWER_KEYS = ("value", "text", "aliases")
_DOCUMENT_KEYS = ("page_content", "pageContent", "text", "content")
_DOCUMENT_MARKS = (("type", "Document"), ("type", "text"))
_GRADE_KEYS = ("correct", "value", "score", "rating", "label", "thumbs")


def read_text(value: Any) -> str:
    """The cell as text. A number keeps its digits, and an empty cell gives ""."""
    if is_blank(value):
        return ""
    if isinstance(value, Unreadable):
        raise ConfTunerError(value.problem)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return format(Decimal(f"{value:.15g}"), "f")
    if isinstance(value, dict | list):
        raise ConfTunerError(f"expected text, found {str(value)[:60]}")
    if len(text := str(value).replace("\xa0", " ").strip()) > MAX_CELL_CHARACTERS:
        raise ConfTunerError(f"longer than the limit of {MAX_CELL_CHARACTERS:,} characters. Shorten it")
    return text


def unpacked(value: Any) -> Any:
    """The list or object that a text cell holds as JSON, or as Python or NumPy print it. Otherwise the cell itself."""
    text = value.strip() if isinstance(value, str) else ""
    if len(text) > MAX_CELL_CHARACTERS or not re.fullmatch(r"""\[\s*(?:\[\s*)?["'{].*\]|\{.*\}""", text, re.S):
        return value
    if re.fullmatch(rf"\[\s*(?:(?:{_STRING}|\.\.\.)\s*)+\]", text):
        items = re.findall(rf"{_STRING}|\.\.\.", text)
        if "..." in items:
            raise ConfTunerError(f"{text[:60]} is a list that NumPy has shortened. Write it as JSON")
        text = f"[{', '.join(items)}]"
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(parsed := parse(text), list | dict) and depth(parsed) <= MAX_DEPTH // 2:
                return well_formed(parsed)
    return value


def opened(value: Any) -> Any:
    """`unpacked`, but a cell that can't be parsed is returned as it is, with no error."""
    with suppress(ConfTunerError):
        return unpacked(value)
    return value


def as_json(value: Any) -> str:
    """The value as JSON for a model to read, with no letter escaped."""
    return json.dumps(value, ensure_ascii=False, default=str)


def read_object(value: Any) -> dict[str, Any] | None:
    """The JSON object in a cell, or None if it holds anything else."""
    return value if isinstance(value := opened(value), dict) else None


def read_expected(value: Any) -> dict[str, Any] | list[Any] | None:
    """The object that a reply should be, or a list of objects or of tool calls. None for an empty cell."""
    if (found := read_objects(value)) is None and value != [] and is_blank(value):
        return None
    if found is None:
        raise ConfTunerError(f"expected a JSON object, as in the other rows, but found {str(value)[:60]}")
    return found


def read_objects(value: Any) -> dict[str, Any] | list[Any] | None:
    """The JSON object in a cell, or its list of them. None if it holds anything else."""
    is_list = isinstance(value := opened(value), list) and value and all(isinstance(item, dict) for item in value)
    return value if is_list or isinstance(value, dict) else None


def read_verbatim(value: Any) -> str | None:
    """Text exactly as it was written."""
    text = read_text(value)
    return value if value is None or isinstance(value, str) else text


def read_response(value: Any) -> str | None:
    """A reply's text. A reply that was stored as a parsed object or list is turned back into JSON."""
    is_parsed = isinstance(value, dict | list) and value != []
    return read_verbatim(json.dumps(value, ensure_ascii=False) if is_parsed else value)


def read_references(value: Any, separator: str | None = None) -> list[str]:
    """The accepted answers in a cell that holds one, a list, or several joined by `separator`."""
    value = unpacked(value)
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
    return "\n\n".join(read_passages(value))


def read_passages(value: Any) -> list[str]:
    """Each passage in a cell. A retrieved document gives its text, then its metadata. Other objects give JSON."""
    inside = [] if value == "[]" else unpacked(value)
    if isinstance(inside, list):
        return [passage for item in inside for passage in read_passages(item)]
    if not isinstance(inside, dict):
        return [read_text(value)]
    inside = inside["kwargs"] if "lc" in inside and isinstance(inside.get("kwargs"), dict) else inside
    if key := next((key for key in _DOCUMENT_KEYS if isinstance(inside.get(key), str)), None):
        others = {
            name: item
            for name, item in inside.items()
            if name != key and item not in (None, "", [], {}) and (name, item) not in _DOCUMENT_MARKS
        }
        return [read_text(inside[key]) + (f"\n{as_json(others)}" if others else "")]
    return [read_text(value if isinstance(value, str) else as_json(value))]


class OptionsError(ConfTunerError):
    """A cell does hold options, but they can't each be given a label of their own."""


class ScaleError(ConfTunerError):
    """A grade is a number such as 4 of 5. This fails the whole column, since its 1s may then not mean right."""


def read_grade(value: Any, correct_from: float | None = None) -> bool | None:
    """Right or wrong, or None for a row that has no grade. On a scale, `correct_from` and above is right."""
    value = without_comment(value)
    text = re.sub(r"(?<=thumbs)[ -]?(?=up|down)", "_", read_text(value).casefold())
    if not text or text in _MISSING:
        return None
    number = re.fullmatch(r"([-+]?\d+(?:[.,]\d+)?(?:e[-+]?\d+)?)(?: ?stars?|/\d+)?", text)
    if number and correct_from is not None:
        return float(number[1].replace(",", ".")) >= correct_from
    if number and number[0] == number[1] and (whole := float(text.replace(",", "."))) in (-1, 0, 1):
        return whole == 1
    if number:
        raise ScaleError(
            f"{value!r} is not a grade. For a scale, give the lowest value that is right as --correct_from"
        )
    if (text := text.rstrip("\ufe0f\U0001f3fb\U0001f3fc\U0001f3fd\U0001f3fe\U0001f3ff")) not in _RIGHT | _WRONG:
        raise ConfTunerError(f"{value!r} is not a grade. Use true/false, 1/0, yes/no or up/down, or leave it empty")
    return text in _RIGHT


def without_comment(value: Any) -> Any:
    """The grade inside feedback such as `{"value": 1, "comment": "..."}`, or else the value itself."""
    found = read_object(value) or {}
    return next((found[key] for key in _GRADE_KEYS if key in found), value)


def read_confidence(value: Any) -> tuple[float, bool] | None:
    """The number, and whether it was written as a percentage."""
    text = read_text(value).casefold()
    if not text or text in _MISSING:
        return None
    found = re.fullmatch(r"\+?((?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(%)?", text)
    if not found or (number := float(found[1].replace(",", "."))) > 100:
        raise ConfTunerError(f"{value!r} is not a confidence. Write it like 0.85 or 85%")
    number = value if isinstance(value, float) else number
    return 1.0 if 1 < number < 1 + _ROUNDING else number, bool(found[2])
