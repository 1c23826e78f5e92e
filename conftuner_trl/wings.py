"""The core's only way into the two wings, `paper/` and `traffic/`: it looks a name up once that is asked for."""

from functools import cache
from pkgutil import resolve_name
from typing import Any

from conftuner_trl.errors import ConfTunerError


class MissingWingError(ConfTunerError):
    """What was asked for lies in a wing that this installation lacks."""


@cache
def find(name: str, needed_by: str = "This") -> Any:
    """The module or `module:attribute` of this package with that name. The error says what it is `needed_by`."""
    wing = name.partition(".")[0]
    try:
        return resolve_name(f"conftuner_trl.{name}" if ":" in name else f"conftuner_trl.{name}:")
    except ModuleNotFoundError as error:
        if not f"conftuner_trl.{name}".startswith(str(error.name)):
            raise
        raise MissingWingError(f"{needed_by} needs conftuner_trl/{wing}/, which is missing") from error


def log_reader(name: str) -> Any:
    """A `module:function` of `traffic/logs/`, for data that has more than plain columns and OpenAI's messages."""
    return find(f"traffic.logs.{name}", "Data with columns that have no known meaning, or in a vendor's form,")
