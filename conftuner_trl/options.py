"""Declare a recipe's key, and read one that holds a list or a mapping."""

import json
from dataclasses import field
from typing import Any

from conftuner_trl.errors import ConfTunerError


def option(default: Any, description: str) -> Any:
    """A dataclass field with its help text."""
    return field(default=default, metadata={"help": description})


def nested(key: str, text: str, kind: type) -> Any:
    """A list or mapping, which a recipe hands on as JSON."""
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, kind):
        raise ConfTunerError(f"{key} must be a {'list' if kind is list else 'mapping'}; on the command line, as JSON.")
    return value
