"""The `json` grader, which compares a reply's JSON or tool calls with the expected ones, field by field."""

import json
import re
import unicodedata
from collections import deque
from decimal import Decimal, InvalidOperation
from itertools import zip_longest
from typing import Any

from conftuner_trl.prompting.json_replies import Structure, field_path
from conftuner_trl.prompting.replies import structure_of

# What one call or value gives: the tool's name, if it has one, and the data.
_Given = tuple[str | None, Any]


def grade_fields(reply: str, expected: dict[str, Any] | list[Any]) -> tuple[bool, dict[str, bool]]:
    """Whether the whole reply is right, and whether each field that either side has is, by its path.

    A field that is left out counts as null. If `expected` is a tool call or a list of them, the reply must make those
    calls, in any order, and no others. Any other `expected` may also be the arguments of the reply's one call.
    """
    given, wanted = _values(structure_of(reply)), _values(Structure.of(json.dumps(expected)))
    wanted = _in_order_of(given, wanted)
    verdicts: dict[str, bool] = {}
    pairs = zip_longest(given, wanted, fillvalue=(None, None))
    waiting = deque((f"[{i}]" if i else "", ours[1], theirs[1]) for i, (ours, theirs) in enumerate(pairs))
    while waiting:
        path, ours, theirs = waiting.popleft()
        ours, theirs = _parts(ours), _parts(theirs)
        for key in {**theirs, **ours}:
            waiting.append((field_path(path, key), ours.get(key), theirs.get(key)))
            verdicts.setdefault(field_path(path, key), bool(given) and _same(ours.get(key), theirs.get(key)))
    return len(given) == len(wanted) and all(map(_is_wanted, given, wanted)), verdicts


def _values(structure: Structure) -> list[_Given]:
    return [(structure.tools[i] if structure.tools else None, found.value) for i, found in enumerate(structure.values)]


def _is_wanted(given: _Given, wanted: _Given) -> bool:
    return wanted[0] in (None, given[0]) and _same(given[1], wanted[1])


def _in_order_of(given: list[_Given], wanted: list[_Given]) -> list[_Given]:
    """The expected calls, each in the place of the reply's call that equals it, or else that names the same tool."""
    places: dict[int, _Given] = {}
    left = list(wanted)
    for fits in (_is_wanted, lambda ours, theirs: ours[0] == theirs[0]):
        for i, ours in enumerate(given[: len(wanted)]):
            if i not in places and (found := [j for j, theirs in enumerate(left) if fits(ours, theirs)]):
                places[i] = left.pop(found[0])
    return [places[i] if i in places else left.pop(0) for i in range(len(wanted))]


def _parts(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else dict(enumerate(value)) if isinstance(value, list) else {}


def _same(given: Any, wanted: Any) -> bool:
    if isinstance(given, dict) and isinstance(wanted, dict):
        return all(_same(given.get(name), wanted.get(name)) for name in {*given, *wanted})
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_same, given, wanted))
    if given is None or wanted is None:
        return given is wanted
    ours, theirs = (" ".join(unicodedata.normalize("NFC", str(value)).casefold().split()) for value in (given, wanted))
    is_code = any(isinstance(value, str) and re.match(r"0\d", value.strip()) for value in (given, wanted))
    if is_code or (isinstance(given, str) and isinstance(wanted, str)):  # 007 and 7 are different codes
        return ours == theirs
    try:
        return ours == theirs or Decimal(ours) == Decimal(theirs)
    except InvalidOperation:
        return False
