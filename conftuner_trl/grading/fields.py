"""The `json` grader, which compares a reply's JSON object or tool call with the expected one, field by field."""

from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from conftuner_trl.prompting.json_replies import call_arguments, json_object, reply_fields


def grade_fields(reply: str, expected: dict[str, Any]) -> tuple[bool, dict[str, bool]]:
    """Whether the whole reply is right, and whether each field that either side has is.

    A field that is left out counts as null. If `expected` is itself a tool call, the tool's name must match too. A
    second tool call makes the reply wrong.
    """
    arguments = call_arguments(expected)
    wanted, given = expected if arguments is None else arguments, reply_fields(reply)
    if given is None:
        return False, dict.fromkeys(wanted, False)
    verdicts = {name: _same(given.get(name), wanted.get(name)) for name in {**wanted, **given}}
    same_tool = arguments is None or (json_object(reply) or {}).get("name") == expected["name"]
    # Calls stand on lines of their own, in a log and in what a model writes.
    calls = sum(call_arguments(json_object(line) or {}) is not None for line in reply.split("\n"))
    return same_tool and calls <= 1 and all(verdicts.values()), verdicts


def _same(given: Any, wanted: Any) -> bool:
    if isinstance(given, Mapping) and isinstance(wanted, Mapping):
        return all(_same(given.get(name), wanted.get(name)) for name in {*given, *wanted})
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_same, given, wanted))
    if given is None or wanted is None:
        return given is wanted
    ours, theirs = (" ".join(str(value).casefold().split()) for value in (given, wanted))
    if isinstance(given, str) and isinstance(wanted, str):  # 007 and 7 are different codes
        return ours == theirs
    try:
        return ours == theirs or Decimal(ours) == Decimal(theirs)
    except InvalidOperation:
        return False
