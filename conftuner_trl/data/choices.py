"""Read a multiple-choice file's options, and work out which one each row's answer names."""

from collections.abc import Callable, Sequence
from itertools import count, product
from string import ascii_uppercase
from typing import Any

from conftuner_trl.data.cells import OptionsError, read_text, unpacked
from conftuner_trl.data.files import is_blank
from conftuner_trl.errors import ConfTunerError

Options = dict[str, str]


def read_choices(value: Any) -> Options:
    """Each option's text by its label, from a list, a mapping, or lists under `label` and `text` as ARC has them.

    A list is labelled A to Z, then AA, AB and so on. A blank option keeps its place, since an index counts it.
    """
    if is_blank(value):
        return {}
    value = unpacked(value)
    if not isinstance(value, list | dict) or not value:
        raise ConfTunerError("expected a list of options")
    if isinstance(value, dict):
        has_lists = all(isinstance(value.get(key), list) for key in ("label", "text"))
        labels, texts = (value["label"], value["text"]) if has_lists else (list(value), list(value.values()))
    elif all(isinstance(item, dict) and "label" in item for item in value) and any("text" in item for item in value):
        labels, texts = [item["label"] for item in value], [item.get("text") for item in value]
    else:
        letters = ("".join(some) for length in count(1) for some in product(ascii_uppercase, repeat=length))
        labels, texts = [next(letters) for _ in value], value
    options = dict(zip(map(read_text, labels), map(read_text, texts), strict=False))
    if not len(labels) == len(texts) == len(options) or "" in options:
        raise OptionsError(f"{len(texts)} options have the labels {labels!r:.80}. Give each option a label of its own")
    return options


def _spelled(answer: str, names: Options) -> list[str]:
    """The labels whose name is the answer. Letter case is ignored only if no name matches exactly."""
    exact = [label for label, name in names.items() if name == answer]
    return exact or [label for label, name in names.items() if name.casefold() == answer.casefold()]


def _by_index(first: int) -> Callable[[str, Options], list[str]]:
    return lambda answer, options: [label for i, label in enumerate(options, first) if str(i) == answer]


# The ways in which an answer can name an option. Each gives the labels of the options that it may mean.
_FORMATS: dict[str, Callable[[str, Options], list[str]]] = {
    "label": lambda answer, options: _spelled(answer.strip("()."), {label: label for label in options}),
    "text": _spelled,
    "index0": _by_index(0),
    "index1": _by_index(1),
}


def _right_labels(record: dict[str, Any], answer_format: str) -> list[str] | None:
    """The labels of the accepted options and their duplicates. None if an answer names no single, filled option."""
    options, labels = record["choices"], []
    for answer in record["references"]:
        texts = {options[label] for label in _FORMATS[answer_format](answer, options)}
        if len(texts) != 1 or "" in texts:
            return None
        labels += [label for label, text in options.items() if text in texts]
    return list(dict.fromkeys(labels))


def resolve_answers(records: Sequence[dict[str, Any]], places: Sequence[str], answer_format: str | None) -> None:
    """Turn each record's references into options' labels, in the one way that fits every row of the file.

    Blank options are then removed, and the others keep their labels.
    """
    if answer_format not in (None, *_FORMATS):
        raise ConfTunerError(f"Unknown answer_format {answer_format!r}. Choose one of: {', '.join(_FORMATS)}.")
    with_options = [(r, place) for r, place in zip(records, places, strict=True) if r.get("choices")]
    rows = [(r, place) for r, place in with_options if r.get("references") and any(r["choices"].values())]
    readings = {name: [_right_labels(r, name) for r, _ in rows] for name in _FORMATS if answer_format in (None, name)}
    fitting = {name: labels for name, labels in readings.items() if None not in labels}
    if not fitting:
        record, place = rows[min(readings.values(), key=lambda labels: labels.count(None)).index(None)]
        raise ConfTunerError(
            f"{place}: the answer {record['references']} names none of the row's options, or a blank one, or several "
            "that differ only in letter case. Correct it."
        )
    name, labels = next(iter(fitting.items()))
    are_labels = name == "label" and all(a.strip("().") in r["choices"] for r, _ in rows for a in r["references"])
    if not are_labels and any(other != labels for other in fitting.values()):
        raise ConfTunerError(
            f"{rows[0][1]}: the answers could name the options in several ways. Add --answer_format with one of: "
            f"{', '.join(fitting)}. index0 counts the options from 0, and index1 from 1."
        )
    for (record, _), found in zip(rows, labels, strict=True):
        record["references"] = found
    for record, _ in with_options:
        record["choices"] = {label: text for label, text in record["choices"].items() if text}
