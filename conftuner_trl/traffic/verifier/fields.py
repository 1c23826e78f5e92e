"""A source's JSON in words. In `{"hasWifi": false}`, a reader of prose finds the word and misses the denial."""

import re
from collections import Counter
from typing import Any

from conftuner_trl.evaluation.overlap import word_runs, words_of
from conftuner_trl.prompting.json_replies import Structure, json_values

_BETWEEN_WORDS = re.compile(r"\A(?:is|has)(?:_|(?=[A-Z]))|(?<=[a-z]{2})(?=[A-Z])|_")
_IS_TRUE = {"True": True, "yes": True, "False": False, "no": False, "None": False}


def in_words(source: str) -> str:
    """The source with each JSON object as a line of statements. A null field supports no claim, and has none."""
    said, end = "", 0
    for found in (found for found in json_values(source) if "{" in source[found.start : found.end]):
        said += source[end : found.start] + re.sub(r"\n[;,] ", "\n", _said(found.value))
        end = found.end
    return said + source[end:]


def _said(value: Any) -> str:
    if isinstance(value, dict):
        return "\n" + "; ".join(_statement(key, item) for key, item in value.items() if item is not None) + "\n"
    return ", ".join(map(_said, value)) if isinstance(value, list) else str(value)


def _statement(key: str, value: Any) -> str:
    name, said = _BETWEEN_WORDS.sub(" ", key).strip(), _said(value)
    return f"It has {'' if _IS_TRUE[said] else 'no '}{name}" if said in _IS_TRUE else f"{name}: {said}"


def flags_in(source: str) -> dict[str, str]:
    """A statement of each field that is true, false or null, by the letters of the words that only its key has.

    A key that has several values, as in a list of records, is left out.
    """
    fields = ((path.rpartition(".")[2], str(own.value)) for path, own in Structure([*json_values(source)], []).fields())
    found = {(tuple(words_of(_BETWEEN_WORDS.sub(" ", key))), _IS_TRUE[own]) for key, own in fields if own in _IS_TRUE}
    keys = Counter(word for key, _ in found for word in set(key))
    named = (([word for word in key if keys[word] == 1], is_true) for key, is_true in sorted(found))
    return {"".join(name).rstrip("s"): _statement(" ".join(name), is_true) + "." for name, is_true in named if name}


def named_in(claim: str, flags: dict[str, str]) -> list[str]:
    """The statements of the `flags` that a claim names, however it spaces their words."""
    names = ("".join(run).rstrip("s") for runs in word_runs(claim) for run in runs)
    return [flags[name] for name in dict.fromkeys(names) if name in flags]
