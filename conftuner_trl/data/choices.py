"""Read a multiple-choice file's options, and work out which one each row's answer names."""

from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import Any

from conftuner_trl.data.cells import read_text, unpacked
from conftuner_trl.errors import ConfTunerError

Options = dict[str, str]


def read_choices(value: Any) -> Options:
    """Each option's text by its label, from a list, a mapping, or lists under `label` and `text` as ARC has them."""
    value = unpacked(value)
    if isinstance(value, list) and all(isinstance(item, dict) and {"label", "text"} <= set(item) for item in value):
        value = {item["label"]: item["text"] for item in value}
    elif isinstance(value, dict) and all(isinstance(value.get(key), list) for key in ("label", "text")):
        value = dict(zip(value["label"], value["text"], strict=False))
    elif isinstance(value, list):
        value = dict(zip(ascii_uppercase, value, strict=False))
    if not isinstance(value, dict) or not value:
        raise ConfTunerError("expected a list of options")
    return {read_text(label): text for label, option in value.items() if (text := read_text(option))}


def _by_index(first: int) -> Callable[[str, Options], str | None]:
    return lambda answer, options: {str(i): label for i, label in enumerate(options, first)}.get(answer)


# The ways in which an answer can name an option. Each gives the option's label, or None.
_FORMATS: dict[str, Callable[[str, Options], str | None]] = {
    "label": lambda answer, options: next((k for k in options if k.casefold() == answer.strip("().").casefold()), None),
    "text": lambda answer, options: next(
        (k for k, text in options.items() if text.casefold() == answer.casefold()), None
    ),
    "index0": _by_index(0),
    "index1": _by_index(1),
}


def resolve_answers(records: Sequence[dict[str, Any]], places: Sequence[str], answer_format: str | None) -> None:
    """Turn each record's references into options' labels, in the one way that fits every row of the file."""
    if answer_format not in (None, *_FORMATS):
        raise ConfTunerError(f"Unknown answer_format {answer_format!r}. Choose one of: {', '.join(_FORMATS)}.")
    rows = [(r, place) for r, place in zip(records, places, strict=True) if r.get("choices") and r.get("references")]
    readings = {
        name: [[find(answer, record["choices"]) for answer in record["references"]] for record, _ in rows]
        for name, find in _FORMATS.items()
        if answer_format in (None, name)
    }
    fitting = {name: labels for name, labels in readings.items() if all(None not in row for row in labels)}
    if not fitting:
        closest = min(readings.values(), key=lambda labels: sum(None in row for row in labels))
        record, place = next(row for row, labels in zip(rows, closest, strict=True) if None in labels)
        raise ConfTunerError(f"{place}: the answer {record['references']} names none of the row's options. Correct it.")
    name, labels = next(iter(fitting.items()))
    if name != "label" and any(other != labels for other in fitting.values()):
        raise ConfTunerError(
            f"{rows[0][1]}: the answers could name the options in several ways. Add --answer_format with one of: "
            f"{', '.join(fitting)}. index0 counts the options from 0, and index1 from 1."
        )
    for (record, _), found in zip(rows, labels, strict=True):
        record["references"] = found
